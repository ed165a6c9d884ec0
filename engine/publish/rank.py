"""One rank of a publisher: the calls that users make. `serving.py` serves what they capture."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import cache

from sparsesync.control.core.messages import NONE
from sparsesync.control.core.pools import Pool, check_transport
from sparsesync.control.core.tally import TalliedUpdate
from sparsesync.control.errors import (
    DeadlineError,
    SyncDeadlineError,
    SyncError,
    UsageError,
    listing,
    printable,
)
from sparsesync.control.net.sockets import beside
from sparsesync.control.report import Report, SubscriberStatus
from sparsesync.control.tasks import finished
from sparsesync.engine.groups import RankGroup
from sparsesync.engine.layout.ownership import Declaration
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.publish.advisor import Advisor
from sparsesync.engine.publish.offered import OfferedWeights
from sparsesync.engine.publish.port import ControlPort
from sparsesync.engine.publish.serving import Role, ServedRun, ServingOptions
from sparsesync.engine.runtime import Runtime
from sparsesync.engine.transport.network import Network


@dataclass(frozen=True)
class Options:
    listen: str
    coordinator: str | None
    network: Network
    serving: ServingOptions


@dataclass(frozen=True)
class _PublisherIntroduction:
    declaration: Declaration
    run: str
    address: str
    bucket_bytes: int


def meet(
    group: RankGroup,
    options: Options,
    make_weights: Callable[[], OfferedWeights],
    runtime: Runtime,
    cleanup: AsyncExitStack,
) -> PublisherRank:
    """On the calling thread: bind, and agree with the other ranks on the run and who sends what.

    Whatever is opened goes on `cleanup`, which the caller closes on the loop, also if this raises.
    """

    @cache
    def open_own() -> tuple[OfferedWeights, ControlPort]:
        weights = cleanup.enter_context(closing(make_weights()))
        if not weights.live.catalog.names and group.ranks == 1:
            raise UsageError("the model has no tensors")
        address = beside(options.listen) if group.rank else options.listen
        port = runtime.call(lambda: ControlPort.open(address, options.network)).result()
        cleanup.push_async_callback(port.close)
        return weights, port

    def introduce() -> _PublisherIntroduction:
        weights, port = open_own()
        run = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(6)}"
        bucket_bytes = options.serving.bucket_bytes_for(weights)
        return _PublisherIntroduction(weights.declare(), run, port.listener.address, bucket_bytes)

    everyone = group.gather(_PublisherIntroduction, introduce)
    leader, declared = everyone[0], [one.declaration for one in everyone]
    role = Role.of(leader.run, 0, declared, group.rank, leader.bucket_bytes)
    address = options.coordinator or leader.address
    coordinator = address if options.coordinator or group.rank else None
    served = ServedRun(role, *open_own(), options.serving, coordinator, Advisor(role.catalog).hear)
    cleanup.push_async_callback(served.close)
    return PublisherRank(served, address)


class PublisherRank:
    def __init__(self, served: ServedRun, address: str) -> None:
        """`address` is where subscribers connect."""
        self.run, self.address, self.weights = served.run, address, served.weights
        #: The last update that was published.
        self.newest: TalliedUpdate | None = None
        self.claim = served.announcer.claim
        self._served, self._announcer, self._tally = served, served.announcer, served.tally
        self._changed, self._turn = served.changed, asyncio.Lock()

    async def start(self, caller: CallerStreams) -> None:
        served = self._served
        await served.port.open_transports(self.weights.live.devices[0], served.options.pools)
        await served.start(caller)

    async def publish(
        self, version: int | None, caller: CallerStreams, timeout_s: float, called_s: float
    ) -> TalliedUpdate:
        """Returns once the weights have been read. Only a staleness bound makes it wait."""
        async with self._turn:
            version = self._announcer.release.number(version)
            self._forgo_below(version)
            try:
                await self._await_laggards(version, timeout_s)
            except BaseException:
                self._forgo_below(version + 1)
                raise
            entry = await finished(self._capture(version, caller))
            entry.stall_s, self.newest = time.monotonic() - called_s, entry
            return entry

    async def forgo(self, version: int | None) -> None:
        """Tell the other ranks now that a claim came to nothing. The next publish would too."""
        if version is not None and self._served.is_serving and not self._turn.locked():
            self._forgo_below(version + 1)

    async def flush(self) -> None:
        self._announcer.flush()

    async def suspend(self) -> None:
        if self._served.is_serving:
            await self._served.capturer.suspend()

    async def resume(self, caller: CallerStreams) -> None:
        if self._served.is_serving:
            await self._served.capturer.resume(caller)

    async def configure(self, name: str, changes: Mapping[str, object]) -> None:
        pools = self._served.options.pools
        pool = pools.get(name, Pool()).updated(changes)
        check_transport(name, pool, self._served.port.transports)
        pools[name] = pool
        self._changed.notify()

    async def latest(self) -> Report | None:
        return self._tally.report(self.newest, time.monotonic()) if self.newest else None

    async def status(self) -> dict[str, SubscriberStatus]:
        tuners = self._served.tuners
        return {
            name: SubscriberStatus(
                pool=standing.pool,
                version=None if standing.status.committed == NONE else standing.status.committed,
                lag=self._tally.lag(name),
                transport=printable(standing.status.route),
                error=printable(standing.status.reason),
                wire_bytes=standing.status.wire_bytes,
                pause_s=standing.status.pause_s,
                stopped_s=standing.status.stopped_s,
                tuning=tuner.why if (tuner := tuners.get(name)) else "",
                rate=tuner.rate if tuner else None,
            )
            for name, standing in self._tally.standings.items()
        }

    async def wait(
        self,
        entry: TalliedUpdate,
        until: str,
        quorum: int | None,
        timeout_s: float,
        pools: frozenset[str] | None = None,
    ) -> Report:
        """With `pools`, only their subscribers count."""
        deadline_s = time.monotonic() + timeout_s
        if pools is not None:
            if quorum is None:
                self._tally.check_pools(pools)
            entry = self._tally.narrow(entry, pools, time.monotonic())
        while True:
            now_s = time.monotonic()
            verdict = self._tally.judge(entry, until, quorum, now_s)
            entry.held = self._announcer.release.is_held(entry.version)
            is_excused = entry.held and until != "stored"
            if is_excused or (verdict.met and (entry.sealed or self._is_alone)):
                return self._tally.report(entry, now_s)
            if verdict.lost or self._announcer.dismissed or now_s >= deadline_s:
                break
            await self._changed.changed(min(deadline_s, verdict.review_s or deadline_s) - now_s)
        report = self._tally.report(entry, now_s, late=until)
        lines = [f"{name}: {reason}" for name, reason in report.failed.items()]
        if verdict.met:
            lines.append("another rank of the publisher has not captured it")
        elif quorum is not None:
            lines.append(
                f"the quorum is {quorum}, and {len(self._tally.voters(entry))} are connected"
            )
        text = listing(
            f"version {entry.version} was not {until}", lines + self._announcer.troubles()
        )
        raise (SyncError if now_s < deadline_s else SyncDeadlineError)(text, report)

    async def wait_for_subscribers(self, count: int, timeout_s: float) -> list[str]:
        tally = self._tally
        await self._changed.until(
            lambda: len(tally.connected) >= count or self._announcer.dismissed, timeout_s
        )
        if len(connected := sorted(tally.connected)) >= count:
            return connected
        if self._announcer.dismissed:
            raise self._announcer.dismissed
        heading = (
            f"{len(connected)} of {count} subscribers joined {self.address} in {timeout_s:g} s"
        )
        lines = (
            [f"{name}: connected" for name in connected]
            + tally.refusals
            + self._announcer.troubles()
        )
        raise DeadlineError(listing(heading, lines or ["nobody has asked"]))

    async def _await_laggards(self, version: int, timeout_s: float) -> None:
        announcer = self._announcer
        in_time = await self._changed.until(lambda: not announcer.laggards(version), timeout_s)
        if announcer.dismissed:
            raise announcer.dismissed
        if not in_time:
            heading = f"version {version} was not published within {timeout_s:g} s"
            raise DeadlineError(listing(heading, announcer.laggards(version)))

    async def _capture(self, version: int, caller: CallerStreams) -> TalliedUpdate:
        served = self._served
        entry, step = served.begin(version)
        try:
            changed, replicas = await served.capturer.capture(step, caller, served.advanced.notify)
        except BaseException:
            served.abandon(step)
            raise
        entry.changed = changed
        served.end(step, changed, replicas)
        return entry

    def _forgo_below(self, version: int) -> None:
        skipped = self._announcer.skipped_claim(below=version)
        if skipped is not None:
            self._served.abandon(self._served.capturer.history.begin(skipped))

    @property
    def _is_alone(self) -> bool:
        """Then a version is sealed and released as soon as it is captured."""
        return self._served.role.offer.ranks == 1 and not self._served.options.min_changed
