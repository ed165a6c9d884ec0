"""One run of a store, as a reader sees it: what is there, and the cheapest way to a version.

Routes are found segment by segment and by digest, never by version number. So one search serves a
reader that is up to date, one that loaded a checkpoint, one that has drifted, one that wants to go
back, and one that has just found an object damaged. Every call here may block on the store.

A search walks back from the target, reading a manifest for each version. Once it has met an anchor
it goes on only as far as the reader's `horizon`: the oldest version that it has reason to think it
holds. With anchors at 1 and 51 and a target of 53, a new reader reads the manifests of 51 to 53.
One that loaded version 40 reads those of 41 to 53, and is spared the anchor.
"""

from __future__ import annotations

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsesync.control.core.messages import NONE
from sparsesync.control.errors import FormatError, printable
from sparsesync.engine.store.manifest import (
    MAX_MANIFEST_BYTES,
    Geometry,
    Name,
    PackManifest,
    RunFolder,
    part_path,
)
from sparsesync.engine.store.objects import MissingError, Objects
from sparsesync.kernels.format import Form
from sparsesync.kernels.views import Ints, Table

logger = logging.getLogger("sparsesync")

MAX_REMEMBERED_FAULTS = 1 << 16


class NoRouteError(FormatError):
    """What is left in the store does not lead to the version."""


class Body(NamedTuple):
    """A body in a store, and the record that describes it."""

    path: str
    offset: int
    crc: int
    form: int
    size: int
    changes: int
    base: int
    result: int

    @property
    def record(self) -> tuple[int, ...]:
        return self[3:]


class StoreRoute(NamedTuple):
    bodies: tuple[Body, ...]
    #: The segment's digest at the end.
    result: int


@dataclass(frozen=True, eq=False)
class Pack:
    name: Name
    run: str
    merged: int
    written_ns: int
    geometry: Geometry
    entries: Table
    #: Where each segment's entries start, and where the last one's end.
    edges: Ints

    def bodies(self, segment: int) -> list[Body]:
        rows = self.entries[self.edges[segment] : self.edges[segment + 1]].tolist()
        token = self.name.token
        return [Body(part_path(token, part), at, crc, *record) for _, part, at, crc, record in rows]


class Archive:
    def __init__(self, objects: Objects, *, warns: bool = True) -> None:
        self.objects, self._warns = objects, warns
        #: By version, oldest first.
        self.listed: dict[int, list[Name]] = {}
        self._packs: dict[Name, Pack] = {}
        self._identity: tuple[str, object] | None = None
        #: Why an object (by path) or a body (by path and offset) is of no use.
        self._faults: dict[str | tuple[str, int], str] = {}
        self._logged: set[str] = set()

    @property
    def faults(self) -> list[str]:
        """What has been found wrong, each as an object's name and a few words."""
        return list(dict.fromkeys(self._faults.values()))

    @property
    def names(self) -> list[Name]:
        return [name for names in self.listed.values() for name in names]

    @property
    def newest(self) -> int:
        return max(self.listed, default=NONE)

    def refresh(self) -> None:
        listed = defaultdict(list)
        for name in sorted(filter(None, map(Name.parse, self.objects.names("versions")))):
            listed[name.version].append(name)
        self.listed = dict(listed)
        self._packs = {n: pack for n in self.names if (pack := self._packs.get(n))}

    def pack(self, name: Name) -> Pack | None:
        """None if its manifest is damaged or gone."""
        if name not in self._packs and name.path not in self._faults:
            try:
                self._packs[name] = self._load(name)
            except MissingError:
                self.blame(name.path, "is missing")
            except FormatError as error:
                self.blame(name.path, f"cannot be read: {error}")
        return self._packs.get(name)

    def sample(self) -> Pack:
        """The newest pack that can be read. Any of them gives the run and its geometry."""
        for name in reversed(self.names):
            if pack := self.pack(name):
                return pack
        raise self._no_route(f"no version in {self.objects.url} can be read")

    def blame(self, path: str, fault: str, offset: int | None = None) -> None:
        """Route around an object, or around one body in it."""
        self._faults[path if offset is None else (path, offset)] = f"{path} {fault}"
        if self._warns and path not in self._logged and len(self._logged) < MAX_REMEMBERED_FAULTS:
            self._logged.add(path)
            logger.warning("%s/%s %s; looking for another route", self.objects.url, path, fault)

    def route(
        self, target: int, segment: int, held: int | None, horizon: float = math.inf
    ) -> StoreRoute:
        """The fewest bytes that take a segment with the digest `held` to `target`."""
        packs = self._ending_at(target)
        result = packs[0].bodies(segment)[-1].result
        best, least = None, math.inf
        # Walk back from the target. `tail` leads from the digest `needed` to it.
        tail: tuple[Body, ...] = ()
        needed = result
        while packs:
            onward = None
            for pack in packs:
                bodies, digest = self._walk(pack.bodies(segment), tail, needed, held)
                if bodies is None:
                    continue
                cost = sum(body.size for body in bodies)
                if digest is None and cost < least:
                    best, least = bodies, cost
                elif digest is not None and pack.name.base != NONE:
                    onward = pack.name.base, bodies, digest, cost
            if onward is None or onward[3] >= least or (best and onward[0] < horizon):
                break
            version, tail, needed, _ = onward
            packs = list(self._leading_to(version))
        if best is None:
            raise self._no_route(f"no route leads to version {target} in {self.objects.url}")
        return StoreRoute(best, result)

    def digests(self, target: int, segments: Ints) -> list[int]:
        pack = self._ending_at(target)[0]
        return [pack.bodies(segment)[-1].result for segment in segments.tolist()]

    def survey(self, target: int, held: Collection[tuple[int, int]], horizon: float) -> None:
        """Raise unless these segments, with these digests, have routes whose parts all exist."""
        sizes = functools.cache(self.objects.sizes)

        def is_lost(body: Body) -> bool:
            folder, _, part = body.path.rpartition("/")
            return sizes(folder).get(part, 0) < body.offset + body.size

        for segment, digest in held:
            while True:
                route = self.route(target, segment, digest, horizon)
                lost = [body for body in route.bodies if is_lost(body)]
                if not lost:
                    break
                self.blame(lost[0].path, "is missing or cut short", lost[0].offset)

    def _ending_at(self, target: int) -> list[Pack]:
        if packs := list(self._leading_to(target)):
            return packs
        if target in self.listed or not self.listed:
            raise self._no_route(f"version {target} in {self.objects.url} cannot be read")
        raise NoRouteError(
            f"{self.objects.url} has no version {target}: it holds {len(self.listed)} versions "
            f"from {min(self.listed)} to {self.newest}"
        )

    def _walk(
        self, bodies: list[Body], tail: tuple[Body, ...], needed: int, held: int | None
    ) -> tuple[tuple[Body, ...] | None, int | None]:
        """A longer tail and the digest that it needs, which is None if it needs nothing more."""
        for body in reversed(bodies):
            if needed == held:
                break
            is_lost = body.path in self._faults or (body.path, body.offset) in self._faults
            if body.result != needed or (body.size and is_lost):
                return None, None
            tail = (body, *tail) if body.size else tail
            if body.form == Form.DENSE:
                return tail, None
            needed = body.base
        return tail, None if needed == held else needed

    def _leading_to(self, version: int) -> Iterator[Pack]:
        return filter(None, map(self.pack, self.listed.get(version, ())))

    def _load(self, name: Name) -> Pack:
        manifest = PackManifest.from_bytes(self.objects.read(name.path, 0, MAX_MANIFEST_BYTES))
        if (manifest.version, manifest.base) != name[:2]:
            raise FormatError(f"it describes version {manifest.version}")
        geometry, entries = manifest.checked()
        self._identity = self._identity or (manifest.run, manifest.header)
        if (manifest.run, manifest.header) != self._identity:
            raise FormatError("it belongs to another run, or cuts this one into other segments")
        edges = np.searchsorted(entries["segment"], np.arange(geometry.segments + 1))
        return Pack(
            name, manifest.run, manifest.merged, manifest.written_ns, geometry, entries, edges
        )

    def _no_route(self, text: str) -> NoRouteError:
        """Faults are forgotten with this error, so that a later call finds a mended store."""
        faults, self._faults = self.faults, {}
        why = "; ".join(faults[:3]) or "objects that it needs have been removed"
        return NoRouteError(printable(f"{text}: {why}"))


def run_folders(objects: Objects) -> list[RunFolder]:
    """Oldest first."""
    return sorted(filter(None, map(RunFolder.parse, objects.names())))


def archives(
    objects: Objects, known: Archive | None = None, *, warns: bool = True
) -> Iterator[Archive]:
    """The runs that have a version, newest first and freshly listed.

    `objects` is a store, or the folder of one run in it. `known` is reused if it is among them.
    """
    places = [objects.within(str(folder)) for folder in run_folders(objects)] or [objects]
    for place in reversed(places):
        archive = known if known and known.objects.url == place.url else Archive(place, warns=warns)
        archive.refresh()
        if archive.listed:
            yield archive
