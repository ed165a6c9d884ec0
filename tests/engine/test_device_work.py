"""What a steady update asks of a GPU in each mode, counted on the emulator.

The model is two batches, and four times what is copied or computed at a time.
"""

import collections
import contextlib
import threading
import weakref
from dataclasses import astuple, dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

import sparsesync
from sparsesync.bindings import transforms
from sparsesync.bindings.layouts import Split, place
from sparsesync.engine import settings
from sparsesync.engine.memory import buffers
from sparsesync.engine.memory.region import Region
from sparsesync.engine.publish import pull
from sparsesync.kernels import select
from sparsesync.kernels.host.backend import HostKernels
from sparsesync.kernels.interface import OutOfMemory
from support.cuda_emulator import Memory, emulated_kernels
from support.syncing import TIMEOUT, assert_same, clone, connected, nbytes, step, sync, zeros
from support.trainers import served, with_lora

SIDE, LAYERS = 128, 8


def layers(dtype=torch.bfloat16):
    torch.manual_seed(0)
    linears = {f"l{i}": nn.Linear(SIDE, SIDE, bias=False) for i in range(LAYERS)}
    return nn.ModuleDict(linears).to(dtype)


@dataclass
class Mode:
    model: object
    train: object
    #: The weights that the engine should hold now.
    expected: object
    options: dict = field(default_factory=dict)
    layout: object = dict
    versions: int = 1


def plain(weights=None, **fields):
    weights = weights or layers().state_dict()
    return Mode(weights, lambda seed: step(weights, seed), lambda: weights, **fields)


def resharded(**fields):
    mode = plain(**fields)
    mode.expected = lambda: {name: t.chunk(2, 1)[1] for name, t in mode.model.items()}
    mode.layout = lambda held: {name: place(t, Split(1, 1, 2)) for name, t in held.items()}
    return mode


def master():
    mode, weights = plain(options={"dtype": torch.bfloat16}), layers(torch.float32).state_dict()
    mode.model, train = weights, mode.train

    def train_master(seed):
        train(seed)
        for name, tensor in mode.expected().items():
            weights[name].copy_(tensor)

    mode.train = train_master
    return mode


def snapshot_free(layout=plain):
    model = layers()
    weights, optimizer = model.state_dict(), torch.optim.SGD(model.parameters(), 1.0)

    def train(seed):
        moved = clone(weights)
        step(moved, seed)
        for name, parameter in model.named_parameters():
            parameter.grad = parameter.detach() - moved[name]
        optimizer.step()

    mode = layout(weights=weights, options={"optimizer": optimizer})
    mode.train = train
    return mode


def free_and_resharded():
    return snapshot_free(resharded)


def on_the_host():
    return plain(options={"snapshot": "host"})


def behind():
    return plain(versions=3)


def behind_and_resharded():
    return resharded(versions=3)


def fp8():
    mode = plain()
    mode.model = transforms.fp8(mode.model, "*.weight")
    mode.expected = lambda: served(mode.model)
    return mode


def lora():
    model = with_lora(layers(), [f"l{i}" for i in range(LAYERS)])
    factors = [p for name, p in model.named_parameters() if "lora_B" in name]
    return Mode(model, lambda _: [p.detach()[0].add_(0.1) for p in factors], lambda: served(model))


def many():
    flat = torch.randn(50_000 * 2).bfloat16()
    mode = plain({f"expert.{i}": part for i, part in enumerate(flat.split(2))})
    mode.train = lambda seed: step({"": flat}, seed)
    return mode


@dataclass(frozen=True)
class Work:
    launches: int
    waits: int
    #: Of all of the weights that the engine holds.
    reads: float

    def covers(self, counts, weight_bytes):
        found = counts["launches"], counts["waits"], counts["read"] / weight_bytes
        return all(np.less_equal(found, astuple(self)))


PUBLISHING, STAGING, COMMIT = Work(26, 6, 3), Work(10, 2, 1), Work(1, 1, 0)
#: The most work on the trainer and in staging.
MODES = {
    "whole": (plain, PUBLISHING, STAGING),
    "fp32 master": (master, PUBLISHING, STAGING),
    "snapshot on the host": (on_the_host, PUBLISHING, STAGING),
    "50,000 tensors": (many, PUBLISHING, STAGING),
    "three versions behind": (behind, Work(32, 8, 3), STAGING),
    # The engine holds half of what the trainer compares.
    "resharded": (resharded, Work(20, 7, 5), Work(5, 1, 1)),
    "behind, resharded": (behind_and_resharded, Work(23, 8, 5), Work(5, 1, 1)),
    # These read a quarter at a time, and still pack and unpack in two calls.
    "FP8": (fp8, Work(26, 7, 3.01), STAGING),
    "merged LoRA": (lora, Work(36, 10, 3), STAGING),
    # With the optimizer's step, where each of eight chunks takes 12 launches, 4 waits and 4 reads.
    "snapshot-free": (snapshot_free, Work(124, 38, 6), STAGING),
    "snapshot-free, resharded": (free_and_resharded, Work(168, 56, 15), Work(5, 1, 1)),
}


class Caching(Memory):
    """Hands a freed block out again, as torch's CUDA allocator does. Tables that point into
    temporary memory stay on the device only while that happens."""

    def __init__(self):
        super().__init__()
        self._freed = collections.defaultdict(list)

    def take(self, nbytes, host=False):
        if host or not nbytes:
            return super().take(nbytes, host)
        freed = self._freed[nbytes]
        block = freed.pop() if freed else super().take(nbytes).numpy()
        tensor = torch.from_numpy(block)
        weakref.finalize(tensor.untyped_storage(), freed.append, block)
        return tensor


@pytest.fixture
def counting(monkeypatch):
    """A context in which the trainer's and the engine's work on the device is counted."""
    drivers = {"trainer": [], "engine": []}

    def kernels_for(device, threads=None):
        kernels = emulated_kernels(memory=Caching())
        side = "engine" if "unpack" in threading.current_thread().name else "trainer"
        drivers[side].append(kernels._driver)
        return kernels

    @contextlib.contextmanager
    def counting(side):
        for driver in drivers[side]:
            driver.counts.clear()
        counts = collections.Counter()
        yield counts
        for driver in drivers[side]:
            counts.update(driver.counts)

    def computed_in_place(region, row):
        values = compute(region, row)
        return results.setdefault(row, values).copy_(values)

    compute, results = Region._compute, {}
    monkeypatch.setattr(Region, "_compute", computed_in_place)
    monkeypatch.setattr(select, "kernels_for", kernels_for)
    return counting


@pytest.mark.parametrize("name", MODES)
def test_a_steady_update_takes_few_launches_waits_and_reads(name, counting, monkeypatch):
    make, most_on_trainer, most_in_staging = MODES[name]
    mode = make()
    engine = {name: tensor.contiguous().clone() for name, tensor in mode.expected().items()}
    quarter = 2 * SIDE * SIDE * LAYERS // 4
    monkeypatch.setattr(settings, "segment_bytes", lambda _: quarter // 4)
    monkeypatch.setattr(settings, "batch_bytes", lambda *_: 2 * quarter)
    monkeypatch.setattr(settings, "scratch_bytes", lambda *_: quarter)
    monkeypatch.setattr(settings, "TEMPORARY_BYTES", quarter)
    with connected(mode.model, mode.layout(engine), **mode.options) as (publisher, subscriber):
        for update in range(3):
            for version in range(mode.versions - 1):
                mode.train(10 * update + version + 1)
                publisher.publish()
            with counting("trainer") as trainer, counting("engine") as staging:
                mode.train(10 * update)
                publisher.publish()
                staged = subscriber.stage(TIMEOUT)
            with counting("engine") as commit:
                staged.commit()
    assert torch.equal(joined(engine), joined(mode.expected()))
    for most, counts in (most_on_trainer, trainer), (most_in_staging, staging), (COMMIT, commit):
        assert counts["launches"]
        assert most.covers(counts, nbytes(engine)), counts
        assert counts["pageable"] == 0


def joined(weights):
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in weights.values()])


def test_the_host_serves_another_layout_from_the_log_too(monkeypatch):
    mode, compared, compare = resharded(), [], HostKernels.compare
    engine = {name: tensor.contiguous() for name, tensor in mode.expected().items()}
    with connected(mode.model, mode.layout(engine)) as ends:
        sync(*ends)
        monkeypatch.setattr(HostKernels, "copy", None)
        monkeypatch.setattr(
            HostKernels, "compare", lambda *a, **k: compared.append(a) or compare(*a, **k)
        )
        mode.train(1)
        sync(*ends)
    assert len(compared) == 1
    assert_same(engine, mode.expected())


@pytest.mark.parametrize("call", ["compare", "pack"])
def test_a_trainer_that_is_short_of_memory_works_in_smaller_calls(call, monkeypatch):
    mode, real, refused = plain(), getattr(HostKernels, call), []

    def limited(kernels, views, *args, **options):
        if len(views) > 3:
            refused.append(len(views))
            raise OutOfMemory(kernels.device, views.nbytes)
        return real(kernels, views, *args, **options)

    engine = clone(mode.model)
    with connected(mode.model, engine, bucket_size=1 << 14) as ends:
        sync(*ends)
        monkeypatch.setattr(HostKernels, call, limited)
        for seed in range(2):
            mode.train(seed)
            report = sync(*ends)
            assert_same(engine, mode.model)
            assert report.wire_bytes["engine"] < 0.05 * report.dense_bytes
    assert refused


def test_a_trainer_with_no_room_for_its_snapshot_is_told_what_to_change(monkeypatch):
    weights = layers().state_dict()
    memory = Memory(nbytes(weights) // 2)
    monkeypatch.setattr(select, "kernels_for", lambda *_: emulated_kernels(memory=memory))
    with pytest.raises(sparsesync.OutOfMemoryError, match='snapshot="host"'):
        sparsesync.Publisher(weights, transport="tcp")


def test_a_trainer_with_no_room_for_a_send_buffer_is_told_when_it_starts(monkeypatch):
    monkeypatch.setattr(buffers, "allocate", run_out)
    with pytest.raises(sparsesync.OutOfMemoryError, match="lower bucket_size"):
        sparsesync.Publisher(layers(), transport="tcp")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_slow_link_that_holds_a_full_devices_buffer_delays_no_other(device, monkeypatch, caplog):
    weights = layers().to(device).state_dict()
    engine, profile = zeros(weights), {"slow": {"rate": "1kbit"}}
    buffers._warn_of_full_device.cache_clear()
    with contextlib.ExitStack() as stack:
        options = {"bucket_size": 1 << 14, "profile": profile, "encoding": "compact"}
        publisher = stack.enter_context(sparsesync.Publisher(weights, transport="tcp", **options))
        monkeypatch.setattr(buffers.SendPool, "_allocate", run_out)
        slow, fast = (
            stack.enter_context(
                sparsesync.Subscriber(held, publisher.address, transport="tcp", pool=pool)
            )
            for held, pool in ((zeros(weights), "slow"), (engine, "default"))
        )
        slow.connect(TIMEOUT)
        publisher.publish()
        with pytest.raises(sparsesync.DeadlineError):
            slow.stage(0.1)
        for seed, density in enumerate((0.01, 0.2)):
            step(weights, seed, density)
            publisher.publish()
            fast.update(10)
            assert_same(engine, weights)
    assert [" is full" in record.getMessage() for record in caplog.records] == [True]


def test_a_pull_that_finds_no_scratch_tells_both_ends_why_and_goes_on(monkeypatch, caplog):
    weights, cause = layers().state_dict(), "cpu has no memory left .* lower bucket_size"
    engine = clone(weights)
    pull._warn_of_refusing.cache_clear()
    with connected(weights, engine) as (publisher, subscriber):
        step(weights, 0)
        update = publisher.publish()
        with monkeypatch.context() as patch:
            patch.setattr(HostKernels, "pack", run_out)
            for _ in range(100):
                with pytest.raises(sparsesync.DeadlineError) as raised:
                    subscriber.stage(0.1)
                if "last error" in str(raised.value):
                    break
            raised.match(cause)
            with pytest.raises(sparsesync.SyncError, match=cause):
                update.wait(0.2)
        assert subscriber.update(TIMEOUT) == update.version
        assert update.wait(TIMEOUT).committed == ["engine"]
    assert_same(engine, weights)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def run_out(*_, **__):
    raise OutOfMemory(torch.device("cpu"), 1)


def run_out_in_torch(*_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (fp8, (Region, "_compute", run_out_in_torch)),
        (snapshot_free, (HostKernels, "empty", run_out)),
        (snapshot_free, (HostKernels, "compare", run_out)),
    ],
    ids=["computing", "copying a chunk", "logging a step"],
)
def test_a_trainer_that_runs_out_is_told_what_to_change_and_goes_on(make, fault, monkeypatch):
    mode = make()
    engine = clone(mode.expected())
    with connected(mode.model, engine, **mode.options) as (publisher, subscriber):
        sync(publisher, subscriber)
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            with pytest.raises(sparsesync.OutOfMemoryError, match='snapshot="host"'):
                mode.train(1)
                publisher.publish()
        mode.train(2)
        sync(publisher, subscriber)
    assert torch.equal(joined(engine), joined(mode.expected()))


def test_diff_and_patch_run_out_with_our_own_error_and_write_nothing(monkeypatch):
    old = layers().state_dict()
    new, held = clone(old), clone(old)
    step(new, 1)
    delta = sparsesync.diff(old, new)
    monkeypatch.setattr(HostKernels, "empty", run_out)
    with pytest.raises(sparsesync.OutOfMemoryError, match="to the host"):
        sparsesync.diff(old, new)
    with pytest.raises(sparsesync.OutOfMemoryError, match="to the host"):
        sparsesync.patch(held, delta)
    assert_same(held, old)


@pytest.mark.gpu
@pytest.mark.parametrize("snapshot", ["device", "host"])
def test_a_model_that_has_left_the_gpu_still_publishes(snapshot):
    model = layers().cuda()
    engine = clone(model.state_dict())
    with connected(model, engine, snapshot=snapshot) as ends:
        for seed, device in enumerate(("cuda", "cpu", "cpu", "cuda")):
            step(model.to(device).state_dict(), seed)
            sync(*ends)
            assert_same(engine, model.state_dict())


@pytest.mark.gpu
def test_transport_buffers_are_not_torchs():
    before = torch.cuda.memory_allocated()
    buffer = buffers.allocate(1 << 20, torch.device("cuda", 0))
    assert (buffer.is_cuda, torch.cuda.memory_allocated()) == (True, before)
