"""Writes one pack: pulls a version from the publisher's ranks, and uploads it as it comes.

A slow store can take longer over a pack than the publisher's history lasts. As for a subscriber
that joins late, each segment then has its own version, and those that are written already are
brought along by further entries. The manifest goes last, so the pack appears at once or never.

The writer has no weights, and a sparse body decodes only against its base. So a bucket must match
the checksum that its sender took, a dense body its digest, and any other must start from the digest
that the store holds. Each object is read back, and the parts are counted before the manifest goes.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsesync.control.core import wire
from sparsesync.control.core.messages import NONE, Ending, Open, Pull, Run, Want
from sparsesync.control.core.moving_target import MovingTarget
from sparsesync.control.errors import TransportError
from sparsesync.control.tasks import Signal, Together
from sparsesync.engine.layout.boxes import Boxes, Catalog
from sparsesync.engine.layout.ownership import Description, fingerprint
from sparsesync.engine.layout.plan import plan
from sparsesync.engine.memory.buffers import ReceivePool
from sparsesync.engine.memory.worker import KernelWorker
from sparsesync.engine.settings import DEPTH
from sparsesync.engine.store.manifest import (
    ENTRY,
    Header,
    Name,
    PackManifest,
    StoredStream,
    data_folder,
    geometry_of,
    new_token,
    part_path,
)
from sparsesync.engine.store.objects import MissingError, Objects, aside
from sparsesync.engine.subscribe.link import Link
from sparsesync.engine.subscribe.receiver import SLOWEST_RATE, DamagedError, Segments, Traffic
from sparsesync.engine.transport.interface import Transport
from sparsesync.engine.transport.network import Network
from sparsesync.kernels.format import Digests, Form, aligned
from sparsesync.kernels.views import Ints, Table, flat, starts_of

logger = logging.getLogger("sparsesync")

#: A part is closed by the first bucket that takes it past this.
PART_BYTES = 16 << 20
#: Pauses between the attempts at one object, beyond those that the backend makes itself.
RETRY_PAUSES_S = (0.1, 0.5)


@dataclass(frozen=True, eq=False)
class Written:
    name: Name
    digests: Digests
    nbytes: int


class StreamToStore:
    """A stored stream as a link's `Destination`. It has no weights, so buckets land on the host."""

    def __init__(self, stream: int, stored: StoredStream) -> None:
        self.stream, self.stored = stream, stored
        self.device, self.dtype, self.lengths = torch.device("cpu"), stored.dtype, stored.lengths
        self.nbytes = int(stored.lengths.sum()) * stored.dtype.itemsize

    @property
    def region(self) -> Segments:
        return self


PackLinks = list[Link[StreamToStore]]


class PullPlan:
    """A run's layout in the store, and links that pull in that layout from each rank."""

    def __init__(self, run: Run, name: str) -> None:
        description = wire.unpack(Description, run.description)
        catalog = description.catalog
        boxes = _whole_tensors(catalog)
        self.run, self._addresses, self._description = run.run, run.addresses, run.description
        self._request = Open(run.run, name, name, boxes.to_bytes(), (), DEPTH, checksums=True)
        plans = [plan(Boxes.from_bytes(owned, catalog), boxes) for owned in description.owned]
        self._ranks = [rank for rank, streams in enumerate(plans) for _ in streams]
        tables = [boxes[np.zeros(0, np.int64)].to_bytes()]
        for number, stream in enumerate(stream for streams in plans for stream in streams):
            tensors = boxes.tensor[stream.sink]
            group = np.full_like(tensors, number)
            tables.append(Boxes(tensors, group, stream.offset, stream.extent).to_bytes())
        pieces = Boxes.from_bytes(b"".join(tables), catalog)
        self.header = Header.of(catalog, pieces, description.segment_bytes)
        self.geometry = geometry_of(self.header)

    def links(self, address: str, network: Network, transports: dict[str, Transport]) -> PackLinks:
        streams: dict[int, list[StoredStream]] = {}
        for rank, stream in zip(self._ranks, self.geometry.streams, strict=True):
            streams.setdefault(rank, []).append(stream)
        request, pool = replace(self._request, transports=tuple(transports)), ReceivePool()
        links = []
        for rank, own in streams.items():
            tracks = [StreamToStore(i, stream) for i, stream in enumerate(own)]
            where = self._addresses[rank] or address
            bound = replace(request, fingerprint=fingerprint(self._description, rank))
            links.append(Link(where, bound, tracks, network, transports, pool))
        return links


@dataclass(eq=False)
class PackRecorder:
    plan: PullPlan
    links: PackLinks
    objects: Objects
    base: Written | None
    worker: KernelWorker
    patience_s: float

    def __post_init__(self) -> None:
        count, base = self.plan.geometry.segments, self.base
        self._versions = np.full(count, base.name.version if base else NONE)
        self._digests = base.digests.copy() if base else np.zeros(count, np.uint64)
        self._tables = [np.zeros(0, ENTRY)]
        self._part: list[bytes] = []
        self.token = new_token()
        #: The size of each part that has been closed, and the buckets of those not yet uploaded.
        self._sizes: list[int] = []
        self._unsent: dict[int, list[bytes]] = {}
        self._damage: DamagedError | None = None

    async def pull(self, target: int, newest: Callable[[], int], changed: Signal) -> int:
        """Bring every segment to `target`, or to a later `newest()`. Returns which it was."""
        moving = MovingTarget()
        while True:
            self._damage = None
            async with Together() as group:
                pulls = [group.create_task(self._pull(link, target)) for link in self.links]
            for part in list(self._unsent):  # A damaged bucket cuts short the uploads beside it.
                await self._send_part(part)
            if not (remaining := int((self._versions != target).sum())):
                return target
            if not moving.is_gaining(remaining):
                raise self._damage or TransportError(
                    "versions leave the publisher's history faster than the store takes them, "
                    "so raise history_size"
                )
            if any(pull.result() is Ending.GONE for pull in pulls):
                await changed.until(lambda: newest() > target)  # noqa: B023
            target = max(target, newest())

    async def seal(self, version: int, merged: int) -> Written:
        await self._close_part()
        entries = _needed(np.concatenate(self._tables))
        firsts = np.diff(entries["segment"].astype(np.int64), prepend=-1) > 0
        is_anchor = not self.base or (entries["record"]["form"][firsts] == Form.DENSE).all()
        base = NONE if is_anchor or not self.base else self.base.name.version
        plan, name = self.plan, Name(version, base, self.token)
        manifest = PackManifest(
            plan.run, version, base, merged, time.time_ns(), plan.header, entries.tobytes()
        )
        data = manifest.to_bytes()
        await self._persist(self._count_parts, 0)
        await self._persist(functools.partial(_write, self.objects, name.path, [data]), len(data))
        return Written(name, self._digests, sum(self._sizes) + len(data))

    async def _pull(self, link: Link[StreamToStore], target: int) -> Ending:
        wants = []
        for track in link.tracks:
            stream = track.stored
            segments = np.flatnonzero(self._versions[stream.numbers()] != target)
            if len(numbers := stream.numbers(segments)):
                held = self._versions[numbers].astype("<i8"), self._digests[numbers].astype("<u8")
                tables = (table.tobytes() for table in (segments.astype("<u4"), *held))
                wants.append(Want(track.stream, *tables))  # type: ignore[arg-type]

        async def absorb(
            track: StreamToStore, segments: Ints, records: Table, data: torch.Tensor
        ) -> None:
            await self._keep(target, track.stored, segments, records, data)

        if not wants:
            return Ending.COMPLETE
        try:
            return await link.pull(Pull(target, tuple(wants), None), absorb, Traffic())
        except DamagedError as error:
            logger.warning("the store %s asks again: %s", self.objects.url, error)
            self._damage = DamagedError(str(error))  # Without its traceback, which holds buffers.
            return Ending.COMPLETE

    async def _keep(
        self, target: int, stream: StoredStream, segments: Ints, records: Table, data: torch.Tensor
    ) -> None:
        numbers, dense = stream.first + segments, records["form"] == Form.DENSE
        starts, sizes = starts_of(aligned(records["size"])), records["size"]
        if (~dense & (records["base"] != self._digests[numbers])).any():
            raise DamagedError("a body does not start from what the store holds")

        def check_and_copy() -> tuple[bytes, list[int]]:
            if dense.any():
                lengths = stream.lengths[segments[dense]]
                values = flat(stream.dtype, data.data_ptr() + starts[dense], lengths)
                digests = self.worker.backends[data.device].digest(values)
                if (digests != records["result"][dense]).any():
                    raise DamagedError("a dense body does not match its digest")
            view = data.numpy().data
            bodies = (view[at : at + size] for at, size in zip(starts, sizes, strict=True))
            return view.tobytes(), list(map(zlib.crc32, bodies))

        bucket, crcs = await self.worker.run(check_and_copy)
        used = sum(map(len, self._part))
        if self.base and bucket and not (used or self._sizes):
            self.token = new_token(int(self._digests[numbers[sizes > 0][0]]))
        entries = np.zeros(len(records), ENTRY)
        entries["segment"], entries["record"], entries["crc"] = numbers, records, crcs
        entries["part"], entries["offset"] = len(self._sizes), used + starts
        self._tables.append(entries)
        self._versions[numbers], self._digests[numbers] = target, records["result"]
        self._part.append(bucket)
        # The link's credit waits for this, which bounds the parts that are held in memory.
        if used + len(bucket) >= PART_BYTES:
            await self._close_part()

    async def _close_part(self) -> None:
        buckets, self._part = self._part, []
        if any(buckets):
            part = len(self._sizes)
            self._sizes.append(sum(map(len, buckets)))
            self._unsent[part] = buckets
            await self._send_part(part)

    async def _send_part(self, part: int) -> None:
        path = part_path(self.token, part)
        write = functools.partial(_write, self.objects, path, self._unsent[part])
        await self._persist(write, self._sizes[part])
        del self._unsent[part]

    def _count_parts(self) -> None:
        """Another trainer's retention takes a run with no version yet for one that has died."""
        found = self.objects.sizes(data_folder(self.token)) if self._sizes else {}
        if any(found.get(f"{part:06d}") != size for part, size in enumerate(self._sizes)):
            raise TransportError(f"parts were removed from {self.objects.url} as they were written")

    async def _persist(self, work: Callable[[], None], nbytes: int) -> None:
        limit_s = self.patience_s + DEPTH * nbytes / SLOWEST_RATE
        for pause_s in (*RETRY_PAUSES_S, None):
            try:
                return await aside(work, limit_s, self.objects.url)
            except TransportError:
                if pause_s is None:
                    raise
                await asyncio.sleep(pause_s)


def _write(objects: Objects, path: str, chunks: list[bytes]) -> None:
    data = b"".join(chunks)
    objects.write(path, data)
    with contextlib.suppress(MissingError):
        if objects.read(path, 0, len(data) + 1) == data:
            return
    objects.remove(path)
    raise TransportError(f"{objects.url}/{path} does not read back as it was written")


def _whole_tensors(catalog: Catalog) -> Boxes:
    volumes = catalog.extents.prod(axis=1)
    tensors = np.flatnonzero((np.arange(len(volumes)) == catalog.primaries) & (volumes > 0))
    # If two tensors are the largest, they are likely the embedding and the output head. An engine
    # may tie them though the trainer does not, and then needs each in segments of its own.
    largest = volumes[tensors] == volumes.max(initial=0)
    group = np.cumsum(largest) * largest * (largest.sum() == 2)
    extent = catalog.extents[tensors]
    return Boxes(tensors, group, np.zeros_like(extent), extent)


def _needed(entries: Table) -> Table:
    """In order of segment, without those that a later dense body makes needless."""
    entries = entries[np.argsort(entries["segment"], kind="stable")]
    rows, dense = np.arange(len(entries)), entries["record"]["form"] == Form.DENSE
    last_dense = np.zeros(int(entries["segment"].max(initial=0)) + 1, np.int64)
    np.maximum.at(last_dense, entries["segment"][dense], rows[dense])
    needed: Table = entries[rows >= last_dense[entries["segment"]]]
    return needed
