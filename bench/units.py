"""Quantities on the command line. Sizes and rates read as they do in a profile."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sparsesync.control.core.quantities import parse_rate, parse_size
from sparsesync.control.errors import UsageError, printable

T = TypeVar("T")


def _within(parse: Callable[[str], float], text: str, low: float, high: float, what: str) -> float:
    with suppress(UsageError, ValueError):
        if low <= (value := parse(text)) <= high:
            return value
    raise UsageError(f"'{printable(text)}' is not {what}")


def nbytes(text: str) -> int:
    return round(_within(parse_size, text, 1, 1e13, "a size, such as 4MiB or 1.5GB"))


def rate(text: str) -> float | None:
    """Bits a second, or None for no limit."""
    if text.strip().lower() == "unshaped":
        return None
    what = "'unshaped' or a rate from 1mbit to 100tbit, such as 200mbit or 50MB/s"
    return 8 * _within(parse_rate, text, 1e6 / 8, 1e14 / 8, what)


def _share(text: str) -> float:
    return float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)


def share(text: str) -> float:
    return _within(_share, text.strip(), 1e-9, 1, "a share above 0, such as 0.01 or 1%")


def _seconds(text: str) -> float:
    if text.endswith("ms"):
        return float(text.removesuffix("ms")) / 1000
    if text.endswith("s"):
        return float(text.removesuffix("s"))
    raise ValueError


def seconds(text: str) -> float:
    return _within(_seconds, text.strip().lower(), 0, 3600, "a time, such as 80ms")


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text.strip()):
        raise UsageError(f"'{printable(text)}' is not a count from 1 to 9999")
    return int(text)


def several(parse: Callable[[str], T], text: str) -> list[T]:
    return list(dict.fromkeys(map(parse, text.split(","))))


def show_rate(bits_per_s: float | None) -> str:
    if bits_per_s is None:
        return "unshaped"
    return f"{bits_per_s / 1e9:g} Gbit/s" if bits_per_s >= 1e9 else f"{bits_per_s / 1e6:g} Mbit/s"
