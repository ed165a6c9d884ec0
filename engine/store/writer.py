"""Keeps a store up with a publisher, by pulling versions as a subscriber does.

It joins the coordinator as the writer of its run, so its progress and its failures reach every
rank's reports, and the publisher never waits for it. Three tasks share the work: one writes a delta
for each version, one writes anchors beside those, and one prunes.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, replace

import torch

from sparsesync.control.core.member import MAX_REASON_LENGTH
from sparsesync.control.core.messages import NONE, Announce, Join, Leave, Run, Status
from sparsesync.control.core.tally import STORE
from sparsesync.control.errors import Error, printable
from sparsesync.control.net.hub import Connection, Session
from sparsesync.control.tasks import Signal, stop
from sparsesync.engine import settings
from sparsesync.engine.memory.worker import KernelWorker
from sparsesync.engine.store import retention
from sparsesync.engine.store.claim import claim_folder, next_folder, write_epoch
from sparsesync.engine.store.manifest import Name, RunFolder
from sparsesync.engine.store.objects import Objects, aside
from sparsesync.engine.store.pack import PackLinks, PackRecorder, PullPlan, Written
from sparsesync.engine.store.routes import Archive, run_folders
from sparsesync.engine.transport.interface import Transport
from sparsesync.engine.transport.network import Network

logger = logging.getLogger("sparsesync")

#: With more versions than this waiting, all but the newest are merged into it. The default history
#: holds about four, and the base of the next delta must still be among them.
MAX_BACKLOG = 2
MAX_WAITING = 1 << 16
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.2, 10.0
PRUNE_S = 3600.0


@dataclass(frozen=True)
class StorePolicy:
    anchor_every: int
    keep_versions: int
    keep_runs: int

    def __post_init__(self) -> None:
        for option, value in vars(self).items():
            settings.check_size(option, 0 if value is None else value, 1)


class Writer:
    def __init__(
        self,
        store: Objects,
        policy: StorePolicy,
        run: str,
        address: str,
        network: Network,
        *,
        has_coordinator: bool = False,
    ) -> None:
        """With `has_coordinator`, a separate one at `address` orders this run among others."""
        self._has_coordinator, self._started_s = has_coordinator, time.monotonic()
        self._store, self._policy, self._address, self._network = store, policy, address, network
        self._join = Join(STORE, secrets.token_hex(8), STORE, 0, 1, stores=run)
        self._session = Session(lambda: network.dial(address), self)
        self._status = Status(run, linked=True, route=store.protocol)
        self._changed = Signal()
        self._run: Run | None = None
        self._announce = Announce(run)
        self._folder: RunFolder | None = None
        #: Versions that are whole and not yet written, and the newest that has been among them.
        self._waiting: deque[int] = deque(maxlen=MAX_WAITING)
        self._newest = self._demanded = NONE
        #: Whether the coordinator has taken up another run.
        self._is_replaced = False
        self._last: Written | None = None
        self._unanchored = 0
        self._pruner: retention.Pruner | None = None
        self._worker = KernelWorker("store", 1)
        self._is_tidy, self._is_pruning, self._is_flushing = True, False, False
        self._recorders: frozenset[PackRecorder] = frozenset()
        #: By task, why its last attempt failed.
        self._troubles: dict[str, str] = {}
        self._transports: dict[str, Transport] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns once the coordinator has been reached, or has been tried, so that the first
        version is not missed. The store itself is not touched before there is one."""
        self._transports = await self._network.transports(torch.device("cpu"))
        self._tasks = [asyncio.create_task(work()) for work in (self._session.run, self._serve)]
        await self._changed.until(lambda: self._run or self._troubles, self._network.silence_s)

    def demand(self, version: int) -> None:
        """Write this version, or a later one, even if it is held back from subscribers."""
        self._demanded = max(self._demanded, version)
        self._queue()

    def hurry(self) -> None:
        """The trainer is closing, so a failure is followed by the shortest pause."""
        self._is_flushing = True
        self._changed.notify()

    async def settle(self, timeout_s: float, *, anchor: bool) -> None:
        """Wait for an anchor or a pruning that is under way, unless it has failed."""

        def is_settled() -> bool:
            is_anchored = not (anchor and self._is_anchor_due()) or "anchor" in self._troubles
            is_pruned = (self._is_tidy and not self._is_pruning) or "prune" in self._troubles
            return self._is_replaced or (is_anchored and is_pruned)

        await self._changed.until(is_settled, timeout_s)

    async def close(self) -> None:
        self._session.send(Leave())
        await stop(*self._tasks)
        for transport in self._transports.values():
            await transport.close()
        self._worker.close()

    def greeting(self, connection: Connection) -> Iterable[object]:
        return self._join, self._status

    def heard(self, message: object) -> None:
        match message:
            case Run() if message.run == self._status.run:
                self._run = message
                self._recover("reach")
            case Announce() if message.run == self._status.run:
                self._announce, self._is_replaced = message, False
                self._queue()
            case Announce():
                self._is_replaced = True
        self._changed.notify()

    def lost(self, error: Error, *, final: bool) -> None:
        self._fail("reach", f"its writer cannot reach the publisher at {self._address}: {error}")

    def _queue(self) -> None:
        sealed, released = self._announce.sealed, self._announce.begun
        version = sealed if self._demanded > self._newest else min(sealed, released)
        if version > self._newest:
            self._newest = version
            self._waiting.append(version)
            self._changed.notify()

    async def _serve(self) -> None:
        await self._changed.until(lambda: self._run)
        assert self._run
        self._plan = plan = await asyncio.to_thread(PullPlan, self._run, STORE)
        deltas = plan.links(self._address, self._network, self._transports)
        anchors = plan.links(self._address, self._network, self._transports)
        tasks = [
            asyncio.create_task(self._repeat(*job))
            for job in (
                ("write", lambda: bool(self._waiting), lambda: self._write_next(deltas)),
                ("anchor", self._is_anchor_due, lambda: self._write_anchor(anchors)),
                ("prune", lambda: not self._is_tidy, self._prune),
            )
        ]
        try:
            await asyncio.wait(tasks)
        finally:
            await stop(*tasks)
            for link in (*deltas, *anchors):
                await link.close()

    async def _repeat(
        self, task: str, is_due: Callable[[], bool], work: Callable[[], Awaitable[None]]
    ) -> None:
        pause_s = FIRST_PAUSE_S
        while True:
            # A folder begun now could pass for the newest run, and prune the one that is.
            await self._changed.until(lambda: is_due() and not self._is_replaced)
            try:
                await work()
            except Exception as error:  # Whatever it is, the trainer goes on, and must be told.
                self._fail(task, str(error) if isinstance(error, Error) else repr(error))
                was_flushing = self._is_flushing
                await self._changed.until(lambda: self._is_flushing > was_flushing, pause_s)  # noqa: B023
                pause_s = FIRST_PAUSE_S if self._is_flushing else min(2 * pause_s, LONGEST_PAUSE_S)
            else:
                pause_s = FIRST_PAUSE_S
                self._recover(task)
            self._changed.notify()

    async def _write_next(self, links: PackLinks) -> None:
        # Those who wait get the outcome of this attempt. The last one's reason stays on show.
        self._status = replace(self._status, failed=NONE)
        self._tell()
        target = self._waiting[0 if len(self._waiting) <= MAX_BACKLOG else -1]
        async with self._recording(links, self._last) as recorder:
            version = await recorder.pull(target, lambda: self._newest, self._changed)
            merged = [number for number in self._waiting if number < version]
            written = await recorder.seal(version, len(merged))
        if await self._lacks_anchor(recorder.objects, written.name):
            logger.warning("%s has lost objects; writing a new anchor", self._store.url)
            await aside(self._restore_epoch, self._network.silence_s, self._store.url)
            self._last = None
            return
        self._last = written
        while self._waiting and self._waiting[0] <= version:
            self._waiting.popleft()
        if merged:
            span = f"versions {merged[0]} to {merged[-1]}" if merged[1:] else f"version {merged[0]}"
            logger.warning("%s fell behind: %s merged into %d", self._store.url, span, version)
        self._unanchored = 0 if written.name.base == NONE else self._unanchored + 1
        self._status = replace(
            self._status, committed=version, failed=NONE, wire_bytes=written.nbytes
        )
        self._recover("write")
        self._tell()

    async def _lacks_anchor(self, objects: Objects, name: Name) -> bool:
        """Whether a delta follows from no anchor, as when objects were deleted or damaged."""
        if name.base == NONE:
            return False
        archive = Archive(objects)
        await aside(archive.refresh, self._network.silence_s, objects.url)
        assert self._pruner
        return name.version not in retention.reached({name, *archive.names} - self._pruner.damaged)

    def _is_anchor_due(self) -> bool:
        return self._unanchored >= self._policy.anchor_every

    async def _write_anchor(self, links: PackLinks) -> None:
        """It ends at a version that has a delta, so that the deltas after that follow from it."""

        def newest() -> int:
            return self._status.committed

        async with self._recording(links, None) as recorder:
            version = await recorder.pull(newest(), newest, self._changed)
            await recorder.seal(version, 0)
        self._unanchored = int(version < newest())

    @contextlib.asynccontextmanager
    async def _recording(
        self, links: PackLinks, base: Written | None
    ) -> AsyncIterator[PackRecorder]:
        store, patience_s = self._store, self._network.silence_s
        if self._folder is None:
            self._folder = await aside(self._find_folder, patience_s, store.url)
            self._pruner = retention.Pruner(store, self._folder, self._unfinished)
        objects = store.within(str(self._folder))
        recorder = PackRecorder(self._plan, links, objects, base, self._worker, patience_s)
        self._recorders |= {recorder}
        try:
            yield recorder
        finally:
            self._recorders -= {recorder}
            self._is_tidy = False

    def _find_folder(self) -> RunFolder:
        assert self._run
        if not self._has_coordinator:
            return next_folder(run_folders(self._store), self._run.run)
        # Another rank may have been admitted a little earlier, and the store may be slow to answer.
        age_s = time.monotonic() - self._started_s + self._network.silence_s
        return claim_folder(self._store, self._run.run, self._run.epoch, age_s)

    def _restore_epoch(self) -> None:
        assert self._run and self._folder
        if self._has_coordinator:
            write_epoch(self._store, self._folder, self._run.epoch)

    def _unfinished(self) -> set[str]:
        return {recorder.token for recorder in self._recorders}

    async def _prune(self) -> None:
        assert self._pruner
        policy = self._policy
        prune = functools.partial(self._pruner.prune, policy.keep_versions, policy.keep_runs)
        self._is_tidy, self._is_pruning = True, True
        try:
            await aside(prune, PRUNE_S, self._store.url)
        except Exception:
            self._is_tidy = False
            raise
        finally:
            self._is_pruning = False

    def _fail(self, task: str, reason: str) -> None:
        if task not in self._troubles:
            logger.error("the store %s: %s; trying again", self._store.url, printable(reason))
        self._troubles[task] = reason
        if task == "write":
            self._status = replace(self._status, failed=self._newest)
        self._tell()

    def _recover(self, task: str) -> None:
        if self._troubles.pop(task, None) is not None:
            logger.warning("the store %s has recovered", self._store.url)
            self._tell()

    def _tell(self) -> None:
        reason = self._troubles.get("write") or "; ".join(self._troubles.values())
        self._status = replace(self._status, reason=reason[:MAX_REASON_LENGTH])
        self._session.send(self._status)
        self._changed.notify()
