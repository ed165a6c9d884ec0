"""What a subscriber's segments were before its last few commits, and will be after the next.

The problem. A trainer that restarts from a checkpoint has none of the versions since, so it cannot
code a delta from what an engine holds. But a commit trades values with the weights, and so leaves
its own undo behind. The trail keeps the latest undos, up to a cap, at no cost in copies.

A change says of each segment which digest it leads from (`start`) and to (`end`). So the way back
is found by digest alone: from the live digest, take the newest change that starts there, and so on.
Say a segment went A, B, C. The trail has C to B and B to A. After an outside write makes it X, no
change starts at X, and it has no past. Nothing here needs to be told of runs, drift or rollbacks.

- The weights are only read. Changes are laid over a copy in scratch memory.
- What is recalled is checked against the digest that was asked for, and forgotten if it differs.
- It belongs to the worker's thread. On a GPU, `staging_memory.py` moves old changes to the host.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch

from sparsesync.engine import settings
from sparsesync.engine.codec.change import Change, Dense, Sparse
from sparsesync.engine.memory.region import Region, packed
from sparsesync.kernels.format import MAX_SEGMENT_BYTES, Digests
from sparsesync.kernels.interface import Changes, Kernels
from sparsesync.kernels.views import Ints, Mask, Views, of_tensors

MAX_STEPS = 64


@dataclass(eq=False)
class _TrailStep:
    label: Hashable
    changes: dict[Region, list[Change]] = field(default_factory=lambda: defaultdict(list))
    nbytes: int = 0


@dataclass(frozen=True)
class RewoundSegments:
    """Segments in scratch memory. Those not `reached` hold anything."""

    views: Views
    memory: torch.Tensor
    reached: Mask


class Trail:
    def __init__(self, cap_bytes: int | None) -> None:
        """Without a cap, it is the default for the weights."""
        self._cap_bytes = cap_bytes
        #: Oldest first.
        self._steps: deque[_TrailStep] = deque()
        #: For as long as their transfer keeps them.
        self._staged: WeakKeyDictionary[Change, None] = WeakKeyDictionary()

    @property
    def is_empty(self) -> bool:
        """Other threads may ask this."""
        return not self._steps

    def expect(self, changes: Iterable[Change]) -> None:
        """Know of changes that have been staged."""
        self._staged.update(dict.fromkeys(changes))

    def add(self, label: Hashable, changes: Sequence[Change]) -> None:
        """Keep changes that have just been written. Calls with one label make one step."""
        if not changes:
            return
        if self._cap_bytes is None:
            self._cap_bytes = settings.default_reserve(changes[0].region.live.nbytes)
        if not self._steps or self._steps[-1].label != label:
            self._steps.append(_TrailStep(label))
        step = self._steps[-1]
        for change in changes:
            self._staged.pop(change, None)
            step.changes[change.region].append(change)
            step.nbytes += change.nbytes
        total = sum(step.nbytes for step in self._steps)
        while total > self._cap_bytes or len(self._steps) > MAX_STEPS:
            total -= self._steps.popleft().nbytes

    def drop(self, label: Hashable) -> None:
        """The newest step has been taken back."""
        if self._steps and self._steps[-1].label == label:
            self._steps.pop()

    def clear(self) -> None:
        self._steps.clear()

    def earlier(self, region: Region, segments: Ints, held: Digests) -> Digests:
        """What segments with the digests `held` were before: a row for each step, newest first."""
        digests, found = held.copy(), []
        for changes in self._back(region):
            before = digests.copy()
            for change, rows, places in _meetings(changes, segments, digests):
                digests[rows] = change.end[places]
            if (digests != before).any():
                found.append(digests.copy())
        return np.array(found, np.uint64).reshape(-1, len(segments))

    def later(self, region: Region, segments: Ints, held: Digests) -> Digests:
        """What they will be once the staged changes are committed."""
        digests = held.copy()
        for change, rows, places in _meetings(self._ahead(region), segments, held):
            digests[rows] = change.end[places]
        return digests

    def recall(
        self, kernels: Kernels, region: Region, segments: Ints, held: Digests, wanted: Digests
    ) -> RewoundSegments:
        """A copy of live segments, taken from the digests `held` to the earlier or later ones."""
        live = region.views[segments]
        memory = kernels.empty(live.nbytes)
        copy = packed(region.dtype, memory, live.lengths)
        kernels.copy(live, copy)
        digests = held.copy()
        for change, rows, places in _meetings(self._ahead(region), segments, digests):
            chosen = change.end[places] == wanted[rows]
            _lay(kernels, change, places[chosen], copy[rows[chosen]])
            digests[rows[chosen]] = wanted[rows[chosen]]
        for changes in self._back(region):
            for change, rows, places in _meetings(changes, segments, digests):
                chosen = digests[rows] != wanted[rows]
                _lay(kernels, change, places[chosen], copy[rows[chosen]])
                digests[rows[chosen]] = change.end[places[chosen]]
        reached = digests == wanted
        if (digests != held).any():
            wrong = (digests != held) & (kernels.digest(copy) != digests)
            self._forget(region, segments[wrong])
            reached &= ~wrong
        return RewoundSegments(copy, memory, reached)

    def _ahead(self, region: Region) -> list[Change]:
        return [change for change in self._staged if change.region is region]

    def _back(self, region: Region) -> Iterator[list[Change]]:
        """Each step's changes to the region, or to an earlier run's that was cut alike."""
        for step in reversed(self._steps):
            for other, changes in step.changes.items():
                if other.cutting == region.cutting:
                    yield changes[::-1]

    def _forget(self, region: Region, segments: Ints) -> None:
        for changes in self._back(region):
            for change in changes:
                lost = np.isin(change.segments, segments)
                change.end = np.where(lost, change.start, change.end)


def _meetings(
    changes: Iterable[Change], segments: Ints, digests: Digests
) -> Iterator[tuple[Change, Ints, Ints]]:
    """Each change that leads on from `digests`, as those are by then, with the rows of `segments`
    for which it does, and their places in the change."""
    first, last = int(segments[0]), int(segments[-1])
    for change in changes:
        if change.segments[0] <= last and change.segments[-1] >= first:
            _, rows, places = np.intersect1d(segments, change.segments, True, True)
            start = change.start[places]
            leads = (start == digests[rows]) & (start != change.end[places])
            if leads.any():
                yield change, rows[leads], places[leads]


def _lay(kernels: Kernels, change: Change, places: Ints, target: Views) -> None:
    if not len(places):
        return
    if isinstance(change, Dense):
        kernels.copy(change.values[places], target)
    else:
        kernels.swap(target, _spare(kernels, change, places))


def _spare(kernels: Kernels, change: Sparse, places: Ints) -> Changes:
    """These segments' lists with values of their own, since a swap overwrites those."""
    lists, width = change.changes[places], change.region.dtype.itemsize
    low, high = int(lists.starts.min()), int((lists.starts + lists.counts).max())
    kept = lists.values[low * width : high * width]
    values = kernels.empty(kept.nbytes)
    kernels.copy(*(of_tensors([one], torch.uint8, MAX_SEGMENT_BYTES) for one in (kept, values)))
    return Changes(lists.positions[low:high], values, lists.starts - low, lists.counts)
