"""Results as PNG files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from sparsesync.bench import cluster_report, pool_reports
from sparsesync.bench.cases import METHODS
from sparsesync.bench.figures import figure
from sparsesync.bench.tables import Result
from sparsesync.bindings.terminal.display import duration, number, size
from sparsesync.control.errors import printable

Plots = Iterator[tuple[str, Figure]]

# Ours are blues, and the baselines are not. They stay apart for colour-blind readers.
BLUE, GREY, ORANGE, GREEN = "#0b5cad", "#8a8a8a", "#e08a00", "#00926b"
METHOD_COLOURS = dict(
    zip(METHODS, [BLUE, "#3f8fd6", "#6db3ec", "#b9d7f0", ORANGE, GREY], strict=True)
)
STAGES = {"capture": GREY, "pack": BLUE, "send": ORANGE, "unpack": GREEN, "commit": "#c2457e"}
MOST_ROLLOUTS = 4
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "text.parse_math": False,  # a dollar sign in a folder's name stays one
}


def _canvas(title: str, width: float, height: float, panels: int = 1) -> tuple[Figure, list[Axes]]:
    canvas = Figure((width, height), layout="constrained")
    canvas.suptitle(printable(title))
    return canvas, list(canvas.subplots(1, panels, squeeze=False)[0])


def _logarithmic(axes: Axes, which: str, unit: Callable[[float], str]) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter(FuncFormatter(lambda value, _: unit(value)))
    axis.set_minor_formatter(NullFormatter())
    axis.grid(True)


def _bar(
    axes: Axes, at: float, samples: Sequence[float], unit: Callable[[float], str], **style: Any
) -> None:
    """A horizontal bar at the median, with whiskers for the range and the value beside them."""
    found = figure(samples)
    whiskers = [[found.median - found.low], [found.high - found.median]]
    axes.barh(at, found.median, xerr=whiskers, error_kw={"linewidth": 0.8}, **style)
    place: dict[str, Any] = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
    axes.annotate(unit(found.median), (found.high, at), fontsize=8, **place)


def _comparison(result: Result, cases: list[Result]) -> Figure:
    first = cases[0]["entries"][0]
    count = len(cases[0]["entries"])
    sizes = {size(case["entries"][0]["dense_bytes"]) for case in cases}
    title = ", ".join(
        [f"Time to sync one step: {first['workload']}", *sizes][: 1 + (len(sizes) == 1)]
    )
    canvas, (axes,) = _canvas(title, 8, 1.5 + 0.24 * (count + 1) * len(cases))
    for row, case in enumerate(cases):
        for index, entry in enumerate(case["entries"]):
            _bar(
                axes,
                row * (count + 1) + index,
                entry["total_s"],
                duration,
                color=METHOD_COLOURS[entry["method"]],
                label=None if row else printable(entry["label"]),
            )
    middles = [row * (count + 1) + (count - 1) / 2 for row in range(len(cases))]
    axes.set_yticks(middles, [printable(case["label"]) for case in cases])
    axes.invert_yaxis()
    _logarithmic(axes, "x", duration)
    times = [time for case in cases for entry in case["entries"] for time in entry["total_s"]]
    axes.set_xlim(min(times) / 4, max(times) * 2.5)
    axes.set_ylabel(printable(", ".join(result.get("swept", []))))
    axes.set_xlabel("from publish to the last commit (median and range, log scale)")
    canvas.legend(loc="outside lower center", ncols=min(count, 3 + (count == 4)))
    return canvas


def _timeline(cases: list[Result]) -> Figure:
    canvas = Figure((8, 0.5 + 2.0 * len(cases)), layout="constrained")
    canvas.suptitle(printable(f"One sync, stage by stage: {cases[0]['entries'][0]['workload']}"))
    for axes, case in zip(canvas.subplots(len(cases), squeeze=False)[:, 0], cases, strict=True):
        entry = case["entries"][0]
        events = [event for event in entry["timeline"] if event[0] <= MOST_ROLLOUTS]
        order = {stage: index for index, stage in enumerate(STAGES)}
        lanes = sorted({(e[0], e[1]) for e in events}, key=lambda k: (k[0], order.get(k[1], 9)))
        for row, lane in enumerate(lanes):
            spans = [(1e3 * e[2], 1e3 * (e[3] - e[2])) for e in events if (e[0], e[1]) == lane]
            colour = STAGES.get(lane[1], GREY)
            axes.broken_barh(spans, (row - 0.35, 0.7), color=colour, alpha=0.75, linewidth=0.3)
        names = [f"{f'rollout {rank}' if rank else 'trainer'}: {stage}" for rank, stage in lanes]
        axes.set_yticks(range(len(lanes)), list(map(printable, names)))
        axes.invert_yaxis()
        total = sorted(entry["total_s"])[len(entry["total_s"]) // 2]
        axes.axvline(1e3 * total, color="black", linewidth=0.8, linestyle=":")
        axes.set_xlim(0, 1.02e3 * total)
        axes.set_title(printable(f"{case['label']}, {entry['transport']}: {duration(total)}"))
    axes.set_xlabel("milliseconds since publish")
    return canvas


def _sync(result: Result) -> Plots:
    cases = [case for case in result["cases"] if "floor_s" in case]
    yield "", _comparison(result, cases)
    if traced := [case for case in cases if case["entries"][0]["timeline"]]:
        yield "-timeline", _timeline(traced[:6])


def _codec(result: Result) -> Plots:
    for index, run in enumerate(result["runs"]):
        title = f"{run['workload']}, {run['density']:.2%} changed, on {run['device']}"
        canvas, panels = _canvas(title, 10, 1.5 + 0.35 * len(run["encoders"]), 3)
        copy, floor = median(run["copy_s"]), min(run["entropies"].values()) / run["changed"]
        for row, (name, found) in enumerate(run["encoders"].items()):
            colour = BLUE if name.startswith("sparsesync") else GREY
            _bar(panels[0], row, [found["nbytes"][0] / run["changed"]], number, color=colour)
            _bar(panels[1], row, found["encode_s"], duration, color=colour)
            _bar(panels[2], row, found["apply_s"], duration, color=colour)
        marks = [(floor, "entropy, given the exponent"), *[(copy, f"a copy, {duration(copy)}")] * 2]
        for axes, heading, (at, label) in zip(
            panels, ["bytes per change", "encode", "apply"], marks, strict=True
        ):
            axes.axvline(at, color=ORANGE, linestyle="--", linewidth=1, label=label)
            axes.set(title=heading, yticks=[])
            axes.invert_yaxis()
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), fontsize=9)
        panels[0].set_yticks(range(len(run["encoders"])), list(map(printable, run["encoders"])))
        panels[0].margins(x=0.15)
        times = [t for e in run["encoders"].values() for t in (copy, *e["encode_s"], *e["apply_s"])]
        for axes in panels[1:]:
            _logarithmic(axes, "x", duration)
            axes.set_xlim(min(times) / 3, max(times) * 6)
        yield f"-{index + 1}-{'cuda' if run['device'] == 'cuda' else 'cpu'}", canvas


def _fabric(result: Result) -> Plots:
    canvas, panels = _canvas("The fabric by message size", 9, 3.8, 2)
    kinds = [("latency_s", "latency, one way", duration), ("bytes_per_s", "bytes a second", size)]
    for axes, (key, heading, unit) in zip(panels, kinds, strict=True):
        for path, colour in zip(result["paths"], (BLUE, GREEN, ORANGE, GREY), strict=False):
            sizes = [row["nbytes"] for row in path["sizes"]]
            middle, low, high, _ = zip(*(figure(row[key]) for row in path["sizes"]), strict=True)
            label = printable(f"{path['memory']} memory, {path['transport']}")
            axes.plot(sizes, middle, "o-", color=colour, label=label)
            axes.fill_between(sizes, low, high, color=colour, alpha=0.2, linewidth=0)
        _logarithmic(axes, "x", size)
        _logarithmic(axes, "y", unit)
        axes.set(title=heading, xlabel="message size")
    panels[0].legend()
    yield "", canvas


def _workload(result: Result) -> Plots:
    canvas, panels = _canvas(f"{result['workload']}, {result['density']:.2%} changed", 9, 3.8, 2)
    kinds = {"share": "share of the weights", "chance": "chance of a change in one step"}
    for axes, (key, heading) in zip(panels, kinds.items(), strict=True):
        for name, label, style in (
            ("exponents", "workload", "o-"),
            ("simulated", "simulated", "s--"),
        ):
            rows = [row for row in result[name] if row[key] and row["exponent"] > -40]
            axes.plot(
                [r["exponent"] for r in rows], [r[key] for r in rows], style, label=label, ms=4
            )
        _logarithmic(axes, "y", lambda share: f"{100 * share:g}%")
        axes.set(title=heading, xlabel="exponent of the old value")
    panels[1].legend()
    yield "", canvas


def _sweeps(result: Result) -> Plots:
    pools = result["pools"]
    canvas = Figure((8, 0.6 + 2.5 * len(pools)), layout="constrained")
    links = "emulated links" if result["emulated"] else "real links"
    canvas.suptitle(printable(f"Publish to commit on {links}\n{pool_reports.heading(result)}"))
    panels = canvas.subplots(len(pools), 1, squeeze=False)[:, 0]
    for axes, (name, pool) in zip(panels, pools.items(), strict=True):
        bars = [
            (pool_reports.show_settings(r["settings"]), r["seconds"], GREY) for r in pool["swept"]
        ]
        bars.append(("the best of those, again", pool["best_s"], ORANGE))
        bars.append(("automatic", pool["automatic_s"], BLUE))
        for at, (_, seconds, colour) in enumerate(bars):
            _bar(axes, at, seconds, duration, color=colour)
        axes.set_yticks(range(len(bars)), [label for label, _, _ in bars], fontsize=8)
        axes.set_xlim(0, 1.15 * max(max(seconds) for _, seconds, _ in bars))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda s, _: duration(s) if s else "0"))
        axes.set_title(printable(pool_reports.pool_title(name, pool)), loc="left")
        axes.invert_yaxis()
    yield "", canvas


def _cluster(result: Result) -> Plots:
    for name, part in cluster_report.finished_parts(result).items():
        for suffix, canvas in PLOTTERS[name](part):
            yield f"-{name}{suffix}", canvas


PLOTTERS: dict[str, Callable[[Result], Plots]] = {
    "codec": _codec,
    "sync": _sync,
    "targets": _sync,
    "fabric": _fabric,
    "workload": _workload,
    "cluster": _cluster,
    "tune": _sweeps,
    "pools": _sweeps,
}


def save(result: Result, folder: Path) -> list[Path]:
    """Some benchmarks have nothing to plot."""
    paths: list[Path] = []
    if result["benchmark"] not in PLOTTERS:
        return paths
    with matplotlib.rc_context(STYLE):
        for suffix, canvas in PLOTTERS[result["benchmark"]](result):
            paths.append(folder / f"{result['benchmark']}{suffix}.png")
            canvas.savefig(paths[-1], dpi=130)
    return paths
