"""Captures weights that can be read only one after another, each during its turn.

An exporter gathers one tensor, hands it over, and then frees or reuses its memory. The history
takes whole batches, and a batch spans tensors. So the part of a batch that has arrived waits in a
buffer, and a batch that lies within one tensor is compared in place.

    turns     [ a ][      b         ][ c ]
    batches   [   0   ][   1   ][   2    ]      0 and 2 are buffered; 1 is read from b

Boxes lie in the snapshot in the order of their turns, except that each dtype has its own batches
and odd sizes go last. So only a few batches are open at a time, whatever the model's size.

The snapshot is made before any turn, from zeros, and then filled by a pass of its own.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsesync.engine.layout.boxes import segment_length
from sparsesync.engine.layout.ownership import OwnedBoxes
from sparsesync.engine.memory.region import packed, slices
from sparsesync.engine.memory.weights import Shard, Weights
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.publish.history import History, HistoryStep
from sparsesync.engine.publish.replicas import MAX_PARTS
from sparsesync.engine.publish.snapshot import Baseline
from sparsesync.kernels.format import MAX_SEGMENT_BYTES
from sparsesync.kernels.views import Views

#: The most that a batch holds, and so one buffer.
BATCH_BYTES = 64 << 20
#: A tensor with gaps is copied this many elements at a time.
_RUN = 1 << 22

#: Takes a whole batch of a baseline, by its number.
_TakeBatch = Callable[[Baseline, int, Views], None]


class Blank(Weights):
    """The same boxes, with zeros in place of those that have a turn."""

    def __init__(self, weights: Weights) -> None:
        self.inner = weights
        #: The real ones, as of the last call of `shards`.
        self.real: Sequence[Shard] = ()

    def roots(self) -> Sequence[torch.Tensor]:
        return self.inner.roots()

    def shards(self) -> Sequence[Shard]:
        self.real = self.inner.shards()
        return [
            shard
            if shard.turn is None
            else replace(shard, compute=functools.partial(_zeros, shard))
            for shard in self.real
        ]

    def prepare(self) -> None:
        self.inner.prepare()


def _zeros(shard: Shard) -> torch.Tensor:
    zero = torch.zeros((), dtype=shard.dtype, device=shard.tensor.device)
    return zero.expand(shard.tensor.shape)


@dataclass
class _OpenBatch:
    buffer: torch.Tensor
    missing: int


class _Batches:
    """Collects runs of elements into batches, and hands on each as soon as it is whole."""

    def __init__(self, sink: _TakeBatch) -> None:
        self._sink = sink
        self._open: dict[tuple[Baseline, int], _OpenBatch] = {}

    def add(self, baseline: Baseline, position: int, run: torch.Tensor) -> None:
        region = baseline.region
        length, total = (
            baseline.batch_segments * region.length,
            region.nbytes // region.dtype.itemsize,
        )
        while len(run):
            index, skipped = divmod(position, length)
            size = min(length, total - index * length)
            part, run = run[: size - skipped], run[size - skipped :]
            position += len(part)
            if len(part) < size or part.dtype != region.dtype:
                if (baseline, index) not in self._open:
                    buffer = torch.empty(size, dtype=region.dtype, device=region.device)
                    self._open[baseline, index] = _OpenBatch(buffer, size)
                batch = self._open[baseline, index]
                batch.buffer[skipped : skipped + len(part)] = part
                batch.missing -= len(part)
                if batch.missing:
                    continue
                part = self._open.pop((baseline, index)).buffer
                del batch
            _settle(part)
            lengths = region.lengths[baseline.batches[index]]
            self._sink(baseline, index, packed(region.dtype, part, lengths))


class TurnTaker:
    """Lives on the capturing worker."""

    def __init__(
        self, blank: Blank, history: History, share: OwnedBoxes, backends: KernelsByDevice
    ) -> None:
        self._blank, self._history, self._backends = blank, history, backends
        self._changed = 0
        #: For each shard, the boxes of it that this rank sends.
        self._boxes: dict[int, list[tuple[Baseline, int]]] = defaultdict(list)
        for baseline, _ in history.baselines.values():
            for box, row in enumerate(baseline.region.rows.tolist()):
                self._boxes[row].append((baseline, box))
        #: For each shard that other ranks hold too, the label under which they are compared.
        self._labels: dict[int, str] = {}
        for rows in share.replicas:
            for part in slices(len(rows), -(-len(rows) // MAX_PARTS)):
                shards = [blank.real[row] for row in rows[part]]
                where = _hash(repr([shard.offset for shard in shards]).encode()) >> 32
                names = " to ".join(dict.fromkeys((shards[0].name, shards[-1].name)))
                self._labels |= dict.fromkeys(rows[part].tolist(), f"{names} (part {where:x})")
        self._rows: dict[int | None, list[int]] = defaultdict(list)
        for row in sorted({*self._boxes, *self._labels}):
            self._rows[blank.real[row].turn].append(row)

    def fill(self) -> None:
        """Make the snapshot the weights as they are now."""

        def copy(baseline: Baseline, index: int, new: Views) -> None:
            self._backends[baseline.region.device].copy(
                new, baseline.views[baseline.batches[index]]
            )

        self._pass(copy)

    def capture(
        self, step: HistoryStep, advanced: Callable[[], object]
    ) -> tuple[int, dict[str, int]]:
        """Returns the elements that changed since the last capture, and the digests of replicas."""

        def advance(baseline: Baseline, index: int, new: Views) -> None:
            kernels, batch = self._backends[baseline.region.device], baseline.batches[index]
            log = self._history.advance(step, baseline, index, batch, new, kernels)
            self._changed += int(log.counts.sum())
            advanced()

        digests = self._pass(advance)
        changed, self._changed = self._changed, 0
        return changed, digests

    def _pass(self, sink: _TakeBatch) -> dict[str, int]:
        batches, digests = _Batches(sink), dict.fromkeys(self._labels.values(), 0)
        with contextlib.closing(self._blank.inner.turns()) as turns:
            for turn in turns:
                for row in self._rows.get(turn, ()):
                    self._take(row, batches, digests)
        for row in self._rows.get(None, ()):
            self._take(row, batches, digests)
        return digests

    def _take(self, row: int, batches: _Batches, digests: dict[str, int]) -> None:
        shard = self._blank.real[row]
        values = shard.tensor if shard.compute is None else shard.compute()
        corner = shard.offset
        if values.is_complex():
            values, corner = torch.view_as_real(values), (*corner, 0)
        for baseline, box in self._boxes.get(row, ()):
            region, first = baseline.region, baseline.region.offset.shape[1] - values.dim()
            spans = zip(region.offset[box, first:], corner, region.extent[box, first:], strict=True)
            ours = values[tuple(slice(at - low, at - low + size) for at, low, size in spans)]
            position = int(baseline.starts[box])
            for run in _runs(ours):
                batches.add(baseline, position, run)
                position += len(run)
        if (label := self._labels.get(row)) is not None:
            digests[label] = (digests[label] + self._digest(shard.name, values)) % (1 << 63)

    def _digest(self, name: str, values: torch.Tensor) -> int:
        found = [name.encode()]
        for run in _runs(values):
            _settle(run)
            segments = slices(run.nbytes, segment_length(torch.uint8, MAX_SEGMENT_BYTES))
            lengths = np.array([part.stop - part.start for part in segments], np.int64)
            found.append(
                self._backends[run.device].digest(packed(torch.uint8, run, lengths)).tobytes()
            )
        return _hash(b"".join(found))


def _runs(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in row-major order, as contiguous runs. Only a tensor with gaps is copied."""
    if values.is_contiguous() or values.numel() <= _RUN:
        yield values.contiguous().view(-1)
    elif len(values) == 1:
        yield from _runs(values[0])
    else:
        for rows in torch.split(values, max(_RUN // values[0].numel(), 1)):
            yield from _runs(rows)


def _settle(values: torch.Tensor) -> None:
    """The kernels have a stream of their own."""
    if values.is_cuda:
        torch.cuda.current_stream(values.device).synchronize()


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
