"""Opens NIXL lanes. The first buffer on each is a probe, whose transfer tells both ends the route.

    receiver: Whereabouts    sender: Direction

The sender writes, so it gives out no key: its buffers hold what other peers receive too, and every
key of UCX's allows writing. But within a host, the kernel or the GPU copies with no key that could
be revoked, and a stopped sender might write into a buffer long after its lane had closed. There the
receiver reads.
"""

from __future__ import annotations

import socket
from pathlib import Path

import torch

from sparsesync.control.core.wire import message
from sparsesync.control.net.channel import Channel
from sparsesync.engine.transport.interface import Lane
from sparsesync.engine.transport.nixl.agent import Agent
from sparsesync.engine.transport.nixl.lanes import LendingEnd, MovingEnd
from sparsesync.engine.transport.tickets import Side, TicketedTransport, expect
from sparsesync.engine.transport.ucx import memory

PROBE_BYTES = 256 << 10  # Large enough for UCX to move it as it moves buckets.

_UNREVOKABLE = ("cma/", "knem/", "xpmem/", "cuda_ipc/")


@message(100)
class Whereabouts:
    #: Empty unless UCX could copy straight between this process and another on its host.
    host: str


@message(101)
class Direction:
    sender_writes: bool


class NixlTransport(TicketedTransport):
    """It takes over `agent`, which must belong to the running loop.

    It either sends to a peer or receives from it. If it did both, UCX would give the two lanes one
    endpoint, and the second would fail to open.
    """

    name = "nixl"

    def __init__(self, side: Side, agent: Agent, device: torch.device) -> None:
        super().__init__(side)
        self._agent = agent
        self.moves_cuda = memory.moves_cuda(agent.resources)
        self._probe = memory.probe(PROBE_BYTES, device, agent.resources)
        is_direct = any(resource.startswith(_UNREVOKABLE) for resource in agent.resources)
        self._host = _host_identity() if is_direct else ""

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await self._agent.close()

    async def _open(self, channel: Channel, *, sending: bool) -> Lane:
        if sending:
            theirs = await expect(channel, Whereabouts)
            direction = Direction(not self._host or theirs.host != self._host)
            channel.send(direction)
        else:
            channel.send(Whereabouts(self._host))
            direction = await expect(channel, Direction)
        self._check_open()
        end = MovingEnd if sending == direction.sender_writes else LendingEnd
        lane = end(self._agent, channel, sends=sending)
        self._lanes.add(lane)  # Already, because the agent must outlive the probe's transfer.
        await lane.open(self._probe)
        return lane


def _host_identity() -> str:
    """What UCX itself tells hosts apart by. Containers share it with their host."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
