"""The messages behind `sparsesync status`. Any peer that passes the handshake may ask."""

from __future__ import annotations

from dataclasses import dataclass

from sparsesync.control.core.messages import Announce, Standing
from sparsesync.control.core.wire import message


@message(48)
class Inquire:
    pass


@dataclass(frozen=True)
class Attendance:
    """How many of a group's ranks are connected."""

    present: int = 0
    ranks: int = 0


@dataclass(frozen=True)
class Attendee:
    standing: Standing
    attendance: Attendance
    #: How many released versions are newer than the one that it holds.
    lag: int = 0


@message(49)
class Overview:
    announce: Announce
    publisher: Attendance
    subscribers: tuple[Attendee, ...]
