"""TRL's AsyncGRPOTrainer, whose vLLM server goes on generating while an update travels."""

from __future__ import annotations

import time
from typing import Any

from trl.trainer import async_grpo_trainer

from sparsesync.bindings.trl.weight_sync import WeightSync, checked


class AsyncGRPOTrainer(async_grpo_trainer.AsyncGRPOTrainer):
    """Takes TRL's arguments, and `weight_sync`."""

    def __init__(self, *arguments: Any, weight_sync: WeightSync, **options: Any) -> None:
        self.weight_sync = checked(weight_sync)
        super().__init__(*arguments, **options)
        # TRL's own transfer opens its NCCL group when training begins, unless it is None.
        self.weight_transfer = None

    def sync_weights(self) -> None:
        """Sync now, on every rank."""
        self._sync_weight()  # type: ignore[no-untyped-call]

    def _init_lora_sync(self, model: Any) -> bool:
        """Adapters travel merged into the weights, never as files."""
        return False

    def _sync_weight_merged(self, t0: float) -> tuple[float, float, float]:
        """Replaces TRL's pause, gather and broadcast. Returns when each of its phases ended.

        Replacing `weight_transfer` would not do: the other ranks would still gather every tensor.
        """
        args: Any = self.args
        # TRL salts its requests with the version, so it has no need of a flush.
        self.weight_sync._push(self, args.vllm_server_base_url, prefix_cache="keep")
        # Only after the commit, so that no rollout is labelled newer than the weights that made it.
        if self.accelerator.is_main_process:
            self.model_version += 1
            if self.rollout_worker:
                self.rollout_worker.update_model_version(self.model_version)
        return t0, t0, time.time()
