"""Publishers with a store: reports, falling behind, failures, retention and closing."""

import errno
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsesync
from sparsesync.engine.store import objects, pack
from sparsesync.engine.store.manifest import Name
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.store.retention import expired
from sparsesync.engine.store.routes import archives
from support.channels import make_tls
from support.stores import (
    assert_holds,
    eventually,
    fill,
    listed,
    manifests,
    parts,
    publisher_of,
    record,
)
from support.syncing import TIMEOUT, assert_same, clone, make_weights, nbytes, step, zeros


class Disk:
    """Stands between the store and its folder, to hold up or fail the writes that are chosen."""

    def __init__(self, monkeypatch):
        self.is_full, self.holds, self.held = False, lambda path, data: False, 0
        self.turns, real = threading.Semaphore(0), objects._write_file

        def write(path, data):
            if self.holds(path, data):
                self.held += 1
                assert self.turns.acquire(timeout=TIMEOUT)
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(path, data)

        monkeypatch.setattr(objects, "_write_file", write)

    def stall(self, holds=lambda path, data: True):
        self.holds = holds

    def release(self):
        self.holds = lambda path, data: False
        self.turns.release(1000)


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(pack, "RETRY_PAUSES_S", (0, 0))
    disk = Disk(monkeypatch)
    yield disk
    disk.release()


def advance(publisher, weights, history, density=0.01):
    step(weights, len(history), density)
    update = publisher.publish()
    history[update.version] = clone(weights)
    return update


def test_a_store_alone_is_waited_for_and_holds_small_deltas(tmp_path):
    weights, history = make_weights(), {}
    with sparsesync.Publisher(weights, store=str(tmp_path)) as publisher:
        reports = [advance(publisher, weights, history).wait(TIMEOUT) for _ in range(3)]
    assert [(r.stored, r.committed, r.store_error) for r in reports] == [
        (version, ["store"], "") for version in (1, 2, 3)
    ]
    sizes = [sum(p.stat().st_size for p in (m, *parts(m))) for m in manifests(tmp_path)]
    assert sizes == [report.wire_bytes["store"] for report in reports]
    assert sizes[0] < nbytes(weights) * 1.001 + 512 and max(sizes[1:]) < nbytes(weights) / 100
    assert_holds(tmp_path, history, [1, 2, 3])


def test_a_stalled_store_holds_up_nobody_and_then_merges(tmp_path, disk, caplog):
    weights, engine, history = make_weights(), zeros(make_weights()), {}
    with publisher_of(weights, tmp_path) as publisher:
        advance(publisher, weights, history).wait(TIMEOUT)
        with pytest.raises(sparsesync.DeadlineError):  # The store is no subscriber to count.
            publisher.wait_for_subscribers(1, 0.05)
        with pytest.raises(sparsesync.SyncError):
            advance(publisher, weights, history).wait(0.3, quorum=1)
        eventually(lambda: publisher.status()["store"].version == 2)
        disk.stall()
        with sparsesync.Subscriber(engine, publisher.address, name="a", transport="tcp") as live:
            assert publisher.wait_for_subscribers(1, TIMEOUT) == ["a"]
            updates = []
            for _ in range(5):
                updates.append(advance(publisher, weights, history))
                live.update(TIMEOUT)
                report = updates[-1].wait(TIMEOUT)
                assert (report.committed, report.stored) == (["a"], None)
                eventually(lambda: disk.held)
        assert report.lag["store"] == 5
        with pytest.raises(sparsesync.DeadlineError, match="store: it had not"):
            updates[0].wait(0.05, until="stored")
        disk.release()
        assert [u.wait(TIMEOUT, until="stored").stored for u in updates] == [3, 7, 7, 7, 7]
    assert "fell behind: versions 4 to 6 merged into 7" in caplog.text
    archive = next(archives(Objects(tmp_path)))
    assert [archive.pack(name).merged for name in archive.names] == [0, 0, 0, 3]
    assert_holds(tmp_path, history, [1, 2, 3, 7])


def test_an_anchor_that_outlasts_the_history_still_ends(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(pack, "PART_BYTES", 1)
    weights, history = make_weights(), {}
    disk.stall(lambda path, data: len(data) > 12_000)  # Dense buckets, and not deltas.
    with publisher_of(weights, tmp_path, bucket_size=1 << 14, history_size=100_000) as publisher:
        first = advance(publisher, weights, history)
        turns = 0
        while not manifests(tmp_path):
            advance(publisher, weights, history)
            disk.turns.release(4)
            turns += 4
            # Until all are used: otherwise a busy host lets the trainer lap the writer.
            eventually(lambda: disk.held > turns or manifests(tmp_path))  # noqa: B023
        assert first.wait(TIMEOUT, until="stored").stored > 5
        disk.release()
    anchor = manifests(tmp_path)[0]
    assert sum(path.stat().st_size for path in parts(anchor)) < 1.5 * nbytes(weights)
    assert_holds(tmp_path, history)


def test_deltas_go_on_while_an_anchor_is_written(tmp_path, disk):
    weights, history = make_weights(), {}
    with publisher_of(weights, tmp_path, anchor_every=1) as publisher:
        advance(publisher, weights, history).wait(TIMEOUT)
        disk.stall(lambda path, data: len(data) > nbytes(weights) / 2)
        for version in (2, 3, 4):
            assert advance(publisher, weights, history).wait(TIMEOUT).stored == version
        eventually(lambda: disk.held)
        assert [name.base for name in listed(tmp_path)] == [-1, 1, 2, 3]
        disk.release()
    assert max(name.version for name in listed(tmp_path) if name.base == -1) == 4
    assert_holds(tmp_path, history, [1, 2, 3, 4])


def test_a_base_that_left_the_history_gives_an_anchor(tmp_path, disk):
    weights, history = make_weights(), {}
    with publisher_of(weights, tmp_path, history_size=0) as publisher:
        advance(publisher, weights, history).wait(TIMEOUT)
        disk.stall()
        advance(publisher, weights, history)
        eventually(lambda: disk.held)
        for _ in range(2):
            advance(publisher, weights, history)
        disk.release()
    assert [name[:2] for name in listed(tmp_path)] == [(1, -1), (2, 1), (4, -1)]
    assert_holds(tmp_path, history)


def test_a_full_disk_is_reported_and_outlived(tmp_path, disk, caplog):
    weights, history = make_weights(), {}
    with publisher_of(weights, tmp_path) as publisher:
        advance(publisher, weights, history).wait(TIMEOUT)
        disk.is_full = True
        for _ in range(2):
            with pytest.raises(
                sparsesync.SyncError, match=r"store: cannot write .*No space"
            ) as info:
                advance(publisher, weights, history).wait(TIMEOUT)
            assert "No space" in info.value.report.failed["store"]
        assert "No space" in publisher.status()["store"].error
        assert_holds(tmp_path, history, [1])
        disk.is_full = False
        update = advance(publisher, weights, history)
        eventually(lambda: publisher.status()["store"].version == 4)
        report = update.wait(TIMEOUT)
        assert (report.stored, report.failed, report.store_error) == (4, {}, "")
    assert caplog.text.count("No space") == caplog.text.count("has recovered") == 1
    assert_holds(tmp_path, history)


def test_close_flushes_the_newest_version_even_if_it_was_held_back(tmp_path):
    for name, options in (("all", {}), ("held", {"min_changed": 1 << 40})):
        weights, history = make_weights(), {}
        with publisher_of(weights, tmp_path / name, **options) as publisher:
            for _ in range(4):
                advance(publisher, weights, history)
        assert listed(tmp_path / name)[-1].version == 4
        assert_holds(tmp_path / name, history)
    assert {name.version for name in listed(tmp_path / "held")} <= {1, 4}


@pytest.mark.parametrize("trouble", ["flush_timeout is 0.2 s", "No space"])
def test_close_gives_up_and_says_so(tmp_path, disk, caplog, trouble):
    disk.is_full, options = True, {}
    if trouble != "No space":
        disk.stall()
        options = {"flush_timeout": 0.2}
    with publisher_of(make_weights(), tmp_path, **options) as publisher:
        publisher.publish()
    (line,) = [line for line in caplog.messages if "closing without version 1" in line]
    assert trouble in line and not manifests(tmp_path)


def test_retention_is_bounded_and_breaks_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    history = fill(tmp_path, make_weights(rows=32), 12, anchor_every=3, keep_versions=4)
    assert_holds(tmp_path, history, [7, 8, 9, 10, 11, 12])
    tokens = {path.name for path in tmp_path.glob("*/data/*")}
    assert tokens == {name.token for name in listed(tmp_path)}
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_retention_does_not_rest_on_a_broken_anchor(tmp_path):
    weights = make_weights(rows=32)
    with publisher_of(weights, tmp_path, anchor_every=3, keep_versions=2) as publisher:
        history = record(publisher, weights, 4)
        eventually(lambda: manifests(tmp_path, "000000004.anchor"))
        parts(manifests(tmp_path, "000000004.anchor")[0])[0].unlink()
        history |= record(publisher, weights, 2)
    assert_holds(tmp_path, history, [1, 2, 3, 4, 5, 6])


def test_a_store_that_is_emptied_during_a_run_gets_a_new_anchor(tmp_path, caplog):
    weights, store = make_weights(rows=32), tmp_path / "store"
    with publisher_of(weights, store) as publisher:
        record(publisher, weights, 2)
        store.rename(tmp_path / "moved")
        history = record(publisher, weights, 1)
        eventually(lambda: manifests(store, "000000003.anchor"))
        history |= record(publisher, weights, 1)
    assert "writing a new anchor" in caplog.text
    assert_holds(store, history, [3, 4])


def test_only_the_newest_runs_are_kept_and_only_once_there_is_a_new_version(tmp_path):
    weights = make_weights(rows=8)
    for _ in range(3):
        fill(tmp_path, weights, 1, keep_runs=2)
    publisher_of(weights, tmp_path, keep_runs=1).close()
    assert sorted(path.name[:6] for path in tmp_path.iterdir()) == ["000002", "000003"]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([None, None, True, False])), max_size=12),
    st.integers(1, 5),
)
def test_every_moment_of_pruning_leaves_the_kept_versions_whole(steps, keep):
    """Each version builds on one of the three before it, and may have an anchor, sound or not."""
    names = [Name(0, -1, "sound")]
    for version, (back, anchor) in enumerate(steps, 1):
        names.append(Name(version, max(version - back, 0), ""))
        names += [] if anchor is None else [Name(version, -1, "sound" if anchor else "broken")]
    kept = set(range(len(steps) + 1)[-keep:])
    for doomed in sorted(expired(names, keep, lambda n: n.token == "sound"), reverse=True):
        names.remove(doomed)
        whole = {-1}
        for name in sorted(names):
            whole |= {name.version} if name.base in whole and name.token != "broken" else set()
        assert kept <= whole


TRAINER = """
import os, sys, torch, sparsesync
from sparsesync.engine.store import objects

def write(path, data, real=objects._write_file):
    if "versions/000000003" in path and sys.argv[2] == "crash":
        os.replace = lambda *_: os._exit(9)
    real(path, data)

objects._write_file = write
weights = {"w": torch.zeros(5000)}
publisher = sparsesync.Publisher(weights, store=sys.argv[1], transport="tcp")
for version in (1, 2, 3):
    weights["w"][:version] = version
    update = publisher.publish()
    if version < 3:
        update.wait(60)
"""
TRAINED = {v: {"w": (torch.arange(5000) < v) * float(v)} for v in (1, 2, 3)}


def train(store, ending):
    return subprocess.run([sys.executable, "-c", TRAINER, store, ending], timeout=200).returncode


def test_a_trainer_that_exits_without_closing_still_flushes(tmp_path):
    assert train(tmp_path, "exit") == 0
    assert_holds(tmp_path, TRAINED, [1, 2, 3])


def test_a_crash_leaves_only_whole_versions(tmp_path):
    assert train(tmp_path, "crash") == 9
    assert len(list(tmp_path.glob("*/data/*"))) == 3 and list(tmp_path.glob("*/versions/.*"))
    assert_holds(tmp_path, TRAINED, [1, 2])
    fill(tmp_path, make_weights(rows=8), 1, keep_runs=1)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_reader_whose_version_is_pruned_takes_the_newest(tmp_path):
    weights, engine = make_weights(), zeros(make_weights())
    with (
        publisher_of(weights, tmp_path, anchor_every=1, keep_versions=1) as publisher,
        sparsesync.Subscriber(engine, tmp_path, staging_size=0) as subscriber,
    ):
        record(publisher, weights, 1)
        staged = subscriber.stage(TIMEOUT)
        first = parts(manifests(tmp_path)[0])[0]
        history = record(publisher, weights, 1)
        eventually(lambda: not first.exists())
        assert (staged.version, staged.commit(TIMEOUT)) == (1, 2)
    assert_same(engine, history[2])


async def test_coroutines_a_cast_chosen_numbers_a_token_and_tls(tmp_path):
    (tmp_path / "keys").mkdir()
    tls = make_tls(tmp_path / "keys")
    master, history = {"w": torch.randn(3000, generator=torch.Generator().manual_seed(0))}, {}
    options = {"dtype": torch.bfloat16, "token": "a secret", "tls": tls}
    async with sparsesync.aio.Publisher(master, store=tmp_path / "s", **options) as publisher:
        for version in (0, 10**12):
            master["w"] += 1e-4
            report = await (await publisher.publish(version)).wait(TIMEOUT, until="stored")
            history[report.stored] = {"w": master["w"].bfloat16()}
    engine = zeros(history[0])
    async with sparsesync.aio.Subscriber(engine, tmp_path / "s") as subscriber:
        for version in history:
            assert await subscriber.update(TIMEOUT, version=version) == version
            assert_same(engine, history[version])


def test_bad_options_are_refused(tmp_path):
    weights = make_weights(rows=8)
    for options in ({"anchor_every": 0}, {"keep_versions": None}, {"keep_runs": 1.5}):
        with pytest.raises(sparsesync.UsageError, match=next(iter(options))):
            publisher_of(weights, tmp_path, **options)
    for store in ("", 7, "nope://x"):
        with pytest.raises(sparsesync.UsageError, match="store"):
            publisher_of(weights, store)
    with (
        sparsesync.Publisher(weights, transport="tcp") as publisher,
        sparsesync.Subscriber(zeros(weights), publisher.address, transport="tcp") as subscriber,
    ):
        with pytest.raises(sparsesync.UsageError, match="needs a publisher with store="):
            publisher.publish().wait(until="stored")
        with pytest.raises(sparsesync.UsageError, match="only a store"):
            subscriber.update(version=1)
