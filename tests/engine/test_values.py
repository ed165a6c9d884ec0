"""Awkward values and tensors, end to end."""

import numpy as np
import pytest
import torch
from torch import nn

import sparsesync
from sparsesync.bindings.models.described import weights_of
from sparsesync.engine.memory.live import Live
from support.syncing import (
    TIMEOUT,
    assert_same,
    clone,
    connected,
    make_weights,
    nbytes,
    step,
    sync,
    zeros,
)


def test_steps_between_syncs_and_writes_through_data_all_arrive():
    torch.manual_seed(0)
    trainer, engine = nn.Linear(64, 64), nn.Linear(64, 64).bfloat16()
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-4)
    with connected(trainer, engine, dtype=torch.bfloat16) as ends:
        for round_ in range(3):
            for skipped in (False, True, False):
                trainer(torch.randn(4, 64)).sum().backward()
                if not skipped:
                    optimizer.step()
                optimizer.zero_grad()
            specials = torch.tensor([-0.0, 0.0, float("nan"), float("inf"), -float("inf")])
            trainer.weight.data[0, :5] = specials.roll(round_)
            sync(*ends)
            assert_same(
                engine.state_dict(), {n: t.bfloat16() for n, t in trainer.state_dict().items()}
            )


def test_buffers_keep_their_own_dtypes():
    def model():
        module = nn.Linear(8, 8)
        module.register_buffer("router_bias", torch.ones(8))
        module.register_buffer("count", torch.tensor(2**53))
        return module

    trainer, engine = model(), model()
    for parameter in engine.parameters():
        parameter.data = parameter.data.bfloat16()
    with connected(trainer, engine, dtype=torch.bfloat16) as ends:
        sync(*ends)
        trainer.router_bias += 1e-6
        trainer.count += 1
        assert sync(*ends).changed == 9
    assert torch.equal(engine.router_bias, trainer.router_bias)
    assert engine.count == 2**53 + 1


def test_every_dtype_travels_bit_for_bit():
    rng = torch.Generator().manual_seed(0)
    names = (
        "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "
        "complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"
    )
    raw = {
        n: torch.randint(2 if n == "bool" else 256, (30, 160), dtype=torch.uint8, generator=rng)
        for n in names.split()
    }
    trainer = {name: data.view(getattr(torch, name)) for name, data in raw.items()}
    trainer |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3)}
    engine = zeros(trainer)
    with connected(trainer, engine) as ends:
        for _ in range(2):
            sync(*ends)
            assert_same(engine, trainer)
            for data in raw.values():
                data ^= torch.rand(data.shape, generator=rng) < 0.01


@pytest.mark.parametrize("served", [torch.float16, torch.float8_e4m3fn, torch.float64])
def test_casts_equal_torchs_whether_fused_or_not(served):
    torch.manual_seed(0)
    trainer = {
        "a": torch.randn(300, 100).t(),
        "b": torch.randn(77).double(),
        "c": torch.randn(9000),
    }
    engine = {name: torch.zeros(t.shape).to(served) for name, t in trainer.items()}
    with connected(trainer, engine, dtype=served, bucket_size=4096) as ends:
        for _ in range(2):
            sync(*ends)
            assert_same(engine, {name: t.to(served) for name, t in trainer.items()})
            trainer["a"][::7] *= 1.25


def with_head(weights, tied):
    return weights | {"head": weights["embed"] if tied else weights["embed"].clone()}


@pytest.mark.parametrize("engine_tied", [True, False])
@pytest.mark.parametrize("trainer_tied", [True, False])
def test_tied_and_untied_heads(trainer_tied, engine_tied):
    once = make_weights()
    trainer, engine = with_head(once, trainer_tied), with_head(make_weights(1), engine_tied)
    copies = nbytes(once) + (not trainer_tied and not engine_tied) * once["embed"].nbytes
    with connected(trainer, engine, bucket_size=1 << 16, encoding="plain") as ends:
        assert copies < sync(*ends).wire_bytes["engine"] < 1.01 * copies
        assert_same(engine, trainer)
        changed = step(once, 1)
        trainer["head"].copy_(trainer["embed"])
        sent = sync(*ends).wire_bytes["engine"]
        assert_same(engine, trainer)
        assert (sent < 6.5 * changed) == (trainer_tied or engine_tied)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_tied_receiver_needs_only_one_of_its_names(order):
    trainer = make_weights()
    engine = dict(order(with_head(make_weights(1), True).items()))
    with connected(trainer, engine) as ends:
        for seed in range(2):
            step(trainer, seed)
            sync(*ends)
            assert_same(engine, with_head(trainer, True))


def test_a_diverged_head_is_refused_by_a_tied_receiver():
    trainer, engine = with_head(make_weights(), False), with_head(make_weights(), True)
    with connected(trainer, engine) as (publisher, subscriber):
        sync(publisher, subscriber)
        before = clone(engine)
        step(trainer, 1)
        update = publisher.publish()
        with pytest.raises(sparsesync.MismatchError, match="head"):
            subscriber.update(TIMEOUT)
        assert subscriber.version == 1
        assert_same(engine, before)
        with pytest.raises(sparsesync.SyncError, match="head"):
            update.wait(TIMEOUT)


def test_an_untied_receiver_repairs_one_copy_of_a_tied_tensor():
    trainer, engine = with_head(make_weights(), True), with_head(make_weights(), False)
    with connected(trainer, engine, bucket_size=1 << 16) as ends:
        sync(*ends)
        engine["head"][3] = 0
        step(trainer, 1)
        sync(*ends)
    assert_same(engine, trainer)


def test_writes_land_in_the_storage_behind_views():
    source = make_weights()
    trainer = {"t": source["embed"].t(), "s": source["up"][3:90:2, 10:400]}
    storage = {
        "t": torch.full((512, 600), 7.0).bfloat16(),
        "s": torch.full((400, 50), 7.0).bfloat16(),
    }
    engine = {"t": storage["t"][:, 10:522:2], "s": storage["s"][5:395, 3:47].t()}
    with connected(trainer, engine, bucket_size=1 << 14) as ends:
        for seed in range(2):
            step(source, seed)
            sync(*ends)
            assert_same(engine, trainer)
    for name, whole in storage.items():
        assert (whole == 7).sum() == whole.numel() - engine[name].numel()


def test_elements_beyond_two_gigabytes_of_offset():
    def far_apart():  # Pages that are never touched cost nothing.
        return {"w": torch.empty(3, (1 << 30) + 512, dtype=torch.int16)[:, -512:].zero_()}

    trainer, engine = far_apart(), far_apart()
    assert trainer["w"][2].storage_offset() > 1 << 31
    with connected(trainer, engine) as ends:
        trainer["w"][2, 500] = 9
        assert sync(*ends).changed == 1
    assert_same(engine, trainer)


@pytest.mark.parametrize("places", [(10, 11), (1, 256), (0, 2048)])
def test_values_that_trade_places_are_noticed_and_repaired(places):
    trainer = {"w": torch.zeros(5000, dtype=torch.bfloat16)}
    trainer["w"][places[0]] = 1
    engine = clone(trainer)
    with connected(trainer, engine) as (publisher, subscriber):
        sync(publisher, subscriber)
        engine["w"][list(places)] = engine["w"][list(reversed(places))]
        assert sync(publisher, subscriber).changed == 0
        assert_same(engine, trainer)


def test_overlapping_views_are_refused_and_interleaved_ones_are_not():
    memory = torch.zeros(64, 64)
    with pytest.raises(sparsesync.UsageError, match="a and b"):
        sparsesync.Subscriber({"a": memory, "b": memory[5:9, ::2]}, "127.0.0.1:1")
    trainer = {"even": torch.randn(64, 32), "odd": torch.randn(64, 32)}
    engine = {"even": memory[:, ::2], "odd": memory[:, 1::2]}
    with connected(trainer, engine) as ends:
        sync(*ends)
    assert_same(engine, trainer)


def test_a_move_that_was_refused_leaves_no_address_behind():
    engine = {"a": torch.zeros(8), "b": torch.zeros(8)}
    live, kept, memory = Live(weights_of(engine), writable=True), dict(engine), torch.zeros(9)
    engine.update(a=memory[:8], b=memory[1:])
    with pytest.raises(sparsesync.UsageError, match="share memory"):
        live.pin()
    engine.update(kept)
    with live.pinned():
        spans = live.spans(np.arange(2), live.boxes.offset, live.boxes.extent)
    assert spans["address"].tolist() == [tensor.data_ptr() for tensor in kept.values()]


def test_a_counter_that_changes_every_step_keeps_older_versions_available():
    trainer = make_weights() | {"count": torch.tensor(0)}
    with sparsesync.Publisher(trainer) as publisher:
        for version in np.arange(1, 4):
            trainer["count"] += 1
            publisher.publish(version).wait(TIMEOUT)
        steps = publisher._rank._served.capturer.history.steps
        assert [sum(len(log.positions) for log in s.logs.values()) for s in steps] == [1, 1, 1]
