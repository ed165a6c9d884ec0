"""One run being served: the core that a publisher's rank and a relay share.

It keeps the history, the links that pull from it and the session with the coordinator in step.
Its owner says when a version begins and ends, and fills the history in between: a publisher from
the live weights, a relay from its host copy as the parts arrive.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from sparsesync.control.core import wire
from sparsesync.control.core.announcer import Announcer, superseded
from sparsesync.control.core.messages import Announce, Offer, Open, Refused
from sparsesync.control.core.pools import Pool
from sparsesync.control.core.tally import TalliedUpdate, Tally
from sparsesync.control.core.tuner import Tuner
from sparsesync.control.errors import Error
from sparsesync.control.net.channel import Channel
from sparsesync.control.net.hub import Connection, Hub, Session
from sparsesync.control.tasks import Signal, stop
from sparsesync.engine import settings
from sparsesync.engine.layout.boxes import Catalog
from sparsesync.engine.layout.ownership import (
    Declaration,
    Description,
    OwnedBoxes,
    divide,
    fingerprint,
)
from sparsesync.engine.memory.worker import CallerStreams, KernelWorker
from sparsesync.engine.publish.capture import Capturer
from sparsesync.engine.publish.history import HistoryStep
from sparsesync.engine.publish.offered import OfferedWeights
from sparsesync.engine.publish.past import Past
from sparsesync.engine.publish.port import ControlPort
from sparsesync.engine.publish.server import LinkServer

logger = logging.getLogger("sparsesync")


@dataclass(frozen=True)
class ServingOptions:
    #: None for the default of the device and the pools.
    bucket_bytes: int | None
    history_bytes: int | None
    #: They may change at any time.
    pools: dict[str, Pool]
    encoding: str = "auto"
    pinned: bool = False
    min_changed: int = 0
    has_store: bool = False
    past: Past | None = None

    def bucket_bytes_for(self, weights: OfferedWeights) -> int:
        sizes = [pool.bucket_size or 0 for pool in self.pools.values()]
        default = settings.default_bucket_bytes(weights.live.devices[0])
        return int(self.bucket_bytes or max([default, *sizes])) // 512 * 512


@dataclass(frozen=True)
class Role:
    """One rank's role in a run."""

    offer: Offer
    catalog: Catalog
    share: OwnedBoxes
    fingerprint: bytes
    bucket_bytes: int

    @classmethod
    def of(
        cls, run: str, epoch: int, declared: Sequence[Declaration], rank: int, bucket_bytes: int
    ) -> Role:
        """Every rank comes to the same division from the same declarations."""
        catalog, shares = divide(list(declared))
        owned = tuple(share.owned.to_bytes() for share in shares)
        packed = wire.pack(Description(catalog, owned, settings.segment_bytes(bucket_bytes)))
        offer = Offer(run, epoch, rank, len(shares), "", packed if rank == 0 else b"")
        return cls(offer, catalog, shares[rank], fingerprint(packed, rank), bucket_bytes)


class ServedRun:
    def __init__(
        self,
        role: Role,
        weights: OfferedWeights,
        port: ControlPort,
        options: ServingOptions,
        coordinator: str | None = None,
        announced: Callable[[Announce], None] = lambda announce: None,
    ) -> None:
        """With no `coordinator` to dial, this rank is the coordinator."""
        self.run, self.weights, self.port, self.options = role.offer.run, weights, port, options
        self.role, self._announced = role, announced
        #: Notified when anything is heard or announced; and as a capture begins, moves on or ends.
        self.changed, self.advanced = Signal(), Signal()
        self.tally = Tally(
            self.run, *role.catalog.totals(), options.pools, has_store=options.has_store
        )
        self.announcer = Announcer(role.offer, self.tally, options.min_changed, self.changed)
        self._hub = None if coordinator else Hub()
        self._session = Session(
            self._hub.dial if self._hub else lambda: port.network.dial(str(coordinator)), self
        )
        #: These three exist from `start` to `close`.
        self._capturer: Capturer | None = None
        self._server: LinkServer | None = None
        self._talking: asyncio.Task[None] | None = None
        self._connections: list[asyncio.Task[None]] = []

    @property
    def is_serving(self) -> bool:
        return self._server is not None

    @property
    def capturer(self) -> Capturer:
        assert self._capturer
        return self._capturer

    @property
    def tuners(self) -> Mapping[str, Tuner]:
        return self._server.tuners if self._server else {}

    async def start(self, caller: CallerStreams) -> None:
        """Remember the weights as they are now, and start serving."""
        role, options, weights = self.role, self.options, self.weights
        sizes = role.bucket_bytes, options.history_bytes
        self._capturer = capturer = await weights.read(
            caller, lambda: Capturer(weights, role.share, *sizes, options.pinned)
        )
        self._server = LinkServer(
            run=self.run,
            fingerprint=role.fingerprint,
            ranks=role.offer.ranks,
            catalog=role.catalog,
            history=capturer.history,
            bucket_bytes=role.bucket_bytes,
            encoding=options.encoding,
            pools=options.pools,
            transports=self.port.transports,
            require=self.port.network.require,
            worker=KernelWorker("pack", weights.worker.backends.threads),
            advanced=self.advanced,
            missed=self.announcer.miss,
            past=options.past,
        )
        await self._server.reserve()
        self._talking = asyncio.create_task(self._session.run())
        self.port.handler = self._serve

    def begin(self, version: int) -> tuple[TalliedUpdate, HistoryStep]:
        step = self.capturer.history.begin(version)
        self.advanced.notify()
        return self.announcer.begin(version), step

    def end(self, step: HistoryStep, changed: int, replicas: dict[str, int]) -> None:
        self.advanced.notify()
        self.announcer.end(step.version, changed, replicas)

    def abandon(self, step: HistoryStep) -> None:
        step.broken = True
        self.advanced.notify()
        self.announcer.abandon(step.version)

    async def close(self) -> None:
        self.port.handler = None
        await stop(self._talking)  # First, so that the last announcements still go out.
        await stop(*self._connections)
        if self._server:
            self._server.worker.close()
        self._server = self._capturer = None  # The snapshot goes now, not with the last Update.

    def greeting(self, connection: Connection) -> Iterable[object]:
        address = "" if self._hub else self.port.listener.address_towards(connection)
        return self.announcer.greeting(self._session, address)

    def heard(self, message: object) -> None:
        refused_by = self.tally.refused_by
        self.announcer.heard(message, time.monotonic())
        if refused_by is None and self.tally.refused_by is not None:
            logger.error("%s", superseded(self.tally.refused_by))
        if isinstance(message, Announce) and message.run == self.run:
            self._announced(message)

    def lost(self, error: Error, *, final: bool) -> None:
        self.announcer.lost(error, time.monotonic(), final=final)

    async def _serve(self, channel: Channel, first: object) -> None:
        """Serve one connection until it ends, or until this run does."""
        task = asyncio.current_task()
        assert task and self._server
        self._connections.append(task)
        try:
            if isinstance(first, Open):
                await self._server.serve(channel, first)
            elif self._hub:
                await self._hub.serve(channel, first)
            else:
                channel.send(Refused("this rank serves only buckets: connect to its coordinator"))
        finally:
            self._connections.remove(task)
