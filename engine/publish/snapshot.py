"""Baselines: where the history reads the newest values of one group of the publisher's boxes."""

from __future__ import annotations

import contextlib
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from sparsesync.engine import settings
from sparsesync.engine.layout.boxes import contiguous_strides
from sparsesync.engine.memory.region import Region
from sparsesync.kernels.cuda.graphs import relaxed
from sparsesync.kernels.interface import Changes, Kernels
from sparsesync.kernels.views import Ints, Table, Views, boxes_at, flat, starts_of

#: A batch of at most this many elements is logged however much of it changes.
SMALL_BATCH = 1 << 18
_PORTABLE_AND_MAPPED = 3


class Gone(Exception):
    """The history no longer holds the version that was asked for."""


def read_bytes(region: Region, batch_bytes: int) -> int:
    """How much of a region to read at a time. Values that are computed take memory meanwhile."""
    is_computed = region.live.computed or region.live.unfused
    return min(batch_bytes, settings.TEMPORARY_BYTES) if is_computed else batch_bytes


class Baseline(ABC):
    """Boxes end to end in the serving dtype, cut into batches that each have a lock and a tick."""

    def __init__(self, region: Region, batch_bytes: int) -> None:
        # A batch is a whole number of reads, whether or not values are computed.
        segment_bytes = region.length * region.dtype.itemsize
        read = max(min(batch_bytes, settings.TEMPORARY_BYTES) // segment_bytes, 1) * segment_bytes
        self.region, self.batch_bytes = region, max(batch_bytes // read, 1) * read
        #: Where each box starts, in elements.
        self.starts = starts_of(region.extent.prod(axis=1))
        self.batches = list(region.batches(self.batch_bytes))
        self.batch_segments = self.batches[0].stop
        self.ticks = [0] * len(self.batches)
        self.locks = [threading.Lock() for _ in self.batches]
        #: The first segments of the stretches that mostly changed last time.
        self._crowded: set[int] = set()
        self._place(0)

    def spans(self, boxes: Ints, offset: Ints, extent: Ints) -> Table:
        """Parts of these boxes, given in logical coordinates."""
        region = self.region
        strides = contiguous_strides(region.extent[boxes])
        corners = self.starts[boxes] + ((offset - region.offset[boxes]) * strides).sum(axis=1)
        return boxes_at(self.address + corners * region.dtype.itemsize, extent, strides)

    @abstractmethod
    def advance(self, kernels: Kernels, batch: slice, new: Views, room: int) -> Changes:
        """Take live values of one batch as the newest, and return what they replace."""

    @contextlib.contextmanager
    def reading(self, batches: list[int]) -> Iterator[None]:
        """Keep these batches at their ticks, and their memory in place."""
        with self.holding(batches):
            yield

    @contextlib.contextmanager
    def holding(self, batches: list[int] | range) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for batch in batches:
                stack.enter_context(self.locks[batch])
            yield

    def compare(self, kernels: Kernels, batch: slice, old: Views, new: Views, room: int) -> Changes:
        """Make `old` equal to `new`, and return what that replaced.

        A segment that is not logged makes the version before it unavailable, so counters and
        norms, which change all over, are logged too. Only a large batch that mostly changed last
        time is not worth it: its list would be larger than a copy."""
        most = new.lengths // 2 if batch.start in self._crowded else new.lengths
        log = kernels.compare(old, new, advance=True, most=most, room=room)
        total = (len(new) - 1) * self.region.length + int(new.lengths[-1])
        if total > SMALL_BATCH and 2 * int(log.counts.sum()) > total:
            self._crowded.add(batch.start)
        else:
            self._crowded.discard(batch.start)
        return log

    def _place(self, address: int) -> None:
        dtype, lengths = self.region.dtype, self.region.lengths
        self.address = address
        self.views = flat(dtype, address + starts_of(lengths) * dtype.itemsize, lengths)


class Snapshot(Baseline):
    """A private copy."""

    def __init__(self, region: Region, batch_bytes: int, kernels: Kernels, pinned: bool) -> None:
        super().__init__(region, batch_bytes)
        if pinned and region.device.type == "cuda":
            self._memory = self._pinned(region.nbytes)
        else:
            self._memory = kernels.empty(region.nbytes)
        self._place(self._memory.data_ptr())
        for batch, views in region.read(kernels, read_bytes(region, batch_bytes)):
            kernels.copy(views, self.views[batch])

    def advance(self, kernels: Kernels, batch: slice, new: Views, room: int) -> Changes:
        return self.compare(kernels, batch, self.views[batch], new, room)

    def _pinned(self, nbytes: int) -> torch.Tensor:
        """Registered by hand, because torch rounds its pinned blocks up to a power of two."""
        memory, runtime = torch.empty(nbytes, dtype=torch.uint8, device="cpu"), torch.cuda.cudart()  # type: ignore[no-untyped-call]
        status = runtime.cudaHostRegister(memory.data_ptr(), nbytes, _PORTABLE_AND_MAPPED)
        torch.cuda.check_error(int(status))

        @relaxed()  # Any thread may drop the snapshot, even during a graph's capture.
        def unregister() -> None:
            runtime.cudaHostUnregister(memory.data_ptr())

        weakref.finalize(self, unregister)
        return memory
