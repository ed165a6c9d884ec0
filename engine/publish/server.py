"""The publisher's end of links: it opens them, and keeps what they share."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from sparsesync.control.core.messages import (
    Credit,
    Done,
    Ending,
    Holding,
    Open,
    Opened,
    Pull,
    Referral,
    Refused,
    Seek,
)
from sparsesync.control.core.pools import Pool
from sparsesync.control.core.swarm import Swarm
from sparsesync.control.core.tuner import Pacer, Tuner
from sparsesync.control.errors import Error, FormatError, TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.control.tasks import Signal, Together
from sparsesync.engine.layout.boxes import Boxes, Catalog
from sparsesync.engine.layout.plan import plan
from sparsesync.engine.memory.buffers import SendPool
from sparsesync.engine.memory.worker import KernelWorker, advising
from sparsesync.engine.publish.encoder import Encoder
from sparsesync.engine.publish.history import History
from sparsesync.engine.publish.past import EarlierRuns, Past
from sparsesync.engine.publish.pull import MEMORY_ADVICE, PullHandler, PullResources, SharedPlan
from sparsesync.engine.publish.rewind import Rewinder
from sparsesync.engine.publish.sender import Precedence, Sender
from sparsesync.engine.transport.interface import TICKET_BYTES, Lane, Transport
from sparsesync.engine.transport.select import check_route

LANE_S = 30.0
#: How many times over one link may ask for the model, and on how many devices and dtypes.
MAX_COPIES = 16
MAX_KINDS = 256


@dataclass(eq=False)
class LinkServer:
    run: str
    fingerprint: bytes
    ranks: int
    catalog: Catalog
    history: History
    bucket_bytes: int
    encoding: str
    #: The publisher's own, which may change at any time.
    pools: dict[str, Pool]
    transports: dict[str, Transport]
    require: str | None
    worker: KernelWorker
    #: Notified whenever a capture begins, moves on or ends.
    advanced: Signal
    #: Told of each version that a subscriber asked for in vain.
    missed: Callable[[int], None]
    past: Past | None = None

    def __post_init__(self) -> None:
        #: By subscriber name, that of its newest link.
        self.tuners: WeakValueDictionary[str, Tuner] = WeakValueDictionary()
        encoder = Encoder(self.history, self.worker.backends, self.bucket_bytes)
        buckets = SendPool(self.bucket_bytes)
        earlier_runs = None
        if self.past:
            earlier_runs = EarlierRuns(self.past, self.history, self.worker, encoder.first_digests)
        parts = self.history, self.advanced, encoder, self.worker, buckets, earlier_runs
        self._resources = PullResources(*parts)
        self._plans: WeakValueDictionary[bytes, SharedPlan] = WeakValueDictionary()
        self._pacers: WeakValueDictionary[str, Pacer] = WeakValueDictionary()
        self._swarms: WeakValueDictionary[tuple[bytes, str], Swarm] = WeakValueDictionary()
        self._precedence = Precedence()

    async def reserve(self) -> None:
        """Take now what every pull needs, while there is a call to raise from."""
        devices = {baseline.region.device for baseline, _ in self.history.baselines.values()}
        with advising(MEMORY_ADVICE):
            for device in devices:
                await self.worker.run(partial(self.worker.backends.__getitem__, device))
                self._resources.buckets.reserve(device)

    async def serve(self, channel: Channel, request: Open) -> None:
        """Serve one link until it ends."""
        pool = self._pool(request)
        offers = [name for name in self.transports if pool.transport in (None, name)]
        name = next((name for name in request.transports if name in offers), None)
        if request.run != self.run:
            channel.send(Refused("this address now serves another run"))
            return
        if request.fingerprint != self.fingerprint:
            channel.send(Refused("this address now serves the run in other segments"))
            return
        if name is None:
            ours, theirs = " or ".join(offers) or "none", " or ".join(request.transports[:4])
            channel.send(Refused(f"its transport for this pool is {ours}, not {theirs}", True))
            return
        try:
            shared = await self._shared_plan(request.boxes)
        except FormatError as error:
            channel.send(Refused(f"its layout cannot be served: {error}", final=True))
            return
        tuner = self.tuners[request.name] = Tuner(channel.framed.round_trip_s)
        async with contextlib.AsyncExitStack() as stack:
            options = tuner.streams(pool, name), self.bucket_bytes, self.require
            lanes = await accept_lanes(channel, self.transports[name], stack, *options)
            pacer = self._pacers.setdefault(request.pool, Pacer())
            parts = channel, lanes, tuner, pacer, self._precedence
            sender = Sender(*parts, request, self.bucket_bytes)
            await self._converse(channel, request, shared, sender, pool)

    async def _converse(
        self, channel: Channel, request: Open, shared: SharedPlan, sender: Sender, opened: Pool
    ) -> None:
        async def answer(pull: Pull) -> None:
            copied = sender.copied_bytes
            with sender.pulling(self._pool(request), self.encoding):
                ending = await PullHandler(self._resources, shared, sender, request, pull).give()
            if ending is Ending.GONE:
                self.missed(pull.version)
            copied = sender.copied_bytes - copied
            channel.send(ending if isinstance(ending, Refused) else Done(ending, copied))

        answering: asyncio.Task[None] | None = None
        swarm = self._swarms.setdefault((shared.key, request.pool), Swarm())
        async with Together() as tasks, contextlib.AsyncExitStack() as stack:
            stack.callback(swarm.leave, channel)
            while True:
                message = await channel.receive()
                if isinstance(message, Credit):
                    sender.credit(message)
                elif isinstance(message, Pull) and (answering is None or answering.done()):
                    pool = self._pool(request)
                    if (pool.transport, pool.streams) != (opened.transport, opened.streams):
                        channel.send(Refused("the pool's lanes have changed, so its links reopen"))
                        return
                    answering = tasks.create_task(answer(message))
                elif isinstance(message, Seek):
                    cards = swarm.seek(channel, message, may_publish=channel.may_publish)
                    channel.send(Referral(tuple(cards)))
                elif isinstance(message, Holding):
                    swarm.hold(channel, message.card, may_publish=channel.may_publish)
                else:
                    raise FormatError(f"{type(message).__name__} is out of place on a link")

    def _pool(self, request: Open) -> Pool:
        """With this rank's share of the rate."""
        pool = self.pools.get(request.pool, Pool())
        return replace(pool, rate=pool.rate / self.ranks) if pool.rate else pool

    async def _shared_plan(self, boxes: bytes) -> SharedPlan:
        key = hashlib.blake2b(boxes, digest_size=16).digest()

        def make() -> SharedPlan:
            if (shared := self._plans.get(key)) is None:
                wanted = Boxes.from_bytes(boxes, self.catalog)
                _check_appetite(wanted, self.catalog)
                streams = plan(self.history.owned, wanted)
                shared = SharedPlan(key, [Rewinder(self.history, stream) for stream in streams])
                self._plans[key] = shared
            return shared

        return await self.worker.run(make)


async def accept_lanes(
    channel: Channel,
    transport: Transport,
    stack: contextlib.AsyncExitStack,
    count: int,
    bucket_bytes: int,
    require: str | None,
) -> list[Lane]:
    """Answer an `Open`. The lanes are closed with `stack`."""

    async def accept(ticket: bytes) -> Lane:
        lane = await transport.accept(ticket)
        stack.push_async_callback(lane.close)
        try:
            check_route(lane.route, require, channel.peer)
        except Error as error:
            channel.send(Refused(str(error), final=True))
            raise
        return lane

    first, *more = tickets = [secrets.token_bytes(TICKET_BYTES) for _ in range(count)]
    port = await transport.listen()
    channel.send(Opened(transport.name, port, first, bucket_bytes, tuple(more)))
    try:
        async with asyncio.timeout(LANE_S), Together() as group:
            accepting = [group.create_task(accept(ticket)) for ticket in tickets]
    except TimeoutError:
        raise TransportError(f"{channel.peer} never opened its lane") from None
    channel.send(Done(Ending.COMPLETE))
    return [task.result() for task in accepting]


def _check_appetite(boxes: Boxes, catalog: Catalog) -> None:
    """A plan takes memory for each segment and each group, and a short request can name many."""
    elements = catalog.extents.prod(axis=1).sum(dtype=float)
    if boxes.volumes.sum(dtype=float) > MAX_COPIES * elements:
        raise FormatError(f"it asks for more than {MAX_COPIES} copies of the model")
    # Each further name of a tied tensor may have groups of its own.
    most = MAX_KINDS * int(np.bincount(catalog.primaries, minlength=1).max())
    if len(np.unique(boxes.group)) > most:
        raise FormatError(f"its tensors fall into more than {most} groups")
