"""Where a `torch.save` file keeps its tensors. It is only ever loaded with `weights_only`."""

from __future__ import annotations

import errno
import logging
import os
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch

from sparsesync.bindings.checkpoints.mapped import Mapped
from sparsesync.control.errors import FormatError, UsageError, printable

logger = logging.getLogger("sparsesync")

#: Keys under which training scripts and frameworks nest the weights, in order of preference.
NESTS = ("state_dict", "model_state_dict", "model", "module", "weights", "net")

_ZIP, _LEGACY = b"PK\x03\x04", b"\x80"
# Of a zip file's two headers for each entry: where the lengths of the variable parts lie.
_LOCAL, _CENTRAL = struct.Struct("<26x2H"), struct.Struct("<28x3H12x")
_DESCRIBED_AFTER, _DESCRIPTOR = 0x8, b"PK\x07\x08"
_CHUNK_BYTES = 1 << 24


def recognises(file: Mapped) -> bool:
    return file.memory[:4].startswith((_ZIP, _LEGACY))


def read(file: Mapped) -> tuple[dict[str, torch.Tensor], tuple[str, ...]]:
    """The tensors, and the keys that they were nested under."""
    path, extents = file.path, _extents(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = _load(path, mmap=bool(extents))
    except Exception as error:  # It raises many kinds, with advice that does not apply here.
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            text = f"holds a pickled {found[1]}, and only tensors are loaded: save a state dict"
        else:
            text = "is damaged or cut off, or is not a state dict that torch can load safely"
        raise FormatError(f"{path} {text}") from None
    tensors, nest = _state_dict(path, loaded)
    if not extents:
        name = printable(str(path))
        logger.warning("%s is compressed or in torch's old format, so it is loaded whole", name)
        return tensors, nest
    return _remapped(file, tensors, extents), nest


def create(
    path: Path, like: Mapping[str, torch.Tensor], ties: Mapping[str, str], nest: tuple[str, ...]
) -> Mapped:
    """A new file with room for such tensors. Call `seal` once they have been written."""
    # These are never touched, so they take up addresses and no memory.
    blanks = {name: torch.empty(t.shape, dtype=t.dtype, device="cpu") for name, t in like.items()}
    content: object = {name: blanks[ties.get(name, name)] for name in like}
    for key in reversed(nest):
        content = {key: content}
    with open(path, "wb") as file, torch.serialization.skip_data():
        torch.save(content, file)
    return Mapped(path, writable=True)


def seal(file: Mapped) -> None:
    """Give each entry the checksum of what it holds. torch ignores them, but unzip does not."""
    memory = file.memory
    with zipfile.ZipFile(file.path) as archive:
        entries, central = archive.infolist(), archive.start_dir
    for entry in entries:
        start = _start(file, entry)
        end, crc = start + entry.compress_size, 0
        for offset in range(start, end, _CHUNK_BYTES):
            crc = zlib.crc32(memory[offset : min(offset + _CHUNK_BYTES, end)], crc)
            file.shed()
        if entry.flag_bits & _DESCRIBED_AFTER:
            place = end + len(_DESCRIPTOR) * (memory[end : end + 4] == _DESCRIPTOR)
        else:
            place = entry.header_offset + 14
        for offset in (place, central + 16):
            struct.pack_into("<I", memory, offset, crc)
        central += _CENTRAL.size + sum(_CENTRAL.unpack_from(memory, central))


def _start(file: Mapped, entry: zipfile.ZipInfo) -> int:
    lengths: tuple[int, int] = _LOCAL.unpack_from(file.memory, entry.header_offset)
    file.shed()
    return entry.header_offset + _LOCAL.size + sum(lengths)


def _extents(file: Mapped) -> set[tuple[int, int]]:
    """Where each entry starts, and its size. None are given for a file that cannot be mapped."""
    if file.memory[:4] != _ZIP:
        return set()
    try:
        with zipfile.ZipFile(file.path) as archive:
            entries = archive.infolist()
        extents = {(_start(file, entry), entry.compress_size) for entry in entries}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
        raise FormatError(f"{file.path} is cut off: its archive has no sound directory") from None
    # torch would map compressed bytes as if they were the values.
    return set() if any(entry.compress_type for entry in entries) else extents


def _load(path: Path, *, mmap: bool) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except RuntimeError as error:
        if not mmap or os.strerror(errno.ENOMEM) not in str(error):
            raise
    # torch's mapping is private and writable, which Linux refuses for a file larger than memory.
    return torch.load(path, map_location="meta", weights_only=True)


def _state_dict(path: Path, loaded: object) -> tuple[dict[str, torch.Tensor], tuple[str, ...]]:
    nest: tuple[str, ...] = ()
    while isinstance(loaded, Mapping) and len(nest) < len(NESTS):
        key = next((key for key in NESTS if isinstance(loaded.get(key), Mapping)), None)
        if key is None:
            tensors = {
                name: value.detach()
                for name, value in loaded.items()
                if isinstance(name, str) and isinstance(value, torch.Tensor)
            }
            if tensors:
                return tensors, nest
            if "param_groups" in loaded:
                raise FormatError(f"{path} holds an optimizer's state, not a model's weights")
            break
        loaded, nest = loaded[key], (*nest, key)
    raise FormatError(f"{path} has no state dict, at its top or under {', '.join(NESTS)}")


def _remapped(
    file: Mapped, tensors: dict[str, torch.Tensor], extents: set[tuple[int, int]]
) -> dict[str, torch.Tensor]:
    """The same tensors in our own mapping, whose pages can be shed; torch's is private to it."""
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split(maxsplit=5) for line in maps]
    # Start, end and file offset. An inode of 0 is memory that no file backs.
    ranges = [[int(n, 16) for n in (*row[0].split(b"-"), row[2])] for row in rows if row[4] != b"0"]
    moved = dict(tensors)
    for name, tensor in tensors.items():
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            continue
        if not tensor.numel():
            moved[name] = file.tensor(0, tensor.dtype, tensor.shape)
        elif tensor.is_meta:
            storage = tensor.untyped_storage()
            place = getattr(storage, "_checkpoint_offset", -1)
            if (place, storage.nbytes()) not in extents:
                raise UsageError(
                    f"cannot find the values of {name} in {file.path}: they were not saved, or "
                    "the file is larger than memory and needs a newer torch"
                )
            place += int(tensor.storage_offset()) * tensor.itemsize
            moved[name] = file.tensor(place, tensor.dtype, tensor.shape, tensor.stride())
        for i, (start, end, offset) in enumerate(ranges):
            if start <= (address := tensor.data_ptr()) < end:
                place = offset + address - start
                moved[name] = file.tensor(place, tensor.dtype, tensor.shape, tensor.stride())
                ranges.insert(0, ranges.pop(i))  # The next one lies there too.
                break
    return moved
