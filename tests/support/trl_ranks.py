"""Trains with both TRL trainers against a vLLM server. It is a script, run once per rank.

    python trl_ranks.py MODEL URL OUTPUT

With WORLD_SIZE above 1 the model is sharded with FSDP2. Each rank writes OUTPUT/rank-N.json,
and rank 0 the weights that each trainer ended with.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import tiny_task
import torch

STEPS = 3
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def tree_attention(module, query, key, value, attention_mask, *, scaling=None, **tree):
    """AsyncGRPOTrainer's attention needs FlashAttention. This is the same sum, for a CPU."""
    queries, keys = tree["tree_cu_seqlens_q"].tolist(), tree["tree_cu_seqlens_k"].tolist()
    parts = []
    for q0, q1, k0, k1 in zip(queries, queries[1:], keys, keys[1:], strict=False):
        path = tree["tree_kv_index"][k0:k1]
        visible = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril((k1 - k0) - (q1 - q0))
        inputs = query[:, :, q0:q1], key[:, :, path], value[:, :, path]
        attend = torch.nn.functional.scaled_dot_product_attention
        parts.append(attend(*inputs, visible, scale=scaling, enable_gqa=True))
    return torch.cat(parts, dim=2).transpose(1, 2), None


def main(path, url, output):
    # Here, because the asynchronous trainer's child process imports this file too.
    import requests
    from datasets import Dataset
    from safetensors.torch import save_file
    from torch.distributed.tensor import DTensor
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
    from transformers.distributed import DistributedConfig
    from transformers_rollout import sha256
    from trl import AsyncGRPOConfig, GRPOConfig
    from trl.import_utils import is_vllm_available

    import sparsesync
    from sparsesync.bindings.trl import AsyncGRPOTrainer, GRPOTrainer, WeightSync

    if not is_vllm_available():  # TRL insists on it, though only its NCCL transfer uses it.
        for module in ("vllm_client", "weight_transfer"):
            mock.patch(f"trl.generation.{module}.is_vllm_available", lambda: True).start()
    # AsyncGRPOTrainer asks for its GPU's name, to report utilisation.
    mock.patch("torch.cuda.get_device_name", lambda _: "cpu").start()
    rank, results = int(os.environ.get("RANK", 0)), {}
    settings = {
        "output_dir": output,
        "max_steps": STEPS,
        "learning_rate": 2e-6,
        "lr_scheduler_type": "constant",
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 4,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }

    class Watched(WeightSync):
        """Notes the weights at each sync, and the bytes that its collectives moved."""

        def __init__(self):
            super().__init__(timeout=600)
            self.syncs = []

        def _push(self, trainer, *arguments, **options):
            with Traffic() as traffic:
                super()._push(trainer, *arguments, **options)
            self.syncs.append({"sha256": sha256(trainer.model), "collective_bytes": traffic.bytes})

    class Traffic(torch.utils._python_dispatch.TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if "c10d" in op.namespace:
                leaves = torch.utils._pytree.tree_leaves(args)
                self.bytes += sum(x.nbytes for x in leaves if isinstance(x, torch.Tensor))
            return op(*args, **(kwargs or {}))

    def build(kind, config, prompts, sync, **options):
        sharding = {"distributed_config": DistributedConfig(fsdp_size=RANKS)} if RANKS > 1 else {}
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **sharding)
        dataset, tokenizer = (
            Dataset.from_dict({"prompt": prompts}),
            AutoTokenizer.from_pretrained(path),
        )
        options |= {"processing_class": tokenizer, "weight_sync": sync}
        return kind(model, tiny_task.digits, config, dataset, **options)

    def record(name, trainer):
        parameters = dict(trainer.model.named_parameters())
        with Traffic() as gathering:
            whole = {
                key: (p.full_tensor() if isinstance(p, DTensor) else p).detach().bfloat16()
                for key, p in parameters.items()
            }
        results[name] = {
            "syncs": trainer.weight_sync.syncs,
            "log": trainer.state.log_history,
            "sharded": all(isinstance(p, DTensor) for p in parameters.values()),
            "gather_bytes": gathering.bytes,
        }
        if rank == 0:
            save_file(whole, Path(output, f"{name}.safetensors"))
            reply = requests.post(f"{url}/weight_checker", json={"action": "checksum"}, timeout=600)
            results[name]["checksums"] = reply.json()["checksums"]

    server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    with Watched() as sync:
        trainer = build(GRPOTrainer, GRPOConfig(**server, **settings), tiny_task.PROMPTS, sync)
        trainer.train()
        trainer.sync_weights()
        record("grpo", trainer)

    chats = [[{"role": "user", "content": prompt}] for prompt in tiny_task.PROMPTS]
    config = AsyncGRPOConfig(
        vllm_server_base_url=url,
        token_budget=64,
        max_concurrent_rollouts=4,
        max_staleness=1,
        rollout_worker_timeout=900,
        **settings,
    )
    with Watched() as sync:
        trainer = build(AsyncGRPOTrainer, config, chats, sync)
        AttentionInterface.register("tree_fa3", tree_attention)
        trainer.train()
        record("async", trainer)
        results["async"]["model_version"] = trainer.model_version

    # Nobody subscribes. Each rank must hear of it, and none may be left waiting for another.
    with WeightSync(timeout=0.2) as sync:
        config = GRPOConfig(**settings)
        trainer = build(GRPOTrainer, config, tiny_task.PROMPTS, sync, rollout_func=print)
        try:
            trainer.train()
        except sparsesync.Error as error:
            results["alone"] = str(error)
    for name, config, sync in (
        ("colocated", GRPOConfig(use_vllm=True, vllm_mode="colocate", **settings), WeightSync()),
        ("no engine", GRPOConfig(**settings), WeightSync()),
        ("no sync", GRPOConfig(**server, **settings), "127.0.0.1:7400"),
    ):
        try:
            build(GRPOTrainer, config, tiny_task.PROMPTS, sync)
        except sparsesync.UsageError as error:
            results[name] = str(error)
    Path(output, f"rank-{rank}.json").write_text(json.dumps(results))
    if RANKS > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
