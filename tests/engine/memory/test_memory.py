"""Buckets are neither copied nor hoarded."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

from sparsesync.engine.memory import buffers
from sparsesync.engine.settings import DEPTH
from sparsesync.engine.transport.ucx.driver import Endpoint
from sparsesync.kernels.format import RECORD
from sparsesync.kernels.host.backend import HostKernels
from sparsesync.kernels.interface import OutOfMemory
from support.syncing import assert_same, clone, connected, make_weights, step, sync


@pytest.mark.parametrize("density", [0.01, 1.0])
def test_working_memory_does_not_follow_the_largest_tensor(density):
    """One tensor of 128 buckets, in a process of its own so that its peak means something."""
    program = f"""
        import torch, sparsesync

        def peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024

        MIB = 1 << 20
        trainer = torch.empty(64 * MIB, dtype=torch.bfloat16).normal_()
        engine = torch.zeros_like(trainer)
        options = dict(bucket_size=MIB, history_size=6 * MIB, transport="tcp", encoding="compact")
        with (
            sparsesync.Publisher({{"w": trainer}}, **options) as publisher,
            sparsesync.Subscriber(
                {{"w": engine}}, publisher.address, staging_size=6 * MIB, transport="tcp"
            ) as subscriber,
        ):
            subscriber.connect(60)
            before = peak_mib()
            for _ in range(3):
                trainer.view(torch.int16)[:: {round(1 / density)}] ^= 1
                publisher.publish()
                subscriber.update(60)
            print(peak_mib() - before)
        assert torch.equal(trainer.view(torch.int16), engine.view(torch.int16))
    """
    # Otherwise glibc keeps 8 to 14 MiB of freed buckets, by the luck of the threads' timing.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    history, staged_and_undo, buckets = 6, 2 * 6, 24
    assert float(done.stdout) < history + staged_and_undo + buckets


def test_ucx_is_handed_the_addresses_that_the_kernels_wrote_and_read(monkeypatch):
    seen = {"pack": [], "unpack": [], "send": [], "receive": []}

    def spy(owner, name, position):
        real = getattr(owner, name)

        def call(*args):
            seen[name].append(args[position].data_ptr())
            return real(*args)

        monkeypatch.setattr(owner, name, call)

    trainer = make_weights(rows=2048)
    engine = clone(trainer)
    with connected(trainer, engine, "ucx", bucket_size=1 << 17, encoding="compact") as ends:
        sync(*ends)
        spy(HostKernels, "pack", 4)
        spy(HostKernels, "unpack", 3)
        spy(Endpoint, "send", 1)
        spy(Endpoint, "receive", 1)
        step(trainer, 1)
        report = sync(*ends)
    assert_same(engine, trainer)
    assert len(seen["pack"]) > 4
    assert seen["send"] == seen["pack"]
    assert sorted(seen["unpack"]) == sorted(seen["receive"])
    assert len(set(seen["receive"])) <= DEPTH
    assert report.copied_bytes == {"engine": 0}


async def test_steady_updates_reuse_one_large_send_buffer_and_copies_take_small_ones(monkeypatch):
    sizes, allocate, pool = [], buffers.allocate, buffers.SendPool(1024)
    monkeypatch.setattr(buffers, "allocate", lambda *args: sizes.append(args[0]) or allocate(*args))

    for index in range(20):
        await pool.get(("dense", index), 1, torch.device("cpu"), 1024, one_bucket)
    for tick in range(2, 20):
        asked = ("sparse", tick), tick, torch.device("cpu"), 8192, one_bucket
        assert await pool.get(*asked) is await pool.get(*asked)
    assert sizes == [2048] * buffers.IDLE_SLABS + [8192 + 1024]


async def one_bucket(out):
    assert out.nbytes >= 1024
    records = np.zeros(1, RECORD)
    records["size"] = 1024
    return records


async def test_a_crowd_of_stalled_links_holds_few_large_send_buffers():
    pool, held = buffers.SendPool(1024), []
    for tick in range(20):
        held.append(await pool.get(tick, tick, torch.device("cpu"), 8192, one_bucket))
        held[-1].data.fill_(tick)
        held[-1].hold()
    sizes = [slab.memory.nbytes for slab in {packed.slab for packed in held}]
    assert sizes.count(8192 + 1024) == buffers.LARGE_SLABS == len(sizes) - sizes.count(2048)
    assert [packed.data.unique().tolist() for packed in held] == [[tick] for tick in range(20)]


async def test_a_full_device_gives_up_torchs_cache_for_one_small_send_buffer(monkeypatch):
    events, allocate, pool = [], buffers.allocate, buffers.SendPool(1024)

    def limited(nbytes, device):
        if not events or nbytes > 2048:
            raise OutOfMemory(device, nbytes)
        events.append(nbytes)
        return allocate(nbytes, device)

    monkeypatch.setattr(buffers, "allocate", limited)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    for tick in range(20):
        await pool.get(tick, tick, torch.device("cpu"), 8192, one_bucket)
    assert events == ["emptied", 2048]
