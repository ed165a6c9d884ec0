"""Measures what an update costs on one device, with no link: the figures behind the cost model.

Both ends run in this process, and only one thing happens at a time, so no time includes a wait for
a core or for the other end. Each cost comes from the smallest experiment that shows it.

    for each byte and each change    a sixteenth of the workload's step, and then the rest
    for an engine's ranks            packing for a whole engine, for a half and for an eighth
    for each update, call and link   syncs of tiny models, with more streams or more engines
    for each byte through a socket   a bare loopback connection

Python is slower beside real kernels, which sweep it out of the caches. So the tiny models give only
the proportions of its costs, and the time between the workload's kernels gives their scale.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from statistics import median
from typing import Any

import torch

import sparsesync
from sparsesync.bench import shards
from sparsesync.bench.cost_model import FORMS, STAGES, DeviceCosts, Overheads
from sparsesync.bench.trials import Steps
from sparsesync.bench.world import TIMEOUT_S
from sparsesync.control.net.access import Access
from sparsesync.control.net.channel import Listener
from sparsesync.control.net.hub import listen_alone
from sparsesync.control.net.sockets import at_allowed_port
from sparsesync.engine import trace
from sparsesync.engine.runtime import Runtime
from sparsesync.engine.settings import PEER_TIMEOUT_S

#: What one sync took, by name: see `_InTurns.sync`.
Usage = dict[str, float]
#: By form: a small part of a step, and the rest of it.
RoundUsage = dict[str, tuple[Usage, Usage]]

#: The tiny model's streams, or its subscribers, when their cost is the question.
MANY, FEW = 9, 3
TINY_ELEMENTS = 4096
#: The small part of a step is its changes to one element in so many.
THINNING = 16
#: Each of the workload's subscribers is the first rank of an engine of so many.
CUTS = 1, 2, 8
SOCKET_BYTES, SOCKET_SENDS = 1 << 20, 32
#: A long run reuses the memory of the steps that it drops. With none kept, so does a short one.
STEADY_PUBLISHER: dict[str, Any] = {"transport": "tcp", "history_size": 0}
STEADY_SUBSCRIBER: dict[str, Any] = {"transport": "tcp", "trail_size": 0}


@contextmanager
def _coordinator() -> Iterator[tuple[str, Callable[[], float]]]:
    """Its address and its CPU clock. On a thread of its own, it is not taken for a link's cost."""
    runtime = Runtime("coordinator")

    async def listen() -> tuple[Listener, int]:
        listener = await listen_alone("127.0.0.1:0", Access.of(None), PEER_TIMEOUT_S)
        return listener, time.pthread_getcpuclockid(threading.get_ident())

    listener, clock = runtime.call(listen).result()
    try:
        yield listener.address, partial(time.clock_gettime, clock)
    finally:
        runtime.close(listener.close)


class _InTurns(ExitStack):
    """A publisher, and subscribers that take each of its updates one after another."""

    def __init__(self, weights: Mapping[str, Any], engines: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        with ExitStack() as stack:
            address, self._coordinator_s = stack.enter_context(_coordinator())
            others = set(threading.enumerate())
            self._publisher = stack.enter_context(
                sparsesync.Publisher(weights, coordinator=address, **STEADY_PUBLISHER)
            )

            def subscriber(held: Mapping[str, Any]) -> sparsesync.Subscriber:
                return sparsesync.Subscriber(held, address, **STEADY_SUBSCRIBER)

            with subscriber(engines[0]) as first:  # Threads start when they are first needed.
                first.connect(TIMEOUT_S)
            self._trainer_threads = set(threading.enumerate()) - others
            self._subscribers = [stack.enter_context(subscriber(held)) for held in engines]
            self.sync()
            self.push(stack.pop_all())

    def sync(self, form: str = FORMS[0]) -> Usage:
        """Each stage has its seconds and its calls: in all, and in each subscriber's turn."""
        # With one credit, a batch is packed only once the one before it has been unpacked.
        self._publisher.configure(encoding=form, depth=1)
        usage = defaultdict[str, float](float)
        began_s, used_s, trainer_s = time.monotonic(), time.process_time(), self._trainer_cpu_s()
        coordinator_s = self._coordinator_s()
        with trace.recording() as events:
            update = self._publisher.publish()
            for turn, subscriber in enumerate(self._subscribers):
                subscriber.update(TIMEOUT_S)
                while events:
                    stage, begin_s, end_s = events.pop()
                    for name in (stage, f"{stage} {turn}"):
                        usage[name] += end_s - begin_s
                        usage[f"{name} calls"] += 1
            report = update.wait(TIMEOUT_S, quorum=len(self._subscribers))
        trainer_s = self._trainer_cpu_s() - trainer_s
        coordinator_s = self._coordinator_s() - coordinator_s
        engines_s = time.process_time() - used_s - trainer_s - coordinator_s
        return usage | {
            "between kernels": time.monotonic() - began_s - sum(usage[name] for name in STAGES),
            "trainer": trainer_s - usage["capture"] - usage["pack"],
            "engines": engines_s - usage["unpack"] - usage["commit"],
            "coordinator": coordinator_s,
            "changed": report.changed,
            "wire_bytes": report.wire_bytes[self._subscribers[0].name],
            "all wire_bytes": sum(report.wire_bytes.values()),
        }

    def _trainer_cpu_s(self) -> float:
        alive = (one.ident for one in self._trainer_threads if one.is_alive() and one.ident)
        return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in alive)


def _medians(samples: Sequence[Usage]) -> Usage:
    return {key: median(sample.get(key, 0.0) for sample in samples) for key in samples[0]}


def _tiny_model(device: torch.device, streams: int, tensors: int) -> dict[str, torch.Tensor]:
    """A tensor with two names has a stream to itself, and so its own calls."""
    small = torch.ones(tensors, 8, dtype=torch.bfloat16, device=device)
    model = {f"small.{number}": row for number, row in enumerate(small)}
    for number in range(streams):
        model[f"{number}"] = torch.randn(TINY_ELEMENTS, device=device).bfloat16()
        if number:
            model[f"{number}.tied"] = model[f"{number}"]
    return model


def _tiny_syncs(device: torch.device, rounds: int, *cases: tuple[int, int, int]) -> list[Usage]:
    """For each case of so many streams, engines and further tensors. The cases take turns."""
    with ExitStack() as stack:

        def prepare(streams: int, engines: int, tensors: int) -> Callable[[], Usage]:
            weights, *theirs = (_tiny_model(device, streams, tensors) for _ in range(1 + engines))
            ends = stack.enter_context(_InTurns(weights, theirs))

            def sync() -> Usage:
                for number in range(streams):
                    weights[f"{number}"].view(torch.int16)[::100] ^= 1
                return ends.sync()

            return sync

        syncs = [prepare(*case) for case in cases]
        samples = [[sync() for sync in syncs] for _ in range(1 + 3 * rounds)]
    return [_medians(of_case) for of_case in zip(*samples[1:], strict=True)]


def _socket_s() -> float:
    """The CPU time that a byte takes at both ends of a connection together."""
    sent, received = bytes(SOCKET_BYTES), bytearray(SOCKET_BYTES)
    with (
        ThreadPoolExecutor(1) as sender,
        at_allowed_port(("127.0.0.1", 0), socket.create_server) as server,
        socket.create_connection(server.getsockname(), TIMEOUT_S) as near,
        server.accept()[0] as far,
    ):
        samples = []
        for _ in range(SOCKET_SENDS):
            used_s, sending = time.process_time(), sender.submit(near.sendall, sent)
            far.recv_into(received, SOCKET_BYTES, socket.MSG_WAITALL)
            sending.result()
            samples.append(time.process_time() - used_s)
    return median(samples) / SOCKET_BYTES


def _line(nbytes: float, small: tuple[float, float], large: tuple[float, float]) -> list[float]:
    """The cost for each byte and for each change, from two (changes, cost).

    Noise may tilt the line, but it passes through the larger step, and neither cost is negative.
    """
    cost, changes = max(large[1], 0.0), max(large[0], 1)
    slope = min(max(cost - small[1], 0.0) / max(changes - small[0], 1), cost / changes)
    return [max(cost - slope * changes, 0.0) / nbytes, slope]


class Calibration(ExitStack):
    """Rounds can be taken in turn with other work, so that both meet the machine at one speed."""

    def __init__(self, steps: Steps, rounds: int) -> None:
        """`steps` is its own to move. `rounds` is for the tiny models, which are timed now."""
        super().__init__()
        self._steps, device = steps, steps.live.buffer.device
        self._rounds, self._efficiencies = list[RoundUsage](), list[float]()
        self._socket_s = _socket_s()
        cases = (1, 1, 0), (MANY, 1, 0), (1, MANY, 0), (MANY, FEW, 0), (1, 1, len(steps.live.specs))
        one, calls, links, sends, update = _tiny_syncs(device, rounds, *cases)

        def each(many: Usage, key: str) -> float:
            return max(many[key] - one[key], 0.0) / (MANY - 1)

        #: By stage, the part of a call's cost that lies within its span.
        self._within_s = {stage: each(calls, stage) for stage in STAGES}
        # A further stream and a further engine each bring a send. Both at once bring their product.
        further_engine = (sends["trainer"] - calls["trainer"]) / (FEW - 1)
        send = max(further_engine - each(links, "trainer"), 0.0) / (MANY - 1)
        trainer_call, link = (max(each(many, "trainer") - send, 0.0) for many in (calls, links))
        engine_call = each(calls, "engines")
        #: The rest of Python's costs.
        self._between = Overheads(
            trainer_update_s=max(update["trainer"] - trainer_call - link - send, 0.0),
            trainer_call_s=trainer_call,
            engine_update_s=max(update["engines"] - engine_call - link, 0.0),
            engine_call_s=engine_call,
            link_s=link,
            send_s=send,
            coordinator_s=each(links, "coordinator"),
        )
        engines = [shards.owned(shards.tensor_parallel(steps.live, 0, cut)) for cut in CUTS]
        self._ends = self.enter_context(
            _InTurns(steps.live.tensors, [*map(shards.placed, engines)])
        )
        small, rest = self._round()[FORMS[0]]
        #: Of the workload, and of one of its steps.
        self.sizes = {
            "dense_bytes": sum(spec.nbytes for spec in steps.live.specs),
            "elements": sum(tensor.numel() for tensor in steps.live.tensors.values()),
            "changed": round(small["changed"] + rest["changed"]),
        }

    def fresh(self) -> DeviceCosts:
        """Time another round, and return the costs that it alone shows."""
        self._rounds.append(self._round())
        return self._device(self._rounds[-1:])

    def cores(self) -> float:
        """What this host's cores are worth together, since they share caches and memory.

        Each call adds a sample to those before it.
        """
        count, dtype = len(os.sched_getaffinity(0)), self._steps.live.dtype
        old, new = (torch.chunk(end.buffer.view(dtype), count) for end in self._steps.ends)

        def diff_s(before: torch.Tensor, after: torch.Tensor) -> float:
            started_s = time.thread_time()
            sparsesync.diff({"part": before}, {"part": after})
            return time.thread_time() - started_s

        with ThreadPoolExecutor(1) as alone, ThreadPoolExecutor(count) as together:
            alone_s, together_s = (sum(pool.map(diff_s, old, new)) for pool in (alone, together))
        self._efficiencies.append(alone_s / together_s)
        return max(count * min(median(self._efficiencies), 1.0), 1.0)

    def result(self) -> dict[str, Any]:
        """The workload, and the costs that all rounds show."""
        costs = self._device(self._rounds).to_result()
        return {"workload": self._steps.label, **costs, **self.sizes}

    def _round(self) -> RoundUsage:
        found = {}
        for form in FORMS:
            self._steps.move_partly(THINNING)
            small = self._ends.sync(form)
            self._steps.move()
            found[form] = small, self._ends.sync(form)
        return found

    def _device(self, rounds: Sequence[RoundUsage]) -> DeviceCosts:
        slowdown = median(self._slowdown(usage) for one in rounds for usage in one[FORMS[0]])
        costs, nbytes = {}, self.sizes["dense_bytes"]
        for form in FORMS:
            small, large = (
                _medians([self._measures(one[form][part], slowdown) for one in rounds])
                for part in (0, 1)
            )
            costs[form] = {
                key: _line(nbytes, (small["changed"], small[key]), (large["changed"], large[key]))
                for key in large
                if key != "changed"
            }
        python = asdict(self._between)
        python["trainer_call_s"] += self._within_s["capture"] + self._within_s["pack"]
        python["engine_call_s"] += self._within_s["unpack"] + self._within_s["commit"]
        overheads = Overheads(**{name: slowdown * seconds for name, seconds in python.items()})
        return DeviceCosts(self._steps.live.buffer.device.type, costs, overheads)

    def _slowdown(self, usage: Usage) -> float:
        """How many times as long Python took in this sync as the tiny models would have it."""
        tiny = self._between
        expected_s = tiny.trainer_update_s + len(CUTS) * (tiny.engine_update_s + 2 * tiny.link_s)
        expected_s += usage["pack calls"] * (tiny.trainer_call_s + tiny.send_s + tiny.engine_call_s)
        expected_s += (1 + len(CUTS)) * tiny.coordinator_s
        # The clock also counts idle waits, and the CPU time a kernel's further threads.
        used_s = usage["trainer"] + usage["engines"] + usage["coordinator"]
        found_s = min(usage["between kernels"], used_s) - self._socket_s * usage["all wire_bytes"]
        return max(found_s / expected_s, 1.0) if expected_s else 1.0

    def _measures(self, usage: Usage, slowdown: float) -> Usage:
        def kernels_s(stage: str, turn: int = 0) -> float:
            """For all ranks of that turn's engine. Its commit is one call for all that came."""
            calls = usage[f"{'unpack' if stage == 'commit' else stage} {turn} calls"]
            return CUTS[turn] * (
                usage[f"{stage} {turn}"] - calls * slowdown * self._within_s[stage]
            )

        halves_s, finest_s = kernels_s("pack", 1), kernels_s("pack", 2)
        return {stage: kernels_s(stage) for stage in STAGES} | {
            "pack_halves": halves_s,
            "pack_further": (finest_s - halves_s) / (CUTS[2] - CUTS[1]),
            "host": self._socket_s * usage["wire_bytes"],
            "wire_bytes": usage["wire_bytes"],
            "changed": usage["changed"],
        }
