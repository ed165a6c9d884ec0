"""A subscriber's rank as the control plane knows it: the run that it follows, the version that it
holds and the one that it wants, and what it makes of the coordinator's messages. No I/O."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sparsesync.control.core.messages import (
    NONE,
    Admitted,
    Announce,
    Join,
    Leave,
    Outcome,
    Run,
    Status,
)
from sparsesync.control.core.voter import CoordinatorConnection, Notifier, Voter
from sparsesync.control.errors import Error, TransportError

MAX_LEFT_RUNS = 1024
MAX_REASON_LENGTH = 4000


@dataclass(frozen=True)
class Version:
    run: str
    number: int


class Member:
    """Changes to `status` reach the coordinator, and wake waiters, at the next `tell()`."""

    def __init__(self, join: Join, changed: Notifier, grace_s: float) -> None:
        """`grace_s` is how long the outcome of a ballot may take once it is due."""
        self.join, self.changed = join, changed
        self.run: Run | None = None
        #: The run as links are laid for it: with its addresses filled in, and without its epoch.
        self.described: Run | None = None
        self.announce = Announce()
        #: What the weights are, or None while they are not ready. Other threads may read it.
        self.held: Version | None = None
        #: What they last were. Segments that have not been written since still are that.
        self.latest: Version | None = None
        self.status = Status()
        #: The version that the user asked a store for, or None for the newest.
        self.named: int | None = None
        #: False while `announce` is older than the call that would choose from it.
        self.is_informed = True
        #: Why the last attempt at anything failed, for the message of a deadline.
        self.trouble: Error | None = None
        #: What waiting will not mend: a source that refuses this rank, and tensors that do not fit.
        self.barred: Error | None = None
        self.unfit: Exception | None = None
        #: With the epoch that each had, oldest first.
        self._left: dict[str, int] = {}
        #: The newest version that it has given up waiting for.
        self._forsaken: Version | None = None
        self._line: CoordinatorConnection | None = None
        self._told: Status | None = None
        self._voter = Voter(join.ranks, self, changed.until, grace_s)
        #: Decide with the group's other ranks.
        self.vote = self._voter.decide

    @property
    def obstacle(self) -> Exception | None:
        return self.barred or self.unfit

    @property
    def connected(self) -> bool:
        return self._line is not None and self._line.connected

    @property
    def is_cut_off(self) -> bool:
        """It had a connection, and has none now. The reader of a store never has one."""
        return self._line is not None and not self._line.connected

    def send(self, message: object) -> None:
        if self._line:
            self._line.send(message)

    def greeting(self, line: CoordinatorConnection) -> list[object]:
        """What a new connection must be told. From now on this rank speaks on `line`."""
        self._line, self._told = line, self.status
        return [self.join, self.status, *self._voter.greeting()]

    def heard(self, message: object, source: str) -> None:
        match message:
            case Admitted():
                self.trouble = self.barred = None
            case Run() if not self.follow(message):
                self.send(Status(message.run, superseded=True))
                raise TransportError(f"{source} serves a run that has been superseded")
            case Run():
                self.describe(message, source)
            case Announce():
                self.hear(message)
            case Outcome():
                self._voter.hear(message)
        self.tell()

    def lost(self, error: Error, *, barred: bool) -> None:
        """The connection ended, or could not be made."""
        self.trouble, self.barred = error, error if barred else None
        self._voter.lose()
        self.changed.notify()

    def tell(self) -> None:
        if self.status != self._told:
            self._told = self.status
            self.send(self.status)
        self.changed.notify()

    def leave(self) -> None:
        self.send(Leave())

    def follow(self, run: Run) -> bool:
        """Take up a run, unless its trainer is a stale one."""
        if self.run and self.run.run != run.run:
            if self._is_stale(run, self.run):
                return False
            self._left[self.run.run] = self.run.epoch
            if len(self._left) > MAX_LEFT_RUNS:
                del self._left[next(iter(self._left))]
        elif self.run and self.run.epoch > run.epoch:
            run = replace(run, epoch=self.run.epoch)
        if self.status.run != run.run:
            self.announce, self.status = Announce(run.run), Status(run.run)
        self.run = run
        return True

    def describe(self, run: Run, source: str) -> None:
        """Links, their tracks and all beliefs about segments belong to one description of a run."""
        addresses = tuple(address or source for address in run.addresses)
        described = replace(run, epoch=0, addresses=addresses)
        if described != self.described:
            self.described, self.unfit = described, None

    def hear(self, announce: Announce) -> None:
        """A restarted coordinator knows less for a moment, so nothing here goes backwards."""
        if announce.run == (known := self.announce).run:
            self.announce = replace(
                announce,
                begun=max(known.begun, announce.begun),
                sealed=max(known.sealed, announce.sealed),
                broken=max(known.broken, announce.broken),
            )

    def is_ahead_of(self, offered: Announce) -> bool:
        """Whether it has heard of a version that this source lacks, and could do with the source's
        newest: that is no older than what the weights have been."""
        is_behind = offered.run == self.announce.run and offered.begun < self.announce.begun
        return is_behind and offered.sealed >= self._number(self.latest)

    def settle_for(self, offered: Announce) -> None:
        """The versions after these may have been lost with the source that told of them."""
        self._forsaken = Version(offered.run, self.announce.begun)
        self.announce = replace(offered, broken=max(offered.broken, self.announce.broken))
        self.changed.notify()

    def has_forsaken(self, version: Version) -> bool:
        """It holds until a source tells of that version again."""
        return self.announce.begun < version.number <= self._number(self._forsaken)

    def wanted(self) -> Version | None:
        """The version to stage now, if there is one."""
        news = self.announce
        if not self.is_informed:
            return None
        if self.named is not None:
            return Version(news.run, self.named) if self.named <= news.sealed else None
        newest = news.begun if news.begun > news.broken else news.sealed
        if newest > max(self.status.rejected, self._number(self.held)):
            return Version(news.run, newest)
        return None

    def is_whole(self, version: Version) -> bool | None:
        """Whether every publisher rank has captured it; None while that is not known yet."""
        news = self.announce
        if version.run != news.run or self.has_forsaken(version):
            return False
        if version.number == news.sealed:
            return True
        if version.number <= news.broken:
            return False
        return True if version.number < news.sealed else None

    def stage(self, version: Version | None) -> None:
        if version:
            self.status = replace(self.status, staged=self._number(version), failed=NONE, reason="")
        elif self.status.staged != NONE:
            self.status = replace(self.status, staged=NONE)

    def hold(self, version: Version | None) -> None:
        self.held, self.latest = version, version or self.latest
        self.status = replace(self.status, staged=NONE, committed=self._number(version))

    def pass_on(self, sealed: int, delivered: int) -> None:
        """For a relay: what it has counts as staged, and what its subscribers have as committed.

        A late joiner takes nothing back.
        """
        committed = max(self.status.committed, delivered)
        staged = sealed if sealed > committed else NONE
        self.status = replace(self.status, staged=staged, committed=committed)
        self.tell()

    def reject(self, version: Version) -> None:
        rejected = max(self.status.rejected, self._number(version))
        self.status = replace(self.status, rejected=rejected)

    def fail(self, version: Version | None, reason: str) -> None:
        failed, reason = self._number(version), reason[:MAX_REASON_LENGTH]
        self.status = replace(self.status, staged=NONE, failed=failed, reason=reason)

    def complain(self, error: Error) -> None:
        """Name a trouble that trying again may mend. It fails no version."""
        # A copy, since the error's traceback would keep staged buffers alive.
        self.trouble = TransportError(str(error))
        if self.status.failed == NONE:
            self.status = replace(self.status, reason=str(error)[:MAX_REASON_LENGTH])
        self.tell()

    def link(self, route: str) -> None:
        reason = self.status.reason if self.status.failed != NONE else ""
        self.status = replace(self.status, linked=True, route=route, reason=reason)

    def account(
        self, wire_bytes: int, copied_bytes: int, pause_s: float = 0.0, stopped_s: float = 0.0
    ) -> None:
        self.status = replace(
            self.status,
            wire_bytes=wire_bytes,
            copied_bytes=copied_bytes,
            pause_s=pause_s,
            stopped_s=stopped_s,
        )

    def _is_stale(self, run: Run, current: Run) -> bool:
        # A run that was left comes back only by being admitted anew, which fences off all others:
        # refusing it then would leave nothing to follow.
        if run.run in self._left and run.epoch <= self._left[run.run]:
            return True
        # Epochs are clock readings. Those of a separate coordinator compare, even across its
        # restarts; but a trainer that is its own may have restarted on a host whose clock is slow.
        has_separate_coordinator = bool(run.addresses and run.addresses[0])
        return has_separate_coordinator and run.epoch < current.epoch

    def _number(self, version: Version | None) -> int:
        """Numbers of other runs mean nothing in this one."""
        return version.number if version and version.run == self.announce.run else NONE


def started_before(run: Run, other: Run) -> bool:
    """Orders the runs of two sources, which may share no coordinator and may know no epoch.

    A run's name begins with the second at which it started.
    """
    return (run.run.partition("-")[0], run.epoch) < (other.run.partition("-")[0], other.epoch)
