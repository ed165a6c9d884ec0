"""Runs small clusters on this machine, and sets the cost model's times beside theirs.

A machine's speed drifts, so each sync is compared with a round of calibration just after it.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import torch

import sparsesync
from sparsesync.bench import cost_model, links, shards, units
from sparsesync.bench.calibration import STEADY_PUBLISHER, STEADY_SUBSCRIBER, Calibration
from sparsesync.bench.tables import Result
from sparsesync.bench.trials import Steps
from sparsesync.bench.workload import WorkloadSpec
from sparsesync.bench.world import TIMEOUT_S, World
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import MismatchError

WARM_UP = 3


class Shape(NamedTuple):
    trainer_ranks: int = 1
    engines: int = 1
    engine_ranks: int = 1
    #: In bits a second.
    rate: float | None = None

    @property
    def processes(self) -> int:
        return self.trainer_ranks + self.engines * self.engine_ranks

    def __str__(self) -> str:
        engines = f"{self.engines} x {self.engine_ranks}"
        return f"{self.trainer_ranks} to {engines} ranks, {units.show_rate(self.rate)}"


KEYS = dict.fromkeys(Shape._fields, units.count) | {"rate": units.rate}
SHAPES = [
    Shape(1, 1, 1),
    Shape(2, 1, 2),
    Shape(1, 3, 1),
    Shape(4, 1, 2),
    Shape(2, 2, 2),
    Shape(2, 2, 2, 5e7),
]


def run(world: World, plan: Result, status: ShowStatus) -> Result:
    steps, rows = Steps(WorkloadSpec(**plan["source"])), []
    with ExitStack() as stack:
        if world.rank == 0:
            calibration = stack.enter_context(Calibration(steps, plan["rounds"]))
        for shape in (Shape(*fields) for fields in plan["shapes"]):
            status(str(shape))
            members, side = world.among(range(shape.processes)), _side(world, shape)
            if members and side:
                row: Result = {"cluster": str(shape), "modelled_s": [], "measured_s": []}
                for seconds in _syncs(members, side, shape, steps, plan["rounds"]):
                    if world.rank == 0:
                        row["measured_s"].append(seconds)
                        row["modelled_s"].append(_model(shape, calibration))
                rows.append(row)
                members.leave()
                side.leave()
            world.barrier()
    return {"workload": steps.label, "dense_bytes": steps.live.buffer.nbytes, "clusters": rows}


def _model(shape: Shape, calibration: Calibration) -> float:
    trainer = cost_model.ModelledTrainer(calibration.fresh(), shape.trainer_ranks)
    pool = cost_model.ModelledPool(shape.rate, "compact", shape.engines, ranks=shape.engine_ranks)
    size = calibration.sizes["dense_bytes"], calibration.sizes["changed"]
    return cost_model.predict(trainer, *size, [pool], calibration.cores())[0].seconds


def _side(world: World, shape: Shape) -> World | None:
    """The trainer or the engine that this rank is a part of. All ranks call this."""
    firsts = range(shape.trainer_ranks, shape.processes, shape.engine_ranks)
    engines = [range(first, first + shape.engine_ranks) for first in firsts]
    sides = [world.among(ranks) for ranks in (range(shape.trainer_ranks), *engines)]
    return next(filter(None, sides), None)


def _syncs(world: World, side: World, shape: Shape, steps: Steps, rounds: int) -> Iterator[float]:
    """The time of each. Between two, the link is not limited and the other ranks are idle."""
    trains = world.rank < shape.trainer_ranks
    cut = shards.by_rows if trains else shards.tensor_parallel
    ends = [cut(end, side.rank, side.size) for end in steps.ends]
    held = shards.owned(ends[0])
    with ExitStack() as stack:
        if trains:
            publisher = sparsesync.Publisher(
                shards.placed(held), encoding="compact", group=side.group, **STEADY_PUBLISHER
            )
            world.share(stack.enter_context(publisher).address)
            publisher.wait_for_subscribers(shape.engines, TIMEOUT_S)
        else:
            subscriber = sparsesync.Subscriber(
                shards.placed(held), world.share(None), group=side.group, **STEADY_SUBSCRIBER
            )
            stack.enter_context(subscriber)
        for index in range(WARM_UP + rounds):
            world.barrier()
            pairs = {name: (held[name][0], view) for name, (view, _) in ends[index % 2].items()}
            for ours, expected in pairs.values() if trains else ():
                ours.copy_(expected)
            with ExitStack() as limit:
                if index and shape.rate and world.namespace and world.rank == 0:
                    limit.enter_context(links.limited(world.namespace, shape.rate))
                world.barrier()
                started_s = time.monotonic()
                if trains:
                    publisher.publish().wait(TIMEOUT_S)
                else:
                    subscriber.update(TIMEOUT_S)
                seconds = time.monotonic() - started_s
                world.barrier()
            for name, pair in pairs.items():
                if not torch.equal(*(tensor.contiguous().view(torch.uint8) for tensor in pair)):
                    raise MismatchError(f"rank {world.rank} has the wrong bits in {name}")
            world.barrier()
            if index >= WARM_UP:
                yield seconds
