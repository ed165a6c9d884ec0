"""Checks a training framework's release before anything is imported from it."""

from __future__ import annotations

from importlib import metadata

from sparsesync.bindings.inference.requests import check_release
from sparsesync.control.errors import UsageError


def require(package: str, release: str) -> None:
    """`package` is also the name of the extra that installs it."""
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise UsageError(
            f"{package} is not installed: pip install 'sparsesync[{package}]'"
        ) from None
    check_release(package, found, release)
