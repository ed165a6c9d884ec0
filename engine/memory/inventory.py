"""A rank's shards as columns, checked.

An MoE has 50,000. So where they are whole tensors, no Python runs for each: attributes are read
with `map`, and what many tensors have in common, such as a shape, is looked at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from sparsesync.control.errors import UsageError, listing
from sparsesync.engine.layout.boxes import Catalog
from sparsesync.engine.memory.aliasing import overlaps_itself
from sparsesync.engine.memory.weights import Shard, Weights
from sparsesync.kernels.format import dtype_name
from sparsesync.kernels.views import MAX_DIMS, Ints, numbered, padded

_KIND = attrgetter("device", "dtype", "layout", "is_nested", "is_quantized")


@dataclass(frozen=True, eq=False)
class Inventory:
    """Each column has a row for each shard, and means what that field of `Shard` does."""

    names: list[str]
    tensors: list[torch.Tensor]
    shapes: list[tuple[int, ...]]
    offsets: list[tuple[int, ...]]
    box_shapes: list[tuple[int, ...]]
    dtypes: list[torch.dtype]
    devices: list[torch.device]
    computed: dict[int, Callable[[], torch.Tensor]] = field(default_factory=dict)
    folded: Sequence[int] = ()
    #: The rows whose dtype in memory is not the one served.
    cast: Sequence[int] = ()

    @staticmethod
    def of(weights: Weights, *, writable: bool) -> Inventory:
        """Raises UsageError for tensors that cannot be synced."""
        tensors = weights.whole_tensors()
        inventory = _of_whole(tensors, writable) if tensors else None
        return inventory or _of_shards(weights.shards(), writable)

    @cached_property
    def is_complex(self) -> bool:
        return any(dtype.is_complex for dtype in set(self.dtypes))

    @cached_property
    def reals(self) -> list[torch.Tensor]:
        """The tensors as kernels see them."""
        if not self.is_complex:
            return self.tensors
        return [torch.view_as_real(t) if t.is_complex() else t for t in self.tensors]

    @cached_property
    def addresses(self) -> Ints:
        return np.fromiter(map(torch.Tensor.data_ptr, self.tensors), np.int64, len(self.tensors))

    @cached_property
    def ties(self) -> dict[str, str]:
        """From each further name of a view to its first. Empty views are never tied."""
        _, place, sharers = np.unique(self.addresses, return_inverse=True, return_counts=True)
        rows = [*np.flatnonzero(sharers[place] > 1).tolist(), *self.computed]
        suspects = {self.names[row] for row in rows}
        places: dict[str, list[Hashable]] = defaultdict(list)
        for row, name in enumerate(self.names if suspects else ()):
            if name in suspects and (t := self.tensors[row]).numel():
                memory = self.computed.get(row) or (t.device, t.data_ptr(), t.stride(), t.dtype)
                box = t.shape, self.offsets[row], self.shapes[row], self.dtypes[row]
                places[name].append((memory, box))
        first: dict[Hashable, str] = {}
        ties = {name: first.setdefault(tuple(boxes), name) for name, boxes in places.items()}
        return {name: primary for name, primary in ties.items() if name != primary}

    def description(self) -> list[list[Any]]:
        """The columns that no move may change, the names first. It holds no tensor."""
        ties = list(map(self.ties.get, self.names))
        return [self.names, self.shapes, self.offsets, self.box_shapes, self.dtypes, ties]

    def catalog(self) -> tuple[Catalog, Ints]:
        """The logical tensors, and which of them each shard is a box of."""
        names, tensor = numbered(self.names)
        shapes, dtypes = self.shapes, self.dtypes
        if len(names) < len(self.names):
            entries = dict(zip(self.names, zip(shapes, dtypes, strict=True), strict=True))
            for name, shape, dtype in zip(self.names, shapes, dtypes, strict=True):
                if entries[name] != (shape, dtype):
                    heading = "boxes of one tensor differ in shape or dtype"
                    raise UsageError(listing(heading, [name]))
            shapes, dtypes = map(list, zip(*entries.values(), strict=True))
        spelled = {dtype: dtype_name(dtype) for dtype in set(dtypes)}
        primaries = list(range(len(names)))
        if self.ties:
            index = dict(zip(names, primaries, strict=True))
            for name, primary in self.ties.items():
                primaries[index[name]] = index[primary]
        spellings = tuple(map(spelled.__getitem__, dtypes))
        return Catalog(tuple(names), tuple(shapes), spellings, tuple(primaries)), tensor

    def table(self, column: list[tuple[int, ...]], fill: int, pair: int, width: int) -> Ints:
        """A column of indices as kernels see it: a complex shard's row ends with `pair`."""
        if self.is_complex:
            rows = zip(column, self.dtypes, strict=True)
            column = [(*row, pair) if dtype.is_complex else row for row, dtype in rows]
        return padded(column, fill, width)


def _of_whole(whole: Mapping[str, torch.Tensor], writable: bool) -> Inventory | None:
    """None if some tensor may have a fault, which `_of_shards` then names."""
    tensors = list(whole.values())
    kinds, kind = numbered(map(_KIND, tensors))
    for device, _, layout, is_nested, is_quantized in kinds:
        if device.type not in ("cpu", "cuda") or layout != torch.strided:
            return None
        if is_nested or is_quantized:
            return None
    if any(map(torch.Tensor.is_conj, tensors)) or any(map(torch.Tensor.is_neg, tensors)):
        return None
    sizes, size = numbered(map(attrgetter("shape"), tensors))
    if max(map(len, sizes)) >= MAX_DIMS:
        return None
    if writable and any(map(overlaps_itself, filterfalse(torch.Tensor.is_contiguous, tensors))):
        return None

    def column(values: list[Any], numbers: Ints) -> list[Any]:
        return list(map(values.__getitem__, numbers.tolist()))

    inventory = Inventory(
        list(whole),
        tensors,
        column([tuple(shape) for shape in sizes], size),
        column([(0,) * len(shape) for shape in sizes], size),
        column([(0,) * len(shape) if 0 in shape else tuple(shape) for shape in sizes], size),
        column([dtype for _, dtype, *_ in kinds], kind),
        column([device for device, *_ in kinds], kind),
    )
    # A storage that has been freed starts at address 0.
    widths = np.array([dtype.itemsize for _, dtype, *_ in kinds])[kind]
    skipped = np.fromiter(map(torch.Tensor.storage_offset, tensors), np.int64) * widths
    is_empty = np.array([0 in shape for shape in sizes])[size]
    return inventory if (is_empty | (inventory.addresses > skipped)).all() else None


def _of_shards(shards: Sequence[Shard], writable: bool) -> Inventory:
    faults = [f"{s.name}: {fault}" for s in shards if (fault := _fault(s, writable))]
    if faults:
        raise UsageError(listing("these tensors cannot be synced", faults))
    return Inventory(
        [s.name for s in shards],
        [s.tensor for s in shards],
        [tuple(s.shape) for s in shards],
        [tuple(s.offset) for s in shards],
        [s.box_shape for s in shards],
        [s.dtype for s in shards],
        [s.tensor.device for s in shards],
        {row: s.compute for row, s in enumerate(shards) if s.compute is not None},
        [row for row, s in enumerate(shards) if s.extent is not None],
        [row for row, s in enumerate(shards) if s.tensor.dtype != s.dtype],
    )


def _fault(shard: Shard, writable: bool) -> str | None:
    tensor = shard.tensor
    if tensor.device.type not in ("cpu", "cuda"):
        return f"it is on {tensor.device}, not on a CPU or a CUDA device"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "it is not a plain strided tensor"
    if tensor.is_conj() or tensor.is_neg():
        return "it is a lazily conjugated or negated view"
    if tensor.ndim + tensor.is_complex() > MAX_DIMS:
        return f"it has more than {MAX_DIMS} dimensions"
    if shard.extent is not None and not writable:
        return "only a subscriber's tensors may be folded"
    if not len(shard.box_shape) == len(shard.shape) == len(shard.offset) or any(
        not 0 <= start <= size - extent
        for start, extent, size in zip(shard.offset, shard.box_shape, shard.shape, strict=True)
        if tensor.numel()
    ):
        return f"a box of {list(tensor.shape)} at {list(shard.offset)} is outside {shard.shape}"
    if tensor.is_complex() != shard.dtype.is_complex:
        return f"{tensor.dtype} cannot be served as {shard.dtype}"
    if writable and (shard.compute is not None or tensor.dtype != shard.dtype):
        return "a cast or computed tensor cannot be written to (a PEFT model needs unmerged())"
    if not tensor.numel() or shard.compute is not None:
        return None
    if not tensor.untyped_storage().nbytes() or not tensor.data_ptr():
        return "its storage has been freed"
    if writable and not tensor.is_contiguous() and overlaps_itself(tensor):
        return "several of its elements share one address"
    return None
