"""What a driver asks of an engine's workers and what they answer, as JSON."""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from sparsesync.control.core.member import Version
from sparsesync.control.errors import FormatError, printable

FORMAT = 2
#: The label of weights that are at no known version.
UNKNOWN = "unknown"
#: As the least version that is wanted: whichever comes next, of any run.
ANY = Version("", 0)


class Action(StrEnum):
    STATUS = "status"
    CONNECT = "connect"
    #: Give the learning of the placement one turn.
    LEARN = "learn"
    #: Drop what is staged if it is older than the request's version.
    STAGE = "stage"
    COMMIT = "commit"
    SUSPEND = "suspend"
    RESUME = "resume"
    CLOSE = "close"


def label(version: Version | None) -> str:
    """What an engine calls its weights. Numbers start again in each run, so the run is in it."""
    return f"{version.run}:{version.number}" if version else UNKNOWN


def version_of(text: str) -> Version | None:
    run, colon, number = text.rpartition(":")
    is_number = number.isascii() and number.isdigit() and len(number) <= 20
    return Version(run, int(number)) if colon and is_number else None


def reaches(version: Version | None, least: Version) -> bool:
    if version is None:
        return False
    return least == ANY or (version.run == least.run and version.number >= least.number)


@dataclass(frozen=True)
class _Message:
    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, message: Any) -> Self:
        what = cls.__name__.removeprefix("Worker").lower()
        try:
            fields = dict(json.loads(message) if isinstance(message, str) else message)
        except (TypeError, ValueError) as error:
            raise FormatError(f"a {what} must be a JSON object") from error
        # The first release's workers name no format in their status.
        found = fields.pop("format", 1)
        if found != FORMAT:
            raise FormatError(
                f"the {what} has format {printable(repr(found))}, not {FORMAT}: the server and"
                " its client or follower need the same release of sparsesync"
            )
        types = _types(cls)
        for key, value in fields.items():
            if key not in types or not _fits(value, types[key]):
                raise FormatError(f"the {what}'s field {printable(repr(key))} is unknown or bad")
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class Request(_Message):
    action: str = Action.STATUS
    timeout_s: float = 600.0
    #: Echoed in the status, which tells an answer to this request from a stale one.
    id: str = ""
    #: Names the driver. Workers obey the one that connected last.
    session: str = ""
    #: The data-parallel replicas that it is for; all if empty. The others only give their status.
    replicas: list[int] = field(default_factory=list)
    #: The label of the least version to stage or commit.
    least: str = label(ANY)
    # For whatever stops generation.
    flush: bool = True
    in_flight: str = "keep"
    #: For how long generation has already stopped. The server fills it in.
    stopped_s: float = 0.0
    # For connect.
    source: str = ""
    name: str = ""
    #: The server has several replicas, each of which adds its number to the name.
    numbered: bool = False
    #: Further arguments of the Subscriber.
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    frozen: list[str] = field(default_factory=list)
    check_checkpoint: bool = True
    #: Make a new Subscriber even if the present one has these very settings. With STAGE: drop
    #: whatever is staged.
    afresh: bool = False
    #: A UDP port on the worker's loopback, to be told when there is something to look at.
    doorbell: int = 0

    def __post_init__(self) -> None:
        if self.action not in tuple(Action):
            raise FormatError(f"the request's action must be one of {', '.join(Action)}")


@dataclass(frozen=True, kw_only=True)
class WorkerStatus(_Message):
    """One worker's state."""

    #: Of the request that this answers, and why that request failed.
    id: str = ""
    error: str = ""
    #: The request itself was wrong, so repeating it will not help.
    refused: bool = False
    session: str = ""
    #: Of its Subscriber, which it forms with the other `ranks` of its replica.
    name: str = ""
    replica: int = 0
    ranks: int = 1
    linked: bool = False
    wants_turn: bool = False
    #: What ended its staging, or else what staging is waiting for.
    trouble: str = ""
    waiting: str = ""
    #: How often its staging has looked up and found that it must go on waiting.
    waits: int = 0
    #: Labels.
    held: str = UNKNOWN
    staged: str = UNKNOWN
    #: False if the weights were partly written, or lost in sleep. They must not be served.
    whole: bool = True
    asleep: bool = False
    paused: bool = False
    #: An earlier request is still waiting for generation to stop.
    busy: bool = False
    #: Of the last commit: the writing itself, and all of the time for which generation stopped.
    commit_s: float = 0.0
    stopped_s: float = 0.0
    computed: int = 0
    mirror_bytes: int = 0


def common(labels: Sequence[str]) -> Version | None:
    """The version that all of these name, if there is one."""
    return version_of(labels[0]) if len(set(labels)) == 1 else None


def may_serve(ranks: Sequence[WorkerStatus]) -> bool:
    """Whether the ranks of one replica hold one set of weights between them."""
    return all(rank.whole for rank in ranks) and len({rank.held for rank in ranks}) == 1


_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _fits(value: object, kind: Any) -> bool:
    if typing.get_origin(kind) is list:
        (item,) = typing.get_args(kind)
        return isinstance(value, list) and all(_fits(one, item) for one in value)
    return isinstance(value, int | float if kind is float else typing.get_origin(kind) or kind)
