"""Small models, updates and bit comparisons for end-to-end tests."""

import contextlib

import torch

import sparsesync

TIMEOUT = 60


def bits(tensor):
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (
        tensor.detach()
        .cpu()
        .reshape(-1)
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
    )


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def clone(weights):
    return {name: tensor.detach().clone() for name, tensor in weights.items()}


def zeros(weights):
    return {name: torch.zeros_like(tensor) for name, tensor in weights.items()}


def nbytes(weights):
    return sum(tensor.nbytes for tensor in weights.values())


def make_weights(seed=0, rows=256):
    rng = torch.Generator().manual_seed(seed)
    shapes = {"embed": (rows, 512), "up": (rows // 2, 700), "norm": (33,), "down": (512, rows)}
    return {n: (0.05 * torch.randn(s, generator=rng)).bfloat16() for n, s in shapes.items()}


def step(weights, seed, density=0.01):
    """Move a share of the 16-bit elements by one ulp, in place. Returns how many."""
    rng, changed = torch.Generator().manual_seed(seed), 0
    for tensor in {t.data_ptr(): t for t in weights.values()}.values():
        chosen = torch.rand(tensor.shape, generator=rng) < density
        tensor.detach().view(torch.int16).bitwise_xor_(chosen.to(tensor.device, torch.int16))
        changed += int(chosen.sum())
    return changed


@contextlib.contextmanager
def connected(trainer, engine, transport="tcp", staging_size=None, **options):
    """A publisher, and a subscriber called "engine" that has joined it.

    Left automatic, the bytes that are sent would follow the machine's load.
    """
    if "profile" not in options:
        options.setdefault("encoding", "compact")
        options["profile"] = {"default": {"compress": False}}
    with (
        sparsesync.Publisher(trainer, transport=transport, **options) as publisher,
        sparsesync.Subscriber(
            engine, publisher.address, name="engine", transport=transport, staging_size=staging_size
        ) as subscriber,
    ):
        subscriber.connect(TIMEOUT)
        publisher.wait_for_subscribers(1, TIMEOUT)
        yield publisher, subscriber


def sync(publisher, *subscribers):
    update = publisher.publish()
    for subscriber in subscribers:
        assert subscriber.update(TIMEOUT) == update.version
    return update.wait(TIMEOUT)
