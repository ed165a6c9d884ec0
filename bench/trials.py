"""Timed updates to pools of subscribers, and the sweep of their settings.

One pool's settings vary at a time, while the others stay as they are. The best of many noisy
medians flatters itself, so each pool's winner then meets the automatic settings in fresh rounds.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch

import sparsesync
from sparsesync.bench.figures import settle
from sparsesync.bench.tables import Result
from sparsesync.bench.workload import WorkloadSpec, last_step, open_workload
from sparsesync.bench.world import TIMEOUT_S
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.report import Report

Settings = dict[str, Any]

AUTOMATIC: Settings = dict.fromkeys(["transport", "encoding", "bucket_size", "depth", "streams"])
#: Changing one of these opens the pool's links anew. That, and learning them, is not timed.
LINK_SETTINGS = "transport", "streams"
ENCODINGS: list[Settings] = [{"encoding": "compact"}, {"encoding": "plain"}]
#: Each is tried on top of the better encoding.
VARIATIONS: list[Settings] = [
    {"bucket_size": "64KiB"},
    {"bucket_size": "4MiB"},
    {"depth": 2},
    {"depth": 16},
    {"streams": 4},
]
#: Updates in which the automatic settings learn a link.
WARM_UP = 4


class Steps:
    """Live weights that go back and forth over a workload's last step, so updates are alike."""

    def __init__(self, source: WorkloadSpec, device: str = "cpu") -> None:
        workload = open_workload(source)
        self.label = workload.label
        self.ends = last_step(workload, torch.device(device))
        self.live, self.at = self.ends[0].clone(), 0

    def twin(self) -> Steps:
        """With live weights of its own."""
        twin = copy.copy(self)
        twin.live = self.live.clone()
        return twin

    def move(self) -> None:
        self.at ^= 1
        self.live.buffer.copy_(self.ends[self.at].buffer)
        settle(self.live.buffer.device)  # or a GPU's copy would count towards the next update

    def move_partly(self, one_in: int) -> None:
        """Make the next step's changes to one element in so many. `move` makes the rest."""
        self.live.words[::one_in] = self.ends[self.at ^ 1].words[::one_in]
        settle(self.live.buffer.device)


@dataclass(frozen=True)
class TimedUpdate:
    #: By pool: from the call of `publish` until its last subscriber's commit was heard.
    seconds: dict[str, float]
    wire_bytes: dict[str, int]
    report: Report


@dataclass
class TrialTrainer:
    publisher: sparsesync.Publisher
    steps: Steps
    #: Called after each update with its version, outside its time.
    check: Callable[[int], None] = lambda version: None
    #: Subscribers' names by pool.
    pools: dict[str, list[str]] = field(default_factory=dict)
    _settings: dict[str, Settings] = field(default_factory=dict)

    def meet(self, count: int, timeout_s: float = TIMEOUT_S) -> None:
        names = self.publisher.wait_for_subscribers(count, timeout_s)
        status = self.publisher.status()
        for name in names:
            self.pools.setdefault(status[name].pool, []).append(name)

    def update(self, settings: Mapping[str, Settings] | None = None) -> TimedUpdate:
        """One step. Pools that are not named get the automatic settings."""
        reopens = False
        for pool in self.pools:
            new, old = (
                AUTOMATIC | (settings or {}).get(pool, {}),
                self._settings.get(pool, AUTOMATIC),
            )
            if new != old:
                self.publisher.configure(pool, **new)
                self._settings[pool] = new
                reopens |= any(new[key] != old[key] for key in LINK_SETTINGS)
        for _ in range(WARM_UP // 2 if reopens else 0):
            self._timed()
        return self._timed()

    def _timed(self) -> TimedUpdate:
        self.steps.move()
        heard: dict[str, float] = {}
        started_s = time.monotonic()
        update = self.publisher.publish()
        while any(name not in heard for names in self.pools.values() for name in names):
            report = update.wait(TIMEOUT_S, quorum=len(heard) + 1)
            heard = dict.fromkeys(report.committed, time.monotonic() - started_s) | heard
        self.check(update.version)
        pools = self.pools.items()
        return TimedUpdate(
            {pool: max(heard[name] for name in names) for pool, names in pools},
            {pool: max(report.wire_bytes[name] for name in names) for pool, names in pools},
            report,
        )


def _race(
    trainer: TrialTrainer,
    arms: list[tuple[str, Settings]],
    rounds: int,
    status: ShowStatus,
    what: str,
) -> list[list[TimedUpdate]]:
    """Each round starts with another arm, so that none always follows the same one."""
    trials: list[list[TimedUpdate]] = [[] for _ in arms]
    for index in range(rounds):
        status(f"{what}: round {index + 1} of {rounds}")
        for turn in range(len(arms)):
            pool, settings = arms[arm := (index + turn) % len(arms)]
            trials[arm].append(trainer.update({pool: settings}))
    return trials


def sweep(trainer: TrialTrainer, rounds: int, status: ShowStatus) -> dict[str, Result]:
    """By pool: every setting's times, the best one, and its times paired with the automatic."""
    status("learning the links")
    routes = [trainer.update() for _ in range(WARM_UP)][-1].report.transports
    explanations = trainer.publisher.status()
    found: dict[str, Result] = {
        pool: {
            "subscribers": len(names),
            "transport": routes[names[0]],
            "why": explanations[names[0]].tuning,
            "swept": [],
        }
        for pool, names in trainer.pools.items()
    }

    def try_all(arms: list[tuple[str, Settings]], what: str) -> None:
        raced = _race(trainer, arms, -(-rounds // 3), status, what)
        for (pool, settings), trials in zip(arms, raced, strict=True):
            row = {"settings": settings, "seconds": [trial.seconds[pool] for trial in trials]}
            found[pool]["swept"].append(row | {"wire_bytes": trials[-1].wire_bytes[pool]})
            best = min(found[pool]["swept"], key=lambda row: median(row["seconds"]))
            found[pool]["best"] = best["settings"]

    def variations(pool: str) -> list[Settings]:
        has_ucx = not found[pool]["transport"].startswith("tcp")
        return [found[pool]["best"] | one for one in VARIATIONS + [{"transport": "tcp"}] * has_ucx]

    try_all([(pool, one) for pool in found for one in ENCODINGS], "encodings")
    try_all([(pool, one) for pool in found for one in variations(pool)], "other settings")

    arms: list[tuple[str, dict[str, Any]]] = [("", {})]
    arms += [(pool, found[pool]["best"]) for pool in found]
    automatic, *winners = _race(trainer, arms, rounds, status, "the best against the automatic")
    for (pool, row), trials in zip(found.items(), winners, strict=True):
        row["best_s"] = [trial.seconds[pool] for trial in trials]
        row["automatic_s"] = [trial.seconds[pool] for trial in automatic]
        row["wire_bytes"] = [trial.wire_bytes[pool] for trial in automatic]
    return found
