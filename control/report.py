"""What became of one update."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Report:
    """A moment's view of an update. Mappings are by subscriber name, and a group counts as one."""

    version: int
    #: Elements whose bits differ from the version before, over all ranks.
    changed: int
    elements: int
    dense_bytes: int
    #: How long `publish()` held this rank.
    stall_s: float
    committed: list[str]
    staged: list[str]
    pending: list[str]
    failed: dict[str, str]
    #: Manifests and buckets that it took to reach this version, or the later one that was taken.
    wire_bytes: dict[str, int]
    #: Bytes that a transport's fallback copied, on the subscriber's side and on the publisher's.
    copied_bytes: dict[str, int]
    pause_s: dict[str, float]
    transports: dict[str, str]
    #: Tensors whose replicas on the publisher's ranks disagree, as text.
    diverged: list[str]
