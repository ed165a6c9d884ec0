"""Lanes over TCP, on the connection that presented the ticket.

Once the receiver has said `Ready`, each frame from the sender is one buffer, written from the
tensor's own memory and read straight into the receiver's. Heartbeats go on both ways, so a lane
notices a dead peer by itself.
"""

from __future__ import annotations

import asyncio
from collections import deque

import torch

from sparsesync.control.core.wire import message
from sparsesync.control.errors import Error, TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.engine.transport.interface import Lane, Route, check_call
from sparsesync.engine.transport.tickets import TicketedTransport, expect


@message(11)
class Ready:
    """The receiver has stopped reading frames as messages, so buffers may follow."""


class TcpTransport(TicketedTransport):
    name = "tcp"

    async def _open(self, channel: Channel, *, sending: bool) -> Lane:
        if sending:
            await expect(channel, Ready)
        if channel.closed:
            raise TransportError(f"lost {channel.peer}: {channel.framed.cause}")
        lane = _TcpLane(channel, sending=sending)
        if not sending:
            channel.send(Ready())
        return lane


class _TcpLane:
    """One end of a lane, for host memory. It takes over the channel's stream, as its sink."""

    copied_bytes = 0

    def __init__(self, channel: Channel, *, sending: bool) -> None:
        self.route = Route("tcp", "tls" if channel.framed.encrypted else "")
        self._peer = channel.peer
        self._stream = channel.framed
        self._stream.sink = self
        self._sending = sending
        # Each future says whether its buffer got through.
        self._calls: deque[tuple[memoryview, asyncio.Future[bool]]] = deque()

    async def send(self, buffer: torch.Tensor) -> None:
        view, done = self._begin(buffer, sending=True)
        self._stream.write(view, self._finish)
        await self._wait(done)

    async def receive(self, buffer: torch.Tensor) -> None:
        _, done = self._begin(buffer, sending=False)
        self._stream.resume()
        await self._wait(done)

    async def close(self) -> None:
        cause = TransportError("this side closed it")
        if self._sending and not self._calls:
            self._stream.close(cause)  # sends that have returned still reach the receiver
        elif self._stream.cause is None:
            self._stream.abort(cause)

    def space(self, length: int, offset: int) -> memoryview | None:
        if self._sending:
            raise TransportError("the receiving end sent data")
        if not self._calls:
            return None
        view, done = self._calls[0]
        if done.cancelled():
            raise TransportError("a call was cancelled")
        if len(view) != length:
            raise TransportError(f"{length} bytes were sent to a buffer of {len(view)}")
        return view[offset:]

    def filled(self, count: int, complete: bool) -> None:
        if complete:
            self._finish()

    def ended(self, cause: Error) -> None:
        while self._calls:
            self._finish(success=False)

    def _begin(
        self, buffer: torch.Tensor, *, sending: bool
    ) -> tuple[memoryview, asyncio.Future[bool]]:
        check_call(buffer, sending=sending, is_sender=self._sending)
        if self._stream.cause is not None:
            raise self._failure()
        call = buffer.numpy().data.cast("B"), asyncio.get_running_loop().create_future()
        self._calls.append(call)
        return call

    def _finish(self, success: bool = True) -> None:
        _, done = self._calls.popleft()
        if not done.cancelled():
            done.set_result(success)

    async def _wait(self, done: asyncio.Future[bool]) -> None:
        try:
            success = await done
        except asyncio.CancelledError:
            self._stream.abort(TransportError("a call was cancelled"))
            raise
        if not success:
            raise self._failure()

    def _failure(self) -> TransportError:
        return TransportError(f"lost the TCP lane with {self._peer}: {self._stream.cause}")
