"""Which publisher rank sends which boxes. Pure functions, with the same result on every rank."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparsesync.control.errors import MismatchError, listing
from sparsesync.engine.layout.boxes import Boxes, Catalog, stream_order
from sparsesync.kernels.format import Digests, mix
from sparsesync.kernels.views import Ints, Mask, starts_of

#: A replicated box is split among its holders only into parts of at least this many elements.
MIN_SHARE = 1 << 16


@dataclass(frozen=True)
class Declaration:
    """What one rank holds, in terms of its own catalog."""

    catalog: Catalog
    boxes: bytes


@dataclass(frozen=True)
class Description:
    """What a subscriber needs to know of a run in order to plan."""

    catalog: Catalog
    owned: tuple[bytes, ...]
    segment_bytes: int


def fingerprint(description: bytes, rank: int) -> bytes:
    """Names what segment numbers mean on the links to one rank, given the packed description.

    A digest says nothing of where a segment lies, and a run can come back described otherwise: a
    relay may cut it anew. So a link opens only between ends that have the same fingerprint.
    """
    return hashlib.blake2b(description, digest_size=16, salt=rank.to_bytes(8, "little")).digest()


@dataclass(frozen=True, eq=False)
class OwnedBoxes:
    """One rank's part."""

    #: In the order in which the snapshot holds them.
    owned: Boxes
    #: For each owned box, the row of the declared box that it is a part of.
    rows: Ints
    #: The declared rows that other ranks hold too, by the set of holders, each in one order.
    replicas: list[Ints]


def divide(declarations: Sequence[Declaration]) -> tuple[Catalog, list[OwnedBoxes]]:
    held = [Boxes.from_bytes(d.boxes, d.catalog) for d in declarations]
    catalog, renumbered = _merge([d.catalog for d in declarations], held)
    held = [boxes.widened(catalog.width) for boxes in held]
    primaries = np.array(catalog.primaries, np.int64)

    tensor = np.concatenate([new[b.tensor] for new, b in zip(renumbered, held, strict=True)])
    boxes = Boxes(
        primaries[tensor],
        np.concatenate([b.group for b in held]),
        np.concatenate([b.offset for b in held]),
        np.concatenate([b.extent for b in held]),
    )
    rank = np.repeat(np.arange(len(held)), [len(b) for b in held])
    row = np.concatenate([np.arange(len(b)) for b in held])

    # Sorted, equal boxes lie together in the order of their ranks; each rank's counts once.
    keys = _fingerprints(boxes)
    order = np.lexsort((rank, keys))
    order = order[boxes.volumes[order] > 0]
    order = order[_firsts(keys[order]) | _firsts(rank[order])]
    boxes, rank, row, firsts = boxes[order], rank[order], row[order], _firsts(keys[order])
    _check_cover(catalog, boxes[firsts])

    which = np.cumsum(firsts) - 1
    holders = np.bincount(which)
    place = np.arange(len(which)) - starts_of(holders)[which]
    parts = _parts(boxes, which, place, holders[which])
    circles = _circles(rank, which)

    # A tied tensor has a group, and so segments, to itself: an untied subscriber can then lay one
    # copy of them over each of its tensors.
    tied = np.bincount(primaries, minlength=len(primaries))[parts.tensor] > 1
    group = np.where(tied, (parts.tensor + 1) << 27, 0) + parts.group
    parts = Boxes(parts.tensor, group, parts.offset, parts.extent)

    shares = []
    by_rank = np.lexsort((*boxes.offset.T[::-1], boxes.tensor, rank))
    for mine in np.split(by_rank, np.cumsum(np.bincount(rank, minlength=len(held)))[:-1]):
        shared = mine[holders[which[mine]] > 1]
        replicas = [row[shared[circles[shared] == c]] for c in np.unique(circles[shared])]
        mine = mine[parts[mine].volumes > 0]
        mine = mine[stream_order(group[mine], parts[mine].volumes)]
        shares.append(OwnedBoxes(parts[mine], row[mine], replicas))
    return catalog, shares


def _merge(catalogs: list[Catalog], held: list[Boxes]) -> tuple[Catalog, list[Ints]]:
    """One catalog, and each rank's tensors' numbers in it."""
    index: dict[str, int] = {}
    entries: list[tuple[tuple[int, ...], str]] = []
    known: dict[Catalog, Ints] = {}
    renumbered, faults = [], []
    for rank, catalog in enumerate(catalogs):
        if (numbers := known.get(catalog)) is None:
            for name, *entry in zip(catalog.names, catalog.shapes, catalog.dtypes, strict=True):
                if index.setdefault(name, len(index)) == len(entries):
                    entries.append((entry[0], entry[1]))  # type: ignore[arg-type]
                elif list(entries[index[name]]) != entry:
                    faults.append(f"{name}: {entry} on rank {rank}, not {entries[index[name]]}")
            numbers = known[catalog] = np.array([index[n] for n in catalog.names], np.int64)
        renumbered.append(numbers)
    if faults:
        raise MismatchError(listing("the publisher's ranks describe tensors differently", faults))

    # A tie holds if every rank that has elements of the tensor sees it.
    low, high = np.full(len(index), len(index)), np.full(len(index), -1)
    for catalog, boxes, numbers in zip(catalogs, held, renumbered, strict=True):
        present = boxes.tensor[boxes.volumes > 0]
        claims = numbers[np.array(catalog.primaries, np.int64)[present]]
        np.minimum.at(low, numbers[present], claims)
        np.maximum.at(high, numbers[present], claims)
    own = np.arange(len(index))
    primaries = np.where(low == high, low, own)
    primaries = np.where(primaries[primaries] == primaries, primaries, own)
    shapes, dtypes = (tuple(s for s, _ in entries), tuple(d for _, d in entries))
    return Catalog(tuple(index), shapes, dtypes, tuple(primaries.tolist())), renumbered


def _firsts(values: Ints | Digests) -> Mask:
    firsts = np.ones(len(values), bool)
    firsts[1:] = values[1:] != values[:-1]
    return firsts


def _scramble(values: Ints, salt: int) -> Digests:
    return mix(mix(values.astype(np.uint64)) + np.uint64(salt + 1))


def _fingerprints(boxes: Boxes) -> Digests:
    """Two different boxes that collide here leave a hole, which `_check_cover` finds."""
    keys = _scramble(boxes.tensor, 0)
    for column in (*boxes.offset.T, *boxes.extent.T):
        keys = mix(keys + column.astype(np.uint64))
    return keys


def _check_cover(catalog: Catalog, boxes: Boxes) -> None:
    """Weigh elements at random, one factor an axis: only an exact tiling sums to the whole."""

    def weight(offset: Ints, extent: Ints) -> Digests:
        total = np.ones(len(offset), np.uint64)
        for axis, (start, size) in enumerate(zip(offset.T, extent.T, strict=True)):
            total *= _scramble(start + size, axis) - _scramble(start, axis)
        return total

    covered = np.zeros(len(catalog.names), np.uint64)
    np.add.at(covered, boxes.tensor, weight(boxes.offset, boxes.extent))
    wrong = covered != weight(np.zeros_like(catalog.extents), catalog.extents)
    if names := [catalog.names[i] for i in np.flatnonzero(wrong) if catalog.primaries[i] == i]:
        heading = "the publisher's shards overlap or leave gaps in these tensors (is group= set?)"
        raise MismatchError(listing(heading, names))


def _parts(boxes: Boxes, which: Ints, place: Ints, holders: Ints) -> Boxes:
    """Each holder's part of its box: a slice of a large one; all or none of a small one."""
    rows = np.arange(len(boxes))
    axis = np.argmax(boxes.extent >= np.maximum(holders, 2)[:, None], axis=1)
    size = boxes.extent[rows, axis]
    split = (size >= holders) & (boxes.volumes >= holders * MIN_SHARE)
    start = np.where(split, size * place // holders, 0)
    end = np.where(split, size * (place + 1) // holders, size * (which % holders == place))
    offset, extent = boxes.offset.copy(), boxes.extent.copy()
    offset[rows, axis] += start
    extent[rows, axis] = end - start
    return Boxes(boxes.tensor, boxes.group, offset, extent)


def _circles(rank: Ints, which: Ints) -> Digests:
    """A label for each box, equal for boxes that the same ranks hold."""
    labels = np.zeros(len(which), np.uint64)
    np.add.at(labels, which, _scramble(rank, 0))
    return labels[which]
