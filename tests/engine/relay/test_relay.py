"""Relays and failover. Each relay is a real process; trainers and engines mostly share this one."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparsesync
from sparsesync.bindings.api.relay import host_copy
from sparsesync.control.net.access import read_only_token
from sparsesync.engine.memory.weights import Shard
from sparsesync.engine.subscribe.transfer import Transfer
from support import actors, command
from support.channels import make_tls
from support.proxy import address_of, reserve_port
from support.relays import Relay
from support.syncing import TIMEOUT, assert_same, make_weights, nbytes, step, zeros

BUCKET = 1 << 14


class Site:
    """Starts things, and ends them with the test."""

    def __init__(self, nursery, stack):
        self.nursery, self._keep = nursery, stack.enter_context

    def port(self):
        return address_of(self._keep(reserve_port()))

    def trainer(self, weights, **options):
        options = {"transport": "tcp", "bucket_size": BUCKET, **options}
        return self._keep(sparsesync.Publisher(weights, **options))

    def relay(self, upstream, address=None, **options):
        address = address or self.port()
        return address, self.nursery.start(Relay, upstream, address, **options)

    def engine(self, model, address, connect=True, **options):
        engine = self._keep(sparsesync.Subscriber(model, address, transport="tcp", **options))
        if connect:
            engine.connect(TIMEOUT)
        return engine


@pytest.fixture
def site(nursery):
    with contextlib.ExitStack() as stack:
        stack.callback(nursery.clear)
        yield Site(nursery, stack)


def eventually(condition):
    deadline_s = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def taken(engine):
    """The bytes of its latest update."""
    return engine._rank.follower.member.status.wire_bytes


def source_of(engine):
    return engine._rank.follower.news.address


def test_a_tree_takes_each_update_once_and_serves_every_layout(site, tmp_path):
    weights = make_weights()
    weights["head"] = weights["embed"]
    # Left to itself, each link picks its encoding by how fast it happens to look.
    profile = tmp_path / "profile.toml"
    profile.write_text('version = 1\n[pools.default]\nencoding = "compact"\n')
    trainer = site.trainer(weights, profile=profile)
    root, _ = site.relay(trainer.address, name="root", profile=profile)
    leaf, _ = site.relay(root, bucket_size="40KiB")
    tied, untied, split = zeros(weights), zeros(weights), zeros(weights)
    tied["head"] = tied["embed"]
    engines = [site.engine(tied, root), site.engine(untied, leaf)]
    # Columns, which cut across every one of the relay's segments.
    engines.append(site.engine(by_columns(split), leaf))

    for version in 10, 20, 35:
        changed = step(weights, version)
        update = trainer.publish(version)
        assert [engine.update(TIMEOUT) for engine in engines] == [version] * 3
        report = update.wait(TIMEOUT)
        assert {engine.run for engine in engines} == {trainer.run}
        for copy in tied, untied, split:
            assert_same(copy, weights)
    assert list(report.wire_bytes) == ["root"]
    assert report.wire_bytes["root"] < 4 * changed
    assert taken(engines[0]) == report.wire_bytes["root"]

    late = zeros(weights)
    assert site.engine(late, leaf).update(TIMEOUT) == 35
    assert_same(late, weights)
    assert update.wait(TIMEOUT).wire_bytes == report.wire_bytes


def by_columns(weights):
    model = actors.Rows(weights)
    model._shards = [
        Shard(
            name, whole[..., a:b], tuple(whole.shape), (0,) * (whole.ndim - 1) + (a,), whole.dtype
        )
        for name, whole in weights.items()
        for a, b in ((0, 17), (17, whole.shape[-1]))
    ]
    return model


def test_the_trainers_wait_reaches_engines_behind_a_relay(site, tmp_path):
    weights, profile = make_weights(), tmp_path / "relay.toml"
    profile.write_text('[pools.eval]\nstaleness = "free"\n')
    trainer = site.trainer(weights)
    relay, _ = site.relay(trainer.address, name="relay", profile=profile)
    engine = site.engine(zeros(weights), relay)
    site.engine(zeros(weights), relay, pool="eval")
    trainer.wait_for_subscribers(1, TIMEOUT)
    update = trainer.publish()
    assert update.wait(TIMEOUT, until="staged").committed == []
    with pytest.raises(sparsesync.SyncError, match="relay"):
        update.wait(0.2)
    engine.update(TIMEOUT)
    assert update.wait(TIMEOUT).committed == ["relay"]


def test_buckets_flow_on_before_the_version_is_whole(site, tmp_path, monkeypatch):
    weights, copy, go = make_weights(), zeros(make_weights()), tmp_path / "go"
    trainer = site.trainer(weights)
    relay, _ = site.relay(trainer.address, stall=(2, 3, go))
    engine = site.engine(copy, relay)
    trainer.publish()
    engine.update(TIMEOUT)

    absorb, landed = Transfer._absorb, []
    monkeypatch.setattr(Transfer, "_absorb", lambda *a: landed.append(None) or absorb(*a))
    step(weights, 1)
    trainer.publish()
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(engine.update, TIMEOUT)
        eventually(lambda: len(landed) == 3)
        time.sleep(0.2)
        assert (len(landed), engine.version, updating.done()) == (3, 1, False)
        go.touch()
        assert updating.result() == 2
    assert_same(copy, weights)


def test_a_sharded_trainer_that_dies_in_a_capture_leaves_no_version(site, tmp_path):
    address, start = site.port(), site.nursery.start
    ranks = [
        start(actors.Trainer, listen=address, transport="tcp", group=(tmp_path / "meet", rank, 2))
        for rank in range(2)
    ]
    relay, _ = site.relay(address)
    copy = zeros(make_weights(0, actors.ROWS))
    engine = site.engine(copy, relay)
    for _ in range(2):
        expected, _ = (rank.publish()[0, 1] for rank in ranks)
        engine.update(TIMEOUT)
        assert (engine.run, engine.version, actors.fingerprint(copy)) == expected
    ranks[1].die_in_capture()
    ranks[1].send("publish")
    ranks[0].publish()
    with pytest.raises(sparsesync.DeadlineError):
        engine.update(1)
    assert (engine.run, engine.version, actors.fingerprint(copy)) == expected


def test_a_restarted_trainer_is_a_new_run_and_may_have_other_tensors(site):
    weights, address = make_weights(), site.port()
    relay, _ = site.relay(address)
    copy = zeros(weights)
    engine = site.engine(copy, relay, connect=False)
    for version in 7, 1:
        with site.trainer(weights, listen=address) as trainer:
            step(weights, version)
            trainer.publish(version)
            assert (engine.update(TIMEOUT), engine.run) == (version, trainer.run)
            assert_same(copy, weights)
    assert taken(engine) < nbytes(weights) / 20

    other = {"w": torch.arange(999), "c": torch.randn(5, dtype=torch.complex64), "e": torch.ones(0)}
    trainer = site.trainer(other, listen=address)
    trainer.wait_for_subscribers(1, TIMEOUT)
    update, copy = trainer.publish(), zeros(other)
    update.wait(TIMEOUT, until="staged")
    assert site.engine(copy, relay).update(TIMEOUT) == 1
    assert_same(copy, other)


def test_a_store_reaches_sharded_engines_through_a_relay(site, tmp_path):
    weights, copy = make_weights(), zeros(make_weights())
    relay, _ = site.relay(str(tmp_path))
    engine = site.engine(by_columns(copy), relay, connect=False)
    for versions in (5, 6), (1, 2):
        with site.trainer(weights, store=tmp_path) as trainer:
            for version in versions:
                changed = step(weights, version)
                trainer.publish(version).wait(TIMEOUT, until="stored")
                assert (engine.update(TIMEOUT), engine.run) == (version, trainer.run)
                assert_same(copy, weights)
            assert taken(engine) < 4 * changed


def test_engines_leave_a_dead_relay_with_deltas_and_come_back(site):
    weights, copy = make_weights(), zeros(make_weights())
    trainer = site.trainer(weights, bucket_size=3 * BUCKET)
    relay, process = site.relay(trainer.address)
    site.engine(zeros(weights), relay).close()
    engine = site.engine(copy, [relay, trainer.address], name="engine")
    trainer.publish()
    assert (engine.update(TIMEOUT), source_of(engine)) == (1, relay)

    process.kill()
    changed = step(weights, 1)
    update = trainer.publish()
    assert (engine.update(TIMEOUT), source_of(engine)) == (2, trainer.address)
    assert_same(copy, weights)
    assert taken(engine) < 4 * changed
    eventually(lambda: "engine" in update.wait(TIMEOUT, quorum=0).committed)

    site.relay(trainer.address, relay)
    eventually(lambda: "engine" not in trainer.status())
    changed = step(weights, 2)
    trainer.publish()
    assert (engine.update(TIMEOUT), source_of(engine)) == (3, relay)
    assert_same(copy, weights)
    assert taken(engine) < 4 * changed


@pytest.mark.parametrize("staging_size", [None, 0])
def test_an_update_under_way_ends_at_another_source(site, staging_size, monkeypatch):
    weights, copy = make_weights(), zeros(make_weights())
    trainer = site.trainer(weights, bucket_size=3 * BUCKET)
    relay, process = site.relay(trainer.address)
    site.engine(zeros(weights), relay).close()
    engine = site.engine(copy, f"{relay}, {trainer.address}", staging_size=staging_size)
    absorb, landed = Transfer._absorb, []

    def killing(*bucket):
        landed.append(None)
        if len(landed) == 3:
            process.kill()
        return absorb(*bucket)

    monkeypatch.setattr(Transfer, "_absorb", killing)
    trainer.publish()
    assert (engine.update(TIMEOUT), source_of(engine)) == (1, trainer.address)
    assert_same(copy, weights)
    assert engine.verify()


def test_an_engine_never_goes_back_to_a_source_that_lags(site, tmp_path):
    weights, copy, go = make_weights(), zeros(make_weights()), tmp_path / "go"
    trainer = site.trainer(weights)
    quick, process = site.relay(trainer.address, name="quick")
    slow, _ = site.relay(trainer.address, name="slow", stall=(2, 0, go))
    for relay in quick, slow:
        site.engine(zeros(weights), relay).close()
    trainer.publish().wait(TIMEOUT)
    engine = site.engine(copy, [quick, slow])
    step(weights, 1)
    trainer.publish().wait(TIMEOUT, until="staged", quorum=1)
    assert engine.update(TIMEOUT) == 2

    process.kill()
    eventually(lambda: source_of(engine) == slow)
    engine.connect(TIMEOUT)
    with pytest.raises(sparsesync.DeadlineError):
        engine.update(0.3)
    assert engine.version == 2
    assert_same(copy, weights)
    go.touch()
    step(weights, 2)
    trainer.publish()
    assert engine.update(TIMEOUT) == 3
    assert_same(copy, weights)


def test_a_source_with_an_older_run_is_passed_over(site):
    old, new, copy = make_weights(1), make_weights(2), zeros(make_weights())
    stale = site.trainer(old)
    stale.publish(9)
    trainer = site.trainer(new)
    relay, process = site.relay(trainer.address)
    site.engine(zeros(new), relay).close()
    engine = site.engine(copy, [relay, stale.address, trainer.address])
    trainer.publish()
    engine.update(TIMEOUT)
    process.kill()
    step(new, 1)
    trainer.publish()
    assert (engine.update(TIMEOUT), engine.run) == (2, trainer.run)
    assert_same(copy, new)


def test_the_ranks_of_a_group_move_together(site, tmp_path):
    trainer = site.nursery.start(actors.Trainer, transport="tcp")
    relay, process = site.relay(trainer.address())
    site.engine(host_copy, relay).close()
    sources, start = [relay, trainer.address()], site.nursery.start
    ranks = [
        start(actors.Engine, sources, transport="tcp", group=(tmp_path / "meet", rank, 2))
        for rank in range(2)
    ]
    for _ in range(2):
        expected = trainer.publish()
        for rank in ranks:
            rank.send("update")
        assert [rank.result() for rank in ranks] == [expected[0, 2], expected[1, 2]]
        process.kill()


def test_the_command_with_tokens_tls_and_sigterm(site, tmp_path):
    weights, copy = make_weights(), zeros(make_weights())
    server = client = make_tls(tmp_path)
    trainer = site.trainer(weights, token="far", tls=server)
    (tmp_path / "far").write_text(read_only_token("far"))
    options = {
        "--listen": "127.0.0.1:0",
        "--tls-certificate": server.certificate,
        "--tls-key": server.key,
        "--upstream-token-file": tmp_path / "far",
        "--upstream-ca": client.ca,
        "--upstream-server-name": "publisher.test",
    }
    arguments = [f"{option}={value}" for option, value in options.items()]
    with command.started("relay", trainer.address, *arguments, SPARSESYNC_TOKEN="near") as relay:
        address = relay.stdout.readline().split()[-1]
        engine = site.engine(copy, address, token=read_only_token("near"), tls=client)
        with pytest.raises(sparsesync.AccessError):
            site.engine(zeros(weights), address, token="far", tls=client)
        trainer.publish()
        engine.update(TIMEOUT)
        assert_same(copy, weights)
        relay.send_signal(signal.SIGTERM)
        output, errors = relay.communicate(timeout=TIMEOUT)
    assert relay.returncode == 0
    assert f"run {trainer.run}, version 1: " in output
    assert "Traceback" not in errors
    eventually(lambda: not trainer.status())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["127.0.0.1:1,nowhere"], "nowhere"),
        (["127.0.0.1:1", "--bucket-size", "big"], "--bucket-size must be a size"),
        (["127.0.0.1:1", "--name", ""], "name must be"),
        (["127.0.0.1:1", "--profile", "missing.toml"], "cannot read the profile"),
    ],
)
def test_bad_options_are_named(arguments, cause):
    with pytest.raises(sparsesync.UsageError, match=cause):
        command.invoke("relay", *arguments)


def test_a_read_only_token_cannot_serve(monkeypatch):
    monkeypatch.setenv("SPARSESYNC_TOKEN", read_only_token("secret"))
    with pytest.raises(sparsesync.UsageError, match="a token of its own"):
        command.invoke("relay", "127.0.0.1:1")


@pytest.mark.parametrize("address", [[], ["127.0.0.1:1", 5], "127.0.0.1:1,", 7400])
def test_bad_lists_of_addresses(address):
    with pytest.raises(sparsesync.UsageError):
        sparsesync.Subscriber(make_weights(), address)
