"""Reads the checkpoint that an engine started from, a tensor at a time."""

from __future__ import annotations

import logging
from pathlib import Path

import torch
from safetensors import safe_open

from sparsesync.bindings.placement.weights import TensorReader

logger = logging.getLogger("sparsesync")


def stored_checkpoint(
    model: str, load_format: str, cache: str | None, revision: str | None
) -> TensorReader | None:
    """`model` is a folder, or the name of a model in the local Hugging Face cache."""
    folder = None if load_format == "dummy" else _folder(model, cache, revision)
    homes: dict[str, Path] = {}
    for file in sorted(folder.glob("*.safetensors")) if folder else ():
        with safe_open(file, "pt") as tensors:
            homes.update(dict.fromkeys(tensors.keys(), file))
    if not homes:
        logger.warning("the engine has no safetensors checkpoint to check its placement against")
        return None

    def read(name: str) -> torch.Tensor | None:
        if name not in homes:
            return None
        with safe_open(homes[name], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        return tensor

    return read


def _folder(model: str, cache: str | None, revision: str | None) -> Path | None:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    for name in ("model.safetensors", "model.safetensors.index.json"):
        try:
            found = try_to_load_from_cache(model, name, cache_dir=cache, revision=revision)
        except ValueError:  # Not the name of a model, but a URL, say.
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None
