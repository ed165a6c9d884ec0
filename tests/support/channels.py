"""Listeners, raw peers and certificates for the tests of the control plane's shell."""

import asyncio
import contextlib
import datetime
import functools
import ipaddress
import struct

import pytest
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sparsesync.control.core import wire
from sparsesync.control.net.access import TLS, Access
from sparsesync.control.net.channel import dial, listen

OPEN = Access(None, None, False)
PATIENT_S = 60.0


@wire.message(255)
class Note:
    number: int = 0
    body: bytes = b""


def on_both_loops(test):
    """Run a coroutine test on asyncio's own loop, and on uvloop."""

    @functools.wraps(test)
    def run(**arguments):
        async def bounded():
            problems = []
            asyncio.get_running_loop().set_exception_handler(lambda _, c: problems.append(c))
            async with asyncio.timeout(PATIENT_S):
                await test(**arguments)
            assert not problems

        for runner in (asyncio.run, uvloop.run):
            runner(bounded())

    return run


@contextlib.asynccontextmanager
async def serving(access=OPEN, handler=None, silence_s=PATIENT_S, address="127.0.0.1:0"):
    """A listener. With no handler, its channels stay open and appear in `listener.arrivals`."""
    arrivals = asyncio.Queue()

    async def keep(channel):
        arrivals.put_nowait(channel)
        await asyncio.Event().wait()

    listener = await listen(address, access, handler or keep, silence_s=silence_s)
    listener.arrivals = arrivals
    try:
        yield listener
    finally:
        await listener.close()


@contextlib.asynccontextmanager
async def pair(server=OPEN, client=OPEN, server_silence_s=PATIENT_S, client_silence_s=PATIENT_S):
    """The listening end and the dialling end of one connection."""
    async with serving(server, silence_s=server_silence_s) as listener:
        near = await dial(listener.address, client, silence_s=client_silence_s)
        try:
            yield await listener.arrivals.get(), near
        finally:
            await hang_up(near)


async def hang_up(channel):
    channel.close()
    await channel.wait_closed()


class Raw:
    """A peer that writes whatever a test tells it to."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def send(self, message):
        data = message if isinstance(message, bytes) else wire.encode(message)
        self.writer.write(struct.pack("<Q", len(data)) + data)

    async def receive(self):
        length = 0
        while not length:
            (length,) = struct.unpack("<Q", await self.reader.readexactly(8))
        return wire.decode(await self.reader.readexactly(length))

    async def expect_end(self):
        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await self.receive()


@contextlib.asynccontextmanager
async def raw_client(port, **options):
    raw = Raw(*await asyncio.open_connection("127.0.0.1", port, **options))
    try:
        yield raw
    finally:
        raw.writer.transport.abort()


@contextlib.asynccontextmanager
async def raw_server(script, **options):
    """Yields the address of a server that runs `script(raw)` for each connection."""
    tasks = []

    async def run(reader, writer):
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                await script(Raw(reader, writer))
                await reader.read()
        finally:
            writer.transport.abort()

    def start(reader, writer):
        tasks.append(asyncio.create_task(run(reader, writer)))

    server = await asyncio.start_server(start, "127.0.0.1", 0, **options)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        await asyncio.gather(*tasks)


def make_tls(folder, name="publisher.test"):
    """Settings for both sides, around a new self-signed certificate for `name` and 127.0.0.1."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    names = [x509.DNSName(name), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    tls = TLS(folder / f"{name}.crt", folder / f"{name}.key", ca=folder / f"{name}.crt")
    tls.certificate.write_bytes(certificate.public_bytes(pem))
    tls.key.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return tls
