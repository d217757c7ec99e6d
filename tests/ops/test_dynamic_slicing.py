"""Indexing with traced scalars, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wengert as wg
from tests.support.heavy import sample_cases

X = np.random.default_rng(0).normal(size=(4, 5, 6))
INDICES = [
    lambda i, j: (i,),
    lambda i, j: (i, j, 2),
    lambda i, j: (i, slice(1, -1)),
    lambda i, j: (slice(None), j),
    lambda i, j: (i, None, slice(None, None, -2), j),
    lambda i, j: (..., j, None),
    lambda i, j: (slice(2, 2), j),
]
ROWS, COLUMNS = np.array([3, -4, -1]), np.array([-2, 4, 0])


def _read_and_write(index):
    def f(x, i, j):
        y = x * 1
        y[index(i, j)] = x[index(-1 - i, j)] ** 2
        return y

    return f


@pytest.mark.parametrize("index", sample_cases(INDICES, 4))
def test_reads_writes_and_gradients(index):
    f = _read_and_write(index)
    for i, j in zip(ROWS, COLUMNS, strict=True):
        expected = np.ones_like(X)
        expected[index(i, j)] = 0
        expected[index(-1 - i, j)] += 2 * X[index(-1 - i, j)]
        args = wg.tensor(X), wg.tensor(i), wg.tensor(j)
        assert_array_equal(wg.jit(f)(*args), f(X, i, j))
        assert_allclose(wg.jit(wg.grad(lambda *args: f(*args).sum()))(*args), expected)


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, 0, 0), (0, None, 0)])
def test_batching(index, in_axes):
    f = _read_and_write(index)
    batches = np.stack([X, 2 * X, -X]), ROWS, COLUMNS
    args = [wg.tensor(x if axis == 0 else x[0]) for x, axis in zip(batches, in_axes, strict=True)]
    expected = [f(*[x[n if axis == 0 else 0] for x, axis in zip(batches, in_axes, strict=True)]) for n in range(3)]

    def in_a_branch(x, i, j):  # The indices are traced here even if they are not batched.
        return wg.cond(True, f, f, x, i, j)

    assert_array_equal(wg.vmap(in_a_branch, in_axes)(*args), expected)


def test_the_gradient_of_many_reads():
    def f(x, i):
        return sum(x[(i + n) % 4, 1:].sum() * n for n in range(12))

    expected = np.zeros_like(X)
    for n in range(12):
        expected[(1 + n) % 4, 1:] += n
    assert_array_equal(wg.jit(wg.grad(f))(wg.tensor(X), wg.tensor(1)), expected)


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError, match="-6 is out of range for axis 1"):
        wg.jit(lambda x, j: x[:, j])(wg.tensor(X), wg.tensor(-6))
