"""What the kernel says about this host's RDMA ports, and which of them suit a GPU."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")


@dataclass(frozen=True)
class RdmaPort:
    name: str  # as UCX spells it: "mlx5_0:1"
    state: str  # "ACTIVE", "DOWN", "INIT", ...
    link_layer: str  # "InfiniBand" or "Ethernet"
    rate: str  # "400 Gb/sec (4X NDR)"
    location: Path  # the adapter's place in the device tree
    driver: str  # "mlx5_core", "efa", or nothing for a software device

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def bytes_per_s(self) -> float | None:
        gigabits = re.match(r"[0-9]+(\.[0-9]+)?", self.rate)
        return float(gigabits[0]) * 1e9 / 8 or None if gigabits else None


def rdma_ports(sysfs: Path = SYSFS) -> list[RdmaPort]:
    ports = []
    for port in sorted(sysfs.glob("class/infiniband/*/ports/*")):
        adapter = port.parent.parent
        driver = adapter / "device/driver"
        ports.append(
            RdmaPort(
                name=f"{adapter.name}:{port.name}",
                state=_read(port / "state").rpartition(" ")[2],  # "4: ACTIVE"
                link_layer=_read(port / "link_layer"),
                rate=_read(port / "rate"),
                location=(adapter / "device").resolve(),
                driver=driver.resolve().name if driver.exists() else "",
            )
        )
    return ports


def nearest_ports(
    ports: list[RdmaPort], gpu_address: str | None, sysfs: Path = SYSFS
) -> list[RdmaPort]:
    """The active ports that tie for the shortest way to the GPU at a PCI address.

    A NIC behind the GPU's own switch reads its memory without crossing the root complex, which
    is slow, or the link between sockets, which is slower. With no GPU, every active port ties.
    """
    active = [port for port in ports if port.active]
    link = sysfs / "bus/pci/devices" / (gpu_address or "")
    if gpu_address is None or not link.exists() or not active:
        return active
    gpu = link.resolve()

    def nearness(port: RdmaPort) -> tuple[int, bool]:
        shared_bridges = len(Path(os.path.commonpath([gpu, port.location])).parts)
        on_a_bus = port.location.is_relative_to(sysfs.resolve() / "devices")
        same_socket = _read(port.location / "numa_node") == _read(gpu / "numa_node")
        return shared_bridges if on_a_bus else 0, same_socket

    best = max(map(nearness, active))
    return [port for port in active if nearness(port) == best]


def is_bridge(interface: str, sysfs: Path = SYSFS) -> bool:
    return (sysfs / "class/net" / interface / "bridge").exists()


def interface_bytes_per_s(interface: str, sysfs: Path = SYSFS) -> float | None:
    """None for loopback and other interfaces that state no speed."""
    megabits = _read(sysfs / "class/net" / interface / "speed")
    return int(megabits) * 1e6 / 8 or None if megabits.isdigit() else None


def has_peer_memory(sysfs: Path = SYSFS) -> bool:
    """Whether a kernel module lets NICs register GPU memory. dma-buf is the other way to."""
    signs = ("module/nvidia_peermem", "module/nv_peer_mem", "kernel/mm/memory_peers/nv_mem")
    return any((sysfs / sign).exists() for sign in signs)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # Drivers refuse some reads, such as the rate of a port that is down.
        return ""
