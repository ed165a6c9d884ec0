"""Receives the buckets of one pull, and hands those that belong together to the kernels at once.

The publisher packs many segments in one call, and cuts the result into buckets of the size that
suits the link. Each but the last is marked `continued`. Here they land end to end in one receive
buffer, so one call unpacks them too: the number of calls does not follow the size of a bucket.

A bucket's credit goes back as soon as it has landed, since the rest of its group may be waiting
for that credit. Only a group's last bucket waits for the kernels. Memory is bounded all the same:
a manifest for which no buffer is free is not acted on, and so earns no credit.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from sparsesync.control.core.messages import Credit, Manifest
from sparsesync.control.errors import FormatError, TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.control.tasks import Together, finished
from sparsesync.engine.codec.checksum import bucket_checksum
from sparsesync.engine.codec.compression import expand
from sparsesync.engine.layout.plan import rows_of
from sparsesync.engine.memory.buffers import ReceivePool
from sparsesync.engine.settings import DEPTH
from sparsesync.engine.transport.interface import Lane
from sparsesync.kernels.format import RECORD, aligned, check_records
from sparsesync.kernels.views import Ints, Table

#: A lane that moves fewer bytes a second than this, after the peer timeout, counts as dead.
SLOWEST_RATE = 50_000
#: What a manifest takes beside its tables, to within a few bytes: the frame and the small fields.
MANIFEST_BYTES = 24


class Segments(Protocol):
    """How a stream is cut, and where its buckets should land."""

    device: torch.device
    dtype: torch.dtype
    lengths: Ints
    nbytes: int


class Destination(Protocol):
    """One of a link's streams: a subscriber's track, or a stream that is being stored."""

    stream: int

    @property
    def region(self) -> Segments: ...


D = TypeVar("D", bound=Destination)

#: Checks and keeps segments that have arrived, and returns how long the kernels took.
Absorb = Callable[[D, Ints, Table, torch.Tensor], Awaitable[float | None]]


class DamagedError(TransportError):
    """A bucket failed its check. Asking for it again may help."""


@dataclass
class Traffic:
    wire_bytes: int = 0
    copied_bytes: int = 0


@dataclass(frozen=True)
class OpenLink(Generic[D]):
    """The receiving side of an open link."""

    address: str
    channel: Channel
    lanes: list[Lane]
    tracks: list[D]
    pool: ReceivePool
    #: The most that a bucket may take.
    bucket_bytes: int
    silence_s: float
    checksums: bool


@dataclass(frozen=True)
class _Bucket(Generic[D]):
    manifest: Manifest
    track: D
    segments: Ints
    records: Table
    size: int


@dataclass(eq=False)
class _BucketGroup(Generic[D]):
    """Buckets of one track, with ascending segments, that lie end to end in one buffer."""

    buffer: torch.Tensor
    buckets: list[_Bucket[D]] = field(default_factory=list)
    used: int = 0
    #: Of all buckets but the last.
    landings: list[asyncio.Task[None]] = field(default_factory=list)
    #: The tasks that may touch the buffer, and one more while buckets may join.
    holders: int = 1

    def admits(self, bucket: _Bucket[D]) -> bool:
        last = self.buckets[-1]
        follows = bucket.track is last.track and bucket.segments[0] > last.segments[-1]
        return follows and self.used + bucket.size <= self.buffer.nbytes


class BucketReceiver(Generic[D]):
    def __init__(
        self, link: OpenLink[D], absorb: Absorb[D], traffic: Traffic, tasks: Together
    ) -> None:
        self._link, self._absorb, self._traffic, self._tasks = link, absorb, traffic, tasks
        self._open: _BucketGroup[D] | None = None
        self._landed_s = 0.0
        #: The kernels' time that no credit has told of yet.
        self._unpack_s = 0.0

    async def expect(self, manifest: Manifest) -> None:
        """Start receiving the bucket that a manifest describes, once there is room for it."""
        bucket = self._parse(manifest)
        tables = len(manifest.segments) + len(manifest.records)
        self._traffic.wire_bytes += (manifest.squeezed or bucket.size) + tables + MANIFEST_BYTES
        self._traffic.copied_bytes += bucket.size if manifest.squeezed else 0
        if self._open and not self._open.admits(bucket):
            self.flush()
        if self._open is None:
            self._open = _BucketGroup(await self._buffer(bucket))
        group = self._open
        data = group.buffer[group.used : group.used + bucket.size]
        group.buckets.append(bucket)
        group.used += bucket.size
        if manifest.continued:
            group.landings.append(self._start(group, self._land_early(bucket, data)))
        else:
            self._start(group, self._land_last(group, bucket, data))
            self.close()

    def flush(self) -> None:
        """Unpack the open group as it is, although more was to come."""
        if self._open:
            self._start(self._open, self._unpack(self._open))
            self.close()

    def close(self) -> None:
        """Let no more buckets join the open group. Call it however the pull ends."""
        group, self._open = self._open, None
        if group:
            self._let_go(group)

    def _start(
        self, group: _BucketGroup[D], work: Coroutine[None, None, None]
    ) -> asyncio.Task[None]:
        group.holders += 1
        task = self._tasks.create_task(work)
        task.add_done_callback(lambda _: self._let_go(group))
        return task

    def _let_go(self, group: _BucketGroup[D]) -> None:
        group.holders -= 1
        if not group.holders:
            self._link.pool.release(group.buffer)

    async def _buffer(self, bucket: _Bucket[D]) -> torch.Tensor:
        """A whole bucket, so that it can be reused; but the peer's word alone buys no memory."""
        region, pool = bucket.track.region, self._link.pool
        usual = pool.most_bytes or min(self._link.bucket_bytes, 2 * region.nbytes)
        return await pool.take(region.device, max(bucket.size, usual))

    async def _land_early(self, bucket: _Bucket[D], data: torch.Tensor) -> None:
        self._credit(await self._land(bucket, data))

    async def _land_last(
        self, group: _BucketGroup[D], bucket: _Bucket[D], data: torch.Tensor
    ) -> None:
        link_s = await self._land(bucket, data)
        await self._unpack(group)
        self._credit(link_s)

    def _credit(self, link_s: float) -> None:
        self._link.channel.send(Credit(link_s, self._unpack_s))
        self._unpack_s = 0.0

    async def _land(self, bucket: _Bucket[D], data: torch.Tensor) -> float:
        """Fill `data` with the bucket's bodies. Returns how long the link was busy with it."""
        link, manifest, link_s = self._link, bucket.manifest, 0.0
        sent = data[: manifest.squeezed] if manifest.squeezed else data
        if bucket.size:
            # Other buckets may be ahead of this one.
            limit_s = link.silence_s + DEPTH * sent.nbytes / SLOWEST_RATE
            posted_s = time.monotonic()
            try:
                async with asyncio.timeout(limit_s):
                    await link.lanes[manifest.lane].receive(sent)
            except TimeoutError:
                raise TransportError(f"a bucket from {link.address} never arrived") from None
            # Receives overlap, and each moment counts once.
            started_s, self._landed_s = max(posted_s, self._landed_s), time.monotonic()
            link_s = self._landed_s - started_s
        if manifest.squeezed:
            width = bucket.track.region.dtype.itemsize
            await finished(asyncio.to_thread(expand, sent, width, data))
        if link.checksums:
            checked = bucket.track.stream, bucket.segments, bucket.records, data
            if await finished(asyncio.to_thread(bucket_checksum, *checked)) != manifest.checksum:
                raise DamagedError(f"a bucket from {link.address} was damaged on its way")
        return link_s

    async def _unpack(self, group: _BucketGroup[D]) -> None:
        for landing in group.landings:
            await landing
        first, *more = group.buckets
        segments, records = first.segments, first.records
        if more:
            segments = np.concatenate([bucket.segments for bucket in group.buckets])
            tables = b"".join(bucket.manifest.records for bucket in group.buckets)
            records = np.frombuffer(tables, RECORD)
        unpack_s = await self._absorb(first.track, segments, records, group.buffer[: group.used])
        self._unpack_s += unpack_s or 0.0

    def _parse(self, manifest: Manifest) -> _Bucket[D]:
        link, count = self._link, len(manifest.segments) // 4
        if not 0 <= manifest.stream < len(link.tracks) or not count:
            raise FormatError("a manifest names no planned segment")
        if (len(manifest.segments), len(manifest.records)) != (4 * count, RECORD.itemsize * count):
            raise FormatError("a manifest's tables differ in length")
        track = link.tracks[manifest.stream]
        segments = np.frombuffer(manifest.segments, "<u4").astype(np.int64)
        records = np.frombuffer(manifest.records, RECORD)
        size, region = int(aligned(records["size"]).sum()), track.region
        ascends = (segments[1:] > segments[:-1]).all()
        if not ascends or segments[-1] >= len(region.lengths) or size > link.bucket_bytes:
            raise FormatError("a manifest reaches outside its stream or its bucket")
        try:
            check_records(records, region.lengths[rows_of(segments)], region.dtype.itemsize, size)
        except ValueError as error:
            raise FormatError(str(error)) from None
        if not 0 <= manifest.lane < len(link.lanes) or not 0 <= manifest.squeezed <= size:
            raise FormatError("a manifest's lane or compressed length is out of range")
        return _Bucket(manifest, track, segments, records, size)
