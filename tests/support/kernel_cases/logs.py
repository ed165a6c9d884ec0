"""Cases for what is made of the history's logs."""

import itertools

import numpy as np
import torch

from sparsesync.kernels.format import Form, dtype_name
from sparsesync.kernels.interface import OVERLAY, Changes, Logs, Selection
from sparsesync.kernels.views import of_tensors
from support.kernel_cases.checks import CPU, PLENTY, REFERENCE, listing, pack
from support.kernel_cases.registry import case, cases
from support.kernel_cases.tensors import (
    INTEGERS,
    bits,
    place,
    random_bits,
    settle,
    stepped,
    stored,
    strided_boxes,
    weights,
)


@cases([1, 2, 4, 8])
def overlay_of_width(kernels, device, width):
    shape, dtype, seen = (6, 7, 20), INTEGERS[width], []
    parts = [  # corner, extent, low, high
        ((0, 0, 0), shape, 0, 839),
        ((1, 2, 3), (4, 3, 11), 0, 839),
        ((2, 0, 0), (3, 7, 20), 300, 555),
        ((5, 6, 19), (1, 1, 1), 839, 839),
    ]
    for backend, where in ((kernels, device), (REFERENCE, CPU)):
        rng = np.random.default_rng(18)
        # The log runs past both ends of the box, as a segment's does when it covers other boxes.
        chosen = np.union1d(rng.choice(1000, 300), [100, 400, 655, 939]).astype(np.int32)
        positions = place(torch.from_numpy(chosen), where)
        values = place(random_bits(rng, dtype, len(chosen)), where)
        copies = [place(torch.zeros(extent, dtype=dtype), where) for _, extent, _, _ in parts]
        jobs = np.zeros(len(parts), OVERLAY)
        jobs["positions"], jobs["values"] = positions.data_ptr(), values.data_ptr()
        jobs["count"], jobs["origin"], jobs["ndim"] = len(chosen), -100, 3
        jobs["address"], jobs["shape"][:, :3] = [t.data_ptr() for t in copies], shape
        corners, extents, jobs["low"], jobs["high"] = zip(*parts, strict=True)
        jobs["corner"][:, :3], jobs["extent"][:, :3] = corners, extents
        backend.overlay(jobs, width)
        assert all(t.any() for t in copies)
        seen.append(stored(copies))
    assert seen[0] == seen[1]


@cases([1, 2, 4, 8])
def select_of_width(kernels, device, width):
    """Against plain indexing of the box, with a job that finds nothing and one with no log."""
    rng, shape = np.random.default_rng(20), (6, 70, 20)
    chosen = np.sort(rng.choice(8400, 3000, replace=False))
    values = random_bits(rng, INTEGERS[width], len(chosen))
    entry = np.full(8400, -1)
    entry[chosen] = np.arange(len(chosen))
    parts = [  # segment, corner, extent, whether it has a log
        (0, (1, 2, 3), (4, 60, 11), True),
        (0, (0, 0, 0), shape, True),
        (1, (0, 0, 0), shape, False),
        (3, np.unravel_index(np.argmin(entry), shape), (1, 1, 1), True),
        (3, (2, 0, 10), (3, 70, 10), True),
    ]
    jobs, expected = np.zeros(len(parts), OVERLAY), [np.zeros(0, np.int64)] * 5
    jobs["origin"], jobs["high"], jobs["ndim"], jobs["shape"][:, :3] = -100, 8399, 3, shape
    for job, (row, corner, extent, is_logged) in zip(jobs, parts, strict=True):
        job["corner"][:3], job["extent"][:3], job["address"] = corner, extent, len(expected[row])
        box = tuple(slice(start, start + n) for start, n in zip(corner, extent, strict=True))
        part = np.where(is_logged, entry.reshape(shape)[box].ravel(), -1)
        expected[row] = np.concatenate([expected[row], part])
    log = place(torch.from_numpy(chosen + 100).int(), device), place(values, device)
    addresses = [np.full((3, len(parts)), tensor.data_ptr()) for tensor in log]
    # Three steps: all of the log, none of it, and its start.
    lengths = [len(chosen), 0, 1500]
    counts = np.outer(lengths, [part[3] for part in parts])
    selection = Selection(jobs, np.array([part[0] for part in parts]), 5)
    assert (
        kernels.select(selection, Logs(*addresses, counts * 0), width).counts.tolist() == [0] * 15
    )
    expected = [np.where(entries < n, entries, -1) for n in lengths for entries in expected]
    assert listing(kernels.select(selection, Logs(*addresses, counts), width), width) == [
        (
            (entries >= 0).sum(),
            np.flatnonzero(entries >= 0).astype(np.int32).tobytes(),
            values.numpy()[entries[entries >= 0]].tobytes(),
        )
        for entries in expected
    ]


def check_merge(kernels, device, versions, length, new=None):
    """Merged logs of consecutive versions must be a comparison of the first with the last.

    `new` holds the last in another layout or dtype.
    """
    dtype, held = versions[0].dtype, []
    width, sides = dtype.itemsize, [of_tensors([one], dtype, length) for one in versions]

    def compared(old, new):
        return REFERENCE.compare(old, new, advance=False, most=old.lengths.copy(), room=PLENTY)

    logs = Logs.none(len(versions) - 1, len(sides[0]))
    for step, pair in enumerate(itertools.pairwise(sides)):
        log = compared(*pair)
        lists = place(log.positions, device), place(log.values, device)
        held.append(Changes(*lists, log.starts, log.counts))
        logs.point(step, held[-1], width)
    live = [place(tensor, device) for tensor in new or versions[-1:]]
    merged = kernels.merge(of_tensors(live, dtype, length), logs)
    assert listing(merged, width) == listing(compared(sides[0], sides[-1]), width)
    assert merged.nbytes <= sum(log.nbytes for log in held)
    return int(logs.counts.sum()), int(merged.counts.sum())


def wandering(rng, start, densities):
    """Versions whose steps keep to a few elements, and so often put a value back."""
    restless, versions = torch.from_numpy(rng.random(len(start)) < 0.3), [start]
    for density in densities:
        moved = bits(stepped(rng, versions[-1], density, reach=1))
        versions.append(torch.where(restless, moved, bits(versions[-1])).view(start.dtype))
    return versions


@cases([1, 2, 4, 8])
def merge_of_width(kernels, device, width):
    rng = np.random.default_rng(22)
    start = random_bits(rng, INTEGERS[width], 5000)
    logged, merged = check_merge(kernels, device, wandering(rng, start, [0.5, 0, 1, 0.1, 1]), 2400)
    assert 0 < merged < logged / 2
    there = stepped(rng, start, 1)
    assert check_merge(kernels, device, [start, there, start], 4999) == (10_000, 0)
    assert check_merge(kernels, device, [start, there, start, there], 4999) == (15_000, 5000)
    for steps in (0, 2):
        assert check_merge(kernels, device, [start] * (steps + 1), 2400) == (0, 0)


@case
def merge_across_stretches(kernels, device):
    rng = np.random.default_rng(23)
    versions = wandering(rng, weights(rng, torch.bfloat16, 270_000), [0.05] * 3)
    edges = [0, 16_383, 16_384, 131_071, 131_072, 262_143, 262_144, 269_999]
    for version, step in zip(versions, (0, 1, 2, 0), strict=True):
        bits(version)[edges] = 7 + step
    check_merge(kernels, device, versions[:3], 1 << 20)
    check_merge(kernels, device, versions, 1 << 20)


@case
def merge_reads_strides_and_casts(kernels, device):
    rng = np.random.default_rng(24)
    new = strided_boxes([weights(rng, torch.float32, 1500) for _ in range(7)])
    last = torch.cat([box.reshape(-1) for box in new]).bfloat16()
    check_merge(kernels, device, wandering(rng, last, [0.7] * 3)[::-1], 1777, new)


@cases([torch.uint8, torch.bfloat16, torch.float32, torch.int64], dtype_name)
def weights_that_left_their_log_show_in_the_result(kernels, device, dtype):
    """Snapshot-free mode packs live weights, which a stray write may have put back."""
    rng = np.random.default_rng(25)
    old = weights(rng, dtype, 6000)
    new, live = stepped(rng, old, 0.1), place(old, device)
    live[5000:] = new[5000:].to(device)
    settle(device)
    sides = [of_tensors([side], dtype, 2000) for side in (old, new)]
    log = REFERENCE.compare(*sides, advance=False, most=sides[0].lengths.copy(), room=PLENTY)
    log = Changes(place(log.positions, device), place(log.values, device), log.starts, log.counts)
    views, logs = of_tensors([live], dtype, 2000), Logs.none(3, 3)
    for step in range(3):
        logs.point(step, log, dtype.itemsize)
    for changes in (log, kernels.merge(views, logs)):
        records, _ = pack(kernels, device, views, changes, Form.COMPACT)
        assert records["result"].tolist() == kernels.digest(views).tolist()
