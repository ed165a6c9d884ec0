"""Measures what an update costs on one device, with no link: the figures behind the cost model.

Syncs of a tiny model show what each update, call and link costs in Python and in waits for the
device. Syncs of the workload, with and without changes, show what remains for each byte of weights
and for each change. Both ends run in this process, and are told apart by their threads.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from statistics import median

import torch

import sparsesync
from sparsesync.bench.cost_model import FORMS, MEASURES, Costs, DeviceCosts, Overheads
from sparsesync.bench.trials import Steps
from sparsesync.bench.world import TIMEOUT_S
from sparsesync.control.report import Report
from sparsesync.engine import trace

#: The tiny model's streams, or its subscribers, when their cost is the question.
MANY = 9
TINY_ELEMENTS = 4096


def _cpu_seconds(threads: set[threading.Thread]) -> float:
    alive = (thread.ident for thread in threads if thread.is_alive() and thread.ident)
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in alive)


def _tiny_model(streams: int, device: torch.device) -> dict[str, torch.Tensor]:
    """A tensor with two names has a stream to itself, and so its own calls."""
    model: dict[str, torch.Tensor] = {}
    for number in range(streams):
        tensor = torch.randn(TINY_ELEMENTS, device=device).bfloat16()
        model |= {f"{number}": tensor, f"{number}.tied": tensor}
    return model


def _tiny_sync(device: torch.device, streams: int, engines: int, rounds: int) -> list[float]:
    """The CPU seconds of one update: the trainer's, and those of all engines together."""
    model, others = _tiny_model(streams, device), set(threading.enumerate())
    with ExitStack() as stack:
        publisher = sparsesync.Publisher(model, transport="tcp", encoding="compact")
        stack.enter_context(publisher)

        def subscriber() -> sparsesync.Subscriber:
            weights = _tiny_model(streams, device)
            return sparsesync.Subscriber(weights, publisher.address, transport="tcp")

        with subscriber() as first:  # Threads start when they are first needed.
            publisher.publish()
            first.update(TIMEOUT_S)
        trainer_threads = set(threading.enumerate()) - others
        subscribers = [stack.enter_context(subscriber()) for _ in range(engines)]
        publisher.wait_for_subscribers(engines, TIMEOUT_S)

        def sync() -> tuple[float, float]:
            for number in range(streams):
                model[f"{number}"].view(torch.int16)[::100] ^= 1
            before = time.process_time(), _cpu_seconds(trainer_threads)
            update = publisher.publish()
            for one in subscribers:
                one.update(TIMEOUT_S)
            update.wait(TIMEOUT_S, quorum=engines)
            trainer_s = _cpu_seconds(trainer_threads) - before[1]
            return trainer_s, time.process_time() - before[0] - trainer_s

        samples = [sync() for _ in range(2 + 3 * rounds)][2:]
    return [median(end) for end in zip(*samples, strict=True)]


def _overheads(device: torch.device, rounds: int) -> Overheads:
    trainer, engine = _tiny_sync(device, 1, 1, rounds)
    with_streams = _tiny_sync(device, MANY, 1, rounds)
    with_engines = _tiny_sync(device, 1, MANY, rounds)

    def each(many: float, one: float) -> float:
        return max(many - one, 0.0) / (MANY - 1)

    trainer_call, engine_call = each(with_streams[0], trainer), each(with_streams[1], engine)
    link = each(with_engines[0], trainer)
    return Overheads(
        trainer_update_s=max(trainer - trainer_call - link, 0.0),
        trainer_call_s=trainer_call,
        engine_update_s=max(engine - engine_call - link, 0.0),
        engine_call_s=engine_call,
        link_s=link,
    )


def _stage_seconds(
    sync: Callable[[], Report], overheads: Overheads, most_threads: int
) -> dict[str, float]:
    """One sync's measures, without what its calls cost."""
    found = dict.fromkeys(MEASURES, 0.0)
    began_s, used_s = time.monotonic(), time.process_time()
    with trace.recording() as events:
        report = sync()
    used_s = time.process_time() - used_s
    # A kernel seldom fills every core of a large host, so count those that really worked.
    threads = min(max(used_s / (time.monotonic() - began_s), 1.0), most_threads)
    calls = sum(stage == "capture" for stage, _, _ in events)
    used_s = max(used_s - overheads.of_one_link(calls), 0.0) / threads
    for stage, begin, end in events:
        if stage in found:
            found[stage] += end - begin
    # Spans include any wait for a core, so together they get no more than the CPU time. That
    # holds on a GPU too, since CUDA spins while it waits.
    spans_s = sum(found.values())
    found = {key: value * min(1, used_s / spans_s) for key, value in found.items()}
    found["host"] = max(used_s - spans_s, 0)
    return found | {"wire_bytes": max(report.wire_bytes.values())}


def calibrate(steps: Steps, rounds: int) -> tuple[DeviceCosts, Report]:
    """The costs on the device of `steps`, and the report of one of its steps."""
    device, copy, costs = steps.live.buffer.device, steps.live.clone(), Costs()
    overheads, reports = _overheads(device, rounds), list[Report]()
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    with (
        sparsesync.Publisher(steps.live.tensors, transport="tcp") as publisher,
        sparsesync.Subscriber(copy.tensors, publisher.address, transport="tcp") as subscriber,
    ):

        def sync() -> Report:
            update = publisher.publish()
            subscriber.update(TIMEOUT_S)
            reports.append(update.wait(TIMEOUT_S, quorum=1))
            return reports[-1]

        def busy_and_idle() -> tuple[Mapping[str, float], Mapping[str, float]]:
            steps.move()
            busy = _stage_seconds(sync, overheads, threads)
            return busy, _stage_seconds(sync, overheads, threads)

        for form in FORMS:
            publisher.configure(encoding=form)
            busy, idle = zip(*[busy_and_idle() for _ in range(rounds + 1)][1:], strict=True)
            changed, costs[form] = max(reports[-2].changed, 1), {}
            for key in MEASURES:
                least, usual = (median(one[key] for one in runs) for runs in (idle, busy))
                least = min(least, usual)
                costs[form][key] = [least / steps.live.buffer.nbytes, (usual - least) / changed]
    return DeviceCosts(device.type, costs, overheads), reports[-2]
