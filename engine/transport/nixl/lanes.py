"""The two ends of a NIXL lane. One lends its buffers in turn, and the other moves the bytes.

    lender: Lent(key, address, length)    mover: Moved    lender: Intact

These go by the ticket's connection, in the order of the calls. The receiver lends and the sender
writes, unless `transport.py` has agreed on the reverse.

Either end can give up, whatever state the other is in, and have its buffers back. The mover stops
its own requests. The lender shuts its door: it drops the mover's endpoint, and revokes the keys for
writing. So that it knows that endpoint, the mover knocks on each new connection, and moves nothing
until it hears `Recognized`. A transfer counts only on `Intact`, the lender's word that it held the
buffer until the end.
"""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
import time
from collections import deque
from dataclasses import dataclass, field

import torch

from sparsesync.control.core.wire import message
from sparsesync.control.errors import TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.control.tasks import finished
from sparsesync.engine.memory.buffers import abandon
from sparsesync.engine.transport.interface import Route, check_call
from sparsesync.engine.transport.nixl.agent import Agent, LaneEndpoint, Pending
from sparsesync.engine.transport.nixl.inner_ucx import TrialMove
from sparsesync.engine.transport.nixl.keys import Key
from sparsesync.engine.transport.tickets import Failed, expect
from sparsesync.engine.transport.ucx.route import route_of_move

logger = logging.getLogger("sparsesync")

CLOSE_S = 5.0
MOST_LENT = 1024
DOOR_BYTES = 16

_unended_knocks: list[Pending | None] = []  # UCX may still read their names.


@message(14)
class Lent:
    key: Key
    address: int
    length: int
    #: The name to knock with.
    door: bytes = field(repr=False)


@message(99)
class Recognized:
    pass


@message(15)
class Moved:
    #: How UCX carried the probe, which is the first buffer of a lane.
    description: str = ""


@message(7)
class Intact:
    pass


@dataclass(eq=False)
class _LaneCall:
    buffer: torch.Tensor
    #: The reason for its failure, if any.
    done: asyncio.Future[str | None]
    #: At the moving end, while it is in flight.
    transfer: Pending | None = None
    #: At the lending end, if the peer is to write with it.
    key: Key | None = None


class _End:
    copied_bytes = 0

    def __init__(self, agent: Agent, channel: Channel, *, sends: bool) -> None:
        self.route = Route("nixl")
        self._agent, self._channel, self._sends = agent, channel, sends
        self._is_open = False
        self._description = ""
        self._failure: str | None = None
        self._calls: deque[_LaneCall] = deque()
        self._watcher = asyncio.create_task(self._watch())

    async def open(self, probe: torch.Tensor) -> None:
        await self._carry(probe)
        self.route = route_of_move(self._description, "cuda" if probe.is_cuda else "host")
        self._is_open = True

    async def send(self, buffer: torch.Tensor) -> None:
        check_call(buffer, sending=True, is_sender=self._sends)
        await self._carry(buffer)

    async def receive(self, buffer: torch.Tensor) -> None:
        check_call(buffer, sending=False, is_sender=self._sends)
        await self._carry(buffer)

    async def close(self) -> None:
        self.abort("the lane was closed")
        await finished(asyncio.gather(self._watcher, *(call.done for call in self._calls)))

    def abort(self, reason: str) -> None:
        if self._failure is None:
            self._failure = reason
            self._channel.send(Failed(reason))
            self._channel.close()
            self._wind_up()

    async def _carry(self, buffer: torch.Tensor) -> None:
        if self._failure is not None:
            raise TransportError(self._failure)
        done = asyncio.get_running_loop().create_future()
        self._calls.append(_LaneCall(buffer, done))
        try:
            self._begin(self._calls[-1])
        except TransportError as error:
            self.abort(str(error))
        try:
            reason = await asyncio.shield(done)
        except asyncio.CancelledError:
            self.abort("a transfer was cancelled")
            await finished(done)
            raise
        if reason is not None:
            raise TransportError(reason)

    async def _watch(self) -> None:
        try:
            while self._failure is None:
                heard = await expect(self._channel, object)
                if self._failure is None:
                    self._hear(heard)
        except TransportError as error:
            self.abort(str(error))

    def _begin(self, call: _LaneCall) -> None:
        raise NotImplementedError

    def _hear(self, heard: object) -> None:
        raise NotImplementedError

    def _wind_up(self) -> None:
        """Fail every call, as soon as its buffer is safe."""
        while self._calls:
            self._calls.popleft().done.set_result(self._failure)


class LendingEnd(_End):
    def __init__(self, agent: Agent, channel: Channel, *, sends: bool) -> None:
        super().__init__(agent, channel, sends=sends)
        self._door = secrets.token_bytes(DOOR_BYTES)
        agent.open_door(self._door, lambda: channel.send(Recognized()))

    def _begin(self, call: _LaneCall) -> None:
        buffer = call.buffer
        key = self._agent.register(buffer)
        if self._is_open and not self._sends:  # The probe holds nothing, and outlives every lane.
            call.key = key
            self._agent.loans.begin_write(key, self._door)
        self._channel.send(Lent(key, buffer.data_ptr(), buffer.numel(), self._door))
        # Without RDMA this side serves the transfers, and with it, requests for a connection.
        self._agent.poll(self._is_waiting)

    def _is_waiting(self) -> bool:
        return bool(self._calls)

    def _hear(self, heard: object) -> None:
        if not isinstance(heard, Moved) or not self._calls:
            raise TransportError("the peer broke the lane protocol")
        self._description = self._description or heard.description[:1024]
        self._channel.send(Intact())
        call = self._calls.popleft()
        call.done.set_result(None)
        if call.key is not None:
            self._agent.loans.end_write(call.key, self._door)

    def _wind_up(self) -> None:
        self._agent.shut_door(self._door)
        super()._wind_up()


class MovingEnd(_End):
    """The first `_started` calls have met their loans, and the first `_reported` are moved."""

    def __init__(self, agent: Agent, channel: Channel, *, sends: bool) -> None:
        super().__init__(agent, channel, sends=sends)
        self._lent: deque[Lent] = deque()
        self._started = self._reported = 0
        self._connection: LaneEndpoint | None = None
        self._knock: Pending | None = None
        self._is_recognized = False
        self._trial: TrialMove | None = None
        #: Of the first request that failed.
        self._fault: str | None = None
        self._give_up_s = math.inf

    def _begin(self, call: _LaneCall) -> None:
        self._start_moves()

    def _hear(self, heard: object) -> None:
        if isinstance(heard, Lent) and len(self._lent) < MOST_LENT:
            self._lent.append(heard)
        elif isinstance(heard, Recognized) and self._connection and not self._is_recognized:
            self._is_recognized = True
        elif isinstance(heard, Intact) and self._reported:
            self._started, self._reported = self._started - 1, self._reported - 1
            self._calls.popleft().done.set_result(None)
        else:
            raise TransportError("the peer broke the lane protocol")
        self._start_moves()

    def _start_moves(self) -> None:
        while self._lent and self._started < len(self._calls):
            call, lent = self._calls[self._started], self._lent[0]
            lengths = call.buffer.numel(), lent.length
            sent, room = lengths if self._sends else lengths[::-1]
            if sent != room:
                raise TransportError(f"{sent} bytes were sent to a buffer of {room}")
            if (connection := self._connection_for(lent)) is None:
                return
            if self._trial is None:
                self._trial = connection.try_move(call.buffer, lent.key, writes=self._sends)
                call.transfer = self._trial
            else:
                place = lent.key, lent.address
                call.transfer = connection.move(call.buffer, *place, writes=self._sends)
            self._lent.popleft()
            self._started += 1
            self._agent.poll(self._settle)

    def _connection_for(self, lent: Lent) -> LaneEndpoint | None:
        """None until the lender has recognized one that can take the key."""
        if self._connection is not None and self._connection.can_take(lent.key):
            return self._connection if self._is_recognized else None
        # The lender drops the last connection at the next knock, so that one must be idle.
        if not self._started and self._knock is None:
            self._disconnect()
            self._connection, self._is_recognized = LaneEndpoint(self._agent, lent.key), False
            self._knock = self._connection.knock(lent.door[:DOOR_BYTES])
            self._agent.poll(self._settle)
        return None

    def _settle(self) -> bool:
        """Report the transfers that have ended, in order, and say whether to go on polling."""
        self._knock = self._if_in_flight(self._knock)
        for call in list(self._calls):
            call.transfer = self._if_in_flight(call.transfer)
        if self._fault is not None:
            self.abort(self._fault)
        if self._failure is not None:
            return self._settle_failure()
        while self._reported < self._started and self._calls[self._reported].transfer is None:
            self._reported += 1
            self._description = self._trial.description if self._trial else ""
            self._channel.send(Moved(self._description))
        return self._is_in_flight() or not self._is_recognized

    def _if_in_flight(self, request: Pending | None) -> Pending | None:
        try:
            return None if request is None or request.is_done() else request
        except TransportError as error:
            self._fault = self._fault or str(error)
            return None

    def _is_in_flight(self) -> bool:
        return self._knock is not None or any(call.transfer for call in self._calls)

    def _wind_up(self) -> None:
        self._give_up_s = time.monotonic() + CLOSE_S
        self._lent.clear()
        if self._connection is not None:
            self._connection.stop()
        if self._settle_failure():
            self._agent.poll(self._settle)

    def _settle_failure(self) -> bool:
        if self._is_in_flight():
            if time.monotonic() < self._give_up_s:
                return True
            logger.warning("NIXL kept %d buffers of a closed lane", len(self._calls))
            for call in self._calls:
                abandon(call.buffer)
            _unended_knocks.append(self._knock)
            self._knock = None
        self._disconnect()
        super()._wind_up()
        return False

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
