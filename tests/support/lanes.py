"""Both ends of each kind of transport, in this process or in a child that can be killed."""

import asyncio
import contextlib
import multiprocessing
import os
from unittest import mock

import torch
import uvloop

from sparsesync.control.net.access import Access
from sparsesync.engine.transport.network import Network
from sparsesync.engine.transport.ucx import driver

HOST = "127.0.0.1"
KINDS = ["ucx-shm", "ucx-tcp", "ucx-polled", "nixl-shm", "nixl-tcp", "tcp"]
#: More than socket buffers or shared-memory queues hold.
LARGE = 48 << 20
ACCESS = Access.of("a token for the lanes' tests")


def ticket(number=0):
    return number.to_bytes(16, "little")


def pattern(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    words = torch.empty(-(-size // 8), dtype=torch.int64).random_(
        -(2**63), None, generator=generator
    )
    return words.view(torch.uint8)[:size]


def blank(size):
    return torch.zeros(size, dtype=torch.uint8)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@contextlib.asynccontextmanager
async def transport_of(kind, device=None):
    """The kind is a transport and the path that it is kept to. "polled" runs as it would on EFA."""
    name, *path = kind.split("-")
    network = Network(ACCESS, name, "rdma" if "rdma" in path else None, 60)
    async with contextlib.AsyncExitStack() as stack:
        with contextlib.ExitStack() as starting:
            if "tcp" in path:
                only_tcp = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
                starting.enter_context(mock.patch.dict(os.environ, only_tcp))
            if "polled" in path:
                starting.enter_context(mock.patch.object(driver, "_needs_polling", any))
            alone = network.alone(device or torch.device("cpu"), f"{HOST}:0")
            _, transports = await stack.enter_async_context(alone)
        yield transports[name]


async def join(publisher, subscriber, number=0):
    """The sending and receiving ends of a new lane."""
    port = await publisher.listen()
    return await asyncio.gather(
        publisher.accept(ticket(number)), subscriber.connect(HOST, port, ticket(number))
    )


@contextlib.contextmanager
def child(function, *arguments, before=None):
    """Runs, or awaits, `function(pipe, *arguments)` in a process; yields it and the other end."""
    process, ours = start(before, function, *arguments)
    try:
        yield process, ours
    finally:
        process.kill()
        process.join()
        ours.close()


def start(before, function, *arguments):
    context = multiprocessing.get_context("forkserver")
    # These do not load UCX, which must start after the fork.
    context.set_forkserver_preload(["pytest", "sparsesync.engine.transport.network"])
    ours, theirs = context.Pipe()
    process = context.Process(target=run, args=(before, function, theirs, *arguments))
    process.start()
    theirs.close()
    return process, ours


def run(before, function, *arguments):
    if before:
        before()
    work = function(*arguments)
    if work is not None:
        uvloop.run(work)


async def hear(pipe):
    assert await asyncio.to_thread(pipe.poll, 120), "the other process said nothing"
    return pipe.recv()


async def send_when_told(pipe, kind, device=None):
    """A publisher. For each size that it hears, it sends `pattern(size)`."""
    async with transport_of(kind, device) as transport:
        pipe.send(await transport.listen())
        lane = await transport.accept(ticket())
        while size := await hear(pipe):
            buffer = pattern(size).to(device)
            if buffer.is_cuda:
                torch.cuda.synchronize()
            await lane.send(buffer)
        pipe.send(lane.copied_bytes)


async def receive_when_told(pipe, kind, port):
    """A subscriber. For each size that it hears, it says whether `pattern(size)` came."""
    async with transport_of(kind) as transport:
        lane = await transport.connect(HOST, port, ticket())
        while size := await hear(pipe):
            buffer = blank(size)
            await lane.receive(buffer)
            pipe.send(torch.equal(buffer, pattern(size)))
