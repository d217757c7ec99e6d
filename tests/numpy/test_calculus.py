"""Errors and edge cases of differences, integrals, interpolation and convolution in `wengert.numpy`."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy


@pytest.mark.parametrize(
    "expression",
    [
        "np.diff(np.array([1, 2]), 0, prepend=1)",
        "np.diff(np.uint8([1, 0]))",
        "np.ediff1d([1.0, 3], to_begin=[], to_end=9)",
        "np.gradient([1, np.nan, 3, 5], [0, 2, 4, 6])",
        "np.gradient([1, 2, 4], np.uint8([5, 3, 0]))",
        "np.gradient(np.uint8([5, 3, 0]))",
        "np.gradient([1, 2], [0, 3])",
        "np.trapezoid([1, 2, 3])",
        "np.trapezoid([1, 2, 3], dx=[1, 2])",
        "np.trapezoid([[1, 2, 3]], [[0], [1]] * np.ones(3).cumsum())",
        "np.interp(2.5, [1, 2, 3], [3, 2, 0])",
        "np.interp([np.nan, np.inf, -np.inf, 1, 3], [1, 2, 3], [3, 2, 0], right=np.nan)",
        "np.interp([0, 1, 2], [1], [5], -1, 7)",
        "np.interp([1, 1.5, 2], [1, 2, 3], [1, np.inf, 2])",
        "np.interp([1, 2], [0, 1, 1, 2], [0, 1, 5, 6])",
        "np.interp([-180, 5, 365], [190, -190, 350], [5, 10j, 3], 0, 0, 360)",
        "np.convolve(2, [1, 2], 2)",
        "np.correlate([1, 2], [1j, 2, 3, 4], 'same')",
    ],
)
def test_edge_cases_match_numpy(expression):
    assert_like_numpy(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "np.diff(1)",
        "np.diff([1], -1)",
        "np.ediff1d([1, 2], 0.5)",
        "np.gradient([1])",
        "np.gradient([1, 2], edge_order=2)",
        "np.gradient([1, 2, 3, 4], edge_order=3)",
        "np.gradient([1, 2], 1, 1)",
        "np.gradient([1, 2], [1, 2, 3])",
        "np.interp(1, [], [])",
        "np.interp(1, [1, 2], [1])",
        "np.interp(1, [1], [1], period=0)",
        "np.interp([1j], [1], [1])",
        "np.convolve([], [1])",
        "np.convolve([[1]], [1])",
        "np.correlate([1], [1], 'all')",
    ],
)
def test_errors_match_numpy(expression):
    assert_raises_like_numpy(expression)


def test_gradient_has_a_derivative_with_respect_to_even_positions():
    def middle(module, x):
        return module.gradient([1.0, 4.0, 2.0], x)[1]

    x, step = np.arange(3.0), 1e-6
    expected = [(middle(np, x + step * e) - middle(np, x - step * e)) / (2 * step) for e in np.eye(3)]
    assert_same(wg.grad(lambda x: middle(wnp, x))(x), np.array(expected), tol=1e-6)
