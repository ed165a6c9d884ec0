"""Runs small clusters on this machine, and sets the cost model's times beside theirs."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack
from typing import NamedTuple

import torch

import sparsesync
from sparsesync.bench import cost_model, links, shards
from sparsesync.bench.calibration import calibrate
from sparsesync.bench.figures import figure, target
from sparsesync.bench.model import ModelSpec
from sparsesync.bench.tables import Result
from sparsesync.bench.trials import Steps
from sparsesync.bench.units import show_rate
from sparsesync.bench.workload import WorkloadSpec
from sparsesync.bench.world import TIMEOUT_S, World
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import MismatchError

WARM_UP = 3


class Shape(NamedTuple):
    trainer_ranks: int
    engines: int
    engine_ranks: int
    bits_per_s: float | None

    @property
    def processes(self) -> int:
        return self.trainer_ranks + self.engines * self.engine_ranks

    def __str__(self) -> str:
        engines = f"{self.engines} x {self.engine_ranks}"
        return f"{self.trainer_ranks} to {engines} ranks, {show_rate(self.bits_per_s)}"


SHAPES = [
    Shape(1, 1, 1, None),
    Shape(2, 1, 2, None),
    Shape(1, 3, 1, None),
    Shape(4, 1, 2, None),
    Shape(2, 2, 2, None),
    Shape(2, 2, 2, 5e7),
]


def run(world: World, plan: Result, status: ShowStatus) -> Result:
    steps, rows = Steps(WorkloadSpec(**plan["source"])), []
    for shape in (Shape(*fields) for fields in plan["shapes"]):
        status(str(shape))
        # Just before each cluster runs, since a machine's speed drifts.
        modelled_s = _model(shape, steps, plan["rounds"]) if world.rank == 0 else 0.0
        world.barrier()
        members, side = world.among(range(shape.processes)), _side(world, shape)
        if members and side:
            measured_s = _measure(members, side, shape, steps, plan["rounds"])
            ratios = figure([modelled_s / seconds for seconds in measured_s])
            rows.append(target(f"modelled / measured, {shape}", ratios, least=0.8, most=1.2))
            members.leave()
            side.leave()
        world.barrier()
    return {"workload": steps.label, "dense_bytes": steps.live.buffer.nbytes, "targets": rows}


def _model(shape: Shape, steps: Steps, rounds: int) -> float:
    device, report = calibrate(steps, rounds)
    pool = cost_model.ModelledPool(
        shape.bits_per_s, "compact", shape.engines, ranks=shape.engine_ranks
    )
    trainer = cost_model.ModelledTrainer(device, shape.trainer_ranks)
    cores = len(os.sched_getaffinity(0))
    return cost_model.predict(trainer, report.dense_bytes, report.changed, [pool], cores)[0].seconds


def _side(world: World, shape: Shape) -> World | None:
    """The trainer or the engine that this rank is a part of. All ranks call this."""
    firsts = range(shape.trainer_ranks, shape.processes, shape.engine_ranks)
    engines = [range(first, first + shape.engine_ranks) for first in firsts]
    sides = [world.among(ranks) for ranks in (range(shape.trainer_ranks), *engines)]
    return next(filter(None, sides), None)


def _measure(world: World, side: World, shape: Shape, steps: Steps, rounds: int) -> list[float]:
    trains, seconds = world.rank < shape.trainer_ranks, []
    options: Result = {"transport": "tcp", "group": side.group}
    with ExitStack() as stack:
        if trains:
            held = shards.placed(shards.by_rows(steps.live, side.rank, side.size))
            publisher = sparsesync.Publisher(held, encoding="compact", **options)
            world.share(stack.enter_context(publisher).address)
            publisher.wait_for_subscribers(shape.engines, TIMEOUT_S)
        else:
            held = shards.placed(shards.tensor_parallel(steps.live, side.rank, side.size))
            subscriber = sparsesync.Subscriber(held, world.share(None), **options)
            stack.enter_context(subscriber)
        for index in range(WARM_UP + rounds):
            if index == 1 and shape.bits_per_s and world.namespace and world.rank == 0:
                stack.enter_context(links.limited(world.namespace, shape.bits_per_s))
            steps.at = index % 2
            if trains:
                steps.live.buffer.copy_(steps.ends[steps.at].buffer)
            world.barrier()
            started_s = time.monotonic()
            if trains:
                publisher.publish().wait(TIMEOUT_S)
            else:
                subscriber.update(TIMEOUT_S)
            seconds.append(time.monotonic() - started_s)
            world.barrier()
        if not trains:
            _check(steps.live, steps.ends[steps.at], side)
    return seconds[WARM_UP:]


def _check(served: ModelSpec, expected: ModelSpec, engine: World) -> None:
    ours, theirs = (
        shards.tensor_parallel(model, engine.rank, engine.size) for model in (served, expected)
    )
    for name, (view, _) in ours.items():
        if not torch.equal(*(t.contiguous().view(torch.uint8) for t in (view, theirs[name][0]))):
            raise MismatchError(f"an engine's rank {engine.rank} has the wrong bits in {name}")
