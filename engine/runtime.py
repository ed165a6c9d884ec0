"""The library's own event loop, on its own thread. The caller's loop is never taken over."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import uvloop

from sparsesync.control.errors import UsageError
from sparsesync.control.tasks import finished, stop
from sparsesync.engine.threads import Threads, is_working_for
from sparsesync.kernels.cuda.graphs import relax

T = TypeVar("T")

#: Threads for `asyncio.to_thread`, as many as Python's own pool would have.
MAX_HELPERS = min(32, (os.cpu_count() or 1) + 4)


class LoopCall(Generic[T]):
    """A coroutine running on the library's loop.

    A caller that is interrupted or cancelled stops it, and still waits for it to unwind, so that
    nothing touches the weights once the call has returned.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        self._loop = loop
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._future.set_running_or_notify_cancel()
        loop.call_soon_threadsafe(self._start, work)

    @property
    def is_done(self) -> bool:
        return self._future.done()

    def result(self) -> T:
        try:
            self._future.exception()
        except BaseException:
            self._cancel()
            self._future.exception()
            raise
        return self._future.result()

    async def awaited(self) -> T:
        future = asyncio.wrap_future(self._future)
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            self._cancel()
            await finished(asyncio.gather(future, return_exceptions=True))
            raise
        return future.result()

    async def joined(self) -> T:
        """Like `awaited`, for a call that goes on if this waiter gives up."""
        if self._future.done():
            return self._future.result()
        return await asyncio.shield(asyncio.wrap_future(self._future))

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._settle)

    def _settle(self, task: asyncio.Task[T]) -> None:
        if task.cancelled():
            self._future.set_exception(UsageError("the call was cut short by close()"))
        elif (error := task.exception()) is not None:
            self._future.set_exception(error)
        else:
            self._future.set_result(task.result())

    def _cancel(self) -> None:
        if not self._future.done():
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())


class Runtime:
    def __init__(self, name: str) -> None:
        self._name, self._pid = name, os.getpid()
        self._loop = uvloop.new_event_loop()
        self._calls: set[asyncio.Task[Any]] = set()
        # A signal handler may call `close` on a thread that holds it.
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=f"sparsesync-{name}", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> LoopCall[T]:
        async def tracked() -> T:
            relax()  # UCX calls CUDA from this thread.
            task = asyncio.current_task()
            assert task
            self._calls.add(task)
            try:
                return await work()
            finally:
                self._calls.discard(task)

        with self._lock:
            self.check_open()
            return LoopCall(self._loop, tracked())

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(f"this {self._name} belongs to the process that made it")
        if self._closed:
            raise UsageError(f"this {self._name} is closed")
        self._check_outside()

    def close(self, last: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """End the calls in progress, run `last`, and stop the thread. Only the first call acts."""

        async def closing() -> None:
            await stop(*self._calls)
            await last()

        if os.getpid() != self._pid:
            return
        self._check_outside()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            call = LoopCall(self._loop, closing())
        try:
            call.result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _check_outside(self) -> None:
        """A call from a model's hook, or from a log handler, would wait for itself."""
        if threading.current_thread() is self._thread or is_working_for(self._loop):
            raise UsageError(
                f"this {self._name} cannot be called from code that it is itself running, "
                "such as a model's hook"
            )

    def _run(self) -> None:
        loop, helpers = self._loop, Threads(MAX_HELPERS, f"{self._name}-helper")
        with helpers, asyncio.Runner(loop_factory=lambda: loop):
            loop.set_default_executor(helpers)
            loop.run_forever()
            # The runner would start a thread to shut it down, which Python refuses at exit.
            loop.set_default_executor(None)
