"""Frozen dataclasses to bytes and back, with every field checked against its annotation.

A message is one byte of version, one byte of code, and a msgpack array of its fields in the order
of their declaration. A nested dataclass is such an array too. So a class grows by gaining fields
with defaults at its end: an older reader ignores them, and a newer one fills them in.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import numbers
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgpack

from sparsesync.control.errors import FormatError, printable

VERSION = 1
MAX_MESSAGE_BYTES = 128 << 20
MAX_ITEMS = 1 << 24  # values in one message, at all depths together
MAX_DEPTH = 16

_SHORT_BYTES = 256
_INT_MIN, _INT_MAX = -(1 << 63), (1 << 63) - 1

T = TypeVar("T")

_classes: dict[int, type] = {}
_codes: dict[type, int] = {}


@typing.dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def message(code: int) -> Callable[[type[T]], type[T]]:
    """A frozen dataclass with a code. The handshake and transports have 1 to 15, and 96 up."""

    def register(cls: type[T]) -> type[T]:
        if not 0 < code < 256 or code in _classes:
            raise ValueError(f"message code {code} is taken, or is not from 1 to 255")
        _classes[code], _codes[cls] = cls, code
        return dataclasses.dataclass(frozen=True)(cls)

    return register


def encode(value: object) -> bytes:
    code = _codes.get(type(value))
    if code is None:
        raise FormatError(f"{type(value).__name__} is not a registered message")
    return bytes((VERSION, code)) + _dump(value)


def decode(data: bytes | bytearray | memoryview) -> object:
    body = _versioned(data)
    cls = _classes.get(body[0])
    if cls is None:
        raise FormatError(f"unknown message code {body[0]}")
    return _load(cls, body[1:])


def pack(value: object) -> bytes:
    """Like `encode`, without a code, for a dataclass whose reader knows what to expect."""
    return bytes((VERSION,)) + _dump(value)


def unpack(cls: type[T], data: bytes | bytearray | memoryview) -> T:
    return typing.cast(T, _load(cls, _versioned(data)))


def _versioned(data: bytes | bytearray | memoryview) -> memoryview:
    if len(data) < 2:
        raise FormatError("a message is cut short")
    if data[0] != VERSION:
        raise FormatError(f"protocol version {data[0]} is unknown; this side speaks {VERSION}")
    _check_size(len(data))
    return memoryview(data)[1:]


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise FormatError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")


def _dump(value: object) -> bytes:
    """Refuses what a reader would refuse, so that the error shows on the side that is at fault."""
    cls: type = type(value)
    try:
        body: bytes = msgpack.packb(_compile(cls).lower(value))
        _check_size(len(body) + 2)
        if len(body) > MAX_ITEMS:
            _parse(memoryview(body))
    except (_Misfit, ValueError, OverflowError) as error:
        raise FormatError(f"cannot encode {_explain(cls, error)}") from None
    return body


def _load(cls: type, body: memoryview) -> object:
    try:
        return _compile(cls).lift(_parse(body))
    except (_Misfit, ValueError, msgpack.UnpackException) as error:
        raise FormatError(f"malformed {_explain(cls, error)}") from None


def _explain(cls: type, error: Exception) -> str:
    path = error.path if isinstance(error, _Misfit) else ""
    return f"{cls.__name__}{path}: {printable(str(error) or type(error).__name__, 200)}"


def _parse(body: memoryview) -> object:
    # msgpack allocates an array when it meets its header. A first pass that builds nothing shows
    # that the bytes behind every length are really there. A short message needs none, since no
    # length in it may exceed its own.
    size = max(len(body), 1)
    if size > _SHORT_BYTES:
        scout = msgpack.Unpacker(max_buffer_size=size, read_size=size)
        scout.feed(body)
        scout.skip()
        del scout

    items = 0

    def count(container: Any) -> Any:
        nonlocal items
        items += len(container)
        if items > MAX_ITEMS:
            raise _Misfit(f"over the limit of {MAX_ITEMS} items")
        return container

    hook = count if size > MAX_ITEMS else None  # an item takes at least one byte
    return msgpack.unpackb(
        body,
        use_list=False,
        list_hook=hook,
        object_hook=hook,
        max_array_len=min(size, MAX_ITEMS),
        max_map_len=min(size, MAX_ITEMS),
        max_ext_len=0,
        ext_hook=lambda code, data: _refuse("no extension type", data),
    )


class _Misfit(Exception):
    """A value does not fit its annotation. The path grows as the error travels outwards."""

    path = ""


def _refuse(expected: str, value: object) -> NoReturn:
    raise _Misfit(f"expected {expected}, got {type(value).__name__}")


class _Codec(NamedTuple):
    """`lift` takes exactly the annotated type. `lower` also takes a list for a tuple, and so on."""

    lower: Callable[[Any], Any]
    lift: Callable[[Any], Any]


def _is_record(hint: Any) -> bool:
    return hasattr(hint, "__dataclass_params__") and bool(hint.__dataclass_params__.frozen)


@functools.cache
def _compile(hint: Any, depth: int = 0) -> _Codec:
    """Runs at first use, when a class's forward references can be resolved."""
    if depth > MAX_DEPTH:
        raise TypeError(f"{hint} is nested more than {MAX_DEPTH} deep")
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is int:
        return _Codec(_lower_int, _lift_int)
    if hint is float:
        return _Codec(_lower_float, _exactly(float))
    if hint in (bool, str, bytes):
        return _Codec(_exactly(hint), _exactly(hint))
    if origin in (types.UnionType, typing.Union) and len(args) == 2 and type(None) in args:
        (inner,) = (arg for arg in args if arg is not type(None))
        return _Codec(*map(_optional, _compile(inner, depth)))
    if origin is tuple and len(args) == 2 and args[1] is ...:
        return _Codec(*map(_sequence, _compile(args[0], depth + 1)))
    if origin is tuple and args:
        lowers, lifts = zip(*(_compile(arg, depth + 1) for arg in args), strict=True)
        return _Codec(_fixed(lowers), _fixed(lifts))
    if origin is dict and args[0] is str:
        return _Codec(*map(_mapping, _compile(args[1], depth + 1)))
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return _choice(hint)
    if _is_record(hint):
        return _record(hint, depth)
    raise TypeError(f"{hint} cannot travel in a message")


def _lift_int(value: Any) -> int:
    if type(value) is not int:
        _refuse("int", value)
    if not _INT_MIN <= value <= _INT_MAX:
        raise _Misfit("an integer is outside the signed 64-bit range")
    return value


def _lower_int(value: Any) -> int:
    if type(value) not in (int, bool) and isinstance(value, numbers.Integral):
        value = operator.index(value)
    return _lift_int(value)


def _lower_float(value: Any) -> float:
    if not isinstance(value, float | numbers.Real):
        _refuse("float", value)
    return float(value)


def _exactly(kind: type) -> Callable[[Any], Any]:
    return lambda value: value if type(value) is kind else _refuse(kind.__name__, value)


def _optional(inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else inner(value)


def _sequence(inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, (tuple, list)):
            _refuse("tuple", value)
        return tuple(map(inner, value))

    return convert


def _fixed(inners: tuple[Callable[[Any], Any], ...]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, (tuple, list)) or len(value) != len(inners):
            _refuse(f"a tuple of {len(inners)}", value)
        return tuple(map(operator.call, inners, value))

    return convert


def _mapping(inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    text = _exactly(str)

    def convert(value: Any) -> Any:
        if not isinstance(value, Mapping):
            _refuse("dict", value)
        return {text(key): inner(item) for key, item in value.items()}

    return convert


def _choice(cls: type[enum.Enum]) -> _Codec:
    members = {member.value: member for member in cls}
    if not all(type(value) in (int, str) for value in members):
        raise TypeError(f"the values of {cls.__name__} must be integers or strings")

    def lift(value: Any) -> Any:
        if type(value) not in (int, str) or value not in members:
            raise _Misfit(f"not a known {cls.__name__}")
        return members[value]

    return _Codec(lambda v: v.value if type(v) is cls else _refuse(cls.__name__, v), lift)


def _record(cls: Any, depth: int) -> _Codec:
    hints = typing.get_type_hints(cls)
    fields = [field for field in dataclasses.fields(cls) if field.init]
    names = [field.name for field in fields]
    codecs = [_compile(hints[name], depth + 1) for name in names]
    lowers, lifts = [codec.lower for codec in codecs], [codec.lift for codec in codecs]
    by_keyword = any(field.kw_only for field in fields)
    #: A value of exactly this type travels as it is. For most fields, that spares a call.
    as_is = [
        hints[name] if hints[name] in (bool, int, float, str, bytes) else None for name in names
    ]

    def convert(steps: list[Callable[[Any], Any]], values: Any) -> list[Any]:
        done: list[Any] = []
        try:
            for step, kind, value in zip(steps, as_is, values, strict=False):
                fits = type(value) is kind and (kind is not int or _INT_MIN <= value <= _INT_MAX)
                done.append(value if fits else step(value))
        except _Misfit as misfit:
            misfit.path = f".{names[len(done)]}{misfit.path}"
            raise
        return done

    def lower(value: Any) -> Any:
        if not isinstance(value, cls):
            _refuse(cls.__name__, value)
        return convert(lowers, map(value.__getattribute__, names))

    def lift(value: Any) -> Any:
        if type(value) is not tuple:
            _refuse(cls.__name__, value)
        if len(value) > len(names):
            _check_depth(value[len(names) :], depth)
        values = convert(lifts, value)
        try:
            return cls(**dict(zip(names, values, strict=False))) if by_keyword else cls(*values)
        except Exception as error:  # a missing field, or the class's own check of what it was given
            raise _Misfit(str(error)) from None

    return _Codec(lower, lift)


def _check_depth(value: object, depth: int) -> None:
    """Annotations bound the depth of known fields. This bounds that of the ignored ones."""
    if depth > MAX_DEPTH:
        raise _Misfit(f"nested more than {MAX_DEPTH} deep")
    if isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)
