"""The weights that a publisher's rank offers, before the ranks agree on who sends which."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from sparsesync.engine.layout.ownership import Declaration
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.weights import Weights
from sparsesync.engine.memory.worker import CallerStreams, KernelWorker, advising
from sparsesync.engine.publish import turns
from sparsesync.engine.publish.snapshot_free import SteppedShards, Stepper

T = TypeVar("T")


class OfferedWeights:
    """The live tensors, and the worker that reads them."""

    def __init__(self, weights: Weights, stepper: Stepper | None) -> None:
        self.blank = turns.Blank(weights) if weights.takes_turns else None
        self.live = Live(self.blank or weights, writable=False, may_offload=stepper is None)
        self.worker = KernelWorker("capture")
        self.stepper = stepper
        self.stepped = SteppedShards(self.live, stepper.parameters()) if stepper else None

    def declare(self) -> Declaration:
        boxes = self.stepped.boxes if self.stepped else self.live.boxes
        return Declaration(self.live.catalog, boxes.to_bytes())

    def prepare(self) -> CallerStreams:
        """On the calling thread, before anything reads the weights."""
        self.live.weights.prepare()
        return CallerStreams(self.live.devices)

    async def read(self, caller: CallerStreams, work: Callable[[], T]) -> T:
        """Run `work` on the worker, with the tensors in place and the caller's writes done."""

        def job() -> T:
            with self.live.pinned(), caller.borrowed():
                caller.apply(self.worker.backends)
                return work()

        # Values that are computed, cast or uploaded take their memory from torch.
        advice = 'pass snapshot="host" or optimizer=, or lower history_size'
        with advising(advice, torch.cuda.OutOfMemoryError):
            return await self.worker.run(job)

    def close(self) -> None:
        if self.stepper:
            self.stepper.detach()
        self.worker.close()
