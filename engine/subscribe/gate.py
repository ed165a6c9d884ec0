"""The one way to a subscriber's weights, open only while the user is in a call that allows it."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

from sparsesync.control.errors import Error
from sparsesync.control.tasks import Signal, stop
from sparsesync.engine.layout.boxes import Catalog
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.worker import CallerStreams, KernelWorker
from sparsesync.engine.subscribe.staging_memory import Limits, StagingMemory
from sparsesync.engine.subscribe.trail import Trail
from sparsesync.kernels.interface import OutOfMemory

T = TypeVar("T")


class Gate:
    """Staging goes on from one `stage()` call to the next, but between calls it waits here."""

    def __init__(self, changed: Signal, limits: Limits, live: Live | None = None) -> None:
        """With no `live`, the weights are made once a run is described: see `weights_for`."""
        self._live = live
        self.worker = KernelWorker("unpack")
        self.backends = self.worker.backends
        self.memory = StagingMemory(limits, self.backends)
        self.trail = Trail(self.memory.limits.trail_bytes)
        self.suspended = False
        self._changed = changed
        self._callers: list[CallerStreams] = []
        self._calls = self._urgent = 0
        self._eased = Signal()
        self._tidying: asyncio.Task[None] | None = None
        # These two belong to the worker's thread.
        self._followed: CallerStreams | None = None
        self._pinned = False
        #: The same weights under names that an earlier run had, while its tracks still use them.
        self._former = weakref.WeakSet[Live]()

    @property
    def live(self) -> Live | None:
        return self._live

    @property
    def is_open(self) -> bool:
        return bool(self._callers) and not self.suspended

    @property
    def call(self) -> int | None:
        """The number of the latest call, while the gate is open."""
        return self._calls if self.is_open else None

    @property
    def caller(self) -> CallerStreams:
        """Of the call on whose behalf the worker is running."""
        assert self._followed
        return self._followed

    @contextlib.asynccontextmanager
    async def opened(self, caller: CallerStreams, *, urgent: bool = False) -> AsyncIterator[None]:
        """While an `urgent` call lasts, nothing is read for other engines."""
        self._urgent += urgent
        self._callers.append(caller)
        self._calls += 1
        self._changed.notify()
        try:
            yield
        finally:
            self._callers.remove(caller)
            try:
                await self.settle()
            finally:
                self._urgent -= urgent
                self._eased.notify()

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` on the worker as soon as the gate is open."""
        while not self.is_open:
            await self._changed.changed()
        caller = self._callers[-1]

        def job() -> T:
            if caller is not self._followed or not self._pinned:
                self._followed, self._pinned = caller, False
                caller.apply(self.backends)
                if self.live:
                    self.memory.reserve(self.live)
                    for live in (self.live, *self._former):
                        live.pin()
                    self._pinned = True
            return work()

        try:
            return await self.worker.run(job)
        except OutOfMemory as error:
            raise self.memory.explain(error) from None

    async def peek(self, live: Live, work: Callable[[], T]) -> T | None:
        """Run `work`, which only reads, for another engine: between the user's calls too.

        Returns None if the weights are not to be read, or if there is no memory to spare.
        """
        await self._eased.until(lambda: not self._urgent)
        if self.suspended or live is not self.live or not self.memory.is_reserved:
            return None

        def job() -> T:
            with contextlib.nullcontext() if self._pinned else live.pinned():
                return work()

        try:
            return await self.worker.run(job)
        except (OutOfMemory, Error):
            return None

    async def weights_for(self, catalog: Catalog, discover: Callable[[Catalog], Live]) -> Live:
        """The weights under a run's names. If there are none yet, `discover` makes them."""

        def make() -> Live:
            with self.caller.borrowed():
                self._live = self._live or discover(catalog)
            self.caller.drain()
            return self._live

        if self.live is None:
            live = await self.run(make)
        else:
            live = await self.worker.run(partial(self._named_like, catalog))
        await self.worker.run(partial(self.memory.try_to_reserve, live))
        return live

    def _named_like(self, catalog: Catalog) -> Live:
        """On the worker: take a run's checkpoint format, if the model has several. It reads no
        values, so the gate need not be open."""
        live = self.live
        assert live
        if not catalog.differences(live.catalog, "the run", live.catalog.names):
            return live
        weights = live.weights.named_like(dict(zip(catalog.names, catalog.shapes, strict=True)))
        if weights is live.weights:
            return live
        self._live, self._pinned = Live(weights, writable=True), False
        self._former.add(live)
        return self._live

    def tidy(self) -> None:
        """After a commit, start making room for the next update. It touches no weight."""

        def make_room() -> None:
            # If this fails, the next update tries again, and has a call to raise from.
            with contextlib.suppress(MemoryError, RuntimeError):
                self.memory.expect_update()

        if self.memory.has_shares and (self._tidying is None or self._tidying.done()):
            self._tidying = asyncio.create_task(self.worker.run(make_room))

    async def close(self) -> None:
        await stop(self._tidying)
        self.worker.close()
        self.trail.clear()

    async def settle(self) -> None:
        """Wait for work that is under way, and let go of the tensors."""

        def release() -> None:
            self._pinned = False
            if self.live:
                for live in (self.live, *self._former):
                    live.unpin()

        if self.worker.is_idle:
            release()
        else:
            await self.worker.run(release)
