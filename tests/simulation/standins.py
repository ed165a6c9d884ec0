"""All that the simulator replaces: threads, clocks, randomness, sockets and a group's collective.

Everything else, from the API down to the kernels and the store's files, is the production code.
"""

import asyncio
import atexit
import contextlib
import functools
import gc
import logging
import secrets
import sys
import time
from types import SimpleNamespace
from unittest import mock

from simulation.loop import Process
from simulation.network import Transport
from sparsesync.bindings.api import relay  # noqa: F401  It imports all that `importers` looks at.
from sparsesync.control.errors import TransportError, UsageError
from sparsesync.control.net import channel
from sparsesync.control.tasks import stop
from sparsesync.engine import groups, runtime, threads
from sparsesync.engine.publish.history import History
from sparsesync.engine.store import objects
from sparsesync.engine.subscribe import commit
from sparsesync.engine.transport.network import Network

_EPOCH_S = 1_800_000_000
_SIMULATED = ("sparsesync.bindings.api", "sparsesync.engine", "sparsesync.control")


class Injected(RuntimeError):
    """A failure that the schedule put there."""


class Call:
    def __init__(self, work):
        self._work = work
        self.task = Process.current().start(self._run())

    async def _run(self):
        return await self._work()

    def result(self):
        """A constructor blocks only on work that has nothing to wait for here."""
        self.task.cancel()
        try:
            self._work().send(None)
        except StopIteration as done:
            return done.value
        raise AssertionError("a blocking call had to wait")

    async def awaited(self):
        return await self.task

    async def joined(self):
        return await asyncio.shield(self.task)


class Runtime:
    """Every process's calls run on the one loop."""

    def __init__(self, name):
        self._tasks, self._is_closed = [], False

    def call(self, work):
        self.check_open()
        call = Call(work)
        self._tasks = [*(task for task in self._tasks if not task.done()), call.task]
        return call

    def check_open(self):
        if self._is_closed:
            raise UsageError("it is closed")

    def close(self, last):
        async def closing():
            await stop(*self._tasks)
            await last()

        if not self._is_closed:
            self._is_closed = True
            Process.current().start(closing())


class Group:
    """A rank's collective builds the next rank, so that the last one has heard from all."""

    def __init__(self, rank, processes, build, letters, built):
        self.rank, self.ranks = rank, len(processes)
        self._shared = processes, build, letters, built

    @classmethod
    def of(cls, processes, build):
        """Calls `build(group)` in each of the processes, and returns what it made."""
        built = {}
        cls(-1, processes, build, [], built)._build_next()
        return [built[rank] for rank in range(len(processes))]

    def gather(self, cls, make):
        letters = self._shared[2]
        assert len(letters) == self.rank, "a constructor gathers once"
        letters.append(make())
        self._build_next()
        return letters

    def _build_next(self):
        (processes, build, _, built), rank = self._shared, self.rank + 1
        if rank < self.ranks:
            built[rank] = processes[rank].call(build, Group(rank, *self._shared))


@contextlib.contextmanager
def installed(world):
    rng, loop, network = world.rng, world.loop, world.network
    real = SimpleNamespace(group=groups.RankGroup, capture=History.capture, refresh=commit.refresh)

    async def transports(_, device, port=0):
        return {"tcp": Transport(network, port)}

    async def aside(work, limit_s, url):
        await asyncio.sleep(0.05 * rng.random() ** 3)
        if not Process.current().alive or world.is_unlucky():
            raise TransportError(f"{url} did not answer")
        return work()

    def capture(history, step, *rest):
        """It fails before the first batch, or after the last."""
        is_unlucky = world.is_unlucky()
        changed = 0 if is_unlucky and rng.random() < 0.5 else real.capture(history, step, *rest)
        if is_unlucky:
            raise Injected("a capture failed")
        return changed

    def refresh(*args):
        if world.is_unlucky():
            raise Injected("a write failed")
        real.refresh(*args)

    by_original = {
        channel.listen: network.listen,
        channel.dial: network.dial,
        objects.aside: aside,
        runtime.Runtime: Runtime,
        groups.RankGroup: lambda group: group or real.group(None),
        threads.after_last_thread: lambda work: None,
        commit.refresh: refresh,
        atexit: SimpleNamespace(register=id, unregister=id),
        time: SimpleNamespace(
            monotonic=loop.time,
            time_ns=lambda: int((_EPOCH_S + loop.time()) * 1e9),
            gmtime=lambda: time.gmtime(_EPOCH_S + loop.time()),
            strftime=time.strftime,
        ),
        secrets: SimpleNamespace(
            token_bytes=rng.randbytes, token_hex=lambda count: rng.randbytes(count).hex()
        ),
    }
    patches = [
        *((*site, fake) for original, fake in by_original.items() for site in importers(original)),
        (Network, "transports", transports),
        (History, "capture", capture),
        (logging.getLogger("sparsesync"), "disabled", True),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        # Caches that hold weak references would otherwise follow the collector's timing.
        gc.disable()
        stack.callback(gc.enable)
        yield


@functools.cache
def importers(original):
    """Each module that has imported it, with its name there."""
    modules = [module for name, module in sys.modules.items() if name.startswith(_SIMULATED)]
    return [(m, name) for m in modules for name, value in vars(m).items() if value is original]
