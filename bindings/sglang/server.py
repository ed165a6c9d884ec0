"""Reaches the plug-in in an SGLang server.

SGLang's workers can be asked only while it is paused, so their status is remembered here, as one
for all ranks. The label on the server shows whether that memory still holds. A request that is cut
short forgets the connection: connecting again flushes, labels and resumes, whoever does it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sparsesync.bindings.inference.requests import (
    ANY,
    UNKNOWN,
    Action,
    Request,
    WorkerStatus,
    reaches,
    version_of,
)
from sparsesync.bindings.inference.server import EngineError, HttpRoutes, Server
from sparsesync.bindings.sglang import HANDLER
from sparsesync.control.core.member import Version
from sparsesync.control.tasks import Deadline


class SglangServer(Server):
    in_flight = ("keep", "abort")

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._routes = HttpRoutes(url, headers)
        self.name, self.is_local = self._routes.name, self._routes.is_local
        self._status = WorkerStatus()
        #: The last version that the workers were told to stage.
        self._asked = ""

    def look(self, deadline: Deadline, wanted: Request | None, heard: str) -> list[WorkerStatus]:
        info = self._routes.call("/model_info", None, deadline, "GET")
        shown = str(info.get("weight_version") if isinstance(info, dict) else None)
        status = self._status
        if status.session and status.whole and shown != status.held:
            is_restarted = shown != UNKNOWN and version_of(shown) is None
            self._status = WorkerStatus(session="" if is_restarted else "another")
        elif status.session and not status.asleep:
            self._hear(deadline, wanted, heard)
        return [self._status]

    def send(self, request: Request, deadline: Deadline) -> list[WorkerStatus]:
        before = self._status
        may_have_changed = request.action in (Action.COMMIT, Action.CONNECT) or not before.whole
        payload = {"request": request.to_json(), "expected": _after(before, request).to_json()}
        flush = may_have_changed and request.flush
        body = {"handler": HANDLER, "payload": payload, "flush_cache": flush}
        self._status = WorkerStatus(name=before.name)
        reply = self._routes.call("/plugin_weight_update", body, deadline)
        status = WorkerStatus.from_json(reply.get("message") if isinstance(reply, dict) else None)
        if status.error and request.action == Action.CONNECT:
            status = replace(status, session="")
        self._status = replace(status, name=status.name or before.name, error="")
        return [replace(self._status, id=request.id, error=status.error)]

    def _hear(self, deadline: Deadline, wanted: Request | None, heard: str) -> None:
        held, least = version_of(self._status.held), wanted and version_of(wanted.least)
        if heard == UNKNOWN:
            self.send(Request(), deadline)
        elif heard and not reaches(held, version_of(heard) or ANY):
            self._status = replace(self._status, staged=heard)
        elif wanted and least and least != ANY and not reaches(held, least):
            # Unasked, the workers stage the version after theirs, and then wait.
            following = replace(held, number=held.number + 1) if held else Version(least.run, 1)
            if least != following and wanted.least != self._asked:
                self._asked = wanted.least
                (status,) = self.send(wanted, deadline)
                if status.error:
                    raise EngineError(status.error)


def _after(status: WorkerStatus, request: Request) -> WorkerStatus:
    """What the workers' status will be if the request succeeds."""
    match request.action:
        case Action.CONNECT:
            return WorkerStatus(session=request.session, name=request.name, linked=True)
        case Action.COMMIT:
            return replace(status, held=status.staged, staged=UNKNOWN, whole=True)
        case Action.STAGE:
            return replace(status, staged=UNKNOWN)
        case Action.SUSPEND | Action.RESUME:
            return replace(status, asleep=request.action == Action.SUSPEND)
        case Action.CLOSE:
            return replace(status, session="")
    return replace(status, held="")  # No worker is at that, so all of them give their status.
