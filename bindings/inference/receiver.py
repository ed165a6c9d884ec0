"""A subscriber inside one worker of an engine.

Once connected, it is always staging the next version in the background, and it writes to the
weights only when it is told to commit. It outlives its driver: one that connects with the same
settings takes the subscriber over as it is.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import inspect
import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from sparsesync.bindings.api.blocking import Subscriber
from sparsesync.bindings.inference.ballot import Ballot
from sparsesync.bindings.inference.leftovers import SavedRanges, leftovers
from sparsesync.bindings.inference.requests import (
    ANY,
    Action,
    Request,
    WorkerStatus,
    label,
    reaches,
    version_of,
)
from sparsesync.bindings.inference.staging import Staging
from sparsesync.bindings.inference.turns import Turns
from sparsesync.bindings.placement import Placement
from sparsesync.bindings.placement.copies import TensorSpecs
from sparsesync.control.core.member import Version
from sparsesync.control.errors import (
    DeadlineError,
    Error,
    MismatchError,
    StaleError,
    UsageError,
    listing,
    printable,
)
from sparsesync.control.net.access import TLS
from sparsesync.control.tasks import Deadline
from sparsesync.engine.memory.weights import Weights
from sparsesync.engine.subscribe.rank import GenerationStop

logger = logging.getLogger("sparsesync")

_POLL_S = 0.002


@dataclass(frozen=True, kw_only=True)
class EngineWorker:
    """What a receiver needs of the engine's worker that it lives in."""

    model: torch.nn.Module
    device: torch.device
    #: Makes the Placement, given the frozen patterns, whether to check it against the checkpoint
    #: that the engine started from, and the turns that the engine's start-up code must run in.
    place: Callable[[Sequence[str], bool, Turns], Placement]
    #: The ranks that generate together, or None if there is only this one.
    group: dist.ProcessGroup | None = None
    #: Which of the server's independent data-parallel replicas those are.
    replica: int = 0
    #: Glob patterns of the parameters that the engine itself keeps through a deep sleep.
    preserved: Sequence[str] = ()
    #: Options of the Subscriber that suit this engine, unless the request has others.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class _LearnedPlacement:
    key: object
    placement: Placement
    weights: Weights
    leftovers: dict[str, slice]


@dataclass(eq=False)
class _Subscription:
    #: The request of the driver that is obeyed.
    request: Request
    subscriber: Subscriber
    turns: Turns
    staging: Staging
    has_committed: bool = False


class WorkerReceiver:
    """All ranks of an engine get the same requests in the same order, on their main threads."""

    def __init__(self, worker: EngineWorker) -> None:
        self._worker = worker
        self._connection: _Subscription | None = None
        self._learned: _LearnedPlacement | None = None
        self._doorbell = 0
        #: What an earlier subscriber left the weights at.
        self._inherited: Version | None = None
        #: The weights are still those of the checkpoint that the engine started from.
        self._is_pristine = True
        self._is_whole, self._is_asleep = True, False
        self._kept: SavedRanges | None = None
        #: A deep sleep came before it was known which bytes to keep.
        self._has_lost_leftovers = False
        self._commit_s = 0.0

    @property
    def has_learned(self) -> bool:
        return self._learned is not None

    @property
    def has_computed_tensors(self) -> bool:
        return bool(self._learned and self._learned.placement.computed)

    def handle(self, request: Request) -> WorkerStatus:
        """Carry out a request. Failures go into the status."""
        status = self.attempt(lambda: self._carry_out(request))
        return dataclasses.replace(status, id=request.id)

    def attempt(self, work: Callable[[], WorkerStatus | None]) -> WorkerStatus:
        """The status after `work`, with its failure if there is one. This never raises."""
        try:
            return work() or self.status()
        except Exception as error:
            known = isinstance(error, Error)
            text = str(error) if known else f"{type(error).__name__}: {error}"
            logger.error("%s", printable(text), exc_info=not known)
            return self.status(error=text, refused=isinstance(error, UsageError))

    def status(self, **fields: Any) -> WorkerStatus:
        group = self._worker.group
        if self._connection:
            staging = self._connection.staging
            fields |= {
                "session": self._connection.request.session,
                "name": self._connection.subscriber.name,
                "linked": staging.is_linked,
                "wants_turn": self._connection.turns.is_wanted,
                "trouble": staging.error,
                "waiting": staging.waiting,
                "waits": staging.waits,
                "staged": label(staging.version),
            }
        if self._learned:
            placement = self._learned.placement
            fields["computed"] = len(placement.computed)
            fields["mirror_bytes"] = sum(placement.mirrored.values())
        return WorkerStatus(
            replica=self._worker.replica,
            ranks=1 if group is None else dist.get_world_size(group),
            held=label(self._held()),
            whole=self._is_whole,
            asleep=self._is_asleep,
            commit_s=self._commit_s,
            **fields,
        )

    def learn_now(self, timeout_s: float) -> None:
        """Stand still until the placement is learned, for an engine that cannot take turns."""
        connection, deadline = self._connected(), Deadline(timeout_s)
        staging = connection.staging
        with connection.turns.lent():
            while not (staging.is_linked or staging.has_ended):
                if not deadline.left_s:
                    raise DeadlineError(f"gave up after {timeout_s:g} s, {staging.waiting}")
                time.sleep(_POLL_S)
        if not staging.is_linked:
            staging.result(timeout_s)

    def sleep(self, *, discards: bool | None) -> None:
        """Let go of the weights. `discards`: whether the parameters will be lost, if known."""
        if self._connection:
            with self._connection.turns.lent():  # Learning that has begun ends first.
                self._connection.subscriber.suspend()
        self._is_asleep = True
        if discards is not False:
            self._inherited = None
            if self._learned and not self._kept:
                self._kept = SavedRanges(self._worker.model, self._learned.leftovers)
        if discards:
            self._is_whole = self._is_pristine = False
            self._has_lost_leftovers |= not self._learned

    def wake(self) -> None:
        """The weights have memory again. They count as a version only if they still are."""
        if not self._is_asleep:
            return
        kept = self._kept
        if kept:
            kept.restore()
        if self._connection:
            self._recheck(self._connection, refresh=kept is not None)
        self._is_asleep, self._kept = False, None

    def close(self) -> None:
        self._inherited = self._held()
        connection, self._connection = self._connection, None
        if connection:
            connection.turns.end()
            connection.staging.stop()
            connection.subscriber.close()

    def _carry_out(self, request: Request) -> None:
        if request.action == Action.STATUS:
            return
        if request.action == Action.CONNECT:
            return self._connect(request)
        if request.action == Action.CLOSE:
            is_ours = self._connection and self._connection.request.session == request.session
            return self.close() if is_ours else None
        connection = self._connected()
        if connection.request.session != request.session:
            raise UsageError("another client or follower has taken the server over")
        least = version_of(request.least) or ANY
        match request.action:
            case Action.LEARN:
                with connection.turns.lent():
                    pass
            case Action.STAGE:
                is_dropped = request.afresh and connection.staging.has_ended
                if is_dropped or not connection.staging.serves(least):
                    self._restage(connection, least)
            case Action.COMMIT:
                with self._stop_for(request) as stop:
                    self._commit(connection, least, request.timeout_s, stop)
            case Action.SUSPEND:
                self.sleep(discards=None)
            case Action.RESUME:
                self.wake()

    def _connected(self) -> _Subscription:
        if self._connection is None:
            raise UsageError("the engine is not connected to a publisher")
        return self._connection

    def _held(self) -> Version | None:
        if not (self._connection and self._connection.has_committed):
            return self._inherited
        subscriber = self._connection.subscriber
        run, number = subscriber.run, subscriber.version
        return None if run is None or number is None else Version(run, number)

    def _connect(self, request: Request) -> None:
        self._doorbell, present = request.doorbell, self._connection
        if present and not request.afresh and _settings(present.request) == _settings(request):
            present.request = request
            if present.staging.has_ended:
                self._ring(present.staging)
            return
        options = _subscriber_options({**self._worker.defaults, **request.options})
        self.close()
        turns = Turns(self._ring)

        def weights(catalog: TensorSpecs, ties: Mapping[str, str]) -> Weights:
            # A restarted trainer gets the same mirrors, so that it need send only what differs.
            key = catalog, ties, request.frozen
            if self._learned is None or self._learned.key != key:
                check = request.check_checkpoint and self._is_pristine
                placement = self._worker.place(request.frozen, check, turns)
                placed = placement(catalog, ties)
                spans = self._leftovers(placed, placement)
                self._learned = _LearnedPlacement(key, placement, placed, spans)
            return self._learned.weights

        name = f"{request.name}/dp{self._worker.replica}" if request.numbered else request.name
        group = self._worker.group
        subscriber = Subscriber(weights, request.source, name=name or None, group=group, **options)
        if self._is_asleep:
            subscriber.suspend()
        staging = Staging(subscriber, ANY, self._worker.device, self._ring)
        self._connection = _Subscription(request, subscriber, turns, staging)

    def _leftovers(self, weights: Weights, placement: Placement) -> dict[str, slice]:
        spans = leftovers(self._worker.model, weights, set(placement.computed))
        for pattern in self._worker.preserved:
            for name in fnmatch.filter(spans, pattern):
                del spans[name]
        # Until a commit has mended them, the weights are whole only where they were kept.
        kept = self._learned.leftovers if self._learned and not self._is_whole else spans
        lost = [name for name in spans if self._has_lost_leftovers or name not in kept]
        if lost:
            heading = (
                "a sleep discarded these before the engine was connected, and no update writes all"
                " of them (connect before the first deep sleep, or have the engine preserve them)"
            )
            raise MismatchError(listing(heading, lost))
        return spans

    @contextlib.contextmanager
    def _stop_for(self, request: Request) -> Iterator[GenerationStop]:
        since_s, group = time.monotonic() - request.stopped_s, self._worker.group
        if group is None:
            yield GenerationStop(since_s)
            return
        if not request.id:
            raise UsageError("a commit on several ranks needs an id, which names their ballot")
        ballot = Ballot(group, request.id)
        try:
            yield GenerationStop(since_s, ballot.vote)
        finally:
            ballot.leave()

    def _commit(
        self, connection: _Subscription, least: Version, timeout_s: float, stop: GenerationStop
    ) -> None:
        if self._is_asleep:
            raise UsageError("the engine is asleep")
        is_held = self._is_whole and connection.has_committed and reaches(self._held(), least)
        # To mend another rank, this one stages what it holds, and must then commit it too.
        if is_held and least != ANY and connection.staging.version != self._held():
            return  # A repeated request.
        deadline = Deadline(timeout_s)
        staged = connection.staging.result(timeout_s)
        if not reaches(connection.staging.version, least):
            found = label(connection.staging.version)
            raise UsageError(f"version {found} is staged, not {label(least)}")
        started_s, is_written = time.monotonic(), True
        try:
            # Only a stream waits for data. Otherwise the wait is for the ballot of the ranks, and
            # the subscriber's own patience is the shorter stop if one of them does not come.
            patience_s = deadline.left_s if staged.streaming else None
            staged._commit(patience_s, stop).result()
        except StaleError:  # Nobody's failure: the weights or the run changed after staging.
            is_written = False
        finally:
            if is_written:
                self._commit_s = time.monotonic() - started_s
                connection.has_committed, self._is_pristine = True, False
                self._is_whole = self._held() is not None
            self._restage(connection, ANY)

    def _recheck(self, connection: _Subscription, *, refresh: bool) -> None:
        before = self._held()
        connection.subscriber.resume()
        if self._held() != before:
            self._is_whole = False
            # What was staged for weights that are gone is stale. Staging under way restarts itself.
            if connection.staging.has_ended:
                self._restage(connection, ANY)
        elif before and refresh and self._learned:
            # The check covers what computed tensors are made from, and not those themselves.
            weights = self._learned.weights
            weights.written(lambda: {shard.name for shard in weights.shards()})
            self._is_whole = True

    def _restage(self, connection: _Subscription, least: Version) -> None:
        previous = connection.staging
        previous.stop()
        connection.staging = Staging(connection.subscriber, least, self._worker.device, self._ring)
        connection.staging.is_linked |= previous.is_linked

    def _ring(self, staging: Staging | None = None) -> None:
        """A hint that saves the driver from polling. Nothing depends on its arriving."""
        if self._doorbell:
            text = "" if staging is None else label(staging.version)
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as bell:
                bell.sendto(text.encode(), ("127.0.0.1", self._doorbell))


def check_options(options: Mapping[str, Any]) -> None:
    allowed = inspect.signature(Subscriber).parameters.keys()
    taken = {"model", "address", "name", "group"}
    if unknown := sorted(options.keys() - (allowed - taken)):
        raise UsageError(f"an engine's Subscriber has no option {printable(', '.join(unknown))}")


def _subscriber_options(options: Mapping[str, Any]) -> dict[str, Any]:
    check_options(options)
    return {key: TLS(**value) if key == "tls" else value for key, value in options.items()}


def _settings(request: Request) -> object:
    return request.source, request.name, request.numbered, request.options, request.frozen
