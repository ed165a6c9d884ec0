"""Keeps a subscriber's links open to whichever run its source of news describes.

A segment's number means a place in the weights only under one description of a run. So each new
description gets new links with new tracks, and nothing that was believed under the old one.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from sparsesync.control.core.member import Member
from sparsesync.control.core.messages import Run
from sparsesync.control.errors import TransportError, printable
from sparsesync.control.tasks import Backoff, Signal, Together, stop
from sparsesync.engine.layout.boxes import Catalog
from sparsesync.engine.memory.live import Live
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.link import UnusableLinkError
from sparsesync.engine.subscribe.sources import NewsSource, PullSource
from sparsesync.engine.subscribe.tracks import Track

logger = logging.getLogger("sparsesync")


@dataclass(frozen=True)
class Links:
    described: Run
    sources: list[PullSource]


@dataclass(eq=False)
class Follower:
    member: Member
    gate: Gate
    #: The signal that `member` and `gate` share.
    changed: Signal
    news: NewsSource
    #: The peer timeout.
    silence_s: float
    #: Makes the weights from the publisher's catalog, if the gate has none yet.
    discover: Callable[[Catalog], Live]
    _opened: Links | None = None
    _following: asyncio.Task[None] | None = None

    @property
    def links(self) -> Links | None:
        """Those of the current description, once all of them have opened."""
        opened = self._opened
        return opened if opened and opened.described is self.member.described else None

    @property
    def tracks(self) -> list[Track]:
        links = self.links
        return [track for link in links.sources for track in link.tracks] if links else []

    async def start(self, device: torch.device) -> None:
        await self.news.start(device)
        self._following = asyncio.create_task(self._follow())

    async def close(self) -> None:
        self.member.leave()
        await stop(self._following)
        await self.news.close()
        await self.gate.close()

    async def _follow(self) -> None:
        member = self.member
        await self.changed.until(lambda: member.described)
        while run := member.described:
            sources = list[PullSource]()
            linking = asyncio.create_task(self._link(run, sources))
            try:
                await self.changed.until(lambda: member.described is not run)
            finally:
                self._opened = None
                await stop(linking)
                for source in sources:
                    await source.close()

    async def _link(self, run: Run, sources: list[PullSource]) -> None:
        """Fills `sources` as soon as they exist, so that they are closed whatever happens."""
        member = self.member
        try:
            weights_for = partial(self.gate.weights_for, discover=self.discover)
            sources += await self.news.plan(run, weights_for, self._report_routes)
            async with Together() as group:
                for source in sources:
                    group.create_task(self._open(source))
        except Exception as error:
            if run is member.described:
                name = printable(member.join.name)
                logger.error("%s cannot follow the publisher: %s", name, error)
                member.unfit = error
                member.fail(None, str(error))
                member.tell()
        else:
            self._opened = Links(run, sources)
            self._report_routes()

    def _report_routes(self) -> None:
        """Say that the links are up. A link that reopens may have taken another route."""
        if links := self.links:
            self.member.link(", ".join(sorted({link.route for link in links.sources})))
            self.member.tell()

    async def _open(self, source: PullSource) -> None:
        backoff = Backoff()
        while True:
            try:
                return await source.open()
            except UnusableLinkError:
                raise
            except TransportError as error:
                self.member.complain(error)
                await backoff.pause()
