"""One quantized matrix as a rank holds it: its boxes, the blocks they touch, and their values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from sparsesync.bindings.models.described import ShardEntry
from sparsesync.bindings.models.formats.format import Format
from sparsesync.bindings.models.windows import Index

#: A box, as the indices that it has along each dimension.
Ranges = tuple[range, ...]

#: The dtypes that formats compute from, and integers as wide. Others are read as float32.
BITS = {torch.bfloat16: torch.int16, torch.float16: torch.int16, torch.float32: torch.int32}
#: Elements quantized at once.
_BAND = 1 << 20


@dataclass(frozen=True)
class MatrixBox:
    """A box of the matrix, after any transposition, and where to read it."""

    entry: ShardEntry
    box: Ranges


@dataclass(frozen=True)
class Matrix:
    name: str
    format: Format
    shape: Index
    dtype: torch.dtype
    #: A length for every dimension.
    block: Index
    parts: tuple[MatrixBox, ...]

    @staticmethod
    def of(entries: Sequence[ShardEntry], format: Format) -> Matrix:
        def turned(index: Index) -> Index:
            return (*index[:-2], index[-1], index[-2]) if format.is_transposed else index

        parts = []
        for entry in entries:
            sides = zip(turned(entry.fragment.offset), turned(entry.fragment.size), strict=True)
            parts.append(MatrixBox(entry, tuple(range(at, at + size) for at, size in sides)))
        first = entries[0]
        shape = turned(first.shape)
        tall, wide = format.block
        block = (*(1 for _ in shape[:-2]), tall or shape[-2] or 1, wide or shape[-1] or 1)
        dtype = first.dtype if first.dtype in BITS else torch.float32
        return Matrix(first.name, format, shape, dtype, block, tuple(parts))

    @property
    def held(self) -> list[MatrixBox]:
        return [part for part in self.parts if volume(part.box)]

    @property
    def is_partial(self) -> bool:
        """Whether this rank holds some of it, and not all."""
        return 0 < sum(volume(part.box) for part in self.parts) < math.prod(self.shape)

    @property
    def grid(self) -> Index:
        """The number of blocks along each dimension."""
        return tuple(-(-whole // side) for whole, side in zip(self.shape, self.block, strict=True))

    def touched(self, part: MatrixBox) -> Ranges:
        """The blocks in which the box has an element."""
        sides = zip(part.box, self.block, strict=True)
        return tuple(range(along.start // side, -(-along.stop // side)) for along, side in sides)

    def owned(self, part: MatrixBox) -> Ranges:
        """The blocks whose first element is in the box."""
        return tuple(map(starts_in, part.box, self.block))

    def cut_blocks(self, dim: int) -> set[int]:
        """The rows or columns of blocks inside which a box of this rank starts or ends."""
        side = self.block[dim]
        return {edge // side for edge in self._edges(dim) if edge % side}

    def seams(self) -> set[int]:
        """The columns that share their byte with the one before, which is in another box."""
        return {edge for edge in self._edges(-1) if edge % 2} if self.format.is_packed else set()

    def has_whole_blocks(self) -> bool:
        """Whether this rank's boxes fill every block that they touch."""
        for part in self.held:
            sides = zip(self.touched(part), self.block, self.shape, strict=True)
            around = tuple(range(b.start * side, min(b.stop * side, n)) for b, side, n in sides)
            if around != part.box:
                held = sum(volume(common(around, other.box)) for other in self.parts)
                if held < volume(around):
                    return False
        return True

    def peaks(self, part: MatrixBox, weights: torch.Tensor) -> torch.Tensor:
        """The box's largest magnitude in each block that it touches."""
        peaks = weights.new_empty([len(along) for along in self.touched(part)])
        # Magnitudes order as their bits do, and as integers a NaN wins on every backend.
        bits = peaks.view(BITS[peaks.dtype])
        for band in self._bands(part.box, weights):
            bits[band.blocks] = band.tiles.abs().view(bits.dtype).amax(dim=(1, 3))
        return peaks

    def values(
        self,
        box: Ranges,
        weights: torch.Tensor,
        scales: torch.Tensor,
        overall: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """The stored values of a box, given the scales of the blocks that it touches."""
        width = len(box[-1]) // 2 if self.format.is_packed else len(box[-1])
        stored = weights.new_empty((*weights.shape[:-1], width), dtype=dtype)
        for band in self._bands(box, weights):
            tiles = self.format.values(band.tiles, scales[band.blocks][:, None, :, None], overall)
            values = tiles.flatten(2).flatten(0, 1)[band.inside]
            if self.format.is_packed:
                values = values[:, ::2] | values[:, 1::2] << 4
            stored[band.rows] = values
        return stored

    def _edges(self, dim: int) -> set[int]:
        edges = {edge for part in self.held for edge in (part.box[dim].start, part.box[dim].stop)}
        return edges - {self.shape[dim]}

    def _bands(self, box: Ranges, weights: torch.Tensor) -> Iterator[_Band]:
        (tall, above, down), (wide, left, across) = map(_tiling, box[-2:], self.block[-2:])
        height, width = weights.shape[-2:]
        step = max(1, _BAND // (tall * wide * across))
        stack = itertools.product(*map(range, weights.shape[:-2]))
        for layer, first in itertools.product(stack, range(0, down, step)):
            last = min(first + step, down)
            top = first * tall - above
            rows = slice(max(top, 0), min(last * tall - above, height))
            inside = slice(rows.start - top, rows.stop - top), slice(left, left + width)
            where: tuple[int | slice, ...] = (*layer, rows)
            padded = weights[where]
            if padded.shape != ((last - first) * tall, across * wide):
                padded = weights.new_zeros(((last - first) * tall, across * wide))
                padded[inside] = weights[where]
            tiles = padded.contiguous().view(last - first, tall, across, wide)
            yield _Band((*layer, slice(first, last)), where, tiles, inside)


@dataclass(frozen=True)
class _Band:
    """A few rows of blocks of a box."""

    #: Where it is among the box's blocks, and among its elements.
    blocks: tuple[int | slice, ...]
    rows: tuple[int | slice, ...]
    #: The weights, padded with zeros, as (row of blocks, row, column of blocks, column).
    tiles: torch.Tensor
    #: The rows and columns that are not padding.
    inside: tuple[slice, slice]


def _tiling(along: range, side: int) -> tuple[int, int, int]:
    """A tile's length, the padding before the box, and the number of tiles."""
    count = -(-along.stop // side) - along.start // side
    return (len(along), 0, 1) if count == 1 else (side, along.start % side, count)


def starts_in(along: range, side: int) -> range:
    """Of the runs of `side` indices that tile a dimension, those that start in `along`."""
    return range(-(-along.start // side), -(-along.stop // side))


def volume(box: Ranges) -> int:
    return math.prod(map(len, box))


def common(ours: Ranges, theirs: Ranges) -> Ranges:
    sides = zip(ours, theirs, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides)


def within(inner: Ranges, outer: Ranges) -> tuple[slice, ...]:
    """Where the box `inner` is in a tensor that holds the box `outer`."""
    sides = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in sides)
