"""Follows plain copies along a tape, to tell which slots hold checkpoint elements unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from sparsesync.bindings.placement.geometry import (
    Irregular,
    Pairing,
    compose_in_parts,
    covers,
    pairing,
    touches,
)
from sparsesync.bindings.placement.moves import Move, moves_of
from sparsesync.bindings.placement.tape import Operation, Slot, Tape, View

TensorSpecs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    """Bytes of the checkpoint tensor `name`, paired with where they now lie."""

    name: str
    pairing: Pairing


class Contents:
    """What each slot holds at the end of a tape.

    A slot is `computed` if the checkpoint has a part in it that is more than a copy. In any
    other slot, all that its copies do not cover is the same for every checkpoint.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._copies: dict[Slot, list[Copy]] = {}
        self._computed: set[Slot] = set()
        for slot in tape.slots.values():
            if slot.name is not None and slot.nbytes:
                self._copies[slot] = [Copy(slot.name, pairing([(slot.nbytes, 1, 1)], 0, 0))]
        for step, operation in enumerate(tape.operations):
            self._apply(step, operation)

    def depends_on_checkpoint(self, slot: Slot) -> bool:
        return slot in self._computed or bool(self._copies.get(slot))

    def seen_through(self, view: View, strides: tuple[int, ...], offset: int) -> list[Copy]:
        """The copies in `view`, once it is copied to other strides. Raises Irregular."""
        if view.slot in self._computed:
            raise Irregular
        onward = view.onto(strides, offset)
        return [
            Copy(copy.name, part)
            for copy in self._near(view.slot, onward)
            for part in compose_in_parts(copy.pairing, onward)
        ]

    def _apply(self, step: int, operation: Operation) -> None:
        targets = [target for target in operation.writes if target.nbytes]
        if not any(map(self._is_dependent, operation.reads)):
            for target in targets:
                self._clear(target)
            return
        try:
            self._move(moves_of(self._tape, step), targets)
        except Irregular:
            self._computed.update(target.slot for target in targets)

    def _move(self, moves: list[Move], targets: list[View]) -> None:
        moves = [move for move in moves if move.target.nbytes and move.source != move.target]
        if not moves:
            return
        (whole,) = targets
        arriving = [
            copy
            for source, target in moves
            for copy in self.seen_through(source, target.strides, target.offset)
        ]
        parts = [move.target for move in moves]
        for part in [whole] if sum(part.nbytes for part in parts) == whole.nbytes else parts:
            self._clear(part)
        self._copies[whole.slot] += arriving

    def _clear(self, target: View) -> None:
        """Forget the copies that a write to `target` replaces."""
        slot, region = target.slot, target.itself()
        if target.nbytes == slot.nbytes:
            self._computed.discard(slot)
            self._copies[slot] = []
        held = self._copies.setdefault(slot, [])
        for copy in self._near(slot, region):
            if touches(copy.pairing, region):
                held.remove(copy)
                if not covers(region, copy.pairing):
                    self._computed.add(slot)

    def _near(self, slot: Slot, region: Pairing) -> list[Copy]:
        """The copies in the range of bytes that `region` reads. A stack of experts has hundreds."""
        start, end = region.source, region.source_end
        held = self._copies.get(slot, ())
        return [c for c in held if c.pairing.target < end and start < c.pairing.target_end]

    def _is_dependent(self, view: View) -> bool:
        if not view.nbytes:
            return False
        region = view.itself()
        copies = self._near(view.slot, region)
        return view.slot in self._computed or any(touches(copy.pairing, region) for copy in copies)
