"""What the reference and the C++ kernels share: the calls that only a device has work for."""

from __future__ import annotations

import torch


class HostMemory:
    device = torch.device("cpu")

    def follow(self, event: torch.cuda.Event | None) -> None:
        if event is not None:
            event.synchronize()

    def empty(self, nbytes: int, *, host: bool = False) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def load(self, width: int) -> None:
        pass

    def reserve(self, nbytes: int) -> None:
        pass

    def free_bytes(self) -> int | None:
        return None

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor
