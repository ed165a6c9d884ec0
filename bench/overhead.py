"""The CPU that one update of a GPU spends outside the kernels, measured with no GPU.

A model is shrunk together with its segments and batches. An update then has the tables, messages
and calls of the full-size one, on the host's kernels, whose own time is taken out.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import psutil
import torch

import sparsesync
from sparsesync.bench.model import ModelSpec, nbytes_of
from sparsesync.bench.shapes import scaled
from sparsesync.bench.workload import WorkloadSpec, back_and_forth, open_workload
from sparsesync.bench.world import TIMEOUT_S
from sparsesync.control.errors import MismatchError, UsageError
from sparsesync.engine import settings
from sparsesync.kernels.format import MAX_SEGMENT_ELEMENTS
from sparsesync.kernels.host import _native

SHRINK, WARM_UP = 512, 3
#: The trainer's, its snapshot, the engine's and the workload's steps.
COPIES = 6
#: For the subscriber to be waiting when the clock starts.
SETTLE_S = 0.02


@contextlib.contextmanager
def _shrunk(batch_bytes: int) -> Iterator[None]:
    segment_bytes = MAX_SEGMENT_ELEMENTS * torch.bfloat16.itemsize // SHRINK
    with mock.patch.multiple(
        settings,
        segment_bytes=lambda *_: segment_bytes,
        batch_bytes=lambda *_: batch_bytes // SHRINK,
    ):
        yield


@contextlib.contextmanager
def _timing_kernels() -> Iterator[list[float]]:
    """A list that gains the CPU time of each call of the host's kernels."""
    spent: list[float] = []

    def timed(function: Callable[..., object], *arguments: object) -> object:
        start = time.thread_time()
        try:
            return function(*arguments)
        finally:
            spent.append(time.thread_time() - start)

    public = {n: f for n, f in vars(_native).items() if callable(f) and not n.startswith("_")}
    wrapped: dict[str, Any] = {name: functools.partial(timed, f) for name, f in public.items()}
    with mock.patch.multiple(_native, **wrapped):
        yield spent


def measure(name: str, size: int, batch_bytes: int, rounds: int) -> dict[str, Any]:
    """For the architecture `name` at `size` bytes, of which a call covers `batch_bytes`."""
    full_bytes = nbytes_of(scaled(name, size))
    if full_bytes // SHRINK > psutil.virtual_memory().available // COPIES:
        raise UsageError("there is no memory for a miniature of that: give a smaller --size")
    workload = open_workload(WorkloadSpec(name, full_bytes // SHRINK))
    trainer = ModelSpec.zeros(workload.specs, torch.device("cpu"))
    workload.load(0, trainer)
    engine, outside_s, kernels_s = trainer.clone(), [], []
    with (
        _shrunk(batch_bytes),
        _timing_kernels() as spent,
        sparsesync.Publisher(trainer.tensors, encoding="compact") as publisher,
        sparsesync.Subscriber(engine.tensors, publisher.address) as subscriber,
        ThreadPoolExecutor(1) as pool,
    ):
        publisher.wait_for_subscribers(1, TIMEOUT_S)
        for index in range(1, WARM_UP + rounds + 1):
            workload.load(back_and_forth(index, workload.steps), trainer)
            updating = pool.submit(subscriber.update, TIMEOUT_S)
            time.sleep(SETTLE_S)
            spent.clear()
            start = time.process_time()
            publisher.publish().wait(TIMEOUT_S)
            kernels_s.append(sum(spent))
            outside_s.append(time.process_time() - start - kernels_s[-1])
            updating.result()
    if not engine.same_bits(trainer):
        raise MismatchError("the subscriber has the wrong bits")
    return {
        "workload": workload.label,
        "dense_bytes": full_bytes,
        "batch_bytes": batch_bytes,
        "outside_s": outside_s[WARM_UP:],
        "kernels_s": kernels_s[WARM_UP:],
    }
