"""Stores: a run's versions as objects in a folder or a bucket. docs/stores.md has the format.

`writer` and `pack` fill a store, and `retention` prunes it. `routes` finds ways through it,
`replay` follows them, and `link` and `news` put that behind an ordinary subscriber. `audit`
reads it back, to say which versions can be rebuilt.
"""

from __future__ import annotations

import os

#: Ends each refusal that a relay would mend.
RELAY = "run `sparsesync relay` on the store, and subscribe to that"


def is_store(address: str | os.PathLike[str]) -> bool:
    """Whether this is a store's URL or folder, rather than a publisher's "host:port"."""
    if isinstance(address, os.PathLike):
        return True
    if not isinstance(address, str):
        return False
    return "/" in address or (":" not in address and os.path.isdir(address))
