"""Digests of the boxes that several publisher ranks hold, for the coordinator to compare."""

from __future__ import annotations

import hashlib

import numpy as np

from sparsesync.engine.layout.ownership import OwnedBoxes
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.region import Region, slices
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.engine.publish.snapshot import read_bytes
from sparsesync.engine.settings import batch_bytes
from sparsesync.kernels.format import MAX_SEGMENT_BYTES

#: A region is reported in this many parts at most, each named by its first and last tensor.
MAX_PARTS = 32


class Replicas:
    def __init__(self, live: Live, share: OwnedBoxes) -> None:
        self._regions: list[tuple[Region, dict[str, slice]]] = []
        for rows in share.replicas:
            for group in np.unique(live.boxes.group[rows]):
                chosen = rows[live.boxes.group[rows] == group]
                boxes = live.boxes[chosen]
                region = Region(live, chosen, boxes.offset, boxes.extent, MAX_SEGMENT_BYTES)
                # Ranks that hold other boxes of the same tensors must not be compared with these.
                where = hashlib.blake2b(boxes.offset.tobytes(), digest_size=4).hexdigest()
                parts = {}
                for part in slices(len(region), -(-len(region) // MAX_PARTS)):
                    names = region.names(part)
                    label = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
                    parts[f"{label} (part {where}.{part.start})"] = part
                self._regions.append((region, parts))

    def digests(self, kernels_by_device: KernelsByDevice) -> dict[str, int]:
        found: dict[str, int] = {}
        for region, parts in self._regions:
            kernels = kernels_by_device[region.device]
            batches = region.read(kernels, read_bytes(region, batch_bytes(region.device)))
            digests = np.concatenate([kernels.digest(views) for _, views in batches])
            found |= {label: int(digests[part].sum()) >> 1 for label, part in parts.items()}
        return found
