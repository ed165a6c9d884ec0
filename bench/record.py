"""Record successive checkpoints of a real GRPO run, with the demo's trainer."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from sparsesync.bindings.checkpoints.writing import atomically
from sparsesync.bindings.demo.grpo import Trainer, sample
from sparsesync.bindings.demo.policy import SERVING_DTYPE, device_of, load_policy
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.control.errors import Error, UsageError, printable

GROUPS = 4


def record(
    folder: Path, model: str | None, warmup: int, steps: int, lr: float, status: ShowStatus
) -> None:
    """Write the served weights after `warmup` steps, and after each of `steps` more."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.safetensors")):
        raise UsageError(f"{printable(str(folder))} already holds checkpoints")
    status("loading the model")
    policy = load_policy(model, torch.float32, device_of(0))
    trainer, last = Trainer(policy, lr), warmup + steps
    for step in range(last + 1):
        if step:
            reward = trainer.step(sample(policy, GROUPS, seed=step))
            status(f"step {step} of {last}: mean reward {reward:.3f}")
        if step < warmup:
            continue
        weights = {
            name: parameter.detach().to("cpu", SERVING_DTYPE).contiguous()
            for name, parameter in policy.module.named_parameters()
        }
        path = folder / f"step-{step:03d}.safetensors"
        try:
            with atomically(path, []) as draft:
                save_file(weights, draft, {"format": "pt", "model": policy.name, "lr": str(lr)})
        except SafetensorError as error:
            raise Error(printable(f"cannot write {path}: {error}")) from None
        print(printable(str(path)), flush=True)
