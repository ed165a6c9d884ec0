"""Arithmetic on strided copies: which elements of a checkpoint tensor end up where.

Everything here is exact or raises `Irregular`, and the caller then falls back to a mirror.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparsesync.kernels.views import MAX_DIMS

#: One copy may turn into this many boxes. A finer interleaving is cheaper to mirror.
MOST_BOXES = 256


class Irregular(Exception):
    """The elements in question are not a strided block."""


class Axis(NamedTuple):
    size: int
    source: int
    target: int


@dataclass(frozen=True, slots=True)
class Pairing:
    """Pairs elements of two flat arrays: an offset in each, and per axis a stride in each.

    It is never empty. Build it with `pairing`, which keeps the axes in their simplest form.
    """

    axes: tuple[Axis, ...]
    source: int
    target: int
    source_end: int
    target_end: int

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def reversed(self) -> Pairing:
        return pairing(((a.size, a.target, a.source) for a in self.axes), self.target, self.source)

    def in_elements(self, itemsize: int) -> Pairing:
        """From a pairing of bytes, that of the elements which they make up, if none is torn."""
        if itemsize == 1:
            return self
        if not self.axes:
            raise Irregular
        inner, *outer = self.axes
        strides = [stride for axis in outer for stride in (axis.source, axis.target)]
        is_aligned = not any(n % itemsize for n in (inner.size, self.source, self.target, *strides))
        if (inner.source, inner.target) != (1, 1) or not is_aligned:
            raise Irregular
        axes = [(a.size, a.source // itemsize, a.target // itemsize) for a in outer]
        axes.append((inner.size // itemsize, 1, 1))
        return pairing(axes, self.source // itemsize, self.target // itemsize)


@dataclass(frozen=True, slots=True)
class StridedBox:
    """A box of a logical tensor, and the strided view of the target array that holds it."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    #: The view's shape. It is `shape`, with each dimension that is shuffled split into several.
    folds: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(o, o + n) for o, n in zip(self.offset, self.shape, strict=True))

    def meets(self, other: StridedBox) -> bool:
        sides = zip(self.offset, self.shape, other.offset, other.shape, strict=True)
        return all(a < b + m and b < a + n for a, n, b, m in sides)


def pairing(axes: Iterable[tuple[int, int, int]], source: int, target: int) -> Pairing:
    """Drops axes of size 1, and merges neighbours that are contiguous on both sides."""
    merged: list[Axis] = []
    for axis in sorted((Axis(*a) for a in axes if a[0] != 1), key=lambda a: a.source):
        inner = merged[-1] if merged else None
        if inner and axis[1:] == (inner.size * inner.source, inner.size * inner.target):
            merged[-1] = inner._replace(size=inner.size * axis.size)
        else:
            merged.append(axis)
    source_end = source + 1 + sum((a.size - 1) * a.source for a in merged)
    target_end = target + 1 + sum((a.size - 1) * a.target for a in merged)
    return Pairing(tuple(merged), source, target, source_end, target_end)


def compose(first: Pairing, second: Pairing) -> Pairing | None:
    """Follow `first`, then `second`. None if `second` reads nothing that `first` wrote."""
    if first.target_end <= second.source or second.source_end <= first.target:
        return None
    back = first.reversed()  # Now both have the shared array as their source.
    if _is_run_around(back, second):
        return _along(back, second)
    if _is_run_around(second, back):
        return _along(second, back).reversed()

    # Read positions in the shared array as numbers with one digit per distinct stride. Each
    # pairing is then a range of every digit, and so is their intersection.
    places = sorted({1, *(a.source for a in back.axes + second.axes)})
    if places[0] == 0 or any(high % low for low, high in itertools.pairwise(places)):
        raise Irregular
    axes, source, target = [], back.target, second.target
    for ours, theirs in zip(_digits(back, places), _digits(second, places), strict=True):
        low = max(ours.start, theirs.start)
        high = min(ours.start + ours.size, theirs.start + theirs.size)
        if high <= low:
            return None
        axes.append((high - low, ours.stride, theirs.stride))
        source += (low - ours.start) * ours.stride
        target += (low - theirs.start) * theirs.stride
    return pairing(axes, source, target)


def compose_in_parts(first: Pairing, second: Pairing) -> list[Pairing]:
    """Like `compose`, but cuts `first` where it ends inside a tile of `second`, as padding does."""
    try:
        joined = compose(first, second)
    except Irregular:
        for axis, tiling in itertools.product(first.axes, second.axes):
            tile = tiling.source // axis.target if axis.target else 0
            if 1 < tile < axis.size and axis.size % tile:
                halves = _cut(first, axis, axis.size // tile * tile)
                return [part for half in halves for part in compose_in_parts(half, second)]
        raise
    return [] if joined is None else [joined]


def _cut(pairs: Pairing, axis: Axis, at: int) -> tuple[Pairing, Pairing]:
    others = list(pairs.axes)
    others.remove(axis)
    head, tail = axis._replace(size=at), axis._replace(size=axis.size - at)
    source, target = pairs.source + at * axis.source, pairs.target + at * axis.target
    return pairing([*others, head], pairs.source, pairs.target), pairing(
        [*others, tail], source, target
    )


def touches(written: Pairing, region: Pairing) -> bool:
    """Whether `region` may read something that `written` wrote."""
    try:
        return compose(written, region) is not None
    except Irregular:
        return True


def covers(region: Pairing, written: Pairing) -> bool:
    """Whether `region` is known to read all that `written` wrote."""
    try:
        common = compose(written, region)
    except Irregular:
        return False
    return common is not None and common.count == written.count


def _is_run_around(run: Pairing, other: Pairing) -> bool:
    is_run = len(run.axes) == 1 and run.axes[0].source == 1
    return is_run and run.source <= other.source and other.source_end <= run.source_end


def _along(run: Pairing, other: Pairing) -> Pairing:
    """From the target of a gapless `run` to the target of `other`, which reads inside it."""
    step = run.axes[0].target
    axes = ((a.size, a.source * step, a.target) for a in other.axes)
    return pairing(axes, run.target + (other.source - run.source) * step, other.target)


class _Digit(NamedTuple):
    start: int
    size: int
    stride: int


def _digits(pairs: Pairing, places: Sequence[int]) -> list[_Digit]:
    bases = [high // low for low, high in itertools.pairwise(places)]
    starts = [pairs.source // place for place in places]
    digits = [_Digit(s % base, 1, 0) for s, base in zip(starts, bases, strict=False)]
    digits.append(_Digit(starts[-1], 1, 0))
    for size, place, stride in pairs.axes:
        level = places.index(place)
        while size > 1:
            start, taken, _ = digits[level]
            fits = level == len(bases) or start + size <= bases[level]
            part = size if fits else bases[level]
            if taken > 1 or size % part or not (fits or start == 0):
                raise Irregular
            digits[level] = _Digit(start, part, stride)
            size, stride, level = size // part, stride * part, level + 1
    return digits


def boxes(pairs: Pairing, shape: Sequence[int]) -> list[StridedBox]:
    """Cut a pairing whose source is a contiguous tensor of `shape` into boxes of that tensor."""
    places = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    corner = [pairs.source // place % n for place, n in zip(places, shape, strict=True)]
    reach = list(corner)
    sizes = [1] * len(shape)
    digits: list[list[tuple[int, int]]] = [[] for _ in shape]  # Size and stride, outermost first.
    repeats: list[list[tuple[int, int, int]]] = []  # Axes that skip elements make several boxes.
    for size, place, stride in pairs.axes:
        while size > 1:
            dim = next((d for d, p in enumerate(places) if p <= place and shape[d] > 1), None)
            if dim is None or place % places[dim]:
                raise Irregular
            step = place // places[dim]
            part = size
            if reach[dim] + (size - 1) * step >= shape[dim]:  # It wraps into the next dimension.
                part = shape[dim] // step
                if shape[dim] % step or size % part or part == 1:
                    raise Irregular
            reach[dim] += (part - 1) * step
            if reach[dim] >= shape[dim]:
                raise Irregular
            # One dimension is left for the two halves of a complex number.
            has_room = not digits[dim] or sum(len(d) or 1 for d in digits) < MAX_DIMS - 1
            if step == sizes[dim] and has_room:
                sizes[dim] *= part
                digits[dim].insert(0, (part, stride))
            elif part * math.prod(map(len, repeats)) > MOST_BOXES:
                raise Irregular
            else:
                repeats.append([(dim, i * step, i * stride) for i in range(part)])
            size, place, stride = size // part, place * part, stride * part

    view = [digit for dim in digits for digit in dim or [(1, 1)]]
    folds, strides = tuple(size for size, _ in view), tuple(stride for _, stride in view)
    found = []
    for moves in itertools.product(*repeats):
        offset = list(corner)
        for dim, distance, _ in moves:
            offset[dim] += distance
        start = pairs.target + sum(move[2] for move in moves)
        found.append(StridedBox(tuple(offset), tuple(sizes), folds, strides, start))
    return found


def hull(parts: Sequence[StridedBox]) -> StridedBox:
    """The smallest box around `parts`, laid out contiguously."""
    dims = range(len(parts[0].shape))
    offset = tuple(min(box.offset[d] for box in parts) for d in dims)
    shape = tuple(max(box.offset[d] + box.shape[d] for box in parts) - offset[d] for d in dims)
    return StridedBox(offset, shape, shape, tuple(math.prod(shape[d + 1 :]) for d in dims), 0)
