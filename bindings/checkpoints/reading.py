"""Finds the weights in a file or a folder, as people really keep them."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from sparsesync.bindings.checkpoints import distributed, safetensors_file, torch_file
from sparsesync.bindings.checkpoints.mapped import Mapped, check_present
from sparsesync.bindings.checkpoints.nesting import TRAINING_STATE
from sparsesync.control.errors import FormatError, UsageError
from sparsesync.engine.codec.delta_file import MAGIC

TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
WEIGHT_SUFFIXES = (".safetensors", *TORCH_SUFFIXES, ".distcp", ".gguf", ".h5", ".msgpack", ".onnx")
MAX_INDEX_BYTES = 1 << 28

#: In the order in which transformers looks for them.
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
#: As verl, DeepSpeed, Megatron and torch's safetensors writer name the files of one rank.
_RANK = re.compile(r"rank_?[0-9]+|^shard-[0-9]+-")
#: Where accelerate puts a distributed checkpoint.
_FSDP_FOLDER = "pytorch_model_fsdp_0"
_SHARD = re.compile(r"(.*-)([0-9]{1,6})(-of-([0-9]{1,6})\.\w+)")


@dataclass(frozen=True)
class CheckpointPart:
    file: Mapped
    tensors: dict[str, torch.Tensor]
    #: Of a torch file, the keys that its state dict lies under. None for safetensors.
    nest: tuple[str, ...] | None

    @staticmethod
    def read(file: Mapped, key: str | None = None) -> CheckpointPart:
        if safetensors_file.recognises(file):
            return CheckpointPart(file, safetensors_file.read(file), None)
        if torch_file.recognises(file):
            torch_file.check_torch(file.path)
            return CheckpointPart(file, *torch_file.read(file, key))
        if file.memory[: len(MAGIC)] == MAGIC:
            raise UsageError(f"{file.path} is a delta, where a checkpoint is needed")
        if file.memory[:4] == b"GGUF":
            raise FormatError(f"{file.path} is a GGUF file: use the weights that it was made from")
        if file.memory[:256].lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise FormatError(f"{file.path} is a web page, not weights: its download failed")
        raise FormatError(f"{file.path} is neither a safetensors nor a torch file, or is cut off")


@dataclass(frozen=True)
class Checkpoint:
    parts: list[CheckpointPart]
    #: None for a single file.
    folder: Path | None = None
    index: Path | None = None
    #: The files of a distributed checkpoint, for which the one part stands in.
    gathered: tuple[Path, ...] = ()

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for part in self.parts for name, tensor in part.tensors.items()}

    @property
    def files(self) -> list[Path]:
        """All that was read."""
        own = self.gathered or [part.file.path for part in self.parts]
        return [*own, *([self.index] if self.index else [])]

    def unread(self) -> list[Path]:
        """Files in its folder, or up to two folders below, that seem to hold other weights."""
        read = set(self.files)
        return (
            [path for path in _weights_below(self.folder) if path not in read]
            if self.folder
            else []
        )

    def shed(self) -> None:
        for part in self.parts:
            part.file.shed()


def open_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """`key` says where the model lies, in a training checkpoint that holds more than one."""
    if path.name.endswith(distributed.SUFFIXES) and path.is_file():
        path = path.parent
    if path.is_dir():
        folder = model_folder(path)
        if sharded := distributed_folder(folder):
            part = CheckpointPart.read(distributed.gather(sharded, key))
            return Checkpoint([part], folder, gathered=tuple(distributed.files_in(sharded)))
        paths = _weights_in(folder)
    elif path.name.endswith(".index.json"):
        folder, paths = path.parent, [path]
    else:
        check_present(path, "does not exist")
        return Checkpoint([CheckpointPart.read(Mapped(path), key)])
    index, listed = None, {}
    if paths[0].name.endswith(".index.json"):
        index, listed = paths[0], _weight_map(paths[0])
        paths = [folder / name for name in sorted(set(listed.values()))]
    for shard in paths:
        check_present(shard, "is missing: this shard is a part of the checkpoint")
    parts, homes = [CheckpointPart.read(Mapped(shard), key) for shard in paths], dict[str, Path]()
    for part in parts:
        for name in part.tensors:
            if homes.setdefault(name, part.file.path) != part.file.path:
                raise FormatError(f"{name} is in both {homes[name]} and {part.file.path}")
    for name, shard_name in listed.items():
        if name not in homes:
            raise FormatError(f"{folder / shard_name} lacks {name}, which the index puts there")
    return Checkpoint(parts, folder, index)


def model_folder(folder: Path) -> Path:
    """The folder itself or, of one model's folder in a hub cache, its current snapshot."""
    main = folder / "refs" / "main"
    if not (main.is_file() and (folder / "snapshots").is_dir()):
        return folder
    with open(main, errors="replace") as file:
        return folder / "snapshots" / re.sub(r"\W", "", file.read(64))


def distributed_folder(folder: Path) -> Path | None:
    """The distributed checkpoint that a folder is or has, unless it has merged weights too."""
    if any((folder / name).exists() for name in _USUAL):
        return None
    places = (folder, folder / _FSDP_FOLDER)
    return next((path for path in places if path.is_dir() and distributed.recognises(path)), None)


def is_ignored(name: str | Path) -> bool:
    """Of a path within a checkpoint's folder: it is hidden, or holds training state."""
    return any(part.startswith(".") or TRAINING_STATE.search(part) for part in Path(name).parts)


def _weights_below(folder: Path) -> list[Path]:
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in sorted(folder.glob(pattern)))
    weights = (path for path in paths if path.name.lower().endswith(WEIGHT_SUFFIXES))
    return [path for path in weights if not is_ignored(path.relative_to(folder))]


def _weights_in(folder: Path) -> list[Path]:
    """One file, one index, or the shards of a set that has no index."""
    names = sorted(path.name for path in folder.iterdir() if not path.is_dir())
    if usual := [name for name in _USUAL if name in names]:
        return [folder / usual[0]]
    names = [name for name in names if not is_ignored(name)]
    for suffixes in ((".index.json",), (".safetensors",), TORCH_SUFFIXES):
        found = [name for name in names if name.lower().endswith(suffixes)]
        if found and (shard := _SHARD.fullmatch(found[0])):
            stem, number, rest, count = shard.groups()
            shards = [f"{stem}{i + 1:0{len(number)}d}{rest}" for i in range(int(count))]
            if set(found) <= set(shards):
                return [folder / name for name in shards]
        if found[1:] and all(map(_RANK.search, found)):
            raise UsageError(
                f"{folder} has a file for each rank, as {found[0]}: {torch_file.MERGE}"
            )
        if found[1:]:
            raise UsageError(f"{folder} has several checkpoints; name one: {', '.join(found[:4])}")
        if found:
            return [folder / found[0]]
    if others := [str(path.relative_to(folder)) for path in _weights_below(folder)]:
        places = list(dict.fromkeys(os.path.dirname(name) or name for name in others))
        raise UsageError(f"{folder} is not itself a checkpoint, but has {', '.join(places[:4])}")
    raise UsageError(f"{folder} has no weights: no .safetensors, .bin or .pt file")


def _weight_map(index: Path) -> dict[str, str]:
    check_present(index, "does not exist")
    try:
        listed = json.loads(Mapped(index).memory[:MAX_INDEX_BYTES])["weight_map"]
        shards = set(listed.values())
    except FormatError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        shards = set()
    if not shards:
        raise FormatError(f"{index} is damaged or cut off: it has no weight_map")
    for name in shards:
        # These are also where `apply` writes.
        if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
            raise FormatError(f"{index} names a shard outside its folder: {name!r}")
    return dict(listed)
