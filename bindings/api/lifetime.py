"""How a Publisher or a Subscriber starts and ends, whether it blocks or not."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from sparsesync.engine.runtime import LoopCall, Runtime


class BaseEnd:
    _starting: LoopCall[None]

    @contextlib.contextmanager
    def _opening(
        self, name: str, cleanup: Callable[[], Coroutine[Any, Any, None]]
    ) -> Iterator[None]:
        """Start the loop. The block sets `_starting`; if either fails, everything is closed."""
        self._runtime, self._cleanup = Runtime(name), cleanup
        # Left running at exit, the loop's thread would be killed inside UCX or a kernel.
        atexit.register(self._close)
        try:
            yield
            self._started()
        except BaseException:
            self._close()
            raise

    def _started(self) -> None:
        """The blocking classes wait here for `_starting`."""

    def _close(self) -> None:
        self._runtime.close(self._cleanup)
        atexit.unregister(self._close)
