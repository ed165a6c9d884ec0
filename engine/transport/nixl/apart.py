"""Loads NIXL's UCX into a process where another UCX is visible to all libraries, as in NGC.

The loader gives a library the first function of each name that it finds, and looks among the
visible ones first. With `RTLD_DEEPBIND` it looks among the library's own dependencies first. NIXL
can ask that for its plugin. Its UCX cannot for its modules, so it is told to load none, and they
are loaded here: each registers itself as it loads.
"""

from __future__ import annotations

import ctypes
import os
import tempfile
from pathlib import Path

from sparsesync.engine.transport.ucx import process

_MODE = os.RTLD_DEEPBIND
VARIABLES = {"NIXL_UCX_DEEPBIND": "1"}

_NO_VARIABLES = (ctypes.c_char_p * 1)()


def obstacle(folder: Path) -> str | None:
    """Why it cannot be done in this process, if it cannot."""
    if any(path.parent == folder.resolve() for path in process.loaded("libucs")):
        return "the application has already loaded NIXL in the usual way"
    if _allocator_of(None) != _allocator_of("libc.so.6"):
        # It would get libc's `free`, and hand that what `strdup` took from the replacement.
        return "malloc has been replaced"
    if "UCX_MODULES" in os.environ:
        return "UCX_MODULES is set"
    return None


def let_go_first(other: Path) -> None:
    """The two verbs modules have one name, by which the other's mlx5 module looks for its own."""
    ctypes.CDLL(None).dlopen(bytes(other / "ucx/libuct_ib.so.0"), os.RTLD_LAZY)


def load(folder: Path, system_verbs: Path | None) -> None:
    """The wheel's verbs drive only mlx5 adapters. `system_verbs` takes their place."""
    # A program that uses `environ`, as Debian's Python does, takes it over and leaves libc's own
    # null. UCX would now see that one, and walks it when it logs which variables were used.
    environ = ctypes.c_void_p.in_dll(ctypes.CDLL("libc.so.6"), "environ")
    if not environ:
        environ.value = ctypes.addressof(_NO_VARIABLES)
    with process.variables({"UCX_MODULES": "none"}):
        for path in folder.glob("libucp-*.so*"):
            ctypes.CDLL(str(path), _MODE)
    modules = sorted(folder.glob("ucx/libuc[mt]_*.so*"))  # Each comes after the one it extends.
    if system_verbs is None:
        _load_modules(modules)
        return
    # A module looks for its verbs above the folder that it was opened in, by the wheel's name.
    with tempfile.TemporaryDirectory() as scratch:
        for verbs in folder.glob("libibverbs-*.so*"):
            Path(scratch, verbs.name).symlink_to(system_verbs)
        links = Path(scratch, "ucx")
        links.mkdir()
        for module in modules:
            if "mlx5" not in module.name:
                (links / module.name).symlink_to(module)
        _load_modules(sorted(links.iterdir()))


def _load_modules(paths: list[Path]) -> None:
    """As UCX would: bound lazily, which CDLL cannot do, and without those that fail to load."""
    for path in paths:
        ctypes.CDLL(None).dlopen(bytes(path), _MODE | os.RTLD_LAZY)


def _allocator_of(library: str | None) -> int | None:
    """Not by `malloc` itself, for which Debian's Python has a stub that only leads to libc's."""
    return ctypes.cast(ctypes.CDLL(library).posix_memalign, ctypes.c_void_p).value
