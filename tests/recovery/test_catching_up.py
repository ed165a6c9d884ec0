"""Subscribers that are late, cut off, slow, or far behind."""

import signal

import psutil
import pytest
import torch

import sparsesync
from sparsesync.engine.subscribe import stager
from sparsesync.engine.subscribe.transfer import Transfer
from support.actors import Engine, Trainer
from support.proxy import Proxy
from support.recovering import WHOLE, catch_up, eventually, start_engines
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

BUCKET = 1 << 14
#: On a busy machine the link looks slow, and whole segments would be compressed.
UNCOMPRESSED = {"bucket_size": BUCKET, "profile": {"default": {"compress": False}}}


@pytest.mark.parametrize("cut_off", [False, True], ids=["late", "reconnected"])
def test_four_missed_versions_arrive_as_one_smaller_delta(cut_off):
    trainer = make_weights()
    prompt, tardy = zeros(trainer), zeros(trainer)
    with (
        connected(trainer, prompt, "ucx", encoding="compact") as (publisher, punctual),
        Proxy(publisher.address) as proxy,
        sparsesync.Subscriber(tardy, proxy.address, name="late", transport="ucx") as late,
    ):
        sync(publisher, punctual, late)
        if cut_off:
            proxy.partition()
            proxy.cut()
        apart = 0
        for seed in range(4):
            step(trainer, seed)
            update = publisher.publish()
            punctual.update(TIMEOUT)
            apart += update.wait(TIMEOUT, quorum=1).wire_bytes["engine"]
        proxy.heal()
        eventually(lambda: late._rank.follower.member.announce.sealed == 5)
        assert late.update(TIMEOUT) == 5
        assert_same(tardy, trainer)
        assert update.wait(TIMEOUT, quorum=2).wire_bytes["late"] < apart


def test_beyond_the_history_only_the_segments_that_differ_travel():
    trainer = make_weights()
    engine = zeros(trainer)
    with connected(trainer, engine, history_size=0, **UNCOMPRESSED) as (publisher, subscriber):
        sync(publisher, subscriber)
        for seed in range(5):
            step({"embed": trainer["embed"][:8]}, seed)
            update = publisher.publish()
        while subscriber.update(TIMEOUT) < update.version:
            pass
        assert_same(engine, trainer)
        assert BUCKET <= update.wait(TIMEOUT).wire_bytes["engine"] < 2 * BUCKET


def test_one_flipped_bit_costs_one_segment():
    trainer = make_weights()
    engine = zeros(trainer)
    with connected(trainer, engine, **UNCOMPRESSED) as (publisher, subscriber):
        sync(publisher, subscriber)
        engine["up"].view(torch.int16)[5, 5] ^= 1
        assert BUCKET <= sync(publisher, subscriber).wire_bytes["engine"] < 2 * BUCKET
        assert_same(engine, trainer)


def publishing_per_bucket(monkeypatch, publisher, trainer, density):
    """The trainer takes a step for each bucket that lands. Returns its weights by version."""
    versions, take = {}, Transfer._take

    def taking(*args):
        if len(versions) < 400:
            step(trainer, len(versions), density)
            versions[publisher.publish().version] = clone(trainer)
        return take(*args)

    monkeypatch.setattr(Transfer, "_take", taking)
    return versions


def test_a_join_that_outlasts_the_history_converges(monkeypatch):
    trainer = make_weights(rows=1024)
    engine = zeros(trainer)
    options = {"staging_size": 0, "bucket_size": 1 << 15, "history_size": 1 << 20}
    with connected(trainer, engine, **options) as (publisher, subscriber):
        publisher.publish()
        versions = publishing_per_bucket(monkeypatch, publisher, trainer, 0.0005)
        joined = subscriber.update(TIMEOUT)
        assert_same(engine, versions[joined])
        assert max(versions) < 400, "it converged only because the trainer stopped"
        assert publisher._rank._served.capturer.history.tick_of(1) is None


def test_a_join_that_cannot_gain_ground_fails_by_name(monkeypatch):
    trainer = make_weights()
    engine = zeros(trainer)
    options = {"staging_size": 0, "bucket_size": BUCKET, "history_size": 0}
    with connected(trainer, engine, **options) as (publisher, subscriber):
        publisher.publish()
        with monkeypatch.context() as patch:
            publishing_per_bucket(patch, publisher, trainer, 0.7)
            with pytest.raises(sparsesync.CommitError, match="engine cannot gain ground"):
                subscriber.update(TIMEOUT)
        assert subscriber.version is None
        update = publisher.publish()
        while subscriber.update(TIMEOUT) < update.version:
            pass
        assert_same(engine, trainer)


def test_a_stalled_subscriber_does_not_grow_the_publisher(start):
    rows = 512
    trainer = start(Trainer, rows=rows, history_size=1 << 20)
    (engine,) = start_engines(start, trainer, ["slow"], rows=rows)
    engine.signal_at_bucket(signal.SIGSTOP, 2)
    trainer.publish(0.3)
    engine.send("update")
    eventually(lambda: engine.state() == psutil.STATUS_STOPPED)

    def memory_after(steps):
        truths = [trainer.publish(0.3) for _ in range(steps)]
        return trainer.usage()["bytes"], truths[-1][WHOLE]

    (early, _), (late, truth) = memory_after(20), memory_after(60)
    # Even as one byte a change, those steps would come to nine times the weights.
    assert late - early < 3 * nbytes(make_weights(rows=rows))
    engine.signal(signal.SIGCONT)
    catch_up(engine, truth)


@pytest.mark.parametrize("staging_size", [None, 0], ids=["staged", "streamed"])
def test_damaged_buckets_are_fetched_again_and_never_written(start, staging_size):
    trainer = start(Trainer)
    engine = start(Engine, trainer.address(), staging_size=staging_size, peer_timeout=3)
    engine.damage(0.4)
    for density in (0.01, 0.7, 0.01):
        assert trainer.publish(density)[WHOLE] == engine.update()
    assert engine.damaged()

    held, truth = engine.holding(), trainer.publish(0.7)[WHOLE]
    engine.damage(1.0)
    # A streamed commit has no deadline of its own, so it has to notice that it gets nowhere.
    with pytest.raises(sparsesync.DeadlineError):
        engine.update(1 if staging_size is None else TIMEOUT)
    assert engine.holding() == held if staging_size is None else engine.holding()[1] is None
    engine.damage(0.0)
    assert engine.update() == truth


def test_a_join_goes_on_when_its_version_ages_and_no_newer_one_comes():
    trainer = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(trainer.parameters(), lr=0.1)
    published = clone(trainer.state_dict())
    engine = zeros(published)
    options = {"staging_size": 0, "bucket_size": BUCKET, "history_size": 1 << 20}
    with connected(trainer, engine, optimizer=optimizer, **options) as (publisher, subscriber):
        publisher.publish()
        trainer(torch.ones(256)).sum().backward()
        optimizer.step()
        history = publisher._rank._served.capturer.history
        assert history.is_ageing(history.tick_of(1))
        assert subscriber.stage(TIMEOUT).commit(TIMEOUT) == 1
        assert_same(engine, published)


def test_an_update_can_stream_from_a_source_that_it_never_staged_from(monkeypatch):
    """As when versions kept expiring, and then the trainer was replaced."""
    monkeypatch.setattr(stager, "MAX_EXPIRED", 0)
    trainer = make_weights(rows=16)
    engine = zeros(trainer)
    with connected(trainer, engine) as (publisher, subscriber):
        publisher.publish()
        staged = subscriber.stage(TIMEOUT)
        assert staged.streaming and staged.commit() == 1
        assert_same(engine, trainer)
