"""Answers other engines' pulls, from the live weights, the staged changes and the trail."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass

import numpy as np
import torch

from sparsesync.control.core.messages import NONE, Credit, Done, Ending, Open, Pull, Refused
from sparsesync.control.core.pools import Pool
from sparsesync.control.core.tuner import Pacer, Tuner
from sparsesync.control.errors import FormatError, TransportError
from sparsesync.control.net.channel import Channel
from sparsesync.control.tasks import Together
from sparsesync.engine.memory.buffers import SendPool
from sparsesync.engine.memory.region import slices
from sparsesync.engine.peers.source import WAIT_S, SharingSource
from sparsesync.engine.publish.port import ControlPort
from sparsesync.engine.publish.pull import checked_segments
from sparsesync.engine.publish.sender import Precedence, Sender
from sparsesync.engine.publish.server import accept_lanes
from sparsesync.engine.settings import DEPTH
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.retracing import segments_within
from sparsesync.engine.subscribe.tracks import Track
from sparsesync.kernels.format import MAX_SEGMENT_BYTES, RECORD, Digests, Form, aligned
from sparsesync.kernels.interface import UNLISTED, Changes
from sparsesync.kernels.views import Ints, Table

#: The weights that one job covers, and so all that a call of the engine's own may wait for.
BUCKET_BYTES = MAX_SEGMENT_BYTES
#: Pulls that are answered at once. Each holds at most DEPTH buckets of host memory in flight.
MAX_ANSWERS = 4
_HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class _Asked:
    track: Track
    segments: Ints
    #: What the guest holds, or None if it needs a full copy; and what it wants.
    bases: Digests | None
    results: Digests

    def __getitem__(self, rows: slice | Ints) -> _Asked:
        bases = None if self.bases is None else self.bases[rows]
        return _Asked(self.track, self.segments[rows], bases, self.results[rows])


class PeerServer:
    def __init__(self, gate: Gate, port: ControlPort) -> None:
        #: Those of the run that is followed, by the fingerprints of their links.
        self.sources: dict[bytes, SharingSource] = {}
        self._gate, self._port = gate, port
        self._buckets, self._ticks = SendPool(BUCKET_BYTES), itertools.count()
        self._turns = asyncio.Semaphore(MAX_ANSWERS)

    async def serve(self, channel: Channel, request: object) -> None:
        """Serve one link until it ends."""
        if not isinstance(request, Open):
            return channel.send(Refused("this is an engine, not a coordinator", final=True))
        source, transports = self.sources.get(request.fingerprint), self._port.transports
        own = source.link.request if source else None
        if not source or not own or (own.run, own.boxes) != (request.run, request.boxes):
            return channel.send(Refused("it follows another run, or has another layout"))
        name = next((name for name in request.transports if name in transports), None)
        if name is None:
            return channel.send(Refused(f"its transport is {' or '.join(transports)}"))
        async with contextlib.AsyncExitStack() as stack:
            options = 1, BUCKET_BYTES, self._port.network.require
            lanes = await accept_lanes(channel, transports[name], stack, *options)
            parts = Tuner(channel.framed.round_trip_s), Pacer(), Precedence()
            await self._converse(
                channel, source, Sender(channel, lanes, *parts, request, BUCKET_BYTES)
            )

    async def _converse(self, channel: Channel, source: SharingSource, sender: Sender) -> None:
        async def answer(pull: Pull) -> None:
            channel.send(Done(await self._answer(source, sender, pull)))

        answering: asyncio.Task[None] | None = None
        async with Together() as tasks:
            while True:
                message = await channel.receive()
                if isinstance(message, Credit):
                    sender.credit(message)
                elif isinstance(message, Pull) and (answering is None or answering.done()):
                    answering = tasks.create_task(answer(message))
                else:
                    raise FormatError(f"{type(message).__name__} is out of place on a link")

    async def _answer(self, source: SharingSource, sender: Sender, pull: Pull) -> Ending:
        try:
            await asyncio.wait_for(self._turns.acquire(), WAIT_S)
        except TimeoutError:
            return Ending.PENDING
        loop, silence_s = asyncio.get_running_loop(), self._port.network.silence_s
        try:
            with sender.pulling(Pool(depth=DEPTH), "auto"):
                async with asyncio.timeout(silence_s) as deadline, Together() as sends:
                    for asked in _bucketfuls(source, pull):
                        if not await self._give(source, sender, pull.version, asked, sends):
                            return Ending.PENDING
                        deadline.reschedule(loop.time() + silence_s)
        except TimeoutError:
            raise TransportError("a guest has stopped taking its buckets") from None
        finally:
            self._turns.release()
        return Ending.COMPLETE

    async def _give(
        self, source: SharingSource, sender: Sender, version: int, asked: _Asked, sends: Together
    ) -> bool:
        """Send what is here, or arrives soon. Returns False if more is still to be expected."""
        end_s = time.monotonic() + WAIT_S
        while source in self.sources.values():
            arrivals = source.arrivals
            is_coming = source.is_fetching(None if asked.bases is None else version)
            asked = await self._send(sender, asked, sends)
            if not len(asked.segments) or not is_coming:
                break
            if (left_s := end_s - time.monotonic()) <= 0:
                return False
            if source.arrivals == arrivals:
                await source.arrived.changed(left_s)
        return True

    async def _send(self, sender: Sender, asked: _Asked, sends: Together) -> _Asked:
        """Returns what is left."""
        form, region, sent = await sender.ready(), asked.track.region, asked.segments[:0]

        async def pack(out: torch.Tensor) -> Table:
            nonlocal sent
            found = await self._gate.peek(region.live, lambda: _pack(self._gate, asked, form, out))
            sent, records = found or (sent, np.zeros(0, RECORD))
            return records

        tick = next(self._ticks)
        packed = await self._buckets.get(tick, tick, _HOST, BUCKET_BYTES, pack)
        if len(sent):
            release = packed.hold()
            try:
                await sender.send(asked.track.stream, sent, packed, region.dtype.itemsize, sends)
            finally:
                release()
        return asked[np.flatnonzero(~np.isin(asked.segments, sent))]


def _bucketfuls(source: SharingSource, pull: Pull) -> list[_Asked]:
    bucketfuls = []
    for want in pull.wants:
        segments = checked_segments(want, [track.region for track in source.tracks])
        if len(want.results) != len(want.digests):
            raise FormatError("a pull does not say which digests it wants")
        track, bases = source.tracks[want.stream], np.frombuffer(want.digests, "<u8")
        results = np.frombuffer(want.results, "<u8")
        asked = _Asked(track, segments, bases if pull.sparse else None, results)
        bucketfuls += [
            asked[r] for r in slices(len(segments), segments_within(track, BUCKET_BYTES))
        ]
    return bucketfuls


def _pack(gate: Gate, asked: _Asked, form: Form, out: torch.Tensor) -> tuple[Ints, Table] | None:
    """On the worker: the segments that can be given now, and their records."""
    track, trail, region = asked.track, gate.trail, asked.track.region
    beliefs = track.beliefs
    if beliefs is None:
        return None
    held = beliefs.digests[asked.segments]
    newest = trail.later(region, asked.segments, held)
    known = np.vstack([held, newest, trail.earlier(region, asked.segments, held)])
    has_result = (known == asked.results).any(axis=0)
    if asked.bases is None:
        is_of_run = (newest != held) | (beliefs.versions[asked.segments] != NONE)
        rows = np.flatnonzero(has_result | is_of_run)
    else:
        rows = np.flatnonzero(has_result & (known == asked.bases).any(axis=0))
    if not len(rows):
        return None

    kernels, segments = gate.backends[region.device], asked.segments[rows]
    goals = np.where(has_result, asked.results, newest)[rows]
    new = trail.recall(kernels, region, segments, held[rows], goals)
    if asked.bases is None:
        changes = Changes.none(len(rows), region.device, UNLISTED)
    else:
        old = trail.recall(kernels, region, segments, held[rows], asked.bases[rows])
        most = new.views.lengths // 2
        room = int(most.sum())
        changes = kernels.compare(old.views, new.views, advance=False, most=most, room=room)
    # A GPU reaches only the host memory that its kernels made.
    bodies = kernels.empty(out.nbytes, host=True)
    records = kernels.pack(new.views, changes, form, bodies)
    size = int(aligned(records["size"]).sum())
    out.numpy()[:size] = bodies.numpy()[:size]
    return segments, records
