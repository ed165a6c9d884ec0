"""The tensors of real architectures, with every dimension scaled by one factor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from sparsesync.bench.model import Spec


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    key_value: int
    inner: int
    vocabulary: int
    experts: int = 0

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden, inner = self.hidden, self.inner
        yield "model.embed_tokens", (self.vocabulary, hidden)
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            yield f"{layer}.input_layernorm", (hidden,)
            yield f"{layer}.post_attention_layernorm", (hidden,)
            for name, rows in zip("qkvo", (hidden, *[self.key_value] * 2, hidden), strict=True):
                yield f"{layer}.self_attn.{name}_proj", (rows, hidden)
            blocks = [f"{layer}.mlp"]
            if self.experts:
                yield f"{layer}.mlp.gate", (self.experts, hidden)
                blocks = [f"{layer}.mlp.experts.{expert}" for expert in range(self.experts)]
                blocks.append(f"{layer}.mlp.shared_experts")
            for block in blocks:
                yield f"{block}.gate_proj", (inner, hidden)
                yield f"{block}.up_proj", (inner, hidden)
                yield f"{block}.down_proj", (hidden, inner)
        yield "model.norm", (hidden,)
        yield "lm_head", (self.vocabulary, hidden)


ARCHITECTURES = {
    # Llama 3 8B: 291 tensors, 16 GB.
    "dense-8b": Architecture(32, 4096, 1024, 14336, 128256),
    # Experts of DeepSeek-V3's size and number, in 64 layers: 49,795 tensors, 1.5 TB.
    "moe-50k": Architecture(64, 7168, 1024, 2048, 129280, experts=256),
}


def scaled(name: str, most_bytes: int) -> list[Spec]:
    """All of an architecture's bf16 tensors, shrunk if need be to about `most_bytes`."""
    tensors = list(ARCHITECTURES[name].tensors())
    full = 2 * sum(math.prod(shape) for _, shape in tensors)
    factor = min(1.0, math.sqrt(most_bytes / full))
    return [
        Spec(f"{module}.weight", tuple(max(1, round(n * factor)) for n in shape), "bfloat16")
        for module, shape in tensors
    ]
