"""The backend for a device."""

from __future__ import annotations

import torch

from sparsesync.kernels.interface import Kernels
from sparsesync.kernels.reference import ReferenceKernels


def kernels_for(device: torch.device, threads: int | None = None) -> Kernels:
    """A new instance for `device`. Raises RuntimeError, with the remedy, if there is none."""
    if device.type == "cpu":
        return ReferenceKernels()
    raise RuntimeError(f"there are no kernels for tensors on {device}")
