"""Workloads: successive versions of one model's weights."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from sparsesync.bench import adam
from sparsesync.bench.model import ALIGNMENT, ModelSpec, Spec, main_dtype, nbytes_of, specs_of
from sparsesync.bench.shapes import ARCHITECTURES, scaled
from sparsesync.control.errors import FormatError, MismatchError, UsageError, listing, printable
from sparsesync.kernels.format import dtype_name


@dataclass(frozen=True)
class WorkloadSpec:
    """Names a workload, in a form that can be sent to another process."""

    name: str  # a folder of checkpoints, or one of ARCHITECTURES
    size: int = 256_000_000  # of a simulated model, in bytes
    density: float = 0.01  # the share of a simulated model that changes in a step
    # Variations, each of which isolates one cost:
    copies: int = 1  # the same tensors, this many times over
    tensors: int | None = None  # the same bytes, cut into this many tensors
    scrambled: bool = False  # every element changes in every step


class Workload(Protocol):
    label: str
    specs: list[Spec]
    steps: int

    def load(self, step: int, model: ModelSpec) -> None:
        """Write the weights of `step`, which counts from 0, into `model`."""


def _natural(path: Path) -> list[int | str]:
    """Orders step-9 before step-10."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


class Checkpoints:
    """A folder with one safetensors file a step, or with one subfolder of shards a step."""

    def __init__(self, folder: Path) -> None:
        shown = printable(str(folder))
        if not folder.is_dir():
            known = " nor ".join(ARCHITECTURES)
            raise UsageError(f"{shown} is neither a folder of checkpoints, nor {known}")
        entries = sorted(folder.iterdir(), key=_natural)
        self.files = [
            shards for entry in entries if (shards := sorted(entry.glob("*.safetensors")))
        ]
        self.files = self.files or [[entry] for entry in entries if entry.suffix == ".safetensors"]
        self.label, self.steps = folder.resolve().name, len(self.files)
        if self.steps < 2:
            raise UsageError(f"{shown} holds {self.steps} safetensors checkpoints; 2 are needed")
        self.specs = specs_of(self._read(0))
        if not nbytes_of(self.specs):
            raise UsageError(f"the checkpoints in {shown} hold no weights")

    def _read(self, step: int) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for path in self.files[step]:
            try:
                tensors |= load_file(path)
            except SafetensorError as error:
                raise FormatError(printable(f"{path} is not a safetensors file: {error}")) from None
        return tensors

    def load(self, step: int, model: ModelSpec) -> None:
        tensors = self._read(step)
        if differing := set(specs_of(tensors)) ^ set(self.specs):
            heading = printable(f"{self.files[step][0]} does not match {self.files[0][0]}")
            raise MismatchError(listing(heading, sorted({spec.name for spec in differing})))
        for name, tensor in tensors.items():
            model.tensors[name].copy_(tensor)


class Simulated:
    """A real architecture's shapes, trained as `adam.py` describes."""

    steps = 3

    def __init__(self, name: str, size: int, density: float) -> None:
        self.label = f"{name} (simulated)"
        self.specs = scaled(name, size)
        self.rate = adam.rate_for(density)
        self.kept: list[torch.Tensor] = []

    def _simulate(self, first: int, targets: list[torch.Tensor]) -> None:
        """Write successive steps, from `first` on, a slice at a time so that fp32 stays small."""
        device = targets[0].device
        length = 1 << (24 if device.type == "cuda" else 16)
        slices = zip(*(torch.split(t.view(torch.bfloat16), length) for t in targets), strict=True)
        for seed, parts in enumerate(slices):
            run = islice(adam.masters(len(parts[0]), self.rate, seed, device), first, None)
            for part, master in zip(parts, run, strict=False):
                part.copy_(master)

    def load(self, step: int, model: ModelSpec) -> None:
        # A GPU is short of memory and quick to simulate again; a CPU is the opposite.
        if model.buffer.is_cuda:
            self._simulate(step, [model.buffer])
        else:
            if not self.kept:
                self.kept = [torch.empty_like(model.buffer) for _ in range(self.steps)]
                self._simulate(0, self.kept)
            model.buffer.copy_(self.kept[step])
        # The gaps between tensors belong to no tensor, so they must not change.
        end = 0
        for spec in self.specs:
            end += spec.room
            if gap := spec.room - spec.nbytes:
                model.buffer[end - gap : end] = 0


def _recut(specs: list[Spec], count: int) -> list[Spec]:
    dtype, blocks = main_dtype(specs), nbytes_of(specs) // ALIGNMENT
    count = min(count, blocks)
    each, extra = divmod(blocks, count)
    width = ALIGNMENT // dtype.itemsize
    return [
        Spec(f"tensor.{index}", (each + (index < extra), width), dtype_name(dtype))
        for index in range(count)
    ]


class Varied:
    """A workload with the variations of a `WorkloadSpec`."""

    def __init__(self, inner: Workload, source: WorkloadSpec) -> None:
        self.inner, self.source = inner, source
        self.label, self.specs, self.steps = inner.label, inner.specs, inner.steps
        if source.copies > 1:
            self.label += f", {source.copies} copies"
            self.specs = [
                spec._replace(name=f"{copy}.{spec.name}")
                for copy in range(source.copies)
                for spec in inner.specs
            ]
        if source.tensors:
            self.specs = _recut(self.specs, source.tensors)
            self.label += f", in {len(self.specs):,} tensors"
        if source.scrambled:
            self.label += ", scrambled"

    def load(self, step: int, model: ModelSpec) -> None:
        first, *others = model.buffer.chunk(self.source.copies)
        # A scrambled model alternates between two versions that differ in every element.
        self.inner.load(0 if self.source.scrambled else step, ModelSpec(self.inner.specs, first))
        for other in others:
            other.copy_(first)
        if self.source.scrambled and step % 2:
            dice = torch.Generator().manual_seed(0)
            noise = torch.randint(1, 128, (1 << 22,), generator=dice, dtype=torch.uint8)
            for tensor in model.tensors.values():
                # Only the lowest byte of each element, so that the values stay plausible.
                width = tensor.element_size()
                for part in torch.split(tensor.reshape(-1).view(torch.uint8)[::width], len(noise)):
                    part ^= noise[: len(part)].to(part.device)


@lru_cache(maxsize=1)
def _simulated(name: str, size: int, density: float) -> Simulated:
    return Simulated(name, size, density)


def open_workload(source: WorkloadSpec) -> Workload:
    if source.name in ARCHITECTURES:
        return Varied(_simulated(source.name, source.size, source.density), source)
    return Varied(Checkpoints(Path(source.name)), source)


def last_step(workload: Workload, device: torch.device) -> tuple[ModelSpec, ModelSpec]:
    """The weights before and after the workload's last step."""
    old, new = ModelSpec.zeros(workload.specs, device), ModelSpec.zeros(workload.specs, device)
    workload.load(workload.steps - 2, old)
    workload.load(workload.steps - 1, new)
    return old, new


def back_and_forth(index: int, steps: int) -> int:
    """0, 1, ... steps - 1, ... 1, 0, 1 ...: a walk of any length in which each move is one step."""
    period = 2 * (steps - 1)
    return min(index % period, -index % period)
