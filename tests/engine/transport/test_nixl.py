"""What only NIXL has to get right: registrations, and what a peer can reach."""

import asyncio
import contextlib
import gc
import itertools
import mmap
import os
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sparsesync.control.errors import TransportError
from sparsesync.engine.memory.buffers import ReceivePool
from sparsesync.engine.transport.nixl import agent, library
from sparsesync.engine.transport.nixl.keys import Key, Loans
from sparsesync.engine.transport.nixl.lanes import Intact, LendingEnd, Lent
from sparsesync.engine.transport.nixl.transport import PROBE_BYTES
from support import lanes
from support.lanes import blank, join, pattern, transport_of

pytestmark = pytest.mark.timeout(120)


#: By what UCX may use, and who moves the bytes. Only "cma" needs nothing of the other process.
PATHS = ["sysv-write", "tcp-write", "sysv-read", "tcp-read", "cma-read"]
if "nixl-rdma" in lanes.KINDS:
    PATHS = ["rdma-write"]


def over(*ways):
    return pytest.mark.parametrize(
        "sides", [path for path in PATHS if any(way in path for way in ways)], indirect=True
    )


@pytest.fixture(params=sorted({PATHS[0], PATHS[-1]}))
async def sides(request, monkeypatch):
    path, way = request.param.split("-")
    if path == "sysv":
        monkeypatch.setenv("UCX_TLS", "sysv")
    kind = f"nixl-{path}"
    async with transport_of(kind) as publisher, transport_of(kind) as subscriber:
        publisher.moves_cuda = subscriber.moves_cuda = True  # So that the lanes come bare.
        if way == "read" and path != "cma":  # As when UCX has cuda_ipc, but moves host memory.
            publisher._host = subscriber._host = "one host"
        yield publisher, subscriber


async def move(ends, sent, received):
    await asyncio.gather(ends[0].send(sent), ends[1].receive(received))
    assert torch.equal(sent, received)


def by_role(ends):
    """The lender, then the mover."""
    return ends if isinstance(ends[0], LendingEnd) else ends[::-1]


@contextlib.contextmanager
def said_by(lane):
    said, send = [], lane._channel.send
    with mock.patch.object(lane._channel, "send", lambda one: (said.append(one), send(one))):
        yield said


@contextlib.contextmanager
def unaware(mover):
    """As a process that was stopped, and acts on what it knew before."""
    with mock.patch.object(mover, "abort"):
        yield
    mover.abort("it has heard")


async def try_late(mover, lender, buffer, key):
    """Start a transfer, and give both agents ample turns to carry it out."""
    with contextlib.suppress(TransportError):
        transfer = mover._connection.move(buffer, key, key.address, writes=mover._sends)
        for _ in range(50):
            lender._agent._progress()
            if transfer.is_done():
                return
            await asyncio.sleep(0.001)
        mover._connection.stop()
        while not transfer.is_done():
            await asyncio.sleep(0.001)


def registered(transport):
    transport._agent._deregister_freed()
    return [key.length for key in transport._agent._keys.values() if key.length != PROBE_BYTES]


async def test_an_allocation_is_registered_once_and_until_it_is_freed(sides):
    ends = await join(*sides)
    slab, pool = pattern(1 << 20), blank(1 << 21)
    for start in range(0, 1 << 20, 1 << 17):
        await move(ends, slab[start : start + 1000], pool[2 * start : 2 * start + 1000])
    assert [registered(side) for side in sides] == [[1 << 20], [1 << 21]]
    assert sides[0]._agent.register(slab).number <= 1  # Only the probe may come before it.
    del slab, pool
    assert [registered(side) for side in sides] == [[], []]


async def test_an_address_that_is_allocated_again_gets_a_new_key(sides, monkeypatch):
    monkeypatch.setattr(agent, "MOST_KEYS", 4)
    ends = await join(*sides)
    memory = mmap.mmap(-1, 1 << 20)
    for seed, size in enumerate([1000, 1 << 20, 70_000, 70_000]):
        reused = torch.frombuffer(memory, dtype=torch.uint8, count=size)
        if isinstance(ends[0], LendingEnd):
            await move(ends, reused.copy_(pattern(size, seed)), blank(size))
        else:
            await move(ends, pattern(size, seed), reused)
        del reused
    await asyncio.gather(*(move(ends, pattern(9000, seed), blank(9000)) for seed in range(10)))
    lender, mover = by_role(ends)
    assert len(mover._connection._keys) <= 4 and len(lender._agent._visitors) == 1


@pytest.mark.parametrize("host", [None, "another", ""])
async def test_the_sender_writes_unless_both_ends_could_copy_directly_within_a_host(host):
    async with transport_of("nixl-shm") as publisher, transport_of("nixl-shm") as subscriber:
        publisher.moves_cuda = True
        if host is not None:
            subscriber._host = host
        sender, _ = await join(publisher, subscriber)
        assert isinstance(sender, LendingEnd) == (host is None)


@over("write")
async def test_a_sender_gives_no_key_and_gets_only_that_of_the_buffer_to_fill(sides):
    ours, theirs = await join(*sides, 0), await join(*sides, 1)
    private, meant, slab = blank(4096), blank(5000), pattern(5000)
    await move(ours, slab[:4096], private)
    with said_by(theirs[0]) as by_sender, said_by(theirs[1]) as by_receiver:
        await move(theirs, slab, meant)
    assert [type(said).__name__ for said in by_sender] == ["Moved"]
    (key,) = [said.key for said in by_receiver if isinstance(said, Lent)]
    assert (key.address, key.length) == (meant.data_ptr(), 5000)
    # NIXL holds a transfer to what the metadata covers, whatever the message claims.
    outside = private.data_ptr(), meant.data_ptr() + 1, meant.data_ptr() - 1
    for address in outside:
        for claimed in key, replace(key, number=99, address=address):
            with pytest.raises(TransportError, match="NOT_FOUND"):
                theirs[0]._connection.move(slab, claimed, address, writes=True)


@over("write")
async def test_a_write_that_comes_after_its_lane_has_closed_lands_nowhere(sides):
    sender, receiver = ends = await join(*sides)
    other = await join(*sides, 1)
    buffer, sent = blank(9000), pattern(9000)
    await move(ends, sent, buffer)
    key = sides[1]._agent.register(buffer)
    receiving = asyncio.create_task(receiver.receive(buffer.zero_()))
    await asyncio.sleep(0)
    with unaware(sender):
        receiver.abort("it gave up")
        assert registered(sides[1]) == []
        await try_late(sender, receiver, sent, key)
    assert not buffer.any()
    with pytest.raises(TransportError, match="it gave up"):
        await receiving
    await move(other, sent, buffer)


@pytest.mark.skipif("nixl-tcp" not in lanes.KINDS, reason="it is about TCP")
async def test_no_variable_lets_a_late_write_land(monkeypatch):
    monkeypatch.setenv("UCX_TCP_PUT_ENABLE", "y")
    async with transport_of("nixl-tcp") as publisher, transport_of("nixl-tcp") as subscriber:
        publisher.moves_cuda = subscriber.moves_cuda = True
        sender, receiver = ends = await join(publisher, subscriber)
        buffer, sent = blank(1 << 20), pattern(1 << 20)
        await move(ends, sent, buffer)
        key = subscriber._agent.register(buffer.zero_())
        with unaware(sender):
            receiver.abort("it gave up")
            await try_late(sender, receiver, sent, key)
    assert not buffer.any()
    assert os.environ["UCX_TCP_PUT_ENABLE"] == "y"


@over("sysv-write")
async def test_the_end_of_a_lane_spares_a_newcomer_whose_endpoint_has_its_old_address(sides):
    ours, theirs = (side._agent for side in sides)
    own = theirs._ucx.endpoints(theirs._name)

    def visitors():
        for _ in range(10):  # UCX takes a few rounds to free an endpoint.
            theirs._progress()
        return theirs._ucx.endpoints(theirs._name) - own

    _, receiver = await join(*sides)
    (address,) = visitors()
    theirs._fail(address)  # As UCX does when it finds the peer dead, which may be before we do.
    assert not visitors()
    key = theirs.register(sides[1]._probe)
    newcomer = agent.LaneEndpoint(ours, key)
    write = newcomer.move(pattern(9000), key, key.address, writes=True)
    while not write.is_done():
        theirs._progress()
        await asyncio.sleep(0)
    assert visitors() == {address}
    await receiver.close()
    assert visitors() == {address}
    newcomer.close()


@over("write")
async def test_a_sender_goes_on_through_the_end_of_another_that_had_the_same_keys(sides):
    leaving, staying = await join(*sides), await join(*sides, 1)
    busy, idle, sent = blank(9000), blank(9000), pattern(9000)
    for ends, buffer in itertools.product((leaving, staying), (busy, idle)):
        await move(ends, sent, buffer)
    receiving = asyncio.create_task(staying[1].receive(busy.zero_()))
    await asyncio.sleep(0)
    await leaving[1].close()
    await asyncio.gather(receiving, staying[0].send(sent), move(staying, sent, idle.zero_()))
    assert torch.equal(busy, sent)
    await move(staying, sent, busy.zero_())
    assert registered(sides[1]) == [9000, 9000]


@over("cma-read")
async def test_a_buffer_whose_transfer_never_ends_is_not_received_into_again(sides, monkeypatch):
    sender, receiver = await join(*sides)
    stuck = mock.Mock(is_done=lambda: False)
    monkeypatch.setattr(receiver._connection, "move", lambda *_, **__: stuck)
    monkeypatch.setattr("sparsesync.engine.transport.nixl.lanes.CLOSE_S", 0)
    pool = ReceivePool()
    buffer = await pool.take(torch.device("cpu"), 9000)
    calls = sender.send(pattern(100)), receiver.receive(buffer[16:116])
    moving = asyncio.gather(*calls, return_exceptions=True)
    while not receiver._started:
        await asyncio.sleep(0)
    await receiver.close()
    await moving
    pool.release(buffer)
    assert (await pool.take(buffer.device, 9000)).data_ptr() != buffer.data_ptr()


@over("sysv-read", "tcp-read")
async def test_abandoned_sends_keep_no_memory_and_a_late_read_is_not_served(sides):
    sender, receiver = await join(*sides)
    buffers = [pattern(9000, seed) for seed in range(40)]
    storages = [weakref.ref(buffer.untyped_storage()) for buffer in buffers]
    sends = asyncio.gather(*map(sender.send, buffers), return_exceptions=True)
    await asyncio.sleep(0)
    key, received = sides[0]._agent.register(buffers[0]), blank(9000)
    with unaware(receiver):
        sender.abort("it gave up")
        await try_late(receiver, sender, received, key)
    assert not received.any()
    assert all(isinstance(outcome, TransportError) for outcome in await sends)
    del buffers, sends
    await asyncio.sleep(0)
    gc.collect()
    assert not any(storage() for storage in storages)


def test_a_key_ends_with_any_lane_that_held_it_but_spares_the_write_of_another():
    revoked = []
    loans = Loans(revoked.append)
    idle, busy, owed, foreign = (Key(number, 0, 1, None, b"") for number in range(4))
    for key in idle, busy:
        loans.begin_write(key, b"gone")
        loans.end_write(key, b"gone")
    loans.begin_write(owed, b"gone")
    for key in busy, owed, foreign:
        loans.begin_write(key, b"other")
    loans.recall(b"gone")
    assert revoked == [idle, owed]
    for key in busy, owed, foreign:
        loans.end_write(key, b"other")
    assert revoked == [idle, owed, busy]


async def test_a_transfer_does_not_count_unless_the_lender_held_its_buffer(sides):
    sender, receiver = ends = await join(*sides)
    lender, mover = by_role(ends)
    send = lender._channel.send

    def give_up_instead_of_confirming(message):
        if isinstance(message, Intact):
            asyncio.get_running_loop().call_soon(lender.abort, "it gave up")
        else:
            send(message)

    lender._channel.send = give_up_instead_of_confirming
    calls = sender.send(pattern(9000)), receiver.receive(blank(9000))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert "at the other end, it gave up" in str(outcomes[ends.index(mover)])


async def test_gpu_memory_is_registered_with_every_nic_so_that_rails_can_meet():
    bindings = library.load().bindings
    create = bindings.nixlAgent.createBackend
    asked = []

    def spy(self, name, options):
        asked.extend(options["engine_config"].split(","))
        return create(self, name, options)

    with mock.patch.object(bindings.nixlAgent, "createBackend", spy):
        await agent.Agent({}).close()
    assert "MAX_HCA_PER_GPU=inf" in asked
    # UCX ignores, without a word, a setting that it does not know.
    (ucp,) = library.load().ucx.folder.glob("libucp-*")
    assert b"MAX_HCA_PER_GPU\0" in ucp.read_bytes()
