"""Drops the connections to UCX's own TCP ports that never speak, which UCX would keep for ever."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

CHECK_S = 5.0
SILENCE_S = 10.0
MOST_SILENT = 128

_MAGIC_BYTES = 8  # A peer sends its request right behind these.
_TCP_INFO = struct.Struct("B51xI72xQ")  # state, ms since data last came, bytes received
_ESTABLISHED, _LISTENING = 1, 10

HostAndPort = tuple[str, int]


class _Socket(NamedTuple):
    descriptor: int
    place: HostAndPort
    state: int
    quiet_ms: int
    received: int


def listening() -> set[HostAndPort]:
    """Where this process accepts connections."""
    return {found.place for found in _sockets() if found.state == _LISTENING}


class PortGuard:
    """Guards the ports that a worker opened: those that are new, and in the worker's address.

    It runs on the worker's own thread, so UCX cannot close a descriptor while it is looked at.
    """

    def __init__(self, before: set[HostAndPort], address: bytes) -> None:
        self.places = {p for p in listening() - before if p[1].to_bytes(2, "big") in address}
        self._timer = asyncio.get_running_loop().call_later(CHECK_S, self._check)

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        if not self.places:
            return
        self._timer = asyncio.get_running_loop().call_later(CHECK_S, self._check)
        silent = [
            (found.quiet_ms, found.descriptor)
            for found in _sockets()
            if found.place in self.places
            and found.state == _ESTABLISHED
            and found.received <= _MAGIC_BYTES
        ]
        for index, (quiet_ms, descriptor) in enumerate(sorted(silent)):
            if index >= MOST_SILENT or quiet_ms >= SILENCE_S * 1000:
                with contextlib.suppress(OSError), _borrowed(descriptor) as sock:
                    sock.shutdown(socket.SHUT_RDWR)  # UCX sees the end, and closes it.


def _sockets() -> list[_Socket]:
    """The process's TCP sockets. Any other descriptor refuses one of the questions."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError, struct.error), _borrowed(descriptor) as sock:
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            found.append(_Socket(descriptor, sock.getsockname()[:2], *_TCP_INFO.unpack(info)))
    return found


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    # With SOCK_NONBLOCK, Python leaves the descriptor's flags alone whatever the default timeout.
    sock = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
    try:
        yield sock
    finally:
        sock.detach()
