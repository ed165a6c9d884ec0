"""What a subscriber's rank is doing with its next update, and what may come next. No I/O.

Readiness is apart from this: `Member.held` says which version the weights are, if any. So is
suspension, which only shuts the gate to the weights and leaves each state as it is.
"""

from __future__ import annotations

from enum import Enum


class SubscriberState(Enum):
    IDLE = "idle"
    #: An attempt is under way. It outlives a `stage()` call that runs out of time.
    STAGING = "staging"
    #: An update has been checked, and waits beside the weights for `commit()`.
    STAGED = "staged"
    #: A commit or a rollback is changing the weights.
    WRITING = "writing"


TRANSITIONS = {
    (SubscriberState.IDLE, SubscriberState.STAGING): "stage() starts an attempt",
    (SubscriberState.STAGING, SubscriberState.STAGED): "every rank of the group has the version",
    (SubscriberState.STAGING, SubscriberState.IDLE): "the attempt failed, or was stopped",
    (SubscriberState.STAGED, SubscriberState.IDLE): "the update was discarded, or has gone stale",
    (SubscriberState.STAGED, SubscriberState.WRITING): "commit()",
    (SubscriberState.IDLE, SubscriberState.WRITING): "rollback()",
    (SubscriberState.WRITING, SubscriberState.IDLE): "the write has ended, well or not",
}


class Retry(Enum):
    """Why an attempt at staging came to nothing, although another one may succeed."""

    UNCHOSEN = "the group chose no version"
    EXPIRED = "the version left the publisher's history, or was never captured whole"
    UNCONFIRMED = "another rank of the group could not stage the version"
    DRIFTED = "the weights were written to between two calls"
    NEW_RUN = "the publisher started a new run"
    STOPPED = "a rollback, a failed check or another call overtook it"
    SUSPENDED = "the subscriber was suspended before the last check"


def move(state: SubscriberState, to: SubscriberState) -> SubscriberState:
    assert (state, to) in TRANSITIONS, f"a subscriber cannot go from {state.value} to {to.value}"
    return to
