"""The one use of a torch group: exchanging descriptions at the start, on the calling thread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from sparsesync.control import errors
from sparsesync.control.core import wire

T = TypeVar("T")


@dataclass(frozen=True)
class _Contribution:
    body: bytes
    error: str = ""


def collective_device(group: dist.ProcessGroup | None) -> torch.device:
    """Where a group's collectives can run: on the host if it has a backend there.

    The backend's name does not tell. A group made with none is named "undefined", and on a GPU
    host its configuration is "cuda:nccl" alone.
    """
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


class RankGroup:
    """The ranks that act as one publisher or one subscriber. With no group, this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise errors.UsageError("group must be a torch.distributed group that has this rank")
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.ranks = 1 if group is None else dist.get_world_size(group)

    def gather(self, cls: type[T], make: Callable[[], T]) -> list[T]:
        """Every rank's dataclass. If one rank cannot make its own, all of them raise."""
        if self.ranks == 1:
            return [make()]
        try:
            mine = _Contribution(wire.pack(make()))
        except Exception as error:
            self._exchange(wire.pack(_Contribution(b"", str(error) or repr(error))))
            raise
        letters = [wire.unpack(_Contribution, data) for data in self._exchange(wire.pack(mine))]
        if failures := [f"rank {i}: {x.error}" for i, x in enumerate(letters) if x.error]:
            raise errors.UsageError(errors.listing("other ranks could not start", failures))
        bodies = {letter.body: None for letter in letters}
        parsed = {body: wire.unpack(cls, body) for body in bodies}
        return [parsed[letter.body] for letter in letters]

    def _exchange(self, data: bytes) -> list[bytes]:
        device = collective_device(self._group)
        sizes = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(self.ranks)]
        dist.all_gather(sizes, torch.tensor([len(data)], device=device), group=self._group)
        lengths = [int(size) for size in sizes]
        mine = torch.frombuffer(bytearray(data.ljust(max(lengths), b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine, device=device) for _ in lengths]
        dist.all_gather(parts, mine.to(device), group=self._group)
        return [p[:n].cpu().numpy().tobytes() for p, n in zip(parts, lengths, strict=True)]
