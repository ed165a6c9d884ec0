"""An exporter's stream of (name, tensor) pairs, of which only the latest can be read."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from sparsesync.bindings.models.checks import check
from sparsesync.bindings.models.sharding import is_zero3
from sparsesync.bindings.models.sources import Stored, TensorSource, without_markers
from sparsesync.bindings.models.windows import Index, Placed, Step, Unreadable, local_of
from sparsesync.control.errors import MismatchError, UsageError, listing, printable

#: Gives the same names, in the same order, each time that it is called.
Exporter = Callable[[], Iterable[tuple[str, Any]]]

_END = object()


@dataclass(frozen=True)
class _Signature:
    """What must stay the same from one pass to the next."""

    name: str
    shape: Index
    dtype: torch.dtype
    device: torch.device
    placements: Any

    @staticmethod
    def of(name: str, tensor: Any) -> _Signature:
        placements = getattr(tensor, "placements", None)
        return _Signature(
            name, tuple(tensor.shape), tensor.dtype, local_of(tensor).device, placements
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}{list(self.shape)} on {self.device})"


class _Caller:
    """What torch and Python keep for each thread, so that a worker can stand in for the caller."""

    def __init__(self) -> None:
        self._variables = contextvars.copy_context()
        self._is_inference = torch.is_inference_mode_enabled()
        self._gpu = torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]

    def run(self, work: Callable[[], Any]) -> Any:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu.device)
        stream = contextlib.nullcontext() if self._gpu is None else torch.cuda.stream(self._gpu)
        with torch.inference_mode(self._is_inference), torch.no_grad(), stream:
            return self._variables.run(work)


class PairSource(TensorSource):
    def __init__(self, export: Exporter) -> None:
        self._export, self._caller = export, _Caller()
        self._forms: list[_Signature | None] = []
        self._stored: list[Stored] = []
        self._current: tuple[int, torch.Tensor] | None = None
        with contextlib.closing(self._pairs()) as pairs:
            for pair in pairs:
                self._note(*pair)
                del pair  # Before the exporter makes the next.

    def _note(self, name: str, tensor: Any, steps: tuple[Step, ...]) -> None:
        turn = len(self._stored)
        try:
            _check(name, tensor)
            outline, form = _outline(tensor), _Signature.of(name, tensor)
        except ValueError as error:
            outline, form = Unreadable(str(error)), None
        values = functools.partial(self._values, turn)
        self._forms.append(form)
        self._stored.append(Stored(name, lambda: outline, True, steps, values, turn))

    def tensors(self) -> list[Any]:
        return []

    def stored(self) -> list[Stored]:
        return self._stored

    def prepare(self) -> None:
        self._caller = _Caller()

    def turns(self) -> Generator[int, None, None]:
        with contextlib.closing(self._pairs()) as pairs:
            try:
                for turn in itertools.count():
                    if not self._begin(turn, next(pairs, None)):
                        return
                    yield turn
                    self._current = None
            finally:
                self._current = None

    def _begin(self, turn: int, pair: tuple[str, Any, tuple[Step, ...]] | None) -> bool:
        """Makes the pair the current one, if it is as at the start. False after the last."""
        names = [stored.name for stored in self._stored[turn : turn + 1 if pair else None]]
        if pair is None:
            if names:
                raise MismatchError(listing("the exporter's pairs ended before these", names))
            return False
        name, tensor, _ = pair
        if names != [name]:
            was = names[0] if names else "their end"
            text = f"the exporter's pairs must keep their order, but {name} came in place of {was}"
            raise MismatchError(printable(text))
        if (form := self._forms[turn]) is None:  # A rule has left it out.
            return True
        try:
            _check(name, tensor)
        except ValueError as error:
            raise UsageError(printable(f"{name}: {error}")) from None
        if (now := _Signature.of(name, tensor)) != form:
            raise MismatchError(printable(f"the exporter gave {now} in place of {form}"))
        self._current = turn, local_of(tensor).detach()
        return True

    def _values(self, turn: int) -> torch.Tensor:
        if self._current is None or self._current[0] != turn:
            raise UsageError(
                f"{printable(self._stored[turn].name)} is needed before an exporter has given it: "
                "pairs cannot serve diff(), keep_scales, or scales that span tensors or ranks"
            )
        return self._current[1]

    def _pairs(self) -> Generator[tuple[str, Any, tuple[Step, ...]], None, None]:
        given = self._caller.run(self._export)
        if not isinstance(given, Iterable):
            kind = type(given).__name__
            raise UsageError(f"an exporter returns (name, tensor) pairs, not {kind}")
        step = functools.partial(self._caller.run, functools.partial(next, iter(given), _END))
        # No variable holds a pair, so that its tensor can be freed while the next is made.
        pairs = map(_parsed, iter(step, _END))
        try:
            yield from pairs
        except (UsageError, GeneratorExit):
            # Other ranks may be waiting for this one in the exporter's collectives.
            collections.deque(iter(step, _END), maxlen=0)
            raise


def _parsed(pair: Any) -> tuple[str, Any, tuple[Step, ...]]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise UsageError(f"an exporter gives (name, tensor) pairs, not {type(pair).__name__}")
    name, value = without_markers(pair[0]), pair[1]
    return (name, value.tensor, value.steps) if isinstance(value, Placed) else (name, value, ())


def _check(name: str, tensor: Any) -> None:
    check(name, tensor)
    if is_zero3(tensor) and tensor.shape != tensor.ds_shape:
        raise ValueError("it is ZeRO-3's placeholder; gather it, or pass the engine itself")


def _outline(tensor: Any) -> Any:
    """With the tensor's shape and placements, and one element of memory."""
    local = local_of(tensor)
    outline = torch.empty((), dtype=local.dtype, device=local.device).expand(local.shape)
    if not hasattr(tensor, "placements"):
        return outline
    mesh, whole = tensor.device_mesh, {"shape": tensor.shape, "stride": tensor.stride()}
    return type(tensor).from_local(outline, mesh, tensor.placements, **whole)
