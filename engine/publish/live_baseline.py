"""Snapshot-free mode's baseline: the live weights, and a digest of what each segment should be.

An optimizer writes a few segments at a time. They are copied first and compared after, which gives
a *note*: a log of just those segments. When its step ends, a batch's notes are merged into one log
of the history. Two chunks of parameters may share a segment, which then has a note from each.

So a segment's values at its batch's tick are:

1. the live weights, or their copy while a write is under way,
2. with the batch's notes laid over them, newest first.

No lock is held while the user's code runs, and that code may publish, wait for subscribers or step
another optimizer. It may also write to the weights at any time, so digests vouch for everything. A
segment that is not as it was left becomes unlisted, and so travels dense. A read that finds one is
refused. What is checked is the digest that packing finds, or that of a copy. Digests taken before
and after would miss a write that is undone again, such as a swap to averaged weights.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsesync.engine.codec.delta import body_bounds
from sparsesync.engine.layout.plan import rows_of
from sparsesync.engine.memory.region import Region
from sparsesync.engine.publish.snapshot import Baseline, Gone
from sparsesync.kernels.format import Digests, Form
from sparsesync.kernels.interface import OVERLAY, UNLISTED, Changes, Kernels, Logs, OutOfMemory
from sparsesync.kernels.views import Ints, Mask, Table, Views

logger = logging.getLogger("sparsesync")


@dataclass(frozen=True, eq=False)
class _Write:
    segments: Ints
    copy: Views


@dataclass(frozen=True, eq=False)
class _Note:
    segments: Ints
    log: Changes


class LiveBaseline(Baseline):
    """A batch's writes, notes and digests are guarded by its lock. Segments always ascend."""

    def __init__(self, region: Region, batch_bytes: int, kernels: Kernels) -> None:
        super().__init__(region, batch_bytes)
        #: At each batch's tick, and after its notes.
        self._digests = kernels.digest(region.views)
        self._noted_digests = self._digests.copy()
        self._writes: list[list[_Write]] = [[] for _ in self.batches]
        self._notes: list[list[_Note]] = [[] for _ in self.batches]
        self._storages: list[list[tuple[weakref.ref[torch.UntypedStorage], int]]] | None = None
        self._ending_thread: int | None = None

    @property
    def is_located(self) -> bool:
        return self.views is self.region.views and self._held(range(len(self.batches))) is not None

    def locate(self, shards: Sequence[torch.Tensor] | None) -> None:
        """Note where the tensors are now, without keeping them alive; or with None, forget it."""
        region = self.region
        with self.holding(range(len(self.batches))):
            self._storages = None
            if shards is None:
                return
            self.views, by_batch = region.views, []
            for batch in self.batches:
                first = np.searchsorted(self.starts, batch.start * region.length, "right") - 1
                end = np.searchsorted(self.starts, batch.stop * region.length)
                storages = {shards[row].untyped_storage() for row in region.rows[first:end]}
                by_batch.append([(weakref.ref(s), s.data_ptr()) for s in storages])
            self._storages = by_batch

    def uncovered(self, batch: int, segments: Ints) -> Ints:
        """Those that no write under way will log."""
        for write in self._writes[batch]:
            segments = np.setdiff1d(segments, write.segments, True)
        return segments

    def begin_write(self, kernels: Kernels, batch: int, segments: Ints, copy: Views) -> None:
        kernels.copy(self.region.views[rows_of(segments)], copy)
        with self.locks[batch]:
            self._writes[batch].append(_Write(segments, copy))

    def end_write(self, kernels: Kernels, batch: int, room_bytes: int) -> int:
        """Note what the batch's latest write did. Returns how much of the room that took."""
        with self.locks[batch]:
            return self._note(kernels, batch, self._writes[batch].pop(), room_bytes)

    def has_notes(self, batch: int) -> bool:
        return bool(self._notes[batch])

    @contextlib.contextmanager
    def ending_step(self) -> Iterator[None]:
        """Meanwhile this thread's `advance` takes the notes in, and looks for no other write."""
        self._ending_thread = threading.get_ident()
        try:
            yield
        finally:
            self._ending_thread = None

    def advance(self, kernels: Kernels, batch: slice, new: Views, room: int) -> Changes:
        index, room_bytes = batch.start // self.batch_segments, room * (4 + new.dtype.itemsize)
        for write in self._writes[index]:
            room_bytes -= self._note(kernels, index, write, room_bytes)
        inside, outside = [], []
        for note in self._notes[index]:
            is_inside = (batch.start <= note.segments) & (note.segments < batch.stop)
            inside += _part_of(note, is_inside)
            outside += _part_of(note, ~is_inside)
        log, digests = self._merged(kernels, inside, batch.start, new), self._noted_digests[batch]
        if threading.get_ident() != self._ending_thread:
            found = kernels.digest(new)
            is_bypassed, digests = _bypassed(found != digests), found
            starts = np.where(is_bypassed, UNLISTED, log.starts)
            log = replace(log, starts=starts, counts=np.where(is_bypassed, new.lengths, log.counts))
        self._notes[index] = outside
        self._digests[batch] = self._noted_digests[batch] = digests
        return log

    @contextlib.contextmanager
    def reading(self, batches: list[int]) -> Iterator[None]:
        with super().reading(batches):
            if (held := self._held(batches)) is None:
                raise Gone
            try:
                yield
            finally:
                held.clear()

    def is_at_rest(self, batches: list[int]) -> bool:
        """While reading: whether `views` should hold these batches as they are at their ticks."""
        return not any(self._writes[batch] or self._notes[batch] for batch in batches)

    def vouches_for(self, kernels: Kernels, segments: Ints, records: Table) -> bool:
        """While reading: whether bodies that were packed straight from `views` are true."""
        if (records["result"] != self._digests[segments]).any():
            return False
        # The values of these were fetched after their digest had been taken.
        again = segments[(records["form"] != Form.COMPACT.value) & (records["size"] > 0)]
        return not len(again) or self._are_intact(kernels, again, self.views[rows_of(again)])

    def copy_out(self, kernels: Kernels, batches: list[int], segments: Ints, copy: Views) -> None:
        """While reading: fill a contiguous copy with the segments at their ticks, or raise Gone."""
        kernels.copy(self.views[rows_of(segments)], copy)
        for batch in batches:
            for write in self._writes[batch]:
                _, ours, theirs = np.intersect1d(segments, write.segments, True, True)
                kernels.copy(write.copy[theirs], copy[ours])
            for note in reversed(self._notes[batch]):
                _, ours, theirs = np.intersect1d(segments, note.segments, True, True)
                _lay(kernels, note.log[theirs], copy[ours])
        if not self._are_intact(kernels, segments, copy):
            raise Gone

    def _are_intact(self, kernels: Kernels, segments: Ints, views: Views) -> bool:
        return bool((kernels.digest(views) == self._digests[segments]).all())

    def _note(self, kernels: Kernels, batch: int, write: _Write, room_bytes: int) -> int:
        """Bring the write's copy up to the weights. If that fails, it counts as bypassed."""
        segments, copy = write.segments, write.copy
        new, stretch = self.region.views[rows_of(segments)], slice(int(segments[0]), None)
        try:
            log = self.compare(kernels, stretch, copy, new, room_bytes // (4 + new.dtype.itemsize))
        except OutOfMemory:
            if not (half := len(segments) // 2):
                raise
        else:
            before, after = _both_digests(kernels, copy, log)
            is_listed = log.starts != UNLISTED
            log.starts[_bypassed(is_listed & (before != self._noted_digests[segments]))] = UNLISTED
            self._notes[batch].append(_Note(segments, log))
            self._noted_digests[segments] = after
            return log.nbytes
        used = 0
        for rows in slice(half), slice(half, None):
            used += self._note(
                kernels, batch, _Write(segments[rows], copy[rows]), room_bytes - used
            )
        return used

    def _merged(self, kernels: Kernels, notes: list[_Note], first: int, new: Views) -> Changes:
        """One log for the consecutive segments `new`, of which the first is `first`."""
        if len(notes) == 1 and len(notes[0].segments) == len(new):
            return notes[0].log
        depths, counts = np.zeros((2, len(new)), np.int64)
        logs, lost = Logs.none(len(notes), len(new)), np.zeros(len(new), bool)
        for note in notes:
            rows = note.segments - first
            logs.point((depths[rows], rows), note.log, new.dtype.itemsize)
            depths[rows] += 1
            counts[rows] += note.log.counts
            lost[rows] |= note.log.starts == UNLISTED
        steps = slice(depths.max())
        log = kernels.merge(
            new, Logs(logs.positions[steps], logs.values[steps], logs.counts[steps])
        )
        log.starts[lost], log.counts[lost] = UNLISTED, counts[lost]
        return log

    def _held(self, batches: Sequence[int]) -> list[torch.UntypedStorage] | None:
        """Strong references to the batches' storages, if they are all still where they were."""
        if self._storages is None:
            return None
        held = []
        for batch in batches:
            for reference, address in self._storages[batch]:
                if (storage := reference()) is None or storage.data_ptr() != address:
                    return None
                held.append(storage)
        return held


def _part_of(note: _Note, chosen: Mask) -> list[_Note]:
    return [_Note(note.segments[chosen], note.log[chosen])] if chosen.any() else []


def _both_digests(kernels: Kernels, new: Views, log: Changes) -> tuple[Digests, Digests]:
    """Before and after the listed changes. Packing finds both in one read."""
    is_listed = log.starts != UNLISTED
    listed = replace(log, starts=log.starts * is_listed, counts=log.counts * is_listed)
    room = int(body_bounds(listed, new.lengths, new.dtype.itemsize, Form.PLAIN).sum())
    records = kernels.pack(new, listed, Form.PLAIN, kernels.empty(room))
    return records["base"], records["result"]


def _lay(kernels: Kernels, log: Changes, copy: Views) -> None:
    """Write the listed values to contiguous segments."""
    width, logs, jobs = copy.dtype.itemsize, Logs.none(1, len(copy)), np.zeros(len(copy), OVERLAY)
    logs.point(0, log, width)
    jobs["positions"], jobs["values"], jobs["count"] = logs.positions, logs.values, logs.counts
    jobs["address"], jobs["ndim"] = copy.spans["address"][copy.segments["span"]], 1
    jobs["high"] = copy.lengths - 1
    jobs["shape"][:, 0] = jobs["extent"][:, 0] = copy.lengths
    kernels.overlay(jobs, width)


def _bypassed(mask: Mask) -> Mask:
    if mask.any():
        _warn_of_bypass()
    return mask


@functools.cache
def _warn_of_bypass() -> None:
    logger.warning("weights were written outside optimizer.step(), so their segments travel dense")
