"""What each call of the CUDA backend asks of the device, as the emulated driver counts it."""

import numpy as np
import pytest
import torch

import sparsesync
from sparsesync.kernels import select
from sparsesync.kernels.cuda import batch
from sparsesync.kernels.cuda.backend import CudaKernels
from sparsesync.kernels.format import Form
from sparsesync.kernels.interface import OVERLAY, Logs, Selection
from sparsesync.kernels.views import of_tensors
from support.cuda_emulator import EmulatedDriver, emulated_kernels
from support.kernel_cases import CPU, PLENTY, REFERENCE, bits, stepped, weights

ELEMENTS = 1 << 18


class Counted:
    """Kernels that keep the driver's counts of their latest call of each kind."""

    def __init__(self):
        self.driver, self.seen = EmulatedDriver(), {}
        self.kernels = CudaKernels(CPU, self.driver)

    def __call__(self, name, *arguments, **options):
        self.driver.counts.clear()
        result = getattr(self.kernels, name)(*arguments, **options)
        self.seen[name] = self.driver.counts.copy()
        return result


def second_update(tensors, segments, dense=0):
    """The counts of each call, once an earlier update has been through the same tensors."""
    rng, counted, length = np.random.default_rng(0), Counted(), ELEMENTS // segments
    live = weights(rng, torch.bfloat16, ELEMENTS)
    memory = live.clone(), live, live.clone()
    whole = [of_tensors(t.chunk(tensors), live.dtype, length) for t in memory]
    most, out = np.where(np.arange(segments) < dense, 0, length), torch.empty(live.nbytes).byte()
    for _ in range(2):
        live.copy_(stepped(rng, live, 0.01))
        snapshot, new, base = (views[np.arange(segments)] for views in whole)
        changes = counted("compare", snapshot, new, advance=True, most=most, room=PLENTY)
        records = counted("pack", new, changes, Form.COMPACT, out)
        assert (records["form"] == Form.DENSE).sum() == dense
        counted("swap", base, counted("unpack", base, records, out).changes)
        counted("digest", base)
        counted("copy", new, base)
    return counted.seen


@pytest.mark.parametrize(("tensors", "segments"), [(1, 2), (1024, 16)])
def test_an_update_in_steady_state_replays_its_plan(tensors, segments):
    seen = {
        name: (
            *(n["launches"], n["waits"], n["read"] / (2 * ELEMENTS)),
            *(n["uploaded"] / segments, n["downloaded"] / segments, n["pageable"]),
        )
        for name, n in second_update(tensors, segments).items()
    }
    # Launches, waits, full reads; then pinned bytes a segment up and down, and any other bytes.
    assert seen == {
        "compare": (5, 2, 2, 16, 8, 0),
        "pack": (8, 1, 1, 40, 32, 0),
        "unpack": (5, 1, 1, 48, 40, 0),
        "swap": (1, 1, 0, 64, 16, 0),
        "digest": (3, 1, 1, 0, 8, 0),
        "copy": (2, 1, 1, 0, 0, 0),
    }


def test_dense_segments_add_a_pass_over_themselves_alone():
    seen = second_update(1, 4, dense=1)
    costs = {
        name: (n["launches"], n["waits"], n["read"] / ELEMENTS / 2) for name, n in seen.items()
    }
    assert [costs[name] for name in ("compare", "pack", "unpack")] == [
        (7, 2, 2.25),
        (10, 2, 1.25),
        (8, 1, 1.25),
    ]


def test_scratch_is_small_against_the_batch():
    shares = {name: n["allocated"] / (2 * ELEMENTS) for name, n in second_update(1, 2).items()}
    assert shares.pop("compare") < 0.13  # Its lists are 0.03 of that.
    assert shares.pop("unpack") < 0.11
    assert shares.pop("pack") < 0.04
    assert max(shares.values()) < 0.002


def test_a_commit_is_one_launch_for_each_width_and_one_wait():
    rng, counted, pairs, held = np.random.default_rng(0), Counted(), [], []
    for dtype in [torch.bfloat16, torch.float16, torch.float32] * 3:
        old = weights(rng, dtype, 2000)
        held += old, stepped(rng, old, 0.05)
        before, after = (of_tensors([side], dtype, 700) for side in held[-2:])
        changes = REFERENCE.compare(before, after, advance=False, most=after.lengths, room=PLENTY)
        pairs.append((after, changes))
    counted("exchange", pairs, [])
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(held[::2], held[1::2], strict=True))
    assert [counted.seen["exchange"][key] for key in ("launches", "waits", "read")] == [2, 1, 0]


def test_a_selection_stays_on_the_device():
    counted, jobs = Counted(), np.zeros(50, OVERLAY)
    jobs["high"], jobs["ndim"], jobs["shape"], jobs["extent"] = 99, 1, 100, 100
    positions = torch.arange(100, dtype=torch.int32)
    logs = Logs(*[np.full((1, 50), positions.data_ptr())] * 2, np.full((1, 50), 100))
    selection = Selection(jobs, np.arange(50), 50)
    for _ in range(2):
        assert (counted("select", selection, logs, 4).counts == 100).all()
    keys = "launches", "waits", "read", "uploaded", "downloaded", "pageable"
    assert [counted.seen["select"][key] for key in keys] == [2, 2, 0, 48 * 50, 8 * 50, 0]


def test_tables_are_uploaded_once_for_all_instances():
    tensor, counted = torch.zeros(4000), Counted()
    views = of_tensors(tensor.chunk(1000), tensor.dtype, 2000)
    first = emulated_kernels().digest(views[:1])
    assert counted("digest", views[:1]) == first
    assert counted.seen["digest"]["pageable"] == 0
    assert counted("digest", views[1:]) == first
    assert 0 < counted.seen["digest"]["pageable"] < views.spans.nbytes / 100


def test_plans_are_few_and_one_is_never_taken_for_another():
    tensor, kernels = torch.arange(80.0), emulated_kernels()
    views = of_tensors([tensor], tensor.dtype, 10)
    for rows in [[0, i, 7] for i in range(1, 4)] + [
        range(i, j) for i in range(3) for j in (6, 7, 8)
    ]:
        chosen = views[np.array(rows)]
        assert kernels.digest(chosen).tolist() == REFERENCE.digest(chosen).tolist()
        kept = sum(len(plan.lengths) for plan in views.cache["plans"].values())
        assert kept <= batch.MAX_COVERINGS * len(views)


def test_diff_and_patch_read_no_more_than_a_sync_and_wait_a_few_times(monkeypatch):
    driver = EmulatedDriver()
    monkeypatch.setattr(select, "kernels_for", lambda *_: CudaKernels(CPU, driver))
    rng = np.random.default_rng(0)
    old = {str(i): weights(rng, torch.bfloat16, ELEMENTS // 64) for i in range(64)}
    new = {name: stepped(rng, tensor, 0.01) for name, tensor in old.items()}

    def costs():
        counts = driver.counts.copy()
        driver.counts.clear()
        return counts["launches"], counts["waits"], counts["read"] / (2 * ELEMENTS)

    # Each has a wait for the keys of its new instance, and diff one for its bodies.
    delta = sparsesync.diff(old, new)
    assert costs() == (13, 5, 3)
    sparsesync.patch(old, delta)
    assert costs() == (6, 3, 1)
    assert all(torch.equal(bits(old[name]), bits(new[name])) for name in old)
