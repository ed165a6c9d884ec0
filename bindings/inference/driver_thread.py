"""The thread on which a client runs one driver, so that no engine waits for another."""

from __future__ import annotations

import functools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from sparsesync.bindings.inference.driver import EngineDriver, Pace
from sparsesync.bindings.inference.requests import Action
from sparsesync.control.errors import UsageError, printable

logger = logging.getLogger("sparsesync")

T = TypeVar("T")


def settle(outcome: Future[T], work: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)


class DriverThread:
    """Runs jobs in order, and between them watches the engine.

    An engine that may not be called from another thread has its jobs run by their callers.
    """

    def __init__(self, driver: EngineDriver) -> None:
        self.driver = driver
        self.has_left = False
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._step: Callable[[EngineDriver], Action | None] | None = None
        if driver.server.is_shared:
            threading.Thread(target=self._run, name="sparsesync-client", daemon=True).start()

    def watch(self, step: Callable[[EngineDriver], Action | None]) -> None:
        self._step = step

    def submit(self, work: Callable[[EngineDriver], None]) -> Future[None]:
        if self.has_left:
            raise UsageError("the client is closed")
        outcome: Future[None] = Future()
        job = functools.partial(settle, outcome, functools.partial(work, self.driver))
        if self.driver.server.is_shared:
            self._jobs.put(job)
        else:
            job()
        return outcome

    def leave(self, work: Callable[[EngineDriver], None]) -> Future[None]:
        """Submit the last job."""
        outcome = self.submit(work)
        self.has_left = True
        self._jobs.put(None)
        return outcome

    def _run(self) -> None:
        pace = Pace()
        while True:
            try:
                job = self._jobs.get(timeout=pace.wait_s)
            except queue.Empty:
                self._look(pace)
                continue
            if job is None:
                return
            job()

    def _look(self, pace: Pace) -> None:
        try:
            pace.note(self._step(self.driver) if self._step else None)
        except Exception as error:
            if pace.fail(self.driver, error):
                logger.warning("%s: %s", printable(self.driver.server.name), pace.error)
