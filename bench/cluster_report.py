"""The result of `sparsesync bench cluster`, as text and as one page that can be mailed."""

from __future__ import annotations

import base64
import html
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparsesync.bench import tables
from sparsesync.bench.tables import Result

#: The parts that are benchmarks of their own, with their titles.
BENCHMARKS = {"fabric": "The fabric", "sync": "A whole sync, beside a dense broadcast"}


def finished_parts(result: Result) -> dict[str, Result]:
    """Each as its own benchmark would have saved it."""
    return {name: result | result[name] for name in BENCHMARKS if "errors" not in result[name]}


def _examined(result: Result) -> dict[str, list[Result]]:
    """The doctor's findings, by what it looked at."""
    links = {f"the link to {host}": one.get("findings") for host, one in result["links"].items()}
    return {subject: found for subject, found in (result["hosts"] | links).items() if found}


def troubles(result: Result) -> list[str]:
    found = [
        f"{subject}: {finding['check']}: {finding['detail']}"
        for subject, findings in _examined(result).items()
        for finding in findings
        if finding["status"] == "problem"
    ]
    parts = {f"The link to {host}": part for host, part in result["links"].items()}
    parts |= {title: result[name] for name, title in BENCHMARKS.items()}
    for title, part in parts.items():
        found += [f"{title} failed: {error}" for error in part.get("errors", ())]
    return found


def _findings(findings: Sequence[Result]) -> Iterator[str]:
    for finding in findings:
        yield f"{finding['status']:<8} {finding['check']:<13} {finding['detail']}"
        if finding["remedy"]:
            yield f"{'':<22} -> {finding['remedy']}"
    yield ""


def render(result: Result) -> Iterator[str]:
    hosts, (first, second) = result["hosts"], result["pair"]
    yield f"{result['ranks']} ranks on {len(hosts)} host{'s' * (len(hosts) > 1)}."
    if first == second:
        yield "All ranks are on one host, so nothing here crossed a network."
    yield from troubles(result) or ["No problem was found."]
    yield ""
    for subject, findings in _examined(result).items():
        yield f"# The doctor on {subject}"
        yield from _findings(findings)
    for name, part in finished_parts(result).items():
        between = f", between {first} and {second}" * (name == "fabric")
        yield f"# {BENCHMARKS[name]}{between}"
        yield from tables.RENDERERS[name](part)
        yield ""


def write_page(result: Result, text: str, plots: Sequence[Path], path: Path) -> None:
    """The page needs no other file: it holds the plots, and every sample."""
    images = [
        f'<p><img alt="{html.escape(plot.stem)}" style="max-width: 100%" '
        f'src="data:image/png;base64,{base64.b64encode(plot.read_bytes()).decode()}"></p>'
        for plot in plots
    ]
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        "<title>sparsesync cluster report</title>",
        f"<h1>sparsesync cluster report, {html.escape(result['date'])}</h1>",
        f"<pre>{html.escape(text)}</pre>",
        *images,
        "<details><summary>Every sample, as JSON</summary>",
        f'<pre style="white-space: pre-wrap">{html.escape(json.dumps(result))}</pre></details>',
    ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
