"""What every transport does. All of it runs on one event loop, in the library's own thread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch

TICKET_BYTES = 16


@dataclass(frozen=True)
class Route:
    """The path that a lane really takes."""

    transport: str  # "ucx" or "tcp"
    detail: str = ""  # such as "rc_verbs/mlx5_0:1" or "posix"
    rdma: bool = False
    gpudirect: bool = False

    def __str__(self) -> str:
        return f"{self.transport} ({self.detail})" if self.detail else self.transport


class Lane(Protocol):
    """Ordered, one-way delivery of buffers: contiguous, non-empty uint8 tensors on any device.

    Several sends, or several receives, may be in flight. They match in the order in which they
    were called, and each pair has one length. The caller has finished writing a buffer before it
    sends it. A call returns or raises, on cancellation too, only once the transport can no longer
    touch its buffer; cancelling one closes the lane. Failures raise TransportError.
    """

    @property
    def route(self) -> Route: ...

    @property
    def copied_bytes(self) -> int:
        """Bytes that a fallback copied, because the path could not use a buffer in place."""

    async def send(self, buffer: torch.Tensor) -> None: ...

    async def receive(self, buffer: torch.Tensor) -> None: ...

    async def close(self) -> None:
        """Fail what is in flight, within a bounded time. Closing twice does nothing."""


class Transport(Protocol):
    """Subscribers connect, so they need no open port; publishers accept, by one-time ticket."""

    name: str

    async def listen(self) -> int:
        """Start accepting, if that has not begun, and return the port."""

    async def accept(self, ticket: bytes) -> Lane:
        """The sending end of the lane that presents `ticket`, which is valid while this waits."""

    async def connect(self, host: str, port: int, ticket: bytes) -> Lane:
        """The receiving end. Returns once the other side has admitted the ticket."""

    async def close(self) -> None: ...
