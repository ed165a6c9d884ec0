"""What a process uses: CPU time, and memory by the method that took it."""

from __future__ import annotations

import ctypes
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch


def cpu_seconds() -> float:
    """Of the whole process, less the threads of the benchmark's own gloo groups, which poll."""
    total = time.process_time()
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has just ended
            if "gloo" in (task / "comm").read_text():
                total -= time.clock_gettime(~int(task.name) << 3 | 6)  # Linux's clock of a thread
    return total


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def _resident_bytes() -> int:
    # Freed pages go back to the system first, or one method would reuse another's for nothing.
    with suppress(AttributeError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


class Meter:
    """The most that a method has held at once: what it kept from earlier turns, plus this one's.

    On the host that is resident memory. On a GPU it is what torch's allocator handed out.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kept = 0
        #: None where the system does not let a process reset its high-water mark.
        self.peak: int | None = 0

    def _now(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device)
        return _resident_bytes()

    @contextmanager
    def turn(self) -> Iterator[None]:
        before, on_gpu = self._now(), self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            try:
                Path("/proc/self/clear_refs").write_text("5")
            except OSError:
                self.peak = None
        yield
        high = torch.cuda.max_memory_allocated(self.device) if on_gpu else _status_bytes("VmHWM")
        if self.peak is not None:
            self.peak = max(self.peak, self.kept + high - before)
        self.kept += self._now() - before
