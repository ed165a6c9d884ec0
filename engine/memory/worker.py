"""Threads that run kernels, so that the event loop never waits for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from sparsesync.control.errors import OutOfMemoryError, UsageError
from sparsesync.control.tasks import finished
from sparsesync.engine.threads import Threads
from sparsesync.kernels import select
from sparsesync.kernels.cuda.graphs import relaxed
from sparsesync.kernels.interface import Kernels, OutOfMemory

T = TypeVar("T")


@contextlib.contextmanager
def advising(advice: str, *also: type[Exception]) -> Iterator[None]:
    """Turn the kernels' running out of memory, and the errors in `also`, into the public error."""
    kinds: tuple[type[Exception], ...] = (OutOfMemory, *also)
    try:
        yield
    except kinds as error:
        raise OutOfMemoryError(f"{error}: {advice}") from None


class KernelsByDevice(dict[torch.device, Kernels]):
    """One thread's kernels, by device."""

    #: The caller's setting: torch keeps it per thread, so a worker cannot ask for it.
    threads: int | None = None

    def __missing__(self, device: torch.device) -> Kernels:
        try:
            self[device] = kernels = select.kernels_for(device, self.threads)
        except RuntimeError as error:
            raise UsageError(str(error)) from error
        return kernels


class CallerStreams:
    """The caller's current streams, and how far they had got. Make it on the calling thread."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = {d: torch.cuda.current_stream(d) for d in devices if d.type == "cuda"}
        for device in self._streams:
            with torch.cuda.device(device):
                # An event recorded there would draw our own stream into the graph.
                if torch.cuda.is_current_stream_capturing():
                    raise UsageError("weights cannot be synced from inside a CUDA graph's capture")
        self._events = {device: s.record_event() for device, s in self._streams.items()}

    def apply(self, backends: KernelsByDevice) -> None:
        """Make kernels wait for what the caller had queued."""
        for device, event in self._events.items():
            backends[device].follow(event)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Run a model's own callbacks on the caller's streams."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for device, stream in self._streams.items():
                # A new thread starts on GPU 0, where switching streams would open a context.
                torch.cuda.set_device(device)
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def drain(self) -> None:
        """Wait for what such callbacks have queued."""
        with relaxed():
            for stream in self._streams.values():
                stream.synchronize()


class KernelWorker:
    def __init__(self, name: str, threads: int | None = None) -> None:
        self.backends = KernelsByDevice()
        self.backends.threads = threads or torch.get_num_threads()
        self._pool = Threads(1, name)
        self._jobs = 0

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    async def run(self, work: Callable[[], T]) -> T:
        """Jobs run in order. A cancelled caller still waits for its job, which may hold buffers."""
        self._jobs += 1
        try:
            return await finished(asyncio.get_running_loop().run_in_executor(self._pool, work))
        finally:
            self._jobs -= 1

    def close(self) -> None:
        self._pool.shutdown()
        self.backends.clear()
