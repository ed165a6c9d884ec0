"""The publisher's past: a snapshot of its own boxes, and a capped log of what each step replaced.

Steps are counted in ticks, from 0 for the weights as they were at the start. The snapshot is cut
into batches, each with a lock and the tick that it is at. A capture moves the batches on one by
one, while readers work on the others, so packing starts before the capture has ended.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from sparsesync.control.messages import NONE
from sparsesync.engine import settings, trace
from sparsesync.engine.live import Live
from sparsesync.engine.ownership import Share
from sparsesync.engine.region import Region, packed
from sparsesync.engine.worker import Toolbox
from sparsesync.kernels.interface import Changes
from sparsesync.kernels.views import Ints, starts_of

MAX_STEPS = 64


class Shelf:
    """The snapshot of one group of boxes, end to end."""

    def __init__(self, region: Region, memory: torch.Tensor, batch_bytes: int) -> None:
        self.region, self.memory, self.batch_bytes = region, memory, batch_bytes
        self.views = packed(region.dtype, memory, region.lengths)
        #: Where each box starts, in elements.
        self.starts = starts_of(region.extent.prod(axis=1))
        batches = list(region.batches(batch_bytes))
        self.batch_segments = batches[0].stop
        self.ticks = np.zeros(len(batches), np.int64)
        self.locks = [threading.Lock() for _ in batches]

    @contextlib.contextmanager
    def holding(self, batches: Ints) -> Iterator[None]:
        """Keep these batches, given in ascending order, at their ticks."""
        with contextlib.ExitStack() as stack:
            for batch in batches.tolist():
                stack.enter_context(self.locks[batch])
            yield


@dataclass(eq=False)
class Step:
    tick: int
    version: int
    #: The old values, by shelf and batch. A batch that a failed capture never reached has none.
    logs: dict[tuple[Shelf, int], Changes] = field(default_factory=dict)
    nbytes: int = 0
    changed: int = 0
    broken: bool = False


class History:
    def __init__(
        self,
        live: Live,
        share: Share,
        tools: Toolbox,
        *,
        bucket_bytes: int,
        history_bytes: int | None,
        pinned: bool,
    ) -> None:
        self.owned = share.owned
        #: By group, each with the row of its first box.
        self.shelves: dict[int, tuple[Shelf, int]] = {}
        #: Oldest first. Replaced whole, so that other threads can read it.
        self.steps: tuple[Step, ...] = ()
        #: The tick and version just before the oldest step.
        self.floor = (0, NONE)
        groups, firsts, counts = np.unique(self.owned.group, return_index=True, return_counts=True)
        for group, first, count in zip(groups.tolist(), firsts.tolist(), counts, strict=True):
            rows = np.arange(first, first + count)
            boxes, size = self.owned[rows], settings.segment_bytes(bucket_bytes)
            region = Region(live, share.rows[rows], boxes.offset, boxes.extent, size)
            self.shelves[group] = _shelve(region, tools, bucket_bytes, pinned), first
        snapshot_bytes = sum(shelf.memory.nbytes for shelf, _ in self.shelves.values())
        default = settings.default_reserve(snapshot_bytes)
        self._cap_bytes = default if history_bytes is None else history_bytes
        # Even with no history, the newest step may use a few buckets, so that it travels sparse.
        self._step_cap_bytes = max(self._cap_bytes, settings.DEPTH * bucket_bytes)

    def begin(self, version: int) -> Step:
        step = Step(self.steps[-1].tick + 1 if self.steps else 1, version)
        self.steps += (step,)
        return step

    def capture(self, step: Step, tools: Toolbox, advanced: Callable[[], object]) -> None:
        """Bring the snapshot up to the live weights, and call `advanced` after each batch."""
        for shelf, _ in self.shelves.values():
            kernels, entry_bytes = tools[shelf.region.device], 4 + shelf.region.dtype.itemsize
            for index, (batch, new) in enumerate(shelf.region.read(kernels, shelf.batch_bytes)):
                room = (self._step_cap_bytes - step.nbytes) // entry_bytes
                with shelf.locks[index], trace.span("capture"):
                    # Past a half, listing a segment costs more than it saves: it will go dense.
                    log = kernels.compare(
                        shelf.views[batch], new, advance=True, most=new.lengths // 2, room=room
                    )
                    step.logs[shelf, index] = log
                    shelf.ticks[index] = step.tick
                step.nbytes += log.nbytes
                step.changed += int(log.counts.sum())
                self._evict()
                advanced()
        self._evict()

    def tick_of(self, version: int) -> int | None:
        """None unless the history reaches back to that version."""
        if version == self.floor[1] != NONE:
            return self.floor[0]
        return next((s.tick for s in self.steps if s.version == version and not s.broken), None)

    def is_ageing(self, tick: int) -> bool:
        """Whether half of the history is newer than `tick`."""
        newer = [step for step in self.steps if step.tick > tick]
        used = sum(step.nbytes for step in newer)
        return bool(newer) and (2 * len(newer) >= MAX_STEPS or 3 * used >= self._cap_bytes)

    def _evict(self) -> None:
        while len(self.steps) > 1 and (
            len(self.steps) > MAX_STEPS or sum(s.nbytes for s in self.steps) > self._cap_bytes
        ):
            oldest = self.steps[0]
            self.floor = oldest.tick, NONE if oldest.broken else oldest.version
            self.steps = self.steps[1:]


def _shelve(region: Region, tools: Toolbox, bucket_bytes: int, pinned: bool) -> Shelf:
    kernels, nbytes = tools[region.device], region.nbytes
    if pinned and region.device.type == "cuda":
        memory = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    else:
        memory = kernels.empty(nbytes)
    shelf = Shelf(region, memory, settings.batch_bytes(region.device, bucket_bytes))
    for batch, views in region.read(kernels, shelf.batch_bytes):
        kernels.copy(views, shelf.views[batch])
    return shelf
