"""The CUDA backend over CPU tensors: the same source and launch code, with another driver."""

import collections
import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

from sparsesync.kernels.cuda.backend import CudaKernels
from sparsesync.kernels.cuda.source import KERNELS, source

FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
# A misaligned load is fatal on a device, and a shift by the operand's width gives another result.
SANITIZERS = [
    "-g1",
    "-fsanitize=address,alignment,bounds,shift-exponent,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
]

_building = threading.Lock()
_running = threading.Lock()  # a library has one set of fibers and one block's shared memory


class EmulationError(AssertionError):
    """The kernel did what CUDA does not allow."""


def build(width, sanitize=False, edit=None):
    """The path of a library of all the kernels. `edit` is (old, new) text, to plant a bug."""
    code = source(width)
    if edit:
        if code.count(edit[0]) != 1:
            raise LookupError(f"{edit[0]!r} is not in the source exactly once")
        code = code.replace(*edit)
    shim = Path(__file__).with_suffix(".hpp").read_text()
    code = shim + code + "".join(f"EXPORT_KERNEL({name})\n" for name in KERNELS)
    flags = FLAGS + SANITIZERS * sanitize
    folder = Path(tempfile.gettempdir(), f"sparsesync-emulator-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    library = folder / f"{hashlib.sha256(repr((flags, code)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as private:
            built = Path(private, library.name)
            command = ["g++", *flags, "-x", "c++", "-", "-o", built]
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            subprocess.run(command, input=code, text=True, check=True, env=environment)
            built.replace(library)
    return library


@functools.cache
def _load(width, sanitize, edit):
    with _building:
        return ctypes.CDLL(str(build(width, sanitize, edit)))


class EmulatedDriver:
    """Launches wait in a queue until the host waits for them, as they may on a stream."""

    device = torch.device("cpu")

    def __init__(self, seed=0, sanitize=False, edit=None):
        self.counts = collections.Counter()
        self._seeds, self._variant = itertools.count(seed << 32), (sanitize, edit)
        self._queue = collections.deque()
        self._active = False

    @contextlib.contextmanager
    def active(self):
        assert not self._active
        self._active = True
        try:
            yield
        finally:
            self._active = False
        assert not self._queue, "a call returned before its kernels had run"

    def follow(self, event):
        event.synchronize()

    def empty(self, nbytes):
        assert self._active
        self.counts["allocated"] += nbytes
        return torch.full((nbytes,), 0xCD, dtype=torch.uint8)

    def upload(self, data):
        assert self._active
        self.counts["uploaded"] += data.nbytes
        return torch.from_numpy(data).clone()

    def download(self, tensor):
        self.synchronize()
        return tensor.numpy().copy()

    def synchronize(self):
        self.counts["waits"] += 1
        while self._queue:
            self._run(*self._queue.popleft())

    def launch(self, name, width, blocks, threads, args):
        assert self._active
        self.counts["launches"] += 1
        self._queue.append((name, width, blocks, threads, [arg.tobytes() for arg in args]))

    def _run(self, name, width, blocks, threads, args):
        function = getattr(_load(width, *self._variant), f"launch_{name}")
        function.restype = ctypes.c_char_p
        pointers = (ctypes.c_char_p * len(args))(*args)
        sizes = (ctypes.c_size_t * (len(args) + 1))(*map(len, args))
        with _running:
            error = function(blocks, threads, pointers, sizes, ctypes.c_uint64(next(self._seeds)))
        if error:
            self._queue.clear()
            raise EmulationError(f"{name}: {error.decode()}")


def emulated_kernels(seed=0, sanitize=False, edit=None):
    """A new instance of the CUDA backend whose device is the CPU. Each thread may have its own."""
    return CudaKernels(EmulatedDriver.device, EmulatedDriver(seed, sanitize, edit))
