"""Notices that tensors have moved. Every call checks all of them, and an MoE has 50,000."""

from __future__ import annotations

from operator import attrgetter

import torch

from sparsesync.kernels.host import _native

_TABLE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_READERS = (type, torch.Tensor.data_ptr, torch.Tensor.stride, attrgetter("shape", "dtype"))


def whereabouts(tensors: list[torch.Tensor]) -> object:
    """A value that differs whenever a tensor's class, address, dtype, shape or strides do.

    If one of them has no address, the value equals no other.
    """
    if (found := _native.whereabouts(tensors, torch.Tensor, _TABLE)) is not None:
        return found
    try:  # An older torch, or a dtype that DLPack lacks.
        return [list(map(read, tensors)) for read in _READERS]
    except (RuntimeError, TypeError, ValueError):
        return object()
