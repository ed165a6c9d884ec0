"""What `sparsesync doctor` checks. Each finding that is not OK carries its remedy."""

from __future__ import annotations

import asyncio
import ctypes
import enum
import importlib.metadata
import re
import resource
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import uvloop

from sparsesync.bindings.terminal.display import size
from sparsesync.control.errors import TransportError, UsageError
from sparsesync.control.net import host
from sparsesync.control.net.access import Access
from sparsesync.control.tasks import Together
from sparsesync.engine.settings import PEER_TIMEOUT_S
from sparsesync.engine.transport.network import Network
from sparsesync.engine.transport.nixl import library as nixl
from sparsesync.engine.transport.select import start_driver, why_no_rdma
from sparsesync.engine.transport.trial import LaneTrial, TrialOutcome
from sparsesync.engine.transport.ucx import driver, library, memory
from sparsesync.engine.transport.ucx.fabric import (
    SYSFS,
    RdmaPort,
    has_peer_memory,
    nearest_ports,
    rdma_ports,
)
from sparsesync.engine.transport.ucx.route import is_rdma
from sparsesync.engine.transport.ucx.settings import pci_address
from sparsesync.kernels.select import kernels_for

TRIAL_SECONDS = 60
_DMA_BUF_SUPPORTED = 124  # CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED


class Severity(enum.StrEnum):
    OK = "ok"
    NOTE = "note"  # A faster path needs hardware that this host does not have.
    PROBLEM = "problem"  # This host could do better, or will fail.


@dataclass(frozen=True)
class Finding:
    check: str
    status: Severity
    detail: str
    remedy: str = ""


def examine() -> list[Finding]:
    ports = rdma_ports()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    rules = check_rules()
    findings = [
        rules,
        *(check_transports(ports, gpus) if rules.status is Severity.OK else ()),
        *check_ports(ports),
        check_memlock(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], bool(ports)),
        *check_gpus(gpus, ports),
        check_gpudirect(bool(gpus and ports), bool(gpus) and _has_dma_buf()),
        *check_cuda_builds(torch.version.cuda, _installed_versions()),
    ]
    return findings + [check_kernels(device) for device in (torch.device("cpu"), *gpus[:1])]


def check_rules() -> Finding:
    try:
        allowed, interface = host.allowed_ports(), host.chosen_interface()
    except UsageError as error:
        return Finding("network", Severity.PROBLEM, str(error), "correct the variable, or unset it")
    ports = f"ports {allowed[0]} to {allowed[-1]}" if allowed else "any port"
    address = host.interfaces()[interface][0] if interface else host.own_address()
    detail = f"reached at {address}; may open {ports} on {interface or 'any interface'}"
    return Finding("network", Severity.OK, detail)


def check_transports(ports: list[RdmaPort], gpus: list[torch.device]) -> Iterator[Finding]:
    device = gpus[0] if gpus else torch.device("cpu")
    found: dict[str, list[str]] = {}
    failures = {}
    for name in ("ucx", "nixl"):
        try:
            found[name] = uvloop.run(_survey(name, device))
        except TransportError as error:
            failures[name] = str(error)
    reasons = {name: why_no_rdma(name, resources) for name, resources in found.items()}
    with_rdma = [name for name in found if reasons[name] is None]

    if "ucx" in found:
        yield Finding("UCX", Severity.OK, f"{driver.version()}, from {library.loaded_folder()}")
        yield Finding("transports", Severity.OK, " ".join(found["ucx"]))
        yield from check_ucx_on_gpus(found["ucx"], library.loaded_folder()) if gpus else ()
    else:
        status = Severity.NOTE if with_rdma else Severity.PROBLEM
        yield Finding("UCX", status, "not usable", failures["ucx"])
    if "nixl" in found:
        detail = f"with UCX {nixl.load().ucx.version}: {' '.join(found['nixl'])}"
        yield Finding("NIXL", Severity.OK, detail)
    else:
        yield Finding("NIXL", Severity.NOTE, "not usable", failures["nixl"])

    if with_rdma:
        ways = (f"{name}: {' '.join(filter(is_rdma, found[name]))}" for name in with_rdma)
        yield Finding("RDMA", Severity.OK, "; ".join(ways))
    elif found:
        cause, _, remedy = str(reasons.get("nixl") or reasons["ucx"]).partition(": ")
        yield Finding("RDMA", Severity.PROBLEM if ports else Severity.NOTE, cause, remedy)
    for name in found:
        yield _check_transfer("transfer" if name == "ucx" else "NIXL transfer", name, None, device)
    for name in with_rdma[:1]:
        yield _check_transfer("RDMA transfer", name, "rdma", device)


def check_ucx_on_gpus(resources: list[str], folder: Path | None) -> Iterator[Finding]:
    if unloaded := library.unloaded_cuda_modules(folder) if folder else []:
        detail = f"UCX could not load {' or '.join(path.name for path in unloaded)}"
        remedy = (
            f"`ldd {unloaded[0]}` names what is missing. With conda, add cuda-cudart and "
            f"cuda-version={(torch.version.cuda or '13').partition('.')[0]}"
        )
        yield Finding("UCX on GPUs", Severity.PROBLEM, detail, remedy)
    elif not memory.moves_cuda(resources):
        detail = "UCX cannot use GPU memory, so buckets are copied through the host"
        remedy = "use a UCX built with CUDA, and keep cuda_copy in UCX_TLS"
        yield Finding("UCX on GPUs", Severity.PROBLEM, detail, remedy)


async def _survey(name: str, device: torch.device) -> list[str]:
    started = await start_driver(name, device)
    await started.close()
    return started.resources


def _check_transfer(check: str, name: str, require: str | None, device: torch.device) -> Finding:
    remedy = "run again with UCX_LOG_LEVEL=info to see what UCX tried"
    network = Network(Access.of(secrets.token_hex()), name, require, PEER_TIMEOUT_S)
    try:
        outcome = uvloop.run(_transfer(LaneTrial(network, device, round_s=0)))
    except (OSError, RuntimeError) as error:
        return Finding(check, Severity.PROBLEM, str(error) or "it did not finish in time", remedy)
    route = outcome.route
    if not outcome.is_exact:
        return Finding(check, Severity.PROBLEM, f"bytes changed on their way over {route}", remedy)
    detail = f"{size(outcome.bucket_bytes)} of {device} memory within this host, over {route}"
    return Finding(check, Severity.OK, detail + (", with GPUDirect" if route.gpudirect else ""))


async def _transfer(trial: LaneTrial) -> TrialOutcome:
    address: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    async with asyncio.timeout(TRIAL_SECONDS), Together() as tasks:
        tasks.create_task(trial.listen("127.0.0.1:0", address.set_result))
        return await trial.connect(await address, lambda _: None)


def check_ports(ports: list[RdmaPort]) -> Iterator[Finding]:
    for port in ports:
        detail = f"{port.name} is {port.state}: {port.link_layer}, {port.rate or 'no rate'}"
        if port.active:
            yield Finding("port", Severity.OK, detail)
            continue
        remedy = "check the cable and the switch, and bring its interface up"
        if port.state in ("INIT", "ARMED"):
            remedy = "start a subnet manager (opensm) on the fabric"
        # Dual-port adapters often have only one port cabled.
        status = Severity.NOTE if any(other.active for other in ports) else Severity.PROBLEM
        yield Finding("port", status, detail, remedy)


def check_memlock(limit_bytes: int, has_rdma: bool) -> Finding:
    if limit_bytes == resource.RLIM_INFINITY:
        return Finding("memlock", Severity.OK, "unlimited")
    return Finding(
        "memlock",
        Severity.PROBLEM if has_rdma else Severity.NOTE,
        f"{limit_bytes >> 10} KiB; RDMA locks every buffer that it moves",
        "for RDMA, use `ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, "
        "or systemd's LimitMEMLOCK=infinity",
    )


def check_gpus(gpus: list[torch.device], ports: list[RdmaPort]) -> Iterator[Finding]:
    if not gpus:
        remedy = "for GPUs, install a CUDA build of torch"
        if torch.version.cuda:
            remedy = "for GPUs, check nvidia-smi and CUDA_VISIBLE_DEVICES"
        yield Finding("GPU", Severity.NOTE, f"torch {torch.__version__} sees none", remedy)
    for gpu in gpus:
        detail = f"{gpu}: {torch.cuda.get_device_name(gpu)}"
        if (address := pci_address(gpu)) and (nearest := nearest_ports(ports, address)):
            detail += f", nearest to {' '.join(port.name for port in nearest)}"
        yield Finding("GPU", Severity.OK, detail)


def check_gpudirect(has_hardware: bool, has_dma_buf: bool, sysfs: Path = SYSFS) -> Finding:
    if not has_hardware:
        remedy = "it needs a GPU and an RDMA adapter in one host"
        return Finding("GPUDirect", Severity.NOTE, "not available", remedy)
    if has_peer_memory(sysfs):
        return Finding("GPUDirect", Severity.OK, "a peer-memory module is loaded")
    if has_dma_buf:
        return Finding("GPUDirect", Severity.OK, "the GPU driver offers dma-buf")
    return Finding(
        "GPUDirect",
        Severity.PROBLEM,
        "neither peer memory nor dma-buf, so NICs cannot reach GPU memory",
        "run `modprobe nvidia_peermem`, or use NVIDIA's open kernel driver on Linux 5.12 or newer",
    )


def check_cuda_builds(torch_cuda: str | None, installed: dict[str, str]) -> Iterator[Finding]:
    """CuPy and ucxx come in one build per CUDA major version, which must be torch's."""
    major = torch_cuda and torch_cuda.partition(".")[0]
    for check, package in (("CuPy", "cupy"), ("ucxx", "ucxx")):
        matches = (re.fullmatch(rf"{package}(?:-cu(?:da)?(\d+)x?)?", name) for name in installed)
        builds = {match[0]: match[1] for match in matches if match}
        detail = ", ".join(f"{name} {installed[name]}" for name in builds) or "not installed"
        install = f"pip install 'sparsesync[cu{major or 13}]'"
        if not builds:
            yield Finding(check, Severity.PROBLEM if major else Severity.NOTE, detail, install)
        elif len(builds) > 1 or (major and not {*builds.values()} <= {major, None}):
            remedy = f"pip uninstall {' '.join(builds)} && {install}"
            yield Finding(check, Severity.PROBLEM, f"{detail}; torch has CUDA {torch_cuda}", remedy)
        else:
            yield Finding(check, Severity.OK, f"{detail}; torch has CUDA {torch_cuda or 'none'}")


def check_kernels(device: torch.device) -> Finding:
    check = "CUDA kernels" if device.type == "cuda" else "host kernels"
    try:
        name = kernels_for(device).name
    except RuntimeError as error:
        return Finding(check, Severity.PROBLEM, "not usable", str(error))
    return Finding(check, Severity.OK, name)


def _installed_versions() -> dict[str, str]:
    return {
        (package.name or "").lower().replace("_", "-"): package.version
        for package in importlib.metadata.distributions()
    }


def _has_dma_buf() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    value = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetAttribute(
        ctypes.byref(value), _DMA_BUF_SUPPORTED, 0
    )
    return not failed and bool(value.value)
