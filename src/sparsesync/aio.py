"""The API as coroutines."""

from sparsesync.bindings.aio import Publisher, Staged, Subscriber, Update

__all__ = ["Publisher", "Staged", "Subscriber", "Update"]
