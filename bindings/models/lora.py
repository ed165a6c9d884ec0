"""Merges a PEFT model's LoRA adapters into copies of its weights, one tensor at a time.

The result has the bits of `merge_and_unload()`. For that, the delta is PEFT's own, made from whole
factors even where a rank needs few of its rows: a product of slices can take another BLAS kernel,
and round differently. The factors are small, so gathering them is cheap.
"""

from __future__ import annotations

import copy
import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sparsesync.bindings.models.windows import FlatShard, Unreadable, local_of, stored
from sparsesync.bindings.models.wrappers import ModulePath, Registration, Tree, module_at
from sparsesync.control.errors import UsageError, listing

_LAYERS = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
_BAND = 1 << 18


class Merger:
    def __init__(self, root: nn.Module) -> None:
        self._root = root
        #: For each PEFT layer, a stand-in with whole factors, and the adapters to merge.
        self._layers: dict[ModulePath, tuple[Any, list[str]]] = {}

    def layers_over(self, slot: Registration) -> list[ModulePath]:
        """The PEFT layers that adapt this tensor."""
        return [at for at in slot.tuners if _target(module_at(self._root, at)) == slot.key]

    def check(self, tree: Tree) -> None:
        problems = [
            f"{'.'.join(path)}: {problem}"
            for path in tree.adapters
            if (problem := _unmergeable(module_at(self._root, path)))
        ]
        if problems:
            heading = "these adapters cannot be merged (transforms.unmerged sends them as they are)"
            raise UsageError(listing(heading, problems))

    def check_unmerged(self, tree: Tree) -> None:
        """A merged adapter would count twice on one side, or not at all."""
        layers = {".".join(path): module_at(self._root, path) for path in tree.adapters}
        if merged := [name for name, layer in layers.items() if layer.merged_adapters]:
            heading = "unmerged() needs unmerge_adapter() first: these layers hold merged adapters"
            raise UsageError(listing(heading, merged))

    @torch.no_grad()
    def gather(self, tree: Tree) -> None:
        """Takes the adapters as they are now. Every rank gathers the same factors in order."""
        self.check(tree)
        self._layers = {}
        for path, slots in tree.adapters.items():
            layer = module_at(self._root, path)
            adapters = _pending(layer)
            factors: dict[str, dict[str, Any]] = {}
            for slot in slots:
                # Either lora_A.NAME.weight, or lora_embedding_A.NAME.
                table, adapter, *rest = (*slot.path[len(path) :], slot.key)
                if adapter in adapters:
                    whole = _whole(slot.read(module_at(self._root, slot.path)))
                    entry = SimpleNamespace(weight=whole) if rest else whole
                    factors.setdefault(table, {})[adapter] = entry
            stand_in = copy.copy(layer)
            vars(stand_in).update(factors)
            self._layers[path] = (stand_in, adapters)

    @torch.no_grad()
    def merged(self, slot: Registration) -> torch.Tensor:
        """A copy of the local tensor, with the adapters of the last `gather` added."""
        tensor = slot.read(module_at(self._root, slot.path))
        merged: torch.Tensor = local_of(tensor).clone()
        fragments = stored(slot.name, tensor).fragments
        for path in self.layers_over(slot):
            layer, adapters = self._layers[path]
            for adapter in adapters:
                with torch.autocast(merged.device.type, enabled=False):
                    delta = layer.get_delta_weight(adapter)
                # PEFT adds a delta at its own precision, except to an embedding.
                dtype = merged.dtype if _kind(layer) == "Embedding" else delta.dtype
                for fragment in fragments:
                    spans = zip(fragment.offset, fragment.size, strict=True)
                    box = tuple(slice(at, at + length) for at, length in spans)
                    _add(fragment.view(merged), delta[box], dtype)
                del delta  # Before the next adapter's is made.
        return merged


def _add(target: torch.Tensor, delta: torch.Tensor, dtype: torch.dtype) -> None:
    """In bands of rows, because adding across dtypes makes two widened copies on a CPU."""
    rows = max(1, _BAND // target[0].numel())
    for ours, theirs in zip(torch.split(target, rows), torch.split(delta, rows), strict=True):
        ours.add_(theirs.to(ours.device, dtype))


def _whole(factor: Any) -> Any:
    if isinstance(factor, Unreadable):
        raise UsageError(f"an adapter cannot be merged: {factor.reason}")
    if isinstance(factor, FlatShard):
        whole = torch.zeros(math.prod(factor.shape), dtype=factor.dtype, device=factor.device)
        whole[factor.first : factor.stop] = local_of(factor)[: factor.stop - factor.first]
        if factor.group is not None:  # Summed as bytes, which keeps every bit.
            dist.all_reduce(whole.view(torch.uint8), group=factor.group)
        return whole.view(factor.shape)
    if hasattr(factor, "full_tensor"):
        # Offloaded shards go back to the mesh's device, which is where its collectives run.
        factor = factor.to(factor.device_mesh.device_type).full_tensor()
    return local_of(factor).detach()


def _kind(layer: Any) -> str | None:
    names = (c.__name__ for c in type(layer).__mro__ if c.__module__ == "peft.tuners.lora.layer")
    return next((name for name in names if name in _LAYERS), None)


def _target(layer: Any) -> str:
    return str(layer.parameter_name) if _kind(layer) == "ParamWrapper" else "weight"


def _pending(layer: Any) -> list[str]:
    """The active adapters of a layer, less those that the user has merged already."""
    if layer.disable_adapters:
        return []
    return [
        name
        for name in layer.active_adapters
        if name not in layer.merged_adapters
        and (name in layer.lora_A or name in layer.lora_embedding_A)
    ]


def _unmergeable(layer: Any) -> str | None:
    if _kind(layer) is None:
        return f"{type(layer).__module__}.{type(layer).__name__} is not a plain LoRA layer"
    if layer.disable_adapters and layer.merged_adapters:
        return "its adapters are disabled, but still merged into the base weight; unmerge them"
    for name in _pending(layer):
        if variant := getattr(layer, "lora_variant", {}).get(name):
            return f"adapter {name} uses {type(variant).__name__}"
        if layer.use_dora.get(name) or layer.lora_bias.get(name):
            return f"adapter {name} uses DoRA or lora_bias"
    return None
