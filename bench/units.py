"""Quantities on the command line."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from sparsesync.control.errors import UsageError, printable

T = TypeVar("T")

_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_BYTES = {"": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30} | {
    f"{prefix}b": factor for prefix, factor in _PREFIXES.items()
}
_RATES = {f"{prefix}bit{end}": f for prefix, f in _PREFIXES.items() for end in ("", "/s")}


def _quantity(text: str, units: Mapping[str, float], low: float, high: float, what: str) -> float:
    parts = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]+)?) ?(\S*)", text.strip().lower())
    if parts and parts[2] in units and low <= (value := float(parts[1]) * units[parts[2]]) <= high:
        return value
    raise UsageError(f"'{printable(text)}' is not {what}")


def nbytes(text: str) -> int:
    return round(_quantity(text, _BYTES, 1, 1e13, "a size, such as 4MiB or 1.5GB"))


def rate(text: str) -> float | None:
    """Bits a second, or None for no limit."""
    if text.strip().lower() == "unshaped":
        return None
    return _quantity(text, _RATES, 1e6, 1e12, "'unshaped' or a rate from 1mbit to 1tbit")


def share(text: str) -> float:
    return _quantity(text, {"": 1, "%": 0.01}, 1e-9, 1, "a share above 0, such as 0.01 or 1%")


def seconds(text: str) -> float:
    return _quantity(text, {"s": 1, "ms": 1e-3}, 0, 3600, "a time, such as 80ms")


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
