"""The two things that hold tensors, modules and mappings, read live on every call."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sparsesync.bindings.models import sharding
from sparsesync.bindings.models.ancestry import is_a
from sparsesync.bindings.models.checkpoint_names import CheckpointNames, Naming
from sparsesync.bindings.models.lora import Merger
from sparsesync.bindings.models.route import TensorPaths
from sparsesync.bindings.models.saved_state import left_behind, may_save_more_later, saves_otherwise
from sparsesync.bindings.models.windows import FLOAT8_WRAPPER, Placed, Step, Unreadable, local_of
from sparsesync.bindings.models.wrappers import ModulePath, chosen_copy, module_at, walk
from sparsesync.control.errors import UsageError, listing

#: Parts of a name that only a wrapper produces. "module" and "model" could be the user's own.
_MARKERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_PLAIN = frozenset({torch.Tensor, nn.Parameter})
_PLACEHOLDER = Unreadable(
    "it looks like the empty placeholder that ZeRO-3 puts in a state_dict(); pass the engine"
)


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor as the model keeps it."""

    name: str
    #: Finds it as it is now: a tensor, a DTensor, a `FlatShard` or an `Unreadable`.
    get: Callable[[], Any]
    is_parameter: bool
    steps: tuple[Step, ...] = ()
    #: Makes the values to serve in place of the local tensor's, with its shape and dtype.
    values: Callable[[], torch.Tensor] | None = None
    #: Its place among an exporter's pairs. Only during that turn does `values` work.
    turn: int | None = None


class TensorSource(ABC):
    @abstractmethod
    def tensors(self) -> list[Any]:
        """Every live tensor, cheaply."""

    @abstractmethod
    def stored(self) -> list[Stored]: ...

    def roots(self) -> list[torch.Tensor]:
        tensors = self.tensors()
        return tensors if _PLAIN.issuperset(map(type, tensors)) else list(map(_root, tensors))

    def whole_tensors(self) -> dict[str, torch.Tensor] | None:
        """See `Weights.whole_tensors`."""
        if not _PLAIN.issuperset(map(type, self.tensors())):
            return None
        stored = self.stored()
        tensors = {s.name: s.get() for s in stored if not s.steps and s.values is None}
        is_plain = len(tensors) == len(stored) and _PLAIN.issuperset(map(type, tensors.values()))
        return tensors if is_plain else None

    def prepare(self) -> None:  # noqa: B027
        """See `Weights.prepare`."""

    def written(self) -> None:  # noqa: B027
        """See `Weights.written`."""

    def renamed(self, names: Sequence[str]) -> list[TensorSource]:
        """The same tensors as other checkpoint formats name them. `names` is the wanted one's."""
        return []


def without_markers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _MARKERS)


def _root(value: Any) -> Any:
    return local_of(_bare(value))


def _bare(value: Any) -> Any:
    return value.tensor if isinstance(value, Placed) else value


def _drop_derived(parameter: Any) -> None:
    """After a write, forget what a framework made from the old values."""
    if sharding.is_zero3(parameter):
        sharding.release_zero3(parameter)
    elif is_a(local := getattr(parameter, "_local_tensor", parameter), FLOAT8_WRAPPER):
        local._precomputed_scale = None


def _may_hold_derived() -> bool:
    return "deepspeed" in sys.modules or "torchao.float8" in sys.modules


def _under_deepspeed(value: Any) -> Any:
    tensor = _bare(value)
    if sharding.is_zero3(tensor):
        return sharding.zero3_partition(tensor)
    is_hollow = type(tensor) is torch.Tensor and tensor.shape == (0,) and tensor.is_floating_point()
    return _PLACEHOLDER if is_hollow else tensor


class MappingSource(TensorSource):
    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._mapping = mapping
        self._keys = list(mapping)
        if odd := [repr(key) for key in self._keys if not isinstance(key, str)]:
            raise UsageError(listing("tensor names must be strings", odd))

    def tensors(self) -> list[Any]:
        values = self._values()
        return list(map(_under_deepspeed, values)) if "deepspeed" in sys.modules else values

    def _values(self) -> list[Any]:
        mapping = self._mapping
        if list(mapping) == self._keys:
            return list(mapping.values())
        before, now = set(self._keys), set(mapping)
        if before == now:
            return [mapping[key] for key in self._keys]
        changes = [f"{key}: removed" for key in before - now]
        changes += [f"{key}: added" for key in now - before]
        raise UsageError(listing("the mapping's names have changed", sorted(changes)))

    def stored(self) -> list[Stored]:
        return [
            Stored(
                name=without_markers(key),
                get=functools.partial(self._get, key),
                is_parameter=True,
                steps=value.steps if isinstance(value, Placed) else (),
            )
            for key, value in zip(self._keys, self._values(), strict=True)
        ]

    def whole_tensors(self) -> dict[str, torch.Tensor] | None:
        names, tensors = ".".join(self._keys), self.tensors()
        if any(marker in names for marker in _MARKERS) or not _PLAIN.issuperset(map(type, tensors)):
            return super().whole_tensors()
        return dict(zip(self._keys, tensors, strict=True))

    def _get(self, key: str) -> Any:
        value = self._mapping[key]
        return _under_deepspeed(value) if "deepspeed" in sys.modules else _bare(value)

    def written(self) -> None:
        if _may_hold_derived():
            for value in self._values():
                _drop_derived(_bare(value))


class ModuleSource(TensorSource):
    def __init__(self, root: nn.Module, merge: bool = True, naming: Naming = Naming.LOADED) -> None:
        self._root = root
        self._merge = merge
        self._names = CheckpointNames(naming)
        self._merger = Merger(root)
        self._places: list[tuple[str, ModulePath]] = []
        #: A root whose shape counts the changes of structure, since a renamed tensor does not move.
        self._structure = torch.empty(0, 0, device="cpu")
        self._left_behind: dict[tuple[str, type[nn.Module]], dict[str, Unreadable]] = {}
        self._walk()
        self._unsaved()  # It may run the user's hooks, which belong on the user's thread.

    def _walk(self) -> None:
        tree = self._tree = walk(self._root, self._merge)
        self._slots = tree.slots + [slot for own in tree.adapters.values() for slot in own]
        # Whoever keeps a `Stored` finds its tensor by name, so that later wrapping does no harm.
        self._by_name = {slot.name: slot for slot in self._slots}
        self._route = TensorPaths(self._root, tree.paths, self._slots)
        if (places := [(slot.name, slot.path) for slot in self._slots]) != self._places:
            self._places = places
            self._note_change()

    def _note_change(self) -> None:
        self._structure = torch.empty(0, self._structure.shape[1] + 1, device="cpu")

    def tensors(self) -> list[Any]:
        tensors = self._route.tensors(self._root)
        if tensors is None or self._has_switched_copies():
            self._walk()
            tensors = self._route.tensors(self._root)
            assert tensors is not None
        if not self._merge:
            self._merger.check_unmerged(self._tree)
        tensors.append(self._structure)
        return tensors

    def _has_switched_copies(self) -> bool:
        choices = self._tree.choices.items()
        return any(
            chosen_copy(module_at(self._root, at), self._merge) != was for at, was in choices
        )

    def stored(self) -> list[Stored]:
        self._walk()
        slots = self._tree.slots if self._merge else self._slots
        if self._merge:
            self._merger.check(self._tree)
        tensors = {slot.name: self._get(slot.name) for slot in self._tree.slots}
        steps = self._names.steps(self._root, self._tree, tensors)
        found = [
            Stored(
                name=slot.name,
                get=functools.partial(self._get, slot.name),
                is_parameter=slot.is_parameter,
                steps=steps.get(slot.name, ()),
                values=functools.partial(self._merged, slot.name)
                if self._merge and self._merger.layers_over(slot)
                else None,
            )
            for slot in slots
        ]
        unsaved = self._unsaved()
        return found + [
            Stored(name, functools.partial(unsaved.get, name), False) for name in unsaved
        ]

    def renamed(self, names: Sequence[str]) -> list[TensorSource]:
        if not self._tree.pretrained:
            return []
        namings = [Naming.LOADED, Naming.ORIGINAL, Naming.like(names), Naming.MEMORY]
        return [ModuleSource(self._root, self._merge, naming) for naming in namings]

    def _unsaved(self) -> dict[str, Unreadable]:
        found = {}
        for prefix, path in self._tree.modules.items():
            module = module_at(self._root, path)
            if saves_otherwise(module):
                if (key := (prefix, type(module))) not in self._left_behind:
                    self._left_behind[key] = left_behind(module)
                found.update({prefix + name: why for name, why in self._left_behind[key].items()})
        return found

    def _get(self, name: str) -> Any:
        slot = self._by_name[name]
        return slot.read(module_at(self._root, slot.path))

    def _merged(self, name: str) -> torch.Tensor:
        return self._merger.merged(self._by_name[name])

    def _look_for_new_state(self) -> None:
        self.tensors()  # The modules may have been replaced or wrapped.
        for (prefix, kind), known in self._left_behind.items():
            if prefix not in self._tree.modules:
                continue
            module = module_at(self._root, self._tree.modules[prefix])
            if type(module) is not kind or not may_save_more_later(module):
                continue
            found = left_behind(module)
            if found.keys() != known.keys():
                self._left_behind[prefix, kind] = found
                self._note_change()

    def prepare(self) -> None:
        if self._left_behind:
            self._look_for_new_state()
        if self._merge and "peft" in sys.modules:
            self.tensors()  # Notices adapters that were added since the last call.
            self._merger.gather(self._tree)

    def written(self) -> None:
        for path in self._tree.fsdp2:
            module_at(self._root, path).reshard()
        for path in self._tree.fsdp1:
            sharding.release_fsdp1(module_at(self._root, path))
        if _may_hold_derived():
            for parameter in self._root.parameters():
                _drop_derived(parameter)
