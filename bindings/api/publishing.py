"""What the blocking and the asyncio Publisher share: options, start-up and checked calls."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Literal

import torch.distributed as dist
from torch.optim import Optimizer

from sparsesync.bindings.api.lifetime import BaseEnd
from sparsesync.bindings.models.described import Dtypes, Model, weights_of
from sparsesync.bindings.models.optimizers import OptimizerHooks
from sparsesync.control.core.tally import STORE, TalliedUpdate
from sparsesync.control.errors import UsageError
from sparsesync.control.net.access import TLS, Access
from sparsesync.control.net.sockets import parse_address
from sparsesync.control.profile import Profile, load_profile
from sparsesync.control.report import Report, SubscriberStatus
from sparsesync.engine import settings
from sparsesync.engine.groups import RankGroup
from sparsesync.engine.memory.worker import CallerStreams
from sparsesync.engine.publish.offered import OfferedWeights
from sparsesync.engine.publish.rank import Options, meet
from sparsesync.engine.publish.serving import ServingOptions
from sparsesync.engine.runtime import LoopCall
from sparsesync.engine.store import writer
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.store.past import StoredPast
from sparsesync.engine.store.publisher import Storing, flush_at_exit, store_pool
from sparsesync.engine.transport.network import Network


def _pool_names(pool: str | Iterable[str]) -> frozenset[str]:
    names = list(pool) if isinstance(pool, Iterable) and not isinstance(pool, str) else [pool]
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"pool must be a name or a list of one or more names, not {pool!r}")
    return frozenset(names)


class BaseUpdate:
    def __init__(self, publisher: BasePublisher, entry: TalliedUpdate) -> None:
        self._publisher, self._entry = publisher, entry

    @property
    def version(self) -> int:
        return self._entry.version

    def _wait(
        self,
        timeout: float | None,
        until: str,
        quorum: int | None,
        pool: str | Iterable[str] | None,
    ) -> LoopCall[Report]:
        rank, store = self._publisher._rank, self._publisher._store
        if until not in ("committed", "staged", "stored"):
            raise UsageError(f'until must be "committed", "staged" or "stored", not {until!r}')
        if until == "stored" and (quorum is not None or pool is not None or store is None):
            raise UsageError('until="stored" needs a publisher with store=, and no quorum or pool')
        settings.check_size("quorum", quorum)
        timeout_s = settings.seconds("timeout", timeout)
        pools = None if pool is None else _pool_names(pool)
        runtime, entry = self._publisher._runtime, self._entry
        if store and until == "stored":
            return runtime.call(lambda: store.wait(entry, timeout_s))
        return runtime.call(lambda: rank.wait(entry, until, quorum, timeout_s, pools))


class BasePublisher(BaseEnd):
    def __init__(
        self,
        model: Model,
        listen: str = "127.0.0.1:0",
        *,
        dtype: Dtypes = None,
        encoding: Literal["auto", "compact", "plain", "dense"] = "auto",
        bucket_size: int | None = None,
        history_size: int | None = None,
        snapshot: Literal["device", "host"] = "device",
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        profile: Profile | None = None,
        min_changed: int = 0,
        store: str | os.PathLike[str] | None = None,
        store_options: Mapping[str, Any] | None = None,
        anchor_every: int = 50,
        keep_versions: int = 100,
        keep_runs: int = 3,
        flush_timeout: float = settings.TIMEOUT_S,
        coordinator: str | None = None,
        group: dist.ProcessGroup | None = None,
        transport: Literal["auto", "ucx", "nixl", "tcp"] = "auto",
        require: Literal["rdma", "gpudirect"] | None = None,
        token: str | None = None,
        tls: TLS | None = None,
        insecure: bool = False,
        peer_timeout: float = settings.PEER_TIMEOUT_S,
    ) -> None:
        """Sizes are in bytes, and times in seconds.

        Args:
            model: A module, or a mapping of names to tensors. It is only read.
            listen: The "host:port" to serve on. Port 0 picks a free one.
            dtype: What floating-point parameters are served as, or a mapping from glob patterns.
            encoding: The form of sparse updates. "auto" chooses for each link by measurement.
            bucket_size: The largest message. The default is 4 MiB, or 64 MiB on a GPU.
            history_size: The memory for old values, which sets how far back deltas reach. The
                default is an eighth of this rank's weights, and at least 64 MiB.
            snapshot: Where a GPU trainer's copy of the last version is kept.
            optimizer: Keep no snapshot, and log what these optimizers' steps change instead.
            profile: Settings for each pool of subscribers, as a mapping or a file's path.
            min_changed: Hold versions back until this many elements have changed.
            store: The URL or path of a store that every version is also written to.
            store_options: Passed to the store's fsspec file system.
            anchor_every: The versions between full copies in the store.
            keep_versions: How many of this run's newest versions the store keeps.
            keep_runs: How many runs the store keeps.
            flush_timeout: How long `close()` waits for the store.
            coordinator: The address of a `sparsesync serve`. By default rank 0 coordinates.
            group: The ranks that hold shards of the model. All must make the same calls.
            transport: "auto" uses UCX where both ends have it, and otherwise TCP.
            require: Fail rather than use a path that lacks this.
            token: The secret that peers must prove they know; by default SPARSESYNC_TOKEN.
            tls: Certificates, for encrypted connections.
            insecure: Listen beyond loopback with no token.
            peer_timeout: The silence after which a peer counts as dead.
        """
        settings.check_bucket_size("bucket_size", bucket_size)
        settings.check_size("history_size", history_size)
        if snapshot not in ("device", "host"):
            raise UsageError(f'snapshot must be "device" or "host", not {snapshot!r}')
        if coordinator is not None:
            parse_address(coordinator)
        settings.form_of(encoding)
        settings.check_size("min_changed", min_changed)
        silence_s = settings.seconds("peer_timeout", peer_timeout)
        network = Network(Access.of(token, tls, insecure), transport, require, silence_s)
        objects = None if store is None else Objects(store, store_options)
        past = StoredPast(objects, silence_s) if objects else None
        serving = ServingOptions(
            bucket_bytes=bucket_size,
            history_bytes=history_size,
            pools=load_profile(profile),
            encoding=encoding,
            pinned=snapshot == "host",
            min_changed=min_changed,
            has_store=store is not None,
            past=past,
        )
        options = Options(listen, coordinator, network, serving)
        policy = writer.StorePolicy(anchor_every, keep_versions, keep_runs)
        flush_s = settings.seconds("flush_timeout", flush_timeout)
        if objects:
            serving.pools[STORE] = store_pool(serving.pools, encoding)
        ranks = RankGroup(group)

        def offer() -> OfferedWeights:
            hooks = None if optimizer is None else OptimizerHooks(optimizer)
            return OfferedWeights(weights_of(model, dtype), hooks)

        cleanup = AsyncExitStack()
        if past:
            cleanup.push_async_callback(past.close)
        with self._opening("publisher", cleanup.aclose):
            self._rank = rank = meet(ranks, options, offer, self._runtime, cleanup)
            self._store = storing = Storing(rank, objects, flush_s) if objects else None
            if storing:
                cleanup.push_async_callback(storing.close)
                flush_at_exit(storing, self._runtime)
                if ranks.rank == 0:
                    storing.lead(policy, options, is_alone=ranks.ranks == 1)
            caller = rank.weights.prepare()
            self._starting = self._runtime.call(lambda: self._start(caller))

    @property
    def address(self) -> str:
        """Where subscribers connect, as "host:port"."""
        return self._rank.address

    @property
    def run(self) -> str:
        """Names this trainer's life. Versions count within it."""
        return self._rank.run

    async def _start(self, caller: CallerStreams) -> None:
        await self._rank.start(caller)
        if self._store:
            await self._store.start()

    def _publish(self, version: int | None, timeout: float | None) -> LoopCall[TalliedUpdate]:
        called_s = time.monotonic()
        settings.check_size("version", version)
        self._runtime.check_open()
        version = self._rank.claim(None if version is None else int(version))
        try:
            timeout_s = settings.seconds("timeout", timeout)
            caller = self._rank.weights.prepare()
        except BaseException:
            self._runtime.call(lambda: self._rank.forgo(version))
            raise
        return self._runtime.call(lambda: self._rank.publish(version, caller, timeout_s, called_s))

    def _wait_for_subscribers(self, count: int, timeout: float | None) -> LoopCall[list[str]]:
        settings.check_size("count", count)
        timeout_s = settings.seconds("timeout", timeout)
        return self._runtime.call(lambda: self._rank.wait_for_subscribers(count, timeout_s))

    def _configure(self, pool: str, changes: Mapping[str, object]) -> LoopCall[None]:
        return self._runtime.call(lambda: self._rank.configure(pool, changes))

    def _flush(self) -> LoopCall[None]:
        return self._runtime.call(self._rank.flush)

    def _suspend(self) -> LoopCall[None]:
        return self._runtime.call(self._rank.suspend)

    def _resume(self) -> LoopCall[None]:
        caller = CallerStreams(self._rank.weights.live.devices)
        return self._runtime.call(lambda: self._rank.resume(caller))

    def _status(self) -> LoopCall[dict[str, SubscriberStatus]]:
        return self._runtime.call(self._rank.status)
