"""Builds any transformers class small, and checks that its history does not affect its sync."""

import copy
import logging
import math
import tempfile
from collections import Counter

import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from transformers.core_model_loading import revert_weight_conversion

from sparsesync.bindings.layouts import original_names
from sparsesync.bindings.models.described import weights_of
from sparsesync.bindings.models.windows import follow, stored
from support.trainers import assert_same, linked, served

_MOST = {
    ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "projection_dim"): 64,
    ("intermediate_size", "dense_intermediate_size", "ffn_dim", "d_ff", "ffn_hidden_size"): 32,
    ("encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"): 32,
    ("moe_intermediate_size", "head_dim", "q_lora_rank", "kv_lora_rank"): 16,
    ("num_attention_heads", "n_head", "num_heads", "n_heads"): 4,
    ("encoder_attention_heads", "decoder_attention_heads"): 4,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 4,
    ("num_key_value_heads", "num_experts_per_tok"): 2,
    ("num_hidden_layers", "num_layers", "n_layer", "depth", "encoder_layers", "decoder_layers"): 4,
    ("vocab_size", "vocab_size_per_layer_input", "max_position_embeddings"): 64,
    ("unpadded_vocab_size",): 60,
    ("pad_token_id",): 0,
}


class CannotSave(Exception):
    """transformers itself cannot save or load the shrunk model."""


def shrunk(config):
    for keys, most in _MOST.items():
        for key in keys:
            if type(value := vars(config).get(key)) is int:
                vars(config)[key] = min(value, most)
    for key in ("layer_types", "mlp_layer_types"):
        if isinstance(vars(config).get(key), list) and "num_hidden_layers" in vars(config):
            vars(config)[key] = vars(config)[key][: config.num_hidden_layers]
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            shrunk(part)
    return config


def small(name, shrink=shrunk):
    """The class with a shrunk default config, on the meta device."""
    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(shrink(kind.config_class()))


def filled(outline, seed):
    model = copy.deepcopy(outline).to_empty(device="cpu")
    model.tie_weights()
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.copy_(
            torch.randint(
                2 if tensor.dtype == torch.bool else 100, tensor.shape, generator=generator
            )
        )
    return model


def wrapped(model, mesh):
    """Sharded at every level that transformers looks at, with a wrapper in the paths below."""
    for key, child in model.named_children():
        if isinstance(child, transformers.PreTrainedModel):
            setattr(model, key, checkpoint_wrapper(child))
    scalars = {p for p in model.parameters() if not p.dim()}  # FSDP2 cannot shard these.
    return fully_shard(model, mesh=mesh, ignored_params=scalars)


class _Fallbacks(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += "keep their in-memory names" in record.getMessage()


def check(outline, mesh, with_values=True):
    """Raises unless every form of the model syncs. Returns whether some tensors fell back."""
    fallbacks = _Fallbacks()
    logging.getLogger("sparsesync").addHandler(fallbacks)
    try:
        (_check_values if with_values else _check_shapes)(outline, mesh, fallbacks)
    finally:
        logging.getLogger("sparsesync").removeHandler(fallbacks)
    return fallbacks.count > 0


def _shapes(model):
    """Of the published tensors, each of which must be filled exactly by stored ones."""
    shapes, filled = {}, Counter()
    for source in weights_of(model).source.stored():
        tensors = follow(stored(source.name, source.get()), source.steps)
        for tensor in tensors:
            assert shapes.setdefault(tensor.name, tensor.shape) == tensor.shape, tensor.name
            filled[tensor.name] += sum(math.prod(fragment.size) for fragment in tensor.fragments)
        used = sum(math.prod(fragment.size) for tensor in tensors for fragment in tensor.fragments)
        assert used == source.get().numel(), source.name
    assert [name for name, shape in shapes.items() if filled[name] != math.prod(shape)] == []
    return shapes


def _check_shapes(outline, mesh, fallbacks):
    shapes = _shapes(outline)
    if not fallbacks.count:
        saved = revert_weight_conversion(outline, outline.state_dict())
        assert shapes == {name: tuple(tensor.shape) for name, tensor in saved.items()}
    assert _shapes(wrapped(outline, mesh)) == shapes


def _check_values(outline, mesh, fallbacks):
    built = filled(outline, seed=0)
    published = served(built)
    assert_same(served(wrapped(filled(outline, seed=0), mesh)), published)
    with tempfile.TemporaryDirectory() as folder:
        try:
            built.save_pretrained(f"{folder}/original")
            built.save_pretrained(f"{folder}/packed", save_original_format=False)
            loaded = type(built).from_pretrained(f"{folder}/packed", config=built.config)
        except Exception as error:
            raise CannotSave(repr(error)) from error
        saved = load_file(f"{folder}/original/model.safetensors")
        if not fallbacks.count:
            assert_same({name: published[name] for name in saved}, saved)
        assert served(original_names(loaded)).keys() == published.keys()
        for trainer, engine in (loaded, filled(outline, seed=1)), (filled(outline, seed=2), loaded):
            with linked(trainer, engine, transport="tcp") as sync:
                sync()
            assert_same(engine.state_dict(), trainer.state_dict())
