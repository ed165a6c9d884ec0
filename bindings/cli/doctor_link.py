"""`sparsesync doctor` between two hosts: the route, the bandwidth, and what to do about them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import uvloop

from sparsesync.bindings.cli.doctor_checks import Finding, Severity
from sparsesync.bindings.terminal.display import size
from sparsesync.control.errors import TransportError, UsageError, printable
from sparsesync.control.net.access import TLS, Access
from sparsesync.engine import settings
from sparsesync.engine.transport.network import Network
from sparsesync.engine.transport.trial import LaneTrial, TrialOutcome

#: Below this share of the port's rate, something is amiss.
POOR_SHARE = 0.5


@dataclass(frozen=True)
class LinkReport:
    peer: str
    route: str
    rdma: bool
    gpudirect: bool
    #: Where this end kept the buckets.
    device: str
    bucket_bytes: int
    bytes_per_s: float
    #: The stated rate of the slower end's ports. None within a host, or if neither states one.
    port_bytes_per_s: float | None
    copied_bytes: int
    findings: tuple[Finding, ...]


def examine_link(
    address: str,
    *,
    listening: bool,
    device: torch.device | str | None = None,
    bucket_bytes: int | None = None,
    transport: str = "auto",
    require: str | None = None,
    token: str | None = None,
    tls: TLS | None = None,
    insecure: bool = False,
    timeout_s: float = 120.0,
    on_listening: Callable[[str], None] | None = None,
) -> LinkReport:
    """Move buckets as a run would. Call it on both hosts, in either order.

    Args:
        address: Where to listen, or where the other side does.
        listening: True on the trainer's side, which sends.
        device: Where the weights will be. Default: the current GPU, if there is one.
        bucket_bytes: The listening side's value wins. Default: a run's, on that side's device.
        transport, require, token, tls, insecure: As for a publisher.
        timeout_s: For the whole trial, the wait for the other side included.
        on_listening: Is given the address that the other side should connect to.

    Raises TransportError if no link opens in time.
    """
    settings.check_bucket_size("the bucket size", bucket_bytes)
    access = Access.of(token, tls, insecure)
    network = Network(access, transport, require, settings.PEER_TIMEOUT_S)
    trial = LaneTrial(network, _device(device), bucket_bytes)
    failures = [TransportError("no peer completed a trial")]

    def note(error: TransportError) -> None:
        failures[:] = [error]

    async def run() -> TrialOutcome:
        async with asyncio.timeout(settings.seconds("timeout", timeout_s)):
            if listening:
                return await trial.listen(address, on_listening or (lambda _: None))
            return await trial.connect(address, note)

    try:
        outcome = uvloop.run(run())
    except TimeoutError:
        raise TransportError(f"the trial did not end in {timeout_s:g} s: {failures[0]}") from None
    return LinkReport(
        outcome.peer,
        str(outcome.route),
        outcome.route.rdma,
        outcome.route.gpudirect,
        str(trial.device),
        outcome.bucket_bytes,
        outcome.bytes_per_s,
        outcome.port_bytes_per_s,
        outcome.copied_bytes,
        tuple(judge(outcome, trial.device)),
    )


def judge(outcome: TrialOutcome, device: torch.device) -> Iterator[Finding]:
    route = outcome.route
    detail = printable(f"{route}, with {outcome.peer}")
    if route.rdma or route.is_local:
        yield Finding("route", Severity.OK, detail)
    elif outcome.has_ports:
        detail += ", although both hosts have RDMA ports"
        yield Finding("route", Severity.PROBLEM, detail, outcome.obstacle)
    else:
        yield Finding("route", Severity.NOTE, f"{detail}: no RDMA", outcome.obstacle)
    if not outcome.is_exact:
        remedy = "do not train over this route: report it, with `sparsesync doctor` from each host"
        yield Finding("bytes", Severity.PROBLEM, "buckets changed on their way", remedy)
    if device.type == "cuda" and route.rdma and not route.gpudirect:
        detail = "buckets pass through host memory on their way to the NIC"
        remedy = "load nvidia_peermem or use a dma-buf driver, and a UCX built with CUDA"
        yield Finding("GPUDirect", Severity.PROBLEM, detail, remedy)
    yield _judge_bandwidth(outcome, device)


def _judge_bandwidth(outcome: TrialOutcome, device: torch.device) -> Finding:
    detail = f"{size(outcome.bytes_per_s)}/s, in buckets of {size(outcome.bucket_bytes)}"
    detail += f" of {device} memory"
    if outcome.port_bytes_per_s is None:
        return Finding("bandwidth", Severity.OK, f"{detail}; there is no port's rate to compare")
    share = outcome.bytes_per_s / outcome.port_bytes_per_s
    detail += f": {share:.0%} of the port's {size(outcome.port_bytes_per_s)}/s"
    if share >= POOR_SHARE:
        return Finding("bandwidth", Severity.OK, detail)
    remedies = ["try a larger bucket_size"] * (outcome.bucket_bytes < 16 * settings.MIB)
    if outcome.route.rdma:
        remedies += [
            "run on the socket, and the GPU, nearest to the NIC",
            "check the NIC's PCIe width and ACS with `lspci -vv`",
            "compare with ib_read_bw, to tell the fabric from this library",
        ]
        return Finding("bandwidth", Severity.PROBLEM, detail, "; ".join(remedies))
    remedies.append("one TCP connection seldom fills a fast port: raise the pool's streams")
    return Finding("bandwidth", Severity.NOTE, detail, "; ".join(remedies))


def _device(asked: torch.device | str | None) -> torch.device:
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(asked.strip().lower() if isinstance(asked, str) else asked)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"the device must be cpu or one of this host's {torch.cuda.device_count()} GPUs, "
            f"such as cuda:0, not '{printable(str(asked), 100)}'"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
