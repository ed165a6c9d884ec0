"""All the Python that only a GPU can run. The tests put an emulator in its place."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sparsesync.kernels.cuda.graphs import relaxed
from sparsesync.kernels.cuda.source import KERNELS, OPTIONS, source
from sparsesync.kernels.interface import OutOfMemory

_OUT_OF_MEMORY = 2  # the status, in both CUDA's runtime and its driver

_compiling = threading.Lock()
_functions: dict[tuple[int, int], dict[str, Any]] = {}  # by device and width
# Streams are reused and never destroyed: torch's allocator files memory by stream, and tensors
# outlive the kernels that made them.
_idle_streams: dict[int, list[Any]] = {}


@contextlib.contextmanager
def _on_device(device: torch.device, nbytes: int | None = None) -> Iterator[None]:
    """`nbytes` is what the body allocates, for the error if the device runs out."""
    from cupy.cuda import driver, runtime

    # torch's guard restores the thread's device without opening a context on GPU 0, as CuPy's
    # would. But it does nothing in a new thread on GPU 0, which then has no context bound.
    try:
        with torch.cuda.device(device), relaxed():
            runtime.setDevice(device.index)
            yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise OutOfMemory(device, nbytes) from error


class _BlockOwner:
    """Lives for as long as anything refers to its block."""


def block(device: torch.device, nbytes: int) -> torch.Tensor:
    """Memory that torch's allocator neither counts nor can take back."""
    import cupy

    with _on_device(device, nbytes):
        address, owner = cupy.cuda.runtime.malloc(nbytes), _BlockOwner()
        # Any thread may drop the last view. CuPy would free it in that thread's capture mode.
        weakref.finalize(owner, _free, device, address).atexit = False
        memory = cupy.cuda.UnownedMemory(address, nbytes, owner, device.index)
        array = cupy.ndarray(nbytes, "u1", cupy.cuda.MemoryPointer(memory, 0))
        return torch.as_tensor(array, device=device)


def pinned(device: torch.device, nbytes: int) -> torch.Tensor:
    """Host memory that the device's kernels can reach."""
    with _on_device(device):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def _free(device: torch.device, address: int) -> None:
    from cupy.cuda import runtime

    with _on_device(device):
        runtime.free(address)


class Driver:
    """A stream of its own on one device. `launch` and the copies run inside `active`."""

    def __init__(self, device: torch.device) -> None:
        import cupy

        self._cupy = cupy
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        idle = _idle_streams.setdefault(index, [])
        with _on_device(self.device):
            try:
                self._stream = idle.pop()
            except IndexError:
                # Not from torch's pool, whose streams the application may be handed as well.
                self._stream = cupy.cuda.Stream(non_blocking=True)
        self._torch_stream: Any = torch.cuda.ExternalStream(self._stream.ptr, self.device)  # type: ignore[no-untyped-call]
        weakref.finalize(self, idle.append, self._stream)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the device and the stream current in this thread."""
        with _on_device(self.device), torch.cuda.stream(self._torch_stream):
            yield

    def follow(self, event: torch.cuda.Event) -> None:
        self._torch_stream.wait_event(event)

    def empty(self, nbytes: int, host: bool = False) -> torch.Tensor:
        if host:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        except torch.cuda.OutOfMemoryError as error:
            raise OutOfMemory(self.device, nbytes) from error

    def block(self, nbytes: int) -> torch.Tensor:
        return block(self.device, nbytes)

    def free_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self.device)[0]

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy between addresses. Both stay untouched until the next `wait`."""
        runtime = self._cupy.cuda.runtime
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self._stream.ptr)

    def wait(self) -> None:
        """Until the stream is idle, without the GIL."""
        self._torch_stream.synchronize()

    def load(self, width: int) -> None:
        """Compile the kernels for this width, unless some instance has."""
        key = self.device.index, width
        if key not in _functions:
            with _compiling:
                if key not in _functions:
                    module = self._cupy.RawModule(code=source(width), options=OPTIONS)
                    _functions[key] = {kernel: module.get_function(kernel) for kernel in KERNELS}

    def launch(self, name: str, width: int, blocks: int, threads: int, args: Sequence[Any]) -> None:
        """Each argument is an int64 scalar, or a structured array of one item passed by value."""
        with self._stream:
            _functions[self.device.index, width][name]((blocks,), (threads,), tuple(args))
