"""What a store's objects are called and what its manifests hold. No I/O."""

from __future__ import annotations

import functools
import re
import secrets
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from sparsesync.control.core import wire
from sparsesync.control.core.messages import NONE
from sparsesync.control.errors import FormatError
from sparsesync.engine.codec.delta_file import MAX_CATALOG_BYTES, pack_catalog, unpack_catalog
from sparsesync.engine.layout.boxes import Boxes, Catalog, segment_length, stored
from sparsesync.engine.settings import MIN_BUCKET_BYTES
from sparsesync.kernels.format import MAX_SEGMENT_BYTES, RECORD, Digests, aligned, check_records
from sparsesync.kernels.views import Ints, Table, starts_of

MAGIC = b"\x89SSM\r\n\x1a\n"
VERSION = 1
MAX_MANIFEST_BYTES = wire.MAX_MESSAGE_BYTES

#: A record, and where its body lies. Segments are numbered through all of the streams.
ENTRY = np.dtype(
    [("segment", "<u4"), ("part", "<u4"), ("offset", "<u4"), ("crc", "<u4"), ("record", RECORD)]
)

# Magic, version, CRC-32 of all that follows it.
_PREFIX = struct.Struct("<8sII")
_NAME = re.compile(r"([0-9]{1,19})\.(?:anchor|from-([0-9]{1,19}))\.([0-9a-f]{16})")
_RUN_FOLDER = re.compile(r"([0-9]{6,})-([0-9]{8}T[0-9]{6}Z-[0-9a-f]+)")


class RunFolder(NamedTuple):
    """Runs are in the order of their serial numbers, which owe nothing to anyone's clock."""

    serial: int
    run: str

    def __str__(self) -> str:
        return f"{self.serial:06d}-{self.run}"

    @staticmethod
    def parse(text: str) -> RunFolder | None:
        found = _RUN_FOLDER.fullmatch(text)
        return found and RunFolder(int(found[1]), found[2])


class Name(NamedTuple):
    """Of a pack: one way to a version. Names are never reused, so objects never change."""

    version: int
    #: NONE for an anchor, which needs no other version.
    base: int
    token: str

    def __str__(self) -> str:
        kind = "anchor" if self.base == NONE else f"from-{self.base:09d}"
        return f"{self.version:09d}.{kind}.{self.token}"

    @property
    def path(self) -> str:
        return f"versions/{self}"

    @staticmethod
    def parse(text: str) -> Name | None:
        found = _NAME.fullmatch(text)
        name = found and Name(int(found[1]), int(found[2] or NONE), found[3])
        return name if name and name.base < name.version and str(name) == text else None


def new_token(hint: int | None = None) -> str:
    """A delta's token starts with the digest that one of the segments it changes had before.

    So a listing alone tells a reader which deltas may start from the weights that it holds.
    """
    return (secrets.token_hex(4) if hint is None else f"{hint >> 32:08x}") + secrets.token_hex(4)


def oldest_hinted(names: Sequence[Name], digests: Digests) -> int | None:
    """The oldest version from which a delta's token points to one of these digests."""
    deltas = [name for name in names if name.base != NONE]
    hints = np.array([int(name.token[:8], 16) for name in deltas], np.uint64)
    rows = np.flatnonzero(np.isin(hints, digests >> np.uint64(32)))
    return min((deltas[row].base for row in rows), default=None)


def data_folder(token: str) -> str:
    return f"data/{token}"


def part_path(token: str, part: int) -> str:
    return f"{data_folder(token)}/{part:06d}"


@dataclass(frozen=True, eq=False)
class StoredStream:
    """One stream of a store: boxes of one dtype, laid end to end and cut into segments."""

    pieces: Boxes
    dtype: torch.dtype
    #: The number of its first segment, and the elements in each.
    first: int
    lengths: Ints

    def numbers(self, segments: slice | Ints = slice(None)) -> Ints:
        return np.arange(self.first, self.first + len(self.lengths))[segments]


@dataclass(frozen=True)
class Header:
    """The tensors of a run, and how they are cut. Equal in all of the run's manifests."""

    tensors: bytes = field(repr=False)
    #: A compressed table of boxes, whose groups are their streams.
    pieces: bytes = field(repr=False)
    segment_bytes: int

    @staticmethod
    def of(catalog: Catalog, pieces: Boxes, segment_bytes: int) -> Header:
        return Header(pack_catalog(catalog), zlib.compress(pieces.to_bytes()), segment_bytes)


@dataclass(frozen=True, eq=False)
class Geometry:
    """A header, unpacked and checked."""

    catalog: Catalog
    streams: list[StoredStream]
    segment_bytes: int

    @property
    def segments(self) -> int:
        return sum(len(stream.lengths) for stream in self.streams)


@dataclass(frozen=True)
class PackManifest:
    run: str
    version: int
    base: int
    #: How many published versions between `base` and this one the store never got.
    merged: int
    written_ns: int
    header: Header
    #: ENTRY rows by segment. A segment has several if the trainer moved on while it was written.
    entries: bytes = field(repr=False)

    def to_bytes(self) -> bytes:
        # The manifest has its own version, and outlives changes to the protocol's.
        body = wire.pack(self)[1:]
        return _PREFIX.pack(MAGIC, VERSION, zlib.crc32(body)) + body

    @staticmethod
    def from_bytes(data: bytes) -> PackManifest:
        if len(data) < _PREFIX.size or not data.startswith(MAGIC):
            raise FormatError("it is not a manifest")
        (_, version, crc), body = _PREFIX.unpack_from(data), data[_PREFIX.size :]
        if version != VERSION:
            raise FormatError(f"it has format {version}; this release reads format {VERSION}")
        if zlib.crc32(body) != crc:
            raise FormatError("its checksum is wrong")
        return wire.unpack(PackManifest, bytes([wire.VERSION]) + body)

    def checked(self) -> tuple[Geometry, Table]:
        """Its geometry and its entries, fit to be handed to the kernels."""
        if len(self.entries) % ENTRY.itemsize:
            raise FormatError("its table of entries is cut short")
        entries = np.frombuffer(self.entries, ENTRY)
        segments = entries["segment"].astype(np.int64)
        gaps = np.diff(segments, prepend=-1)
        if (gaps[:1] != 1).any() or ((gaps != 0) & (gaps != 1)).any():
            raise FormatError("its entries skip a segment")
        geometry = geometry_of(self.header, int(gaps.sum()))
        for stream in geometry.streams:
            start, stop = np.searchsorted(segments, stream.numbers()[[0, -1]] + (0, 1))
            records = entries["record"][start:stop]
            lengths = stream.lengths[segments[start:stop] - stream.first]
            try:
                size = int(aligned(records["size"]).sum())
                check_records(records, lengths, stream.dtype.itemsize, size)
            except ValueError as error:
                raise FormatError(str(error)) from None
        return geometry, entries


@functools.lru_cache(maxsize=4)
def geometry_of(header: Header, segments: int | None = None) -> Geometry:
    """Of a header from outside, give the number of segments that have entries."""
    catalog = unpack_catalog(header.tensors)
    if not MIN_BUCKET_BYTES <= header.segment_bytes <= MAX_SEGMENT_BYTES:
        raise FormatError(f"segments of {header.segment_bytes} bytes are out of range")
    try:
        table = zlib.decompressobj().decompress(header.pieces, MAX_CATALOG_BYTES)
    except zlib.error:
        raise FormatError("its table of boxes is damaged") from None
    pieces = Boxes.from_bytes(table, catalog)
    covered = np.zeros(len(catalog.names), np.int64)
    np.add.at(covered, pieces.tensor, pieces.volumes)
    needed = catalog.extents.prod(axis=1) * (np.arange(len(covered)) == catalog.primaries)
    if (covered != needed).any() or not pieces.volumes.all():
        raise FormatError("its boxes do not cover its tensors")
    breaks = np.flatnonzero(np.diff(pieces.group)) + 1
    groups = [pieces[rows] for rows in np.split(np.arange(len(pieces)), breaks) if len(rows)]
    cuts = []
    for stream in groups:
        dtype, *others = {stored(catalog.dtype(i)) for i in stream.tensor.tolist()}
        if others:
            raise FormatError("one of its streams mixes dtypes")
        length = segment_length(dtype, header.segment_bytes)
        cuts.append((dtype, sum(stream.volumes.tolist()), length))
    counts = [-(-total // length) for _, total, length in cuts]
    if segments not in (None, sum(counts)):
        raise FormatError(f"it has entries for {segments} of {sum(counts)} segments")
    firsts = starts_of(np.array(counts, np.int64)).tolist()
    streams = [
        StoredStream(stream, dtype, first, np.diff(np.arange(0, total, length), append=total))
        for stream, first, (dtype, total, length) in zip(groups, firsts, cuts, strict=True)
    ]
    return Geometry(catalog, streams, header.segment_bytes)
