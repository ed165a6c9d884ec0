"""What tens of thousands of tensors cost in Python, where their bytes cost next to nothing."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Iterator

import torch

import sparsesync
from sparsesync.bench.figures import figure, paired, target
from sparsesync.bench.tables import Result, verdicts
from sparsesync.bindings.terminal.display import ShowStatus

StateDict = dict[str, torch.Tensor]

SHAPE = 16, 32
HEARTBEAT_S = 0.002


def measure(count: int, rounds: int, status: ShowStatus) -> Result:
    values = torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()
    old = _model(values)
    values.view(torch.int16).view(-1)[::100] ^= 1
    new = _model(values)
    samples = []
    for index in range(rounds):
        status(f"round {index + 1} of {rounds}")
        samples.append((*_diff_times(old, new), _longest_stall_s(new, old)))
    equal_s, diff_s, stall_s = zip(*samples, strict=True)
    rows = [
        target("diff, over a torch.equal of each tensor", paired(diff_s, equal_s), most=15),
        target("longest stall of an event loop while connecting, s", figure(stall_s), most=0.1),
    ]
    return {"tensors": count, "equal_s": equal_s, "diff_s": diff_s, "targets": rows}


def render(result: Result) -> Iterator[str]:
    yield f"{result['tensors']:,} tensors of {SHAPE[0] * SHAPE[1]} elements, on the host."
    yield from verdicts(result)


def _model(values: torch.Tensor) -> StateDict:
    return {
        f"layers.{i // 1000}.experts.{i % 1000}.weight": t.clone() for i, t in enumerate(values)
    }


def _diff_times(old: StateDict, new: StateDict) -> tuple[float, float]:
    """In CPU time: of a `torch.equal` of each pair, and of `diff`."""
    started_s = time.process_time()
    for name, tensor in old.items():
        torch.equal(tensor, new[name])
    between_s = time.process_time()
    sparsesync.diff(old, new)
    return between_s - started_s, time.process_time() - between_s


def _longest_stall_s(trainer: StateDict, engine: StateDict) -> float:
    """Both ends share this process, so each loop also bears the other end's hold on the GIL."""
    done = threading.Event()

    async def watch() -> float:
        longest_s = time.monotonic() - asked_s
        while not done.is_set():
            due_s = time.monotonic() + HEARTBEAT_S
            await asyncio.sleep(HEARTBEAT_S)
            longest_s = max(longest_s, time.monotonic() - due_s)
        return longest_s

    with (
        sparsesync.Publisher(trainer, transport="tcp") as publisher,
        sparsesync.Subscriber(engine, publisher.address, transport="tcp") as subscriber,
    ):
        asked_s = time.monotonic()
        watches = [publisher._runtime.call(watch), subscriber._runtime.call(watch)]
        subscriber.connect()
        publisher.wait_for_subscribers(1)
        done.set()
        return max(watching.result() for watching in watches)
