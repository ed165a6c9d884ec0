"""What a trainer sends when it resumes from an earlier step, and when many engines join at once."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from sparsesync.bench.model import ModelSpec
from sparsesync.bench.shapes import ARCHITECTURES
from sparsesync.bench.workload import Simulated, Workload, WorkloadSpec, open_workload
from sparsesync.bindings.api.blocking import Publisher, Subscriber
from sparsesync.control.errors import MismatchError

STEPS_BACK = 3
JOINERS = 8


def resuming(source: WorkloadSpec, trainer: ModelSpec, engine: ModelSpec) -> dict[str, Any]:
    """The new trainer takes a step of its own before it publishes, which no engine has seen."""
    workload = open_workload(source)
    if source.name in ARCHITECTURES:
        workload = Simulated(source.name, source.size, source.density)
        workload.steps = STEPS_BACK + 1
    back = min(STEPS_BACK, workload.steps - 1)
    for model in (trainer, engine):
        workload.load(0, model)
    with ExitStack() as stack:
        with Publisher(trainer.tensors, encoding="compact") as publisher:
            address = publisher.address
            subscriber = stack.enter_context(Subscriber(engine.tensors, address))
            for step in range(back + 1):
                workload.load(step, trainer)
                sent_for(publisher, {subscriber: engine}, trainer)
        workload.load(1, trainer)
        moved = trainer.words.clone()
        workload.load(0, trainer)
        with Publisher(trainer.tensors, address, encoding="compact") as publisher:
            publisher.wait_for_subscribers(1)
            # The first step's elements again, but the other way.
            trainer.words.mul_(2).sub_(moved)
            return {"steps_back": back, "bytes": sent_for(publisher, {subscriber: engine}, trainer)}


def joining(workload: Workload, trainer: ModelSpec) -> dict[str, Any]:
    """Engines that share, and hold nothing. Full copies travel uncompressed."""
    workload.load(0, trainer)
    models = [ModelSpec.zeros(workload.specs, trainer.buffer.device) for _ in range(JOINERS)]
    profile = {"default": {"compress": False}}
    with ExitStack() as stack:
        publisher = Publisher(trainer.tensors, encoding="compact", profile=profile)
        stack.enter_context(publisher)
        engines = {
            stack.enter_context(Subscriber(model.tensors, publisher.address, share=True)): model
            for model in models
        }
        publisher.wait_for_subscribers(JOINERS)
        copy_bytes = sent_for(publisher, engines, trainer)
        workload.load(1, trainer)
        delta_bytes = sent_for(publisher, engines, trainer)
    return {"engines": JOINERS, "copy_bytes": copy_bytes, "delta_bytes": delta_bytes}


def sent_for(publisher: Publisher, engines: dict[Subscriber, ModelSpec], trainer: ModelSpec) -> int:
    """Publish, update these engines at once, and return what the trainer sent to them in all."""
    update = publisher.publish()
    with ThreadPoolExecutor(len(engines) or 1) as threads:
        list(threads.map(Subscriber.update, engines))
    if not all(map(trainer.same_bits, engines.values())):
        raise MismatchError("a subscriber does not hold the trainer's bits")
    sent = update.wait(quorum=len(engines)).wire_bytes
    return sum(sent[subscriber.name] for subscriber in engines)
