"""Real processes in one gloo world, reused from test to test."""

import functools
import importlib.util
import multiprocessing.connection
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from support.nursery import Nursery

WORLD = 6
_DEADLINE_S = 120
#: Imported once, and not by every rank.
_PRELOAD = [
    "peft",
    "torch._dynamo",
    "torchao.float8",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]


class Ranks:
    def __init__(self, folders, world=WORLD, preload=_PRELOAD):
        self._folders, self._world = folders, world
        self._nursery, self._workers = Nursery("pytest", "support.ranks", *preload), []

    def run(self, function, *args):
        """Calls a test file's `function(rank, *args)` on every rank, and returns the results."""
        if not self._workers:
            self._start()
        for worker in self._workers:
            worker.send("call", function.__code__.co_filename, function.__name__, args)
        waiting = {worker: rank for rank, worker in enumerate(self._workers)}
        results = [None] * self._world
        deadline = time.monotonic() + _DEADLINE_S
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {sorted(waiting.values())} did not finish"
                for worker in ready:
                    rank = waiting.pop(worker)
                    failure, results[rank] = worker.result()
                    assert not failure, f"rank {rank} failed:\n{failure}"
        except BaseException:
            self.stop()  # The others may be stuck in a collective.
            raise
        return results

    def _start(self):
        store = str(self._folders.mktemp("ranks") / "store")
        ranks = [self._nursery.start(Rank, n, self._world, store) for n in range(self._world)]
        for rank in ranks:
            rank.result()
        self._workers = ranks

    def stop(self):
        """End the ranks. The next `run` starts new ones."""
        self._nursery.clear()
        self._workers = []

    def close(self):
        self._nursery.close()


class Rank:
    def __init__(self, rank, world, store):
        self._rank, timeout = rank, timedelta(seconds=_DEADLINE_S)
        dist.init_process_group("gloo", f"file://{store}", timeout, world_size=world, rank=rank)

    def call(self, path, name, args):
        """A failure comes back as text, since not every exception can be sent."""
        try:
            return None, getattr(_load(path), name)(self._rank, *args)
        except BaseException:
            return traceback.format_exc(), None


@functools.cache
def _load(path):
    spec = importlib.util.spec_from_file_location("rank_test", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def group_of(first, count):
    """The group of `count` ranks from `first`. Every rank of the world must ask, in one order."""
    return dist.new_group(list(range(first, first + count)))


@functools.cache
def mesh_of(first, shape, names=None):
    """Likewise, a mesh."""
    ranks = first + torch.arange(torch.Size(shape).numel()).view(shape)
    return DeviceMesh("cpu", ranks, mesh_dim_names=names)


def from_rank_0(value):
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]
