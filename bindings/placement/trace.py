"""Runs an engine's code on tensors that have no memory, and puts what it does on a tape.

Every tensor made while recording is on the meta device, though it tells Python code that it is
where it was asked to be. Values that do not depend on the checkpoint, like an expert map, are
worked out from the tape when the code asks for them. Real tensors are only ever read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from sparsesync.bindings.placement.tape import (
    Operation,
    Question,
    Slot,
    Tape,
    View,
    shapes_in,
    strided,
    tensors_in,
)

aten = torch.ops.aten
META, HOST = torch.device("meta"), torch.device("cpu")

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ALLOCATES = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
#: These take only the layout of their first argument. Each gives the value that it fills in.
_FILLS_LIKE: dict[Any, Callable[[Any], Any]] = {
    aten.zeros_like: lambda args: 0,
    aten.new_zeros: lambda args: 0,
    aten.ones_like: lambda args: 1,
    aten.new_ones: lambda args: 1,
    aten.full_like: lambda args: args[1],
    aten.new_full: lambda args: args[2],
}
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_}
_DISGUISED = {"device", "is_meta", "is_cpu", "is_cuda", "to", "cpu", "cuda"}
_DISGUISED |= {"tolist", "numpy", "data_ptr", "__getitem__", "__setitem__"}


class Untraceable(Exception):
    """The code did something that a tape cannot hold, to the checkpoint tensors in `names`."""

    def __init__(self, reason: str, names: set[str]) -> None:
        super().__init__(reason)
        self.names = names


@contextmanager
def recording(tape: Tape) -> Iterator[None]:
    """Affects the calling thread only."""
    with torch.inference_mode(False), torch.no_grad(), _TracedAttributes(tape), _TapeRecorder(tape):
        yield


def checkpoint_tensor(
    tape: Tape, name: str, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    with _unrecorded():
        tensor = torch.empty(shape, dtype=dtype, device=META)
        tape.view(tensor, HOST).slot.name = name
    tape.checkpoint[name] = shape, dtype
    return tensor


@contextmanager
def _unrecorded() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _values(tape: Tape, tree: Any, why: str) -> Any:
    """`tree` with real tensors, which only those that ignore the checkpoint can be."""
    recipes = {id(t): tape.recipe(tape.view(t)) for t in tensors_in(tree) if t.is_meta}
    if names := {name for recipe in recipes.values() for name in recipe.names}:
        raise Untraceable(why, names)
    if not all(recipe.defined for recipe in recipes.values()):
        raise Untraceable(f"{why}, on values that are random or unset", set())
    return tree_map_only(torch.Tensor, lambda t: recipes[id(t)].run() if t.is_meta else t, tree)


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


class _TapeRecorder(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if _is_composite(func):
                # Autograd takes these apart, but inference mode skips autograd. Whole, `to` and
                # `contiguous` claim to be views even when they copy.
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if func is aten._foreach_copy_.default:
                for target, source in zip(args[0], args[1], strict=True):
                    self._record(aten.copy_.default, (target, source), {})
                return None
            return self._record(func, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tape = self._tape
        if func is aten.lift_fresh.default:  # What torch.tensor(...) ends with.
            return self._adopt(args[0])
        changed = _changed_arguments(func, args, kwargs)
        if any(not tensor.is_meta for tensor in changed):
            raise Untraceable(f"{func} writes to a tensor outside the model", self._names(args))
        if func.namespace in ("c10d", "_c10d_functional"):
            raise Untraceable(f"{func} needs other ranks", self._names(args))
        # An extension's claim to return a view is not trusted: DeepGEMM's holds on some GPUs only.
        if func.namespace == "aten" and (func.is_view or torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)

        given = tensors_in((args, kwargs))
        devices = [tape.view(tensor).slot.device for tensor in given]
        device = kwargs.get("device")
        if device is None or device == META:
            device = next((d for d in devices if d not in (HOST, META)), HOST)
        elif device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())

        try:
            returned = self._shapes(func, args, kwargs)
        except Exception as error:
            if func.namespace == "aten" and changed:
                raise  # The engine's own mistake, such as a copy between unequal shapes.
            if changed and not func._schema.returns:
                returned = None  # A custom kernel with an output argument needs no shape function.
            elif not changed and _makes_only_tensors(func) and self._names((args, kwargs)):
                returned = self._probe(func, args, kwargs)
            elif _is_question(func, args) and self._names((args, kwargs)):
                returned = self._ask(func, args, kwargs)
            else:
                return self._evaluate(func, args, kwargs, changed, error)

        results = tuple(
            None if tape.slot(tensor) else tape.view(tensor, device)
            for tensor in tensors_in(returned)
        )
        kind = func.overloadpacket
        if kind in _FILLS_LIKE:
            func, args, kwargs = aten.fill_.Scalar, (returned, _FILLS_LIKE[kind](args)), {}
            kind, given, changed, results = aten.fill_, [returned], [returned], ()
        if kind in _ALLOCATES:
            return returned
        if not (changed or any(results)):
            is_opaque = func.namespace != "aten" and not (func.is_view and tensors_in(returned))
            if is_opaque and (names := self._names((args, kwargs))):
                raise Untraceable(f"{func} does not declare what it writes", names)
            return returned

        # An argument that was only allocated is room for a result, not an input.
        unread = [t for t in changed if kind in _OVERWRITES or self._is_blank(t, func, args)]
        reads = list(given)
        for tensor in unread:
            del reads[next(i for i, t in enumerate(reads) if t is tensor)]
        if "device" in kwargs:
            kwargs = {**kwargs, "device": device}
        tape.append(
            Operation(
                func,
                tree_map_only(torch.Tensor, tape.view, (args, kwargs)),
                tuple(map(tape.view, reads)),
                tuple(map(tape.view, changed)),
                results,
                random=torch.Tag.nondeterministic_seeded in func.tags,
            )
        )
        return returned

    def _shapes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace != "aten" and not _has_shape_function(func):
            raise NotImplementedError("it has no shape function")
        args, kwargs = tree_map_only(torch.Tensor, _hollow, (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            kwargs = {k: v for k, v in kwargs.items() if k != "pin_memory"} | {"device": META}
        return func(*args, **kwargs)

    def _probe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The results of a custom kernel with no shape function, from one run with zero weights."""
        memory: dict[Slot, torch.UntypedStorage] = {}
        #: The traced tensors that stand for real memory, by its identity.
        traced: dict[int, torch.Tensor] = {}

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_meta:
                return tensor
            view = self._tape.view(tensor)
            recipe = self._tape.recipe(view)
            if recipe.defined and not recipe.names:
                stand_in = recipe.run()
            else:
                if view.slot not in memory:
                    memory[view.slot] = view.slot.zeros()
                stand_in = view.over(memory[view.slot])
            traced[stand_in.untyped_storage()._cdata] = tensor
            return stand_in

        def hollow(result: torch.Tensor) -> torch.Tensor:
            viewed = traced.get(result.untyped_storage()._cdata)
            if viewed is None:
                return _hollow(result)
            where = int(result.storage_offset()), tuple(result.shape), result.stride()
            return strided(viewed.untyped_storage(), result.dtype, *where)

        real_args, real_kwargs = tree_map_only(torch.Tensor, real, (args, kwargs))
        try:
            return tree_map_only(torch.Tensor, hollow, func(*real_args, **real_kwargs))
        except Exception as error:
            reason = f"{func} has no shape function, and fails on zeros: {error}"
            raise Untraceable(reason, self._names((args, kwargs))) from error

    def _ask(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answer as for a checkpoint of ones, and leave the question to be asked of real ones.

        Loaders ask to be sure that all is as usual: that scales agree, or that none is negative.
        """
        tape = self._tape

        def ones(name: str) -> torch.Tensor:
            shape, dtype = tape.checkpoint[name]
            return torch.ones(shape, dtype=dtype, device=HOST)

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            return tape.recipe(tape.view(tensor)).run(ones) if tensor.is_meta else tensor

        real_args, real_kwargs = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
        returned = func(*real_args, **real_kwargs)
        answer = tape.view(torch.empty((), dtype=torch.uint8, device=META), HOST)
        arguments = tree_map_only(torch.Tensor, tape.view, (args, kwargs))
        reads = tuple(map(tape.view, tensors_in((args, kwargs))))
        tape.append(Operation(Question(func, shapes_in(returned)), arguments, reads, (), (answer,)))
        tape.answers.append(answer)
        return tree_map_only(torch.Tensor, _hollow, returned)

    def _evaluate(
        self, func: Any, args: Any, kwargs: Any, changed: list[torch.Tensor], error: Exception
    ) -> Any:
        """For an operation like item() or nonzero(), whose result needs values."""
        why = f"{func} cannot run without values"
        if changed:
            raise Untraceable(why, self._names(args)) from error
        args, kwargs = _values(self._tape, (args, kwargs), why)
        return tree_map_only(torch.Tensor, self._adopt, func(*args, **kwargs))

    def _adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """A traced tensor that starts with the values of a new, real one."""
        if tensor.is_meta:
            return tensor
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        traced = _hollow(tensor)
        self._tape.view(traced, tensor.device).slot.constant = tensor.untyped_storage()
        return traced

    def _is_blank(self, tensor: torch.Tensor, func: Any, args: Any) -> bool:
        slot = self._tape.view(tensor).slot
        in_place = func.namespace == "aten" and func._schema.name.endswith("_")
        needs_old_values = in_place and not _scatters_over_all(func, args)
        return not (needs_old_values or slot.writers or slot.name or slot.constant is not None)

    def _names(self, tree: Any) -> set[str]:
        views = map(self._tape.view, tensors_in(tree))
        return {name for view in views for name in self._tape.recipe(view).names}


@functools.cache
def _is_composite(func: Any) -> bool:
    """Whether it is one of torch's operations that consist of others."""
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return bool(has_kernel(_COMPOSITE) and not has_kernel("CPU"))


def _makes_only_tensors(func: Any) -> bool:
    """Whether it is a custom kernel that returns tensors, and no number that could be a handle."""
    kinds = {str(result.type) for result in func._schema.returns}
    return func.namespace != "aten" and bool(kinds) and kinds <= {"Tensor", "List[Tensor]"}


def _is_question(func: Any, args: Any) -> bool:
    """Whether all that Python learns from it is a yes or no, or how many values differ."""
    if func is aten._local_scalar_dense.default:
        return bool(args[0].dtype == torch.bool)
    return func.overloadpacket in (aten.equal, aten.allclose, aten._unique2)


def _scatters_over_all(func: Any, args: Any) -> bool:
    """Whether an indexed assignment has a value for each element, as when inverting an order."""
    if func is aten.index_put_.default and not any(args[3:]):
        return bool(args[2].numel() == args[0].numel())
    return func is aten.index_copy_.default and args[3].numel() == args[0].numel()


def _has_shape_function(func: Any) -> bool:
    # A catch-all kernel of an extension would take a meta tensor's null pointer for real.
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "Meta"))


def _changed_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [
        tensor
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for tensor in tensors_in(
            args[position] if position < len(args) else kwargs.get(argument.name)
        )
    ]


class _TracedAttributes(TorchFunctionMode):
    """Answers for a traced tensor what the real one would, so that the code takes the same path."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        view = self._traced(args[0]) if name in _DISGUISED and args else None
        if view is None:
            return func(*args, **kwargs)
        tensor, device = args[0], view.slot.device

        if name == "device":
            return device
        if name in ("is_meta", "is_cpu", "is_cuda"):
            return name == f"is_{device.type}"
        if name in ("tolist", "numpy"):
            with _unrecorded():
                return func(_values(self._tape, tensor, f"{name}() reads its values"), **kwargs)
        if name == "data_ptr":
            # Code that takes an address is about to read or write behind the tape's back.
            raise Untraceable("its address is taken", self._tape.recipe(view).names)
        if name in ("__getitem__", "__setitem__"):
            return func(tensor, *_literals(view, *args[1:]))
        if name == device.type and len(args) == 1 and not kwargs:
            return tensor
        if name == "to" and "copy" not in kwargs:
            target, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
            if target is not None and target in (device, torch.device(device.type)):
                options = {} if layout is None else {"memory_format": layout}
                return tensor.to(dtype or tensor.dtype, **options)  # Not a move, so no copy.
        return func(*args, **kwargs)

    def _traced(self, tensor: Any) -> View | None:
        with torch._C.DisableTorchFunction():
            is_traced = isinstance(tensor, torch.Tensor) and tensor.is_meta
            return self._tape.view(tensor) if is_traced and self._tape.slot(tensor) else None


def _literals(view: View, index: Any, *value: Any) -> list[Any]:
    """Indexing turns lists and numbers into tensors on the meta device, losing their values."""

    def spelled(part: Any) -> Any:
        is_numbers = isinstance(part, list) and part and all(isinstance(i, int) for i in part)
        return torch.tensor(part, device=HOST) if is_numbers else part

    index = tuple(map(spelled, index)) if isinstance(index, tuple) else spelled(index)
    return [index] + [
        v if isinstance(v, torch.Tensor) else torch.tensor(v, dtype=view.dtype, device=HOST)
        for v in value
    ]
