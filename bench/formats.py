"""The bytes of an update when a run's checkpoints are served in each quantized format."""

from __future__ import annotations

from typing import Any

import torch

from sparsesync.bench.model import ModelSpec
from sparsesync.bench.workload import Workload
from sparsesync.bindings.api.offline import diff
from sparsesync.bindings.models.described import described
from sparsesync.bindings.models.formats.configs import is_quantized_by_default
from sparsesync.bindings.models.formats.weights import Quantized
from sparsesync.bindings.terminal.display import ShowStatus
from sparsesync.bindings.transforms import BlockFp8, ChannelFp8, Format, Mxfp4, Nvfp4
from sparsesync.control.errors import UsageError, printable
from sparsesync.engine.memory.weights import Weights


class _LinearMxfp4(Mxfp4):
    """A linear layer has its inputs last already, unlike the experts of gpt-oss."""

    is_transposed = False


FORMATS: dict[str, Format] = {
    "block FP8": BlockFp8(),
    "block FP8, powers of two": BlockFp8(power_of_two=True),
    "per-channel FP8": ChannelFp8(),
    "MXFP4": _LinearMxfp4(),
    "NVFP4": Nvfp4(),
}
#: Every format gets the same matrices, so their rows must be whole blocks of the widest 4-bit one.
_WIDEST_BLOCK = 32


def measure(workload: Workload, status: ShowStatus) -> dict[str, Any]:
    model = ModelSpec.zeros(workload.specs, torch.device("cpu"))
    linear = {
        spec.name: spec.nbytes
        for spec in workload.specs
        if is_quantized_by_default(spec.name, tuple(spec.shape))
        and spec.torch_dtype.is_floating_point
        and spec.shape[-1] % _WIDEST_BLOCK == 0
    }
    if not linear:
        raise UsageError(f"{printable(workload.label)} has no linear layers to quantize")

    def served_as(format: Format, keep_scales: bool) -> Weights:
        def choose(name: str, shape: tuple[int, ...]) -> Format | None:
            return format if name in linear else None

        return Quantized(described(model.tensors), choose, {}, None, keep_scales=keep_scales)

    status("as trained")
    dense_bytes, fresh = _updates(workload, model, described(model.tensors))
    rows = [{"format": "as trained", "dense_bytes": dense_bytes, "fresh": fresh, "kept": []}]
    for label, format in FORMATS.items():
        status(label)
        dense_bytes, fresh = _updates(workload, model, served_as(format, keep_scales=False))
        _, kept = _updates(workload, model, served_as(format, keep_scales=True))
        rows.append({"format": label, "dense_bytes": dense_bytes, "fresh": fresh, "kept": kept})
    share = sum(linear.values()) / sum(spec.nbytes for spec in workload.specs)
    return {"workload": workload.label, "quantized_share": share, "formats": rows}


def _updates(workload: Workload, model: ModelSpec, weights: Weights) -> tuple[int, list[int]]:
    """The bytes of the served model, and of the delta to each step after the first."""
    sizes: list[int] = []
    old: dict[str, torch.Tensor] = {}
    for step in range(workload.steps):
        workload.load(step, model)
        weights.prepare()
        new = {s.name: s.compute() if s.compute else s.tensor.clone() for s in weights.shards()}
        if old:
            sizes.append(len(diff(old, new)))
        old = new
    return sum(tensor.nbytes for tensor in old.values()), sizes
