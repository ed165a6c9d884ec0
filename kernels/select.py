"""The backend for a device."""

from __future__ import annotations

import importlib.util

import torch

from sparsesync.kernels.host.backend import HostKernels
from sparsesync.kernels.interface import Kernels


def kernels_for(device: torch.device, threads: int | None = None) -> Kernels:
    """A new instance for `device`. Raises RuntimeError, with the remedy, if there is none."""
    if device.type == "cpu":
        return HostKernels(threads)
    if device.type != "cuda":
        raise RuntimeError(f"there are no kernels for tensors on {device}")
    if importlib.util.find_spec("cupy") is None:
        extra = "cu12" if (torch.version.cuda or "").startswith("12.") else "cu13"
        raise RuntimeError(f"tensors on {device} need CuPy: pip install 'sparsesync[{extra}]'")
    from sparsesync.kernels.cuda.backend import CudaKernels

    return CudaKernels(device)
