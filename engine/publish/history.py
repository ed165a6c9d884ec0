"""The publisher's past: the newest values, and a capped log of what each step replaced.

Subscribers may be at any recent version, and the trainer cannot wait for them or keep a copy for
each. So there is one copy, the *baseline*, and the way back from it. A *step* is a capture, or an
optimizer's writes between two, and its *tick* is its number: 0 is the weights at the start. Its
log lists the positions that it changed, with the values that they had before.

Say w[5] is 1 at tick 0, 2 at tick 1 and 3 at tick 2. The baseline holds 3, step 2 logs (5, 2) and
step 1 logs (5, 1). A subscriber at tick 0 needs (5, 1): merging logs keeps each position's oldest
value. Laying them over a copy, newest first, gives the weights at any tick. `rewind.py` does both.

A baseline is cut into batches, each with a lock and the tick that it has reached. A capture moves
them on one by one while readers work on the others, so packing starts before it has ended.

- Under its lock, a batch is exactly the weights at its tick, and each step up to that tick that
  changed it has a log for it.
- A segment that changed too much to list is UNLISTED in the log. There is no way back through it.
- Only the oldest steps are dropped, so those that remain have consecutive ticks.
- A capture that fails leaves a `broken` step, whose logs are true but which is never served.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from sparsesync.control.core.messages import NONE
from sparsesync.engine import settings, trace
from sparsesync.engine.layout.ownership import OwnedBoxes
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.region import Region
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.publish.snapshot import Baseline, read_bytes
from sparsesync.kernels.interface import UNLISTED, Changes, Kernels, OutOfMemory
from sparsesync.kernels.views import Views, starts_of

MAX_STEPS = 64


@dataclass(eq=False)
class HistoryStep:
    tick: int
    #: NONE for an optimizer step between versions.
    version: int
    #: The old values, by baseline and batch. A batch that the step did not change has none.
    logs: dict[tuple[Baseline, int], Changes] = field(default_factory=dict)
    nbytes: int = 0
    broken: bool = False


class History:
    def __init__(
        self,
        live: Live,
        share: OwnedBoxes,
        make_baseline: Callable[[Region, int], Baseline],
        bucket_bytes: int,
        history_bytes: int | None,
    ) -> None:
        self.owned = share.owned
        #: By group, each with the row of its first box.
        self.baselines: dict[int, tuple[Baseline, int]] = {}
        #: Oldest first. Replaced whole, so that other threads can read it.
        self.steps: tuple[HistoryStep, ...] = ()
        #: The tick and version just before the oldest step.
        self.floor = (0, NONE)
        self.newest = NONE
        self._changed = 0
        groups, firsts, counts = np.unique(self.owned.group, return_index=True, return_counts=True)
        for group, first, count in zip(groups.tolist(), firsts.tolist(), counts, strict=True):
            rows = np.arange(first, first + count)
            boxes, size = self.owned[rows], settings.segment_bytes(bucket_bytes)
            region = Region(live, share.rows[rows], boxes.offset, boxes.extent, size)
            batch_bytes = settings.batch_bytes(region.device, bucket_bytes)
            self.baselines[group] = make_baseline(region, batch_bytes), first
        owned_bytes = sum(baseline.region.nbytes for baseline, _ in self.baselines.values())
        default = settings.default_reserve(owned_bytes)
        self._cap_bytes = default if history_bytes is None else history_bytes
        # Even with no history, the newest step may use a few buckets, so that it travels sparse.
        self.step_cap_bytes = max(self._cap_bytes, settings.DEPTH * bucket_bytes)

    def begin(self, version: int) -> HistoryStep:
        step = HistoryStep(self.steps[-1].tick + 1 if self.steps else 1, version)
        self.steps += (step,)
        self.newest = max(self.newest, version)
        self._evict()
        return step

    def capture(
        self, step: HistoryStep, backends: KernelsByDevice, advanced: Callable[[], object]
    ) -> int:
        """Bring the baselines up to the live weights, and call `advanced` after each batch.

        Returns how many elements have changed since the last capture.
        """
        for baseline, _ in self.baselines.values():
            kernels = backends[baseline.region.device]
            reads = baseline.region.read(kernels, read_bytes(baseline.region, baseline.batch_bytes))
            for index, batch in enumerate(baseline.batches):
                first = next(reads)
                more = (batch.stop - batch.start - 1) // len(first[1])
                stretches = itertools.chain([first], itertools.islice(reads, more))
                self._advance(step, baseline, index, stretches, kernels)
                advanced()
        changed, self._changed = self._changed, 0
        return changed

    def advance(
        self,
        step: HistoryStep,
        baseline: Baseline,
        index: int,
        batch: slice,
        new: Views,
        kernels: Kernels,
    ) -> Changes:
        """Take one batch's new values, and log what they replace."""
        return self._advance(step, baseline, index, [(batch, new)], kernels)

    def _advance(
        self,
        step: HistoryStep,
        baseline: Baseline,
        index: int,
        stretches: Iterable[tuple[slice, Views]],
        kernels: Kernels,
    ) -> Changes:
        with baseline.locks[index], trace.span("capture"):
            logs: list[Changes] = []
            try:
                for rows, new in stretches:
                    self._compare(step, baseline, rows, new, kernels, logs)
                log = logs[0] if len(logs) == 1 else _joined(kernels, logs)
            except BaseException:
                # The batch may have moved on all the same, and then has no way back.
                count = baseline.batches[index].stop - baseline.batches[index].start
                self._record(step, baseline, index, Changes.none(count, kernels.device, UNLISTED))
                raise
            self._record(step, baseline, index, log)
        return log

    def _compare(
        self,
        step: HistoryStep,
        baseline: Baseline,
        rows: slice,
        new: Views,
        kernels: Kernels,
        logs: list[Changes],
    ) -> None:
        """Add these segments' logs to `logs`. A device that is short of memory takes halves."""
        left = self.step_cap_bytes - step.nbytes - sum(log.nbytes for log in logs)
        try:
            logs.append(baseline.advance(kernels, rows, new, left // (4 + new.dtype.itemsize)))
        except OutOfMemory:
            if not (half := len(new) // 2):
                raise
        else:
            return
        middle = rows.start + half
        self._compare(step, baseline, slice(rows.start, middle), new[:half], kernels, logs)
        self._compare(step, baseline, slice(middle, rows.stop), new[half:], kernels, logs)

    def _record(self, step: HistoryStep, baseline: Baseline, batch: int, log: Changes) -> None:
        """Call this with the batch's lock held."""
        changed = int(log.counts.sum())
        if changed or log.starts.min() == UNLISTED:
            step.logs[baseline, batch] = log
        baseline.ticks[batch] = step.tick
        step.nbytes += log.nbytes
        self._changed += changed
        self._evict()

    def tick_of(self, version: int) -> int | None:
        """None unless the history reaches back to that version."""
        if version == NONE:
            return None
        ticks = (s.tick for s in self.steps if s.version == version and not s.broken)
        return next(ticks, floor[0] if (floor := self.floor)[1] == version else None)

    def is_ageing(self, tick: int) -> bool:
        """Whether so much is newer than `tick` that it will not be here much longer."""
        newer = [step for step in self.steps if step.tick > tick]
        used = sum(step.nbytes for step in newer)
        return bool(newer) and (2 * len(newer) >= MAX_STEPS or 3 * used >= self._cap_bytes)

    def _evict(self) -> None:
        while len(self.steps) > 1:
            # The optimizer's steps since the last version count as one step.
            spans_versions = any(step.version != NONE for step in self.steps[:-1])
            cap_bytes = self._cap_bytes if spans_versions else self.step_cap_bytes
            if len(self.steps) <= MAX_STEPS and sum(s.nbytes for s in self.steps) <= cap_bytes:
                return
            oldest = self.steps[0]
            self.floor = oldest.tick, NONE if oldest.broken else oldest.version
            self.steps = self.steps[1:]


def _joined(kernels: Kernels, logs: list[Changes]) -> Changes:
    """The logs of consecutive segments as one, so that one call can pack them."""
    entries = np.array([len(log.positions) for log in logs])
    positions = kernels.empty(4 * int(entries.sum())).view(torch.int32)
    values = kernels.empty(sum(log.values.nbytes for log in logs))
    torch.cat([log.positions for log in logs], out=positions)
    torch.cat([log.values for log in logs], out=values)
    if values.is_cuda:
        torch.cuda.current_stream(values.device).synchronize()
    starts = [
        np.where(log.starts == UNLISTED, UNLISTED, log.starts + first)
        for log, first in zip(logs, starts_of(entries), strict=True)
    ]
    counts = np.concatenate([log.counts for log in logs])
    return Changes(positions, values, np.concatenate(starts), counts)
