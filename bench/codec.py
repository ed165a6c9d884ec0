"""The codec benchmark: bytes and time for a workload's last step, beside baselines and floors."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Any

import torch

from sparsesync.bench import adam, changes
from sparsesync.bench.encoders import ComparedEncoder, Fireworks, encoders_for
from sparsesync.bench.figures import timed
from sparsesync.bench.model import ModelSpec
from sparsesync.bench.stages import Stages
from sparsesync.bench.workload import Workload, last_step
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import MismatchError, UsageError, printable
from sparsesync.kernels.format import Form


def _profile(workload: Workload, old: ModelSpec, new: ModelSpec) -> changes.ChangeStats:
    profile = changes.profile(old, new)
    if not profile.changed:
        raise UsageError(f"nothing changes in the last step of {printable(workload.label)}")
    return profile


def _summary(workload: Workload, old: ModelSpec, profile: changes.ChangeStats) -> dict[str, Any]:
    return {
        "workload": workload.label,
        "tensors": len(workload.specs),
        "dense_bytes": old.buffer.nbytes,
        "changed": profile.changed,
        "density": profile.density,
    }


def try_encoder(
    name: str, encoder: ComparedEncoder, old: ModelSpec, new: ModelSpec, target: ModelSpec
) -> dict[str, float]:
    """One round trip into `target`. No time is returned unless the bits come out right."""
    device = old.buffer.device
    target.buffer.copy_(old.buffer)
    encode_s, (delta, nbytes) = timed(device, encoder.encode, old, new)
    apply_s, _ = timed(device, encoder.apply, target, delta)
    if not target.same_bits(new):
        raise MismatchError(f"{name} did not reproduce the new weights")
    return {"encode_s": encode_s, "apply_s": apply_s, "nbytes": nbytes}


def columns(rounds: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [sample[key] for sample in rounds] for key in rounds[0]}


def measure(
    workload: Workload,
    device: torch.device,
    repeats: int,
    status: ShowStatus,
    baselines: bool = True,
) -> dict[str, Any]:
    status(f"{device.type}: loading {workload.label}")
    old, new = last_step(workload, device)
    profile, target = _profile(workload, old, new), old.clone()
    encoders, notes = encoders_for(device)
    if not baselines:
        encoders, notes = {"sparsesync": encoders["sparsesync"]}, []
    # The stages advance `old`, as their snapshot: a fourth copy of an 8B model would not fit.
    stages = Stages(new, old, target)

    samples, copies, kernels = defaultdict(list), [], []
    for index in range(repeats + 1):
        status(f"{device.type}: " + (f"round {index} of {repeats}" if index else "warming up"))
        copies.append(timed(device, target.buffer.copy_, old.buffer)[0])
        for name, encoder in encoders.items():
            # It takes hundreds of copies' time, so one round tells enough.
            if not isinstance(encoder, Fireworks) or index == 1:
                samples[name].append(try_encoder(name, encoder, old, new, target))
        target.buffer.copy_(old.buffer)
        kernels.append(asdict(stages.run(Form.COMPACT)))
        workload.load(workload.steps - 2, old)
    return _summary(workload, old, profile) | {
        "device": device.type,
        "threads": torch.get_num_threads(),
        "kernels": stages.kernels.name,
        "copy_s": copies[1:],
        "encoders": {name: columns(rounds[-repeats:]) for name, rounds in samples.items()},
        "stages": columns(kernels[1:]),
        "entropies": profile.entropies(),
        "notes": notes,
    }


def describe(workload: Workload) -> dict[str, Any]:
    """Density by exponent, beside the generator's at the same weight scale and overall density."""
    old, new = last_step(workload, torch.device("cpu"))
    profile = _profile(workload, old, new)
    simulated = []
    if old.dtype == torch.bfloat16 and (scale := changes.scale_of(old)) > 0:
        rate = adam.rate_for(profile.density, scale)
        simulated = changes.simulated_profile(scale, rate).by_exponent()
    return _summary(workload, old, profile) | {
        "exponents": profile.by_exponent(),
        "simulated": simulated,
    }
