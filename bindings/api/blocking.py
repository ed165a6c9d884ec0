"""The blocking API. The work runs on the library's own threads; docs/api.md has the options."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, Self

from sparsesync.bindings.api.lifetime import BaseEnd
from sparsesync.bindings.api.publishing import BasePublisher, BaseUpdate
from sparsesync.bindings.api.subscribing import BaseStaged, BaseSubscriber
from sparsesync.control.report import Report, SubscriberStatus


class _Blocking(BaseEnd):
    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _started(self) -> None:
        self._starting.result()


class Update(BaseUpdate):
    """A published version."""

    def wait(
        self,
        timeout: float | None = None,
        *,
        until: Literal["committed", "staged", "stored"] = "committed",
        quorum: int | None = None,
        pool: str | Iterable[str] | None = None,
    ) -> Report:
        """Wait until subscribers hold this version or a later one.

        The default quorum is every subscriber that was connected at `publish()`. Missing it
        raises SyncError, and cancels nothing. With no subscriber, it waits for the store.
        With `pool`, a name or a list of names, only the subscribers of those pools count.
        """
        return self._wait(timeout, until, quorum, pool).result()


class Publisher(BasePublisher, _Blocking):
    """The trainer's end. `model` is a module or a mapping of names to tensors; it is only read."""

    def publish(self, version: int | None = None, *, timeout: float | None = None) -> Update:
        """Capture the weights as the next version. Returns once the optimizer may run again.

        It waits, for up to `timeout`, only for pools that have a staleness bound.
        """
        return Update(self, self._publish(version, timeout).result())

    def configure(self, pool: str = "default", **settings: object) -> None:
        """Change a pool's settings, which are those of a profile, from the next update on."""
        self._configure(pool, settings).result()

    def flush(self) -> None:
        """Release the newest version, if `min_changed` is holding it back."""
        self._flush().result()

    def suspend(self) -> None:
        """With `optimizer=`, stop reading the weights in the background: call it before offload."""
        self._suspend().result()

    def resume(self) -> None:
        """Find the tensors again. The next optimizer step or `publish()` does this too."""
        self._resume().result()

    def status(self) -> dict[str, SubscriberStatus]:
        return self._status().result()

    def wait_for_subscribers(self, count: int, timeout: float | None = None) -> list[str]:
        """Wait until `count` subscribers whose tensors match are connected; return their names."""
        return self._wait_for_subscribers(count, timeout).result()


class Staged(BaseStaged):
    """An update that has been received and checked, and not yet written."""

    def commit(self, timeout: float | None = None) -> int:
        """Write it into the weights, and return the version. A second call does nothing."""
        return self._commit(timeout).result()

    def discard(self) -> None:
        self._discard().result()


class Subscriber(BaseSubscriber, _Blocking):
    """A rollout engine's end. It connects in the background, and reconnects by itself."""

    def connect(self, timeout: float | None = None) -> None:
        """Wait for the publisher, and raise if the tensors do not match. `stage` does this too."""
        self._connect(timeout).result()

    def stage(self, timeout: float | None = None, *, version: int | None = None) -> Staged:
        """Wait for a newer version, then receive and check it. The weights are only read.

        From a store, `version` picks any that it holds, an older one too.
        """
        return Staged(self, self._stage(timeout, version).result())

    def update(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """Stage the next version within `timeout`, commit it, and return its number."""
        return self.stage(timeout, version=version).commit()

    def rollback(self, timeout: float | None = None) -> int:
        """Undo the last commit, and return the version. Only a later one is staged after that."""
        return self._rollback(timeout).result()

    def verify(self, timeout: float | None = None) -> bool:
        """Check all of the weights. If they are not `version`, the next update repairs them."""
        return self._verify(timeout).result()

    def suspend(self) -> None:
        """Stop all access to the weights, from any thread, until `resume()`."""
        self._suspend().result()

    def resume(self) -> None:
        """Find the tensors again and check them: `version` is None if they have changed."""
        self._resume().result()
