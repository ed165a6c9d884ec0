"""Snapshot-free mode: the optimizer's steps are logged, and the live weights serve as the baseline.

Parameters are stepped a chunk at a time, so the only copy is of the segments that one chunk lies
in. Chunks do not cut the streams: subscribers get the batches that a snapshot would give them.
`live_baseline.py` keeps the logs true, and catches everything else that writes to the weights.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from sparsesync.control.core.messages import NONE
from sparsesync.control.errors import UsageError, listing
from sparsesync.engine.layout.boxes import Boxes
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.region import Region, packed
from sparsesync.engine.memory.worker import CallerStreams, KernelsByDevice, advising
from sparsesync.engine.publish.history import History
from sparsesync.engine.publish.live_baseline import LiveBaseline
from sparsesync.kernels.format import aligned
from sparsesync.kernels.views import Ints, Views, starts_of

#: The smallest shards that no optimizer owns keep a snapshot, since buffers change in the forward
#: pass, at any time.
SNAPSHOT_SHARE, SNAPSHOT_SLACK_BYTES = 0.005, 1 << 15
_KINDS = 64
_ADVICE = 'leave room for the largest parameter, or pass snapshot="host" for optimizer='

#: A baseline's number in the journal, and one of its segments.
_Segment = tuple[int, int]


class Stepper(Protocol):
    """The hook on the user's optimizers, which `bindings` provides."""

    def parameters(self) -> Sequence[torch.Tensor]:
        """The local tensors that they write."""

    def attach(self, journal: Journal) -> None: ...

    def detach(self) -> None: ...


@dataclass(eq=False)
class _Portion:
    """The segments of one batch that a write covers."""

    baseline: LiveBaseline
    batch: int
    segments: Ints
    _copy: Views | None = None

    @property
    def nbytes(self) -> int:
        region = self.baseline.region
        return int(region.lengths[self.segments].sum() * region.dtype.itemsize)

    def copy_in(self, memory: torch.Tensor) -> Views:
        """An allocator tends to repeat itself, and then a backend's tables still hold."""
        region = self.baseline.region
        if self._copy is None or self._copy.spans["address"][0] != memory.data_ptr():
            self._copy = packed(region.dtype, memory, region.lengths[self.segments])
        return self._copy


class SteppedShards:
    """Which of a rank's shards the optimizers write, and which keep a snapshot all the same."""

    def __init__(self, live: Live, parameters: Sequence[torch.Tensor]) -> None:
        if awkward := [*live.computed, *live.unfused]:
            names = [live.catalog.names[live.boxes.tensor[row]] for row in awkward]
            heading = "optimizer= cannot serve tensors that are computed, or cast to or from these"
            raise UsageError(listing(f"{heading} dtypes", names))
        self.live, self.parameter_count = live, len(parameters)
        #: For each shard, the number of its parameter, or -1.
        self.owners = _owners([shard.tensor for shard in live.weights.shards()], parameters)
        if (self.owners < 0).all():
            raise UsageError(
                "the optimizer holds none of the published tensors: publish the parameters that "
                "it steps (dtype= casts them), or leave optimizer= out"
            )
        widths = np.array([dtype.itemsize for _, dtype in live.kinds])[live.boxes.group]
        sizes, others = live.boxes.volumes * widths, np.flatnonzero(self.owners < 0)
        others = others[np.argsort(sizes[others], kind="stable")]
        allowance = SNAPSHOT_SHARE * sizes.sum() + SNAPSHOT_SLACK_BYTES
        self._is_live = np.ones(len(sizes), bool)
        self._is_live[others[np.cumsum(sizes[others]) <= allowance]] = False

    @property
    def boxes(self) -> Boxes:
        """The rank's boxes, with those that keep a snapshot in groups of their own."""
        boxes = self.live.boxes
        return replace(boxes, group=boxes.group + _KINDS * self._is_live)

    def is_own_baseline(self, region: Region) -> bool:
        return bool(self._is_live[region.rows[0]])


class Journal:
    """Runs on the thread that steps the optimizer."""

    def __init__(self, shards: SteppedShards, history: History) -> None:
        self._live, self._history, self._kernels = shards.live, history, KernelsByDevice()
        self._baselines = [b for b, _ in history.baselines.values() if isinstance(b, LiveBaseline)]
        #: For each parameter, the chunk that it is stepped in.
        self.chunks = np.zeros(shards.parameter_count, np.int64)
        self._segments: list[set[_Segment]] = [set()]
        self._chunk_bytes = self._cut_into_chunks(shards.owners)
        self._portions: dict[tuple[int, ...], list[_Portion]] = {}
        self._scratch: dict[torch.device, torch.Tensor] = {}
        self._noted_bytes = 0

    def _cut_into_chunks(self, owners: Ints) -> int:
        """No chunk lies in more segments than the largest parameter, whose size is returned.

        They keep the optimizer's order, which any collectives in its step rely on.
        """
        by_parameter: list[set[_Segment]] = [set() for _ in self.chunks]
        for number, baseline in enumerate(self._baselines):
            region = baseline.region
            firsts = baseline.starts // region.length
            lasts = (baseline.starts + region.extent.prod(axis=1) - 1) // region.length
            boxes = np.column_stack([owners[region.rows], firsts, lasts])
            for owner, first, last in boxes[boxes[:, 0] >= 0].tolist():
                by_parameter[owner].update((number, segment) for segment in range(first, last + 1))
        sizes = [(b.region.lengths * b.region.dtype.itemsize).tolist() for b in self._baselines]

        def nbytes(segments: set[_Segment]) -> int:
            return sum(sizes[number][segment] for number, segment in segments)

        most_bytes, used = max(map(nbytes, by_parameter)), 0
        for parameter, segments in enumerate(by_parameter):
            used += nbytes(segments - self._segments[-1])
            if used > most_bytes:
                self._segments.append(set())
                used = nbytes(segments)
            self._segments[-1] |= segments
            self.chunks[parameter] = len(self._segments) - 1
        return most_bytes

    def locate(self) -> None:
        """Call while the tensors are pinned."""
        if lost := [baseline for baseline in self._baselines if not baseline.is_located]:
            tensors = [shard.tensor for shard in self._live.weights.shards()]
            for baseline in lost:
                baseline.locate(tensors)

    def suspend(self) -> None:
        """Wait for background reads, and refuse more until the next `locate`."""
        for baseline in self._baselines:
            baseline.locate(None)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """All that is written inside becomes one step of the history, even if the body fails."""
        with self._live.pinned():
            self.locate()
            try:
                yield
            finally:
                self._scratch.clear()
                with advising(_ADVICE):
                    self._end_step()

    @contextlib.contextmanager
    def writing(self, chunks: Sequence[int]) -> Iterator[None]:
        """Note whatever the body writes to these chunks, even if it fails."""
        with advising(_ADVICE), contextlib.ExitStack() as stack:
            CallerStreams(self._live.devices).apply(self._kernels)
            for portion, memory in self._lend(self._uncovered(tuple(chunks)), stack):
                baseline, copy = portion.baseline, portion.copy_in(memory)
                kernels = self._kernels[baseline.region.device]
                baseline.begin_write(kernels, portion.batch, portion.segments, copy)
                stack.callback(self._end_write, portion)
            stack.callback(lambda: CallerStreams(self._live.devices).apply(self._kernels))
            yield

    def _uncovered(self, chunks: tuple[int, ...]) -> list[_Portion]:
        """The chunks' segments, less those that an enclosing write will log."""
        if chunks not in self._portions:
            by_batch: dict[tuple[int, int], list[int]] = defaultdict(list)
            for number, segment in sorted(set().union(*(self._segments[i] for i in chunks))):
                by_batch[number, segment // self._baselines[number].batch_segments].append(segment)
            self._portions[chunks] = [
                _Portion(self._baselines[number], batch, np.array(segments, np.int64))
                for (number, batch), segments in by_batch.items()
            ]
        portions = []
        for portion in self._portions[chunks]:
            segments = portion.baseline.uncovered(portion.batch, portion.segments)
            if len(segments) == len(portion.segments):
                portions.append(portion)
            elif len(segments):
                portions.append(_Portion(portion.baseline, portion.batch, segments))
        return portions

    def _lend(
        self, portions: list[_Portion], until: contextlib.ExitStack
    ) -> Iterator[tuple[_Portion, torch.Tensor]]:
        """Room for a copy of each portion. One block serves a whole step: freeing one per chunk,
        between the small logs that stay, would leave the heap full of holes."""
        for device in dict.fromkeys(portion.baseline.region.device for portion in portions):
            here = [portion for portion in portions if portion.baseline.region.device == device]
            sizes = aligned(np.array([portion.nbytes for portion in here]))
            block = self._scratch.pop(device, None)
            if block is None or block.nbytes < sizes.sum():
                del block
                block = self._kernels[device].empty(max(int(sizes.sum()), self._chunk_bytes))
            until.callback(self._scratch.__setitem__, device, block)
            for portion, start in zip(here, starts_of(sizes).tolist(), strict=True):
                yield portion, block[start:]

    def _end_write(self, portion: _Portion) -> None:
        baseline, room_bytes = portion.baseline, self._history.step_cap_bytes - self._noted_bytes
        kernels = self._kernels[baseline.region.device]
        self._noted_bytes += baseline.end_write(kernels, portion.batch, room_bytes)

    def _end_step(self) -> None:
        history, step, self._noted_bytes = self._history, None, 0
        for baseline in self._baselines:
            kernels, views = self._kernels[baseline.region.device], baseline.region.views
            with baseline.ending_step():
                for index, batch in enumerate(baseline.batches):
                    if baseline.has_notes(index):
                        step = step or history.begin(NONE)
                        history.advance(step, baseline, index, batch, views[batch], kernels)


def _owners(shards: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor]) -> Ints:
    """For each shard, the parameter whose memory it starts in, or -1."""
    starts = np.array([0, *(p.data_ptr() for p in parameters)], np.int64)
    reach = [sum((n - 1) * s for n, s in zip(p.shape, p.stride(), strict=True)) for p in parameters]
    sizes = [(r + 1) * p.itemsize * bool(p.numel()) for r, p in zip(reach, parameters, strict=True)]
    ends = starts + np.array([0, *sizes], np.int64)
    order = np.lexsort((ends, starts))
    addresses = np.array([shard.data_ptr() for shard in shards], np.int64)
    nearest = order[np.searchsorted(starts[order], addresses, side="right") - 1]
    return np.where(addresses < ends[nearest], nearest - 1, -1)
