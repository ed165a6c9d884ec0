"""A model's weights with some matrices quantized, box by box and with no gather.

Each stored byte and each scale is published by the box that holds its first weight, so they are
divided among the ranks as exactly as the weights are.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from sparsesync.bindings.models.described import Described, ShardEntry, computed, described
from sparsesync.bindings.models.formats.format import Format
from sparsesync.bindings.models.formats.matrix import Matrix, MatrixBox, Ranges, starts_in, within
from sparsesync.bindings.models.formats.strips import maximize
from sparsesync.bindings.models.formats.survey import Cuts, Shared, Survey, survey
from sparsesync.bindings.models.windows import Fragment, Index
from sparsesync.control.errors import UsageError, listing
from sparsesync.engine.groups import RankGroup
from sparsesync.engine.memory.weights import Shard, Weights

#: Gives the format for a tensor's name and shape, or None to serve it as it is.
Choice = Callable[[str, Index], Format | None]

_NONE_CHOSEN = "no tensor's name matches those that are to be quantized"


@dataclass(frozen=True)
class _HeldMatrices:
    matrices: int
    shared: Shared


@dataclass(frozen=True)
class _FormatProbe:
    """What a format makes of a block of ones, which shows the dtypes that it stores."""

    values: torch.Tensor
    scales: torch.Tensor
    overall: torch.Tensor | None

    @staticmethod
    def of(matrix: Matrix) -> _FormatProbe:
        format, ones = matrix.format, torch.ones(1, 1, 1, 2, dtype=matrix.dtype, device="cpu")
        has_family = format.family(matrix.name) is not None
        overall = format.overall_scale(ones[0, 0, 0, 0]) if has_family else None
        scales = format.scales(ones[..., :1], overall)
        return _FormatProbe(format.values(ones, scales, overall), scales, overall)


class Quantized(Weights):
    def __init__(
        self,
        inner: Described,
        choose: Choice,
        constants: Mapping[str, torch.Tensor],
        group: dist.ProcessGroup | None,
        *,
        keep_scales: bool,
    ) -> None:
        self._inner, self._constants = inner, described(constants)
        self._choose = functools.cache(choose)
        self._group, self._keep_scales = group, keep_scales
        self._shared: Shared | None = None
        self._survey = Survey()
        self._surveys = 0

    def roots(self) -> Sequence[torch.Tensor]:
        return [*self._inner.roots(), *self._constants.roots()]

    @property
    def takes_turns(self) -> bool:
        return self._inner.takes_turns

    def turns(self) -> Generator[int, None, None]:
        return self._inner.turns()

    def shards(self) -> Sequence[Shard]:
        entries = self._inner.entries()
        matrices = self._matrices(entries)
        shards, done = [], set()
        for entry in entries:
            if entry.name not in matrices:
                shards.append(self._inner.shard(entry))
            elif entry.name not in done:
                shards += self._shards_of(matrices[entry.name])
                done.add(entry.name)
        return [*shards, *self._constants.shards()]

    @torch.no_grad()
    def prepare(self) -> None:
        self._inner.prepare()
        matrices = self._matrices(self._inner.entries())
        if self._shared is None:
            self._shared = self._agree(matrices)
        may_keep = self._keep_scales and self._are_ranks_in_step()
        # Kept scales follow every version, also on a replica that is not the one to send them.
        found = survey(matrices, self._read, self._shared, self._group, thorough=self._keep_scales)
        if may_keep:
            found.keep_from(self._survey, matrices.values())
        self._survey = found
        self._surveys += 1

    def _matrices(self, entries: list[ShardEntry]) -> dict[str, Matrix]:
        by_name = defaultdict(list)
        for entry in entries:
            by_name[entry.name].append(entry)
        taken = {*by_name, *(entry.name for entry in self._constants.entries())}
        matrices, problems = {}, []
        for name, boxes in by_name.items():
            format = self._choose(name, boxes[0].shape)
            if format is None:
                continue
            if len(boxes[0].shape) < 2 or not boxes[0].dtype.is_floating_point:
                problems.append(f"{name}: it is not a floating-point matrix")
                continue
            matrices[name] = Matrix.of(boxes, format)
            problems += [f"{name}: {fault}" for fault in self._faults(matrices[name], taken)]
        if problems:
            raise UsageError(listing("these tensors cannot be quantized", problems))
        if not matrices and self._group is None:
            raise UsageError(_NONE_CHOSEN)
        return matrices

    def _faults(self, matrix: Matrix, taken: set[str]) -> Iterator[str]:
        format, columns, wide = matrix.format, matrix.shape[-1], matrix.block[-1]
        names, has_family = format.names(matrix.name), format.family(matrix.name) is not None
        if isinstance(names, str) or len(set(names)) != 2 + has_family:
            yield f"its format needs {2 + has_family} different names, and gives {names!r}"
        elif any(name != matrix.name and name in taken for name in names):
            yield "it has scales already"
        if (format.is_packed or format.splits_blocks) and columns % wide:
            yield f"its rows of {columns} are not whole blocks of {wide}"
        if format.is_packed and wide % 2:
            yield f"a block of {wide} columns is not a whole number of bytes"
        is_alone = self._group is None and matrix.is_partial
        if is_alone and (has_family or not matrix.has_whole_blocks()):
            yield "its blocks straddle ranks, so quantizing needs group="

    def _agree(self, matrices: Mapping[str, Matrix]) -> Shared:
        cuts = {name: found for name, matrix in matrices.items() if (found := Cuts.of(matrix))}
        families = {m.format.family(name) for name, m in matrices.items()}
        mine = Shared(cuts, tuple(family for family in families if family is not None))
        ranks = RankGroup(self._group).gather(
            _HeldMatrices, lambda: _HeldMatrices(len(matrices), mine)
        )
        if not any(rank.matrices for rank in ranks):
            raise UsageError(_NONE_CHOSEN)
        joined: dict[str, Cuts] = {}
        for rank in ranks:
            for name, theirs in rank.shared.cuts.items():
                joined[name] = joined.get(name, theirs) | theirs
        return Shared(joined, tuple(sorted({f for rank in ranks for f in rank.shared.families})))

    def _are_ranks_in_step(self) -> bool:
        """A rank whose survey failed has other peaks than the rest, so all must start afresh."""
        extremes = torch.tensor([self._surveys, -self._surveys], dtype=torch.int32, device="cpu")
        if self._group is not None:
            maximize([extremes], self._group)
        self._surveys, least = int(extremes[0]), -int(extremes[1])
        if least != self._surveys:
            self._survey = Survey()
        return least == self._surveys

    def _shards_of(self, matrix: Matrix) -> Iterator[Shard]:
        samples, names = _FormatProbe.of(matrix), matrix.format.names(matrix.name)
        for part in matrix.parts:
            for columns, shape, box in _stored_boxes(matrix, part):
                make = functools.partial(self._values, matrix, part, columns, samples.values.dtype)
                yield _shard(part, names[0], shape, box, samples.values, make)
            make = functools.partial(self._owned_scales, matrix, part)
            yield _shard(part, names[1], matrix.grid, matrix.owned(part), samples.scales, make)
            if samples.overall is not None and all(0 in along for along in part.box):
                shape = tuple(samples.overall.shape)
                make = functools.partial(self._served_overall, matrix, part)
                yield _shard(part, names[2], shape, tuple(map(range, shape)), samples.overall, make)

    def _read(self, matrix: Matrix, part: MatrixBox) -> torch.Tensor:
        weights = self._inner.read(part.entry).to(matrix.dtype)
        return weights.mT if matrix.format.is_transposed else weights

    def _peaks(self, matrix: Matrix, part: MatrixBox, weights: torch.Tensor | None) -> torch.Tensor:
        peaks, key = self._survey.peaks, (matrix.name, part.box)
        if key not in peaks:
            peaks[key] = matrix.peaks(
                part, self._read(matrix, part) if weights is None else weights
            )
        return peaks[key]

    def _overall(self, matrix: Matrix, device: torch.device) -> torch.Tensor | None:
        family = matrix.format.family(matrix.name)
        if family is None:
            return None
        peak = self._survey.family_peaks[family].to(matrix.dtype)
        return matrix.format.overall_scale(peak).to(device)

    @torch.no_grad()
    def _served_overall(self, matrix: Matrix, part: MatrixBox) -> torch.Tensor:
        overall = self._overall(matrix, self._peaks(matrix, part, None).device)
        assert overall is not None
        return overall

    @torch.no_grad()
    def _owned_scales(self, matrix: Matrix, part: MatrixBox) -> torch.Tensor:
        peaks = self._peaks(matrix, part, None)[within(matrix.owned(part), matrix.touched(part))]
        return matrix.format.scales(peaks, self._overall(matrix, peaks.device))

    @torch.no_grad()
    def _values(
        self, matrix: Matrix, part: MatrixBox, columns: range, dtype: torch.dtype
    ) -> torch.Tensor:
        """Of the box's rows in `columns`, the last of which may be a seam just past the box."""
        weights, box = self._read(matrix, part), (*part.box[:-1], columns)
        blocks = within(matrix.touched(replace(part, box=box)), matrix.touched(part))
        peaks = self._peaks(matrix, part, weights)[blocks]
        weights = weights[within(box, part.box)]
        if columns.stop > part.box[-1].stop:
            weights = torch.nn.functional.pad(weights, (0, 1))
            self._survey.strips[matrix.name].take_seam(box, weights)
        overall = self._overall(matrix, weights.device)
        return matrix.values(box, weights, matrix.format.scales(peaks, overall), overall, dtype)


def _stored_boxes(matrix: Matrix, part: MatrixBox) -> Iterator[tuple[range, Index, Ranges]]:
    """The part's values as boxes: each one's columns of weights, the stored shape, and the box."""
    packing = 2 if matrix.format.is_packed else 1
    stored, rows = starts_in(part.box[-1], packing), part.box[:-1]

    def columns(run: range) -> range:
        return range(run.start * packing, run.stop * packing)

    if not matrix.format.splits_blocks:
        yield columns(stored), (*matrix.shape[:-1], matrix.shape[-1] // packing), (*rows, stored)
        return
    length = matrix.block[-1] // packing
    shape = (*matrix.shape[:-1], matrix.grid[-1], length)
    if not stored:
        yield columns(stored), shape, (*rows, range(0), range(0))
    # The end of a block, whole blocks, and the start of a block.
    first = min(-(-stored.start // length) * length, stored.stop)
    last = max(stored.stop // length * length, first)
    for run in filter(None, map(range, (stored.start, first, last), (first, last, stored.stop))):
        block, start = divmod(run.start, length)
        blocks = range(block, -(-run.stop // length))
        yield columns(run), shape, (*rows, blocks, range(start, start + min(len(run), length)))


def _shard(
    part: MatrixBox,
    name: str,
    shape: Index,
    box: Ranges,
    sample: torch.Tensor,
    make: Callable[[], torch.Tensor],
) -> Shard:
    offset, size = tuple(along.start for along in box), tuple(map(len, box))
    fragment = Fragment(offset, size, offset, tuple(range(len(box))))
    entry = replace(part.entry, name=name, shape=shape, fragment=fragment, dtype=sample.dtype)
    if 0 in size:
        return computed(entry, lambda: sample.new_empty(size))
    return computed(entry, lambda: make().reshape(size))
