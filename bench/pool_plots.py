"""The sweep of each pool, as a PNG file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from sparsesync.bench import plots
from sparsesync.bench.pool_reports import RENDERERS, heading, pool_title, show_settings
from sparsesync.bindings.demo.display import duration
from sparsesync.control.errors import printable

Result = dict[str, Any]


def _sweeps(result: Result) -> Figure:
    pools = result["pools"]
    canvas = Figure((8, 0.6 + 2.5 * len(pools)), layout="constrained")
    links = "emulated links" if result["emulated"] else "real links"
    canvas.suptitle(printable(f"Publish to commit on {links}\n{heading(result)}"))
    panels = canvas.subplots(len(pools), 1, squeeze=False)[:, 0]
    for axes, (name, pool) in zip(panels, pools.items(), strict=True):
        bars = [(show_settings(r["settings"]), r["seconds"], plots.GREY) for r in pool["swept"]]
        bars.append(("the best of those, again", pool["best_s"], plots.ORANGE))
        bars.append(("automatic", pool["automatic_s"], plots.BLUE))
        for at, (_, seconds, colour) in enumerate(bars):
            plots._bar(axes, at, seconds, duration, color=colour)
        axes.set_yticks(range(len(bars)), [label for label, _, _ in bars], fontsize=8)
        axes.set_xlim(0, 1.15 * max(max(seconds) for _, seconds, _ in bars))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda s, _: duration(s) if s else "0"))
        axes.set_title(printable(pool_title(name, pool)), loc="left")
        axes.invert_yaxis()
    return canvas


def save(result: Result, folder: Path) -> list[Path]:
    if result["benchmark"] not in RENDERERS:
        return plots.save(result, folder)
    path = folder / f"{result['benchmark']}.png"
    with matplotlib.rc_context(plots.STYLE):
        _sweeps(result).savefig(path, dpi=130)
    return [path]
