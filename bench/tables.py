"""Results as plain text. Tables are never wrapped or cut, so that they can be pasted anywhere."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean, median
from typing import Any

from sparsesync.bench.figures import Figure, figure, paired, percentile
from sparsesync.bindings.terminal import display
from sparsesync.bindings.terminal.display import duration, number, size

Result = dict[str, Any]
LEGEND = "Medians, with the range in brackets; ratios are taken within each round."


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Set off by empty lines, with a rule under the headings."""
    heading, *lines = display.table(headings, rows)
    yield from ("", heading, "-" * max(map(len, [heading, *lines])), *lines, "")


def machines(result: Result) -> Iterator[str]:
    for machine in result["machines"]:
        parts = [machine["processor"], f"{machine['cores']} cores", size(machine["memory_bytes"])]
        parts += [*dict.fromkeys(machine["gpus"]), *machine["rdma_ports"]]
        yield f"{machine['host']}: {', '.join(parts)}; load {machine['load']:.1f}"
        yield ", ".join(f"{name} {version}" for name, version in machine["versions"].items())


def _heading(run: Result) -> str:
    return (
        f"{run['workload']}: {run['tensors']:,} tensors, {size(run['dense_bytes'])}, "
        f"{run['density']:.3%} changed"
    )


def _codec_run(run: Result) -> Iterator[str]:
    copies = run["copy_s"]

    def volume(nbytes: float) -> list[str]:
        return [f"{nbytes / run['changed']:.3f}", number(run["dense_bytes"] / nbytes)]

    def speed(seconds: list[float]) -> list[str]:
        return [duration(median(seconds)), paired(seconds, copies).show()]

    yield f"{_heading(run)}; kernels: {run['kernels']}; threads: {run['threads']}"
    rows = [
        [name, *volume(found["nbytes"][0]), *speed(found["encode_s"]), *speed(found["apply_s"])]
        for name, found in run["encoders"].items()
    ]
    rows += [[name, *volume(n), "", "", "", ""] for name, n in run["entropies"].items() if n]
    rows.append(["a copy", *volume(run["dense_bytes"]), duration(median(copies)), "1", "", ""])
    headings = "encoding", "B/change", "vs dense", "encode", "in copies", "apply", "in copies"
    yield from table(headings, rows)
    stages = ((stage, run["stages"][f"{stage}_s"]) for stage in ("pack", "unpack", "commit"))
    rows = [[name, figure(s).show(duration), paired(s, copies).show()] for name, s in stages]
    yield from list(table(["kernels alone", "time", "in copies"], rows))[1:]
    yield from run["notes"]


def _codec(result: Result) -> Iterator[str]:
    for run in result["runs"]:
        yield from _codec_run(run)
    yield f"{LEGEND} Every round trip was checked bit for bit."


def _optional(nbytes: float | None) -> str:
    return "n/a" if nbytes is None else size(max(nbytes, 0))


def _case(case: Result) -> Iterator[str]:
    entries, first = case["entries"], case["entries"][0]
    alike = len({entry["workload"] for entry in entries}) == 1
    names = [entry["label" if alike else "workload"] for entry in entries]
    about = f": {first['workload']}, {first['tensors']:,} tensors, {size(first['dense_bytes'])}"
    yield f"== {case['label']}{about if alike else ''}"
    times = [
        [
            name,
            figure(entry["total_s"]).show(duration),
            duration(percentile(entry["total_s"], 99)),
            paired(entry["total_s"], first["total_s"]).show() if entry is not first else "1",
            duration(median(entry["stall_s"])),
            duration(median(entry["pause_s"])),
            str(len(entry["total_s"])),
        ]
        for name, entry in zip(names, entries, strict=True)
    ]
    yield from table(["method", "sync, p50", "p99", "vs first", "stall", "pause", "rounds"], times)
    costs = [
        [
            name,
            size(median(entry["wire_bytes"])),
            _optional(
                None if None in entry["interface_bytes"] else median(entry["interface_bytes"])
            ),
            size(median(entry["copied_bytes"])),
            _optional(entry["trainer_peak_bytes"]),
            _optional(entry["rollout_peak_bytes"]),
            entry["transport"],
        ]
        for name, entry in zip(names, entries, strict=True)
    ]
    headings = "method", "sent", "interface", "copied", "trainer peak", "rollout peak", "transport"
    yield from list(table(headings, costs))[1:]
    if "floor_s" in case:
        yield (
            f"Floor: {figure(case['floor_s']).show(duration)}; {first['label']} takes "
            f"{paired(first['total_s'], case['floor_s']).show()} times that. "
            f"A copy: {duration(median(case['copy_s']))}."
        )
    if case["idle_share"] is not None:
        yield f"Idle and connected: {case['idle_share']:.2%} of a core in the busiest process."
    if "floor_s" in case or case["idle_share"] is not None:
        yield ""


def _sync(result: Result) -> Iterator[str]:
    for case in result["cases"]:
        yield from _case(case)
    yield f"Weights on {result['device']}; threads for each process: {result['threads']}."
    yield f"{LEGEND} Every sync was checked bit for bit."


def _fabric(result: Result) -> Iterator[str]:
    for path in result["paths"]:
        copied = f", {size(path['copied_bytes'])} copied by a fallback" * (path["copied_bytes"] > 0)
        yield f"{path['memory']} memory over {path['transport']}{copied}"
        rows = [
            [
                size(row["nbytes"]),
                figure(row["latency_s"]).show(duration),
                figure(row["bytes_per_s"]).show(lambda rate: f"{size(rate)}/s"),
            ]
            for row in path["sizes"]
        ]
        yield from table(["message", "latency, one way", "bandwidth"], rows)
    yield "Medians, with the range in brackets. Every buffer was checked bit for bit."


def verdicts(result: Result) -> Iterable[str]:
    rows = []
    for row in result["targets"]:
        found = Figure(*(row[field] for field in Figure._fields))
        bounds = ", ".join(f"at {end} {row[end]:g}" for end in ("least", "most") if row[end])
        verdict = {True: "met", False: "missed", None: ""}[row["met"]]
        rows.append([row["measure"], found.show(), str(found.rounds), bounds, verdict])
    return table(["measure", "figure", "rounds", "target", ""], rows)


def _targets(result: Result) -> Iterator[str]:
    yield from _codec_run(result["codec"])
    yield from _sync(result)
    yield from verdicts(result)


def _costs(result: Result) -> Iterator[str]:
    steps, plan = result["step_bytes"], result["planning"]
    yield f"{result['workload']}: {size(result['dense_bytes'])}, compact"
    resharded = f"{result['trainer_ranks']} trainer ranks to {result['engine_ranks']} engine ranks"
    costs = [
        (resharded, result["resharded_bytes"], "the same step unsharded", steps[-1]),
        (f"catching up {len(steps)} versions", result["merged_bytes"], "each in turn", sum(steps)),
        ("repairing one flipped bit", result["repair_bytes"], "a segment", result["segment_bytes"]),
        (
            "snapshot-free mode: peak extra memory",
            result["extra_bytes"],
            "5% of the shard, plus its largest tensor",
            0.05 * result["dense_bytes"] + result["largest_bytes"],
        ),
    ]
    if "resuming" in result:  # The first release did not measure these.
        resuming, joining, dense = result["resuming"], result["joining"], result["dense_bytes"]
        engines = f"{joining['engines']} engines that share"
        costs += [
            (f"resuming {resuming['steps_back']} steps back", resuming["bytes"], "dense", dense),
            (f"{engines}: joining at once", joining["copy_bytes"], "dense", dense),
            (f"{engines}: the next step", joining["delta_bytes"], "one engine", steps[0]),
        ]
    rows = [[what, size(a), against, size(b), f"{a / b:.3f}"] for what, a, against, b in costs]
    yield from table(["measure", "bytes", "against", "bytes", "ratio"], rows)
    yield (
        f"Planning {plan['parameters'] / 1e12:.2f}T parameters in {plan['tensors']:,} tensors, "
        f"from {plan['trainer_ranks']} ranks to {plan['rollout_ranks']}, takes at most "
        f"{duration(plan['trainer_rank_s'])} on a trainer rank and "
        f"{duration(plan['rollout_rank_s'])} on a rollout rank."
    )
    yield f"No rank handles more than {plan['most_pieces']:,} of the {plan['pieces']:,} pieces."
    yield "Every sync was checked bit for bit."


def _workload(result: Result) -> Iterator[str]:
    def shares(row: Result | None) -> list[str]:
        return [f"{number(100 * row[key])}%" if row else "" for key in ("share", "chance")]

    yield _heading(result)
    simulated = {row["exponent"]: row for row in result["simulated"]}
    rows = [
        [str(row["exponent"]), *shares(row), *shares(simulated.get(row["exponent"]))]
        for row in result["exponents"]
    ]
    yield from table(
        ["exponent", "of weights", "changed", "simulated: of weights", "changed"], rows
    )
    yield "The simulation has the same median magnitude and the same overall density."


def _formats(result: Result) -> Iterator[str]:
    def update(row: Result, scales: str) -> list[str]:
        if not row[scales]:
            return ["", ""]
        mean = fmean(row[scales])
        return [size(round(mean)), f"{mean / row['dense_bytes']:.2%}"]

    share = result["quantized_share"]
    yield f"{result['workload']}: linear layers, {share:.0%} of the bytes, are quantized"
    rows = [
        [row["format"], size(row["dense_bytes"]), *update(row, "fresh"), *update(row, "kept")]
        for row in result["formats"]
    ]
    yield from table(["format", "model", "update", "of model", "scales kept", "of model"], rows)
    yield f"Means of {len(result['formats'][0]['fresh'])} updates of the whole model."


RENDERERS: dict[str, Callable[[Result], Iterator[str]]] = {
    "codec": _codec,
    "formats": _formats,
    "sync": _sync,
    "fabric": _fabric,
    "targets": _targets,
    "costs": _costs,
    "workload": _workload,
}
