"""Nothing counts as stored, and nothing is pruned, on the strength of what was not checked."""

import asyncio
import contextlib
import json
import shutil

import pytest
from typer.testing import CliRunner

import sparsesync
from sparsesync.__main__ import app
from sparsesync.control.core.coordinator import Coordinator
from sparsesync.control.core.messages import Announce, Join, Refused
from sparsesync.engine.publish.encoder import Encoder
from sparsesync.engine.publish.sender import Sender
from sparsesync.engine.store import audit, objects, pack
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.store.writer import StorePolicy, Writer
from sparsesync.kernels.format import Form
from support.command import invoke, invoke_json, started
from support.stores import (
    HARMS,
    assert_holds,
    eventually,
    fill,
    flip,
    free_ports,
    manifests,
    parts,
    publisher_of,
    record,
)
from support.syncing import TIMEOUT, clone, make_weights, zeros


def damage_in_flight(monkeypatch, is_damaged):
    """Flip a bit in the buckets, numbered from 0, that `is_damaged` chooses."""
    real, damaged = Sender._send, []

    async def send(self, lane, data):
        damaged.append(is_damaged(len(damaged)))
        data = data.clone()
        data[len(data) // 2] ^= 4 * damaged[-1]
        await real(self, lane, data)

    monkeypatch.setattr(Sender, "_send", send)
    return damaged


@pytest.mark.parametrize("encoding", ["compact", "plain", "dense"])
def test_a_bucket_that_is_damaged_in_flight_is_asked_for_again(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(pack, "PART_BYTES", 1)
    damaged = damage_in_flight(monkeypatch, lambda number: number % 5 == 2)
    weights = make_weights(rows=64)
    with publisher_of(weights, tmp_path, encoding=encoding, bucket_size=1 << 15) as publisher:
        history = record(publisher, weights, 4)
    assert sum(damaged) > 3
    assert invoke_json("verify", tmp_path)["sound"]
    assert_holds(tmp_path, history, [1, 2, 3, 4])


def test_a_link_that_damages_every_bucket_stores_nothing(tmp_path, monkeypatch):
    weights = make_weights(rows=8)
    with publisher_of(weights, tmp_path, flush_timeout=0) as publisher:
        history = record(publisher, weights, 1)
        damage_in_flight(monkeypatch, lambda number: True)
        with pytest.raises(sparsesync.SyncError, match="damaged on its way") as caught:
            publisher.publish().wait(TIMEOUT, until="stored")
    assert caught.value.report.stored is None
    assert_holds(tmp_path, history, [1])


def test_a_dense_body_that_is_damaged_before_it_is_sent_is_not_stored(tmp_path, monkeypatch):
    real, damaged = Encoder.pack, []

    def pack_badly(*arguments):
        records, out = real(*arguments), arguments[-1]
        assert records["form"][0] == Form.DENSE
        out[0] ^= 1
        damaged.append(True)
        return records

    monkeypatch.setattr(Encoder, "pack", pack_badly)
    with (
        publisher_of(make_weights(rows=8), tmp_path, flush_timeout=0) as publisher,
        pytest.raises(sparsesync.SyncError, match="does not match its digest"),
    ):
        publisher.publish().wait(TIMEOUT, until="stored")
    assert damaged and not manifests(tmp_path)


@pytest.mark.parametrize("folder", ["/data/", "/versions/"])
def test_an_object_that_is_damaged_as_it_is_written_is_written_again(tmp_path, monkeypatch, folder):
    real, seen = objects._write_file, set()

    def write(path, data):
        real(path, data[:-1] if folder in path and path not in seen else data)
        seen.add(path)

    monkeypatch.setattr(objects, "_write_file", write)
    monkeypatch.setattr(pack, "RETRY_PAUSES_S", (0, 0))
    assert_holds(tmp_path, fill(tmp_path, make_weights(rows=8), 2), [1, 2])


@pytest.mark.parametrize("harm", ["part damaged", "part forged"])
def test_versions_are_not_pruned_for_a_damaged_anchor(tmp_path, caplog, harm):
    weights = make_weights(rows=8)
    with publisher_of(weights, tmp_path, anchor_every=3, keep_versions=2) as publisher:
        history = record(publisher, weights, 4)
        eventually(lambda: manifests(tmp_path, "000000004.anchor"))
        HARMS[harm](manifests(tmp_path, "000000004.anchor")[0])
        history |= record(publisher, weights, 2)
    assert caplog.text.count("keeps what lies before version 4") == 1
    assert_holds(tmp_path, history, [1, 2, 3, 4, 5, 6])


def test_a_damaged_delta_stops_the_pruning_and_brings_an_anchor(tmp_path, caplog):
    weights = make_weights(rows=8)
    with publisher_of(weights, tmp_path, anchor_every=4, keep_versions=3) as publisher:
        history = record(publisher, weights, 5)
        eventually(lambda: manifests(tmp_path, "000000005.anchor"))
        history |= record(publisher, weights, 1)
        flip(parts(manifests(tmp_path, "000000006")[0])[0])
        history |= record(publisher, weights, 1)
        eventually(lambda: "keeps what lies before version 5" in caplog.text)
        history |= record(publisher, weights, 1)
    (run,) = verdict(tmp_path)["runs"]
    assert (run["rebuildable"], run["lost"]) == ([1, 2, 3, 4, 5, 8], [6, 7])


def test_old_runs_are_not_pruned_for_a_damaged_new_one(tmp_path, monkeypatch):
    history, real = fill(tmp_path, make_weights(rows=8), 1), pack.PackRecorder.seal

    async def seal(self, version, merged):
        written = await real(self, version, merged)
        flip(parts(manifests(tmp_path)[-1])[0])
        return written

    monkeypatch.setattr(pack.PackRecorder, "seal", seal)
    fill(tmp_path, make_weights(1, rows=8), 1, keep_runs=1)
    assert [run["rebuildable"] for run in verdict(tmp_path)["runs"]] == [list(history), []]


def test_a_trainer_whose_run_was_pruned_by_another_reports_only_what_is_stored(tmp_path):
    weights = make_weights(rows=8)
    with publisher_of(weights, tmp_path) as old:
        record(old, weights, 2)
        fill(tmp_path, make_weights(1, rows=8), 1, keep_runs=1)
        record(old, weights, 1)
        assert [run["rebuildable"] for run in verdict(tmp_path)["runs"]] == [[3], [1]]


def test_the_writers_role_rests_on_no_name(tmp_path):
    address, weights = f"127.0.0.1:{free_ports(1)[0]}", make_weights(rows=8)
    engine = zeros(weights)
    with contextlib.ExitStack() as stack:
        stack.enter_context(started("serve", "--listen", address))
        namesake = sparsesync.Subscriber(engine, address, name="store", transport="tcp")
        stack.enter_context(namesake)
        old = stack.enter_context(publisher_of(clone(weights), tmp_path, coordinator=address))
        assert old.publish().wait(TIMEOUT, until="stored").stored == 1

        (tmp_path / "file").touch()
        blocked = publisher_of(weights, tmp_path / "file" / "s", coordinator=address)
        stack.enter_context(blocked)
        assert blocked.wait_for_subscribers(1, TIMEOUT) == ["store (a subscriber)"]
        update = blocked.publish()
        while namesake.run != blocked.run:
            namesake.update(TIMEOUT)
        report = update.wait(TIMEOUT)
        assert (report.committed, report.stored) == (["store (a subscriber)"], None)
        with pytest.raises(sparsesync.SyncError, match="cannot write"):
            update.wait(TIMEOUT, until="stored")

        new = stack.enter_context(publisher_of(weights, tmp_path, coordinator=address))
        history = record(new, weights, 2)
        with pytest.raises(sparsesync.Error, match="has taken over"):
            old.publish().wait(TIMEOUT, until="stored")
    assert_holds(tmp_path, history, [1, 2])


async def test_a_replaced_writer_does_not_hold_up_close(tmp_path):
    writer = Writer(Objects(tmp_path), StorePolicy(1, 1, 1), "old", "127.0.0.1:1", network=None)
    writer._unanchored = 1  # An anchor is due, and will never be written.
    writer.heard(Announce("new"))
    await asyncio.wait_for(writer.settle(10 * TIMEOUT, anchor=True), TIMEOUT)
    assert not any(tmp_path.iterdir())


def test_a_read_only_peer_cannot_speak_for_a_store():
    join = Join("store", "instance", "store", 0, 1, stores="run")
    ((_, answer),) = Coordinator().receive(1, join, may_publish=False, now_ns=0)
    assert isinstance(answer, Refused)


def test_waiting_for_a_held_version_stores_it_and_a_store_is_not_counted(tmp_path):
    weights = make_weights(rows=8)
    with publisher_of(weights, tmp_path, min_changed=1 << 40) as publisher:
        history = record(publisher, weights, 3)
        with pytest.raises(sparsesync.DeadlineError, match="0 of 1 subscribers"):
            publisher.wait_for_subscribers(1, 0)
    assert_holds(tmp_path, history, [1, 2, 3])


def verdict(store):
    result = CliRunner().invoke(app, ["verify", str(store), "--json"], catch_exceptions=False)
    facts = json.loads(result.stdout)
    assert result.exit_code == (0 if facts["sound"] else 1)
    return facts


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Versions 1 to 6, with anchors at 1 and 4, in several segments."""
    store = tmp_path_factory.mktemp("original") / "store"
    fill(store, make_weights(rows=32), 6, anchor_every=3, bucket_size=1 << 14)
    return store


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("victim", "lost"), [("000000002", [2, 3]), ("000000004.anchor", []), ("000000005", [5, 6])]
)
def test_verify_says_which_versions_can_be_rebuilt(
    original, tmp_path, monkeypatch, harm, victim, lost
):
    monkeypatch.setattr(audit, "BATCH_BYTES", 1 << 15)
    store = shutil.copytree(original, tmp_path / "store")
    manifest = manifests(store, victim)[0]
    if harm == "manifest of another version":
        shutil.copyfile(manifests(store)[0], manifest)
    else:
        HARMS[harm](manifest)
    facts = verdict(store)
    (run,) = facts["runs"]
    assert (run["lost"], sorted(run["rebuildable"] + lost)) == (lost, [1, 2, 3, 4, 5, 6])
    if harm != "manifest gone":
        assert not facts["sound"]
        assert [manifest.suffix[1:] in fault for fault in run["faults"]] == [True]


def test_verify_agrees_with_checkout_when_a_version_needs_both_of_its_packs(original, tmp_path):
    store = shutil.copytree(original, tmp_path / "store")
    assert "can be rebuilt: 1 to 6\nThe store is sound" in invoke("verify", store)
    anchor, delta = manifests(store, "000000004")
    flip(parts(anchor)[0], 0)
    flip(parts(delta)[0], -20)
    assert verdict(store)["runs"][0]["rebuildable"] == [1, 2, 3, 4, 5, 6]
    invoke("checkout", store, 6, "-o", tmp_path / "six.pt")
    flip(parts(delta)[0], 8)
    result = CliRunner().invoke(app, ["verify", str(store)])
    assert "can be rebuilt: 1 to 3\n  cannot be rebuilt: 4 to 6\n" in result.stdout
    with pytest.raises(sparsesync.FormatError, match="no route"):
        invoke("checkout", store, 4, "-o", tmp_path / "four.pt")


def test_a_range_past_the_end_is_empty_whatever_the_backend_raises(monkeypatch):
    class HttpError(Exception):
        """As gcsfs has it: no OSError."""

    def refuse(*_, **__):
        raise HttpError("416")

    store = Objects("memory://past-the-end")
    store.write("part", b"cut")
    monkeypatch.setattr(store._fs, "cat_file", refuse)
    assert store.read("part", 3, 9) == b""
    with pytest.raises(sparsesync.TransportError, match="416"):
        store.read("part", 0, 9)
    store.remove("part")
