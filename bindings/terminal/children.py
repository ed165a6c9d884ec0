"""Child processes that exchange JSON with their parent and never outlive it."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from sparsesync.control.errors import DeadlineError, Error

GRACE_S = 10


class ChildError(Error):
    """A child process failed or vanished."""


class ChildChannel:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, **message: Any) -> None:
        self.connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> dict[str, Any]:
        message: dict[str, Any] = json.loads(self.connection.recv_bytes())
        return message


class Child:
    """Runs `python -m module`, which calls `serve`. `prefix` is a command that execs the rest."""

    def __init__(
        self,
        name: str,
        module: str,
        prefix: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        ours, theirs = Pipe()
        self.channel = ChildChannel(ours)
        with theirs:
            # In a session of its own, the child leaves Ctrl-C to its parent. Its output goes to
            # standard error, since UCX logs to standard output, where the results belong.
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()
        self.channel.connection.close()

    def finish(self) -> None:
        """Hang up, and give the child a moment to end by itself."""
        self.channel.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_S)

    def send(self, **message: Any) -> None:
        try:
            self.channel.send(**message)
        except ConnectionError:
            self.receive(GRACE_S)  # raises the reason, if the child gave one
            raise

    def receive(self, timeout: float | None) -> dict[str, Any]:
        return receive_any([self], timeout)


def receive_any(children: Sequence[Child], timeout: float | None) -> dict[str, Any]:
    """The next message from any of the children. Raises if one of them has failed."""
    ready = wait([child.channel.connection for child in children], timeout)
    if not ready:
        names = ", ".join(child.name for child in children)
        raise DeadlineError(f"no word from {names} in {timeout:g} s")
    child = next(child for child in children if child.channel.connection in ready)
    try:
        message = child.channel.receive()
    except (EOFError, ConnectionError):
        status = child.process.wait(GRACE_S)
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise ChildError(f"{child.name} {cause}") from None
    if "error" in message:
        raise ChildError(f"{child.name}: {message['error']}")
    return message


def result_of(children: Sequence[Child], status: Callable[[str], None]) -> dict[str, Any]:
    """Show each `status` that they send until one sends a `result`, and then let all end.

    It has no deadline, so each of their own waits must have one.
    """
    while "result" not in (message := receive_any(children, None)):
        status(message["status"])
    for child in children:
        child.finish()
    return dict(message["result"])


def _exit_with_parent() -> None:
    # Only the parent holds the other end of standard input, so this returns however it dies.
    os.read(0, 1)
    os._exit(1)


def serve(work: Callable[[ChildChannel], None]) -> None:
    """The child's main: run `work` until it returns, or until the parent hangs up."""
    logging.basicConfig(format="%(name)s: %(message)s")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = ChildChannel(Connection(int(sys.argv[1])))
    try:
        work(channel)
    except (EOFError, BrokenPipeError):
        pass
    except (Error, OSError) as error:
        channel.send(error=str(error))
        # Staying keeps this child's peers from failing too, and hiding the first cause.
        time.sleep(GRACE_S)
        raise SystemExit(1) from None
