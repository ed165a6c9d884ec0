"""Subscribers of a store that no trainer is writing any more."""

import shutil
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import sparsesync
from sparsesync.engine.memory.weights import Shard, Weights
from sparsesync.engine.store import is_store, link
from sparsesync.engine.store.manifest import PackManifest
from sparsesync.engine.store.objects import Objects
from support.stores import HARMS, fill, manifests, parts, publisher_of, record
from support.syncing import TIMEOUT, assert_same, clone, make_weights, nbytes, step, zeros

GOLDEN = Path(__file__).parent / "golden-v1"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Versions 1 to 7, with anchors at 1 and 5, in segments of 64 KiB."""
    store = tmp_path_factory.mktemp("original") / "store"
    return store, fill(store, make_weights(), 7, anchor_every=4, bucket_size=1 << 16)


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "a störe [1]")


@pytest.fixture
def history(original):
    return original[1]


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(link, "BATCH_BYTES", 1 << 18)


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of bodies that have been read, in a list."""
    counts, real = [], link.fetch

    async def fetch(*arguments):
        load = await real(*arguments)
        counts.append(load.fetched_bytes)
        return load

    monkeypatch.setattr(link, "fetch", fetch)
    return counts


def stored_bytes(store, *prefixes):
    return sum(p.stat().st_size for prefix in prefixes for p in parts(manifests(store, prefix)[0]))


def test_addresses_and_stores_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    assert all(map(is_store, ["s3://b/run", "/mnt/a:1", "./x", "runs/a", "here", Path("new")]))
    assert not any(map(is_store, ["127.0.0.1:7400", "[::1]:7400", "trainer:1", "trainer", ""]))


@pytest.mark.parametrize("staging_size", [None, 0])
def test_the_newest_arrives_in_place_and_staging_writes_nothing(store, history, staging_size):
    engine = zeros(history[1])
    addresses = [tensor.data_ptr() for tensor in engine.values()]
    with sparsesync.Subscriber(engine, str(store), staging_size=staging_size) as subscriber:
        staged = subscriber.stage(TIMEOUT)
        assert (staged.version, staged.streaming) == (7, staging_size == 0)
        assert (subscriber.version, subscriber.run) == (None, None)
        assert_same(engine, zeros(engine))
        assert staged.commit() == subscriber.version == 7
        assert manifests(store)[0].parents[1].name == f"000001-{subscriber.run}"
        assert subscriber.verify()
        with pytest.raises(sparsesync.DeadlineError, match="a newer version"):
            subscriber.update(0.1)
    assert_same(engine, history[7])
    assert addresses == [tensor.data_ptr() for tensor in engine.values()]


def test_any_version_by_name_in_any_order(store, history):
    engine = zeros(history[1])
    with sparsesync.Subscriber(engine, store) as subscriber:
        for version in (3, 4, 7, 2, 2, 6, 1, 5):
            assert subscriber.update(TIMEOUT, version=version) == version
            assert_same(engine, history[version])
        with pytest.raises(sparsesync.FormatError, match=r"no version 0: .* from 1 to 7"):
            subscriber.update(TIMEOUT, version=0)
        with pytest.raises(sparsesync.DeadlineError):
            subscriber.update(0.1, version=8)
        assert (subscriber.version, subscriber.update(TIMEOUT)) == (5, 7)


def test_each_reader_takes_its_cheapest_route(store, history, fetched):
    deltas = [f"{version:09d}.from" for version in range(8)]
    for engine, route in (
        (zeros(history[1]), ["000000005.anchor", *deltas[6:]]),
        (clone(history[2]), deltas[3:]),
        (clone(history[6]), deltas[7:]),
        (clone(history[7]), []),
    ):
        fetched.clear()
        with sparsesync.Subscriber(engine, store) as subscriber:
            assert subscriber.update(TIMEOUT) == 7
        assert_same(engine, history[7])
        assert sum(fetched) == pytest.approx(stored_bytes(store, *route), rel=0.02)


def test_an_anchor_is_taken_when_the_deltas_cost_more(tmp_path, fetched):
    weights, history = make_weights(), {}
    with publisher_of(weights, tmp_path, encoding="plain", anchor_every=6) as publisher:
        for version in range(1, 8):
            step(weights, version, density=0.1)
            publisher.publish().wait(TIMEOUT)
            history[version] = clone(weights)
    with sparsesync.Subscriber(history[1], tmp_path) as subscriber:
        assert subscriber.update(TIMEOUT) == 7
    assert_same(history[1], weights)
    assert sum(fetched) == pytest.approx(nbytes(weights), rel=0.001)


@pytest.mark.parametrize("staging_size", [None, 0])
def test_a_new_reader_looks_no_further_back_than_an_anchor(
    store, history, monkeypatch, staging_size
):
    touched = []
    for call in ("read", "sizes"):
        real = getattr(Objects, call)

        def spy(self, name, *arguments, real=real):
            touched.append(name)
            return real(self, name, *arguments)

        monkeypatch.setattr(Objects, call, spy)
    with sparsesync.Subscriber(zeros(history[1]), store, staging_size=staging_size) as subscriber:
        assert subscriber.update(TIMEOUT) == 7
    recent = [path.suffix[1:] for path in manifests(store)[4:]]
    assert all(any(token in name for token in recent) for name in touched)


def test_a_run_that_comes_back_in_other_segments_gets_new_tracks(store, history, tmp_path):
    engine, weights = zeros(history[1]), clone(history[7])
    with sparsesync.Subscriber(engine, store) as subscriber:
        subscriber.update(TIMEOUT)
        again = fill(tmp_path / "other", weights, 8, bucket_size=1 << 17)
        for path in manifests(tmp_path / "other"):
            manifest = PackManifest.from_bytes(path.read_bytes())
            path.write_bytes(replace(manifest, run=subscriber.run).to_bytes())
        (folder,) = (tmp_path / "other").iterdir()

        # In the folder that the tracks were laid for, the other segments are refused.
        shutil.copytree(
            folder / "data", store / f"000001-{subscriber.run}/data", dirs_exist_ok=True
        )
        shutil.copy(manifests(tmp_path / "other")[-1], manifests(store)[0].parent)
        with pytest.raises(sparsesync.FormatError, match="another run, or cuts"):
            subscriber.update(TIMEOUT)
        assert_same(engine, history[7])

        folder.rename(store / f"000002-{subscriber.run}")
        assert subscriber.update(TIMEOUT) == 8
        assert subscriber.verify()
    assert_same(engine, again[8])


def test_rollback_and_stale_updates(store, history):
    engine = clone(history[2])
    with sparsesync.Subscriber(engine, store) as subscriber:
        assert subscriber.update(TIMEOUT, version=2) == 2
        stale = subscriber.stage(TIMEOUT, version=3)
        assert subscriber.update(TIMEOUT) == 7
        with pytest.raises(sparsesync.StaleError):
            stale.commit()
        assert subscriber.rollback() == 2
        assert_same(engine, history[2])
        with pytest.raises(sparsesync.DeadlineError):
            subscriber.update(0.1)
        assert subscriber.update(TIMEOUT, version=7) == 7
    assert_same(engine, history[7])


@pytest.mark.parametrize(("start", "verify"), [(6, False), (3, False), (7, True)])
def test_drift_is_repaired_for_the_price_of_a_segment(store, history, fetched, start, verify):
    engine = clone(history[start])
    with sparsesync.Subscriber(engine, store) as subscriber:
        subscriber.update(TIMEOUT, version=start)
        engine["up"][5, 5] += 1
        if verify:
            assert (subscriber.verify(), subscriber.version) == (False, None)
        assert subscriber.update(TIMEOUT) == 7
    assert_same(engine, history[7])
    assert 1 << 16 <= sum(fetched) < 1 << 17


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("victim", "start"), [("000000004.from", 2), ("000000005.anchor", None)])
def test_damage_is_routed_around(store, history, caplog, harm, victim, start):
    HARMS[harm](manifests(store, victim)[0])
    engine = clone(history[start]) if start else zeros(history[1])
    with sparsesync.Subscriber(engine, store) as subscriber:
        assert subscriber.update(TIMEOUT) == 7
    assert_same(engine, history[7])
    assert caplog.text.count("looking for another route") == (harm != "manifest gone")


@pytest.mark.parametrize("harm", HARMS)
def test_with_no_route_nothing_changes_until_it_is_mended(original, store, history, harm):
    HARMS[harm](manifests(store, "000000006.from")[0])
    engine = clone(history[5])
    with sparsesync.Subscriber(engine, store) as subscriber:
        subscriber.update(TIMEOUT, version=5)
        with pytest.raises(sparsesync.FormatError, match="no route leads to version 7"):
            subscriber.update(TIMEOUT)
        assert subscriber.version == 5
        assert_same(engine, history[5])
        shutil.copytree(original[0], store, dirs_exist_ok=True)
        if harm != "part forged":  # Its manifest was sound, so it is not read again.
            assert subscriber.update(TIMEOUT) == 7


def test_a_streaming_commit_does_not_start_on_a_broken_route(store, history):
    part = parts(manifests(store, "000000007.from")[0])[0]
    part.write_bytes(part.read_bytes()[:-64])
    engine = clone(history[6])
    with sparsesync.Subscriber(engine, store, staging_size=0) as subscriber:
        subscriber.update(TIMEOUT, version=6)
        with pytest.raises(sparsesync.FormatError, match="cut short"):
            subscriber.stage(TIMEOUT)
        assert subscriber.version == 6


def test_a_newer_format_is_named(store, history):
    for path in manifests(store):
        data = path.read_bytes()
        path.write_bytes(data[:8] + struct.pack("<I", 2) + data[12:])
    with (
        sparsesync.Subscriber(zeros(history[1]), store) as subscriber,
        pytest.raises(sparsesync.FormatError, match="has format 2; this release reads format 1"),
    ):
        subscriber.update(TIMEOUT)


def test_bad_manifests_under_a_valid_checksum_are_refused_or_harmless(store):
    data, rng, refused = manifests(store)[1].read_bytes(), np.random.default_rng(0), 0
    for _ in range(500):
        body = bytearray(data[16:])
        place = rng.integers(len(body) - 4)
        body[place : place + 4] = [rng.bytes(4), b"\xff" * 4, bytes(4)][rng.integers(3)]
        try:
            forged = PackManifest.from_bytes(data[:12] + struct.pack("<I", zlib.crc32(body)) + body)
            geometry, entries = forged.checked()
        except sparsesync.FormatError:
            refused += 1
        else:
            assert set(entries["segment"]) == set(range(geometry.segments))
            assert entries["record"]["size"].max() <= 1 << 16
    assert refused > 200


def test_a_store_that_is_not_there_yet_is_waited_for(tmp_path):
    weights, engine = make_weights(), zeros(make_weights())
    with sparsesync.Subscriber(engine, tmp_path / "later") as subscriber:
        with pytest.raises(sparsesync.DeadlineError, match=r"no version in .*later yet"):
            subscriber.update(0.5)
        history = fill(tmp_path / "later", weights, 1)
        assert subscriber.update(TIMEOUT) == 1
    assert_same(engine, history[1])


def test_a_restart_is_a_new_run_and_an_old_one_can_be_named(store, history):
    engine, weights = zeros(history[1]), clone(history[5])
    with sparsesync.Subscriber(engine, store) as subscriber:
        subscriber.update(TIMEOUT)
        first_run = subscriber.run
        with publisher_of(weights, store) as publisher:
            again = record(publisher, weights, 2)
        assert (subscriber.update(TIMEOUT), subscriber.run) == (2, publisher.run)
        assert_same(engine, again[2])
    with sparsesync.Subscriber(engine, store / f"000001-{first_run}") as subscriber:
        assert (subscriber.update(TIMEOUT), subscriber.run) == (7, first_run)
    assert_same(engine, history[7])


@pytest.mark.parametrize("trainer_ties", [False, True])
@pytest.mark.parametrize("engine_ties", [False, True])
def test_ties_four_ways(tmp_path, trainer_ties, engine_ties):
    weights = make_weights()
    del weights["down"]
    weights["head"] = weights["embed"] if trainer_ties else weights["embed"].clone()
    engine = zeros(weights)
    engine["head"] = engine["embed" if engine_ties else "head"]
    with (
        publisher_of(weights, tmp_path) as publisher,
        sparsesync.Subscriber(engine, tmp_path) as subscriber,
    ):
        for version in range(1, 5):
            step(weights, version)
            weights["head"].copy_(weights["embed"])
            publisher.publish().wait(TIMEOUT)
            if version != 3:
                assert subscriber.update(TIMEOUT) == version
                assert_same(engine, weights)
        if engine_ties and not trainer_ties:
            before = clone(engine)
            weights["head"].neg_()
            publisher.publish().wait(TIMEOUT)
            with pytest.raises(sparsesync.MismatchError, match="tied here"):
                subscriber.update(TIMEOUT)
            assert_same(engine, before)


async def test_a_factory_and_coroutines(store, history):
    made = {}

    def factory(specs, ties):
        made.update(
            {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in specs.items()}
        )
        return made

    async with sparsesync.aio.Subscriber(factory, f"file://{store}") as subscriber:
        assert await subscriber.update(TIMEOUT, version=3) == 3
        assert await (await subscriber.stage(TIMEOUT)).commit() == 7
    assert_same(made, history[7])


class TopHalves(Weights):
    def __init__(self, whole):
        self._whole = whole

    def roots(self):
        return list(self._whole.values())

    def shards(self):
        return [
            Shard(name, t[: len(t) // 2], tuple(t.shape), (0,) * t.ndim, t.dtype)
            for name, t in self._whole.items()
        ]


def test_what_does_not_fit_is_refused_by_name(store, history):
    engine = zeros(history[1])
    for model, kind, cause in (
        (TopHalves(engine), sparsesync.UsageError, "sparsesync relay"),
        (engine | {"up": torch.zeros(3)}, sparsesync.MismatchError, "up: float32"),
    ):
        with sparsesync.Subscriber(model, store) as subscriber, pytest.raises(kind, match=cause):
            subscriber.connect(TIMEOUT)
    with pytest.raises(sparsesync.UsageError, match=r"cannot use the store nope://host/x: "):
        sparsesync.Subscriber(engine, "nope://user:password@host/x?signature=1")
    with pytest.raises(sparsesync.UsageError, match="a file, not a folder"):
        sparsesync.Subscriber(engine, manifests(store)[0])


def golden_weights(version):
    """By arithmetic, so that no generator can change them."""
    weight = (torch.arange(2500) * 37 % 1500 + 14500).short()
    for earlier in range(1, version):
        weight[earlier::29] += 1
    embed = torch.arange(8.0) * version
    weights = {"weight": weight.view(torch.bfloat16).view(50, 50), "embed": embed, "head": embed}
    return weights | {"step": torch.tensor(version), "nothing": torch.zeros(0, 2)}


def test_the_golden_store_is_still_read():
    engine = zeros(golden_weights(1))
    with sparsesync.Subscriber(engine, GOLDEN) as subscriber:
        for version in (3, 1, 2):
            assert subscriber.update(TIMEOUT, version=version) == version
            assert_same(engine, golden_weights(version))
    for path in manifests(GOLDEN):
        assert PackManifest.from_bytes(path.read_bytes()).to_bytes() == path.read_bytes()
