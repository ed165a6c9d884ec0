"""Small tools for structured asyncio code."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

T = TypeVar("T")


async def ended(future: asyncio.Future[Any]) -> None:
    """Wait for a future without cancelling it. It is `asyncio.wait` of one, at a third the cost."""
    waiter = future.get_loop().create_future()

    def wake(_: object) -> None:
        _wake(waiter)

    future.add_done_callback(wake)
    try:
        await waiter
    finally:
        future.remove_done_callback(wake)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def finished(work: Awaitable[T]) -> T:
    """Await `work`, and put off a cancellation until it has ended."""
    future = asyncio.ensure_future(work)
    cancelled = None
    while not future.done():
        try:
            await ended(future)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        if not future.cancelled():
            future.exception()
        raise cancelled
    return future.result()


async def stop(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel tasks and wait until they have ended, however that is."""
    running = [task for task in tasks if task is not None]
    cancelled = [task for task in running if task.cancel()]
    for task in running:
        if task.done() and not task.cancelled():
            task.exception()  # Or the loop would log it.
    if cancelled:
        await finished(asyncio.gather(*cancelled, return_exceptions=True))


class Together:
    """A task group that raises its first error as it is, and never loses a cancellation.

    asyncio's drops one that coincides with a child's error, and before Python 3.13 it also
    miscounts them. A caller that retries after that error could then never be stopped.
    """

    async def __aenter__(self) -> Self:
        parent = asyncio.current_task()
        assert parent
        self._parent, self._cancels = parent, parent.cancelling()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._failure: BaseException | None = None
        self._is_ending = False
        return self

    def create_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._ended)
        return task

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            while self._tasks and error is None:
                await ended(next(iter(self._tasks)))
        except asyncio.CancelledError:
            pass  # Whose it was is told below.
        self._is_ending = True
        if self._failure:
            self._parent.uncancel()
        try:
            if self._tasks:
                await stop(*self._tasks)
            if self._parent.cancelling() > self._cancels:
                raise asyncio.CancelledError
            if self._failure and (error is None or isinstance(error, asyncio.CancelledError)):
                raise self._failure
        finally:
            self._failure = None  # Its traceback leads back here, and may hold buffers.

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        if error and not self._failure and not self._is_ending:
            self._failure = error
            self._parent.cancel()


class Signal:
    """Wakes whoever waits for a condition on state that lives on one event loop."""

    def __init__(self) -> None:
        #: In the order of their arrival, which is the order in which they wake.
        self._waiters: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def changed(self, timeout_s: float | None = None) -> None:
        """Return at the next notification, or when the time is up."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = None if timeout_s is None else loop.call_later(max(timeout_s, 0), _wake, waiter)
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait until `condition` holds, and say whether it did so in time."""
        if condition():
            return True
        if timeout_s is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self.until(condition)
            return bool(condition())
        await self.changed()
        while not condition():
            await self.changed()
        return True

    async def unless(
        self, condition: Callable[[], object], work: Coroutine[Any, Any, T]
    ) -> T | None:
        """The result of `work`, or None if `condition` comes to hold first, which cancels it."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.notify())
        try:
            await self.until(lambda: task.done() or condition())
        finally:
            await stop(task)
        return None if task.cancelled() or condition() else task.result()


class Deadline:
    """One timeout that several waits share."""

    def __init__(self, timeout_s: float) -> None:
        self._end_s = time.monotonic() + timeout_s

    @property
    def left_s(self) -> float:
        return max(self._end_s - time.monotonic(), 0.0)


class Backoff:
    """Pauses between attempts: short at first, and never longer than half a second."""

    def __init__(self) -> None:
        self.delay_s = 0.01

    async def pause(self) -> None:
        await asyncio.sleep(self.delay_s)
        self.delay_s = min(2 * self.delay_s, 0.5)
