"""Decoded segments, checked against their base and ready to be written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsesync.engine.layout.plan import rows_of
from sparsesync.engine.memory.region import Region, packed
from sparsesync.kernels.format import Digests, Form, Sums, aligned
from sparsesync.kernels.interface import Changes, Kernels, OutOfMemory
from sparsesync.kernels.views import Ints, Mask, Table, Views, flat, starts_of


def staged_sizes(records: Table, width: int) -> Ints:
    """The memory that each record takes once it is decoded."""
    lists = records["count"].astype(np.int64) * (4 + width)
    return np.where(records["form"] == Form.DENSE, records["size"], lists)


@dataclass(eq=False)
class _ChangeBase:
    region: Region
    segments: Ints
    #: The segments' digests before it is written, and after. A trade of values swaps them too.
    start: Digests
    end: Digests


@dataclass(eq=False)
class Sparse(_ChangeBase):
    changes: Changes
    shift: Sums

    @property
    def nbytes(self) -> int:
        return self.changes.nbytes

    def spill(self, kernels: Kernels) -> None:
        """Hold the lists in host memory from now on."""
        positions, values = map(kernels.to_host, (self.changes.positions, self.changes.values))
        self.changes = replace(self.changes, positions=positions, values=values)


@dataclass(eq=False)
class Dense(_ChangeBase):
    values: Views
    memory: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def keep(self, kernels: Kernels, source: Views, *, host: bool = False) -> None:
        """Hold a copy of `source` from now on."""
        memory = kernels.empty(source.nbytes, host=host)
        values = packed(source.dtype, memory, source.lengths)
        kernels.copy(source, values)
        self.values, self.memory = values, memory

    def spill(self, kernels: Kernels) -> None:
        """Hold the values in host memory from now on."""
        self.keep(kernels, self.values, host=True)


Change = Sparse | Dense
Backends = Mapping[torch.device, Kernels]


def exchange(changes: Sequence[Change], backends: Backends) -> bool:
    """Trade values with the weights, and say whether those displaced were as expected.

    A second call undoes the first. Each dense change must have memory of its own, which then holds
    what it displaced. If a device runs out of memory, the weights are left as they were.
    """
    intact, done = True, []
    try:
        for device, sparse, dense in _by_device(changes):
            intact &= _exchange(backends[device], sparse, dense)
            done.append((backends[device], sparse, dense))
    except OutOfMemory:
        for arguments in done:
            _exchange(*arguments)
        raise
    return intact


def write(changes: Sequence[Change], backends: Backends) -> bool:
    """Like `exchange`, with no way back. A dense change's memory is only read."""
    intact = True
    for device, sparse, dense in _by_device(changes):
        intact &= _exchange(backends[device], sparse, [])
        for change in dense:
            backends[device].copy(change.values, _live(change))
    return intact


def _by_device(
    changes: Sequence[Change],
) -> Iterator[tuple[torch.device, list[Sparse], list[Dense]]]:
    for device in dict.fromkeys(change.region.device for change in changes):
        here = [change for change in changes if change.region.device == device]
        sparse = [change for change in here if isinstance(change, Sparse)]
        yield device, sparse, [change for change in here if isinstance(change, Dense)]


def _exchange(kernels: Kernels, sparse: list[Sparse], dense: list[Dense]) -> bool:
    shifts = kernels.exchange(
        [(_live(change), change.changes) for change in sparse],
        [(_live(change), change.values) for change in dense],
    )
    intact = True
    for change, moved in zip(sparse, shifts, strict=True):
        intact &= np.array_equal(moved, change.shift)
        change.shift = -moved
    for one in (*sparse, *dense):
        one.start, one.end = one.end, one.start
    return intact


def _live(change: Change) -> Views:
    return change.region.views[rows_of(change.segments)]


@dataclass(frozen=True)
class Decoded:
    sparse: Sparse | None
    dense: Dense | None  # still in the buffer that it arrived in
    found: Digests  # of the live segments
    good: Mask  # these are in `sparse` or `dense`, or have no changes

    @property
    def changes(self) -> list[Change]:
        return [change for change in (self.sparse, self.dense) if change]


def decode(
    kernels: Kernels,
    region: Region,
    segments: Ints,
    records: Table,
    data: torch.Tensor,
    wanted: Mask | bool = True,
) -> Decoded:
    """Decode records that passed `check_records`, and prove each one's base and result."""
    unpacked = kernels.unpack(region.views[rows_of(segments)], records, data)
    whole = records["form"] == Form.DENSE.value
    good = wanted & unpacked.valid & (unpacked.result == records["result"])
    good &= whole | (unpacked.base == records["base"])
    sparse = dense = None

    def place(rows: slice | Mask) -> tuple[Region, Ints, Digests, Digests]:
        return region, segments[rows], unpacked.base[rows], unpacked.result[rows]

    rows = good & (records["count"] > 0)
    if rows.any() and good.all() and not whole.any():
        # With the unchanged segments too, every commit has the same tables.
        sparse = Sparse(*place(slice(None)), unpacked.changes, unpacked.shift)
    elif rows.any():
        sparse = Sparse(*place(rows), unpacked.changes[rows], unpacked.shift[rows])
    if (rows := good & whole).any():
        addresses = data.data_ptr() + starts_of(aligned(records["size"]))[rows]
        values = flat(region.dtype, addresses, region.lengths[segments[rows]])
        dense = Dense(*place(rows), values, data)
    return Decoded(sparse, dense, unpacked.base, good)


def touched(changes: Sequence[Change]) -> set[str]:
    """Names of the tensors that share a segment with a change."""
    names: set[str] = set()
    for change in changes:
        rows = change.changes.counts > 0 if isinstance(change, Sparse) else slice(None)
        names.update(change.region.names(change.segments[rows]))
    return names
