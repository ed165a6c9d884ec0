"""The codec with no network: two sets of weights to bytes, and back."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from sparsesync.control.errors import FormatError, MismatchError, UsageError, listing
from sparsesync.engine import settings
from sparsesync.engine.codec.change import Change, decode, write
from sparsesync.engine.codec.delta_file import Buffer, Delta, read_delta, write_delta
from sparsesync.engine.layout.boxes import Catalog, segment_length, stored, stream_order
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.region import Region
from sparsesync.engine.memory.weights import Weights
from sparsesync.engine.memory.worker import CallerStreams, KernelsByDevice, advising
from sparsesync.kernels.format import (
    MAX_SEGMENT_BYTES,
    RECORD,
    Form,
    aligned,
    check_records,
    dtype_name,
    plain_size,
)
from sparsesync.kernels.interface import UNLISTED, Changes, Kernels
from sparsesync.kernels.views import Ints, Mask, Table, Views, flat, numbered, starts_of

_ADVICE = "free some, or move the tensors to the host"


@dataclass(frozen=True)
class Encoded:
    """A batch of a stream's segments."""

    #: The stream's tensors, by their rows in the delta's catalog.
    tensors: list[int]
    #: Where each segment starts in the stream, in elements.
    origins: Ints
    dense_bytes: int
    changes: Changes
    records: Table
    bodies: bytes


@dataclass(frozen=True)
class Section:
    """The part of a delta that is one stream. Its records have passed `check_records`."""

    tensors: list[int]
    lengths: Ints
    records: Table
    bodies: memoryview

    def batches(self, region: Region) -> Iterator[tuple[slice, torch.Tensor]]:
        edges = np.concatenate([[0], np.cumsum(aligned(self.records["size"]))])
        for batch in region.batches(_batch_bytes(region)):
            data = np.array(self.bodies[edges[batch.start] : edges[batch.stop]], np.uint8)
            yield batch, torch.from_numpy(data).to(region.device)


def body_bounds(changes: Changes, lengths: Ints, width: int, form: Form) -> Ints:
    """The most bytes that `pack` can write for each segment."""
    dense = (changes.starts == UNLISTED) | ((changes.counts > 0) & (form == Form.DENSE))
    sizes = np.minimum(plain_size(changes.counts, width), lengths * width)
    return aligned(np.where(dense, lengths * width, sizes))


@advising(_ADVICE, torch.cuda.OutOfMemoryError)
def diff(old: Weights, new: Weights, form: Form) -> bytes:
    catalog, batches = encode(old, new, form)
    records, bodies = [np.zeros(0, RECORD)], []
    for batch in batches:
        records.append(batch.records)
        bodies.append(batch.bodies)
    return write_delta(catalog, np.concatenate(records), bodies)


def encode(old: Weights, new: Weights, form: Form) -> tuple[Catalog, Iterator[Encoded]]:
    """The delta's tensors, and its batches, which are made as they are taken."""
    before, after = _whole(old, writable=False), _whole(new, writable=False)
    if lines := _differences(before.catalog, after.catalog, "old", "new"):
        raise MismatchError(listing("old and new do not match", lines))
    catalog = _shared_catalog(before.catalog, after.catalog)
    return catalog, _encode(catalog, before, after, form)


@advising(_ADVICE, torch.cuda.OutOfMemoryError)
def patch(weights: Weights, data: Buffer) -> None:
    delta, live = read_delta(data), _whole(weights, writable=True)
    check_fit(delta.catalog, live.catalog)
    holders, backends = _holders(delta.catalog, live.catalog), KernelsByDevice()
    CallerStreams(live.devices).apply(backends)
    # All of it is decoded and checked before anything is written.
    changes: list[Change] = []
    for section in sections(delta):
        for region in _copies(section, holders, live):
            for batch, bodies in section.batches(region):
                segments, records = np.arange(batch.start, batch.stop), section.records[batch]
                decoded = decode(backends[region.device], region, segments, records, bodies)
                _judge(region, batch, decoded.found == records["base"], decoded.good)
                changes += decoded.changes
    write(changes, backends)
    weights.written(lambda: live.catalog.names)


def rebuild(delta: Delta, base: Weights, out: Weights) -> Iterator[int]:
    """Write the delta's result into `out`, which has the names of `base`, batch by batch.

    Yields the bytes that each batch covered. If it raises, `out` holds nothing of use.
    """
    source, target = _whole(base, writable=False), _whole(out, writable=True)
    check_fit(delta.catalog, source.catalog)
    holders, backends = _holders(delta.catalog, target.catalog), KernelsByDevice()
    for section in sections(delta):
        for old, new in zip(*(_copies(section, holders, x) for x in (source, target)), strict=True):
            kernels = backends[new.device]
            for batch, bodies in section.batches(new):
                views = new.views[batch]
                kernels.copy(old.views[batch], views)
                _judge(new, batch, *advance(kernels, views, section.records[batch], bodies))
                yield views.nbytes


def advance(
    kernels: Kernels, views: Views, records: Table, data: torch.Tensor
) -> tuple[Mask, Mask]:
    """Apply bodies to scratch memory. Returns which segments were at their base, and which are
    now at their result; the others are left as they were."""
    unpacked = kernels.unpack(views, records, data)
    based, dense = unpacked.base == records["base"], records["form"] == Form.DENSE
    good = unpacked.valid & (unpacked.result == records["result"]) & (based | dense)
    if (rows := good & (records["count"] > 0)).any():
        kernels.swap(views[rows], unpacked.changes[rows])
    if (rows := good & dense).any():
        addresses = data.data_ptr() + starts_of(aligned(records["size"]))[rows]
        kernels.copy(flat(views.dtype, addresses, views.lengths[rows]), views[rows])
    return based, good


def check_fit(theirs: Catalog, ours: Catalog) -> None:
    if lines := _differences(ours, theirs, "the base", "the delta"):
        raise MismatchError(listing("the delta is for other tensors", lines))


def segment_count(catalog: Catalog) -> int:
    return sum(math.ceil(total / length) for _, total, length in _sized_streams(catalog))


def sections(delta: Delta) -> Iterator[Section]:
    catalog, records, bodies = delta.catalog, delta.records, delta.bodies
    # First, so that no table is sized by a shape that has no records behind it.
    if (count := segment_count(catalog)) != len(records):
        raise FormatError(f"the delta is damaged: {len(records)} records for {count} segments")
    if aligned(records["size"]).sum() != len(bodies):
        raise FormatError("the delta is damaged: its records do not add up to its bodies")
    for tensors, total, length in _sized_streams(catalog):
        lengths = np.diff(np.arange(0, total, length), append=total)
        own, records = records[: len(lengths)], records[len(lengths) :]
        size = int(aligned(own["size"]).sum())
        try:
            check_records(own, lengths, stored(catalog.dtype(tensors[0])).itemsize, size)
        except ValueError as error:
            raise FormatError(f"the delta is damaged: {error}") from None
        yield Section(tensors, lengths, own, bodies[:size])
        bodies = bodies[size:]


def _encode(catalog: Catalog, before: Live, after: Live, form: Form) -> Iterator[Encoded]:
    backends = KernelsByDevice()
    CallerStreams(before.devices).apply(backends)
    for rows in _streams(catalog):
        base, target = (_region(live, [catalog.names[i] for i in rows]) for live in (before, after))
        if base.device != target.device:
            raise UsageError(f"old is on {base.device}, but new is on {target.device}")
        kernels, size = backends[base.device], min(map(_batch_bytes, (base, target)))
        pairs = zip(base.read(kernels, size), target.read(kernels, size), strict=True)
        for (batch, was), (_, now) in pairs:
            lengths = was.lengths
            changes = kernels.compare(was, now, advance=False, most=lengths, room=lengths.sum())
            out = kernels.empty(int(body_bounds(changes, lengths, was.dtype.itemsize, form).sum()))
            records = kernels.pack(now, changes, form, out)
            bodies = kernels.to_host(out[: aligned(records["size"]).sum()]).numpy().tobytes()
            origins = np.arange(batch.start, batch.stop) * base.length
            yield Encoded(rows, origins, was.nbytes, changes, records, bodies)


def _batch_bytes(region: Region) -> int:
    """Less than a sync's on a GPU, where nothing has been reserved for a batch's temporaries."""
    is_computed = region.live.computed or region.live.unfused
    most = settings.TEMPORARY_BYTES * (1 if is_computed else 4)
    return min(settings.batch_bytes(region.device), most)


def _whole(weights: Weights, *, writable: bool) -> Live:
    live = Live(weights, writable=writable)
    if not np.array_equal(live.boxes.volumes, live.catalog.extents.prod(axis=1)):
        raise UsageError("diff and patch need whole tensors, not shards")
    if not writable:
        weights.prepare()
    live.pin()
    return live


def _differences(ours: Catalog, theirs: Catalog, here: str, there: str) -> list[str]:
    """One name of a tied tensor is enough, on either side: safetensors files drop the others."""
    if (ours.names, ours.shapes, ours.dtypes) == (theirs.names, theirs.shapes, theirs.dtypes):
        return []
    lines = []
    for name, shape, dtype in zip(ours.names, ours.shapes, ours.dtypes, strict=True):
        i = theirs.index.get(name)
        if i is not None and (theirs.shapes[i], theirs.dtypes[i]) != (shape, dtype):
            other = f"{theirs.dtypes[i]}{list(theirs.shapes[i])}"
            lines.append(f"{name}: {dtype}{list(shape)} in {here}, but {other} in {there}")
    for one, another, place in ((ours, theirs, here), (theirs, ours, there)):
        met = {p for name, p in zip(one.names, one.primaries, strict=True) if name in another.index}
        lines += [f"{one.names[i]}: only in {place}" for i in sorted(set(one.primaries) - met)]
    return lines


def _shared_catalog(old: Catalog, new: Catalog) -> Catalog:
    """Sorted by name, with only the names and the ties that hold on both sides."""
    names = sorted(filter(old.index.__contains__, new.names))
    rows = _rows(new, names)
    before, after = np.array(old.primaries)[_rows(old, names)], np.array(new.primaries)[rows]
    pairs = before * len(new.names) + after
    _, firsts, pair = np.unique(pairs, return_index=True, return_inverse=True)
    return Catalog(
        tuple(names),
        tuple(map(new.shapes.__getitem__, rows.tolist())),
        tuple(map(new.dtypes.__getitem__, rows.tolist())),
        tuple(firsts[pair].tolist()),
    )


def _rows(catalog: Catalog, names: Iterable[str]) -> Ints:
    return np.fromiter(map(catalog.index.__getitem__, names), np.int64)


def _streams(catalog: Catalog) -> list[list[int]]:
    """The tensors of each stream, in order: one stream a dtype, then one a tied tensor."""
    volumes, primaries = catalog.extents.prod(axis=1), np.array(catalog.primaries, np.int64)
    rows = stream_order(np.zeros_like(volumes), volumes)
    rows = rows[(volumes[rows] > 0) & (primaries[rows] == rows)]
    is_tied = np.bincount(primaries, minlength=len(primaries))[rows] > 1
    alone, spellings, spelling = rows[~is_tied], *numbered(catalog.dtypes)
    firsts = map(catalog.dtypes.index, spellings)
    held = np.array([dtype_name(stored(catalog.dtype(i))) for i in firsts], str)
    dtypes, dtype = np.unique(held, return_inverse=True)
    streams = [alone[dtype[spelling[alone]] == i].tolist() for i in range(len(dtypes))]
    return [*filter(None, streams), *([row] for row in sorted(rows[is_tied].tolist()))]


def _sized_streams(catalog: Catalog) -> Iterator[tuple[list[int], int, int]]:
    """Each stream's tensors, its elements, and the length of its segments."""
    for rows in _streams(catalog):
        total = sum(catalog.extents[rows].prod(axis=1).tolist())
        yield rows, total, segment_length(stored(catalog.dtype(rows[0])))


def _region(live: Live, names: list[str]) -> Region:
    rows = _rows(live.catalog, names)
    boxes = live.boxes[rows]
    if len(set(boxes.group.tolist())) > 1:
        raise UsageError("diff and patch need the tensors of one dtype to be on one device")
    return Region(live, rows, boxes.offset, boxes.extent, MAX_SEGMENT_BYTES)


def _holders(theirs: Catalog, ours: Catalog) -> dict[int, list[str]]:
    """For each of the delta's tensors, one name for every separate copy that we hold."""
    owners: dict[int, int] = {}
    held = defaultdict(list)
    for name, storage in zip(ours.names, ours.primaries, strict=True):
        if name not in theirs.index:
            continue
        tensor = theirs.primaries[theirs.index[name]]
        if storage not in owners:
            owners[storage] = tensor
            held[tensor].append(name)
        elif owners[storage] != tensor:
            pair = f"{ours.names[storage]} and {name}"
            raise MismatchError(listing("tensors are tied here, but not in the delta", [pair]))
    return held


def _copies(section: Section, holders: dict[int, list[str]], live: Live) -> list[Region]:
    """Only a tied tensor can have several holders, and it has a stream to itself."""
    copies = zip(*(holders[i] for i in section.tensors), strict=True)
    return [_region(live, list(names)) for names in copies]


def _judge(region: Region, batch: slice, based: Mask, good: Mask) -> None:
    if not based.all():
        heading = "wrong base: the delta was made from other values of one of these tensors"
        raise MismatchError(listing(heading, region.names(batch.start + np.flatnonzero(~based))))
    if not good.all():
        raise FormatError("the delta is damaged: a segment does not decode to its digest")
