"""Reads the model in a `torch.distributed.checkpoint` folder, with no process group.

`.metadata` is a pickle that says where each chunk of each tensor lies in the `.distcp` files, and a
chunk is a whole `torch.save` archive with a pickle of its own. torch's reader unpickles the first
with no restriction, so here both are read as inert data. The chunks are then gathered into one
temporary safetensors file, a slab at a time, and that stands in for the folder.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparsesync.bindings.checkpoints import inert, nesting, safetensors_file, torch_file
from sparsesync.bindings.checkpoints.mapped import Mapped, check_present
from sparsesync.bindings.terminal.progress_bar import progress
from sparsesync.control.errors import Error, FormatError

SUFFIXES = (".distcp", ".metadata")
MAX_METADATA_BYTES = 1 << 30
SLAB_BYTES = 32 << 20
#: The most dimensions of a tensor, and the most keys that lead to one.
MAX_LEVELS = 64

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_DTYPES |= {kind: dtype for dtype, kind in torch.storage._dtype_to_storage_type_map().items()}
#: Any dtype can be copied as these.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class _Chunk:
    file: str
    start: int
    length: int
    shape: tuple[int, ...]


#: A tensor's chunks, by their offsets in it. Ranks that hold the same one may each have saved it.
_Chunks = dict[tuple[int, ...], _Chunk]


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name.endswith(SUFFIXES))


def recognises(folder: Path) -> bool:
    return any(path.suffix == ".distcp" for path in files_in(folder))


def gather(folder: Path, key: str | None) -> Mapped:
    """The model's tensors, whole, in a file that has no name any more."""
    outlines, chunks = _survey(folder)
    nest, model = nesting.choose(folder, outlines, key)
    for name, outline in model.items():
        _check_cover(folder, name, outline, chunks[*nest, name])
    sources = {}
    for file in sorted({chunk.file for name in model for chunk in chunks[*nest, name].values()}):
        check_present(folder / file, "is missing: this shard is a part of the checkpoint")
        sources[file] = Mapped(folder / file)
    # Before the disk is asked for as much room as the metadata claims.
    for chunk in (chunk for name in model for chunk in chunks[*nest, name].values()):
        _check_end(sources[chunk.file], chunk)
    held_bytes = sum(len(source.memory) for source in sources.values())
    if sum(outline.nbytes for outline in model.values()) > held_bytes:
        raise FormatError(f"{folder} is damaged: its metadata lists more than its shards hold")
    out = _scratch(folder, model)
    with progress("gathering", len(out.memory)) as advance:
        for name, whole in safetensors_file.read(out).items():
            for offsets, chunk in chunks[*nest, name].items():
                source = sources[chunk.file]
                values = _values(source, chunk, whole.dtype)
                box = tuple(slice(at, at + n) for at, n in zip(offsets, chunk.shape, strict=True))
                for target, slab in _slabs(whole.view(values.dtype)[box], values):
                    target.copy_(slab)
                    source.shed()
                    out.shed()
                    advance(slab.nbytes)
    return out


def _survey(
    folder: Path,
) -> tuple[dict[nesting.KeyPath, torch.Tensor], dict[nesting.KeyPath, _Chunks]]:
    """A save without collectives leaves one metadata file for each rank."""
    paths = [path for path in files_in(folder) if path.name.endswith(".metadata")]
    if not paths:
        raise FormatError(
            f"{folder} is a distributed checkpoint with no .metadata: its save did not finish, "
            "or it was copied without hidden files"
        )
    outlines: dict[nesting.KeyPath, torch.Tensor] = {}
    chunks: dict[nesting.KeyPath, _Chunks] = {}
    for path in [folder / ".metadata"] if folder / ".metadata" in paths else paths:
        check_present(path, "does not exist")
        file = Mapped(path)
        if len(file.memory) > MAX_METADATA_BYTES:
            raise FormatError(f"{path} is larger than {MAX_METADATA_BYTES:,} bytes")
        with _parsing(f"{path} is damaged, or is not a distributed checkpoint's metadata"):
            for keys, outline, own in _described(path, inert.loads(file.memory[:]).state):
                outlines[keys] = outline
                chunks.setdefault(keys, {}).update(own)
    return outlines, chunks


def _described(
    path: Path, metadata: Any
) -> Iterator[tuple[nesting.KeyPath, torch.Tensor, _Chunks]]:
    places, seen = {}, set()
    for index, place in metadata["storage_data"].items():
        if offsets := index.state.get("offset"):
            places[index.state["fqn"], _size(offsets)] = place.state
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.kind != "TensorStorageMetadata":
            continue
        if id(entry.state["chunks"]) in seen:  # A small file could list them without end.
            raise ValueError
        seen.add(id(entry.state["chunks"]))
        properties = entry.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        shape, chunks = _size(entry.state["size"]), {}
        for chunk in entry.state["chunks"]:
            offsets, extent = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            if math.prod(extent):
                chunks[offsets] = _chunk(path, places[name, offsets], extent)
        keys = (metadata.get("planner_data") or {}).get(name, (name,))
        if len(keys) > MAX_LEVELS:
            raise ValueError
        yield tuple(keys), torch.empty(shape, dtype=_DTYPES[dtype.kind], device="meta"), chunks


def _chunk(path: Path, place: Any, shape: tuple[int, ...]) -> _Chunk:
    name = place["relative_path"]
    if name in ("", ".", "..") or os.path.basename(name) != name or "\0" in name:
        raise FormatError(f"{path} names a shard outside its folder: {name!r}")
    if transforms := place.get("transform_descriptors"):
        extension = transforms[0].strip()
        raise FormatError(f"{path} was saved through {extension}: save it with no extension")
    start, length = _numbers((place["offset"], place["length"]))
    return _Chunk(name, start, length, shape)


def _size(size: inert.Inert) -> tuple[int, ...]:
    return _numbers(size.arguments[0])


def _numbers(values: Any) -> tuple[int, ...]:
    if len(values) > MAX_LEVELS or not all(type(n) is int and 0 <= n < 1 << 48 for n in values):
        raise ValueError
    return tuple(values)


def _check_cover(folder: Path, name: str, outline: torch.Tensor, chunks: _Chunks) -> None:
    """Chunks that lie inside the tensor, apart, and add up to its size, leave nothing out."""
    fault = f"{folder} does not hold each element of {name} once: were all of its ranks saved?"
    if sum(math.prod(chunk.shape) for chunk in chunks.values()) != outline.numel():
        raise FormatError(fault)
    if any({len(at), len(chunk.shape)} != {outline.ndim} for at, chunk in chunks.items()):
        raise FormatError(fault)
    lows = np.array(list(chunks), np.int64)
    highs = lows + np.array([chunk.shape for chunk in chunks.values()], np.int64)
    for i, (low, high) in enumerate(zip(lows, highs, strict=True)):
        overlaps = ((lows[:i] < high) & (low < highs[:i])).all(axis=1)
        if (high > outline.shape).any() or overlaps.any():
            raise FormatError(fault)


def _scratch(folder: Path, model: dict[str, torch.Tensor]) -> Mapped:
    with tempfile.TemporaryDirectory(prefix="sparsesync-") as place:
        try:
            return safetensors_file.create(Path(place, "model.safetensors"), model, {})
        except OSError as error:
            where = f"{tempfile.gettempdir()}, where {folder} is gathered (TMPDIR moves it)"
            raise OSError(error.errno, error.strerror, where) from None


def _check_end(file: Mapped, chunk: _Chunk) -> None:
    if (end := chunk.start + chunk.length) > len(file.memory):
        raise FormatError(f"{file.path} is cut off: it has {len(file.memory):,} of {end:,} bytes")


def _values(file: Mapped, chunk: _Chunk, dtype: torch.dtype) -> torch.Tensor:
    """The chunk where it lies in its file, as integers of the same width."""
    end, width = chunk.start + chunk.length, dtype.itemsize
    with (
        _parsing(f"{file.path} is damaged, or holds no plain tensor at byte {chunk.start:,}"),
        zipfile.ZipFile(_FileRange(file, chunk.start, end)) as archive,
    ):
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type for entry in entries.values()):
            raise ValueError
        made = inert.loads(archive.read(entries["data.pkl"]))
        if made.kind not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            raise ValueError
        storage, first, shape, strides = made.arguments[:4]
        # Version 3 is for the dtypes that have no class of storage.
        kind = made.arguments[6].kind if made.kind.endswith("3") else storage[1].kind
        if _DTYPES[kind] != dtype:
            fault = f"has {_DTYPES[kind]} at byte {chunk.start:,}, where the metadata says {dtype}"
            raise FormatError(f"{file.path} {fault}: are they from different saves?")
        first, *strides = _numbers((first, *strides))
        last = first + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        entry = entries["data/" + storage[2]]
        if tuple(shape) != chunk.shape or (last + 1) * width > entry.compress_size:
            raise ValueError
        start = torch_file.entry_start(file, chunk.start + entry.header_offset)
        return file.tensor(start + first * width, _BITS[width], chunk.shape, tuple(strides))


def _slabs(
    target: torch.Tensor, source: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if source.nbytes <= SLAB_BYTES:
        yield target, source
        return
    axis = next(axis for axis, size in enumerate(source.shape) if size > 1)
    for halves in zip(target.chunk(2, axis), source.chunk(2, axis), strict=True):
        yield from _slabs(*halves)


@contextlib.contextmanager
def _parsing(fault: str) -> Iterator[None]:
    """Inert data has no types to check, so any failure in reading it is the file's fault."""
    try:
        yield
    except Error:
        raise
    except Exception:
        raise FormatError(fault) from None


class _FileRange(io.RawIOBase):
    """A range of a mapped file, as a file of its own."""

    def __init__(self, file: Mapped, start: int, end: int) -> None:
        self._memory, self._start, self._size, self._at = file.memory, start, end - start, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._at + size, self._size)
        data = self._memory[self._start + self._at : self._start + stop]
        self._at += len(data)
        return data
