"""Frames and heartbeats on one socket, for control channels and TCP lanes alike.

A frame is a 64-bit little-endian length and that many bytes. An empty frame is a heartbeat.

The socket is driven from the loop's readiness callbacks, not through an asyncio transport.
Those copy what they cannot send at once, or hold on to it after an abort, depending on the loop.
Here the kernel touches a caller's memory only inside a system call made on the loop's thread, so
nothing is copied, and a buffer is free the moment that it leaves the queue.

Silence is counted in ticks of our own timer, never read off the clock. However long this process
stalls, that is one tick, and the socket is read before the next.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import ssl
import struct
import sys
from collections import deque
from collections.abc import Callable
from typing import Protocol

from sparsesync.control.errors import Error, TransportError

LINGER_S = 2.0
MIN_SILENCE_S = 0.02

_LENGTH = struct.Struct("<Q")
_TICKS_PER_SILENCE = 4
_ENTRY_BYTES = 256  # what Python spends on an entry of the queue, so that tiny frames count too
# One busy socket gives way to the rest of the loop after this many bytes, or calls.
_TURN_BYTES = 4 << 20
_TURN_CALLS = 128
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Sink(Protocol):
    """Where a `FramedSocket` puts the frames that arrive."""

    def space(self, length: int, offset: int) -> memoryview | None:
        """Room for the frame's next bytes. None pauses until `resume`; an Error ends the socket."""

    def filled(self, count: int, complete: bool) -> None: ...

    def ended(self, cause: Error) -> None:
        """Called once. The socket has let go of every buffer but those that it is flushing."""


class FramedSocket:
    def __init__(self, sock: socket.socket, sink: Sink) -> None:
        self.sink = sink
        self.cause: Error | None = None  # why it ended
        self.bytes_sent = 0
        self.queued_bytes = 0
        self.encrypted = isinstance(sock, ssl.SSLSocket)
        self.released = asyncio.Event()  # set once the socket is closed

        self._loop = asyncio.get_running_loop()
        self._sock = sock
        self._descriptor = sock.fileno()
        self._header = memoryview(bytearray(_LENGTH.size))
        self._length = 0  # of the frame being read; 0 while its header is
        self._offset = 0
        self._reading = False
        self._read_is_due = False
        self._queue: deque[tuple[memoryview, Callable[[], None] | None]] = deque()
        self._blocked = False
        self._writable = True
        self._timer: asyncio.TimerHandle | None = None
        self._silence_s = self._tick_s = 0.0
        self._quiet_ticks = 0
        self.resume()

    @property
    def round_trip_s(self) -> float:
        """The kernel's estimate; 0 where it has none."""
        try:
            info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104)
        except OSError:
            return 0.0
        return int.from_bytes(info[68:72], sys.byteorder) * 1e-6  # tcpi_rtt

    def start_heartbeats(self, silence_s: float, peer_silence_s: float) -> None:
        if self.cause is None:
            self._silence_s = silence_s
            self._tick_s = min(silence_s, peer_silence_s) / _TICKS_PER_SILENCE
            self._timer = self._loop.call_later(self._tick_s, self._tick)

    def write(self, payload: memoryview, sent: Callable[[], None] | None = None) -> None:
        """Queue a frame. `sent` is called once the kernel has all of it; never, if it is lost."""
        if self.cause is not None or not self._writable:
            return
        self._queue.append((memoryview(_LENGTH.pack(len(payload))), None))
        self.queued_bytes += _LENGTH.size + _ENTRY_BYTES
        if len(payload):
            self._queue.append((payload, sent))
            self.queued_bytes += len(payload) + _ENTRY_BYTES
        if not self._blocked:
            self._flush()

    def resume(self) -> None:
        if not self._reading and not self.released.is_set():
            self._reading = True
            self._loop.add_reader(self._descriptor, self._read)
            self._read_soon()

    def close(self, cause: Error) -> None:
        """End now for the sink, but give the peer a bounded time to take what was written.

        Closing a socket with unread input resets it and drops its unsent output. So this flushes,
        shuts down its own half, and discards input until the peer has closed too.
        """
        if self.cause is not None:
            return
        self.cause = cause
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(LINGER_S, self.abort, cause)
        self.sink.ended(cause)
        self.resume()
        self._flush()

    def abort(self, cause: Error) -> None:
        if self.released.is_set():
            return
        self.released.set()
        if self._timer is not None:
            self._timer.cancel()
        self._reading = False
        self._loop.remove_reader(self._descriptor)
        self._stop_writing()
        self._sock.close()
        if self.cause is None:
            self.cause = cause
            self.sink.ended(cause)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(self._tick_s, self._tick)
        # While we are not reading, the peer cannot be heard, and that is not its fault.
        self._quiet_ticks = self._quiet_ticks + 1 if self._reading else 0
        if (self._quiet_ticks - 1) * self._tick_s >= self._silence_s:
            self.abort(TransportError(f"it was silent for {self._silence_s:g} s"))
        elif not self._queue:
            self.write(memoryview(b""))

    def _read(self) -> None:
        budget = _TURN_BYTES
        for _ in range(_TURN_CALLS):
            if not self._reading:
                return
            try:
                budget -= self._read_once()
            except _WOULD_BLOCK:
                return
            except Error as error:
                self.abort(error)
            except OSError as error:
                self.abort(TransportError(error.strerror or str(error)))
            if budget <= 0:
                break
        self._read_soon()

    def _read_soon(self) -> None:
        """Read without waiting for the socket: TLS may hold bytes that it no longer shows."""

        def read() -> None:
            self._read_is_due = False
            self._read()

        if not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(read)

    def _read_once(self) -> int:
        if self.cause is not None:
            return self._receive(memoryview(bytearray(1 << 16)))
        if not self._length:
            count = self._receive(self._header[self._offset :])
            self._offset += count
            if self._offset == _LENGTH.size:
                (self._length,), self._offset = _LENGTH.unpack(self._header), 0
            return count
        space = self.sink.space(self._length, self._offset)
        if space is None:
            self._reading = False
            self._loop.remove_reader(self._descriptor)
            return 0
        count = self._receive(space[: self._length - self._offset])
        self._offset += count
        if complete := self._offset == self._length:
            self._length = self._offset = 0
        self.sink.filled(count, complete)
        return count

    def _receive(self, space: memoryview) -> int:
        count = self._sock.recv_into(space, min(len(space), _TURN_BYTES))
        if not count:
            raise TransportError("it closed the connection")
        self._quiet_ticks = 0
        return count

    def _flush(self) -> None:
        limit = self.bytes_sent + _TURN_BYTES
        try:
            while self._queue and self.bytes_sent < limit:
                if self.encrypted:
                    self._advance(self._sock.send(self._queue[0][0][:_TURN_BYTES]))
                else:
                    views = [view for view, _ in itertools.islice(self._queue, 64)]
                    self._advance(self._sock.sendmsg(views))
        except _WOULD_BLOCK:
            pass
        except OSError:
            self._stop_writing()  # reading finds the end too, after all that had arrived
        if self._queue:
            if not self._blocked:
                self._blocked = True
                self._loop.add_writer(self._descriptor, self._flush)
        elif self.cause is not None:
            self._stop_writing()
        elif self._blocked:
            self._blocked = False
            self._loop.remove_writer(self._descriptor)

    def _advance(self, count: int) -> None:
        self.bytes_sent += count
        self.queued_bytes -= count
        while count:
            view, sent = self._queue.popleft()
            if count < len(view):
                self._queue.appendleft((view[count:], sent))
                return
            count -= len(view)
            self.queued_bytes -= _ENTRY_BYTES
            if sent is not None:
                sent()

    def _stop_writing(self) -> None:
        if not self._writable:
            return
        self._writable = self._blocked = False
        self._queue.clear()
        self.queued_bytes = 0
        self._loop.remove_writer(self._descriptor)
        # Unlike close, this reaches the peer even if a forked child holds the descriptor. It goes
        # to the plain socket because SSLSocket.shutdown would also stop decrypting.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_WR)
