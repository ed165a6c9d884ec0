"""Finds the peaks that one version's scales are made from, the same whatever the sharding.

Most blocks lie in one box, and their peaks are found when the box is first read. Three things reach
across boxes, and are settled beforehand by an integer maximum, over the ranks if need be:

- the peaks in a row or column of blocks that is *cut* by the edge of a box;
- the weights in a *seam*, a column whose 4-bit values share their bytes with another box's;
- the peak of a family of matrices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from sparsesync.bindings.models.formats.matrix import BITS, Matrix, MatrixBox, Ranges
from sparsesync.bindings.models.formats.strips import Strip, maximize
from sparsesync.bindings.models.windows import Index

ReadBox = Callable[[Matrix, MatrixBox], torch.Tensor]

#: A kept scale may clip a peak by this much. FP8 rounds its largest values by more.
_MOST_GROWTH = 1 + 1 / 32
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Cuts:
    """Where the boxes of a matrix meet inside blocks."""

    shape: Index
    grid: Index
    rows: Index
    columns: Index
    seams: Index

    @staticmethod
    def of(matrix: Matrix) -> Cuts:
        found = matrix.cut_blocks(-2), matrix.cut_blocks(-1), matrix.seams()
        return Cuts(matrix.shape, matrix.grid, *(tuple(sorted(indices)) for indices in found))

    def __bool__(self) -> bool:
        return bool(self.rows or self.columns)

    def __or__(self, other: Cuts) -> Cuts:
        both = self.rows + other.rows, self.columns + other.columns, self.seams + other.seams
        return Cuts(self.shape, self.grid, *(tuple(sorted(set(indices))) for indices in both))


@dataclass(frozen=True)
class Shared:
    """What boxes settle together. Each rank knows it all, even of matrices that it lacks."""

    cuts: dict[str, Cuts]
    families: tuple[str, ...]


class _Strips:
    """The values along one matrix's cuts."""

    def __init__(self, cuts: Cuts) -> None:
        of_peaks = Strip(cuts.grid, -2, cuts.rows), Strip(cuts.grid, -1, cuts.columns)
        self._peaks = [(strip, strip.blank(_HOST)) for strip in of_peaks if strip.indices]
        self._seam = Strip(cuts.shape, -1, cuts.seams)
        self._seam_bits = self._seam.blank(_HOST)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*(bits for _, bits in self._peaks), self._seam_bits]

    def offer(
        self, matrix: Matrix, part: MatrixBox, weights: torch.Tensor, peaks: torch.Tensor
    ) -> None:
        for strip, bits in self._peaks:
            strip.offer(bits, matrix.touched(part), peaks)
        self._seam.offer(self._seam_bits, part.box, weights)

    def take_peaks(self, blocks: Ranges, peaks: torch.Tensor) -> None:
        for strip, bits in self._peaks:
            strip.take(bits, blocks, peaks)

    def take_seam(self, box: Ranges, weights: torch.Tensor) -> None:
        self._seam.take(self._seam_bits, box, weights)


@dataclass
class Survey:
    """The peaks of one version."""

    #: Of the blocks that each box touches, by the matrix's name and the box.
    peaks: dict[tuple[str, Ranges], torch.Tensor] = field(default_factory=dict)
    #: As float32, by family.
    family_peaks: dict[str, torch.Tensor] = field(default_factory=dict)
    strips: dict[str, _Strips] = field(default_factory=dict)

    def keep_from(self, earlier: Survey, matrices: Iterable[Matrix]) -> None:
        """Go on with each earlier peak, and so with its scale, for as long as that fits."""
        for matrix in matrices:
            least = matrix.format.least_peak
            for key in ((matrix.name, part.box) for part in matrix.held):
                self.peaks[key] = _kept(self.peaks[key], earlier.peaks.get(key), least)
            family = matrix.format.family(matrix.name)
            if family in self.family_peaks:
                was = earlier.family_peaks.get(family)
                self.family_peaks[family] = _kept(self.family_peaks[family], was, least)


def survey(
    matrices: Mapping[str, Matrix],
    read: ReadBox,
    shared: Shared,
    group: dist.ProcessGroup | None,
    *,
    thorough: bool,
) -> Survey:
    """Reads the matrices that have cuts or a family, or with `thorough` all of them."""
    found = Survey(strips={name: _Strips(cuts) for name, cuts in shared.cuts.items()})
    family_peaks = {family: torch.zeros((), device=_HOST) for family in shared.families}
    for name, matrix in matrices.items():
        family = matrix.format.family(name)
        if not (thorough or name in found.strips or family is not None):
            continue
        for part in matrix.held:
            weights = read(matrix, part)
            peaks = found.peaks[name, part.box] = matrix.peaks(part, weights)
            if name in found.strips:
                found.strips[name].offer(matrix, part, weights, peaks)
            if family is not None:
                peak = peaks.view(BITS[peaks.dtype]).amax().view(peaks.dtype).float().cpu()
                family_peaks[family] = torch.maximum(family_peaks.get(family, peak), peak)

    if group is not None:
        tensors = [bits for name in shared.cuts for bits in found.strips[name].tensors]
        tensors += [family_peaks[family].view(torch.int32) for family in shared.families]
        maximize(tensors, group)
    for name in found.strips.keys() & matrices.keys():
        for part in matrices[name].held:
            found.strips[name].take_peaks(matrices[name].touched(part), found.peaks[name, part.box])
    found.family_peaks = family_peaks
    return found


def _kept(peaks: torch.Tensor, earlier: torch.Tensor | None, least: float) -> torch.Tensor:
    if earlier is None:
        return peaks
    earlier = earlier.to(peaks)
    growth = peaks.float() / earlier.float()
    return torch.where((growth >= least) & (growth <= _MOST_GROWTH), earlier, peaks)
