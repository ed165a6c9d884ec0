"""The coordinator's asyncio shell, and the connection that each rank keeps to it."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from sparsesync.control.core.coordinator import Coordinator, Sends
from sparsesync.control.core.messages import Refused
from sparsesync.control.errors import AccessError, Error, FormatError, TransportError, printable
from sparsesync.control.net.access import Access
from sparsesync.control.net.channel import Channel, Listener, listen
from sparsesync.control.tasks import Backoff


class Connection(Protocol):
    may_publish: bool

    def send(self, message: object) -> None: ...

    async def receive(self) -> object: ...

    def close(self) -> None: ...

    async def wait_closed(self) -> None: ...


class Hub:
    def __init__(self) -> None:
        self.coordinator = Coordinator()
        self._peers: dict[int, Connection] = {}
        self._numbers = itertools.count()

    async def serve(self, connection: Connection, message: object) -> None:
        """Handle one peer, whose first message has been read, until its connection ends."""
        peer = next(self._numbers)
        self._peers[peer] = connection
        try:
            while peer in self._peers:
                self._send(
                    self.coordinator.receive(
                        peer, message, may_publish=connection.may_publish, now_ns=time.time_ns()
                    )
                )
                message = await connection.receive()
        except TransportError:
            pass
        finally:
            self._peers.pop(peer, None)
            self._send(self.coordinator.lose(peer))

    async def dial(self) -> Connection:
        """A connection for the publisher that this hub runs inside."""
        near, far = _Pipe(), _Pipe()
        near.other, far.other = far, near

        async def serve() -> None:
            await self.serve(far, await far.receive())

        near.server = asyncio.create_task(serve())
        return near

    def _send(self, sends: Sends) -> None:
        for peer, message in sends:
            if connection := self._peers.get(peer):
                connection.send(message)
                if isinstance(message, Refused):
                    self._peers.pop(peer).close()


async def listen_alone(address: str, access: Access, silence_s: float) -> Listener:
    """A coordinator with a port to itself."""
    hub = Hub()

    async def serve(channel: Channel) -> None:
        await hub.serve(channel, await channel.receive_within(silence_s))

    return await listen(address, access, serve, silence_s=silence_s)


class _Pipe:
    may_publish = True
    other: _Pipe
    server: asyncio.Task[None] | None = None

    def __init__(self) -> None:
        self._inbox: asyncio.Queue[object] = asyncio.Queue()

    def send(self, message: object) -> None:
        self.other._inbox.put_nowait(message)

    async def receive(self) -> object:
        if (message := await self._inbox.get()) is None:
            raise TransportError("the coordinator has stopped")
        return message

    def close(self) -> None:
        self.send(None)
        self._inbox.put_nowait(None)

    async def wait_closed(self) -> None:
        if self.server:
            await asyncio.gather(self.server, return_exceptions=True)


class SessionClient(Protocol):
    def greeting(self, connection: Connection) -> Iterable[object]:
        """What a new connection must be told."""

    def heard(self, message: object) -> None:
        """Raising TransportError drops the connection."""

    def lost(self, error: Error, *, final: bool) -> None:
        """The connection ended or could not be made. After a final error, none is tried again."""


class Session:
    """Keeps a client connected to the coordinator, whichever of them started first."""

    def __init__(self, dial: Callable[[], Awaitable[Connection]], client: SessionClient) -> None:
        self._dial, self._client = dial, client
        self._connection: Connection | None = None

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def send(self, message: object) -> None:
        """Dropped while there is no connection: the next greeting says all that matters."""
        if self._connection:
            self._connection.send(message)

    def reset(self) -> None:
        if self._connection:
            self._connection.close()

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            started_s = time.monotonic()
            try:
                await self._converse(await self._dial())
            except _Dismissed as error:
                self._client.lost(AccessError(str(error)), final=True)
                return
            except (TransportError, AccessError, FormatError) as error:
                self._client.lost(error, final=False)
            if time.monotonic() - started_s > 1:
                backoff = Backoff()
            await backoff.pause()

    async def _converse(self, connection: Connection) -> None:
        try:
            for message in self._client.greeting(connection):
                connection.send(message)
            self._connection = connection
            while not isinstance(message := await connection.receive(), Refused):
                self._client.heard(message)
            text = f"the coordinator refused: {printable(message.reason)}"
            raise _Dismissed(text) if message.final else TransportError(text)
        finally:
            self._connection = None
            connection.close()
            await connection.wait_closed()


class _Dismissed(Exception):
    pass
