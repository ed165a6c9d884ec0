import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsesync.kernels.views import CASTS, cut, flat, of_tensors, padded, starts_of

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def addresses(views, i):
    """Where each element of a segment lies, worked out the slow way."""
    first, count, _ = views.segments[i].tolist()
    found = []
    for span in views.spans[first : first + count]:
        assert span["position"] == len(found)
        shape, strides = span["shape"][: span["ndim"]], span["strides"][: span["ndim"]]
        for index in range(span["first"], span["first"] + span["count"]):
            offset = np.dot(np.unravel_index(index, shape), strides)
            found.append(span["address"] + offset * views.dtype.itemsize)
    return found


MEMORY = torch.arange(1000, dtype=torch.int32)
strided = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 16)), max_size=4).map(
    lambda dims: MEMORY.as_strided([n for n, _ in dims], [stride for _, stride in dims], 5)
)


@quick
@given(st.lists(strided, max_size=4), st.integers(1, 40))
def test_segments_cover_tensors_in_row_major_order(tensors, length):
    views = of_tensors(tensors, torch.int32, length)
    segments = [addresses(views, i) for i in range(len(views))]
    expected = [MEMORY.data_ptr() + 4 * n for t in tensors for n in t.flatten().tolist()]
    assert segments == [expected[at : at + length] for at in range(0, len(expected), length)]
    assert views.lengths.tolist() == [len(segment) for segment in segments]
    assert views.nbytes == 4 * len(expected)
    assert (views.spans["count"] > 0).all()


@pytest.mark.parametrize(
    ("tensor", "shape", "strides"),
    [
        (torch.zeros(2, 1, 3, 4), [24], [1]),
        (torch.zeros(()), [1], [1]),
        (torch.zeros(2, 3, 8)[:, :, :4], [6, 4], [8, 1]),
        (torch.zeros(2, 3, 8)[:, :, ::2], [24], [2]),
        (torch.zeros(3, 4).T, [4, 3], [1, 4]),
    ],
)
def test_dimensions_merge_where_they_can(tensor, shape, strides):
    (span,) = of_tensors([tensor], tensor.dtype, 100).spans
    assert span["shape"][: span["ndim"]].tolist() == shape
    assert span["strides"][: span["ndim"]].tolist() == strides


def test_only_another_dtype_is_a_cast():
    views = of_tensors([torch.zeros(3), torch.zeros(3, dtype=torch.bfloat16)], torch.bfloat16, 9)
    assert [CASTS[code] for code in views.spans["cast"]] == [torch.float32, None]


def test_cuts_are_64_bit():
    box, first, count, segments = cut(np.array([5, 0, 1 << 33]), 1 << 32)
    assert box.tolist() == [0, 2, 2, 2]
    assert first.tolist() == [0, 0, (1 << 32) - 5, (1 << 33) - 5]
    assert count.tolist() == [5, (1 << 32) - 5, 1 << 32, 5]
    assert segments.tolist() == [(0, 2, 1 << 32), (2, 1, 1 << 32), (3, 1, 5)]


def test_a_selection_shares_the_spans_and_the_cache():
    views = flat(torch.int16, np.array([100, 200, 300]), np.array([1, 2, 3]))
    chosen = views[::-2]
    assert [addresses(chosen, i) for i in range(len(chosen))] == [[300, 302, 304], [100]]
    assert chosen.segments.flags.c_contiguous
    assert chosen.spans is views.spans
    assert chosen.cache is views.cache


def test_small_helpers():
    assert starts_of(np.array([3, 0, 2])).tolist() == [0, 3, 3]
    assert padded([(), (2, 3), (4,)], 1).tolist() == [[1, 1], [2, 3], [1, 4]]
    assert padded([], 1).shape == (0, 1)
