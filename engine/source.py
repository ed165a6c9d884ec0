"""The publisher's end of links: it answers pulls from the history, and knows no subscriber."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
import torch

from sparsesync.control.channel import Channel
from sparsesync.control.errors import Error, FormatError, TransportError
from sparsesync.control.messages import (
    NONE,
    Credit,
    Done,
    Ending,
    Manifest,
    Open,
    Opened,
    Pull,
    Refused,
    Want,
)
from sparsesync.control.tasks import Signal, together
from sparsesync.engine import trace
from sparsesync.engine.buckets import Bucket, SendPool
from sparsesync.engine.change import staged_sizes
from sparsesync.engine.encoder import Encoder, Gone, Job
from sparsesync.engine.history import History
from sparsesync.engine.layout import Boxes, Catalog
from sparsesync.engine.plan import plan
from sparsesync.engine.recall import Recall
from sparsesync.engine.settings import DEPTH
from sparsesync.engine.transport.interface import TICKET_BYTES, Lane, Transport
from sparsesync.engine.transport.select import check_route
from sparsesync.engine.worker import Worker
from sparsesync.kernels.format import Digests, Form
from sparsesync.kernels.views import Ints

LANE_S = 30.0
#: A search of the history that finds nothing this many times in a row is given up for one pull.
MAX_VAIN_SEARCHES = 2


@dataclass(eq=False)
class _Layout:
    key: bytes
    streams: list[Recall]


@dataclass(eq=False)
class Source:
    run: str
    catalog: Catalog
    history: History
    bucket_bytes: int
    form: Form
    transports: dict[str, Transport]
    require: str | None
    worker: Worker
    #: Notified whenever a capture begins, moves on or ends.
    advanced: Signal = field(default_factory=Signal)

    def __post_init__(self) -> None:
        self.encoder = Encoder(self.history, self.worker.tools, self.bucket_bytes)
        self.pool = SendPool(self.bucket_bytes)
        self._layouts: WeakValueDictionary[bytes, _Layout] = WeakValueDictionary()

    async def serve(self, channel: Channel, request: Open) -> None:
        """Serve one link until it ends."""
        name = next((name for name in request.transports if name in self.transports), None)
        if request.run != self.run:
            channel.send(Refused("this address now serves another run"))
        elif name is None:
            offers = f"{', '.join(self.transports)}, not {', '.join(request.transports[:4])}"
            channel.send(Refused(f"the publisher's transport is {offers}", final=True))
        else:
            layout = await self._layout(request.boxes)
            lane = await self._lane(channel, self.transports[name])
            try:
                try:
                    check_route(lane.route, self.require, channel.peer)
                except Error as error:
                    channel.send(Refused(str(error), final=True))
                    raise
                channel.send(Done(Ending.COMPLETE))
                await _Link(self, layout, channel, lane, min(request.credits, DEPTH)).run()
            finally:
                await lane.close()

    async def _layout(self, boxes: bytes) -> _Layout:
        key = hashlib.blake2b(boxes, digest_size=16).digest()

        def lay_out() -> _Layout:
            if (layout := self._layouts.get(key)) is None:
                streams = plan(self.history.owned, Boxes.from_bytes(boxes, self.catalog))
                layout = _Layout(key, [Recall(self.history, stream) for stream in streams])
                self._layouts[key] = layout
            return layout

        return await self.worker.run(lay_out)

    async def _lane(self, channel: Channel, transport: Transport) -> Lane:
        ticket = secrets.token_bytes(TICKET_BYTES)
        channel.send(Opened(transport.name, await transport.listen(), ticket, self.bucket_bytes))
        try:
            async with asyncio.timeout(LANE_S):
                return await transport.accept(ticket)
        except TimeoutError:
            raise TransportError(f"{channel.peer} never opened its lane") from None


class _Link:
    """Packs bucket k+1 while the lane moves bucket k, as far ahead as the credits allow."""

    def __init__(
        self, source: Source, layout: _Layout, channel: Channel, lane: Lane, credits: int
    ) -> None:
        self._source, self._layout, self._channel, self._lane = source, layout, channel, lane
        self._credits, self._window = credits, credits
        self._credited = Signal()
        self._vain_searches = 0

    async def run(self) -> None:
        pulling: asyncio.Task[None] | None = None
        async with together() as tasks:
            while True:
                message = await self._channel.receive()
                if isinstance(message, Credit) and self._credits < self._window:
                    self._credits += 1
                    self._credited.notify()
                elif isinstance(message, Pull) and (pulling is None or pulling.done()):
                    pulling = tasks.create_task(self._answer(message))
                else:
                    raise FormatError(f"{type(message).__name__} is out of place on a link")

    async def _answer(self, pull: Pull) -> None:
        copied = self._lane.copied_bytes
        async with together() as sends:
            try:
                ending = await self._stream(pull, sends)
            except Gone:
                ending = Ending.GONE
        self._channel.send(Done(ending, self._lane.copied_bytes - copied))

    async def _stream(self, pull: Pull, sends: asyncio.TaskGroup) -> Ending:
        source, history = self._source, self._source.history
        await source.advanced.until(
            lambda: history.steps and history.steps[-1].version >= pull.version
        )
        if (target := history.tick_of(pull.version)) is None:
            raise Gone
        self._vain_searches, spent = 0, 0
        for want, job, versions, digests in self._jobs(pull, target):
            await self._captured(job, pull.version)
            bases = await self._bases(job, versions, digests)
            for base in np.unique(bases)[::-1].tolist():
                segments = job.segments[bases == base]
                while len(segments):
                    await self._credited.until(lambda: self._credits > 0)
                    bucket = await self._pack(want.stream, Job(job.recall, segments, target), base)
                    sizes = staged_sizes(bucket.records, job.recall.dtype.itemsize)
                    spent += want.copies * int(sizes.sum())
                    if pull.budget is not None and spent > pull.budget:
                        source.pool.release(bucket)
                        return Ending.FULL
                    sent, segments = np.split(segments, [len(bucket.records)])
                    self._send(want.stream, sent, bucket, sends)
                    # Only after new ground is gained, or a chase could go round for ever.
                    if pull.budget is None and base == NONE and history.is_ageing(target):
                        return Ending.AGEING
        return Ending.COMPLETE

    def _jobs(self, pull: Pull, target: int) -> Iterator[tuple[Want, Job, Ints, Digests]]:
        """The wanted segments, cut where the batches end, so that links ask for the same jobs."""
        for want in pull.wants:
            count = len(want.segments) // 4
            if (
                not 0 <= want.stream < len(self._layout.streams)
                or (len(want.segments), len(want.versions)) != (4 * count, 8 * count)
                or len(want.digests) != 8 * count
            ):
                raise FormatError("a pull does not fit the plan")
            recall = self._layout.streams[want.stream]
            segments = np.frombuffer(want.segments, "<u4").astype(np.int64)
            if not count or (np.diff(segments, append=len(recall)) <= 0).any():
                raise FormatError("a pull's segments do not ascend within their stream")
            versions = np.frombuffer(want.versions, "<i8")
            digests = np.frombuffer(want.digests, "<u8")
            breaks = np.flatnonzero(np.diff(segments // recall.shelf.batch_segments)) + 1
            for rows in np.split(np.arange(count), breaks):
                yield want, Job(recall, segments[rows], target), versions[rows], digests[rows]

    async def _captured(self, job: Job, version: int) -> None:
        ticks, batches = job.recall.shelf.ticks, job.recall.batches(job.segments)
        history = self._source.history
        await self._source.advanced.until(
            lambda: ticks[batches].min() >= job.target or history.tick_of(version) is None
        )
        if history.tick_of(version) is None:
            raise Gone

    async def _bases(self, job: Job, versions: Ints, digests: Digests) -> Ints:
        """The tick that each segment is at: by its version, or failing that by its digest."""
        bases = np.full(len(versions), NONE)
        for version in np.unique(versions).tolist():
            tick = self._source.history.tick_of(version)
            if tick is not None and tick <= job.target:
                bases[versions == version] = tick
        if (unknown := bases == NONE).any():
            part = Job(job.recall, job.segments[unknown], job.target)
            # A repair of a few segments is always worth a search; a full copy soon is not.
            search = self._vain_searches < MAX_VAIN_SEARCHES or not unknown.all()
            find = functools.partial(self._source.encoder.find, part, digests[unknown])
            bases[unknown] = found = await self._source.worker.run(lambda: find(search=search))
            self._vain_searches = self._vain_searches + 1 if (found == NONE).all() else 0
        return bases

    async def _pack(self, stream: int, job: Job, base: int) -> Bucket:
        source = self._source

        async def pack(out: torch.Tensor) -> np.typing.NDArray[np.void]:
            return await source.worker.run(lambda: source.encoder.pack(job, base, source.form, out))

        key = self._layout.key, stream, job.segments.tobytes(), base, job.target, source.form
        return await source.pool.take(key, job.recall.device, pack)

    def _send(self, stream: int, segments: Ints, bucket: Bucket, sends: asyncio.TaskGroup) -> None:
        async def send() -> None:
            if len(bucket.data):
                with trace.span("send"):
                    await self._lane.send(bucket.data)

        self._credits -= 1
        listed = segments.astype("<u4").tobytes()
        self._channel.send(Manifest(stream, listed, bucket.records.tobytes()))
        sends.create_task(send()).add_done_callback(lambda _: self._source.pool.release(bucket))
