"""One actor rank's share of the gathered tensors that verl hands to a checkpoint engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch

from sparsesync.control.errors import MismatchError, UsageError, listing, printable

#: Matrices that engines often hold in float32: MoE routers and quantization scales.
KEEP = ("*.gate.weight", "*router*", "*scale*")


class HostCopies:
    """Host copies, in the serving dtype, of the tensors that this rank publishes.

    Every rank is handed the same tensors in the same order, so each works out the same division
    with no messages, and comes to the same error.
    """

    def __init__(self, dtype: str | None, keep: Sequence[str]) -> None:
        self._dtype = getattr(torch, str(dtype), None)
        floating = isinstance(self._dtype, torch.dtype) and self._dtype.is_floating_point
        if dtype is not None and not floating:
            raise UsageError(f'dtype must be a name such as "bfloat16", or null, not {dtype!r}')
        if isinstance(keep, str):
            raise UsageError("keep must be a list of patterns, not one string")
        self._keep = tuple(keep)
        self._specs: dict[str, tuple[torch.Size, torch.dtype]] = {}
        self.tensors: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def fill(self, weights: Iterable[tuple[str, torch.Tensor]], rank: int, ranks: int) -> None:
        """Always reads `weights` to the end, since producing them takes collectives."""
        first = not self._specs
        tensors = {} if first else self.tensors
        specs: dict[str, tuple[torch.Size, torch.dtype]] = {}
        loads, problems = [0] * ranks, []
        for name, tensor in weights:
            dtype = self._served(name, tensor)
            if name in specs:
                problems.append(f"{name}: it came twice")
                continue
            specs[name] = tensor.shape, dtype
            if first:
                owner = loads.index(min(loads))
                loads[owner] += tensor.numel() * dtype.itemsize
                if owner == rank:
                    tensors[name] = torch.empty(tensor.shape, dtype=dtype, device="cpu")
            elif (before := self._specs.get(name)) != specs[name]:
                change = f"{_text(before)} became {_text(specs[name])}" if before else "it is new"
                problems.append(f"{name}: {change}")
                continue
            if name in tensors:
                tensors[name].copy_(tensor.to(dtype))  # Cast first: fewer bytes leave the device.
        problems += [f"{name}: it is missing" for name in self._specs if name not in specs]
        if problems:
            raise MismatchError(listing("the actor's tensors cannot be published", problems))
        if not specs:
            raise UsageError("the actor yielded no tensors")
        self._specs, self.tensors = specs, tensors

    def _served(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        """Float32 masters change everywhere at every step; only their casts are sparse.

        Vectors are few, and engines keep some in float32, so they travel as they are.
        """
        if self._dtype is None or tensor.dtype != torch.float32 or tensor.dim() < 2:
            return tensor.dtype
        return tensor.dtype if any(fnmatchcase(name, p) for p in self._keep) else self._dtype


def _text(spec: tuple[torch.Size, torch.dtype]) -> str:
    return printable(f"{tuple(spec[0])} {spec[1]}")
