"""Brings every segment of a subscriber to one version: beside the weights, or straight in.

Each segment is pending until a body for it has passed two checks: its base digest is that of the
live weights, and its result digest is that of what it decodes to. Nothing else makes it arrive, so
a damaged bucket, a wrong belief and a stray write to the weights all end the same way: the segment
stays pending, and the next round asks for it by the digest that was found.

Staged changes wait in `changes` for a commit. Once `stream` is called they are written as they
come, and each segment's belief moves with it, so the transfer can be aimed at a later version.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable

import numpy as np
import torch

from sparsesync.control.core.member import Version
from sparsesync.control.core.messages import NONE, Ending, Pull, Want
from sparsesync.control.errors import TransportError
from sparsesync.control.tasks import Together
from sparsesync.engine import trace
from sparsesync.engine.codec.change import Change, Sparse, decode, write
from sparsesync.engine.layout.plan import rows_of
from sparsesync.engine.memory.buffers import Totals
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.subscribe import retracing
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.receiver import Traffic
from sparsesync.engine.subscribe.rehearsal import rehearse
from sparsesync.engine.subscribe.sources import PullSource
from sparsesync.engine.subscribe.tracks import Beliefs, Track, audit
from sparsesync.kernels.format import aligned
from sparsesync.kernels.interface import OutOfMemory
from sparsesync.kernels.views import Ints, Mask, Table

#: Rounds in a row that may bring nothing usable. Drift alone takes one.
MAX_VAIN_ROUNDS = 3
#: From about here, finding the tensors takes longer than handing that job to the worker.
MANY_TENSORS = 1000


class Transfer:
    """Pulls in rounds. What fails its check in one round is asked for by digest in the next."""

    def __init__(
        self, target: Version, links: list[PullSource], gate: Gate, drifted: Callable[[], None]
    ) -> None:
        self.tracks = [track for link in links for track in link.tracks]
        self.changes: list[Change] = []
        #: Writes what the model has already derived from `changes`.
        self.rehearsed: Callable[[], None] | None = None
        self.traffic = Traffic()
        self.progressed_s = time.monotonic()
        #: Of the addresses at which the first segment was checked.
        self.generation: int | None = None
        #: Of the call in which that was.
        self.caller: CallerStreams | None = None
        self._links, self._gate, self._drifted = links, gate, drifted
        self._streaming = False
        self._staged_bytes = 0
        self.aim(target)

    @property
    def remaining(self) -> int:
        return sum(int(np.count_nonzero(pending)) for pending in self._pending.values())

    @property
    def is_receiving(self) -> bool:
        """Whether a pull is under way on a link that is up, and so has deadlines of its own."""
        return any(link.is_pulling for link in self._links)

    def is_unmoved(self) -> bool:
        """On the worker: whether the tensors are where they were checked, or have those values."""
        live = self._gate.live
        is_in_place = live is None or live.generation == self.generation
        return is_in_place or audit(self.tracks, self._gate.backends)

    def aim(self, target: Version) -> None:
        self.target = target
        self._pending = {track: np.ones(len(track.region), bool) for track in self.tracks}
        #: What the beliefs will be at the target.
        self.beliefs = {
            track: Beliefs(np.full(len(pending), target.number), np.zeros(len(pending), np.uint64))
            for track, pending in self._pending.items()
        }

    def use(self, links: list[PullSource]) -> None:
        """Go on from another source. It has its own segments, so what is staged is of no use."""
        if links is not self._links:
            self._links, self.tracks = links, [track for link in links for track in link.tracks]
            self.changes, self._staged_bytes = [], 0
            self.aim(self.target)

    def stream(self) -> None:
        """On the worker: write what is staged, and from now on whatever arrives. No way back."""
        self._streaming = True
        for track in self.tracks:
            self._believe(track, np.flatnonzero(~self._pending[track]))
        tracks = {track.region: track for track in self.tracks}
        while self.changes:
            change = self.changes.pop()
            if not self._write([change]):
                self._distrust(tracks[change.region], change.segments)

    async def fetch(self, budget: int | None) -> Ending:
        """Pull until nothing is pending. After a TransportError, a new call goes on from there."""
        if any(track.beliefs is None for track in self.tracks):
            await self._gate.run(lambda: [t.surveyed(self._gate.backends) for t in self.tracks])
        vain, alone = 0, False
        while self.remaining:
            asks = [(link, wants) for link in self._links if (wants := self._wants(link))]
            asks, before = asks[:1] if alone else asks, self.remaining
            share = None if budget is None else (budget - self._staged_bytes) // len(asks)
            async with Together() as group:
                pulls = [
                    group.create_task(self._pull(link, Pull(self.target.number, wants, share)))
                    for link, wants in asks
                ]
                # Finding many tensors is best done before a bucket waits for it.
                gate = self._gate
                has_many = gate.live is not None and len(gate.live.boxes) > MANY_TENSORS
                if self.generation is None and gate.is_open and has_many:
                    group.create_task(gate.run(lambda: None))
            endings = {pull.result() for pull in pulls}
            for ending in (Ending.GONE, Ending.AGEING):
                if ending in endings and self.remaining:
                    return ending
            if Ending.FULL in endings:
                if len(asks) == 1:
                    return Ending.FULL
                # Changes are uneven, so a link may need more than an equal share of what is left.
                alone = self.remaining == before
            elif (vain := vain + 1 if self.remaining == before else 0) >= MAX_VAIN_ROUNDS:
                raise TransportError(f"buckets from {asks[0][0].address} keep arriving damaged")
        if budget is not None:
            await self._rehearse(budget - self._staged_bytes)
        return Ending.COMPLETE

    async def _pull(self, link: PullSource, pull: Pull) -> Ending:
        return await retracing.pull(link, pull, self._absorb, self.traffic, self._gate)

    async def _rehearse(self, budget: int) -> None:
        derived = self._gate.live.weights.derived() if self._gate.live else None
        if derived is not None:
            self.rehearsed = None
            work = functools.partial(rehearse, derived, self.changes, self._gate, budget)
            self.rehearsed = await self._gate.run(work)
            if self.rehearsed is None:
                self._drifted()

    def _wants(self, link: PullSource) -> tuple[Want, ...]:
        wanted = {track: self._pending[track].copy() for track in link.tracks}
        for track in link.tracks:
            for copy in track.copies:
                wanted[copy] &= ~wanted[track]
        wants = []
        for track, chosen in wanted.items():
            if len(segments := chosen.nonzero()[0]):
                assert track.beliefs
                rows = rows_of(segments)
                # Claiming to hold the target already gets only its digests.
                versions = (self.beliefs[track] if track.verify_only else track.beliefs).versions
                wants.append(
                    Want(
                        track.stream,
                        segments.astype("<u4").tobytes(),
                        versions[rows].astype("<i8", copy=False).tobytes(),
                        track.beliefs.digests[rows].astype("<u8", copy=False).tobytes(),
                        1 + len(track.copies),
                    )
                )
        return tuple(wants)

    async def _absorb(
        self, track: Track, segments: Ints, records: Table, data: torch.Tensor
    ) -> float:
        def absorb() -> float:
            started_s, before = time.monotonic(), np.count_nonzero(self._pending[track])
            if self.generation is None:
                self.generation, self.caller = track.region.live.generation, self._gate.caller
            with trace.span("unpack"):
                for one in (track, *track.copies):
                    self._take_in_calls(one, segments, records, data, drifted)
            # Buckets that keep arriving damaged are no progress.
            if np.count_nonzero(self._pending[track]) < before:
                self.progressed_s = time.monotonic()
            return time.monotonic() - started_s

        drifted = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._drifted)
        return await self._gate.run(absorb)

    def _take_in_calls(
        self,
        track: Track,
        segments: Ints,
        records: Table,
        data: torch.Tensor,
        drifted: Callable[[], object],
    ) -> None:
        """In one call if the device has room for that, and otherwise by halves."""
        memory, half = self._gate.memory, len(segments) // 2
        if not half or memory.fits_one_call(track.region, records):
            try:
                if memory.with_room(lambda: self._take(track, segments, records, data)):
                    drifted()
                return
            except OutOfMemory:
                if not half:
                    raise
        middle = int(aligned(records["size"][:half]).sum())
        self._take_in_calls(track, segments[:half], records[:half], data[:middle], drifted)
        self._take_in_calls(track, segments[half:], records[half:], data[middle:], drifted)

    def _take(self, track: Track, segments: Ints, records: Table, data: torch.Tensor) -> bool:
        """Check and keep these segments. Returns whether the weights had drifted.

        Nothing is recorded until all memory has been found, so it can be called again.
        """
        assert track.beliefs
        region, rows, memory = track.region, rows_of(segments), self._gate.memory
        wanted = self._pending[track][rows]
        if track.verify_only:
            self._arrive(track, segments, records, wanted & (records["base"] == records["result"]))
            return False
        memory.make_room(region, records)
        decoded = decode(
            self._gate.backends[region.device], region, segments, records, data, wanted
        )
        intact = True
        if self._streaming:
            intact = self._write(decoded.changes)
            if decoded.sparse:
                memory.count(decoded.sparse)
        else:
            memory.keep(region, decoded)
            self.changes += decoded.changes
            self._gate.trail.expect(decoded.changes)
            self._staged_bytes += Totals.of(records).staged_bytes(region.dtype.itemsize)
        drifted = track.beliefs.correct(rows, decoded.found)
        track.beliefs.versions[segments[wanted & ~decoded.good]] = NONE
        self._arrive(track, segments, records, decoded.good)
        if not intact:
            self._distrust(track, segments)
        return drifted

    def _write(self, changes: list[Change]) -> bool:
        """A sparse change is left holding what it displaced, which the trail can use."""
        gate = self._gate
        intact = write(changes, gate.backends)
        for change in changes:
            if isinstance(change, Sparse):
                gate.trail.add(self.target, [change])
        return intact

    def _arrive(self, track: Track, segments: Ints, records: Table, good: Mask) -> None:
        results = records["result"]
        rows, results = (
            (rows_of(segments), results) if good.all() else (segments[good], results[good])
        )
        self._pending[track][rows] = False
        self.beliefs[track].digests[rows] = results
        if self._streaming:
            self._believe(track, rows)

    def _believe(self, track: Track, segments: slice | Ints) -> None:
        assert track.beliefs
        track.beliefs.versions[segments] = self.target.number
        track.beliefs.digests[segments] = self.beliefs[track].digests[segments]

    def _distrust(self, track: Track, segments: Ints) -> None:
        """A write displaced other values than had been checked."""
        assert track.beliefs
        self._pending[track][segments] = True
        track.beliefs.versions[segments] = NONE
