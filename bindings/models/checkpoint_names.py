"""Learns how a transformers model's tensors appear in its checkpoint.

transformers 5 renames some tensors and packs experts as it loads, and `save_pretrained` reverses
that. Running the same reversal on meta tensors, with copies turned into views, shows through each
result's strides which box of which tensor it is. So there is no table of models here.

transformers picks conversions by each module's class and path, and some read a parameter's shape.
Sharding and wrappers change all three, so it is shown an outline of the model as it was built.

A stored tensor takes the checkpoint's form only if all of it lands in checkpoint tensors, and those
are made of nothing else than such tensors. Any other keeps its in-memory name and form.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparsesync.bindings.models.windows import Index, Layout, Step, Unreadable, Window
from sparsesync.bindings.models.wrappers import Tree, module_at
from sparsesync.control.errors import listing

logger = logging.getLogger("sparsesync")


@dataclass(frozen=True)
class Naming:
    """Which of its checkpoint formats names a model's tensors."""

    LOADED: ClassVar[Naming]
    ORIGINAL: ClassVar[Naming]
    MEMORY: ClassVar[Naming]

    kind: str
    names: tuple[str, ...] = ()

    @classmethod
    def like(cls, names: Sequence[str]) -> Naming:
        """As if the model had been loaded from a file with these names."""
        return cls("like", tuple(names))


Naming.LOADED, Naming.ORIGINAL, Naming.MEMORY = map(Naming, ("loaded", "original", "memory"))


@dataclass(frozen=True)
class LearnedLayout(Layout):
    found: tuple[Window, ...]

    def windows(self, name: str, shape: Index) -> Iterable[Window]:
        return self.found


class CheckpointNames:
    """Remembers what it learned, since tensors move far more often than they change shape."""

    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self._shapes: dict[str, Index] = {}
        self._steps: dict[str, tuple[Step, ...]] = {}

    def steps(
        self, root: nn.Module, tree: Tree, tensors: Mapping[str, Any]
    ) -> dict[str, tuple[Step, ...]]:
        """For each tensor that the checkpoint has in another form."""
        loading = sys.modules.get("transformers.core_model_loading")
        if not tree.pretrained or not hasattr(loading, "revert_weight_conversion"):
            return {}
        shapes = {
            name: tuple(tensor.shape)
            for name, tensor in tensors.items()
            if not (isinstance(tensor, Unreadable) or torch.nn.parameter.is_lazy(tensor))
        }
        if shapes != self._shapes:
            outlines, self._steps = _outlines(root, tree, shapes), {}
            for prefix in tree.pretrained:
                model = outlines[prefix]
                model._weight_conversions = self._conversions(loading, model, prefix)
                for name, windows in _learn(loading, model, prefix, shapes).items():
                    self._steps[name] = (LearnedLayout(tuple(windows)),)
            self._shapes = shapes
        return self._steps

    def _conversions(self, loading: Any, model: Any, prefix: str) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        loaded = getattr(model, "_weight_conversions", None)
        if self._naming == Naming.MEMORY:
            return []
        if self._naming == Naming.LOADED and loaded is not None:
            return list(loaded)
        if self._naming.kind != "like":
            # As in `save_pretrained`: only a file can tell whether it had the prefix.
            conversions = get_model_conversion_mapping(model, add_legacy=False)
            return [c for c in conversions if type(c).__name__ != "PrefixChange"]
        conversions = copy.deepcopy(get_model_conversion_mapping(model))
        renamings = [c for c in conversions if isinstance(c, loading.WeightRenaming)]
        converters = [c for c in conversions if isinstance(c, loading.WeightConverter)]
        for name in sorted(self._naming.names, key=loading.dot_natural_key):
            if name.startswith(prefix):
                loading.rename_source_key(name.removeprefix(prefix), renamings, converters)
        return [conversion for conversion in conversions if conversion.was_used()]


def _outlines(root: nn.Module, tree: Tree, shapes: Mapping[str, Index]) -> dict[str, Any]:
    """Shallow copies of the modules by prefix: their own classes, no wrappers, and meta tensors."""
    outlines: dict[str, Any] = {}
    for prefix, path in tree.modules.items():
        module = module_at(root, path)
        # `fully_shard` and its kin put a class of their own in front of the module's.
        kinds = (kind for kind in type(module).__mro__ if issubclass(kind, nn.Module))
        kind = next(k for k in kinds if not k.__module__.startswith("torch.distributed."))
        outline = outlines[prefix] = object.__new__(kind)
        vars(outline).update(vars(module), _modules={}, _parameters={}, _buffers={})
        parent, dot, key = prefix[:-1].rpartition(".")
        if key and parent + dot in outlines:
            outlines[parent + dot]._modules[key] = outline
    for slot in tree.slots:
        owner = outlines.get(slot.name.removesuffix(slot.key))
        if owner is not None and slot.name in shapes:
            table = owner._parameters if slot.is_parameter else owner._buffers
            table[slot.key] = nn.Parameter(torch.empty(shapes[slot.name], device="meta"), False)
    return outlines


class _Trace(TorchFunctionMode):
    """Keeps results as views, and notes what each concatenation was made of."""

    def __init__(self) -> None:
        super().__init__()
        self.joins: dict[int, tuple[torch.Tensor, list[torch.Tensor], int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.contiguous:
            return args[0]
        result = func(*args, **kwargs)
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            self.joins[id(result)] = (result, list(args[0]), dim)
        return result


def _learn(
    loading: Any, model: Any, prefix: str, shapes: Mapping[str, Index]
) -> dict[str, list[Window]]:
    given = {
        name.removeprefix(prefix): torch.empty(shape, device="meta")
        for name, shape in shapes.items()
        if name.startswith(prefix)
    }
    found, results = _trace(loading, model, given, prefix)
    untraced = _untraced(found, results, {name: t.numel() for name, t in given.items()}, prefix)
    if untraced:
        heading = "these tensors keep their in-memory names and form, unlike in the checkpoint"
        logger.warning("%s", listing(heading, [prefix + name for name in sorted(untraced)]))
    return {prefix + name: windows for name, windows in found.items() if name not in untraced}


def _reverted(loading: Any, model: Any, given: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """What `save_pretrained` would write, less the results of converters that need real values."""
    try:
        return dict(loading.revert_weight_conversion(model, dict(given)))
    except Exception:  # Any of transformers' operations may fail on a meta tensor, in any way.
        logger.debug("a conversion cannot be traced", exc_info=True)
    reverse = [conversion.reverse_transform() for conversion in model._weight_conversions[::-1]]
    converters = [c for c in reverse if isinstance(c, loading.WeightConverter)]
    groups: dict[str | None, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in given.items():
        target, pattern = loading.rename_source_key(name, [], converters)
        groups[None if pattern is None else target][name] = tensor
    saved = {}
    for group in groups.values():
        with contextlib.suppress(Exception):
            saved.update(loading.revert_weight_conversion(model, group))
    return saved


def _trace(
    loading: Any, model: Any, given: Mapping[str, torch.Tensor], prefix: str
) -> tuple[dict[str, list[Window]], dict[str, int]]:
    """The windows of each tensor that is not saved as it is, and the size of each saved tensor."""
    with _Trace() as trace:
        saved = _reverted(loading, model, given)
    found: dict[str, list[Window]] = {
        name: [] for name, tensor in given.items() if saved.get(name) is not tensor
    }
    by_identity = {id(given[name]): name for name in found}
    for name, result in saved.items():
        _, parts, dim = trace.joins.get(id(result), (result, [result], 0))
        offset = [0] * result.dim()
        for part in parts:
            base = part if part._base is None else part._base
            source = by_identity.get(id(base))
            if source and (box := _box(base, part)):
                start, size, axes = box
                shape = tuple(result.shape)
                found[source].append(Window(start, size, prefix + name, shape, tuple(offset), axes))
            if offset:
                offset[dim] += part.shape[dim]
    return found, {prefix + name: result.numel() for name, result in saved.items()}


def _untraced(
    found: Mapping[str, list[Window]],
    results: Mapping[str, int],
    sizes: Mapping[str, int],
    prefix: str,
) -> set[str]:
    """One that falls back leaves holes in the tensors that it fed, and takes its name back."""
    untraced = {
        name
        for name, windows in found.items()
        if not windows or sum(math.prod(window.size) for window in windows) != sizes[name]
    }
    while True:
        traced = found.keys() - untraced
        filled: dict[str, int] = defaultdict(int)
        for window in (window for name in traced for window in found[name]):
            filled[window.name] += math.prod(window.size)
        spoiled = {name for name, count in filled.items() if count != results[name]}
        spoiled.update(prefix + name for name in untraced)
        more = {name for name in traced if any(window.name in spoiled for window in found[name])}
        if not more:
            return untraced
        untraced |= more


def _box(
    base: torch.Tensor, view: torch.Tensor
) -> tuple[Index, Index, tuple[int | None, ...]] | None:
    """The start, size and axes of `view` in a contiguous `base`, if it is a box of it."""
    dims = {stride: dim for dim, stride in enumerate(base.stride()) if base.shape[dim] > 1}
    start, size = [0] * base.dim(), [1] * base.dim()
    rest = int(view.storage_offset())
    for stride, dim in dims.items():
        start[dim], rest = divmod(rest, stride)
    axes: list[int | None] = []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        axis = dims.get(stride) if length > 1 else None
        if axis is not None:
            size[axis] = length
        axes.append(axis)
    inside = all(a + n <= most for a, n, most in zip(start, size, base.shape, strict=True))
    if not inside or math.prod(size) != view.numel():
        return None
    return tuple(start), tuple(size), tuple(axes)
