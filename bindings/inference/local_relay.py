"""A relay in the follower's process, for workers that cannot read a store themselves."""

from __future__ import annotations

import dataclasses
import secrets

from sparsesync.bindings.api.relay import Relay
from sparsesync.bindings.inference.requests import Request
from sparsesync.engine.runtime import Runtime


class LocalRelay:
    """It listens on loopback, with a token that only the workers are given.

    Args:
        request: Connects the workers to the store.
    """

    def __init__(self, request: Request) -> None:
        options = {**request.options, "token": secrets.token_hex(32)}
        options.pop("tls", None)
        self._relay = Relay(
            request.source,
            store_options=options.pop("store_options", None),
            trail_size=options.get("trail_size"),
            transport=options.get("transport", "auto"),
            token=options["token"],
        )
        self._runtime = Runtime("relay")
        try:
            address = self._runtime.call(lambda: self._relay.open("127.0.0.1:0")).result()
        except BaseException:
            self.close()
            raise
        self._running = self._runtime.call(self._relay.run)
        #: Connects the workers to this relay instead.
        self.request = dataclasses.replace(request, source=address, options=options)

    def check(self) -> None:
        """Raises what has ended the relay, if anything has."""
        if self._running.is_done:
            self._running.result()

    def close(self) -> None:
        self._runtime.close(self._relay.close)
