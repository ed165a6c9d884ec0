"""Keys to allocations, and the record of which lanes may write with each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Key:
    """What a peer needs to reach one allocation."""

    #: Never used twice by an agent, although addresses are.
    number: int
    address: int
    length: int
    #: The GPU's index, or None for host memory.
    gpu: int | None
    metadata: bytes = field(repr=False)

    def overlaps(self, other: Key) -> bool:
        return (
            self.address < other.address + other.length
            and other.address < self.address + self.length
        )


@dataclass
class _Loan:
    holders: set[bytes] = field(default_factory=set)
    #: The holder of each write that has been asked for, and has not ended.
    writing: list[bytes] = field(default_factory=list)
    is_recalled: bool = False


class Loans:
    """No key outlives a lane that held it, except to let another lane's write end.

    Lanes share a key to a buffer, because a subscriber may have one to each of hundreds of ranks,
    and a registration takes milliseconds on every NIC.
    """

    def __init__(self, revoke: Callable[[Key], None]) -> None:
        self._revoke = revoke
        self._loans: dict[Key, _Loan] = {}

    def begin_write(self, key: Key, holder: bytes) -> None:
        loan = self._loans.setdefault(key, _Loan())
        loan.holders.add(holder)
        loan.writing.append(holder)

    def end_write(self, key: Key, holder: bytes) -> None:
        if loan := self._loans.get(key):
            loan.writing.remove(holder)
            if loan.is_recalled and not loan.writing:
                self._end(key)

    def recall(self, holder: bytes) -> None:
        """Its lane has ended. A write that it still owes must never land, whoever else fails."""
        for key, loan in list(self._loans.items()):
            if holder in loan.holders:
                loan.is_recalled = True
                if holder in loan.writing or not loan.writing:
                    self._end(key)

    def forget(self, key: Key) -> None:
        self._loans.pop(key, None)

    def _end(self, key: Key) -> None:
        self.forget(key)
        self._revoke(key)
