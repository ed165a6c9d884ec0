"""The subscriber's end of a link to one publisher rank."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch

from sparsesync.control import wire
from sparsesync.control.channel import Channel, parse_address
from sparsesync.control.errors import FormatError, TransportError, printable
from sparsesync.control.messages import Credit, Done, Ending, Manifest, Open, Opened, Pull, Refused
from sparsesync.control.tasks import finished, stop, together
from sparsesync.engine.buckets import ReceivePool
from sparsesync.engine.network import Network
from sparsesync.engine.settings import DEPTH, MAX_BUCKET_BYTES
from sparsesync.engine.tracks import Track
from sparsesync.engine.transport.interface import Lane, Transport
from sparsesync.engine.transport.select import check_route
from sparsesync.kernels.format import RECORD, aligned, check_records
from sparsesync.kernels.views import Ints, Table

logger = logging.getLogger("sparsesync")

T = TypeVar("T")

#: A lane that moves fewer bytes a second than this, after the peer timeout, counts as dead.
SLOWEST_RATE = 50_000
FRAME_BYTES = 4

Absorb = Callable[[Track, Ints, Table, torch.Tensor], Awaitable[None]]


class UnusableLinkError(TransportError):
    """The two ends' options rule a link out, so trying again will not help."""


@dataclass
class Traffic:
    wire_bytes: int = 0
    copied_bytes: int = 0


@dataclass(eq=False)
class Link:
    address: str
    request: Open
    tracks: list[Track]
    network: Network
    transports: dict[str, Transport]
    pool: ReceivePool
    route: str = ""
    is_pulling: bool = False
    _channel: Channel | None = None
    _lane: Lane | None = None
    _bucket_bytes: int = 0
    _reader: asyncio.Task[None] | None = None
    _inbox: asyncio.Queue[object] = field(default_factory=asyncio.Queue)

    async def open(self) -> None:
        """Connect, unless the link is up."""
        if self._lane and self._channel and not self._channel.closed:
            return
        await self.close()
        try:
            await self._connect()
        except BaseException:
            await self.close()
            raise

    async def pull(self, pull: Pull, absorb: Absorb, traffic: Traffic) -> Ending:
        """Bucket k arrives while bucket k-1 is absorbed. Any failure closes the link."""
        await self.open()
        assert self._channel and self._lane
        lane, copied = self._lane, self._lane.copied_bytes
        self._channel.send(pull)
        self.is_pulling = True
        try:
            async with together() as landings:
                while not isinstance(message := await self._next(), Done):
                    if not isinstance(message, Manifest):
                        raise FormatError(f"{type(message).__name__} is out of place")
                    track, segments, records, size = self._parse(message)
                    traffic.wire_bytes += size + len(wire.encode(message)) + FRAME_BYTES
                    buffer = await self.pool.take(track.region.device, self._bucket_bytes)
                    landing = self._land(absorb, track, segments, records, buffer[:size])
                    release = self.pool.release
                    landings.create_task(landing).add_done_callback(lambda _, b=buffer: release(b))  # type: ignore[misc]
        except BaseException as error:
            await self.close()
            if isinstance(error, FormatError):
                raise TransportError(f"{self.address} sent a bad message: {error}") from error
            raise
        finally:
            self.is_pulling = False
        traffic.copied_bytes += message.copied_bytes + lane.copied_bytes - copied
        return message.ending

    async def close(self) -> None:
        channel, lane, reader = self._channel, self._lane, self._reader
        self._channel = self._lane = self._reader = None

        async def closing() -> None:
            await stop(reader)
            if lane:
                await lane.close()
            if channel:
                channel.close()
                await channel.wait_closed()

        await finished(closing())

    async def _connect(self) -> None:
        self._channel = channel = await self.network.dial(self.address)
        self._inbox = asyncio.Queue(2 * DEPTH)
        self._reader = asyncio.create_task(self._read(channel))
        channel.send(self.request)
        opened = await self._expect(Opened)
        if opened.transport not in self.transports or opened.bucket_bytes > MAX_BUCKET_BYTES:
            raise TransportError(f"{self.address} offered a link that was not asked for")
        self._bucket_bytes = opened.bucket_bytes
        # A TCP lane goes where the link went, which may be through a forwarded port.
        host, port = parse_address(self.address)
        port = port if opened.transport == "tcp" else opened.port
        try:
            self._lane = await self.transports[opened.transport].connect(host, port, opened.ticket)
        except TransportError as error:
            if opened.transport == "tcp" or "tcp" not in self.transports or channel.closed:
                raise
            logger.warning("using TCP to %s, because UCX failed: %s", self.address, error)
            self.request = replace(self.request, transports=("tcp",))
            raise
        try:
            check_route(self._lane.route, self.network.require, self.address)
        except TransportError as error:
            raise UnusableLinkError(str(error)) from None
        await self._expect(Done)
        self.route = str(self._lane.route)

    async def _read(self, channel: Channel) -> None:
        """Always listening, so that a dead peer also ends the receives that are in flight."""
        try:
            while True:
                await self._inbox.put(await channel.receive())
        except TransportError as error:
            await self._inbox.put(error)
            if self._lane:
                await self._lane.close()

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

    def _parse(self, manifest: Manifest) -> tuple[Track, Ints, Table, int]:
        count = len(manifest.segments) // 4
        sizes = len(manifest.segments), len(manifest.records)
        if not 0 <= manifest.stream < len(self.tracks) or not count:
            raise FormatError("a manifest names no planned segment")
        if sizes != (4 * count, RECORD.itemsize * count):
            raise FormatError("a manifest's tables differ in length")
        track = self.tracks[manifest.stream]
        segments = np.frombuffer(manifest.segments, "<u4").astype(np.int64)
        records = np.frombuffer(manifest.records, RECORD).copy()
        size = int(aligned(records["size"]).sum())
        if (np.diff(segments, append=len(track.region)) <= 0).any() or size > self._bucket_bytes:
            raise FormatError("a manifest reaches outside its stream or its bucket")
        try:
            check_records(
                records, track.region.lengths[segments], track.region.dtype.itemsize, size
            )
        except ValueError as error:
            raise FormatError(str(error)) from None
        return track, segments, records, size

    async def _land(
        self, absorb: Absorb, track: Track, segments: Ints, records: Table, data: torch.Tensor
    ) -> None:
        assert self._channel and self._lane
        if len(data):
            # Up to DEPTH buckets may be ahead of this one.
            limit_s = self.network.silence_s + DEPTH * len(data) / SLOWEST_RATE
            try:
                async with asyncio.timeout(limit_s):
                    await self._lane.receive(data)
            except TimeoutError:
                raise TransportError(f"a bucket from {self.address} never arrived") from None
        await absorb(track, segments, records, data)
        self._channel.send(Credit())
