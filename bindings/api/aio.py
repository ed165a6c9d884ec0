"""The API as coroutines. Each does what its namesake in the blocking API does."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Literal, Self

from sparsesync.bindings.api.lifetime import BaseEnd
from sparsesync.bindings.api.publishing import BasePublisher, BaseUpdate
from sparsesync.bindings.api.subscribing import BaseStaged, BaseSubscriber
from sparsesync.control.errors import UsageError
from sparsesync.control.report import Report, SubscriberStatus
from sparsesync.control.tasks import finished
from sparsesync.engine.settings import check_size
from sparsesync.engine.threads import Threads


class _Awaited(BaseEnd):
    async def close(self) -> None:
        # Not the loop's own pool, which refuses work once the main thread has ended.
        with Threads(1, "closing") as thread:
            await finished(asyncio.get_running_loop().run_in_executor(thread, self._close))

    async def __aenter__(self) -> Self:
        try:
            await self._ready()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ready(self) -> None:
        await self._starting.joined()


class Update(BaseUpdate):
    async def wait(
        self,
        timeout: float | None = None,
        *,
        until: Literal["committed", "staged", "stored"] = "committed",
        quorum: int | None = None,
        pool: str | Iterable[str] | None = None,
    ) -> Report:
        return await self._wait(timeout, until, quorum, pool).awaited()


class Publisher(BasePublisher, _Awaited):
    async def publish(self, version: int | None = None, *, timeout: float | None = None) -> Update:
        try:
            await self._ready()
        except asyncio.CancelledError:
            with contextlib.suppress(UsageError):  # The other ranks may go ahead with this number.
                check_size("version", version)
                self._rank.claim(version)
            raise
        return Update(self, await self._publish(version, timeout).awaited())

    async def configure(self, pool: str = "default", **settings: object) -> None:
        await self._ready()
        await self._configure(pool, settings).awaited()

    async def flush(self) -> None:
        await self._ready()
        await self._flush().awaited()

    async def suspend(self) -> None:
        await self._ready()
        await self._suspend().awaited()

    async def resume(self) -> None:
        await self._ready()
        await self._resume().awaited()

    async def status(self) -> dict[str, SubscriberStatus]:
        return await self._status().awaited()

    async def wait_for_subscribers(self, count: int, timeout: float | None = None) -> list[str]:
        await self._ready()
        return await self._wait_for_subscribers(count, timeout).awaited()


class Staged(BaseStaged):
    async def commit(self, timeout: float | None = None) -> int:
        return await self._commit(timeout).awaited()

    async def discard(self) -> None:
        await self._discard().awaited()


class Subscriber(BaseSubscriber, _Awaited):
    async def connect(self, timeout: float | None = None) -> None:
        await self._ready()
        await self._connect(timeout).awaited()

    async def stage(self, timeout: float | None = None, *, version: int | None = None) -> Staged:
        await self._ready()
        return Staged(self, await self._stage(timeout, version).awaited())

    async def update(self, timeout: float | None = None, *, version: int | None = None) -> int:
        return await (await self.stage(timeout, version=version)).commit()

    async def rollback(self, timeout: float | None = None) -> int:
        return await self._rollback(timeout).awaited()

    async def verify(self, timeout: float | None = None) -> bool:
        return await self._verify(timeout).awaited()

    async def suspend(self) -> None:
        await self._suspend().awaited()

    async def resume(self) -> None:
        await self._resume().awaited()
