"""A link whose other end is a store: it answers a subscriber's pulls with what routes lead to.

A body that applies to the live weights is handed on as it is. A longer route is followed in scratch
memory, and handed on as one body. Either way the subscriber then checks it like any other.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsesync.control.core.messages import NONE, Ending, Pull, Want
from sparsesync.control.errors import UsageError, listing
from sparsesync.control.tasks import stop
from sparsesync.engine.codec.change import staged_sizes
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.region import Region, slices
from sparsesync.engine.store import RELAY
from sparsesync.engine.store.manifest import Geometry, StoredStream, oldest_hinted
from sparsesync.engine.store.objects import aside
from sparsesync.engine.store.replay import BATCH_BYTES, SEARCH_S, Load, fetch, replay
from sparsesync.engine.store.routes import Archive, Body, NoRouteError, StoreRoute
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.matching import match
from sparsesync.engine.subscribe.receiver import Absorb, Traffic
from sparsesync.engine.subscribe.retracing import claims_of, difference, segments_of
from sparsesync.engine.subscribe.tracks import Track
from sparsesync.kernels.format import Digests, Form
from sparsesync.kernels.views import Ints, Table

SHARDED = f"a store is read by subscribers that hold whole tensors; for shards, {RELAY}"


@dataclass(frozen=True, eq=False)
class _WantedBatch:
    want: Want
    segments: Ints
    digests: Digests


class StoreLink:
    """A `PullSource` for one run's folder. Its tracks were laid from that folder's geometry."""

    def __init__(
        self,
        archive: Archive,
        streams: dict[Track, StoredStream],
        gate: Gate,
        patience_s: float,
        may_skip: Callable[[], bool],
    ) -> None:
        self.address, self.route = archive.objects.url, archive.objects.protocol
        self.tracks, self.is_pulling = list(streams), False
        self._archive, self._streams, self._gate = archive, streams, gate
        self._patience_s, self._may_skip = patience_s, may_skip
        #: The last target, and how far back its routes are looked for.
        self._target, self._horizon = NONE, math.inf
        #: The bodies that the subscriber has been given for that target.
        self._given: set[Body] = set()

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def pull(self, pull: Pull, absorb: Absorb[Track], traffic: Traffic) -> Ending:
        archive, names = self._archive, self._archive.names
        self.is_pulling = True
        try:
            return await self._answer(pull, absorb, traffic)
        except NoRouteError:
            await aside(archive.refresh, self._patience_s, self.address)
            if archive.newest > pull.version and self._may_skip():
                return Ending.GONE
            if any(name.version <= pull.version for name in set(archive.names).difference(names)):
                return Ending.COMPLETE  # What is still pending is asked for again.
            raise
        finally:
            self.is_pulling = False

    async def _answer(self, pull: Pull, absorb: Absorb[Track], traffic: Traffic) -> Ending:
        """Batch k+1 is fetched while batch k is decoded."""
        pull = replace(pull, wants=tuple([await self._retraced(pull, w) for w in pull.wants]))
        self._aim(pull)
        batches, staged_bytes = list(self._batches(pull)), 0
        loading = asyncio.create_task(self._load(pull.version, batches[0]))
        try:
            for i, batch in enumerate(batches):
                load, track = await loading, self.tracks[batch.want.stream]
                if batches[i + 1 : i + 2]:
                    loading = asyncio.create_task(self._load(pull.version, batches[i + 1]))
                traffic.wire_bytes += load.fetched_bytes
                merge = functools.partial(self._merge, track, batch, load)
                records, data = await self._gate.run(
                    functools.partial(self._gate.memory.with_room, merge)
                )
                sizes = staged_sizes(records, track.region.dtype.itemsize)
                staged_bytes += batch.want.copies * int(sizes.sum())
                if pull.budget is not None and staged_bytes > pull.budget:
                    await self._check_routes(pull.version, batches[i + 1 :])
                    return Ending.FULL
                await absorb(track, batch.segments, records, data)
                self._given.update(load.contents)
        finally:
            await stop(loading)
        return Ending.COMPLETE

    async def _retraced(self, pull: Pull, want: Want) -> Want:
        """Start from an earlier state that the run began with, or that is the target."""
        if not want.earlier:
            return want
        archive, claims = self._archive, claims_of(want)
        numbers, held = self._streams[self.tracks[want.stream]].first + segments_of(want), claims[0]
        for version in min(archive.listed, default=NONE), pull.version:
            with contextlib.suppress(NoRouteError):
                look = functools.partial(archive.digests, version, numbers)
                stored = np.array(await aside(look, SEARCH_S, self.address), "<u8")
                held = np.where((claims == stored).any(axis=0), stored, held)
        return replace(want, digests=held.tobytes(), earlier=b"")

    def _aim(self, pull: Pull) -> None:
        """Later pulls for one target may lack the segment that gave the horizon, so it is kept."""
        if pull.version != self._target:
            self._target, self._horizon, self._given = pull.version, math.inf, set()
        versions = np.concatenate([np.frombuffer(want.versions, "<i8") for want in pull.wants])
        digests = np.concatenate([np.frombuffer(want.digests, "<u8") for want in pull.wants])
        hinted = oldest_hinted(self._archive.names, digests)
        known = np.unique(versions[versions != NONE]).tolist()
        self._horizon = min(self._horizon, *known, math.inf if hinted is None else hinted)

    def _batches(self, pull: Pull) -> Iterator[_WantedBatch]:
        for want in pull.wants:
            region = self.tracks[want.stream].region
            segments = segments_of(want)
            digests = np.frombuffer(want.digests, "<u8")
            step = max(BATCH_BYTES // (region.length * region.dtype.itemsize), 1)
            for rows in slices(len(segments), step):
                yield _WantedBatch(want, segments[rows], digests[rows])

    async def _load(self, target: int, batch: _WantedBatch) -> Load:
        archive, track = self._archive, self.tracks[batch.want.stream]
        numbers = self._streams[track].first + batch.segments
        if not track.verify_only:
            held = batch.digests.tolist()
            return await fetch(archive, target, numbers, held, self._patience_s, self._horizon)
        digests = await aside(lambda: archive.digests(target, numbers), SEARCH_S, self.address)
        return Load([StoreRoute((), digest) for digest in digests], {}, 0)

    async def _check_routes(self, target: int, batches: list[_WantedBatch]) -> None:
        """A streaming commit has no way back, so it does not start on a plainly broken route."""
        held: list[tuple[int, int]] = []
        for batch in batches:
            if not (track := self.tracks[batch.want.stream]).verify_only:
                numbers = self._streams[track].first + batch.segments
                held += zip(numbers.tolist(), batch.digests.tolist(), strict=True)
        survey = functools.partial(self._archive.survey, target, held, self._horizon)
        await aside(survey, SEARCH_S, self.address)

    def _merge(self, track: Track, batch: _WantedBatch, load: Load) -> tuple[Table, torch.Tensor]:
        """On the worker: one body for each segment, from the live weights to the target."""
        region, segments = track.region, batch.segments
        # A body that is asked for again may have failed its check, and only a replay blames it.
        is_new = self._given.isdisjoint(load.contents)
        if is_new and all(len(route.bodies) <= 1 for route in load.routes):
            bodies = [(*route.bodies, _standstill(route))[0] for route in load.routes]
            return load.bucket(bodies, self._gate.backends[region.device])
        assert track.beliefs
        kernels, held = self._gate.backends[region.device], track.beliefs.digests[segments]
        scratch = self._gate.trail.recall(kernels, region, segments, held, batch.digests)
        replay(kernels, scratch.views, load, self._archive)
        results = np.array([route.result for route in load.routes], np.uint64)
        return difference(kernels, region.views[segments], scratch.views, results)


def _standstill(route: StoreRoute) -> Body:
    return Body("", 0, 0, Form.PLAIN, 0, 0, route.result, route.result)


def lay_tracks(geometry: Geometry, live: Live) -> dict[Track, StoredStream]:
    """A track for each copy that the subscriber holds of each of the store's streams."""
    catalog = geometry.catalog
    ours = match(catalog, live, live.catalog.names)
    boxes = ours.boxes
    #: For each tensor, its row in `ours` by group: a role and a device.
    held: dict[int, dict[int, int]] = defaultdict(dict)
    for row, tensor in enumerate(boxes.tensor.tolist()):
        held[tensor][int(boxes.group[row])] = row
    if (boxes.extent != catalog.extents[boxes.tensor]).any():
        raise UsageError(SHARDED)

    tracks: dict[Track, StoredStream] = {}
    for stream in geometry.streams:
        tensors, first = stream.pieces.tensor.tolist(), None
        groups = held[tensors[0]].keys()
        if not all(held[tensor] for tensor in tensors):
            raise UsageError(SHARDED)
        if odd := [catalog.names[tensor] for tensor in tensors if held[tensor].keys() != groups]:
            heading = (
                f"the store keeps these tensors in segments with {catalog.names[tensors[0]]}, but "
                f"here they are on another device or tied otherwise; {RELAY}"
            )
            raise UsageError(listing(heading, list(dict.fromkeys(odd))))
        for group in groups:
            rows = np.array([held[tensor][group] for tensor in tensors], np.int64)
            offset, extent = stream.pieces.offset, stream.pieces.extent
            region = Region(live, ours.rows[rows], offset, extent, geometry.segment_bytes)
            track = Track(len(tracks), region, bool(ours.verify_only[rows[0]]))
            tracks[track] = stream
            if not track.verify_only:
                if first and first.region.device == region.device:
                    first.copies.append(track)
                first = first or track
    return tracks
