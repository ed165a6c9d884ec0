"""Reads packs back, and works out which versions they rebuild. Every call blocks on the store.

The work goes by batches of segments, so memory does not follow the model. For each batch the packs
are taken oldest first, and each starts from what its base left. A segment is sound at a version if
any of that version's packs gets it there, which is the rule by which readers find routes. So with
an anchor at 1 and at 4, damage to the delta to 2 loses versions 2 and 3, and no others.

What is wrong is left in the archive's `faults`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sparsesync.control.core.messages import NONE
from sparsesync.engine.memory.region import packed, slices
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.store.manifest import Geometry, Name, StoredStream
from sparsesync.engine.store.replay import BATCH_BYTES, Load, neighbours, read_bodies, replay
from sparsesync.engine.store.routes import Archive, Body, Pack, StoreRoute
from sparsesync.kernels.format import Digests, Form
from sparsesync.kernels.interface import Kernels
from sparsesync.kernels.views import Mask, Views


@dataclass(frozen=True, eq=False)
class _ReplayedBatch:
    """A batch of segments at one version."""

    memory: torch.Tensor
    views: Views
    digests: Digests
    is_sound: Mask


def rebuildable(
    archive: Archive, names: Sequence[Name], advance: Callable[[int], None] = lambda nbytes: None
) -> set[int]:
    """The versions that these packs rebuild, having decoded every body that can be decoded.

    `advance` is told the bytes of weights that each batch covered.
    """
    packs = [pack for name in sorted(names) if (pack := archive.pack(name))]
    versions = {pack.name.version for pack in packs}
    if not packs:
        return versions
    backends = KernelsByDevice()
    backends.threads = 1  # The trainer needs its cores.
    kernels = backends[torch.device("cpu")]
    last_use = {pack.name.base: pack.name.version for pack in packs}
    for stream, batch in _batches(packs[0].geometry):
        states: dict[int, _ReplayedBatch] = {}
        for version, own in itertools.groupby(packs, lambda pack: pack.name.version):
            first, *others = (
                _follow(archive, kernels, pack, stream, batch, states.get(pack.name.base))
                for pack in own
            )
            for other in others:
                _merge(kernels, first, other)
            if not first.is_sound.all():
                versions.discard(version)
            states[version] = first
            states = {v: state for v, state in states.items() if last_use.get(v, NONE) > version}
        advance(int(stream.lengths[batch].sum()) * stream.dtype.itemsize)
    return versions


def is_intact(archive: Archive, name: Name) -> bool:
    """Whether all of a pack's bodies match their checksums. Nothing is decoded."""
    if (pack := archive.pack(name)) is None:
        return False
    bodies = [body for segment in range(pack.geometry.segments) for body in pack.bodies(segment)]
    runs = neighbours(sorted(body for body in bodies if body.size))
    return all(len(read_bodies(archive, run)) == len(run) for run in runs)


def _batches(geometry: Geometry) -> Iterator[tuple[StoredStream, slice]]:
    for stream in geometry.streams:
        segment_bytes = int(stream.lengths[0]) * stream.dtype.itemsize
        for batch in slices(len(stream.lengths), max(BATCH_BYTES // segment_bytes, 1)):
            yield stream, batch


def _follow(
    archive: Archive,
    kernels: Kernels,
    pack: Pack,
    stream: StoredStream,
    batch: slice,
    base: _ReplayedBatch | None,
) -> _ReplayedBatch:
    """Apply one pack to a copy of its base."""
    lengths = stream.lengths[batch]
    memory = kernels.empty(int(lengths.sum()) * stream.dtype.itemsize)
    views = packed(stream.dtype, memory, lengths)
    if base:
        kernels.copy(base.views, views)
    chains = [pack.bodies(segment) for segment in stream.numbers(batch).tolist()]
    contents: dict[Body, memoryview] = {}
    for run in neighbours(sorted(body for chain in chains for body in chain if body.size)):
        contents |= read_bodies(archive, run)

    is_sound = np.zeros(len(chains), bool)
    routes = []
    for row, chain in enumerate(chains):
        held = int(base.digests[row]) if base and base.is_sound[row] else None
        bodies = tuple(body for body in chain if body.size)
        is_whole = all(body in contents for body in bodies)
        is_sound[row] = is_whole and _is_joined(archive, pack, chain, held)
        routes.append(StoreRoute(bodies if is_sound[row] else (), chain[-1].result))
    is_sound &= replay(kernels, views, Load(routes, contents, 0), archive)
    return _ReplayedBatch(
        memory, views, np.array([route.result for route in routes], np.uint64), is_sound
    )


def _is_joined(archive: Archive, pack: Pack, chain: list[Body], held: int | None) -> bool:
    """Whether each body starts from the digest at which the one before it ends."""
    for body in chain:
        if body.form != Form.DENSE:
            if held is None:
                return False
            if body.base != held or (not body.size and body.result != held):
                archive.blame(pack.name.path, "does not follow from its base")
                return False
        held = body.result
    return True


def _merge(kernels: Kernels, state: _ReplayedBatch, other: _ReplayedBatch) -> None:
    """Fill in the segments that only another pack of the same version got right."""
    rows = other.is_sound & ~state.is_sound & (other.digests == state.digests)
    if rows.any():
        kernels.copy(other.views[rows], state.views[rows])
        state.is_sound[rows] = True
