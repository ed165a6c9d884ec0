"""Four things that NIXL does not offer, asked of the UCX inside it.

NIXL does not say which path a transfer takes or whether polling moved anything, and can stop
neither its own transfers nor a peer's. UCX can do all four, given its own handles, which it lists
in its in-process file tree. One call here is not in UCX's public API, so NIXL's version is pinned.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int8, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsesync.control.errors import TransportError
from sparsesync.engine.transport.ucx import process
from sparsesync.engine.transport.ucx.route import resources_of

_ON_ENTRY = ctypes.CFUNCTYPE(None, c_char_p)
#: ucp_am_recv_callback_t. Its last argument is a set of flags, and then the endpoint.
_ON_MESSAGE = ctypes.CFUNCTYPE(
    c_int8, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, POINTER(c_uint64)
)
_IN_PROGRESS, _CANCELLED, _LAST_ERROR = 1, -16, -100  # ucs_status_t
_HAS_FLAGS, _NO_IMMEDIATE_COMPLETION, _MULTI_SEND = 1 << 4, 1 << 16, 1 << 19  # ucp_op_attr_t
_WITH_REPLY, _EAGER = 1, 2  # ucp_send_am_flags
_HAS_ENDPOINT = 1  # ucp_am_recv_attr_t
_ID_AND_CALLBACK = 0b101  # ucp_am_handler_param_field
_KNOCK = 31  # The number of our one active message. NIXL's own count from 0.
_INFO_STRING_AND_SIZE = 0b11  # ucp_req_attr_field
#: The flag for the user's data, and which 64-bit word holds it.
_SET_MARK, _SET_MARK_AT = 1 << 3, 5  # ucp_ep_params_t
_GET_MARK, _GET_MARK_AT = 1 << 4, 40  # ucp_ep_attr_t

_marks = itertools.count(1)


@dataclass(frozen=True)
class Visitor:
    """An endpoint that a peer made. UCX frees these itself, and reuses their addresses."""

    endpoint: int
    #: Written into the endpoint, to tell it from a later one at that address.
    mark: int


class _Handler(ctypes.Structure):
    _fields_ = (  # ucp_am_handler_param_t
        ("field_mask", c_uint64),
        ("id", c_uint32),
        ("flags", c_uint32),
        ("cb", _ON_MESSAGE),
        ("arg", c_void_p),
    )


class InnerUcx:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ucs = ctypes.PyDLL(_find(folder, "libucs"))
        self.ucp = ctypes.CDLL(_find(folder, "libucp"))
        self.ucs.ucs_string_buffer_cstr.restype = c_char_p
        self.ucs.ucs_status_string.restype = c_char_p
        self.ucp.ucp_get_version_string.restype = c_char_p
        for start in self.ucp.ucp_get_nbx, self.ucp.ucp_put_nbx, self.ucp.ucp_am_send_nbx:
            start.restype = ctypes.c_ssize_t
        self.ucp.ucp_worker_set_am_recv_handler.restype = c_int8
        self.ucp.ucp_request_check_status.restype = c_int8
        self.ucp.ucp_ep_rkey_unpack.restype = c_int8
        self._set_failed = self.ucp.ucp_ep_set_lanes_failed_schedule

    @property
    def version(self) -> str:
        return str(self.ucp.ucp_get_version_string().decode())

    def resources(self, agent: str) -> list[str]:
        context = self._handle(f"/ucp/context/{agent}")
        return resources_of(process.printed(self.ucp.ucp_context_print_info, context))

    def worker(self, agent: str) -> c_void_p:
        return c_void_p(self._handle(_worker_path(agent)))

    def endpoints(self, agent: str) -> set[int]:
        self._list(_worker_path(agent))  # Listing the worker is what brings its endpoints in.
        return {int(name, 16) for name in self._list(f"{_worker_path(agent)}/ep")}

    def fail(self, endpoint: int) -> None:
        """At the next progress, end its requests as a peer's death would, and drop the peer's."""
        self._set_failed(c_void_p(endpoint), c_uint64(0), c_int8(_CANCELLED))

    def is_alive(self, agent: str, visitor: Visitor) -> bool:
        if visitor.endpoint not in self.endpoints(agent):
            return False
        attributes = (c_uint64 * 64)(_GET_MARK)
        self.ucp.ucp_ep_query(c_void_p(visitor.endpoint), attributes)
        return bool(attributes[_GET_MARK_AT] == visitor.mark)

    def hear_knocks(self, worker: c_void_p, hear: Callable[[bytes, Visitor], None]) -> object:
        """Have `hear` told the name and the sender of each `Knock`. Keep the result alive."""

        def on_message(_: int, name: int, length: int, __: int, ___: int, more: Any) -> int:
            if more[0] & _HAS_ENDPOINT:
                hear(ctypes.string_at(name, length), self._mark(more[1]))
            return 0

        callback = _ON_MESSAGE(on_message)
        handler = _Handler(_ID_AND_CALLBACK, _KNOCK, 0, callback)
        self.check(self.ucp.ucp_worker_set_am_recv_handler(worker, byref(handler)))
        return callback

    def check(self, status: int) -> None:
        if status:
            raise TransportError(f"UCX: {self.ucs.ucs_status_string(status).decode()}")

    def _mark(self, endpoint: int) -> Visitor:
        parameters = (c_uint64 * 64)(_SET_MARK)
        parameters[_SET_MARK_AT] = mark = next(_marks)
        self.ucp.ucp_ep_modify_nb(c_void_p(endpoint), parameters)
        return Visitor(endpoint, mark)

    def _list(self, path: str) -> list[bytes]:
        # UCX holds a spin lock meanwhile. Had another thread the GIL, it could spin on that lock
        # for ever: so the GIL is kept, and the callback runs no Python code.
        names: list[bytes] = []
        self.ucs.ucs_vfs_path_list_dir(path.encode(), _ON_ENTRY(names.append), None)
        return names

    def _handle(self, path: str) -> int:
        text = (c_uint64 * 8)()  # An empty ucs_string_buffer_t is all zeros.
        self.ucs.ucs_vfs_path_read_file(f"{path}/memory_address".encode(), text)
        address = self.ucs.ucs_string_buffer_cstr(text)
        self.ucs.ucs_string_buffer_cleanup(text)
        if not address:
            raise TransportError(f"this NIXL's UCX does not list {path}: install NIXL 1.5")
        return int(address, 16)


class _InnerRequest:
    def __init__(self, ucx: InnerUcx, request: int) -> None:
        self._ucx, self._request = ucx, c_void_p(request)
        if _LAST_ERROR <= request < 0:
            ucx.check(request)

    def is_done(self) -> bool:
        """Raises if it failed. Do not ask again after that, or after True."""
        status = self._ucx.ucp.ucp_request_check_status(self._request)
        if status == _IN_PROGRESS:
            return False
        self._finish(has_succeeded=not status)
        self._ucx.ucp.ucp_request_free(self._request)
        self._ucx.check(status)
        return True

    def _finish(self, *, has_succeeded: bool) -> None:
        pass


class Knock(_InnerRequest):
    """Sends a name down an endpoint, so that the peer can tell which of its own it leads to."""

    def __init__(self, ucx: InnerUcx, endpoint: int, name: bytes) -> None:
        self._name = name  # UCX reads it until the request ends.
        parameters = (c_uint32 * 64)(_NO_IMMEDIATE_COMPLETION | _HAS_FLAGS, _WITH_REPLY | _EAGER)
        message = name, c_size_t(len(name)), None, c_size_t(0)
        request = ucx.ucp.ucp_am_send_nbx(c_void_p(endpoint), _KNOCK, *message, parameters)
        super().__init__(ucx, request)


class TrialMove(_InnerRequest):
    """A transfer like NIXL's, on its endpoint, whose request is kept for UCX to describe."""

    def __init__(
        self,
        ucx: InnerUcx,
        endpoint: int,
        key: bytes,
        local: int,
        remote: int,
        length: int,
        *,
        writes: bool,
    ) -> None:
        self._key = c_void_p()
        #: The protocol and the devices that carried it, once it has succeeded.
        self.description = ""
        ucx.check(ucx.ucp.ucp_ep_rkey_unpack(c_void_p(endpoint), key, byref(self._key)))
        parameters = (c_uint32 * 64)(_NO_IMMEDIATE_COMPLETION | _MULTI_SEND)
        extent = c_void_p(local), c_size_t(length), c_uint64(remote)
        start = ucx.ucp.ucp_put_nbx if writes else ucx.ucp.ucp_get_nbx
        try:
            super().__init__(ucx, start(c_void_p(endpoint), *extent, self._key, parameters))
        except TransportError:
            ucx.ucp.ucp_rkey_destroy(self._key)
            raise

    def _finish(self, *, has_succeeded: bool) -> None:
        if has_succeeded:
            text = ctypes.create_string_buffer(1024)
            attributes = (c_uint64 * 8)(_INFO_STRING_AND_SIZE, ctypes.addressof(text), len(text))
            self._ucx.ucp.ucp_request_query(self._request, attributes)
            self.description = text.value.decode(errors="replace")
        self._ucx.ucp.ucp_rkey_destroy(self._key)


def _worker_path(agent: str) -> str:
    return f"/ucp/context/{agent}/worker/{agent}:0"


def _find(folder: Path, name: str) -> str:
    for path in folder.glob(f"{name}-*.so*"):
        return str(path)
    raise OSError(f"{folder} has no {name}")
