"""The coordinator: who is there, which version is whole, and who holds it. No I/O.

Events come in as method calls, and what to send comes back. It keeps nothing that its peers cannot
tell it again, so it can be restarted at any time. Peers are numbered by the caller, and a number
is never reused.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace

from sparsesync.control.core.ballots import Ballots, Told
from sparsesync.control.core.messages import (
    MAX_NAME_LENGTH,
    MAX_RANKS,
    NONE,
    Admitted,
    Announce,
    Join,
    Leave,
    Offer,
    Progress,
    Refused,
    Standing,
    Status,
    Vote,
)
from sparsesync.control.core.overview import Attendance, Attendee, Inquire, Overview
from sparsesync.control.core.runs import RunRecord

MAX_SUBSCRIBERS = 1 << 16
MAX_SUPERSEDED = 1024

#: Messages, each with its peer. After a Refused, the caller closes that peer's connection.
Sends = list[tuple[int, object]]


@dataclass
class _JoinedRanks:
    join: Join
    ballots: Ballots
    peers: dict[int, int] = field(default_factory=dict)
    statuses: dict[int, Status] = field(default_factory=dict)
    #: The ranks that said goodbye.
    left: set[int] = field(default_factory=set)
    told: object = None


class Coordinator:
    def __init__(self) -> None:
        self._run: RunRecord | None = None
        #: A trainer that never heard its epoch would otherwise come back as a new one.
        self._superseded: deque[str] = deque(maxlen=MAX_SUPERSEDED)
        #: By name, and by the run that it stores: a writer competes with nobody for its name.
        self._groups: dict[tuple[str, str], _JoinedRanks] = {}
        self._publishers: dict[int, int] = {}
        self._subscribers: dict[int, tuple[_JoinedRanks, int]] = {}

    def receive(self, peer: int, message: object, *, may_publish: bool, now_ns: int) -> Sends:
        known = peer in self._publishers or peer in self._subscribers
        match message:
            case Inquire() if not known:
                return [(peer, self.overview())]
            case Offer() if not known and not may_publish:
                return [(peer, Refused("a read-only token cannot publish", final=True))]
            case Join() if not known and message.stores and not may_publish:
                return [(peer, Refused("a read-only token cannot speak for a store", final=True))]
            case Offer() | Join() if not known and not 0 <= message.rank < message.ranks:
                return [(peer, Refused("the rank is outside its group", final=True))]
            case Offer() | Join() if not known and message.ranks > MAX_RANKS:
                return [(peer, Refused(f"a group has at most {MAX_RANKS} ranks", final=True))]
            case Offer() if not known:
                return self._offer(peer, message, now_ns)
            case Join() if not known:
                return self._join(peer, message)
            case Progress() if peer in self._publishers:
                return self._progress(self._publishers[peer], message)
            case Status() | Vote() | Leave() if peer in self._subscribers:
                return self._from_subscriber(*self._subscribers[peer], message)
        return [(peer, Refused(f"{type(message).__name__} is out of place")), *self.lose(peer)]

    def lose(self, peer: int) -> Sends:
        """A connection ended."""
        if (rank := self._publishers.pop(peer, None)) is not None and self._run:
            del self._run.peers[rank]
        if peer not in self._subscribers:
            return []
        group, rank = self._subscribers.pop(peer)
        del group.peers[rank]
        # One rank may commit and close before another's acknowledgement of that commit arrives.
        if (status := group.statuses.pop(rank, None)) and rank in group.left:
            group.statuses[rank] = replace(status, linked=False)
        if not group.peers:
            del self._groups[group.join.name, group.join.stores]
        return _outcomes(group, group.ballots.lose(rank)) + self._report(group)

    def announce(self) -> Announce:
        return self._run.announce if self._run else Announce()

    def standings(self) -> list[Standing]:
        return [self._standing(group) for group in self._groups.values() if self._counts(group)]

    def overview(self) -> Overview:
        run = self._run
        return Overview(
            self.announce(),
            Attendance(len(run.peers), run.ranks) if run else Attendance(),
            tuple(self._attendee(group) for group in self._groups.values() if self._counts(group)),
        )

    def _attendee(self, group: _JoinedRanks) -> Attendee:
        standing = self._standing(group)
        lag = self._run.releases.after(standing.status.committed) if self._run else 0
        return Attendee(standing, Attendance(len(group.peers), group.join.ranks), lag)

    def _offer(self, peer: int, offer: Offer, now_ns: int) -> Sends:
        sends: Sends = []
        run = self._run
        if run is None or run.announce.run != offer.run:
            if run and (0 < offer.epoch <= run.epoch or offer.run in self._superseded):
                return [(peer, _fenced(run.announce.run))]
            if run:
                self._superseded.append(run.announce.run)
            sends += [(old, _fenced(offer.run)) for old in self._publishers]
            self._publishers.clear()
            epoch = offer.epoch or max(now_ns, run.epoch + 1 if run else 1)
            run = self._run = RunRecord(Announce(offer.run), epoch, offer.ranks)
            for group in self._groups.values():
                group.told = None
        elif offer.ranks != run.ranks:
            return [(peer, Refused("the ranks disagree on the group's size", final=True))]
        if (old := run.peers.get(offer.rank)) is not None:
            sends += [(old, Refused("this rank has connected again")), *self.lose(old)]
        before = run.describe()
        if offer.epoch > run.epoch:
            # A rank that never heard its epoch was given a later one, by an earlier coordinator.
            run.epoch = offer.epoch
            sends += [(other, Admitted(run.epoch)) for other in self._publishers]
        run.admit(peer, offer)
        self._publishers[peer] = offer.rank
        sends += [(peer, m) for m in (Admitted(run.epoch), run.announce, *self.standings())]
        if (described := run.describe()) != before:
            sends += [(p, m) for p in self._subscribers for m in (described, run.announce)]
        return sends

    def _progress(self, rank: int, progress: Progress) -> Sends:
        assert self._run
        before = self._run.announce
        self._run.advance(rank, progress)
        if self._run.announce == before:
            return []
        return [(peer, self._run.announce) for peer in (*self._publishers, *self._subscribers)]

    def _join(self, peer: int, join: Join) -> Sends:
        if max(map(len, (join.name, join.pool, join.instance, join.stores))) > MAX_NAME_LENGTH:
            return [(peer, Refused(f"names have at most {MAX_NAME_LENGTH} characters", True))]
        sends: Sends = []
        key = join.name, join.stores
        if group := self._groups.get(key):
            if replace(group.join, rank=join.rank) != join:
                return [(peer, Refused(f"another subscriber is called {join.name!r}"))]
            if (old := group.peers.get(join.rank)) is not None:
                sends += [(old, Refused("this rank has connected again")), *self.lose(old)]
        elif len(self._groups) >= MAX_SUBSCRIBERS:
            return [(peer, Refused(f"there are already {MAX_SUBSCRIBERS} subscribers"))]
        group = self._groups.setdefault(key, _JoinedRanks(join, Ballots(join.ranks)))
        group.peers[join.rank] = peer
        group.statuses.pop(join.rank, None)
        group.left.discard(join.rank)
        self._subscribers[peer] = group, join.rank
        sends.append((peer, Admitted(self._run.epoch if self._run else 0)))
        if self._run and (described := self._run.describe()):
            sends += [(peer, described), (peer, self._run.announce)]
        return sends

    def _from_subscriber(
        self, group: _JoinedRanks, rank: int, message: Status | Vote | Leave
    ) -> Sends:
        if isinstance(message, Vote):
            return _outcomes(group, group.ballots.cast(rank, message))
        if isinstance(message, Leave):
            group.left.add(rank)
            return []
        group.statuses[rank] = message
        return self._report(group)

    def _counts(self, group: _JoinedRanks) -> bool:
        """The writer of a replaced trainer says nothing about this run's store."""
        return group.join.stores in ("", self.announce().run)

    def _report(self, group: _JoinedRanks) -> Sends:
        if not self._counts(group):
            return []
        standing = self._standing(group)
        status = standing.status
        versions = status.staged, status.committed, status.failed, status.rejected
        gist = status.linked, versions, status.reason, status.route, status.superseded
        # A group that is gone is always reported, so that publishers can forget it.
        if gist == group.told and group.peers:
            return []
        group.told = gist
        return [(peer, standing) for peer in self._publishers]

    def _standing(self, group: _JoinedRanks) -> Standing:
        """An acknowledgement counts only for the run that it names, and only from every rank."""
        run, join = self.announce().run, group.join
        known = {rank: s for rank, s in sorted(group.statuses.items()) if s.run == run}
        whole = list(known.values()) if len(known) == join.ranks else [Status()]
        failed, rank = max(
            ((s.failed, -r) for r, s in known.items() if s.reason), default=(NONE, 1)
        )
        reason = known[-rank].reason if rank <= 0 else ""
        status = Status(
            run if group.peers else "",
            all(s.linked for s in whole),
            min(s.staged for s in whole),
            min(s.committed for s in whole),
            failed,
            f"rank {-rank}: {reason}" if reason and join.ranks > 1 else reason,
            sum(s.wire_bytes for s in whole),
            sum(s.copied_bytes for s in whole),
            max(s.pause_s for s in whole),
            ", ".join(sorted({s.route for s in whole} - {""})),
            any(s.superseded for s in known.values()),
            min(s.rejected for s in whole),
            max(s.stopped_s for s in whole),
        )
        owed = any(known[r].committed > status.committed for r in group.left if r in known)
        left = bool(group.left) and not (owed and group.peers)
        return Standing(join.name, join.pool, status, left, bool(join.stores))


def _outcomes(group: _JoinedRanks, told: Told) -> Sends:
    return [(group.peers[rank], outcome) for rank, outcome in told]


def _fenced(by: str) -> Refused:
    return Refused(f"a newer run, {by}, has taken over", final=True)
