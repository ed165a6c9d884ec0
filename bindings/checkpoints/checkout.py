"""Rebuilds a version in a store as a checkpoint, a batch at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from sparsesync.bindings.checkpoints import writing
from sparsesync.bindings.checkpoints.reading import Checkpoint, model_folder
from sparsesync.bindings.checkpoints.stores import runs_in
from sparsesync.bindings.terminal.progress_bar import progress
from sparsesync.control.errors import UsageError
from sparsesync.control.tasks import stop
from sparsesync.engine.layout.boxes import contiguous_strides, segment_length
from sparsesync.engine.memory.region import slices
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.settings import PEER_TIMEOUT_S
from sparsesync.engine.store.manifest import Geometry
from sparsesync.engine.store.replay import BATCH_BYTES, Load, fetch, replay
from sparsesync.engine.store.routes import Archive
from sparsesync.kernels.views import Ints, Views, boxes_at, segmented


def checkout(url: str, wanted: str, out: Path, like: Path | None) -> int:
    """Returns the version that was written."""
    if wanted != "latest" and not (wanted.isascii() and wanted.isdigit() and len(wanted) < 20):
        raise UsageError(f'VERSION is a number or "latest", not {wanted!r}')
    is_folder = not writing.is_file_name(out)
    if like and not (is_folder and like.is_dir()):
        raise UsageError("--like copies a config and a tokenizer from one folder to another")
    archive = runs_in(url)[0]
    version = archive.newest if wanted == "latest" else int(wanted)
    archive.digests(version, np.zeros(0, np.int64))  # Raises, before any file is made.
    geometry = archive.sample().geometry
    catalog, names = geometry.catalog, geometry.catalog.names
    outlines = {
        name: torch.empty(catalog.shapes[i], dtype=catalog.dtype(i), device="meta")
        for i, name in enumerate(names)
    }
    with writing.atomically(out, [], folder=is_folder) as draft:
        path = draft / "model.safetensors" if is_folder else draft
        nest = () if writing.is_torch_name(out) else None
        result = Checkpoint([writing.blank_file(path, outlines, catalog.ties, nest)])
        if like:
            writing.copy_companions(model_folder(like), draft)
        with progress("rebuilding", catalog.totals()[1]) as advance:
            asyncio.run(_rebuild(archive, version, geometry, result, advance))
        writing.finish(result)
    return version


def _batches(geometry: Geometry, tensors: dict[str, torch.Tensor]) -> Iterator[tuple[Ints, Views]]:
    """The store's segments by number, and where they lie in these contiguous tensors."""
    catalog = geometry.catalog
    starts = np.array([tensors[n].data_ptr() if n in tensors else 0 for n in catalog.names])
    strides = contiguous_strides(catalog.extents)
    for stream in geometry.streams:
        pieces, width = stream.pieces, stream.dtype.itemsize
        own = strides[pieces.tensor]
        addresses = starts[pieces.tensor] + (pieces.offset * own).sum(axis=1) * width
        length = segment_length(stream.dtype, geometry.segment_bytes)
        views = segmented(stream.dtype, boxes_at(addresses, pieces.extent, own), length)
        for batch in slices(len(views), BATCH_BYTES // (length * width)):
            yield stream.numbers(batch), views[batch]


async def _rebuild(
    archive: Archive,
    version: int,
    geometry: Geometry,
    result: Checkpoint,
    advance: Callable[[int], None],
) -> None:
    """Batch k+1 is fetched while batch k is decoded."""

    def load(numbers: Ints) -> asyncio.Task[Load]:
        held = [None] * len(numbers)
        return asyncio.create_task(fetch(archive, version, numbers, held, PEER_TIMEOUT_S))

    kernels = KernelsByDevice()[torch.device("cpu")]
    batches = list(_batches(geometry, result.tensors))
    ahead = None
    try:
        for i, (numbers, views) in enumerate(batches):
            loaded = await (ahead or load(numbers))
            ahead = load(batches[i + 1][0]) if i + 1 < len(batches) else None
            # A segment that goes astray blames a body, so this ends with a route or with none.
            while not (await asyncio.to_thread(replay, kernels, views, loaded, archive)).all():
                loaded = await load(numbers)
            result.shed()
            advance(views.nbytes)
    finally:
        await stop(ahead)
