"""A link to a publisher's rank that takes from other engines whatever they can give."""

from __future__ import annotations

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsesync.control.core.messages import (
    NONE,
    Card,
    Ending,
    Holding,
    Pull,
    Referral,
    Seek,
    Want,
)
from sparsesync.control.errors import AccessError, FormatError, TransportError, printable
from sparsesync.control.tasks import Signal, stop
from sparsesync.engine.codec.delta import advance
from sparsesync.engine.memory.region import slices
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.link import Link
from sparsesync.engine.subscribe.receiver import Absorb, Traffic
from sparsesync.engine.subscribe.retracing import (
    Allowance,
    claims_of,
    has_unknown,
    segments_of,
    segments_within,
)
from sparsesync.engine.subscribe.tracks import Track
from sparsesync.kernels.format import RECORD, Digests, Form, aligned
from sparsesync.kernels.views import Ints, Mask, Table, Views, flat, starts_of

logger = logging.getLogger("sparsesync")

#: How long a peer keeps a guest waiting for segments before it says that they are still to come.
WAIT_S = 0.5
#: How long a peer that failed is left alone.
SHUN_S = 60.0
_LOOKS = 5


@dataclass(eq=False)
class Peers:
    """What a rank's sources share."""

    gate: Gate
    silence_s: float
    #: This engine's card, as it is given on a link; and a link like that one to another engine.
    card: Callable[[Link[Track]], Card]
    link_to: Callable[[Link[Track], Card], Link[Track]]
    #: How much of a full copy each source asks for at a time, and so may have to hold.
    batch_bytes: int

    def __post_init__(self) -> None:
        self._shunned_s: dict[Card, float] = {}

    @property
    def patience_s(self) -> float:
        """A silent peer is left far sooner than a publisher, since there is another source."""
        return max(self.silence_s / 6, 2 * WAIT_S)

    def is_shunned(self, card: Card) -> bool:
        return time.monotonic() < self._shunned_s.get(card, 0.0)

    def shun(self, card: Card, error: Exception) -> None:
        if not self.is_shunned(card):
            where, why = printable(card.address), printable(str(error))
            logger.warning("using another source than the engine at %s: %s", where, why)
        self._shunned_s = {c: s for c, s in self._shunned_s.items() if self.is_shunned(c)}
        self._shunned_s[card] = time.monotonic() + SHUN_S


class SharingSource:
    """A `PullSource`. Only the publisher's bytes count as its traffic."""

    def __init__(self, link: Link[Track], peers: Peers) -> None:
        self.link, self.peers = link, peers
        self.address, self.tracks, self.route = link.address, link.tracks, link.route
        self.is_pulling = False
        #: Counts the buckets that have been taken in, and the pulls that have ended.
        self.arrivals, self.arrived = 0, Signal()
        self._version, self._arrived_s = NONE, 0.0
        #: The last peer's link stays open, since it is likely to be the next as well.
        self._visited: tuple[Card, Link[Track]] | None = None
        reopened = link.opened

        def opened() -> None:
            self.route = link.route
            reopened()

        link.opened = opened

    def is_fetching(self, version: int | None) -> bool:
        """Whether segments of this version, or of any, can be expected soon."""
        is_recent = time.monotonic() - self._arrived_s < self.peers.patience_s
        is_active = self.is_pulling and (self.peers.gate.is_open or is_recent)
        return is_active and version in (None, self._version)

    async def open(self) -> None:
        await self.link.open()

    async def pull(self, pull: Pull, absorb: Absorb[Track], traffic: Traffic) -> Ending:
        async def announcing(
            track: Track, segments: Ints, records: Table, data: torch.Tensor
        ) -> float | None:
            unpack_s = await absorb(track, segments, records, data)
            self._announce()
            return unpack_s

        self.is_pulling, self._version = True, pull.version
        try:
            ending = await _Gathering(self, pull, announcing, traffic).run()
        finally:
            self.is_pulling = False
            self._announce()
        if ending is Ending.COMPLETE:
            self.link.tell(Holding(self.peers.card(self.link)))
        return ending

    async def close(self) -> None:
        await self._leave()
        await self.link.close()

    async def seek(self, version: int) -> tuple[Card, ...]:
        await self.link.open()
        return (await self.link.ask(Seek(self.peers.card(self.link), version), Referral)).cards

    async def visit(self, card: Card) -> Link[Track]:
        if self._visited is None or self._visited[0] != card:
            await self._leave()
            self._visited = card, self.peers.link_to(self.link, card)
        return self._visited[1]

    async def _leave(self) -> None:
        visited, self._visited = self._visited, None
        if visited:
            await visited[1].close()

    def _announce(self) -> None:
        self.arrivals, self._arrived_s = self.arrivals + 1, time.monotonic()
        self.arrived.notify()


class _Need:
    """One want of a pull, and how far it has been met."""

    def __init__(self, want: Want, track: Track) -> None:
        self.want, self.track, self.segments = want, track, segments_of(want)
        self.missing = np.ones(len(self.segments), bool)
        #: The publisher's digests, once it has been asked.
        self.results = np.zeros(len(self.segments), "<u8")
        #: By row, whole segments of another version, with their digests.
        self.stale: dict[int, tuple[int, torch.Tensor]] = {}

    def rows(self, segments: Ints) -> Ints:
        rows = np.searchsorted(self.segments, segments).clip(max=len(self.segments) - 1)
        if not ((self.segments[rows] == segments) & self.missing[rows]).all():
            raise FormatError("it holds segments that were not asked for")
        return rows

    def narrowed(self, rows: Ints) -> Want:
        claims = claims_of(self.want)[:, rows]
        return replace(
            self.want,
            segments=self.segments[rows].astype("<u4").tobytes(),
            versions=np.frombuffer(self.want.versions, "<i8")[rows].tobytes(),
            digests=claims[0].tobytes(),
            earlier=claims[1:].tobytes(),
        )


class _Gathering:
    """One pull. Each stage asks only for what the earlier ones have left missing."""

    def __init__(
        self, source: SharingSource, pull: Pull, absorb: Absorb[Track], traffic: Traffic
    ) -> None:
        self._source, self._peers, self._gate = source, source.peers, source.peers.gate
        self._pull, self._traffic = pull, traffic
        self._allowance = Allowance(absorb, pull.budget)
        self._needs = {want.stream: _Need(want, source.tracks[want.stream]) for want in pull.wants}

    async def run(self) -> Ending:
        for stage in self._deltas_from_peers, self._deltas, self._copy_from_peers, self._rest:
            ending = self._allowance.ending(await stage())
            if ending is not Ending.COMPLETE or not self._missing():
                return ending
        return Ending.COMPLETE

    async def _deltas_from_peers(self) -> Ending:
        version = self._pull.version
        if any(map(has_unknown, self._pull.wants)):
            return Ending.COMPLETE
        if not (cards := await self._source.seek(version)):
            return Ending.COMPLETE
        # Claiming to hold the version already gets only its digests.
        claim = np.array(version, "<i8").tobytes()
        wants = [replace(w, versions=claim * (len(w.versions) // 8)) for w in self._pull.wants]
        ending = await self._ask(wants, self._sort)
        return await self._visit(cards, whole=False) if ending is Ending.COMPLETE else ending

    async def _deltas(self) -> Ending:
        return await self._ask(self._missing(), self._sort, sparse=True)

    async def _copy_from_peers(self) -> Ending:
        nbytes = sum(
            int(need.track.region.lengths[need.segments[need.missing]].sum())
            * need.track.region.dtype.itemsize
            * need.want.copies
            for need in self._needs.values()
        )
        # Said at once, so that engines seek their sources only when they are ready to stream.
        if self._allowance.left_bytes is not None and nbytes > self._allowance.left_bytes:
            return Ending.FULL
        return await self._visit(await self._source.seek(NONE), whole=True)

    async def _rest(self) -> Ending:
        return await self._ask(self._missing(), self._hand_on)

    def _missing(self) -> list[Want]:
        needs = [need for need in self._needs.values() if need.missing.any()]
        return [need.narrowed(np.flatnonzero(need.missing)) for need in needs]

    def _need(self, track: Track) -> _Need:
        if track.stream not in self._needs:
            raise FormatError("it is of a stream that was not asked for")
        return self._needs[track.stream]

    async def _ask(self, wants: list[Want], take: Absorb[Track], *, sparse: bool = False) -> Ending:
        pull = Pull(self._pull.version, tuple(wants), self._allowance.left_bytes, sparse)
        return await self._source.link.pull(pull, take, self._traffic)

    async def _hand_on(
        self, track: Track, segments: Ints, records: Table, data: torch.Tensor
    ) -> float | None:
        need = self._need(track)
        need.missing[need.rows(segments)] = False
        return await self._allowance.absorb(track, segments, records, data)

    async def _sort(
        self, track: Track, segments: Ints, records: Table, data: torch.Tensor
    ) -> float | None:
        """Note the publisher's digests, and hand on the records that lead to them from here."""
        need = self._need(track)
        rows = need.rows(segments)
        need.results[rows] = records["result"]
        is_based = (claims_of(need.want)[:, rows] == records["base"]).any(axis=0)
        chosen = is_based | (records["size"] > 0) | track.verify_only
        if not chosen.any():
            return None
        return await self._hand_on(track, segments[chosen], records[chosen], data)

    async def _visit(self, cards: tuple[Card, ...], *, whole: bool) -> Ending:
        for card in cards:
            for batch in self._batches(whole):
                if self._allowance.is_spent or self._peers.is_shunned(card):
                    break
                if (ending := await self._take(card, batch, whole)) is not Ending.COMPLETE:
                    return ending
        return Ending.COMPLETE

    def _batches(self, whole: bool) -> Iterator[tuple[_Need, Ints]]:
        for need in self._needs.values():
            rows = np.flatnonzero(need.missing)
            size = segments_within(need.track, self._peers.batch_bytes) if whole else len(rows)
            for part in slices(len(rows), max(size, 1)):
                yield need, rows[part]

    async def _take(self, card: Card, batch: tuple[_Need, Ints], whole: bool) -> Ending:
        """As much of a batch as one peer has, or gets in time. The ending is the publisher's."""
        (need, rows), answer, progressed_s = batch, Ending.PENDING, time.monotonic()
        while answer is Ending.PENDING and len(rows):
            want = replace(need.narrowed(rows), earlier=b"", results=need.results[rows].tobytes())
            try:
                if time.monotonic() - progressed_s > self._peers.silence_s:
                    raise TransportError(f"it had nothing for {self._peers.silence_s:g} s")
                answer = await self._watch(card, Pull(self._pull.version, (want,), None, not whole))
            except (TransportError, AccessError, FormatError) as error:
                self._peers.shun(card, error)
                answer = Ending.GONE
            if need.stale and (ending := await self._bring_up(need)) is not Ending.COMPLETE:
                return ending
            if not need.missing[rows].all():
                rows, progressed_s = rows[need.missing[rows]], time.monotonic()
        return Ending.COMPLETE

    async def _watch(self, card: Card, pull: Pull) -> Ending:
        """Pull from a peer, unless it falls silent. Time that this side takes does not count."""
        quiet = busy = 0

        async def take(
            track: Track, segments: Ints, records: Table, data: torch.Tensor
        ) -> float | None:
            nonlocal quiet, busy
            busy += 1
            try:
                return await self._check(track, segments, records, data, whole=not pull.sparse)
            finally:
                quiet, busy = 0, busy - 1

        link, patience_s = await self._source.visit(card), self._peers.patience_s
        pulling = asyncio.create_task(link.pull(pull, take, Traffic()))
        try:
            while not pulling.done():
                if quiet > _LOOKS:
                    raise TransportError(f"it sent nothing for {patience_s:g} s")
                await asyncio.wait([pulling], timeout=patience_s / _LOOKS)
                quiet = quiet + 1 if self._gate.is_open and not busy else 0
            return pulling.result()
        finally:
            await stop(pulling)

    async def _check(
        self, track: Track, segments: Ints, records: Table, data: torch.Tensor, *, whole: bool
    ) -> float | None:
        """Hand on only what claims the publisher's digests. Staging then proves that claim."""
        need = self._need(track)
        rows = need.rows(segments)
        is_wanted = (records["result"] == need.results[rows]).all()
        if whole:
            if (records["form"] != Form.DENSE.value).any():
                raise FormatError("it is not a full copy")
            work = functools.partial(self._examine, need, rows, records, data, keep=not is_wanted)
            await self._gate.run(work)
        elif not is_wanted:
            raise TransportError("its weights are not the publisher's")
        return await self._hand_on(track, segments, records, data) if is_wanted else None

    def _examine(
        self, need: _Need, rows: Ints, records: Table, data: torch.Tensor, *, keep: bool
    ) -> None:
        """On the worker. Staging would only ask for a damaged copy again, and of the same peer."""
        kernels, sizes = self._gate.backends[need.track.region.device], aligned(records["size"])
        bodies = _views(need, rows, data.data_ptr() + starts_of(sizes))
        if (kernels.digest(bodies) != records["result"]).any():
            raise TransportError("what it sent does not match its digests")
        if keep:
            copies = [kernels.empty(size, host=True) for size in sizes.tolist()]
            kernels.copy(bodies, _views(need, rows, np.array([c.data_ptr() for c in copies])))
            kept = zip(records["result"].tolist(), copies, strict=True)
            need.stale.update(zip(rows.tolist(), kept, strict=True))

    async def _bring_up(self, need: _Need) -> Ending:
        """Apply the publisher's deltas to the segments that came in another version."""
        stale, need.stale = need.stale, {}
        region = need.track.region

        async def patch(track: Track, segments: Ints, records: Table, data: torch.Tensor) -> None:
            rows = self._need(track).rows(segments)
            if track is not need.track or not stale.keys() >= set(rows.tolist()):
                raise FormatError("it holds segments that were not asked for")
            copies = [stale[row][1] for row in rows.tolist()]
            views = _views(need, rows, np.array([copy.data_ptr() for copy in copies]))

            def apply() -> Mask:
                return advance(self._gate.backends[region.device], views, records, data)[1]

            good = await self._gate.run(functools.partial(self._gate.memory.with_room, apply))
            whole = _dense_records(views, records["result"])
            for i in np.flatnonzero(good).tolist():
                await self._hand_on(track, segments[i : i + 1], whole[i : i + 1], copies[i])

        rows = np.array(sorted(stale))
        digests = np.array([stale[row][0] for row in rows.tolist()], "<u8").tobytes()
        unknown = np.full(len(rows), NONE, "<i8").tobytes()
        want = replace(need.narrowed(rows), versions=unknown, digests=digests, earlier=b"")
        return await self._ask([want], patch)


def _views(need: _Need, rows: Ints, addresses: Ints) -> Views:
    region = need.track.region
    return flat(region.dtype, addresses, region.lengths[need.segments[rows]])


def _dense_records(views: Views, digests: Digests) -> Table:
    records = np.zeros(len(views), RECORD)
    records["form"], records["size"] = Form.DENSE.value, views.lengths * views.dtype.itemsize
    records["base"] = records["result"] = digests
    return records
