"""Finds the tensors that a model holds, and the same ones in another instance of it."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

#: Keys that lead from a model to one of its tensors.
ObjectPath = tuple[Any, ...]

#: How far to look beyond a module, through helpers like a quantisation method and its kernel.
_DEPTH = 6
_TABLES = ("_parameters", "_buffers", "_modules")


def find(model: torch.nn.Module) -> dict[ObjectPath, torch.Tensor]:
    """Parameters, buffers, plain attributes, and what containers and closures hold."""
    found: dict[ObjectPath, torch.Tensor] = {}
    # Submodules go first, so that each is found under the name that torch gives it.
    queue: deque[tuple[ObjectPath, Any, int]] = deque(
        (tuple(name.split(".")) if name else (), module, 0)
        for name, module in model.named_modules()
    )
    seen = {id(module) for _, module, _ in queue}
    while queue:
        path, holder, depth = queue.popleft()
        for key, value in _contents(holder):
            if isinstance(value, torch.Tensor):
                found[(*path, key)] = value
            is_plain = isinstance(value, str | int | float | None)
            if depth < _DEPTH and not is_plain and id(value) not in seen:
                seen.add(id(value))
                queue.append(((*path, key), value, depth + 1))
    return found


def follow(model: torch.nn.Module, path: ObjectPath) -> torch.Tensor | None:
    """The tensor that `model` has at `path` right now."""
    holder: Any = model
    for key in path:
        if isinstance(holder, torch.nn.Module):
            holder = getattr(holder, key, None)
        else:
            holder = dict(_contents(holder)).get(key)
    return holder if isinstance(holder, torch.Tensor) else None


def spell(path: ObjectPath) -> str:
    return ".".join(map(str, path))


def _contents(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, torch.nn.Module):
        for table in _TABLES:
            yield from getattr(holder, table).items()
        yield from ((key, value) for key, value in vars(holder).items() if key not in _TABLES)
    elif isinstance(holder, dict):
        yield from list(holder.items())
    elif isinstance(holder, list | tuple):
        yield from enumerate(holder)
    elif isinstance(holder, functools.partial):
        yield from (("func", holder.func), ("args", holder.args), ("keywords", holder.keywords))
    elif isinstance(holder, types.FunctionType):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
    elif not isinstance(holder, type | types.ModuleType | types.MethodType):
        yield from list(getattr(holder, "__dict__", {}).items())
