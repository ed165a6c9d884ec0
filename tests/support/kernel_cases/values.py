"""Cases for every dtype, density and limit."""

import numpy as np
import torch

from sparsesync.kernels.format import Form, dtype_name
from sparsesync.kernels.views import of_tensors
from support.kernel_cases.checks import PLENTY, REFERENCE, check_update, forms_of
from support.kernel_cases.registry import case, cases
from support.kernel_cases.tensors import DTYPES, bits, place, random_bits, stepped, stored, weights


@cases(DTYPES, dtype_name)
def small_steps(kernels, device, dtype):
    rng = np.random.default_rng(1)
    old = [weights(rng, dtype, count) for count in (5003, 1, 70, 4100)]
    seen = check_update(kernels, device, old, [stepped(rng, t, 0.03) for t in old], 4999)
    assert Form.COMPACT in forms_of(seen, Form.COMPACT)


@cases(DTYPES[:6] + DTYPES[9:], dtype_name)
def arbitrary_bits(kernels, device, dtype):
    rng = np.random.default_rng(2)
    old, other = random_bits(rng, dtype, 3001), random_bits(rng, dtype, 3001)
    new = torch.where(torch.from_numpy(rng.random(3001) < 0.1), bits(other), bits(old))
    new[:8] = bits(old)[:8] ^ torch.iinfo(new.dtype).min  # the longest step there is
    check_update(kernels, device, [old], [new.view(dtype)], 2048, [Form.COMPACT])


@cases([0, 0.0005, 0.01, 0.2, 0.6, 1])
def density(kernels, device, share):
    rng = np.random.default_rng(3)
    old = weights(rng, torch.bfloat16, 9000 if share < 0.1 else 2500)
    check_update(kernels, device, [old], [stepped(rng, old, share, reach=1)], 8192)


@case
def noise_travels_dense(kernels, device):
    rng = np.random.default_rng(4)
    old, new = (random_bits(rng, torch.bfloat16, 1501) for _ in range(2))
    seen = check_update(kernels, device, [old], [new], 1000)
    assert set(forms_of(seen, Form.COMPACT)) == {Form.DENSE}


@case
def a_long_segment_with_far_gaps_and_an_outlier(kernels, device):
    rng = np.random.default_rng(5)
    old = weights(rng, torch.bfloat16, 70_000)
    old[12_345] = 1e30
    new = old.clone()
    new[:2000] = stepped(rng, old[:2000], 0.6)
    bits(new)[[12_345, 65_535, 65_536, 69_999]] += 1
    check_update(kernels, device, [old], [new], 1 << 20, [Form.COMPACT])


@cases([1, 2, 3, 4, 7, 33])
def tiny_segments_of(kernels, device, length):
    rng = np.random.default_rng(6)
    for dtype in (torch.uint8, torch.bfloat16, torch.int64):
        old = weights(rng, dtype, 4 * length + 1)
        check_update(kernels, device, [old], [stepped(rng, old, 0.4)], length, [Form.COMPACT])


@cases(DTYPES[:4], dtype_name)
def special_values(kernels, device, dtype):
    tiny = torch.finfo(dtype).tiny
    values = torch.tensor([0.0, -0.0, np.inf, -np.inf, np.nan, np.nan, tiny / 4, -1], dtype=dtype)
    bits(values)[5] += 1
    old = torch.cat([values.repeat(8), torch.zeros(600, dtype=dtype)])
    new = torch.cat([values.repeat_interleave(8), torch.zeros(600, dtype=dtype)])
    seen = check_update(kernels, device, [old], [new], 1024)
    assert seen["changes", True][0][0] == 56


@cases([(PLENTY, 0), (0, PLENTY), (30, PLENTY), (PLENTY, 55), (30, 40), (30, 39), (30, 45)], str)
def unlisted(kernels, device, limits):
    old = weights(np.random.default_rng(12), torch.bfloat16, 7 * 400)
    new, counts = old.clone(), [10, 400, 0, 30, 31, 5, 0]
    for segment, count in enumerate(counts):
        bits(new)[400 * segment : 400 * segment + count] += 1
    most, room = limits
    seen = check_update(kernels, device, [old], [new], 400, [Form.COMPACT], most=most, room=room)
    assert [entry[0] for entry in seen["changes", True]] == counts
    assert seen["snapshot", True] == stored([new])


@case
def a_limit_for_each_segment(kernels, device):
    rng = np.random.default_rng(13)
    old = weights(rng, torch.float32, 3 * 5000)
    new, most = stepped(rng, old, 0.1), np.array([5000, 450, 700])
    seen = check_update(kernels, device, [old], [new], 5000, [Form.PLAIN], most=most)
    assert forms_of(seen, Form.PLAIN) == [Form.PLAIN, Form.DENSE, Form.PLAIN]


@cases([torch.uint8, torch.bfloat16, torch.float32, torch.int64], dtype_name)
def the_digest_depends_on_position(kernels, device, dtype):
    rows = torch.zeros(7, 5000, dtype=dtype)
    rows[1, 1] = rows[2, 256] = rows[3, 1 + 4096 // dtype.itemsize] = 1
    rows[4, 10] = rows[5, 11] = 2
    rows[4, 11] = rows[5, 10] = 3
    flat = rows.flatten()[:-1]  # the last segment is zeros like the first, but one shorter
    live = place(flat, device)
    digests = kernels.digest(of_tensors([live], dtype, 5000)).tolist()
    assert digests == REFERENCE.digest(of_tensors([flat], dtype, 5000)).tolist()
    assert len(set(digests)) == 7
