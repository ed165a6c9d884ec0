"""What the blocking and the asyncio Subscriber share: options, start-up and checked calls."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, cast

import torch
import torch.distributed as dist

from sparsesync.bindings.api.lifetime import BaseEnd
from sparsesync.bindings.models.described import Model, weights_of
from sparsesync.control.core.member import Member
from sparsesync.control.core.messages import MAX_NAME_LENGTH, Join
from sparsesync.control.errors import UsageError
from sparsesync.control.net.access import TLS, Access
from sparsesync.control.net.sockets import beside, parse_address
from sparsesync.control.tasks import Signal
from sparsesync.engine import settings
from sparsesync.engine.groups import RankGroup
from sparsesync.engine.layout.boxes import Catalog
from sparsesync.engine.memory.live import Live
from sparsesync.engine.memory.weights import Weights
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.peers.news import SharingNews
from sparsesync.engine.runtime import LoopCall
from sparsesync.engine.store import is_store
from sparsesync.engine.store.link import SHARDED
from sparsesync.engine.store.news import StoreNews
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.subscribe.failover import NetworkNews, sources_of
from sparsesync.engine.subscribe.follower import Follower
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.rank import GenerationStop, SubscriberRank
from sparsesync.engine.subscribe.sources import NewsSource
from sparsesync.engine.subscribe.stager import StagedUpdate
from sparsesync.engine.subscribe.staging_memory import Limits
from sparsesync.engine.transport.network import Network

Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]
#: Makes the weights from the publisher's shapes and dtypes, and its ties (alias to name).
Factory = Callable[[Specs, dict[str, str]], Model]


def discover(factory: Factory, catalog: Catalog) -> Live:
    names = catalog.names
    specs = {name: (catalog.shapes[i], catalog.dtype(i)) for i, name in enumerate(names)}
    return Live(weights_of(factory(specs, catalog.ties)), writable=True)


def checked_name(name: str | None, pool: str, prefix: str = "") -> str:
    """The name that was given, or one made up."""
    if name is None:
        name = f"{prefix}{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
    for option, text in (("name", name), ("pool", pool)):
        if not isinstance(text, str) or not 0 < len(text) <= MAX_NAME_LENGTH:
            raise UsageError(f"{option} must be text of 1 to {MAX_NAME_LENGTH} characters")
    return name


def _sharing_address(share: bool | str, sources: Sequence[str], rank: int) -> str | None:
    """Where this rank serves other engines, if it does. By default that is out of other machines'
    reach only if the source is."""
    if share is False:
        return None
    if not sources:
        raise UsageError("share= needs a publisher or a relay: a store cannot introduce engines")
    if share is True:
        return beside(sources[0])
    if not isinstance(share, str):
        raise UsageError(f'share must be True, False or "host:port", not {share!r}')
    parse_address(share)
    return beside(share) if rank else share


@dataclass(frozen=True)
class _SubscriberIntroduction:
    name: str
    pool: str
    instance: str
    tensors: tuple[str, ...]


class BaseStaged:
    def __init__(self, subscriber: BaseSubscriber, update: StagedUpdate) -> None:
        self._subscriber, self._update = subscriber, update

    @property
    def version(self) -> int:
        """A streaming commit may end at a later one, if the trainer has moved on."""
        return self._update.version.number

    @property
    def run(self) -> str:
        """The run that `version` counts in."""
        return self._update.version.run

    @property
    def streaming(self) -> bool:
        """It was too large to stage: it travels inside `commit()`, and has no undo."""
        return self._update.streaming

    def _commit(self, timeout: float | None, within: GenerationStop | None = None) -> LoopCall[int]:
        timeout_s = None if timeout is None else settings.seconds("timeout", timeout)
        rank, caller = self._subscriber._rank, self._subscriber._caller()
        return self._subscriber._runtime.call(
            lambda: rank.commit(self._update, caller, timeout_s, within or GenerationStop())
        )

    def _discard(self) -> LoopCall[None]:
        rank = self._subscriber._rank
        return self._subscriber._runtime.call(lambda: rank.discard(self._update))


class BaseSubscriber(BaseEnd):
    def __init__(
        self,
        model: Model | Factory,
        address: str | os.PathLike[str] | Sequence[str],
        *,
        name: str | None = None,
        pool: str = "default",
        staging_size: int | None = None,
        host_staging_size: int = 0,
        gpu_memory_size: int | None = None,
        trail_size: int | None = None,
        share: bool | str = False,
        store_options: Mapping[str, Any] | None = None,
        group: dist.ProcessGroup | None = None,
        transport: Literal["auto", "ucx", "nixl", "tcp"] = "auto",
        require: Literal["rdma", "gpudirect"] | None = None,
        token: str | None = None,
        tls: TLS | None = None,
        peer_timeout: float = settings.PEER_TIMEOUT_S,
    ) -> None:
        """Sizes are in bytes, and times in seconds.

        Args:
            model: A module or a mapping of names to tensors, which commits write into in place;
                or a function that makes one from the publisher's shapes and ties.
            address: A publisher, coordinator or relay as "host:port"; a list of those, in order
                of preference; or the URL or path of a store.
            name: What reports call this subscriber. It must be unique among a publisher's.
            pool: The pool of the publisher's profile whose settings apply.
            staging_size: The most that is staged beside the weights. A larger update streams
                inside `commit()`. The default is an eighth of the weights, and at least 64 MiB.
            host_staging_size: How much more may be staged, in host memory, such as a full copy.
            gpu_memory_size: What is reserved on each GPU when connecting; 128 MB is enough for
                any model. Staged changes and the undo spill to the host beyond it. The default is
                an eighth of the weights and at least 128 MiB, but at most half of what is free.
            trail_size: The most that is kept of earlier commits' undos, so that a trainer that
                resumes from an earlier step sends only a delta. The default is `staging_size`'s.
            share: Take weights from other engines that share, and serve them in turn, on any port
                or at this "host:port". The weights are then read between calls too, so call
                `suspend()` before they are moved or freed.
            store_options: Passed to the store's fsspec file system.
            group: The ranks that hold shards of one engine. All must make the same calls.
            transport: "auto" uses UCX where both ends have it, and otherwise TCP.
            require: Fail rather than use a path that lacks this.
            token: The publisher's token or a read-only one; by default SPARSESYNC_TOKEN.
            tls: Certificates, for encrypted connections.
            peer_timeout: The silence after which a peer counts as dead.
        """
        store, sources = None, tuple[str, ...]()
        if isinstance(address, os.PathLike) or (isinstance(address, str) and is_store(address)):
            store = Objects(address, store_options)
        else:
            sources = sources_of(address)
        settings.check_size("staging_size", staging_size)
        settings.check_size("host_staging_size", host_staging_size)
        settings.check_size("gpu_memory_size", gpu_memory_size, low=settings.MIN_BUCKET_BYTES)
        settings.check_size("trail_size", trail_size)
        gpu_bytes = gpu_memory_size and int(gpu_memory_size)
        limits = Limits(gpu_bytes, int(host_staging_size or 0), trail_size)
        name = checked_name(name, pool)
        silence_s = settings.seconds("peer_timeout", peer_timeout)
        network = Network(Access.of(token, tls), transport, require, silence_s)
        ranks, changed = RankGroup(group), Signal()
        if store and ranks.ranks > 1:
            raise UsageError(SHARDED)
        listen = _sharing_address(share, sources, ranks.rank)
        late = callable(model) and not isinstance(model, torch.nn.Module | Mapping | Weights)

        # First called inside `gather`, so that every rank hears of one rank's unfit model.
        @cache
        def own_weights() -> Live | None:
            return None if late else Live(weights_of(cast(Model, model)), writable=True)

        def introduce() -> _SubscriberIntroduction:
            live = own_weights()
            tensors = live.catalog.names if live else ()
            return _SubscriberIntroduction(name, pool, secrets.token_hex(8), tensors)

        everyone = ranks.gather(_SubscriberIntroduction, introduce)
        self._gate = gate = Gate(changed, limits, own_weights())
        leader = everyone[0]
        join = Join(leader.name, leader.instance, leader.pool, ranks.rank, ranks.ranks)
        self._member = member = Member(join, changed, silence_s)
        news: NewsSource
        if store:
            news = StoreNews(member, gate, changed, store, silence_s)
        else:
            names = {tensor for one in everyone for tensor in one.tensors}
            parts = member, gate, network, sources, names
            news = SharingNews(*parts, listen) if listen else NetworkNews(*parts)
        make = partial(discover, cast(Factory, model))
        follower = Follower(member, gate, changed, news, silence_s, make)
        self._rank = SubscriberRank(follower, staging_size)
        with self._opening("subscriber", self._rank.close):
            device = self._devices()[0]
            self._starting = self._runtime.call(lambda: follower.start(device))

    @property
    def name(self) -> str:
        return self._member.join.name

    @property
    def version(self) -> int | None:
        """The version that the weights are, bit for bit; None while they are not ready."""
        held = self._member.held
        return held.number if held else None

    @property
    def run(self) -> str | None:
        """The run that `version` counts in; None while the weights are not ready."""
        held = self._member.held
        return held.run if held else None

    def _devices(self) -> list[torch.device]:
        if self._gate.live:
            return self._gate.live.devices
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return [torch.device("cuda", torch.cuda.current_device())]
        return [torch.device("cpu")]

    def _caller(self) -> CallerStreams:
        return CallerStreams(self._devices())

    def _connect(self, timeout: float | None) -> LoopCall[None]:
        timeout_s, caller = settings.seconds("timeout", timeout), self._caller()
        return self._runtime.call(lambda: self._rank.connect(caller, timeout_s))

    def _stage(self, timeout: float | None, version: int | None = None) -> LoopCall[StagedUpdate]:
        settings.check_size("version", version)
        timeout_s, caller = settings.seconds("timeout", timeout), self._caller()
        if version is not None and not isinstance(self._rank.follower.news, StoreNews):
            raise UsageError("only a store has versions to choose from; a publisher has its newest")
        return self._runtime.call(lambda: self._rank.stage(caller, timeout_s, version))

    def _rollback(self, timeout: float | None) -> LoopCall[int]:
        timeout_s, caller = self._patience(timeout), self._caller()
        return self._runtime.call(lambda: self._rank.rollback(caller, timeout_s))

    def _verify(self, timeout: float | None) -> LoopCall[bool]:
        timeout_s, caller = self._patience(timeout), self._caller()
        return self._runtime.call(lambda: self._rank.verify(caller, timeout_s))

    def _suspend(self) -> LoopCall[None]:
        return self._runtime.call(self._rank.suspend)

    def _resume(self) -> LoopCall[None]:
        caller = self._caller()
        return self._runtime.call(lambda: self._rank.resume(caller))

    def _patience(self, timeout: float | None) -> float:
        return settings.seconds("timeout", timeout, self._rank.follower.silence_s)
