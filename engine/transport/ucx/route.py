"""Reads UCX's own descriptions of a context and of an endpoint.

An endpoint lists lanes that it may never use: one between two local processes has TCP lanes, yet
sends through shared memory. Only its protocol tables say what carries a large message.
"""

from __future__ import annotations

import re

from sparsesync.engine.transport.interface import Route

_RDMA_TRANSPORTS = ("rc_", "dc_", "ud_", "srd")
_RESOURCE = re.compile(r"\b([a-z]\w*/[\w.:@-]+)")  # "rc_mlx5/mlx5_0:1", less any "/path0"


def is_rdma(resource: str) -> bool:
    return resource.startswith(_RDMA_TRANSPORTS)


def resources_of(context_info: str) -> list[str]:
    """Every "transport/device" that a context can use."""
    return re.findall(r"^#\s+resource \d+ .* (\S+/\S+)\s*$", context_info, re.MULTILINE)


def route_of(endpoint_info: str, memory: str) -> Route:
    """The path of large messages sent from "host" or "cuda" memory."""
    protocol, carriers = _largest_messages(endpoint_info, memory)
    resources = list(dict.fromkeys(_RESOURCE.findall(carriers))) or _bulk_lanes(endpoint_info)
    return _route("ucx", protocol + carriers, resources, memory)


def route_of_move(request_info: str, memory: str) -> Route:
    """The path of a NIXL transfer, from "{flags} put from host memory length 8 PROTOCOL PATHS"."""
    protocol = request_info.partition(" length ")[2]
    return _route("nixl", protocol, list(dict.fromkeys(_RESOURCE.findall(protocol))), memory)


def _route(transport: str, protocol: str, resources: list[str], memory: str) -> Route:
    network = [resource for resource in resources if not resource.startswith("cuda_copy/")]
    rdma = bool(network) and all(map(is_rdma, network))
    in_place = "zero-copy" in protocol and not re.search("cuda_copy|frag", protocol)
    detail = "+".join(resource.removesuffix("/memory") for resource in resources)
    return Route(transport, detail, rdma=rdma, gpudirect=rdma and in_place and memory == "cuda")


def _largest_messages(endpoint_info: str, memory: str) -> tuple[str, str]:
    """The protocol and carriers in the last row of the table for plain tagged sends."""
    in_table = False
    for line in endpoint_info.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) in (1, 2):  # A title: UCX 1.22 gives it rows of its own.
            in_table = f"ucp_tag_send* from {memory}" in cells[-1]
        elif in_table and len(cells) == 3 and cells[0].endswith("..inf"):
            return cells[1], cells[2]
    return "", ""


def _bulk_lanes(endpoint_info: str) -> list[str]:
    """Every lane that might carry data: with UCX_PROTO_ENABLE=n there are no tables."""
    lanes = re.findall(r"lane\[\d+\]: +\d+:(\S+)\.\d+ .*\b(?:am|rma_bw)\b", endpoint_info)
    return list(dict.fromkeys(lanes))
