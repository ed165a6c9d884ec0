"""Sizes and rates as people write them, in a profile or on the command line."""

from __future__ import annotations

import re

from sparsesync.control.errors import UsageError, printable

_QUANTITY = re.compile(r"\s*(\d*\.?\d+(?:[eE]-?\d{1,2})?)\s*([kKmMgGtT]i?)?([A-Za-z/]*)\s*")


def parse_size(value: object) -> int:
    """Bytes, from a number or from text such as "4MiB" or "4 MB"."""
    if type(value) is int and value >= 0:
        return value
    amount, unit = _quantity(value)
    if unit.lower() not in ("", "b", "byte", "bytes"):
        raise UsageError(f'must be a size such as "4MiB" or "4 MB", not {printable(repr(value))}')
    return round(amount)


def parse_rate(value: object) -> float:
    """Bytes a second, from text such as "200mbit", "1 Gbit/s" or "50 MB/s".

    A bare number, and "mb/s" in lower case, could be bits or bytes, so they are refused.
    """
    amount, unit = _quantity(value)
    if amount and (unit.lower() in ("bit", "bits", "bit/s", "bits/s") or unit == "bps"):
        return amount / 8
    if amount and unit in ("B/s", "Bps"):
        return amount
    if amount and unit == "b/s" and str(value) != str(value).lower():
        return amount / 8
    raise UsageError(f'must be a rate such as "200mbit" or "50 MB/s", not {printable(repr(value))}')


def _quantity(value: object) -> tuple[float, str]:
    found = isinstance(value, str) and len(value) <= 64 and _QUANTITY.fullmatch(value)
    if not found:
        return 0.0, "?"
    number, prefix, unit = found.groups("")
    power = "kmgt".index(prefix[0].lower()) + 1 if prefix else 0
    return float(number) * (1024 if prefix.endswith("i") else 1000) ** power, unit
