"""Presents Megatron-Core's `GPTModel` under the names of its Hugging Face checkpoint.

Two steps lead from a stored tensor to the checkpoint's.

1. Geometry is Megatron's own. `sharded_state_dict()` says which box of which global tensor each
   local one is, under TP, PP, virtual PP, EP and expert TP. Asked for singleton shards, it gives
   every layer and expert its global number, and parts gate from up.
2. Names come from the table below. Megatron Bridge has such tables, but it cannot be imported
   without Transformer Engine, and pins transformers 4. The global keys are the same for the local
   and the Transformer Engine layers, so one table serves both.

    decoder.layers.0.mlp.experts.local_experts.1.linear_fc1.weight    stored, on a later rank
    decoder.layers.2.mlp.experts.experts.3.linear_fc1.weight_w, _v    global
    model.layers.2.mlp.experts.3.gate_proj.weight, up_proj.weight     checkpoint
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from sparsesync.bindings.models.ancestry import is_a
from sparsesync.bindings.models.checkpoint_names import LearnedLayout
from sparsesync.bindings.models.sources import ModuleSource, Stored, TensorSource
from sparsesync.bindings.models.steps import Box, Fused
from sparsesync.bindings.models.windows import Index, Layout, Step, Unreadable, Window
from sparsesync.control.errors import UsageError, listing

_DDP = "megatron.DistributedDataParallel"

_TOP = {
    "embedding.word_embeddings.": "model.embed_tokens.",
    "output_layer.": "lm_head.",
    "decoder.final_layernorm.": "model.norm.",
}
#: Within a layer, how a key starts. A norm has two keys, as it may be fused with the next layer.
_LAYER = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "input_layernorm.": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "self_attention.linear_proj.": "self_attn.o_proj.",
    "self_attention.q_layernorm.": "self_attn.q_norm.",
    "self_attention.k_layernorm.": "self_attn.k_norm.",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.router.": "mlp.gate.",
}
_LATENT_LAYER = _LAYER | {
    "self_attention.linear_q_up_proj.layer_norm_": "self_attn.q_a_layernorm.",
    "self_attention.q_layernorm.": "self_attn.q_a_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attn.kv_a_layernorm.",
    "self_attention.kv_layernorm.": "self_attn.kv_a_layernorm.",
    "self_attention.linear_q_proj.": "self_attn.q_proj.",
    "self_attention.linear_q_down_proj.": "self_attn.q_a_proj.",
    "self_attention.linear_q_up_proj.": "self_attn.q_b_proj.",
    "self_attention.linear_kv_down_proj.": "self_attn.kv_a_proj_with_mqa.",
    "self_attention.linear_kv_up_proj.": "self_attn.kv_b_proj.",
}
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
_QKV = re.compile(r"self_attention\.linear_qkv\.(weight|bias)")
_MLP = re.compile(
    r"mlp\.(?:experts\.)?(experts\.\d+\.|shared_experts\.|)linear_fc([12])\.(weight|bias)(_w|_v|)"
)
_PROJECTIONS = {"1_w": "gate_proj", "1_v": "up_proj", "1": "up_proj", "2": "down_proj"}
#: With these, the stored values or their order are not those of the checkpoint.
_REFUSED_OPTIONS = (
    "attention_output_gate",
    "layernorm_zero_centered_gamma",
    "moe_use_legacy_grouped_gemm",
    "rotary_interleaved",
)


def is_megatron(model: object) -> bool:
    """Whether it is a `GPTModel`, wrapped or not, or a list of them."""
    stages = model if isinstance(model, list | tuple | nn.ModuleList) else [model]
    return len(stages) > 0 and all(is_a(_layers(one)[-1], "megatron.GPTModel") for one in stages)


def _layers(stage: Any) -> list[Any]:
    """The wrappers from the outside in, and then the model."""
    if is_a(stage, "torch.OptimizedModule"):
        return [stage, *_layers(stage._orig_mod)]
    if is_a(stage, "megatron._BaseDataParallel") or is_a(stage, "megatron.Float16Module"):
        return [stage, *_layers(stage.module)]
    return [stage]


class MegatronSource(TensorSource):
    def __init__(self, model: Any, vocab_size: int | None = None) -> None:
        stages = model if isinstance(model, list | tuple | nn.ModuleList) else [model]
        wrappers = [wrapper for stage in stages for wrapper in _layers(stage)[:-1]]
        models = [_layers(stage)[-1] for stage in stages]
        _check(models[0], wrappers, vocab_size)
        self._parallel = [wrapper for wrapper in wrappers if is_a(wrapper, _DDP)]
        # Megatron Bridge's configs know the size before padding.
        rows = vocab_size or getattr(models[0].config, "vocab_size", None)
        # Geometry first: it also returns the router's bias to float32, as a forward pass would.
        self._steps = [dict(_steps(one, rows)) for one in models]
        self._stages = [ModuleSource(one) for one in models]

    def tensors(self) -> list[Any]:
        return [tensor for stage in self._stages for tensor in stage.tensors()]

    def stored(self) -> list[Stored]:
        return [
            replace(tensor, steps=steps[tensor.name])
            if tensor.name in steps
            else Stored(tensor.name, _unplaced, tensor.is_parameter)
            for stage, steps in zip(self._stages, self._steps, strict=True)
            for tensor in stage.stored()
        ]

    def prepare(self) -> None:
        for wrapper in self._parallel:
            if wrapper.ddp_config.use_distributed_optimizer:
                _finish_step(wrapper)
        for stage in self._stages:
            stage.prepare()


def _unplaced() -> Unreadable:
    return Unreadable("sharded_state_dict() does not list it, so its place among ranks is unknown")


def _finish_step(wrapper: Any) -> None:
    """With `overlap_param_gather`, a step leaves other ranks' updates for the next forward pass."""
    if not wrapper.ddp_config.overlap_param_gather:
        return
    groups = wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups
    dispatched = [group.param_gather_dispatched for group in groups]
    wrapper.start_param_sync(force_sync=True)
    # If a step is still to come before that pass, the pass must not skip its own gather.
    for group, was in zip(groups, dispatched, strict=True):
        group.param_gather_dispatched = was


def _check(model: Any, wrappers: Sequence[Any], vocab_size: int | None) -> None:
    problems = [f"{name} is set" for name in _REFUSED_OPTIONS if getattr(model.config, name, False)]
    problems += [
        f"it is wrapped in {type(wrapper).__name__}"
        for wrapper in wrappers
        if is_a(wrapper, "megatron._BaseDataParallel") and not is_a(wrapper, _DDP)
    ]
    if problems:
        heading = "this Megatron model is not supported; publish your exporter's pairs instead"
        raise UsageError(listing(heading, problems))
    is_count = isinstance(vocab_size, int) and 0 < vocab_size <= model.vocab_size
    if vocab_size is not None and not is_count:
        raise UsageError(f"vocab_size is from 1 to {model.vocab_size}, not {vocab_size!r}")


def _steps(model: Any, vocab_size: int | None) -> Iterator[tuple[str, tuple[Step, ...]]]:
    metadata = {"singleton_local_shards": True, "dp_cp_group": model.pg_collection.dp_cp}
    naming = _CheckpointLayout(model.config, vocab_size)
    for name, entry in model.sharded_state_dict(metadata=metadata).items():
        if is_a(entry, "megatron.ShardedTensorFactory"):
            parts = entry.build()
        elif is_a(entry, "megatron.ShardedTensor"):
            parts = [entry]
        else:
            continue  # Extra state, which `ModuleSource` judges.
        if not isinstance(parts, list):
            raise UsageError(f"{name}: Megatron saves it in a form that is not supported")
        yield (
            name,
            (LearnedLayout(tuple(_window(name, entry.data, part) for part in parts)), naming),
        )


def _window(name: str, whole: Any, part: Any) -> Window:
    """Where a `ShardedTensor`, which is a run of the rows of `whole`, lies in its global tensor."""
    rows = part.data
    is_view = rows is whole or (
        rows.untyped_storage() is whole.untyped_storage()
        and (rows.stride(), rows.shape[1:]) == (whole.stride(), whole.shape[1:])
    )
    if not is_view or part.prepend_axis_num or part.flattened_range is not None:
        raise UsageError(f"{name}: Megatron saves it in a form that is not supported")
    start = [0] * whole.dim()
    if rows is not whole:
        start[0] = (rows.storage_offset() - whole.storage_offset()) // whole.stride(0)
    return Window(
        start=tuple(start),
        size=tuple(rows.shape),
        name=part.key,
        shape=tuple(part.global_shape),
        offset=tuple(part.global_offset),
        axes=tuple(range(whole.dim())),
    )


class _CheckpointLayout(Layout):
    """From Megatron's global tensors to the checkpoint's. One that is not known keeps its key."""

    def __init__(self, config: Any, vocab_size: int | None) -> None:
        self._config, self._vocab_size = config, vocab_size

    def __repr__(self) -> str:
        return "the checkpoint's form"

    def windows(self, name: str, shape: Index) -> Iterator[Window]:
        zeros = (0,) * len(shape)
        if not (match := _IN_LAYER.fullmatch(name)):
            is_padded = self._vocab_size and name.startswith(("embedding.word", "output_layer."))
            # A critic's output layer has one row, and no padding.
            rows = [min(shape[0], self._vocab_size or 0), *shape[1:]] if is_padded else shape
            return Box(rows, zeros).windows(_renamed(name, _TOP) or name, shape)
        layer, key = f"model.layers.{match[1]}.", match[2]
        if qkv := _QKV.fullmatch(key):
            return self._qkv(layer, qkv[1]).windows(name, shape)
        if mlp := _MLP.fullmatch(key):
            owner, number, kind, half = mlp.groups()
            new: str | None = f"mlp.{owner}{_PROJECTIONS[number + half]}.{kind}"
        else:
            new = _renamed(key, _LATENT_LAYER if self._config.multi_latent_attention else _LAYER)
        return Box(shape, zeros).windows(layer + new if new else name, shape)

    def _qkv(self, layer: str, kind: str) -> Fused:
        config = self._config
        heads = {"q": config.num_attention_heads} | dict.fromkeys("kv", config.num_query_groups)
        parts = {
            f"{layer}self_attn.{part}_proj.{kind}": count * config.kv_channels
            for part, count in heads.items()
        }
        return Fused(parts, groups=config.num_query_groups)


def _renamed(key: str, table: dict[str, str]) -> str | None:
    starts = (start for start in table if key.startswith(start))
    start = max(starts, key=len, default=None)
    return None if start is None else table[start] + key.removeprefix(start)
