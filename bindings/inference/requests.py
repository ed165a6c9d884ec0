"""What a trainer's client asks of an engine's workers, as JSON through the engine's own routes."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from sparsesync.control.errors import FormatError, printable

FORMAT = 1
ACTIONS = ("connect", "stage", "commit", "suspend", "resume", "status", "close")


@dataclass(frozen=True, kw_only=True)
class Request:
    """It carries no secret: workers take the token from their own environment."""

    action: str
    timeout_s: float = 600.0
    #: Echoed in the status, which tells an answer to this request from a stale one.
    id: str = ""
    #: For stage and commit: the least version that is wanted. To stage, 0 is whichever is next.
    version: int = 0
    # For connect.
    address: str = ""
    name: str = ""
    pool: str = "default"
    staging_size: int | None = None
    transport: str = "auto"
    require: str | None = None
    frozen: tuple[str, ...] = ()
    check_checkpoint: bool = True

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"frozen": list(self.frozen)}
        return {"format": FORMAT, **fields}

    @staticmethod
    def from_json(message: Any) -> Request:
        try:
            fields = dict(json.loads(message) if isinstance(message, str) else message)
        except (TypeError, ValueError) as error:
            raise FormatError("a request must be a JSON object") from error
        if (found := fields.pop("format", None)) != FORMAT:
            raise FormatError(f"the request has format {printable(repr(found))}, not {FORMAT}")
        for key, value in fields.items():
            is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
            if not (is_list if key == "frozen" else isinstance(value, _TYPES.get(key, ()))):
                raise FormatError(f"the request's field {printable(repr(key))} is unknown or bad")
        if fields.get("action") not in ACTIONS:
            raise FormatError(f"the request's action must be one of {', '.join(ACTIONS)}")
        return Request(**{**fields, "frozen": tuple(fields.get("frozen", ()))})


_TYPES: dict[str, Any] = {
    **dict.fromkeys(("action", "id", "address", "name", "pool", "transport"), str),
    "require": str | None,
    "timeout_s": int | float,
    "version": int,
    "staging_size": int | None,
    "check_checkpoint": bool,
}
