"""Trainers and coordinators that die, stop, or come back when they should not."""

import contextlib
import signal

import pytest

import sparsesync
from support.actors import Coordinator, Engine, Trainer
from support.proxy import Proxy
from support.recovering import WHOLE, eventually, halves, on_all, start_engines, start_group
from support.stores import assert_holds, publisher_of, record
from support.syncing import TIMEOUT, make_weights, nbytes


def why_late(engine):
    with pytest.raises(sparsesync.DeadlineError) as late:
        engine.update(0.1)
    return str(late.value)


def test_engines_follow_a_restarted_trainer_whatever_its_numbers(start, address):
    trainer = start(Trainer, listen=address)
    (engine,) = start_engines(start, trainer, ["engine"])
    for _ in range(2):
        last = trainer.publish(density=0)[WHOLE]
        assert engine.update() == last
    trainer.kill()
    with pytest.raises(sparsesync.DeadlineError, match=address):
        engine.update(0.2)
    assert engine.holding() == last

    trainer = start(Trainer, listen=address)  # From a checkpoint of the same weights.
    first = trainer.publish()[WHOLE]
    assert engine.update() == first
    assert first[0] != last[0] and first[1:] == (1, last[2])
    assert trainer.wait(quorum=1).wire_bytes["engine"] < nbytes(make_weights(rows=64)) / 50


def test_a_restarted_coordinator_learns_everything_again(start, address, tmp_path):
    trainer = start(Trainer, coordinator=address)
    ranks = start_group(start, Engine, tmp_path, address)
    for _ in range(3):
        truth = trainer.publish()  # With no coordinator, and without waiting for one.
        coordinator = start(Coordinator, address)
        assert on_all(ranks, "update") == halves(truth)
        assert trainer.wait(quorum=1).committed == ["engine"]
        coordinator.kill()


def test_a_stale_trainer_is_fenced_off(start, address):
    start(Coordinator, address)
    stale = start(Trainer, coordinator=address)
    (engine,) = start_engines(start, stale, ["engine"])
    stale.publish()
    stale.signal(signal.SIGSTOP)
    # Its pull is never answered, and must not keep the engine from the next run.
    with pytest.raises(sparsesync.DeadlineError):
        engine.update(0.3)
    fresh = start(Trainer, seed=1, coordinator=address)
    assert fresh.publish()[WHOLE] == engine.update()

    stale.signal(signal.SIGCONT)
    with pytest.raises(sparsesync.AccessError, match="taken over"):
        stale.wait_for(2)
    with pytest.raises(sparsesync.AccessError, match="taken over"):
        stale.publish()
    assert fresh.publish()[WHOLE] == engine.update()


def test_a_stale_trainer_that_reaches_a_restarted_coordinator_first_is_refused(start, address):
    coordinator = start(Coordinator, address)
    with Proxy(address) as old_line, Proxy(address) as new_line:
        stale = start(Trainer, coordinator=old_line.address)
        witness = start(Engine, address, "witness")
        stale.wait_for(1)
        old_line.partition()
        old_line.cut()
        fresh = start(Trainer, seed=1, coordinator=new_line.address)
        fresh.wait_for(1)
        witness.kill()
        engine = start(Engine, address)  # It has never seen the stale run.
        held = fresh.publish()[WHOLE]
        assert engine.update() == held

        new_line.partition()
        coordinator.kill()
        start(Coordinator, address)
        old_line.heal()
        stale.publish()
        eventually(lambda: "superseded" in why_late(engine))
        with pytest.raises(sparsesync.DeadlineError, match="engine has followed a later run"):
            stale.wait_for(1, timeout=3)
        assert engine.holding() == held
        new_line.heal()
        assert fresh.publish()[WHOLE] == engine.update()


def test_a_trainer_rank_that_dies_mid_publish_leaves_no_partial_version(start, address, tmp_path):
    options = {"listen": address, "rows": 256}
    ranks = start_group(start, Trainer, tmp_path, **options)
    engine = start(Engine, address, rows=256)
    first = on_all(ranks, "publish")[0][WHOLE]
    assert engine.update() == first

    ranks[1].die_in_capture()
    engine.send("update", 1.5)
    ranks[1].send("publish")
    ranks[0].publish()
    with pytest.raises(sparsesync.DeadlineError):
        engine.result()
    assert engine.holding() == first
    with pytest.raises(sparsesync.SyncError):
        ranks[0].wait(0.1)

    for rank in ranks:
        rank.kill()
    ranks = start_group(start, Trainer, tmp_path, seed=1, **options)
    assert on_all(ranks, "publish")[0][WHOLE] == engine.update()


def test_a_publish_that_fails_on_one_rank_makes_no_mixture_and_the_next_recovers(start, tmp_path):
    ranks = start_group(start, Trainer, tmp_path, profile={"default": {"staleness": 1}})
    engine = start(Engine, ranks[0].address())
    on_all(ranks, "wait_for", 1)
    held = on_all(ranks, "publish")[0][WHOLE]

    def assert_unmoved():
        assert engine.attempt(0.3) == (held, "DeadlineError")

    def recover(version):
        truth, other = on_all(ranks, "publish")
        assert truth == other and truth[WHOLE][1] == version
        assert engine.update() == truth[WHOLE]
        assert [report.committed for report in on_all(ranks, "wait")] == [["engine"]] * 2
        return truth[WHOLE]

    with pytest.raises(KeyboardInterrupt):
        ranks[1].interrupt_publish()
    assert engine.update() == held
    ranks[0].publish()
    assert_unmoved()
    held = recover(3)

    for where, version in (("prepare", 6), ("capture", 9), ("seconds", 12)):
        # In turn, so that both ranks have captured equally often, though never the same weights.
        for failing, other in (ranks, reversed(ranks)):
            other.publish()
            with pytest.raises(RuntimeError, match="out of memory"):
                failing.fail_to_publish(where)
            assert_unmoved()
        held = recover(version)


@pytest.mark.parametrize("stopped", ["trainer", "engine"])
def test_heartbeats_catch_a_stopped_peer_and_it_recovers(start, stopped):
    patience = {"peer_timeout": 2}
    trainer = start(Trainer, **(patience if stopped == "engine" else {}))
    (engine,) = start_engines(start, trainer, ["engine"], **patience)
    if stopped == "engine":
        engine.signal(signal.SIGSTOP)
        eventually(lambda: not trainer.wait_for(0))
        engine.signal(signal.SIGCONT)
    else:
        address = trainer.address()
        trainer.signal(signal.SIGSTOP)
        eventually(lambda: f"last error: lost {address}" in why_late(engine))
        trainer.signal(signal.SIGCONT)
    assert trainer.publish()[WHOLE] == engine.update()


def test_ctrl_c_ends_a_wait_and_the_subscriber_goes_on(start):
    trainer = start(Trainer)
    (engine,) = start_engines(start, trainer, ["engine"])
    held, truth = engine.holding(), trainer.publish(density=0.7)[WHOLE]
    engine.signal_at_bucket(signal.SIGINT, 2)
    with pytest.raises(KeyboardInterrupt):
        engine.update()
    assert engine.holding() == held
    assert engine.update() == truth
    assert engine.exit() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_inside_a_streaming_commit_leaves_the_engine_not_ready(start, number):
    trainer = start(Trainer, rows=512)
    engine = start(Engine, trainer.address(), staging_size=0, rows=512)
    engine.exit_on_sigterm()
    trainer.wait_for(1)
    trainer.publish()
    engine.stage()
    engine.signal_at_bucket(number, 2)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        engine.commit()
    assert engine.holding()[:2] == (None, None)
    assert engine.exit() == 0
    with pytest.raises(sparsesync.SyncError, match="engine"):
        trainer.wait()
    assert trainer.exit() == 0


@pytest.mark.parametrize("is_wiped", [False, True], ids=["intact", "wiped"])
def test_a_stale_trainer_that_first_stores_after_its_successor_does_not_win_the_store(
    start, address, tmp_path, is_wiped
):
    coordinator = start(Coordinator, address)
    stale_weights, weights = make_weights(rows=8), make_weights(seed=1, rows=8)
    with Proxy(address) as old_line, Proxy(address) as new_line, contextlib.ExitStack() as stack:
        options = {"store": tmp_path / "store", "keep_runs": 1, "flush_timeout": 0}
        stale = publisher_of(stale_weights, coordinator=old_line.address, **options)
        stack.enter_context(stale)
        eventually(lambda: "store" in stale.status())  # By then it has been given its epoch.
        old_line.partition()
        old_line.cut()
        fresh = stack.enter_context(publisher_of(weights, coordinator=new_line.address, **options))
        history = record(fresh, weights, 1)
        if is_wiped:
            (tmp_path / "store").rename(tmp_path / "lost")
            history = record(fresh, weights, 1)

        new_line.partition()
        coordinator.kill()
        start(Coordinator, address)
        old_line.heal()
        with pytest.raises(sparsesync.SyncError, match=f"{fresh.run}, has taken over"):
            stale.publish().wait(TIMEOUT, until="stored")
        new_line.heal()
        history |= record(fresh, weights, 1)
    assert_holds(tmp_path / "store", history, list(history))
