"""Views: where the elements of a batch of segments live in memory.

A segment is a sequence of elements of one dtype. It is made of spans, and a span is a range of
the row-major order of one strided box. Kernels see only these tables of addresses, so a batch
costs one call however many tensors it covers. Whoever builds a table keeps its memory alive.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch

Ints: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]
Table: TypeAlias = npt.NDArray[np.void]
K = TypeVar("K", bound=Hashable)

MAX_DIMS = 8

#: Dtypes that `copy` and `compare` convert between; a code is an index, and 0 means "no cast".
CASTS: tuple[torch.dtype | None, ...] = (None, torch.float32, torch.float16, torch.bfloat16)

SPAN = np.dtype(
    [
        ("address", "<i8"),  # of the box's first element
        ("first", "<i8"),  # the row-major index in the box at which the span starts
        ("count", "<i8"),  # at least 1
        ("position", "<i8"),  # where the span starts in its segment
        ("cast", "<i8"),  # the dtype in memory, as an index of CASTS, if it is not the segment's
        ("ndim", "<i8"),  # at least 1; a contiguous box has ndim 1 and stride 1
        ("shape", "<i8", MAX_DIMS),  # the first `ndim` entries count
        ("strides", "<i8", MAX_DIMS),  # in elements of the dtype in memory
    ]
)

SEGMENT = np.dtype([("span", "<i8"), ("spans", "<i8"), ("length", "<i8")])


@dataclass(frozen=True, eq=False)
class Views:
    """Segments of one dtype, none of them empty."""

    dtype: torch.dtype
    spans: Table
    segments: Table
    #: Shared by every selection of one span table: a backend keeps its device copy here.
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, which: slice | npt.NDArray[Any]) -> Views:
        if isinstance(which, slice):
            segments = np.ascontiguousarray(self.segments[which])
        else:  # For a structured array, `take` is many times quicker than an index.
            segments = self.segments.take(np.arange(len(self))[which])
        return Views(self.dtype, self.spans, segments, self.cache)

    @property
    def lengths(self) -> Ints:
        return self.segments["length"]

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum()) * self.dtype.itemsize


def starts_of(sizes: Ints) -> Ints:
    """Where each item starts when items of these sizes lie end to end."""
    starts: Ints = np.cumsum(sizes, dtype=np.int64) - sizes
    return starts


def boxes_at(addresses: Ints, shapes: Ints, strides: Ints, casts: Ints | int = 0) -> Table:
    """One span per strided box (a row of each array), with dimensions merged where they can be."""
    spans = np.zeros(len(addresses), SPAN)
    spans["address"], spans["cast"], spans["count"] = addresses, casts, shapes.prod(axis=1)
    shape, stride = spans["shape"], spans["strides"]
    shape[:, 0] = stride[:, 0] = 1
    rows, last = np.arange(len(spans)), np.full(len(spans), -1)
    for extent, step in zip(shapes.T, strides.T, strict=True):
        real = extent != 1
        merge = real & (last >= 0) & (stride[rows, last] == extent * step)
        last += real & ~merge
        at = rows[real], last[real]
        shape[at] = np.where(merge[real], shape[at], 1) * extent[real]
        stride[at] = step[real]
    spans["ndim"] = np.maximum(last + 1, 1)
    return spans


def cut(volumes: Ints, length: int) -> tuple[Ints, Ints, Ints, Table]:
    """Lay boxes end to end and cut them into segments of `length` elements.

    Returns each span's box, its first index in that box and its count, and the segment table.
    """
    starts, total = starts_of(volumes), int(volumes.sum())
    cuts = np.arange(0, total, length, dtype=np.int64)
    edges = np.sort(np.concatenate([starts[volumes > 0], cuts]), kind="stable")
    edges = edges[np.diff(edges, prepend=-1) > 0]
    box = np.searchsorted(starts, edges, side="right") - 1
    segments = np.zeros(len(cuts), SEGMENT)
    segments["span"] = np.searchsorted(edges, cuts)
    segments["spans"] = np.diff(segments["span"], append=len(edges))
    segments["length"] = np.diff(cuts, append=total)
    return box, edges - starts[box], np.diff(edges, append=total), segments


def segmented(dtype: torch.dtype, boxes: Table, length: int) -> Views:
    """Whole boxes, laid end to end and cut every `length` elements."""
    box, first, count, segments = cut(boxes["count"], length)
    spans = boxes[box]
    spans["first"], spans["count"], spans["position"] = first, count, starts_of(count) % length
    return Views(dtype, spans, segments)


def flat(dtype: torch.dtype, addresses: Ints, lengths: Ints) -> Views:
    """One contiguous segment at each address."""
    spans = np.zeros(len(lengths), SPAN)
    spans["address"], spans["count"], spans["ndim"] = addresses, lengths, 1
    spans["shape"][:, 0], spans["strides"][:, 0] = lengths, 1
    segments = np.ones(len(lengths), SEGMENT)
    segments["span"], segments["length"] = np.arange(len(lengths)), lengths
    return Views(dtype, spans, segments)


def numbered(items: Iterable[K]) -> tuple[list[K], Ints]:
    """The distinct items, in the order in which they first come, and each item's place in those.

    Repeats are not kept: tens of thousands of live tuples would set off the garbage collector,
    which stops every thread for a tenth of a second.
    """
    places: dict[K, int] = defaultdict(itertools.count().__next__)
    numbers = np.fromiter(map(places.__getitem__, items), np.int64)
    return list(places), numbers


def padded(rows: Iterable[Sequence[int]], fill: int, width: int | None = None) -> Ints:
    """Rows of unequal length as one array, filled on the left."""
    distinct, places = numbered(map(tuple, rows))
    if width is None:
        width = max(map(len, distinct), default=1) or 1
    pad = (fill,) * width
    table = np.array([(*pad[len(row) :], *row) for row in distinct], np.int64)
    return table.reshape(-1, width).take(places, axis=0)


def of_tensors(tensors: Sequence[torch.Tensor], dtype: torch.dtype, length: int) -> Views:
    """Whole tensors, read as `dtype`, laid end to end and cut every `length` elements."""
    boxes = boxes_at(
        np.array([t.data_ptr() for t in tensors], np.int64),
        padded([t.shape for t in tensors], 1),
        padded([t.stride() for t in tensors], 0),
        np.array([0 if t.dtype == dtype else CASTS.index(t.dtype) for t in tensors], np.int64),
    )
    return segmented(dtype, boxes, length)
