"""Simulated training: an fp32 master under Adam, with pure noise for gradients, served in bf16.

Adam divides out the gradient's scale, so every weight moves by about the same amount, and whether
its bf16 value changes depends on its exponent. That is the structure that real RL updates have.
The run starts in its steady state, which saves simulating a warm-up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

BETA1, BETA2 = 0.9, 0.999
#: The standard deviation of Adam's first moment, for gradients of unit variance.
MOMENT = math.sqrt((1 - BETA1) / (1 + BETA1))
#: The standard deviation of the weights, about that of a model of several billion parameters.
SCALE = 0.02


def rate_for(density: float, scale: float = SCALE) -> float:
    """The learning rate at which a step changes this share of the bf16 values."""
    dice = torch.Generator().manual_seed(0)
    weights, moves = torch.randn(2, 1 << 16, generator=dice, dtype=torch.float64).abs()
    # A move crosses a rounding boundary with a chance of its length over bf16's spacing.
    reach = moves * MOMENT / 2 ** ((weights * scale).log2().floor() - 7)
    low, high = scale * 1e-12, scale * 1e2
    for _ in range(40):
        middle = math.sqrt(low * high)
        if (reach * middle).clamp(max=1).mean() < density:
            low = middle
        else:
            high = middle
    return high


def masters(
    count: int, rate: float, seed: int, device: torch.device, scale: float = SCALE
) -> Iterator[torch.Tensor]:
    """`count` master weights before each step, without end. The one tensor is updated in place."""
    dice = torch.Generator(device).manual_seed(seed)
    master = torch.randn(count, generator=dice, device=device).mul_(scale)
    first = torch.randn(count, generator=dice, device=device).mul_(MOMENT)
    second, gradient = torch.ones_like(master), torch.empty_like(master)
    while True:
        yield master
        gradient.normal_(generator=dice)
        first.lerp_(gradient, 1 - BETA1)
        second.lerp_(gradient.square_(), 1 - BETA2)
        master.addcdiv_(first, torch.sqrt(second, out=gradient), value=-rate)
