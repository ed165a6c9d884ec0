"""The container of a stand-alone delta, which docs/format.md describes."""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass

import msgpack
import numpy as np

from sparsesync.control.errors import FormatError
from sparsesync.engine.layout import MAX_TENSORS, Catalog
from sparsesync.kernels.format import ALIGNMENT, RECORD
from sparsesync.kernels.views import Table

MAGIC = b"\x89SSD\r\n\x1a\n"
VERSION = 1
MAX_CATALOG_BYTES = 1 << 28

# Magic, version, CRC-32 of all that follows it, catalog bytes, records, body bytes.
_PREFIX = struct.Struct("<8sII")
_SIZES = struct.Struct("<IIQ")
_HEAD = _PREFIX.size + _SIZES.size


@dataclass(frozen=True)
class Delta:
    catalog: Catalog
    records: Table
    bodies: memoryview


def write_delta(catalog: Catalog, records: Table, bodies: list[bytes]) -> bytes:
    fields = [catalog.names, catalog.shapes, catalog.dtypes]
    ties = [(i, primary) for i, primary in enumerate(catalog.primaries) if i != primary]
    listed = zlib.compress(msgpack.packb([*fields, ties]))
    parts = [_SIZES.pack(len(listed), len(records), sum(map(len, bodies))), listed]
    parts += [records.tobytes(), bytes(-(_HEAD + len(listed) + records.nbytes) % ALIGNMENT)]
    parts += bodies
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return b"".join([_PREFIX.pack(MAGIC, VERSION, crc), *parts])


def read_delta(data: bytes | bytearray | memoryview) -> Delta:
    view = memoryview(data).cast("B")
    if len(view) < _HEAD or view[: len(MAGIC)] != MAGIC:
        raise FormatError("this is not a sparsesync delta")
    _, version, crc = _PREFIX.unpack_from(view)
    if version != VERSION:
        raise FormatError(f"the delta has format {version}; this release reads format {VERSION}")
    listed, count, body_bytes = _SIZES.unpack_from(view, _PREFIX.size)
    end = _HEAD + listed + count * RECORD.itemsize
    start = end + -end % ALIGNMENT
    if len(view) != start + body_bytes:
        raise FormatError(f"the delta is damaged: {len(view)} bytes, not {start + body_bytes}")
    if zlib.crc32(view[_PREFIX.size :]) != crc:
        raise FormatError("the delta is damaged: its checksum is wrong")
    records = np.frombuffer(view, RECORD, count, _HEAD + listed)
    return Delta(_catalog(view[_HEAD : _HEAD + listed]), records, view[start:])


def _catalog(compressed: memoryview) -> Catalog:
    try:
        raw = zlib.decompressobj().decompress(compressed, MAX_CATALOG_BYTES)
        names, shapes, dtypes, ties = msgpack.unpackb(
            raw, use_list=False, max_array_len=min(MAX_TENSORS, len(raw))
        )
        tied = dict(ties)
        primaries = tuple(tied.get(i, i) for i in range(len(names)))
        kinds = {type(n) for n in (*primaries, *(size for shape in shapes for size in shape))}
        if kinds - {int} or {type(text) for text in (*names, *dtypes)} - {str}:
            raise TypeError("a field has the wrong type")
    except (zlib.error, ValueError, TypeError) as error:
        raise FormatError(f"the delta's list of tensors is damaged: {error}") from None
    catalog = Catalog(tuple(names), tuple(map(tuple, shapes)), tuple(dtypes), primaries)
    catalog.check()
    return catalog
