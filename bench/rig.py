"""Several links of different rates on one machine, with rollout processes at their far ends.

Everything runs in a private network namespace. Each link is one loopback address of the trainer,
and what the trainer sends from that address passes through a token bucket of its own. There is no
added delay or loss, and all processes share the machine's cores.
"""

from __future__ import annotations

import functools
import os
import re
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
import uvloop
import xxhash

import sparsesync
from sparsesync.bench import links
from sparsesync.bench.tables import Result
from sparsesync.bench.world import TIMEOUT_S
from sparsesync.bindings.api.relay import Relay, host_copy
from sparsesync.bindings.api.subscribing import Specs
from sparsesync.bindings.terminal.children import Child, ChildChannel, result_of, serve
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import MismatchError


def fingerprint(tensors: dict[str, torch.Tensor]) -> str:
    """XXH3 of every byte. It shares no code with the library's digests."""
    state = xxhash.xxh3_128()
    for name in sorted(tensors):
        state.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


class Rig(ExitStack):
    """It lives in the trainer's process, inside the namespace `identity`."""

    def __init__(self, identity: str) -> None:
        super().__init__()
        self._tc = functools.partial(links.tc, identity)
        self._rates: dict[str, float | None] = {}
        self._rollouts: list[Child] = []
        self._tc("qdisc add dev lo root handle 1: htb")

    def shape(self, link: str, bits_per_s: float | None) -> None:
        """Make a link, or change its rate."""
        was, self._rates[link] = self._rates.get(link), bits_per_s
        number = self._number(link)
        where, rule = "dev lo parent 1:", f"protocol ip prio {number}"
        if bits_per_s:
            burst = links.burst_bytes(bits_per_s)
            limit = f"rate {bits_per_s:.0f}bit burst {burst} cburst {burst} quantum {links.MTU}"
            self._tc(f"class replace {where} classid 1:{number} htb {limit}")
        if bits_per_s and not was:
            match = f"match ip src 127.0.0.{number}/32"
            self._tc(f"filter add {where} {rule} u32 {match} flowid 1:{number}")
        elif was and not bits_per_s:
            self._tc(f"filter del {where} {rule}")

    def carried(self, link: str) -> int:
        """The bytes that a shaped link has taken from the trainer, with every header."""
        shown = self._tc(f"-s class show dev lo classid 1:{self._number(link)}")
        return sum(map(int, re.findall(r"Sent (\d+) bytes", shown)))

    def address(self, link: str, trainer: str) -> str:
        """The trainer's port, as it is reached over this link."""
        return f"127.0.0.{self._number(link)}:{trainer.rpartition(':')[2]}"

    def rollouts(self, address: str, pool: str, count: int = 1) -> None:
        """Start a process with so many subscribers, each with weights of its own."""
        self._rollouts.append(self._child(f"pool {pool}", address=address, pool=pool, count=count))

    def relay(self, upstream: str, pool: str) -> str:
        """Start a relay, and return its address, which is on no shaped link."""
        child = self._child("the relay", upstream=upstream, pool=pool)
        return str(child.receive(TIMEOUT_S)["address"])

    def check(self, version: int, expected: str) -> None:
        """Raise unless every rollout has exactly these bits, once it reports this version."""
        for child in self._rollouts:
            child.send(version=version)
        for child in self._rollouts:
            if set(child.receive(TIMEOUT_S)["fingerprints"]) != {expected}:
                raise MismatchError(f"{child.name} has the wrong bits at version {version}")

    def clear(self) -> None:
        """End the rollouts and relays."""
        self._rollouts.clear()
        self.close()

    def _child(self, name: str, **order: Any) -> Child:
        child = self.enter_context(Child(name, "sparsesync.bench.rig"))
        child.send(**order)
        return child

    def _number(self, link: str) -> int:
        return 2 + list(self._rates).index(link)


def launch(module: str, plan: Result, status: ShowStatus) -> Result:
    """Run `python -m module`, which calls `host`, in a namespace of its own."""
    environment = {"SPARSESYNC_TOKEN": secrets.token_hex(16), "OMP_NUM_THREADS": "1"}
    with (
        links.namespace() as network,
        Child("the trainer", module, network.enter, environment) as child,
    ):
        child.send(plan=plan, namespace=network.identity)
        return result_of([child], status)


def host(work: Callable[[Rig, Result, ShowStatus], Result]) -> None:
    def main(parent: ChildChannel) -> None:
        order = parent.receive()
        with Rig(order["namespace"]) as rig:
            result = work(rig, order["plan"], lambda text: parent.send(status=text))
        parent.send(result=result | {"cores": len(os.sched_getaffinity(0))})

    serve(main)


class _Rollout:
    def __init__(self, address: str, pool: str, name: str) -> None:
        self._weights: dict[str, torch.Tensor] = {}
        self._version, self._moved = 0, threading.Condition()
        self._subscriber = sparsesync.Subscriber(
            self._make, address, name=name, pool=pool, transport="tcp"
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def fingerprint(self, version: int) -> str:
        with self._moved:
            self._moved.wait_for(lambda: self._version >= version, TIMEOUT_S / 2)
        return fingerprint(self._weights)

    def _make(self, specs: Specs, ties: dict[str, str]) -> dict[str, torch.Tensor]:
        self._weights = host_copy(specs, ties)
        return self._weights

    def _follow(self) -> None:
        while True:
            with suppress(sparsesync.DeadlineError):
                version = self._subscriber.update()
                with self._moved:
                    self._version = version
                    self._moved.notify()


async def _relay(parent: ChildChannel, upstream: str, pool: str) -> None:
    relay = Relay(upstream, name=pool, pool=pool, transport="tcp", upstream_transport="tcp")
    parent.send(address=await relay.open("127.0.0.1:0"))
    await relay.run()


def _far_end(parent: ChildChannel) -> None:
    order = parent.receive()
    if "upstream" in order:
        return uvloop.run(_relay(parent, **order))
    pool = order["pool"]
    rollouts = [_Rollout(order["address"], pool, f"{pool}-{i}") for i in range(order["count"])]
    while True:
        version = parent.receive()["version"]
        parent.send(fingerprints=[rollout.fingerprint(version) for rollout in rollouts])


if __name__ == "__main__":
    serve(_far_end)
