import asyncio
import contextlib
import os
import random
import resource
import signal
import socket
import struct
import sys
import time
import tracemalloc

import pytest

from sparsesync.control.core import messages, wire
from sparsesync.control.errors import FormatError, TransportError, UsageError
from sparsesync.control.net import channel as channels
from sparsesync.control.net import frames
from sparsesync.control.net.access import Access, read_only_token
from sparsesync.control.net.channel import dial, listen
from sparsesync.control.net.handshake import PROTOCOL, Challenge, Hello, Refused
from sparsesync.control.net.sockets import join_address, parse_address
from support.channels import (
    OPEN,
    Note,
    hang_up,
    on_both_loops,
    pair,
    raw_client,
    raw_server,
    serving,
)

SILENCE_S = 0.2


async def echo(channel):
    while True:
        channel.send(await channel.receive())


async def assert_echoes(listener):
    near = await dial(listener.address, OPEN, silence_s=60)
    near.send(Note(1))
    assert await near.receive() == Note(1)
    await hang_up(near)


@contextlib.asynccontextmanager
async def raw_peer(silence_s=60.0):
    """A channel, and at its other end a raw peer that has passed the handshake."""
    async with serving(silence_s=silence_s) as listener, raw_client(listener.port) as raw:
        raw.send(Hello(bytes(32), False, 60.0, PROTOCOL))
        assert isinstance(await raw.receive(), Challenge)
        yield await listener.arrivals.get(), raw


@pytest.mark.parametrize(("host", "port"), [("a.b", 0), ("::1", 65535), ("fe80::1%eth0", 7)])
def test_addresses(host, port):
    assert parse_address(join_address(host, port)) == (host, port)


@pytest.mark.parametrize(
    "text", ["", "a", ":1", "a:", "a:-1", "a:65536", "a:²", "::1:80", "tcp://a:1", "\x1b:1", None]
)
def test_bad_addresses(text):
    with pytest.raises(UsageError, match="host:port") as caught:
        parse_address(text)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("silence_s", [0, -1, float("nan"), float("inf")])
async def test_bad_timeouts(silence_s):
    with pytest.raises(UsageError, match="peer timeout"):
        await listen("127.0.0.1:0", OPEN, echo, silence_s=silence_s)


@on_both_loops
async def test_close_delivers_what_was_sent_and_then_names_the_peer():
    async with pair() as (far, near):
        assert near.local_host == parse_address(far.peer)[0] == "127.0.0.1"
        notes = [Note(i, bytes([i]) * size) for i, size in enumerate([0, 12 << 20, 1, 300_000])]
        for note in notes:
            far.send(note)
        far.close()
        far.send(Note(99))
        near.send(Note())  # unread input must not make the closing side reset the connection
        assert far.closed
        assert [await near.receive() for _ in notes] == notes
        for _ in range(2):
            with pytest.raises(TransportError, match=f"{near.peer}.*closed"):
                await near.receive()
        assert near.closed and far.bytes_sent > 12 << 20


@on_both_loops
async def test_a_cancelled_receive_loses_nothing():
    rng = random.Random(0)
    async with pair() as (far, near):
        for number in range(200):
            receiving = asyncio.create_task(near.receive())
            far.send(Note(number))
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(0)
            receiving.cancel()
            await asyncio.wait([receiving])
            note = await near.receive() if receiving.cancelled() else receiving.result()
            assert note == Note(number)


@on_both_loops
async def test_a_message_that_cannot_be_encoded_closes_the_channel():
    async with pair() as (far, _):
        far.send(Note(2**64))
        with pytest.raises(TransportError, match=r"Note\.number"):
            await far.receive()


@on_both_loops
async def test_a_peer_that_does_not_read_cannot_grow_our_memory(monkeypatch):
    monkeypatch.setattr(channels, "MAX_QUEUED_BYTES", 1 << 20)
    async with pair() as (far, near):
        for _ in range(1000):
            far.send(Note(0, bytes(100_000)))
            assert far.framed.queued_bytes <= (1 << 20) + 1024
            await asyncio.sleep(0)
        with pytest.raises(TransportError, match="unread"):
            await far.receive()
        assert near._inbox.size <= channels.READ_AHEAD_BYTES + 100_100


@on_both_loops
async def test_closing_is_bounded_when_the_peer_does_not_read(monkeypatch):
    monkeypatch.setattr(frames, "LINGER_S", 0.1)
    async with raw_peer() as (far, _):
        far.send(Note(0, bytes(32 << 20)))
        await hang_up(far)
        assert far.bytes_sent < 32 << 20


@on_both_loops
async def test_a_stated_length_allocates_nothing_and_has_a_limit():
    async with raw_peer() as (far, raw):
        tracemalloc.start()
        try:
            raw.writer.write(struct.pack("<Q", wire.MAX_MESSAGE_BYTES) + b"abc")
            raw.writer.write_eof()
            with pytest.raises(TransportError, match="closed"):
                await far.receive()
            assert tracemalloc.get_traced_memory()[1] < 2 << 20
        finally:
            tracemalloc.stop()
    async with raw_peer() as (far, raw):
        raw.send(Note(1))
        raw.writer.write(struct.pack("<Q", wire.MAX_MESSAGE_BYTES + 1))
        assert await far.receive() == Note(1)
        with pytest.raises(TransportError, match="over the limit"):
            await far.receive()


@on_both_loops
async def test_nothing_is_delivered_after_a_malformed_message():
    async with raw_peer() as (far, raw):
        raw.send(wire.encode(Note())[:-1])
        raw.send(Note(1))
        for _ in range(2):
            with pytest.raises(TransportError, match="malformed Note"):
                await far.receive()


@on_both_loops
async def test_garbage_before_the_handshake_harms_nobody():
    rng = random.Random(0)
    hello = wire.encode(Hello(bytes(32), False, 1.0, PROTOCOL))
    async with serving(handler=echo) as listener:
        for opening in (b"GET / HTTP/1.1\r\n\r\n", struct.pack("<Q", 513)):
            async with raw_client(listener.port) as raw:
                raw.writer.write(opening)
                await raw.expect_end()
        too_eager = hello[:-8] + struct.pack(">d", 1e-9)
        for frame in (
            too_eager,
            *(hello[: rng.randrange(3)] + rng.randbytes(9) for _ in range(40)),
        ):
            async with raw_client(listener.port) as raw:
                raw.send(frame)
                assert isinstance(await raw.receive(), Refused)
                await raw.expect_end()
        await assert_echoes(listener)


@on_both_loops
async def test_dial_failures(monkeypatch):
    async def from_the_future(raw):
        await raw.receive()
        raw.send(b"\x02" + wire.encode(Refused("too old"))[1:])

    async with raw_server(from_the_future) as address:
        with pytest.raises(FormatError, match=f"{address}.*version 2"):
            await dial(address, OPEN, silence_s=60)
    with socket.socket() as mute, monkeypatch.context() as patch:
        mute.bind(("127.0.0.1", 0))
        address = join_address(*mute.getsockname())
        with pytest.raises(TransportError, match=f"{address}.*refused"):
            await dial(address, OPEN, silence_s=60)
        mute.listen()
        patch.setattr(channels, "HANDSHAKE_S", 0.1)
        with pytest.raises(TransportError, match=f"{address}.*no answer"):
            await dial(address, OPEN, silence_s=60)


@on_both_loops
async def test_pending_handshakes_have_a_cap_and_a_deadline(monkeypatch):
    monkeypatch.setattr(channels, "MAX_PENDING", 4)
    async with serving(handler=echo) as listener, contextlib.AsyncExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(channels, "HANDSHAKE_S", 600.0)
            idle = [await stack.enter_async_context(raw_client(listener.port)) for _ in range(8)]
            await assert_echoes(listener)
            for raw in idle[:5]:
                await raw.expect_end()
            patch.setattr(channels, "HANDSHAKE_S", 0.1)
            async with raw_client(listener.port) as raw:
                await raw.expect_end()


async def test_read_only_connections_have_a_cap_that_leaves_room_for_a_publisher(monkeypatch):
    monkeypatch.setattr(channels, "MAX_CONNECTIONS", 2)
    writer, reader = Access.of("crowd"), Access.of(read_only_token("crowd"))
    async with serving(writer, echo) as listener, contextlib.AsyncExitStack() as stack:

        async def visit(access):
            near = await dial(listener.address, access, silence_s=60)
            stack.push_async_callback(hang_up, near)
            near.send(Note())
            return near, await near.receive()

        visits = [await visit(access) for access in (reader, reader, reader, writer)]
        refusal = messages.Refused("there are already 2 connections")
        assert [answer for _, answer in visits] == [Note(), Note(), refusal, Note()]
        await hang_up(visits[0][0])
        async with asyncio.timeout(60):
            while (await visit(reader))[1] != Note():
                await asyncio.sleep(0.01)


async def test_1024_subscribers_at_once_get_in_and_leave_no_descriptor():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    reader = Access.of(read_only_token("crowd"))
    before = len(os.listdir("/proc/self/fd"))
    async with serving(Access.of("crowd"), echo) as listener:

        async def visit(number):
            near = await dial(listener.address, reader, silence_s=60)
            near.send(Note(number))
            assert await near.receive() == Note(number)
            return near

        crowd = await asyncio.gather(*map(visit, range(1024)))
    await asyncio.gather(*map(hang_up, crowd))
    assert len(os.listdir("/proc/self/fd")) <= before


@on_both_loops
async def test_a_failing_handler_ends_only_its_channel(caplog):
    caplog.clear()
    failures = [UsageError("expected"), KeyError("a bug")]

    async def handler(channel):
        if failures:
            channel.send(Note(7))
            raise failures.pop()
        await echo(channel)

    async with serving(handler=handler) as listener:
        for _ in range(2):
            near = await dial(listener.address, OPEN, silence_s=60)
            assert await near.receive() == Note(7)
            with pytest.raises(TransportError):
                await near.receive()
        await assert_echoes(listener)
    assert "a bug" in caplog.text and "expected" not in caplog.text


@on_both_loops
async def test_closing_a_listener_ends_its_handlers_and_frees_its_port():
    async def handler(channel):
        try:
            await echo(channel)
        finally:
            channel.send(Note(-1))

    async with serving(handler=handler, address="localhost:0") as listener:
        with pytest.raises(TransportError, match="in use"):
            await listen(listener.address, OPEN, echo, silence_s=60)
        near = await dial(listener.address, OPEN, silence_s=60)
        await listener.close()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert await near.receive() == Note(-1)
    async with serving(handler=echo, address=listener.address) as again:
        await assert_echoes(again)


@pytest.mark.parametrize(("server_s", "client_s"), [(SILENCE_S, 60), (60, SILENCE_S)])
async def test_heartbeats_suit_the_less_patient_end(server_s, client_s):
    async with pair(server_silence_s=server_s, client_silence_s=client_s) as (far, near):
        await asyncio.sleep(3 * SILENCE_S)
        assert not far.closed and not near.closed
        assert near.bytes_sent < 400


@on_both_loops
async def test_a_silent_peer_is_dead():
    async with raw_peer(SILENCE_S) as (far, _):
        with pytest.raises(TransportError, match=f"{far.peer}.*silent for 0.2 s"):
            await far.receive()


@on_both_loops
async def test_our_own_stall_is_not_silence():
    async with pair(server_silence_s=SILENCE_S, client_silence_s=SILENCE_S) as (far, near):
        time.sleep(2 * SILENCE_S)
        await asyncio.sleep(SILENCE_S)
        assert not far.closed and not near.closed


@on_both_loops
async def test_our_own_back_pressure_is_not_silence():
    async with pair(server_silence_s=SILENCE_S, client_silence_s=SILENCE_S) as (far, near):
        for number in range(3000):
            far.send(Note(number, bytes(4000)))
        await asyncio.sleep(2.5 * SILENCE_S)
        assert far.framed.queued_bytes
        assert [(await near.receive()).number for _ in range(3000)] == list(range(3000))


IMPATIENT_CHILD = """
import asyncio, sys
from sparsesync.control.net.access import Access
from sparsesync.control.net.channel import dial

async def main():
    channel = await dial(sys.argv[1], Access(None, None, False), silence_s=1.0)
    for _ in range(3):
        channel.send(await channel.receive())

asyncio.run(main())
"""


@pytest.mark.parametrize("server_s", [60, 1.0])
async def test_a_stopped_process_is_caught_but_blames_nobody(server_s):
    async with serving(silence_s=server_s) as listener:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", IMPATIENT_CHILD, listener.address
        )
        try:
            far = await listener.arrivals.get()
            far.send(Refused("any message"))
            await far.receive()
            child.send_signal(signal.SIGSTOP)
            if server_s < 60:
                with pytest.raises(TransportError, match="silent"):
                    await far.receive()
            else:
                await asyncio.sleep(1.6)
                child.send_signal(signal.SIGCONT)
                await asyncio.sleep(0.3)
                far.send(Refused("again"))
                assert await far.receive() == Refused("again")
        finally:
            child.kill()
            await child.wait()


@on_both_loops
async def test_a_listener_outlives_a_shortage_of_descriptors(caplog):
    caplog.clear()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with serving(handler=echo) as listener:
        with socket.create_connection(("127.0.0.1", listener.port)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                await asyncio.sleep(0.15)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        await assert_echoes(listener)
    assert caplog.text.count("cannot accept") == 1
