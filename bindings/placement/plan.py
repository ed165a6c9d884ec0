"""Decides, from a recorded cold start, how each tensor of a serving model is kept up to date.

A tensor that is only copies of checkpoint boxes is *placed*: updates are scattered into it.
Any other is *computed*: its part of the recording is replayed when its inputs change, on placed
tensors where that is enough and otherwise on host *mirrors* of checkpoint boxes.
"""

from __future__ import annotations

import fnmatch
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from sparsesync.bindings.placement import paths
from sparsesync.bindings.placement.copies import Contents, TensorSpecs
from sparsesync.bindings.placement.geometry import Irregular, Pairing, StridedBox, boxes, hull
from sparsesync.bindings.placement.moves import is_idle_copy
from sparsesync.bindings.placement.paths import ObjectPath, spell
from sparsesync.bindings.placement.tape import Recipe, Slot, Tape, View, offset_bytes
from sparsesync.bindings.placement.trace import Untraceable, checkpoint_tensor, recording
from sparsesync.control.errors import MismatchError, listing

ColdStart = Callable[[Iterable[tuple[str, torch.Tensor]]], torch.nn.Module]
Arrangement = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


@dataclass(frozen=True, slots=True)
class PlacementPlan:
    #: Boxes of checkpoint tensors, by the live tensor that holds them. A box's start counts
    #: from that tensor's first element.
    placed: dict[ObjectPath, list[tuple[str, StridedBox]]]
    computed: dict[ObjectPath, Recipe]
    #: Recipes that end in a question of the loader's, and raise if its answer has changed.
    questions: list[Recipe]
    mirrored: dict[str, StridedBox]
    #: The live tensors that recipes read.
    borrowed: dict[Slot, ObjectPath]
    #: Shape, strides and dtype of every live tensor named above.
    arrangements: dict[ObjectPath, Arrangement]


def arrangement_of(tensor: torch.Tensor) -> Arrangement:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def make_plan(
    model: torch.nn.Module,
    cold_start: ColdStart,
    catalog: TensorSpecs,
    ties: Mapping[str, str],
    frozen: Sequence[str],
    rerun: Callable[[torch.nn.Module], None] | None,
) -> PlacementPlan:
    """Raises MismatchError, naming the tensors, if the result could differ from a cold start."""
    tape = Tape()
    twin = _record(tape, cold_start, catalog, ties)
    contents = Contents(tape)
    views = {p: tape.view(t) for p, t in paths.find(twin).items() if t.is_meta and t.numel()}
    live = {path: tensor for path in views if (tensor := paths.follow(model, path)) is not None}
    loaded = {p: view for p, view in views.items() if contents.depends_on_checkpoint(view.slot)}
    _refuse(
        *_unreachable(tape, contents, loaded, live),
        *_different(loaded, live),
        *_unloaded(model, tape, loaded, live, frozen),
    )
    outputs = _distinct({path: view for path, view in loaded.items() if path in live}, live)
    _refuse(*_shared(outputs, live))

    placed: dict[ObjectPath, list[tuple[str, StridedBox]]] = {}
    for path, view in outputs.items():
        try:
            copies = contents.seen_through(view, live[path].stride(), 0)
            placed[path] = [(c.name, b) for c in copies for b in _boxes(c.name, c.pairing, catalog)]
        except Irregular:
            continue
    for path in _repeating(placed):
        del placed[path]

    # A checkpoint element has one home. If a recipe needs it mirrored, the tensor that would
    # have held it is computed too, which may mirror more.
    kept = [p for p in live if p not in loaded and _is_frozen(spell(p), frozen)]
    while True:
        ready = {views[p].slot: p for p in (*placed, *kept) if _is_all_of(views[p], live[p])}
        computed = {
            path: tape.recipe(view, ready) for path, view in outputs.items() if path not in placed
        }
        questions = [tape.recipe(answer, ready) for answer in tape.answers]
        recipes = [*computed.values(), *questions]
        mirrored = _mirrors(recipes, catalog)
        displaced = [
            path
            for path, parts in placed.items()
            if any(name in mirrored and box.meets(mirrored[name]) for name, box in parts)
        ]
        if not displaced:
            break
        for path in displaced:
            del placed[path]
    _refuse(
        *(
            f"{spell(path)} is computed from values that are random or never set"
            for path, recipe in computed.items()
            if not recipe.defined
        )
    )
    _declare_ties(twin, tape, outputs, placed, catalog, {*mirrored, *ties})
    if rerun is not None:
        _refuse(*_disturbed(tape, twin, loaded, rerun))

    borrowed = {s: ready[s] for recipe in recipes for s in recipe.borrowed_slots}
    arrangements = {path: arrangement_of(live[path]) for path in (*outputs, *borrowed.values())}
    return PlacementPlan(placed, computed, questions, mirrored, borrowed, arrangements)


def _boxes(name: str, pairs: Pairing, catalog: TensorSpecs) -> list[StridedBox]:
    """The boxes of a checkpoint tensor whose bytes are the source of `pairs`."""
    shape, dtype = catalog[name]
    return boxes(pairs.in_elements(dtype.itemsize), shape)


def _refuse(*problems: str) -> None:
    if problems:
        raise MismatchError(listing("the engine's weights cannot be updated exactly", [*problems]))


def _record(
    tape: Tape, cold_start: ColdStart, catalog: TensorSpecs, ties: Mapping[str, str]
) -> torch.nn.Module:
    current: list[str] = []

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        # Aliases come first: an engine that ties them too then ends with the primary name.
        for name in sorted(catalog, key=lambda name: name not in ties):
            current[:] = [name]
            yield name, checkpoint_tensor(tape, name, *catalog[name])
        current.clear()

    try:
        with recording(tape):
            return cold_start(weights())
    except Untraceable as error:
        problems = [f"{name}: {error}" for name in sorted(error.names)] or [str(error)]
        raise MismatchError(listing("the engine's loader cannot be traced", problems)) from error
    except Exception as error:
        problem = ": ".join([*current, type(error).__name__, str(error)])
        raise MismatchError(listing("the engine's loader failed", [problem])) from error


def _unreachable(
    tape: Tape,
    contents: Contents,
    loaded: Mapping[ObjectPath, View],
    live: Mapping[ObjectPath, torch.Tensor],
) -> Iterator[str]:
    """Checkpoint data that outlives the cold start must be somewhere that updates can reach."""
    reached = {view.slot for path, view in loaded.items() if path in live}
    known = {view.slot: path for path, view in loaded.items()}
    others = [s for s in tape.slots.values() if s not in reached and s.is_alive]
    if any(contents.depends_on_checkpoint(slot) for slot in others):
        gc.collect()
    for slot in others:
        if contents.depends_on_checkpoint(slot) and slot.is_alive:
            recipe = tape.recipe(View(slot, torch.uint8, (slot.nbytes,), (1,), 0))
            where = f"in {spell(known[slot])}" if slot in known else "outside the model"
            names = ", ".join(sorted(recipe.names))
            yield f"{names}: a cold start keeps it {where}, which the serving model does not have"


def _different(
    loaded: Mapping[ObjectPath, View], live: Mapping[ObjectPath, torch.Tensor]
) -> Iterator[str]:
    for path, view in loaded.items():
        tensor = live.get(path)
        if tensor is None:
            continue
        if (tuple(tensor.shape), tensor.dtype) != (view.shape, view.dtype):
            yield (
                f"{spell(path)} is {tensor.dtype} {tuple(tensor.shape)}, "
                f"but a cold start makes it {view.dtype} {view.shape}"
            )
        elif tensor.is_meta or tensor.untyped_storage().nbytes() == 0:
            yield f"{spell(path)} has no memory in the serving model"


def _unloaded(
    model: torch.nn.Module,
    tape: Tape,
    loaded: Mapping[ObjectPath, View],
    live: Mapping[ObjectPath, torch.Tensor],
    frozen: Sequence[str],
) -> Iterator[str]:
    views = {id(live[path]): view for path, view in loaded.items() if path in live}
    parameters = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.numel():
            parameters[id(parameter)].append(name)
    for identity, names in parameters.items():
        if any(_is_frozen(name, frozen) for name in names):
            continue
        view = views.get(identity)
        if view is None or not tape.is_set(view, len(tape.operations)):
            part = "" if view is None else "part of "
            yield f"nothing that the publisher has loads {part}{names[0]} (see frozen=)"


def _is_frozen(name: str, frozen: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in frozen)


def _is_all_of(view: View, tensor: torch.Tensor) -> bool:
    """Whether the memory of `tensor` can stand in for the whole slot behind `view`."""
    same = arrangement_of(tensor) == (view.shape, view.strides, view.dtype)
    return same and view.offset == 0 and view.nbytes == view.slot.nbytes


def _distinct(
    loaded: Mapping[ObjectPath, View], live: Mapping[ObjectPath, torch.Tensor]
) -> dict[ObjectPath, View]:
    """Leaves out tensors that are a view of another one, in both models alike."""
    owners: dict[Slot, list[ObjectPath]] = defaultdict(list)

    def is_inside(path: ObjectPath, owner: ObjectPath) -> bool:
        view, tensor = loaded[path], live[path]
        distance = tensor.data_ptr() - live[owner].data_ptr()
        if view == loaded[owner]:
            return distance == 0 and tensor.stride() == live[owner].stride()
        alike = distance == view.offset * view.dtype.itemsize and tensor.stride() == view.strides
        return alike and _is_all_of(loaded[owner], live[owner])

    for path in sorted(loaded, key=lambda path: -loaded[path].nbytes):
        if not any(is_inside(path, owner) for owner in owners[loaded[path].slot]):
            owners[loaded[path].slot].append(path)
    return {path: view for path, view in loaded.items() if path in owners[view.slot]}


def _shared(
    outputs: Mapping[ObjectPath, View], live: Mapping[ObjectPath, torch.Tensor]
) -> Iterator[str]:
    """Tensors that a cold start keeps apart must not overlap in the serving model."""
    spans = defaultdict(list)
    for path in outputs:
        tensor = live[path]
        last = sum(
            (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        end = offset_bytes(tensor) + (last + 1) * tensor.element_size()
        spans[tensor.untyped_storage()._cdata].append((offset_bytes(tensor), end, path))
    for neighbours in spans.values():
        neighbours.sort(key=lambda span: span[:2])
        for (_, end, first), (start, _, second) in itertools.pairwise(neighbours):
            if start < end and outputs[first].slot is not outputs[second].slot:
                yield f"{spell(first)} and {spell(second)} share memory, unlike in a cold start"


def _repeating(placed: Mapping[ObjectPath, list[tuple[str, StridedBox]]]) -> set[ObjectPath]:
    """Tensors that hold checkpoint elements which already have a home."""
    homes = defaultdict(list)
    for rank, (path, parts) in enumerate(placed.items()):
        for name, box in parts:
            homes[name].append((box, rank, path))
    found = set()
    for claims in homes.values():
        claims.sort(key=lambda claim: claim[0].offset)
        for i, (box, rank, path) in enumerate(claims):
            for j in range(i + 1, len(claims)):
                other, other_rank, other_path = claims[j]
                if box.shape and other.offset[0] >= box.offset[0] + box.shape[0]:
                    break
                if box.meets(other):
                    found.add(path if rank > other_rank else other_path)
    return found


def _mirrors(recipes: Iterable[Recipe], catalog: TensorSpecs) -> dict[str, StridedBox]:
    """Only the part of a checkpoint tensor that this rank reads is mirrored."""
    read: dict[str, list[StridedBox]] = defaultdict(list)
    for recipe in recipes:
        for view in recipe.inputs:
            name = view.slot.name
            assert name is not None
            try:
                read[name] += _boxes(name, view.itself(), catalog)
            except Irregular:
                shape, _ = catalog[name]
                read[name].append(StridedBox((0,) * len(shape), shape, shape, (), 0))
    return {name: hull(parts) for name, parts in read.items()}


def _declare_ties(
    twin: torch.nn.Module,
    tape: Tape,
    outputs: Mapping[ObjectPath, View],
    placed: dict[ObjectPath, list[tuple[str, StridedBox]]],
    catalog: TensorSpecs,
    settled: set[str],
) -> None:
    """A loader skips a tied head. Declaring the tie lets a head that diverges be noticed."""
    used = settled | {name for parts in placed.values() for name, _ in parts}
    holders = {view: path for path, view in outputs.items() if path in placed}
    for name, parameter in twin.named_parameters(remove_duplicate=False):
        path = holders.get(tape.view(parameter))
        if path is not None and name in catalog and name not in used:
            sources = {source for source, _ in placed[path]}
            if len(sources) == 1 and catalog[sources.pop()] == catalog[name]:
                placed[path] += [(name, box) for _, box in placed[path]]


def _disturbed(
    tape: Tape,
    twin: torch.nn.Module,
    loaded: Mapping[ObjectPath, View],
    rerun: Callable[[torch.nn.Module], None],
) -> Iterator[str]:
    """Tensors that `rerun` would make from their own, already processed, values."""
    start = len(tape.operations)
    try:
        with recording(tape):
            rerun(twin)
    except Exception as error:
        yield f"post-processing cannot run twice: {type(error).__name__}: {error}"
        return
    origins: dict[Slot, set[Slot]] = {}
    for operation in tape.operations[start:]:
        if not is_idle_copy(operation):
            used = {s for view in operation.reads for s in (view.slot, *origins.get(view.slot, ()))}
            for view in operation.writes:
                origins.setdefault(view.slot, set()).update(used)
    for path, before in loaded.items():
        tensor = paths.follow(twin, path)
        after = None if tensor is None else tape.view(tensor)
        # A derived tensor may be made anew, as long as its own old values play no part.
        if (
            after is None
            or (after.shape, after.dtype) != (before.shape, before.dtype)
            or (after.slot is before.slot and after != before)
            or before.slot in origins.get(after.slot, ())
        ):
            yield f"{spell(path)} is changed again each time that post-processing runs"
