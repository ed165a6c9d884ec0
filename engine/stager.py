"""Stages the next version beside the weights, through lost links and versions that expire."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sparsesync.control.errors import TransportError, printable
from sparsesync.control.member import Version
from sparsesync.control.messages import NONE, Ending
from sparsesync.control.tasks import Backoff
from sparsesync.engine.follower import Follower, Wiring
from sparsesync.engine.link import UnusableLinkError
from sparsesync.engine.transfer import Transfer

#: After this many versions in a row expired while being staged, the update streams instead.
MAX_EXPIRED = 3


@dataclass(eq=False)
class Candidate:
    """A staged update. Its transfer is dropped as soon as it is committed or stale."""

    version: Version
    streaming: bool
    transfer: Transfer | None
    committed: bool = False


class Stager:
    def __init__(self, follower: Follower, drifted: Callable[[], None]) -> None:
        self._follower, self._member, self._gate = follower, follower.member, follower.gate
        self._changed, self._drifted = follower.changed, drifted
        self._peers = f"the other ranks of {follower.join.name}"
        #: For the message of a deadline.
        self.awaiting = f"a publisher at {follower.address}"

    async def wired(self) -> Wiring:
        follower = self._follower
        self.awaiting = f"a publisher at {follower.address}"
        await self._changed.until(lambda: follower.obstacle or self._is_current(follower.wiring))
        if follower.obstacle:
            raise follower.obstacle
        assert follower.wiring
        return follower.wiring

    async def stage(self, budget: Callable[[], int]) -> Candidate:
        expired, backoff = 0, Backoff()
        while True:
            wiring = await self.wired()
            if (target := await self._choose(wiring)) is None:
                continue
            transfer = Transfer(target, wiring.links, self._gate, self._drifted)
            objection, ending = None, Ending.FULL
            if expired < MAX_EXPIRED:
                ending = await self.fetch(transfer, budget())
            if ending is Ending.GONE or not await self.is_whole(target):
                objection = f"version {target.number} is no longer to be had"
                expired += self._is_current(wiring)
            self.awaiting = f"{self._peers} to stage version {target.number}"
            subject, streaming = f"stage {target.run} {target.number}", ending is Ending.FULL
            outcome = await self._follower.vote(subject, streaming, None, objection)
            if outcome and outcome.yes:
                return Candidate(target, bool(outcome.high), transfer)
            del transfer
            await backoff.pause()

    async def fetch(self, transfer: Transfer, budget: int | None) -> Ending:
        """Keep trying for as long as the run lasts. The caller has the deadline."""
        target, backoff = transfer.target, Backoff()
        self.awaiting = f"version {target.number} from {self._follower.address}"
        while target.run == self._member.announce.run:
            try:
                return await transfer.fetch(budget)
            except UnusableLinkError:
                raise
            except TransportError as error:
                self._follower.trouble = error
                await backoff.pause()
        return Ending.GONE

    async def is_whole(self, version: Version) -> bool:
        self.awaiting = f"all ranks of {self._follower.address} to capture version {version.number}"
        await self._changed.until(lambda: self._member.is_whole(version) is not None)
        return bool(self._member.is_whole(version))

    def explain(self) -> str:
        trouble = self._follower.trouble
        text = f"waiting for {self.awaiting}" + (f" (last error: {trouble})" if trouble else "")
        return printable(text)

    async def _choose(self, wiring: Wiring) -> Version | None:
        """The newest version that any rank wants, or None if the question must be put again."""
        follower, member = self._follower, self._member

        def wanted() -> Version | None:
            return member.wanted() if self._is_current(wiring) else None

        # The first ballot is cast even with nothing wanted: another rank may need a repair.
        for patient in (False, True):
            self.awaiting = f"a newer version from {follower.address}"
            await self._changed.until(
                lambda patient=patient: (  # type: ignore[misc]
                    follower.obstacle
                    or not self._is_current(wiring)
                    or (self._gate.is_open and (not patient or wanted()))
                )
            )
            if follower.obstacle or not self._is_current(wiring):
                return None
            self.awaiting = f"{self._peers} to call stage()"
            number = version.number if (version := wanted()) else NONE
            outcome = await follower.vote(f"choose {wiring.run}", number, None)
            if not outcome or not outcome.yes:
                await Backoff().pause()
                return None
            if outcome.high != NONE:
                return Version(wiring.run, outcome.high)
        return None

    def _is_current(self, wiring: Wiring | None) -> bool:
        return wiring is not None and wiring.run == self._member.announce.run
