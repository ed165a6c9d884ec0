"""A rollout process of the demo. Weights reach it only through its subscriber."""

from __future__ import annotations

from dataclasses import asdict

import torch

import sparsesync
from sparsesync.bindings.demo.grpo import sample
from sparsesync.bindings.demo.policy import SERVING_DTYPE, device_of, fingerprint, load_policy
from sparsesync.bindings.terminal.children import ChildChannel, serve


def work(trainer: ChildChannel) -> None:
    setup = trainer.receive()
    torch.set_num_threads(setup["threads"])
    policy = load_policy(setup["model"], SERVING_DTYPE, device_of(setup["rank"]))
    with sparsesync.Subscriber(
        policy.module, setup["address"], name=setup["name"], token=setup["token"]
    ) as subscriber:
        trainer.send(ready=True)
        while True:
            request = trainer.receive()
            match request["do"]:
                case "update":
                    subscriber.update(timeout=request["timeout"])
                case "fingerprint":
                    trainer.send(version=subscriber.version, sha256=fingerprint(policy.module))
                case "sample":
                    groups = sample(policy, request["groups"], request["seed"])
                    trainer.send(groups=[asdict(group) for group in groups])


if __name__ == "__main__":
    serve(work)
