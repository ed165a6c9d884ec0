"""A subscriber's share of a GPU, on an emulated one whose memory is limited."""

import contextlib
import threading

import pytest

import sparsesync
from sparsesync.engine.codec.change import Dense, Sparse
from sparsesync.engine.subscribe import staging_memory
from sparsesync.kernels import select
from support.cuda_emulator import EmulatedDriver, Memory, emulated_kernels
from support.syncing import TIMEOUT, assert_same, clone, make_weights, nbytes, step, sync, zeros

KIB = 1 << 10


@pytest.fixture
def gpu(monkeypatch):
    """The subscriber's GPU, which its receive buffers count against too."""
    memory, host = Memory(1 << 30), select.kernels_for

    def kernels_for(device, threads=None):
        is_subscriber = "unpack" in threading.current_thread().name
        return emulated_kernels(memory=memory) if is_subscriber else host(device, threads)

    monkeypatch.setattr(select, "kernels_for", kernels_for)
    monkeypatch.setattr(staging_memory, "allocate", lambda nbytes, _: memory.take(nbytes))
    return memory


@contextlib.contextmanager
def connected(trainer, engine, monkeypatch=None, **options):
    if monkeypatch:  # Small segments, in batches and buckets that are far larger than the share.
        monkeypatch.setattr("sparsesync.engine.settings.segment_bytes", lambda _: 32 * KIB)
    with (
        sparsesync.Publisher(trainer, transport="tcp", encoding="compact") as publisher,
        sparsesync.Subscriber(engine, publisher.address, transport="tcp", **options) as subscriber,
    ):
        yield publisher, subscriber


def test_the_share_is_taken_when_connecting_and_any_update_stays_within_it(gpu, monkeypatch):
    trainer, share, spilled = make_weights(rows=512), 512 * KIB, set()
    engine = zeros(trainer)
    for kind in Sparse, Dense:
        spill = kind.spill
        monkeypatch.setattr(kind, "spill", lambda c, k, f=spill: spilled.add(type(c)) or f(c, k))
    with connected(trainer, engine, monkeypatch, gpu_memory_size=share) as ends:
        publisher, subscriber = ends
        subscriber.connect(TIMEOUT)
        assert share <= gpu.used < share + 32 * KIB < nbytes(trainer) / 2
        gpu.limit = gpu.used  # The engine takes all the rest.
        for seed, density in enumerate((0, 0.01, 0.1)):
            before = clone(engine)
            step(trainer, seed, density)
            publisher.publish()
            staged = subscriber.stage(TIMEOUT)
            assert not staged.streaming
            assert_same(engine, before)
            staged.commit()
            assert_same(engine, trainer)
        assert spilled == {Sparse, Dense}
        assert subscriber.rollback() == 2
        assert_same(engine, before)


@pytest.mark.gpu
def test_a_real_gpu_commits_and_undoes_from_pinned_memory(monkeypatch):
    trainer = make_weights(rows=512)
    engine = {name: tensor.cuda() for name, tensor in zeros(trainer).items()}
    with connected(trainer, engine, monkeypatch, gpu_memory_size=512 * KIB) as ends:
        for seed, density in enumerate((0, 0.01, 0.1)):
            before = clone(trainer)
            step(trainer, seed, density)
            sync(*ends)
            assert_same(engine, trainer)
        assert ends[1].rollback() == 2
        assert_same(engine, before)


def test_an_old_undo_is_spilled_between_updates_and_delays_no_call(gpu, monkeypatch):
    trainer, spill, may_spill, spills = make_weights(), Sparse.spill, threading.Event(), []
    monkeypatch.setattr(Sparse, "spill", lambda *a: spills.append(may_spill.wait(2)) or spill(*a))
    # It holds two updates of 21 kB, and not three.
    with connected(trainer, clone(trainer), monkeypatch, gpu_memory_size=120 * KIB) as ends:
        for update in range(3):
            spills.clear()
            may_spill.clear()
            step(trainer, update % 2)
            sync(*ends)
            may_spill.set()
            assert ends[1].verify()
            assert set(spills) == ({True} if update else set())


def test_kernels_are_loaded_when_connecting(gpu, monkeypatch):
    trainer, loaded = make_weights(rows=16), set()
    monkeypatch.setattr(EmulatedDriver, "load", lambda _, width: loaded.add(width))
    monkeypatch.setattr(EmulatedDriver, "launch", None)
    with connected(trainer, zeros(trainer)) as (_, subscriber):
        subscriber.connect(TIMEOUT)
    assert loaded == {tensor.itemsize for tensor in trainer.values()}


def test_the_default_share_leaves_half_of_what_is_free(gpu):
    trainer, gpu.limit = make_weights(rows=16), 1024 * KIB
    engine = zeros(trainer)
    with connected(trainer, engine) as ends:
        sync(*ends)
        assert 0.45 < gpu.peak / gpu.limit < 0.55
    assert_same(engine, trainer)


@pytest.mark.parametrize("options", [{}, {"gpu_memory_size": 512 * KIB}])
def test_running_out_names_the_option_and_the_next_update_works(gpu, options):
    trainer, gpu.limit = make_weights(rows=16), 40 * KIB
    engine = zeros(trainer)
    with connected(trainer, engine, **options) as (publisher, subscriber):
        publisher.publish()
        for call in subscriber.connect, subscriber.update:
            with pytest.raises(sparsesync.OutOfMemoryError, match="gpu_memory_size"):
                call(TIMEOUT)
        assert_same(engine, zeros(trainer))
        gpu.limit = 1024 * KIB
        assert subscriber.update(TIMEOUT) == 1
    assert_same(engine, trainer)


@pytest.mark.parametrize(("host_share", "streaming"), [(1.0, False), (0.5, True)])
def test_a_full_copy_is_staged_if_it_fits_in_host_memory(host_share, streaming):
    trainer = make_weights()
    engine, room = zeros(trainer), int(host_share * nbytes(trainer))
    with connected(trainer, engine, staging_size=0, host_staging_size=room) as ends:
        ends[0].publish()
        staged = ends[1].stage(TIMEOUT)
        assert staged.streaming == streaming
        assert_same(engine, zeros(trainer))
        staged.commit()
    assert_same(engine, trainer)


@pytest.mark.parametrize("option", ["gpu_memory_size", "host_staging_size"])
def test_a_bad_size_is_named(option):
    with pytest.raises(sparsesync.UsageError, match=option):
        sparsesync.Subscriber(make_weights(rows=2), "127.0.0.1:1", **{option: -1})
