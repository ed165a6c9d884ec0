"""Publishes a stream of (name, tensor) pairs, such as slime, OpenRLHF, TRL and verl produce."""

import torch

import sparsesync

trainer = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512))
engine = {name: torch.zeros_like(p, dtype=torch.bfloat16) for name, p in trainer.named_parameters()}


def export():
    for name, parameter in trainer.named_parameters():
        yield name, parameter.bfloat16()  # Gather or convert here. It is freed before the next.


with (
    sparsesync.Publisher(export, snapshot="host") as publisher,
    sparsesync.Subscriber(engine, publisher.address, name="engine") as subscriber,
):
    publisher.wait_for_subscribers(1, timeout=60)
    for step in range(3):
        trainer[0].weight.data[step] += 1
        update = publisher.publish()
        subscriber.update(timeout=60)
        print(update.wait(timeout=60).wire_bytes)
assert all(torch.equal(engine[name], tensor) for name, tensor in export())
