"""`sparsesync tune`: sweeps real or emulated pools, and writes their profile."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

import sparsesync
from sparsesync.bench import pools
from sparsesync.bench.calibration import Calibration
from sparsesync.bench.figures import paired
from sparsesync.bench.rig import Rig, host
from sparsesync.bench.tables import Result
from sparsesync.bench.trials import Steps, TrialTrainer, sweep
from sparsesync.bench.workload import WorkloadSpec
from sparsesync.bindings.api.relay import host_copy
from sparsesync.bindings.api.subscribing import Specs
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control import profile
from sparsesync.control.errors import printable

#: A fixed setting cannot follow a link that changes, so it has to gain this share to be written.
WORTH_FIXING = 0.05
#: How often a probe looks whether the sweep has hung up.
PROBE_POLL_S = 1.0


def prepared(plan: Result, status: ShowStatus) -> tuple[Steps, Result]:
    """The workload, with its sizes and its costs on this host."""
    status("loading the workload, and timing its stages")
    steps = Steps(WorkloadSpec(**plan["source"]), plan["device"])
    with Calibration(steps, plan["rounds"]) as calibration:
        for _ in range(plan["rounds"]):
            calibration.fresh()
    return steps, calibration.result()


def _swept(trainer: TrialTrainer, rounds: int, status: ShowStatus) -> Result:
    found = sweep(trainer, rounds, status)
    links = trainer.publisher.status()
    for pool, names in trainer.pools.items():
        rates = [rate for name in names if (rate := links[name].rate)]
        found[pool]["measured_bits_per_s"] = 8 * min(rates) if rates else None
    return {"pools": found}


def real(plan: Result, options: Mapping[str, Any], status: ShowStatus) -> Result:
    """Publish the workload to whoever joins. `options` are the publisher's."""
    steps, result = prepared(plan, status)
    with sparsesync.Publisher(steps.live.tensors, **options) as publisher:
        status(f"waiting at {publisher.address} for {plan['subscribers']} subscribers")
        trainer = TrialTrainer(publisher, steps)
        trainer.meet(plan["subscribers"], plan["wait_s"])
        status("sending full copies")
        trainer.update()
        return result | _swept(trainer, plan["rounds"], status) | {"emulated": False}


def _emulated(rig: Rig, plan: Result, status: ShowStatus) -> Result:
    steps, result = prepared(plan, status)
    with pools.training(rig, steps) as trainer:
        pools.join(rig, trainer, plan["rates"], status)
        return result | _swept(trainer, plan["rounds"], status) | {"emulated": True}


def probe(
    address: str, wait_s: float, device: str, options: Mapping[str, Any], status: ShowStatus
) -> int:
    """Stand in for an engine until the sweep is over, and return how many updates that took."""

    def zeros(specs: Specs, ties: dict[str, str]) -> dict[str, torch.Tensor]:
        tensors = host_copy(specs, ties)
        own = {name: tensors[name].to(device) for name in specs if name not in ties}
        return {name: own[ties.get(name, name)] for name in specs}

    with sparsesync.Subscriber(zeros, address, **options) as subscriber:
        status(f"waiting for `sparsesync tune` at {address}")
        subscriber.connect(wait_s)
        status("taking updates")
        updates = 0
        while subscriber._member.connected:
            with suppress(sparsesync.DeadlineError):
                subscriber.update(PROBE_POLL_S)
                updates += 1
        return updates


def chosen(pool: Result) -> Result:
    """The settings that are worth fixing: the best swept, if it clearly beat the automatic."""
    ratio = paired(pool["best_s"], pool["automatic_s"]).median
    return dict(pool["best"]) if ratio < 1 - WORTH_FIXING else {}


def profile_text(result: Result) -> str:
    links = "emulated links" if result["emulated"] else "the pools' own links"
    lines = [
        f"# Written by `sparsesync tune`, from {printable(result['workload'])} on {links}.",
        "# A setting that is left out stays automatic.",
        f"version = {profile.VERSION}",
    ]
    for name, pool in result["pools"].items():
        fixed, ratio = chosen(pool), paired(pool["best_s"], pool["automatic_s"]).median
        lines += ["", f"[pools.{_key(name)}]"]
        lines.append(f"# The best swept setting took {ratio:.2f} of the automatic ones' time.")
        mark = "" if fixed else "# "
        lines += [f"{mark}{key} = {json.dumps(value)}" for key, value in pool["best"].items()]
    return "\n".join(lines) + "\n"


def _key(name: str) -> str:
    """Pools are named by peers, so all but plain characters are escaped."""
    if re.fullmatch(r"[A-Za-z0-9_-]+", name):
        return name
    plain = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in name)
    return f'"{"".join(plain)}"'


if __name__ == "__main__":
    host(_emulated)
