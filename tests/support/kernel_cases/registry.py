"""The list that each case joins."""

import functools

CASES = []


def case(function):
    CASES.append(function)
    return function


def cases(values, name=str):
    """Register `function(kernels, device, value)` once for each value."""

    def register(function):
        for value in values:

            @functools.wraps(function)
            def bound(kernels, device, value=value):
                function(kernels, device, value)

            bound.__name__ = f"{function.__name__}_{name(value)}"
            CASES.append(bound)
        return function

    return register
