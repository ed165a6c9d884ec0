"""The host kernels against the reference, on inputs that hypothesis chooses."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsesync.kernels.format import Form
from sparsesync.kernels.host.backend import HostKernels, instruction_sets
from support import kernel_cases as cases
from support.kernel_cases import CPU, PLENTY, bits, random_bits, stepped, weights

BACKENDS = [HostKernels(1, name) for name in instruction_sets()]
quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)
generators = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from(cases.DTYPES)


@st.composite
def layouts(draw):
    """A number of elements, and a function that sees them as a sliced and permuted box."""
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    shape[-1] *= draw(st.sampled_from([1, 11]))
    order = draw(st.permutations(range(len(shape))))
    part = tuple(slice(draw(st.integers(0, n // 2)), None, draw(st.integers(1, 2))) for n in shape)
    return int(np.prod(shape)), lambda memory: memory.view(shape)[part].permute(order)


@quick
@given(
    rng=generators,
    dtype=dtypes,
    boxes=st.lists(layouts(), min_size=1, max_size=4),
    fill=st.sampled_from([weights, random_bits]),
    density=st.sampled_from([0.01, 0.1, 0.5, 1]),
    reach=st.sampled_from([1, 5, 100, 2**62]),
    length=st.sampled_from([50, 333, 4096, 5000]),
    most=st.sampled_from([PLENTY, PLENTY, 20, 200]),
    room=st.sampled_from([PLENTY, PLENTY, 30, 300]),
)
def test_any_update(rng, dtype, boxes, fill, density, reach, length, most, room):
    memory = [(fill(rng, dtype, count), see) for count, see in boxes]
    old = [see(t) for t, see in memory]
    new = [see(stepped(rng, t, density, reach)) for t, see in memory]
    arguments = CPU, old, new, length, [Form.COMPACT], most, room
    expected = cases.update(cases.REFERENCE, *arguments)
    for kernels in BACKENDS:
        cases.assert_same(cases.update(kernels, *arguments), expected)


@quick
@given(rng=generators, dtype=dtypes, reach=st.sampled_from([1, 5, 2**62]))
def test_any_damage(rng, dtype, reach):
    old = weights(rng, dtype, 10 * 300)
    records, data = cases.encoded(
        old, stepped(rng, old, 0.1, reach), 300, Form.COMPACT, BACKENDS[0]
    )
    arguments = CPU, [old], 300, records, cases.mutated(rng, records, data)
    expected = cases.decode(cases.REFERENCE, *arguments)
    for kernels in BACKENDS:
        cases.assert_same(cases.decode(kernels, *arguments), expected)


@quick
@given(st.lists(st.tuples(*[st.integers(-(2**63), 2**63 - 1)] * 2), max_size=20), st.booleans())
def test_any_step_between_64_bit_values(pairs, floats):
    old, new = torch.zeros(2, 200, dtype=torch.float64 if floats else torch.int64)
    bits(new)[100:140] = 1  # enough cheap changes that the compact form wins
    for i, (before, after) in enumerate(pairs):
        bits(old)[i], bits(new)[i] = before, after
    for kernels in BACKENDS:
        cases.check_update(kernels, CPU, [old], [new], 200, [Form.COMPACT])
