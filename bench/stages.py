"""The kernels of one update with nothing around them: no plan, no threads, no network."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from sparsesync.bench.figures import settle
from sparsesync.bench.model import ModelSpec
from sparsesync.control.errors import MismatchError
from sparsesync.engine.codec.delta import body_bounds
from sparsesync.engine.settings import GPU_BATCH_BYTES
from sparsesync.kernels import format as fmt
from sparsesync.kernels.select import kernels_for
from sparsesync.kernels.views import Table, Views, flat, of_tensors, starts_of

#: Segments in one call: few on a CPU, for its cache, and on a GPU as many as a publisher takes.
BATCH = {"cpu": 8, "cuda": GPU_BATCH_BYTES // (2 * fmt.MAX_SEGMENT_ELEMENTS)}


@dataclass
class Times:
    pack_s: float = 0.0  # compare, advance the snapshot, and encode
    unpack_s: float = 0.0  # digest the base, and decode
    commit_s: float = 0.0
    nbytes: int = 0


def _batches(model: ModelSpec) -> list[Views]:
    by_dtype = defaultdict(list)
    for tensor in model.tensors.values():
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        by_dtype[real.dtype].append(real)
    batches, step = [], BATCH[model.buffer.device.type]
    for dtype, tensors in by_dtype.items():
        length = min(fmt.MAX_SEGMENT_ELEMENTS, fmt.MAX_SEGMENT_BYTES // dtype.itemsize)
        views = of_tensors(tensors, dtype, length)
        batches += [views[start : start + step] for start in range(0, len(views), step)]
    return batches


class Stages:
    """Brings a snapshot and a replica, which start equal, up to the live weights."""

    def __init__(self, live: ModelSpec, snapshot: ModelSpec, replica: ModelSpec) -> None:
        self.live, self.snapshot, self.replica = live, snapshot, replica
        self.kernels = kernels_for(live.buffer.device)
        self.batches = list(zip(*map(_batches, (live, snapshot, replica)), strict=True))
        self.out = self.kernels.empty(0)

    def _pack(self, new: Views, old: Views, form: fmt.Form) -> Table:
        # A segment in which more than a quarter changed is cheaper to send whole than to list.
        most = new.lengths // 4
        changes = self.kernels.compare(old, new, advance=True, most=most, room=int(most.sum()))
        nbytes = int(body_bounds(changes, new.lengths, new.dtype.itemsize, form).sum())
        if nbytes > self.out.nbytes:
            self.out = self.kernels.empty(2 * nbytes)
        return self.kernels.pack(new, changes, form, self.out)

    def _write_dense(self, base: Views, records: Table, data: torch.Tensor) -> None:
        dense = records["form"] == fmt.Form.DENSE
        if dense.any():
            addresses = data.data_ptr() + starts_of(fmt.aligned(records["size"]))
            self.kernels.copy(flat(base.dtype, addresses[dense], base.lengths[dense]), base[dense])

    def run(self, form: fmt.Form) -> Times:
        """Each stage covers the whole model before the next begins, so none finds a warm cache."""
        times, packed = Times(), []
        for new, old, base in self.batches:
            start = settle(self.kernels.device)
            records = self._pack(new, old, form)
            times.pack_s += time.monotonic() - start
            data = self.out[: int(fmt.aligned(records["size"].astype(np.int64)).sum())].clone()
            times.nbytes += data.nbytes + records.nbytes
            packed.append((base, records, data))
        start = settle(self.kernels.device)
        staged = [self.kernels.unpack(*batch) for batch in packed]
        middle = time.monotonic()
        pairs = zip(packed, staged, strict=True)
        self.kernels.exchange([(base, unpacked.changes) for (base, _, _), unpacked in pairs], [])
        for batch in packed:
            self._write_dense(*batch)
        times.unpack_s, times.commit_s = middle - start, time.monotonic() - middle
        if not self.replica.same_bits(self.live):
            raise MismatchError(f"the {self.kernels.name} kernels did not reproduce the weights")
        return times
