"""The headline ratios, all measured in one run, with one thread for each process."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import psutil
import torch

from sparsesync.bench import codec
from sparsesync.bench.cases import METHODS, Case, CaseEntry
from sparsesync.bench.figures import Figure, figure, paired, target
from sparsesync.bench.launch import RankJob, launch
from sparsesync.bench.model import nbytes_of
from sparsesync.bench.tables import Result
from sparsesync.bench.workload import WorkloadSpec, open_workload
from sparsesync.bindings.terminal.display import ShowStatus, size
from sparsesync.control.errors import UsageError

#: Each link's rate, the rounds that dense broadcast gets on it, and the lead to reach over that.
LINKS = {
    "200 Mbit/s": (200e6, 2, 75),
    "1 Gbit/s": (1e9, 3, 15),
    "unshaped loopback": (None, None, 1),
}
#: Ten copies each for the trainer, its snapshot and the rollout, and room to work.
MEMORY_IN_MODELS = 42


def _cases(source: WorkloadSpec, rounds: int, idle_s: float) -> list[Case]:
    def entry(method: str, **variation: Any) -> CaseEntry:
        return CaseEntry(METHODS[method], method, replace(source, **variation))

    def pair(label: str, first: CaseEntry, second: CaseEntry) -> Case:
        return Case(label, [first, second], rounds, floor=False)

    sparse = [entry(method) for method in ("auto", "plain", "index-value")]
    return [
        *(
            Case(
                label,
                [*sparse, replace(entry("broadcast"), most_rounds=dense_rounds)],
                rounds,
                rate,
                idle_s=0 if rate else idle_s,
            )
            for label, (rate, dense_rounds, _) in LINKS.items()
        ),
        pair("10 times the bytes", entry("auto", copies=10), entry("auto")),
        pair("50,000 tensors", entry("auto", tensors=50_000), entry("auto", tensors=300)),
        pair("everything changed", entry("auto", scrambled=True), entry("dense", scrambled=True)),
    ]


def _ratios(coded: Result, synced: list[Result]) -> list[Result]:
    ours, cases = coded["encoders"]["sparsesync"], {case["label"]: case for case in synced}

    def ratio(label: str, above: int, below: int) -> Figure:
        entries = cases[label]["entries"]
        return paired(entries[above]["total_s"], entries[below]["total_s"])

    def over_floor(link: str) -> Figure:
        return paired(cases[link]["entries"][0]["total_s"], cases[link]["floor_s"])

    pauses = [pause for link in LINKS for pause in cases[link]["entries"][0]["pause_s"]]
    copies = [copy for link in LINKS for copy in cases[link]["copy_s"]]
    idle = figure([100 * cases["unshaped loopback"]["idle_share"]])
    return [
        target("diff, in copies", paired(ours["encode_s"], coded["copy_s"]), most=3),
        target("patch, in copies", paired(ours["apply_s"], coded["copy_s"]), most=2.5),
        *(
            target(f"lead over dense broadcast, {link}", ratio(link, 3, 0), least=lead)
            for link, (_, _, lead) in LINKS.items()
        ),
        *(target(f"lead over index + value, {link}", ratio(link, 2, 0), least=4) for link in LINKS),
        *(target(f"lead over our plain form, {link}", ratio(link, 1, 0)) for link in LINKS),
        target("commit pause, in copies", paired(pauses, copies), most=0.6),
        *(target(f"sync over its floor, {link}", over_floor(link), most=1.25) for link in LINKS),
        target("time for 10 times the bytes", ratio("10 times the bytes", 0, 1), most=11),
        target("time for 50,000 tensors over 300", ratio("50,000 tensors", 0, 1), most=1.5),
        target("everything changed, over our dense", ratio("everything changed", 0, 1), most=1.3),
        target("idle and connected, % of a core", idle, most=1),
    ]


def measure(source: WorkloadSpec, rounds: int, idle_s: float, status: ShowStatus) -> Result:
    workload = open_workload(source)
    needed, free = MEMORY_IN_MODELS * nbytes_of(workload.specs), psutil.virtual_memory().available
    if needed > free:
        raise UsageError(f"ten times this model needs {size(needed)}, and {size(free)} is free")
    plan = [asdict(case) for case in _cases(source, rounds, idle_s)]
    synced = launch(RankJob("sync", plan, "cpu", threads=1), 2, True, status)
    assert synced is not None
    torch.set_num_threads(1)
    coded = codec.measure(workload, torch.device("cpu"), rounds, status, baselines=False)
    return synced | {"codec": coded, "targets": _ratios(coded, synced["cases"])}
