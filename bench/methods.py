"""The ways of syncing that are compared. Each returns on the trainer once every rollout is done."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

import sparsesync
from sparsesync.bench.encoders import changed_in, scatter, slices
from sparsesync.bench.figures import settle
from sparsesync.bench.model import ModelSpec
from sparsesync.bench.world import TIMEOUT_S, World
from sparsesync.control.net.sockets import join_address

BROADCAST_BYTES = 1 << 28
#: Slices whose indices and values share one broadcast.
SLICES_PER_BUCKET = 8


@dataclass(frozen=True)
class SendCost:
    stall_s: float
    wire_bytes: int  # to one rollout, on average: each link chooses its own form
    transport: str
    copied_bytes: int = 0


class Method(Protocol):
    def send(self) -> SendCost: ...

    def receive(self) -> float:
        """Returns how long the rollout's weights were being written."""

    def close(self) -> None: ...


class DenseBroadcast:
    """`torch.distributed.broadcast`, straight from the trainer's weights into the rollouts'."""

    def __init__(self, world: World, model: ModelSpec) -> None:
        self.world, self.model = world, model

    def receive(self) -> float:
        start = time.monotonic()
        for part in torch.split(self.model.buffer, BROADCAST_BYTES):
            dist.broadcast(part, 0, self.world.data_group)
        busy = settle(self.world.device) - start
        self.world.barrier()
        return busy

    def send(self) -> SendCost:
        return SendCost(self.receive(), self.model.buffer.nbytes, self.world.backend)

    def close(self) -> None:
        pass


class IndexValueBroadcast:
    """Compare with a snapshot in torch, and broadcast int32 indices and values.

    Buckets travel while later ones are compared, and the rollout pauses only to scatter.
    """

    def __init__(self, world: World, model: ModelSpec) -> None:
        self.world, self.model = world, model
        self.live = slices(model)
        self.snapshot = slices(model.clone()) if world.rank == 0 else ()
        every = range(len(self.live))
        self.buckets = [every[at : at + SLICES_PER_BUCKET] for at in every[::SLICES_PER_BUCKET]]

    def send(self) -> SendCost:
        start, nbytes, transfers = time.monotonic(), 0, []
        for bucket in self.buckets:
            found = [changed_in(self.snapshot[index], self.live[index]) for index in bucket]
            for index, change in zip(bucket, found, strict=True):
                scatter(self.snapshot[index], *change)
            indices, values = zip(*found, strict=True)
            counts = torch.tensor([len(part) for part in indices], device=self.world.device)
            for message in counts, torch.cat(indices), torch.cat(values):
                if message.numel():
                    data = message.view(torch.uint8)
                    transfers.append(dist.broadcast(data, 0, self.world.data_group, async_op=True))
                    nbytes += message.nbytes
        stall = time.monotonic() - start
        for transfer in transfers:
            transfer.wait()
        self.world.barrier()
        return SendCost(stall, nbytes, self.world.backend)

    def _take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        message = torch.empty(count, dtype=dtype, device=self.world.device)
        if count:
            dist.broadcast(message.view(torch.uint8), 0, self.world.data_group)
        return message

    def receive(self) -> float:
        staged: list[tuple[torch.Tensor, torch.Tensor]] = []
        for bucket in self.buckets:
            counts = self._take(len(bucket), torch.int64).tolist()
            indices = self._take(sum(counts), torch.int32).split_with_sizes(counts)
            values = self._take(sum(counts), self.model.words.dtype).split_with_sizes(counts)
            staged += zip(indices, values, strict=True)
        start = settle(self.world.device)
        for words, change in zip(self.live, staged, strict=True):
            scatter(words, *change)
        pause = settle(self.world.device) - start
        self.world.barrier()
        return pause

    def close(self) -> None:
        pass


class HasTensors(Protocol):
    @property
    def tensors(self) -> Mapping[str, Any]: ...


class SparseSyncMethod:
    """The public API, as a trainer and a rollout call it. Opening it includes the join."""

    def __init__(
        self,
        world: World,
        model: HasTensors,
        encoding: Any,
        bucket_size: int | None,
        pool: dict[str, Any] | None = None,
        **link: Any,
    ) -> None:
        """`pool` holds a profile's settings. They apply only where the encoding is automatic."""
        self.world = world
        if world.rank == 0:
            self.publisher = sparsesync.Publisher(
                model.tensors,
                listen=join_address(world.addresses[0], 0),
                encoding=encoding,
                bucket_size=bucket_size,
                profile={"default": pool} if pool and encoding == "auto" else None,
                token=world.token,
                **link,
            )
            world.share(self.publisher.address)
            world.barrier()  # Unlike the next wait, this ends at once if a rollout has failed.
            self.publisher.wait_for_subscribers(world.size - 1, timeout=TIMEOUT_S)
            self.send()
        else:
            address, name = world.share(None), f"rollout-{world.rank}"
            self.subscriber = sparsesync.Subscriber(
                model.tensors, address, name=name, token=world.token, **link
            )
            self.subscriber.connect(TIMEOUT_S)
            world.barrier()
            self.receive()

    def send(self) -> SendCost:
        start = time.monotonic()
        update = self.publisher.publish()
        stall = time.monotonic() - start
        report = update.wait(timeout=TIMEOUT_S)
        return SendCost(
            stall,
            sum(report.wire_bytes.values()) // len(report.wire_bytes),
            ", ".join(sorted(set(report.transports.values()))),
            max(report.copied_bytes.values()),
        )

    def receive(self) -> float:
        staged = self.subscriber.stage(timeout=TIMEOUT_S)
        start = time.monotonic()
        staged.commit()
        return time.monotonic() - start

    def close(self) -> None:
        # Rollouts leave first, or they would keep trying to reach a trainer that has gone.
        if self.world.rank:
            self.subscriber.close()
        self.world.barrier()
        if self.world.rank == 0:
            self.publisher.close()


def open_method(
    name: str, world: World, model: ModelSpec, bucket_size: int | None, link: dict[str, Any]
) -> Method:
    """Every rank calls this with the same bits in `model`."""
    match name:
        case "broadcast":
            return DenseBroadcast(world, model)
        case "index-value":
            return IndexValueBroadcast(world, model)
        case encoding:
            return SparseSyncMethod(world, model, encoding, bucket_size, **link)
