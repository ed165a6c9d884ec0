"""Turns the `transport=` and `require=` options into drivers, and holds links to them.

`auto` takes the drivers that really reach an RDMA port, ucxx's before NIXL's. It takes both if both
do, since a peer may have only one. If neither does, it takes ucxx's for shared memory and NVLink.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from sparsesync.control.errors import TransportError, UsageError, printable
from sparsesync.engine.transport.interface import RdmaStatus, Route
from sparsesync.engine.transport.nixl.agent import Agent
from sparsesync.engine.transport.nixl.library import find_package as find_nixl
from sparsesync.engine.transport.nixl.library import load as load_nixl
from sparsesync.engine.transport.notices import log_once
from sparsesync.engine.transport.ucx import driver, library, memory
from sparsesync.engine.transport.ucx.driver import UcxWorker
from sparsesync.engine.transport.ucx.fabric import rdma_ports
from sparsesync.engine.transport.ucx.route import is_rdma
from sparsesync.engine.transport.ucx.settings import pci_address, settings_for

TRANSPORTS = ("auto", "ucx", "nixl", "tcp")
REQUIREMENTS = (None, "rdma", "gpudirect")

RdmaDriver = UcxWorker | Agent


@dataclass(frozen=True)
class StartedDrivers:
    #: By the transport's name, best first.
    drivers: dict[str, RdmaDriver]
    rdma: RdmaStatus


def check_options(transport: str, require: str | None) -> None:
    if transport not in TRANSPORTS:
        raise UsageError(f'transport must be "auto", "ucx", "nixl" or "tcp", not {transport!r}')
    if require not in REQUIREMENTS:
        raise UsageError(f'require must be None, "rdma" or "gpudirect", not {require!r}')
    if transport == "tcp" and require is not None:
        raise UsageError(f'require="{require}" needs UCX, which transport="tcp" rules out')


def no_driver(reason: str) -> StartedDrivers:
    return StartedDrivers({}, RdmaStatus(_active_ports(), (), reason))


async def start_driver(name: str, device: torch.device, *, only_rdma: bool = False) -> RdmaDriver:
    """A driver on the running loop. `only_rdma` keeps UCX from choosing another path."""
    await asyncio.to_thread(driver.load if name == "ucx" else load_nixl)  # most of a second
    # With no verbs, that would leave UCX nothing to start with, and it would not say why.
    only_rdma = only_rdma and bool(_active_ports()) and _has_verbs(name)
    settings = await asyncio.to_thread(settings_for, pci_address(device), only_rdma, os.environ)
    memory.select_device(device)
    return UcxWorker(settings) if name == "ucx" else Agent(settings)


async def select(transport: str, require: str | None, device: torch.device) -> StartedDrivers:
    """Raises only if the options rule TCP out, and nothing else can be had."""
    check_memory([device], require)
    drivers, obstacles = await _start_candidates(transport, require, device)
    with_rdma = tuple(name for name in drivers if name not in obstacles)
    obstacle = "" if with_rdma else "; ".join(dict.fromkeys(obstacles.values()))
    kept = with_rdma if with_rdma or require else tuple(drivers)[:1]
    await _close(drivers[name] for name in drivers if name not in kept)
    if not kept and require is not None:
        raise TransportError(f'require="{require}" cannot be met: {obstacle}')
    if not kept and transport != "auto":
        raise TransportError(obstacle)
    if not kept:
        log_once(f"using TCP, because {obstacle}")
    elif _active_ports() and obstacle:
        log_once(f"not using RDMA, because {obstacle}")
    for name in kept:
        if device.type == "cuda" and not memory.moves_cuda(drivers[name].resources):
            log_once(f"copying through host memory, because {_no_cuda(name)}")
    status = RdmaStatus(_active_ports(), with_rdma, obstacle)
    return StartedDrivers({name: drivers[name] for name in kept}, status)


def check_route(route: Route, require: str | None, peer: str) -> None:
    """Raise if the path that a link really took falls short of the requirement."""
    if require is not None and not route.rdma:
        remedy = "Both hosts need an active port on one fabric, and a UCX with verbs"
    elif require == "gpudirect" and not route.gpudirect:
        remedy = "The NIC cannot reach GPU memory: load nvidia_peermem, or use a dma-buf driver"
    else:
        return
    raise TransportError(
        f'require="{require}" cannot be met: the link with {printable(peer)} runs over '
        f"{printable(str(route))}. {remedy}; run `sparsesync doctor` on each side"
    )


def check_memory(devices: Iterable[torch.device], require: str | None) -> None:
    """A route was probed from one device. It says nothing of weights that are on the host."""
    for device in devices:
        if require == "gpudirect" and device.type != "cuda":
            raise TransportError(
                f'require="gpudirect" cannot be met: the weights are on {device}, not on a GPU. '
                'Use require="rdma"'
            )


def why_no_rdma(name: str, resources: list[str]) -> str | None:
    """The reason and the remedy, if a driver that found these resources cannot use RDMA."""
    if any(map(is_rdma, resources)):
        return None
    ports, active = rdma_ports(), _active_ports()
    if not ports:
        return "this host has no RDMA device: load its driver, or pass it into the container"
    if not active:
        states = ", ".join(f"{port.name} is {port.state}" for port in ports)
        return f"no RDMA port is active ({states}): check the cable and the subnet manager"
    if not _has_verbs(name):
        return f"this host has RDMA ({active}), but its UCX has no verbs: {library.GET_VERBS}"
    limits = [f"{k}={os.environ[k]}" for k in ("UCX_TLS", "UCX_NET_DEVICES") if k in os.environ]
    remedy = " and ".join(limits) or "that /dev/infiniband is accessible and rdma-core is installed"
    user = "UCX" if name == "ucx" else "NIXL's UCX"
    return printable(f"{user} does not use this host's RDMA ports ({active}): check {remedy}")


async def _start_candidates(
    transport: str, require: str | None, device: torch.device
) -> tuple[dict[str, RdmaDriver], dict[str, str]]:
    """The drivers that started, and what keeps each candidate from RDMA."""
    names = [transport]
    if transport == "auto":
        names = ["ucx", "nixl"] if _active_ports() and find_nixl() else ["ucx"]
    drivers: dict[str, RdmaDriver] = {}
    obstacles = {}
    for name in names:
        try:
            drivers[name] = await start_driver(name, device, only_rdma=require is not None)
        except TransportError as error:
            obstacles[name] = str(error)
            continue
        except BaseException:
            await _close(drivers.values())
            raise
        if reason := why_no_rdma(name, drivers[name].resources):
            obstacles[name] = reason
        elif require == "gpudirect" and not memory.moves_cuda(drivers[name].resources):
            obstacles[name] = _no_cuda(name)
    return drivers, obstacles


def _has_verbs(name: str) -> bool:
    folder = library.loaded_folder() if name == "ucx" else None
    return folder is None or library.has_verbs(folder)


async def _close(drivers: Iterable[RdmaDriver]) -> None:
    for one in drivers:
        await one.close()


def _active_ports() -> str:
    return ", ".join(port.name for port in rdma_ports() if port.active)


def _no_cuda(name: str) -> str:
    return f"{name} cannot use GPU memory: use a build with CUDA, and keep cuda_copy in UCX_TLS"
