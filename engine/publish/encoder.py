"""Turns the history into bodies: finds what a subscriber holds, and packs the way from there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from operator import attrgetter

import numpy as np
import torch

from sparsesync.control.core.messages import NONE
from sparsesync.engine import settings, trace
from sparsesync.engine.codec.delta import body_bounds
from sparsesync.engine.memory.region import packed
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.publish.history import History, HistoryStep
from sparsesync.engine.publish.live_baseline import LiveBaseline
from sparsesync.engine.publish.past import StoredSegments
from sparsesync.engine.publish.rewind import StreamPart
from sparsesync.engine.publish.snapshot import Gone
from sparsesync.kernels.format import ALIGNMENT, RECORD, Digests, Form, aligned
from sparsesync.kernels.interface import UNLISTED, Changes, Kernels, OutOfMemory
from sparsesync.kernels.views import Ints, Table, Views


class _RewindTarget(Enum):
    """What a copy is rewound to."""

    #: Where a live baseline's batches are.
    NEWEST = auto()
    TARGET = auto()
    BASE = auto()


class Encoder:
    """Runs on one worker thread. It keeps up to a bucket of scratch for each device and use.

    A call may take more. Of that, only the host's copy of live weights outlasts the call.
    """

    def __init__(self, history: History, backends: KernelsByDevice, bucket_bytes: int) -> None:
        self._history, self._backends, self._bucket_bytes = history, backends, bucket_bytes
        self._scratch: dict[tuple[torch.device, _RewindTarget], torch.Tensor] = {}

    def room(self, part: StreamPart, base: int) -> int:
        """The bytes that `pack` should be given."""
        if base == NONE:
            return self._bucket_bytes
        region = part.rewinder.baseline.region
        # A small model needs no large buffer, even if all of it has changed.
        whole = (region.nbytes // ALIGNMENT + len(region)) * ALIGNMENT
        most = settings.pack_bytes(region.device, self._bucket_bytes)
        return min(most, max(whole, self._bucket_bytes))

    def fitting(self, part: StreamPart) -> list[tuple[slice, StreamPart]]:
        """Cut into parts that one call can pack in the dense form."""
        return part.cut(part.count_in(self._bucket_bytes))

    def find(self, part: StreamPart, target: int, digests: Digests, *, search: bool) -> Ints:
        """For each segment, the last tick up to `target` at which it had a digest, or NONE.

        Each has a column of `digests`. Only the target is tried, unless `search` is set.
        """
        try:
            return self._find(part, target, digests, search)
        except OutOfMemory:
            if len(part) == 1:
                raise
        halves = slice(len(part) // 2), slice(len(part) // 2, None)
        found = [self.find(part[rows], target, digests[:, rows], search=search) for rows in halves]
        return np.concatenate(found)

    def _find(self, part: StreamPart, target: int, digests: Digests, search: bool) -> Ints:
        found = np.full(len(part), NONE)
        kernels = self._backends[part.rewinder.device]
        with self._reading(part):
            steps = self._history.steps
            for rows, subpart in part.cut(self._copiable(part)):
                ticks, views = found[rows], self._at(subpart, target, steps)
                ticks[(kernels.digest(views) == digests[:, rows]).any(axis=0)] = target
                if not search or (ticks != NONE).all():
                    continue
                views = self._copy(subpart, views, _RewindTarget.BASE)
                for step in reversed(subpart.touching([s for s in steps if s.tick <= target])):
                    lost = subpart.undo(kernels, [step], views)
                    equal = (kernels.digest(views) == digests[:, rows]).any(axis=0)
                    ticks[equal & (ticks == NONE)] = step.tick - 1
                    if (lost | (ticks != NONE)).all():
                        break
        return found

    def pack(
        self, part: StreamPart, base: int, target: int, form: Form, out: torch.Tensor
    ) -> Table:
        """Pack as many of the segments as fit, from the tick `base` (or NONE, for dense)."""
        while True:
            try:
                return self._pack(part, base, target, form, out)
            except OutOfMemory:
                if len(part) == 1:
                    raise
            part = part[: len(part) // 2]

    def first_digests(self, part: StreamPart) -> Digests | None:
        """Of the segments at tick 0, or None if the history no longer reaches that."""
        try:
            _memory, views = self._first(part)
        except (Gone, OutOfMemory):
            return None
        return self._backends[part.rewinder.device].digest(views)

    def pack_from_earlier_run(
        self,
        part: StreamPart,
        legs: list[StoredSegments],
        claims: Digests,
        target: int,
        form: Form,
        out: torch.Tensor,
    ) -> Table:
        """Pack segments that would fit in the dense form, from a base before this run.

        Each has a column of `claims`, and is dense unless that base has one of those digests.
        """
        kernels = self._backends[part.rewinder.device]
        try:
            copies = [self._first(leg.stored) for leg in legs]
            origins = np.zeros(sum(len(leg.spans) for leg in legs), np.int64)
            for leg, (memory, views) in zip(legs, copies, strict=True):
                leg.replay(kernels, views)
                origins[leg.spans] = memory.data_ptr() + leg.origins * views.dtype.itemsize
            with self._reading(part):
                old = part.rewinder.moved(part.segments, origins)
                new = self._at(part, target, self._history.steps)
                most = new.lengths // 2
                changes = kernels.compare(old, new, advance=False, most=most, room=int(most.sum()))
                is_held = (kernels.digest(old) == claims).any(axis=0)
                changes = replace(changes, starts=np.where(is_held, changes.starts, UNLISTED))
                return kernels.pack(new, changes, form, out)
        except (Gone, OutOfMemory):
            return self.pack(part, NONE, target, form, out)

    def _first(self, part: StreamPart) -> tuple[torch.Tensor, Views]:
        """A contiguous copy of the segments at tick 0, and the memory that it lies in."""
        kernels = self._backends[part.rewinder.device]
        with self._reading(part):
            memory = kernels.empty(part.views.nbytes)
            copy = packed(part.rewinder.dtype, memory, part.views.lengths)
            for rows, subpart in part.cut(self._copiable(part)):
                kernels.copy(self._at(subpart, 0, self._history.steps), copy[rows])
        return memory, copy

    def _pack(
        self, part: StreamPart, base: int, target: int, form: Form, out: torch.Tensor
    ) -> Table:
        baseline, kernels = part.rewinder.baseline, self._backends[part.rewinder.device]
        with self._reading(part):
            steps = self._history.steps
            is_newest = not self._later(part, target, steps)

            def packed_by(count: int, read: Callable[[StreamPart], Views]) -> Table:
                runs = self._changes(part, base, target, steps, count, out.nbytes, read)
                return _write(kernels, runs, form, out)

            def rewound(subpart: StreamPart) -> Views:
                return self._at(subpart, target, steps)

            if not is_newest:
                return packed_by(self._copiable(part), rewound)
            # The usual case needs no copy, because the baseline is the target.
            if not isinstance(baseline, LiveBaseline):
                return packed_by(len(part), attrgetter("views"))
            # A live one has digests only of its own segments. Others are cut from a checked copy.
            if part.rewinder.native and base != NONE and baseline.is_at_rest(part.batches):
                records = packed_by(len(part), attrgetter("views"))
                if baseline.vouches_for(kernels, part.segments[: len(records)], records):
                    return records
            return packed_by(_checkable(part), rewound)

    def _changes(
        self,
        part: StreamPart,
        base: int,
        target: int,
        steps: Sequence[HistoryStep],
        count: int,
        room: int,
        read: Callable[[StreamPart], Views],
    ) -> Iterator[tuple[Views, Changes]]:
        """The segments at `target` with what they were at `base`, at most `count` at a time."""
        device = part.rewinder.device
        between = [step for step in steps if base < step.tick <= target]
        is_known = base != NONE and len(between) == target - base
        between = part.touching(between) if is_known else []
        if len(between) > 1:
            # What is merged but does not fit is merged again. Powers of two keep the cuts few.
            fitting = max(room // max(part.listed_bytes(between), 1), 1)
            count = 1 << (fitting.bit_length() - 1) if fitting < count else count
        for _, subpart in part.cut(count):
            new = read(subpart)
            if touching := subpart.touching(between):
                yield new, subpart.changes(self._backends[device], touching, new)
            else:
                yield new, Changes.none(len(new), device, 0 if is_known else UNLISTED)

    def _copiable(self, part: StreamPart) -> int:
        """How many of the segments to rewind at a time."""
        count = part.count_in(settings.scratch_bytes(part.rewinder.device, self._bucket_bytes))
        is_live = isinstance(part.rewinder.baseline, LiveBaseline)
        return min(count, _checkable(part)) if is_live else count

    def _later(
        self, part: StreamPart, target: int, steps: Sequence[HistoryStep]
    ) -> list[HistoryStep]:
        """The steps that have changed the baseline since `target`."""
        if max(part.ticks) == target:
            return []
        later = [step for step in steps if step.tick > target]
        if len(later) != steps[-1].tick - target:
            raise Gone
        return part.touching(later)

    def _at(self, part: StreamPart, target: int, steps: Sequence[HistoryStep]) -> Views:
        later, views = self._later(part, target, steps), self._newest(part)
        if later:
            views = self._copy(part, views, _RewindTarget.TARGET)
            if part.undo(self._backends[part.rewinder.device], later, views).any():
                raise Gone
        return views

    def _newest(self, part: StreamPart) -> Views:
        baseline, kernels = part.rewinder.baseline, self._backends[part.rewinder.device]
        if not isinstance(baseline, LiveBaseline):
            return part.views
        nbytes = int(baseline.region.lengths[part.sources].sum()) * part.rewinder.dtype.itemsize
        copy, views = part.in_copy(self._memory(part, _RewindTarget.NEWEST, nbytes))
        baseline.copy_out(kernels, part.batches, part.sources, copy)
        return views

    @contextlib.contextmanager
    def _reading(self, part: StreamPart) -> Iterator[None]:
        try:
            with part.rewinder.baseline.reading(part.batches), trace.span("pack"):
                yield
        finally:
            for (device, slot), memory in list(self._scratch.items()):
                # Each pull may need the newest. The host, unlike a GPU, has no cache to keep it in.
                is_kept = slot is _RewindTarget.NEWEST and device.type == "cpu"
                if memory.nbytes > self._bucket_bytes and not is_kept:
                    del self._scratch[device, slot]

    def _copy(self, part: StreamPart, views: Views, slot: _RewindTarget) -> Views:
        copy = packed(views.dtype, self._memory(part, slot, views.nbytes), views.lengths)
        self._backends[part.rewinder.device].copy(views, copy)
        return copy

    def _memory(self, part: StreamPart, slot: _RewindTarget, nbytes: int) -> torch.Tensor:
        """What is put there lasts until the slot's next use."""
        key, kernels = (part.rewinder.device, slot), self._backends[part.rewinder.device]
        if key not in self._scratch or self._scratch[key].nbytes < nbytes:
            self._scratch.pop(key, None)
            self._scratch[key] = kernels.empty(max(nbytes, self._bucket_bytes))
        return self._scratch[key]


def _checkable(part: StreamPart) -> int:
    """How many of the segments to cut from one copy of a live baseline's."""
    count = part.count_in(min(part.rewinder.baseline.batch_bytes, settings.TEMPORARY_BYTES))
    return max(count * len(part) // max(len(part.sources), len(part)), 1)


def _write(
    kernels: Kernels, runs: Iterable[tuple[Views, Changes]], form: Form, out: torch.Tensor
) -> Table:
    """Pack runs of segments end to end, for as long as they fit."""
    tables: list[Table] = []
    for views, changes in runs:
        if tables:
            out = out[int(aligned(tables[-1]["size"]).sum()) :]
        fit = _fit(views, changes, form, out.nbytes)
        if fit == len(views):
            tables.append(kernels.pack(views, changes, form, out))
            continue
        if fit:
            tables.append(kernels.pack(views[:fit], changes[:fit], form, out))
        break
    return tables[0] if len(tables) == 1 else np.concatenate(tables, dtype=RECORD)


def _fit(views: Views, changes: Changes, form: Form, room: int) -> int:
    """How many of the segments are sure to fit in `room` bytes."""
    width = views.dtype.itemsize
    if form != Form.DENSE and changes.starts.min() != UNLISTED:
        padding = len(views) * (4 + ALIGNMENT)
        if int(changes.counts.sum()) * (4 + width) + padding <= room:
            return len(views)
    bounds = np.cumsum(body_bounds(changes, views.lengths, width, form))
    return int(np.searchsorted(bounds, room, side="right"))
