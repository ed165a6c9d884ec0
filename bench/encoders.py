"""The delta encodings that the codec benchmark compares.

The baselines work on large slices of one buffer and carry neither names nor checksums, which
flatters them. sparsesync's bytes and times include both.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

import numpy as np
import torch

import sparsesync
from sparsesync.bench.model import ModelSpec

#: Small enough that the temporaries of a slice stay in a CPU's cache.
HOST_SLICE = 1 << 21
#: Large enough to hide a GPU's launches and its wait for each count.
DEVICE_SLICE = 1 << 28


class ComparedEncoder(Protocol):
    def encode(self, old: ModelSpec, new: ModelSpec) -> tuple[Any, int]:
        """A delta, and its size in bytes."""

    def apply(self, model: ModelSpec, delta: Any) -> None: ...


def slices(model: ModelSpec) -> tuple[torch.Tensor, ...]:
    return torch.split(model.words, DEVICE_SLICE if model.buffer.is_cuda else HOST_SLICE)


def _arrays(*models: ModelSpec) -> Iterator[tuple[Any, ...]]:
    return zip(*([part.numpy() for part in slices(model)] for model in models), strict=True)


def changed_in(old: torch.Tensor, new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int32 indices at which two slices differ, and the new values there."""
    indices = (old != new).nonzero()[:, 0]
    return indices.int(), new.index_select(0, indices)


def scatter(words: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    words.index_copy_(0, indices.long(), values)


class SparseSyncEncoder:
    def __init__(self, encoding: Literal["compact", "plain"]) -> None:
        self.encoding = encoding

    def encode(self, old: ModelSpec, new: ModelSpec) -> tuple[Any, int]:
        delta = sparsesync.diff(old.tensors, new.tensors, encoding=self.encoding)
        return delta, len(delta)

    def apply(self, model: ModelSpec, delta: Any) -> None:
        sparsesync.patch(model.tensors, delta)


class IndexValue:
    """torch's compare and `nonzero`, with an int32 index and a value for each change."""

    def encode(self, old: ModelSpec, new: ModelSpec) -> tuple[Any, int]:
        delta = list(map(changed_in, slices(old), slices(new)))
        return delta, sum(indices.nbytes + values.nbytes for indices, values in delta)

    def apply(self, model: ModelSpec, delta: Any) -> None:
        for words, (indices, values) in zip(slices(model), delta, strict=True):
            scatter(words, indices, values)


class _Zstd:
    def __init__(self) -> None:
        import zstandard

        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


class XorZstd(_Zstd):
    """The XOR of old and new, all of it, through zstd at level 1."""

    def encode(self, old: ModelSpec, new: ModelSpec) -> tuple[Any, int]:
        delta = [self.compress((before ^ after).data) for before, after in _arrays(old, new)]
        return delta, sum(map(len, delta))

    def apply(self, model: ModelSpec, delta: Any) -> None:
        for (words,), frame in zip(_arrays(model), delta, strict=True):
            words ^= np.frombuffer(self.decompress(frame), words.dtype)


class GapsZstd(_Zstd):
    """Gaps between changes as bytes, and zigzagged differences in byte planes, through zstd.

    A gap of 255 or more is a run of bytes of 255, and then the remainder.
    """

    def encode(self, old: ModelSpec, new: ModelSpec) -> tuple[Any, int]:
        delta = []
        for before, after in _arrays(old, new):
            at = np.flatnonzero(before != after)
            runs, remainders = np.divmod(np.diff(at, prepend=0), 255)
            gaps = np.full(len(at) + runs.sum(), 255, np.uint8)
            gaps[np.cumsum(runs + 1) - 1] = remainders
            moves = after[at] - before[at]
            zigzag = (moves << 1) ^ (moves >> (8 * moves.itemsize - 1))
            planes = zigzag.view(np.uint8).reshape(-1, moves.itemsize).T
            delta.append([self.compress(stream.tobytes()) for stream in (gaps, *planes)])
        return delta, sum(len(frame) for frames in delta for frame in frames)

    def apply(self, model: ModelSpec, delta: Any) -> None:
        for (words,), frames in zip(_arrays(model), delta, strict=True):
            gaps, *planes = (np.frombuffer(self.decompress(frame), np.uint8) for frame in frames)
            at = np.cumsum(gaps, dtype=np.int64)[gaps != 255]
            zigzag = np.stack(planes, axis=1).view(f"<u{words.itemsize}")[:, 0]
            words[at] += ((zigzag >> 1) ^ -(zigzag & 1)).view(words.dtype)


class Fireworks:
    """`fireworks-delta-compression` in its format arc_v3, a tensor at a time as its API goes."""

    MODULE = "fireworks_delta_compression"

    def __init__(self) -> None:
        # It races several encoders and drops the slower ones. Let all finish, for its fewest bytes.
        os.environ.setdefault("ARC3_CANDIDATE_WAIT_MULTIPLIER", "1000")
        self.library = importlib.import_module(self.MODULE)
        warnings.filterwarnings("ignore", "The given buffer is not writable", module=self.MODULE)

    def encode(self, old: ModelSpec, new: ModelSpec) -> tuple[Any, int]:
        compress = self.library.delta_compress
        delta = {
            name: compress(src=before, dst=new.tensors[name], compression_format="arc_v3")
            for name, before in old.tensors.items()
        }
        return delta, sum(data.nbytes for data, _ in delta.values())

    def apply(self, model: ModelSpec, delta: Any) -> None:
        for name, (data, checksum) in delta.items():
            tensor = model.tensors[name]
            restored = self.library.delta_decompress(
                src=tensor, compressed_diff=data, checksum=checksum, compression_format="arc_v3"
            )
            tensor.copy_(restored)


def encoders_for(device: torch.device) -> tuple[dict[str, ComparedEncoder], list[str]]:
    """The encoders that can run, and a note on each one that is not installed."""
    encoders: dict[str, ComparedEncoder] = {
        "sparsesync": SparseSyncEncoder("compact"),
        "sparsesync, plain": SparseSyncEncoder("plain"),
        "index + value": IndexValue(),
    }
    optional: list[tuple[str, Callable[[], ComparedEncoder], str]] = [
        ("XOR + zstd", XorZstd, "zstandard"),
        ("gaps + zigzag + zstd", GapsZstd, "zstandard"),
        ("fireworks arc_v3", Fireworks, Fireworks.MODULE),
    ]
    notes = []
    for name, encoder, module in optional if device.type == "cpu" else []:
        if importlib.util.find_spec(module):
            encoders[name] = encoder()
        else:
            notes.append(f"{name} is left out: pip install {module.replace('_', '-')}")
    return encoders, notes
