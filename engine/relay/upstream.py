"""A relay's upstream side: it writes each checked bucket straight into the host copy.

Only the downstream's capture reads that copy, so there is no staging and no pause. The upstream
hears that a version is staged once the relay has it, and committed once its subscribers have too:
a trainer's `wait()` and its staleness bounds then reach the leaves of the tree.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sparsesync.control.core import wire
from sparsesync.control.core.member import Version
from sparsesync.control.core.messages import Ending
from sparsesync.control.core.moving_target import MovingTarget
from sparsesync.control.tasks import Together
from sparsesync.engine.layout.boxes import Catalog
from sparsesync.engine.layout.ownership import Description
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.publish.port import ControlPort
from sparsesync.engine.publish.serving import ServedRun, ServingOptions
from sparsesync.engine.relay.arrivals import Overlap
from sparsesync.engine.relay.downstream import Forwarded, serve_copy
from sparsesync.engine.subscribe import streaming
from sparsesync.engine.subscribe.follower import Follower, Links
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.sources import PullSource
from sparsesync.engine.subscribe.stager import Stager
from sparsesync.engine.subscribe.tracks import Track
from sparsesync.engine.subscribe.transfer import Transfer
from sparsesync.kernels.views import Ints, Mask, Table

logger = logging.getLogger("sparsesync")


@dataclass(frozen=True)
class Relayed:
    run: str
    version: int
    #: What it took from the upstream, if that is known.
    wire_bytes: int | None


class _Forwarding(Transfer):
    """Tells the downstream, after each bucket, which of its batches have become complete."""

    def __init__(
        self,
        target: Version,
        links: list[PullSource],
        gate: Gate,
        overlap: Callable[[list[Track]], Overlap],
        complete: Callable[[Mask], object],
    ) -> None:
        # Drift needs no alarm here: segments that fail their check are simply pulled again.
        super().__init__(target, links, gate, lambda: None)
        self._overlap, self._complete = overlap, complete

    async def _absorb(
        self, track: Track, segments: Ints, records: Table, data: torch.Tensor
    ) -> float:
        unpack_s = await super()._absorb(track, segments, records, data)
        # On the worker, where no other bucket can be half written.
        self._complete(
            await self._gate.run(lambda: self._overlap(self.tracks).complete(self._pending))
        )
        return unpack_s


class Upstream:
    def __init__(
        self,
        follower: Follower,
        port: ControlPort,
        options: ServingOptions,
        relayed: Callable[[Relayed], None],
    ) -> None:
        self._follower, self._port, self._options, self._relayed = follower, port, options, relayed
        self._member, self._gate = follower.member, follower.gate
        self._stager = Stager(follower, lambda: None)
        #: That of the tracks in use, kept from one version to the next.
        self._overlap: tuple[list[Track], Overlap] | None = None

    async def run(self) -> None:
        """Relay run after run. Returns when one has other tensors, and so needs a new copy."""
        follower, member, first = self._follower, self._member, None
        try:
            await follower.start(torch.device("cpu"))
            async with self._gate.opened(CallerStreams([])):
                while True:
                    await follower.changed.until(self._is_decided)
                    if member.run:
                        first = first or self._catalog()
                        if self._catalog() != first:
                            return
                    await self._serve(await self._stager.linked())
        finally:
            await follower.close()

    def _is_decided(self) -> bool:
        """The links to the current run are up, or never will be."""
        return bool(self._member.obstacle or self._follower.links)

    def _catalog(self) -> Catalog:
        assert self._member.run
        return wire.unpack(Description, self._member.run.description).catalog

    async def _serve(self, links: Links) -> None:
        member, live, run = self._member, self._gate.live, links.described.run
        assert member.run and live
        serving = serve_copy(run, member.run.epoch, live.weights, self._port, self._options)
        async with serving as served, Together() as tasks:
            work = tasks.create_task(self._relay(served)), tasks.create_task(self._answer(served))
            try:
                await member.changed.until(lambda: member.announce.run != run or member.obstacle)
            finally:
                for task in work:
                    task.cancel()
                self._overlap = None

    async def _relay(self, served: ServedRun) -> None:
        follower, member = self._follower, self._member
        chase, has_warned = MovingTarget(), False

        def wanted() -> Version | None:
            version, last = member.wanted(), served.announcer.release.last
            is_new = version and version.run == served.run and version.number > last
            return version if is_new and follower.links else None

        while True:
            await follower.changed.until(wanted)
            target, links = wanted(), follower.links
            assert target and links
            forwarded = Forwarded(served, target.number)
            transfer, ending = await self._fetch(target, links, served, forwarded)
            if ending is Ending.COMPLETE and await self._stager.is_whole(target):
                traffic, chase, has_warned = transfer.traffic, MovingTarget(), False
                member.account(traffic.wire_bytes, traffic.copied_bytes)
                await forwarded.seal()
                member.stage(target)
                member.latest = target
                self._relayed(Relayed(target.run, target.number, traffic.wire_bytes))
                continue
            # What has arrived is kept: the next version needs only deltas for it.
            forwarded.abandon()
            if not chase.is_gaining(transfer.remaining) and not has_warned:
                has_warned = True
                logger.warning(
                    "versions leave the history of %s faster than they can be copied: "
                    "raise its history_size",
                    follower.news.address,
                )

    async def _fetch(
        self, target: Version, links: Links, served: ServedRun, forwarded: Forwarded
    ) -> tuple[Transfer, Ending]:
        def overlap(tracks: list[Track]) -> Overlap:
            if self._overlap is None or self._overlap[0] != tracks:
                baselines = [baseline for baseline, _ in served.capturer.history.baselines.values()]
                self._overlap = tracks, Overlap(baselines, tracks)
            return self._overlap[1]

        async with Together() as captures:
            transfer = _Forwarding(
                target,
                links.sources,
                self._gate,
                overlap,
                lambda complete: captures.create_task(forwarded.capture(complete)),
            )
            await self._gate.run(lambda: streaming.begin(transfer, self._gate))
            ending = await streaming.pursue(transfer, self._stager, self._member)
        return transfer, ending

    async def _answer(self, served: ServedRun) -> None:
        """Keep the upstream told of how far everybody has got."""
        while self._member.announce.run == served.run:
            sealed = served.announcer.release.progress.captured
            self._member.pass_on(sealed, served.tally.delivered(sealed))
            await served.changed.changed()
