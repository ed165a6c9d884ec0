from typing import Any, TypeAlias

import numpy.typing as npt

_Array: TypeAlias = npt.NDArray[Any]
_Memory: TypeAlias = tuple[int, int]  # address, bytes
_Views: TypeAlias = tuple[tuple[int, ...], _Array, _Array]  # element, spans, segments
_Changes: TypeAlias = tuple[_Memory, _Memory, _Array, _Array]  # positions, values, starts, counts

def instruction_sets() -> list[str]: ...
def create(instruction_set: str, /) -> object: ...
def digest(instance: object, threads: int, views: _Views, digests: _Array, /) -> None: ...
def copy(instance: object, threads: int, source: _Views, target: _Views, /) -> None: ...
def compare(
    instance: object,
    threads: int,
    old: _Views,
    new: _Views,
    advance: bool,
    most: _Array,
    room: int,
    starts: _Array,
    counts: _Array,
    /,
) -> int: ...
def collect(instance: object, threads: int, changes: _Changes, width: int, /) -> None: ...
def pack(
    instance: object,
    threads: int,
    new: _Views,
    changes: _Changes,
    form: int,
    out: _Memory,
    records: _Array,
    /,
) -> None: ...
def unpack(
    instance: object,
    threads: int,
    base: _Views,
    records: _Array,
    data: _Memory,
    changes: _Changes,
    valid: _Array,
    base_digests: _Array,
    result_digests: _Array,
    shift: _Array,
    /,
) -> None: ...
def swap(
    instance: object, threads: int, views: _Views, changes: _Changes, shift: _Array, /
) -> None: ...
def whereabouts(tensors: list[Any], base: type, table: object, /) -> bytes | None: ...
def overlay(instance: object, threads: int, jobs: _Array, width: int, /) -> None: ...
def select(instance: object, threads: int, jobs: _Array, width: int, found: _Array, /) -> None: ...
def merge(instance: object, threads: int, new: _Views, logs: _Array, out: _Changes, /) -> None: ...
def trade(instance: object, threads: int, one: _Views, other: _Views, /) -> None: ...
