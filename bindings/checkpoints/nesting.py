"""Which of the tensors in a training checkpoint are the model.

Tensors are grouped by the keys that they lie under, and training state is set aside by its usual
names. The model is the group under a usual key such as "state_dict", the top if its names are
dotted as a module's are, or the only group. Otherwise it takes `--key`: nothing is guessed.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from sparsesync.control.errors import FormatError, UsageError, printable

logger = logging.getLogger("sparsesync")

#: The keys that lead to a value. A number is a place in a list.
KeyPath = tuple[str | int, ...]

#: Keys under which training scripts and frameworks nest the weights, in order of preference.
NESTS = ("state_dict", "model_state_dict", "model", "module", "weights", "net")
#: Of keys and of files.
TRAINING_STATE = re.compile(
    r"(?<![a-z])(optim(?!i[sz]ed)|scheduler|scaler|rng|random_state|training_args|train_state"
    r"|dataloader|callbacks|loops|param_groups)",
    re.IGNORECASE,
)
MAX_DEPTH = 8
MAX_NAMED = 6


def leaves(value: object) -> dict[KeyPath, torch.Tensor]:
    """Every tensor in nested dicts and lists, but for those in an optimizer's state."""
    found: dict[KeyPath, torch.Tensor] = {}
    seen: set[int] = set()

    def walk(value: object, keys: KeyPath) -> None:
        if isinstance(value, torch.Tensor):
            found[keys] = value
        elif len(keys) < MAX_DEPTH and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Mapping) and "param_groups" not in value:
                # A dict that lies under two keys is met once, so the usual key goes first.
                for key in sorted(value, key=lambda key: not _is_nest(key, value[key])):
                    walk(value[key], (*keys, key if isinstance(key, str | int) else 0))
            elif isinstance(value, list | tuple):
                for place, item in enumerate(value):
                    walk(item, (*keys, place))

    walk(value, ())
    return found


def choose(
    path: Path, tensors: Mapping[KeyPath, torch.Tensor], key: str | None
) -> tuple[tuple[str, ...], dict[str, torch.Tensor]]:
    """The keys that the model lies under, and its tensors. `key` is the user's choice."""
    groups: dict[KeyPath, dict[str | int, torch.Tensor]] = {}
    for keys, tensor in tensors.items():
        if keys:
            groups.setdefault(keys[:-1], {})[keys[-1]] = tensor
    if named := [keys for keys in groups if spelled(keys) == key]:
        nest = named[0]
    elif key is None or list(groups) == [()]:
        nest = _likeliest(path, groups)
    else:
        raise UsageError(f"{path} has no tensors under {key}, only under {_listed(list(groups))}")
    if not all(isinstance(name, str) for name in (*nest, *groups[nest])):
        raise FormatError(f"{path} has no state dict: its tensors lie in a list, or have no names")
    return tuple(map(str, nest)), {str(name): tensor for name, tensor in groups[nest].items()}


def spelled(keys: KeyPath) -> str:
    return "/".join(map(str, keys)) or "/"


def _likeliest(path: Path, groups: Mapping[KeyPath, Mapping[str | int, torch.Tensor]]) -> KeyPath:
    found = [keys for keys, own in groups.items() if not _is_training_state(keys, own)]
    # A loss or a count of steps is no rival to a state dict.
    found = [keys for keys in found if any(t.ndim for t in groups[keys].values())] or found
    if not found:
        raise FormatError(f"{path} has no state dict: it holds no tensors, or only training state")
    if usual := [keys for keys in found if keys and all(key in NESTS for key in keys)]:
        nest = min(usual, key=lambda keys: [*map(NESTS.index, keys), len(NESTS)])
    elif () in found and any("." in str(name) for name in groups[()]):
        nest = ()
    elif len(found) == 1:
        nest = found[0]
    else:
        raise UsageError(f"{path} has tensors under {_listed(found)}: name the model with --key")
    if others := [keys for keys in found if keys != nest]:
        text = f"{path}: the model is taken from {spelled(nest)}, leaving out {_listed(others)}"
        logger.warning("%s; --key takes another", printable(text))
    return nest


def _is_nest(key: object, value: object) -> bool:
    return key in NESTS and isinstance(value, Mapping)


def _is_training_state(keys: KeyPath, tensors: Mapping[str | int, torch.Tensor]) -> bool:
    if TRAINING_STATE.search(spelled(keys)):
        return True
    names = [str(name) for name, tensor in tensors.items() if tensor.ndim]
    return bool(names) and all("." not in name and TRAINING_STATE.search(name) for name in names)


def _listed(groups: list[KeyPath]) -> str:
    names = [spelled(keys) if keys else "/ (its top)" for keys in groups[:MAX_NAMED]]
    return ", ".join(names) + (", ..." if groups[MAX_NAMED:] else "")
