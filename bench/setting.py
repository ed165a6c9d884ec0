"""The defaults that depend on the machine, and the checks that need no other process."""

from __future__ import annotations

import psutil
import torch

from sparsesync.bench import units
from sparsesync.bench.model import nbytes_of
from sparsesync.bench.shapes import ARCHITECTURES, scaled
from sparsesync.bench.workload import Simulated, WorkloadSpec, open_workload
from sparsesync.bench.world import launched
from sparsesync.bindings.terminal.display import size as show_size
from sparsesync.control.errors import UsageError


def device_type(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: torch sees no GPU")
    return str(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))


def check_one_machine() -> None:
    if launched():
        raise UsageError("this is for one machine: run it without torchrun or srun")


def architecture(workload: str) -> str:
    if workload not in ARCHITECTURES:
        raise UsageError(f"this command takes {' or '.join(ARCHITECTURES)}, not {workload!r}")
    return workload


def simulation(
    workload: str, size: str | None, density: str | None, device: str, models: int
) -> tuple[list[int], list[float]]:
    """The sizes and densities to run, for a benchmark that holds `models` copies at once."""
    if workload not in ARCHITECTURES:
        place = launched()
        if place is None or place.rank == 0:  # only the trainer needs the folder
            open_workload(WorkloadSpec(workload))
        if size or density:
            raise UsageError("--size and --density are for simulated workloads, not for a folder")
        return [WorkloadSpec.size], [WorkloadSpec.density]
    if device == "cuda":
        # The total, not what is free, so that every rank comes to the same answer.
        room = default = int(0.9 * torch.cuda.get_device_properties(0).total_memory) // models
    else:
        room = psutil.virtual_memory().available // (models + Simulated.steps)
        default = WorkloadSpec.size
    sizes = units.several(units.nbytes, size) if size else [default]
    if min(max(sizes), nbytes_of(scaled(workload, max(sizes)))) > room:
        raise UsageError(f"there is memory for a model of {show_size(room)}: give a smaller --size")
    return sizes, units.several(units.share, density) if density else [WorkloadSpec.density]


def one_source(
    workload: str, size: str | None, density: str | None, device: str = "cpu", models: int = 2
) -> WorkloadSpec:
    sizes, densities = simulation(workload, size, density, device, models)
    if len(sizes) > 1 or len(densities) > 1:
        raise UsageError("this command takes one --size and one --density")
    return WorkloadSpec(workload, sizes[0], densities[0])
