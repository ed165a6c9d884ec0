"""The kernels in plain NumPy, over host memory. The other backends are tested against these."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sparsesync.kernels import reference_codec as codec
from sparsesync.kernels.format import RECORD, Digests, Form, Sums, aligned, element_of, fold
from sparsesync.kernels.host_memory import HostMemory
from sparsesync.kernels.interface import UNLISTED, Changes, Logs, Selection, Unpacked
from sparsesync.kernels.reference_codec import Bits
from sparsesync.kernels.views import CASTS, Ints, Table, Views, starts_of


class ReferenceKernels(HostMemory):
    name = "reference"

    def digest(self, views: Views) -> Digests:
        sums = [codec.sums_of(_read(views, i)) for i in range(len(views))]
        return fold(np.array(sums, np.uint64).reshape(-1, 2), views.lengths)

    def copy(self, source: Views, target: Views) -> None:
        for i in range(len(source)):
            _write(target, i, _read(source, i))

    def compare(self, old: Views, new: Views, *, advance: bool, most: Ints, room: int) -> Changes:
        lists: list[tuple[Ints, Bits] | None] = []
        counts = np.zeros(len(old), np.int64)
        for i in range(len(old)):
            before, after = _read(old, i), _read(new, i)
            positions = np.flatnonzero(before != after)
            counts[i] = len(positions)
            eligible = len(positions) <= most[i]
            room -= len(positions) if eligible else 0
            listed = not len(positions) or (eligible and room >= 0)
            lists.append((positions, before[positions]) if listed else None)
            if advance:
                _write(old, i, after)
        return _changes(lists, counts)

    def pack(self, new: Views, changes: Changes, form: int, out: torch.Tensor) -> Table:
        records, at = np.zeros(len(new), RECORD), 0
        for i in range(len(new)):
            after = _read(new, i)
            before, bodies = after.copy(), {Form.DENSE: after.tobytes()}
            if changes.starts[i] != UNLISTED:
                positions, old = _entries(changes, i, after)
                before[positions] = old
                if form != Form.DENSE or not len(positions):
                    bodies[Form.PLAIN] = codec.encode_plain(positions, after[positions])
                if form == Form.COMPACT and len(positions):
                    bodies[Form.COMPACT] = codec.encode_compact(
                        before, positions, after[positions], element_of(new.dtype)
                    )
            best, body = min(bodies.items(), key=lambda item: len(item[1]))
            count = 0 if best == Form.DENSE else changes.counts[i]
            records[i] = (best, len(body), count, _digest(before), _digest(after))
            end = at + int(aligned(records["size"])[i])
            out.numpy()[at:end] = np.frombuffer(body.ljust(end - at, b"\0"), np.uint8)
            at = end
        return records

    def unpack(self, base: Views, records: Table, data: torch.Tensor) -> Unpacked:
        lists: list[tuple[Ints, Bits] | None] = [None] * len(base)
        valid, shift = np.zeros(len(base), bool), np.zeros((len(base), 2), np.uint64)
        result = np.zeros(len(base), np.uint64)
        for i, at in enumerate(starts_of(aligned(records["size"]))):
            body = data.numpy()[at : at + int(records["size"][i])].tobytes()
            before, count = _read(base, i), int(records["count"][i])
            if records["form"][i] == Form.DENSE:
                valid[i], result[i] = True, _digest(np.frombuffer(body, before.dtype))
                continue
            with contextlib.suppress(ValueError):
                lists[i] = positions, values = (
                    codec.decode_plain(body, before, count)
                    if records["form"][i] == Form.PLAIN
                    else codec.decode_compact(body, before, count, element_of(base.dtype))
                )
                after = before.copy()
                after[positions] = values
                valid[i], result[i] = True, _digest(after)
                shift[i] = codec.sums_of(after) - codec.sums_of(before)
        changes = _changes(lists, records["count"].astype(np.int64))
        return Unpacked(changes, valid, self.digest(base), result, shift)

    def swap(self, views: Views, changes: Changes) -> Sums:
        shift = np.zeros((len(views), 2), np.uint64)
        for i in np.flatnonzero(changes.starts != UNLISTED).tolist():
            before = _read(views, i)
            positions, values = _entries(changes, i, before)
            after = before.copy()
            after[positions] = values
            values[:] = before[positions]
            _write(views, i, after)
            shift[i] = codec.sums_of(after) - codec.sums_of(before)
        return shift

    def exchange(
        self, sparse: Sequence[tuple[Views, Changes]], dense: Sequence[tuple[Views, Views]]
    ) -> list[Sums]:
        for one, other in dense:
            for i in range(len(one)):
                ours, theirs = _read(one, i), _read(other, i)
                _write(one, i, theirs)
                _write(other, i, ours)
        return [self.swap(views, changes) for views, changes in sparse]

    def overlay(self, jobs: Table, width: int) -> None:
        for job in jobs:
            targets, values = _in_part(job, width)
            _memory(job["address"], job["extent"][: job["ndim"]].prod(), width)[targets] = values

    def select(self, selection: Selection, logs: Logs, width: int) -> Changes:
        lists: list[tuple[Ints, Bits] | None] = []
        found = np.zeros(logs.counts.size, np.int64)
        for i, job in enumerate(selection.with_logs(logs)):
            targets, values = _in_part(job, width)
            lists.append((job["address"] + targets, values))
            found[i] = len(targets)
        by_job = _changes(lists, found)
        return selection.changes(by_job.positions, by_job.values, found)

    def merge(self, new: Views, logs: Logs) -> Changes:
        lists: list[tuple[Ints, Bits] | None] = []
        counts = np.zeros(len(new), np.int64)
        for i in range(len(new)):
            after = _read(new, i)
            before = after.copy()
            for step in reversed(range(len(logs.counts))):
                count = logs.counts[step, i]
                positions = _memory(logs.positions[step, i], count, 4)
                before[positions] = _memory(logs.values[step, i], count, after.itemsize)
            changed = np.flatnonzero(before != after)
            lists.append((changed, before[changed]))
            counts[i] = len(changed)
        return _changes(lists, counts)


def _in_part(job: np.void, width: int) -> tuple[Ints, Bits]:
    """An OVERLAY job's entries that lie in its part: their row-major indices there, and values."""
    shape, corner, extent = (job[f][: job["ndim"]] for f in ("shape", "corner", "extent"))
    indices = _memory(job["positions"], job["count"], 4).astype(np.int64) + job["origin"]
    values = _memory(job["values"], job["count"], width)
    near = (job["low"] <= indices) & (indices <= job["high"])
    places = np.stack(np.unravel_index(indices[near], shape), axis=1) - corner
    inside = ((places >= 0) & (places < extent)).all(axis=1)
    return np.ravel_multi_index(tuple(places[inside].T), extent), values[near][inside]


def _memory(address: int, count: int, width: int) -> Bits:
    raw = (ctypes.c_char * (int(count) * width)).from_address(int(address))
    return np.frombuffer(memoryview(raw), f"<u{width}")


def _spans(views: Views, i: int) -> Iterator[tuple[Bits, Ints, torch.dtype]]:
    """Each span's memory, the offsets of its elements there, and their dtype."""
    first, count, _ = views.segments[i].tolist()
    for span in views.spans[first : first + count]:
        dtype = CASTS[span["cast"]] or views.dtype
        indices = np.arange(span["first"], span["first"] + span["count"])
        places = np.unravel_index(indices, span["shape"][: span["ndim"]])
        offsets = span["strides"][: span["ndim"]] @ np.stack(places)
        yield _memory(span["address"], offsets.max() + 1, dtype.itemsize), offsets, dtype


def _read(views: Views, i: int) -> Bits:
    parts = [
        torch.from_numpy(memory[offsets]).view(dtype).to(views.dtype).view(torch.uint8).numpy()
        for memory, offsets, dtype in _spans(views, i)
    ]
    return np.concatenate(parts).view(f"<u{views.dtype.itemsize}")


def _write(views: Views, i: int, bits: Bits) -> None:
    for memory, offsets, _ in _spans(views, i):
        memory[offsets], bits = bits[: len(offsets)], bits[len(offsets) :]


def _digest(bits: Bits) -> int:
    return int(fold(codec.sums_of(bits)[None], np.array([len(bits)]))[0])


def _entries(changes: Changes, i: int, like: Bits) -> tuple[Ints, Bits]:
    rows = slice(changes.starts[i], changes.starts[i] + changes.counts[i])
    values = changes.values.numpy().view(like.dtype)
    return changes.positions.numpy()[rows].astype(np.int64), values[rows]


def _changes(lists: list[tuple[Ints, Bits] | None], counts: Ints) -> Changes:
    listed = np.array([entries is not None for entries in lists], bool)
    present = [entries for entries in lists if entries is not None]
    positions = np.concatenate([np.zeros(0, np.int32), *(p.astype(np.int32) for p, _ in present)])
    values = np.concatenate([np.zeros(0, np.uint8), *(v.view(np.uint8) for _, v in present)])
    starts = np.where(listed, starts_of(counts * listed), UNLISTED)
    return Changes(torch.from_numpy(positions), torch.from_numpy(values), starts, counts)
