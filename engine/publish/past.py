"""Bases from before this run, for a subscriber whose weights the history does not know.

A trainer that resumed from step 10 has none of the steps up to 40, where an engine may be. But the
earlier run's store has the deltas from 10 to 40. So for a bucket at a time, the weights at tick 0
are copied, and taken forward to the version that the engine names. That is the base. It is used
only if it has one of the digests that the engine claims; otherwise the segment travels dense.

The store's deltas apply to its own segments. If the trainer is sharded as it was, each of its boxes
lies whole in one of the store's streams. So the stored segments that a subscriber's spans fall in
are rebuilt, and the spans are pointed at those copies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sparsesync.engine.layout.boxes import Boxes
from sparsesync.engine.layout.plan import Stream, ranges
from sparsesync.engine.memory.worker import KernelWorker
from sparsesync.engine.publish.history import History
from sparsesync.engine.publish.rewind import Rewinder, StreamPart
from sparsesync.engine.settings import TEMPORARY_BYTES
from sparsesync.kernels.format import Digests
from sparsesync.kernels.interface import Kernels
from sparsesync.kernels.views import Ints, Views, starts_of

#: Takes a copy of segments forward, on the worker.
Replay = Callable[[Kernels, Views], object]


class Past(Protocol):
    async def streams(self, run: str) -> list[Boxes]:
        """The boxes in each of the streams in which a run is stored; none if it is not."""

    async def route(
        self, run: str, version: int, stream: int, part: StreamPart, digests: Digests
    ) -> Replay | None:
        """The way from these digests to that version or the last before it, if it is short."""


@dataclass(frozen=True, eq=False)
class StoredSegments:
    """The segments of one stored stream that some of a part's spans fall in."""

    stored: StreamPart
    replay: Replay
    spans: Ints
    #: For each of those spans, where its box would start in a contiguous copy, in elements.
    origins: Ints


@dataclass(frozen=True, eq=False)
class _Places:
    """Where each of the rank's boxes is stored: in which stream, or -1, and from which element."""

    stream: Ints
    start: Ints
    rewinders: dict[int, Rewinder]


class EarlierRuns:
    def __init__(
        self,
        past: Past,
        history: History,
        worker: KernelWorker,
        first_digests: Callable[[StreamPart], Digests | None],
    ) -> None:
        self._past, self._history, self._worker = past, history, worker
        self._first_digests = first_digests
        self._places: dict[str, _Places] = {}

    async def legs(self, run: str, version: int, part: StreamPart) -> list[StoredSegments] | None:
        """How to rebuild a part as it was at that version, if the store can tell."""
        if run not in self._places:
            if not (streams := await self._past.streams(run)):
                return None
            self._places[run] = await self._worker.run(lambda: _place(self._history, streams))
        places, length = self._places[run], part.rewinder.baseline.region.length
        boxes, low, high = part.rewinder.ends(part.segments)
        legs = []
        for stream in np.unique(places.stream[boxes]).tolist():
            if stream not in places.rewinders:
                return None
            spans = np.flatnonzero(places.stream[boxes] == stream)
            start = places.start[boxes[spans]]
            first, last = (start + low[spans]) // length, (start + high[spans]) // length
            stored = StreamPart(
                places.rewinders[stream], np.unique(ranges(first, last - first + 1)[1])
            )
            if len(stored) * length * part.rewinder.dtype.itemsize > TEMPORARY_BYTES:
                return None
            digests = await self._worker.run(functools.partial(self._first_digests, stored))
            if digests is None:
                return None
            if (replay := await self._past.route(run, version, stream, stored, digests)) is None:
                return None
            # A span's segments are consecutive in the copy too, so all of it moves with the first.
            origins = start + (np.searchsorted(stored.segments, first) - first) * length
            legs.append(StoredSegments(stored, replay, spans, origins))
        return legs


def _place(history: History, streams: list[Boxes]) -> _Places:
    owned = history.owned
    row_of = {key: row for row, key in enumerate(_keys(owned))}
    places = _Places(np.full(len(owned), -1), np.zeros(len(owned), np.int64), {})
    for number, pieces in enumerate(streams):
        rows = np.array([row_of.get(key, -1) for key in _keys(pieces)])
        if (rows >= 0).all() and (owned.group[rows] == owned.group[rows[0]]).all():
            places.stream[rows], places.start[rows] = number, starts_of(pieces.volumes)
            stream = Stream(rows, rows, pieces.offset, pieces.extent)
            places.rewinders[number] = Rewinder(history, stream)
    return places


def _keys(boxes: Boxes) -> list[bytes]:
    return [row.tobytes() for row in np.column_stack([boxes.tensor, boxes.offset, boxes.extent])]
