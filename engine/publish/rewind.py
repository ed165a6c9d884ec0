"""Reads the history in a subscriber's layout: what changed between two ticks, or the values at one.

A subscriber's stream is cut into segments in its own layout, and the logs are in the baseline's.
A *span* is the part of one piece that lies in one of the stream's segments. Where it overlaps a
segment of the baseline is a *meeting*. A *native* stream has the baseline's own segments.

Take a 4x4 tensor whose baseline has a segment for each two rows, and a subscriber that holds the
left half in one segment. That segment has two meetings. A log entry for position 5 of the first
(row 1, column 1) is position 3 for the subscriber, and one for position 6 is not its concern.

- `StreamPart.changes` answers an update or a catch-up, and copies no weights. Kernels `select` each
  step's entries by the meetings, unless the stream is native, and then `merge` the steps' lists.
- `StreamPart.undo` lays the entries over a copy of the newest values. That is needed only for a
  target that the baseline has passed, and to look for a digest.
- A segment is *lost* if any of the steps left one of its meetings UNLISTED. It has no base then.

Meetings depend only on the two layouts. A `StreamPart` works them out once, and the parts that
cover whole batches last as long as the plan. A steady update thus only looks up where its logs are,
and hands the kernels the same tables each time, which they keep on the device.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from sparsesync.engine.layout.boxes import contiguous_strides
from sparsesync.engine.layout.plan import Stream, ranges, rows_of
from sparsesync.engine.memory.region import packed, slices
from sparsesync.engine.publish.history import History, HistoryStep
from sparsesync.kernels.interface import OVERLAY, UNLISTED, Changes, Kernels, Logs, Selection
from sparsesync.kernels.views import Ints, Mask, Views, cut, segmented, starts_of


@dataclass(frozen=True)
class _Meetings:
    selection: Selection
    #: By the baseline's batch: the meetings in it, and their segments' rows in its log.
    by_batch: dict[int, tuple[Ints, Ints]]


class Rewinder:
    """One stream, laid over its baseline."""

    def __init__(self, history: History, stream: Stream) -> None:
        owned = history.owned[stream.source]
        self.baseline, self.first_box = history.baselines[int(owned.group[0])]
        region, first = self.baseline.region, self.first_box
        self.dtype, self.device = region.dtype, region.device
        self.native = len(owned) == len(region.rows) and (
            np.array_equal(stream.source - first, np.arange(len(owned)))
            and np.array_equal(stream.extent, owned.extent)
        )
        self._stream, self._boxes = stream, stream.source - first
        self._shape, self._extent = owned.extent, stream.extent
        self._corner = stream.offset - owned.offset
        self._start = self.baseline.starts[self._boxes]
        self._views: tuple[int, Views] | None = None

        # For each span: its piece, its first index there, and its two ends in its source box.
        volumes, strides = stream.extent.prod(axis=1), contiguous_strides(owned.extent)
        self._piece, index, count, self._segments = cut(volumes, region.length)
        self._shift = starts_of(count) % region.length - index
        self._low, self._high = (self._locate(i, strides) for i in (index, index + count - 1))
        self._batches = StreamPart(self, np.arange(len(self))).cut(self.baseline.batch_segments)

    def __len__(self) -> int:
        return len(self._segments)

    @property
    def views(self) -> Views:
        """The newest values. Use them only while reading the baseline."""
        return self.baseline.views if self.native else self._pieces

    @property
    def _pieces(self) -> Views:
        """With a span for each piece in each segment."""
        baseline = self.baseline
        if self._views is None or self._views[0] != baseline.address:
            spans = baseline.spans(self._boxes, self._stream.offset, self._extent)
            self._views = baseline.address, segmented(self.dtype, spans, baseline.region.length)
        return self._views[1]

    def parts(self, segments: Ints) -> Iterator[tuple[slice, StreamPart]]:
        """Ascending segments, cut at fixed places so that links ask for the same parts."""
        if len(segments) == len(self):
            yield from self._batches
            return
        numbers, starts = np.unique(segments // self.baseline.batch_segments, return_index=True)
        for number, start, stop in zip(numbers, starts, [*starts[1:], len(segments)], strict=True):
            _, whole = self._batches[number]
            part = whole if stop - start == len(whole) else StreamPart(self, segments[start:stop])
            yield slice(start, stop), part

    def reach(self, segments: Ints) -> tuple[Ints, Ints, Ints]:
        """Each meeting's row in `segments`, its span, and its segment of the baseline."""
        table = self._segments.take(segments)
        row, span = ranges(table["span"], table["spans"])
        start, length = self._start[self._piece[span]], self.baseline.region.length
        first, last = (start + self._low[span]) // length, (start + self._high[span]) // length
        meeting, in_baseline = ranges(first, last - first + 1)
        return row[meeting], span[meeting], in_baseline

    def ends(self, segments: Ints) -> tuple[Ints, Ints, Ints]:
        """Of each span: its row in the rank's boxes, and its first and last index in that box."""
        span = self._spans(segments)
        return self._stream.source[self._piece[span]], self._low[span], self._high[span]

    def moved(self, segments: Ints, origins: Ints) -> Views:
        """The segments, if each span's box began at its address in `origins`."""
        span, views = self._spans(segments), self._pieces
        spans, table = views.spans[span], views.segments.take(segments)
        start = self._start[self._piece[span]] * self.dtype.itemsize
        spans["address"] += origins - (self.baseline.address + start)
        table["span"] = starts_of(table["spans"])
        return Views(self.dtype, spans, table)

    def meetings(self, segments: Ints) -> _Meetings:
        row, span, in_baseline = self.reach(segments)
        piece, ndim = self._piece[span], self._shape.shape[1]
        jobs = np.zeros(len(span), OVERLAY)
        jobs["origin"] = in_baseline * self.baseline.region.length - self._start[piece]
        jobs["low"], jobs["high"], jobs["ndim"] = self._low[span], self._high[span], ndim
        jobs["address"] = self._shift[span]
        jobs["shape"][:, :ndim] = self._shape[piece]
        jobs["corner"][:, :ndim] = self._corner[piece]
        jobs["extent"][:, :ndim] = self._extent[piece]
        batch, in_batch = np.divmod(in_baseline, self.baseline.batch_segments)
        members = {index: np.flatnonzero(batch == index) for index in np.unique(batch).tolist()}
        by_batch = {index: (chosen, in_batch[chosen]) for index, chosen in members.items()}
        return _Meetings(Selection(jobs, row, len(segments)), by_batch)

    def _spans(self, segments: Ints) -> Ints:
        table = self._segments.take(segments)
        return ranges(table["span"], table["spans"])[1]

    def _locate(self, index: Ints, strides: Ints) -> Ints:
        """From each span's row-major index in its piece to that in its source box."""
        extent = self._extent[self._piece]
        place = index[:, None] // contiguous_strides(extent) % extent + self._corner[self._piece]
        located: Ints = (place * strides[self._piece]).sum(axis=1)
        return located


class StreamPart:
    """Some of a stream's segments, ascending, and all about them that no update changes."""

    def __init__(self, rewinder: Rewinder, segments: Ints) -> None:
        self.rewinder, self.segments, self._rows = rewinder, segments, rows_of(segments)
        self._cuts: dict[int, list[tuple[slice, StreamPart]]] = {}
        self._in_copy: tuple[int, Views, Views] | None = None

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, which: slice | Mask) -> StreamPart:
        segments = self.segments[which]
        return self if len(segments) == len(self) else StreamPart(self.rewinder, segments)

    @cached_property
    def key(self) -> bytes:
        """Equal for equal parts of one stream."""
        return self.segments.tobytes()

    @cached_property
    def sources(self) -> Ints:
        """The baseline's segments that it draws on."""
        rewinder = self.rewinder
        return self.segments if rewinder.native else np.unique(rewinder.reach(self.segments)[2])

    @cached_property
    def batches(self) -> list[int]:
        """The baseline's batches that it draws on."""
        batches: list[int] = np.unique(
            self.sources // self.rewinder.baseline.batch_segments
        ).tolist()
        return batches

    @property
    def views(self) -> Views:
        """The newest values, while reading a snapshot. Live weights need checking first."""
        return self.rewinder.views[self._rows]

    @property
    def ticks(self) -> list[int]:
        """Where its batches are now."""
        ticks = self.rewinder.baseline.ticks
        return [ticks[batch] for batch in self.batches]

    def cut(self, count: int) -> list[tuple[slice, StreamPart]]:
        """Into parts of at most `count` segments, each with its rows here."""
        if len(self) <= count:
            return [(slice(0, len(self)), self)]
        if count not in self._cuts:
            self._cuts[count] = [(rows, self[rows]) for rows in slices(len(self), count)]
        return self._cuts[count]

    def count_in(self, nbytes: int) -> int:
        """How many segments' weights fit in `nbytes`; at least one."""
        region = self.rewinder.baseline.region
        return max(nbytes // (region.length * region.dtype.itemsize), 1)

    def in_copy(self, memory: torch.Tensor) -> tuple[Views, Views]:
        """Its `sources` end to end in this memory, and its own segments as they then lie."""
        rewinder, address = self.rewinder, memory.data_ptr()
        if self._in_copy is None or self._in_copy[0] != address:
            baseline, region = rewinder.baseline, rewinder.baseline.region
            views = copy = packed(region.dtype, memory, region.lengths[self.sources])
            if not rewinder.native:
                # A span's sources are consecutive in the copy too, so it moves with the first.
                boxes, low, _ = rewinder.ends(self.segments)
                start = baseline.starts[boxes - rewinder.first_box]
                first = (start + low) // region.length
                start += (np.searchsorted(self.sources, first) - first) * region.length
                views = rewinder.moved(self.segments, address + start * region.dtype.itemsize)
            self._in_copy = address, copy, views
        return self._in_copy[1:]

    def touching(self, steps: Sequence[HistoryStep]) -> list[HistoryStep]:
        """Those of the steps that changed anything in its batches."""
        baseline = self.rewinder.baseline
        return [s for s in steps if any((baseline, batch) in s.logs for batch in self.batches)]

    def listed_bytes(self, steps: Sequence[HistoryStep]) -> int:
        """About how much these steps have logged for one of its segments."""
        baseline = self.rewinder.baseline
        logs = (step.logs.get((baseline, batch)) for step in steps for batch in self.batches)
        count = sum(baseline.batches[i].stop - baseline.batches[i].start for i in self.batches)
        return int(sum(log.nbytes for log in logs if log is not None) // count)

    def changes(self, kernels: Kernels, steps: Sequence[HistoryStep], new: Views) -> Changes:
        """What steps that touch it did in all, from their logs. They led to `new`."""
        lost, width = np.zeros(len(self), bool), self.rewinder.dtype.itemsize
        logs = Logs.none(len(steps), len(self))
        if self.rewinder.native:
            lists = [self._own_log(step) for step in steps]
            if len(steps) == 1:
                return lists[0]
            for row, log in enumerate(lists):
                logs.point(row, log, width)
                lost |= log.starts == UNLISTED
        else:
            selected = kernels.select(self._meetings.selection, self._logs(steps, lost), width)
            if len(steps) == 1:
                selected.starts[lost] = UNLISTED
                return selected
            logs.point(..., selected, width)
        logs.counts[:, lost] = 0
        merged = kernels.merge(new, logs)
        # Beyond a half, dense is about as small and much quicker.
        merged.starts[lost | (merged.counts > new.lengths // 2)] = UNLISTED
        return merged

    def undo(self, kernels: Kernels, steps: Sequence[HistoryStep], copy: Views) -> Mask:
        """Take these steps back, newest first, in a contiguous copy of the segments.

        Returns which segments are lost, because a step changed too much there to log it.
        """
        lost, width = np.zeros(len(self), bool), self.rewinder.dtype.itemsize
        for step in reversed(self.touching(steps)):
            selection = self._meetings.selection
            jobs = selection.with_logs(self._logs([step], lost))
            jobs["address"] = copy.spans["address"][selection.rows] + jobs["address"] * width
            kernels.overlay(jobs.compress(jobs["count"] > 0), width)
        return lost

    @cached_property
    def _meetings(self) -> _Meetings:
        return self.rewinder.meetings(self.segments)

    def _own_log(self, step: HistoryStep) -> Changes:
        """Of a native stream."""
        baseline, (batch,) = self.rewinder.baseline, self.batches
        log = step.logs[baseline, batch]
        if len(log.counts) == len(self):
            return log
        return log[self.segments - batch * baseline.batch_segments]

    def _logs(self, steps: Sequence[HistoryStep], lost: Mask) -> Logs:
        """Where each meeting's entries are. Marks the segments that are `lost`."""
        rows, baseline = self._meetings.selection.rows, self.rewinder.baseline
        logs = Logs.none(len(steps), len(rows))
        for row, step in enumerate(steps):
            for batch, (chosen, in_batch) in self._meetings.by_batch.items():
                if (log := step.logs.get((baseline, batch))) is not None:
                    met = log[in_batch]
                    lost[rows[chosen[met.starts == UNLISTED]]] = True
                    logs.point((row, chosen), met, self.rewinder.dtype.itemsize)
        return logs
