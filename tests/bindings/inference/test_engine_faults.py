"""What becomes of an engine, and of its client, when a commit, a pause or a process fails."""

import threading

import pytest

import sparsesync
from sparsesync.bindings.inference.requests import Request
from support.engine_servers import TIMEOUT_S, Sglang, Vllm, both, eventually, status_of
from support.engines import Decoder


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


def test_staging_that_fails_is_started_again_once_and_then_reported(cluster, monkeypatch):
    server = cluster.start(Vllm)
    cluster.connect()
    with monkeypatch.context() as patch:
        patch.setattr(sparsesync.Subscriber, "stage", lambda *_: 1 / 0)
        eventually(lambda: status_of(server).trouble)
        with pytest.raises(sparsesync.SyncError, match="division by zero"):
            cluster.sync()
    eventually(lambda: server.holds(cluster.trainer))
