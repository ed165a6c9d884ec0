"""The trainer's way to run drivers: one for each engine, on a thread of its own.

An engine's HTTP reply never counts as a commit. Only the subscriber's acknowledgement to the
publisher does.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self

from sparsesync.bindings.api.blocking import Publisher, Update
from sparsesync.bindings.inference.driver import EngineDriver, Pace, connection
from sparsesync.bindings.inference.driver_thread import DriverThread, settle
from sparsesync.bindings.inference.receiver import check_options
from sparsesync.bindings.inference.requests import UNKNOWN, Action, label
from sparsesync.bindings.inference.server import GRACE_S, EngineError, Server
from sparsesync.control.core.member import Version
from sparsesync.control.errors import (
    DeadlineError,
    Error,
    SyncDeadlineError,
    SyncError,
    TransportError,
    UsageError,
    listing,
    printable,
)
from sparsesync.control.report import Report
from sparsesync.control.tasks import Deadline
from sparsesync.engine import settings

logger = logging.getLogger("sparsesync")

_POLL_S, _SLOW_POLL_S = 0.002, 0.02

Jobs = dict[DriverThread, Future[None]]


class BaseClient:
    """Connects engines to `publisher`, and takes them from one version to the next.

    An engine that restarts is connected again, and brought to the last version that was synced.
    With a sharded trainer, only rank 0 has a client.

    Args:
        urls: The engines, as "http://host:port". Reports name each by its "host:port".
        prefix_cache: "flush" drops what the old weights computed. "keep" is faster, and leaves
            later logprobs partly those of older weights.
        in_flight: What a pause does to running requests: "keep" or "abort"; for vLLM, "wait" too.
        timeout: Seconds for the engines to connect.
        address: The publisher as the engines reach it, if that is not `publisher.address`.
        frozen: Glob patterns of the engine's parameters that the publisher does not send.
        check_checkpoint: Check the placement against the files that the engine started from.
            Turn it off if something else has changed the engine's weights since.
        headers: Sent with every HTTP request.
        options: Those of Subscriber. A `token` is only sent to engines on loopback.
    """

    def __init__(
        self,
        publisher: Publisher,
        urls: Any = (),
        *,
        prefix_cache: Literal["flush", "keep"] = "flush",
        in_flight: Literal["keep", "wait", "abort"] = "keep",
        timeout: float | None = None,
        address: str | None = None,
        frozen: Sequence[str] = (),
        check_checkpoint: bool = True,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(publisher, Publisher):
            kind = f"{type(publisher).__module__}.{type(publisher).__name__}"
            raise UsageError(f"publisher must be a sparsesync.Publisher, not {kind}")
        check_options(options)
        self._publisher, self._headers = publisher, dict(headers or {})
        self._settings = connection(
            address or publisher.address, prefix_cache, in_flight, frozen, check_checkpoint, options
        )
        self._threads: dict[str, DriverThread] = {}
        self._lock = threading.Lock()
        self._latest: Update | None = None
        self.add(urls, timeout)

    @property
    def names(self) -> list[str]:
        """The engines as reports name them."""
        return [name for one in self._everyone() for name in one.driver.names]

    @property
    def ready(self) -> list[str]:
        """Those that were serving a known version when they were last looked at."""
        drivers = [one.driver for one in self._everyone()]
        return [name for driver in drivers if not driver.unready for name in driver.names]

    @property
    def paused(self) -> list[str]:
        """Those that a failed sync left paused. The next commit that succeeds resumes them."""
        drivers = [one.driver for one in self._everyone()]
        return [name for driver in drivers if driver.is_left_paused for name in driver.names]

    def add(self, urls: Any, timeout: float | None = None) -> None:
        """Connect more engines: all of them, or none. Servers then catch up in the background."""
        deadline = _deadline(timeout)
        drivers = [EngineDriver(server, self._settings) for server in self._servers(urls)]
        names = [driver.server.name for driver in drivers]
        if len({*names, *self._threads}) < len(names) + len(self._threads):
            raise UsageError("each engine can be named only once")
        new = [DriverThread(driver) for driver in drivers]
        try:
            _everywhere("connect", new, self._join, deadline)
        except BaseException:
            _dismiss(new, Deadline(GRACE_S))  # Or the publisher would go on waiting for them.
            raise
        with self._lock:
            self._threads = self._threads | dict(zip(names, new, strict=True))
        for thread in new:
            thread.watch(self._tend)

    def remove(self, urls: Any, timeout: float | None = 10.0) -> None:
        """Disconnect engines, dead ones too. Live ones go on serving."""
        deadline, names = _deadline(timeout), {server.name for server in self._servers(urls)}
        with self._lock:
            present = self._threads
            if names - present.keys():
                missing = printable(", ".join(sorted(names - present.keys())))
                raise UsageError(f"this client does not have {missing}")
            self._threads = {name: one for name, one in present.items() if name not in names}
        _dismiss([present[name] for name in names], deadline)

    def sync(self, update: Update, timeout: float | None = None) -> Report:
        """Bring every engine to `update`, each at its own pace, pausing it only for the commit.

        If any fails, the others still finish, and SyncError's `report.failed` says why. A version
        that `min_changed` holds back is not waited for.
        """
        return self._begin(update, timeout)()

    def submit(self, update: Update, timeout: float | None = None) -> Future[Report]:
        """Start a `sync`, and return at once. An engine that falls behind skips versions."""
        outcome: Future[Report] = Future()
        arguments = outcome, self._begin(update, timeout)
        threading.Thread(target=settle, args=arguments, name="sparsesync-sync", daemon=True).start()
        return outcome

    def suspend(self, timeout: float | None = None) -> None:
        """Stop all access to the engines' weights. Call it before they are offloaded."""
        _tell(Action.SUSPEND, self._everyone(), _deadline(timeout))

    def resume(self, timeout: float | None = None) -> None:
        """Call it once the weights have memory again. The next sync repairs their contents."""
        _tell(Action.RESUME, self._everyone(), _deadline(timeout))

    def close(self, timeout: float | None = 10.0) -> None:
        """Disconnect the engines, which go on serving. One that was left paused stays so."""
        _dismiss(self._everyone(), _deadline(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _server(self, engine: Any) -> Server:
        raise NotImplementedError

    def _servers(self, urls: Any) -> list[Server]:
        is_several = isinstance(urls, Iterable) and not isinstance(urls, str)
        return [self._server(engine) for engine in (urls if is_several else [urls])]

    def _everyone(self) -> list[DriverThread]:
        return list(self._threads.values())

    def _join(self, driver: EngineDriver, deadline: Deadline) -> None:
        def has_joined() -> bool:
            is_linked = all(status.linked and not status.trouble for status in driver.statuses)
            return is_linked and set(driver.names) <= set(self._publisher.wait_for_subscribers(0))

        pace = Pace()
        while True:
            did = driver.step(None, deadline)
            if has_joined():
                return
            if not deadline.left_s:
                raise DeadlineError(f"it did not join {self._settings.source}: {driver.waiting}")
            pace.note(did)
            is_serving = did == Action.LEARN and driver.server.is_shared
            time.sleep(pace.wait_s if is_serving else _SLOW_POLL_S)

    def _begin(self, update: Update, timeout: float | None) -> Callable[[], Report]:
        deadline, jobs = _deadline(timeout), Jobs()
        if not update.wait(deadline.left_s, quorum=0).held:
            self._latest = update
            work = functools.partial(self._bring, update=update, deadline=deadline)
            jobs = {one: one.submit(work) for one in self._everyone()}
        return functools.partial(_report, update, jobs, deadline)

    def _bring(self, driver: EngineDriver, update: Update, deadline: Deadline) -> None:
        least, pace = Version(self._publisher.run, update.version), Pace()
        looked_s, soon_s = -math.inf, _POLL_S
        failed_before = update.wait(deadline.left_s + GRACE_S, quorum=0).failed
        while True:
            report = update.wait(deadline.left_s + GRACE_S, quorum=0)
            heard = _heard(driver, report, least, failed_before)
            # The publisher is cheap to ask. The engine is asked when it has news, or now and then.
            gap_s = min(soon_s, pace.wait_s) if heard else pace.wait_s
            if time.monotonic() >= looked_s + gap_s or not deadline.left_s:
                did = driver.step(least, deadline, heard)
                pace.note(did)
                looked_s = time.monotonic()
                soon_s = min(2 * soon_s, _SLOW_POLL_S) if heard else _POLL_S
                if driver.holds(least):
                    return self._confirm(driver, update, deadline)
                if not deadline.left_s:
                    why = driver.waiting
                    raise DeadlineError(f"it had not staged by the deadline{why and f': {why}'}")
            time.sleep(_POLL_S)

    def _confirm(self, driver: EngineDriver, update: Update, deadline: Deadline) -> None:
        while not set(driver.names) <= set(update.wait(GRACE_S, quorum=0).committed):
            if not deadline.left_s:
                raise DeadlineError("it had not acknowledged the commit by the deadline")
            time.sleep(_POLL_S)

    def _tend(self, driver: EngineDriver) -> Action | None:
        """One step between syncs, which is how an engine rejoins or gets lost weights back."""
        update, deadline = self._latest, Deadline(settings.TIMEOUT_S)
        if update is None:
            return driver.step(None, deadline)
        least = Version(self._publisher.run, update.version)
        report = update.wait(GRACE_S, quorum=0)
        return driver.step(least, deadline, _heard(driver, report, least, report.failed))


def _heard(
    driver: EngineDriver, report: Report, least: Version, failed_before: Iterable[str]
) -> str:
    if set(driver.names) <= set(report.staged):
        return label(least)
    return UNKNOWN if set(driver.names) & set(report.failed).difference(failed_before) else ""


def _report(update: Update, jobs: Jobs, deadline: Deadline) -> Report:
    errors = _errors(jobs, deadline)
    report = update.wait(deadline.left_s + GRACE_S, quorum=0)
    stopped_s: dict[str, float] = {}
    for status in (status for one in jobs if one not in errors for status in one.driver.statuses):
        stopped_s[status.name] = max(stopped_s.get(status.name, 0.0), status.stopped_s)
    report = dataclasses.replace(report, stopped_s=stopped_s)
    if not errors:
        return report
    failed = _reasons(errors)
    pending = [name for name in report.pending if name not in failed]
    report = dataclasses.replace(report, failed=report.failed | failed, pending=pending)
    late = any(isinstance(error, DeadlineError) for error in errors.values())
    lines = [f"{name}: {reason}" for name, reason in failed.items()]
    text = listing(f"version {update.version} is not served by every engine", lines)
    raise (SyncDeadlineError if late else SyncError)(text, report)


def _deadline(timeout: float | None) -> Deadline:
    return Deadline(settings.seconds("timeout", timeout))


def _dismiss(threads: list[DriverThread], deadline: Deadline) -> None:
    present = [one for one in threads if not one.has_left]
    jobs = {one: one.leave(lambda driver: driver.tell(Action.CLOSE, deadline)) for one in present}
    for name, reason in _reasons(_errors(jobs, deadline)).items():
        logger.warning("%s could not be disconnected: %s", printable(name), reason)


def _tell(action: Action, threads: list[DriverThread], deadline: Deadline) -> None:
    _everywhere(action, threads, lambda driver, _: driver.tell(action, deadline), deadline)


def _everywhere(
    what: str,
    threads: list[DriverThread],
    work: Callable[[EngineDriver, Deadline], None],
    deadline: Deadline,
) -> None:
    jobs = {one: one.submit(lambda driver: work(driver, deadline)) for one in threads}
    errors = _errors(jobs, deadline)
    if errors:
        lines = [f"{name}: {reason}" for name, reason in _reasons(errors).items()]
        heading = f"these engines could not {what}"
        for kind in (DeadlineError, TransportError):
            if all(isinstance(error, kind) for error in errors.values()):
                raise kind(listing(heading, lines))
        raise EngineError(listing(heading, lines))


def _reasons(errors: Mapping[DriverThread, Error]) -> dict[str, str]:
    return {
        name: f"{error}; the engine is left paused" if one.driver.is_left_paused else str(error)
        for one, error in errors.items()
        for name in one.driver.names
    }


def _errors(jobs: Jobs, deadline: Deadline) -> dict[DriverThread, Error]:
    errors: dict[DriverThread, Error] = {}
    patience = Deadline(deadline.left_s + 2 * GRACE_S)  # A job's own deadline has its reason.
    for thread, job in jobs.items():
        try:
            job.result(patience.left_s)
        except Error as error:
            errors[thread] = error
        except TimeoutError:
            errors[thread] = DeadlineError("it has not answered an earlier request")
    return errors
