"""A cluster's first ten minutes: the doctor, the fabric and a whole sync, in one job.

A part that fails does not end the job: its error goes into the report, beside the other parts.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import asdict

import uvloop

from sparsesync.bench import fabric, sync
from sparsesync.bench.cases import Case
from sparsesync.bench.tables import Result
from sparsesync.bench.world import World
from sparsesync.bindings.cli.doctor_checks import Finding, Severity, examine
from sparsesync.bindings.cli.doctor_link import examine_link
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import Error
from sparsesync.control.net.access import Access
from sparsesync.control.net.sockets import join_address
from sparsesync.engine.settings import PEER_TIMEOUT_S
from sparsesync.engine.transport.network import Network


def run(world: World, plan: Result, status: ShowStatus) -> Result:
    partners = _partners(world.machines)
    pair = 0, partners[0]
    case = Case.of(plan["sync"])

    def measure_sync(members: World) -> Result:
        return {"device": world.device.type, "cases": [sync.run_case(members, case, status)]}

    def measure_link(members: World) -> Result:
        status(f"examining the link to {members.machines[1]}")
        return _examine_link(members, plan["fabric"]["require"])

    status("examining each host")
    return {
        "ranks": world.size,
        "pair": [world.machines[rank] for rank in pair],
        "hosts": _examine_hosts(world),
        "links": {world.machines[rank]: _part(world, (0, rank), measure_link) for rank in partners},
        "fabric": _part(world, pair, lambda members: fabric.run(members, plan["fabric"], status)),
        "sync": _part(world, range(world.size), measure_sync),
    }


def _partners(machines: Sequence[str]) -> list[int]:
    """The first rank on each machine but rank 0's; on one machine, the second rank."""
    return [machines.index(name) for name in dict.fromkeys(machines)][1:] or [1]


async def _start_transports(world: World, require: str | None) -> None:
    network = Network(Access.of(world.token), "auto", require, PEER_TIMEOUT_S)
    async with network.alone(world.device):
        pass


def _examine_link(pair: World, require: str | None) -> Result:
    leads = pair.rank == 0
    if not leads:  # Failing here releases the other rank, which would otherwise wait for a trial.
        uvloop.run(_start_transports(pair, require))
    report = examine_link(
        join_address(pair.addresses[0], 0) if leads else pair.share(None),
        listening=leads,
        device=pair.device,
        require=require,
        token=pair.token,
        on_listening=pair.share,
    )
    return asdict(report)


def _examine_host() -> list[Result]:
    try:
        findings = examine()
    except Exception as error:  # Whatever is wrong with one host, the report must name it.
        findings = [Finding("doctor", Severity.PROBLEM, f"it could not finish: {_cause(error)}")]
    return [asdict(finding) for finding in findings]


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _examine_hosts(world: World) -> dict[str, list[Result]]:
    is_first = world.machines.index(world.machines[world.rank]) == world.rank
    findings = world.gather(_examine_host() if is_first else None)
    return {host: found for host, found in zip(world.machines, findings, strict=True) if found}


def _part(world: World, ranks: Sequence[int], work: Callable[[World], Result]) -> Result:
    """What `work` gave on rank 0, or else each rank's error. All ranks call this."""
    result: Result = {}
    failure = None
    if members := world.among(ranks):
        try:
            result = work(members)
        except Exception as error:
            failure = f"rank {world.rank} on {world.machines[world.rank]}: {_cause(error)}"
        # Freeing the groups closes their connections, which releases ranks that wait for this one.
        members.leave()
        del members
        gc.collect()
    errors = [text for text in world.gather(failure) if text]
    # gloo's errors come from ranks that were released, and would only bury the cause.
    causes = [text for text in errors if "/gloo/" not in text]
    return {"errors": causes or errors} if errors else result
