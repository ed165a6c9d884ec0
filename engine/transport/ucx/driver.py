"""Drives a UCX worker from the running event loop. Only this file touches ucxx.

ucxx's public asyncio layer spins a core while a receive is pending, and lets a cancelled receive
go on writing to its buffer. So this uses the private module beneath it, under three rules:

- The worker is progressed only by the loop's thread. It sleeps on its event descriptor, except on
  EFA: that raises no events, so UCX would not use it for a worker that asks for them.
- A buffer is held until UCX completes its request. Requests cannot be cancelled one by one;
  closing their endpoint completes them all.
- ucxx frees an object, and its descriptors, with the last reference. Its objects therefore live in
  attributes that `close` clears, never in a local variable that a traceback could keep.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import importlib
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sparsesync.control.errors import TransportError, printable
from sparsesync.engine.memory.buffers import abandon
from sparsesync.engine.transport.polling import TICK_S, Polled, Poller
from sparsesync.engine.transport.ucx import library, process, strangers
from sparsesync.engine.transport.ucx.busy_sockets import BusySockets
from sparsesync.engine.transport.ucx.route import resources_of

logger = logging.getLogger("sparsesync")

CLOSE_SECONDS = 5.0
NO_PATH = "UCX has no path to the peer: do the two share a fabric, or a network that UCX may use?"
#: Larger messages wait for their receive and land in place, rather than in UCX's own buffers.
IN_PLACE_BYTES = 8192

_MEMORY_EVENTS = 0b11 << 16 | 0b11 << 20  # UCM_EVENT_VM_* and UCM_EVENT_MEM_TYPE_*
_abandoned: list[_PendingRequest] = []  # UCX never completed these.
_watched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


@dataclass(frozen=True)
class _Modules:
    core: Any
    array: Any
    forget_cancelled: Callable[[ctypes.c_void_p], int]
    ucm: ctypes.CDLL


def load() -> None:
    """Load UCX, leaving the process's signals, output and environment as they were."""
    with process.loading():
        _modules()


@functools.cache
def _modules() -> _Modules:
    is_second = bool(process.loaded("libucm")) and library.loaded_folder() is None
    try:
        library.load_chosen_build()
        core = importlib.import_module("ucxx._lib.libucxx")
        # ucxx::Endpoint::getCancelingSize, which has no Python binding. See `Endpoint._release`.
        forget = ctypes.CDLL(core.__file__)["_ZNK4ucxx8Endpoint16getCancelingSizeEv"]
        ucm = ctypes.CDLL("libucm.so.0")
        if is_second:  # It has patched nothing, and would otherwise give up its cache.
            ucm.ucm_set_external_event(_MEMORY_EVENTS)
        return _Modules(core, importlib.import_module("ucxx._lib.arr"), forget, ucm)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        if isinstance(error, TransportError):
            raise
        raise TransportError(
            f"ucxx did not load ({printable(str(error))}): install sparsesync[cu12] or "
            "sparsesync[cu13], whichever matches torch's CUDA version"
        ) from error


def version() -> str:
    load()
    return ".".join(map(str, _modules().core.get_ucx_version()))


def _new_context(settings: Mapping[str, str], *, events: bool) -> Any:
    core = _modules().core
    features = (core.Feature.TAG, core.Feature.WAKEUP) if events else (core.Feature.TAG,)
    defaults = {} if "UCX_RNDV_THRESH" in os.environ else {"RNDV_THRESH": str(IN_PLACE_BYTES)}
    return core.UCXContext({**defaults, **settings}, features)


def _needs_polling(resources: list[str]) -> bool:
    return any(resource.startswith("srd/") for resource in resources)


def _watch(storage: torch.UntypedStorage) -> None:
    """Have UCX forget a buffer's registration when it is freed."""
    if storage not in _watched:
        _watched.add(storage)
        extent = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        process.when_freed(storage, functools.partial(_modules().ucm.ucm_vm_munmap, *extent))


class _DeviceMemory:
    """A CUDA tensor's address. torch's own export would also name a stream, which UCX ignores."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer = buffer
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (buffer.data_ptr(), False),
            "shape": (buffer.numel(),),
            "strides": None,
            "typestr": "|u1",
        }


def _as_array(buffer: torch.Tensor) -> Any:
    """The tensor's own memory, in the form that ucxx takes."""
    _watch(buffer.untyped_storage())
    return _modules().array.Array(_DeviceMemory(buffer) if buffer.is_cuda else buffer.numpy())


@dataclass(eq=False)
class _PendingRequest:
    handle: Any
    buffer: torch.Tensor
    done: asyncio.Future[str | None]  # the reason for failure, if any


class UcxWorker:
    """A UCX context and its one worker."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        process.claim()
        load()
        self._core = _modules().core
        self._loop = asyncio.get_running_loop()
        self._descriptor: int | None = None
        before = strangers.listening()
        try:
            self._context = _new_context(settings, events=True)
            self.resources = resources_of(self._context.info)
            if _needs_polling(self.resources):
                self._context = _new_context(settings, events=False)
            self._worker = self._core.UCXWorker(self._context)
            if not _needs_polling(self.resources):
                self._worker.init_blocking_progress_mode()
                self._descriptor = self._worker.epoll_file_descriptor
        except (self._core.UCXError, OSError, RuntimeError) as error:
            self._worker = self._context = None
            raise process.cannot_start("UCX", error) from None
        self.address = bytes(self._worker.address)
        self._port_guard = strangers.PortGuard(before, self.address)
        self._busy_sockets = BusySockets()
        self._endpoints: set[Endpoint] = set()
        self._checked_s = 0.0
        self._poller = Poller(self._progress)
        if self._descriptor is not None:
            self._loop.add_reader(self._descriptor, self._poller.wake)

    def connect(self, address: bytes) -> Endpoint:
        """UCX pairs this worker's n-th endpoint to another with that one's n-th to this."""
        if self._worker is None:
            raise TransportError("the transport was closed")
        self.wake()
        try:
            peer = self._core.UCXAddress.create_from_buffer(address)
            # Without error handling, the last argument, a peer's death aborts this process.
            return Endpoint(self, self._worker.create_endpoint_from_worker_address(peer, True))
        except self._core.UCXUnreachableError:
            raise TransportError(NO_PATH) from None
        except self._core.UCXError as error:
            raise TransportError(f"UCX cannot connect: {error}") from None

    def has_unmatched(self, tag: int, mask: int) -> bool:
        """Whether a message has arrived that no receive has claimed."""
        # Probing progresses the worker, so the caller must see to it that it is armed again.
        tags = self._core.UCXXTag(tag), self._core.UCXXTagMask(mask)
        return bool(self._worker.tag_probe(*tags).matched)

    def discard_unmatched(self, tag: int, mask: int) -> None:
        """Free the messages that a closed endpoint left behind, by receiving them as truncated."""
        self.wake()
        while self._worker is not None and self.has_unmatched(tag, mask):
            tags = self._core.UCXXTag(tag), self._core.UCXXTagMask(mask)
            self._worker.tag_recv(_as_array(_SINK), *tags)

    def wake(self) -> None:
        """Progress soon. Any call into UCX may leave work that raises no event."""
        self._poller.wake()

    async def close(self) -> None:
        while self._worker is not None:
            self.wake()
            self._worker.progress()  # It lets go of finished requests.
            if not self._endpoints:
                self._release()
            await asyncio.gather(*(endpoint.close() for endpoint in list(self._endpoints)))

    def _release(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
        self._poller.close()
        self._port_guard.close()
        self._worker = None
        self._context = None

    def _progress(self) -> Polled:
        moved = self._worker.progress_once()
        self._worker.progress()  # This also cancels the requests of endpoints that failed.
        busy = [endpoint for endpoint in self._endpoints if endpoint._requests]
        if busy and time.monotonic() > self._checked_s + TICK_S:
            self._checked_s = time.monotonic()
            for endpoint in busy:
                if endpoint.on_tick is not None:
                    endpoint.on_tick()
        for endpoint in busy:
            endpoint._settle()
        # A full shared-memory queue raises no event when it drains, so UCX refuses to be armed.
        can_sleep = not (busy or moved) if self._descriptor is None else self._worker.arm()
        if can_sleep:
            return Polled.IDLE
        return Polled.MOVED if moved else Polled.WAITING


_SINK = torch.empty(1, dtype=torch.uint8, device="cpu")


class Endpoint:
    """One connection. Any failure, and the cancellation of any call, closes it for good."""

    def __init__(self, worker: UcxWorker, handle: Any) -> None:
        self._owner = worker
        self._core = worker._core
        self._handle = handle
        self._requests: list[_PendingRequest] = []
        self._give_up_at = math.inf
        self.failure: str | None = None
        self.on_tick: Callable[[], None] | None = None
        self.on_failure: Callable[[], None] | None = None
        worker._endpoints.add(self)

    async def send(self, buffer: torch.Tensor, tag: int) -> None:
        await self._transfer("tag_send", buffer, tag)

    async def receive(self, buffer: torch.Tensor, tag: int) -> None:
        await self._transfer("tag_recv", buffer, tag)

    def describe(self) -> str:
        """UCX's account of this endpoint's lanes and protocols, which ucxx does not expose."""
        if self.failure is not None or not self._handle.alive:
            raise TransportError(self.failure or self._diagnose("closed"))
        print_info = ctypes.CDLL("libucp.so.0").ucp_ep_print_info
        return process.printed(print_info, self._handle.handle)

    def abort(self, reason: str) -> None:
        """Start closing. What is in flight fails with `reason`, once UCX has let go of it."""
        if self.failure is not None:
            return
        self.failure = reason
        self.on_tick = None
        self._give_up_at = time.monotonic() + CLOSE_SECONDS
        if self._handle.alive:
            self._owner._busy_sockets.stop_writing(self._handle.handle)
        self._handle.close_blocking()  # Forced: it does not wait for the peer.
        self._owner.wake()
        self._settle()
        if self.on_failure is not None:
            self.on_failure()

    async def close(self) -> None:
        self.abort("the lane was closed")
        if self._requests:
            await asyncio.wait([request.done for request in self._requests])

    async def _transfer(self, operation: str, buffer: torch.Tensor, tag: int) -> None:
        done = self._post(operation, buffer, tag)
        cancellation = None
        while not done.done():
            try:
                await asyncio.shield(done)
            except asyncio.CancelledError as error:
                cancellation = error
                self.abort("a transfer was cancelled")
        if cancellation is not None:
            raise cancellation
        if (reason := done.result()) is not None:
            raise TransportError(reason)

    def _post(self, operation: str, buffer: torch.Tensor, tag: int) -> asyncio.Future[str | None]:
        if self.failure is None and not self._handle.alive:
            self.abort(self._diagnose("closed"))
        if self.failure is not None:
            raise TransportError(self.failure)
        done = self._owner._loop.create_future()
        try:
            arguments = _as_array(buffer), self._core.UCXXTag(tag)
            self._requests.append(
                _PendingRequest(getattr(self._handle, operation)(*arguments), buffer, done)
            )
        except (self._core.UCXError, ValueError) as error:
            self.abort(f"UCX refused a buffer: {error}")
            done.set_result(self.failure)
        self._owner.wake()
        return done

    def _settle(self) -> None:
        """Report the requests that UCX has completed."""
        failure = None
        for request in [request for request in self._requests if request.handle.completed]:
            reason = None
            try:
                request.handle.check_error()
            except self._core.UCXError as error:
                reason = failure = self.failure or failure or self._diagnose(str(error))
            request.handle = None
            self._requests.remove(request)
            request.done.set_result(reason)
        if failure is not None:
            self.abort(failure)
        if self.failure is None:
            return
        if self._requests and time.monotonic() > self._give_up_at:
            logger.warning("UCX kept %d buffers of a closed lane", len(self._requests))
            for request in self._requests:
                abandon(request.buffer)
                request.done.set_result(self.failure)
            _abandoned.extend(self._requests)
            self._requests.clear()
        if not self._requests and self._handle is not None:
            self._release()

    def _release(self) -> None:
        # A closed endpoint and the requests that it cancelled refer to each other, which would
        # keep the whole worker open for ever. Only counting them makes it drop the finished ones.
        _modules().forget_cancelled(ctypes.c_void_p(self._handle.ucxx_ptr))
        self._handle = None
        self._owner._endpoints.discard(self)

    def _diagnose(self, symptom: str) -> str:
        """A request on a dead endpoint says only "cancelled" or "truncated"; find the cause."""
        try:
            self._handle.raise_on_error()
        except self._core.UCXUnreachableError:
            return NO_PATH
        except self._core.UCXError as error:
            symptom = str(error).rpartition("error: ")[2]
        return f"the peer is gone or closed the connection (UCX: {symptom})"
