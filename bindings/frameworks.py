"""Checks the release of a framework or an engine before anything is imported from it."""

from __future__ import annotations

from importlib import metadata

from sparsesync.control.errors import UsageError, printable


def require(package: str, release: str) -> None:
    """`package` is also the name of the extra that installs it."""
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise UsageError(
            f"{package} is not installed: pip install 'sparsesync[{package}]'"
        ) from None
    check_release(package, found, release)


def check_release(name: str, found: str, supported: str) -> None:
    """Loaders and hooks change between minor releases."""
    if found.split(".")[:2] != supported.split("."):
        raise UsageError(f"sparsesync supports {name} {supported}.x, not {printable(found)}")
