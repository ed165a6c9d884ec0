"""Cases for strides, spans and casts."""

import numpy as np
import torch

from sparsesync.kernels.format import Form, dtype_name
from sparsesync.kernels.interface import OVERLAY
from sparsesync.kernels.views import of_tensors
from support.kernel_cases.checks import CPU, PLENTY, REFERENCE, check_update, encoded
from support.kernel_cases.registry import case, cases
from support.kernel_cases.tensors import (
    CAST_PAIRS,
    bits,
    pair_name,
    place,
    random_bits,
    stepped,
    stored,
    strided_boxes,
    weights,
)


@cases([torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64], dtype_name)
def strides(kernels, device, dtype):
    rng = np.random.default_rng(7)
    memory = [weights(rng, dtype, 1500) for _ in range(7)]
    old, new = strided_boxes(memory), strided_boxes([stepped(rng, t, 0.04) for t in memory])
    packed = [torch.cat([bits(t).reshape(-1) for t in side]).view(dtype) for side in (old, new)]
    for before, after in ((old, new), (packed[:1], new), (old, packed[1:])):
        check_update(kernels, device, before, after, 1777, [Form.COMPACT])


@case
def many_small_spans(kernels, device):
    rng = np.random.default_rng(8)
    old = [weights(rng, torch.bfloat16, count) for count in rng.integers(1, 90, 120)]
    new = [stepped(rng, t, 0.05) for t in old]
    check_update(kernels, device, old, new, 3000, [Form.COMPACT])


@cases([torch.uint8, torch.bfloat16, torch.float32, torch.int64], dtype_name)
def copy_between_layouts(kernels, device, dtype):
    rng = np.random.default_rng(9)
    boxes = strided_boxes([random_bits(rng, dtype, 1500) for _ in range(7)])
    count = sum(t.numel() for t in boxes)
    parts = [random_bits(rng, dtype, count - 600), random_bits(rng, dtype, 600)]
    repeated = [parts[0], parts[1][:20].expand(30, 20)]
    for source, target in ((boxes, parts), (repeated, boxes)):
        seen = []
        for backend, where in ((kernels, device), (REFERENCE, CPU)):
            sides = [[place(t, where) for t in side] for side in (source, target)]
            backend.copy(*(of_tensors(side, dtype, 1999) for side in sides))
            seen.append(stored(sides[0] + sides[1]))
        assert seen[0] == seen[1]


@cases(CAST_PAIRS, pair_name)
def cast_rounding(kernels, device, pair):
    """Backends differ in the NaN that a cast makes, as torch's own do."""
    source, target = pair
    values = random_bits(np.random.default_rng(10), source, 6000)
    if source == torch.float32:
        for at, tie in ((0, 0x8000), (1000, 0x1000)):
            bits(values)[at : at + 1000] &= -2 * tie
            bits(values)[at : at + 1000] |= tie
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 65504, 65519.9, 65520, 3.4e38, 1e-40]
    edges += [2**-24, 2**-25, 1.5 * 2**-24, 1.0001 * 2**-25, 2**-14 - 2**-25]
    values[-len(edges) :] = torch.tensor(edges).to(source)
    for tensor in (values, values.view(60, 100).T):
        expected = tensor.contiguous().to(target).flatten()
        live, out = place(tensor, device), place(torch.zeros(6000, dtype=target), device)
        kernels.copy(of_tensors([live], target, 2500), of_tensors([out], target, 2500))
        out, nan = out.cpu(), expected.isnan()
        assert torch.equal(out.isnan(), nan)
        assert torch.equal(bits(out)[~nan], bits(expected)[~nan])


@cases(CAST_PAIRS, pair_name)
def cast_update(kernels, device, pair):
    source, target = pair
    rng = np.random.default_rng(11)
    new = [weights(rng, source, 4200), weights(rng, target, 33), weights(rng, source, 600)]
    new[2] = new[2].view(20, 30).T
    old = [stepped(rng, t.contiguous().to(target), 0.02) for t in new]
    check_update(kernels, device, old, new, 4500)


@case
def selections(kernels, device):
    rng = np.random.default_rng(14)
    old = [weights(rng, torch.bfloat16, count) for count in (1700, 50, 2400)]
    new = [stepped(rng, t, 0.04) for t in old]
    for which in (slice(2, 4), np.array([4, 0, 3]), np.arange(5) % 2 == 1, slice(0, 0)):
        check_update(kernels, device, old, new, 900, [Form.COMPACT], which=which)


@case
def an_empty_batch(kernels, device):
    tensor = place(torch.zeros(4), device)
    views = of_tensors([tensor], tensor.dtype, 4)[:0]
    kernels.copy(views, views)
    kernels.overlay(np.zeros(0, OVERLAY), 4)
    changes = kernels.compare(views, views, advance=True, most=views.lengths.copy(), room=0)
    assert len(kernels.digest(views)) == len(changes.starts) == changes.nbytes == 0


@case
def offsets_above_two_to_the_31(kernels, device):
    """The memory is reserved, and only the few pages in use are ever touched."""
    rng, far = np.random.default_rng(19), (1 << 31) + 4099
    memory = torch.empty(far + 1000, dtype=torch.uint8, device=device)
    rows = memory.as_strided((2, 1000), (far, 1))
    whole = of_tensors([memory], torch.uint8, 1 << 32)
    whole.spans["first"], whole.spans["count"], whole.segments["length"] = far, 1000, 1000
    for views, part in ((of_tensors([rows], torch.uint8, 2000), rows), (whole, rows[1])):
        old = random_bits(rng, torch.uint8, part.numel())
        new = stepped(rng, old, 0.05)
        part.copy_(old.view(part.shape))
        records, data = encoded(old, new, len(old), Form.COMPACT)
        data, snapshot = place(data, device), place(old, device)
        unpacked = kernels.unpack(views, records, data)
        assert unpacked.base == records["base"]
        kernels.swap(views, unpacked.changes)
        assert torch.equal(part.cpu().flatten(), new)
        assert kernels.digest(views) == records["result"]
        before, most = of_tensors([snapshot], torch.uint8, len(old)), views.lengths.copy()
        changes = kernels.compare(views, before, advance=True, most=most, room=PLENTY)
        assert changes.counts == records["count"]
        assert torch.equal(part.cpu().flatten(), old)
