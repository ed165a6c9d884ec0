"""Lanes over UCX: RDMA, shared memory, NVLink or TCP, from host or device memory, with no copy.

    receiver: Greeting(its worker's address, its link id)
    sender:   Greeting(its worker's address, its link id, the number of its new endpoint)
    both, over UCX: a probe, from the memory that the lane will use

The probes make UCX choose its protocols, so that each end can read its real route.

UCX pairs the endpoints of two workers in the order in which each made them. The sender makes its
own first and gives its number. A receiver that is behind, because an opening failed halfway, makes
and closes endpoints until the numbers agree.
"""

from __future__ import annotations

import asyncio
import hashlib
import secrets
import weakref
from collections import Counter
from dataclasses import field

import torch

from sparsesync.control.core.wire import message
from sparsesync.control.errors import FormatError, TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.engine.transport.interface import Lane
from sparsesync.engine.transport.tickets import Side, TicketedTransport, expect
from sparsesync.engine.transport.ucx import memory
from sparsesync.engine.transport.ucx.driver import Endpoint, UcxWorker
from sparsesync.engine.transport.ucx.lane import LINK_BITS, UcxLane

PROBE_BYTES = 16 << 10  # Large enough to travel as buckets do.
MOST_ADDRESS_BYTES = 1 << 16
MOST_SKIPPED = 1024


@message(12)
class Greeting:
    address: bytes = field(repr=False)
    link: int
    #: From the sender: how many endpoints it has now made to the receiver's worker.
    number: int = 0

    def __post_init__(self) -> None:
        if not 0 < len(self.address) <= MOST_ADDRESS_BYTES or self.link >> LINK_BITS:
            raise FormatError("the address or the link id is out of range")


class UcxTransport(TicketedTransport):
    """It takes over `worker`, which must belong to the running loop."""

    name = "ucx"

    def __init__(self, side: Side, worker: UcxWorker, device: torch.device) -> None:
        super().__init__(side)
        self._worker = worker
        self.moves_cuda = memory.moves_cuda(worker.resources)
        self._probe = memory.probe(2 * PROBE_BYTES, device, worker.resources).view(2, -1)
        self._next_link = secrets.randbits(LINK_BITS)
        self._endpoints_made = Counter[bytes]()
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await self._worker.close()

    async def _open(self, channel: Channel, *, sending: bool) -> Lane:
        link = self._next_link = (self._next_link + 1) % (1 << LINK_BITS)
        if sending:
            peer = await expect(channel, Greeting)
            endpoint = self._connect(peer)
            channel.send(Greeting(self._worker.address, link, self._made(peer)))
        else:
            async with self._turns.setdefault(channel.peer, asyncio.Lock()):
                channel.send(Greeting(self._worker.address, link))
                peer = await expect(channel, Greeting)
                endpoint = self._connect_in_step(peer)
        lane = UcxLane(self._worker, endpoint, channel, (link, peer.link), sending=sending)
        try:
            await lane.open(*self._probe)
        except BaseException as error:
            endpoint.abort(str(error) or "the lane did not open in time")
            raise
        return lane

    def _connect_in_step(self, peer: Greeting) -> Endpoint:
        skipped = peer.number - 1 - self._made(peer)
        if not 0 <= skipped <= MOST_SKIPPED:
            raise TransportError("the two ends disagree on how many lanes they have opened")
        for _ in range(skipped):
            self._connect(peer).abort("it was skipped")
        return self._connect(peer)

    def _connect(self, peer: Greeting) -> Endpoint:
        self._endpoints_made[_identity(peer)] += 1  # UCX counts an attempt that fails, too.
        return self._worker.connect(peer.address)

    def _made(self, peer: Greeting) -> int:
        return self._endpoints_made[_identity(peer)]


def _identity(peer: Greeting) -> bytes:
    return hashlib.blake2b(peer.address, digest_size=16).digest()
