"""A class name means one thing throughout the source, so that a search finds one definition."""

import re
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[2]
FOLDERS = ("bench", "bindings", "control", "engine", "kernels")
# Classes, and aliases of types. A leading underscore does not make a name another.
DEFINITION = re.compile(r"^(?:class _?(\w+)|_?([A-Z][a-z]\w*)(?:: TypeAlias)? = )", re.MULTILINE)

BLOCKING_AND_ASYNC = {"bindings/api/aio.py", "bindings/api/blocking.py"}
SHARED = {
    # Public twins, which are used in the same way.
    "Publisher": BLOCKING_AND_ASYNC,
    "Staged": BLOCKING_AND_ASYNC,
    "Subscriber": BLOCKING_AND_ASYNC,
    "Update": BLOCKING_AND_ASYNC,
    "Client": {"bindings/sglang/client.py", "bindings/vllm/client.py"},
    # Messages, whose names the protocol's golden files fix.
    "Admitted": {"control/core/messages.py", "engine/transport/tickets.py"},
    "Refused": {"control/core/messages.py", "control/net/handshake.py"},
}


def test_a_class_name_has_one_definition():
    files = defaultdict(set)
    for folder in FOLDERS:
        for path in (SOURCE / folder).rglob("*.py"):
            for class_name, alias in DEFINITION.findall(path.read_text()):
                files[class_name or alias].add(path.relative_to(SOURCE).as_posix())
    assert {name: found for name, found in files.items() if len(found) > 1} == SHARED
