"""The network options of either end, checked once, and the transports that they allow."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass

import torch

from sparsesync.control.errors import UsageError
from sparsesync.control.net.access import Access
from sparsesync.control.net.channel import Channel, dial, listen
from sparsesync.control.net.frames import MIN_SILENCE_S
from sparsesync.engine.transport.interface import Transport
from sparsesync.engine.transport.nixl.transport import NixlTransport
from sparsesync.engine.transport.select import check_options, no_driver, select
from sparsesync.engine.transport.tcp import TcpTransport
from sparsesync.engine.transport.tickets import Attach, Denied, Side, TicketedTransport
from sparsesync.engine.transport.ucx.driver import UcxWorker
from sparsesync.engine.transport.ucx.transport import UcxTransport

__all__ = ["Attach", "Network", "attach"]


async def attach(transports: Mapping[str, Transport], channel: Channel, first: Attach) -> None:
    """Serve a connection to the control port that has asked to become a lane, until it ends."""
    transport = transports.get(first.transport)
    if isinstance(transport, TicketedTransport):
        await transport.attach(channel, first)
    else:
        channel.send(Denied())


@dataclass(frozen=True)
class Network:
    access: Access
    transport: str
    require: str | None
    silence_s: float

    def __post_init__(self) -> None:
        check_options(self.transport, self.require)
        if self.silence_s < MIN_SILENCE_S:
            raise UsageError(f"peer_timeout must be at least {MIN_SILENCE_S} seconds")

    async def dial(self, address: str) -> Channel:
        return await dial(address, self.access, silence_s=self.silence_s)

    async def transports(self, device: torch.device, port: int = 0) -> dict[str, Transport]:
        """Those that may be used, best first. `port` is the listener's, if there is one."""
        allows_tcp = self.transport in ("auto", "tcp") and self.require is None
        if self.transport == "tcp":
            selection = no_driver('transport="tcp" was chosen')
        elif allows_tcp and self.access.tls is not None:
            selection = no_driver('RDMA is not encrypted, so with tls= it needs require="rdma"')
        else:
            selection = await select(self.transport, self.require, device)
        side = Side(self.access, self.silence_s, port, selection.rdma)
        transports: dict[str, Transport] = {}
        for name, driver in selection.drivers.items():
            if isinstance(driver, UcxWorker):
                transports[name] = UcxTransport(side, driver, device)
            else:
                transports[name] = NixlTransport(side, driver, device)
        if allows_tcp:
            transports["tcp"] = TcpTransport(side)
        return transports

    @contextlib.asynccontextmanager
    async def alone(
        self,
        device: torch.device,
        address: str | None = None,
        on_other: Callable[[Channel, object], Awaitable[None]] | None = None,
    ) -> AsyncIterator[tuple[str, dict[str, Transport]]]:
        """Transports with no publisher around them, and the address at which they accept lanes.

        `on_other` is given each connection whose first message asks for something else.
        """
        transports: dict[str, Transport] = {}

        async def dispatch(channel: Channel) -> None:
            first = await channel.receive_within(self.silence_s)
            if isinstance(first, Attach):
                await attach(transports, channel, first)
            elif on_other is not None:
                await on_other(channel, first)

        async with contextlib.AsyncExitStack() as stack:
            reachable, port = "", 0
            if address is not None:
                listener = await listen(address, self.access, dispatch, silence_s=self.silence_s)
                stack.push_async_callback(listener.close)
                reachable, port = listener.address, listener.port
            transports.update(await self.transports(device, port))
            for transport in transports.values():
                stack.push_async_callback(transport.close)
            yield reachable, transports
