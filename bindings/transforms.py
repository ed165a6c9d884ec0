"""Serves something other than what the trainer stores, and leaves the trainer untouched."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sparsesync.bindings.models.described import Described, Dtypes, Model, described, glob
from sparsesync.bindings.models.formats.configs import checked_block, chosen_by
from sparsesync.bindings.models.formats.format import Format
from sparsesync.bindings.models.formats.fp4 import ModelOptNvfp4, Mxfp4, Nvfp4
from sparsesync.bindings.models.formats.fp8 import BlockFp8, ChannelFp8
from sparsesync.bindings.models.formats.weights import Quantized
from sparsesync.bindings.models.sources import ModuleSource
from sparsesync.control.errors import UsageError
from sparsesync.engine.memory.weights import Weights

__all__ = [
    "BlockFp8",
    "ChannelFp8",
    "Format",
    "ModelOptNvfp4",
    "Mxfp4",
    "Nvfp4",
    "fp8",
    "from_config",
    "quantize",
    "unmerged",
]


def from_config(
    model: Model,
    config: Any,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    dtype: Dtypes = None,
    group: dist.ProcessGroup | None = None,
    keep_scales: bool = False,
) -> Weights:
    """Serves the model as the engine's checkpoint stores it. See `quantize` for the last options.

    Args:
        config: The checkpoint's `quantization_config`, or the model config that holds it.
        checkpoint: The checkpoint's folder. It says exactly which matrices are quantized, and has
            the calibrated scales of activations, if the config calls for any.
    """
    choose, constants = chosen_by(config, None if checkpoint is None else Path(checkpoint))
    return Quantized(
        described(model).serving(dtype), choose, constants, group, keep_scales=keep_scales
    )


def quantize(
    model: Model,
    format: Format,
    names: str | Sequence[str],
    *,
    dtype: Dtypes = None,
    group: dist.ProcessGroup | None = None,
    keep_scales: bool = False,
    constants: Mapping[str, torch.Tensor] | None = None,
) -> Weights:
    """Serves the matrices that match the glob patterns `names` in `format`.

    Args:
        dtype: The publisher's option, which here applies before quantizing.
        group: The trainer's ranks. It is needed if a scale covers weights on several of them.
        keep_scales: Keep each scale for as long as it fits. Updates are then smaller, and the
            bits differ from those of a fresh quantization.
        constants: More tensors to serve as they are, such as calibrated scales of activations.
    """
    if not isinstance(format, Format):
        raise UsageError(f"format is an instance of a Format, such as BlockFp8(), not {format!r}")
    checked_block(getattr(format, "block", None))
    patterns = [glob(name) for name in ([names] if isinstance(names, str) else names)]

    def choose(name: str, shape: tuple[int, ...]) -> Format | None:
        return format if any(pattern.match(name) for pattern in patterns) else None

    weights = described(model).serving(dtype)
    return Quantized(weights, choose, constants or {}, group, keep_scales=keep_scales)


def fp8(
    model: Model,
    names: str | Sequence[str],
    *,
    block: tuple[int, int] = (128, 128),
    dtype: Dtypes = None,
    group: dist.ProcessGroup | None = None,
) -> Weights:
    """Short for `quantize` with `BlockFp8(block)`."""
    return quantize(model, BlockFp8(checked_block(block)), names, dtype=dtype, group=group)


def unmerged(model: nn.Module) -> Weights:
    """A PEFT model's base weights under their base names, and its adapters beside them."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"expected an nn.Module, not {type(model).__name__}")
    return Described(ModuleSource(model, merge=False))
