"""What a store costs a new reader, as its run grows to ten times the versions."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import sparsesync
from sparsesync.bench.figures import figure, paired
from sparsesync.bench.tables import LEGEND, Result, table
from sparsesync.bindings.terminal.display import ShowStatus, duration, size

GROWTH = 10
ELEMENTS = 1 << 20
#: One element in this many changes in a step.
STRIDE = 100


def measure(versions: int, anchor_every: int, rounds: int, status: ShowStatus) -> Result:
    counts = versions, GROWTH * versions
    with tempfile.TemporaryDirectory(prefix="sparsesync-") as folder:
        stores = [Path(folder, str(count)) for count in counts]
        newest = []
        for store, count in zip(stores, counts, strict=True):
            status(f"storing {count} versions")
            newest.append(_fill(store, count, anchor_every))
        status("reading")
        samples = [list(map(_read, stores, newest)) for _ in range(1 + rounds)][1:]
    cases = [
        {"versions": count, "cpu_s": [sample[i] for sample in samples]}
        for i, count in enumerate(counts)
    ]
    return {"dense_bytes": newest[0].nbytes, "anchor_every": anchor_every, "cases": cases}


def render(result: Result) -> Iterator[str]:
    few, many = result["cases"]
    yield (
        f"A new reader of a folder store: {size(result['dense_bytes'])} of simulated weights, "
        f"with an anchor after every {result['anchor_every']} deltas."
    )
    rows = [[str(case["versions"]), figure(case["cpu_s"]).show(duration)] for case in (few, many)]
    yield from table(["versions", "CPU time"], rows)
    ratio = paired(many["cpu_s"], few["cpu_s"]).show()
    yield f"Cost of {GROWTH} times the versions, as a ratio: {ratio}"
    yield f"{LEGEND} Every read was checked bit for bit."


def _fill(store: Path, count: int, anchor_every: int) -> torch.Tensor:
    """Returns the newest version's weights."""
    generator = torch.Generator().manual_seed(0)
    weight = (0.02 * torch.randn(ELEMENTS, generator=generator)).bfloat16()
    with sparsesync.Publisher(
        {"weight": weight},
        store=store,
        anchor_every=anchor_every,
        keep_versions=count,
        transport="tcp",
    ) as publisher:
        for _ in range(count):
            changed = torch.randint(ELEMENTS, (ELEMENTS // STRIDE,), generator=generator)
            weight.view(torch.int16)[changed] ^= 1
            publisher.publish().wait(until="stored")
    return weight


def _read(store: Path, newest: torch.Tensor) -> float:
    weight, started_s = torch.zeros_like(newest), time.process_time()
    with sparsesync.Subscriber({"weight": weight}, store) as subscriber:
        subscriber.update()
    spent_s = time.process_time() - started_s
    if not torch.equal(weight.view(torch.int16), newest.view(torch.int16)):
        raise sparsesync.MismatchError("the reader does not hold the newest version")
    return spent_s
