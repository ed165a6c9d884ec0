"""Keeps one server on the newest version of a source, and says whether it is ready."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from sparsesync.bindings.inference.driver import EngineDriver, Pace, RefusedError, ReplacedError
from sparsesync.bindings.inference.requests import ANY, Action, Request, common, label
from sparsesync.bindings.inference.server import Server
from sparsesync.control.errors import Error, printable
from sparsesync.control.net.sockets import at_allowed_port, confine, join_address, parse_address
from sparsesync.control.tasks import Deadline
from sparsesync.engine.store import RELAY

if TYPE_CHECKING:
    from sparsesync.bindings.inference.local_relay import LocalRelay

#: A server that has not been heard from for this long is not ready.
SILENCE_S = 5.0
_MAX_HINT_BYTES = 1024


class ServerFollower:
    """The server goes on serving whatever becomes of it.

    It holds no weights, unless it must relay a store to workers that hold shards.

    Args:
        settings: The request to connect with.
        timeout_s: For one request to the server.
        say: Gets a line for each version, and for each new failure.
    """

    def __init__(
        self, server: Server, settings: Request, timeout_s: float, say: Callable[[str], None]
    ) -> None:
        self._doorbell = socket.socket(type=socket.SOCK_DGRAM)
        at_allowed_port(("127.0.0.1", 0), self._doorbell.bind)
        port = self._doorbell.getsockname()[1] if server.is_local else 0
        self._settings = dataclasses.replace(settings, doorbell=port)
        self._driver = EngineDriver(server, self._settings)
        self._relay: LocalRelay | None = None
        self._timeout_s, self._say = timeout_s, say
        self._pace, self._seen_s = Pace(), time.monotonic()
        self._is_stopping = False

    def readiness(self) -> dict[str, Any]:
        driver = self._driver
        statuses, reason = driver.statuses, driver.unready
        if not reason and time.monotonic() - self._seen_s > SILENCE_S:
            reason = "the server is slow to answer"
        return {
            "ready": not reason,
            "reason": reason,
            "version": label(common([status.held for status in statuses])),
            "commit_s": max((status.commit_s for status in statuses), default=0.0),
            "stopped_s": max((status.stopped_s for status in statuses), default=0.0),
            "waiting": driver.waiting,
            "error": self._pace.error,
        }

    def run(self) -> None:
        """Until `stop()`. Raises if the settings are refused, or another driver takes over."""
        try:
            self._follow()
            with contextlib.suppress(Error):  # So that the publisher does not wait for the server.
                self._driver.tell(Action.CLOSE, Deadline(0))
        finally:
            self._doorbell.close()
            if self._relay:
                self._relay.close()

    def stop(self) -> None:
        """After the step that is under way. A signal handler may call it."""
        self._is_stopping = True

    def _follow(self) -> None:
        heard = ""
        while not self._is_stopping:
            if self._relay:
                self._relay.check()
            try:
                self._step(heard)
            except Error as error:
                if RELAY in str(error) and self._driver.server.is_local and not self._relay:
                    self._start_relay()
                    continue
                if isinstance(error, RefusedError | ReplacedError):
                    raise
                if self._pace.fail(self._driver, error):
                    self._say(f"{printable(self._driver.server.name)}: {self._pace.error}")
                self._rest()
                heard = self._listen(0.0)
            else:
                heard = self._listen(self._pace.wait_s)

    def _start_relay(self) -> None:
        from sparsesync.bindings.inference.local_relay import LocalRelay  # It needs torch.

        self._relay = LocalRelay(self._settings)
        self._driver = EngineDriver(self._driver.server, self._relay.request)
        self._say("the workers cannot read the store, so it is relayed from this host's memory")

    def _rest(self) -> None:
        end = Deadline(self._pace.wait_s)
        while end.left_s and not self._is_stopping:
            time.sleep(min(end.left_s, 0.1))

    def _step(self, heard: str) -> None:
        did = self._driver.step(ANY, Deadline(self._timeout_s), heard)
        self._seen_s = time.monotonic()
        self._pace.note(did)
        if did == Action.CONNECT:
            self._say(f"connected {printable(', '.join(self._driver.names))}")
        elif did == Action.LEARN:
            self._rest()  # The workers ring for their next turn at once.
        elif did == Action.COMMIT:
            state = self.readiness()
            self._say(
                f"serving {printable(state['version'])}: commit {state['commit_s'] * 1e3:.1f} ms,"
                f" generation stopped for {state['stopped_s'] * 1e3:.1f} ms"
            )

    def _listen(self, timeout_s: float) -> str:
        """The last of the hints that have come. Every rank sends its own."""
        heard = b""
        self._doorbell.settimeout(timeout_s)
        with contextlib.suppress(TimeoutError, BlockingIOError):
            for _ in range(1024):
                heard = self._doorbell.recv(_MAX_HINT_BYTES)
                self._doorbell.settimeout(0.0)
        return heard.decode(errors="replace")


@contextlib.contextmanager
def readiness_check(address: str, state: Callable[[], dict[str, Any]]) -> Iterator[str]:
    """Answers any GET with the state: 200 if it is ready, or else 503. Gives its address."""
    host, port = parse_address(address)
    family, where = confine(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port))

    class Handler(BaseHTTPRequestHandler):
        timeout = SILENCE_S

        def do_GET(self) -> None:
            now = state()
            body = json.dumps(now).encode()
            self.send_response(200 if now["ready"] else 503)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    class Listener(ThreadingHTTPServer):
        address_family = family

    with at_allowed_port(where, lambda place: Listener(place, Handler)) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield join_address(where[0], listener.server_port)
        finally:
            listener.shutdown()
