"""Earlier runs in a publisher's store, as its `Past`. It is read only when a subscriber asks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator

import numpy as np

from sparsesync.control.core.messages import NONE
from sparsesync.control.errors import Error, printable
from sparsesync.control.tasks import stop
from sparsesync.engine.layout.boxes import Boxes
from sparsesync.engine.publish.past import Replay
from sparsesync.engine.publish.rewind import StreamPart
from sparsesync.engine.store.manifest import Geometry
from sparsesync.engine.store.objects import Objects, aside
from sparsesync.engine.store.replay import SEARCH_S, fetch, replay
from sparsesync.engine.store.routes import Archive, run_folders
from sparsesync.kernels.format import Digests

logger = logging.getLogger("sparsesync")

#: Routes that are kept with their bodies, since engines ask for the same ones at about one time.
MAX_KEPT = 16


class StoredPast:
    def __init__(self, store: Objects, patience_s: float) -> None:
        self._store, self._patience_s = store, patience_s
        self._runs: dict[str, tuple[Archive, Geometry]] = {}
        self._kept: dict[object, asyncio.Task[Replay | None]] = {}
        #: A store that has failed once keeps no further subscriber waiting.
        self._has_failed = False

    async def streams(self, run: str) -> list[Boxes]:
        if run not in self._runs and not self._has_failed:
            with self._forgiving():
                opening = functools.partial(self._open, run)
                if found := await aside(opening, self._patience_s, self._store.url):
                    self._runs[run] = found
        return [stream.pieces for stream in self._runs[run][1].streams] if run in self._runs else []

    async def route(
        self, run: str, version: int, stream: int, part: StreamPart, digests: Digests
    ) -> Replay | None:
        key = run, version, stream, part.key
        if key not in self._kept:
            self._kept[key] = asyncio.create_task(self._load(run, version, stream, part, digests))
        loading = self._kept[key]
        for old in [old for old, task in self._kept.items() if task.done()][:-MAX_KEPT]:
            del self._kept[old]
        return await asyncio.shield(loading)

    async def close(self) -> None:
        await stop(*self._kept.values())
        self._kept.clear()

    def _open(self, run: str) -> tuple[Archive, Geometry] | None:
        folders = [folder for folder in run_folders(self._store) if folder.run == run]
        if not folders:
            return None
        archive = Archive(self._store.within(str(folders[-1])))
        archive.refresh()
        return (archive, archive.sample().geometry) if archive.listed else None

    async def _load(
        self, run: str, version: int, number: int, part: StreamPart, digests: Digests
    ) -> Replay | None:
        archive, geometry = self._runs[run]
        stream, region = geometry.streams[number], part.rewinder.baseline.region
        target = max((listed for listed in archive.listed if listed <= version), default=NONE)
        total = int(stream.lengths.sum())
        lengths = np.diff(np.arange(0, total, region.length), append=total)
        is_cut_alike = stream.dtype == region.dtype and np.array_equal(stream.lengths, lengths)
        if self._has_failed or target == NONE or not is_cut_alike:
            return None
        numbers, held = stream.numbers(part.segments), digests.tolist()

        def cost() -> int:
            pairs = zip(numbers.tolist(), held, strict=True)
            routes = [archive.route(target, segment, digest, NONE) for segment, digest in pairs]
            return sum(body.size for route in routes for body in route.bodies)

        # A longer route, such as one from an anchor, would take longer than the dense segments.
        most_bytes = max(int(lengths[part.segments].sum()), region.length) * region.dtype.itemsize
        with self._forgiving():
            if 2 * await aside(cost, SEARCH_S, self._store.url) <= most_bytes:
                load = await fetch(archive, target, numbers, held, self._patience_s, NONE)
                return lambda kernels, views: replay(kernels, views, load, archive)
        return None

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if not self._has_failed:
                url, why = self._store.url, printable(str(error))
                logger.warning("sending whole what an earlier run in %s might spare: %s", url, why)
            self._has_failed = True
