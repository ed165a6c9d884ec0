"""Stand-ins for GPUs that are not at hand, for the cost model.

The kernels' times were measured on one H200, with the kernels of commit ece7961, on 16.06 GB of
bf16. Plain bodies and resharding were not timed, so they are given the times of a whole, compact
update. An H100 has not been measured: the kernels are bound by memory, so its times are scaled by
the two memories' bandwidths.
"""

from __future__ import annotations

from sparsesync.bench.cost_model import FORMS, DeviceCosts

#: By name, how many times as long as on the H200 the kernels take.
SLOWDOWNS = {"h200": 1.0, "h100": 4.8 / 3.35}

_BYTES = 16.06e9
_CHANGES = 0.0089 * _BYTES / 2
#: Milliseconds at that many changes, and at five times as many. There only the sum and the larger
#: passes were recorded, so the remaining 11 ms are spread evenly over the first three stages.
_MILLISECONDS = {
    "capture": (10.1, 13.9),
    "pack": (10.9, 25.3),
    "unpack": (10.0, 19.9),
    "commit": (6.2, 18.0),
}
_BYTES_A_CHANGE = {"compact": 0.919, "plain": 6.0}


def stand_in(name: str, host: DeviceCosts) -> DeviceCosts:
    """That GPU, in a machine whose Python and sockets cost what they do on `host`."""
    kernels = {}
    for stage, (once, fivefold) in _MILLISECONDS.items():
        for_changes = (fivefold - once) / 4
        seconds = SLOWDOWNS[name] / 1000
        kernels[stage] = [seconds * (once - for_changes) / _BYTES, seconds * for_changes / _CHANGES]
    costs = {
        form: kernels
        | {"pack_halves": kernels["pack"], "pack_further": [0.0, 0.0]}
        | {"host": [0.0, host.costs[form]["host"][1]], "wire_bytes": [0.0, _BYTES_A_CHANGE[form]]}
        for form in FORMS
    }
    return DeviceCosts("cuda", costs, host.overheads)
