"""A call's segments as jobs on the device.

An update names the same segments as the one before it, so what describes them stays on the device
as a `SpanPlan`. A call uploads only the columns that differ, such as counts, and `open_jobs` puts
the two together. At the end `report_jobs` picks out the columns that the host needs.

A plan lives in the cache of its `Views`. When a tensor moves there are new views, and the old plans
go with the old ones.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from sparsesync.kernels.cuda.call import Call
from sparsesync.kernels.cuda.source import (
    ANSWERS,
    ASKS,
    BATCH,
    JOB,
    SEGMENT_THREADS,
    STRIP_BYTES,
    SWEEP_THREADS,
    TILE_BYTES,
)
from sparsesync.kernels.format import element_of
from sparsesync.kernels.views import CASTS, Ints, Views, starts_of

#: The plans of one table of spans cover it at most this many times over, and are at most so many.
MAX_COVERINGS = 4
MAX_PLANS = 1024


@dataclass(frozen=True, eq=False)
class Units:
    """How a kernel's warps are dealt out to the jobs."""

    firsts: Ints | torch.Tensor  # each job's first unit
    total: int
    most: int  # of any one job

    @staticmethod
    def of(counts: Ints) -> Units:
        return Units(starts_of(counts), int(counts.sum()), int(counts.max()))


class SpanPlan:
    """Some segments of a table of spans, on the device."""

    def __init__(self, call: Call, views: Views) -> None:
        self.listing = views.segments.tobytes()
        self.lengths = views.lengths.copy()
        self.segments = call.lasting(views.segments)
        nbytes = self.lengths * views.dtype.itemsize
        self.tile_counts = -(-nbytes // TILE_BYTES)
        self.tiles, self.strips = (
            Units(call.lasting(starts_of(counts)), int(counts.sum()), int(counts.max()))
            for counts in (self.tile_counts, -(-nbytes // STRIP_BYTES))
        )

    @staticmethod
    def of(call: Call, views: Views) -> SpanPlan:
        plans = views.cache.setdefault("plans", {})

        def make() -> SpanPlan:
            room = MAX_COVERINGS * len(views.spans) - len(views)
            for age, (old, plan) in enumerate(reversed(list(plans.items())), 1):
                room -= len(plan.lengths)
                if room < 0 or age >= MAX_PLANS:
                    plans.pop(old, None)
            return SpanPlan(call, views)

        # A hash of the whole listing would take ten times as long as comparing it.
        firsts, listing = views.segments["span"], views.segments.tobytes()
        key = views.dtype.itemsize, len(views), int(firsts[0]), int(firsts[-1])
        return call.cached(plans, key, make, lambda plan: plan.listing == listing)


def spans_of(call: Call, views: Views) -> int:
    """The address of the device's copy of the spans."""
    return call.cached(views.cache, "spans", lambda: call.lasting(views.spans)).data_ptr()


class Batch:
    """One job for each segment: `open` them, launch, and ask for a `report`.

    All of its memory is taken when it is made, so nothing after that can run out.
    """

    def __init__(self, call: Call, keys: int, views: Views, other: Views | None = None) -> None:
        self._call, self._count, self._width = call, len(views), views.dtype.itemsize
        if other is not None and not (
            other.dtype.itemsize == self._width and np.array_equal(views.lengths, other.lengths)
        ):
            raise ValueError("the two sides differ in their segments' lengths or elements' width")
        self.plan = SpanPlan.of(call, views)
        self._sides = {"segment": self.plan.segments.data_ptr()}
        if other is not None:
            self._sides["other"] = SpanPlan.of(call, other).segments.data_ptr()
        self._columns = call.scratch(self._count, max(ASKS.itemsize, ANSWERS.itemsize))

        element, read = element_of(views.dtype), views if other is None else other
        jobs = call.scratch(self._count, JOB.itemsize)
        spans = spans_of(call, views), spans_of(call, read)
        cast = CASTS.index(read.dtype) if read.dtype in CASTS else 0
        exponent = element.exponent_shift, (1 << element.exponent_bits) - 1
        self._argument = np.array([(jobs, self._count, 0, 0, *spans, keys, cast, *exponent)], BATCH)

    def open(self, units: Units | None = None, **columns: npt.NDArray[np.generic]) -> None:
        """Make the jobs afresh, with these fields and zeros for the others."""
        asks = np.zeros(1, ASKS)
        for name, address in self._sides.items():
            asks[name] = address
        if units is not None:
            self._argument["units"], self._argument["most_units"] = units.total, units.most
            if isinstance(units.firsts, torch.Tensor):
                asks["unit"] = units.firsts.data_ptr()
            else:
                columns["unit"] = units.firsts
        if columns:
            self._call.upload(np.array(list(columns.values()), np.int64), self._columns)
        for row, name in enumerate(columns):
            asks[name] = self._column(row)
        self._each_job("open_jobs", asks)

    def report(self, *names: str) -> npt.NDArray[np.uint64]:
        """A row for each of these answers, which the call's next wait fills in."""
        answers = np.zeros(1, ANSWERS)
        for row, name in enumerate(names):
            answers[name] = self._column(row)
        self._each_job("report_jobs", answers)
        return self._call.download(self._columns, (len(names), self._count))

    def each_unit(self, kernel: str, *args: int) -> None:
        units = int(self._argument["units"][0])
        self._call.warps(kernel, self._width, units, self._argument, *args)

    def each_segment(self, kernel: str, *args: int) -> None:
        self._call.blocks(kernel, self._width, self._count, SEGMENT_THREADS, self._argument, *args)

    def sweep(self, kernel: str, *args: int) -> None:
        self._call.blocks(kernel, self._width, self._count, SWEEP_THREADS, self._argument, *args)

    def one_block(self, kernel: str, *args: int) -> None:
        self._call.blocks(kernel, self._width, 1, SEGMENT_THREADS, self._argument, *args)

    def _each_job(self, kernel: str, columns: npt.NDArray[np.void]) -> None:
        self._call.warps(kernel, self._width, -(-self._count // 32), self._argument, columns)

    def _column(self, row: int) -> int:
        return self._columns + 8 * row * self._count
