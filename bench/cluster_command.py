"""The options of `sparsesync bench cluster`."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sparsesync.bench.commands import (
    Density,
    Json,
    Require,
    Rounds,
    Size,
    Where,
    WorkloadName,
    fabric_plan,
    prepare,
    report,
)

METHODS = "auto", "index-value", "broadcast"


def cluster(
    workload: WorkloadName = "dense-8b",
    size: Size = None,
    density: Density = None,
    sizes: Annotated[str, Option(help="Of the fabric's messages.")] = "64,64KiB,4MiB,64MiB",
    device: Where = None,
    require: Require = None,
    rounds: Rounds = 5,
    json: Json = False,
    out: Annotated[Path, Option(help="For cluster.html, the JSON and the plots.")] = Path("report"),
) -> None:
    """The doctor, the fabric and a whole sync, in one report.

    Start it with torchrun or srun, on two hosts or more. Rank 0 is the trainer, and the others
    are engines. It exits with status 1 if it found a problem.
    """
    from sparsesync.bench import cluster_report, setting
    from sparsesync.bench.cases import METHODS as LABELS
    from sparsesync.bench.cases import Case, CaseEntry
    from sparsesync.bench.launch import RankJob, launch
    from sparsesync.bench.world import launched
    from sparsesync.engine.transport.select import check_options

    place = launched()
    prepare(None if place and place.rank else out)
    check_options("auto", require)
    kind, ranks = setting.device_type(device), place.size if place else 2
    source = setting.one_source(workload, size, density, kind, models=5 + 2 * len(METHODS))
    entries = [CaseEntry(LABELS[method], method, source) for method in METHODS]
    engines = ranks - 1
    label = f"1 trainer to {engines} engine{'s' * (engines > 1)}"
    case = Case(label, entries, rounds, subscribers=engines, link={"require": require})
    fabric = fabric_plan(sizes, None, require, rounds)
    job = RankJob("cluster", {"fabric": fabric, "sync": asdict(case)}, kind)
    result = report("cluster", partial(launch, job, ranks, False), json, out)
    if result and cluster_report.troubles(result):
        raise typer.Exit(1)
