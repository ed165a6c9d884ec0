"""Turn the sync command's options into cases: one for each combination of their values."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparsesync.bench.cases import METHODS, Case, CaseEntry
from sparsesync.bench.units import show_rate
from sparsesync.bench.workload import WorkloadSpec
from sparsesync.bindings.terminal.display import size
from sparsesync.control.core.pools import suggestion
from sparsesync.control.errors import UsageError, printable
from sparsesync.control.profile import load_profile
from sparsesync.engine.settings import (
    check_bucket_size,
)

#: What can be swept, and how one of its values reads.
AXES: dict[str, Callable[[Any], str]] = {
    "link rate": show_rate,
    "density": lambda density: f"{100 * density:g}% changed",
    "bucket size": lambda nbytes: f"{size(nbytes)} buckets",
    "model size": size,
    "subscribers": lambda count: f"{count} subscriber{'s' * (count > 1)}",
}
#: On a limited link a dense sync takes seconds and hardly varies.
DENSE_ROUNDS = 3


def method(text: str) -> str:
    if text not in METHODS:
        raise UsageError(f"'{printable(text)}' is not a method: use {', '.join(METHODS)}")
    return text


def pool_settings(profile: Path, name: str) -> dict[str, Any]:
    """One pool of a profile, as people write it. Every rollout is waited for, so no staleness."""
    pools = load_profile(profile)
    if name not in pools:
        known = suggestion(name, pools) if pools else ""
        raise UsageError(printable(f"{profile} has no pool {name!r}{known}"))
    settings = asdict(pools[name]) | {"staleness": "sync"}
    return settings | {"rate": settings["rate"] and f"{settings['rate']:f} B/s"}


def swept(values: dict[str, list[Any]]) -> list[str]:
    return [axis for axis in AXES if len(values[axis]) > 1]


def cases(
    workload: str, methods: list[str], values: dict[str, list[Any]], **common: Any
) -> list[Case]:
    """`values` has a list for each of AXES, and `common` holds the other fields of a Case."""
    found = []
    for combination in itertools.product(*(values[axis] for axis in AXES)):
        rate, density, bucket_size, model_size, subscribers = combination
        check_bucket_size("--bucket-size", bucket_size)
        point = dict(zip(AXES, combination, strict=True))
        named = swept(values) or ["link rate" if rate else "subscribers"]
        entries = [
            CaseEntry(
                METHODS[name],
                name,
                WorkloadSpec(workload, model_size, density),
                bucket_size,
                DENSE_ROUNDS if rate and name in ("dense", "broadcast") else None,
            )
            for name in methods
        ]
        label = ", ".join(AXES[axis](point[axis]) for axis in named)
        found.append(Case(label, entries, bits_per_s=rate, subscribers=subscribers, **common))
    return found
