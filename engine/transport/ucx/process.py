"""Shares a process with UCX, of which it may hold two copies: ucxx's, and NIXL's private one.

A copy of UCX caches the registrations of buffers, and patches `munmap` and `cudaFree` as it loads,
to hear when one goes stale. A second copy patches over the first, which then hears nothing and may
send the old pages of a reused address. So:

- A copy that we load second patches nothing.
- Ours never depend on the patches, since anyone may load another later. They are told of each
  freed buffer by `when_freed`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sparsesync.control.errors import TransportError, printable

if TYPE_CHECKING:
    import torch

# UCX reads these once, as it loads.
_WHILE_LOADING = {
    "UCX_DEBUG_SIGNO": "0",  # By default it takes over SIGHUP,
    "UCX_ERROR_SIGNALS": "",  # and SIGSEGV and its kin,
    "UCX_LOG_FILE": "stderr",  # and logs to stdout.
    "UCX_MEMTYPE_CACHE": "n",  # The cache misses GPU memory allocated before UCX loaded.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}
_NO_PATCHES = {"UCX_MEM_MMAP_HOOK_MODE": "none", "UCX_MEM_CUDA_HOOK_MODE": "none"}

_environment = threading.RLock()
_started_in: int | None = None


@contextlib.contextmanager
def variables(values: Mapping[str, str], hidden: Iterable[str] = ()) -> Iterator[None]:
    """Set those that the user has not. Afterwards no new UCX_* is left to pass for the user's.

    Those named in `hidden` are unset meanwhile.
    """
    with _environment:
        users = {name: os.environ.pop(name) for name in hidden if name in os.environ}
        before = set(os.environ)
        os.environ.update({name: value for name, value in values.items() if name not in before})
        try:
            yield
        finally:
            for name in set(os.environ) - before:
                if name in values or name.startswith("UCX_"):
                    del os.environ[name]
            os.environ.update(users)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Load a copy of UCX inside this, to leave signals, output and other copies as they were."""
    with _environment, variables(_WHILE_LOADING | (_NO_PATCHES if loaded("libucm") else {})):
        yield


def loaded(name: str) -> list[Path]:
    """The libraries in this process that are called `name`, with or without a wheel's suffix."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = dict.fromkeys(line.split(maxsplit=5)[-1] for line in lines if name in line)
    return [p for p in map(Path, paths) if p.name.startswith((f"{name}.so", f"{name}-"))]


def claim() -> None:
    """Call before starting UCX. Its threads do not survive a fork, so it would hang in a child."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise TransportError(
            "this process was forked from one that had started UCX, which cannot run in it: "
            'start processes with the "spawn" or "forkserver" method'
        )
    _started_in = os.getpid()


def when_freed(storage: torch.UntypedStorage, action: Callable[[], object]) -> None:
    """Run `action`, on whichever thread frees the storage, before its address can be reused."""
    pid = os.getpid()

    def act() -> None:
        if os.getpid() == pid:
            action()

    weakref.finalize(storage, act).atexit = False


def printed(print_info: Callable[..., object], handle: int) -> str:
    """What one of UCX's `print_info` functions says about an object."""
    libc = ctypes.CDLL(None)
    libc.open_memstream.restype = ctypes.c_void_p
    text, length = ctypes.c_void_p(), ctypes.c_size_t()
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(length)))
    if not stream:
        raise MemoryError
    print_info(ctypes.c_void_p(handle), stream)
    libc.fclose(stream)
    try:
        return ctypes.string_at(text, length.value).decode(errors="replace")
    finally:
        libc.free(text)


def cannot_start(library: str, error: Exception) -> TransportError:
    ours = [name for name in sorted(os.environ) if name.startswith(("UCX_", "SPARSESYNC_PORTS"))]
    chosen = " ".join(f"{name}={os.environ[name]}" for name in ours)
    remedy = f"check {chosen}" if chosen else "run `sparsesync doctor`"
    return TransportError(printable(f"{library} did not start ({error}): {remedy}"))
