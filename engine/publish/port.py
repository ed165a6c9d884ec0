"""The port and the transports of a publisher or a relay, which outlast the runs served on them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping

import torch

from sparsesync.control.core.messages import Offer, Refused
from sparsesync.control.core.pools import Pool, check_transport
from sparsesync.control.net.channel import Channel, Listener, listen
from sparsesync.engine.transport.interface import Transport
from sparsesync.engine.transport.network import Attach, Network, attach


class ControlPort:
    def __init__(self, network: Network, listener: Listener, is_relay: bool) -> None:
        self.network, self.listener, self._is_relay = network, listener, is_relay
        self.transports: dict[str, Transport] = {}
        #: Takes each connection, with its first message, while a run is being served.
        self.handler: Callable[[Channel, object], Awaitable[None]] | None = None

    @classmethod
    async def open(cls, address: str, network: Network, *, is_relay: bool = False) -> ControlPort:
        async def dispatch(channel: Channel) -> None:
            await port._dispatch(channel)

        listener = await listen(address, network.access, dispatch, silence_s=network.silence_s)
        port = cls(network, listener, is_relay)
        return port

    async def open_transports(self, device: torch.device, pools: Mapping[str, Pool]) -> None:
        """Apart from `open`, because loading UCX takes most of a second."""
        self.transports.update(await self.network.transports(device, self.listener.port))
        for name, pool in pools.items():
            check_transport(name, pool, self.transports)

    async def close(self) -> None:
        await self.listener.close()
        for transport in self.transports.values():
            await transport.close()

    async def _dispatch(self, channel: Channel) -> None:
        """One port serves the coordinator, links and lanes: the first message says which."""
        first = await channel.receive_within(self.network.silence_s)
        if isinstance(first, Offer) and self._is_relay:
            channel.send(Refused("this is a relay, not a coordinator", final=True))
        elif isinstance(first, Attach):
            await attach(self.transports, channel, first)
        elif self.handler:
            await self.handler(channel, first)
        elif self._is_relay:
            # Not a wait: a subscriber with other sources should try them meanwhile.
            channel.send(Refused("the relay has not heard from its upstream yet"))
        else:
            channel.send(Refused("the publisher is still starting"))
