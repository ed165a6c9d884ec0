"""The pools benchmark: one trainer, with pools on three very different links at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import median

import sparsesync
from sparsesync.bench import cost_model
from sparsesync.bench.calibration import calibrate
from sparsesync.bench.figures import figure, paired, target
from sparsesync.bench.rig import Rig, fingerprint, host
from sparsesync.bench.tables import Result
from sparsesync.bench.trials import WARM_UP, Steps, TimedUpdate, TrialTrainer, sweep
from sparsesync.bench.units import show_rate
from sparsesync.bench.workload import WorkloadSpec
from sparsesync.bindings.terminal.display import ShowStatus

Rates = Mapping[str, float | None]

RATES: Rates = {"near": None, "middle": 1e9, "far": 1e8}
#: The middle link falls to the far one's rate, and this update after that is the one that counts.
DROPPED: Rates = {**RATES, "middle": RATES["far"]}
UPDATES_TO_ADAPT = 3
BEHIND_RELAY = 8
BLOCK = 3


def prepared(plan: Result, status: ShowStatus) -> tuple[Steps, Result]:
    """The workload, with its sizes and its costs on this host."""
    status("loading the workload, and timing its stages")
    steps = Steps(WorkloadSpec(**plan["source"]), plan.get("device", "cpu"))
    device, report = calibrate(steps, plan["rounds"])
    sizes = {key: getattr(report, key) for key in ("dense_bytes", "elements", "changed")}
    return steps, {"workload": steps.label, **device.to_result(), **sizes}


@contextmanager
def training(rig: Rig, steps: Steps) -> Iterator[TrialTrainer]:
    """A publisher on all of the namespace's addresses, whose every update is verified."""
    expected = [fingerprint(end.tensors) for end in steps.ends]
    with sparsesync.Publisher(steps.live.tensors, "0.0.0.0:0", transport="tcp") as publisher:
        try:
            yield TrialTrainer(
                publisher, steps, lambda version: rig.check(version, expected[steps.at])
            )
        finally:
            rig.clear()


def join(rig: Rig, trainer: TrialTrainer, rates: Rates, status: ShowStatus) -> TimedUpdate:
    """Put a rollout at the end of each link, and send them all a full copy."""
    status("starting the rollouts")
    for pool, rate in rates.items():
        rig.shape(pool, rate)
        rig.rollouts(rig.address(pool, trainer.publisher.address), pool)
    trainer.meet(len(rates))
    trainer.pools = {pool: trainer.pools[pool] for pool in rates}
    status("sending full copies")
    return trainer.update()


def _drops(
    rig: Rig, trainer: TrialTrainer, best: Result, rounds: int, status: ShowStatus
) -> Result:
    automatic, fixed, before = [], [], []
    for index in range(rounds):
        status(f"a tenfold drop: round {index + 1} of {rounds}")
        before.append([trainer.update() for _ in range(WARM_UP)][-1].wire_bytes["middle"])
        rig.shape("middle", DROPPED["middle"])
        automatic.append([trainer.update() for _ in range(UPDATES_TO_ADAPT)])
        fixed.append(trainer.update({"middle": best}).seconds["middle"])
        rig.shape("middle", RATES["middle"])
    return {
        "updates_s": [[trial.seconds["middle"] for trial in trials] for trials in automatic],
        "automatic_s": [trials[-1].seconds["middle"] for trials in automatic],
        "wire_bytes": automatic[-1][-1].wire_bytes,
        "best_s": fixed,
        "bytes_before": before,
    }


def _isolation(rig: Rig, trainer: TrialTrainer, rounds: int, status: ShowStatus) -> Result:
    """In blocks of updates, since the far pool's settings take a few to follow its link."""
    found: Result = {"unshaped_s": [], "shaped_s": []}
    for index in range(blocks := -(-rounds // BLOCK)):
        status(f"the near pool, with and without the slow link: block {index + 1} of {blocks}")
        for key, rate in ("unshaped_s", None), ("shaped_s", RATES["far"]):
            rig.shape("far", rate)
            trials = [trainer.update() for _ in range(WARM_UP + BLOCK)]
            found[key] += [trial.seconds["near"] for trial in trials[WARM_UP:]]
    return found


def _relayed(rig: Rig, steps: Steps, rounds: int, status: ShowStatus) -> Result:
    status(f"starting a relay with {BEHIND_RELAY} subscribers")
    rig.shape("far", None)
    carried, trials = [], []
    with training(rig, steps) as trainer:
        relay = rig.relay(rig.address("far", trainer.publisher.address), "far")
        rig.rollouts(relay, "behind", BEHIND_RELAY)
        trainer.meet(1)
        trainer.update()
        rig.shape("far", RATES["far"])
        for index in range(-UPDATES_TO_ADAPT, rounds):
            status(f"through the relay: round {index + 1} of {rounds}" if index >= 0 else "warm-up")
            before = rig.carried("far")
            trials.append(trainer.update())
            carried.append(rig.carried("far") - before)
    return {
        "carried_bytes": carried[-rounds:],
        "wire_bytes": [trial.wire_bytes["far"] for trial in trials[-rounds:]],
        "seconds": [trial.seconds["far"] for trial in trials[-rounds:]],
    }


def measure(rig: Rig, plan: Result, status: ShowStatus) -> Result:
    rounds = plan["rounds"]
    steps, result = prepared(plan, status)
    with training(rig, steps) as trainer:
        full = join(rig, trainer, RATES, status)
        result["full_copy"] = {"wire_bytes": full.wire_bytes, "seconds": full.seconds}
        result["pools"] = pools = sweep(trainer, rounds, status)
        result["drop"] = _drops(rig, trainer, pools["far"]["best"], -(-rounds // 2), status)
        result["isolation"] = _isolation(rig, trainer, rounds, status)
    for pool, rate in RATES.items():
        pools[pool]["bits_per_s"] = rate
    result["relay"] = _relayed(rig, steps, -(-rounds // 2), status)
    return result | {"emulated": True}


def targets(result: Result) -> list[Result]:
    pools, drop, isolation = result["pools"], result["drop"], result["isolation"]
    size = result["dense_bytes"], result["changed"]
    rows = []

    def modelled(rates: Rates, wire_bytes: Mapping[str, float]) -> dict[str, float]:
        device = cost_model.DeviceCosts.of(result)
        asked = [
            cost_model.ModelledPool(rate, cost_model.form_of(device, *size, wire_bytes[pool]))
            for pool, rate in rates.items()
        ]
        found = cost_model.predict(
            cost_model.ModelledTrainer(device), *size, asked, result["cores"]
        )
        return {pool: one.seconds for pool, one in zip(rates, found, strict=True)}

    for pool, rate in RATES.items():
        ratio = paired(pools[pool]["automatic_s"], pools[pool]["best_s"])
        rows.append(target(f"automatic / best swept, {show_rate(rate)}", ratio, most=1.1))
    ratio = paired(drop["automatic_s"], drop["best_s"])
    rows.append(
        target(
            f"automatic / best swept, update {UPDATES_TO_ADAPT} after a tenfold drop",
            ratio,
            most=1.1,
        )
    )
    ratio = paired(isolation["shaped_s"], isolation["unshaped_s"])
    rows.append(target("unshaped pool: beside the slow link / with that unshaped", ratio, most=1.1))
    ratio = paired(result["relay"]["carried_bytes"], result["relay"]["wire_bytes"])
    rows.append(
        target(f"slow link's bytes / one update's, {BEHIND_RELAY} behind a relay", ratio, most=1.1)
    )

    expected = modelled(RATES, {pool: median(row["wire_bytes"]) for pool, row in pools.items()})
    for pool, rate in RATES.items():
        ratio = figure([expected[pool] / seconds for seconds in pools[pool]["automatic_s"]])
        rows.append(target(f"modelled / measured, {show_rate(rate)}", ratio, least=0.8, most=1.2))
    expected = modelled(DROPPED, drop["wire_bytes"])
    ratio = figure([expected["middle"] / seconds for seconds in drop["automatic_s"]])
    rows.append(target("modelled / measured, after the drop", ratio, least=0.8, most=1.2))
    ratio = figure([result["dense_bytes"] / result["full_copy"]["wire_bytes"]["far"]])
    rows.append(target(f"compression of a full copy, {show_rate(RATES['far'])}", ratio, least=1.4))
    return rows


if __name__ == "__main__":
    host(measure)
