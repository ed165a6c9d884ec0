"""Shelves: where the history reads the newest values of one group of the publisher's boxes."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from sparsesync.engine.layout import contiguous_strides
from sparsesync.engine.region import Region, packed
from sparsesync.kernels.interface import Changes, Kernels
from sparsesync.kernels.views import Ints, Table, Views, boxes_at, starts_of


class Gone(Exception):
    """The history no longer holds the version that was asked for."""


class Shelf(ABC):
    """It is cut into batches, each with a lock and the tick that it is at."""

    def __init__(self, region: Region, batch_bytes: int) -> None:
        self.region, self.batch_bytes = region, batch_bytes
        #: Where each box starts, in elements, with the boxes end to end.
        self.starts = starts_of(region.extent.prod(axis=1))
        batches = list(region.batches(batch_bytes))
        self.batch_segments = batches[0].stop
        self.ticks = np.zeros(len(batches), np.int64)
        self.locks = [threading.Lock() for _ in batches]
        #: Addresses from `views` and `spans` hold for one value of this.
        self.generation = 0

    @property
    @abstractmethod
    def views(self) -> Views: ...

    @abstractmethod
    def spans(self, boxes: Ints, offset: Ints, extent: Ints) -> Table:
        """Parts of these boxes, given in logical coordinates."""

    @abstractmethod
    def advance(self, kernels: Kernels, batch: slice, new: Views, room: int) -> Changes:
        """Take a batch's live values as the newest, and return what they replace."""

    @contextlib.contextmanager
    def reading(self, kernels: Kernels, segments: Ints) -> Iterator[None]:
        """Keep these segments at their ticks."""
        with self.holding(np.unique(segments // self.batch_segments).tolist()):
            yield

    @contextlib.contextmanager
    def holding(self, batches: list[int] | range) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for batch in batches:
                stack.enter_context(self.locks[batch])
            yield


class Snapshot(Shelf):
    """A private copy, in the serving dtype."""

    def __init__(self, region: Region, batch_bytes: int, kernels: Kernels, pinned: bool) -> None:
        super().__init__(region, batch_bytes)
        if pinned and region.device.type == "cuda":
            self._memory = torch.empty(region.nbytes, dtype=torch.uint8, pin_memory=True)
        else:
            self._memory = kernels.empty(region.nbytes)
        self._views = packed(region.dtype, self._memory, region.lengths)
        for batch, views in region.read(kernels, batch_bytes):
            kernels.copy(views, self._views[batch])

    @property
    def views(self) -> Views:
        return self._views

    def spans(self, boxes: Ints, offset: Ints, extent: Ints) -> Table:
        region = self.region
        strides = contiguous_strides(region.extent[boxes])
        corners = self.starts[boxes] + ((offset - region.offset[boxes]) * strides).sum(axis=1)
        return boxes_at(self._memory.data_ptr() + corners * region.dtype.itemsize, extent, strides)

    def advance(self, kernels: Kernels, batch: slice, new: Views, room: int) -> Changes:
        most = most_listed(new.lengths)
        return kernels.compare(self._views[batch], new, advance=True, most=most, room=room)


def most_listed(lengths: Ints) -> Ints:
    """Past a half, listing a segment's changes costs more than it saves: it will go dense."""
    return lengths // 2
