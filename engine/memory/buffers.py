"""Long-lived buffers that kernels and transports share, with no copy between them.

None comes from torch's CUDA allocator. UCX cannot share or register what `expandable_segments`
hands out, and an engine may cap that allocator or empty it at any time.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, cached_property

import torch

from sparsesync.engine.settings import DEPTH
from sparsesync.kernels.cuda.driver import block, pinned
from sparsesync.kernels.format import Form, aligned
from sparsesync.kernels.interface import OutOfMemory
from sparsesync.kernels.views import Table

logger = logging.getLogger("sparsesync")

#: Slabs that are kept, per device, for the sake of the encodings in them.
IDLE_SLABS = 3
#: Slabs per device with room for more than a bucket at a time, whether or not links hold them.
LARGE_SLABS = 3
#: Encodings per slab: those of an idle model have no bytes, and would never fill one.
MAX_CACHED = 256

_abandoned: set[torch.UntypedStorage] = set()


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    """Bytes that a transport can move in place. Raises OutOfMemory."""
    if device.type == "cuda":
        return block(device, nbytes)
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def abandon(buffer: torch.Tensor) -> None:
    """A transfer that never ended may still write here, so it is never freed or received into."""
    _abandoned.add(buffer.untyped_storage())


@dataclass(frozen=True)
class Totals:
    """What some records add up to."""

    #: Listed in the sparse bodies.
    changes: int
    dense_bytes: int

    @staticmethod
    def of(records: Table) -> Totals:
        dense = records["form"] == Form.DENSE.value
        dense_bytes = int(records["size"][dense].sum()) if dense.any() else 0
        return Totals(int(records["count"].sum()), dense_bytes)

    def listed_bytes(self, width: int) -> int:
        """Of a position and a value for each change."""
        return self.changes * (4 + width)

    def staged_bytes(self, width: int) -> int:
        return self.listed_bytes(width) + self.dense_bytes


@dataclass(eq=False)
class _Slab:
    memory: torch.Tensor
    used: int = 0
    readers: int = 0
    #: The latest target of its encodings.
    tick: int = 0
    keys: list[Hashable] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Packed:
    """What one call of the encoder made. Each link cuts it into buckets of its own size."""

    records: Table
    data: torch.Tensor
    pack_s: float
    slab: _Slab

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self.records)

    def hold(self) -> Callable[[], None]:
        """Keep the bytes in place until the returned function is called."""

        def release() -> None:
            self.slab.readers -= 1

        self.slab.readers += 1
        return release


class SendPool:
    """Encodings, shared by all links that need the same bytes.

    They are packed one after another into slabs, each a bucket larger than the room that one call
    is given. A slab that no link is sending from can be reused, those of earlier versions first,
    so that steady updates need no more memory than one of them takes. Only a few slabs are large.
    While slow links hold all of those, the others are served from slabs of two buckets. One of
    those is reserved at the start. If links hold all that a full device has, the next slab is on
    the host: any of them may be stalled for ever, so none is waited for.
    """

    def __init__(self, bucket_bytes: int) -> None:
        self._bucket_bytes = bucket_bytes
        self._slabs: dict[torch.device, deque[_Slab]] = defaultdict(deque)
        self._cached: dict[Hashable, Packed] = {}
        self._packing = asyncio.Lock()

    def reserve(self, device: torch.device) -> None:
        """Take the one slab that any update can be sent through. Raises OutOfMemory."""
        self._slabs[device].append(_Slab(self._allocate_small(device)))

    async def get(
        self,
        key: Hashable,
        tick: int,
        device: torch.device,
        room: int,
        pack: Callable[[torch.Tensor], Awaitable[Table]],
    ) -> Packed:
        """The encoding for `key`, which leads to `tick`. Hold it before the next `await`.

        `pack` is given `room` bytes, or at least a bucket if no large slab is to be had.
        """
        if key not in self._cached:
            async with self._packing:
                if key not in self._cached:
                    slab, started_s = self._roomy(device, room, tick), time.monotonic()
                    start, slab.tick = slab.used, max(slab.tick, tick)
                    records = await pack(slab.memory[start : start + room])
                    slab.used += int(aligned(records["size"]).sum())
                    slab.keys.append(key)
                    data, pack_s = slab.memory[start : slab.used], time.monotonic() - started_s
                    self._cached[key] = Packed(records, data, pack_s, slab)
        return self._cached[key]

    def _roomy(self, device: torch.device, room: int, tick: int) -> _Slab:
        slabs = self._slabs[device]
        last = slabs[-1] if slabs else None
        if last and last.used + room <= last.memory.nbytes and len(last.keys) < MAX_CACHED:
            return last
        idle = [slab for slab in slabs if not slab.readers]
        # Free some only after a crowd of slow links has swollen the pool.
        while len(idle) > IDLE_SLABS + DEPTH:
            self._drop(device, idle.pop(0))
        is_full = len(idle) >= IDLE_SLABS
        on_device = [slab for slab in idle if slab.memory.device.type == device.type]
        spare = [s for s in on_device if s.memory.nbytes > room and (is_full or s.tick < tick)]
        try:
            memory = spare[0].memory if spare else self._allocate(device, room)
        except OutOfMemory:
            _warn_of_full_device(device)
            spare = on_device or idle
            memory = spare[0].memory if spare else self._allocate_on_host(device)
        if memory is None:
            return self._roomy(device, self._bucket_bytes, tick)
        if spare or is_full:
            self._drop(device, (spare or idle)[0])
        slabs.append(_Slab(memory))
        return slabs[-1]

    def _drop(self, device: torch.device, slab: _Slab) -> None:
        self._slabs[device].remove(slab)
        for key in slab.keys:
            del self._cached[key]

    def _allocate(self, device: torch.device, room: int) -> torch.Tensor | None:
        """None if a large slab is over the cap, or more than the device has free."""
        nbytes, small_bytes = room + self._bucket_bytes, 2 * self._bucket_bytes
        if nbytes <= small_bytes:
            return self._allocate_small(device)
        sizes = [slab.memory.nbytes for slab in self._slabs[device]]
        if sum(size for size in sizes if size > small_bytes) + nbytes <= LARGE_SLABS * nbytes:
            with contextlib.suppress(OutOfMemory):
                return allocate(nbytes, device)
        return None

    def _allocate_small(self, device: torch.device) -> torch.Tensor:
        with contextlib.suppress(OutOfMemory):
            return allocate(2 * self._bucket_bytes, device)
        # After a training step, all that is unused may be in torch's cache.
        torch.cuda.empty_cache()
        return allocate(2 * self._bucket_bytes, device)

    def _allocate_on_host(self, device: torch.device) -> torch.Tensor:
        nbytes = 2 * self._bucket_bytes
        return pinned(device, nbytes) if device.type == "cuda" else allocate(nbytes, device)


@cache
def _warn_of_full_device(device: torch.device) -> None:
    logger.warning("%s is full, so buckets may be sent from host memory: lower bucket_size", device)


class ReceivePool:
    """DEPTH buffers per device, shared by all of a rank's links."""

    def __init__(self) -> None:
        #: The largest bucket that the reserved buffers hold; 0 if buffers are made as needed.
        self.most_bytes = 0
        self._free: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._turns: dict[torch.device, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(DEPTH)
        )

    def reserve(self, device: torch.device, buffers: list[torch.Tensor]) -> None:
        """Use these DEPTH buffers on that device, and no others. Call it before any `take`."""
        self._free[device] = buffers
        self.most_bytes = min(self.most_bytes or buffers[0].nbytes, buffers[0].nbytes)

    async def take(self, device: torch.device, nbytes: int) -> torch.Tensor:
        turns, free = self._turns[device], self._free[device]
        await turns.acquire()
        try:
            buffer = free.pop() if free else None
            if buffer is None or buffer.nbytes < nbytes:
                buffer = allocate(nbytes, device)
        except BaseException:
            turns.release()
            raise
        return buffer

    def release(self, buffer: torch.Tensor) -> None:
        if buffer.untyped_storage() not in _abandoned:
            self._free[buffer.device].append(buffer)
        self._turns[buffer.device].release()
