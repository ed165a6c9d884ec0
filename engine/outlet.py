"""The sending side of one link: credits, lanes, pacing, and buckets cut to the pool's size."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from sparsesync.control.channel import Channel
from sparsesync.control.errors import FormatError
from sparsesync.control.messages import Credit, Manifest
from sparsesync.control.pools import Pool
from sparsesync.control.tasks import Signal
from sparsesync.control.tuner import Pacer, Tuner
from sparsesync.engine import trace
from sparsesync.engine.buckets import Bucket
from sparsesync.engine.squeeze import squeeze
from sparsesync.engine.transport.interface import Lane
from sparsesync.kernels.format import Form, aligned, plain_size
from sparsesync.kernels.views import Ints, Table


class Outlet:
    def __init__(
        self,
        channel: Channel,
        lanes: list[Lane],
        tuner: Tuner,
        pacer: Pacer,
        encoding: str,
        most_credits: int,
    ) -> None:
        self._channel, self._lanes, self._tuner, self._pacer = channel, lanes, tuner, pacer
        self._encoding, self._most_credits = encoding, most_credits
        self._credited = Signal()
        #: The wire bytes of each unacknowledged bucket, oldest first.
        self._unacknowledged: list[int] = []
        self._sent = self._squeezed_bytes = 0

    @property
    def copied_bytes(self) -> int:
        return self._squeezed_bytes + sum(lane.copied_bytes for lane in self._lanes)

    def credit(self, credit: Credit) -> None:
        if not self._unacknowledged or not (credit.link_s >= 0 and credit.unpack_s >= 0):
            raise FormatError("a credit is out of place")
        sample = self._tuner.sample
        sample.wire_bytes += self._unacknowledged.pop(0)
        sample.link_s += credit.link_s
        sample.unpack_s += credit.unpack_s
        self._credited.notify()

    async def ready(self, pool: Pool) -> None:
        """Wait for a credit."""
        waiting = self._unacknowledged

        def has_credit() -> bool:
            depth = self._tuner.depth(pool, sum(waiting) / len(waiting)) if waiting else 1
            return len(waiting) < min(depth, self._most_credits)

        await self._credited.until(has_credit)

    async def send(
        self,
        stream: int,
        segments: Ints,
        bucket: Bucket,
        width: int,
        pool: Pool,
        sends: asyncio.TaskGroup,
    ) -> None:
        """Start sending. `bucket` is held until its last byte has left."""
        most = self._tuner.bucket_bytes(pool, len(bucket.data))
        for rows, part in _regroup(bucket.records, most):
            await self.ready(pool)
            records, data = bucket.records[rows], bucket.data[part]
            data, squeezed = await self._reduced(records, data, width, pool)
            if pool.rate:
                await asyncio.sleep(self._pacer.delay_s(len(data), pool.rate, time.monotonic()))
            lane, self._sent = self._sent % len(self._lanes), self._sent + 1
            listed = segments[rows].astype("<u4").tobytes()
            self._channel.send(Manifest(stream, listed, records.tobytes(), lane, squeezed))
            self._unacknowledged.append(len(data))
            if len(data):
                release = bucket.hold()
                sends.create_task(self._send(lane, data)).add_done_callback(_then(release))

    async def _reduced(
        self, records: Table, data: torch.Tensor, width: int, pool: Pool
    ) -> tuple[torch.Tensor, int]:
        """The bytes to send, and their length if they are compressed."""
        dense_bytes = int(records["size"][records["form"] == Form.DENSE].sum())
        self._tuner.sample.dense_bytes += dense_bytes
        self._tuner.sample.plain_bytes += int(plain_size(records["count"], width).sum())
        if 2 * dense_bytes > len(data) and self._tuner.compresses(pool, self._encoding):
            smaller = await asyncio.to_thread(squeeze, data, width)
            if len(smaller) < len(data):
                self._squeezed_bytes += len(data)
                return smaller, len(smaller)
        return data, 0

    async def _send(self, lane: int, data: torch.Tensor) -> None:
        with trace.span("send"):
            await self._lanes[lane].send(data)


def _then(action: Callable[[], None]) -> Callable[[object], None]:
    return lambda _: action()


def _regroup(records: Table, most_bytes: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole segments, as rows and as bytes. Each has at least one segment."""
    edges = np.concatenate([[0], np.cumsum(aligned(records["size"]))])
    start = 0
    while start < len(records):
        stop = max(int(np.searchsorted(edges, edges[start] + most_bytes, "right")) - 1, start + 1)
        yield slice(start, stop), slice(int(edges[start]), int(edges[stop]))
        start = stop
