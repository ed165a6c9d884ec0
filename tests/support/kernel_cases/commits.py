"""Cases for what a subscriber checks and writes."""

import dataclasses

import numpy as np
import torch

from sparsesync.kernels.format import Form, dtype_name
from sparsesync.kernels.views import of_tensors
from support.kernel_cases.checks import (
    check_decode,
    encoded,
    mutated,
)
from support.kernel_cases.registry import case, cases
from support.kernel_cases.tensors import (
    bits,
    place,
    random_bits,
    settle,
    stepped,
    weights,
)


@cases([torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64], dtype_name)
def malformed_bodies(kernels, device, dtype):
    rng = np.random.default_rng(15)
    old = weights(rng, dtype, 40 * 400)
    new = stepped(rng, old, 0.08, reach=40)
    for form in (Form.PLAIN, Form.COMPACT):
        records, data = encoded(old, new, 400, form)
        valid = check_decode(kernels, device, old, 400, records, mutated(rng, records, data))
        assert any(valid)
        assert not all(valid)


@case
def a_wrong_base(kernels, device):
    rng = np.random.default_rng(16)
    old = weights(rng, torch.bfloat16, 6000)
    records, data = encoded(old, stepped(rng, old, 0.05), 1000, Form.COMPACT)
    for base in (stepped(rng, old, 0.01), torch.zeros_like(old), old.flip(0)):
        check_decode(kernels, device, base, 1000, records, data)


@case
def a_swap_over_a_moved_base_shows_in_the_shift(kernels, device):
    old = weights(np.random.default_rng(17), torch.bfloat16, 500)
    new = old.clone()
    bits(new)[77] += 1
    records, data = encoded(old, new, 500, Form.PLAIN)
    live, data = place(old, device), place(data, device)
    views = of_tensors([live], live.dtype, 500)
    unpacked = kernels.unpack(views, records, data)
    bits(live)[77] -= 1
    settle(device)
    assert (kernels.swap(views, unpacked.changes) != unpacked.shift).all()


@case
def one_exchange_commits_several_dtypes_and_a_second_undoes_it(kernels, device):
    rng, sparse, dense, shifts, held = np.random.default_rng(21), [], [], [], []
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.uint8, torch.int64]
    old = [weights(rng, dtype, 3000) for dtype in dtypes]
    new = [stepped(rng, tensor, 0.1) for tensor in old]
    live = [place(tensor, device) for tensor in old]
    for i, (before, after, tensor) in enumerate(zip(old, new, live, strict=True)):
        records, data = encoded(before, after, 1100, Form.COMPACT)
        views = of_tensors([tensor], tensor.dtype, 1100)
        unpacked = kernels.unpack(views, records, place(data, device))
        changes = unpacked.changes
        if i % 2:
            positions, values = map(kernels.to_host, (changes.positions, changes.values))
            changes = dataclasses.replace(changes, positions=positions, values=values)
        sparse += [(views[rows], changes[rows]) for rows in (slice(0, 1), slice(1, 3), slice(0))]
        shifts += [unpacked.shift[:1], unpacked.shift[1:], unpacked.shift[:0]]
    for dtype in dtypes[:2]:
        old.append(random_bits(rng, dtype, 5000).view(50, 100).T)
        new.append(random_bits(rng, dtype, 5000).view(100, 50))
        live.append(place(old[-1], device))
        held.append(kernels.empty(new[-1].nbytes, host=True).view(dtype).copy_(new[-1].flatten()))
        dense.append(tuple(of_tensors([side[-1]], dtype, 2900) for side in (live, held)))
    for expected in (new, old):
        moved = kernels.exchange(sparse, dense)
        assert [sums.tolist() for sums in moved] == [sums.tolist() for sums in shifts]
        assert all(torch.equal(bits(a).cpu(), bits(b)) for a, b in zip(live, expected, strict=True))
        shifts = [-sums for sums in shifts]
