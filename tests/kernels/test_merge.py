"""Merged logs against a comparison of their two ends, on inputs that hypothesis chooses."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsesync.kernels.host.backend import HostKernels, instruction_sets
from sparsesync.kernels.interface import Logs
from sparsesync.kernels.views import of_tensors
from support.cuda_emulator import emulated_kernels
from support.kernel_cases import CPU, INTEGERS, REFERENCE, random_bits
from support.kernel_cases.logs import check_merge, wandering


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    rng=st.integers(0, 2**32).map(np.random.default_rng),
    dtype=st.sampled_from(list(INTEGERS.values())),
    length=st.sampled_from([1, 33, 700, 4097, 33_000]),
    segments=st.floats(0.1, 2.5),
    densities=st.lists(st.sampled_from([0, 0.001, 0.05, 0.5, 1]), min_size=1, max_size=7),
)
def test_any_steps_on_every_backend(rng, dtype, length, segments, densities):
    versions = wandering(rng, random_bits(rng, dtype, int(segments * length) + 1), densities)
    hosts = [HostKernels(2, name) for name in instruction_sets()]
    for kernels in (REFERENCE, *hosts, emulated_kernels(int(rng.integers(1 << 20)))):
        check_merge(kernels, CPU, versions, length)


@pytest.mark.parametrize("positions", [[3, 2], [-1, 2], [2, 10]])
def test_the_host_refuses_a_log_that_leaves_its_segment(positions):
    tensor, listed = torch.zeros(10), torch.tensor(positions, dtype=torch.int32)
    logs = Logs(*np.array([listed.data_ptr(), tensor.data_ptr(), 2]).reshape(3, 1, 1))
    with pytest.raises(ValueError, match="do not ascend"):
        HostKernels().merge(of_tensors([tensor], tensor.dtype, 10), logs)
