"""One rank of a publisher. Start here to follow an update: `publish`, then `source.py`."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from sparsesync.control import wire
from sparsesync.control.channel import Channel, Listener, join_address, listen, parse_address
from sparsesync.control.errors import (
    DeadlineError,
    Error,
    SyncDeadlineError,
    SyncError,
    UsageError,
    listing,
    printable,
)
from sparsesync.control.hub import Connection, Hub, Session
from sparsesync.control.messages import Admitted, Announce, Offer, Open, Progress, Standing
from sparsesync.control.report import Report
from sparsesync.control.tally import Entry, Tally
from sparsesync.control.tasks import Signal, finished, stop
from sparsesync.engine import settings
from sparsesync.engine.groups import Group
from sparsesync.engine.history import History, Step
from sparsesync.engine.live import Live
from sparsesync.engine.network import Network
from sparsesync.engine.ownership import Declaration, Description, divide
from sparsesync.engine.replicas import Replicas
from sparsesync.engine.runtime import Runtime
from sparsesync.engine.source import Source
from sparsesync.engine.transport.interface import Transport
from sparsesync.engine.transport.tcp import Attach, TcpTransport
from sparsesync.engine.weights import Weights
from sparsesync.engine.worker import Order, Worker
from sparsesync.kernels.format import Form

logger = logging.getLogger("sparsesync")

_WILDCARDS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Options:
    listen: str
    coordinator: str | None
    network: Network
    form: Form
    bucket_bytes: int | None
    history_bytes: int | None
    pinned: bool


@dataclass(frozen=True)
class _Introduction:
    declaration: Declaration
    run: str
    address: str
    bucket_bytes: int


class PublisherRank:
    """Made on the calling thread, which runs the group's collectives; then it lives on the loop."""

    def __init__(self, group: Group, options: Options, runtime: Runtime) -> None:
        self._group, self._options, self._runtime = group, options, runtime
        self._hub = Hub() if options.coordinator is None and group.rank == 0 else None
        self._worker = Worker("capture")
        self._changed, self._turn = Signal(), asyncio.Lock()
        self._progress, self._epoch = Progress(), 0
        self._dismissed: Error | None = None
        self._unreachable: Error | None = None
        self._listener: Listener | None = None
        self._transports: dict[str, Transport] = {}
        self._source: Source | None = None
        self._talking: asyncio.Task[None] | None = None
        self._warned = False

    def meet(self, weights: Callable[[], Weights]) -> None:
        """Bind, and agree with the other ranks on the run and on who sends what."""
        everyone = self._group.gather(_Introduction, lambda: self._introduce(weights()))
        leader = everyone[0]
        self.run, self._bucket_bytes = leader.run, leader.bucket_bytes
        self.address = self._options.coordinator or leader.address
        self._catalog, shares = divide([one.declaration for one in everyone])
        self._share = shares[self._group.rank]
        owned = tuple(share.owned.to_bytes() for share in shares)
        description = Description(self._catalog, owned, settings.segment_bytes(self._bucket_bytes))
        self._description = wire.pack(description) if self._group.rank == 0 else b""
        self._tally = Tally(self.run, *self._catalog.totals())
        dial = self._hub.dial if self._hub else lambda: self._options.network.dial(self.address)
        self._session = Session(dial, self)

    def prepare(self) -> Order:
        """On the calling thread, before anything reads the weights."""
        self._live.weights.prepare()
        return Order(self._live.devices)

    async def start(self, order: Order) -> None:
        """Take the first snapshot and go on the air."""
        assert self._listener
        options = self._options
        self._transports = await options.network.transports(
            self._live.devices[0], self._listener.port
        )

        def remember() -> History:
            with self._live.pinned(), order.borrowed():
                order.apply(self._worker.tools)
                self._replicas = Replicas(self._live, self._share)
                return History(
                    self._live,
                    self._share,
                    self._worker.tools,
                    bucket_bytes=self._bucket_bytes,
                    history_bytes=options.history_bytes,
                    pinned=options.pinned,
                )

        self._source = Source(
            self.run,
            self._catalog,
            await self._worker.run(remember),
            self._bucket_bytes,
            options.form,
            self._transports,
            options.network.require,
            Worker("pack", self._worker.tools.threads),
        )
        self._talking = asyncio.create_task(self._session.run())
        self._changed.notify()

    async def publish(self, version: int | None, order: Order, called_s: float) -> Entry:
        """Returns once the weights have been read. It never waits for the network."""
        async with self._turn:
            if self._dismissed:
                raise self._dismissed
            last = self._progress.begun
            if version is None:
                version = last + 1 if last >= 0 else 1
            elif version <= last:
                raise UsageError(f"version {version} is not above the last one, {last}")
            entry = await finished(self._capture(version, order))
            entry.stall_s = time.monotonic() - called_s
            return entry

    async def _capture(self, version: int, order: Order) -> Entry:
        assert self._source
        history, advanced = self._source.history, self._source.advanced.notify
        loop, tools = asyncio.get_running_loop(), self._worker.tools

        def capture(step: Step) -> dict[str, int]:
            with order.borrowed():
                order.apply(tools)
                history.capture(step, tools, lambda: loop.call_soon_threadsafe(advanced))
                return self._replicas.digests(tools)

        with self._live.pinned():
            entry, step = self._tally.open(version), history.begin(version)
            # Subscribers hear of the version now, so that their pulls overlap the capture.
            self._report(replace(self._progress, begun=version))
            try:
                replicas = await self._worker.run(lambda: capture(step))
            except BaseException:
                step.broken = True
                self._report(replace(self._progress, broken=version))
                raise
            finally:
                advanced()
        entry.changed = step.changed
        self._report(
            replace(self._progress, captured=version, changed=step.changed, replicas=replicas)
        )
        return entry

    async def wait(self, entry: Entry, until: str, quorum: int | None, timeout_s: float) -> Report:
        deadline_s = time.monotonic() + timeout_s
        while True:
            now_s = time.monotonic()
            verdict = self._tally.judge(entry, until, quorum, now_s)
            if verdict.met and (entry.sealed or self._group.ranks == 1):
                return self._tally.report(entry, now_s)
            if verdict.lost or self._dismissed or now_s >= deadline_s:
                break
            await self._changed.changed(min(deadline_s, verdict.review_s or deadline_s) - now_s)
        report = self._tally.report(entry, now_s, late=until)
        lines = [f"{name}: {reason}" for name, reason in report.failed.items()]
        if verdict.met:
            lines.append("another rank of the publisher has not captured it")
        elif quorum is not None:
            lines.append(f"the quorum is {quorum}, and {len(self._tally.connected)} are connected")
        text = listing(f"version {entry.version} was not {until}", lines + self._troubles())
        raise (SyncError if now_s < deadline_s else SyncDeadlineError)(text, report)

    async def wait_for_subscribers(self, count: int, timeout_s: float) -> list[str]:
        tally = self._tally
        await self._changed.until(
            lambda: len(tally.connected) >= count or self._dismissed, timeout_s
        )
        if len(connected := sorted(tally.connected)) >= count:
            return connected
        if self._dismissed:
            raise self._dismissed
        heading = (
            f"{len(connected)} of {count} subscribers joined {self.address} in {timeout_s:g} s"
        )
        lines = [f"{name}: connected" for name in connected] + tally.refusals + self._troubles()
        raise DeadlineError(listing(heading, lines or ["nobody has asked"]))

    async def close(self) -> None:
        await stop(self._talking)
        if self._listener:
            await self._listener.close()
        for transport in self._transports.values():
            await transport.close()
        if self._source:
            self._source.worker.close()
        self._worker.close()
        self._source = None

    def greeting(self, connection: Connection) -> Iterable[object]:
        assert self._listener
        host, port = parse_address(self._listener.address)
        if host in _WILDCARDS and isinstance(connection, Channel):
            host = connection.local_host
        address = "" if self._hub else join_address(host, port)
        rank, ranks = self._group.rank, self._group.ranks
        return Offer(self.run, self._epoch, rank, ranks, address, self._description), self._progress

    def heard(self, message: object) -> None:
        match message:
            case Admitted():
                self._epoch, self._unreachable = message.epoch, None
            case Standing():
                self._tally.hear(message, time.monotonic())
            case Announce():
                self._tally.announce(message)
                if message.diverged and not self._warned:
                    self._warned = True
                    logger.warning(listing("replicas disagree", list(message.diverged)))
        self._changed.notify()

    def lost(self, error: Error, *, final: bool) -> None:
        self._unreachable = error
        self._dismissed = error if final else None
        self._tally.lose_all(time.monotonic())
        self._changed.notify()

    def _introduce(self, weights: Weights) -> _Introduction:
        self._live = Live(weights, writable=False)
        if not self._live.catalog.names and self._group.ranks == 1:
            raise UsageError("the model has no tensors")
        host, port = parse_address(self._options.listen)
        if self._group.rank:
            # The other ranks take any port, and may be on hosts that lack rank 0's address.
            local = host == "localhost" or host == "::1" or host.startswith("127.")
            host, port = host if local else _WILDCARDS[":" in host], 0
        self._runtime.call(lambda: self._bind(join_address(host, port))).result()
        assert self._listener
        return _Introduction(
            Declaration(self._live.catalog, self._live.boxes.to_bytes()),
            f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(6)}",
            join_address(socket.gethostname() if host in _WILDCARDS else host, self._listener.port),
            self._options.bucket_bytes or settings.default_bucket_bytes(self._live.devices[0]),
        )

    async def _bind(self, address: str) -> None:
        network = self._options.network
        self._listener = await listen(
            address, network.access, self._dispatch, silence_s=network.silence_s
        )

    async def _dispatch(self, channel: Channel) -> None:
        """One port serves the coordinator, links and TCP lanes: the first message says which."""
        try:
            async with asyncio.timeout(self._options.network.silence_s):
                first = await channel.receive()
        except TimeoutError:
            return
        tcp = self._transports.get("tcp")
        if isinstance(first, Open):
            await self._changed.until(lambda: self._source)
            assert self._source
            await self._source.serve(channel, first)
        elif isinstance(first, Attach) and isinstance(tcp, TcpTransport):
            await tcp.attach(channel, first)
        elif self._hub:
            await self._hub.serve(channel, first)

    def _report(self, progress: Progress) -> None:
        self._progress = progress
        self._session.send(progress)

    def _troubles(self) -> list[str]:
        return [printable(str(self._unreachable))] if self._unreachable else []
