"""Programs read the benchmarks' JSON, so every field that the first release gave must stay."""

import json
from pathlib import Path

RESULTS = Path(__file__).with_name("first-release") / "results"
#: What these hold depends on the machine, or on what was swept.
OPEN_ENDED = ("environment", "versions", "best", "swept")


def fields(value, path=""):
    """The path of each field. The items of a list share one, unless they name their measure."""
    if path.endswith(OPEN_ENDED) or not isinstance(value, list | dict):
        return {path}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[{_measure(item)}]")}
    return {path}.union(*(fields(item, f"{path}.{key}") for key, item in value.items()))


def _measure(item):
    return item.get("measure", "") if isinstance(item, dict) else ""


def assert_has_released_fields(result, but=()):
    released = json.loads((RESULTS / f"{result['benchmark']}.json").read_text())
    missing = sorted(fields(released) - fields(result) - set(but))
    assert not missing, missing
