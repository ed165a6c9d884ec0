"""An engine's model as a subscriber's Weights: live views, host mirrors, and their upkeep."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from sparsesync.bindings.placement import paths
from sparsesync.bindings.placement.checks import TensorReader, check
from sparsesync.bindings.placement.computed import Computed
from sparsesync.bindings.placement.copies import TensorSpecs
from sparsesync.bindings.placement.paths import ObjectPath, spell
from sparsesync.bindings.placement.plan import PlacementPlan, arrangement_of
from sparsesync.bindings.placement.tape import offset_bytes, strided
from sparsesync.control.errors import MismatchError, listing
from sparsesync.engine.memory.weights import Derived, Shard, Weights

__all__ = ["PlacedWeights", "TensorReader"]


class PlacedWeights(Weights):
    def __init__(
        self,
        model: torch.nn.Module,
        plan: PlacementPlan,
        catalog: TensorSpecs,
        ties: Mapping[str, str],
    ) -> None:
        self._model, self._plan, self._catalog = model, plan, catalog
        self._mirrors = {
            name: torch.zeros(box.shape, dtype=catalog[name][1], device="cpu")
            for name, box in plan.mirrored.items()
        }
        held = {name for parts in plan.placed.values() for name, _ in parts} | set(plan.mirrored)
        # An empty box declines a tensor. A scalar has none, and lands where nothing reads it.
        self._unwanted = {
            name: torch.zeros((0,) * len(shape), dtype=dtype, device="cpu")
            for name, (shape, dtype) in catalog.items()
            if name not in held and name not in ties
        }
        self._computed = Computed(plan, catalog, self._live, self._mirrors)

    @property
    def computed(self) -> list[str]:
        """The engine's tensors that are made anew when their inputs change."""
        return [spell(path) for path in self._plan.computed]

    @property
    def mirrored(self) -> dict[str, int]:
        """The bytes kept in host memory, by checkpoint name."""
        return {name: mirror.nbytes for name, mirror in self._mirrors.items()}

    def roots(self) -> Sequence[torch.Tensor]:
        return [*map(self._live, self._plan.placed), *self._mirrors.values()]

    def shards(self) -> Sequence[Shard]:
        shards = []
        for path, parts in self._plan.placed.items():
            tensor = self._live(path)
            for name, box in parts:
                shape, dtype = self._catalog[name]
                first, misaligned = divmod(offset_bytes(tensor), dtype.itemsize)
                if misaligned:
                    raise _rearranged(path)
                storage = tensor.untyped_storage()
                view = strided(storage, dtype, first + box.start, box.folds, box.strides)
                extent = None if box.folds == box.shape else box.shape
                shards.append(Shard(name, view, shape, box.offset, dtype, extent=extent))
        for name, mirror in self._mirrors.items():
            shape, dtype = self._catalog[name]
            shards.append(Shard(name, mirror, shape, self._plan.mirrored[name].offset, dtype))
        for name, nothing in self._unwanted.items():
            shape, dtype = self._catalog[name]
            shards.append(Shard(name, nothing, shape, (0,) * len(shape), dtype))
        return shards

    def derived(self) -> Derived | None:
        return self._computed if self._plan.computed or self._plan.questions else None

    def written(self, names: Callable[[], Collection[str]]) -> None:
        if self.derived() is not None:
            self._computed.refresh(names())

    def verify(self, checkpoint: TensorReader | None) -> None:
        """Check that the plan explains the bytes being served, and fill the mirrors on the way."""
        shards = [shard for shard in self.shards() if shard.name not in self._unwanted]
        check(self._plan, shards, self._mirrors, self._computed, checkpoint)

    def _live(self, path: ObjectPath) -> torch.Tensor:
        tensor = paths.follow(self._model, path)
        if tensor is None or arrangement_of(tensor) != self._plan.arrangements[path]:
            raise _rearranged(path)
        return tensor


def _rearranged(path: ObjectPath) -> MismatchError:
    return MismatchError(listing("the engine changed the layout of", [spell(path)]))
