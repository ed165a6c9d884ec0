"""One rank of a subscriber: the calls that users make, and what each does to readiness.

`member.held` is the promise that the weights are exactly one version. It is withdrawn before the
first write, and given again only once every rank of the group has applied the whole change.
`control/core/states.py` has the states that an update goes through, and the ways between them.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from sparsesync.control.core import agreement
from sparsesync.control.core.member import Version
from sparsesync.control.core.messages import Outcome
from sparsesync.control.core.states import Retry, SubscriberState, move
from sparsesync.control.errors import (
    CommitError,
    DeadlineError,
    Error,
    StaleError,
    UsageError,
    printable,
)
from sparsesync.control.tasks import finished, stop
from sparsesync.engine import settings
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.subscribe import streaming
from sparsesync.engine.subscribe.commit import Commit
from sparsesync.engine.subscribe.follower import Follower
from sparsesync.engine.subscribe.stager import StagedUpdate, Stager
from sparsesync.engine.subscribe.tracks import Track, audit
from sparsesync.engine.subscribe.transfer import Transfer

logger = logging.getLogger("sparsesync")

T = TypeVar("T")


@dataclass(frozen=True)
class _Undo:
    """The way back from the last commit."""

    step: Commit
    version: Version
    #: Those whose beliefs describe that version.
    tracks: list[Track]


@dataclass(frozen=True)
class GenerationStop:
    """What an inference server adds to a commit for which it has stopped generating."""

    #: When it stopped, by `time.monotonic()`.
    since_s: float | None = None
    #: Holds the commit's last ballot among the server's ranks.
    vote: agreement.Decide | None = None


class SubscriberRank:
    def __init__(self, follower: Follower, staging_bytes: int | None) -> None:
        self.follower, self._member, self._gate = follower, follower.member, follower.gate
        self._stager = Stager(follower, self._drifted)
        self._staging_bytes = staging_bytes
        self._state = SubscriberState.IDLE
        #: What the states STAGING and STAGED hold. `_enter` lets go of them.
        self._attempt: asyncio.Task[StagedUpdate | Retry] | None = None
        self._staged: StagedUpdate | None = None
        #: The tracks whose beliefs describe `member.held`.
        self._tracks: list[Track] = []
        self._undo: _Undo | None = None
        #: Held by each call that writes or checks the weights, or starts an attempt.
        self._turn = asyncio.Lock()

    async def connect(self, caller: CallerStreams, timeout_s: float) -> None:
        self.follower.news.refresh(afresh=False)
        async with self._gate.opened(caller):
            await self._within(timeout_s, self._stager.linked())
            if not self._gate.suspended and not self._gate.memory.is_reserved:
                await self._gate.run(lambda: None)  # It reserves, or says why it cannot.

    async def stage(
        self, caller: CallerStreams, timeout_s: float, version: int | None = None
    ) -> StagedUpdate:
        """If time runs out, the attempt is kept, and the next call goes on with it."""
        started_s = time.monotonic()
        if version != self._member.named:
            async with self._turn:
                await self._abandon()
                self._member.named = version
        self.follower.news.refresh(afresh=self._state is not SubscriberState.STAGING)
        async with self._gate.opened(caller):
            while True:
                outcome = await self._within(timeout_s, self._await_attempt(), started_s)
                if isinstance(outcome, StagedUpdate):
                    # This is outside the deadline, or a caller that polls might never get past it.
                    outcome = await self._recheck(outcome, caller)
                if isinstance(outcome, StagedUpdate):
                    return outcome
                logger.debug("staging starts over: %s", outcome.value)

    async def commit(
        self,
        staged: StagedUpdate,
        caller: CallerStreams,
        timeout_s: float | None,
        within: GenerationStop,
    ) -> int:
        started_s, member = time.monotonic(), self._member
        async with self._turn, self._gate.opened(caller, urgent=not staged.streaming):
            if staged.committed:
                return staged.version.number
            self._check_awake()
            transfer = staged.transfer
            if transfer is None:
                # An attempt that is under way tells the others through its own ballots.
                if self._state is SubscriberState.IDLE:
                    await agreement.refuse_commit(member, "its staged update is stale")
                raise StaleError(f"the staged version {staged.version.number} is stale")
            if staged.version.run != member.announce.run:
                self._enter(SubscriberState.IDLE)
                await agreement.refuse_commit(member, "the publisher has started a new run")
                raise StaleError(f"version {staged.version.number} is of a run that has ended")
            # A server would stand still until the source is back, and can serve what it has.
            if staged.streaming and within.since_s is not None:
                patience_s = self._patience_s(None)
                if not await agreement.is_in_reach(member, patience_s, within.vote):
                    self._enter(SubscriberState.IDLE)
                    raise StaleError(f"the source of version {staged.version.number} has gone")
            with self._writing():
                try:
                    if staged.streaming:
                        await self._stream(staged, transfer, timeout_s, within)
                    else:
                        await finished(self._apply(staged, transfer, timeout_s, within))
                except BaseException as error:
                    if not staged.committed:
                        member.fail(transfer.target, str(error) or type(error).__name__)
                    raise
                finally:
                    traffic, now_s = transfer.traffic, time.monotonic()
                    pause_s = now_s - started_s
                    stopped_s = 0.0 if within.since_s is None else now_s - within.since_s
                    member.account(traffic.wire_bytes, traffic.copied_bytes, pause_s, stopped_s)
        self._gate.tidy()
        return staged.version.number

    async def discard(self, staged: StagedUpdate) -> None:
        if staged is self._staged:
            self._enter(SubscriberState.IDLE)

    async def rollback(self, caller: CallerStreams, timeout_s: float) -> int:
        async with self._turn, self._gate.opened(caller, urgent=True):
            self._check_awake()
            await self._abandon()
            possible = await self._audit() and self._undo is not None
            if not (await self._agree("rollback", possible, timeout_s)).low:
                raise UsageError("there is no previous version to return to")
            with self._writing():
                return await finished(self._step_back(timeout_s))

    async def verify(self, caller: CallerStreams, timeout_s: float) -> bool:
        async with self._turn, self._gate.opened(caller):
            self._check_awake()
            exact = await self._audit()
            if self._member.join.ranks > 1:
                if self._state is SubscriberState.STAGING:  # Its ballots would cross this one.
                    await self._abandon()
                if not (await self._agree("verify", exact, timeout_s)).low:
                    self._disown()
                    await self._abandon()
                    return False
            return exact

    async def suspend(self) -> None:
        async with self._turn:
            self._gate.suspended = True
            await self._gate.settle()

    async def resume(self, caller: CallerStreams) -> None:
        """Whatever happened to the weights meanwhile, they are checked before they count again."""
        async with self._turn, self._gate.opened(caller):
            if self._gate.suspended:
                self._gate.suspended = False
                self.follower.changed.notify()
                try:
                    await self._audit()
                except Exception:
                    self._gate.suspended = True  # The check is still owed.
                    raise

    async def close(self) -> None:
        await self._abandon()
        await self.follower.close()
        self._undo = None

    def _enter(self, state: SubscriberState) -> None:
        """Move on, and let go of what the old state held."""
        self._state = move(self._state, state)
        if self._staged:
            self._staged.transfer = None
        self._attempt = self._staged = None
        if state is SubscriberState.IDLE:
            self._member.stage(None)
            self._member.tell()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._enter(SubscriberState.WRITING)
        try:
            yield
        finally:
            self._enter(SubscriberState.IDLE)

    async def _abandon(self) -> None:
        """Give up whatever is staged, or is being staged."""
        attempt = self._attempt
        if self._state in (SubscriberState.STAGING, SubscriberState.STAGED):
            self._enter(SubscriberState.IDLE)
        await stop(attempt)

    async def _await_attempt(self) -> StagedUpdate | Retry:
        """Start an attempt unless one is under way, and take in its outcome."""
        member = self._member
        async with self._turn:
            if self._state is SubscriberState.STAGED:
                self._enter(SubscriberState.IDLE)
            if self._state is SubscriberState.IDLE:
                self._enter(SubscriberState.STAGING)
                self._attempt = asyncio.create_task(self._run_attempt())
            attempt = self._attempt
        assert attempt
        await asyncio.wait([attempt])
        await self.follower.changed.until(lambda: not self._gate.suspended)
        if attempt is not self._attempt:
            return Retry.STOPPED

        try:
            outcome = attempt.result()
        except Exception as error:
            if error is not member.obstacle:
                member.fail(member.wanted(), str(error) or type(error).__name__)
            self._enter(SubscriberState.IDLE)
            raise
        if isinstance(outcome, StagedUpdate) and outcome.version.run != member.announce.run:
            outcome = Retry.NEW_RUN
        if isinstance(outcome, Retry):
            self._enter(SubscriberState.IDLE)
            return outcome

        assert outcome.transfer
        self._enter(SubscriberState.STAGED)
        self._staged, traffic = outcome, outcome.transfer.traffic
        member.account(traffic.wire_bytes, traffic.copied_bytes)
        member.stage(outcome.version)
        member.tell()
        return outcome

    async def _run_attempt(self) -> StagedUpdate | Retry:
        outcome = await self._stager.attempt(self._budget, self._is_intact)
        transfer = outcome.transfer if isinstance(outcome, StagedUpdate) else None
        # A new description's tracks know nothing of the version held, so ask the old one's.
        if transfer and self._member.held and transfer.tracks != self._tracks:
            await self._inspect(self._tracks, abandon=False)
        return outcome

    async def _is_intact(self, transfer: Transfer) -> bool:
        """A group's `_recheck`, made early: until the vote, all ranks can still start over."""
        if self._member.join.ranks == 1 or transfer.caller is None:
            return True
        caller = await self._gate.run(lambda: self._gate.caller)
        if caller is transfer.caller:
            return True
        transfer.caller = caller
        return await self._inspect(transfer.tracks, abandon=False)

    async def _recheck(self, staged: StagedUpdate, caller: CallerStreams) -> StagedUpdate | Retry:
        """If an earlier call checked some of it, the weights were the engine's in between."""
        if staged.transfer and staged.transfer.caller not in (None, caller):
            async with self._turn:
                if self._gate.suspended:
                    return Retry.SUSPENDED
                await self._audit()
            if self._member.join.ranks > 1:
                # The others have gone on to commit. If it is stale now, all fail there together.
                return staged
        return staged if staged is self._staged else Retry.STOPPED

    async def _apply(
        self,
        staged: StagedUpdate,
        transfer: Transfer,
        timeout_s: float | None,
        within: GenerationStop,
    ) -> None:
        previous = self._member.held
        # Weights that were not ready may have lost what derives from them too.
        step = Commit(transfer, self._gate, thorough=not previous)
        await self._take(step, transfer.target, timeout_s, within.vote)
        self._undo = _Undo(step, previous, self._tracks) if previous else None
        self._tracks, staged.committed = transfer.tracks, True

    async def _step_back(self, timeout_s: float) -> int:
        undo, rejected = self._undo, self._member.held
        assert undo and rejected
        undo.step.is_doubted = True
        await self._take(undo.step, undo.version, timeout_s)
        self._tracks, self._undo = undo.tracks, None
        self._member.reject(rejected)
        # Tracks that were laid after that commit may have surveyed the weights that are now gone.
        for track in set(self.follower.tracks).difference(undo.tracks):
            track.beliefs = None
        return undo.version.number

    async def _take(
        self,
        step: Commit,
        to: Version,
        timeout_s: float | None,
        vote: agreement.Decide | None = None,
    ) -> None:
        try:
            await agreement.commit(self._member, to, step, self._patience_s(timeout_s), vote)
        finally:
            if self._member.held is None:
                self._undo = None

    async def _stream(
        self,
        staged: StagedUpdate,
        transfer: Transfer,
        timeout_s: float | None,
        within: GenerationStop,
    ) -> None:
        patience_s = settings.seconds("timeout", timeout_s)
        try:
            await agreement.begin_streaming(
                self._member, staged.version, self._patience_s(timeout_s)
            )
            self._disown()
            if not await self._gate.run(transfer.is_unmoved):
                transfer.changes.clear()
                transfer.aim(transfer.target)
            await self._within(
                timeout_s, streaming.stream(transfer, self._stager, self.follower, patience_s)
            )
        except BaseException as error:
            await agreement.refuse_commit(self._member, str(error) or type(error).__name__)
            if isinstance(error, Exception) and not isinstance(error, Error):
                raise CommitError(f"{error!r}; the weights are not ready") from error
            raise
        await agreement.commit_streamed(self._member, transfer.target, patience_s, within.vote)
        self._tracks = transfer.tracks
        staged.version, staged.committed = transfer.target, True

    async def _audit(self) -> bool:
        """Read all of the weights, and say whether they are the version held."""
        if tracks := list(dict.fromkeys([*self._tracks, *self.follower.tracks])):
            await self._inspect(tracks, abandon=True)
        return self._member.held is not None

    async def _inspect(self, tracks: list[Track], *, abandon: bool) -> bool:
        """An audit corrects the beliefs, so no later one would find the same drift. Its verdict
        therefore counts even if the call has been cancelled meanwhile."""
        verdicts: list[bool] = []
        try:
            await self._gate.run(lambda: verdicts.append(audit(tracks, self._gate.backends)))
        finally:
            if not all(verdicts):
                self._drifted()
                if abandon:
                    await self._abandon()
        return all(verdicts)

    def _drifted(self) -> None:
        if held := self._member.held:
            name = printable(self._member.join.name)
            logger.warning("%s: the weights are no longer version %d", name, held.number)
            self._disown()

    def _disown(self) -> None:
        """The weights are no version from here on, and there is no way back to one."""
        self._undo = None
        self._member.hold(None)
        self._member.tell()

    async def _agree(self, subject: str, value: bool, timeout_s: float) -> Outcome:
        """A ballot that changes nothing, so it can be repeated until the ranks are in step."""
        member, deadline_s = self._member, time.monotonic() + timeout_s
        while (left_s := deadline_s - time.monotonic()) > 0:
            outcome = await member.vote(subject, int(value), left_s)
            if outcome and outcome.yes:
                return outcome
            await asyncio.sleep(0.01)
        raise DeadlineError(f"the other ranks of {member.join.name} did not call {subject}()")

    async def _within(
        self, timeout_s: float | None, work: Awaitable[T], since_s: float | None = None
    ) -> T:
        spent_s = 0 if since_s is None else time.monotonic() - since_s
        try:
            async with asyncio.timeout(timeout_s and timeout_s - spent_s) as deadline:
                return await work
        except TimeoutError:
            if not deadline.expired():
                raise
        why = "while suspended" if self._gate.suspended else self._stager.explain()
        raise DeadlineError(f"gave up after {timeout_s:g} s, {why}")

    def _patience_s(self, timeout_s: float | None) -> float:
        """How long a commit waits for the group's other ranks to arrive."""
        return self.follower.silence_s if timeout_s is None else timeout_s

    def _budget(self) -> int:
        beside = self._staging_bytes
        if beside is None:
            beside = settings.default_reserve(sum(t.region.nbytes for t in self.follower.tracks))
        return beside + self._gate.memory.limits.host_bytes

    def _check_awake(self) -> None:
        if self._gate.suspended:
            raise UsageError("the subscriber is suspended: call resume() first")
