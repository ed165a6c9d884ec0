"""verl's own CheckpointEngineManager syncing an FSDP2 actor to rollout workers, by sparsesync.

    python examples/verl_sync.py [--steps 3]

It needs no GPU, because two parts are small stand-ins: the actor's model engine and the inference
server. In a real run, all that you write is CONFIG, as the overrides in docs/verl.md.
"""

import argparse
import hashlib

from local_ray import local_ray, ray  # isort: skip

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.distributed import initialize_global_process_group_ray
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

CONFIG = CheckpointEngineConfig(
    backend="sparsesync",
    custom_backend_module="sparsesync.bindings.verl",
    engine_kwargs={"sparsesync": {"dtype": "bfloat16", "timeout": 120}},
)


def network():
    return nn.Sequential(nn.Linear(256, 511), nn.GELU(), nn.Linear(511, 256), nn.LayerNorm(256))


def sha256(tensors):
    digest = hashlib.sha256()
    for _, tensor in tensors:
        digest.update(tensor.bfloat16().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


class Actor(Worker):
    """Makes and calls its checkpoint engine as verl's ActorRolloutRefWorker does."""

    def __init__(self, config):
        super().__init__()
        initialize_global_process_group_ray(timeout_second=300, backend="cpu:gloo")
        torch.manual_seed(0)
        self.model = fully_shard(network(), mesh=init_device_mesh("cpu", (self.world_size,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        import_external_libs(config.custom_backend_module)
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=dist.get_rank() == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs[config.backend],
        )

    def gathered(self):
        return ((name, shard.full_tensor()) for name, shard in self.model.state_dict().items())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self):
        inputs = torch.randn(8, 256)
        nn.functional.mse_loss(self.model(inputs), inputs).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.reshard()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def fingerprint(self):
        return sha256(self.gathered())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        return await self.checkpoint_engine.send_weights(self.gathered(), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.checkpoint_engine, method)(*args, **kwargs)


class Server:
    """In place of verl's adapter for vLLM or SGLang."""

    def __init__(self):
        self.weights = network().bfloat16().state_dict()

    async def update_weights(self, weights, global_steps, wire_format):
        async for name, tensor in weights:
            self.weights[name].copy_(tensor)


class RolloutWorker(CheckpointEngineWorker):
    def fingerprint(self):
        return sha256(self.server_adapter.weights.items())


class Replica:
    """In place of verl's RolloutReplica. There are no requests to abort, and no cache to free."""

    def __init__(self, worker):
        self.workers = [worker]

    async def _nothing(self, **_):
        pass

    abort_all_requests = release_kv_cache = resume_kv_cache = resume_generation = _nothing

    def fingerprint(self):
        return ray.get(self.workers[0].fingerprint.remote())


def workers(folder, kind, count, **arguments):
    return RayWorkerGroup(
        RayResourcePool([count], use_gpu=False, max_colocate_count=1),
        RayClassWithInitArgs(ray.remote(kind), **arguments),
        worker_env={"DIST_INIT_METHOD": f"file://{folder}/{kind.__name__}"},
    )


def start(folder):
    """Two actor ranks and two replicas."""
    actor = workers(folder, Actor, 2, config=CONFIG)
    rollout = RolloutConfig(name="vllm", checkpoint_engine=CONFIG)
    arguments = {"rollout_config": rollout, "model_config": None, "server_adapter": Server()}
    return actor, [Replica(w) for w in workers(folder, RolloutWorker, 2, **arguments).workers]


def train(actor, replicas, steps):
    manager = CheckpointEngineManager(CONFIG, actor, replicas)
    for step in range(steps + 1):
        if step:
            actor.train()
        metrics = manager.update_weights(global_steps=step)
        ours = actor.fingerprint()[0]
        if any(replica.fingerprint() != ours for replica in replicas):
            raise SystemExit(f"step {step}: the rollouts do not hold the actor's weights")
        changed, sent, dense = (
            metrics[f"sparsesync/{name}"] for name in ("changed", "wire_bytes", "dense_bytes")
        )
        print(
            f"step {step}: {changed} values changed, {sent} of {dense} bytes sent,"
            f" {len(replicas)} rollouts at sha256 {ours[:12]}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    with local_ray(cpus=5) as folder:
        train(*start(folder), steps)
