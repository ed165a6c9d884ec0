"""What runs on each of two made-up hosts. A child must be able to import it."""

import functools
import os
import time
from unittest import mock

import psutil

from sparsesync.bindings.cli import doctor_link
from sparsesync.control.net import host
from sparsesync.engine.transport.trial import LaneTrial
from sparsesync.engine.transport.ucx import strangers


def try_each_transport(side, address, variables):
    """By transport: the doctor's report, and where the first side listened meanwhile."""
    # The hosts share a kernel, so UCX would otherwise find their shared memory.
    os.environ.update(variables, UCX_TLS="tcp")
    for _ in range(500):  # A carrier takes a moment to come up.
        if psutil.net_if_stats()["eth0"].isup and not host.is_loopback(host.own_address()):
            break
        time.sleep(0.01)
    results, opened = {}, []
    for port, transport in enumerate(["ucx", "nixl", "tcp"], 7000):
        with mock.patch.object(
            doctor_link, "LaneTrial", functools.partial(LaneTrial, round_s=0.01)
        ):
            report = doctor_link.examine_link(
                f"{address if side else '[::]'}:{port}",
                listening=not side,
                bucket_bytes=1 << 20 if side else None,
                transport=transport,
                token="a token for two hosts",
                timeout_s=60,
                on_listening=lambda at: opened.append((at, strangers.listening())),
            )
        results[transport] = report, opened.pop() if opened else None
    return results
