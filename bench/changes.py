"""What one step changes, by the old value's exponent, and the entropy of those changes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from sparsesync.bench import adam
from sparsesync.bench.model import ModelSpec, Spec
from sparsesync.kernels.format import element_of

Counts = npt.NDArray[np.int64]
#: Moves longer than this many ulps are counted together, so the entropies stay lower bounds.
LONGEST = 2047


def _entropy_bits(counts: Counts) -> float:
    """The total for symbols with these counts."""
    seen = counts[counts > 0]
    return float((seen * np.log2(seen.sum() / seen)).sum())


@dataclass(frozen=True)
class ChangeStats:
    #: Elements by the old value's exponent field (rows) and by their move, plus LONGEST (columns).
    moves: Counts

    @property
    def changed(self) -> int:
        return int(self.moves.sum() - self.moves[:, LONGEST].sum())

    @property
    def density(self) -> float:
        return self.changed / int(self.moves.sum())

    def entropies(self) -> dict[str, float]:
        """The bytes that an ideal code needs, if it takes elements one at a time."""
        return {
            "entropy, no context": _entropy_bits(self.moves.sum(axis=0)) / 8,
            "entropy, given the exponent": sum(map(_entropy_bits, self.moves)) / 8,
        }

    def by_exponent(self, fewest: int = 200) -> list[dict[str, Any]]:
        """The share of weights at each exponent that has enough of them, and how many changed."""
        bias, totals = len(self.moves) // 2 - 1, self.moves.sum(axis=1)
        return [
            {
                "exponent": field - bias,
                "share": float(total / totals.sum()),
                "chance": float(1 - self.moves[field, LONGEST] / total),
            }
            for field, total in enumerate(totals)
            if total >= fewest
        ]


def _ordered(words: torch.Tensor) -> torch.Tensor:
    """Sign-and-magnitude bit patterns as integers in the order of their values."""
    return torch.where(words < 0, words ^ torch.iinfo(words.dtype).max, words).long()


def profile(old: ModelSpec, new: ModelSpec) -> ChangeStats:
    element = element_of(old.dtype)
    rows, columns = 1 << element.exponent_bits, 2 * LONGEST + 1
    moves = torch.zeros(rows * columns, dtype=torch.int64, device=old.buffer.device)
    totals = torch.zeros_like(moves[:rows])
    for before, after in zip(
        torch.split(old.words, 1 << 24), torch.split(new.words, 1 << 24), strict=True
    ):
        fields = (before >> element.exponent_shift) & (rows - 1)
        totals += torch.bincount(fields, minlength=rows)
        at = (before != after).nonzero()[:, 0]
        move = (_ordered(after[at]) - _ordered(before[at])).clamp(-LONGEST, LONGEST)
        moves += torch.bincount(fields[at].long() * columns + move + LONGEST, minlength=len(moves))
    table = moves.view(rows, columns)
    table[:, LONGEST] = totals - table.sum(dim=1)
    return ChangeStats(table.cpu().numpy())


def simulated_profile(scale: float, rate: float, count: int = 1 << 23) -> ChangeStats:
    """One step of the generator, for weights of standard deviation `scale`."""
    run = adam.masters(count, rate, 0, torch.device("cpu"), scale)
    specs = [Spec("weights", (count,), "bfloat16")]
    old, new = (ModelSpec(specs, next(run).bfloat16().view(torch.uint8)) for _ in range(2))
    return profile(old, new)


def scale_of(model: ModelSpec) -> float:
    """The standard deviation of the normal distribution with the same median magnitude."""
    values = model.buffer.view(model.dtype)
    sample = values[:: len(values) // 1_000_000 + 1].float().abs()
    return float(sample.nanmedian()) / 0.6745
