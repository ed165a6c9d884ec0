"""FSDP1 on a real gloo world, torchao's wrappers, and the arithmetic of flat ranges."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import sparsesync
from sparsesync.bindings.models.described import weights_of
from sparsesync.bindings.models.windows import FlatShard, stored
from sparsesync.bindings.transforms import ChannelFp8, Mxfp4, Nvfp4, fp8, quantize
from support.ranks import mesh_of
from support.trainers import (
    Block,
    Net,
    assert_same,
    linked,
    published_to,
    quantized,
    served,
    served_by,
    tiny,
    train,
    with_lora,
)

CPU = torch.device("cpu")
fsdp = functools.partial(Fsdp, device_id=CPU, auto_wrap_policy=ModuleWrapPolicy([Block]))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4), st.integers(0, 70), st.integers(0, 70))
def test_the_boxes_of_a_flat_range_hold_exactly_that_range(shape, first, count):
    local = torch.arange(first - 3, first + count)[3:]
    whole = torch.arange(math.prod(shape)).view(shape)
    found = []
    for fragment in stored("w", FlatShard(local, tuple(shape), first, None, CPU)).fragments:
        box = tuple(slice(at, at + n) for at, n in zip(fragment.offset, fragment.size, strict=True))
        assert torch.equal(fragment.view(local), whole[box])
        found += whole[box].flatten().tolist()
    assert found == local[local < whole.numel()].tolist()


def tied_net(seed=0):
    model = Net(seed)
    model.head.weight = model.embed.weight
    return model


OPTIONS = {
    "flat": {},
    "original parameters": {"use_orig_params": True},
    "mixed precision": {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16)},
    "gradients only": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "not sharded": {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True},
}


def on_rank_training(rank, style):
    model, engine = fsdp(tied_net(), **OPTIONS[style]), tied_net(seed=5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    # Snapshot-free, where the optimizer steps the very shards that are published.
    hooks = {"optimizer": optimizer} if style == "original parameters" else {}
    with published_to(engine, model, **hooks) as sync:
        for step in range(2):
            train(model, optimizer, step)
            with torch.no_grad():  # This leaves the root gathered.
                model(torch.zeros(1, 2, dtype=torch.long))
            sync()
            exported = model.state_dict()
            if rank == 0:
                assert_same(engine.state_dict(), exported)
    with Fsdp.summon_full_params(model, writeback=False):
        assert_same(served_by(None, model), exported)


@pytest.mark.parametrize("style", OPTIONS)
def test_fsdp1_trains_and_the_engine_holds_its_full_state_dict(ranks, style):
    ranks.run(on_rank_training, style)


def on_rank_written(rank):
    model, tokens = fsdp(Net()), torch.zeros(1, 2, dtype=torch.long)
    weights = weights_of(model)
    with torch.no_grad():
        assert model(tokens).any()
        for shard in weights.shards():
            shard.tensor.zero_()
        weights.written(set)
        assert not model(tokens).any()


def test_a_write_to_fsdp1_shards_reaches_the_next_forward_pass(ranks):
    ranks.run(on_rank_written)


def on_rank_transforms(rank):
    model = with_lora(Net(), ["up", "down", "embed"])
    expected = served(copy.deepcopy(model).merge_and_unload())
    model = fsdp(model, use_orig_params=True)
    assert_same(served_by(None, model), expected)
    names = ["blocks.0.up.weight", "head.weight", "value.weight"]
    weights = fp8(model, names, block=(8, 4), group=dist.group.WORLD)
    assert_same(served_by(None, weights), quantized(expected, names, (8, 4)))
    with pytest.raises(sparsesync.UsageError, match=r"norm\.weight: FSDP1 has flattened it"):
        served(dict(model.named_parameters()))

    experts = tiny("qwen3_moe")
    expected = served(experts)
    policy = ModuleWrapPolicy([type(experts.model.layers[0])])
    assert_same(served_by(None, fsdp(experts, auto_wrap_policy=policy)), expected)


def test_lora_fp8_and_packed_experts_over_flat_shards(ranks):
    ranks.run(on_rank_transforms)


def float8_training(seed):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 16))
    plain = copy.deepcopy(model)
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(model, config=config), plain


def on_rank_formats(rank):
    """Flat shards end inside rows, blocks and bytes."""
    sizes, names = {"width": 32, "hidden": 96}, ["*.up.weight", "*.down.weight"]
    whole, model = Net(**sizes), fsdp(Net(**sizes))
    for format in (ChannelFp8(), Mxfp4(), Nvfp4()):
        expected = served(quantize(whole, format, names, dtype=torch.bfloat16))
        engine = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        weights = quantize(model, format, names, dtype=torch.bfloat16, group=dist.group.WORLD)
        with published_to(engine, weights) as sync:
            sync()
        if rank == 0:
            assert_same(engine, expected)


def test_flat_shards_are_served_in_the_bits_of_whole_matrices(ranks):
    ranks.run(on_rank_formats)


def test_torchao_float8_training_syncs_the_weights_that_it_wraps():
    (trainer, _), (_, engine) = float8_training(0), float8_training(1)
    optimizer = torch.optim.SGD(trainer.parameters(), lr=0.1)
    with linked(trainer, engine, transport="tcp") as sync:
        sync()
        trainer(torch.randn(16, 32)).square().mean().backward()
        optimizer.step()
        assert sync().changed > 0
    exported = {name: getattr(t, "_tensor", t) for name, t in trainer.state_dict().items()}
    assert_same(engine.state_dict(), exported)


def on_rank_float8(rank):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    model, plain = float8_training(0)
    fully_shard(model, mesh=mesh_of(0, (6,)))
    assert_same(served_by(None, model), plain.state_dict())
    precompute_float8_dynamic_scale_for_fsdp(model)
    assert model[0].weight._local_tensor._precomputed_scale is not None
    weights_of(model).written(set)
    assert model[0].weight._local_tensor._precomputed_scale is None


def test_torchao_float8_under_fsdp2_forgets_its_scales_after_a_write(ranks):
    ranks.run(on_rank_float8)
