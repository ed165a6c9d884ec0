"""Reaches the plug-in in a vLLM server, or in an offline `LLM`."""

from __future__ import annotations

import json
import os
import socket
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from sparsesync.bindings.inference.requests import Request, WorkerStatus
from sparsesync.bindings.inference.server import (
    EngineError,
    HttpError,
    HttpRoutes,
    Server,
)
from sparsesync.bindings.vllm import BACKEND
from sparsesync.control.errors import printable
from sparsesync.control.tasks import Deadline

_CONFIG = f'{{"backend": "{BACKEND}"}}'


class _Vllm(Server):
    in_flight = ("keep", "wait", "abort")

    def look(self, deadline: Deadline, wanted: Request | None, heard: str) -> list[WorkerStatus]:
        return self.send(Request(), deadline)

    def send(self, request: Request, deadline: Deadline) -> list[WorkerStatus]:
        answers = self._call(json.dumps(request.to_json()), deadline)
        if not (answers and isinstance(answers, list)):
            raise EngineError("the workers did not answer with their status")
        return [WorkerStatus.from_json(answer) for answer in answers]

    @abstractmethod
    def _call(self, message: str, deadline: Deadline) -> object: ...


class VllmServer(_Vllm):
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._routes = HttpRoutes(url, headers)
        self.name, self.is_local = self._routes.name, self._routes.is_local

    def _call(self, message: str, deadline: Deadline) -> object:
        body = {"method": BACKEND, "args": [message]}
        try:
            reply = self._routes.call("/collective_rpc", body, deadline)
        except HttpError as error:
            raise EngineError(
                f"{error} (start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config"
                f" '{_CONFIG}', in an environment that has sparsesync)"
            ) from error
        return reply.get("results") if isinstance(reply, dict) else None


class OfflineLlm(_Vllm):
    is_local, is_shared = True, False

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self.name = f"{socket.gethostname()}-{os.getpid()}-llm-{id(llm):x}"

    def _call(self, message: str, deadline: Deadline) -> object:
        try:
            return self._llm.collective_rpc(BACKEND, args=(message,))
        except Exception as error:
            raise EngineError(
                f"{printable(str(error))} (make the LLM with weight_transfer_config={_CONFIG})"
            ) from error
