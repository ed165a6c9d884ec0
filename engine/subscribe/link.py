"""The subscriber's end of a link to one publisher rank."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from sparsesync.control.core.messages import (
    Done,
    Ending,
    Manifest,
    Open,
    Opened,
    Pull,
    Refused,
)
from sparsesync.control.core.pools import MAX_STREAMS
from sparsesync.control.errors import FormatError, TransportError, printable
from sparsesync.control.net.channel import Channel
from sparsesync.control.net.sockets import parse_address
from sparsesync.control.tasks import Together, finished, stop
from sparsesync.engine.memory.buffers import ReceivePool
from sparsesync.engine.settings import MAX_BUCKET_BYTES
from sparsesync.engine.subscribe.receiver import (
    Absorb,
    BucketReceiver,
    D,
    OpenLink,
    Traffic,
)
from sparsesync.engine.transport.interface import Lane, Transport
from sparsesync.engine.transport.network import Network
from sparsesync.engine.transport.select import check_memory, check_route
from sparsesync.kernels.format import MAX_SEGMENT_BYTES

logger = logging.getLogger("sparsesync")

T = TypeVar("T")


class UnusableLinkError(TransportError):
    """The two ends' options rule a link out, so trying again will not help."""


@dataclass(eq=False)
class Link(Generic[D]):
    address: str
    request: Open
    tracks: list[D]
    network: Network
    transports: dict[str, Transport]
    pool: ReceivePool
    #: Called each time that the link has opened, perhaps on another route.
    opened: Callable[[], None] = lambda: None
    route: str = ""
    is_pulling: bool = False
    _channel: Channel | None = None
    _lanes: list[Lane] = field(default_factory=list)
    _bucket_bytes: int = 0
    #: The largest bucket that was asked for. Buffers that are reserved later may be smaller.
    _told_bytes: int = 0
    _has_fallen_back: bool = False
    _has_warned: bool = False
    _reader: asyncio.Task[None] | None = None
    _inbox: asyncio.Queue[object] = field(default_factory=asyncio.Queue)

    @property
    def channel(self) -> Channel | None:
        return self._channel

    async def open(self) -> None:
        """Connect, unless the link is up."""
        is_up = self._lanes and self._channel and not self._channel.closed
        if is_up and self._told_bytes == self.pool.most_bytes:
            return
        await self.close()
        try:
            await self._connect()
        except BaseException as error:
            await self.close()
            if isinstance(error, UnusableLinkError) and self._has_fallen_back:
                # The publisher has no TCP for this link, and the other may work next time.
                self._has_fallen_back = False
                raise TransportError(f"the first transport failed, and {error}") from None
            raise
        self.opened()

    async def pull(self, pull: Pull, absorb: Absorb[D], traffic: Traffic) -> Ending:
        """Bucket k arrives while bucket k-1 is absorbed. Any failure closes the link."""
        await self.open()
        assert self._channel
        lanes = self._lanes
        copied = sum(lane.copied_bytes for lane in lanes)
        link = OpenLink(
            self.address,
            self._channel,
            lanes,
            self.tracks,
            self.pool,
            self._bucket_bytes,
            self.network.silence_s,
            self.request.checksums,
        )
        self._channel.send(pull)
        self.is_pulling = True
        try:
            async with Together() as tasks:
                with contextlib.closing(BucketReceiver(link, absorb, traffic, tasks)) as receiver:
                    while isinstance(message := await self._next(), Manifest):
                        await receiver.expect(message)
                    if not isinstance(message, Done):
                        raise FormatError(f"{type(message).__name__} is out of place")
                    receiver.flush()
        except BaseException as error:
            await self.close()
            if isinstance(error, FormatError):
                raise TransportError(f"{self.address} sent a bad message: {error}") from error
            raise
        finally:
            self.is_pulling = False
        traffic.copied_bytes += message.copied_bytes + sum(x.copied_bytes for x in lanes) - copied
        return message.ending

    def tell(self, message: object) -> None:
        """Dropped if the link is down."""
        if self._channel:
            self._channel.send(message)

    async def ask(self, question: object, kind: type[T]) -> T:
        """Between pulls, on an open link. Any failure closes it."""
        self.tell(question)
        try:
            return await self._expect(kind)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        channel, lanes, reader = self._channel, self._lanes, self._reader
        self._channel, self._lanes, self._reader = None, [], None

        async def closing() -> None:
            await stop(reader)
            for lane in lanes:
                await lane.close()
            if channel:
                channel.close()
                await channel.wait_closed()

        await finished(closing())

    async def _connect(self) -> None:
        self._channel = channel = await self.network.dial(self.address)
        self._told_bytes = self.pool.most_bytes
        self._inbox = asyncio.Queue(2 * self.request.credits)
        self._reader = asyncio.create_task(self._read(channel))
        transports = ("tcp",) if self._has_fallen_back else self.request.transports
        channel.send(replace(self.request, transports=transports, bucket_bytes=self._told_bytes))
        opened = await self._expect(Opened)
        if (
            opened.transport not in self.transports
            or not 0 < opened.bucket_bytes <= MAX_BUCKET_BYTES
            or len(opened.more_tickets) >= MAX_STREAMS
        ):
            raise TransportError(f"{self.address} offered a link that was not asked for")
        # However little room there is, a bucket holds at least one segment.
        most_bytes = max(self._told_bytes or MAX_BUCKET_BYTES, MAX_SEGMENT_BYTES)
        self._bucket_bytes = min(opened.bucket_bytes, most_bytes)
        # A lane goes where the link went, which may be through a forwarded port.
        host, port = parse_address(self.address)
        try:
            for ticket in (opened.ticket, *opened.more_tickets):
                transport = self.transports[opened.transport]
                self._lanes.append(await transport.connect(host, port, ticket, self.network.access))
        except TransportError as error:
            if opened.transport == "tcp" or "tcp" not in self.transports or channel.closed:
                raise
            if not self._has_warned:
                logger.warning("using TCP, because there is %s", error)
            self._has_fallen_back = self._has_warned = True
            raise
        try:
            check_memory((track.region.device for track in self.tracks), self.network.require)
            for lane in self._lanes:
                check_route(lane.route, self.network.require, self.address)
        except TransportError as error:
            raise UnusableLinkError(str(error)) from None
        await self._expect(Done)
        self.route = str(self._lanes[0].route)

    async def _read(self, channel: Channel) -> None:
        """Always listening, so that a dead peer also ends the receives that are in flight."""
        try:
            while True:
                await self._inbox.put(await channel.receive())
        except TransportError as error:
            await self._inbox.put(error)
            for lane in list(self._lanes):
                await lane.close()

    async def _next(self) -> object:
        message = await self._inbox.get()
        if isinstance(message, TransportError):
            raise message
        if isinstance(message, Refused):
            kind = UnusableLinkError if message.final else TransportError
            raise kind(f"{self.address} refused: {printable(message.reason)}")
        return message

    async def _expect(self, kind: type[T]) -> T:
        if not isinstance(message := await self._next(), kind):
            raise TransportError(f"{self.address} sent {type(message).__name__} out of place")
        return message
