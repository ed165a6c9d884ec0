"""Real processes over UCX, under random faults, with every commit checked by its own hash.

    cd tests && python -m support.chaos --updates 1000 --seed 1

A lone coordinator, a trainer, two engines and a group of two ranks talk through proxies. The seed
fixes the order of the faults, but not where in the processes' work each one lands.
"""

import argparse
import contextlib
import json
import random
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field

from support.actors import Coordinator, Engine, Trainer
from support.nursery import HANG_S, HangError, Nursery
from support.proxy import Proxy, address_of, reserve_port

PEER_TIMEOUT_S = 2.0
ATTEMPT_S = 0.25
#: How long the trainer waits for the engines before it publishes again: in a fault, and after one.
PACE_S, RECOVERY_S = 0.15, 0.5
#: Updates between calms, in which every rank must reach the newest version.
CALM_EVERY = 50
FAULTS = (
    "kill engine",
    "stop engine",
    "partition engine",
    "cut links",
    "kill trainer",
    "stop trainer",
    "partition trainer",
    "partition links",
    "kill coordinator",
    "stop coordinator",
)
MAX_GROWTH_BYTES = 8 << 20


@dataclass
class Rank:
    name: str
    place: tuple[int, int]
    proxy: Proxy
    options: dict
    child: object = None
    held: tuple = ()
    asked_s: float = 0.0


@dataclass
class Result:
    updates: int = 0
    commits: int = 0
    damaged_buckets: int = 0
    faults: Counter = field(default_factory=Counter)
    errors: Counter = field(default_factory=Counter)
    #: By process that was spared from kills: its usage at the first calm, and at the last.
    usage: dict = field(default_factory=dict)


class Chaos:
    """A wrong commit, a hang or a leak raises AssertionError."""

    def __init__(self, nursery, stack, seed):
        self.result = Result()
        self._nursery, self._rng = nursery, random.Random(seed)
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._hub, self._port = (address_of(stack.enter_context(reserve_port())) for _ in "12")
        self._uplink = stack.enter_context(Proxy(self._hub))
        self._links = stack.enter_context(Proxy(self._port))
        self._ranks = [
            Rank(name, place, stack.enter_context(Proxy(self._hub)), options)
            for name, place, options in (
                ("veteran", (0, 1), {}),
                ("cramped", (0, 1), {"staging_size": 1 << 15}),  # Its large updates stream.
                ("group", (0, 2), {}),
                ("group", (1, 2), {}),
            )
        ]
        stack.callback(nursery.clear)
        self._truth, self._newest, self._cures, self._lives = set(), {}, [], 0
        self._start_coordinator()
        self._start_trainer()
        for name in ("veteran", "cramped", "group"):
            self._start_engine(name)

    def run(self, updates, fault_every=8):
        deck = []
        for number in range(1, updates + 1):
            # The second half spares the trainer and the coordinator, so that a leak would show.
            seasoned = number > updates // 2
            self._publish()
            if number % fault_every == 0:
                deck = deck or self._rng.sample(FAULTS, len(FAULTS))
                fault = deck.pop()
                if seasoned and fault in ("kill trainer", "kill coordinator"):
                    fault = "cut links"
                self._strike(fault)
            self._drive(time.monotonic() + (PACE_S if self._cures else RECOVERY_S))
            if number % CALM_EVERY == 0 or number in (updates, updates // 2 + 1):
                self._calm(seasoned)
        for name, (first, last) in self.result.usage.items():
            assert last["bytes"] - first["bytes"] < MAX_GROWTH_BYTES, (name, first, last)
            assert last["descriptors"] - first["descriptors"] <= 4, (name, first, last)
        self.result.damaged_buckets += sum(rank.child.damaged() for rank in self._ranks)
        return self.result

    def _publish(self):
        # Mostly sparse, with a dense step now and then, which also ages the history.
        self._trainer.send("publish", 0.7 if self._rng.random() < 0.05 else 0.01)
        deadline_s = time.monotonic() + HANG_S
        while self._trainer.is_busy():
            if time.monotonic() > deadline_s:
                raise HangError("publish() did not return")
            self._cure(time.monotonic())
            time.sleep(0.001)
        self._newest = self._trainer.result()
        self._truth.update(self._newest.items())
        self.result.updates += 1

    def _drive(self, until_s):
        """Keep the engines updating, and say whether all reached the newest version in time."""
        while True:
            now_s = time.monotonic()
            self._cure(now_s)
            for rank in self._ranks:
                self._collect(rank, now_s)
            behind = {rank.name for rank in self._ranks if rank.held != self._newest[rank.place]}
            if not behind or now_s > until_s:
                return not behind
            for rank in self._ranks:
                if rank.name in behind and not rank.asked_s:
                    rank.child.send("attempt", ATTEMPT_S)
                    rank.asked_s = now_s
            time.sleep(0.001)

    def _collect(self, rank, now_s):
        if rank.asked_s and not rank.child.is_busy():
            (rank.held, error), rank.asked_s = rank.child.result(), 0.0
            # After an error too: whatever version is claimed, the bits must be that version's.
            claims = rank.held[1] is not None
            assert (rank.place, rank.held) in self._truth or not claims, f"wrong: {rank}"
            assert claims or error, f"a commit left it not ready: {rank}"
            self.result.commits += not error
            self.result.errors.update(filter(None, [error]))
        elif rank.asked_s and now_s - rank.asked_s > HANG_S:
            raise HangError(f"a call never returned: {rank}")

    def _calm(self, seasoned):
        self._cure(float("inf"))
        if not self._drive(time.monotonic() + HANG_S):
            raise HangError(f"no convergence on {self._newest}: {self._ranks}")
        while any(rank.asked_s for rank in self._ranks):
            self._drive(0)
            time.sleep(0.001)
        spared = {"veteran": self._ranks[0].child} | (
            {"trainer": self._trainer} if seasoned else {}
        )
        for name, child in spared.items():
            usage = child.usage()
            self.result.usage.setdefault(name, [usage, usage])[1] = usage

    def _strike(self, fault):
        self.result.faults[fault] += 1
        # Let the update get under way, so that the fault lands in it.
        self._drive(time.monotonic() + self._rng.uniform(0, 0.02))
        action, _, target = fault.partition(" ")
        rank = self._rng.choice(self._ranks[1:] if action == "kill" else self._ranks)
        # Most pass unnoticed by the heartbeats; some outlast them.
        length_s = self._rng.choice((0.1, 0.3, 0.6, 1.25 * PEER_TIMEOUT_S))
        children = {
            "engine": rank.child,
            "trainer": self._trainer,
            "coordinator": self._coordinator,
        }
        proxies = {"engine": rank.proxy, "trainer": self._uplink, "links": self._links}
        if action == "cut":
            self._links.cut()
            rank.proxy.cut()
        elif action == "partition":
            proxies[target].partition()
            self._cures.append((time.monotonic() + length_s, proxies[target].heal))
        elif action == "stop":
            child = children[target]
            child.signal(signal.SIGSTOP)
            wake = lambda: child.exit_code is None and child.signal(signal.SIGCONT)  # noqa: E731
            self._cures.append((time.monotonic() + length_s, wake))
        elif target == "engine":
            for member in self._ranks:
                if member.name == rank.name:
                    member.child.kill()
            self._start_engine(rank.name)
        else:
            children[target].kill()
            (self._start_trainer if target == "trainer" else self._start_coordinator)()

    def _cure(self, now_s):
        for due_s, cure in self._cures:
            if due_s <= now_s:
                cure()
        self._cures = [(due_s, cure) for due_s, cure in self._cures if due_s > now_s]

    def _start_coordinator(self):
        self._coordinator = self._nursery.start(Coordinator, self._hub, PEER_TIMEOUT_S)

    def _start_trainer(self):
        self._lives += 1
        self._trainer = self._nursery.start(
            Trainer,
            seed=self._lives,
            listen=self._port,
            advertised=self._links.address,
            coordinator=self._uplink.address,
            history_size=1 << 16,  # About ten sparse steps.
            peer_timeout=PEER_TIMEOUT_S,
        )
        if self._newest:
            self._publish()

    def _start_engine(self, name):
        self._lives += 1
        for rank in self._ranks:
            if rank.name == name:
                group = (
                    (f"{self._folder}/{self._lives}", *rank.place) if rank.place[1] > 1 else None
                )
                options = {"group": group, "peer_timeout": PEER_TIMEOUT_S, **rank.options}
                rank.child = self._nursery.start(Engine, rank.proxy.address, name, **options)
                rank.child.send("damage", 0.03, self._rng.random())
                rank.held, rank.asked_s = (), 0.0


def run(nursery, updates, seed, fault_every=8):
    with contextlib.ExitStack() as stack:
        return Chaos(nursery, stack, seed).run(updates, fault_every)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with contextlib.closing(Nursery()) as nursery:
        result = run(nursery, options.updates, options.seed)
    print(json.dumps(vars(result), indent=2))
    print("no wrong commit, no hang, no leak")


if __name__ == "__main__":
    main()
