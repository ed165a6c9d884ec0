"""Seeded tensors, and copies of them on a device."""

import numpy as np
import torch

from sparsesync.kernels.format import dtype_name
from sparsesync.kernels.views import CASTS

DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64),
]
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CAST_PAIRS = [(source, target) for source in CASTS[1:] for target in CASTS[1:] if source != target]


def bits(tensor):
    return tensor.view(INTEGERS[tensor.dtype.itemsize])


def random_bits(rng, dtype, count):
    if dtype == torch.bool:
        return torch.from_numpy(rng.random(count) < 0.5)
    return torch.from_numpy(rng.integers(0, 256, count * dtype.itemsize, np.uint8)).view(dtype)


def weights(rng, dtype, count):
    if not dtype.is_floating_point:
        return random_bits(rng, dtype, count)
    return torch.from_numpy(rng.normal(0, 1 if dtype.itemsize == 1 else 0.05, count)).to(dtype)


def stepped(rng, tensor, density, reach=3):
    """A copy in which about `density` of the elements moved by up to `reach` bit patterns."""
    chosen = torch.from_numpy(rng.random(tensor.shape) < density)
    if tensor.dtype == torch.bool:
        return tensor ^ chosen
    steps = rng.integers(1, reach + 1, tensor.shape) * rng.choice([-1, 1], tensor.shape)
    return (bits(tensor) + torch.from_numpy(steps).to(bits(tensor).dtype) * chosen).view(
        tensor.dtype
    )


def strided_boxes(memory):
    return [
        memory[0][:1200].view(30, 40).T,
        memory[1][:1500].view(10, 150)[1:, 3:140],
        memory[2][1::3],
        memory[3][:840].view(4, 5, 6, 7).permute(2, 0, 3, 1)[1:, :, ::2],
        memory[4][7],
        memory[5][:256].view([2] * 8).permute(7, 6, 5, 4, 3, 2, 1, 0),
        memory[6][1:1000],
    ]


def pair_name(pair):
    return "_to_".join(map(dtype_name, pair))


def place(tensor, device):
    """A copy of the tensor's whole storage on `device`, seen through the same strides."""
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
    settle(device)
    return memory.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def settle(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)


def stored(tensors):
    """Every byte of the tensors' storage, so that a write between their elements shows too."""
    return [
        torch.empty(0, dtype=torch.uint8, device=t.device)
        .set_(t.untyped_storage())
        .cpu()
        .numpy()
        .tobytes()
        for t in tensors
    ]
