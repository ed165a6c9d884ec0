"""News from the network, where one run may have several sources: relays, or the trainer itself.

It uses the first that answers, and returns to an earlier one once that has caught up. That keeps
traffic off the links that the order was meant to spare, and brings the ranks of a group together.
What the member has heard of the run is kept across a move, so it never wants an older version
than it has held. It gives up on a newer one that the source lacks for a whole peer timeout.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import torch

from sparsesync.control.core import wire
from sparsesync.control.core.member import Member, started_before
from sparsesync.control.core.messages import NONE, Announce, Open, Run
from sparsesync.control.core.overview import Inquire, Overview
from sparsesync.control.core.pools import MAX_DEPTH
from sparsesync.control.errors import (
    AccessError,
    Error,
    FormatError,
    TransportError,
    UsageError,
    printable,
)
from sparsesync.control.net.hub import Connection, Session
from sparsesync.control.net.sockets import parse_address
from sparsesync.control.tasks import stop
from sparsesync.engine.layout.ownership import Description, fingerprint
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.link import Link
from sparsesync.engine.subscribe.sources import PullSource, WeightsFor
from sparsesync.engine.subscribe.tracks import Track, lay_tracks
from sparsesync.engine.transport.interface import Transport
from sparsesync.engine.transport.network import Network

logger = logging.getLogger("sparsesync")

MAX_SOURCES = 64
#: Between looks at the sources that are preferred to the one in use.
RETURN_S = 2.0


def sources_of(address: str | Sequence[str]) -> tuple[str, ...]:
    """Checked addresses, from one, from a list, or from text with commas between them."""
    listed = address.split(",") if isinstance(address, str) else address
    if not isinstance(listed, Sequence) or not all(isinstance(one, str) for one in listed):
        raise UsageError(f'an address is "host:port" or a list of those, not {address!r}')
    if not 0 < len(listed) <= MAX_SOURCES:
        raise UsageError(f"give from 1 to {MAX_SOURCES} addresses, not {len(listed)}")
    sources = tuple(dict.fromkeys(one.strip() for one in listed))
    for source in sources:
        parse_address(source)
    return sources


class NetworkNews:
    def __init__(
        self,
        member: Member,
        gate: Gate,
        network: Network,
        sources: tuple[str, ...],
        group_names: Collection[str] = (),
        *,
        is_relay: bool = False,
    ) -> None:
        """`sources` are in order of preference. The group's ranks hold `group_names` in all."""
        self._member, self._gate, self._network = member, gate, network
        self._sources, self._group_names = sources, group_names
        self.address = sources[0]
        self._session = Session(lambda: network.dial(self.address), self)
        self._transports: dict[str, Transport] = {}
        self._links: list[PullSource] = []
        self._tasks: list[asyncio.Task[None]] = []
        #: Whether the source in use has described a run: since it was chosen; on this connection.
        self._is_settled = self._is_served = False
        self._refusals = 0
        #: What the source has announced on this connection.
        self._offered: Announce | None = None
        self._is_relay = is_relay

    async def start(self, device: torch.device) -> None:
        self._transports = await self._network.transports(device)
        self._tasks.append(asyncio.create_task(self._session.run()))
        if not self._is_relay:  # A relay has passed the number on, and cannot serve a lower one.
            self._tasks.append(asyncio.create_task(self._settle()))
        if len(self._sources) > 1:
            self._tasks.append(asyncio.create_task(self._return()))

    def refresh(self, *, afresh: bool) -> None:
        """A coordinator sends its news unasked."""

    async def plan(
        self, run: Run, weights_for: WeightsFor, reopened: Callable[[], None]
    ) -> list[PullSource]:
        self._links = list(await self._plan_links(run, weights_for, reopened))
        return self._links

    async def _plan_links(
        self, run: Run, weights_for: WeightsFor, reopened: Callable[[], None]
    ) -> list[Link[Track]]:
        gate, join = self._gate, self._member.join
        description = await gate.worker.run(lambda: _description_of(run))
        live = await weights_for(description.catalog)
        names = {*live.catalog.names, *self._group_names}
        boxes, tracks = await gate.worker.run(lambda: lay_tracks(description, live, names))
        request = Open(run.run, join.name, join.pool, boxes, tuple(self._transports), MAX_DEPTH)
        if (latest := self._member.latest) and latest.run != run.run:
            request = replace(request, former_run=latest.run, former_version=latest.number)
        shared = self._network, self._transports, gate.memory.buffers, reopened
        links = []
        for rank, own in tracks.items():
            bound = replace(request, fingerprint=fingerprint(run.description, rank))
            links.append(Link(run.addresses[rank], bound, own, *shared))
        return links

    async def close(self) -> None:
        await stop(*self._tasks)
        for transport in self._transports.values():
            await transport.close()

    def greeting(self, connection: Connection) -> Iterable[object]:
        return self._member.greeting(self._session)

    def heard(self, message: object) -> None:
        member = self._member
        if isinstance(message, Announce):
            self._offered = message
        if not isinstance(message, Run):
            return member.heard(message, self.address)
        known = None if self._is_settled else member.run
        if known and known.run != message.run and started_before(message, known):
            raise TransportError(f"{self.address} serves an older run, {printable(message.run)}")
        member.heard(message, self.address)
        if known:
            logger.warning("%s has moved to %s", printable(member.join.name), self.address)
        self._is_settled = self._is_served = True
        self._refusals = 0

    def lost(self, error: Error, *, final: bool) -> None:
        sources, self._offered = self._sources, None
        is_refusal = isinstance(error, AccessError | FormatError)
        self._refusals = self._refusals + 1 if is_refusal else 0
        # Until all have refused, another source may accept the token.
        self._member.lost(error, barred=final or self._refusals >= len(sources))
        # A connection that had worked is tried once more: it may only have been reset.
        if not self._is_served:
            self._use(sources[(sources.index(self.address) + 1) % len(sources)])
        self._is_served = False

    async def _settle(self) -> None:
        member, silence_s = self._member, self._network.silence_s

        def is_ahead() -> bool:
            return self._offered is not None and member.is_ahead_of(self._offered)

        while True:
            await member.changed.until(is_ahead)
            await member.changed.until(lambda: not is_ahead(), silence_s)
            if self._offered and is_ahead():
                name, lost = printable(member.join.name), member.announce.begun
                logger.warning("%s gives up on version %d: %s lacks it", name, lost, self.address)
                member.settle_for(self._offered)

    async def _return(self) -> None:
        while True:
            await asyncio.sleep(RETURN_S)
            for source in self._sources[: self._sources.index(self.address)]:
                theirs, ours = await self._inquire(source), self._member.announce
                if theirs.run == ours.run and theirs.sealed >= ours.sealed and self._is_at_rest():
                    self._use(source)
                    self._session.reset()
                    break

    async def _inquire(self, source: str) -> Announce:
        with contextlib.suppress(Error):
            channel = await self._network.dial(source)
            try:
                channel.send(Inquire())
                overview = await channel.receive_within(self._network.silence_s)
                if isinstance(overview, Overview):
                    return overview.announce
            finally:
                channel.close()
                await channel.wait_closed()
        return Announce()

    def _is_at_rest(self) -> bool:
        """Leaving in the middle of an update would waste it, or lose a group's ballot."""
        is_pulling = any(link.is_pulling for link in self._links)
        return self._is_served and self._member.status.staged == NONE and not is_pulling

    def _use(self, source: str) -> None:
        if source != self.address:
            self.address, self._is_settled = source, False


def _description_of(run: Run) -> Description:
    description = wire.unpack(Description, run.description)
    description.catalog.check()
    if len(description.owned) != len(run.addresses):
        raise FormatError("the run's description does not fit its ranks")
    return description
