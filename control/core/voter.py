"""A rank's side of its group's ballots."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Protocol

from sparsesync.control.core.messages import Outcome, Vote

#: Waits for a condition, for at most so many seconds, and says whether it holds.
Until = Callable[[Callable[[], object], float | None], Awaitable[bool]]

MAX_OBJECTION_LENGTH = 4000


class Notifier(Protocol):
    """Wakes whoever waits for a condition on a rank's state."""

    def notify(self) -> None: ...

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait until `condition` holds, and say whether it did so in time."""


class CoordinatorConnection(Protocol):
    """The connection to the coordinator."""

    @property
    def connected(self) -> bool: ...

    def send(self, message: object) -> None: ...


class Voter:
    """No I/O. One vote is open at a time, and it is never sent twice: an outcome that was lost
    with its connection stays unknown, since the ballot may have passed."""

    def __init__(
        self, ranks: int, line: CoordinatorConnection, until: Until, grace_s: float
    ) -> None:
        self._ranks, self._line, self._until, self._grace_s = ranks, line, until, grace_s
        self._next = 0
        self._open: Vote | None = None
        self._outcome: Outcome | None = None
        #: Its last vote was never cast or never answered, so the others may have gone on alone.
        self._has_dropped_out = False

    async def decide(
        self, subject: str, value: int, timeout_s: float | None, objection: str | None = None
    ) -> Outcome | None:
        """Decide with the group's other ranks. None means that the outcome cannot be known."""
        agreed = objection is None
        reason = "the coordinator is out of reach" if objection is None else objection
        refusal = Outcome(0, False, 0, reason=reason[:MAX_OBJECTION_LENGTH])
        if self._ranks == 1:
            return Outcome(0, True, 0, value, value) if agreed else refusal
        # A ballot cannot pass without this rank, so a vote that was never cast is a safe no.
        if not await self._until(lambda: self._line.connected, timeout_s if agreed else 0):
            self._has_dropped_out = True
            return refusal
        reason = "" if agreed else refusal.reason
        self._open = Vote(self._next, subject, agreed, int(value), reason)
        self._next, self._outcome = self._next + 1, None
        self._line.send(self._open)
        try:
            if agreed and not await self._until(lambda: not self._open, timeout_s):
                self._withdraw("the other ranks did not answer in time")
            await self._until(lambda: not self._open, self._grace_s)
        finally:
            self._withdraw("the call was cancelled")
            self.lose()
            self._has_dropped_out = self._outcome is None
        return self._outcome or (None if agreed else refusal)

    def greeting(self) -> list[Vote]:
        """A no for the next ballot, in which the others might otherwise wait out their deadline.

        It is repeated on each connection until it has been answered.
        """
        refusal = Vote(self._next, "", False, reason="it lost the coordinator")
        return [refusal] if self._has_dropped_out else []

    def hear(self, outcome: Outcome) -> None:
        self._has_dropped_out = False
        self._next = max(self._next, outcome.following)
        if self._open and outcome.number == self._open.number:
            self._open, self._outcome = None, outcome

    def lose(self) -> None:
        """The connection ended."""
        self._open = None

    def _withdraw(self, reason: str) -> None:
        """Ask for the open ballot to fail. It may still turn out to have passed."""
        if self._open:
            self._line.send(Vote(self._open.number, self._open.subject, False, reason=reason))
