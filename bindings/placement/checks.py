"""Checks that a plan explains the bytes being served, before anything is written."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch

from sparsesync.bindings.placement.computed import Computed, bits_of
from sparsesync.bindings.placement.paths import spell
from sparsesync.bindings.placement.plan import PlacementPlan
from sparsesync.control.errors import MismatchError, listing
from sparsesync.engine.memory.weights import Shard

logger = logging.getLogger("sparsesync")

#: Gives a tensor of the checkpoint that the engine started from, or None if it has no such name.
TensorReader = Callable[[str], torch.Tensor | None]

_ROUNDED = (
    "the engine needs more precision than the publisher sends, so a sync would round these;"
    " give each its checkpoint's dtype in the publisher's dtype="
)
_MAYBE_ROUNDED = (
    "the engine widens these, so they lose precision if its checkpoint had more than the"
    " publisher's dtype="
)


def check(
    plan: PlacementPlan,
    shards: Iterable[Shard],
    mirrors: Mapping[str, torch.Tensor],
    computed: Computed,
    checkpoint: TensorReader | None,
) -> None:
    """Raises MismatchError, naming the tensors. It fills the mirrors on the way."""
    by_name = defaultdict(list)
    for shard in shards:
        by_name[shard.name].append(shard)
    wrong, unknown = [], set()
    #: Tensors that the checkpoint has more precisely than the publisher sends them.
    narrowed: dict[str, str] = {}
    for name, parts in by_name.items():
        stored, dtype = checkpoint(name) if checkpoint else None, parts[0].dtype
        if stored is None or tuple(stored.shape) != parts[0].shape:
            unknown.add(name)
            continue
        if _has_more_digits(stored.dtype, dtype):
            narrowed[name] = f"{name} is {stored.dtype} in the checkpoint, and sent as {dtype}"
        elif stored.dtype != dtype and name in mirrors:
            unknown.add(name)  # The loader's arithmetic ran in another dtype.
        if not all(_holds(part, stored, mirrors) for part in parts):
            wrong.append(f"{name} is not where the loader puts it")

    computed.ask(question for question in plan.questions if not question.names & unknown)
    widened = {name for recipe in plan.computed.values() for name in recipe.widened}
    rounded = widened & set(narrowed)
    for path, recipe in plan.computed.items():
        try:
            is_current = computed.is_current(path)  # Better that it fails now than in a commit.
        except RuntimeError as error:
            wrong.append(f"{spell(path)} cannot be computed: {error}")
            continue
        if not is_current and not recipe.names & unknown:
            rounded |= recipe.names & set(narrowed)
            wrong.append(f"{spell(path)} is not what a cold start computes")
    if rounded:
        raise MismatchError(listing(_ROUNDED, [narrowed[name] for name in sorted(rounded)]))
    if wrong:
        heading = "the serving weights differ from a cold start of their checkpoint"
        raise MismatchError(listing(heading, wrong))
    if checkpoint and unknown:
        heading = "the engine's checkpoint cannot confirm the placement of"
        logger.warning("%s", listing(heading, sorted(unknown), most=5))
    if widened & unknown:
        logger.warning("%s", listing(_MAYBE_ROUNDED, sorted(widened & unknown), most=5))


def _has_more_digits(stored: torch.dtype, served: torch.dtype) -> bool:
    are_floats = stored.is_floating_point and served.is_floating_point
    return stored != served and are_floats and torch.finfo(stored).eps < torch.finfo(served).eps


def _holds(shard: Shard, stored: torch.Tensor, mirrors: Mapping[str, torch.Tensor]) -> bool:
    sides = zip(shard.offset, shard.box_shape, strict=True)
    box = stored[tuple(slice(start, start + size) for start, size in sides)].to(shard.dtype)
    if shard.tensor is mirrors.get(shard.name):
        shard.tensor.copy_(box)
        return True
    expected = bits_of(box.reshape(shard.tensor.shape))
    return torch.equal(bits_of(shard.tensor), expected.to(shard.tensor.device))
