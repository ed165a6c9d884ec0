"""The two ends of a NIXL lane. The receiver reads each buffer out of the sender's memory.

    sender: Readable(key, address, length)    receiver: Read    sender: Intact

These go by the ticket's connection, in the order of the calls. Only the receiver's own requests
write to its memory, so it alone can stop them, whatever state the sender is in. A sender that gives
up reuses its buffer at once, and a read may then return other bytes: so a receive ends only on
`Intact`, the sender's word that it held the buffer until the read was over.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from dataclasses import dataclass

import torch

from sparsesync.control.core.wire import message
from sparsesync.control.errors import TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.control.tasks import finished
from sparsesync.engine.transport.interface import Route, check_call
from sparsesync.engine.transport.nixl.agent import Agent, Key, LaneEndpoint, ReadRequest
from sparsesync.engine.transport.nixl.inner_ucx import TrialRead
from sparsesync.engine.transport.tickets import Failed, expect
from sparsesync.engine.transport.ucx.route import route_of_read

logger = logging.getLogger("sparsesync")

CLOSE_S = 5.0
MOST_OFFERS = 1024

_abandoned: list[torch.Tensor] = []  # Of reads that never ended: their memory must not be reused.


@message(14)
@dataclass(frozen=True)
class Readable:
    key: Key
    address: int
    length: int


@message(15)
@dataclass(frozen=True)
class Read:
    #: How UCX carried the probe, which is the first buffer of a lane.
    description: str = ""


@message(7)
@dataclass(frozen=True)
class Intact:
    pass


@dataclass(eq=False)
class _LaneCall:
    buffer: torch.Tensor
    #: The reason for its failure, if any.
    done: asyncio.Future[str | None]
    transfer: ReadRequest | None = None


class _End:
    copied_bytes = 0

    def __init__(self, agent: Agent, channel: Channel) -> None:
        self.route = Route("nixl")
        self._agent, self._channel = agent, channel
        self._failure: str | None = None
        self._calls: deque[_LaneCall] = deque()
        self._watcher = asyncio.create_task(self._watch())

    async def send(self, buffer: torch.Tensor) -> None:
        check_call(buffer, sending=True, is_sender=False)

    async def receive(self, buffer: torch.Tensor) -> None:
        check_call(buffer, sending=False, is_sender=True)

    async def close(self) -> None:
        self.abort("the lane was closed")
        await finished(asyncio.gather(self._watcher, *(call.done for call in self._calls)))

    def abort(self, reason: str) -> None:
        if self._failure is None:
            self._failure = reason
            self._channel.send(Failed(reason))
            self._channel.close()
            self._wind_up()

    def _begin(self, buffer: torch.Tensor) -> _LaneCall:
        if self._failure is not None:
            raise TransportError(self._failure)
        self._calls.append(_LaneCall(buffer, asyncio.get_running_loop().create_future()))
        return self._calls[-1]

    async def _wait(self, done: asyncio.Future[str | None]) -> None:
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
                await self._hear()
        except TransportError as error:
            self.abort(str(error))

    async def _hear(self) -> None:
        raise NotImplementedError

    def _wind_up(self) -> None:
        """Fail every call, as soon as its buffer is safe."""
        while self._calls:
            self._calls.popleft().done.set_result(self._failure)


class SendingEnd(_End):
    _description = ""

    async def open(self, probe: torch.Tensor) -> None:
        await self.send(probe)
        self.route = _route(self._description, probe)

    async def send(self, buffer: torch.Tensor) -> None:
        check_call(buffer, sending=True, is_sender=True)
        done = self._begin(buffer).done
        try:
            key = self._agent.register(buffer)
        except TransportError as error:
            self.abort(str(error))
        else:
            self._channel.send(Readable(key, buffer.data_ptr(), buffer.numel()))
            # Without RDMA this side answers the reads, and with it, requests for a connection.
            self._agent.poll(self._is_waiting)
        await self._wait(done)

    def _is_waiting(self) -> bool:
        return bool(self._calls)

    async def _hear(self) -> None:
        read = await expect(self._channel, Read)
        if not self._calls:
            raise TransportError("the peer broke the lane protocol")
        self._description = self._description or read.description[:1024]
        self._channel.send(Intact())
        self._calls.popleft().done.set_result(None)

    def _wind_up(self) -> None:
        # UCX emulates reads over RDMA too, of GPU memory that the NIC cannot reach.
        if not (self.route.rdma and "zero-copy" in self._description):
            for call in self._calls:
                self._agent.keep_mapped(call.buffer)
        super()._wind_up()


class ReceivingEnd(_End):
    """The first `_started` calls have met their offers, and the first `_reported` are read."""

    def __init__(self, agent: Agent, channel: Channel) -> None:
        super().__init__(agent, channel)
        self._offers: deque[Readable] = deque()
        self._started = self._reported = 0
        #: The last is in use. Earlier ones are closed when no read is in flight.
        self._connections: list[LaneEndpoint] = []
        self._trial: TrialRead | None = None
        self._give_up_s = math.inf

    async def open(self, probe: torch.Tensor) -> None:
        await self.receive(probe)
        assert self._trial is not None
        self.route = _route(self._trial.description, probe)

    async def receive(self, buffer: torch.Tensor) -> None:
        check_call(buffer, sending=False, is_sender=False)
        done = self._begin(buffer).done
        self._start_reads()
        await self._wait(done)

    async def _hear(self) -> None:
        heard = await expect(self._channel, object)
        if self._failure is not None:
            return
        if isinstance(heard, Readable) and len(self._offers) < MOST_OFFERS:
            self._offers.append(heard)
            self._start_reads()
        elif isinstance(heard, Intact) and self._reported:
            self._started, self._reported = self._started - 1, self._reported - 1
            self._calls.popleft().done.set_result(None)
        else:
            raise TransportError("the peer broke the lane protocol")

    def _start_reads(self) -> None:
        try:
            while self._offers and self._started < len(self._calls):
                call = self._calls[self._started]
                call.transfer = self._read(call.buffer, self._offers.popleft())
                self._started += 1
                self._agent.poll(self._settle)
        except TransportError as error:
            self.abort(str(error))

    def _read(self, buffer: torch.Tensor, offer: Readable) -> ReadRequest:
        if offer.length != buffer.numel():
            raise TransportError(f"{offer.length} bytes were sent to a buffer of {buffer.numel()}")
        if not self._connections or not self._connections[-1].can_take(offer.key):
            self._connections.append(LaneEndpoint(self._agent, offer.key))
        if self._trial is None:
            self._trial = self._connections[-1].try_read(buffer, offer.key)
            return self._trial
        return self._connections[-1].read(buffer, offer.key, offer.address)

    def _settle(self) -> bool:
        """Report the reads that have ended, in order, and say whether any is still in flight."""
        is_reading, failure = False, None
        for call in self._calls:
            try:
                if call.transfer is not None and call.transfer.is_done():
                    call.transfer = None
            except TransportError as error:
                call.transfer, failure = None, failure or str(error)
            is_reading = is_reading or call.transfer is not None
        if failure is not None:
            self.abort(failure)
        if self._failure is not None:
            return self._settle_failure(is_reading)
        while self._reported < self._started and self._calls[self._reported].transfer is None:
            self._reported += 1
            self._channel.send(Read(self._trial.description if self._trial else ""))
        while not is_reading and len(self._connections) > 1:
            self._connections.pop(0).close()
        return is_reading

    def _wind_up(self) -> None:
        self._give_up_s = time.monotonic() + CLOSE_S
        self._offers.clear()
        for connection in self._connections:
            connection.stop()
        if self._settle_failure(any(call.transfer for call in self._calls)):
            self._agent.poll(self._settle)

    def _settle_failure(self, is_reading: bool) -> bool:
        if is_reading and time.monotonic() < self._give_up_s:
            return True
        if is_reading:
            logger.warning("NIXL kept %d buffers of a closed lane", len(self._calls))
            _abandoned.extend(call.buffer for call in self._calls)
        while self._connections:
            self._connections.pop().close()
        super()._wind_up()
        return False


def _route(description: str, probe: torch.Tensor) -> Route:
    return route_of_read(description, "cuda" if probe.is_cuda else "host")
