"""Indexing gives NumPy's result, and each element's gradient goes back to where it came from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from mlrun.autograd import Tensor

SHAPE = (3, 4, 2, 3)


def assert_like_numpy(index, shape=SHAPE, wrap=False):
    places = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    x = Tensor(places, requires_grad=True, dtype="float64")
    out = x[tuple(Tensor(each) if isinstance(each, np.ndarray) else each for each in index) if wrap else index]
    picked = np.asarray(places[index])
    np.testing.assert_array_equal(out.data, picked.astype(float), strict=True)
    grad = np.arange(1.0, picked.size + 1)
    out.backward(grad.reshape(picked.shape))
    np.testing.assert_array_equal(x.grad, np.bincount(picked.ravel(), grad, places.size).reshape(shape))


@settings(max_examples=150)
@given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_side=4))
def test_basic(data, shape):
    assert_like_numpy(data.draw(hnp.basic_indices(shape, allow_newaxis=True)), shape)


@given(hnp.integer_array_indices(SHAPE), st.booleans())
def test_an_array_for_every_axis(index, wrap):
    assert_like_numpy(index, wrap=wrap)


@settings(max_examples=200)
@given(st.data(), st.booleans())
def test_any_mixture(data, wrap):
    index = []
    for size in SHAPE:
        number = st.integers(-size, size - 1)
        arrays = hnp.arrays(np.int32, st.sampled_from([(), (2,), (3, 1)]), elements=number)
        mask = st.permutations([True, True] + [False] * (size - 2)).map(np.array)
        index += [None] * data.draw(st.booleans()) + [data.draw(number | st.slices(size) | arrays | mask)]
    if data.draw(st.booleans()):
        start = data.draw(st.integers(0, len(index)))
        index[start : start + data.draw(st.integers(0, 2))] = [...]
    assert_like_numpy(tuple(index), wrap=wrap)


@pytest.mark.parametrize(
    "index",
    [
        [],
        [0, 0, -1],
        [True, False, True],
        np.zeros(3, bool),
        np.uint8([2, 1]),
        np.int64(-1),
        np.arange(72).reshape(SHAPE) % 5 == 0,
        (slice(None), np.eye(4, 2, dtype=bool)),
        (..., np.eye(2, 3, dtype=bool)),
        (None, ..., [True, False], None, 1),
    ],
)
def test_lists_and_masks(index):
    assert_like_numpy(index)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (3, "index 3 does not fit axis 0"),
        ((0, -5), "index -5 does not fit axis 1"),
        ([0, 3], "do not fit an axis of 3"),
        (([0], [-5]), "do not fit an axis of 4"),
        (1.0, "whole numbers"),
        (True, "single boolean"),
        ((0,) * 5, "too many indices"),
        ((..., ...), "too many indices"),
        ([True, False], "mask of shape"),
        ((..., [True, False]), "mask of shape"),
    ],
)
def test_a_bad_index_is_explained(index, message):
    with pytest.raises(IndexError, match=message):
        Tensor(np.zeros(SHAPE))[index]
