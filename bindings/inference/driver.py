"""Takes one engine towards the version that is wanted, a step at a time.

Any process may die at any moment, so a driver remembers next to nothing. Each step looks at the
workers, and sends the one request that their state calls for:

    not connected, or restarted    connect
    learning their placement       learn    (generation goes on between the turns)
    staged too old a version       stage
    staged on only some ranks      stage    (once it is clear that the others have started over)
    staged what is wanted          commit   (the server stops, commits and resumes by itself)

A driver that takes over from a dead one therefore goes on from wherever that one was. A live one
that has been taken over from stands back, or the two would reconnect the workers in turn.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import operator
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sparsesync.bindings.inference.requests import (
    ANY,
    UNKNOWN,
    Action,
    Request,
    WorkerStatus,
    common,
    label,
    may_serve,
    reaches,
)
from sparsesync.bindings.inference.server import EngineError, Server
from sparsesync.control.core.member import Version
from sparsesync.control.errors import UsageError, printable
from sparsesync.control.net.access import TLS
from sparsesync.control.tasks import Deadline

logger = logging.getLogger("sparsesync")

#: How often an engine is looked at when nothing is known to have happened.
HEARTBEAT_S = 0.5
#: Left to generation between two turns of learning.
TURN_GAP_S = 0.1
MAX_RETRY_S = 30.0


class ReplacedError(EngineError):
    """Another driver has connected the engine."""


class RefusedError(EngineError, UsageError):
    """The workers do not accept these settings."""


def connection(
    source: str,
    prefix_cache: str,
    in_flight: str,
    frozen: Sequence[str],
    check_checkpoint: bool,
    options: Mapping[str, Any],
    name: str | None = None,
) -> Request:
    """The checked settings that a driver connects with. `options` are a Subscriber's."""
    if prefix_cache not in ("flush", "keep"):
        raise UsageError(f'prefix_cache must be "flush" or "keep", not {prefix_cache!r}')
    if isinstance(frozen, str):
        raise UsageError("frozen must be a list of patterns, not one string")
    given = {key: value for key, value in options.items() if value is not None}
    if isinstance(given.get("tls"), TLS):
        given["tls"] = dataclasses.asdict(given["tls"])
    for key, value in given.items():
        try:
            given[key] = json.loads(json.dumps(value, default=_plain))
        except TypeError:
            raise UsageError(f"{printable(key)} cannot be sent to an engine as JSON") from None
    return Request(
        action=Action.CONNECT,
        source=source,
        name=name or "",
        flush=prefix_cache == "flush",
        in_flight=in_flight,
        frozen=list(frozen),
        check_checkpoint=bool(check_checkpoint),
        options=given,
    )


def _plain(value: Any) -> str | int:
    return os.path.abspath(value) if isinstance(value, os.PathLike) else operator.index(value)


class EngineDriver:
    """Not thread-safe, except for reading its properties."""

    def __init__(self, server: Server, settings: Request) -> None:
        if settings.in_flight not in server.in_flight:
            raise UsageError(
                f"in_flight must be one of {server.in_flight}, not {settings.in_flight!r}"
            )
        if "token" in settings.options and not server.is_local:
            raise UsageError(
                f"a token is not sent to {printable(server.name)}, which is not on loopback:"
                " set SPARSESYNC_TOKEN for that server instead"
            )
        self.server = server
        self._settings = dataclasses.replace(
            settings, name=settings.name or server.name, session=secrets.token_hex(8)
        )
        #: The latest that were seen. Empty while the engine does not answer.
        self.statuses: list[WorkerStatus] = []
        self._names = [self._settings.name]
        self._has_connected = False
        self._is_replaced = False
        #: The workers' trouble has been dealt with or reported, since the last commit.
        self._has_retried = self._has_reported = False
        #: By replica: how often each rank had waited when only some were first seen to have staged.
        self._split: dict[int, list[int]] = {}

    @property
    def names(self) -> list[str]:
        """The engine's subscribers: one, or one for each independent data-parallel replica."""
        return self._names

    @property
    def is_left_paused(self) -> bool:
        return any(status.paused and not status.whole for status in self.statuses)

    @property
    def is_learning(self) -> bool:
        return any(status.wants_turn for status in self.statuses)

    @property
    def unready(self) -> str:
        """Why the engine should get no requests, or nothing if it serves a known version."""
        statuses = self.statuses
        if not statuses:
            return "the server does not answer"
        if any(status.asleep for status in statuses):
            return "the server is asleep"
        if not all(status.whole for status in statuses):
            return "the weights are incomplete"
        if not all(common([rank.held for rank in ranks]) for ranks in _replicas(statuses)):
            return "the weights are at no known version"
        return "the server is paused" if any(status.paused for status in statuses) else ""

    @property
    def waiting(self) -> str:
        """What the workers say about a version that has not arrived."""
        if any(status.asleep for status in self.statuses):
            return "the server is asleep"
        return _by_rank([status.waiting for status in self.statuses])

    def holds(self, least: Version) -> bool:
        return bool(self.statuses) and all(
            _holds(ranks, least) and ranks[0].session == self._settings.session
            for ranks in _replicas(self.statuses)
        )

    def step(self, least: Version | None, deadline: Deadline, heard: str = "") -> Action | None:
        """Returns what it did. With `least` None it commits nothing, and with ANY everything."""
        if self._is_replaced:
            raise ReplacedError("another client or follower has taken the server over")
        wanted = self._request(Action.STAGE, least=label(least)) if least else None
        try:
            self.statuses = self.server.look(deadline, wanted, heard)
        except BaseException:
            self.statuses = []
            raise
        if any(status.busy for status in self.statuses):
            return None
        sessions = {status.session for status in self.statuses}
        if self._has_connected and sessions - {"", self._settings.session}:
            self._is_replaced = True
            return self.step(least, deadline)
        trouble = _by_rank([status.trouble for status in self.statuses])
        if sessions != {self._settings.session}:
            return self._connect(deadline, afresh=bool(trouble) or len(sessions) > 1)
        if trouble:
            return self._recover(trouble, deadline)
        if self.is_learning:
            return self._send(self._request(Action.LEARN), deadline)
        if least is None or any(status.asleep for status in self.statuses):
            return None
        return self._advance(least, deadline)

    def tell(self, action: Action, deadline: Deadline) -> None:
        """Send a request that needs no look first."""
        if self._has_connected and not self._is_replaced:
            self._send(self._request(action), deadline)

    def _connect(self, deadline: Deadline, *, afresh: bool) -> Action:
        replicas = _replicas(self.statuses)
        if any(len(ranks) < ranks[0].ranks for ranks in replicas):
            raise RefusedError(
                "the server reaches only some of the ranks that share its experts:"
                " use its internal data-parallel load balancing"
            )
        request = dataclasses.replace(self._settings, afresh=afresh, numbered=len(replicas) > 1)
        self._send(request, deadline)
        self._names = [ranks[0].name for ranks in _replicas(self.statuses)]
        self._has_connected, self._has_reported = True, False
        return Action.CONNECT

    def _recover(self, trouble: str, deadline: Deadline) -> Action:
        """A subscriber that has worked gets one new start unasked: its trainer may have changed."""
        if not self._has_retried and any(status.linked for status in self.statuses):
            logger.warning("%s starts again: %s", printable(self.server.name), trouble)
            self._has_retried = True
        elif not self._has_reported:
            self._has_reported = True
            raise EngineError(trouble)
        return self._connect(deadline, afresh=True)

    def _advance(self, least: Version, deadline: Deadline) -> Action | None:
        due, behind = list[int](), list[int]()
        apart = [ranks[0].replica for ranks in _replicas(self.statuses) if self._is_apart(ranks)]
        if apart:
            request = self._request(Action.STAGE, least=label(least), replicas=apart, afresh=True)
            self._split.clear()
            return self._send(request, deadline)
        for ranks in _replicas(self.statuses):
            staged = common([rank.staged for rank in ranks])
            if staged and (least == ANY or not _holds(ranks, least)):
                (due if reaches(staged, least) else behind).append(ranks[0].replica)
        if due:
            before = [status.commit_s for status in self.statuses]
            self._send(self._request(Action.COMMIT, least=label(least), replicas=due), deadline)
            if before == [status.commit_s for status in self.statuses]:
                return Action.STAGE  # What was staged had gone stale, so the workers start again.
            self._has_retried = False
            return Action.COMMIT
        if behind:
            request = self._request(Action.STAGE, least=label(least), replicas=behind)
            return self._send(request, deadline)
        return None

    def _is_apart(self, ranks: Sequence[WorkerStatus]) -> bool:
        """Whether a rank has started over, and waits in vain for those that have staged.

        Ranks end staging on one vote, and one that is merely slower has nothing left to wait for.
        """
        if len({rank.staged for rank in ranks}) == 1:
            self._split.pop(ranks[0].replica, None)
            return False
        before = self._split.setdefault(ranks[0].replica, [rank.waits for rank in ranks])
        has_waited = any(rank.waits >= n + 2 for rank, n in zip(ranks, before, strict=True))
        return has_waited or all(rank.staged != UNKNOWN for rank in ranks)

    def _request(self, action: Action, **fields: Any) -> Request:
        ours = self._settings
        policy: dict[str, Any] = {"flush": ours.flush, "in_flight": ours.in_flight}
        return Request(action=action, session=ours.session, **policy, **fields)

    def _send(self, request: Request, deadline: Deadline) -> Action:
        request = dataclasses.replace(request, id=secrets.token_hex(8), timeout_s=deadline.left_s)
        self.statuses = statuses = self.server.send(request, deadline)
        errors = _by_rank([status.error for status in statuses])
        if errors:
            is_refused = request.action == Action.CONNECT and any(s.refused for s in statuses)
            raise (RefusedError if is_refused else EngineError)(errors)
        if any(status.id != request.id for status in statuses):
            raise EngineError(f"the workers' answer is not to this {request.action} request")
        return Action(request.action)


class Pace:
    """When a driver that runs by itself takes its next step."""

    def __init__(self) -> None:
        self.wait_s = HEARTBEAT_S
        #: The last failure, until a commit succeeds or the server answers again.
        self.error = ""
        self._failures = 0

    def note(self, did: Action | None) -> None:
        if did == Action.COMMIT or not self._failures:
            self.error, self._failures = "", 0
        is_under_way = did in (Action.CONNECT, Action.LEARN, Action.STAGE)
        self.wait_s = TURN_GAP_S if is_under_way else HEARTBEAT_S

    def fail(self, driver: EngineDriver, error: Exception) -> bool:
        """Returns whether the failure is news. Trying again may stop generation, so it slows down,
        except for a server that does not answer at all."""
        self._failures = self._failures + 1 if driver.statuses else 0
        self.wait_s = min(HEARTBEAT_S * 2 ** min(self._failures, 16), MAX_RETRY_S)
        before, self.error = self.error, printable(str(error) or type(error).__name__)
        return self.error != before


def _replicas(statuses: Sequence[WorkerStatus]) -> list[list[WorkerStatus]]:
    numbers = sorted({status.replica for status in statuses})
    return [[status for status in statuses if status.replica == n] for n in numbers]


def _holds(ranks: Sequence[WorkerStatus], least: Version) -> bool:
    return may_serve(ranks) and reaches(common([rank.held for rank in ranks]), least)


def _by_rank(texts: Sequence[str]) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, text in enumerate(texts):
        if text:
            ranks.setdefault(printable(" ".join(text.split())), []).append(str(rank))
    return "; ".join(f"rank {', '.join(who)}: {text}" for text, who in ranks.items())
