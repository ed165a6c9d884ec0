"""A relay's downstream side for one run: a publisher that keeps the upstream's names and numbers.

Its snapshot advances a batch at a time, as the host copy's parts become complete, so subscribers
pull while the rest is still on its way. They may commit a version only once it is sealed.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

import numpy as np

from sparsesync.engine.memory.weights import Weights
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.publish.offered import OfferedWeights
from sparsesync.engine.publish.port import ControlPort
from sparsesync.engine.publish.serving import Role, ServedRun, ServingOptions
from sparsesync.kernels.views import Mask


@contextlib.asynccontextmanager
async def serve_copy(
    run: str, epoch: int, copy: Weights, port: ControlPort, options: ServingOptions
) -> AsyncIterator[ServedRun]:
    """It starts from the copy as it is: after a restart upstream, subscribers still hold that."""
    with contextlib.closing(OfferedWeights(copy, None)) as weights:
        size = options.bucket_bytes_for(weights)
        role = await weights.worker.run(lambda: Role.of(run, epoch, [weights.declare()], 0, size))
        served = ServedRun(role, weights, port, options)
        try:
            await served.start(CallerStreams([]))
            yield served
        finally:
            await served.close()


class Forwarded:
    """One version on its way from the host copy into the history. Making it begins the version."""

    def __init__(self, served: ServedRun, version: int) -> None:
        self._served, self._changed = served, 0
        self._batches = [
            (baseline, index, batch)
            for baseline, _ in served.capturer.history.baselines.values()
            for index, batch in enumerate(baseline.region.batches(baseline.batch_bytes))
        ]
        self._captured = np.zeros(len(self._batches), bool)
        _, self._step = served.begin(version)

    async def capture(self, complete: Mask | None = None) -> None:
        """Take in those batches of the host copy, or all, that have not been yet."""
        history, worker = self._served.capturer.history, self._served.weights.worker
        loop, advanced = asyncio.get_running_loop(), self._served.advanced.notify
        fresh = ~self._captured if complete is None else complete & ~self._captured
        self._captured |= fresh

        def capture() -> None:
            for number in np.flatnonzero(fresh):
                baseline, index, batch = self._batches[number]
                kernels, new = worker.backends[baseline.region.device], baseline.region.views[batch]
                log = history.advance(self._step, baseline, index, batch, new, kernels)
                self._changed += int(log.counts.sum())
                loop.call_soon_threadsafe(advanced)

        if fresh.any():
            await worker.run(capture)

    async def seal(self) -> None:
        """All of the version is in the host copy, and has been checked."""
        await self.capture()
        self._served.end(self._step, self._changed, {})

    def abandon(self) -> None:
        self._served.abandon(self._step)
