"""An update too large to stage: written as it arrives, after a trainer that keeps publishing."""

from __future__ import annotations

import asyncio
import time

from sparsesync.control.core import agreement, moving_target
from sparsesync.control.core.member import Member, Version
from sparsesync.control.core.messages import Ending
from sparsesync.control.errors import CommitError, DeadlineError
from sparsesync.control.tasks import stop
from sparsesync.engine.subscribe.commit import all_names, check_ties, refresh
from sparsesync.engine.subscribe.follower import Follower
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.stager import Stager
from sparsesync.engine.subscribe.transfer import Transfer


async def stream(transfer: Transfer, stager: Stager, follower: Follower, timeout_s: float) -> None:
    """Write the transfer's target, or a later version on which the whole group has converged."""
    gate = follower.gate
    await gate.run(lambda: begin(transfer, gate))
    while True:
        await _unless_stalled(transfer, stager, follower, timeout_s)
        newest = await agreement.converge(follower.member, transfer.target, timeout_s)
        if newest is None:
            break
        if newest != transfer.target:
            transfer.aim(newest)

    def finish() -> None:
        check_ties(transfer.beliefs, gate)
        # Every name: an earlier attempt may have written some and failed before its refresh.
        refresh(gate, lambda: all_names(transfer.tracks))

    await gate.run(finish)


def begin(transfer: Transfer, gate: Gate) -> None:
    """On the worker. The transfer may not have pulled anything yet."""
    for track in transfer.tracks:
        track.surveyed(gate.backends)
    transfer.stream()


async def pursue(transfer: Transfer, stager: Stager, member: Member) -> Ending:
    """Pull until the target is complete or gone, or is ageing and has a successor.

    Optimizer steps and failed captures age a version too, and bring no newer one to wait for.
    """
    while (ending := await stager.fetch(transfer, None)) is Ending.AGEING:
        if min(member.announce.begun, member.announce.sealed) > transfer.target.number:
            break
    return ending


async def _unless_stalled(
    transfer: Transfer, stager: Stager, follower: Follower, timeout_s: float
) -> None:
    transfer.progressed_s, patience_s = time.monotonic(), follower.silence_s
    chasing = asyncio.create_task(_chase(transfer, stager, follower))
    try:
        while not chasing.done():
            # One bucket may be slow on a link that is up, but even that has a limit.
            limit_s = max(patience_s, timeout_s) if transfer.is_receiving else patience_s
            if time.monotonic() - transfer.progressed_s > limit_s:
                raise DeadlineError(f"no progress in {limit_s:g} s, {stager.explain()}")
            await asyncio.wait([chasing], timeout=patience_s / 10)
        chasing.result()
    finally:
        await stop(chasing)


async def _chase(transfer: Transfer, stager: Stager, follower: Follower) -> None:
    """Each segment has its own version, so a new target costs only deltas for what is here."""
    member, moving = follower.member, moving_target.MovingTarget()

    def has_successor() -> bool:
        news = member.announce
        return news.run != transfer.target.run or news.sealed > transfer.target.number

    while await pursue(transfer, stager, member) is not Ending.COMPLETE:
        if not moving.is_gaining(transfer.remaining):
            raise CommitError(
                f"{member.join.name} cannot gain ground on {follower.news.address}: versions leave "
                "its history faster than they can be copied, so raise history_size"
            )
        await follower.changed.until(has_successor)
        if member.announce.run != transfer.target.run:
            raise CommitError("the publisher was replaced by a new run")
        transfer.aim(Version(member.announce.run, member.announce.sealed))
