"""What a store holds, and what of that is sound, for `sparsesync inspect` and `verify`."""

from __future__ import annotations

import contextlib
import datetime

import numpy as np

from sparsesync.bindings.checkpoints.census import Census, Facts, changes_of
from sparsesync.bindings.terminal.progress_bar import progress
from sparsesync.control.core.messages import NONE
from sparsesync.control.errors import FormatError, UsageError
from sparsesync.engine.store import audit
from sparsesync.engine.store.manifest import Geometry, Name
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.store.routes import Archive, Pack, archives
from sparsesync.kernels.views import Ints


def describe(url: str) -> Facts:
    """Every run's packs, and the tensors of the newest delta."""
    runs, newest = [], None
    for archive in reversed(runs_in(url)):
        sizes = dict[str, int]()
        for path, size in archive.objects.sizes("").items():
            token = path.split("/")[1] if path.startswith("data/") else path.rpartition(".")[2]
            sizes[token] = sizes.get(token, 0) + size
        rows = [_row(name, archive.pack(name), sizes.get(name.token, 0)) for name in archive.names]
        facts: Facts = {"run": None, "url": archive.objects.url, "versions": rows}
        with contextlib.suppress(FormatError):
            sample = archive.sample()
            facts |= {"run": sample.run, "dense_bytes": sample.geometry.catalog.totals()[1]}
        runs.append(facts | {"bytes": sum(sizes.values())})
        deltas = [
            pack for name in archive.names if name.base != NONE and (pack := archive.pack(name))
        ]
        if deltas:
            name = deltas[-1].name
            newest = {"version": name.version} | _census(deltas[-1]).facts(sizes[name.token])
    return {"runs": runs, "newest_delta": newest}


def verify(url: str) -> Facts:
    """Read and decode all of every run, oldest first."""
    runs = [_audit(archive) for archive in reversed(runs_in(url, warns=False))]
    return {"sound": not any(run["lost"] or run["faults"] for run in runs), "runs": runs}


def _audit(archive: Archive) -> Facts:
    """A writer may be pruning, so what has gone by the end is not held against the store."""
    names = archive.names
    packs = [pack for name in reversed(names) if (pack := archive.pack(name))]
    with progress("verifying", packs[0].geometry.catalog.totals()[1] if packs else 0) as advance:
        whole = audit.rebuildable(archive, names, advance)
    archive.refresh()
    versions = archive.listed.keys() & {name.version for name in names}
    # Retention removes only the oldest versions, so a base that is missing after those is lost.
    oldest = min(versions, default=NONE)
    versions |= {name.base for name in names if name.version in versions and name.base > oldest}
    gone = {name.token for name in names} - {name.token for name in archive.names}
    return {
        "url": archive.objects.url,
        "rebuildable": sorted(versions & whole),
        "lost": sorted(versions - whole),
        "faults": [fault for fault in archive.faults if not any(token in fault for token in gone)],
    }


def runs_in(url: str, *, warns: bool = True) -> list[Archive]:
    """Newest first."""
    objects = Objects(url)
    found = list(archives(objects, warns=warns))
    if not found:
        raise UsageError(f"{objects.url} is not a store, or has no version yet")
    return found


def _row(name: Name, pack: Pack | None, nbytes: int) -> Facts:
    is_anchor = name.base == NONE
    row: Facts = {"version": name.version, "base": None if is_anchor else name.base}
    row |= {"bytes": nbytes, "readable": pack is not None}
    if pack:
        seconds = min(max(pack.written_ns // 10**9, 0), 1 << 33)
        written = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
        lengths = _lengths(pack.geometry)
        density = None if is_anchor else int(_changed(pack).sum()) / max(int(lengths.sum()), 1)
        row |= {"density": density, "merged": pack.merged, "written": written.isoformat()}
    return row


def _lengths(geometry: Geometry) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *(s.lengths for s in geometry.streams)])


def _changed(pack: Pack) -> Ints:
    lengths, segments = _lengths(pack.geometry), pack.entries["segment"]
    changed = np.zeros_like(lengths)
    np.add.at(changed, segments, changes_of(pack.entries["record"], lengths[segments]))
    return np.minimum(changed, lengths)


def _census(pack: Pack) -> Census:
    census, changed = Census(pack.geometry.catalog), _changed(pack)
    for stream in pack.geometry.streams:
        pieces = stream.pieces
        census.share_out(pieces.tensor, pieces.volumes, stream.lengths, changed[stream.numbers()])
    return census
