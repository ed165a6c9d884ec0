"""Which parts of a local tensor are which boxes of which logical tensors.

Everything here is arithmetic on shapes and holds no tensor. A stored tensor starts as one
`Logical`, whose fragments follow from its DTensor placements. Each layout then cuts that into
windows, which are other logical tensors. Sharding, fusing and transposing compose because all of
them map boxes to boxes.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparsesync.bindings.models.ancestry import is_a
from sparsesync.control.errors import UsageError

FLOAT8_WRAPPER = "torchao.WeightWithDynamicFloat8CastTensor"

Index = tuple[int, ...]
#: For each dimension, the source dimension that it runs along; None for one of length 1.
Axes = tuple[int | None, ...]


@dataclass(frozen=True, slots=True)
class FlatShard:
    """Elements `first` onwards of a flattened tensor of `shape`, perhaps followed by padding."""

    _local_tensor: torch.Tensor
    shape: Index
    first: int
    #: The ranks that share the tensor out, or None if each holds all of it.
    group: Any
    #: Where their collectives run.
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return self._local_tensor.dtype

    @property
    def stop(self) -> int:
        return max(self.first, min(self.first + len(self._local_tensor), math.prod(self.shape)))


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands for a tensor that cannot be synced. It is refused unless a rule leaves it out."""

    reason: str


@dataclass(frozen=True, slots=True)
class Fragment:
    """A box of a logical tensor, and where it lies in the local tensor."""

    offset: Index
    size: Index
    origin: Index
    axes: Axes
    #: For a `FlatShard`, the whole tensor's strides and `first`. `origin` is then in that tensor.
    flat: tuple[Index, int] | None = None

    def view(self, local: torch.Tensor) -> torch.Tensor:
        if 0 in self.size:
            return local.new_empty(self.size)
        strides, first = self.flat or (local.stride(), 0)
        start = sum(i * stride for i, stride in zip(self.origin, strides, strict=True)) - first
        along = [1 if axis is None else strides[axis] for axis in self.axes]
        return local.as_strided(self.size, along, int(local.storage_offset()) + start)

    def overlaps(self, other: Fragment) -> bool:
        spans = zip(self.offset, self.size, other.offset, other.size, strict=True)
        return all(max(a, b) < min(a + m, b + n) for a, m, b, n in spans)


@dataclass(frozen=True, slots=True)
class Window:
    """The box (`start`, `size`) of one tensor is the box at `offset` of the tensor `name`.

    Dimensions that `axes` leaves out have length 1.
    """

    start: Index
    size: Index
    name: str
    shape: Index
    offset: Index
    axes: Axes

    def through(self, fragment: Fragment) -> Fragment | None:
        """The part of `fragment` that is inside the window, as a fragment of the new tensor."""
        low = [max(a, b) for a, b in zip(fragment.offset, self.start, strict=True)]
        spans = zip(low, fragment.offset, fragment.size, self.start, self.size, strict=True)
        size = [min(a + m, b + n) - at for at, a, m, b, n in spans]
        if any(length <= 0 for length in size):
            return None
        origin = list(fragment.origin)
        for dim, axis in enumerate(fragment.axes):
            if axis is not None:
                origin[axis] += low[dim] - fragment.offset[dim]
        return Fragment(
            offset=tuple(
                at if dim is None else at + low[dim] - self.start[dim]
                for at, dim in zip(self.offset, self.axes, strict=True)
            ),
            size=tuple(1 if dim is None else size[dim] for dim in self.axes),
            origin=tuple(origin),
            axes=tuple(None if dim is None else fragment.axes[dim] for dim in self.axes),
            flat=fragment.flat,
        )


@dataclass(frozen=True, slots=True)
class Logical:
    """A named tensor, and the non-empty fragments of it that one local tensor holds."""

    name: str
    shape: Index
    fragments: tuple[Fragment, ...]

    def cut(self, windows: Iterable[Window]) -> list[Logical]:
        found: dict[tuple[str, Index], list[Fragment]] = {}
        for window in windows:
            fragments = [new for fragment in self.fragments if (new := window.through(fragment))]
            # Experts that live elsewhere go unmentioned, or every rank would list them all.
            if fragments or len(window.shape) >= len(self.shape):
                found.setdefault((window.name, window.shape), []).extend(fragments)
        return [
            Logical(name, shape, tuple(fragments)) for (name, shape), fragments in found.items()
        ]


class Layout(ABC):
    """One step from how a tensor is stored towards how the checkpoint has it."""

    @abstractmethod
    def windows(self, name: str, shape: Index) -> Iterable[Window]:
        """Raises ValueError, with the reason, if the tensor does not fit."""


#: A layout, a new name, or a function that gives a new name (None leaves the tensor out).
Step = Layout | str | Callable[[str], str | None]


@dataclass(frozen=True, slots=True)
class Placed:
    """A mapping's value that carries its own layout."""

    tensor: torch.Tensor
    steps: tuple[Step, ...]


def follow(tensor: Logical, steps: Sequence[Step], stars: Sequence[str] = ()) -> list[Logical]:
    """Applies `steps` in turn. Each `*` in a new name takes the next of `stars`."""
    tensors = [tensor]
    for step in steps:
        tensors = [
            new if new.name == old.name else _filled(new, stars)
            for old in tensors
            for new in _follow_one(old, step)
        ]
    return tensors


def _follow_one(tensor: Logical, step: Step) -> list[Logical]:
    if not isinstance(step, Layout):
        name = step if isinstance(step, str) else step(tensor.name)
        return [] if name is None else [replace(tensor, name=name)]
    try:
        return tensor.cut(step.windows(tensor.name, tensor.shape))
    except ValueError as error:
        raise UsageError(
            f"{tensor.name!r}, of shape {tensor.shape}, does not fit {step!r}: {error}"
        ) from None


def _filled(tensor: Logical, stars: Sequence[str]) -> Logical:
    first, *rest = tensor.name.split("*")
    if len(rest) > len(stars):
        raise UsageError(f"the new name {tensor.name!r} has more stars than its pattern")
    return replace(tensor, name=first + "".join(map(str.__add__, stars, rest)))


def local_of(tensor: Any) -> Any:
    """The plain tensor that this rank keeps of a sharded or wrapped one."""
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) is torch.Tensor or type(local) is torch.nn.Parameter:
        return local
    # torchao's training wrappers hold the weight as it is, and cast it when it is used.
    if is_a(local, FLOAT8_WRAPPER):
        return local_of(local._tensor)
    if is_a(local, "torchao.TrainingWeightWrapperBaseTensor"):
        return local_of(local._data)
    # The result of a functional collective stays wrapped until someone waits for it.
    return local.trigger_wait() if hasattr(local, "trigger_wait") else local


def stored(name: str, tensor: Any) -> Logical:
    """What this rank holds of a plain tensor, a DTensor or a `FlatShard`."""
    shape = tuple(tensor.shape)
    axes = tuple(range(len(shape)))
    if isinstance(tensor, FlatShard):
        flat = tuple(math.prod(shape[dim + 1 :]) for dim in axes), tensor.first
        boxes = _range_boxes(shape, tensor.first, tensor.stop)
        return Logical(name, shape, tuple(Fragment(at, size, at, axes, flat) for at, size in boxes))
    if not hasattr(tensor, "placements"):
        zeros = (0,) * len(shape)
        return Logical(name, shape, () if 0 in shape else (Fragment(zeros, shape, zeros, axes),))

    runs = _runs(tensor)
    if runs is None or not all(runs):
        return Logical(name, shape, ())
    expected = tuple(sum(map(len, dim)) for dim in runs)
    if (actual := tuple(local_of(tensor).shape)) != expected:
        raise ValueError(f"its placements imply a shard of {expected}, but it holds {actual}")
    # Along each dimension, the runs lie one after another in the local tensor.
    placed = [
        zip(dim, itertools.accumulate(map(len, dim), initial=0), strict=False) for dim in runs
    ]
    fragments = tuple(
        Fragment(
            offset=tuple(run.start for run, _ in box),
            size=tuple(len(run) for run, _ in box),
            origin=tuple(at for _, at in box),
            axes=axes,
        )
        for box in itertools.product(*placed)
    )
    return Logical(name, shape, fragments)


def _range_boxes(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """A range of a flattened tensor as boxes: the end of a row, whole rows, the start of a row."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    rest, row = shape[1:], math.prod(shape[1:])

    def within(index: int) -> Iterator[tuple[Index, Index]]:
        low, high = max(start - index * row, 0), min(stop - index * row, row)
        for offset, size in _range_boxes(rest, low, high):
            yield (index, *offset), (1, *size)

    first, end = -(-start // row), stop // row
    if start % row:
        yield from within(first - 1)
    if first < end:
        yield (first, *(0 for _ in rest)), (end - first, *rest)
    if stop % row and first <= end:
        yield from within(end)


def _runs(tensor: Any) -> list[list[range]] | None:
    """For each dimension of a DTensor, the indices held here. None outside its mesh."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    runs = [[range(length)] for length in tensor.shape]
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if placement.is_partial():
            raise ValueError(f"it is {placement!r}, so no rank holds its values; reduce it first")
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise ValueError(f"its placement {placement!r} is not supported")
        if coordinate is not None:
            held = runs[placement.dim]
            # A strided shard takes its chunk from each of `split_factor` chunks.
            factor = getattr(placement, "split_factor", 1)
            runs[placement.dim] = _joined(
                run
                for part in range(factor)
                for run in _chunk(
                    _chunk(held, part, factor), coordinate[mesh_dim], mesh.size(mesh_dim)
                )
            )
    return None if coordinate is None else runs


def _chunk(runs: list[range], index: int, count: int) -> list[range]:
    """`torch.chunk(indices, count)[index]`, for indices given as runs."""
    length = -(-sum(map(len, runs)) // count)
    start = index * length
    chunk = []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return chunk


def _joined(runs: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for run in filter(None, runs):
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return joined
