"""Finds a module's tensors, under the names that they would have with no wrapper around them.

Wrappers are recognised by class, never by a child's name, and without importing their packages.
What is recorded is the path to each tensor, not the tensor or its module: whatever the user
replaces is found again, and is not kept alive.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sparsesync.bindings.models import sharding
from sparsesync.bindings.models.ancestry import ancestry, is_a
from sparsesync.bindings.models.sharding import Sharding
from sparsesync.control.errors import UsageError, listing

#: The child that each wrapper holds its model in.
_INNER = {
    "torch.OptimizedModule": "_orig_mod",
    "torch.DistributedDataParallel": "module",
    "torch.DataParallel": "module",
    "torch.ActivationWrapper": "_checkpoint_wrapped_module",
    "torch.FullyShardedDataParallel": "_fsdp_wrapped_module",
    "deepspeed.DeepSpeedEngine": "module",
    "peft.PeftModel": "base_model",
    "peft.PeftMixedModel": "base_model",
    "peft.BaseTuner": "model",
}
_ZERO3 = sharding.Zero3()

ModulePath = tuple[str, ...]


def module_at(root: nn.Module, path: ModulePath) -> Any:
    module: Any = root
    for key in path:
        module = module._modules[key]
    return module


@dataclass(frozen=True, slots=True)
class Registration:
    """Where one tensor is registered."""

    name: str
    path: ModulePath
    key: str
    is_parameter: bool
    sharding: Sharding | None = None
    #: The PEFT layers that wrap the tensor's module, outermost first.
    tuners: tuple[ModulePath, ...] = ()

    def read(self, module: Any) -> Any:
        if self.sharding is not None:
            return self.sharding.read(module, self.key)
        return (module._parameters if self.is_parameter else module._buffers)[self.key]


@dataclass
class Tree:
    """The result of one walk over a model."""

    slots: list[Registration] = field(default_factory=list)
    #: The tensors that each PEFT layer adds to the layer that it wraps.
    adapters: dict[ModulePath, list[Registration]] = field(default_factory=dict)
    #: Every module that was visited, wrappers too, each after its parent.
    paths: list[ModulePath] = field(default_factory=list)
    #: The modules that are not wrappers, by the prefix of their names, each after its parent.
    modules: dict[str, ModulePath] = field(default_factory=dict)
    #: The prefixes of the outermost transformers models.
    pretrained: list[str] = field(default_factory=list)
    fsdp1: list[ModulePath] = field(default_factory=list)
    fsdp2: list[ModulePath] = field(default_factory=list)
    #: Which copy was in use in each of PEFT's `modules_to_save`.
    choices: dict[ModulePath, ModulePath] = field(default_factory=dict)


def walk(root: nn.Module, merge: bool) -> Tree:
    walker = _Walker(merge)
    walker.visit(root, (), "", walker.tree.slots)
    if walker.problems:
        raise UsageError(listing("these modules cannot be synced", walker.problems))
    return walker.tree


def chosen_copy(wrapper: Any, merge: bool) -> ModulePath:
    """Of a `modules_to_save`. Merged weights are what the forward pass would use just now."""
    saved = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    if not saved or (merge and wrapper.disable_adapters):
        return ("original_module",)
    return "modules_to_save", saved[0]


class _Walker:
    def __init__(self, merge: bool) -> None:
        self.tree = Tree()
        self.problems: list[str] = []
        self._merge = merge
        #: By the `id` of a module, and then by key.
        self._sharded: dict[int, dict[str, Sharding]] = defaultdict(dict)

    def visit(
        self,
        module: Any,
        path: ModulePath,
        prefix: str,
        into: list[Registration],
        tuners: tuple[ModulePath, ...] = (),
    ) -> None:
        kinds = ancestry(type(module))  # type: ignore[arg-type]
        problem = _unsupported(module, kinds)
        if vars(module).get("_fsdp_use_orig_params") is False and not self.tree.fsdp1:
            problem = sharding.FLATTENED
        if problem:
            self.problems.append(f"{prefix[:-1] or 'the model'}: {problem}")
            return
        self.tree.paths.append(path)
        self._note_sharding(module, kinds, path)
        is_nested = prefix.startswith(tuple(self.tree.pretrained))
        if "transformers.PreTrainedModel" in kinds and not is_nested:
            self.tree.pretrained.append(prefix)

        if inner := self._inner(module, kinds, path):
            self.tree.paths += [path + inner[:depth] for depth in range(1, len(inner))]
            self.visit(module_at(module, inner), path + inner, prefix, into, tuners)
        elif "peft.BaseTunerLayer" in kinds:
            self.visit(module.base_layer, (*path, "base_layer"), prefix, into, (*tuners, path))
            # Stacked layers keep PEFT's own marker, or their factors would share names.
            own = self.tree.adapters[path] = []
            self._contents(
                module, path, prefix + "base_layer." * len(tuners), own, (), "base_layer"
            )
        else:
            if into is self.tree.slots:
                self.tree.modules[prefix] = path
            self._contents(module, path, prefix, into, tuners)

    def _inner(self, module: Any, kinds: frozenset[str], path: ModulePath) -> ModulePath:
        if "peft.ModulesToSaveWrapper" in kinds:
            self.tree.choices[path] = chosen_copy(module, self._merge)
            return self.tree.choices[path]
        return next(((key,) for kind, key in _INNER.items() if kind in kinds), ())

    def _contents(
        self,
        module: Any,
        path: ModulePath,
        prefix: str,
        into: list[Registration],
        tuners: tuple[ModulePath, ...],
        skip: str | None = None,
    ) -> None:
        # FSDP1 takes parameters out of their modules, and at times puts them back in another order.
        sharded = self._sharded.get(id(module), {})
        flattened = [key for key, record in sharded.items() if isinstance(record, sharding.Fsdp1)]
        into += [
            Registration(prefix + key, path, key, True, sharded[key], tuners) for key in flattened
        ]
        for key, tensor in module._parameters.items():
            is_wrapped_flat = key == "_flat_param" and path[-1:] == ("_fsdp_wrapped_module",)
            if tensor is not None and key not in flattened and not is_wrapped_flat:
                record = _ZERO3 if sharding.is_zero3(tensor) else sharded.get(key)
                into.append(Registration(prefix + key, path, key, True, record, tuners))
        for key, tensor in module._buffers.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                into.append(Registration(prefix + key, path, key, False))
        for key, child in module._modules.items():
            if child is not None and key != skip:
                self.visit(child, (*path, key), f"{prefix}{key}.", into)

    def _note_sharding(self, module: Any, kinds: frozenset[str], path: ModulePath) -> None:
        if "torch.FSDPModule" in kinds:
            self.tree.fsdp2.append(path)
            records = sharding.fsdp2_parameters(module)
        elif "torch.FullyShardedDataParallel" in kinds:
            self.tree.fsdp1.append(path)
            records = sharding.fsdp1_parameters(module)
        else:
            return
        for (owner, key), record in records:
            self._sharded[owner][key] = record


def _unsupported(module: Any, kinds: frozenset[str]) -> str | None:
    if "deepspeed.MoE" in kinds and module.ep_size > 1:
        return "DeepSpeed's expert parallelism gives other experts the same names on each rank"
    if "peft.TrainableTokensWrapper" in kinds:
        return "PEFT's trainable tokens are not supported; list the layer in modules_to_save"
    if "peft.PeftModel" in kinds and not is_a(module.base_model, "peft.BaseTuner"):
        # A compiled or checkpointed tuner is fine; a bare model means a learned prompt.
        config = module.active_peft_config
        if config.is_prompt_learning or config.is_adaption_prompt:
            return "a learned prompt cannot be expressed as weights of the base model"
    return None
