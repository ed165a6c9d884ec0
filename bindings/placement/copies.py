"""Follows plain copies along a tape, to tell which slots hold checkpoint elements unchanged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from sparsesync.bindings.placement.geometry import Irregular, Link, compose, link, touches
from sparsesync.bindings.placement.tape import Operation, Slot, Tape, View

aten = torch.ops.aten
Catalog = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True, slots=True)
class Copy:
    """Elements of the checkpoint tensor `name`, linked to where their bits now lie."""

    name: str
    itemsize: int
    link: Link


class Contents:
    """What each slot holds at the end of a tape.

    A slot is `computed` if the checkpoint has a part in it that is more than a copy. In any
    other slot, all that its copies do not cover is the same for every checkpoint.
    """

    def __init__(self, tape: Tape, catalog: Catalog) -> None:
        self._copies: dict[Slot, list[Copy]] = {}
        self._computed: set[Slot] = set()
        for slot in tape.slots.values():
            if slot.name is not None and slot.nbytes:
                shape, dtype = catalog[slot.name]
                whole = link([(math.prod(shape), 1, 1)], 0, 0)
                self._copies[slot] = [Copy(slot.name, dtype.itemsize, whole)]
        for operation in tape.operations:
            self._apply(operation)

    def depends_on_checkpoint(self, slot: Slot) -> bool:
        return slot in self._computed or bool(self._copies.get(slot))

    def seen_through(self, view: View, strides: tuple[int, ...], offset: int) -> list[Copy]:
        """The copies in `view`, once it is copied to another layout. Raises Irregular."""
        if view.slot in self._computed:
            raise Irregular
        step, found = view.onto(strides, offset), []
        for copy in self._copies.get(view.slot, ()):
            if copy.itemsize != view.dtype.itemsize:
                raise Irregular
            if (joined := compose(copy.link, step)) is not None:
                found.append(replace(copy, link=joined))
        return found

    def _apply(self, operation: Operation) -> None:
        if (moves := list(plain_moves(operation))) and all(a.dtype == b.dtype for a, b in moves):
            for source, target in moves:
                if target.nbytes and source != target:
                    try:
                        self._write(
                            target, self.seen_through(source, target.strides, target.offset)
                        )
                    except Irregular:
                        self._computed.add(target.slot)
            return
        dependent = any(self._overlapping(view) for view in operation.reads) or any(
            view.slot in self._computed for view in operation.reads
        )
        for target in operation.writes:
            if target.nbytes and dependent:
                self._computed.add(target.slot)
            elif target.nbytes:
                self._write(target, [])

    def _write(self, target: View, copies: list[Copy]) -> None:
        slot, region = target.slot, target.itself()
        if target.nbytes == slot.nbytes:
            self._computed.discard(slot)
            self._copies[slot] = []
        held = self._copies.setdefault(slot, [])
        for old in self._overlapping(target):
            if old.itemsize == target.dtype.itemsize and old.link.targets() == region:
                held.remove(old)
            else:
                self._computed.add(slot)
        held += copies

    def _overlapping(self, view: View) -> list[Copy]:
        if not view.nbytes:
            return []
        region, itemsize = view.itself(), view.dtype.itemsize
        held = self._copies.get(view.slot, ())
        return [copy for copy in held if copy.itemsize != itemsize or touches(copy.link, region)]


def plain_moves(operation: Operation) -> Iterator[tuple[View, View]]:
    """(source, target) pairs of equal shape, if that is all that the operation does."""
    args, kwargs = operation.arguments
    function = operation.function
    if function is aten.copy_.default and isinstance(args[1], View):
        if args[1].shape == args[0].shape:
            yield args[1], args[0]
    elif function in (aten.clone.default, aten._to_copy.default):
        yield args[0], operation.writes[0]
    elif function in (aten.cat.default, aten.stack.default):
        (result,) = operation.writes
        dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % len(result.shape)
        offset = result.offset
        for part in args[0]:
            if function is aten.stack.default:
                shape = (*part.shape[:dim], 1, *part.shape[dim:])
                part = replace(
                    part, shape=shape, strides=(*part.strides[:dim], 1, *part.strides[dim:])
                )
            if part.nbytes:
                yield part, replace(result, shape=part.shape, offset=offset)
                offset += part.shape[dim] * result.strides[dim]
