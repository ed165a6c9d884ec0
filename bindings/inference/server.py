"""An engine as its driver sees it, and the HTTP that reaches most of them."""

from __future__ import annotations

import http.client
import ipaddress
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from sparsesync.bindings.inference.requests import Request, WorkerStatus
from sparsesync.control.errors import DeadlineError, Error, TransportError, UsageError, printable
from sparsesync.control.tasks import Deadline

MAX_REPLY_BYTES = 1 << 22
#: Added to an HTTP wait, so that a worker's own deadline, with its reason, is met first.
GRACE_S = 10.0


class EngineError(Error):
    """An engine refused a request, or one of its workers failed at it."""


class HttpError(EngineError):
    def __init__(self, route: str, status: int, detail: str) -> None:
        super().__init__(f"{route} answered {status}: {printable(detail)}")
        self.detail = detail


class Server(ABC):
    """Both calls give the status of every worker."""

    #: What may become of running requests when generation stops.
    in_flight: tuple[str, ...]
    name: str
    #: What is sent to it does not leave this host.
    is_local: bool
    #: It may be called from a background thread while its owner generates.
    is_shared = True

    @abstractmethod
    def look(self, deadline: Deadline, wanted: Request | None, heard: str) -> list[WorkerStatus]:
        """Without stopping generation.

        An engine that cannot ask its workers while it generates works their state out from the
        `wanted` staging request, and from `heard`: the label that they are said to have staged,
        `UNKNOWN` if they are said to be in trouble, or nothing.
        """

    @abstractmethod
    def send(self, request: Request, deadline: Deadline) -> list[WorkerStatus]:
        """Stop generation if the request needs it, and go on after it if the weights allow."""


class HttpRoutes:
    """Straight to an engine's port: no proxy and no redirect gets to see the headers."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            self._url = parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except (ValueError, AttributeError):
            valid = False
        if not valid or self._url.username is not None:
            raise UsageError(f"{printable(str(url))} is not of the form http://host:port")
        self.name = parts.netloc + parts.path.rstrip("/")
        self.is_local = _is_loopback(parts.hostname or "")
        self._headers = {"Content-Type": "application/json", **headers}

    def call(self, route: str, body: object, deadline: Deadline, method: str = "POST") -> Any:
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        connection = kind(self._url.netloc, timeout=deadline.left_s + GRACE_S)
        data = None if body is None else json.dumps(body)
        try:
            connection.request(method, self._url.path.rstrip("/") + route, data, self._headers)
            response = connection.getresponse()
            text = response.read(MAX_REPLY_BYTES).decode(errors="replace")
        except TimeoutError as error:
            raise DeadlineError(f"{route} did not answer in time") from error
        except (OSError, http.client.HTTPException) as error:
            raise TransportError(f"{route} failed: {printable(str(error))}") from error
        finally:
            connection.close()
        try:
            reply = json.loads(text)
        except ValueError:
            reply = text
        if response.status != 200:
            detail = reply.get("message", text) if isinstance(reply, dict) else text
            raise HttpError(route, response.status, str(detail))
        return reply


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
