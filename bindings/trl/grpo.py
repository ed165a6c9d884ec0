"""TRL's GRPOTrainer, generating on a vLLM server or in a `rollout_func`."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import grpo_trainer

from sparsesync.bindings.trl.weight_sync import WeightSync, checked
from sparsesync.control.errors import UsageError
from sparsesync.engine.groups import RankGroup

logger = logging.getLogger("sparsesync")


class GRPOTrainer(grpo_trainer.GRPOTrainer):
    """Takes TRL's arguments, and `weight_sync`. It syncs before generating from new weights."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        weight_sync: WeightSync,
        **options: Any,
    ) -> None:
        self.weight_sync = checked(weight_sync)
        self._server_url: str | None = None
        self._last_loaded_step = -1
        use_vllm = args is not None and args.use_vllm
        if use_vllm and args.vllm_mode != "server":
            raise UsageError('colocated vLLM has no network to cross: set vllm_mode="server"')
        if not use_vllm:
            super().__init__(model, reward_funcs, args, *more, **options)
            if self.rollout_func is None:
                raise UsageError(
                    "the trainer would generate by itself, so there is nothing to sync:"
                    ' pass rollout_func, or set use_vllm=True and vllm_mode="server"'
                )
            return
        # With use_vllm, TRL's constructor opens an NCCL group with the server.
        args.use_vllm = False
        try:
            super().__init__(model, reward_funcs, args, *more, **options)
        finally:
            args.use_vllm = True
        self.args.use_vllm = self.use_vllm = True  # type: ignore[attr-defined]
        self._use_server(args)

    def sync_weights(self) -> None:
        """Sync now, on every rank. TRL does not after the last step."""
        self.weight_sync._push(self, self._server_url)
        self._last_loaded_step = self.state.global_step

    def _generate(self, prompts: list[Any]) -> Any:
        # With vLLM, TRL makes this same check, and calls `_Generation.sync_weights`.
        if not self.use_vllm and self.state.global_step != self._last_loaded_step:
            self.sync_weights()
        return super()._generate(prompts)

    def _use_server(self, args: Any) -> None:
        """What TRL's constructor leaves out when `use_vllm` is off, less the NCCL group."""
        corrected = args.vllm_importance_sampling_correction
        per_token = args.vllm_importance_sampling_mode.startswith("token_")
        if corrected and args.loss_type == "vespo" and not per_token:
            raise UsageError(
                "the vespo loss needs a vllm_importance_sampling_mode that is per token"
            )
        extra = args.generation_kwargs or {}
        self._server_url = (
            args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
        )
        self.vllm_generation = generation = _Generation(
            self.sync_weights,
            model=self.model,
            accelerator=self.accelerator,
            processing_class=self.processing_class,
            mode="server",
            structured_outputs_regex=args.vllm_structured_outputs_regex,
            repetition_penalty=self.repetition_penalty,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            max_completion_length=self.max_completion_length,
            logprobs=0,
            generation_kwargs={"stop_token_ids": self.eos_token_ids} | extra,
        )
        ranks = RankGroup(dist.group.WORLD if dist.is_initialized() else None)

        def connect() -> _ServerAbilities:
            if ranks.rank:
                return _ServerAbilities()
            generation.vllm_client = client = VLLMClient(
                base_url=self._server_url, connection_timeout=args.vllm_server_timeout
            )
            config = client.get_server_info()["model_config"]
            return _ServerAbilities(
                config["logprobs_mode"], bool(config.get("return_sampling_mask"))
            )

        server = ranks.gather(_ServerAbilities, connect)[0]
        if not corrected:
            return
        # The correction divides the trainer's probabilities by the sampler's, so both must be
        # over the same tokens at the same temperature.
        narrowed = self.top_p < 1 or self.top_k > 0 or bool(self.min_p)
        generation.return_sampling_mask = narrowed and self.temperature > 0 and server.gives_masks
        grammar = args.vllm_structured_outputs_regex is not None or "structured_outputs" in extra
        if grammar and not generation.return_sampling_mask:
            raise UsageError(
                "structured outputs need top_k and a server with --return-sampling-mask,"
                " or vllm_importance_sampling_correction=False"
            )
        for biased, flag in (
            (server.logprobs_mode != "processed_logprobs", "--logprobs-mode processed_logprobs"),
            (narrowed and not generation.return_sampling_mask, "--return-sampling-mask"),
        ):
            if biased and ranks.rank == 0:
                logger.warning("importance sampling is biased unless vLLM is started with %s", flag)


@dataclass(frozen=True)
class _ServerAbilities:
    logprobs_mode: str = ""
    gives_masks: bool = False


class _Generation(VLLMGeneration):
    def __init__(self, sync: Callable[[], None], **options: Any) -> None:
        self._sync = sync
        super().__init__(**options)

    def _init_vllm(self) -> None:
        """The trainer connects to the server."""

    def sync_weights(self) -> None:
        self._sync()
