"""News from the network, for a subscriber that serves other engines and takes from them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from sparsesync.control.core.member import Member
from sparsesync.control.core.messages import Card, Run
from sparsesync.control.errors import FormatError, UsageError
from sparsesync.control.net.peering import PeerAccess
from sparsesync.control.net.sockets import parse_address
from sparsesync.engine.peers.serving import PeerServer
from sparsesync.engine.peers.source import Peers, SharingSource
from sparsesync.engine.publish.port import ControlPort
from sparsesync.engine.settings import MIB
from sparsesync.engine.subscribe.failover import NetworkNews
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.link import Link
from sparsesync.engine.subscribe.sources import PullSource, WeightsFor
from sparsesync.engine.subscribe.tracks import Track
from sparsesync.engine.transport.network import Network

#: Of a full copy, what all of a rank's sources ask their peers for at a time.
BATCH_BYTES = 64 * MIB


class SharingNews(NetworkNews):
    def __init__(
        self,
        member: Member,
        gate: Gate,
        network: Network,
        sources: tuple[str, ...],
        group_names: Collection[str],
        listen: str,
    ) -> None:
        super().__init__(member, gate, network, sources, group_names)
        self._listen, self._access = listen, PeerAccess.to_serve(network.access)
        #: Both exist once it has started.
        self._port: ControlPort | None = None
        self._server: PeerServer | None = None

    async def start(self, device: torch.device) -> None:
        serving = replace(self._network, access=self._access)
        self._port = port = await ControlPort.open(self._listen, serving)
        # Transports of its own: UCX pairs two workers' lanes by count, which suits one direction.
        port.transports.update(await self._network.transports(device, port.listener.port))
        self._server = PeerServer(self._gate, port)
        port.handler = self._server.serve
        await super().start(device)

    async def plan(
        self, run: Run, weights_for: WeightsFor, reopened: Callable[[], None]
    ) -> list[PullSource]:
        assert self._server
        self._server.sources = {}
        links = await self._plan_links(run, weights_for, reopened)
        batch_bytes = BATCH_BYTES // max(len(links), 1)
        peers = Peers(self._gate, self._network.silence_s, self._card, self._link_to, batch_bytes)
        sources = {link.request.fingerprint: SharingSource(link, peers) for link in links}
        self._server.sources, self._links = sources, list(sources.values())
        return self._links

    async def close(self) -> None:
        if self._port:
            await self._port.close()
        await super().close()

    def _card(self, link: Link[Track]) -> Card:
        assert self._port
        address = self._port.listener.address_towards(link.channel)
        return Card(address, self._access.public, self._access.certificate)

    def _link_to(self, link: Link[Track], card: Card) -> Link[Track]:
        try:
            parse_address(card.address)
        except UsageError as error:
            raise FormatError(str(error)) from None
        access = PeerAccess.to_visit(self._network.access, card.key, card.certificate)
        network = replace(self._network, access=access)
        return Link(card.address, link.request, link.tracks, network, link.transports, link.pool)
