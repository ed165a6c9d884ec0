"""Fits a subscriber rank's tensors to a run's, or lists why they do not fit."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from sparsesync.control.errors import MismatchError, listing
from sparsesync.engine.layout.boxes import Boxes, Catalog
from sparsesync.engine.memory.live import Live
from sparsesync.kernels.views import Ints, Mask


@dataclass(frozen=True, eq=False)
class Match:
    #: In terms of the run's catalog.
    boxes: Boxes
    #: For each box, its shard.
    rows: Ints
    #: Boxes that are tied here to one that the publisher holds apart. They are never written:
    #: once the other has been, they must equal the publisher's too.
    verify_only: Mask


def match(catalog: Catalog, live: Live, group_names: Collection[str]) -> Match:
    ours = live.catalog
    if lines := catalog.differences(ours, "the publisher's model", group_names):
        raise MismatchError(listing("the subscriber's tensors do not match", lines))

    found = np.fromiter(map(catalog.index.get, ours.names, itertools.repeat(-1)), np.int64)
    targets = np.array([*catalog.primaries, -1], np.int64)[found]
    storages = np.array(ours.primaries, np.int64)
    # Where several names pair one storage of ours with one of theirs, the first will do.
    pairs = _firsts(np.flatnonzero(found >= 0), storages * len(catalog.names) + targets)
    needed = np.zeros(len(targets), bool)
    needed[pairs] = True

    # A role is 0 for a tensor's first copy, k for its k-th further one, and -1 for a check.
    roles = np.full(len(targets), -1)
    fed = _firsts(pairs, storages)
    fed = fed[np.argsort(targets[fed], kind="stable")]
    roles[fed] = np.arange(len(fed)) - np.searchsorted(targets[fed], targets[fed])

    rows = np.flatnonzero(needed[live.boxes.tensor] & (live.boxes.volumes > 0))
    boxes = live.boxes[rows].widened(catalog.width)
    role = roles[boxes.tensor]
    tensor = targets[boxes.tensor]
    # One order and one numbering, so that equal layouts are equal bytes and share an encoding.
    order = np.lexsort((*boxes.offset.T[::-1], role, tensor))
    group = ((role + 1) << 16) + boxes.group
    boxes = Boxes(tensor, group, boxes.offset, boxes.extent)
    return Match(boxes[order], rows[order], role[order] < 0)


def _firsts(rows: Ints, keys: Ints) -> Ints:
    """Those of these ascending rows whose key no earlier one has."""
    return rows[np.sort(np.unique(keys[rows], return_index=True)[1])]
