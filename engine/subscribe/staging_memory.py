"""Keeps a subscriber within its share of a GPU, of which an engine leaves little.

The share is reserved when the subscriber connects. A quarter of it at most is receive buffers, and
the kernels take all that they need from the rest: three fifths for staged changes and the undo, and
two for the scratch of one call.

No update is too large for it. Segments are unpacked in as many calls as the scratch needs, and
when changes outgrow their part, the oldest move to pinned host memory, where kernels still reach
them. Undos are the oldest, so they go first. A small share thus costs time, and nothing else.

Weights on the host have no share: only `staging_size` and `host_staging_size` bound their updates.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from sparsesync.control.errors import OutOfMemoryError
from sparsesync.engine import settings
from sparsesync.engine.codec.change import Change, Decoded, Sparse
from sparsesync.engine.memory.buffers import ReceivePool, Totals, allocate
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.region import Region
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.settings import DEPTH, MIB
from sparsesync.kernels.format import ALIGNMENT
from sparsesync.kernels.interface import OutOfMemory
from sparsesync.kernels.views import Table

T = TypeVar("T")

#: The default share is never less, unless that is more than half of what the GPU has free.
LEAST_DEFAULT_BYTES = 128 * MIB
BUFFER_SHARE, STAGED_SHARE = 0.25, 0.6
#: Room is made for an update that is this many times as large as the last.
GROWTH = 1.25
#: What unpacking takes for each change while it runs, beside the element's width.
SCRATCH_BYTES = 12


@dataclass(frozen=True)
class Limits:
    """The subscriber's options `gpu_memory_size`, `host_staging_size` and `trail_size`."""

    gpu_bytes: int | None = None
    host_bytes: int = 0
    trail_bytes: int | None = None


@dataclass(eq=False)
class _KernelMemory:
    """The part of one GPU's share that the kernels have."""

    nbytes: int
    #: The changes that are on the GPU, oldest first, and their sizes.
    resident: WeakKeyDictionary[Change, int] = field(default_factory=WeakKeyDictionary)
    #: What the latest update has decoded to.
    incoming_bytes: int = 0


class StagingMemory:
    """It belongs to the thread that owns `kernels`, and `buffers` to the event loop."""

    def __init__(self, limits: Limits, kernels: KernelsByDevice) -> None:
        self.limits, self.buffers = limits, ReceivePool()
        self.is_reserved = False
        self._kernels = kernels
        #: By device, once it has been seen to; None for the host.
        self._shares: dict[torch.device, _KernelMemory | None] = {}

    def reserve(self, live: Live) -> None:
        """Take each GPU's share, unless that is done. It may be tried again after OutOfMemory."""
        for device in live.devices:
            if device not in self._shares:
                self._shares[device] = self._reserve(live, device)
        self.is_reserved = True

    def try_to_reserve(self, live: Live) -> None:
        """For the background, where no call could be told of a failure."""
        with contextlib.suppress(OutOfMemory):
            self.reserve(live)

    @property
    def has_shares(self) -> bool:
        """The loop may ask this."""
        return self.is_reserved and any(list(self._shares.values()))

    def expect_update(self) -> None:
        """Make room for one like the last. Between updates, the copy to the host delays nothing."""
        for device, share in self._shares.items():
            if share:
                expected, share.incoming_bytes = GROWTH * share.incoming_bytes, 0
                self._spill(device, share, STAGED_SHARE * share.nbytes - expected)

    def fits_one_call(self, region: Region, records: Table) -> bool:
        if (share := self._shares.get(region.device)) is None:
            return True
        scratch = Totals.of(records).changes * (SCRATCH_BYTES + region.dtype.itemsize)
        return bool(scratch <= (1 - STAGED_SHARE) * share.nbytes)

    def make_room(self, region: Region, records: Table) -> None:
        """For what these records decode to."""
        if (share := self._shares.get(region.device)) is not None:
            incoming = Totals.of(records).staged_bytes(region.dtype.itemsize)
            share.incoming_bytes += incoming
            self._spill(region.device, share, STAGED_SHARE * share.nbytes - incoming)

    def keep(self, region: Region, decoded: Decoded) -> None:
        """Take the changes out of their receive buffer, and count them while they last."""
        share, dense, sparse = self._shares.get(region.device), decoded.dense, decoded.sparse
        if dense:
            is_large = share is not None and dense.values.nbytes > STAGED_SHARE * share.nbytes
            dense.keep(self._kernels[region.device], dense.values, host=is_large)
            if share and not is_large:
                share.resident[dense] = dense.memory.nbytes
        if sparse:
            self.count(sparse)

    def count(self, change: Sparse) -> None:
        """Count lists that have just been decoded against the share, while they last."""
        if share := self._shares.get(change.region.device):
            share.resident[change] = change.nbytes

    def with_room(self, work: Callable[[], T]) -> T:
        """Do `work`. If it runs out of memory, do it again with all changes moved to the host."""
        try:
            return work()
        except OutOfMemory as error:
            device, share = error.device, self._shares.get(error.device)
            if share is None or not share.resident:
                raise
        self._spill(device, share, 0)
        return work()

    def explain(self, error: OutOfMemory) -> OutOfMemoryError:
        if not self.is_reserved and self.limits.gpu_bytes is not None:
            advice = f"lower gpu_memory_size from {self.limits.gpu_bytes:,}, or leave more free"
        elif self.is_reserved and self._shares.get(error.device) is None:
            advice = "lower staging_size or host_staging_size"
        else:
            advice = "leave at least 128 MB free on each GPU, and give that as gpu_memory_size"
        return OutOfMemoryError(f"{error}: {advice}")

    def _reserve(self, live: Live, device: torch.device) -> _KernelMemory | None:
        kernels = self._kernels[device]
        for width in {dtype.itemsize for at, dtype in live.kinds if at == device}:
            kernels.load(width)
        if (free_bytes := kernels.free_bytes()) is None:
            return None
        nbytes = self.limits.gpu_bytes
        if nbytes is None:
            wanted = max(_weight_bytes(live, device) // 8, LEAST_DEFAULT_BYTES)
            nbytes = min(wanted, free_bytes // 2)
            if nbytes < min(LEAST_DEFAULT_BYTES // 4, _weight_bytes(live, device)):
                raise OutOfMemory(device, wanted)
        each = min(int(BUFFER_SHARE * nbytes / DEPTH), settings.GPU_BUCKET_BYTES)
        each = max(each // ALIGNMENT, 1) * ALIGNMENT
        buffers = [allocate(each, device) for _ in range(DEPTH)]
        kernels.reserve(nbytes - DEPTH * each)
        self.buffers.reserve(device, buffers)
        return _KernelMemory(nbytes - DEPTH * each)

    def _spill(self, device: torch.device, share: _KernelMemory, most_bytes: float) -> None:
        resident = list(share.resident.items())
        used = sum(nbytes for _, nbytes in resident)
        for change, nbytes in resident:
            if used <= most_bytes:
                return
            change.spill(self._kernels[device])
            del share.resident[change]
            used -= nbytes


def _weight_bytes(live: Live, device: torch.device) -> int:
    volumes, groups = live.boxes.volumes, live.boxes.group
    here = ((group, dtype) for group, (at, dtype) in enumerate(live.kinds) if at == device)
    return sum(int(volumes[groups == group].sum()) * dtype.itemsize for group, dtype in here)
