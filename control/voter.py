"""A rank's side of its group's ballots."""

from __future__ import annotations

from collections.abc import Callable

from sparsesync.control.messages import Outcome, Vote


class Voter:
    """No I/O. One vote is open at a time, and it is never sent twice: an outcome that was lost
    with its connection stays unknown, since the ballot may have passed."""

    def __init__(self, send: Callable[[Vote], None]) -> None:
        self._send = send
        self._next = 0
        self._open: Vote | None = None
        self.outcome: Outcome | None = None

    @property
    def waiting(self) -> bool:
        return self._open is not None

    def cast(self, subject: str, value: int = 0, objection: str | None = None) -> None:
        self._open = Vote(self._next, subject, objection is None, value, objection or "")
        self._next += 1
        self.outcome = None
        self._send(self._open)

    def withdraw(self, reason: str) -> None:
        """Ask for the open ballot to fail. It may still turn out to have passed."""
        if self._open:
            self._send(Vote(self._open.number, self._open.subject, False, reason=reason))

    def hear(self, outcome: Outcome) -> None:
        self._next = max(self._next, outcome.following)
        if self._open and outcome.number == self._open.number:
            self._open, self.outcome = None, outcome

    def lose(self) -> None:
        self._open = None
