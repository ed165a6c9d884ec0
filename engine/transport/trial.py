"""A trial of the link between two hosts: buckets from the memory that a run uses, and no model.

    receiver: TrialRequest      sender: Opened, and a lane opens as it does for a link
    receiver: TrialRound(n)     sender: n buckets               (repeated)
    receiver: TrialEnd          sender: TrialEnd

The side that listens sends, as a trainer does. The first round registers the buffers, and is not
timed. Rounds then double until one lasts long enough to give the rate.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import torch

from sparsesync.control.core.messages import Opened
from sparsesync.control.core.wire import message
from sparsesync.control.errors import TransportError, printable
from sparsesync.control.net import host
from sparsesync.control.net.channel import Channel
from sparsesync.control.net.sockets import parse_address
from sparsesync.control.tasks import Backoff, Together
from sparsesync.engine import settings
from sparsesync.engine.memory.buffers import allocate
from sparsesync.engine.transport.interface import TICKET_BYTES, Lane, RdmaStatus, Route, Transport
from sparsesync.engine.transport.network import Network
from sparsesync.engine.transport.notices import log_once, why_unused
from sparsesync.engine.transport.select import check_route
from sparsesync.engine.transport.tickets import Failed, expect
from sparsesync.engine.transport.ucx.fabric import interface_bytes_per_s, rdma_ports

ROUND_S = 0.5
MOST_BUCKETS = 1 << 14


@message(96)
class TrialRequest:
    transports: tuple[str, ...]
    #: 0 leaves it to the sender.
    bucket_bytes: int


@message(97)
class TrialRound:
    buckets: int


@message(98)
class TrialEnd:
    """What one end knows. Only the receiver measures the rate, and compares the bytes."""

    rdma: RdmaStatus
    port_bytes_per_s: float | None
    copied_bytes: int
    bytes_per_s: float = 0.0
    is_exact: bool = True


@dataclass(frozen=True)
class TrialOutcome:
    peer: str
    route: Route
    bucket_bytes: int
    bytes_per_s: float
    #: Of the slower end, if either states one.
    port_bytes_per_s: float | None
    copied_bytes: int
    is_exact: bool
    #: Whether both ends have an active RDMA port.
    has_ports: bool
    #: Why the route is not RDMA.
    obstacle: str


@dataclass(frozen=True)
class LaneTrial:
    network: Network
    device: torch.device
    bucket_bytes: int | None = None
    round_s: float = ROUND_S

    async def listen(self, address: str, on_listening: Callable[[str], None]) -> TrialOutcome:
        """Send to the first peer that sees a trial through."""
        done: asyncio.Future[TrialOutcome] = asyncio.get_running_loop().create_future()
        ready, turn = asyncio.Event(), asyncio.Lock()

        async def serve(channel: Channel, request: object) -> None:
            await ready.wait()
            if not isinstance(request, TrialRequest):
                return
            try:
                async with turn:
                    outcome = await self._send(channel, request, transports)
            except TransportError as error:
                channel.send(Failed(str(error)))
                # A peer that may use TCP comes back for it.
                can_retry = "tcp" in transports and "tcp" in request.transports[1:]
                if not done.done() and not can_retry:
                    done.set_exception(error)
            else:
                if not done.done():
                    done.set_result(outcome)

        async with self.network.alone(self.device, address, serve) as (reachable, transports):
            ready.set()
            on_listening(reachable)
            return await done

    async def connect(
        self, address: str, on_failure: Callable[[TransportError], None]
    ) -> TrialOutcome:
        """Receive from the peer, once it listens. `on_failure` hears of each attempt that fails."""
        async with self.network.alone(self.device) as (_, transports):
            try:
                return await self._receive(await self._dial(address, on_failure), transports)
            except TransportError as error:
                if "tcp" not in list(transports)[1:]:
                    raise
                on_failure(error)
                log_once(f"using TCP, because the first trial failed: {error}")
            channel = await self.network.dial(address)
            return await self._receive(channel, {"tcp": transports["tcp"]})

    async def _dial(self, address: str, on_failure: Callable[[TransportError], None]) -> Channel:
        backoff = Backoff()
        while True:
            try:
                return await self.network.dial(address)
            except TransportError as error:
                on_failure(error)
            await backoff.pause()

    async def _send(
        self, channel: Channel, request: TrialRequest, transports: dict[str, Transport]
    ) -> TrialOutcome:
        name = next((name for name in request.transports if name in transports), None)
        if name is None:
            offered, wanted = " or ".join(transports), " or ".join(request.transports[:4])
            raise TransportError(f"one end has {offered}, and the other {printable(wanted)}")
        default = settings.default_bucket_bytes(self.device)
        nbytes = _checked(self.bucket_bytes or request.bucket_bytes or default)
        transport, ticket = transports[name], secrets.token_bytes(TICKET_BYTES)
        channel.send(Opened(name, await transport.listen(), ticket, nbytes))
        async with Together() as tasks:
            # Listening meanwhile, because a peer whose lane fails hangs up.
            first = tasks.create_task(expect(channel, TrialRound))
            lane = await transport.accept(ticket)
            check_route(lane.route, self.network.require, channel.peer)
        asked: object = first.result()
        buffers = await asyncio.to_thread(self._buffers, nbytes, filled=True)
        while isinstance(asked, TrialRound):
            await _stream(lane.send, buffers, min(asked.buckets, MOST_BUCKETS))
            asked = await expect(channel, object)
        if not isinstance(asked, TrialEnd):
            raise TransportError(f"{channel.peer} sent {type(asked).__name__} out of place")
        ours = _end(transport, lane, channel)
        channel.send(ours)
        ours = replace(ours, bytes_per_s=asked.bytes_per_s, is_exact=asked.is_exact)
        return _outcome(channel.peer, lane.route, nbytes, ours, asked)

    async def _receive(self, channel: Channel, transports: dict[str, Transport]) -> TrialOutcome:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(channel.wait_closed)
            stack.callback(channel.close)
            channel.send(TrialRequest(tuple(transports), self.bucket_bytes or 0))
            opened = await expect(channel, Opened)
            if opened.transport not in transports:
                raise TransportError(f"{channel.peer} offered a link that was not asked for")
            transport, nbytes = transports[opened.transport], _checked(opened.bucket_bytes)
            lane = await transport.connect(*parse_address(channel.peer), opened.ticket)
            stack.push_async_callback(lane.close)
            check_route(lane.route, self.network.require, channel.peer)
            rate, is_exact = await self._measure(channel, lane, nbytes)
            ours = replace(_end(transport, lane, channel), bytes_per_s=rate, is_exact=is_exact)
            channel.send(ours)
            return _outcome(channel.peer, lane.route, nbytes, ours, await expect(channel, TrialEnd))

    async def _measure(self, channel: Channel, lane: Lane, nbytes: int) -> tuple[float, bool]:
        buffers = await asyncio.to_thread(self._buffers, nbytes, filled=False)

        async def timed(count: int) -> float:
            started_s = time.monotonic()
            channel.send(TrialRound(count))
            await _stream(lane.receive, buffers, count)
            return time.monotonic() - started_s

        count = len(buffers)
        seconds = await timed(count)
        if self.round_s:
            while (seconds := await timed(count)) < self.round_s and count < MOST_BUCKETS:
                count *= 2
        return count * nbytes / seconds, await asyncio.to_thread(_are_intact, buffers)

    def _buffers(self, nbytes: int, *, filled: bool) -> list[torch.Tensor]:
        count = settings.DEPTH if self.round_s else 1
        buffers = [allocate(nbytes, self.device).zero_() for _ in range(count)]
        for seed, buffer in enumerate(buffers if filled else ()):
            buffer.copy_(pattern(nbytes, seed, self.device))
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return buffers


def pattern(nbytes: int, seed: int, device: torch.device) -> torch.Tensor:
    """Bytes that both ends can make, and that differ with the place and the seed."""
    words = torch.arange(1 + seed, 2 + seed + nbytes // 8, device=device).mul_(0x2545F4914F6CDD1D)
    return words.view(torch.uint8)[:nbytes]


async def _stream(
    move: Callable[[torch.Tensor], Awaitable[None]], buffers: list[torch.Tensor], count: int
) -> None:
    """Move `count` buffers in turn, with all of them in flight."""

    async def one(buffer: torch.Tensor) -> None:
        await move(buffer)

    async with Together() as tasks:
        moves: dict[int, asyncio.Task[None]] = {}
        for index in range(count):
            slot = index % len(buffers)
            if slot in moves:
                await asyncio.wait([moves[slot]])
            moves[slot] = tasks.create_task(one(buffers[slot]))


def _are_intact(buffers: list[torch.Tensor]) -> bool:
    return all(torch.equal(b, pattern(len(b), seed, b.device)) for seed, b in enumerate(buffers))


def _checked(nbytes: int) -> int:
    if not settings.MIN_BUCKET_BYTES <= nbytes <= settings.MAX_BUCKET_BYTES:
        raise TransportError(f"the peer asked for buckets of {nbytes} bytes")
    return nbytes


def _end(transport: Transport, lane: Lane, channel: Channel) -> TrialEnd:
    rdma = transport.rdma_towards(channel.peer)
    return TrialEnd(rdma, port_bytes_per_s(lane.route, channel.local_host), lane.copied_bytes)


def port_bytes_per_s(route: Route, local_host: str) -> float | None:
    """The stated rate of this host's ports that a route uses, together."""
    devices = {part.partition("/")[2] for part in route.detail.split("+")} - {""}
    if route.rdma:
        rates = [port.bytes_per_s for port in rdma_ports() if port.name in devices]
    elif route.is_local:
        rates = []
    else:
        names = devices & set(host.interfaces()) or {host.interface_of(local_host) or "lo"}
        rates = [interface_bytes_per_s(name) for name in names]
    return sum(filter(None, rates)) or None


def _outcome(
    peer: str, route: Route, nbytes: int, ours: TrialEnd, theirs: TrialEnd
) -> TrialOutcome:
    has_ports = bool(ours.rdma.ports and theirs.rdma.ports)
    return TrialOutcome(
        peer,
        route,
        nbytes,
        ours.bytes_per_s,
        min(filter(None, (ours.port_bytes_per_s, theirs.port_bytes_per_s)), default=None),
        ours.copied_bytes + theirs.copied_bytes,
        ours.is_exact,
        has_ports,
        "" if route.rdma else printable(why_unused(route, ours.rdma, theirs.rdma), 1000),
    )
