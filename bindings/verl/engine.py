"""The checkpoint engine. One instance lives in each actor rank, and one in each rollout worker.

verl runs prepare, build_topology, init_process_group, send or receive, and finalize on every
sync. A delta needs its base, so the publisher, the subscribers and their copies outlive all that.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from sparsesync.bindings.api.blocking import Publisher, Subscriber
from sparsesync.bindings.verl.share import KEEP, HostCopies
from sparsesync.control.errors import TransportError, UsageError, printable
from sparsesync.control.net.access import TOKEN_VARIABLE, read_only_token
from sparsesync.control.net.host import chosen_interface
from sparsesync.control.net.sockets import at_allowed_port, confine, join_address
from sparsesync.control.tasks import Deadline
from sparsesync.engine import settings

BACKEND = "sparsesync"

_BOTH = ("transport", "require", "peer_timeout")
_PUBLISHER = (*_BOTH, "encoding", "history_size", "profile")
_SUBSCRIBER = (*_BOTH, "pool", "staging_size")


@dataclass(frozen=True)
class Round:
    """What actor rank 0 tells every worker before a sync. verl's driver passes it on."""

    #: Names the actor's life, since rollout workers may outlive it.
    actor: str
    address: str
    #: Not `global_steps`, which may be None, repeat, or go back.
    version: int
    #: None if the workers have one in their environment.
    token: str | None = field(repr=False)


@CheckpointEngineRegistry.register(BACKEND)
class Engine(CheckpointEngine):  # type: ignore[misc]
    """Takes `engine_kwargs.sparsesync`, which docs/verl.md lists.

    verl's `bucket_size` is that of its hand-over to the inference engine, and is not used here.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        dtype: str | None = "bfloat16",
        keep: Sequence[str] = KEEP,
        host: str | None = None,
        port: int = 0,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        if unknown := sorted(options.keys() - {*_PUBLISHER, *_SUBSCRIBER}):
            names = printable(", ".join(unknown))
            raise UsageError(f"engine_kwargs.{BACKEND} has unknown options: {names}")
        settings.check_size("port", port, high=65535)
        self._timeout_s = settings.seconds("timeout", timeout)
        self._is_master, self._host, self._port, self._options = is_master, host, port, options
        self._share = HostCopies(dtype, keep)
        self._announced: Round | None = None
        self._reserved: socket.socket | None = None
        self._round: Round | None = None
        self._rollouts = 0
        self._publisher: Publisher | None = None
        self._subscriber: Subscriber | None = None
        self._followed = ""
        self._mirror: dict[str, torch.Tensor] = {}

    def prepare(self) -> Round | None:
        if not self._is_master:
            return None
        if (last := self._announced) is None:
            token = None if os.environ.get(TOKEN_VARIABLE) else secrets.token_urlsafe(32)
            last = Round(secrets.token_hex(8), self._reserve(), 0, token)
        self._announced = Round(last.actor, last.address, last.version + 1, last.token)
        return self._announced

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: Sequence[Round | None]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        if (first := metadata[0]) is None:
            raise UsageError("the engine of actor rank 0 must be made with is_master=True")
        token = first.token and read_only_token(first.token)
        reading = Round(first.actor, first.address, first.version, token)
        actors: dict[str, list[Any]] = {
            "round": [first] * actor_wg_world_size,
            "rollouts": [rollout_world_size] * actor_wg_world_size,
        }
        return actors, {"round": [reading] * rollout_world_size}

    def init_process_group(self, round: Round, rollouts: int = 0) -> None:
        self._round, self._rollouts = round, rollouts

    def finalize(self) -> None:
        self._round = None

    def close(self) -> None:
        """verl never calls this: its workers' exit does the same."""
        for held in (self._reserved, self._publisher, self._subscriber):
            if held:
                held.close()

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        round = self._current()
        group = dist.group.WORLD if dist.is_initialized() else None
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
        self._share.fill(weights, rank, ranks)
        if self._publisher is None:
            if self._reserved:
                self._reserved.close()
            self._publisher = Publisher(
                self._share.tensors,
                round.address,
                group=group,
                token=round.token,
                **self._among(_PUBLISHER),
            )
        update = self._publisher.publish(round.version, timeout=self._timeout_s)
        if not self._is_master:
            return {}
        # A count, because a replica that verl has removed may still be connected.
        report = await asyncio.to_thread(update.wait, self._timeout_s, quorum=self._rollouts)
        return report.metrics()

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Yields nothing until the whole version is here and proven.

        Unchanged tensors are yielded too: loaders fuse neighbours, and sleep discards weights.
        """
        await asyncio.to_thread(self._follow, self._current())
        on_gpu = torch.cuda.is_available()
        for name, tensor in self._mirror.items():
            yield name, tensor.cuda() if on_gpu else tensor

    def _follow(self, round: Round) -> None:
        if self._subscriber is None or self._followed != round.actor:
            if self._subscriber:
                self._subscriber.close()
            self._subscriber = Subscriber(
                self._allocate, round.address, token=round.token, **self._among(_SUBSCRIBER)
            )
            self._followed = round.actor
        deadline = Deadline(self._timeout_s)
        # A worker that is new, or that sat out a sync, may first be offered the version before.
        while self._subscriber.update(deadline.left_s) < round.version:
            pass

    def _allocate(
        self, specs: Mapping[str, tuple[tuple[int, ...], torch.dtype]], ties: Mapping[str, str]
    ) -> dict[str, torch.Tensor]:
        """Keeps the tensors that still fit, so that a restarted actor sends only what differs."""
        old = {n: t for n, t in self._mirror.items() if specs.get(n) == (tuple(t.shape), t.dtype)}
        self._mirror = {
            name: old[name] if name in old else torch.zeros(shape, dtype=dtype, device="cpu")
            for name, (shape, dtype) in specs.items()
        }
        return self._mirror

    def _reserve(self) -> str:
        """Workers need the address before a publisher can exist, for that takes the tensors."""
        host = self._host or ("0.0.0.0" if chosen_interface() else None)
        host = host or ray.util.get_node_ip_address().strip("[]")  # type: ignore[no-untyped-call]
        family, (host, _) = confine(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, 0))
        reserved = socket.socket(family)
        try:
            # Lets a restarted actor have its fixed port back at once.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(self._port))
            # It is free for a moment before the publisher listens, and others take the lowest.
            at_allowed_port((host, self._port), reserved.bind, highest=True)
        except OSError as error:
            reserved.close()
            wanted = printable(join_address(host, self._port))
            raise TransportError(f"cannot listen on {wanted}: {error}") from error
        self._reserved = reserved
        return join_address(host, reserved.getsockname()[1])

    def _current(self) -> Round:
        if self._round is None:
            raise UsageError("init_process_group must come before every send or receive")
        return self._round

    def _among(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in names}
