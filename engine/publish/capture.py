"""Reads a publisher rank's weights into its history, on a worker thread."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from sparsesync.engine.layout.ownership import Declaration, OwnedBoxes
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.region import Region
from sparsesync.engine.memory.weights import Weights
from sparsesync.engine.memory.worker import CallerStreams, KernelWorker, advising
from sparsesync.engine.publish import turns
from sparsesync.engine.publish.history import History, HistoryStep
from sparsesync.engine.publish.replicas import Replicas
from sparsesync.engine.publish.snapshot import Baseline, Snapshot
from sparsesync.engine.publish.snapshot_free import Journal, Stepper

T = TypeVar("T")


class Capturer:
    history: History

    def __init__(self, weights: Weights, stepper: Stepper | None) -> None:
        self._blank = turns.Blank(weights) if weights.takes_turns else None
        self._taker: turns.TurnTaker | None = None
        self.live = Live(self._blank or weights, writable=False, may_offload=stepper is None)
        self.worker = KernelWorker("capture")
        self._stepper = stepper
        self._journal = Journal(self.live, stepper.parameters()) if stepper else None

    def declare(self) -> Declaration:
        boxes = self._journal.boxes if self._journal else self.live.boxes
        return Declaration(self.live.catalog, boxes.to_bytes())

    def prepare(self) -> CallerStreams:
        """On the calling thread, before anything reads the weights."""
        self.live.weights.prepare()
        return CallerStreams(self.live.devices)

    async def start(
        self,
        caller: CallerStreams,
        share: OwnedBoxes,
        bucket_bytes: int,
        history_bytes: int | None,
        pinned: bool,
    ) -> None:
        """Remember the weights as they are now, as tick 0."""
        journal, backends = self._journal, self.worker.backends

        def make_baseline(region: Region, batch_bytes: int) -> Baseline:
            kernels = backends[region.device]
            if self._blank:
                batch_bytes = min(batch_bytes, turns.BATCH_BYTES)
            baseline = journal.make_baseline(region, batch_bytes, kernels) if journal else None
            return baseline or Snapshot(region, batch_bytes, kernels, pinned)

        def remember() -> None:
            with self.live.pinned(), caller.borrowed():
                caller.apply(backends)
                self._replicas = Replicas(self.live, share)
                self.history = History(self.live, share, make_baseline, bucket_bytes, history_bytes)
                if self._blank:
                    self._taker = turns.TurnTaker(self._blank, self.history, share, backends)
                    self._taker.fill()

        await self._run(remember)
        if journal and self._stepper:
            journal.open(self.history)
            self._stepper.attach(journal)

    async def capture(
        self, step: HistoryStep, caller: CallerStreams, advanced: Callable[[], None]
    ) -> tuple[int, dict[str, int]]:
        """Returns the changed elements, and the digests of replicas."""
        loop, backends = asyncio.get_running_loop(), self.worker.backends

        def capture() -> tuple[int, dict[str, int]]:
            with self.live.pinned(), caller.borrowed():
                caller.apply(backends)
                if self._journal:
                    self._journal.locate()
                notify = functools.partial(loop.call_soon_threadsafe, advanced)
                if self._taker:
                    return self._taker.capture(step, notify)
                changed = self.history.capture(step, backends, notify)
                return changed, self._replicas.digests(backends)

        return await self._run(capture)

    async def suspend(self) -> None:
        if self._journal:
            await self.worker.run(self._journal.suspend)

    async def resume(self, caller: CallerStreams) -> None:
        def locate() -> None:
            with self.live.pinned():
                caller.drain()
                if self._journal:
                    self._journal.locate()

        await self.worker.run(locate)

    async def _run(self, work: Callable[[], T]) -> T:
        # Values that are computed, cast or uploaded take their memory from torch.
        advice = 'pass snapshot="host" or optimizer=, or lower history_size'
        with advising(advice, torch.cuda.OutOfMemoryError):
            return await self.worker.run(work)

    def close(self) -> None:
        if self._stepper:
            self._stepper.detach()
        self.worker.close()
        vars(self).pop("history", None)  # The snapshot goes now, not with the last Update.
        self._journal = self._taker = None
