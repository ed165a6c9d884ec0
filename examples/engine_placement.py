"""Keep an engine with its own loader in sync. Runs anywhere: python examples/engine_placement.py"""

import torch
from torch import nn

import sparsesync
from sparsesync.bindings.placement import Placement


class Engine(nn.Module):
    """Fuses two projections, and stores a function of a third tensor."""

    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(512, 64), requires_grad=False)
        self.decay = nn.Parameter(torch.empty(64), requires_grad=False)

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "a_log":
                self.decay.copy_(-torch.exp(tensor))
            else:
                self.gate_up.chunk(2)[("gate", "up").index(name)].copy_(tensor)


def cold_start(weights):
    engine = Engine()
    engine.load_weights(weights)
    return engine


trainer = {"gate": torch.randn(256, 64), "up": torch.randn(256, 64), "a_log": torch.randn(64)}
checkpoint = {name: tensor.clone() for name, tensor in trainer.items()}
engine = cold_start(checkpoint.items())
placement = Placement(engine, cold_start, checkpoint=checkpoint.get)

with (
    sparsesync.Publisher(trainer) as publisher,
    sparsesync.Subscriber(placement, publisher.address) as subscriber,
):
    for _ in range(3):
        for tensor in trainer.values():
            tensor.view(-1)[::50] += 0.01
        publisher.publish()
        version = subscriber.update(timeout=60)
        fresh = cold_start(trainer.items())
        exact = all(map(torch.equal, engine.parameters(), fresh.parameters()))
        print(f"version {version}: equal to a cold start: {exact}")
print(f"recomputed in each commit: {placement.computed}; mirrored bytes: {placement.mirrored}")
