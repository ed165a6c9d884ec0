"""One suite for every transport: the promises of `Lane` and `Transport`."""

import asyncio
import ctypes
import gc
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import uvloop

from sparsesync.control.errors import TransportError, UsageError
from sparsesync.engine.transport import tickets
from support import lanes
from support.lanes import HOST, LARGE, blank, child, hear, join, pattern, ticket, transport_of

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(params=lanes.KINDS)
def kind(request):
    return request.param


@pytest.fixture
async def publisher(kind):
    async with transport_of(kind) as transport:
        yield transport


@pytest.fixture
async def subscriber(kind):
    async with transport_of(kind) as transport:
        yield transport


@pytest.fixture
async def ends(publisher, subscriber):
    return await join(publisher, subscriber)


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(tickets, "TICKET_GRACE_S", 0.1)


async def started(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0.02)
    return task


async def carries(sender, receiver, size=100_000):
    buffer = blank(size)
    await asyncio.gather(sender.send(pattern(size)), receiver.receive(buffer))
    return torch.equal(buffer, pattern(size))


async def test_the_route_is_the_path_really_taken(kind, ends):
    name, path = kind.split("-")[0], kind.partition("-")[2].removeprefix("polled-")
    details = {"": [""], "tcp": ["tcp/lo"], "rdma": ["rc_verbs/rxe0:1"]}
    for lane in ends:
        assert lane.route.transport == name
        assert lane.route.detail in details.get(path, ["sysv", "posix", "cma"])
        assert (lane.route.rdma, lane.route.gpudirect) == (path == "rdma", False)


@pytest.mark.parametrize("receives_first", [True, False])
async def test_buffers_in_flight_match_in_order(ends, receives_first):
    sender, receiver = ends
    sizes = [3 << 20, 1, 8191, 8192, 8193, 1, 1, (1 << 20) + 1, 92, 93, 70_000, 70_000] * 2
    sent = [pattern(size, seed) for seed, size in enumerate(sizes)]
    received = [blank(size) for size in sizes]

    def sends():
        return asyncio.gather(*map(sender.send, sent))

    def receives():
        return asyncio.gather(*map(receiver.receive, received))

    early = receives() if receives_first else sends()
    await asyncio.sleep(0.02)
    await asyncio.gather(early, sends() if receives_first else receives())
    assert all(map(torch.equal, sent, received))
    assert sender.copied_bytes == receiver.copied_bytes == 0


async def test_many_lanes_keep_to_their_own_data(publisher, subscriber):
    pairs = await asyncio.gather(*(join(publisher, subscriber, number) for number in range(32)))
    for size in (64, 50_000):
        received = [blank(size) for _ in pairs]
        receives = [lane.receive(buffer) for (_, lane), buffer in zip(pairs, received, strict=True)]
        sends = [lane.send(pattern(size, seed)) for seed, (lane, _) in enumerate(pairs)]
        await asyncio.gather(*receives, *reversed(sends))
        assert all(torch.equal(got, pattern(size, seed)) for seed, got in enumerate(received))


async def test_a_view_is_filled_and_its_neighbours_are_not(ends):
    sender, receiver = ends
    pool = blank(30_000)
    await asyncio.gather(sender.send(pattern(30_000)[7:20_007]), receiver.receive(pool[3:20_003]))
    assert torch.equal(pool[3:20_003], pattern(30_000)[7:20_007])
    assert not pool[:3].any() and not pool[20_003:].any()


@pytest.mark.parametrize("buffer", [blank(8)[::2], blank(0), torch.zeros(4)])
async def test_a_buffer_that_is_not_plain_bytes_is_refused(ends, buffer):
    with pytest.raises(UsageError, match="contiguous, non-empty uint8"):
        await ends[0].send(buffer)


@pytest.mark.parametrize(("sent", "expected"), [(10, 20), (50_000, 20_000)])
async def test_unequal_lengths_fail_and_write_nothing(ends, sent, expected):
    sender, receiver = ends
    buffer = blank(expected)
    sending = asyncio.create_task(sender.send(pattern(sent)))
    with pytest.raises(TransportError, match="buffer of"):
        await receiver.receive(buffer)
    await asyncio.gather(sending, return_exceptions=True)
    assert not buffer.any()


async def test_connect_may_come_before_accept(publisher, subscriber):
    connecting = await started(subscriber.connect(HOST, await publisher.listen(), ticket()))
    await asyncio.sleep(0.1)
    assert not connecting.done()
    assert await carries(await publisher.accept(ticket()), await connecting)


async def test_only_the_ticket_admits_and_only_once(publisher, subscriber, short_grace):
    port = await publisher.listen()
    accepting = await started(publisher.accept(ticket(1)))
    with pytest.raises(TransportError, match="ticket"):
        await subscriber.connect(HOST, port, ticket(2))
    assert not accepting.done()
    receiver = await subscriber.connect(HOST, port, ticket(1))
    with pytest.raises(TransportError, match="ticket"):
        await subscriber.connect(HOST, port, ticket(1))
    assert await carries(await accepting, receiver)


async def test_a_cancelled_accept_voids_its_ticket(publisher, subscriber, short_grace):
    port = await publisher.listen()
    (await started(publisher.accept(ticket()))).cancel()
    with pytest.raises(TransportError, match="ticket"):
        await subscriber.connect(HOST, port, ticket())


async def test_a_closed_port_is_named(kind, subscriber):
    async with transport_of(kind) as gone:
        port = await gone.listen()
    with pytest.raises(TransportError, match=f"{HOST}:{port}"):
        await subscriber.connect(HOST, port, ticket())


async def test_a_cancelled_receive_closes_the_lane_and_frees_its_buffer(ends):
    sender, receiver = ends
    buffer = blank(LARGE)
    receiving = await started(receiver.receive(buffer))
    receiving.cancel()
    await asyncio.wait([receiving])
    assert receiving.cancelled()
    with pytest.raises(TransportError):
        await sender.send(torch.ones(LARGE, dtype=torch.uint8))
    with pytest.raises(TransportError):
        await receiver.receive(blank(1))
    assert not buffer.any()
    alive = weakref.ref(buffer)
    del buffer, receiving
    gc.collect()
    assert alive() is None


async def test_a_cancelled_send_closes_the_lane(ends):
    sender, receiver = ends
    sending = await started(sender.send(blank(LARGE)))
    sending.cancel()
    await asyncio.wait([sending])
    assert sending.cancelled()
    with pytest.raises(TransportError):
        await receiver.receive(blank(LARGE))


@pytest.fixture
def scribbled_frees():
    """glibc overwrites what is freed, so that a later use of it crashes, and not only by chance."""
    mallopt, m_perturb = ctypes.CDLL(None).mallopt, -6
    mallopt(m_perturb, 0xA5)
    yield
    mallopt(m_perturb, 0)


@pytest.mark.usefixtures("scribbled_frees")
async def test_both_ends_can_give_up_in_the_middle_of_a_transfer(publisher, subscriber):
    source = torch.ones(LARGE, dtype=torch.uint8)
    for number in range(6):
        sender, receiver = await join(publisher, subscriber, number)
        buffer = blank(LARGE)
        calls = [asyncio.create_task(c) for c in (receiver.receive(buffer), sender.send(source))]
        async with asyncio.timeout(60):
            while not buffer[0]:
                await asyncio.sleep(0)
        for call in calls[:: (-1) ** number]:
            call.cancel()
        await asyncio.wait(calls)
        await asyncio.gather(sender.close(), receiver.close())
    assert await carries(*await join(publisher, subscriber, 6))


async def test_close_fails_what_is_in_flight_and_spares_other_lanes(publisher, subscriber, ends):
    other = await join(publisher, subscriber, 1)
    receives = [await started(ends[1].receive(blank(size))) for size in (1, 100_000)]
    await ends[1].close()
    await ends[1].close()
    for outcome in await asyncio.gather(*receives, return_exceptions=True):
        assert isinstance(outcome, TransportError)
    assert await carries(*other)


async def test_sends_that_returned_outlive_the_senders_close(ends):
    sender, receiver = ends

    async def send_and_close():
        for seed in range(3):
            await sender.send(pattern(500, seed))
        await sender.close()

    closing = await started(send_and_close())
    for seed in range(3):
        await receiver.receive(buffer := blank(500))
        assert torch.equal(buffer, pattern(500, seed))
    with pytest.raises(TransportError):
        await receiver.receive(blank(500))
    await closing


async def test_closing_a_transport_ends_everything_on_it(publisher, ends):
    waits = [await started(publisher.accept(ticket(1))), await started(ends[1].receive(blank(9)))]
    await publisher.close()
    await publisher.close()
    for call in (*waits, ends[0].send(blank(1)), publisher.listen(), publisher.accept(ticket(2))):
        with pytest.raises(TransportError):
            await call


async def test_a_killed_sender_fails_the_receive(kind, subscriber):
    with child(lanes.send_when_told, kind) as (process, pipe):
        lane = await subscriber.connect(HOST, await hear(pipe), ticket())
        pipe.send(1 << 20)
        await lane.receive(buffer := blank(1 << 20))
        assert torch.equal(buffer, pattern(1 << 20))
        receiving = await started(lane.receive(buffer))
        process.kill()
        with pytest.raises(TransportError):
            await receiving
        await lane.close()


async def test_a_killed_receiver_fails_the_send(kind, publisher):
    with child(lanes.receive_when_told, kind, await publisher.listen()) as (process, pipe):
        lane = await publisher.accept(ticket())
        pipe.send(1 << 20)
        await lane.send(pattern(1 << 20))
        assert await hear(pipe)
        sending = await started(lane.send(blank(LARGE)))
        process.kill()
        with pytest.raises(TransportError):
            await sending
        await lane.close()


async def test_a_stopped_receiver_holds_up_neither_close_nor_others(
    kind, publisher, subscriber, monkeypatch
):
    monkeypatch.setattr("sparsesync.engine.transport.ucx.lane.LINGER_SECONDS", 0.1)
    with child(lanes.receive_when_told, kind, await publisher.listen()) as (process, _):
        lane = await publisher.accept(ticket())
        os.kill(process.pid, signal.SIGSTOP)
        sending = await started(lane.send(blank(LARGE)))
        assert await carries(*await join(publisher, subscriber, 1))
        assert not sending.done()
        await lane.close()
        with pytest.raises(TransportError):
            await sending


async def test_nothing_is_written_after_a_close_in_mid_transfer(kind, subscriber):
    with child(lanes.send_when_told, kind) as (process, pipe):
        lane = await subscriber.connect(HOST, await hear(pipe), ticket())
        # A read by the NIC or the kernel needs nothing of the sender, and may get to its end.
        needs_sender = not lane.route.rdma and lane.route.detail != "cma"
        for _ in range(50):
            buffer = blank(LARGE)
            receiving = asyncio.create_task(lane.receive(buffer))
            pipe.send(LARGE)
            while not buffer[:64].any():
                await asyncio.sleep(0)
            os.kill(process.pid, signal.SIGSTOP)
            if not needs_sender or not buffer[LARGE // 2 :].any():
                break
            os.kill(process.pid, signal.SIGCONT)  # Most of it came in one turn of the loop.
            await receiving
        await lane.close()
        (outcome,) = await asyncio.gather(receiving, return_exceptions=True)
        if needs_sender:
            assert isinstance(outcome, TransportError) and not buffer[-64:].any()
        assert isinstance(outcome, TransportError) or torch.equal(buffer, pattern(LARGE))
        buffer.zero_()
        # Its send fails, or over shared memory may just return: no send proves a delivery.
        pipe.send(0)
        os.kill(process.pid, signal.SIGCONT)
        await asyncio.to_thread(process.join, 60)
        assert process.exitcode in (0, 1)
        assert not buffer.any()


async def test_lanes_leak_no_descriptors(publisher, subscriber):
    async def cycle(number):
        ends = await join(publisher, subscriber, number)
        assert await carries(*ends)
        for lane in ends[:: 1 if number % 2 else -1]:
            await lane.close()

    await cycle(0)
    await asyncio.sleep(0.2)
    before = lanes.descriptors()
    for number in range(1, 21):
        await cycle(number)
    for _ in range(1200):  # Sockets close in the background.
        if lanes.descriptors() <= before:
            break
        await asyncio.sleep(0.05)
    assert lanes.descriptors() <= before


def test_transports_on_several_threads_leak_no_descriptors(kind):
    kept = []  # Neither a closed object nor an old traceback may keep a descriptor open.

    async def cycles(count):
        for _ in range(count):
            async with transport_of(kind) as publisher, transport_of(kind) as subscriber:
                ends = await join(publisher, subscriber)
                assert await carries(*ends)
                receiving = asyncio.create_task(ends[1].receive(blank(1)))
            kept.append((publisher, ends, await asyncio.gather(receiving, return_exceptions=True)))

    uvloop.run(cycles(1))
    before = lanes.descriptors()
    # Threads would race to set the variables that keep UCX to TCP.
    threads = 1 if kind.endswith(("-tcp", "-polled")) else 3
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda count: uvloop.run(cycles(count)), [3] * threads))
    assert lanes.descriptors() <= before
