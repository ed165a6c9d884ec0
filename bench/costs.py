"""What resharding, recovery and growth cost in bytes, and snapshot-free mode in memory."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from sparsesync.bench import elasticity, planning, shards
from sparsesync.bench.elasticity import sent_for
from sparsesync.bench.meters import Meter
from sparsesync.bench.model import ModelSpec, main_dtype, nbytes_of
from sparsesync.bench.tables import Result
from sparsesync.bench.workload import Workload, WorkloadSpec, open_workload
from sparsesync.bench.world import World
from sparsesync.bindings.api.blocking import Publisher, Subscriber
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import UsageError
from sparsesync.kernels.format import MAX_SEGMENT_BYTES, MAX_SEGMENT_ELEMENTS

ENGINE_RANKS = 3
CPU = torch.device("cpu")


def run(world: World, source: dict[str, Any], status: ShowStatus) -> Result:
    workload = open_workload(WorkloadSpec(**source))
    trainer, engine = (ModelSpec.zeros(workload.specs, CPU) for _ in range(2))
    result: Result = {"workload": workload.label, "dense_bytes": nbytes_of(workload.specs)}
    if world.rank == 0:
        status("catching up and repairing")
        result |= _recovery(workload, trainer, engine)
        status("snapshot-free mode")
        result |= _snapshot_free(workload, trainer, engine)
        status("resuming and joining")
        result["resuming"] = elasticity.resuming(WorkloadSpec(**source), trainer, engine)
        result["joining"] = elasticity.joining(workload, trainer)
        status("planning")
        result["planning"] = planning.measure()
    status("resharding")
    return result | _resharding(workload, trainer, engine, world)


def _recovery(workload: Workload, trainer: ModelSpec, engine: ModelSpec) -> Result:
    late = engine.clone()
    for model in (trainer, engine, late):
        workload.load(0, model)
    with (
        Publisher(trainer.tensors, encoding="compact") as publisher,
        Subscriber(engine.tensors, publisher.address) as prompt,
        Subscriber(late.tensors, publisher.address) as tardy,
    ):
        sent_for(publisher, {prompt: engine, tardy: late}, trainer)
        steps = []
        for step in range(1, workload.steps):
            workload.load(step, trainer)
            steps.append(sent_for(publisher, {prompt: engine}, trainer))
        merged = sent_for(publisher, {tardy: late}, trainer)
        idle = sent_for(publisher, {prompt: engine}, trainer)
        engine.buffer[len(engine.buffer) // 2] ^= 1
        repair = sent_for(publisher, {prompt: engine}, trainer)
    itemsize = main_dtype(workload.specs).itemsize
    return {
        "step_bytes": steps,
        "merged_bytes": merged,
        "repair_bytes": repair - idle,
        "segment_bytes": min(MAX_SEGMENT_ELEMENTS * itemsize, MAX_SEGMENT_BYTES),
    }


def _snapshot_free(workload: Workload, trainer: ModelSpec, engine: ModelSpec) -> Result:
    """The rise in peak memory over the last step, replayed by SGD on an fp32 master."""
    workload.load(workload.steps - 2, engine)
    workload.load(workload.steps - 1, trainer)
    floats = {n: t for n, t in engine.tensors.items() if t.is_floating_point()}
    masters = {name: t.to(torch.float32, copy=True).requires_grad_() for name, t in floats.items()}
    for name, master in masters.items():
        master.grad = master.detach() - trainer.tensors[name]
    optimizer, dtype = torch.optim.SGD(masters.values(), lr=1), main_dtype(workload.specs)
    meter = Meter(CPU)
    with (
        meter.turn(),
        Publisher(masters, dtype=dtype, optimizer=optimizer, transport="tcp") as publisher,
    ):
        optimizer.step()
        changed = publisher.publish().wait().changed
    if meter.peak is None:
        raise UsageError("this system does not let a process reset its peak of memory")
    largest = max(t.numel() for t in floats.values()) * dtype.itemsize
    return {"changed": changed, "extra_bytes": meter.peak, "largest_bytes": largest}


def _resharding(workload: Workload, trainer: ModelSpec, engine: ModelSpec, world: World) -> Result:
    """The last step, from trainer ranks that split rows to an engine that is tensor-parallel."""
    for model in (trainer, engine):
        workload.load(workload.steps - 2, model)
    ranks = dist.get_world_size()
    mine = shards.placed(shards.by_rows(trainer, world.rank, ranks))
    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(mine, encoding="compact", group=dist.group.WORLD))
        subscribers = [
            stack.enter_context(
                Subscriber(
                    shards.placed(shards.tensor_parallel(engine, rank, ENGINE_RANKS)),
                    publisher.address,
                )
            )
            for rank in range(ENGINE_RANKS if world.rank == 0 else 0)
        ]
        for step in (workload.steps - 2, workload.steps - 1):
            workload.load(step, trainer)
            sent = sent_for(publisher, dict.fromkeys(subscribers, engine), trainer)
            dist.barrier()
    return {"trainer_ranks": ranks, "engine_ranks": ENGINE_RANKS, "resharded_bytes": sent}
