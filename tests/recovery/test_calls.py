"""rollback(), verify(), suspend() and stale updates."""

import asyncio
import threading

import pytest
import torch

import sparsesync
from sparsesync.engine.subscribe.tracks import Track
from support.actors import Rows
from support.syncing import TIMEOUT, assert_same, clone, connected, make_weights, step, sync, zeros


@pytest.fixture
def pair():
    """Both ends, at version 1."""
    trainer = make_weights(rows=64)
    engine = zeros(trainer)
    with connected(trainer, engine, bucket_size=1 << 14) as (publisher, subscriber):
        sync(publisher, subscriber)
        yield trainer, engine, publisher, subscriber


@pytest.mark.parametrize("density", [0.01, 0.9], ids=["sparse", "dense"])
def test_rollback_returns_one_version_and_skips_the_rejected_one(pair, density):
    trainer, engine, publisher, subscriber = pair
    first = clone(trainer)
    step(trainer, 1, density)
    sync(publisher, subscriber)
    assert subscriber.rollback() == subscriber.version == 1
    assert_same(engine, first)
    with pytest.raises(sparsesync.UsageError, match="no previous version"):
        subscriber.rollback()
    with pytest.raises(sparsesync.DeadlineError, match="a newer version"):
        subscriber.update(0.1)
    step(trainer, 2)
    assert sync(publisher, subscriber).version == 3
    assert_same(engine, trainer)


def test_rollback_refuses_weights_that_have_drifted(pair):
    trainer, engine, publisher, subscriber = pair
    step(trainer, 1)
    sync(publisher, subscriber)
    engine["norm"][0] += 1
    with pytest.raises(sparsesync.UsageError, match="no previous version"):
        subscriber.rollback()
    assert subscriber.version is None
    assert subscriber.update(TIMEOUT) == 2
    assert_same(engine, trainer)


def test_verify_notices_two_values_that_changed_places(pair):
    trainer, engine, _, subscriber = pair
    assert subscriber.verify()
    engine["up"][0, [1, 256]] = engine["up"][0, [256, 1]]
    assert not subscriber.verify()
    assert subscriber.version is None
    assert subscriber.update(TIMEOUT) == 1
    assert subscriber.verify()
    assert_same(engine, trainer)


@pytest.mark.parametrize("kept", [True, False], ids=["offloaded", "discarded"])
def test_a_suspended_engine_may_free_and_move_its_weights(pair, kept):
    trainer, engine, publisher, subscriber = pair
    subscriber.suspend()
    saved = clone(engine) if kept else zeros(engine)
    for tensor in engine.values():
        tensor.untyped_storage().resize_(0)
    step(trainer, 1)
    publisher.publish()
    with pytest.raises(sparsesync.DeadlineError, match="suspended"):
        subscriber.stage(0.1)
    with pytest.raises(sparsesync.UsageError, match="resume"):
        subscriber.verify()
    engine.update(saved)
    subscriber.resume()
    assert subscriber.version == (1 if kept else None)
    while subscriber.update(TIMEOUT) < 2:
        pass
    assert_same(engine, trainer)


@pytest.mark.parametrize("cause", ["stage", "discard", "rollback", "drift"])
def test_a_stale_update_raises_and_writes_nothing(pair, cause):
    trainer, engine, publisher, subscriber = pair
    step(trainer, 1)
    sync(publisher, subscriber)
    step(trainer, 2)
    publisher.publish()
    staged = subscriber.stage(TIMEOUT)
    if cause == "drift":
        engine["norm"][0] += 1
    undo = {"discard": staged.discard, "rollback": subscriber.rollback, "drift": subscriber.verify}
    undo.get(cause, subscriber.stage)()
    before = clone(engine)
    with pytest.raises(sparsesync.StaleError):
        staged.commit()
    assert_same(engine, before)
    assert subscriber.update(TIMEOUT) == 3
    assert_same(engine, trainer)


def test_a_new_run_makes_an_update_stale_and_can_be_rolled_back(address):
    old, new = make_weights(0, 64), make_weights(1, 64)
    engine = zeros(old)
    with sparsesync.Subscriber(engine, address, transport="tcp") as subscriber:
        with sparsesync.Publisher(old, address, transport="tcp") as publisher:
            sync(publisher, subscriber)
            held, run = clone(old), publisher.run
            step(old, 1)
            publisher.publish()
            staged = subscriber.stage(TIMEOUT)
        with sparsesync.Publisher(new, address, transport="tcp") as publisher:
            publisher.wait_for_subscribers(1, TIMEOUT)
            with pytest.raises(sparsesync.StaleError, match="run that has ended"):
                staged.commit()
            sync(publisher, subscriber)
            assert (subscriber.rollback(), subscriber.run) == (1, run)
            assert_same(engine, held)
            sync(publisher, subscriber)
            assert_same(engine, new)


def test_committing_twice_does_nothing(pair):
    trainer, engine, publisher, subscriber = pair
    step(trainer, 1)
    publisher.publish()
    staged = subscriber.stage(TIMEOUT)
    assert staged.commit() == staged.commit() == 2
    assert_same(engine, trainer)


def test_a_write_between_stage_and_commit_is_never_taken_for_a_version(pair):
    trainer, engine, publisher, subscriber = pair
    step(trainer, 1)
    publisher.publish()
    staged = subscriber.stage(TIMEOUT)
    engine["embed"].zero_()
    with pytest.raises(sparsesync.CommitError, match=r"behind the library's back.*not ready"):
        staged.commit()
    assert subscriber.version is None
    assert subscriber.update(TIMEOUT) == 2
    assert_same(engine, trainer)


def test_a_tensor_replaced_by_other_values_after_staging_is_not_written(pair):
    trainer, engine, publisher, subscriber = pair
    step(trainer, 1)
    publisher.publish()
    staged = subscriber.stage(TIMEOUT)
    engine["embed"] = engine["embed"].clone()
    engine["embed"][0] += 1
    before = clone(engine)
    with pytest.raises(sparsesync.CommitError, match=r"replaced with other values.*not ready"):
        staged.commit()
    assert subscriber.version is None
    assert_same(engine, before)
    assert subscriber.update(TIMEOUT) == 2
    assert_same(engine, trainer)


def test_a_write_while_staging_waits_for_its_next_call_is_caught(pair, monkeypatch):
    trainer, engine, publisher, subscriber = pair
    member = subscriber._rank.follower.member
    step({"embed": trainer["embed"]}, 1)
    publisher.publish()
    with monkeypatch.context() as patch:  # As if another rank of the trainer were slow.
        patch.setattr(member, "is_whole", lambda version: None)
        for _ in range(10 * TIMEOUT):
            with pytest.raises(sparsesync.DeadlineError) as late:
                subscriber.stage(0.1)
            if "to capture" in str(late.value):
                break
    engine["down"].zero_()  # Every segment has been checked, and this one has no changes.
    assert subscriber.update(TIMEOUT) == 2
    assert_same(engine, trainer)


def test_a_repair_refreshes_everything_that_derives_from_the_weights():
    trainer = make_weights(rows=64)
    engine, refreshed = Rows(zeros(trainer)), []
    engine.on_written = refreshed.append
    with connected(trainer, engine, bucket_size=1 << 14) as (publisher, subscriber):
        sync(publisher, subscriber)
        trainer["norm"][0] += 1
        sync(publisher, subscriber)
        assert "embed" not in refreshed[-1]
        engine.tensors["norm"].zero_()
        sync(publisher, subscriber)
        assert set(refreshed[-1]) == set(trainer)


def test_a_failure_in_staging_reaches_the_publisher(pair):
    _, engine, publisher, subscriber = pair
    engine["norm"] = torch.zeros(34, dtype=torch.bfloat16)
    update = publisher.publish()
    with pytest.raises(sparsesync.MismatchError, match="norm"):
        subscriber.update(TIMEOUT)
    with pytest.raises(sparsesync.SyncError) as missed:
        update.wait(TIMEOUT)
    assert "changed their name" in missed.value.report.failed["engine"]


@pytest.mark.parametrize("call", ["verify", "resume"])
async def test_a_check_that_is_cancelled_does_not_forget_the_drift_that_it_found(monkeypatch, call):
    trainer = make_weights(rows=64)
    engine, digests = zeros(trainer), Track.digests
    reading, cancelled = threading.Event(), threading.Event()

    def slow(*args):
        reading.set()
        cancelled.wait(TIMEOUT)
        return digests(*args)

    async with (
        sparsesync.aio.Publisher(trainer, transport="tcp", bucket_size=1 << 14) as publisher,
        sparsesync.aio.Subscriber(engine, publisher.address, transport="tcp") as subscriber,
    ):
        await publisher.publish()
        await subscriber.update(TIMEOUT)
        step({"embed": trainer["embed"]}, 1)
        await publisher.publish()
        staged = await subscriber.stage(TIMEOUT)
        if call == "resume":
            await subscriber.suspend()
        engine["down"].zero_()
        monkeypatch.setattr(Track, "digests", slow)
        checking = asyncio.create_task(getattr(subscriber, call)())
        await asyncio.to_thread(reading.wait, TIMEOUT)
        checking.cancel()
        await asyncio.sleep(0)
        await subscriber._runtime.call(lambda: asyncio.sleep(0)).awaited()
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await checking
        assert subscriber.version is None
        await subscriber.resume()
        with pytest.raises(sparsesync.StaleError):
            await staged.commit()
        assert await subscriber.update(TIMEOUT) == 2
        assert_same(engine, trainer)


def test_a_resume_that_fails_leaves_the_check_to_the_next(pair):
    trainer, engine, _, subscriber = pair
    subscriber.suspend()
    engine["up"].untyped_storage().resize_(0)
    with pytest.raises(sparsesync.UsageError, match="freed"):
        subscriber.resume()
    engine["up"] = torch.zeros_like(trainer["up"])
    subscriber.resume()
    assert subscriber.version is None
    assert subscriber.update(TIMEOUT) == 1
    assert_same(engine, trainer)


def test_rollback_refuses_old_values_that_were_overwritten_before_the_commit():
    """A dense commit makes the weights right whatever it displaces, but keeps that as its undo."""
    trainer = make_weights(rows=64)
    engine = zeros(trainer)
    with connected(trainer, engine, encoding="dense") as (publisher, subscriber):
        sync(publisher, subscriber)
        step(trainer, 1, 0.9)
        publisher.publish()
        staged = subscriber.stage(TIMEOUT)
        engine["embed"].zero_()
        assert staged.commit() == 2 and subscriber.verify()
        with pytest.raises(sparsesync.CommitError, match=r"was kept.*still at version 2"):
            subscriber.rollback()
        assert subscriber.verify()
        assert_same(engine, trainer)


def test_a_deadline_says_so_when_the_version_can_no_longer_be_had():
    weights = make_weights(rows=64)
    optimizer = torch.optim.SGD(weights.values(), lr=1)
    with connected(weights, zeros(weights), optimizer=optimizer) as (publisher, subscriber):
        publisher.publish()
        publisher.suspend()
        for _ in range(TIMEOUT * 5):
            with pytest.raises(sparsesync.DeadlineError) as raised:
                subscriber.stage(0.2)
            assert "other ranks" not in str(raised.value)
            if "cannot serve version 1" in str(raised.value):
                break
        assert "cannot serve version 1" in str(raised.value)
