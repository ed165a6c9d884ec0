"""Answers one pull from the history.

A pull names a version, and for each segment the version and digest that the subscriber believes it
holds. The answer goes through the segments a batch at a time. Each batch waits for the capture to
reach it, finds each segment's base, is packed in one call, and leaves in buckets while the next
batch is packed.

A base is found by version; failing that, by looking for its digests in the history, or in an
earlier run's store (`past.py`); failing that there is none, and the segment travels dense.
Joining, catching up and repair differ only in what they claim to hold.

The claims need not be true, because the subscriber checks every base and every result. Say that it
claims version 6, but has one damaged segment. Its pull of version 7 is answered from the newest
log. That segment fails its check, and a second pull names the digest found, so it is sent dense.

Nothing is held between two calls of the encoder, so the trainer moves on freely. If the version
leaves the history meanwhile, the pull ends as GONE, and what was sent of it stays valid. If the
device has no scratch for even one segment, the pull is refused, and the subscriber asks again.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass

import numpy as np
import torch

from sparsesync.control.core.messages import NONE, Ending, Open, Pull, Refused, Want
from sparsesync.control.errors import FormatError, printable
from sparsesync.control.tasks import Signal, Together
from sparsesync.engine.memory.buffers import SendPool
from sparsesync.engine.memory.worker import KernelWorker
from sparsesync.engine.publish.encoder import Encoder
from sparsesync.engine.publish.history import History
from sparsesync.engine.publish.past import EarlierRuns, StoredSegments
from sparsesync.engine.publish.rewind import Rewinder, StreamPart
from sparsesync.engine.publish.sender import Sender
from sparsesync.engine.publish.snapshot import Gone
from sparsesync.kernels.format import Digests, Form
from sparsesync.kernels.interface import OutOfMemory
from sparsesync.kernels.views import Ints, Table

logger = logging.getLogger("sparsesync")

#: A search of the history that finds nothing this many times in a row is given up for one pull.
MAX_VAIN_SEARCHES = 2
#: Likewise for the store. Each try covers a bucket, and a few tensors may well change all over.
MAX_VAIN_ROUTES = 8
#: What goes plain to measure a link: about a megabyte, where a GPU's batch would be hundreds.
PROBE_SEGMENTS = 16
MEMORY_ADVICE = 'lower bucket_size or history_size, or pass snapshot="host" or optimizer='


@dataclass(eq=False)
class SharedPlan:
    """The plan for one set of subscriber boxes. Subscribers that share it share encodings."""

    key: bytes
    streams: list[Rewinder]


@dataclass(frozen=True)
class PullResources:
    """What all of a rank's links draw on."""

    history: History
    advanced: Signal
    encoder: Encoder
    worker: KernelWorker
    buckets: SendPool
    earlier_runs: EarlierRuns | None


@dataclass(eq=False)
class PullHandler:
    resources: PullResources
    shared: SharedPlan
    sender: Sender
    request: Open
    pull: Pull
    _vain_searches: int = 0
    _vain_routes: int = 0
    _staged_bytes: int = 0
    _sent_without_base: int = 0

    async def give(self) -> Ending | Refused:
        async with Together() as sends:
            try:
                return await self._stream(sends)
            except Gone:
                return Ending.GONE
            except OutOfMemory as error:
                _warn_of_refusing(error.device)
                return Refused(f"the publisher's {error}: {MEMORY_ADVICE}")
            finally:
                logger.debug(
                    "%s pulled version %d; segments sent dense for want of a base: %d",
                    printable(self.request.name),
                    self.pull.version,
                    self._sent_without_base,
                )

    async def _stream(self, sends: Together) -> Ending:
        history, pull = self.resources.history, self.pull
        await self.resources.advanced.until(lambda: history.newest >= pull.version)
        if (target := history.tick_of(pull.version)) is None:
            raise Gone
        for want, part, versions, digests in self._parts():
            await self._captured(part, target)
            for base, rest in await self._by_base(want, part, target, versions, digests):
                while True:
                    sent = await self._send(want, rest, base, target, sends)
                    if not sent:
                        return Ending.FULL
                    # Only after new ground is gained, or a chase could go round for ever.
                    is_copying = pull.budget is None and base == NONE and not pull.sparse
                    if is_copying and history.is_ageing(target):
                        return Ending.AGEING
                    if sent == len(rest):
                        break
                    rest = rest[sent:]
        return Ending.COMPLETE

    def _parts(self) -> Iterator[tuple[Want, StreamPart, Ints, Digests]]:
        """The wanted segments a batch at a time, with what the subscriber believes of them."""
        for want in self.pull.wants:
            segments = checked_segments(want, self.shared.streams)
            versions, digests = np.frombuffer(want.versions, "<i8"), _claims(want)
            for rows, part in self.shared.streams[want.stream].parts(segments):
                yield want, part, versions[rows], digests[:, rows]

    async def _captured(self, part: StreamPart, target: int) -> None:
        def is_gone() -> bool:
            return self.resources.history.tick_of(self.pull.version) is None

        await self.resources.advanced.until(lambda: min(part.ticks) >= target or is_gone())
        if is_gone():
            raise Gone

    async def _by_base(
        self, want: Want, part: StreamPart, target: int, versions: Ints, digests: Digests
    ) -> list[tuple[int, StreamPart]]:
        """The segments by the tick that they are at, the latest first."""
        resources = self.resources
        tick = self._tick(int(versions[0]), target)
        if tick != NONE and (versions == versions[0]).all():
            return [(tick, part)]
        bases = np.full(len(versions), NONE)
        for version in np.unique(versions).tolist():
            bases[versions == version] = self._tick(version, target)
        unknown = bases == NONE
        if unknown.any():
            # A repair of a few segments is always worth a search; a full copy soon is not.
            search = self._vain_searches < MAX_VAIN_SEARCHES or not unknown.all()
            bases[unknown] = found = await resources.worker.run(
                lambda: resources.encoder.find(
                    part[unknown], target, digests[:, unknown], search=search
                )
            )
            self._vain_searches = self._vain_searches + 1 if (found == NONE).all() else 0
        if self.pull.sparse and not self._may_be_stored(want):
            bases[bases == NONE] = target
        groups = [(base, part[bases == base]) for base in np.unique(bases)[::-1].tolist()]
        if groups[-1][0] == NONE:
            _, dense = groups.pop()
            groups += [(NONE, subpart) for _, subpart in resources.encoder.fitting(dense)]
        return groups

    def _may_be_stored(self, want: Want) -> bool:
        is_named = self.resources.earlier_runs is not None and bool(self.request.former_run)
        return is_named and self._vain_routes < MAX_VAIN_ROUTES and _is_joining(want)

    async def _legs(self, want: Want, part: StreamPart) -> list[StoredSegments] | None:
        earlier_runs, request = self.resources.earlier_runs, self.request
        if earlier_runs is None or not self._may_be_stored(want):
            return None
        self._vain_routes += 1
        return await earlier_runs.legs(request.former_run, request.former_version, part)

    def _tick(self, version: int, target: int) -> int:
        tick = self.resources.history.tick_of(version)
        return NONE if tick is None or tick > target else tick

    async def _send(
        self, want: Want, part: StreamPart, base: int, target: int, sends: Together
    ) -> int:
        """Pack some of the segments and start sending. Returns how many, or 0 if over budget."""
        resources, rewinder, form = self.resources, part.rewinder, await self.sender.ready()
        if self.sender.is_probing:
            part = part[:PROBE_SEGMENTS]

        start: object
        if base == NONE and (legs := await self._legs(want, part)):
            rows = np.searchsorted(np.frombuffer(want.segments, "<u4"), part.segments)
            claims = _claims(want)[:, rows]
            encode = functools.partial(resources.encoder.pack_from_earlier_run, part, legs, claims)
            start = claims.tobytes()
        else:
            start = base = target if base == NONE and self.pull.sparse else base
            encode = functools.partial(resources.encoder.pack, part, base)

        async def pack(out: torch.Tensor) -> Table:
            return await resources.worker.run(lambda: encode(target, form, out))

        key = self.shared.key, want.stream, part.key, start, target, form
        room = resources.encoder.room(part, base)
        packed = await resources.buckets.get(key, target, rewinder.device, room, pack)
        without_base = 0
        if base == NONE:
            without_base = int((packed.records["form"] == Form.DENSE.value).sum())
            if without_base < len(packed.records):
                self._vain_routes = 0
        elif self.pull.sparse and packed.totals.dense_bytes and _is_joining(want):
            return await self._send_but_dense(want, part, packed.records, base, target, sends)
        width = rewinder.dtype.itemsize
        self._staged_bytes += want.copies * packed.totals.staged_bytes(width)
        if self.pull.budget is not None and self._staged_bytes > self.pull.budget:
            return 0
        release = packed.hold()
        try:
            await self.sender.send(want.stream, part.segments, packed, width, sends)
        finally:
            release()
        self._sent_without_base += without_base
        return len(packed.records)

    async def _send_but_dense(
        self, want: Want, part: StreamPart, records: Table, base: int, target: int, sends: Together
    ) -> int:
        """As `_send`, with only the digests of segments that came out dense despite their base."""
        is_dense, part = records["form"] == Form.DENSE.value, part[: len(records)]
        for rows, tick in (is_dense, target), (~is_dense, base):
            left = part.segments[rows]
            while len(left):
                sent = await self._send(want, StreamPart(part.rewinder, left), tick, target, sends)
                if not sent:
                    return 0
                left = left[sent:]
        return len(records)


@functools.cache
def _warn_of_refusing(device: torch.device) -> None:
    logger.warning("%s has no memory left for answering subscribers: %s", device, MEMORY_ADVICE)


def _claims(want: Want) -> Digests:
    return np.frombuffer(want.digests + want.earlier, "<u8").reshape(-1, len(want.digests) // 8)


def _is_joining(want: Want) -> bool:
    return bool((np.frombuffer(want.versions, "<i8") == NONE).any())


def checked_segments(want: Want, streams: Sequence[Sized]) -> Ints:
    """The segments that a want names, if its tables fit each other and its stream."""
    count = len(want.segments) // 4
    if (
        not 0 <= want.stream < len(streams)
        or (len(want.segments), len(want.versions)) != (4 * count, 8 * count)
        or len(want.digests) != 8 * count
        or len(want.earlier) % max(8 * count, 1)
    ):
        raise FormatError("a pull does not fit the plan")
    segments, end = np.frombuffer(want.segments, "<u4").astype(np.int64), len(streams[want.stream])
    if not count or segments[-1] >= end or (segments[1:] <= segments[:-1]).any():
        raise FormatError("a pull's segments do not ascend within their stream")
    return segments
