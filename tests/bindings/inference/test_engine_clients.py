"""The vLLM and SGLang clients, with real publishers and subscribers behind stand-in servers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparsesync
from support.engine_servers import STREAMED, TIMEOUT_S, Sglang, Vllm, both, eventually, status_of
from support.engines import Decoder, Derived, bits


@both
def test_engines_follow_the_trainer_and_pause_once_a_step(cluster, engine):
    first = cluster.start(engine, count=2)
    client = cluster.connect()
    assert client.ready == []
    for version in (1, 2, 3):
        pauses = first.pauses
        report = cluster.sync()
        assert (report.version, report.committed) == (version, sorted(client.names))
        assert first.pauses == pauses + 1 and client.ready == client.names
        for server in cluster.servers:
            assert server.holds(cluster.trainer) and not server.paused
            assert server.version == cluster.label(version)
            assert report.stopped_s[server.name] >= report.pause_s[server.name] > 0
        assert report.metrics()["sparsesync/stopped_s"] == max(report.stopped_s.values())


@both
def test_nothing_pauses_until_the_update_is_staged(cluster, engine, monkeypatch):
    server = cluster.start(engine)
    stage, let_go = sparsesync.Subscriber.stage, threading.Event()

    def slowly(self, timeout):
        assert let_go.wait(TIMEOUT_S)
        return stage(self, timeout)

    monkeypatch.setattr(sparsesync.Subscriber, "stage", slowly)
    cluster.connect()
    pauses, update = server.pauses, cluster.step()
    with pytest.raises(sparsesync.DeadlineError, match="had not staged"):
        cluster.client.sync(update, 0.1)
    syncing = cluster.client.submit(update, TIMEOUT_S)
    assert not syncing.done() and server.pauses == pauses
    let_go.set()
    assert syncing.result(TIMEOUT_S).committed == [server.name]
    assert server.holds(cluster.trainer)


@both
@pytest.mark.parametrize("policy", ["flush", "keep", None])
def test_the_prefix_cache_is_flushed_unless_the_user_keeps_it(cluster, engine, policy):
    server = cluster.start(engine)
    cluster.connect(**({"prefix_cache": policy} if policy else {}))
    server.cached = True
    cluster.sync()
    assert server.cached == (policy == "keep")


@both
def test_versions_may_be_skipped_and_synced_twice(cluster, engine):
    server = cluster.start(engine)
    cluster.connect()
    cluster.sync()
    cluster.step().wait(TIMEOUT_S, until="staged")
    assert server.version == cluster.label(1)
    update = cluster.step()
    cluster.client.sync(update, TIMEOUT_S)
    pauses = server.pauses
    assert cluster.client.sync(update, TIMEOUT_S).committed == [server.name]
    assert server.holds(cluster.trainer) and server.pauses == pauses
    assert server.version == cluster.label(3)


@both
def test_http_200_is_not_a_commit(cluster, engine):
    server = cluster.start(engine)
    cluster.connect()
    cluster.sync()

    def lying(method, args):
        claim = {"held": cluster.label(2), "id": json.loads(args[0])["id"]}
        return {"results": [status_of(server).to_json() | claim]}

    server.broken = {"collective_rpc": lying, "plugin_weight_update": lambda **_: {}}
    with pytest.raises(sparsesync.SyncError) as caught:
        cluster.sync(0.5)
    assert list(caught.value.report.failed) == [server.name]


@pytest.mark.parametrize("lockstep", [False, True])
def test_requests_to_a_busy_vllm_are_labelled_with_the_weights_that_made_them(cluster, lockstep):
    server = cluster.start(Vllm, lockstep=lockstep)
    cluster.connect()
    versions, answers, is_over = {"default": bits(server.model)}, [], threading.Event()

    def request():
        if not is_over.is_set():
            answers.append(server.generate(compute))

    def compute():
        request()
        is_over.wait(0.001)
        return server.version, bits(server.model)

    request()
    request()
    for version in range(1, 6):
        cluster.sync()
        versions[cluster.label(version)] = bits(Decoder.started(cluster.trainer))
        server.generate(compute).result(TIMEOUT_S)
    is_over.set()
    seen = [answer.result(TIMEOUT_S) for answer in list(answers)]
    assert all(weights == versions[label] for label, weights in seen)
    assert {label for label, _ in seen} >= {cluster.label(version) for version in range(1, 5)}
    if lockstep:  # It went on generating until the step at which it could agree to pause.
        assert server.core.paused_steps == server.pauses == 6


def test_vllm_generates_between_the_turns_of_learning(cluster, monkeypatch):
    monkeypatch.setattr("sparsesync.bindings.inference.turns.TURN_S", 0)
    events = []

    class Watched(Decoder):
        def load(self, name, x):
            if threading.current_thread() is not threading.main_thread():
                events.append(name)
                server.generate(lambda: events.append("token"))
            super().load(name, x)

    server = cluster.start(Vllm, Watched)
    cluster.connect()
    eventually(lambda: len(events) == 8)
    assert events[1::2] == ["token"] * 4 and server.pauses == 0


def test_each_data_parallel_replica_is_a_subscriber(cluster, faults):
    server = cluster.start(Vllm, replicas=2)
    names = [f"{server.name}/dp0", f"{server.name}/dp1"]
    assert cluster.connect().names == names
    report = cluster.sync()
    assert report.committed == sorted(report.stopped_s) == names and server.holds(cluster.trainer)
    faults += [True]
    with pytest.raises(sparsesync.SyncError, match="no room to repack"):
        cluster.sync()
    cluster.sync()
    assert server.holds(cluster.trainer) and not server.paused


@both
def test_engines_are_added_and_removed(cluster, engine):
    first = cluster.start(engine, count=2)
    second, client = cluster.servers[1], cluster.connect([])
    client.add(first.url)
    cluster.sync()
    client.add([second.url])
    eventually(lambda: second.name in client.ready)
    assert second.holds(cluster.trainer)
    with pytest.raises(sparsesync.UsageError, match="only once"):
        client.add(second.url)
    client.remove(first.url)
    assert cluster.sync().committed == client.names == [second.name]
    assert first.version == cluster.label(1) and not first.paused
    with pytest.raises(sparsesync.UsageError, match=f"does not have {first.name}"):
        client.remove(first.url)


@both
def test_a_version_that_is_held_back_is_not_waited_for(cluster, engine):
    server = cluster.start(engine)
    cluster.restart_trainer(min_changed=10)
    cluster.connect()
    cluster.sync()
    pauses = server.pauses
    cluster.trainer["out"][0, 0] += 1
    update = cluster.publisher.publish()
    assert cluster.client.sync(update, 5).held and server.pauses == pauses
    cluster.publisher.flush()
    assert cluster.client.sync(update, TIMEOUT_S).committed == [server.name]
    assert server.holds(cluster.trainer)


def test_sglang_takes_derived_tensors(cluster):
    server = cluster.start(Sglang, Derived)
    cluster.connect()
    for _ in range(2):
        cluster.sync()
        assert server.holds(cluster.trainer)


def test_sglang_loads_on_no_thread_pool_while_it_learns(cluster):
    class Pooled(Decoder):
        def load_weights(self, weights):
            with ThreadPoolExecutor(1) as pool:
                for name, x in weights:
                    if getattr(x, STREAMED, False) or x.device.type != "cpu":
                        self.load(name, x)
                    else:
                        pool.submit(self.load, name, x)

    server = cluster.start(Sglang, Pooled)
    cluster.connect()
    cluster.sync()
    assert server.holds(cluster.trainer)


@pytest.mark.parametrize("host_staging_size", [0, 1 << 20])
def test_a_full_copy_travels_before_the_pause_if_the_host_has_room(cluster, host_staging_size):
    server = cluster.start(Vllm)
    cluster.connect(staging_size=0, host_staging_size=host_staging_size)
    update = cluster.step()
    early_bytes = update.wait(TIMEOUT_S, until="staged").wire_bytes[server.name]
    assert server.pauses == 0
    report = cluster.client.sync(update, TIMEOUT_S)
    assert (early_bytes == report.wire_bytes[server.name]) == bool(host_staging_size)
    assert server.holds(cluster.trainer)
