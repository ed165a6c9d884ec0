"""Seeded cases that hold any kernel backend to the reference: `case(kernels, device)`."""

from support.kernel_cases import commits, layouts, logs, values
from support.kernel_cases.checks import (
    CPU,
    PLENTY,
    REFERENCE,
    assert_same,
    check_decode,
    check_update,
    decode,
    encoded,
    forms_of,
    mutated,
    pack,
    update,
)
from support.kernel_cases.registry import CASES
from support.kernel_cases.tensors import (
    CAST_PAIRS,
    DTYPES,
    INTEGERS,
    bits,
    pair_name,
    place,
    random_bits,
    stepped,
    weights,
)

__all__ = [
    "CASES",
    "CAST_PAIRS",
    "CPU",
    "DTYPES",
    "INTEGERS",
    "PLENTY",
    "REFERENCE",
    "assert_same",
    "bits",
    "check_decode",
    "check_update",
    "commits",
    "decode",
    "encoded",
    "forms_of",
    "layouts",
    "logs",
    "mutated",
    "pack",
    "pair_name",
    "place",
    "random_bits",
    "stepped",
    "update",
    "values",
    "weights",
]
