"""Settings per pool of subscribers. None means that the engine chooses."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from sparsesync.control.core.quantities import parse_rate, parse_size
from sparsesync.control.errors import UsageError, printable

MIN_BUCKET_BYTES = 1 << 12
MAX_BUCKET_BYTES = 1 << 30
MAX_DEPTH = 64
MAX_STREAMS = 16
MAX_STALENESS = 1024


@dataclass(frozen=True)
class Pool:
    transport: str | None = None
    encoding: str | None = None
    bucket_size: int | None = None
    #: Buckets that may be unacknowledged on a link.
    depth: int | None = None
    #: Lanes per link.
    streams: int | None = None
    #: Bytes a second, for the whole pool.
    rate: float | None = None
    #: Whether full copies are compressed.
    compress: bool | None = None
    staleness: int | Literal["sync", "free"] = "sync"

    def updated(self, settings: Mapping[str, object]) -> Pool:
        return replace(self, **{key: parse_setting(key, v) for key, v in settings.items()})


def check_transport(name: str, pool: Pool, offered: Collection[str]) -> None:
    if pool.transport and pool.transport not in offered:
        only = " and ".join(offered)
        raise UsageError(f"pool {name!r} asks for {pool.transport}, but there is only {only}")


def parse_setting(key: str, value: object) -> Any:
    """A setting as people write it. Raises UsageError, with the nearest valid spelling."""
    if key not in _PARSERS:
        raise UsageError(f"unknown setting {printable(repr(key))}{suggestion(key, _PARSERS)}")
    if key != "staleness" and value in (None, "auto"):
        return None
    try:
        return _PARSERS[key](value)
    except UsageError as error:
        raise UsageError(f"{key} {error}") from None


def suggestion(word: object, choices: Collection[str]) -> str:
    near = difflib.get_close_matches(str(word).lower(), choices, 1, 0.5)
    return f": did you mean {near[0]!r}?" if near else f": use one of {', '.join(choices)}"


def _choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise UsageError(f"cannot be {printable(repr(value))}{suggestion(value, choices)}")
        return value.lower()

    return parse


def _within(low: int, high: int, value: object) -> int:
    if type(value) is not int or not low <= value <= high:
        raise UsageError(f"must be from {low} to {high}, not {printable(repr(value))}")
    return value


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f'must be true, false or "auto", not {printable(repr(value))}')
    return value


def _staleness(value: object) -> int | str:
    return (
        _choice("sync", "free")(value)
        if isinstance(value, str)
        else _within(1, MAX_STALENESS, value)
    )


_PARSERS: dict[str, Callable[[object], object]] = {
    "transport": _choice("auto", "ucx", "nixl", "tcp"),
    "encoding": _choice("auto", "compact", "plain", "dense"),
    "bucket_size": lambda value: _within(MIN_BUCKET_BYTES, MAX_BUCKET_BYTES, parse_size(value)),
    "depth": lambda value: _within(1, MAX_DEPTH, value),
    "streams": lambda value: _within(1, MAX_STREAMS, value),
    "rate": parse_rate,
    "compress": _flag,
    "staleness": _staleness,
}
