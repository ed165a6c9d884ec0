"""Presents a module or a mapping to the engine as named boxes of live storage."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from sparsesync.bindings.models.checks import check
from sparsesync.bindings.models.megatron import MegatronSource, is_megatron
from sparsesync.bindings.models.pairs import Exporter, PairSource
from sparsesync.bindings.models.sources import MappingSource, ModuleSource, Stored, TensorSource
from sparsesync.bindings.models.windows import (
    Fragment,
    Index,
    Logical,
    Step,
    follow,
    local_of,
    stored,
)
from sparsesync.control.errors import UsageError, listing
from sparsesync.engine.memory.weights import Shard, Weights

Model = nn.Module | Sequence[nn.Module] | Mapping[str, Any] | Exporter | Weights
Dtypes = torch.dtype | Mapping[str, torch.dtype] | None
#: A pattern whose groups are its stars, and the steps for the tensors that it matches.
Rule = tuple[re.Pattern[str], tuple[Step, ...]]


def weights_of(model: Model, dtype: Dtypes = None) -> Weights:
    """The weights of a module, or of a mapping of names to tensors, served as `dtype`."""
    if isinstance(model, Weights) and dtype is None:
        return model
    if isinstance(model, Weights) and not isinstance(model, Described):
        raise UsageError("these weights set their own dtypes; with fp8(), pass dtype= to that")
    return described(model).serving(dtype)


def described(model: Model) -> Described:
    if isinstance(model, Described):
        return model
    if is_megatron(model):
        return Described(MegatronSource(model))
    if isinstance(model, nn.Module):
        return Described(ModuleSource(model))
    if isinstance(model, Mapping):
        return Described(MappingSource(model))
    if isinstance(model, Iterator):
        raise UsageError("an iterator can be read only once; pass the function that makes it")
    if callable(model):
        return Described(PairSource(model))
    raise UsageError(
        "expected an nn.Module, a mapping of names to tensors or a function that gives such "
        f"pairs, not {type(model).__name__}"
    )


@dataclass(frozen=True, slots=True)
class ShardEntry:
    """A shard that holds no tensor, so that keeping it keeps no storage alive."""

    name: str
    shape: Index
    fragment: Fragment
    dtype: torch.dtype
    source: Stored


class _Latest:
    """The last computed tensor, kept while its boxes are read: a packed one has hundreds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source: Stored | None = None
        self._values: torch.Tensor | None = None
        self._unread = 0

    def read(self, entry: ShardEntry, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        with self._lock:
            if self._source is not entry.source or self._values is None:
                self.clear()
                self._source, self._values = entry.source, make()
                self._unread = self._values.numel()
            box = entry.fragment.view(self._values)
            self._unread -= box.numel()
            if self._unread <= 0:
                self.clear()
            return box

    def clear(self) -> None:
        self._source = self._values = None


@dataclass(frozen=True, eq=False)
class Described(Weights):
    """A source's tensors, after their layouts and in their serving dtypes."""

    source: TensorSource
    rules: tuple[Rule, ...] = ()
    casts: tuple[tuple[re.Pattern[str], torch.dtype], ...] = ()
    #: Name also the tensors that lie wholly in other ranks' shards, such as their experts.
    declares_all: bool = False
    _latest: _Latest = field(default_factory=_Latest, init=False, repr=False)

    def serving(self, dtype: Dtypes) -> Self:
        if dtype is None:
            return self
        casts = dtype if isinstance(dtype, Mapping) else {"*": dtype}
        compiled = []
        for pattern, wanted in casts.items():
            if not isinstance(wanted, torch.dtype) or not wanted.is_floating_point:
                raise UsageError(f"dtype= takes floating-point torch dtypes, not {wanted!r}")
            compiled.append((glob(pattern), wanted))
        return replace(self, casts=tuple(compiled))

    def roots(self) -> Sequence[torch.Tensor]:
        return self.source.roots()

    def shards(self) -> Sequence[Shard]:
        return [self.shard(entry) for entry in self.entries()]

    def whole_tensors(self) -> Mapping[str, torch.Tensor] | None:
        tensors = None if self.rules or self.casts else self.source.whole_tensors()
        if tensors is None or "_flat_param" in "".join(tensors):
            return None
        try:
            # Only a tensor's attributes can hide a fault that the engine would not see by itself.
            for name in itertools.compress(tensors, map(vars, tensors.values())):
                check(name, tensors[name])
        except ValueError:
            return None
        return tensors

    def prepare(self) -> None:
        self._latest.clear()
        self.source.prepare()

    @property
    def takes_turns(self) -> bool:
        return isinstance(self.source, PairSource)

    def turns(self) -> Generator[int, None, None]:
        assert isinstance(self.source, PairSource)
        return self.source.turns()

    def written(self, names: Callable[[], Collection[str]]) -> None:
        self.source.written()

    def named_like(self, shapes: Mapping[str, Index]) -> Weights:
        def misfits(weights: Described) -> float:
            try:
                ours = {entry.name: entry.shape for entry in weights.entries()}
            except UsageError:
                return math.inf
            return len(ours.items() ^ shapes.items())

        if not (others := self.source.renamed(list(shapes))):
            return self
        # Ranks choose with no collective, so each must judge by, and account for, all the names.
        forms = [replace(self, source=one, declares_all=True) for one in (self.source, *others)]
        if misfits(forms[0]) == 0:
            return self
        best = min(forms, key=misfits)
        return self if best is forms[0] else best

    def shard(self, entry: ShardEntry) -> Shard:
        if entry.source.turn is not None:
            return computed(entry, lambda: self._in_turn(entry))
        if entry.source.values is not None:
            return computed(entry, lambda: self.read(entry))
        view = entry.fragment.view(local_of(entry.source.get()).detach())
        return Shard(entry.name, view, entry.shape, entry.fragment.offset, entry.dtype)

    def read(self, entry: ShardEntry) -> torch.Tensor:
        """The values of a box as they are now, in the serving dtype."""
        if entry.source.turn is not None and 0 not in entry.fragment.size:
            return self._in_turn(entry).to(entry.dtype)
        if entry.source.values is not None and 0 not in entry.fragment.size:
            return self._latest.read(entry, entry.source.values).to(entry.dtype)
        return entry.fragment.view(local_of(entry.source.get()).detach()).to(entry.dtype)

    def _in_turn(self, entry: ShardEntry) -> torch.Tensor:
        assert entry.source.values
        return entry.fragment.view(entry.source.values())

    def entries(self) -> list[ShardEntry]:
        by_name: dict[str, list[ShardEntry]] = {}
        entries: list[ShardEntry] = []
        problems: list[str] = []
        for source in self.source.stored():
            tensor = source.get()
            try:
                check(source.name, tensor)
                whole = stored(source.name, tensor)
            except ValueError as error:
                if not self._is_left_out(source):
                    problems.append(f"{source.name}: {error}")
                continue
            logicals = self._laid_out(whole, source.steps)
            if self.declares_all and source.steps:
                logicals += self._elsewhere(whole, source.steps, {one.name for one in logicals})
            for logical in logicals:
                dtype = self._dtype(logical.name, tensor.dtype, source.is_parameter)
                fragments = logical.fragments or _nothing(len(logical.shape))
                new = [
                    ShardEntry(logical.name, logical.shape, fragment, dtype, source)
                    for fragment in fragments
                ]
                earlier = by_name.setdefault(logical.name, [])
                if clash := next((old for old in earlier for e in new if _collide(old, e)), None):
                    problems.append(
                        f"{logical.name}: both {clash.source.name} and {source.name} get this name"
                    )
                earlier += new
                entries += new
        if problems:
            raise UsageError(listing("these tensors cannot be synced", problems))
        return entries

    def _elsewhere(self, held: Logical, steps: tuple[Step, ...], here: set[str]) -> list[Logical]:
        """The other tensors that the whole of a sharded one would give, with no fragments."""
        everything = self._laid_out(
            stored(held.name, torch.empty(held.shape, device="meta")), steps
        )
        return [replace(one, fragments=()) for one in everything if one.name not in here]

    def _is_left_out(self, source: Stored) -> bool:
        """By its name alone, since it may have no shape."""
        try:
            return not self._laid_out(Logical(source.name, (), ()), ())
        except UsageError:
            return False

    def _laid_out(self, whole: Logical, steps: tuple[Step, ...]) -> list[Logical]:
        tensors = follow(whole, steps) if steps else [whole]
        for pattern, rule in self.rules:
            matches = [(tensor, pattern.fullmatch(tensor.name)) for tensor in tensors]
            tensors = [
                new
                for tensor, match in matches
                for new in (follow(tensor, rule, match.groups()) if match else [tensor])
            ]
        return tensors

    def _dtype(self, name: str, own: torch.dtype, is_parameter: bool) -> torch.dtype:
        if not (is_parameter and own.is_floating_point):
            return own
        return next((dtype for pattern, dtype in self.casts if pattern.match(name)), own)


def glob(pattern: str) -> re.Pattern[str]:
    if not isinstance(pattern, str):
        raise UsageError(f"a pattern of names is a string, not {pattern!r}")
    return re.compile(fnmatch.translate(pattern))


def computed(entry: ShardEntry, compute: Callable[[], torch.Tensor]) -> Shard:
    # A scalar of its own: computed shards that shared memory would be taken for tied ones.
    device = local_of(entry.source.get()).device
    outline = torch.empty((), dtype=entry.dtype, device=device).expand(entry.fragment.size)
    box = entry.shape, entry.fragment.offset
    return Shard(entry.name, outline, *box, entry.dtype, compute, turn=entry.source.turn)


def _nothing(dims: int) -> tuple[Fragment, ...]:
    """The empty box that declares a tensor. A scalar has no such box."""
    return (Fragment((0,) * dims, (0,) * dims, (), (None,) * dims),) if dims else ()


def _collide(a: ShardEntry, b: ShardEntry) -> bool:
    """Several tensors may share a name only as separate boxes of one logical tensor."""
    return a.shape != b.shape or a.dtype != b.dtype or a.fragment.overlaps(b.fragment)
