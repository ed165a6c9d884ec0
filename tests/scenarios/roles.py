"""What runs in a scenario's processes. Each plays one role after another, until it is killed."""

import asyncio
import concurrent.futures
import contextlib
import faulthandler
import gc
import importlib
import io
import logging
import random
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy.ma  # noqa: F401
import torch
import torch._dynamo  # Like numpy.ma, it would be imported on first use, in every process.
import torch.distributed as dist

import sparsesync
from scenarios import weights
from scenarios.answers import DUMP, TRAINED, Answer, Held
from sparsesync.bindings.api import relay
from sparsesync.bindings.checkpoints import stores
from sparsesync.control.net.access import Access
from sparsesync.control.net.hub import listen_alone
from sparsesync.engine.runtime import LoopCall, Runtime
from sparsesync.engine.subscribe.receiver import BucketReceiver
from support.actors import Rows, advertising, flip_a_bit, join_group, part
from support.syncing import zeros


class _Accidents(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.texts = []

    def emit(self, record):
        if record.exc_info or record.name == "asyncio":
            self.texts.append(self.format(record))


class Player:
    def __init__(self, bug=None):
        """`bug` names one of `simulation.bugs`, which stays for this process's life."""
        if bug:
            plant = getattr(importlib.import_module("simulation.bugs"), bug)
            plant(SimpleNamespace(setattr=setattr))
        self._role, self._stack, self._accidents = None, contextlib.ExitStack(), _Accidents()
        self._log = None
        logging.getLogger("sparsesync").setLevel(logging.INFO)
        logging.getLogger().addHandler(self._accidents)
        signal.signal(DUMP, self._dump)

    def call(self, method, *args):
        value = error = None
        try:
            value = getattr(self if method in ("enter", "leave") else self._role, method)(*args)
        except sparsesync.Error as raised:
            error = f"{type(raised).__name__}: {raised}"
        held = self._role.held() if isinstance(self._role, Engine) else None
        accidents, self._accidents.texts = self._accidents.texts, []
        return Answer(value, error, held, accidents)

    def enter(self, name, log, role, options):
        self._log = logging.FileHandler(log)
        self._log.setFormatter(logging.Formatter(f"%(created).3f     [{name}] %(message)s"))
        self._stack.callback(self._log.close)
        logging.getLogger().addHandler(self._log)
        self._stack.callback(logging.getLogger().removeHandler, self._log)
        if chance := options.pop("damage", 0):
            self._stack.enter_context(_damaging(chance))
        self._role = ROLES[role](self._stack, **options)
        return self._role.run if role == "trainer" else None

    def leave(self):
        self._role = None
        self._stack.close()

    def _dump(self, *_):
        faulthandler.dump_traceback(self._log.stream)
        for task in gc.get_objects():
            if type(task) is asyncio.Task and not task.done():
                logging.getLogger().warning("waits in %s", " > ".join(_awaits(task.get_coro())))


def _awaits(coroutine):
    while frame := getattr(coroutine, "cr_frame", None):
        yield f"{frame.f_code.co_qualname}:{frame.f_lineno}"
        coroutine = coroutine.cr_await


def _damaging(chance):
    """A patch that flips a bit in this share of the buckets, as they leave the transport."""
    start, rng = BucketReceiver.__init__, random.Random(0)

    class Frayed:
        def __init__(self, lane):
            self._lane = lane

        async def receive(self, data):
            await self._lane.receive(data)
            if rng.random() < chance:
                flip_a_bit(data, rng)

    def frayed(receiver, inlet, *args):
        start(receiver, replace(inlet, lanes=[Frayed(lane) for lane in inlet.lanes]), *args)

    return mock.patch.object(BucketReceiver, "__init__", frayed)


def _joined(stack, group):
    if group:
        stack.callback(dist.destroy_process_group)
    return join_group(group)


class Coordinator:
    def __init__(self, stack, listen, peer_timeout):
        runtime, access = Runtime("coordinator"), Access.of(None, None)
        listener = runtime.call(lambda: listen_alone(listen, access, peer_timeout)).result()
        stack.callback(runtime.close, listener.close)


class Relay:
    def __init__(self, stack, listen, upstream, **options):
        runtime, node = Runtime("relay"), relay.Relay(upstream, **options)
        stack.callback(runtime.close, node.close)
        runtime.call(lambda: node.open(listen)).result()

        async def run():
            try:
                await node.run()
            except Exception:
                logging.getLogger().exception("the relay has ended")

        runtime.call(run)


class Trainer:
    """Every rank trains the whole model, and publishes its own part."""

    def __init__(self, stack, lineage, dim, mode, group=None, advertised=None, **options):
        """`lineage` is the seed of the first weights, and then the steps that were taken."""
        if advertised:
            stack.enter_context(advertising(advertised))
        group, rank, ranks = _joined(stack, group)
        self._whole, self._place = weights.initial(lineage[0]), (rank, ranks, dim)
        for step in lineage[1:]:
            weights.train(self._whole, *step)
        layout = weights.Strips if mode == "strips" else Rows
        self._rows, self._optimizer = layout(self._whole, *self._place), None
        if mode == "snapshot-free":
            trained = [self._rows.tensors[name] for name in TRAINED]
            self._optimizer = torch.optim.SGD(trained, lr=1)
        publisher = sparsesync.Publisher(
            self._rows, group=group, optimizer=self._optimizer, **options
        )
        self._publisher, self.run = stack.enter_context(publisher), publisher.run
        self.flush, self.suspend = publisher.flush, publisher.suspend

    def train(self, steps, places):
        """Returns the hashes of the weights after these steps."""
        for step in steps:
            if self._optimizer:
                self._step_optimizer(*step)
            else:
                weights.train(self._whole, *step)
        return weights.hashes_by_place(self._whole, places)

    def publish(self, version, timeout_s):
        self._update = self._publisher.publish(version, timeout=timeout_s)

    def fail_to_publish(self, version, timeout_s):
        with mock.patch.object(self._rows, "prepare", side_effect=sparsesync.UsageError("failed")):
            self._publisher.publish(version, timeout=timeout_s)

    def configure(self, pool, settings):
        self._publisher.configure(pool, **settings)

    def wait(self, timeout_s, options):
        return self._update.wait(timeout_s, **options)

    def _step_optimizer(self, seed, density):
        (rank, ranks, dim), whole = self._place, self._whole
        gradients = weights.gradients(whole, seed, density)
        for other in range(ranks):
            tensors = self._rows.tensors if other == rank else part(whole, other, ranks, dim)
            for name, gradient in part(gradients, other, ranks, dim).items():
                if other == rank:
                    tensors[name].grad = gradient
                else:
                    tensors[name].sub_(gradient)
        weights.count(whole, seed)
        self._optimizer.step()


class Engine:
    def __init__(self, stack, lineage, dim, group=None, **options):
        """It starts from the checkpoint that `lineage` leads to, or else from zeros."""
        group, rank, ranks = _joined(stack, group)
        whole = weights.initial(lineage[0]) if lineage else zeros(weights.initial(0))
        for step in lineage[1:]:
            weights.train(whole, *step)
        self._rows, self._staged = Rows(whole, rank, ranks, dim), None
        subscriber = sparsesync.Subscriber(self._rows, group=group, **options)
        self._subscriber = stack.enter_context(subscriber)
        self.suspend, self.resume = subscriber.suspend, subscriber.resume
        self.rollback, self.verify = subscriber.rollback, subscriber.verify

    def held(self):
        subscriber = self._subscriber
        return Held(subscriber.run, subscriber.version, weights.hashes(self._rows.tensors))

    def stage(self, timeout_s):
        self._staged = self._subscriber.stage(timeout_s)

    def update(self, timeout_s):
        """Commit what an earlier `stage` left, or else the next version. Says if it streamed."""
        if not self._staged:
            self.stage(timeout_s)
        staged, self._staged = self._staged, None
        staged.commit()
        return staged.streaming

    def verify_store(self, store):
        with contextlib.redirect_stderr(io.StringIO()):  # It has a progress bar.
            return stores.verify(store)

    def cancelled_update(self, timeout_s, delay_s):
        """As asyncio's cancellation or Ctrl-C would end it."""
        result = LoopCall.result

        def impatient(call):
            if not concurrent.futures.wait([call._future], delay_s).done:
                call._cancel()
            return result(call)

        with mock.patch.object(LoopCall, "result", impatient):
            return self.update(timeout_s)

    def suspended_update(self, timeout_s, delay_s):
        """Another thread suspends the engine meanwhile."""
        timer = threading.Timer(delay_s, self.suspend)
        timer.start()
        try:
            return self.update(timeout_s)
        finally:
            timer.join()

    def discard(self):
        if self._staged:
            self._staged.discard()
        self._staged = None

    def scribble(self, name, is_thorough):
        tensor = self._rows.tensors[name]
        (tensor if is_thorough else tensor[:1]).fill_(3)

    def fail_next_write(self):
        def fail(names):
            self._rows.on_written = lambda names: None
            raise sparsesync.CommitError("the engine's own work failed")

        self._rows.on_written = fail


ROLES = {"coordinator": Coordinator, "relay": Relay, "trainer": Trainer, "engine": Engine}
