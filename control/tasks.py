"""Small tools for structured asyncio code."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def finished(work: Awaitable[T]) -> T:
    """Await `work`, and put off a cancellation until it has ended."""
    future = asyncio.ensure_future(work)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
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
    for task in running:
        task.cancel()
    await finished(asyncio.gather(*running, return_exceptions=True))


@contextlib.asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first error as it is, not inside an exception group."""
    first = None
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    if first:
        raise first


class Signal:
    """Wakes whoever waits for a condition on state that lives on one event loop."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def changed(self, timeout_s: float | None = None) -> None:
        """Return at the next notification, or when the time is up."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await waiter
        finally:
            self._waiters.discard(waiter)

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait until `condition` holds, and say whether it did so in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self.changed()
        return bool(condition())


class Backoff:
    """Pauses between attempts: short at first, and never longer than half a second."""

    def __init__(self) -> None:
        self.delay_s = 0.01

    async def pause(self) -> None:
        await asyncio.sleep(self.delay_s)
        self.delay_s = min(2 * self.delay_s, 0.5)
