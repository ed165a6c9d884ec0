"""Follows routes: fetches their bodies, and applies them in turn to scratch memory."""

from __future__ import annotations

import asyncio
import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sparsesync.control.tasks import Together
from sparsesync.engine.codec.delta import advance
from sparsesync.engine.store.objects import MissingError, aside
from sparsesync.engine.store.routes import Archive, Body, StoreRoute
from sparsesync.engine.subscribe.receiver import SLOWEST_RATE
from sparsesync.kernels.format import RECORD, aligned
from sparsesync.kernels.interface import Kernels
from sparsesync.kernels.views import Ints, Mask, Table, Views, starts_of

#: The weights that are rebuilt at a time.
BATCH_BYTES = 32 << 20
#: Requests in flight for one batch, and the gap that is cheaper to read than to ask around.
MAX_REQUESTS = 8
MAX_GAP_BYTES = 4096
#: For a search, which may have to read every manifest of the run.
SEARCH_S = 600.0


@dataclass(frozen=True)
class Load:
    """Routes for a batch of segments, with all of their bodies."""

    routes: list[StoreRoute]
    contents: dict[Body, memoryview]
    fetched_bytes: int

    def bucket(self, bodies: Sequence[Body], kernels: Kernels) -> tuple[Table, torch.Tensor]:
        """Records and bodies, laid out as the kernels take them."""
        records = np.array([body.record for body in bodies], RECORD)
        sizes = aligned(records["size"])
        data = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device="cpu")
        memory = data.numpy().data
        for body, start in zip(bodies, starts_of(sizes).tolist(), strict=True):
            if body.size:
                memory[start : start + body.size] = self.contents[body]
        if kernels.device.type == "cpu":
            return records, data
        return records, kernels.empty(data.nbytes).copy_(data)


async def fetch(
    archive: Archive,
    target: int,
    segments: Ints,
    held: Sequence[int | None],
    patience_s: float,
    horizon: float = math.inf,
) -> Load:
    """Find routes and read their bodies, going around whatever turns out to be damaged."""
    contents: dict[Body, memoryview] = {}
    fetched, url, turns = 0, archive.objects.url, asyncio.Semaphore(MAX_REQUESTS)

    def search() -> list[StoreRoute]:
        pairs = zip(segments.tolist(), held, strict=True)
        return [archive.route(target, segment, digest, horizon) for segment, digest in pairs]

    async def read(bodies: list[Body]) -> None:
        nonlocal fetched
        limit_s = patience_s + MAX_REQUESTS * _span(bodies) / SLOWEST_RATE
        async with turns:
            contents.update(
                await aside(functools.partial(read_bodies, archive, bodies), limit_s, url)
            )
        fetched += _span(bodies)

    while True:
        routes = await aside(search, SEARCH_S, url)
        wanted = {body for route in routes for body in route.bodies}
        async with Together() as reads:
            for bodies in neighbours(sorted(wanted - contents.keys())):
                reads.create_task(read(bodies))
        if wanted <= contents.keys():
            return Load(routes, contents, fetched)


def replay(kernels: Kernels, views: Views, load: Load, archive: Archive) -> Mask:
    """Take `views`, which are scratch, along their routes. Returns which of them arrived."""
    arrived = np.ones(len(views), bool)
    hops = np.array([len(route.bodies) for route in load.routes])
    for hop in range(hops.max()):
        rows = np.flatnonzero(arrived & (hop < hops))
        if not len(rows):
            break
        bodies = [load.routes[row].bodies[hop] for row in rows.tolist()]
        based, good = advance(kernels, views[rows], *load.bucket(bodies, kernels))
        arrived[rows] = good
        for i in np.flatnonzero(~good).tolist():
            # Otherwise the segment was not what its owner believed, which is no fault of the store.
            if based[i] or not bodies[i].changes:
                archive.blame(bodies[i].path, "does not decode to its digest", bodies[i].offset)
    return arrived


def neighbours(bodies: list[Body]) -> list[list[Body]]:
    """Sorted bodies, in runs that one request can read."""
    runs: list[list[Body]] = []
    for body in bodies:
        last = runs[-1][-1] if runs else None
        gap = body.offset - last.offset - last.size if last and last.path == body.path else -1
        if 0 <= gap <= MAX_GAP_BYTES:
            runs[-1].append(body)
        else:
            runs.append([body])
    return runs


def _span(bodies: list[Body]) -> int:
    return bodies[-1].offset + bodies[-1].size - bodies[0].offset


def read_bodies(archive: Archive, bodies: list[Body]) -> dict[Body, memoryview]:
    """Of neighbours, those that match their checksums. The others are blamed."""
    path, start = bodies[0].path, bodies[0].offset
    try:
        data = memoryview(archive.objects.read(path, start, start + _span(bodies)))
    except MissingError:
        archive.blame(path, "is missing")
        return {}
    contents = {}
    for body in bodies:
        content = data[body.offset - start :][: body.size]
        if len(content) < body.size:
            archive.blame(path, "is cut short", body.offset)
        elif zlib.crc32(content) != body.crc:
            archive.blame(path, "is damaged", body.offset)
        else:
            contents[body] = content
    return contents
