"""The fabric benchmark: latency and bandwidth of UCX and NIXL lanes, by message size."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from typing import Any, NamedTuple

import torch
import uvloop

from sparsesync.bench import links
from sparsesync.bench.figures import settle
from sparsesync.bench.world import TIMEOUT_S, World
from sparsesync.bindings.terminal.display import ShowStatus, size
from sparsesync.control.errors import DeadlineError, MismatchError, TransportError, UsageError
from sparsesync.control.net.access import Access
from sparsesync.control.net.sockets import join_address, parse_address
from sparsesync.engine.memory.buffers import allocate
from sparsesync.engine.settings import DEPTH, PEER_TIMEOUT_S
from sparsesync.engine.transport.interface import TICKET_BYTES, Lane, Transport
from sparsesync.engine.transport.network import Network
from sparsesync.engine.transport.nixl.library import find_package
from sparsesync.engine.transport.notices import log_once
from sparsesync.engine.transport.select import check_memory, check_route
from sparsesync.engine.transport.trial import pattern

#: The bytes and the messages of one sample, at most. A limited link carries what fits in SAMPLE_S.
SAMPLE_BYTES, SAMPLE_MESSAGES, SAMPLE_S = 1 << 27, 128, 0.2


class Pair:
    """A lane in each direction. The leader sends and keeps the time, and the other answers."""

    def __init__(self, leads: bool, out: Lane, back: Lane, device: torch.device) -> None:
        self.leads, self.out, self.back, self.device = leads, out, back, device
        self.signal = torch.zeros(1, dtype=torch.uint8)
        self._buffers: list[torch.Tensor] = []

    def _slots(self, nbytes: int) -> list[torch.Tensor]:
        """As in a run, they come from the library's allocator and are registered only once."""
        if not self._buffers or len(self._buffers[0]) != nbytes:
            self._buffers = [allocate(nbytes, self.device) for _ in range(DEPTH)]
        return self._buffers

    async def _hear_from_other(self) -> None:
        await (self.back.receive if self.leads else self.back.send)(self.signal)

    async def _hear_from_leader(self) -> None:
        await (self.out.send if self.leads else self.out.receive)(self.signal)

    async def latency(self, nbytes: int, count: int, seed: int) -> float:
        """Half the median time for a message to go there and back."""
        sent, echo = self._slots(nbytes)[:2]
        sent.copy_(pattern(nbytes, seed, self.device))
        echo.zero_()
        trips = []
        settle(self.device)
        await self._hear_from_other()
        for _ in range(count):
            start = time.monotonic()
            if self.leads:
                await self.out.send(sent)
                await self.back.receive(echo)
            else:
                await self.out.receive(echo)
                await self.back.send(echo)
            trips.append(time.monotonic() - start)
        await self._hear_from_leader()
        self._check(echo, sent)
        return statistics.median(trips) / 2

    async def bandwidth(self, nbytes: int, count: int, seed: int) -> float:
        """Bytes a second, with as many messages in flight as a sync has, until all have arrived."""
        patterns = [pattern(nbytes, seed + slot, self.device) for slot in range(min(DEPTH, count))]
        buffers = self._slots(nbytes)[: len(patterns)]
        for buffer, sent in zip(buffers, patterns, strict=True):
            buffer.copy_(sent if self.leads else 0 * sent)
        move: Callable[[torch.Tensor], Awaitable[None]]
        move = self.out.send if self.leads else self.out.receive
        settle(self.device)
        await self._hear_from_other()
        start, moves = time.monotonic(), list[asyncio.Future[None]]()
        for index in range(count):
            if index >= DEPTH:
                await moves[index - DEPTH]
            moves.append(asyncio.ensure_future(move(buffers[index % DEPTH])))
        await asyncio.gather(*moves[-DEPTH:])
        await self._hear_from_other()
        seconds = time.monotonic() - start
        await self._hear_from_leader()
        for buffer, sent in zip(buffers, patterns, strict=True):
            self._check(buffer, sent)
        return nbytes * count / seconds

    def _check(self, arrived: torch.Tensor, sent: torch.Tensor) -> None:
        if not torch.equal(arrived, sent):
            raise MismatchError(f"a message of {len(sent)} bytes was changed by {self.out.route}")


class _Ends(NamedTuple):
    sending: Transport
    receiving: Transport
    peer: str


async def _lane(world: World, ends: _Ends, sender: int) -> Lane:
    ticket = bytes.fromhex(world.token)[:TICKET_BYTES]
    await asyncio.to_thread(world.barrier)
    if world.rank == sender:
        return await ends.sending.accept(ticket)
    return await ends.receiving.connect(*parse_address(ends.peer), ticket)


async def _try(
    world: World, plan: dict[str, Any], name: str, device: torch.device, status: ShowStatus
) -> dict[str, Any] | str:
    """The measurements, or why one of the ranks cannot start this transport."""
    network = Network(Access.of(world.token), name, plan["require"], PEER_TIMEOUT_S)
    async with AsyncExitStack() as stack:
        address, failure = "", ""
        try:
            # As in a run, a transport either sends or receives.
            listening = network.alone(device, join_address(world.addresses[world.rank], 0))
            address, senders = await stack.enter_async_context(listening)
            _, receivers = await stack.enter_async_context(network.alone(device))
        except TransportError as error:
            failure = str(error)
        addresses, failures = zip(
            *await asyncio.to_thread(world.gather, [address, failure]), strict=True
        )
        if any(failures):
            return str(max(failures))
        ends = _Ends(senders[name], receivers[name], addresses[1 - world.rank])
        return await _measure(world, plan, ends, device, status)


async def _measure(
    world: World, plan: dict[str, Any], ends: _Ends, device: torch.device, status: ShowStatus
) -> dict[str, Any]:
    volume = plan["bits_per_s"] / 8 * SAMPLE_S if plan["bits_per_s"] else SAMPLE_BYTES
    try:
        async with asyncio.timeout(TIMEOUT_S):
            out, back = [await _lane(world, ends, sender) for sender in (0, 1)]
        check_route(out.route, plan["require"], f"rank {1 - world.rank}")
        pair, rows = Pair(world.rank == 0, out, back, device), []
        for nbytes in plan["sizes"]:
            status(f"{ends.sending.name}, {device.type} memory: messages of {size(nbytes)}")
            count = int(max(1, min(SAMPLE_MESSAGES, volume // nbytes)))
            seeds = range(plan["rounds"] + 1)  # the first is a warm-up
            async with asyncio.timeout(TIMEOUT_S):
                latencies = [await pair.latency(nbytes, 1 + count // 4, seed) for seed in seeds]
                rates = [await pair.bandwidth(nbytes, count, seed) for seed in seeds]
            rows.append({"nbytes": nbytes, "latency_s": latencies[1:], "bytes_per_s": rates[1:]})
        copied = await asyncio.to_thread(world.gather, out.copied_bytes + back.copied_bytes)
    except TimeoutError:
        raise DeadlineError(f"the other rank did not answer in {TIMEOUT_S} s") from None
    return {
        "memory": device.type,
        "transport": str(out.route),
        "copied_bytes": sum(copied),
        "sizes": rows,
    }


def run(world: World, plan: dict[str, Any], status: ShowStatus) -> dict[str, Any]:
    if world.size != 2:
        raise UsageError(f"the fabric is measured between 2 ranks, but {world.size} were started")
    kinds = world.gather(world.device.type)
    check_memory(map(torch.device, kinds), plan["require"])
    devices = [torch.device("cpu")] + [world.device] * (set(kinds) == {"cuda"})
    with ExitStack() as stack:
        if plan["bits_per_s"] and world.namespace and world.rank == 0:
            stack.enter_context(links.limited(world.namespace, plan["bits_per_s"]))
        names = ["ucx", "nixl"] if all(world.gather(find_package() is not None)) else ["ucx"]
        tried = [
            uvloop.run(_try(world, plan, name, device, status))
            for device in devices
            for name in names
            if device.type == "cuda" or plan["require"] != "gpudirect"
        ]
        world.barrier()
    paths = [path for path in tried if isinstance(path, dict)]
    skipped = list(dict.fromkeys(reason for reason in tried if isinstance(reason, str)))
    if skipped and not paths:
        raise TransportError("; ".join(skipped))
    for reason in skipped if world.rank == 0 else ():
        log_once(f"one transport was not measured: {reason}")
    return {"bits_per_s": plan["bits_per_s"], "paths": paths}
