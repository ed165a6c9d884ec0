"""Subscribe with an engine's model, whatever its loader does to a checkpoint.

The engine's cold start is run once more, on tensors without memory, and recorded (`trace`,
`tape`). The recording says which live tensors are plain copies of checkpoint boxes (`copies`,
`geometry`) and how the others are made (`plan`). `weights` presents the result to a Subscriber.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence

import torch

from sparsesync.bindings.placement.copies import Catalog
from sparsesync.bindings.placement.plan import ColdStart, make_plan
from sparsesync.bindings.placement.weights import Checkpoint, PlacedWeights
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
        checkpoint: Checkpoint | None = None,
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
        """The model's tensors that are made anew in every commit. Empty until connected."""
        return self._weights.computed if self._weights else []

    @property
    def mirrored(self) -> dict[str, int]:
        """The bytes kept in host memory, by checkpoint name. Empty until connected."""
        return self._weights.mirrored if self._weights else {}

    def __call__(self, catalog: Catalog, ties: Mapping[str, str]) -> PlacedWeights:
        catalog = {**catalog, **{alias: catalog[primary] for alias, primary in ties.items()}}
        plan = make_plan(self._model, self._cold_start, catalog, ties, self._frozen, self._rerun)
        weights = PlacedWeights(self._model, plan, catalog, ties)
        weights.verify(self._checkpoint)
        if weights.computed:
            heading = (
                "these are not plain copies of the publisher's tensors, so every commit recomputes"
                f" them, with {sum(weights.mirrored.values()):,} bytes of host mirrors"
            )
            logger.warning("%s", listing(heading, weights.computed, most=5))
        self._weights = weights
        return weights
