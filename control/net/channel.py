"""Authenticated connections that carry messages: `dial` makes one, and `listen` takes them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import socket
import ssl
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from sparsesync.control.core import wire
from sparsesync.control.core.messages import Refused
from sparsesync.control.errors import AccessError, Error, FormatError, TransportError, UsageError
from sparsesync.control.net import handshake, sockets
from sparsesync.control.net.access import TOKEN_VARIABLE, Access
from sparsesync.control.net.frames import MIN_SILENCE_S, FramedSocket
from sparsesync.control.net.host import is_loopback, named_addresses, own_address
from sparsesync.control.net.sockets import join_address, parse_address

HANDSHAKE_S = 30.0  # a crowd of TLS handshakes shares one core, and all of them finish late
MAX_HANDSHAKE_BYTES = 512
MAX_PENDING = 2048
#: For each kind of token, so that read-only peers cannot lock a publisher out.
MAX_CONNECTIONS = 1 << 16
MAX_QUEUED_BYTES = 2 * wire.MAX_MESSAGE_BYTES
READ_AHEAD_BYTES = 1 << 20
READ_AHEAD_MESSAGES = 1024

_CHUNK_BYTES = 256 << 10
_ACCEPT_RETRY_S = 0.1
_MAX_WARNINGS = 32

logger = logging.getLogger("sparsesync")


class Channel:
    """Messages to and from one peer, in order. Use it only on the loop that made it."""

    def __init__(self, sock: socket.socket, peer: str) -> None:
        self.peer = peer
        self.local_host: str = sock.getsockname()[0]
        self.may_publish = False  # the peer's right
        self._inbox = _Inbox()
        self.framed = FramedSocket(sock, self._inbox)

    @property
    def closed(self) -> bool:
        return self.framed.cause is not None

    @property
    def bytes_sent(self) -> int:
        """Bytes handed to the kernel, framing and heartbeats included."""
        return self.framed.bytes_sent

    def send(self, message: object) -> None:
        """Never blocks or raises. A failure closes the channel, and `receive` tells of it."""
        if self.closed:
            return
        try:
            data = wire.encode(message)
        except Exception as error:
            logger.error("closing the connection to %s: %s", self.peer, error)
            self.framed.close(FormatError(str(error)))
            return
        if self.framed.queued_bytes + len(data) > MAX_QUEUED_BYTES:
            self.framed.abort(TransportError(f"it left over {MAX_QUEUED_BYTES} bytes unread"))
        else:
            self.framed.write(memoryview(data))

    async def receive(self) -> object:
        """The next message. Cancelling loses none, and those that arrived outlive the channel."""
        inbox = self._inbox
        while not inbox.frames:
            if (cause := self.framed.cause) is not None:
                raise TransportError(f"lost {self.peer}: {cause}") from cause
            inbox.changed.clear()
            await inbox.changed.wait()
        frame = inbox.frames.popleft()
        inbox.size -= len(frame)
        self.framed.resume()
        try:
            return wire.decode(frame)
        except FormatError as error:
            inbox.frames.clear()
            if not inbox.admitted:
                self.send(handshake.Refused(str(error)))  # which also shows our version
            self.framed.close(error)
            raise TransportError(f"lost {self.peer}: {error}") from error

    async def receive_within(self, timeout_s: float) -> object:
        """For a message that is due at once. Heartbeats alone would keep the wait going."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self.receive()
        except TimeoutError:
            raise TransportError(f"{self.peer} said nothing in {timeout_s:g} s") from None

    def close(self) -> None:
        """What was sent is still flushed, for a bounded time."""
        self.framed.close(TransportError("this side closed the connection"))

    async def wait_closed(self) -> None:
        """After `close`: wait for the flush, before stopping the loop. Cancelling cuts it short."""
        try:
            await self.framed.released.wait()
        finally:
            self._abort()

    def _abort(self) -> None:
        self.framed.abort(TransportError("this side closed the connection"))

    def _admit(self, peer: handshake.Peer, silence_s: float) -> None:
        self.may_publish = peer.may_publish
        self._inbox.admitted = True
        self.framed.start_heartbeats(silence_s, peer.silence_s)


class _Inbox:
    """Frames that wait for `receive`. A frame grows with its bytes, not with its stated length."""

    def __init__(self) -> None:
        self.frames: deque[bytearray] = deque()
        self.size = 0
        self.changed = asyncio.Event()
        self.admitted = False
        self._frame = bytearray()
        self._chunk = memoryview(b"")

    def space(self, length: int, offset: int) -> memoryview | None:
        # One frame at a time during the handshake, whose outcome sets the limit for the next.
        most_frames = READ_AHEAD_MESSAGES if self.admitted else 1
        if len(self.frames) >= most_frames or self.size >= READ_AHEAD_BYTES:
            return None
        if not self.admitted and length > MAX_HANDSHAKE_BYTES:
            raise FormatError("it does not speak this protocol, or only one side uses TLS")
        if length > wire.MAX_MESSAGE_BYTES:
            raise FormatError(
                f"a message of {length} bytes is over the limit of {wire.MAX_MESSAGE_BYTES}"
            )
        if not offset:
            self._chunk = memoryview(bytearray(min(length, _CHUNK_BYTES)))
        return self._chunk

    def filled(self, count: int, complete: bool) -> None:
        self._frame += self._chunk[:count]
        if complete:
            self.frames.append(self._frame)
            self.size += len(self._frame)
            self._next()

    def ended(self, cause: Error) -> None:
        self._next()

    def _next(self) -> None:
        self._frame, self._chunk = bytearray(), memoryview(b"")
        self.changed.set()


async def dial(address: str, access: Access, *, silence_s: float) -> Channel:
    """One attempt, of at most HANDSHAKE_S."""
    host, port = parse_address(address)
    _check_silence(silence_s)
    context = access.client_context
    failure = f"cannot connect to {address}"
    try:
        async with asyncio.timeout(HANDSHAKE_S):
            sock = await sockets.connect(host, port)
            if context is not None and access.tls is not None:
                sock = await sockets.secure(sock, context, access.tls.server_name or host)
            channel, binding = _open(sock, address)
            try:
                peer = await handshake.as_client(channel, access.keys, binding, silence_s)
            except BaseException:
                channel._abort()
                raise
    except (AccessError, FormatError) as error:
        raise type(error)(f"{failure}: {error}") from None
    except TransportError as error:
        if isinstance(error.__cause__, FormatError):
            raise FormatError(f"{failure}: {error.__cause__}") from None
        if error.__cause__ is None:
            raise
        hint = "" if context else " (does it expect TLS?)"
        raise TransportError(f"{failure}: {error.__cause__} in the handshake{hint}") from None
    except ssl.SSLCertVerificationError as error:
        raise AccessError(f"{failure}: its TLS certificate: {error.verify_message}") from None
    except TimeoutError:
        raise TransportError(f"{failure}: no answer within {HANDSHAKE_S:g} s") from None
    except OSError as error:
        connected = context is not None and isinstance(error, ssl.SSLError | ConnectionResetError)
        hint = " (does it use TLS?)" if connected else ""
        raise TransportError(f"{failure}: {error.strerror or error}{hint}") from None
    channel._admit(peer, silence_s)
    return channel


async def listen(
    address: str,
    access: Access,
    on_channel: Callable[[Channel], Awaitable[None]],
    *,
    silence_s: float,
) -> Listener:
    """Run `on_channel` as a task for each peer that passes the handshake."""
    host, port = parse_address(address)
    _check_silence(silence_s)
    if not access.may_publish:
        raise UsageError("a read-only token cannot listen: use the publisher's token")
    context = access.server_context()
    family, where = (await sockets.resolve(host, port))[0]
    is_wildcard = where[0] in sockets.WILDCARDS
    family, where = sockets.confine(family, where)
    if access.keys is None and not access.insecure and not is_loopback(where[0]):
        raise UsageError(
            f"other machines can reach {address}: pass token= or set {TOKEN_VARIABLE}, "
            "or pass insecure=True to let anyone read and publish weights"
        )
    if is_wildcard:
        host = await asyncio.to_thread(_reachable_host, where[0], by_name=context is not None)
    try:
        sock = sockets.bind(family, where)
    except OSError as error:
        raise TransportError(f"cannot listen on {address}: {error.strerror}") from None
    return Listener(sock, host, access, context, on_channel, silence_s)


def _reachable_host(bound: str, *, by_name: bool) -> str:
    """A number needs no resolver at the other end, but a certificate is issued for a name."""
    host = own_address(ipv6=bound == "::") if bound in sockets.WILDCARDS else bound
    return socket.gethostname() if by_name and host in named_addresses() else host


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        host: str,
        access: Access,
        context: ssl.SSLContext | None,
        on_channel: Callable[[Channel], Awaitable[None]],
        silence_s: float,
    ) -> None:
        self.port: int = sock.getsockname()[1]
        #: What peers should dial. It is never a wildcard.
        self.address = join_address(host, self.port)
        self._bound_host: str = sock.getsockname()[0]
        self._sock = sock
        self._keys = access.keys
        self._context = context
        self._on_channel = on_channel
        self._silence_s = silence_s
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._pending: dict[asyncio.Task[None], None] = {}  # in their handshake, oldest first
        self._flushing: set[asyncio.Task[None]] = set()
        self._admitted = Counter[bool]()  # by whether they may publish
        self._warned: set[str] = set()
        self._closed = False
        self._watch()

    def address_towards(self, connection: object) -> str:
        """The address for peers on the network that `connection` goes out to."""
        if isinstance(connection, Channel) and not is_loopback(connection.local_host):
            host = connection.local_host
            if self._bound_host == "::" or (self._bound_host == "0.0.0.0" and ":" not in host):
                return join_address(host, self.port)
        return self.address

    async def close(self) -> None:
        """Stop accepting, cancel the handlers, and wait for them and for their channels' flush."""
        others = self._tasks - {asyncio.current_task()}
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._sock.fileno())
            with contextlib.suppress(OSError):  # frees the port even if a forked child holds it
                self._sock.shutdown(socket.SHUT_RDWR)
            self._sock.close()
            for task in others - self._flushing:
                task.cancel()
        if others:
            await asyncio.wait(others)

    def _watch(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(64):  # then give way to the peers that are already in
            try:
                sock, where = self._sock.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # out of descriptors: the backlog holds the peers meanwhile
                self._warn("accept", f"cannot accept on {self.address}: {error.strerror}")
                self._loop.remove_reader(self._sock.fileno())
                self._loop.call_later(_ACCEPT_RETRY_S, self._watch)
                return
            if len(self._pending) >= MAX_PENDING:
                # Dropping the oldest, not the newest, keeps idle sockets from locking peers out.
                self._warn("pending", f"over {MAX_PENDING} handshakes wait on {self.address}")
                oldest = next(iter(self._pending))
                del self._pending[oldest]
                oldest.cancel()
            self._start(sock, where[0], where[1])

    def _start(self, sock: socket.socket, host: str, port: int) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._flushing.discard(task)
            self._pending.pop(task, None)
            sock.close()  # for a task that was cancelled before it began

        task = self._loop.create_task(self._serve(sock, host, port))
        self._tasks.add(task)
        self._pending[task] = None
        task.add_done_callback(finish)

    async def _serve(self, sock: socket.socket, host: str, port: int) -> None:
        task = asyncio.current_task()
        assert task is not None
        address = join_address(host, port)
        try:
            channel = await self._greet(sock, address)
        except (AccessError, FormatError, ssl.SSLError) as error:
            self._warn(host, f"refused {address}: {error}")
            return
        except OSError as error:  # port probes end here, so this is no warning
            logger.debug("no handshake with %s: %r", address, error)
            return
        self._pending.pop(task, None)
        self._admitted[channel.may_publish] += 1
        try:
            if self._admitted[channel.may_publish] > MAX_CONNECTIONS:
                text = f"there are already {MAX_CONNECTIONS} connections"
                self._warn("connections", f"refused {address}: {text} to {self.address}")
                channel.send(Refused(text))
            else:
                await self._on_channel(channel)
        except Error as error:
            logger.debug("the connection from %s ended: %s", address, error)
        except Exception:
            logger.exception("the handler of the connection from %s failed", address)
        finally:
            self._admitted[channel.may_publish] -= 1
            self._flushing.add(task)
            channel.close()
            await channel.wait_closed()

    async def _greet(self, sock: socket.socket, address: str) -> Channel:
        async with asyncio.timeout(HANDSHAKE_S):
            sockets.prepare(sock)
            if self._context is not None:
                sock = await sockets.secure(sock, self._context)
            channel, binding = _open(sock, address)
            try:
                peer = await handshake.as_server(channel, self._keys, binding, self._silence_s)
            except BaseException as error:
                channel._abort()  # a refusal is small enough to be with the kernel already
                if isinstance(error.__cause__, FormatError):
                    raise error.__cause__ from None
                raise
        channel._admit(peer, self._silence_s)
        return channel

    def _warn(self, topic: str, text: str) -> None:
        """Once a topic, so that a peer that keeps retrying cannot fill the log."""
        if topic in self._warned or len(self._warned) >= _MAX_WARNINGS:
            logger.debug("%s", text)
        else:
            self._warned.add(topic)
            logger.warning("%s", text)


def _open(sock: socket.socket, peer: str) -> tuple[Channel, bytes]:
    try:
        binding = sockets.session_binding(sock)
        return Channel(sock, peer), binding
    except BaseException:
        sock.close()
        raise


def _check_silence(silence_s: float) -> None:
    if not MIN_SILENCE_S <= silence_s < math.inf:
        raise UsageError(f"the peer timeout must be finite and at least {MIN_SILENCE_S} s")
