"""Timelines of the pipeline's stages, for benchmarks and profilers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch

Event = tuple[str, float, float]

_recordings: dict[int, list[Event]] = {}


@contextlib.contextmanager
def recording() -> Iterator[list[Event]]:
    """A list that fills with this process's (stage, start, end), on the monotonic clock."""
    events: list[Event] = []
    _recordings[id(events)] = events
    try:
        yield events
    finally:
        del _recordings[id(events)]


@contextlib.contextmanager
def span(stage: str) -> Iterator[None]:
    # Sends overlap each other on one thread, which NVTX's stack of ranges cannot show.
    marked = stage != "send" and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if marked:
        torch.cuda.nvtx.range_push(f"sparsesync.{stage}")  # type: ignore[no-untyped-call]
    start = time.monotonic()
    try:
        yield
    finally:
        if marked:
            torch.cuda.nvtx.range_pop()  # type: ignore[no-untyped-call]
        for events in list(_recordings.values()):
            events.append((stage, start, time.monotonic()))
