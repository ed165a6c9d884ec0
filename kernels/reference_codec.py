"""One segment's digest and bodies, in plain NumPy: the specification of the format."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from sparsesync.kernels.format import (
    CLASSES,
    HEADER_BYTES,
    TILE_KEYS,
    TILE_WORDS,
    WORD_KEYS,
    Element,
    Sums,
)
from sparsesync.kernels.views import Ints

#: Bit patterns, as unsigned integers of the element's width.
Bits: TypeAlias = npt.NDArray[Any]


def sums_of(bits: Bits) -> Sums:
    data = bits.tobytes()
    words = np.frombuffer(data + bytes(-len(data) % (4 * TILE_WORDS)), "<u4")
    tiles = words.reshape(-1, TILE_WORDS).astype(np.uint64) @ WORD_KEYS.T.astype(np.uint64)
    sums: Sums = (tiles * TILE_KEYS.T[: len(tiles)]).sum(axis=0, dtype=np.uint64)
    return sums


def encode_plain(positions: Ints, values: Bits) -> bytes:
    return positions.astype("<u4").tobytes() + bytes(len(positions) % 2 * 4) + values.tobytes()


def decode_plain(body: bytes, base: Bits, count: int) -> tuple[Ints, Bits]:
    positions = np.frombuffer(body, "<u4", count).astype(np.int64)
    if (np.diff(positions, append=len(base)) <= 0).any():
        raise ValueError("positions do not ascend within the segment")
    return positions, np.frombuffer(body, base.dtype, count, (count + count % 2) * 4)


def encode_compact(base: Bits, positions: Ints, values: Bits, element: Element) -> bytes:
    exponents = _exponents(base, element)
    percentile = np.sort(exponents[positions])[len(positions) - 1 - len(positions) // 1000]
    low = max(int(percentile) + 2 - CLASSES, 0)
    classes = np.clip(exponents - low, 0, CLASSES - 1)
    steps = (_ordered(values, element) - _ordered(base[positions], element)).view(
        f"<i{element.width}"
    )

    words, fixed, gap_runs, size_runs, tails = [], [], [], [], []
    for c in range(CLASSES):
        chosen = classes[positions] == c
        if not chosen.any():
            words.append(0)
            continue
        ranks = np.searchsorted(np.flatnonzero(classes == c), positions[chosen])
        gaps = (np.diff(ranks, prepend=-1) - 1).tolist()
        # The largest k with 2**k at most the mean gap + 1/2 suits a geometric distribution.
        k = max(((2 * sum(gaps) + len(gaps)) // (2 * len(gaps))).bit_length() - 1, 0)
        moves = steps[chosen].tolist()
        fixed += [(g % 2**k | (m < 0) << k, k + 1) for g, m in zip(gaps, moves, strict=True)]
        gap_runs += [gap >> k for gap in gaps]
        sizes = [abs(move) - 1 for move in moves]
        mode = 0
        if any(sizes):
            lengths = np.array([size.bit_length() for size in sizes])
            costs = [np.where(lengths <= j, j + 1, 2 * lengths - j).sum() for j in range(63)]
            order = int(np.argmin(costs))
            mode = order + 1
            for size in sizes:
                run = max(size.bit_length() - order, 0)
                kept = order + max(run - 1, 0)
                size_runs.append(run)
                tails.append((size % 2**kept, kept))
        words.append(len(gaps) | k << 21 | mode << 26)

    unary = [(1 << run, run + 1) for run in gap_runs + size_runs]
    header = np.array([low, sum(bits for _, bits in unary), *words], "<u4")
    stream = [value >> i & 1 for value, bits in fixed + unary + tails for i in range(bits)]
    packed = np.packbits(np.array(stream, np.uint8), bitorder="little").tobytes()
    return header.tobytes() + packed + bytes(-len(packed) % 4)


def decode_compact(body: bytes, base: Bits, count: int, element: Element) -> tuple[Ints, Bits]:
    low, unary_bits, *words = np.frombuffer(body, "<u4", 2 + CLASSES).tolist()
    codes = [(word % 2**21, word >> 21 & 31, word >> 26) for word in words]
    stream = np.unpackbits(np.frombuffer(body, np.uint8, offset=HEADER_BYTES), bitorder="little")
    fixed_at, unary_at = 0, sum(n * (k + 1) for n, k, _ in codes)
    tail_at = unary_at + unary_bits
    if low >= 2048 or any(k > 20 for _, k, _ in codes) or sum(n for n, _, _ in codes) != count:
        raise ValueError("the header is out of range")
    ones = np.flatnonzero(stream[unary_at:tail_at])
    if tail_at > len(stream) or len(ones) != count + sum(n for n, _, mode in codes if mode):
        raise ValueError("the unary stream has the wrong length")
    runs = (np.diff(ones, prepend=-1) - 1).tolist()
    gap_runs, size_runs = iter(runs[:count]), iter(runs[count:])

    def read(at: int, bits: int) -> int:
        if at + bits > len(stream):
            raise ValueError("the body is too short")
        return sum(bit << i for i, bit in enumerate(stream[at : at + bits].tolist()))

    classes = np.clip(_exponents(base, element) - low, 0, CLASSES - 1)
    moves = {}
    for c, (n, k, mode) in enumerate(codes):
        members, rank = np.flatnonzero(classes == c), -1
        for _ in range(n):
            rank += 1 + (next(gap_runs) << k) + read(fixed_at, k)
            if rank >= len(members):
                raise ValueError("a rank is beyond its class")
            size = 0
            if mode:
                run = next(size_runs)
                kept = mode - 1 + max(run - 1, 0)
                if mode - 1 + run >= 8 * element.width:
                    raise ValueError("a step is wider than the element")
                size = read(tail_at, kept) | (run > 0) << kept
                tail_at += kept
            move = -size - 1 if read(fixed_at + k, 1) else size + 1
            moves[int(members[rank])] = move % 256**element.width
            fixed_at += k + 1

    positions = np.array(sorted(moves), np.int64)
    steps = np.array([moves[p] for p in positions.tolist()], base.dtype)
    return positions, _ordered(_ordered(base[positions], element) + steps, element)


def _exponents(bits: Bits, element: Element) -> Ints:
    return (bits >> element.exponent_shift).astype(np.int64) & (1 << element.exponent_bits) - 1


def _ordered(bits: Bits, element: Element) -> Bits:
    """Floats as integers in numeric order, with -0 just below +0. It is its own inverse."""
    if not element.exponent_bits:
        return bits
    top = 8 * element.width - 1
    ordered: Bits = bits ^ (bits >> top) * bits.dtype.type((1 << top) - 1)
    return ordered
