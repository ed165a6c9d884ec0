"""The pools benchmark: one trainer, with pools on three very different links at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import sparsesync
from sparsesync.bench import cost_model
from sparsesync.bench.calibration import Calibration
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


def _over_measured(calibration: Calibration, rates: Rates, trial: TimedUpdate) -> dict[str, float]:
    """By pool, the model's time over that of an update that has just ended."""
    device, size = calibration.fresh(), (trial.report.dense_bytes, trial.report.changed)
    asked = [
        cost_model.ModelledPool(rate, cost_model.form_of(device, *size, trial.wire_bytes[pool]))
        for pool, rate in rates.items()
    ]
    found = cost_model.predict(
        cost_model.ModelledTrainer(device), *size, asked, calibration.cores()
    )
    return {pool: one.seconds / trial.seconds[pool] for pool, one in zip(rates, found, strict=True)}


def _drops(
    rig: Rig,
    trainer: TrialTrainer,
    calibration: Calibration,
    best: Result,
    rounds: int,
    status: ShowStatus,
) -> Result:
    found: Result = defaultdict(list)
    for index in range(rounds):
        status(f"a tenfold drop: round {index + 1} of {rounds}")
        before = [trainer.update() for _ in range(WARM_UP)][-1]
        rig.shape("middle", DROPPED["middle"])
        trials = [trainer.update() for _ in range(UPDATES_TO_ADAPT)]
        found["bytes_before"].append(before.wire_bytes["middle"])
        found["bytes_after"].append([trial.wire_bytes["middle"] for trial in trials])
        found["updates_s"].append([trial.seconds["middle"] for trial in trials])
        found["automatic_s"].append(trials[-1].seconds["middle"])
        found["modelled_share"].append(_over_measured(calibration, DROPPED, trials[-1])["middle"])
        found["best_s"].append(trainer.update({"middle": best}).seconds["middle"])
        rig.shape("middle", RATES["middle"])
    return found | {"wire_bytes": trials[-1].wire_bytes}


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
    status("loading the workload")
    steps, rounds, result = Steps(WorkloadSpec(**plan["source"])), plan["rounds"], Result()
    with Calibration(steps.twin(), rounds) as calibration, training(rig, steps) as trainer:
        full = join(rig, trainer, RATES, status)
        result["full_copy"] = {"wire_bytes": full.wire_bytes, "seconds": full.seconds}
        result["pools"] = pools = sweep(trainer, rounds, status)
        status("beside the cost model")
        ratios = [_over_measured(calibration, RATES, trainer.update()) for _ in range(rounds)]
        best = pools["far"]["best"]
        result["drop"] = _drops(rig, trainer, calibration, best, -(-rounds // 2), status)
        result["isolation"] = _isolation(rig, trainer, rounds, status)
    for pool, rate in RATES.items():
        pools[pool] |= {"bits_per_s": rate, "modelled_share": [one[pool] for one in ratios]}
    result["relay"] = _relayed(rig, steps, -(-rounds // 2), status)
    return result | calibration.result() | {"emulated": True}


def ratios(result: Result) -> list[Result]:
    drop, isolation, relay = result["drop"], result["isolation"], result["relay"]
    links = {show_rate(pool["bits_per_s"]): pool for pool in result["pools"].values()}
    swept = links | {f"update {UPDATES_TO_ADAPT} after a tenfold drop": drop}
    modelled = links | {"after the drop": drop}
    beside_slow = paired(isolation["shaped_s"], isolation["unshaped_s"])
    relayed = paired(relay["carried_bytes"], relay["wire_bytes"])
    compression = figure([result["dense_bytes"] / result["full_copy"]["wire_bytes"]["far"]])
    rows = []
    for link, row in swept.items():
        ratio = paired(row["automatic_s"], row["best_s"])
        rows.append(target(f"automatic / best swept, {link}", ratio, most=1.1))
    rows += [
        target("unshaped pool: beside the slow link / with that unshaped", beside_slow, most=1.1),
        target(
            f"slow link's bytes / one update's, {BEHIND_RELAY} behind a relay", relayed, most=1.1
        ),
    ]
    for link, row in modelled.items():
        ratio = figure(row["modelled_share"])
        rows.append(target(f"modelled / measured, {link}", ratio, least=0.8, most=1.2))
    far = show_rate(RATES["far"])
    return [*rows, target(f"compression of a full copy, {far}", compression, least=1.4)]


if __name__ == "__main__":
    host(measure)
