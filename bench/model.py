"""Weights laid end to end in one buffer.

One buffer is the best case for the baselines, which can then compare or broadcast in large slices
with no packing and no cost per tensor. sparsesync is given only the separate, named tensors.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import xxhash

from sparsesync.kernels.format import dtype_name

ALIGNMENT = 16
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Spec(NamedTuple):
    """One tensor, in a form that survives JSON."""

    name: str
    shape: Sequence[int]
    dtype: str

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    @property
    def room(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


def specs_of(tensors: dict[str, torch.Tensor]) -> list[Spec]:
    return [Spec(name, tuple(t.shape), dtype_name(t.dtype)) for name, t in sorted(tensors.items())]


def nbytes_of(specs: Sequence[Spec]) -> int:
    return sum(spec.room for spec in specs)


def main_dtype(specs: Sequence[Spec]) -> torch.dtype:
    """The dtype that holds the most bytes."""
    totals: Counter[torch.dtype] = Counter()
    for spec in specs:
        totals[spec.torch_dtype] += spec.nbytes
    return totals.most_common(1)[0][0]


class ModelSpec:
    def __init__(self, specs: Sequence[Spec], buffer: torch.Tensor) -> None:
        self.specs, self.buffer = specs, buffer

    @classmethod
    def zeros(cls, specs: Sequence[Spec], device: torch.device) -> ModelSpec:
        return cls(specs, torch.zeros(nbytes_of(specs), dtype=torch.uint8, device=device))

    def clone(self) -> ModelSpec:
        return ModelSpec(self.specs, self.buffer.clone())

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        parts = self.buffer.split_with_sizes([spec.room for spec in self.specs])
        return {
            spec.name: part[: spec.nbytes].view(spec.torch_dtype).view(tuple(spec.shape))
            for spec, part in zip(self.specs, parts, strict=True)
        }

    @cached_property
    def dtype(self) -> torch.dtype:
        return main_dtype(self.specs)

    @cached_property
    def words(self) -> torch.Tensor:
        """The buffer as integers of the main dtype's width, so that comparisons are of bits."""
        return self.buffer.view(INTEGERS[min(self.dtype.itemsize, 8)])

    def same_bits(self, other: ModelSpec) -> bool:
        ours, theirs = (
            torch.split(model.buffer.view(torch.int64), 1 << 24) for model in (self, other)
        )
        return all(map(torch.equal, ours, theirs))

    def hash(self) -> str:
        """XXH3 of every byte. It shares no code with the library's digests."""
        state = xxhash.xxh3_128()
        for part in torch.split(self.buffer, 1 << 26):
            state.update(part.cpu().numpy().data)
        return state.hexdigest()
