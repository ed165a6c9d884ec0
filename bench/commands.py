"""`sparsesync bench`: the options of each benchmark. Each imports its work only when it runs."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sparsesync.bench import units
from sparsesync.bindings.cli import flags
from sparsesync.bindings.demo.command import ModelOption, RateOption
from sparsesync.bindings.terminal.display import ShowStatus, progress
from sparsesync.control.errors import UsageError

app = typer.Typer(no_args_is_help=True, help="Measure the codec, a whole sync, or the fabric.")


class DeviceKind(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


WorkloadName = Annotated[
    str, Argument(help="A folder of successive checkpoints, or dense-8b or moe-50k (simulated).")
]
ModelName = Annotated[str, Argument(help="dense-8b or moe-50k (simulated).")]
Size = Annotated[
    str | None, Option(help="Of a simulated model.", show_default="256MB, or what fits a GPU")
]
Density = Annotated[
    str | None,
    Option(help="The share of a simulated model that a step changes.", show_default="1%"),
]
Where = Annotated[
    DeviceKind | None, Option(help="Where the tensors are.", show_default="a GPU if any")
]
Rounds = Annotated[int, Option(min=1, help="Timed repeats, after the warm-up.")]
ThreadCount = Annotated[
    int | None, Option(min=1, help="For each process.", show_default="its share of the cores")
]
Require = Annotated[str | None, Option(help="Fail without rdma, or without gpudirect.")]
Json = Annotated[bool, Option("--json", help="Print every sample as JSON, in place of the tables.")]
Out = Annotated[Path | None, Option(help="A folder for the JSON and the plots.")]


def prepare(out: Path | None) -> None:
    """Fail now, rather than after minutes of measuring."""
    for module in "psutil", "xxhash", *(["matplotlib"] if out else []):
        if not importlib.util.find_spec(module):
            raise UsageError(f"the benchmarks need {module}: install sparsesync[bench]")
    if out:
        out.mkdir(parents=True, exist_ok=True)


def report(
    name: str,
    measure: Callable[[ShowStatus], dict[str, Any] | None],
    json: bool,
    out: Path | None,
    **more: object,
) -> dict[str, Any] | None:
    """Measure under a line of progress, and present the result. Of several ranks, one has it."""
    from sparsesync.bench import results

    with progress() as status:
        result = measure(status)
    if result:
        results.present(name, result | more, json, out)
    return result


def fabric_plan(sizes: str, rate: str | None, require: str | None, rounds: int) -> dict[str, Any]:
    return {
        "sizes": sorted(units.several(units.nbytes, sizes)),
        "bits_per_s": units.rate(rate or "unshaped"),
        "require": require,
        "rounds": rounds,
    }


@app.command()
def codec(
    workload: WorkloadName = "dense-8b",
    size: Size = None,
    density: Density = None,
    device: Annotated[DeviceKind | None, Option(help="Only here.", show_default="both")] = None,
    threads: Annotated[int, Option(min=1, help="For the host's kernels and torch.")] = 1,
    rounds: Rounds = 5,
    json: Json = False,
    out: Out = None,
) -> None:
    """Bytes and speed of one delta, beside other encodings."""
    prepare(out)
    import torch

    from sparsesync.bench import codec, results, setting
    from sparsesync.bench.workload import WorkloadSpec, open_workload
    from sparsesync.bench.world import launched

    if (place := launched()) and place.rank:
        return  # one process is enough, and more would compete with it
    torch.set_num_threads(threads)
    best, runs = setting.device_type(device), []
    with progress() as status:
        for kind in [best] if device else dict.fromkeys(["cpu", best]):
            sizes, densities = setting.simulation(workload, size, density, kind, models=4)
            for source in (WorkloadSpec(workload, s, d) for s in sizes for d in densities):
                runs.append(
                    codec.measure(open_workload(source), torch.device(kind), rounds, status)
                )
    results.present("codec", {"runs": runs}, json, out)


@app.command()
def formats(
    workload: WorkloadName = "dense-8b",
    size: Size = None,
    density: Density = None,
    json: Json = False,
) -> None:
    """Bytes of an update when the engine serves FP8 or FP4."""
    prepare(None)
    from sparsesync.bench import formats, setting
    from sparsesync.bench.workload import WorkloadSpec, open_workload

    sizes, densities = setting.simulation(workload, size, density, "cpu", models=3)
    for source in (WorkloadSpec(workload, s, d) for s in sizes for d in densities):
        report("formats", partial(formats.measure, open_workload(source)), json, None)


@app.command()
def sync(
    workload: WorkloadName = "dense-8b",
    rate: Annotated[
        str | None,
        Option(
            help="Use TCP on a private link of this rate, such as 200mbit, 1gbit or unshaped.",
            show_default="the real path",
        ),
    ] = None,
    size: Size = None,
    density: Density = None,
    bucket_size: Annotated[str | None, Option(help="Such as 4MiB.")] = None,
    subscribers: Annotated[
        str | None, Option(help="Rollout processes.", show_default="1, or all other ranks")
    ] = None,
    methods: Annotated[
        str, Option(help="Also: compact. The others are compared with the first.")
    ] = "auto,plain,dense,index-value,broadcast",
    profile: Annotated[Path | None, Option(help="Settings for the method auto.")] = None,
    pool: Annotated[str, Option(help="Which of the profile's pools.")] = "default",
    device: Where = None,
    transport: flags.TransportName = "auto",
    require: Require = None,
    threads: ThreadCount = None,
    rounds: Rounds = 9,
    idle: Annotated[float, Option(min=0, max=600, help="Seconds of idling to watch.")] = 2,
    json: Json = False,
    out: Out = None,
) -> None:
    """Time from publish to the last commit, beside broadcasts.

    To sweep --rate, --size, --density, --bucket-size or --subscribers, give it several values,
    with commas between.
    """
    prepare(out)
    from sparsesync.bench import setting, sweep
    from sparsesync.bench.launch import RankJob, launch
    from sparsesync.bench.world import launched
    from sparsesync.engine.transport.select import check_options

    check_options(transport, require)
    place, kind = launched(), setting.device_type(device)
    names = units.several(sweep.method, methods)
    counts = units.several(units.count, subscribers or str(place.size - 1 if place else 1))
    models = 5 + len(names) * (1 + (1 if place else max(counts)))
    sizes, densities = setting.simulation(workload, size, density, kind, models)
    values: dict[str, list[Any]] = {
        "link rate": units.several(units.rate, rate or "unshaped"),
        "density": densities,
        "bucket size": units.several(units.nbytes, bucket_size) if bucket_size else [None],
        "model size": sizes,
        "subscribers": counts,
    }
    link: dict[str, Any] = {"transport": transport, "require": require}
    if profile:
        link["pool"] = sweep.pool_settings(profile, pool)
    cases = sweep.cases(workload, names, values, rounds=rounds, idle_s=idle, link=link)
    job = RankJob("sync", list(map(asdict, cases)), kind, threads)
    report(
        "sync",
        partial(launch, job, 1 + max(counts), rate is not None),
        json,
        out,
        swept=sweep.swept(values),
    )


@app.command()
def gpu(
    workload: ModelName = "dense-8b",
    size: Size = None,
    density: Density = None,
    device: Where = None,
    rounds: Rounds = 5,
    json: Json = False,
    out: Out = None,
) -> None:
    """Kernels, whole and resharded syncs, and decoding beside one, against index + value."""
    prepare(out)
    from sparsesync.bench import gpu, setting
    from sparsesync.bench.launch import RankJob, launch

    setting.check_one_machine()
    kind = setting.device_type(device)
    source = setting.one_source(setting.architecture(workload), size, density, kind, models=4)
    job = RankJob("gpu", {"source": asdict(source), "rounds": rounds}, kind)
    report("gpu", partial(launch, job, gpu.RANKS, False), json, out)


@app.command()
def overhead(
    workload: ModelName = "dense-8b",
    size: Annotated[str, Option(help="Of the model on the GPU, at most.")] = "17GB",
    batch_size: Annotated[
        str | None, Option(help="The weights that a call covers.", show_default="a GPU's, 512MiB")
    ] = None,
    rounds: Rounds = 20,
    json: Json = False,
    out: Out = None,
) -> None:
    """The CPU that a GPU's update spends outside the kernels. It needs no GPU."""
    prepare(out)
    import torch

    from sparsesync.bench import overhead, results, setting
    from sparsesync.engine.settings import GPU_BATCH_BYTES

    torch.set_num_threads(1)
    name, nbytes = setting.architecture(workload), units.nbytes(size)
    batches = units.several(units.nbytes, batch_size or f"{GPU_BATCH_BYTES},512MiB")
    runs = [overhead.measure(name, nbytes, batch_bytes, rounds) for batch_bytes in batches]
    results.present("overhead", {"runs": runs}, json, out)


@app.command()
def fabric(
    sizes: Annotated[str, Option(help="Of the messages.")] = "64,4KiB,64KiB,1MiB,4MiB,64MiB",
    rate: Annotated[str | None, Option(help="Use TCP on a private link of this rate.")] = None,
    device: Annotated[DeviceKind | None, Option(help="cpu leaves out GPU memory.")] = None,
    require: Require = None,
    rounds: Rounds = 5,
    json: Json = False,
    out: Out = None,
) -> None:
    """Latency and bandwidth of UCX and NIXL by message size."""
    plan = fabric_plan(sizes, rate, require, rounds)
    prepare(out)
    from sparsesync.bench import setting
    from sparsesync.bench.launch import RankJob, launch
    from sparsesync.engine.transport.select import check_options

    check_options("ucx", require)
    job = RankJob("fabric", plan, setting.device_type(device))
    report("fabric", partial(launch, job, 2, rate is not None), json, out)


@app.command()
def targets(
    workload: WorkloadName,
    size: Size = None,
    rounds: Rounds = 7,
    idle: Annotated[float, Option(min=0.1, max=600, help="Seconds of idling to watch.")] = 5,
    json: Json = False,
    out: Out = None,
) -> None:
    """The codec, and syncs by link, size and number of tensors, as ratios within one run."""
    prepare(out)
    from sparsesync.bench import setting, targets

    source = setting.one_source(workload, size, None)
    setting.check_one_machine()
    report("targets", partial(targets.measure, source, rounds, idle), json, out)


@app.command()
def costs(
    workload: WorkloadName = "dense-8b",
    size: Size = None,
    density: Density = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """The bytes of resharding, recovery and growth; snapshot-free memory; planning time."""
    prepare(out)
    from sparsesync.bench import setting
    from sparsesync.bench.launch import RankJob, launch

    setting.check_one_machine()
    job = RankJob("costs", asdict(setting.one_source(workload, size, density)), "cpu", threads=1)
    report("costs", partial(launch, job, 2, False), json, out)


@app.command()
def store(
    versions: Annotated[int, Option(min=1, max=10_000, help="In the shorter run.")] = 50,
    anchor_every: Annotated[int, Option(min=1, help="Deltas between anchors.")] = 50,
    rounds: Rounds = 7,
    json: Json = False,
    out: Out = None,
) -> None:
    """What a new reader of a store pays when the run has ten times the versions."""
    prepare(out)
    from sparsesync.bench import store_reading

    report("store", partial(store_reading.measure, versions, anchor_every, rounds), json, out)


@app.command()
def tensors(
    count: Annotated[int, Option(min=1, max=1_000_000, help="Of small tensors.")] = 50_000,
    rounds: Rounds = 5,
    json: Json = False,
    out: Out = None,
) -> None:
    """What a model of many tensors costs diff, and the event loops while they connect."""
    prepare(out)
    import torch

    from sparsesync.bench import many_tensors

    torch.set_num_threads(1)
    report("tensors", partial(many_tensors.measure, count, rounds), json, out)


@app.command("workload")
def describe(
    workload: WorkloadName,
    size: Size = None,
    density: Density = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """What a step changes by exponent, beside the simulation."""
    prepare(out)
    from sparsesync.bench import codec, results, setting
    from sparsesync.bench.workload import open_workload

    source = setting.one_source(workload, size, density)
    results.present("workload", codec.describe(open_workload(source)), json, out)


@app.command()
def record(
    folder: Annotated[Path, Argument(help="Where the checkpoints go.")],
    model: ModelOption = None,
    warmup: Annotated[int, Option(min=0, help="Steps before the first checkpoint.")] = 20,
    steps: Annotated[int, Option(min=1, help="Steps after it.")] = 4,
    lr: RateOption = 1e-5,
) -> None:
    """Save successive checkpoints of a real GRPO run."""
    from sparsesync.bench.record import record

    with progress() as status:
        record(folder, model, warmup, steps, lr, status)


@app.command()
def show(file: Annotated[Path, Argument(help="A benchmark's JSON.")], out: Out = None) -> None:
    """The tables and plots of a saved result."""
    prepare(out)
    from sparsesync.bench import results

    results.show_saved(file, out)
