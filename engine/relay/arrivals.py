"""Which of a relay's batches are complete, given the upstream's segments that are still to come.

The two sides cut the same contiguous host tensors differently, so they are matched by address.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sparsesync.engine.layout.boxes import contiguous_strides
from sparsesync.engine.layout.plan import ranges
from sparsesync.engine.memory.region import Region
from sparsesync.engine.publish.snapshot import Baseline
from sparsesync.engine.subscribe.tracks import Track
from sparsesync.kernels.views import Ints, Mask, cut, starts_of


class Overlap:
    """Batches are numbered through the baselines, in order."""

    def __init__(self, baselines: Sequence[Baseline], tracks: Iterable[Track]) -> None:
        counts = np.array([len(baseline.ticks) for baseline in baselines], np.int64)
        self._batches = int(counts.sum())
        spans = [np.zeros((3, 0), np.int64)]
        for baseline, first in zip(baselines, starts_of(counts), strict=True):
            segment, low, high = _spans(baseline.region)
            spans.append(np.stack([first + segment // baseline.batch_segments, low, high]))
        table = np.concatenate(spans, axis=1)
        batch, lows, highs = table[:, np.argsort(table[1])]

        #: For each track, every meeting of a segment with a batch.
        self._meetings: dict[Track, tuple[Ints, Ints]] = {}
        for track in tracks:
            segment, low, high = _spans(track.region)
            first, end = np.searchsorted(highs, low), np.searchsorted(lows, high, side="right")
            theirs, ours = ranges(first, end - first)
            pairs = np.unique(segment[theirs] * self._batches + batch[ours])
            self._meetings[track] = np.divmod(pairs, self._batches)

    def complete(self, pending: Mapping[Track, Mask]) -> Mask:
        complete = np.ones(self._batches, bool)
        for track, (segments, batches) in self._meetings.items():
            complete[batches[pending[track][segments]]] = False
        return complete


def _spans(region: Region) -> tuple[Ints, Ints, Ints]:
    """Each span's segment, and the addresses of its first and last elements."""
    box, first, count, segments = cut(region.extent.prod(axis=1), region.length)
    extent = region.extent[box]

    def address(index: Ints) -> Ints:
        place = index[:, None] // contiguous_strides(extent) % extent + region.offset[box]
        found: Ints = region.live.spans(region.rows[box], place, np.ones_like(extent))["address"]
        return found

    segment = np.repeat(np.arange(len(segments)), segments["spans"])
    return segment, address(first), address(first + count - 1)
