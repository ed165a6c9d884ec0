"""Engines that sleep or offload, and so may lose their weights between two syncs."""

import threading

import pytest
import torch

import sparsesync
from support.engine_servers import TIMEOUT_S, Sglang, Vllm, both, eventually, status_of
from support.engines import Decoder, Experts, bits


@both
def test_weights_lost_in_sleep_are_repaired(cluster, engine):
    server = cluster.start(engine)
    cluster.connect()
    cluster.sync()
    cluster.client.suspend(TIMEOUT_S)
    server.model.qkv.data = torch.zeros_like(server.model.qkv)
    cluster.client.resume(TIMEOUT_S)
    cluster.sync()
    assert server.holds(cluster.trainer)


@both
@pytest.mark.parametrize("lost", [True, False])
def test_the_same_update_is_synced_again_after_sleep(cluster, engine, lost):
    server = cluster.start(engine)
    cluster.connect()
    cluster.client.sync(update := cluster.step(), TIMEOUT_S)
    cluster.client.suspend(TIMEOUT_S)
    if lost:
        server.model.qkv.zero_()
    cluster.client.resume(TIMEOUT_S)
    cluster.client.sync(update, TIMEOUT_S)
    assert server.holds(cluster.trainer) and not server.paused
    cluster.sync()
    assert server.holds(cluster.trainer)


def test_sglang_stages_again_what_it_staged_before_losing_its_weights(cluster):
    server = cluster.start(Sglang)
    cluster.connect()
    cluster.sync()
    update = cluster.step()
    update.wait(TIMEOUT_S, until="staged")
    cluster.client.suspend(TIMEOUT_S)
    server.model.qkv.zero_()
    cluster.client.resume(TIMEOUT_S)
    cluster.client.sync(update, TIMEOUT_S)
    assert server.holds(cluster.trainer) and not server.paused


class Offline:
    """vLLM's `LLM`, which only the thread that owns it may call."""

    def __init__(self, server):
        self._server, self.threads = server, set()

    def collective_rpc(self, method, args):
        self.threads.add(threading.current_thread())
        return self._server.core.call("collective_rpc", method, None, args).result(TIMEOUT_S)


@pytest.mark.parametrize("level", [1, 2])
def test_an_offline_llm_keeps_frozen_weights_and_padding_through_sleep(cluster, level):
    server = cluster.start(Vllm)
    del cluster.trainer["out"]
    cluster.restart_trainer()
    client = cluster.connect(llm := Offline(server), frozen=["out"])
    for _ in range(2):
        cluster.sync()
        server.everywhere("sleep", level)
        update = cluster.step()
        with pytest.raises(sparsesync.SyncError, match="asleep"):
            client.sync(update, 0)
        server.everywhere("wake_up")
        assert server.paused == (level == 2)
        answer = server.generate()
        client.sync(update, TIMEOUT_S)
        expected = cluster.trainer | {"out": Decoder.checkpoint(0)["out"]}
        assert server.holds(expected) and not server.paused
        if level == 2:
            assert answer.result(TIMEOUT_S)[1] == bits(Decoder.started(expected))
    assert llm.threads == {threading.current_thread()}


def test_what_was_staged_before_a_deep_sleep_is_staged_again(cluster):
    server = cluster.start(Vllm)
    cluster.connect(Offline(server))
    update = cluster.step()
    eventually(lambda: status_of(server).staged == cluster.label(1))
    server.everywhere("sleep", 2)
    server.everywhere("wake_up")
    cluster.client.sync(update, TIMEOUT_S)
    assert server.holds(cluster.trainer) and not server.paused


def test_a_sync_may_come_between_waking_the_weights_and_the_cache(cluster):
    server = cluster.start(Vllm, Experts, repack="kernel")
    cluster.connect(Offline(server))
    for _ in range(3):
        server.everywhere("sleep", 2)
        server.everywhere("wake_up", ["weights"])
        cluster.sync()
        assert server.holds(cluster.trainer) and server.paused
        server.everywhere("wake_up", ["kv_cache"])
        assert not server.paused


@pytest.mark.parametrize("preserved", [(), ("embed", "head", "out")])
def test_what_was_lost_in_a_sleep_before_connecting_is_refused_by_name(cluster, preserved):
    server = cluster.start(Vllm, preserved=preserved)
    del cluster.trainer["out"]
    cluster.restart_trainer()
    server.everywhere("sleep", 2)
    server.everywhere("wake_up")
    if preserved:
        cluster.connect(frozen=["out"])
        cluster.sync()
        assert server.holds(cluster.trainer | {"out": Decoder.checkpoint(0)["out"]})
    else:
        with pytest.raises(sparsesync.Error, match=r"sleep discarded.*embed head out"):
            cluster.connect(frozen=["out"])
