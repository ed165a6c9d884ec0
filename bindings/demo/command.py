"""The demo's options. The work is in `run.py`, which is imported only when the demo runs."""

from __future__ import annotations

import os
from typing import Annotated

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT_IN = "built-in"

ModelOption = Annotated[
    str | None,
    typer.Option(
        help=f"A causal language model on the hub or on disk, or '{BUILT_IN}'.",
        show_default=DEFAULT_MODEL,
    ),
]
RateOption = Annotated[float, typer.Option(min=0, max=1, help="AdamW's learning rate.")]


def demo(
    model: ModelOption = None,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 4,
    lr: RateOption = 3e-6,
) -> None:
    """Train with GRPO, and sync each step to two rollout processes."""
    # Three processes share the cores, so a waiting thread must not spin. torch reads this once.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from sparsesync.bindings.demo.run import run

    run(model, steps, lr)
