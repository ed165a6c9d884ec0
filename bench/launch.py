"""Run a job on several ranks: those of torchrun or Slurm, or else processes started here."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist

from sparsesync.bench import cluster, costs, fabric, gpu, links, model_check, sync
from sparsesync.bench.machine import machine
from sparsesync.bench.tables import Result
from sparsesync.bench.world import Place, World, launched, meet
from sparsesync.bindings.terminal.children import Child, ChildChannel, result_of, serve
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import TransportError, UsageError, printable

WORK: dict[str, Callable[[World, Any, ShowStatus], Result]] = {
    "sync": sync.run,
    "fabric": fabric.run,
    "costs": costs.run,
    "gpu": gpu.run,
    "cluster": cluster.run,
    "model": model_check.run,
}


@dataclass(frozen=True)
class RankJob:
    work: str  # a key of WORK
    plan: Any  # its argument, as JSON
    device: str
    #: For each rank. By default the ranks of a machine share its cores evenly.
    threads: int | None = None


@contextmanager
def _among_ranks(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo reports a lost peer as a bare RuntimeError, which starts with its own source path.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        cause = printable(str(error).partition("\n")[0].rpartition("] ")[2])
        raise TransportError(f"rank {rank} is cut off from the other ranks: {cause}") from error


def _take_part(job: RankJob, place: Place, namespace: str | None, status: ShowStatus) -> Result:
    with _among_ranks(place.rank):
        world = meet(place, job.device, namespace)
        cores = len(os.sched_getaffinity(0))
        neighbours = world.machines.count(world.machines[world.rank])
        torch.set_num_threads(job.threads or max(1, cores // neighbours))
        result = WORK[job.work](world, job.plan, status if world.rank == 0 else lambda _: None)
        machines = {found["host"]: found for found in world.gather(machine())}
        dist.destroy_process_group()
    return result | {"machines": list(machines.values()), "threads": torch.get_num_threads()}


def launch(job: RankJob, ranks: int, private: bool, status: ShowStatus) -> Result | None:
    """The job's result; None on the ranks of torchrun or Slurm other than the first.

    With `private`, the ranks talk TCP in a network namespace whose rate they may limit.
    """
    if place := launched():
        if private:
            raise UsageError("--rate makes links on one machine: omit it under torchrun or srun")
        if ranks > place.size:
            raise UsageError(f"this needs {ranks} ranks, but {place.size} were started")
        if place.rank == 0:
            status(f"waiting for all {place.size} ranks")
        result = _take_part(job, place, None, status)
        return result if place.rank == 0 else None

    status(f"starting {ranks} processes")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sparsesync-"))
        network = stack.enter_context(links.namespace()) if private else None
        environment = {"GLOO_SOCKET_IFNAME": "lo"}
        if network:
            # UCX would otherwise use shared memory or NVLink, around the limit and the counters.
            environment["UCX_NET_DEVICES"] = "lo"
            environment["UCX_TLS"] = "tcp,cuda_copy" if job.device == "cuda" else "tcp"
        children = []
        for rank in range(ranks):
            prefix = network.enter if network else ()
            child = Child(f"rank {rank}", "sparsesync.bench.launch", prefix, environment)
            children.append(stack.enter_context(child))
            place = Place(rank, ranks, rank, f"file://{folder}/rendezvous", "127.0.0.1")
            child.send(job=asdict(job), place=asdict(place), namespace=network and network.identity)
        return result_of(children, status)


def _child(parent: ChildChannel) -> None:
    order = parent.receive()
    job, place = RankJob(**order["job"]), Place(**order["place"])
    result = _take_part(job, place, order["namespace"], lambda text: parent.send(status=text))
    if place.rank == 0:
        parent.send(result=result)
    parent.receive()  # leaving before the parent hangs up would look like a failure


if __name__ == "__main__":
    serve(_child)
