"""Output that appears whole or not at all: it is made beside its place, and then renamed."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from sparsesync.bindings.checkpoints import nesting, safetensors_file, torch_file
from sparsesync.bindings.checkpoints.mapped import Mapped
from sparsesync.bindings.checkpoints.reading import TORCH_SUFFIXES, Checkpoint, CheckpointPart
from sparsesync.control.errors import UsageError
from sparsesync.engine.store.objects import sync_folder

#: Beside the weights, larger files are not configuration, and these belong to another step.
MAX_COMPANION_BYTES = 1 << 28
_NOT_COMPANIONS = re.compile(
    r"^\.|^trainer_state\.json$"
    r"|\.(safetensors|bin|pt|pth|ckpt|pkl|distcp|metadata|gguf|h5|msgpack|onnx|delta|index\.json)$"
)
_COMPANION_FOLDERS = ("additional_chat_templates",)


@contextlib.contextmanager
def atomically(out: Path, inputs: Sequence[Path], *, folder: bool = False) -> Iterator[Path]:
    """The path to write to. A file at `out` is replaced; a folder only if it is empty."""
    target = Path(os.path.realpath(out))
    if any(target == Path(os.path.realpath(path)) for path in inputs):
        raise UsageError(f"{out} is also an input: choose another output")
    if target.is_dir() and (not folder or any(target.iterdir())):
        raise UsageError(f"{out} is a folder that is " + ("not empty" if folder else "in the way"))
    if target.exists() and not target.is_dir() and (folder or not target.is_file()):
        raise UsageError(f"{out} exists, and is not a " + ("folder" if folder else "regular file"))
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if folder:
            draft.mkdir()
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        os.replace(draft, target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or ".partial" in str(error):
            raise OSError(error.errno, error.strerror, str(out)) from None
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            draft.unlink()
    sync_folder(target.parent)


def is_torch_name(path: Path) -> bool:
    return path.suffix.lower() in TORCH_SUFFIXES


def is_file_name(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors" or is_torch_name(path)


def blank_file(
    path: Path,
    like: Mapping[str, torch.Tensor],
    ties: Mapping[str, str],
    nest: tuple[str, ...] | None,
) -> CheckpointPart:
    """With no `nest` it is safetensors, which keeps one name of a tie and notes the rest."""
    if nest is not None:
        file = torch_file.create(path, like, ties, nest)
        return CheckpointPart(file, *torch_file.read(file, nesting.spelled(nest)))
    kept = {name: tensor for name, tensor in like.items() if name not in ties}
    return CheckpointPart.read(safetensors_file.create(path, kept, ties))


def blank_twin(path: Path, part: CheckpointPart, ties: Mapping[str, str]) -> CheckpointPart:
    """A file in the format of `part`, with room for its tensors."""
    if part.nest is None:
        return CheckpointPart.read(safetensors_file.mirror(path, part.file))
    own = {alias: name for alias, name in ties.items() if {alias, name} <= part.tensors.keys()}
    return blank_file(path, part.tensors, own, part.nest)


def finish(checkpoint: Checkpoint) -> None:
    for part in checkpoint.parts:
        if part.nest is not None:
            torch_file.seal(part.file)
        _flush(part.file)


def copy_companions(source: Path, target: Path) -> None:
    """The config, the tokenizer and their like. Links are followed, as a hub cache needs."""
    for path in sorted(source.iterdir()):
        if path.name in _COMPANION_FOLDERS and path.is_dir():
            (target / path.name).mkdir()
            copy_companions(path, target / path.name)
        elif _NOT_COMPANIONS.search(path.name.lower()) or (target / path.name).exists():
            continue
        elif path.is_symlink() and not path.exists():
            raise UsageError(f"{path} is a link to {path.readlink()}, which is missing")
        elif path.is_file() and path.stat().st_size <= MAX_COMPANION_BYTES:
            shutil.copyfile(path, target / path.name)


def _flush(file: Mapped) -> None:
    file.memory.flush()
    file.shed()


def _sync(path: Path) -> None:
    if path.is_dir():
        sync_folder(path)
    else:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
