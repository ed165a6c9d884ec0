"""A GRPO trainer and its rollout engines as Ray actors.

    python examples/ray_actors.py [--steps 5] [--rollouts 2]

Ray carries the calls and the sampled answers. The weights go straight from actor to actor, and
never through the object store.
"""

import argparse
import secrets

import torch
from local_ray import local_ray, ray

import sparsesync
from sparsesync.bindings.demo import grpo
from sparsesync.bindings.demo.policy import BuiltIn, fingerprint

TIMEOUT_S = 120


@ray.remote(num_cpus=1)
class Trainer:
    def __init__(self, token):
        self.policy = BuiltIn(torch.float32)
        self.grpo = grpo.Trainer(self.policy, lr=1e-6)
        listen = f"{ray.util.get_node_ip_address()}:0"
        self.publisher = sparsesync.Publisher(
            self.policy.module, listen=listen, dtype=torch.bfloat16, token=token
        )

    def address(self):
        return self.publisher.address

    def publish(self, rollouts):
        self.publisher.wait_for_subscribers(rollouts, TIMEOUT_S)
        return self.publisher.publish().wait(TIMEOUT_S)

    def step(self, groups):
        return self.grpo.step(groups)

    def fingerprint(self):
        return fingerprint(self.policy.module)

    def close(self):
        self.publisher.close()


@ray.remote(num_cpus=1)
class Rollout:
    def __init__(self, address, name, token):
        self.policy = BuiltIn(torch.bfloat16)
        self.subscriber = sparsesync.Subscriber(self.policy.module, address, name=name, token=token)

    def update(self):
        return self.subscriber.update(TIMEOUT_S)

    def sample(self, seed):
        return grpo.sample(self.policy, groups=2, seed=seed)

    def fingerprint(self):
        return fingerprint(self.policy.module)

    def close(self):
        self.subscriber.close()


def train(steps, count):
    """Works on any Ray cluster."""
    token = secrets.token_urlsafe(32)
    trainer = Trainer.remote(token)
    address, read_only = trainer.address.remote(), sparsesync.read_only_token(token)
    rollouts = [Rollout.remote(address, f"rollout-{i}", read_only) for i in range(count)]
    actors = [trainer, *rollouts]
    for step in range(steps + 1):
        if step:
            batches = ray.get([r.sample.remote(step * count + i) for i, r in enumerate(rollouts)])
            ray.get(trainer.step.remote([group for batch in batches for group in batch]))
        # Start both sides before waiting for either: each waits for the other.
        calls = [trainer.publish.remote(count), *(r.update.remote() for r in rollouts)]
        report, *versions = ray.get(calls)
        ours, *theirs = ray.get([actor.fingerprint.remote() for actor in actors])
        if set(theirs) != {ours} or set(versions) != {report.version}:
            raise SystemExit(f"step {step}: the rollouts do not hold the trainer's weights")
        print(
            f"step {step}: {report.changed} values changed, {max(report.wire_bytes.values())} of"
            f" {report.dense_bytes} bytes sent, {len(theirs)} rollouts at sha256 {ours[:12]}"
        )
    ray.get([actor.close.remote() for actor in actors])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rollouts", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.steps < 0 or arguments.rollouts < 1:
        parser.error("--steps must be at least 0, and --rollouts at least 1")
    if not ray.__version__.startswith("2."):
        parser.error(f"this example is written for Ray 2, not {ray.__version__}")
    with local_ray(cpus=1 + arguments.rollouts):
        train(arguments.steps, arguments.rollouts)
