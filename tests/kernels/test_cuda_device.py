"""The CUDA backend on a device: the emulator's cases, and what only a device can show."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sparsesync.kernels.cuda.backend import CudaKernels
from sparsesync.kernels.format import Form, aligned
from sparsesync.kernels.interface import OutOfMemory
from sparsesync.kernels.views import of_tensors
from support.cuda_cases import CASES, ONE_OF_EACH_WIDTH, cast, cast_inputs, check_fuzz
from support.kernel_cases import (
    CAST_PAIRS,
    PLENTY,
    REFERENCE,
    bits,
    check_update,
    pair_name,
    place,
    stepped,
    weights,
)
from support.kernel_cases.logs import check_merge

pytestmark = pytest.mark.gpu
LENGTH = 1 << 20


@pytest.fixture
def kernels():
    return CudaKernels(torch.device("cuda", torch.cuda.device_count() - 1))


def views_of(tensor):
    return of_tensors([tensor], torch.bfloat16, LENGTH)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_agrees_with_the_reference(kernels, case):
    case(kernels, kernels.device)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_WIDTH, ids=str)
def test_malformed_bodies(kernels, dtype):
    check_fuzz(kernels, kernels.device, dtype)


@pytest.mark.parametrize("pair", CAST_PAIRS, ids=pair_name)
def test_casts_give_the_bits_of_torchs_own(kernels, pair):
    values, target = cast_inputs()[pair[0]], pair[1]
    expected = values.to(kernels.device).to(target).cpu()
    assert torch.equal(bits(cast(kernels, kernels.device, values, target)), bits(expected))


def test_a_full_batch_arrives_exactly_and_packs_the_same_each_time(kernels):
    """With the device full of warps, a missing atomic would show."""
    generator = torch.Generator(kernels.device).manual_seed(0)
    master = torch.randn(256 * LENGTH, device=kernels.device, generator=generator) * 0.02
    live = master.bfloat16()
    master += torch.randn(len(master), device=kernels.device, generator=generator) * 3e-7
    torch.cuda.synchronize(kernels.device)
    base, new = views_of(live), views_of(master)
    changes = kernels.compare(base, new, advance=False, most=base.lengths, room=PLENTY)
    assert changes.counts.sum() == (bits(live) != bits(master.bfloat16())).sum().item() > 0
    outs = [kernels.empty(base.nbytes) for _ in range(2)]
    records, again = (kernels.pack(new, changes, Form.COMPACT, out) for out in outs)
    data, other = (out[: aligned(records["size"]).sum()] for out in outs)
    assert records.tolist() == again.tolist()
    assert torch.equal(data, other)
    unpacked = kernels.unpack(base, records, data)
    assert unpacked.valid.all()
    assert (unpacked.base == records["base"]).all()
    assert (unpacked.result == records["result"]).all()
    kernels.swap(base, unpacked.changes)
    assert torch.equal(bits(live), bits(master.bfloat16()))


def test_a_snapshot_in_pinned_host_memory(kernels):
    rng = np.random.default_rng(0)
    old = weights(rng, torch.bfloat16, 3 * LENGTH)
    new = stepped(rng, old, 0.01)
    snapshot, live = old.pin_memory(), place(new, kernels.device)
    most = np.array([LENGTH, 0, LENGTH])
    kernels.compare(views_of(snapshot), views_of(live), advance=True, most=most, room=PLENTY)
    assert torch.equal(bits(snapshot), bits(new))
    assert (kernels.digest(views_of(snapshot)) == REFERENCE.digest(views_of(new))).all()


def test_follow_waits_for_the_callers_stream(kernels):
    live = place(torch.zeros(LENGTH, dtype=torch.bfloat16), kernels.device)
    ones, views = torch.ones(LENGTH, dtype=torch.bfloat16), views_of(live)
    kernels.digest(views)  # compiling would hide the race
    stream = torch.cuda.Stream(kernels.device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        live.fill_(1)
        event = stream.record_event()
    kernels.follow(event)
    assert kernels.digest(views) == REFERENCE.digest(views_of(ones))


def test_instances_run_side_by_side_in_new_threads(kernels):
    def update(seed):
        rng, own = np.random.default_rng(seed), CudaKernels(kernels.device)
        old = weights(rng, torch.bfloat16, 50_000)
        check_update(own, own.device, [old], [stepped(rng, old, 0.02)], 20_000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update, range(8)))


def test_one_small_update_passes_through_every_kernel_that_shares_memory(kernels):
    """scripts/gpu-check runs this under racecheck, which is too slow for anything larger."""
    rng = np.random.default_rng(0)
    old = weights(rng, torch.bfloat16, 24_000)
    new = stepped(rng, old, 0.02)
    live, base, spare = (place(tensor, kernels.device) for tensor in (new, old, old))
    after, before, other = (of_tensors([t], old.dtype, 20_000) for t in (live, base, spare))
    changes = kernels.compare(before, after, advance=False, most=before.lengths, room=PLENTY)
    out = kernels.empty(after.nbytes)
    records = kernels.pack(after, changes, Form.COMPACT, out)
    kernels.exchange([(before, kernels.unpack(before, records, out).changes)], [(other, after)])
    kernels.copy(other, after)
    assert set(records["form"]) == {Form.COMPACT}
    assert all(torch.equal(bits(t.cpu()), bits(new)) for t in (live, base, spare))
    check_merge(kernels, kernels.device, [old, new, old, stepped(rng, new, 0.02)], 20_000)


def test_a_reserve_holds_an_update_outside_torchs_allocator(kernels):
    kernels.reserve(1 << 22)
    with pytest.raises(OutOfMemory):
        kernels.empty(1 << 23)
    before = torch.cuda.memory_allocated(kernels.device)
    part = kernels.empty(1 << 21)
    assert (part.device, torch.cuda.memory_allocated(kernels.device)) == (kernels.device, before)
    rng = np.random.default_rng(0)
    old = weights(rng, torch.bfloat16, 50_000)
    check_update(kernels, kernels.device, [old], [stepped(rng, old, 0.02)], 20_000)


def test_more_than_the_device_has_is_our_error_and_the_next_call_works(kernels):
    for take in (kernels.empty, kernels.reserve):
        with pytest.raises(OutOfMemory):
            take(1 << 42)
    ones = torch.ones(1000, dtype=torch.bfloat16)
    live = place(ones, kernels.device)
    assert kernels.digest(views_of(live)) == REFERENCE.digest(views_of(ones))
