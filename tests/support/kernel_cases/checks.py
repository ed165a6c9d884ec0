"""Runs an update on a backend, and holds all that can be seen of it to the reference."""

import numpy as np
import torch

from sparsesync.kernels.format import HEADER_BYTES, Form, aligned, check_records
from sparsesync.kernels.interface import UNLISTED
from sparsesync.kernels.reference import ReferenceKernels
from sparsesync.kernels.views import of_tensors, starts_of
from support.kernel_cases.tensors import place, stored

REFERENCE = ReferenceKernels()
CPU = REFERENCE.device
PLENTY = 1 << 40


def listing(changes, width, any_order=False):
    """Each segment's count, positions and values, whatever their place in the tensors."""
    positions, values = changes.positions.cpu().numpy().copy(), changes.values.cpu().numpy().copy()
    for at, n in zip(changes.starts.tolist(), changes.counts.tolist(), strict=True):
        if any_order and at != UNLISTED:
            order, rows = np.argsort(positions[at : at + n]), values.reshape(-1, width)[at : at + n]
            positions[at : at + n], rows[:] = positions[at : at + n][order], rows[order]
    return [
        (n, None, None)
        if at == UNLISTED
        else (n, positions[at : at + n].tobytes(), values[at * width : (at + n) * width].tobytes())
        for at, n in zip(changes.starts.tolist(), changes.counts.tolist(), strict=True)
    ]


def pack(kernels, device, views, changes, form):
    """Records and bodies, after checking that nothing was written beyond the promised room."""
    width = views.dtype.itemsize
    dense = views.lengths * width
    plain = (changes.counts + changes.counts % 2) * 4 + changes.counts * width
    sparse = (changes.starts != UNLISTED) & ((form != Form.DENSE) | (changes.counts == 0))
    room = int(aligned(np.where(sparse, np.minimum(plain, dense), dense)).sum())
    out = place(torch.full((room + 64,), 0xA5, dtype=torch.uint8), device)
    records = kernels.pack(views, changes, form, out[:room])
    assert (out[room:] == 0xA5).all()
    nbytes = int(aligned(records["size"]).sum())
    check_records(records, views.lengths, width, nbytes)
    return records, out[:nbytes].cpu().clone()


def decode(kernels, device, tensors, length, records, data, which=slice(None)):
    """What `unpack` says of these bodies, and what two swaps then do."""
    tensors = [place(t, device) for t in tensors]
    views, width = of_tensors(tensors, tensors[0].dtype, length)[which], tensors[0].dtype.itemsize
    before, data = stored(tensors), place(data, device)
    unpacked = kernels.unpack(views, records, data)
    assert stored(tensors) == before
    valid = unpacked.valid
    seen = {"valid": valid.tolist(), "base": unpacked.base.tolist()}
    seen["result"], seen["shift"] = unpacked.result[valid].tolist(), unpacked.shift[valid].tolist()
    views, changes = views[valid], unpacked.changes[valid]
    seen["new values"] = listing(changes, width, any_order=True)
    assert kernels.swap(views, changes).tolist() == seen["shift"]
    seen["swapped"], seen["displaced"] = stored(tensors), listing(changes, width, True)
    assert kernels.swap(views, changes).tolist() == (-unpacked.shift[valid]).tolist()
    assert stored(tensors) == before
    return seen


def update(kernels, device, old, new, length, forms, most=None, room=PLENTY, which=slice(None)):
    """Everything that can be observed of one update, from `compare` to `swap`."""
    dtype = old[0].dtype
    snapshot, live = [place(t, device) for t in old], [place(t, device) for t in new]
    before, after = of_tensors(snapshot, dtype, length), of_tensors(live, dtype, length)
    most = before.lengths.copy() if most is None else np.zeros(len(before), np.int64) + most
    seen = {"digests": kernels.digest(after).tolist()}
    for advance in (False, True):
        changes = kernels.compare(before, after, advance=advance, most=most, room=room)
        seen["changes", advance] = listing(changes, dtype.itemsize)
        seen["snapshot", advance] = stored(snapshot)
        listed = int(changes.counts[changes.starts != UNLISTED].sum())
        assert changes.nbytes == listed * (4 + dtype.itemsize)
    assert stored(live) == stored(new)
    for form in forms:
        records, data = pack(kernels, device, after[which], changes[which], form)
        seen["records", form], seen["bodies", form] = records.tolist(), data.numpy().tobytes()
        decoded = decode(kernels, device, old, length, records, data, which)
        assert all(decoded["valid"])
        assert decoded["result"] == records["result"].tolist()
        seen.update({(key, form): value for key, value in decoded.items()})
    return seen


def assert_same(seen, expected):
    wrong = [key for key in expected if seen[key] != expected[key]]
    assert not wrong, f"differs from the reference in {wrong}"


def check_update(kernels, device, old, new, length, forms=tuple(Form), **options):
    expected = update(REFERENCE, CPU, old, new, length, forms, **options)
    assert_same(update(kernels, device, old, new, length, forms, **options), expected)
    return expected


def forms_of(seen, form):
    return [record[0] for record in seen["records", form]]


def mutated(rng, records, data):
    """Bodies with a little damage each, under records that still pass `check_records`."""
    data = data.numpy().copy()
    starts = starts_of(aligned(records["size"]))
    for at, size in zip(starts.tolist(), records["size"].tolist(), strict=True):
        body = data[at : at + size]
        kind = rng.integers(6) if size else None
        if kind in (0, 1):
            body[rng.integers(min(size, HEADER_BYTES))] ^= 1 << rng.integers(8)
        elif kind in (2, 3):
            body[rng.integers(size)] ^= 1 << rng.integers(8)
        elif kind == 4:  # keeps the number of ones, so that the later checks are reached
            places = rng.integers(size // 2, size, 2)
            body[places] = body[places[::-1]]
        elif kind == 5:
            body[rng.integers(size) :] = rng.choice([0, 255])
    return torch.from_numpy(data)


def encoded(old, new, length, form, kernels=REFERENCE):
    before, after = of_tensors([old], old.dtype, length), of_tensors([new], old.dtype, length)
    changes = kernels.compare(before, after, advance=False, most=before.lengths.copy(), room=PLENTY)
    return pack(kernels, CPU, after, changes, form)


def check_decode(kernels, device, base, length, records, data):
    expected = decode(REFERENCE, CPU, [base], length, records, data)
    assert_same(decode(kernels, device, [base], length, records, data), expected)
    return expected["valid"]
