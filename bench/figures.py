"""Timing, and medians with their spread."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from sparsesync.bindings.terminal.display import number

T = TypeVar("T")


def settle(device: torch.device) -> float:
    """The time once the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.monotonic()


def timed(device: torch.device, work: Callable[..., T], *arguments: object) -> tuple[float, T]:
    start = settle(device)
    result = work(*arguments)
    return settle(device) - start, result


class Figure(NamedTuple):
    median: float
    low: float
    high: float
    rounds: int

    def show(self, unit: Callable[[float], str] = number) -> str:
        if self.rounds == 1:
            return unit(self.median)
        return f"{unit(self.median)} ({unit(self.low)} to {unit(self.high)})"


def figure(samples: Sequence[float]) -> Figure:
    return Figure(statistics.median(samples), min(samples), max(samples), len(samples))


def paired(above: Sequence[float], below: Sequence[float]) -> Figure:
    """The ratio within each round that has both, so that a drifting machine cancels out."""
    return figure([a / b for a, b in zip(above, below, strict=False)])


def target(
    measure: str, found: Figure, *, least: float | None = None, most: float | None = None
) -> dict[str, Any]:
    """A figure against its bounds, as JSON. With no bound, there is no verdict."""
    met = (least or 0) <= found.median <= (most or found.median) if least or most else None
    return {"measure": measure, **found._asdict(), "most": most, "least": least, "met": met}


def percentile(samples: Sequence[float], percent: int) -> float:
    """By nearest rank: with under 100 samples, p99 is the slowest."""
    return sorted(samples)[-(-len(samples) * percent // 100) - 1]
