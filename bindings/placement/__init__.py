"""Subscribe with an engine's model, whatever its loader does to a checkpoint.

**The problem.** An update names positions in the checkpoint's tensors, but an engine has fused,
sharded, shuffled and repacked those, in ways that differ by model, backend and GPU. So we keep no
table of them. We run the engine's cold start once more, on tensors without memory, and record it.

**Invariants.**

1. After a commit, each tensor of the model has the bits that a cold start from the publisher's
   checkpoint would give it. What cannot be shown to do so is refused, by name, when connecting.
2. Learning and staging only read the serving model, and a commit writes into existing memory.
3. Each checkpoint element that this rank reads has one home, where updates land and digests are
   taken: a live tensor that holds its bits (it is *placed*), or else a *mirror* on the host.
4. Any other tensor that depends on the checkpoint is *computed*: it has a *recipe*, the part of
   the recording that makes it from homes alone. It is redone when, and only when, one of those
   changes or the tensor has been overwritten.

**An example.** Take this loader:

    qk[:4] = q; qk[4:] = k      # Only copies: q and k are placed, as two boxes of qk.
    w = x[[0, 2, 1, 3]]         # Still a copy: x is placed, as a view of w with rows split (2, 2).
    norm = qk.norm()            # Computed from a placed tensor, which its recipe reads in place.
    a = -exp(a_log)             # Computed, and a_log survives nowhere, so it gets a mirror.

An update of k is scattered into `qk`, and the recipe of `norm` runs again. It runs while staging,
on a copy of `qk` with the update applied, so the commit has only to write the result.

**The path.** `trace` records onto a `tape`. `moves` and `copies` follow plain copies along it, with
the arithmetic in `geometry`. `plan` sorts the model's tensors (`paths`) into placed and computed,
and `checks` holds that against the bytes being served. `weights` presents the homes to a
Subscriber, and `computed` keeps the rest up to date.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence

import torch

from sparsesync.bindings.placement.copies import TensorSpecs
from sparsesync.bindings.placement.plan import ColdStart, make_plan
from sparsesync.bindings.placement.weights import PlacedWeights, TensorReader
from sparsesync.control.errors import UsageError, listing

__all__ = ["Placement"]

logger = logging.getLogger("sparsesync")


class Placement:
    """Give this to a Subscriber in place of the model. It learns the layout on connecting.

    Args:
        model: The serving model. Learning neither writes to it nor runs its code.
        cold_start: Builds a new model, loads the given (name, tensor) pairs into it,
            post-processes it and returns it, just as the engine did for `model`.
        checkpoint: Gives a tensor of the checkpoint that `model` now holds, or None for a
            name that it lacks. The placement is then checked against every byte.
        frozen: Glob patterns of the model's parameters that the publisher does not send.
        rerun: Post-processing that the engine itself repeats after every commit. Tensors that
            would not survive it are refused.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        cold_start: ColdStart,
        *,
        checkpoint: TensorReader | None = None,
        frozen: Sequence[str] = (),
        rerun: Callable[[torch.nn.Module], None] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(frozen, str):
            raise UsageError("frozen must be a list of patterns, not one string")
        self._model, self._cold_start = model, cold_start
        self._checkpoint, self._frozen, self._rerun = checkpoint, frozen, rerun
        self._weights: PlacedWeights | None = None

    @property
    def computed(self) -> list[str]:
        """The model's tensors that are remade when their inputs change. Empty until connected."""
        return self._weights.computed if self._weights else []

    @property
    def mirrored(self) -> dict[str, int]:
        """The bytes kept in host memory, by checkpoint name. Empty until connected."""
        return self._weights.mirrored if self._weights else {}

    def __call__(self, catalog: TensorSpecs, ties: Mapping[str, str]) -> PlacedWeights:
        catalog = {**catalog, **{alias: catalog[primary] for alias, primary in ties.items()}}
        plan = make_plan(self._model, self._cold_start, catalog, ties, self._frozen, self._rerun)
        weights = PlacedWeights(self._model, plan, catalog, ties)
        weights.verify(self._checkpoint)
        if weights.computed:
            heading = (
                "these are not plain copies of the publisher's tensors, so updates recompute"
                f" them, with {sum(weights.mirrored.values()):,} bytes of host mirrors"
            )
            logger.warning("%s", listing(heading, weights.computed, most=5))
        self._weights = weights
        return weights
