"""Assertions that compare tensors and arrays."""

import numpy as np

import wengert as wg


@wg.no_grad
def to_numpy(x):
    """Return a tensor, or a list of tensors, as a NumPy array, even if it requires grad."""
    return np.asarray(x)


def assert_close(actual, expected, tol=1e-6):
    """Assert equal shapes, and values within `tol` as both relative and absolute tolerance. NaN equals only NaN."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol)


def assert_same(actual, expected, tol=None, epsilons=100):
    """Assert that the leaves of two trees have equal dtypes and shapes, and equal values up to rounding.

    The tolerance for floats is `tol` or, by default, `epsilons` times the epsilon of the dtype.
    """
    assert wg.tree.leaves(expected), "there is nothing to compare"
    for a, b in zip(wg.tree.leaves(actual), wg.tree.leaves(expected), strict=True):
        a, b = to_numpy(a), to_numpy(b)
        assert a.dtype == b.dtype
        if a.dtype.kind in "fc":
            assert_close(a, b, tol or epsilons * np.finfo(a.dtype).eps)
        else:
            np.testing.assert_array_equal(a, b, strict=True)
