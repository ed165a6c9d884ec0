"""Reads a publisher rank's weights into its history."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable

from sparsesync.engine.layout.ownership import OwnedBoxes
from sparsesync.engine.memory.region import Region
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.publish import turns
from sparsesync.engine.publish.history import History, HistoryStep
from sparsesync.engine.publish.live_baseline import LiveBaseline
from sparsesync.engine.publish.offered import OfferedWeights
from sparsesync.engine.publish.replicas import Replicas
from sparsesync.engine.publish.snapshot import Baseline, Snapshot
from sparsesync.engine.publish.snapshot_free import Journal


class Capturer:
    def __init__(
        self,
        weights: OfferedWeights,
        share: OwnedBoxes,
        bucket_bytes: int,
        history_bytes: int | None,
        pinned: bool,
    ) -> None:
        """Inside `weights.read`: remember the weights as they are now, as tick 0."""
        stepped, blank, backends = weights.stepped, weights.blank, weights.worker.backends

        def make_baseline(region: Region, batch_bytes: int) -> Baseline:
            kernels = backends[region.device]
            if blank:
                batch_bytes = min(batch_bytes, turns.BATCH_BYTES)
            if stepped and stepped.is_own_baseline(region):
                return LiveBaseline(region, batch_bytes, kernels)
            return Snapshot(region, batch_bytes, kernels, pinned)

        self._weights, self._replicas = weights, Replicas(weights.live, share)
        self.history = History(weights.live, share, make_baseline, bucket_bytes, history_bytes)
        self._taker = turns.TurnTaker(blank, self.history, share, backends) if blank else None
        if self._taker:
            self._taker.fill()
        self._journal = Journal(stepped, self.history) if stepped else None
        if self._journal and weights.stepper:
            weights.stepper.attach(self._journal)

    async def capture(
        self, step: HistoryStep, caller: CallerStreams, advanced: Callable[[], None]
    ) -> tuple[int, dict[str, int]]:
        """Returns the changed elements, and the digests of replicas."""
        weights, backends = self._weights, self._weights.worker.backends
        notify = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, advanced)

        def capture() -> tuple[int, dict[str, int]]:
            if self._journal:
                self._journal.locate()
            if self._taker:
                return self._taker.capture(step, notify)
            changed = self.history.capture(step, backends, notify)
            return changed, self._replicas.digests(backends)

        return await weights.read(caller, capture)

    async def suspend(self) -> None:
        if self._journal:
            await self._weights.worker.run(self._journal.suspend)

    async def resume(self, caller: CallerStreams) -> None:
        def locate() -> None:
            with self._weights.live.pinned():
                caller.drain()
                if self._journal:
                    self._journal.locate()

        await self._weights.worker.run(locate)
