"""Shorthands for the tests of recovery."""

import time

from support.actors import Engine
from support.syncing import TIMEOUT

WHOLE = (0, 1)


def eventually(condition):
    deadline_s = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "it never came true"
        time.sleep(0.01)
    return value


def catch_up(engine, truth):
    """An engine that is several versions behind may not have heard of the newest yet."""
    held = engine.holding()
    while held[:2] != truth[:2]:
        held = engine.update()
    assert held == truth


def on_all(children, method, *args):
    """The same call on every process at once, as the ranks of a group make it."""
    for child in children:
        child.send(method, *args)
    return [child.result() for child in children]


def start_group(start, cls, folder, *args, **options):
    """Two ranks that meet in `folder`."""
    path = folder / f"group-{time.monotonic_ns()}"
    return [start(cls, *args, group=(path, rank, 2), **options) for rank in range(2)]


def halves(truth):
    return [truth[0, 2], truth[1, 2]]


def start_engines(start, trainer, names, **options):
    """Engines that have joined `trainer`, and hold its next version."""
    address = trainer.address()
    engines = [start(Engine, address, name, **options) for name in names]
    trainer.wait_for(len(engines))
    truth = trainer.publish()
    assert on_all(engines, "update") == [truth[WHOLE]] * len(engines)
    trainer.wait()
    return engines
