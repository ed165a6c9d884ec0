"""TRL: its GRPO trainers, as subclasses that send their weights through sparsesync.

TRL is imported only when a trainer is asked for.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sparsesync.bindings.frameworks import require

if TYPE_CHECKING:
    from sparsesync.bindings.trl.async_grpo import AsyncGRPOTrainer
    from sparsesync.bindings.trl.grpo import GRPOTrainer
    from sparsesync.bindings.trl.weight_sync import WeightSync

__all__ = ["AsyncGRPOTrainer", "GRPOTrainer", "WeightSync"]

#: TRL has no public hook for weight transfer, so the subclasses override private methods.
RELEASE = "1.20"

_MODULES = {"AsyncGRPOTrainer": "async_grpo", "GRPOTrainer": "grpo", "WeightSync": "weight_sync"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("trl", RELEASE)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
