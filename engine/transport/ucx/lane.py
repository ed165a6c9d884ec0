"""One end of a UCX lane: an endpoint for the buffers, and the ticket's connection beside it.

Tags match across a whole worker, and UCX lets a short message fill a long buffer in silence. So a
tag holds the receiver's link id, the message's number and its length: a message can land only in
the buffer that was meant for it.

A send that has returned may still be on its way, and closing an endpoint drops it. So a sender
that closes first says how many messages it sent, and the receiver hangs up once it has them all.
"""

from __future__ import annotations

import asyncio

import torch

from sparsesync.control.core.wire import message
from sparsesync.control.errors import TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.engine.transport.interface import Route, check_call
from sparsesync.engine.transport.tickets import Failed, expect
from sparsesync.engine.transport.ucx.driver import Endpoint, UcxWorker
from sparsesync.engine.transport.ucx.route import route_of

LINK_BITS, NUMBER_BITS, LENGTH_BITS = 24, 16, 24
LINGER_SECONDS = 1.0


@message(13)
class Sent:
    """The sender has finished, after this many messages."""

    total: int


def tag_of(link: int, number: int, length: int) -> int:
    numbered = link << NUMBER_BITS | number % (1 << NUMBER_BITS)
    return numbered << LENGTH_BITS | length % (1 << LENGTH_BITS)


_ANY_LENGTH = tag_of((1 << LINK_BITS) - 1, -1, 0)
_ANY_MESSAGE = tag_of((1 << LINK_BITS) - 1, 0, 0)


class UcxLane:
    copied_bytes = 0

    def __init__(
        self,
        worker: UcxWorker,
        endpoint: Endpoint,
        channel: Channel,
        links: tuple[int, int],
        *,
        sending: bool,
    ) -> None:
        self.route = Route("ucx")
        self._worker = worker
        self._endpoint = endpoint
        self._channel = channel
        self._link, self._peer_link = links
        self._sending = sending
        self._begun = 0  # Messages count from 1; the probe is number 0.
        self._in_flight: list[int] = []  # tags, oldest first
        self._total: int | None = None  # how many the sender sent, once it has said
        self._closing = False
        self._watcher = asyncio.create_task(self._watch())
        endpoint.on_failure = self._hang_up

    async def open(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        """Exchange probes, which makes UCX choose its protocols for their kind of memory."""
        probes = (
            self._endpoint.send(outgoing, tag_of(self._peer_link, 0, outgoing.numel())),
            self._endpoint.receive(incoming, tag_of(self._link, 0, incoming.numel())),
        )
        for failure in await asyncio.gather(*probes, return_exceptions=True):
            if failure is not None:
                raise failure
        self.route = route_of(self._endpoint.describe(), "cuda" if outgoing.is_cuda else "host")
        if not self._sending:
            self._endpoint.on_tick = self._check_length

    async def send(self, buffer: torch.Tensor) -> None:
        tag = self._begin(buffer, self._peer_link, sending=True)
        try:
            await self._endpoint.send(buffer, tag)
        finally:
            self._in_flight.remove(tag)

    async def receive(self, buffer: torch.Tensor) -> None:
        tag = self._begin(buffer, self._link, sending=False)
        try:
            await self._endpoint.receive(buffer, tag)
        finally:
            self._in_flight.remove(tag)
        self._hang_up_if_drained()

    async def close(self) -> None:
        first, self._closing = not self._closing, True
        try:
            if first and self._sending and not self._in_flight:
                await self._linger()
        finally:
            await self._endpoint.close()
        await asyncio.wait([self._watcher])

    def _begin(self, buffer: torch.Tensor, link: int, *, sending: bool) -> int:
        check_call(buffer, sending=sending, is_sender=self._sending)
        if self._closing:
            raise TransportError(self._endpoint.failure or "the lane was closed")
        self._begun += 1
        self._in_flight.append(tag_of(link, self._begun, buffer.numel()))
        return self._in_flight[-1]

    async def _linger(self) -> None:
        self._channel.send(Sent(self._begun))
        await asyncio.wait([self._watcher], timeout=LINGER_SECONDS)

    async def _watch(self) -> None:
        """Lasts as long as the connection, whose end is how an idle lane learns of its peer's."""
        try:
            while True:
                sent = await expect(self._channel, Sent)
                if self._sending or self._total is not None:
                    raise TransportError("the peer broke the lane protocol")
                self._total = sent.total
                self._hang_up_if_drained()
        except TransportError as error:
            self._endpoint.abort(str(error))
        await self._endpoint.close()
        self._worker.discard_unmatched(tag_of(self._link, 0, 0), _ANY_MESSAGE)

    def _hang_up(self) -> None:
        self._channel.send(Failed(self._endpoint.failure or ""))
        self._channel.close()

    def _hang_up_if_drained(self) -> None:
        if self._total is not None and self._begun - len(self._in_flight) >= self._total:
            self._endpoint.abort("the peer closed the lane")

    def _check_length(self) -> None:
        """A message of the wrong length matches no receive, which would wait for ever."""
        if self._in_flight and self._worker.has_unmatched(self._in_flight[0], _ANY_LENGTH):
            self._endpoint.abort("the peer sent a buffer of another length than was expected")
