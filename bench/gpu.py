"""What matters on a GPU, in one run: the kernels, a sync, a resharded sync, and serving beside it.

Rank 0 is the trainer. Rank 1 is an engine that holds the whole model, and then ranks 1 and 2 are
the two halves of a tensor-parallel one. The same code runs on the host, at a size that suits it.
"""

from __future__ import annotations

import gc
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from sparsesync.bench.encoders import changed_in, scatter, slices
from sparsesync.bench.figures import settle, timed
from sparsesync.bench.methods import SparseSyncMethod
from sparsesync.bench.model import ModelSpec, Spec
from sparsesync.bench.shapes import scaled
from sparsesync.bench.stages import Stages
from sparsesync.bench.workload import WorkloadSpec, back_and_forth, open_workload
from sparsesync.bench.world import TIMEOUT_S, World
from sparsesync.bindings.layouts import Split, place
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import MismatchError
from sparsesync.kernels.format import Form

RANKS = 3
#: Syncs that are not timed. Until the history and the trail are full, after five of about 1%, each
#: takes new memory from CUDA, some of it pinned.
WARM_UP = {"cuda": 6, "cpu": 2}
IDLE_TOKENS = 20

Samples = dict[str, list[float]]


class SimulatedTrainer:
    def __init__(self, source: WorkloadSpec, device: torch.device) -> None:
        self.workload = open_workload(source)
        self.model, self._moves = ModelSpec.zeros(self.workload.specs, device), itertools.count()
        self.step()

    def step(self) -> None:
        self.workload.load(back_and_forth(next(self._moves), self.workload.steps), self.model)


class EngineShard:
    """What one of an engine's ranks holds: matrices cut as tensor parallelism cuts them."""

    def __init__(self, specs: list[Spec], rank: int, ranks: int, device: torch.device) -> None:
        #: By name, the dimension that is cut, and the start and length held along it.
        self._cuts: dict[str, tuple[int, int, int]] = {}
        splits, own = {}, []
        for spec in specs:
            shape, dim = list(spec.shape), int("o_proj" in spec.name or "down_proj" in spec.name)
            if ranks > 1 and len(shape) == 2 and shape[dim] >= ranks:
                splits[spec.name] = Split(dim, rank, ranks, shape[dim])
                each = -(-shape[dim] // ranks)
                shape[dim] = min(each, shape[dim] - rank * each)
                self._cuts[spec.name] = dim, rank * each, shape[dim]
            own.append(spec._replace(shape=tuple(shape)))
        self.model = ModelSpec.zeros(own, device)
        self.tensors: dict[str, Any] = {
            name: place(tensor, splits[name]) if name in splits else tensor
            for name, tensor in self.model.tensors.items()
        }

    def take(self, whole: ModelSpec) -> None:
        for name, tensor in whole.tensors.items():
            cut = self._cuts.get(name)
            self.model.tensors[name].copy_(tensor.narrow(*cut) if cut else tensor)


def _index_and_value(
    live: ModelSpec, snapshot: ModelSpec, replica: ModelSpec
) -> tuple[float, float]:
    """Encoding and applying in plain torch, with no transfer and no check."""
    device, changes = live.buffer.device, []
    start = settle(device)
    for old, new in zip(slices(snapshot), slices(live), strict=True):
        changes.append(changed_in(old, new))
        scatter(old, *changes[-1])
    middle = settle(device)
    for words, change in zip(slices(replica), changes, strict=True):
        scatter(words, *change)
    return middle - start, settle(device) - middle


def _alone(trainer: SimulatedTrainer, rounds: int) -> Samples:
    """The kernels, and what they are compared with."""
    live, samples = trainer.model, defaultdict(list)
    snapshot, replica = live.clone(), live.clone()
    stages = Stages(live, snapshot, replica)
    for index in range(-1, rounds):
        trainer.step()
        times = stages.run(Form.COMPACT)
        trainer.step()
        encode_s, apply_s = _index_and_value(live, snapshot, replica)
        found = {
            "pack_s": times.pack_s,
            "unpack_s": times.unpack_s,
            "commit_s": times.commit_s,
            "encode_s": encode_s,
            "apply_s": apply_s,
            "copy_s": timed(live.buffer.device, replica.buffer.copy_, live.buffer)[0],
        }
        for name, seconds in found.items() if index >= 0 else ():
            samples[name].append(seconds)
    return samples


def _decoder(model: ModelSpec, kind: str) -> Callable[[], object]:
    """Stands for decoding a token, which reads every matrix once."""
    matrices = [tensor for tensor in model.tensors.values() if tensor.ndim == 2]
    inputs = [matrix.new_zeros(1, matrix.shape[1]) for matrix in matrices]

    def eager() -> None:
        for matrix, vector in zip(matrices, inputs, strict=True):
            torch.nn.functional.linear(vector, matrix)

    if kind == "eager":
        return eager
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        eager()

    def replay() -> object:
        graph.replay()
        return inputs  # The graph has only their addresses, so this keeps them alive.

    return replay


def _token_s(decode: Callable[[], object], device: torch.device) -> float:
    start = time.monotonic()
    decode()
    if device.type == "cuda":  # Not the whole device, which would wait for staging too.
        torch.cuda.current_stream(device).synchronize()
    return time.monotonic() - start


def _serve(
    world: World, method: SparseSyncMethod, decode: Callable[[], object]
) -> tuple[float, float]:
    """One update beside a decode loop. Returns a typical idle token's time, and the worst."""
    idle = sorted(_token_s(decode, world.device) for _ in range(IDLE_TOKENS))
    with ThreadPoolExecutor(1) as pool:
        staging, worst_s = pool.submit(method.subscriber.stage, TIMEOUT_S), 0.0
        while not worst_s or not staging.done():
            worst_s = max(worst_s, _token_s(decode, world.device))
    staging.result().commit()
    return idle[IDLE_TOKENS // 2], worst_s


def _beside_decoding(
    world: World,
    method: SparseSyncMethod,
    trainer: SimulatedTrainer | None,
    part: EngineShard | None,
    rounds: int,
) -> Samples:
    samples: Samples = defaultdict(list)
    for kind in ("eager", "graph") if world.device.type == "cuda" else ("eager",):
        decode = _decoder(part.model, kind) if part else None
        for _ in range(rounds):
            if trainer:
                trainer.step()
                update = method.publisher.publish()
            world.barrier()
            if decode:
                idle_s, worst_s = _serve(world, method, decode)
                samples[f"{kind}_idle_s"].append(idle_s)
                samples[f"{kind}_worst_s"].append(worst_s)
            else:
                update.wait(TIMEOUT_S)
    shared: Samples = world.share(samples, 1)
    return shared


def _syncs(
    world: World, specs: list[Spec], trainer: SimulatedTrainer | None, rounds: int
) -> Samples:
    """Into one engine, whose ranks are all of the world's but the first."""
    ranks, samples = world.size - 1, defaultdict(list)
    part = None if trainer else EngineShard(specs, world.rank - 1, ranks, world.device)
    held = trainer.model if trainer else part
    assert held
    method = SparseSyncMethod(world, held, "auto", None)
    for index in range(-WARM_UP[world.device.type], rounds):
        if trainer:
            trainer.step()
        settle(world.device)
        world.barrier()
        start, used_s = time.monotonic(), time.process_time()
        own_s = method.send().stall_s if trainer else method.receive()
        spent = own_s, time.monotonic() - start, time.process_time() - used_s
        (stall_s, *pauses), (total_s, *_), cpus = zip(*world.gather(spent), strict=True)
        found = {"sync_s": total_s, "stall_s": stall_s, "pause_s": max(pauses), "cpu_s": sum(cpus)}
        for name, seconds in found.items() if index >= 0 else ():
            samples[name].append(seconds)
    if ranks == 1:
        samples |= _beside_decoding(world, method, trainer, part, rounds)
    method.close()
    del method
    _check(world, specs, trainer, world.gather(part and part.model.hash())[1:])
    return samples


def _check(
    world: World, specs: list[Spec], trainer: SimulatedTrainer | None, hashes: list[str]
) -> None:
    _release(world.device)
    for rank, found in enumerate(hashes) if trainer else ():
        assert trainer
        expected = EngineShard(specs, rank, len(hashes), world.device)
        expected.take(trainer.model)
        if expected.model.hash() != found:
            raise MismatchError(f"rank {rank} of an engine of {len(hashes)} has the wrong bits")
        del expected


def _release(device: torch.device) -> None:
    """The ranks may share one GPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def run(world: World, plan: dict[str, Any], status: ShowStatus) -> dict[str, Any]:
    source, rounds = WorkloadSpec(**plan["source"]), plan["rounds"]
    specs = scaled(source.name, source.size)
    status("the kernels, index + value, and a copy")
    trainer = SimulatedTrainer(source, world.device) if world.rank == 0 else None
    result: dict[str, Any] = {"alone": trainer and _alone(trainer, rounds)}
    for name, size in (("whole", 2), ("resharded", RANKS)):
        status(f"the {name} sync")
        _release(world.device)
        world.barrier()
        if members := world.among(range(size)):
            result[name] = _syncs(members, specs, trainer, rounds)
            members.leave()
    world.barrier()
    return result | {
        "device": world.device.type,
        "shares_a_gpu": world.device.type == "cuda" and world.backend != "nccl",
        "workload": trainer and trainer.workload.label,
        "dense_bytes": trainer and trainer.model.buffer.nbytes,
    }
