import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from opdock import Graph, GraphError, Weight, dtypes
from opdock.dtypes import f32

SHAPES = npst.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=6)


def pair(shape):
    return Graph().input("x", f32, shape), np.arange(np.prod(shape)).reshape(shape)


def elements(tensor):
    """The index within its storage of each element of `tensor`."""
    return tensor.offset + np.tensordot(tensor.strides, np.indices(tensor.shape), axes=1)


@st.composite
def views(draw, start=None):
    tensor, array = start or pair(draw(SHAPES))
    order = draw(st.permutations(range(array.ndim)))
    ends = st.none() | st.integers(-7, 7)
    cuts = tuple(slice(draw(ends), draw(ends), draw(st.integers(1, 3))) for _ in order)
    return tensor.transpose(*order)[cuts], array.transpose(order)[cuts]


@given(views())
def test_slices_and_transposes_match_numpy(view):
    np.testing.assert_array_equal(elements(view[0]), view[1])


@pytest.mark.parametrize("key", [1, -1, (..., 2), (None, 1), (slice(1), None, ..., 0), np.int64(1)])
def test_indices_match_numpy(key):
    tensor, array = pair((2, 3, 4))
    np.testing.assert_array_equal(elements(tensor[key]), array[key])


@given(views(), st.data())
def test_reshape_works_just_where_numpy_needs_no_copy(view, data):
    tensor, array = view
    first = data.draw(st.sampled_from([n for n in range(1, 40) if array.size % n == 0]))
    shape = data.draw(st.permutations([first, 1, array.size // first]))
    expected = array.reshape(shape)
    if not array.size or np.shares_memory(expected, array):
        np.testing.assert_array_equal(elements(tensor.reshape(*shape)), expected)
    else:
        with pytest.raises(GraphError, match="needs a copy"):
            tensor.reshape(*shape)


@given(st.data())
def test_overlap_is_exact(data):
    start = pair((5, 6))
    (a, a_cells), (b, b_cells) = data.draw(views(start)), data.draw(views(start))
    assert a._overlaps(b) == bool(np.intersect1d(a_cells, b_cells).size)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda x: x[2], "out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[::-1], "positive step"),
        (lambda x: x[[0]], "gather_rows"),
        (lambda x: x.reshape(5), "cannot become"),
        (lambda x: x.transpose(0, 0), "not an order"),
        (lambda x: x.broadcast_to(3, 64), "does not broadcast"),
        (lambda x: x.as_strided((3, 64), (64, 1)), "outside its storage"),
        (lambda x: x[:, 16:48], "cuts through"),
        (lambda x: x.transpose(), "whole 32-blocks"),
    ],
)
def test_bad_views_are_refused(view, message):
    with pytest.raises(GraphError, match=message):
        view(Graph().tensor(Weight.from_array("w", np.ones((2, 64)), dtypes.q8_0)))
