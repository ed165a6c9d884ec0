"""Stops UCX waiting to write on an endpoint's TCP sockets, before the endpoint is dropped.

UCX keeps a dropped endpoint's socket until the peer says goodbye on it, and then frees it in the
handler for reading. If the same event says that it can be written, the handler for writing runs
next, on freed memory, and the process crashes (`uct_tcp_iface_handle_events`, 1.21 and 1.23).

So epoll is told to leave that event out. Nothing more needs to be sent, since the peer hears of the
lane's end on its own connection. Shutting the socket would not do: it may carry another lane's
replies, and a NIXL peer aborts if it cannot acknowledge a write.

UCX does not name an endpoint's sockets. But it gives epoll a pointer with each, which Linux shows,
and an endpoint starts with the pointers of its lanes.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import select
import struct
from collections.abc import Iterator
from pathlib import Path

_ENDPOINT_HEAD = ctypes.c_uint64 * 8  # No `ucp_ep_t` is smaller.
_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")  # struct epoll_event
_EPOLL_CTL_MOD = 3
_WATCHED = re.compile(r"^tfd: *(\d+) events: *(\w+) data: *(\w+)", re.MULTILINE)


class BusySockets:
    """Of a worker that has just been made. Use it on the worker's own thread."""

    def __init__(self) -> None:
        # The worker's are among these, and only they can hold the pointers of its lanes.
        self._event_sets = list(_event_sets())
        self._control = ctypes.CDLL(None).epoll_ctl

    def stop_writing(self, endpoint: int) -> None:
        """`endpoint` is the address of a `ucp_ep_t` that has not been freed."""
        lanes = set(_ENDPOINT_HEAD.from_address(endpoint)[2:]) - {0}
        for event_set in self._event_sets:
            for descriptor, events, pointer in _watched(event_set):
                # Event loops give epoll the descriptor itself in place of a pointer.
                is_ours = pointer in lanes and pointer & 0xFFFFFFFF != descriptor
                if is_ours and events & select.EPOLLOUT:
                    event = _EVENT.pack(events & ~select.EPOLLOUT, pointer)
                    self._control(event_set, _EPOLL_CTL_MOD, descriptor, event)


def _event_sets() -> Iterator[int]:
    """The process's epoll descriptors."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}") == "anon_inode:[eventpoll]":
                yield int(name)


def _watched(event_set: int) -> Iterator[tuple[int, int, int]]:
    with contextlib.suppress(OSError):  # It was somebody else's, and has been closed.
        text = Path(f"/proc/self/fdinfo/{event_set}").read_text()
        for descriptor, events, pointer in _WATCHED.findall(text):
            yield int(descriptor), int(events, 16), int(pointer, 16)
