"""Rate-limited links on one machine, and byte counters for any link.

The ranks of a run share a private network namespace, whose loopback interface carries nothing else.
One token bucket on it stands for the trainer's NIC, which all subscribers share.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from sparsesync.control.errors import UsageError, printable

MTU = 9000


def _tool(name: str) -> str:
    # An unprivileged user's PATH often lacks the folders where ip and tc live.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if path is None:
        raise UsageError(f"rate-limited links need `{name}`: install iproute2 and util-linux")
    return path


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise UsageError(printable(f"`{' '.join(command)}` failed: {done.stderr.strip()}"))
    return done.stdout


def _identity(process: int | str) -> str:
    return os.readlink(f"/proc/{process}/ns/net")


@dataclass(frozen=True)
class Namespace:
    #: The start of a command line that runs the rest inside.
    enter: list[str]
    identity: str


@contextmanager
def namespace() -> Iterator[Namespace]:
    """A network namespace with no name, so it vanishes with its processes however they end.

    Without the privilege to make one, it is made inside a user namespace.
    """
    for own, join in (([], []), (["--map-root-user"], ["--user", "--preserve-credentials"])):
        command = [_tool("unshare"), "--net", *own, "sh", "-c", "echo; exec cat"]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        ) as holder:
            assert holder.stdout is not None
            if not holder.stdout.readline():
                refusal = holder.communicate()[1].strip()
                continue
            enter = [_tool("nsenter"), f"--target={holder.pid}", "--net", *join]
            _run(*enter, _tool("ip"), "link", "set", "lo", "up", "mtu", str(MTU))
            yield Namespace(enter, _identity(holder.pid))
            return
    raise UsageError(
        f"cannot make a network namespace ({printable(refusal)}): run as root, allow unprivileged "
        "user namespaces, or leave out --rate"
    )


def tc(identity: str, arguments: str) -> str:
    """Run `tc`, but only if this process is in the namespace `identity`."""
    if _identity("self") != identity:
        raise UsageError("a rate can be limited only inside the benchmark's own network namespace")
    return _run(_tool("tc"), *arguments.split())


def burst_bytes(bits_per_s: float) -> int:
    """A burst passes at once. A large one would wave much of a small delta through for nothing."""
    return max(2 * MTU, round(bits_per_s / 8 * 0.0006))


@contextmanager
def limited(identity: str, bits_per_s: float) -> Iterator[None]:
    """Limit the rate of this process's loopback, which must be the namespace `identity`."""
    settings = f"rate {bits_per_s:.0f}bit burst {burst_bytes(bits_per_s)} latency 200ms"
    tc(identity, f"qdisc add dev lo root tbf {settings}")
    try:
        yield
    finally:
        tc(identity, "qdisc del dev lo root")


def resent_segments() -> int:
    """How many TCP segments this network namespace has sent again, as a busy host makes it do."""
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, counts = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(counts[names.index("RetransSegs")])


def sent_bytes(host: str, rdma: bool, ports: Path = Path("/sys/class/infiniband")) -> int:
    """What the RDMA ports, or else the interface with the address `host`, have sent so far."""
    if rdma:  # these counters are in units of four bytes
        return 4 * sum(int(c.read_text()) for c in ports.glob("*/ports/*/counters/port_xmit_data"))
    counters = psutil.net_io_counters(pernic=True)
    return sum(
        int(counters[name].bytes_sent)
        for name, addresses in psutil.net_if_addrs().items()
        if name in counters and any(address.address == host for address in addresses)
    )
