"""A relay, put together: the host copy, its upstream (publishers or a store), and its port."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch

from sparsesync.bindings.api import aio
from sparsesync.bindings.api.subscribing import Specs, checked_name, discover
from sparsesync.bindings.models.described import weights_of
from sparsesync.control.core.member import Member
from sparsesync.control.core.messages import Join
from sparsesync.control.errors import DeadlineError, Error, MismatchError, UsageError
from sparsesync.control.net.access import TLS, Access
from sparsesync.control.profile import Profile, load_profile
from sparsesync.control.tasks import Signal
from sparsesync.engine import settings
from sparsesync.engine.publish.port import ControlPort
from sparsesync.engine.publish.serving import ServingOptions
from sparsesync.engine.relay.downstream import Forwarded, serve_copy
from sparsesync.engine.relay.upstream import Relayed, Upstream
from sparsesync.engine.store import is_store
from sparsesync.engine.subscribe.failover import NetworkNews, sources_of
from sparsesync.engine.subscribe.follower import Follower
from sparsesync.engine.subscribe.gate import Gate
from sparsesync.engine.subscribe.staging_memory import Limits
from sparsesync.engine.transport.network import Network

logger = logging.getLogger("sparsesync")

#: Before a store is read again, after an update from it failed.
RETRY_S = 1.0
#: A store does not record its runs' epochs. This one loses every tie.
UNKNOWN_EPOCH = 1


def host_copy(specs: Specs, ties: dict[str, str]) -> dict[str, torch.Tensor]:
    """Zeroed host tensors for whatever a publisher has. It is a factory for a Subscriber."""

    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # Not every dtype can be filled, and bytes can.
        memory = torch.empty(shape, dtype=dtype, device="cpu")
        memory.view(-1).view(torch.uint8).zero_()
        return memory

    own = {name: zeros(*spec) for name, spec in specs.items() if name not in ties}
    return {name: own[ties.get(name, name)] for name in specs}


class Relay:
    """It lives on one event loop: `open`, then `run` until that is cancelled, then `close`."""

    def __init__(
        self,
        upstream: str,
        *,
        name: str | None = None,
        pool: str = "default",
        profile: Profile | None = None,
        bucket_size: int | None = None,
        history_size: int | None = None,
        trail_size: int | None = None,
        store_options: Mapping[str, Any] | None = None,
        transport: Literal["auto", "ucx", "nixl", "tcp"] = "auto",
        require: Literal["rdma", "gpudirect"] | None = None,
        token: str | None = None,
        tls: TLS | None = None,
        insecure: bool = False,
        upstream_transport: Literal["auto", "ucx", "nixl", "tcp"] = "auto",
        upstream_token: str | None = None,
        upstream_tls: TLS | None = None,
        peer_timeout: float = settings.PEER_TIMEOUT_S,
    ) -> None:
        """`upstream` is a store, or addresses with commas between them.

        `name`, `pool`, `trail_size`, `store_options` and the `upstream_` options are those of a
        Subscriber, towards the upstream. The others are a Publisher's, towards its own subscribers.
        """
        self._upstream, self._pool = upstream, pool
        self._sources = () if is_store(upstream) else sources_of(upstream)
        self._name = checked_name(name, pool, "relay-")
        settings.check_bucket_size("bucket_size", bucket_size)
        settings.check_size("history_size", history_size)
        settings.check_size("trail_size", trail_size)
        self._trail_bytes, self._store_options = trail_size, store_options
        silence_s = settings.seconds("peer_timeout", peer_timeout)
        access = Access.of(token, tls, insecure)
        if not access.may_publish:
            raise UsageError(
                "a relay publishes to its subscribers, which a read-only token cannot do: "
                "keep that one for the upstream, and give the relay a token of its own"
            )
        theirs = Access.of(token if upstream_token is None else upstream_token, upstream_tls)
        self._network = Network(theirs, upstream_transport, None, silence_s)
        self._options = ServingOptions(bucket_size, history_size, load_profile(profile))
        self._downstream = Network(access, transport, require, silence_s)
        self._port: ControlPort | None = None

    async def open(self, listen: str) -> str:
        """Listen, and return the address with its port."""
        self._port = port = await ControlPort.open(listen, self._downstream, is_relay=True)
        await port.open_transports(torch.device("cpu"), self._options.pools)
        return port.listener.address

    async def run(self, relayed: Callable[[Relayed], None] = lambda _: None) -> None:
        """Each round makes a new host copy, for a run whose tensors differ from the last one's."""
        if self._port is None:
            raise UsageError("call open() before run()")
        while True:
            await (self._from_network if self._sources else self._from_store)(self._port, relayed)

    async def close(self) -> None:
        if self._port:
            await self._port.close()

    async def _from_network(self, port: ControlPort, relayed: Callable[[Relayed], None]) -> None:
        join, changed = Join(self._name, secrets.token_hex(8), self._pool, 0, 1), Signal()
        silence_s = self._network.silence_s
        member = Member(join, changed, silence_s)
        gate = Gate(changed, Limits(trail_bytes=self._trail_bytes))
        news = NetworkNews(member, gate, self._network, self._sources, is_relay=True)
        follower = Follower(member, gate, changed, news, silence_s, partial(discover, host_copy))
        await Upstream(follower, port, self._options, relayed).run()

    async def _from_store(self, port: ControlPort, relayed: Callable[[Relayed], None]) -> None:
        """A version is served once all of it has been read."""
        copy: dict[str, torch.Tensor] = {}

        def make(specs: Specs, ties: dict[str, str]) -> dict[str, torch.Tensor]:
            copy.update(host_copy(specs, ties))
            return copy

        async with aio.Subscriber(
            make,
            self._upstream,
            name=self._name,
            transport="tcp",
            trail_size=self._trail_bytes,
            store_options=self._store_options,
        ) as reader:
            version = await _next_version(reader)
            try:
                while run := reader.run:
                    serving = serve_copy(run, UNKNOWN_EPOCH, weights_of(copy), port, self._options)
                    async with serving as served:
                        while reader.run == run:
                            if version > served.announcer.release.last:
                                await Forwarded(served, version).seal()
                                relayed(Relayed(run, version, None))
                            version = await _next_version(reader)
            except MismatchError as error:
                logger.warning("starting a new copy: %s", error)


async def _next_version(reader: aio.Subscriber) -> int:
    """A later version may mend what is damaged in a store, so that is only logged."""
    logged = ""
    while True:
        try:
            return await reader.update()
        except (MismatchError, UsageError):
            raise
        except DeadlineError:
            pass  # a trainer may be idle for as long as it likes
        except Error as error:
            if logged != (logged := str(error)):
                logger.warning("the store will be read again: %s", error)
            await asyncio.sleep(RETRY_S)
