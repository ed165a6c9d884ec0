"""Engines that take their weights from each other. A proxy counts what the trainer sends."""

import contextlib
import logging
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import sparsesync
from sparsesync.control.net.access import Access
from sparsesync.control.net.channel import dial
from sparsesync.control.net.peering import PeerAccess
from sparsesync.engine.peers import serving
from support.actors import Engine, Trainer
from support.channels import make_tls
from support.proxy import Proxy, address_of, reserve_port
from support.recovering import WHOLE, catch_up, halves, on_all, start_group
from support.relays import Relay
from support.sharing import Peer
from support.syncing import TIMEOUT, assert_same, make_weights, nbytes, step, zeros

ROWS = 512
DENSE = nbytes(make_weights(rows=ROWS))
#: A busy machine must not make a peer look dead.
SHARING = {"share": True, "transport": "tcp", "peer_timeout": 300}
PLAIN = {"profile": {"default": {"compress": False}}, "encoding": "compact", "bucket_size": 1 << 18}


@pytest.fixture
def fleet(start):
    """A trainer, the proxy in front of it, and a way to start its engines."""
    trainer = start(Trainer, rows=ROWS, transport="tcp", **PLAIN)
    with Proxy(trainer.address()) as line:

        def engine(name, **options):
            return start(Peer, line.address, name, rows=ROWS, **SHARING | options)

        yield trainer, line, engine


def test_eight_engines_that_join_at_once_cost_one_copy_and_then_one_delta(fleet):
    trainer, line, engine = fleet
    # Half of them cannot stage a full copy, and stream it.
    engines = [engine(f"e{i}", staging_size=DENSE // 4 if i % 2 else None) for i in range(8)]
    trainer.wait_for(8)
    truth = trainer.publish()[WHOLE]
    on_all(engines, "stage")
    assert on_all(engines, "commit") == [truth] * 8
    assert DENSE < line.carried < 1.5 * DENSE

    truth = trainer.publish()[WHOLE]
    assert on_all(engines, "update") == [truth] * 8
    sent = trainer.wait().wire_bytes.values()
    assert sum(sent) < 1.5 * max(sent) < 0.05 * DENSE


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_another_engine_takes_over_from_one_that_fails_in_mid_copy(fleet, number):
    trainer, line, engine = fleet
    first, second, late = engine("first"), engine("second"), engine("late", peer_timeout=12)
    truth = trainer.publish()[WHOLE]
    assert [first.update(), second.update()] == [truth] * 2
    first.signal_while_serving(number)
    before = line.carried
    assert late.update() == truth
    assert line.carried - before < 0.05 * DENSE
    assert number == signal.SIGKILL or first.state() == psutil.STATUS_STOPPED


def test_each_rank_of_a_sharded_engine_takes_from_its_like_over_ucx(start, tmp_path):
    trainer = start(Trainer, rows=ROWS, **PLAIN)
    options = {"rows": ROWS, **SHARING, "transport": "ucx"}
    groups = [start_group(start, Engine, tmp_path, trainer.address(), n, **options) for n in "ab"]
    for order in groups, groups[::-1], groups:
        truth = trainer.publish()
        assert [on_all(ranks, "update") for ranks in order] == [halves(truth)] * 2
        least, most = sorted(trainer.wait(quorum=2).wire_bytes.values())
        assert least < most / 10


class Site:
    """A trainer and engines in this process."""

    def __init__(self, stack, **options):
        self.weights, self._keep, self._models = make_weights(rows=ROWS), stack.enter_context, {}
        self.publisher = self._keep(
            sparsesync.Publisher(self.weights, transport="tcp", **PLAIN, **options)
        )

    def engine(self, **options):
        model = zeros(self.weights)
        engine = sparsesync.Subscriber(model, self.publisher.address, **SHARING | options)
        self._models[self._keep(engine)] = model
        return engine, model

    def publish(self):
        step(self.weights, getattr(self, "version", 0))
        self.version = self.publisher.publish().version

    def cost(self, engine):
        """The share of the model that the trainer sends for this engine's update."""
        while engine.update(TIMEOUT) != self.version:
            pass
        assert_same(self._models[engine], self.weights)
        return engine._member.status.wire_bytes / DENSE


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def site(stack):
    """With one engine that holds the version."""
    site = Site(stack)
    site.first, site.first_model = site.engine()
    site.publish()
    assert site.cost(site.first) > 1
    return site


@pytest.mark.parametrize("staging_size", [None, 0])
def test_a_copy_of_an_older_version_is_brought_up_by_the_trainer(site, staging_size):
    site.publish()
    site.publish()
    assert 0.005 < site.cost(site.engine(staging_size=staging_size)[0]) < 0.05


def test_a_delta_over_several_versions_comes_from_a_peer_s_trail(site):
    second, _ = site.engine()
    assert site.cost(second) < 0.001
    for _ in range(3):
        site.publish()
        site.cost(site.first)
    assert site.cost(second) < 0.001


def test_a_peer_s_weights_that_were_written_to_are_never_committed(site):
    site.first_model["up"][3, 3] += 1
    second, _ = site.engine()
    assert 0.1 < site.cost(second) < 0.2
    site.publish()
    site.cost(second)
    site.cost(site.first)


def test_a_peer_s_damaged_buckets_are_never_committed(site, monkeypatch, caplog):
    pack = serving._pack

    def damaging(gate, asked, form, out):
        found = pack(gate, asked, form, out)
        out[60] ^= 1
        return found

    second, _ = site.engine()
    site.cost(second)
    monkeypatch.setattr(serving, "_pack", damaging)
    site.publish()
    site.cost(site.first)
    assert 0.001 < site.cost(second) < 0.05
    with caplog.at_level(logging.WARNING, "sparsesync"):
        assert site.cost(site.engine()[0]) > 1
    assert "does not match its digests" in caplog.text


def test_a_suspended_engine_is_not_read(site):
    site.first.suspend()
    for tensor in site.first_model.values():
        tensor.untyped_storage().resize_(0)
    assert site.cost(site.engine()[0]) > 1


def test_a_guest_that_stalls_holds_up_neither_commit_nor_suspend(site):
    stalled, release = threading.Event(), threading.Event()
    guest, _ = site.engine()

    def stall(*_):
        stalled.set()
        assert release.wait(TIMEOUT)

    guest._gate.trail.expect = stall
    with ThreadPoolExecutor(1) as pool:
        try:
            joining = pool.submit(guest.update, TIMEOUT)
            assert stalled.wait(TIMEOUT)
            site.publish()
            site.cost(site.first)
            site.first.suspend()
        finally:
            release.set()
        assert joining.result() == 1
    site.cost(guest)


def test_only_engines_of_one_pool_that_both_chose_to_share_do(site):
    assert site.cost(site.engine(share=False)[0]) > 1
    assert site.cost(site.engine(pool="far")[0]) > 1


def test_read_only_engines_share_over_tls_but_feed_none_with_more_rights(stack, tmp_path):
    tls, token = make_tls(tmp_path), "a token for the tests of sharing"
    site = Site(stack, token=token, tls=tls)
    ours = sparsesync.TLS(ca=tls.ca, server_name=tls.server_name)
    reader = {"token": sparsesync.read_only_token(token), "tls": ours}
    site.publish()
    assert site.cost(site.engine(**reader)[0]) > 1
    second, _ = site.engine(**reader)
    assert site.cost(second) < 0.001
    (source,) = second._rank.follower.links.sources
    assert "tls" in source._visited[1].route
    assert site.cost(site.engine(token=token, tls=ours)[0]) > 1


async def test_an_engine_admits_nobody_who_lacks_the_token_or_its_key(stack):
    token = "a token for the tests of sharing"
    engine, _ = Site(stack, token=token).engine(token=token)
    news = engine._rank.follower.news
    key = news._access.public
    for own, public in (Access.of("another"), key), (Access.of(token), bytes(32)):
        access = PeerAccess.to_visit(own, public, b"")
        with pytest.raises(sparsesync.AccessError, match="does not match"):
            await dial(news._port.listener.address, access, silence_s=TIMEOUT)


def test_an_engine_listens_within_the_cluster_s_rules(site, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    monkeypatch.setenv("SPARSESYNC_PORTS", str(port))
    monkeypatch.setenv("SPARSESYNC_INTERFACE", "lo")
    engine, _ = site.engine(share="0.0.0.0:0")
    assert engine._rank.follower.news._port.listener.address == f"127.0.0.1:{port}"
    with pytest.raises(sparsesync.TransportError, match="SPARSESYNC_PORTS"):
        site.engine()


@pytest.mark.parametrize(("share", "text"), [(1, "True, False"), ("yes", "host:port")])
def test_a_bad_share_option_is_named(share, text, tmp_path):
    with pytest.raises(sparsesync.UsageError, match=text):
        sparsesync.Subscriber(make_weights(rows=2), "127.0.0.1:1", share=share)
    with pytest.raises(sparsesync.UsageError, match="store cannot"):
        sparsesync.Subscriber(make_weights(rows=2), tmp_path, share=True)


def test_engines_join_a_sharded_trainer_that_keeps_publishing(start, tmp_path):
    ranks = start_group(start, Trainer, tmp_path, rows=ROWS, transport="tcp", **PLAIN)
    address = ranks[0].address()
    engines = [start(Peer, address, f"e{i}", rows=ROWS, **SHARING) for i in range(3)]
    sent = 0
    for engine in engines:  # Each is the first to ask for its version.
        truth = on_all(ranks, "publish")[0][WHOLE]
        catch_up(engine, truth)
        sent += engine.wire_bytes()
    assert sent < 1.1 * DENSE


def test_engines_behind_a_relay_share_and_follow_a_trainer_that_resumes(start):
    with reserve_port() as upstream, reserve_port() as port:
        trainer = start(Trainer, rows=ROWS, listen=address_of(upstream), transport="tcp")
        start(Relay, address_of(upstream), address_of(port), bucket_size="256KiB")
        engines = [start(Peer, address_of(port), name, rows=ROWS, **SHARING) for name in "ab"]
        for _ in range(3):
            truth = trainer.publish()[WHOLE]
            assert [engine.update() for engine in engines] == [truth] * 2
            assert engines[1].wire_bytes() < 0.001 * DENSE
        trainer.kill()
        trainer = start(Trainer, rows=ROWS, listen=address_of(upstream), transport="tcp", resumed=1)
        truth = trainer.publish()[WHOLE]
        for engine in engines:
            assert engine.update() == truth and engine.wire_bytes() < 0.05 * DENSE
