"""Drives vLLM servers from the trainer, through their development routes."""

from __future__ import annotations

import dataclasses
import json
import secrets
from typing import Any

from sparsesync.bindings.inference.client import BaseClient, Deadline, EngineError, Server
from sparsesync.bindings.inference.requests import Request
from sparsesync.bindings.vllm import BACKEND
from sparsesync.control.errors import Error, printable

_SETUP = (
    "start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config"
    f' \'{{"backend": "{BACKEND}"}}\', in an environment that has sparsesync'
)


class VllmServer(Server):
    #: An interrupted sync has left vLLM's weight update open.
    _updating = False

    def act(self, request: Request, deadline: Deadline) -> None:
        if request.action == "connect":
            self._check_setup(deadline)
        request = _stamped(request, deadline)
        statuses = self._ask(request, deadline)
        _check(request, statuses)

    def pause(self, deadline: Deadline) -> bool:
        was_paused = self._is_paused(deadline)
        before = self._status(deadline)
        # Even if it is paused already: this is also what clears the caches.
        flush = json.dumps(self.policy.flush)
        self.call(f"/pause?mode={self.policy.in_flight}&clear_cache={flush}", None, deadline)
        if not self._is_paused(deadline):
            raise EngineError("the engine did not pause")
        self._updating = any(status.get("updating") for status in before)
        # A pause with unsound weights is a failed sync's, perhaps an earlier trainer's.
        return not was_paused or not all(status.get("ready") for status in before)

    def commit(self, request: Request, deadline: Deadline) -> None:
        if not self._updating:  # A second start would make the workers raise.
            self.call("/start_weight_update", None, deadline)
        request = _stamped(request, deadline)
        self.call("/update_weights", {"update_info": request.to_json()}, deadline)
        statuses = self._status(deadline)
        versions = {status.get("version") for status in statuses}
        label = str(versions.pop()) if len(versions) == 1 and None not in versions else None
        self.call("/finish_weight_update", {"weight_version": label}, deadline)
        _check(request, statuses)

    def is_whole(self, deadline: Deadline) -> bool:
        try:
            statuses = self._status(deadline)
        except Error:
            return False
        versions = {status.get("version") for status in statuses}
        settled = all(status.get("ready") and not status.get("updating") for status in statuses)
        return settled and len(versions) == 1

    def resume(self, deadline: Deadline) -> None:
        self.call("/resume", None, deadline)

    def explain(self, deadline: Deadline) -> str:
        try:
            return _errors(self._status(deadline))
        except Error as error:
            return str(error)

    def _check_setup(self, deadline: Deadline) -> None:
        try:
            workers = len(self._status(deadline))
        except EngineError as error:
            raise EngineError(f"{error} ({_SETUP})") from error
        # Only one data-parallel replica answers, and its workers may not know of the others.
        if self.call("/get_world_size", None, deadline, "GET") != {"world_size": workers}:
            raise EngineError("data parallelism is not supported: start several servers instead")

    def _is_paused(self, deadline: Deadline) -> bool:
        reply = self.call("/is_paused", None, deadline, "GET")
        return isinstance(reply, dict) and reply.get("is_paused") is True

    def _status(self, deadline: Deadline) -> list[dict[str, Any]]:
        return self._ask(Request(action="status"), deadline)

    def _ask(self, request: Request, deadline: Deadline) -> list[dict[str, Any]]:
        body = {"method": BACKEND, "args": [json.dumps(request.to_json())]}
        reply = self.call("/collective_rpc", body, deadline)
        statuses = reply.get("results") if isinstance(reply, dict) else None
        if not (statuses and isinstance(statuses, list) and all(map(_is_status, statuses))):
            raise EngineError("the workers did not answer with their status")
        return statuses


class Client(BaseClient):
    __doc__ = BaseClient.__doc__
    _server = VllmServer
    _in_flight = ("keep", "wait", "abort")


def _is_status(status: object) -> bool:
    return isinstance(status, dict) and isinstance(status.get("version"), int | None)


def _stamped(request: Request, deadline: Deadline) -> Request:
    return dataclasses.replace(request, id=secrets.token_hex(8), timeout_s=deadline.left_s)


def _errors(statuses: list[dict[str, Any]]) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, status in enumerate(statuses):
        if status.get("error"):
            ranks.setdefault(" ".join(str(status["error"]).split()), []).append(str(rank))
    return "; ".join(f"rank {', '.join(who)}: {printable(text)}" for text, who in ranks.items())


def _check(request: Request, statuses: list[dict[str, Any]]) -> None:
    if errors := _errors(statuses):
        raise EngineError(errors)
    if any(status.get("id") != request.id for status in statuses):
        raise EngineError(f"the workers' answer is not to this {request.action} request")
