"""Reads a module's tensors again, and notices if it has gained or lost any.

It runs on every call, and an MoE has 50,000 tensors in more modules still. The time goes into cache
misses, so each module is visited once, and everything about it is checked during that visit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn

from sparsesync.bindings.models.wrappers import ModulePath, Registration, module_at

_TABLES = ("_parameters", "_buffers", "_modules")


class TensorPaths:
    """The result of a walk, flattened into hops from parent to child. It keeps no module alive."""

    def __init__(
        self, root: nn.Module, paths: Sequence[ModulePath], slots: Sequence[Registration]
    ) -> None:
        owned: dict[ModulePath, list[Registration]] = defaultdict(list)
        for slot in slots:
            owned[slot.path].append(slot)
        numbers = {path: number for number, path in enumerate(paths, 1)}
        known: dict[Any, Any] = {}  # Most modules are alike, and share one description.
        self._hops: list[tuple[Any, ...]] = []
        for path in paths:
            state = vars(module_at(root, path))
            size = sum(len(state[table]) for table in _TABLES)
            vacant = tuple(
                (table, key) for table in _TABLES for key, it in state[table].items() if it is None
            )
            own = owned.get(path, ())
            plain = tuple((_TABLES[not s.is_parameter], s.key) for s in own if s.sharding is None)
            sharded = tuple(slot for slot in own if slot.sharding is not None)
            parent, key = (numbers[path[:-1]], path[-1]) if path else (0, "")
            vacant, plain = known.setdefault(vacant, vacant), known.setdefault(plain, plain)
            self._hops.append((parent, key, size, vacant, plain, sharded))

    def tensors(self, root: nn.Module) -> list[Any] | None:
        """None if the modules are no longer as they were walked."""
        children: list[Any] = [{"": root}]
        found = []
        try:
            for parent, key, size, vacant, plain, sharded in self._hops:
                module = children[parent][key]
                state = module.__dict__
                own = state["_modules"]
                children.append(own)
                if len(state["_parameters"]) + len(state["_buffers"]) + len(own) != size:
                    return None
                for table, name in vacant:
                    if state[table][name] is not None:
                        return None
                for table, name in plain:
                    found.append(state[table][name])
                for slot in sharded:
                    found.append(slot.read(module))
        except (KeyError, AttributeError):
            return None
        return found
