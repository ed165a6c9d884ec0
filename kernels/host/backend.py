"""The Kernels protocol over the C++ extension. Results are allocated here and filled there."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from sparsesync.kernels.format import RECORD, Digests, Sums, element_of
from sparsesync.kernels.host import _native
from sparsesync.kernels.host_memory import HostMemory
from sparsesync.kernels.interface import OVERLAY, Changes, Logs, Selection, Unpacked
from sparsesync.kernels.views import CASTS, SEGMENT, SPAN, Ints, Table, Views, starts_of

_CPU = torch.device("cpu")
_MOST_ROOM = 1 << 62


def instruction_sets() -> list[str]:
    """Those that this CPU runs, the fastest first. "portable" is always among them."""
    return _native.instruction_sets()


class HostKernels(HostMemory):
    """With `threads=None`, each call uses up to `torch.get_num_threads()` threads."""

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"host ({instruction_set})"
        self._threads = threads
        self._instance = _native.create(instruction_set)

    @property
    def threads(self) -> int:
        return self._threads or torch.get_num_threads()

    def digest(self, views: Views) -> Digests:
        digests = np.empty(len(views), np.uint64)
        _native.digest(self._instance, self.threads, _views(views), digests)
        return digests

    def copy(self, source: Views, target: Views) -> None:
        _native.copy(self._instance, self.threads, _views(source), _views(target))

    def compare(self, old: Views, new: Views, *, advance: bool, most: Ints, room: int) -> Changes:
        starts, counts = np.empty(len(old), np.int64), np.empty(len(old), np.int64)
        threads, width = self.threads, old.dtype.itemsize
        listed = _native.compare(
            self._instance,
            threads,
            _views(old),
            _views(new),
            advance,
            np.ascontiguousarray(most, np.int64),
            min(room, _MOST_ROOM),
            starts,
            counts,
        )
        changes = self._allocate(listed, width, starts, counts)
        _native.collect(self._instance, threads, _changes(changes), width)
        return changes

    def pack(self, new: Views, changes: Changes, form: int, out: torch.Tensor) -> Table:
        records = np.empty(len(new), RECORD)
        _native.pack(
            self._instance,
            self.threads,
            _views(new),
            _changes(changes),
            form,
            _memory(out),
            records,
        )
        return records

    def unpack(self, base: Views, records: Table, data: torch.Tensor) -> Unpacked:
        n, entries = len(base), int(records["count"].sum())
        starts, counts = np.empty(n, np.int64), np.empty(n, np.int64)
        changes = self._allocate(entries, base.dtype.itemsize, starts, counts)
        valid, shift = np.empty(n, np.bool_), np.empty((n, 2), np.uint64)
        digests, results = np.empty(n, np.uint64), np.empty(n, np.uint64)
        _native.unpack(
            self._instance,
            self.threads,
            _views(base),
            np.ascontiguousarray(records, RECORD),
            _memory(data),
            _changes(changes),
            valid,
            digests,
            results,
            shift,
        )
        return Unpacked(changes, valid, digests, results, shift)

    def swap(self, views: Views, changes: Changes) -> Sums:
        shift = np.empty((len(views), 2), np.uint64)
        _native.swap(self._instance, self.threads, _views(views), _changes(changes), shift)
        return shift

    def exchange(
        self, sparse: Sequence[tuple[Views, Changes]], dense: Sequence[tuple[Views, Views]]
    ) -> list[Sums]:
        for one, other in dense:
            _native.trade(self._instance, self.threads, _views(one), _views(other))
        return [self.swap(views, changes) for views, changes in sparse]

    def overlay(self, jobs: Table, width: int) -> None:
        _native.overlay(self._instance, self.threads, np.ascontiguousarray(jobs, OVERLAY), width)

    def select(self, selection: Selection, logs: Logs, width: int) -> Changes:
        threads, found = self.threads, np.empty(logs.counts.size, np.int64)
        _native.select(self._instance, threads, selection.with_logs(logs), width, found)
        by_job = self._allocate(int(found.sum()), width, starts_of(found), found)
        _native.collect(self._instance, threads, _changes(by_job), width)
        return selection.changes(by_job.positions, by_job.values, found)

    def merge(self, new: Views, logs: Logs) -> Changes:
        room = np.minimum(logs.counts.sum(axis=0), new.lengths)
        changes = self._allocate(int(room.sum()), new.dtype.itemsize, starts_of(room), room)
        table = np.stack([logs.positions.T, logs.values.T, logs.counts.T], axis=-1).ravel()
        _native.merge(self._instance, self.threads, _views(new), table, _changes(changes))
        return changes

    def _allocate(self, entries: int, width: int, starts: Ints, counts: Ints) -> Changes:
        positions = torch.empty(entries, dtype=torch.int32, device=_CPU)
        return Changes(positions, self.empty(entries * width), starts, counts)


@functools.cache
def _element(dtype: torch.dtype) -> tuple[int, ...]:
    element, cast = element_of(dtype), CASTS.index(dtype) if dtype in CASTS else 0
    nans = _bfloat16_nan(torch.float32), _bfloat16_nan(torch.float16)
    return element.width, element.exponent_shift, element.exponent_bits, cast, *nans


def _bfloat16_nan(source: torch.dtype) -> int:
    """The bits of a NaN cast to bfloat16: torch's vector and scalar code give different ones."""
    nans = torch.full((64,), torch.nan, dtype=source, device=_CPU).to(torch.bfloat16)
    return int(nans.view(torch.int16)[0]) & 0xFFFF


def _views(views: Views) -> _native._Views:
    spans = np.ascontiguousarray(views.spans, SPAN)
    return _element(views.dtype), spans, np.ascontiguousarray(views.segments, SEGMENT)


def _memory(tensor: torch.Tensor) -> _native._Memory:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("the host kernels need contiguous buffers in host memory")
    return tensor.data_ptr(), tensor.nbytes


def _changes(changes: Changes) -> _native._Changes:
    return (
        _memory(changes.positions),
        _memory(changes.values),
        np.require(changes.starts, np.int64, ["C", "W"]),
        np.require(changes.counts, np.int64, ["C", "W"]),
    )
