"""Addresses, and non-blocking sockets up to the point where they can carry frames."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Callable
from typing import Any, TypeVar

from sparsesync.control.errors import TransportError, UsageError, printable
from sparsesync.control.net.host import (
    PORTS_VARIABLE,
    allowed_ports,
    chosen_interface,
    interfaces,
)

BACKLOG = 4096
WILDCARDS = ("0.0.0.0", "::")

T = TypeVar("T")


def parse_address(address: str) -> tuple[str, int]:
    """Split "host:port" or "[IPv6]:port"."""
    host, _, port = str(address).rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    host_fits = host.isprintable() and set(host).isdisjoint("[]/@ " if bracketed else "[]/@ :")
    port_fits = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16
    if not (host and host_fits and port_fits):
        raise UsageError(
            f"'{printable(str(address), 100)}' is not an address like host:port or [::1]:port"
        )
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def beside(address: str) -> str:
    """Where a group's other ranks listen: on any port, and on hosts that may lack this address."""
    host, _ = parse_address(address)
    if host in ("localhost", "::1") or host.startswith("127."):
        return join_address(host, 0)
    # A name may stand for an IPv6 address, and "::" takes IPv4 connections too.
    is_ipv4 = host.replace(".", "").isdigit()
    return "0.0.0.0:0" if is_ipv4 or not socket.has_dualstack_ipv6() else "[::]:0"


async def resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    """Socket addresses, IPv4 first, so that both sides of "localhost" pick the same one."""
    try:
        try:
            found = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
            )
        except socket.gaierror:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise TransportError(f"cannot resolve {join_address(host, port)}: {error}") from None
    return sorted(((entry[0], entry[4]) for entry in found), key=lambda e: e[0] != socket.AF_INET)


def confine(family: socket.AddressFamily, where: Any) -> tuple[socket.AddressFamily, Any]:
    """A wildcard stands for the chosen interface's address, if the user has chosen one."""
    interface = chosen_interface()
    if interface is None or where[0] not in WILDCARDS:
        return family, where
    addresses = interfaces()[interface]
    alike = [address for address in addresses if (":" in address) == (":" in where[0])]
    host = (alike or addresses)[0]
    return socket.AF_INET6 if ":" in host else socket.AF_INET, (host, where[1])


def bind(family: socket.AddressFamily, where: Any) -> socket.socket:
    """A listening socket."""
    return at_allowed_port(where, lambda place: _bind(family, place))


def at_allowed_port(where: Any, take: Callable[[Any], T], *, highest: bool = False) -> T:
    """Call `take` to bind `where`, in which port 0 is any that the cluster's rules allow."""
    ports = None if where[1] else allowed_ports()
    if ports is None:
        return take(where)
    for port in reversed(ports) if highest else ports:
        try:
            return take((where[0], port, *where[2:]))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(
        errno.EADDRINUSE, f"every port in {PORTS_VARIABLE}={ports[0]}-{ports[-1]} is in use"
    )


def _bind(family: socket.AddressFamily, where: Any) -> socket.socket:
    """With SO_REUSEADDR, so that a restart gets its port back at once."""
    sock = socket.create_server(
        where, family=family, backlog=BACKLOG, dualstack_ipv6=where[0] == "::"
    )
    sock.setblocking(False)
    return sock


def prepare(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def connect(host: str, port: int) -> socket.socket:
    failures = []
    for family, where in await resolve(host, port):
        try:
            return await _connect(family, where)
        except OSError as error:
            failures.append(error)
    raise failures[0]


async def _connect(family: socket.AddressFamily, where: Any) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        prepare(sock)
        try:
            sock.connect(where)
        except BlockingIOError:
            await _ready(sock, writing=True)
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code)) from None
        # Retrying a local port that nobody holds can end in a socket connected to itself.
        if sock.getsockname() == sock.getpeername():
            raise ConnectionRefusedError("nothing listens there")
    except BaseException:
        sock.close()
        raise
    return sock


async def secure(
    sock: socket.socket, context: ssl.SSLContext, server_name: str | None = None
) -> ssl.SSLSocket:
    """Run the TLS handshake, as the client if there is a name to check. Takes over the socket."""
    with sock:
        secured = context.wrap_socket(
            sock,
            server_side=server_name is None,
            server_hostname=server_name,
            do_handshake_on_connect=False,
        )
    try:
        while True:
            try:
                secured.do_handshake()
                return secured
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
                await _ready(secured, writing=isinstance(wish, ssl.SSLWantWriteError))
    except BaseException:
        secured.close()
        raise


def session_binding(sock: socket.socket) -> bytes:
    """Bytes that only the two ends of this very TLS session share: its client's Finished MAC."""
    if not isinstance(sock, ssl.SSLSocket):
        return b""
    binding = sock.get_channel_binding("tls-unique")
    if not binding:
        raise TransportError("the TLS library gives no channel binding")
    return binding


async def _ready(sock: socket.socket, *, writing: bool) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    descriptor = sock.fileno()
    (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)
