"""Drives a NIXL agent from the running event loop. Only this file calls NIXL.

The agent has no listener and no thread. It is polled while something is in flight, which also
suits EFA, whose queues raise no events.

An allocation is registered when a buffer in it is first used, and stays so until torch frees it or
its key is revoked. A peer is given the key of one allocation at a time, never the agent's whole
metadata.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch

from sparsesync.control.errors import TransportError
from sparsesync.engine.transport.nixl import library
from sparsesync.engine.transport.nixl.inner_ucx import Knock, TrialMove, Visitor
from sparsesync.engine.transport.nixl.keys import Key, Loans
from sparsesync.engine.transport.polling import Polled, Poller
from sparsesync.engine.transport.ucx import process, strangers
from sparsesync.engine.transport.ucx.busy_sockets import BusySockets

MOST_KEYS = 64

_NAME_BYTES = 24  # UCX cuts longer names short.
_METADATA_HEAD = b"nixlSerDes|Agent" + _NAME_BYTES.to_bytes(8, "little")
#: These keep a late write out of a buffer that is in use again, so no variable may change them.
_SAFEGUARDS = {
    # UCX's own cache would keep a key valid after its buffer has been deregistered.
    "RCACHE_ENABLE": "n",
    # TCP's own writes bypass the endpoint, so failing that would not stop them.
    "TCP_PUT_ENABLE": "n",
}
_SETTINGS = {
    # This is how UCX finds that a lane has gone, and closes the sockets that it used.
    "KEEPALIVE_INTERVAL": "2s",
    # NIXL would register GPU memory only with the nearest NICs, whose rail a peer may not be on.
    "MAX_HCA_PER_GPU": "inf",
}
_ROUNDS = 64  # of progress, before other work gets its turn on the loop


class Pending(Protocol):
    def is_done(self) -> bool:
        """Raises TransportError if it failed. Do not ask again after that, or after True."""


class Agent:
    def __init__(self, settings: Mapping[str, str]) -> None:
        process.claim()
        nixl = library.load()
        self._bindings, self._ucx = nixl.bindings, nixl.ucx
        self._name = _new_name()
        before = strangers.listening()
        try:
            self._agent = self._start(settings, nixl.variables)
        except Exception as error:  # NIXL's errors share no other base.
            raise process.cannot_start("NIXL", error) from None
        self.resources = self._ucx.resources(self._name)
        self._worker = self._ucx.worker(self._name)
        self._keys: dict[tuple[int, int], Key] = {}  # by the storage's identity and address
        self._numbers = itertools.count()
        self._freed: deque[tuple[int, int]] = deque()  # Any thread appends to it.
        self._watched: set[tuple[int, int]] = set()
        self.loans = Loans(self._revoke)
        #: By a lane's name: what to call when its peer knocks.
        self._doors: dict[bytes, Callable[[], None]] = {}
        #: By a lane's name: the last endpoint that gave it.
        self._visitors: dict[bytes, Visitor] = {}
        self._knocks: deque[tuple[bytes, Visitor]] = deque()
        knocks = self._knocks
        self._ear = self._ucx.hear_knocks(self._worker, lambda *knock: knocks.append(knock))
        #: Called after each progress. Each says whether it is still waiting, and is dropped if not.
        self._waiters: set[Callable[[], bool]] = set()
        self._port_guard = strangers.PortGuard(before, self._agent.getLocalMD())
        self._busy_sockets = BusySockets()
        self._poller = Poller(self._progress)

    def register(self, buffer: torch.Tensor) -> Key:
        """The key of the allocation that `buffer` lies in."""
        storage = buffer.untyped_storage()
        identity = id(storage), storage.data_ptr()
        with self._calling("register a buffer (is `ulimit -l` unlimited?)"):
            self._deregister_freed()
            if identity not in self._keys:
                extent = storage.data_ptr(), storage.nbytes(), _gpu_of(buffer)
                listed = self._registration(*extent)
                self._agent.registerMem(listed)
                metadata = self._agent.getLocalPartialMD(listed, True)
                self._keys[identity] = Key(next(self._numbers), *extent, metadata)
        if identity not in self._watched:
            self._watched.add(identity)
            freed = self._freed
            process.when_freed(storage, lambda: freed.append(identity))
        return self._keys[identity]

    def open_door(self, name: bytes, on_knock: Callable[[], None]) -> None:
        """Call `on_knock` whenever a peer's new connection gives `name`, and drop its last one."""
        self._doors[name] = on_knock

    def shut_door(self, name: bytes) -> None:
        """Once this returns, the peer that had `name` cannot write here, even if it was stopped.

        A NIC serves whoever has the key, so keys are revoked. Any other transfer is a request that
        this process serves with no check of the key, but only on an endpoint that is alive.
        """
        del self._doors[name]
        if self._agent is not None:
            self._answer_knocks()
            self._drop_visitor(name)
            self.loans.recall(name)

    def poll(self, waiter: Callable[[], bool]) -> None:
        """Make progress, and call `waiter` after each round, until it returns False."""
        self._waiters.add(waiter)
        self._poller.wake()

    async def close(self) -> None:
        """Call it once no transfer is in flight."""
        self._poller.close()
        self._port_guard.close()
        self._waiters.clear()
        self._agent = None

    def _start(self, settings: Mapping[str, str], variables: Mapping[str, str]) -> Any:
        settings = {**_SETTINGS, **settings, **_SAFEGUARDS}
        # NIXL cuts its list of settings at every comma, so lists must go by the environment.
        lists = {f"UCX_{name}": value for name, value in settings.items() if "," in value}
        others = ",".join(f"{name}={value}" for name, value in settings.items() if "," not in value)
        configuration = self._bindings.nixlAgentConfig()
        configuration.useProgThread = configuration.useListenThread = False
        hidden = [f"UCX_{name}" for name in _SAFEGUARDS]  # NIXL lets any variable win.
        with process.variables({**lists, **variables}, hidden):
            agent = self._bindings.nixlAgent(self._name, configuration)
            agent.createBackend("UCX", {"engine_config": others})
        return agent

    def _progress(self) -> Polled:
        rounds = 0
        while rounds < _ROUNDS and self._ucx.ucp.ucp_worker_progress(self._worker):
            rounds += 1
        self._deregister_freed()
        self._answer_knocks()
        for waiter in list(self._waiters):
            if not waiter():
                self._waiters.discard(waiter)
        if rounds:
            return Polled.MOVED
        return Polled.WAITING if self._waiters else Polled.IDLE

    def _deregister_freed(self) -> None:
        while self._freed:
            identity = self._freed.popleft()
            self._watched.remove(identity)
            if key := self._keys.get(identity):
                self.loans.forget(key)
                self._revoke(key)

    def _revoke(self, key: Key) -> None:
        self._keys = {identity: kept for identity, kept in self._keys.items() if kept is not key}
        self._agent.deregisterMem(self._registration(key.address, key.length, key.gpu))

    def _answer_knocks(self) -> None:
        while self._knocks:
            name, visitor = self._knocks.popleft()
            if name in self._doors:
                self._drop_visitor(name)
                self._visitors[name] = visitor
                self._doors[name]()

    def _drop_visitor(self, name: bytes) -> None:
        visitor = self._visitors.pop(name, None)
        if visitor is not None and self._ucx.is_alive(self._name, visitor):
            self._fail(visitor.endpoint)

    def _fail(self, endpoint: int) -> None:
        self._busy_sockets.stop_writing(endpoint)
        self._ucx.fail(endpoint)
        self._ucx.ucp.ucp_worker_progress(self._worker)

    def _registration(self, address: int, length: int, gpu: int | None) -> Any:
        return self._bindings.nixlRegDList(self._kind(gpu), [(address, length, gpu or 0, "")])

    def _extent(self, address: int, length: int, gpu: int | None) -> Any:
        return self._bindings.nixlXferDList(self._kind(gpu), [(address, length, gpu or 0)])

    def _kind(self, gpu: int | None) -> Any:
        return self._bindings.DRAM_SEG if gpu is None else self._bindings.VRAM_SEG

    @contextlib.contextmanager
    def _calling(self, purpose: str) -> Iterator[None]:
        if self._agent is None:
            raise TransportError("the transport was closed")
        try:
            yield
        except TransportError:
            raise
        except Exception as error:
            raise TransportError(f"NIXL could not {purpose}: {error}") from None


class LaneEndpoint:
    """An endpoint that belongs to one lane, so that stopping its transfers stops no other's.

    NIXL keeps one endpoint for each name, so the peer is loaded under a name made up for this.
    NIXL cannot replace a key either: when the peer reuses an address, the lane makes a new one.
    """

    def __init__(self, agent: Agent, key: Key) -> None:
        self._owner, self._name = agent, _new_name()
        self._keys: dict[int, Key] = {}
        with agent._calling("reach the peer (do the two share a fabric or a network?)"):
            before = agent._ucx.endpoints(agent._name)
            self._load(key)
            (self._endpoint,) = agent._ucx.endpoints(agent._name) - before

    def knock(self, name: bytes) -> Pending:
        return Knock(self._owner._ucx, self._endpoint, name)

    def can_take(self, key: Key) -> bool:
        if key.number in self._keys:
            return True
        return len(self._keys) < MOST_KEYS and not any(map(key.overlaps, self._keys.values()))

    def move(self, buffer: torch.Tensor, key: Key, address: int, *, writes: bool) -> Pending:
        owner = self._owner
        owner.register(buffer)
        with owner._calling("start a transfer"):
            if key.number not in self._keys:
                self._load(key)
            local = owner._extent(buffer.data_ptr(), buffer.numel(), _gpu_of(buffer))
            remote = owner._extent(address, buffer.numel(), key.gpu)
            way = owner._bindings.NIXL_WRITE if writes else owner._bindings.NIXL_READ
            return _PendingMove(owner, owner._agent.createXferReq(way, local, remote, self._name))

    def try_move(self, buffer: torch.Tensor, key: Key, *, writes: bool) -> TrialMove:
        """To or from the start of the allocation that this connection was made with."""
        # In the metadata, UCX's packed key follows the allocation's address, length and device.
        extent = struct.pack("<QQQ", key.address, key.length, key.gpu or 0)
        packed = key.metadata.partition(extent)[2]
        if not packed or buffer.numel() > key.length:
            raise TransportError("the peer's key does not fit its probe")
        ends = buffer.data_ptr(), key.address, buffer.numel()
        return TrialMove(self._owner._ucx, self._endpoint, packed, *ends, writes=writes)

    def stop(self) -> None:
        """Fail what is in flight, and tell the peer's UCX that this end has gone."""
        if self._is_known():
            self._owner._fail(self._endpoint)

    def close(self) -> None:
        """Call it once no transfer is in flight."""
        self.stop()
        if self._is_known():
            self._owner._agent.invalidateRemoteMD(self._name)

    def _is_known(self) -> bool:
        """NIXL drops a peer, and frees its endpoint, when it sees that one has failed."""
        owner = self._owner
        if owner._agent is None:
            return False
        nothing = owner._bindings.nixlXferDList(owner._bindings.DRAM_SEG)
        return bool(owner._agent.checkRemoteMD(self._name, nothing) == owner._bindings.NIXL_SUCCESS)

    def _load(self, key: Key) -> None:
        if not key.metadata.startswith(_METADATA_HEAD):
            raise TransportError("the peer's NIXL writes another format: install the same version")
        rest = key.metadata[len(_METADATA_HEAD) + _NAME_BYTES :]
        self._owner._agent.loadRemoteMD(_METADATA_HEAD + self._name.encode() + rest)
        self._keys[key.number] = key


class _PendingMove:
    def __init__(self, owner: Agent, handle: int) -> None:
        self._owner, self._handle = owner, handle
        try:
            owner._agent.postXferReq(handle)
        except Exception:
            owner._agent.releaseXferReq(handle)
            raise

    def is_done(self) -> bool:
        owner, is_over = self._owner, True
        with owner._calling("finish a transfer, so the peer may be gone"):
            try:
                is_over = owner._agent.getXferStatus(self._handle) != owner._bindings.NIXL_IN_PROG
            finally:
                if is_over:
                    owner._agent.releaseXferReq(self._handle)
        return bool(is_over)


def _new_name() -> str:
    return secrets.token_hex(_NAME_BYTES // 2)


def _gpu_of(buffer: torch.Tensor) -> int | None:
    return buffer.device.index if buffer.is_cuda else None
