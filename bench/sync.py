"""The sync benchmark: the time from a trainer's call to the last rollout's commit.

Every rank runs the same code, in step. Times come from the trainer's clock alone, so they hold
across machines, and include the last acknowledgement. After each sync, and outside its time, every
rollout's hash is compared with the trainer's.
"""

from __future__ import annotations

import gc
import os
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from sparsesync.bench import links
from sparsesync.bench.cases import Case, CaseEntry
from sparsesync.bench.codec import columns
from sparsesync.bench.figures import settle, timed
from sparsesync.bench.meters import Meter, cpu_seconds
from sparsesync.bench.methods import BROADCAST_BYTES, open_method
from sparsesync.bench.model import ModelSpec, Spec
from sparsesync.bench.stages import Stages, Times
from sparsesync.bench.workload import WorkloadSpec, back_and_forth, open_workload
from sparsesync.bench.world import World
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import MismatchError
from sparsesync.engine import trace
from sparsesync.engine.transport.ucx.fabric import rdma_ports
from sparsesync.kernels.format import Form

#: Rounds before the rate is limited, in which memory is measured; and as many after, in which
#: "auto" learns the rate. It is even so that an entry which skips them still meets a new step.
WARM_UP = 2


class Feed:
    """A workload's live weights. Only the trainer reads the workload; rollouts get its start."""

    def __init__(self, world: World, source: WorkloadSpec) -> None:
        self.workload = open_workload(source) if world.rank == 0 else None
        self.label, specs = world.share(
            self.workload and [self.workload.label, self.workload.specs]
        )
        self.model = ModelSpec.zeros([Spec(*spec) for spec in specs], world.device)
        self.move_to(0)
        for part in torch.split(self.model.buffer, BROADCAST_BYTES):
            dist.broadcast(part, 0, world.data_group)
        self.taken = False

    def move_to(self, index: int) -> None:
        if self.workload:
            self.workload.load(back_and_forth(index, self.workload.steps), self.model)
            self.hash = self.model.hash()

    def weights(self) -> ModelSpec:
        """The trainer's methods share its weights. A rollout keeps one set for each method."""
        model = self.model.clone() if self.taken and not self.workload else self.model
        self.taken = True
        return model


class Contender:
    def __init__(self, world: World, case: Case, entry: CaseEntry, feed: Feed) -> None:
        self.world, self.entry, self.feed = world, entry, feed
        self.model, self.meter = feed.weights(), Meter(world.device)
        self.tensors = len(self.model.tensors)
        with self.meter.turn():
            self.method = open_method(entry.method, world, self.model, entry.bucket_size, case.link)

    def _interface_bytes(self) -> int | None:
        world = self.world
        if world.rank or (world.one_machine and not world.namespace):
            return None  # shared memory has no counter, and the machine's loopback is not only ours
        rdma = not world.namespace and any(port.active for port in rdma_ports())
        return links.sent_bytes(world.addresses[0], rdma)

    def sync(self) -> dict[str, Any]:
        """One verified sync. Only the trainer's return value means anything."""
        world, sample, pause = self.world, {}, 0.0
        resent, before = links.resent_segments(), self._interface_bytes()
        with trace.recording() as events:
            settle(world.device)
            world.barrier()
            start = time.monotonic()
            if world.rank:
                pause = self.method.receive()
            else:
                sent = self.method.send()
                sample = {"total_s": time.monotonic() - start, **asdict(sent)}
            after = self._interface_bytes()
            # Hashing takes a core, so it waits until the trainer has stopped its clock.
            world.barrier()
        held = self.model.hash() if world.rank else self.feed.hash
        hashes, pauses, starts, spans = zip(
            *world.gather([held, pause, start, events]), strict=True
        )
        for rank, found in enumerate(hashes):
            if found != hashes[0]:
                raise MismatchError(f"after {self.entry.label}, rank {rank} has the wrong bits")
        # Machines have their own clocks, which are lined up where the ranks left the barrier.
        origins = [
            starts[world.machines.index(machine)] for machine in world.machines[: world.size]
        ]
        return sample | {
            "pause_s": max(pauses),
            "interface_bytes": None if before is None or after is None else after - before,
            "resent_segments": links.resent_segments() - resent,
            "timeline": [
                [rank, stage, begin - origins[rank], end - origins[rank]]
                for rank in range(world.size)
                for stage, begin, end in spans[rank]
            ],
        }

    def summary(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        peaks = self.world.gather(self.meter.peak)
        if self.world.rank:
            return {}
        typical = sorted(samples, key=lambda sample: sample["total_s"])[len(samples) // 2]
        table = columns(samples)
        del table["timeline"]
        return table | {
            "label": self.entry.label,
            "method": self.entry.method,
            "workload": self.feed.label,
            "tensors": self.tensors,
            "dense_bytes": self.model.buffer.nbytes,
            "transport": ", ".join(sorted(set(table["transport"]))),
            "trainer_peak_bytes": peaks[0],
            "rollout_peak_bytes": None if None in peaks else max(peaks[1:]),
            "timeline": typical["timeline"],
        }


class Floor:
    """What the same step would take if only the link and the kernels took time."""

    def __init__(self, world: World, case: Case, live: ModelSpec) -> None:
        self.world, self.case = world, case
        self.old, self.stages = live.clone(), Stages(live, live.clone(), live.clone())

    def _seconds(self, times: Times) -> float:
        world, rollouts = self.world, self.case.subscribers
        kernels, commit = max(times.pack_s, times.unpack_s), times.commit_s
        if world.one_machine and world.device.type == "cpu":
            # The kernels ran with one rank's threads, and all ranks share the machine's cores.
            share = min(1.0, torch.get_num_threads() / len(os.sched_getaffinity(0)))
            kernels = (times.pack_s + rollouts * times.unpack_s) * share
            commit *= max(1.0, rollouts * share)
        link = 8 * times.nbytes * rollouts / self.case.bits_per_s if self.case.bits_per_s else 0.0
        return max(link, kernels) + commit

    def measure(self) -> dict[str, float]:
        stages, floors = self.stages, []
        for form in Form.COMPACT, Form.PLAIN:
            stages.snapshot.buffer.copy_(self.old.buffer)
            stages.replica.buffer.copy_(self.old.buffer)
            floors.append(self._seconds(stages.run(form)))
        copy_s, _ = timed(self.world.device, self.old.buffer.copy_, stages.live.buffer)
        return {"floor_s": min(floors), "copy_s": copy_s}


def _idle_share(world: World, seconds: float) -> float:
    """The share of a core that the busiest rank's process uses while it does nothing."""
    world.barrier()
    time.sleep(seconds / 10)
    start, used = time.monotonic(), cpu_seconds()
    time.sleep(seconds)
    return float(max(world.gather(max(0, cpu_seconds() - used) / (time.monotonic() - start))))


def _load_libraries(world: World, case: Case) -> None:
    """One tiny join, so that no entry is charged the memory that a process pays only once."""
    if any(entry.method not in ("broadcast", "index-value") for entry in case.entries):
        tiny = ModelSpec.zeros([Spec("tiny", (8,), "bfloat16")], world.device)
        open_method("auto", world, tiny, None, case.link).close()


def run_case(world: World, case: Case, status: ShowStatus) -> dict[str, Any]:
    status(f"{case.label}: loading and joining")
    _load_libraries(world, case)
    gc.collect()  # or what the last case left would be freed, and credited, in an entry's turn
    feeds = {
        source: Feed(world, source) for source in dict.fromkeys(e.source for e in case.entries)
    }
    contenders = [Contender(world, case, entry, feeds[entry.source]) for entry in case.entries]
    floor = Floor(world, case, contenders[0].model) if case.floor and world.rank == 0 else None
    samples: dict[Contender, list[dict[str, Any]]] = {contender: [] for contender in contenders}
    floors = []

    with ExitStack() as stack:
        for index in range(-2 * WARM_UP, case.rounds):
            if index == -WARM_UP and case.bits_per_s and world.namespace and world.rank == 0:
                stack.enter_context(links.limited(world.namespace, case.bits_per_s))
            moves = index + 2 * WARM_UP + 1
            when = f"round {index + 1} of {case.rounds}" if index >= 0 else f"warm-up {moves}"
            status(f"{case.label}: {when}")
            for feed in feeds.values():
                feed.move_to(moves)
            # Each round starts with another entry, so that none always inherits a warm cache.
            first = index % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                entry = contender.entry
                if index < -WARM_UP:
                    with contender.meter.turn():
                        contender.sync()
                elif index < 0:
                    if not (entry.is_dense and case.bits_per_s):
                        contender.sync()
                elif index < (entry.most_rounds or case.rounds):
                    samples[contender].append(contender.sync())
            if floor and index >= -1:
                floors.append(floor.measure())
        world.barrier()

    for contender in contenders[1:]:
        contender.method.close()
    idle = _idle_share(world, case.idle_s) if case.idle_s else None
    contenders[0].method.close()
    return (columns(floors[1:]) if floor else {}) | {
        "label": case.label,
        "bits_per_s": case.bits_per_s,
        "subscribers": case.subscribers,
        "entries": [contender.summary(samples[contender]) for contender in contenders],
        "idle_share": idle,
    }


def run(world: World, plan: list[dict[str, Any]], status: ShowStatus) -> dict[str, Any]:
    results = []
    for case in map(Case.of, plan):
        if members := world.among(range(1 + case.subscribers)):
            results.append(run_case(members, case, status))
            members.leave()
        world.barrier()
    return {"device": world.device.type, "cases": results}
