"""Lets a model work out, before the pause, what it will derive from a staged update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsesync.engine.codec.change import Change, Dense, Sparse, touched
from sparsesync.engine.memory.region import packed
from sparsesync.engine.memory.weights import Derived
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.kernels.format import MAX_SEGMENT_BYTES
from sparsesync.kernels.interface import Kernels
from sparsesync.kernels.views import Ints, Views, of_tensors, starts_of


def rehearse(
    derived: Derived, changes: Sequence[Change], gate: Gate, budget_bytes: int
) -> Callable[[], None] | None:
    """On the worker. Returns what the commit is to call, or None if `derived` is damaged."""
    with gate.caller.borrowed():
        if not derived.is_intact():
            return None
        finish = derived.rehearse(
            touched(changes), _Previewer(changes, gate.backends), budget_bytes
        )
    gate.caller.drain()
    return finish


@dataclass(frozen=True)
class _Reach:
    """Where a change writes: the address of each span, ascending, and its segment in the change."""

    change: Change
    addresses: Ints
    rows: Ints

    @staticmethod
    def of(change: Change) -> _Reach:
        spans, rows = _spans_of(change.region.views[change.segments])
        addresses = change.region.views.spans["address"][spans]
        caller = np.argsort(addresses)
        return _Reach(change, addresses[caller], rows[caller])


class _Previewer:
    """Copies a tensor, and applies to the copy those changes that fall in the tensor's memory."""

    def __init__(self, changes: Sequence[Change], backends: KernelsByDevice) -> None:
        self._backends = backends
        self._reaches = [_Reach.of(change) for change in changes]
        ends = [(reach.addresses[0], reach.addresses[-1]) for reach in self._reaches]
        self._lowest, self._highest = np.array(ends, np.int64).reshape(-1, 2).T

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        _settled(copy.copy_(tensor))
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        for index in np.flatnonzero((self._lowest < end) & (self._highest >= start)).tolist():
            reach = self._reaches[index]
            rows = np.unique(reach.rows[slice(*np.searchsorted(reach.addresses, (start, end)))])
            if len(rows) and reach.change.region.device == tensor.device:
                _apply(reach.change, rows, tensor, copy, self._backends[tensor.device])
        return copy


def _apply(
    change: Change, rows: Ints, tensor: torch.Tensor, copy: torch.Tensor, kernels: Kernels
) -> None:
    """Segments run on into other tensors. Those parts go to scratch memory, and are dropped."""
    live = change.region.views[change.segments[rows]]
    chosen, _ = _spans_of(live)
    spans, segments = live.spans[chosen], live.segments.copy()
    segments["span"] = starts_of(segments["spans"])
    distance = spans["address"] - tensor.data_ptr()
    is_inside = (distance >= 0) & (distance < tensor.nbytes)
    spans["address"] = copy.data_ptr() + distance
    outside = spans[~is_inside]
    scratch = _scratch(int(outside["count"].sum()) * live.dtype.itemsize, copy.device)
    spare = packed(live.dtype, scratch, outside["count"]).spans
    spare["position"] = outside["position"]
    spans[~is_inside] = spare
    target = Views(live.dtype, spans, segments)
    if isinstance(change, Dense):
        kernels.copy(change.values[rows], target)
    else:
        _overlay(change, rows, target, kernels)


def _overlay(change: Sparse, rows: Ints, target: Views, kernels: Kernels) -> None:
    """A swap leaves the displaced values in the lists, and the commit still needs the new ones."""
    values = _scratch(change.changes.values.nbytes, kernels.device)
    kernels.copy(_bytes_of(change.changes.values), _bytes_of(values))
    kernels.swap(target, replace(change.changes[rows], values=values))


def _scratch(nbytes: int, device: torch.device) -> torch.Tensor:
    """From torch, like the model's own scratch memory: the kernels' reserve may be small."""
    return _settled(torch.empty(nbytes, dtype=torch.uint8, device=device))


def _settled(tensor: torch.Tensor) -> torch.Tensor:
    """Once torch's stream is done with its memory, since the kernels have a stream of their own."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def _bytes_of(memory: torch.Tensor) -> Views:
    return of_tensors([memory], torch.uint8, MAX_SEGMENT_BYTES)


def _spans_of(views: Views) -> tuple[Ints, Ints]:
    """The spans of the segments, as indices of the span table, and which segment each is in."""
    counts = views.segments["spans"]
    rows = np.repeat(np.arange(len(views)), counts)
    return views.segments["span"][rows] + np.arange(len(rows)) - starts_of(counts)[rows], rows
