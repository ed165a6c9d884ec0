"""A publisher rank's part in keeping a store: the writer's life, and the flush at its end."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref
from dataclasses import replace

from sparsesync.control.core.pools import Pool
from sparsesync.control.core.tally import STORE, TalliedUpdate
from sparsesync.control.errors import SyncDeadlineError, SyncError, UsageError
from sparsesync.control.report import Report
from sparsesync.control.tasks import Deadline
from sparsesync.engine.publish.rank import Options, PublisherRank
from sparsesync.engine.runtime import Runtime
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.store.writer import StorePolicy, Writer
from sparsesync.engine.threads import after_last_thread

logger = logging.getLogger("sparsesync")

#: Before each of the waits in `close()`. They outlast the writer's pause between two attempts.
_FLUSH_PAUSES_S = (0.0, 0.25, 0.25)


def store_pool(pools: dict[str, Pool], encoding: str) -> Pool:
    """Free-running, unless a profile has the pool. The link is local, and says nothing of the
    store, so the tuner has no choice to make."""
    pool = pools.get(STORE, Pool(staleness="free"))
    smallest = "compact" if encoding == "auto" else encoding
    return replace(pool, encoding=pool.encoding or smallest, compress=False)


class Storing:
    """Only rank 0 writes; the others hear of it from the coordinator."""

    def __init__(self, rank: PublisherRank, store: Objects, flush_s: float) -> None:
        self._rank, self._store, self._flush_s = rank, store, flush_s
        self._writer: Writer | None = None
        self._is_alone = False
        self._flushed: TalliedUpdate | None = None

    def lead(self, policy: StorePolicy, options: Options, *, is_alone: bool) -> None:
        network, rank = options.network, self._rank
        if network.transport == "auto" and network.require is None:
            network = replace(network, transport="tcp")
        elif network.require == "gpudirect":  # The writer's buffers are in host memory.
            network = replace(network, require="rdma")
        self._writer = Writer(
            self._store,
            policy,
            rank.run,
            rank.address,
            network,
            has_coordinator=options.coordinator is not None,
        )
        self._is_alone = is_alone

    async def start(self) -> None:
        if self._writer:
            await self._writer.start()

    async def wait(self, entry: TalliedUpdate, timeout_s: float) -> Report:
        """Until the version is stored, even if `min_changed` holds it back from subscribers."""
        if self._writer:
            self._writer.demand(entry.version)
        return await self._rank.wait(entry, "stored", None, timeout_s)

    async def flush(self) -> None:
        """Every rank waits, since the writer may still need its part of the newest version."""
        writer, entry = self._writer, self._rank.newest
        if entry is None or entry is self._flushed:
            return
        self._flushed, deadline = entry, Deadline(self._flush_s)
        if writer:
            writer.hurry()
        if why := await self._failure(entry, deadline):
            logger.error(
                "closing without version %d in %s: %s", entry.version, self._store.url, why
            )
        elif writer:
            # A group's other ranks are closing, so an anchor could not be finished.
            await writer.settle(deadline.left_s, anchor=self._is_alone)

    async def close(self) -> None:
        try:
            await self.flush()
        finally:
            if self._writer:
                await self._writer.close()

    async def _failure(self, entry: TalliedUpdate, deadline: Deadline) -> str | None:
        """Why the version was not stored, after a few attempts by the writer."""
        why = None
        for pause_s in _FLUSH_PAUSES_S:
            await asyncio.sleep(pause_s)
            try:
                await self.wait(entry, deadline.left_s)
            except SyncDeadlineError:
                return why or f"flush_timeout is {self._flush_s:g} s"
            except SyncError as error:
                why = error.report.failed.get(STORE) or str(error)
            else:
                return None
        return why


def flush_at_exit(storing: Storing, runtime: Runtime) -> None:
    """For a trainer that never closes."""
    storing_ref, runtime_ref = weakref.ref(storing), weakref.ref(runtime)

    def flush() -> None:
        storing, runtime = storing_ref(), runtime_ref()
        if storing and runtime:
            with contextlib.suppress(UsageError):  # It has been closed, or this is a forked child.
                runtime.call(storing.flush).result()

    after_last_thread(flush)
