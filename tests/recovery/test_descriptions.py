"""The same run comes back on the same address, cut into other segments."""

import contextlib
import shutil

import pytest
import torch

import sparsesync
from sparsesync.bindings.layouts import Fused, place
from sparsesync.control.core.member import Member
from support.proxy import address_of, reserve_port
from support.relays import Relay
from support.syncing import TIMEOUT, assert_same, clone, make_weights, step, zeros


@pytest.fixture
def address(nursery):
    with reserve_port() as port:
        yield address_of(port)
        nursery.clear()


def test_a_relay_restarts_with_other_buckets(nursery, address):
    weights = make_weights()
    served = zeros(weights)
    with (
        sparsesync.Publisher(weights, transport="tcp") as trainer,
        sparsesync.Subscriber(served, address, transport="tcp") as engine,
    ):
        for version, size in enumerate(["16KiB", "40KiB", "8KiB"], 1):
            nursery.start(Relay, trainer.address, address, bucket_size=size)
            step(weights, version)
            trainer.publish()
            assert engine.update(TIMEOUT) == version
            assert_same(served, weights)
            assert engine.verify()
            nursery.clear()


@contextlib.contextmanager
def replaced_by_a_relay(nursery, address, store):
    """An engine at version 1, and what version 2 is, whose pieces now come in another order."""
    fused = torch.randn(64, 384).bfloat16()
    model = {"qkv": place(fused, Fused({"q": 128, "k": 128, "v": 128}, dim=1, groups=2))}
    served = {name: torch.zeros(64, 128).bfloat16() for name in "qkv"}
    options = {"transport": "tcp", "bucket_size": 1 << 14}
    with sparsesync.Subscriber(served, address, transport="tcp") as engine:
        with sparsesync.Publisher(model, address, store=store, **options) as trainer:
            trainer.publish().wait(TIMEOUT, until="stored")
            engine.update(TIMEOUT)
            fused.view(-1)[::100] *= 1.02
            trainer.publish().wait(TIMEOUT, until="stored")
        nursery.start(Relay, str(store), address)
        parts = fused.view(64, 2, 3, 64).unbind(2)
        yield engine, served, {n: p.reshape(64, 128) for n, p in zip("qkv", parts, strict=True)}


def test_a_relay_serves_the_store_where_the_trainer_was(nursery, address, tmp_path):
    with replaced_by_a_relay(nursery, address, tmp_path) as (engine, served, expected):
        assert engine.update(TIMEOUT) == 2
        assert_same(served, expected)
        assert engine.verify()


def test_a_link_that_was_planned_from_an_old_description_is_refused(
    nursery, address, tmp_path, monkeypatch
):
    """A link can reconnect before the subscriber has heard the new description."""
    describe = Member.describe

    def first_only(member, *description):
        if member.described is None:
            describe(member, *description)

    monkeypatch.setattr(Member, "describe", first_only)
    with replaced_by_a_relay(nursery, address, tmp_path) as (engine, served, _):
        before = {name: tensor.clone() for name, tensor in served.items()}
        for _ in range(int(TIMEOUT * 5)):
            with pytest.raises(sparsesync.DeadlineError) as raised:
                engine.update(0.2)
            if "in other segments" in str(raised.value):
                break
        assert "in other segments" in str(raised.value)
        assert engine.version == 1
        assert_same(served, before)


def test_an_engine_takes_the_stored_version_when_a_newer_one_died_with_the_trainer(
    nursery, address, tmp_path
):
    weights, store, remains = make_weights(rows=8), tmp_path / "store", tmp_path / "remains"
    served = zeros(weights)
    with sparsesync.Subscriber(served, address, transport="tcp", peer_timeout=2) as engine:
        with sparsesync.Publisher(weights, address, transport="tcp", store=store) as trainer:
            trainer.publish().wait(TIMEOUT, until="stored")
            shutil.copytree(store, remains)
            stored = clone(weights)
            step(weights, 1)
            trainer.publish()
            while (staged := engine.stage(TIMEOUT)).version < 2:
                staged.discard()
        nursery.start(Relay, str(remains), address)
        assert engine.update(TIMEOUT) == 1
        assert_same(served, stored)
