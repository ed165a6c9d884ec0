"""A publisher's rank, or a relay, as the control plane knows it: the numbers that it claims, the
versions that it announces, and what it makes of the coordinator's messages. No I/O and no clock."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from sparsesync.control.core.messages import NONE, Admitted, Announce, Offer, Progress, Standing
from sparsesync.control.core.release import Release, next_number
from sparsesync.control.core.runs import MAX_UNSEALED
from sparsesync.control.core.tally import TalliedUpdate, Tally
from sparsesync.control.core.voter import CoordinatorConnection, Notifier
from sparsesync.control.errors import Error, printable

#: Calls of `publish()` that may be waiting for their turn, and still be remembered.
MAX_CLAIMS = 64


class Announcer:
    def __init__(self, offer: Offer, tally: Tally, min_changed: int, changed: Notifier) -> None:
        self.tally, self.release = tally, Release(min_changed)
        #: Why the coordinator will have no more of this run.
        self.dismissed: Error | None = None
        self._offer, self._changed = offer, changed
        self._unreachable: Error | None = None
        self._line: CoordinatorConnection | None = None
        self._reported = self.release.progress
        self._claims = deque([NONE], maxlen=MAX_CLAIMS)
        #: The newest version that any rank has let subscribers have.
        self._offered = NONE
        #: From the last that is known to be sealed. Ranks may be at different versions when a
        #: coordinator restarts, and from their newest captures alone it could seal none.
        self._captures: deque[Progress] = deque(maxlen=MAX_UNSEALED)

    def greeting(self, line: CoordinatorConnection, address: str) -> tuple[Offer | Progress, ...]:
        """What a new connection must be told. From now on this rank speaks on `line`."""
        self._line = line
        offer = replace(self._offer, address=address, released=tuple(self.tally.releases))
        now = self.release.progress
        earlier = list(self._captures)[:-1] if offer.ranks > 1 else []
        return offer, *(replace(p, begun=now.begun, broken=now.broken) for p in earlier), now

    def heard(self, message: object, now_s: float) -> None:
        match message:
            case Admitted():
                self._offer, self._unreachable = replace(self._offer, epoch=message.epoch), None
            case Standing():
                self.tally.hear(message, now_s)
            case Announce() if message.run == self._offer.run:
                self._offered = max(self._offered, message.begun)
                while len(self._captures) > 1 and self._captures[1].captured <= message.sealed:
                    self._captures.popleft()
                self.tally.announce(message)
                self.release.hear(message)
        self._report()

    def lost(self, error: Error, now_s: float, *, final: bool) -> None:
        self._unreachable, self.dismissed = error, error if final else None
        self.tally.lose_all(now_s)
        self._changed.notify()

    def claim(self, version: int | None) -> int | None:
        """Call this before anything can fail. It is safe on the calling thread.

        In a group every call uses up a number, since another rank may go ahead with it. Otherwise
        the ranks' next captures would meet under one number, and make a mixture.
        """
        if self._offer.ranks > 1:
            version = next_number(self._claims[-1], version)
            self._claims.append(version)
        return version

    def skipped_claim(self, below: int) -> int | None:
        """The last number under `below` that was claimed, if no capture was begun for it."""
        return max((n for n in list(self._claims) if self.release.last < n < below), default=None)

    def laggards(self, version: int) -> list[str]:
        """Whom a staleness bound makes this version wait for.

        Once another rank has begun it, subscribers want it and no older one. They could then never
        catch up while this rank waited for them.
        """
        return [] if version <= self._offered else self.tally.laggards()

    def begin(self, version: int) -> TalliedUpdate:
        entry = self.tally.open(version)
        self.release.begin(version)
        self._report()
        return entry

    def end(self, version: int, changed: int, replicas: dict[str, int]) -> None:
        self.release.end(version, changed, replicas)
        self._captures.append(self.release.progress)
        self._report()

    def abandon(self, version: int) -> None:
        self.release.abandon(version)
        self._report()

    def flush(self) -> None:
        self.release.flush()
        self._report()

    def miss(self, version: int) -> None:
        """A subscriber asked for a version that has left the history.

        If none newer is on offer, no bound may wait for it, and one that is held takes its place.
        """
        if self.release.progress.begun <= version <= self.release.last:
            self.tally.withdraw(version)
            self.release.replace_lost()
            self._report()

    def troubles(self) -> list[str]:
        """For the message of a wait that failed."""
        troubles = [printable(str(self._unreachable))] if self._unreachable else []
        if self.tally.refused_by is not None:
            troubles.append(superseded(self.tally.refused_by))
        return troubles

    def _report(self) -> None:
        progress = self.release.progress
        if progress != self._reported:
            self._reported = progress
            self.tally.releases.add(progress.begun)
            if self._line:
                self._line.send(progress)
        self._changed.notify()


def superseded(name: str) -> str:
    return printable(f"{name} has followed a later run, and refuses this one: restart this trainer")
