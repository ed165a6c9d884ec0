"""What only UCX has to get right: addresses, admission, and leaving the process as it was."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import pytest
import torch
import uvloop

from sparsesync.control.errors import TransportError
from sparsesync.engine.transport.polling import Poller
from sparsesync.engine.transport.ucx import driver, strangers
from sparsesync.engine.transport.ucx.lane import tag_of
from support import lanes
from support.lanes import HOST, blank, child, hear, join, pattern, ticket, transport_of

pytestmark = pytest.mark.timeout(120)

CPU = torch.device("cpu")


class ClaimsToBeCuda(torch.Tensor):
    """Host memory that says it is a GPU's. UCX looks at the address, so it can still move it."""

    is_cuda = True
    device = torch.device("cuda", 0)

    def numpy(self):
        raise AssertionError("device memory has no NumPy view")


class ClaimsToBeElsewhere(torch.Tensor):
    """The same for staging, which would call the CUDA runtime for a CUDA tensor."""

    device = torch.device("meta")


@pytest.fixture
def handed(monkeypatch):
    """(is it CUDA memory, address, length) of each buffer, as ucxx itself understood it."""
    seen = []
    real = driver._as_array

    def spy(buffer):
        array = real(buffer)
        seen.append((array.cuda, array.ptr, array.nbytes))
        return array

    monkeypatch.setattr(driver, "_as_array", spy)
    return seen


@pytest.fixture
async def sides():
    async with transport_of("ucx-shm") as publisher, transport_of("ucx-shm") as subscriber:
        yield publisher, subscriber


@pytest.mark.parametrize("on_gpu", [False, True])
async def test_ucx_is_handed_the_tensors_own_address(sides, handed, on_gpu):
    for transport in sides:
        transport.moves_cuda = on_gpu
    sender, receiver = await join(*sides)
    sent, received = pattern(300_000)[5:], blank(300_000)[:-5]
    kind = ClaimsToBeCuda if on_gpu else torch.Tensor
    await asyncio.gather(
        sender.send(sent.as_subclass(kind)), receiver.receive(received.as_subclass(kind))
    )
    assert handed[-2:] == [(on_gpu, buffer.data_ptr(), 299_995) for buffer in (sent, received)]
    assert torch.equal(sent, received)
    assert sender.copied_bytes == receiver.copied_bytes == 0


@pytest.mark.parametrize("kind", ["ucx-shm", "nixl-shm", "tcp"])
async def test_without_cuda_support_copies_are_counted(kind, handed):
    async with transport_of(kind) as publisher, transport_of(kind) as subscriber:
        publisher.moves_cuda = subscriber.moves_cuda = False
        sender, receiver = await join(publisher, subscriber)
        sent, received = pattern(50_000), blank(50_000)
        on_device = sent.as_subclass(ClaimsToBeElsewhere)
        await asyncio.gather(sender.send(on_device), receiver.receive(received))
        assert torch.equal(sent, received)
        assert (sender.copied_bytes, receiver.copied_bytes) == (50_000, 0)
        assert sent.data_ptr() not in [address for _, address, _ in handed]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", lanes.KINDS)
def test_device_buffers_cross_between_processes(kind, handed):
    device = torch.device("cuda", 0)
    sizes = [1, 8191, 1 << 20, (64 << 20) + 3]
    copies = 0 if kind.endswith(("-shm", "-polled")) else sum(sizes)

    async def run(pipe):
        async with transport_of(kind, device) as subscriber:
            lane = await subscriber.connect(HOST, await hear(pipe), ticket())
            for size in sizes:
                buffer = torch.zeros(size, dtype=torch.uint8, device=device)
                torch.cuda.synchronize()
                pipe.send(size)
                await lane.receive(buffer)
                assert torch.equal(buffer.cpu(), pattern(size))
                assert copies or "nixl" in kind or (True, buffer.data_ptr(), size) in handed
            pipe.send(0)
            assert await hear(pipe) == lane.copied_bytes == copies

    with child(lanes.send_when_told, kind, device) as (_, pipe):
        uvloop.run(run(pipe))


def test_a_tag_holds_the_link_the_number_and_the_length():
    assert tag_of(0xABCDEF, 0x1_0002, 0x1_000003) == 0xABCDEF_0002_000003


@pytest.mark.parametrize("kind", ["ucx-shm", "ucx-tcp"])
async def test_an_opening_that_fails_halfway_leaves_later_lanes_apart(kind, monkeypatch):
    async with transport_of(kind) as publisher, transport_of(kind) as subscriber:
        first = await join(publisher, subscriber, 0)
        with monkeypatch.context() as patch:
            patch.setattr(
                subscriber, "_connect_in_step", mock.Mock(side_effect=TransportError("no"))
            )
            accepting = asyncio.create_task(publisher.accept(ticket(1)))
            with pytest.raises(TransportError):
                await subscriber.connect(HOST, await publisher.listen(), ticket(1))
            with pytest.raises(TransportError, match="at the other end, no"):
                await accepting
        closed, last = await join(publisher, subscriber, 2), await join(publisher, subscriber, 3)
        await closed[1].close()
        for sender, receiver in first, last:
            buffer = blank(100_000)
            await asyncio.gather(sender.send(pattern(100_000)), receiver.receive(buffer))
            assert torch.equal(buffer, pattern(100_000))


@pytest.mark.parametrize("kind", ["ucx-tcp", "nixl-tcp"])
@pytest.mark.parametrize(("silence_s", "most", "left"), [(0.1, 128, 0), (600, 3, 3)])
async def test_silent_connections_to_ucx_are_dropped(kind, silence_s, most, left, monkeypatch):
    for name, value in {"CHECK_S": 0.05, "SILENCE_S": silence_s, "MOST_SILENT": most}.items():
        monkeypatch.setattr(strangers, name, value)
    before = strangers.listening()
    async with transport_of(kind) as publisher:
        (place,) = strangers.listening() - before - {(HOST, await publisher.listen())}
        async with transport_of(kind) as subscriber:
            sender, receiver = await join(publisher, subscriber)
            streams = [await asyncio.open_connection(*place) for _ in range(8)]
            waiting = {asyncio.create_task(reader.read()) for reader, _ in streams}
            while len(waiting) > left:
                _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(0.15)
            assert sum(not task.done() for task in waiting) == left
            await asyncio.gather(sender.send(pattern(9000)), receiver.receive(blank(9000)))
            for _, writer in streams:
                writer.close()


@pytest.mark.parametrize("kind", ["ucx-shm", "ucx-polled", "nixl-shm"])
@pytest.mark.parametrize("waiting", [None, "send", "receive"])
async def test_an_idle_driver_hardly_polls_and_still_sends(kind, waiting, monkeypatch):
    """A round takes some 20 µs, so that 1% of a core is 500 a second."""
    async with transport_of(kind) as publisher, transport_of(kind) as subscriber:
        sender, receiver = await join(publisher, subscriber)
        buffer = blank(1 << 20)
        calls = {"send": sender.send(pattern(1 << 20)), "receive": receiver.receive(buffer)}
        if waiting:
            calls[waiting] = asyncio.create_task(calls[waiting])
        await asyncio.sleep(0.15)
        with mock.patch.object(Poller, "_run", autospec=True, side_effect=Poller._run) as run:
            started_s = time.monotonic()
            await asyncio.sleep(0.25)
        assert run.call_count / (time.monotonic() - started_s) < 100
        await asyncio.gather(*calls.values())
        assert torch.equal(buffer, pattern(1 << 20))


def test_the_process_is_left_as_it_was_and_exits_cleanly():
    script = """
        import asyncio, atexit, logging, os, threading, torch, uvloop
        from support.lanes import join, transport_of

        def state():
            caught = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
            signals = int(caught[0].split()[1], 16) & 0x7FFFFFFF
            return signals, dict(os.environ), logging.raiseExceptions

        async def leave_open(*kinds):
            async with transport_of(kinds[0]) as a, transport_of(kinds[0]) as b:
                sender, receiver = await join(a, b)
                waiting = asyncio.create_task(receiver.receive(torch.empty(9, dtype=torch.uint8)))
                if kinds[1:]:
                    await leave_open(*kinds[1:])
                ready.set()
                await waiting

        before, ready = state(), threading.Event()
        loop = uvloop.new_event_loop()
        work = loop.create_task(leave_open("ucx-shm", "nixl-shm"))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        # As the library's does, the loop stops at exit: uvloop cannot outlive the interpreter.
        atexit.register(thread.join)
        atexit.register(loop.call_soon_threadsafe, loop.stop)
        assert ready.wait(60)
        assert state() == before
    """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "UCX_LOG_LEVEL": "info", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "UCX  INFO" in result.stderr


async def test_sighup_still_ends_a_process_that_uses_ucx():
    with child(lanes.send_when_told, "ucx-shm") as (process, pipe):
        await hear(pipe)
        os.kill(process.pid, signal.SIGHUP)
        process.join(60)
        assert process.exitcode == -signal.SIGHUP
