"""All the Python that only a GPU can run. The tests put an emulator in its place."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from sparsesync.kernels.cuda.source import KERNELS, OPTIONS, source

_compiling = threading.Lock()
_functions: dict[tuple[int, int], dict[str, Any]] = {}  # by device and width
# Streams are reused and never destroyed: torch's allocator files memory by stream, and tensors
# outlive the kernels that made them.
_idle_streams: dict[int, list[Any]] = {}


class Driver:
    """A stream of its own on one device. `launch` and the copies run inside `active`."""

    def __init__(self, device: torch.device) -> None:
        import cupy

        self._cupy = cupy
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        idle = _idle_streams.setdefault(index, [])
        with self._on_device():
            try:
                self._stream = idle.pop()
            except IndexError:
                # Not from torch's pool, whose streams the application may be handed as well.
                self._stream = cupy.cuda.Stream(non_blocking=True)
        self._torch_stream: Any = torch.cuda.ExternalStream(self._stream.ptr, self.device)  # type: ignore[no-untyped-call]
        weakref.finalize(self, idle.append, self._stream)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        # torch's guard restores the thread's device without opening a context on GPU 0, as CuPy's
        # would. But it does nothing in a new thread on GPU 0, which then has no context bound.
        with torch.cuda.device(self.device):
            self._cupy.cuda.runtime.setDevice(self.device.index)
            yield

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the device and the stream current in this thread."""
        with self._on_device(), torch.cuda.stream(self._torch_stream):
            yield

    def follow(self, event: torch.cuda.Event) -> None:
        self._torch_stream.wait_event(event)

    def empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def upload(self, data: npt.NDArray[np.uint8]) -> torch.Tensor:
        """CUDA stages pageable memory before it returns, so `data` may change at once."""
        return torch.from_numpy(data).to(self.device, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> npt.NDArray[np.uint8]:
        """Waits for the stream."""
        return tensor.cpu().numpy()

    def synchronize(self) -> None:
        self._torch_stream.synchronize()

    def launch(self, name: str, width: int, blocks: int, threads: int, args: Sequence[Any]) -> None:
        """Each argument is an int64 scalar, or a structured array of one item passed by value."""
        key = self.device.index, width
        if key not in _functions:
            with _compiling:
                if key not in _functions:
                    module = self._cupy.RawModule(code=source(width), options=OPTIONS)
                    _functions[key] = {kernel: module.get_function(kernel) for kernel in KERNELS}
        with self._stream:
            _functions[key][name]((blocks,), (threads,), tuple(args))
