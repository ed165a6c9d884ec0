"""Swaps one rank's staged changes with its weights. Swapping them again undoes that.

`control/core/agreement.py` decides when the ranks of a group do either.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from sparsesync.control.errors import CommitError, MismatchError, listing
from sparsesync.engine import trace
from sparsesync.engine.codec.change import exchange, touched
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.tracks import Beliefs, Track
from sparsesync.engine.subscribe.transfer import Transfer
from sparsesync.kernels.interface import OutOfMemory


class Commit:
    def __init__(self, transfer: Transfer, gate: Gate, *, thorough: bool) -> None:
        """`thorough` refreshes what derives from any tensor, not only from those that change."""
        self._changes, self._beliefs, self._gate = transfer.changes, transfer.beliefs, gate
        self._thorough = thorough
        #: Until the first flip.
        self._staged: Transfer | None = transfer
        #: False once the weights are at neither end.
        self.sound = True
        #: Check all of the weights at the other end. What a dense change displaced never was.
        self.is_doubted = False
        #: Of its step in the trail, while it is taken. It must not keep this object alive.
        self._label: object | None = None

    async def flip(self, *, undoing: bool = False) -> None:
        """Go to the other end. If this raises, the weights are as they were, or not `sound`."""
        await self._gate.run(lambda: self._flip(undoing))

    def _flip(self, undoing: bool) -> None:
        with trace.span("commit"):
            staged, self._staged = self._staged, None
            if staged and not staged.is_unmoved():
                self.sound = False
                raise CommitError("the tensors were replaced with other values after staging")
            was_sound, self.sound = self.sound, False
            rehearsed = staged.rehearsed if staged and not self._thorough else None
            try:
                expected = self._exchange()
            except OutOfMemory:
                self.sound = was_sound
                raise
            try:
                if not expected:
                    raise CommitError("the weights were written to behind the library's back")
                if not undoing:
                    self._check()
                refresh(self._gate, self._names, rehearsed)
            except Exception:
                restored = self._exchange()
                refresh(self._gate, self._names)
                self.sound = was_sound and expected and restored
                raise
            self.sound = was_sound
        if self._label is None:
            self._label = object()
            self._gate.trail.add(self._label, self._changes)
        else:
            self._gate.trail.drop(self._label)
            self._label = None
        for track, beliefs in self._beliefs.items():
            assert track.beliefs
            self._beliefs[track], track.beliefs = track.beliefs, beliefs

    def _check(self) -> None:
        for track, expected in self._beliefs.items() if self.is_doubted else ():
            if (track.digests(self._gate.backends) != expected.digests).any():
                raise CommitError("what was kept of it had been written to before the commit")
        check_ties(self._beliefs, self._gate)

    def _names(self) -> set[str]:
        return all_names(self._beliefs) if self._thorough else touched(self._changes)

    def _exchange(self) -> bool:
        return self._gate.memory.with_room(lambda: exchange(self._changes, self._gate.backends))


def all_names(tracks: Iterable[Track]) -> set[str]:
    return {name for track in tracks for name in track.region.names(slice(None))}


def check_ties(beliefs: dict[Track, Beliefs], gate: Gate) -> None:
    """A tensor that is tied here must have come out equal to each of the publisher's."""
    for track, expected in beliefs.items():
        if track.verify_only and (wrong := track.digests(gate.backends) != expected.digests).any():
            heading = "tied here to another tensor, from which it differs on the publisher"
            raise MismatchError(listing(heading, track.region.names(wrong)))


def refresh(
    gate: Gate, names: Callable[[], Collection[str]], rehearsed: Callable[[], None] | None = None
) -> None:
    """Let the model bring what it derives from these tensors up to date."""
    assert gate.live
    with gate.caller.borrowed():
        if rehearsed is None:
            gate.live.weights.written(names)
        else:
            rehearsed()
    gate.caller.drain()
