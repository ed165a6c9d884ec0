"""`optimizer=`: no snapshot, the same bits."""

import copy
import itertools
import logging
import math
import random
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import sparsesync
from sparsesync.bindings.layouts import Split, place
from sparsesync.engine.publish import live_baseline
from sparsesync.kernels import select
from sparsesync.kernels.host.backend import HostKernels
from sparsesync.kernels.interface import OutOfMemory
from support.cuda_emulator import emulated_kernels
from support.syncing import TIMEOUT, assert_same, connected, nbytes, sync, zeros

OPTIONS = {"dtype": torch.bfloat16, "bucket_size": 1 << 14, "encoding": "compact"}


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(128, 256), nn.BatchNorm1d(256), nn.Linear(256, 96), nn.Linear(96, 200)
    )
    model[2].requires_grad_(False)
    return model


def served(model):
    parameters = dict(model.named_parameters())
    return {
        n: t.bfloat16() if n in parameters else t.clone() for n, t in model.state_dict().items()
    }


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def train(model, optimizer, seed):
    def closure():
        optimizer.zero_grad()
        inputs = torch.randn(8, 128, generator=torch.Generator().manual_seed(seed))
        loss = model(inputs).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure)


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW([{"params": p[:3]}, {"params": p[3:], "lr": 2e-6}], 1e-6),
    "fused": lambda p: torch.optim.AdamW(p, 1e-6, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, 1e-4, momentum=0.9),
    "LBFGS": lambda p: torch.optim.LBFGS(p, 1e-4, max_iter=2),
}


@pytest.mark.filterwarnings("error:Seems like|Detected call")
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_is_unchanged_and_syncs_sparsely(kind, caplog):
    model = make_model()
    twin, engine = copy.deepcopy(model), zeros(served(model))
    optimizer, twins = (OPTIMIZERS[kind](trainable(m)) for m in (model, twin))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in (optimizer, twins)]
    hooks = []
    optimizer.register_step_pre_hook(lambda *_: hooks.append(1))
    with (
        caplog.at_level(logging.WARNING),
        connected(model, engine, optimizer=optimizer, **OPTIONS) as ends,
    ):
        sync(*ends)
        for seed, steps in enumerate((1, 3, 0)):
            for _ in range(steps):
                assert train(model, optimizer, seed) == train(twin, twins, seed)
                for scheduler in schedulers:
                    scheduler.step()
            report = sync(*ends)
            assert_same(engine, served(twin))
            assert report.wire_bytes["engine"] < 0.1 * report.dense_bytes
    assert_same(model.state_dict(), twin.state_dict())
    assert len(hooks) == 4
    assert ("LBFGS cannot be stepped a few" in caplog.text) == (kind == "LBFGS")
    assert train(model, optimizer, 9) == train(twin, twins, 9)


def test_a_version_can_be_pulled_after_later_steps():
    model = make_model()
    optimizer, engine = torch.optim.AdamW(trainable(model), 1e-6), zeros(served(model))
    with connected(model, engine, optimizer=optimizer, **OPTIONS) as (publisher, subscriber):
        for seed in range(2):
            train(model, optimizer, seed)
            publisher.publish()
            expected = served(model)
            train(model, optimizer, 5 + seed)
            subscriber.update(TIMEOUT)
            assert_same(engine, expected)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("when", ["before the step", "after the step"])
def test_a_write_that_bypasses_the_hook_is_sent(layer, when):
    model = make_model()
    optimizer, engine = torch.optim.AdamW(trainable(model), 1e-6), served(model)
    with connected(model, engine, optimizer=optimizer, **OPTIONS) as ends:
        sync(*ends)
        model[layer].weight.data[3, 3] += when == "before the step"
        train(model, optimizer, 0)
        model[layer].weight.data[3, 3] += when == "after the step"
        assert 1 << 14 < sync(*ends).wire_bytes["engine"] < 2 << 14
    assert_same(engine, served(model))


@pytest.mark.parametrize("spoil", ["write", "free"])
def test_a_version_spoilt_after_publishing_is_never_committed(spoil):
    model = make_model()
    optimizer, engine = torch.optim.AdamW(trainable(model), 1e-6), served(model)
    with connected(model, engine, optimizer=optimizer, **OPTIONS) as (publisher, subscriber):
        sync(publisher, subscriber)
        old = served(model)
        train(model, optimizer, 0)
        publisher.publish()
        if spoil == "write":
            model[0].weight.data[0, 0] += 1
        else:
            model[0].weight.data = model[0].weight.data.clone()
        with pytest.raises(TimeoutError):
            subscriber.stage(0.5)
        assert subscriber.version == 1
        assert_same(engine, old)
        publisher.publish()
        assert subscriber.update(TIMEOUT) == 3
    assert_same(engine, served(model))


def test_optimizers_that_cannot_be_hooked_are_refused():
    model = make_model()
    with pytest.raises(sparsesync.UsageError, match="object is not a torch"):
        sparsesync.Publisher(model, optimizer=object())
    with pytest.raises(sparsesync.UsageError, match="none of the published"):
        sparsesync.Publisher(model, optimizer=torch.optim.SGD(make_model().parameters(), 0.1))


def test_peak_memory_is_a_few_percent_of_the_shard_and_one_parameter():
    program = """
        import torch, sparsesync

        def peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024

        def make(count):
            ones = (torch.ones(2 << 20, dtype=torch.bfloat16) for _ in range(count))
            weights = {str(i): one.requires_grad_() for i, one in enumerate(ones)}
            gradient = torch.zeros(2 << 20, dtype=torch.bfloat16)
            gradient[::100] = 1
            for weight in weights.values():
                weight.grad = gradient
            return weights, torch.optim.SGD(weights.values(), lr=0.1)

        def run(weights, optimizer):
            with sparsesync.Publisher(weights, optimizer=optimizer, transport="tcp") as publisher:
                optimizer.step()
                assert publisher.publish().wait().changed == 20972 * len(weights)

        run(*make(1))
        model = make(64)
        before = peak_mib()
        run(*model)
        print(peak_mib() - before)
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.05 * 256 + 4


def test_a_write_that_is_undone_during_a_read_is_not_sent(monkeypatch):
    model = make_model()
    optimizer, engine = torch.optim.AdamW(trainable(model), 1e-6), zeros(served(model))
    weight, pack = model[0].weight.data, HostKernels.pack

    def pack_during_a_swap(*args):
        weight.neg_()
        try:
            return pack(*args)
        finally:
            weight.neg_()

    monkeypatch.setattr(HostKernels, "pack", pack_during_a_swap)
    with connected(model, engine, optimizer=optimizer, **OPTIONS) as ends:
        sync(*ends)
    assert_same(engine, served(model))


def test_offload_between_suspend_and_resume_loses_nothing():
    model = make_model()
    optimizer, engine = torch.optim.AdamW(trainable(model), 1e-6), served(model)
    with connected(model, engine, optimizer=optimizer, history_size=0, **OPTIONS) as ends:
        publisher, subscriber = ends
        sync(*ends)
        train(model, optimizer, 0)
        update, weight = publisher.publish(), model[0].weight.data
        publisher.suspend()
        offloaded = weight.clone()
        weight.untyped_storage().resize_(0)
        with pytest.raises(TimeoutError):
            subscriber.stage(0.3)
        weight.untyped_storage().resize_(offloaded.nbytes)
        weight.copy_(offloaded)
        publisher.resume()
        assert subscriber.update(TIMEOUT) == 2
        assert update.wait(TIMEOUT).wire_bytes["engine"] < 1 << 14
    assert_same(engine, served(model))


class Subclassed(torch.optim.AdamW):
    """Not known to be separable, so its hooks run while its parameters are being written."""


@pytest.mark.parametrize("kind", [torch.optim.AdamW, Subclassed])
@pytest.mark.parametrize("hook", ["register_step_pre_hook", "register_step_post_hook"])
def test_a_step_hook_can_publish_and_wait_for_subscribers(kind, hook, caplog):
    model = make_model()
    engine, optimizer, reports = served(model), kind(trainable(model), 1e-6), []
    with connected(model, engine, optimizer=optimizer, **OPTIONS) as ends:

        def publish(*_):
            reports.append(sync(*ends))
            assert_same(engine, served(model))

        getattr(optimizer, hook)(publish)
        for seed in range(3):
            train(model, optimizer, seed)
        publish()
    assert [report.version for report in reports] == [1, 2, 3, 4]
    assert all(r.wire_bytes["engine"] < 0.1 * r.dense_bytes for r in reports)
    assert "outside optimizer.step()" not in caplog.text


def test_one_optimizer_can_step_another_from_its_hook():
    model = make_model()
    engine, parameters = served(model), trainable(model)
    outer, inner = Subclassed(parameters[:3], 1e-6), Subclassed(parameters[2:], 1e-6)
    outer.register_step_post_hook(lambda *_: inner.step())
    with connected(model, engine, optimizer=[outer, inner], **OPTIONS) as ends:
        for seed in range(2):
            train(model, outer, seed)
            report = sync(*ends)
            assert_same(engine, served(model))
            assert report.wire_bytes["engine"] < 0.1 * report.dense_bytes


class Interrupted(torch.Tensor):
    """A gradient that lets a test run in the middle of the optimizer's step."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.add_:
            cls.after_write()
        return result


def uneven(dice):
    """Parameters that share segments, in two groups that interleave."""
    torch.manual_seed(0)
    sizes = [dice.choice([2, 6, 40, 90]) for _ in range(9)]
    weights = {f"p{i}": torch.randn(rows, 74).requires_grad_() for i, rows in enumerate(sizes)}
    parameters = list(weights.values())
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2]}]
    return weights, torch.optim.SGD(groups, 1.0, foreach=False)


def descend(weights, optimizer, seed, kind=torch.Tensor):
    """Steps with one seed and opposite signs put values back."""
    generator = torch.Generator().manual_seed(abs(seed))
    for weight in weights.values():
        is_moved = torch.rand(weight.shape, generator=generator) < 0.01
        weight.grad = (is_moved * math.copysign(0.25, seed)).as_subclass(kind)
    optimizer.step()


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_is_served_sparsely_even_in_the_middle_of_a_step(seed, monkeypatch):
    dice, ranks = random.Random(seed), 1 + seed % 2
    weights, optimizer = uneven(dice)
    if seed >= 2:
        monkeypatch.setattr(select, "kernels_for", lambda *_: emulated_kernels(seed))

    def shard():
        return {name: w.detach().bfloat16().chunk(ranks, 1)[-1] for name, w in weights.items()}

    def pull_at_some_point():
        if next(writes) == 0:
            subscriber.update(TIMEOUT)
            assert_same(engine, expected)
            sent.append(subscriber._member.status.wire_bytes)

    engine, sent = {name: part.contiguous() for name, part in shard().items()}, []
    placed = {name: place(part, Split(1, ranks - 1, ranks)) for name, part in engine.items()}
    monkeypatch.setattr(Interrupted, "after_write", pull_at_some_point, raising=False)
    monkeypatch.setattr(live_baseline, "_warn_of_bypass", None)
    options = OPTIONS | {"bucket_size": 4096, "optimizer": optimizer}
    with connected(weights, placed, **options) as (publisher, subscriber):
        for _ in range(5):
            for _ in range(dice.randrange(3)):
                descend(weights, optimizer, dice.choice([1, -1, 2]))
            publisher.publish()
            expected, writes = shard(), itertools.count(-dice.randrange(len(weights)))
            descend(weights, optimizer, dice.choice([1, -1, 2]), Interrupted)
    assert len(sent) == 5
    assert max(sent) < 0.25 * nbytes(engine)


@pytest.mark.parametrize("call", ["compare", "merge"])
def test_a_step_that_is_short_of_memory_is_logged_in_smaller_calls(call, monkeypatch):
    real, refused = getattr(HostKernels, call), []

    def limited(kernels, views, *args, **options):
        if len(views) > 2:
            refused.append(len(views))
            raise OutOfMemory(kernels.device, views.nbytes)
        return real(kernels, views, *args, **options)

    weights, optimizer = uneven(random.Random(0))
    engine = {name: weight.detach().bfloat16() for name, weight in weights.items()}
    options = OPTIONS | {"bucket_size": 4096, "optimizer": optimizer}
    with connected(weights, engine, **options) as ends:
        sync(*ends)
        monkeypatch.setattr(HostKernels, call, limited)
        descend(weights, optimizer, 1)
        assert sync(*ends).wire_bytes["engine"] < 0.1 * nbytes(engine)
    assert refused
    assert_same(engine, {name: weight.detach().bfloat16() for name, weight in weights.items()})


def test_values_that_are_fetched_after_their_digest_are_checked_again(monkeypatch):
    """A store cannot check bodies, so the publisher must not send any that a write has spoilt."""
    weights, optimizer = uneven(random.Random(0))
    engine = {name: weight.detach().bfloat16() for name, weight in weights.items()}
    pack = HostKernels.pack

    def pack_as_a_write_begins(*args):
        records = pack(*args)
        weights["p0"].data[0, 0] += 1
        return records

    options = OPTIONS | {"encoding": "plain", "bucket_size": 1 << 20, "optimizer": optimizer}
    with connected(weights, engine, **options) as (publisher, subscriber):
        sync(publisher, subscriber)
        descend(weights, optimizer, 1)
        publisher.publish()
        monkeypatch.setattr(HostKernels, "pack", pack_as_a_write_begins)
        with pytest.raises(TimeoutError):
            subscriber.stage(0.3)
