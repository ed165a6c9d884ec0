"""What the sync benchmark is asked to run."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from sparsesync.bench.workload import WorkloadSpec

#: Each method's name on the command line, and its label. The first four are `encoding=` values.
METHODS = {
    "auto": "sparsesync",
    "compact": "sparsesync, compact",
    "plain": "sparsesync, plain",
    "dense": "sparsesync, dense",
    "index-value": "index + value broadcast",
    "broadcast": "dense broadcast",
}


@dataclass(frozen=True)
class CaseEntry:
    """One method on one workload."""

    label: str
    method: str
    source: WorkloadSpec
    bucket_size: int | None = None
    #: For a slow method: it takes part in only this many of the first rounds.
    most_rounds: int | None = None

    @property
    def is_dense(self) -> bool:
        return self.method in ("dense", "broadcast")


@dataclass(frozen=True)
class Case:
    """Entries that take turns, round after round, so that their times can be paired."""

    label: str
    entries: list[CaseEntry]
    rounds: int
    bits_per_s: float | None = None
    subscribers: int = 1
    #: Whether to time a copy and the bare kernels too, on the first entry's workload.
    floor: bool = True
    #: How long to watch the first entry sit connected and idle.
    idle_s: float = 0
    #: `transport=` and `require=`.
    link: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, plain: dict[str, Any]) -> Case:
        """The inverse of `dataclasses.asdict`."""
        entries = [
            CaseEntry(**e | {"source": WorkloadSpec(**e["source"])}) for e in plain["entries"]
        ]
        return replace(cls(**plain), entries=entries)
