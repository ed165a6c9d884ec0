"""The codec with no network: two sets of weights to bytes, and back."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch

from sparsesync.control.errors import FormatError, MismatchError, UsageError, listing
from sparsesync.engine import settings
from sparsesync.engine.change import Change, decode
from sparsesync.engine.delta_file import Delta, read_delta, write_delta
from sparsesync.engine.layout import Catalog, stored, stream_order
from sparsesync.engine.live import Live
from sparsesync.engine.region import Region
from sparsesync.engine.weights import Weights
from sparsesync.engine.worker import Order, Toolbox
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
from sparsesync.kernels.views import Ints, Table


def body_bounds(changes: Changes, lengths: Ints, width: int, form: Form) -> Ints:
    """The most bytes that `pack` can write for each segment."""
    dense = (changes.starts == UNLISTED) | ((changes.counts > 0) & (form == Form.DENSE))
    sizes = np.minimum(plain_size(changes.counts, width), lengths * width)
    return aligned(np.where(dense, lengths * width, sizes))


def diff(old: Weights, new: Weights, form: Form) -> bytes:
    before, after = _whole(old, writable=False), _whole(new, writable=False)
    lines = after.catalog.differences(before.catalog, "new", before.catalog.names)
    lines += [f"{n}: only in new" for n in after.catalog.names if n not in before.catalog.index]
    if lines:
        raise MismatchError(listing("old and new do not match", list(dict.fromkeys(lines))))
    catalog = _shared_catalog(before.catalog, after.catalog)
    tools = Toolbox()
    Order(before.devices).apply(tools)
    records, bodies = [np.zeros(0, RECORD)], []
    for rows in _streams(catalog):
        base, target = (_region(live, [catalog.names[i] for i in rows]) for live in (before, after))
        if base.device != target.device:
            raise UsageError(f"old is on {base.device}, but new is on {target.device}")
        kernels, size = tools[base.device], settings.batch_bytes(base.device)
        pairs = zip(base.read(kernels, size), target.read(kernels, size), strict=True)
        for (_, was), (_, now) in pairs:
            lengths = was.lengths
            changes = kernels.compare(was, now, advance=False, most=lengths, room=lengths.sum())
            out = kernels.empty(int(body_bounds(changes, lengths, was.dtype.itemsize, form).sum()))
            records.append(kernels.pack(now, changes, form, out))
            bodies.append(out[: aligned(records[-1]["size"]).sum()].cpu().numpy().tobytes())
    return write_delta(catalog, np.concatenate(records), bodies)


def patch(weights: Weights, data: bytes | bytearray | memoryview) -> None:
    delta, live = read_delta(data), _whole(weights, writable=True)
    if lines := delta.catalog.differences(live.catalog, "the delta", live.catalog.names):
        raise MismatchError(listing("the delta is for other tensors", lines))
    tools = Toolbox()
    Order(live.devices).apply(tools)
    changes = _stage(delta, live, tools)
    for change in changes:
        change.write(tools[change.region.device])
    weights.written(lambda: live.catalog.names)


def _whole(weights: Weights, *, writable: bool) -> Live:
    live = Live(weights, writable=writable)
    if not np.array_equal(live.boxes.extent, live.catalog.extents):
        raise UsageError("diff and patch need whole tensors, not shards")
    if not writable:
        weights.prepare()
    live.pin()
    return live


def _shared_catalog(old: Catalog, new: Catalog) -> Catalog:
    """Sorted by name, with only the ties that hold on both sides."""
    names = sorted(new.names)
    first: dict[tuple[int, int], int] = {}
    rows = [new.index[name] for name in names]
    keys = [(old.primaries[old.index[n]], new.primaries[new.index[n]]) for n in names]
    return Catalog(
        tuple(names),
        tuple(new.shapes[i] for i in rows),
        tuple(new.dtypes[i] for i in rows),
        tuple(first.setdefault(key, i) for i, key in enumerate(keys)),
    )


def _streams(catalog: Catalog) -> list[list[int]]:
    """The tensors of each stream, in order: one stream a dtype, then one a tied tensor."""
    volumes = catalog.extents.prod(axis=1)
    tied = {primary for i, primary in enumerate(catalog.primaries) if i != primary}
    streams = defaultdict(list)
    for i in stream_order(np.zeros_like(volumes), volumes).tolist():
        if volumes[i] and catalog.primaries[i] == i:
            streams[i if i in tied else -1, dtype_name(stored(catalog.dtype(i)))].append(i)
    return [streams[key] for key in sorted(streams)]


def _region(live: Live, names: list[str]) -> Region:
    rows = np.array([live.catalog.index[name] for name in names], np.int64)
    boxes = live.boxes[rows]
    if len(set(boxes.group.tolist())) > 1:
        raise UsageError("diff and patch need the tensors of one dtype to be on one device")
    return Region(live, rows, boxes.offset, boxes.extent, MAX_SEGMENT_BYTES)


def _holders(theirs: Catalog, ours: Catalog) -> dict[int, list[str]]:
    """For each of the delta's tensors, one name for every separate copy that we hold."""
    owners: dict[int, int] = {}
    held = defaultdict(list)
    for name, storage in zip(ours.names, ours.primaries, strict=True):
        tensor = theirs.primaries[theirs.index[name]]
        if storage not in owners:
            owners[storage] = tensor
            held[tensor].append(name)
        elif owners[storage] != tensor:
            pair = f"{ours.names[storage]} and {name}"
            raise MismatchError(listing("tensors are tied here, but not in the delta", [pair]))
    return held


def _stage(delta: Delta, live: Live, tools: Toolbox) -> list[Change]:
    """Decode and check all of a delta, before anything is written."""
    holders = _holders(delta.catalog, live.catalog)
    changes: list[Change] = []
    records, bodies = delta.records, delta.bodies
    for rows in _streams(delta.catalog):
        # Only a tied tensor can have several holders, and it has a stream to itself.
        copies = zip(*(holders[i] for i in rows), strict=True)
        regions = [_region(live, list(names)) for names in copies]
        lengths, width = regions[0].lengths, regions[0].dtype.itemsize
        own, records = records[: len(lengths)], records[len(lengths) :]
        size = min(int(aligned(own["size"]).sum()), len(bodies))
        try:
            check_records(own, lengths, width, size)
        except ValueError as error:
            raise FormatError(f"the delta is damaged: {error}") from None
        for region in regions:
            changes += _decode(tools[region.device], region, own, bodies)
        bodies = bodies[size:]
    if len(records) or len(bodies):
        raise FormatError("the delta is damaged: it has more segments than its tensors")
    return changes


def _decode(kernels: Kernels, region: Region, records: Table, bodies: memoryview) -> list[Change]:
    changes: list[Change] = []
    edges = np.concatenate([[0], np.cumsum(aligned(records["size"]))])
    for batch in region.batches(settings.batch_bytes(region.device)):
        data = torch.from_numpy(np.array(bodies[edges[batch.start] : edges[batch.stop]], np.uint8))
        segments = np.arange(batch.start, batch.stop)
        decoded = decode(kernels, region, segments, records[batch], data.to(region.device))
        if (wrong := decoded.found != records["base"][batch]).any():
            heading = "wrong base: the delta was made from other values of one of these tensors"
            raise MismatchError(listing(heading, region.names(segments[wrong])))
        if not decoded.good.all():
            raise FormatError("the delta is damaged: a segment does not decode to its digest")
        changes += decoded.changes
    return changes
