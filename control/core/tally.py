"""A publisher's count of who holds what, and when a wait is over. No I/O and no clock.

A store is counted under the name STORE, but it serves no rollouts: it is not among `connected`, it
makes up no quorum, and an update waits for it only if there is no subscriber to wait for.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from sparsesync.control.core.messages import NONE, Announce, Standing, Status
from sparsesync.control.core.pools import Pool
from sparsesync.control.core.release import Releases
from sparsesync.control.errors import UsageError, listing, printable
from sparsesync.control.report import Report

#: How long a subscriber whose connection broke has to come back before it counts as failed.
GRACE_S = 2.0
#: What reports call a publisher's store, and the pool that its writer is in.
STORE = "store"
#: Names of pools that are remembered.
MAX_POOLS = 1 << 12

_LOST = "its connection was lost"


@dataclass(eq=False)
class TalliedUpdate:
    """One update. It is kept current for as long as anybody holds it."""

    version: int
    expected: frozenset[str]
    #: All that were linked when it was published, free-running ones too.
    present: frozenset[str]
    #: The pool of each of those, and of each that has been heard from since.
    pools: dict[str, str]
    #: The pools that count towards a quorum, or None for all.
    only: frozenset[str] | None = None
    #: Every publisher rank has captured it, or a later version.
    sealed: bool = False
    held: bool = False
    changed: int = 0
    stall_s: float = 0.0
    diverged: tuple[str, ...] = ()
    staged: dict[str, Status] = field(default_factory=dict)
    committed: dict[str, Status] = field(default_factory=dict)
    #: From when each counts as failed, and why.
    failures: dict[str, tuple[float, str]] = field(default_factory=dict)
    #: The last error after which each tried again. Its status forgets that as its link reopens.
    troubles: dict[str, str] = field(default_factory=dict)

    def failed(self, now_s: float) -> dict[str, str]:
        return {name: why for name, (since_s, why) in self.failures.items() if since_s <= now_s}


@dataclass(frozen=True)
class Verdict:
    met: bool
    #: It can no longer be met.
    lost: bool
    #: When time alone may change this.
    review_s: float | None


class Tally:
    def __init__(
        self,
        run: str,
        elements: int,
        dense_bytes: int,
        pools: Mapping[str, Pool] | None = None,
        *,
        has_store: bool = False,
    ) -> None:
        self._store = frozenset([STORE] if has_store else [])
        self.run, self._pools = run, {} if pools is None else pools
        self.releases, self._gone = Releases(), NONE
        #: The highest version that each subscriber has committed, even if it has rolled back since.
        self._reached: dict[str, int] = {}
        #: For each subscriber, how many releases it need not answer for: those before it linked.
        self._excused: dict[str, int] = {}
        self.standings: dict[str, Standing] = {}
        #: A subscriber that refuses this run. A restarted coordinator may not know to fence it off.
        self.refused_by: str | None = None
        self._elements, self._dense_bytes = elements, dense_bytes
        self._entries: WeakSet[TalliedUpdate] = WeakSet()
        self._pools_seen: set[str] = set()

    @property
    def connected(self) -> list[str]:
        return [name for name in self._linked if name not in self._store]

    @property
    def _linked(self) -> list[str]:
        return [name for name, standing in self.standings.items() if standing.status.linked]

    @property
    def refusals(self) -> list[str]:
        """Why those that are not linked say that they cannot."""
        statuses = {name: standing.status for name, standing in self.standings.items()}
        return [f"{name}: {s.reason}" for name, s in statuses.items() if s.reason and not s.linked]

    def open(self, version: int) -> TalliedUpdate:
        expected = frozenset(name for name in self._linked if self._bound(name) != "free")
        pools = {name: self.standings[name].pool for name in self._linked}
        entry = TalliedUpdate(version, expected or self._store, frozenset(pools), pools)
        self._entries.add(entry)
        return entry

    def narrow(self, entry: TalliedUpdate, pools: frozenset[str], now_s: float) -> TalliedUpdate:
        """The same update, as one that is owed to these pools alone, free-running or not."""
        expected = frozenset(name for name in entry.present if entry.pools[name] in pools)
        lost = expected.difference(self._linked, entry.committed)
        narrowed = replace(
            entry,
            expected=expected,
            only=pools,
            staged=dict(entry.staged),
            committed=dict(entry.committed),
            failures=dict.fromkeys(lost, (now_s + GRACE_S, _LOST)) | entry.failures,
        )
        self._entries.add(narrowed)
        return narrowed

    def check_pools(self, pools: frozenset[str]) -> None:
        """A wait for a misspelt pool would have nobody to wait for, and so succeed."""
        known = {"default", *self._pools, *self._pools_seen}
        if unknown := sorted(pools - known):
            heading = f"no subscriber has joined a pool {unknown[0]!r}, and no profile has it"
            raise UsageError(listing(f"{heading}; the pools are", sorted(known)))

    def voters(self, entry: TalliedUpdate) -> list[str]:
        """Those that are connected, and count towards a quorum."""
        only, standings = entry.only, self.standings
        return [name for name in self.connected if only is None or standings[name].pool in only]

    def delivered(self, sealed: int) -> int:
        """The newest version that every subscriber has taken, free-running pools aside."""
        bound = (name for name in self._linked if self._bound(name) != "free")
        return min([sealed, *(self._reached[name] for name in bound)])

    def withdraw(self, version: int) -> None:
        """This version can no longer be had, so no bound may wait for it."""
        self._gone = max(self._gone, version)

    def lag(self, name: str) -> int:
        """How many released versions a subscriber is behind."""
        committed = self.standings[name].status.committed
        if committed == NONE:
            return self.releases.count - self._excused.get(name, self.releases.count)
        return self.releases.after(committed)

    def laggards(self) -> list[str]:
        """Those that one more version would put over their pool's bound, with the reason."""
        bounds = {name: self._bound(name) for name in self._linked}
        return [
            f"{name}: {self.lag(name)} behind, and its pool allows {bound}"
            for name, bound in bounds.items()
            if isinstance(bound, int) and min(self.lag(name), self._awaited(name)) >= bound
        ]

    def _awaited(self, name: str) -> int:
        """Releases that it could still take: not those that are gone, or that it rolled back."""
        return self.releases.after(max(self._gone, self._reached[name]))

    def _bound(self, name: str) -> int | str:
        pool = self._pools.get(self.standings[name].pool)
        return pool.staleness if pool else "sync"

    def announce(self, announce: Announce) -> None:
        if announce.run == self.run and announce.broken >= announce.begun:
            self.withdraw(announce.broken)
        for entry in self._entries if announce.run == self.run else ():
            entry.sealed |= entry.version <= announce.sealed
            if entry.version == announce.sealed:
                entry.changed, entry.diverged = announce.changed, announce.diverged

    def hear(self, standing: Standing, now_s: float) -> None:
        if standing.name in self._store and not standing.is_store:
            standing = replace(standing, name=f"{STORE} (a subscriber)")
        name, status = standing.name, standing.status
        if status.run == self.run:
            self.standings[name] = standing
            if status.superseded:
                self.refused_by = name
            self._reached[name] = max(
                self._reached.get(name, NONE), status.committed, status.rejected
            )
            if len(self._pools_seen) < MAX_POOLS:
                self._pools_seen.add(standing.pool)
            if status.committed != NONE or name not in self._excused:
                self._excused[name] = max(self.releases.count - 1, 0)
        else:
            self._excused.pop(name, None)
            self._reached.pop(name, None)
            self.standings.pop(name, None)
            status = Status()
        for entry in self._entries:
            if name in entry.committed:
                continue
            entry.pools[name] = standing.pool
            if status.reason and status.failed == NONE:
                entry.troubles[name] = printable(status.reason)
            is_owed = name in entry.expected or name in self._store
            if max(status.staged, status.committed) >= entry.version:
                entry.staged[name] = status
            if status.committed >= entry.version:
                entry.committed[name] = status
                entry.failures.pop(name, None)
            elif status.failed >= entry.version:
                entry.failures[name] = now_s, printable(status.reason)
            elif status.rejected >= entry.version:
                entry.failures[name] = now_s, f"it rolled back from version {status.rejected}"
            elif status.linked:
                entry.failures.pop(name, None)
            elif is_owed and standing.left:
                entry.failures.setdefault(name, (now_s, "it closed"))
            elif is_owed:
                why = printable(status.reason) or _LOST
                entry.failures.setdefault(name, (now_s + GRACE_S, why))

    def lose_all(self, now_s: float) -> None:
        """The connection to the coordinator ended."""
        for standing in list(self.standings.values()):
            self.hear(replace(standing, status=Status(), left=False), now_s)

    def judge(self, entry: TalliedUpdate, until: str, quorum: int | None, now_s: float) -> Verdict:
        """`until` is "staged", "committed" or "stored"."""
        done, expected = _done(entry, until), self._expected(entry, until)
        if quorum is None:
            met = _covers(done, expected)
        else:
            met = len(done) >= quorum and len(self._counted(entry, done)) >= quorum
        if met or not entry.failures:
            return Verdict(met, False, None)
        failed = entry.failed(now_s).keys() - done
        hopeful = expected.difference(failed, done)
        if quorum is None:
            # The others get their chance first, so that the report is complete.
            lost = not hopeful
        else:
            hopeful |= set(self.voters(entry)).difference(failed, done)
            lost = bool(self._counted(entry, failed)) and not hopeful - self._store
        later = [since_s for since_s, _ in entry.failures.values() if since_s > now_s]
        return Verdict(False, lost, min(later, default=None))

    def report(self, entry: TalliedUpdate, now_s: float, late: str | None = None) -> Report:
        """With `late`, which is an `until`, those that are not there yet count as failed."""
        failed = entry.failed(now_s)
        pending = sorted(self._expected(entry, late).difference(entry.committed, failed))
        if late:
            for name in set(pending).difference(_done(entry, late)):
                why = f"it had not {late} by the deadline"
                if name in entry.troubles:
                    why += f" (last error: {entry.troubles[name]})"
                _, failed[name] = entry.failures.get(name, (0.0, why))
        stored = entry.committed.get(STORE) if self._store else None
        store_error = self._store_error()
        if store_error and not stored:
            failed.setdefault(STORE, store_error)
        latest = entry.staged | entry.committed
        return Report(
            version=entry.version,
            changed=entry.changed,
            elements=self._elements,
            dense_bytes=self._dense_bytes,
            stall_s=entry.stall_s,
            committed=sorted(entry.committed),
            staged=sorted(entry.staged),
            pending=pending,
            failed=failed,
            wire_bytes={name: s.wire_bytes for name, s in latest.items()},
            copied_bytes={name: s.copied_bytes for name, s in latest.items()},
            pause_s={name: s.pause_s for name, s in entry.committed.items()},
            stopped_s={name: s.stopped_s for name, s in entry.committed.items() if s.stopped_s},
            transports={name: printable(s.route) for name, s in latest.items()},
            diverged=list(entry.diverged),
            held=entry.held,
            lag={name: self.lag(name) for name in self._linked},
            stored=stored.committed if stored else None,
            store_error=store_error,
        )

    def _counted(self, entry: TalliedUpdate, names: Collection[str]) -> set[str]:
        """Those of them that count towards a quorum."""
        only = entry.only
        return {name for name in names if only is None or entry.pools[name] in only} - self._store

    def _expected(self, entry: TalliedUpdate, until: str | None) -> frozenset[str]:
        return self._store if until == "stored" else entry.expected

    def _store_error(self) -> str:
        if not self._store:
            return ""
        standing = self.standings.get(STORE)
        return printable(standing.status.reason) if standing else "its writer is not connected"


def _done(entry: TalliedUpdate, until: str) -> Collection[str]:
    return entry.staged if until == "staged" else entry.committed


def _covers(done: Collection[str], expected: frozenset[str]) -> bool:
    return len(done) >= len(expected) and all(name in done for name in expected)
