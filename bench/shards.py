"""A model's tensors as the ranks of a trainer or of an engine hold them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sparsesync.bench.model import ModelSpec
from sparsesync.bindings.layouts import Box, place

#: By name, a view of the model and where it lies.
Shards = dict[str, tuple[torch.Tensor, Box]]


def _cut(model: ModelSpec, rank: int, ranks: int, dim_of: Callable[[str], int]) -> Shards:
    """Every tensor cut along one dimension, as evenly as it goes."""
    shards = {}
    for name, tensor in model.tensors.items():
        whole, offset = tensor.reshape(tensor.shape or 1), [0] * max(tensor.ndim, 1)
        dim = min(dim_of(name), whole.ndim - 1)
        offset[dim], end = (whole.shape[dim] * r // ranks for r in (rank, rank + 1))
        shards[name] = whole.narrow(dim, offset[dim], end - offset[dim]), Box(whole.shape, offset)
    return shards


def by_rows(model: ModelSpec, rank: int, ranks: int) -> Shards:
    return _cut(model, rank, ranks, lambda _: 0)


def tensor_parallel(model: ModelSpec, rank: int, ranks: int) -> Shards:
    return _cut(model, rank, ranks, lambda name: int("o_proj" in name or "down_proj" in name))


def owned(shards: Shards) -> Shards:
    """Copies with no gaps, as a real rank holds them."""
    layout = torch.contiguous_format
    return {name: (view.clone(memory_format=layout), box) for name, (view, box) in shards.items()}


def placed(shards: Shards) -> dict[str, Any]:
    """As a Publisher or a Subscriber takes them."""
    return {name: place(view, box) for name, (view, box) in shards.items()}
