"""Seeded connections and lanes, in the place of sockets and transports.

Like TCP, one connection keeps its order, and loses only a tail. Across connections anything goes,
and the two ends of a broken one find out at different times.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from types import SimpleNamespace

import numpy as np

from simulation.loop import Process
from sparsesync.control.core import messages, wire
from sparsesync.control.errors import Error, TransportError
from sparsesync.control.tasks import stop
from sparsesync.engine.transport.interface import Route

PEER_TIMEOUT_S = 1.0
HOST = "127.0.0.1"
#: Slow enough for a full copy to outlast a few versions.
LANE_BYTES_PER_S = 200_000

_REPEATABLE = (
    messages.Progress,
    messages.Status,
    messages.Vote,
    messages.Announce,
    messages.Standing,
    messages.Outcome,
)


class Network:
    def __init__(self, rng, note):
        self.rng, self.note, self.messages = rng, note, 0
        #: The chance that a message is held up or repeated, and that a bucket is damaged.
        self.mischief = 0.0
        #: Encoding takes time, so only some schedules pay for it.
        self.encodes = False
        self.listeners, self.tickets = {}, {}
        self._ports = itertools.count(20000)

    async def listen(self, address, access, on_channel, *, silence_s):
        port = int(address.rpartition(":")[2]) or next(self._ports)
        listener = Listener(self, port, on_channel)
        assert self.listeners.setdefault(listener.address, listener) is listener, "it is in use"
        return listener

    async def dial(self, address, access, *, silence_s):
        await asyncio.sleep(0.002)
        if address not in self.listeners:
            raise TransportError(f"cannot connect to {address}")
        listener = self.listeners[address]
        near, far = self.connect(Process.current(), listener.process)
        listener.serve(far)
        return near

    def connect(self, *processes):
        now_s, is_local = asyncio.get_running_loop().time(), processes[0] is processes[1]
        if not is_local and any(now_s < process.cut_off_until_s for process in processes):
            raise TransportError(f"cannot reach {processes[1]}")
        near, far = Channel(self, *processes), Channel(self, *processes[::-1])
        near.other, far.other = far, near
        for process, channel in zip(processes, (near, far), strict=True):
            if not is_local:
                process.channels.append(channel)
        return near, far


class Listener:
    def __init__(self, network, port, on_channel):
        self.port, self.address, self.process = port, f"{HOST}:{port}", Process.current()
        self._network, self._on_channel, self._handlers = network, on_channel, []
        self.process.listeners.append(self)

    def address_towards(self, connection):
        return self.address

    def serve(self, channel):
        async def serve():
            with contextlib.suppress(Error):
                await self._on_channel(channel)

        self._handlers.append(self.process.start(serve()))
        self._handlers[-1].add_done_callback(lambda task: (channel.close(), _raise_from(task)))

    def unbind(self):
        if self._network.listeners.get(self.address) is self:
            del self._network.listeners[self.address]

    async def close(self):
        self.unbind()
        await stop(*self._handlers)


class Channel:
    may_publish = True
    framed = SimpleNamespace(round_trip_s=0.001)

    def __init__(self, network, process, peer):
        self.peer, self.closed = peer.name, False
        self._network, self._process, self._loop = network, process, asyncio.get_running_loop()
        self._inbox, self._arrived = deque(), asyncio.Event()
        self._is_severed, self._free_s = False, 0.0

    def send(self, message, duration_s=0.0):
        network = self._network
        if self.closed:
            return
        network.messages += 1
        if network.encodes and not isinstance(message, bytearray):
            message = wire.decode(wire.encode(message))
        chance = network.rng.random()
        delay_s = 0.3 * network.rng.random() if chance < network.mischief else 0.004 * chance
        is_repeated = chance > 1 - network.mischief and isinstance(message, _REPEATABLE)
        for _ in range(1 + is_repeated):
            self._later(delay_s, duration_s, self.other._arrive, message)

    async def receive(self):
        while not self._inbox:
            if self.closed:
                raise TransportError(f"lost {self.peer}")
            self._arrived.clear()
            await self._arrived.wait()
        return self._inbox.popleft()

    async def receive_within(self, timeout_s):
        try:
            async with asyncio.timeout(timeout_s):
                return await self.receive()
        except TimeoutError:
            raise TransportError(f"{self.peer} said nothing") from None

    def close(self):
        if not self.closed:
            self._end()
            self._later(0.002, 0, self.other._hang_up)

    async def wait_closed(self):
        pass

    def sever(self):
        """Each end hears a reset at once, or has to wait for the heartbeats to stop."""
        for end in self, self.other:
            end._is_severed = True
            if not end.closed:
                delay_s = self._network.rng.choice((0.002, 0.05, PEER_TIMEOUT_S))
                self._loop.call_later(delay_s, end._end)

    def _later(self, delay_s, duration_s, *action):
        self._free_s = max(self._free_s + 1e-6, self._loop.time() + delay_s) + duration_s
        self._loop.call_at(self._free_s, *action)

    def _arrive(self, message):
        if not self._is_severed and not self.closed:
            self._network.note(self._process, "hears from", self.peer, message)
            self._inbox.append(message)
            self._arrived.set()

    def _hang_up(self):
        if not self._is_severed:
            self._end()

    def _end(self):
        self.closed = True
        self._arrived.set()


class Lane:
    route, copied_bytes = Route("tcp"), 0

    def __init__(self, network, channel):
        self._network, self._channel, self._turn = network, channel, asyncio.Lock()

    async def send(self, buffer):
        if self._channel.closed:
            raise TransportError("the lane is closed")
        data, rng = bytearray(buffer.numpy()), self._network.rng
        if rng.random() < self._network.mischief / 4:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        self._channel.send(data, len(data) / LANE_BYTES_PER_S)

    async def receive(self, buffer):
        try:
            async with self._turn:
                buffer.numpy()[:] = np.frombuffer(await self._channel.receive(), np.uint8)
        except asyncio.CancelledError:
            self._channel.close()
            raise

    async def close(self):
        self._channel.close()


class Transport:
    name = "tcp"

    def __init__(self, network, port):
        self._network, self._port = network, port

    async def listen(self):
        return self._port

    async def accept(self, ticket):
        lane = asyncio.get_running_loop().create_future()
        self._network.tickets[ticket] = Process.current(), lane
        return await lane

    async def connect(self, host, port, ticket, access):
        await asyncio.sleep(0.002)
        process, accepted = self._network.tickets.pop(ticket, (None, None))
        if accepted is None or accepted.cancelled():
            raise TransportError("the ticket was refused")
        near, far = self._network.connect(Process.current(), process)
        accepted.set_result(Lane(self._network, far))
        return Lane(self._network, near)

    async def close(self):
        pass


def _raise_from(task):
    """From a callback, which hands the error to the loop's handler."""
    if not task.cancelled():
        task.result()
