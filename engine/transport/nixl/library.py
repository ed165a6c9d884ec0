"""Loads NIXL's compiled bindings, and the private copy of UCX that its wheel carries."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparsesync.control.errors import TransportError, printable
from sparsesync.engine.transport.nixl import apart
from sparsesync.engine.transport.nixl.inner_ucx import InnerUcx
from sparsesync.engine.transport.ucx import process
from sparsesync.engine.transport.ucx.fabric import rdma_ports
from sparsesync.engine.transport.ucx.library import loaded_folder

INSTALL = "pip install 'sparsesync[nixl]'"


@dataclass(frozen=True)
class Nixl:
    bindings: Any
    ucx: InnerUcx
    #: To be in the environment while an agent starts.
    variables: dict[str, str]


def find_package() -> Path | None:
    """The folder of the wheel for torch's CUDA version; with no CUDA, of any."""
    majors = [torch.version.cuda.partition(".")[0]] if torch.version.cuda else ["13", "12"]
    for major in majors:
        spec = importlib.util.find_spec(f"nixl_cu{major}")
        if spec is not None and spec.origin is not None:
            return Path(spec.origin).parent
    return None


def load() -> Nixl:
    """Load it, leaving the process's signals, output, logging and environment as they were."""
    with process.loading():
        return _load()


@functools.cache
def _load() -> Nixl:
    package = find_package()
    if package is None:
        raise TransportError(f"NIXL is not installed: {INSTALL}")
    folder = package.with_name(f"{package.name}.libs")
    # The wheel renames its libraries but not their functions, so it would call the other's.
    other = loaded_folder() if hasattr(ctypes.CDLL(None), "ucs_status_string") else None
    if other and (obstacle := apart.obstacle(folder)):
        raise TransportError(
            f"NIXL's own UCX cannot run beside the one from {printable(str(other))}, which this "
            f'process has loaded for all libraries to use, since {obstacle}: choose transport="ucx"'
        )
    try:
        if other:
            apart.let_go_first(other)
            verbs = _load_system_verbs()
            apart.load(folder, verbs if _needs_system_verbs() else None)
        elif _load_system_verbs():
            _load_own_verbs(folder)
        ucx = InnerUcx(folder)
        return Nixl(_import_bindings(package), ucx, apart.VARIABLES if other else {})
    except (ImportError, OSError, AttributeError) as error:
        raise TransportError(f"NIXL did not load ({printable(str(error))}): {INSTALL}") from error


def _load_system_verbs() -> Path | None:
    """The wheel has a renamed libibverbs and libnl, with a driver for mlx5 alone.

    Its EFA module also brings in the system's two. Loaded that way, the two libnl share one list,
    and the process crashes as it exits. So each pair is loaded apart, before anything joins them.
    """
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:  # Then only mlx5 can be used, and the doctor says what is missing.
        return None
    paths = process.loaded("libibverbs")
    return next((path for path in paths if path.name.startswith("libibverbs.so")), None)


def _load_own_verbs(folder: Path) -> None:
    """Any adapter but mlx5 has its driver from the system, which registers with its libibverbs.

    Making that one global has the wheel's UCX call it instead.
    """
    for path in folder.glob("libmlx5-*.so*"):
        ctypes.CDLL(str(path))
    if _needs_system_verbs():
        ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)


def _needs_system_verbs() -> bool:
    drivers = {port.driver for port in rdma_ports() if port.active}
    return bool(drivers) and not any(driver.startswith("mlx5") for driver in drivers)


def _import_bindings(package: Path) -> Any:
    """Without the package around them, whose import reconfigures all of Python's logging."""
    name = f"{package.name}._bindings"
    if name not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec(name, [str(package)])
        if spec is None or spec.loader is None:
            raise ImportError(f"{package} has no bindings")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]
