"""The vLLM and SGLang clients, with real publishers and subscribers behind stand-in servers."""

import json
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

import sparsesync
from sparsesync.bindings import sglang, vllm
from sparsesync.bindings.inference.requests import Request, WorkerStatus
from support.engine_servers import STREAMED, TIMEOUT_S, Sglang, Vllm, eventually
from support.engines import Decoder, Derived, Experts, bits

both = pytest.mark.parametrize("engine", [Vllm, Sglang])


def status_of(server, message=None):
    message = message or Request().to_json()
    (status,) = server.collective_rpc("sparsesync", [message])["results"]
    return WorkerStatus.from_json(status)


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


@both
def test_an_engine_goes_on_with_the_old_version_after_a_commit_that_was_undone(
    cluster, engine, faults
):
    server = cluster.start(engine)
    cluster.connect()
    cluster.sync()
    old = {name: tensor.clone() for name, tensor in cluster.trainer.items()}
    faults += [False, True] * 1000
    with pytest.raises(sparsesync.SyncError, match="no room to repack"):
        cluster.sync()
    cluster.client.close()
    assert server.holds(old) and not server.paused and server.version == cluster.label(1)
    faults.clear()
    cluster.connect()
    cluster.sync()
    assert server.holds(cluster.trainer) and server.version == cluster.label(3)


@both
def test_an_engine_that_is_not_ready_stays_paused_even_for_a_new_trainer(cluster, engine, faults):
    server = cluster.start(engine)
    cluster.connect()
    cluster.sync()
    faults += [True] * 1000
    with pytest.raises(sparsesync.SyncError, match=r"not ready.*left paused"):
        cluster.sync()
    assert cluster.client.paused == [server.name] and cluster.client.ready == []
    if engine is Vllm:
        server.everywhere("resume_scheduler")
        assert server.version == "unknown"
    cluster.client.close()
    faults.clear()

    cluster.publisher.close()
    cluster.restart_trainer()
    cluster.connect()
    assert server.paused
    cluster.sync()
    assert server.holds(cluster.trainer) and not server.paused


def test_a_server_does_not_start_to_stream_from_a_source_that_has_died(cluster):
    server = cluster.start(Vllm)
    cluster.connect(staging_size=1)
    cluster.step()
    eventually(lambda: status_of(server).staged == cluster.label(1))
    receiver = server.core.model_executor.worker.weight_transfer_engine.receiver
    assert receiver._connection.staging.result(TIMEOUT_S).streaming
    cluster.publisher.close()
    eventually(lambda: receiver._connection.subscriber._member.is_cut_off)

    commit = Request(action="commit", session=status_of(server).session, timeout_s=5)
    status = status_of(server, commit.to_json())
    assert status.whole and not status.paused and server.holds(Decoder.checkpoint(0))
    cluster.client.close()
    cluster.restart_trainer()
    cluster.connect(staging_size=1)
    cluster.sync()
    assert server.holds(cluster.trainer)


def test_vllm_that_its_owner_paused_is_left_to_its_owner(cluster):
    server = cluster.start(Vllm)
    cluster.connect()
    server.everywhere("pause_scheduler")
    cluster.sync()
    assert server.holds(cluster.trainer) and server.paused and cluster.client.ready == []
    server.everywhere("resume_scheduler")
    assert server.generate().result(TIMEOUT_S)[0] == cluster.label(1)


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


def test_vllm_that_is_set_up_wrongly_is_told_how(cluster):
    server = cluster.start(Vllm)
    first_release = {"id": "", "error": "", "ready": True, "version": None}
    for reply, advice in (
        (lambda **_: 1 / 0, "--weight-transfer-config"),
        (lambda **_: {"results": [first_release]}, "format 1, not 2"),
        (lambda **_: {"results": [WorkerStatus(ranks=2).to_json()]}, "internal data-parallel load"),
    ):
        server.broken = {"collective_rpc": reply}
        with pytest.raises(sparsesync.Error, match=advice):
            cluster.connect()


def test_vllm_that_does_not_pause_is_not_written_to(cluster):
    server = cluster.start(Vllm)
    cluster.connect()
    server.core.flushes = None  # Its pause fails after it has stopped the scheduler.
    with pytest.raises(sparsesync.SyncError, match="did not pause"):
        cluster.sync()
    cluster.client.close()
    assert server.holds(Decoder.checkpoint(0)) and not server.paused


def test_a_session_that_sglang_left_open_does_not_block_the_next(cluster):
    server = cluster.start(Sglang)
    cluster.connect()
    server.broken["end_weight_update"] = lambda **_: 1 / 0
    with pytest.raises(sparsesync.SyncError, match="left paused"):
        cluster.sync()
    server.broken.clear()
    cluster.sync()
    assert server.holds(cluster.trainer) and not server.paused


def test_sglang_with_a_refused_flush_waits_for_a_repeated_commit(cluster):
    server = cluster.start(Sglang)
    cluster.connect()
    server.busy = server.cached = True
    update = cluster.step()
    with pytest.raises(sparsesync.SyncError, match="not flushed"):
        cluster.client.sync(update, TIMEOUT_S)
    assert server.paused
    server.busy = False
    cluster.client.sync(update, TIMEOUT_S)
    assert server.holds(cluster.trainer) and not server.paused and not server.cached


@both
def test_a_dead_engine_is_named_and_rejoins_by_itself(cluster, engine):
    dead = cluster.start(engine, count=2)
    cluster.connect()
    cluster.sync()
    dead.close()
    with pytest.raises(sparsesync.SyncError) as caught:
        cluster.sync()
    report, alive = caught.value.report, cluster.servers[1]
    assert (list(report.failed), report.committed) == ([dead.name], [alive.name])
    assert alive.holds(cluster.trainer) and cluster.client.ready == [alive.name]
    pauses = alive.pauses
    dead.start()
    eventually(lambda: dead.name in cluster.client.ready)
    assert dead.holds(cluster.trainer) and dead.version == cluster.label(2)
    assert alive.pauses == pauses and not cluster.sync().failed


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


def test_an_engine_that_hangs_holds_up_no_other(cluster):
    stuck = cluster.start(Vllm, count=2)
    cluster.connect()
    let_go, other = threading.Event(), cluster.servers[1]
    cluster.stack.callback(let_go.set)
    stuck.generate(lambda: let_go.wait(TIMEOUT_S))
    syncs = [cluster.client.submit(cluster.step(), TIMEOUT_S) for _ in range(3)]
    eventually(lambda: other.version == cluster.label(3))
    assert not syncs[-1].done()
    let_go.set()
    assert [len(sync.result(TIMEOUT_S).committed) for sync in syncs] == [2, 2, 2]
    assert stuck.holds(cluster.trainer)


@both
def test_a_client_that_was_taken_over_from_stands_back(cluster, engine):
    server = cluster.start(engine)
    old = cluster.connect()
    cluster.sync()
    cluster.connect()
    cluster.sync()
    with pytest.raises(sparsesync.SyncError, match="taken the server over"):
        old.sync(cluster.step(), TIMEOUT_S)
    old.close()
    cluster.sync()
    assert server.holds(cluster.trainer)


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


def test_staging_that_fails_is_started_again_once_and_then_reported(cluster, monkeypatch):
    server = cluster.start(Vllm)
    cluster.connect()
    with monkeypatch.context() as patch:
        patch.setattr(sparsesync.Subscriber, "stage", lambda *_: 1 / 0)
        eventually(lambda: status_of(server).trouble)
        with pytest.raises(sparsesync.SyncError, match="division by zero"):
            cluster.sync()
    eventually(lambda: server.holds(cluster.trainer))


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


@both
def test_a_connect_that_fails_leaves_no_engine_joined(cluster, engine):
    dead = cluster.start(engine, count=2)
    dead.close()
    with pytest.raises(sparsesync.TransportError, match=dead.name):
        cluster.connect()
    eventually(lambda: not cluster.publisher.wait_for_subscribers(0))
    assert not cluster.servers[1].paused


@both
def test_a_refusal_reaches_the_trainer_with_its_names(cluster, engine):
    server = cluster.start(engine)
    del cluster.trainer["out"]
    cluster.restart_trainer()
    with pytest.raises(sparsesync.Error, match=rf"(?s){server.name}.*loads out"):
        cluster.connect()
    assert bool(server.paused) == (engine is Sglang)
    cluster.connect(frozen=["out"])
    assert not server.paused
    cluster.sync()
    assert server.holds(cluster.trainer | {"out": Decoder.checkpoint(0)["out"]})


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


def test_sglang_refuses_what_its_session_would_repack_twice(cluster):
    server = cluster.start(Sglang, Experts, repack="kernel")
    with pytest.raises(sparsesync.Error, match=r"experts is changed again.*left paused"):
        cluster.connect()
    assert server.paused


def test_other_releases_are_refused(cluster, monkeypatch):
    with pytest.raises(sparsesync.UsageError, match=r"vLLM 0.35.x, not 0.36.0"):
        Vllm.install(monkeypatch, "0.36.0")
    cluster.start(Sglang)
    Sglang.install(monkeypatch, "1.1.0")
    with pytest.raises(sparsesync.Error, match=r"SGLang 1.0.x, not 1.1.0"):
        cluster.connect()


def test_vllm_answers_a_bad_request_with_its_cause(cluster):
    server = cluster.start(Vllm)
    for message, cause in (
        ("[", "JSON object"),
        ({"format": 1, "action": "stage"}, "format 1, not 2"),
        ({"format": 2, "action": "explode"}, "action must be"),
        ({"format": 2, "action": "stage", "least": 1}, "'least'"),
        ({"format": 2, "action": "stage", "replicas": ["0"]}, "'replicas'"),
        ({"format": 2, "action": "stage", "token": "x"}, "'token'"),
        ({"format": 2, "action": "commit"}, "not connected"),
        ({"format": 2, "action": "connect", "source": "nowhere"}, "nowhere"),
        ({"format": 2, "action": "connect", "options": {"group": 1}}, "no option group"),
    ):
        status = status_of(server, message)
        assert cause in status.error and status.whole and not status.paused


@pytest.mark.parametrize(
    "options",
    [
        {"publisher": "127.0.0.1:1"},
        {"urls": "http://engine.invalid:1", "token": "a secret"},
        {"pol": "far"},
        {"store_options": {"session": object()}},
        {"urls": "127.0.0.1:1"},
        {"urls": "http://127.0.0.1:port"},
        {"urls": ["http://127.0.0.1:1"] * 2},
        {"prefix_cache": "maybe"},
        {"in_flight": "wait"},
        {"frozen": "visual.*"},
        {"timeout": -1},
    ],
)
def test_bad_options_are_refused_before_any_call(cluster, options):
    server = cluster.start(Sglang)
    with pytest.raises(sparsesync.UsageError):
        sglang.Client(**{"publisher": cluster.publisher, "urls": server.url} | options)
    assert not server.calls


def test_the_formats_are_pinned():
    golden = json.loads(Path(__file__).with_name("messages-v2.json").read_text())
    request = Request(action="connect", source="h:1", frozen=["v.*"], options={"pool": "far"})
    for message, fields in (
        (request, golden["request"]),
        (WorkerStatus(held="r:1"), golden["status"]),
    ):
        assert message.to_json() == fields and type(message).from_json(fields) == message


def test_the_entry_points_resolve():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    for group, module in (("vllm.general_plugins", vllm), ("sglang.srt.plugins", sglang)):
        value = project["entry-points"][group]["sparsesync"]
        assert EntryPoint("sparsesync", value, group).load() is module.register
