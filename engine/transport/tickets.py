"""How every lane begins: as one more authenticated connection to the publisher's control port.

    receiver: Attach(ticket)    sender: Admitted or Denied

The ticket was issued on the link's own connection, and works once. From there each transport has
its own messages. TCP sends the buffers themselves on this connection. UCX and NIXL exchange
addresses on it, and keep it for its heartbeats: neither notices a dead peer soon, and neither needs
a listener of its own, which would be open to strangers.
"""

from __future__ import annotations

import abc
import asyncio
import weakref
from dataclasses import dataclass, field, replace
from typing import TypeVar

from sparsesync.control.core.wire import message
from sparsesync.control.errors import TransportError, UsageError, printable
from sparsesync.control.net.access import Access
from sparsesync.control.net.channel import Channel, dial
from sparsesync.control.net.sockets import join_address
from sparsesync.control.tasks import Signal
from sparsesync.engine.transport.bounce import BounceLane
from sparsesync.engine.transport.interface import Lane, RdmaStatus
from sparsesync.engine.transport.notices import tell_if_unused

TICKET_GRACE_S = 2.0  # how long a connection may be ahead of the `accept` for its ticket
#: Less than a publisher waits for a lane, so that the link is still there to try TCP.
OPENING_S = 20.0

T = TypeVar("T")


@message(8)
class Attach:
    ticket: bytes = field(repr=False)
    transport: str = "tcp"
    rdma: RdmaStatus = field(default_factory=RdmaStatus)


@message(9)
class Admitted:
    rdma: RdmaStatus = field(default_factory=RdmaStatus)


@message(10)
class Denied:
    pass


@message(6)
class Failed:
    """This end gives the lane up."""

    reason: str


@dataclass(frozen=True)
class Side:
    """What the transports of one publisher or subscriber share."""

    access: Access
    silence_s: float
    #: The control port, on a side that listens.
    port: int = 0
    rdma: RdmaStatus = field(default_factory=RdmaStatus)
    #: By the peer's address: why the last lane there did not open, for the one that replaces it.
    failures: dict[str, str] = field(default_factory=dict)


class TicketedTransport(abc.ABC):
    """Subscribers connect, and publishers accept, by one-time ticket."""

    name: str
    #: Whether its lanes take device memory. If not, that is copied through the host.
    moves_cuda = False

    def __init__(self, side: Side) -> None:
        self._side = side
        self._tickets: dict[bytes, asyncio.Future[Lane]] = {}
        self._accepting: set[asyncio.Future[Lane]] = set()
        self._changed = Signal()
        self._opening: set[Channel] = set()
        self._lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
        self._closed = False

    def rdma_towards(self, address: str) -> RdmaStatus:
        status, failure = self._side.rdma, self._side.failures.get(address)
        if failure is None or status.obstacle:
            return status
        return replace(status, obstacle=failure)

    async def listen(self) -> int:
        """The control port, whose handler passes each `Attach` on to `attach`."""
        self._check_open()
        return self._side.port

    async def accept(self, ticket: bytes) -> Lane:
        self._check_open()
        if ticket in self._tickets:
            raise UsageError("this ticket is already waiting for its lane")
        arrival = self._tickets[ticket] = asyncio.get_running_loop().create_future()
        self._accepting.add(arrival)
        self._changed.notify()
        try:
            return self._for_any_device(await arrival)
        except asyncio.CancelledError:
            if arrival.done() and not arrival.cancelled() and arrival.exception() is None:
                await arrival.result().close()
            raise
        finally:
            self._accepting.discard(arrival)
            if self._tickets.get(ticket) is arrival:
                del self._tickets[ticket]

    async def attach(self, channel: Channel, attach: Attach) -> None:
        """Serve a connection whose first message was `attach`. Returns when its lane ends."""
        ticket = attach.ticket
        await self._changed.until(lambda: ticket in self._tickets or self._closed, TICKET_GRACE_S)
        arrival = self._tickets.pop(ticket, None)
        if arrival is None or arrival.done():
            channel.send(Denied())
            return
        channel.send(Admitted(self._side.rdma))
        try:
            lane = await self._open_in_time(channel, sending=True)
        except BaseException as error:
            if not arrival.done():
                reason = str(error) or "it was closed before it was ready"
                arrival.set_exception(TransportError(f"no {self.name} lane: {reason}"))
            raise
        try:
            if not arrival.done():
                tell_if_unused(lane.route, self._side.rdma, attach.rdma, channel.peer)
                arrival.set_result(lane)
                await channel.framed.released.wait()
        finally:
            await lane.close()

    async def connect(
        self, host: str, port: int, ticket: bytes, access: Access | None = None
    ) -> Lane:
        self._check_open()
        side, address = self._side, join_address(host, port)
        rdma = self.rdma_towards(address)
        channel = await dial(address, access or side.access, silence_s=side.silence_s)
        try:
            channel.send(Attach(ticket, self.name, rdma))
            answer = await channel.receive_within(OPENING_S)
            if not isinstance(answer, Admitted):
                raise TransportError("it did not admit the lane's ticket")
            lane = await self._open_in_time(channel, sending=False)
        except BaseException as error:
            channel.close()
            if not isinstance(error, TransportError):
                raise
            side.failures[address] = f"{self.name} failed: {error}"
            raise TransportError(f"no {self.name} lane to {address}: {error}") from None
        if lane.route.rdma:
            side.failures.pop(address, None)
        tell_if_unused(lane.route, rdma, answer.rdma, address)
        return self._for_any_device(lane)

    async def close(self) -> None:
        self._closed = True
        self._changed.notify()
        for arrival in self._accepting:
            if not arrival.done():
                arrival.set_exception(TransportError(f"the {self.name} transport is closed"))
        for channel in self._opening:
            channel.close()
        await asyncio.gather(*(lane.close() for lane in list(self._lanes)))

    @abc.abstractmethod
    async def _open(self, channel: Channel, *, sending: bool) -> Lane:
        """Make one end of a lane from a connection whose ticket has been admitted."""

    async def _open_in_time(self, channel: Channel, *, sending: bool) -> Lane:
        self._check_open()
        self._opening.add(channel)
        try:
            async with asyncio.timeout(OPENING_S):
                lane = await self._open(channel, sending=sending)
        except TimeoutError:
            raise TransportError(
                f"it did not open within {OPENING_S:g} s, though the control port answers: "
                "a firewall may block the ports or the fabric that it uses"
            ) from None
        except TransportError as error:
            channel.send(Failed(str(error)))
            raise
        finally:
            self._opening.discard(channel)
        if self._closed:
            await lane.close()
            self._check_open()
        self._lanes.add(lane)
        return lane

    def _for_any_device(self, lane: Lane) -> Lane:
        return lane if self.moves_cuda else BounceLane(lane)

    def _check_open(self) -> None:
        if self._closed:
            raise TransportError(f"the {self.name} transport is closed")


async def expect(channel: Channel, kind: type[T]) -> T:
    """The peer's next message on a lane's connection."""
    answer = await channel.receive()
    if isinstance(answer, Failed):
        raise TransportError(f"at the other end, {printable(answer.reason, 400)}")
    if not isinstance(answer, kind):
        raise TransportError(f"{channel.peer} sent {type(answer).__name__} out of place")
    return answer
