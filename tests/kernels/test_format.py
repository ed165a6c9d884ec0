"""The stored format: its golden bytes, and the check that guards the decoders."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from sparsesync.kernels.format import RECORD, Form, check_records, mix
from sparsesync.kernels.host.backend import HostKernels, instruction_sets
from sparsesync.kernels.views import of_tensors
from support.kernel_cases import INTEGERS, REFERENCE, bits, encoded

# Written by the reference. If these bytes must change, so must the version of the format.
GOLDEN = json.loads(Path(__file__).with_name("golden_segments.json").read_text())
BACKENDS = [REFERENCE, *(HostKernels(1, name) for name in instruction_sets())]


def example(dtype):
    """Made by arithmetic alone, so that no library's random numbers are part of the format."""
    old = torch.from_numpy(mix(np.arange(5000, dtype=np.uint64)).view(np.int64))
    old = old.to(INTEGERS[dtype.itemsize])
    new = old.clone()
    new[3::200] += torch.tensor([1, -1, 1, 9, -2], dtype=old.dtype).repeat(5)
    return old.view(dtype), new.view(dtype)


@pytest.mark.parametrize("kernels", BACKENDS, ids=lambda kernels: kernels.name)
@pytest.mark.parametrize("name", GOLDEN)
@pytest.mark.parametrize("form", [Form.PLAIN, Form.COMPACT], ids=lambda form: form.name)
def test_golden_segments(kernels, name, form):
    golden, (old, new) = GOLDEN[name], example(getattr(torch, name))
    body = bytes.fromhex(golden[form.name.lower()])
    records, data = encoded(old, new, len(old), form, kernels)
    assert records.tolist() == [
        (form, len(body), 25, int(golden["base"], 16), int(golden["result"], 16))
    ]
    assert data.numpy().tobytes() == body + bytes(-len(body) % 16)
    views = of_tensors([old], old.dtype, len(old))
    kernels.swap(views, kernels.unpack(views, records, data).changes)
    assert torch.equal(bits(old), bits(new))


def test_a_record_is_25_packed_bytes():
    record = np.array([(1, 2, 3, 4, 5)], RECORD).tobytes()
    assert record == bytes.fromhex("01 02000000 03000000 0400000000000000 0500000000000000")


def check(rows, nbytes, segments=None):
    """Against segments of 100 elements of 2 bytes."""
    records = np.array([(*row, 0, 0) for row in rows], RECORD)
    check_records(records, np.full(segments or len(rows), 100), 2, nbytes)


SOUND = [(Form.PLAIN, 0, 0), (Form.PLAIN, 22, 3), (Form.COMPACT, 60, 16), (Form.DENSE, 200, 0)]
SOUND_BYTES = 0 + 32 + 64 + 208


@pytest.mark.parametrize(
    "row",
    [
        (3, 0, 0),
        (Form.PLAIN, 18, 3),  # without the padding after an odd count
        (Form.PLAIN, 204, 34),  # larger than dense
        (Form.PLAIN, 0, 1 << 31),  # a size that wraps to 0 in 32 bits
        (Form.COMPACT, 60, 0),
        (Form.COMPACT, 60, 17),  # more changes than its bits could name
        (Form.COMPACT, 52, 1),  # shorter than the header
        (Form.COMPACT, 62, 1),
        (Form.COMPACT, 200, 101),
        (Form.COMPACT, 204, 1),
        (Form.DENSE, 198, 0),
        (Form.DENSE, 200, 1),
    ],
)
def test_a_record_that_does_not_fit_is_named(row):
    with pytest.raises(ValueError, match="record 4 does not fit"):
        check([*SOUND, row], SOUND_BYTES + -(-row[1] // 16) * 16)


def test_records_account_for_every_segment_and_byte():
    check(SOUND, SOUND_BYTES)
    for nbytes in (SOUND_BYTES - 1, SOUND_BYTES + 16):
        with pytest.raises(ValueError, match=f"describe {SOUND_BYTES} bytes, not {nbytes}"):
            check(SOUND, nbytes)
    with pytest.raises(ValueError, match="4 records for 5 segments"):
        check(SOUND, SOUND_BYTES, segments=5)
