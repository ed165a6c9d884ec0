"""Chooses which build of UCX this process loads.

The UCX that pip installs has no verbs, so on its own it would run a fabric over TCP. Where the
host has RDMA ports, a system or conda build with verbs is loaded in its place. A process can hold
only one UCX under these names, so the choice is made once, and a build that is loaded stays, even
in part. NIXL's copy has other names: see `process.py`.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from sparsesync.control.errors import TransportError, printable
from sparsesync.engine.transport.ucx import process
from sparsesync.engine.transport.ucx.fabric import rdma_ports

OLDEST_VERSION = (1, 19)
PREFIX_VARIABLE = "SPARSESYNC_UCX"
GET_VERBS = (
    "pip install 'sparsesync[nixl]', or install UCX 1.19 or newer with verbs and set "
    f"{PREFIX_VARIABLE} to its prefix"
)

_LIBRARIES = ("libucs.so.0", "libuct.so.0", "libucp.so.0")  # each needs those before it
_PRINT_VERSION = """
import ctypes, sys
version = [ctypes.CDLL(path) for path in sys.argv[1:]][-1].ucp_get_version_string
version.restype = ctypes.c_char_p
print(version().decode())
"""


def load_chosen_build() -> None:
    """Load a better UCX than the wheel's, if there is one. Call it before importing ucxx."""
    folder = loaded_folder()
    if folder is not None and not _is_usable(folder):
        raise TransportError(
            f"this process has already loaded UCX from {printable(str(folder))}, which is not a "
            "whole UCX 1.19 or newer, and no other can join it: upgrade it, or put a newer one "
            "first in LD_LIBRARY_PATH"
        )
    has_rdma = any(port.active for port in rdma_ports())
    folder = folder or choose(os.environ, has_rdma)
    if folder is None:
        return
    if has_rdma and has_verbs(folder):
        _check_verbs_are_its_own(folder)
    for name in _LIBRARIES:
        # In a wheel, each of a library's names is a file of its own. A second libucs would change
        # the settings of the hooks that the first has installed, and `mmap` would then call itself.
        if not _is_loaded(name):
            ctypes.CDLL(str(folder / name))
    try:
        wheel = importlib.import_module("libucx")
    except ModuleNotFoundError:  # conda's ucxx comes without the wheel.
        return
    # Importing ucxx calls this, which would load the wheel's copy beside the chosen one.
    vars(wheel)["load_library"] = list


def choose(environ: Mapping[str, str], has_rdma: bool) -> Path | None:
    """The folder of the build to load, or None to leave it to the wheel."""
    if prefix := environ.get(PREFIX_VARIABLE):
        for folder in (Path(prefix, "lib"), Path(prefix, "lib64"), Path(prefix)):
            if _is_usable(folder):
                return folder
        raise TransportError(
            f"{PREFIX_VARIABLE}={printable(prefix)} holds no UCX 1.19 or newer that loads: "
            "set it to the folder above lib/libucp.so.0, or unset it"
        )
    if not has_rdma or environ.get("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "").lower() == "false":
        return None
    return next((f for f in _search_path(environ) if has_verbs(f) and _is_usable(f)), None)


def loaded_folder() -> Path | None:
    """Where the UCX in this process came from. NGC's torch loads only its lowest library."""
    shared = [path for path in process.loaded("libucs") if path.name.startswith("libucs.so")]
    return shared[0].parent if shared else None


def has_verbs(folder: Path) -> bool:
    return (folder / "ucx/libuct_ib.so.0").exists()


def unloaded_cuda_modules(folder: Path) -> list[Path]:
    """Those that a build has, but that UCX, once started, has given up on without a word."""
    names = [name for name in ("libuct_cuda", "libucm_cuda") if not process.loaded(name)]
    return [path for name in names if (path := folder / f"ucx/{name}.so.0").exists()]


def _check_verbs_are_its_own(folder: Path) -> None:
    """NIXL's wheel does not rename UCX's modules, and a name means the first that was loaded.

    So the mlx5 module of a build that starts after NIXL would add itself to NIXL's UCX.
    """
    modules = process.loaded("libuct_ib")
    if modules and (folder / "ucx/libuct_ib.so.0").resolve() not in modules:
        raise TransportError(
            f"the UCX from {printable(str(folder))} cannot use RDMA once that from "
            f'{printable(str(modules[0].parents[1]))} has started: choose transport="nixl"'
        )


def _is_loaded(soname: str) -> bool:
    try:
        ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _search_path(environ: Mapping[str, str]) -> list[Path]:
    folders = [Path(entry) for entry in environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    prefixes = [environ.get(name) for name in ("CONDA_PREFIX", "UCX_HOME", "HPCX_UCX_DIR")]
    prefixes += [sys.prefix, "/opt/hpcx/ucx", "/usr/local/ucx", "/usr/local", "/usr"]
    for prefix in filter(None, prefixes):
        folders += [Path(prefix, "lib"), Path(prefix, "lib64")]
    return [*folders, Path(f"/usr/lib/{platform.machine()}-linux-gnu")]


def _is_usable(folder: Path) -> bool:
    """Asks a child process, because a library that proves too old cannot be unloaded."""
    paths = [folder / name for name in _LIBRARIES]
    if not all(path.exists() for path in paths):
        return False
    command = [sys.executable, "-IS", "-c", _PRINT_VERSION, *map(str, paths)]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
        major, minor = output.splitlines()[-1].split(b".")[:2]
        return (int(major), int(minor)) >= OLDEST_VERSION
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return False
