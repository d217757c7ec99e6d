"""Errors, leading zeros and edge cases of the polynomials in `wengert.numpy`."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy


@pytest.mark.parametrize(
    "expression",
    [
        "np.polyval([3, 0, 1], 5)",
        "np.polyval([3, 0.5], np.float32([5]))",
        "np.polymul([0, 0, 1, 2], [0, 3])",
        "np.polymul([0, 0], [1, 3])",
        "np.polymul([], [1.0, 3])",
        "np.polydiv([1, 0, -1], [1, 1])",
        "np.polydiv([1, 0, 1, 5], [1, 0, 1])",
        "np.polydiv([0, 1], [1, 2, 3])",
        "np.polydiv(np.float32([1, 2]), 2)",
        "np.polyder([1, 2], 3)",
        "np.polyint([1, 2], 0)",
        "np.polyint(np.float32([1, 2]), 1, 3)",
        "np.poly([1j, 1j, -1j])",
        "np.poly([[0, -1], [1, 0]])",
        "[np.roots(p) for p in ([], [0, 0], [0, 3], [3, 0], [0, 1, -3, 2, 0, 0], [1, 0, 1, 0])]",
        "np.polyfit(np.float32([0, 1, 2]), np.float32([1, 3, 4]), 1.0, full=True)",
        "np.polyfit([0, 1], [1, 3j], 1, full=True)",
    ],
)
def test_edge_cases_match_numpy(expression):
    assert_like_numpy(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "np.poly([[1, 2]])",
        "np.roots([[1, 2]])",
        "np.roots([1, np.nan])",
        "np.polyder([1], -1)",
        "np.polyint([1], 3, [1, 2])",
        "np.polyfit([1], [1], -1)",
        "np.polyfit([], [], 1)",
        "np.polyfit([1, 2], [1], 1)",
        "np.polyfit([1, 2], [1, 2], 1, w=[1])",
        "np.polyfit([1, 2], [1, 2], 1, cov=True)",
    ],
)
def test_errors_match_numpy(expression):
    assert_raises_like_numpy(expression)


def test_a_fit_of_deficient_rank_warns():
    with pytest.warns(np.exceptions.RankWarning, match="polyfit"):
        assert_like_numpy("np.polyfit([1, 2], [1, 3], 3)")


def test_compiled_roots_follow_the_zeros_of_each_call():
    compiled = wg.jit(wnp.roots)
    for p in np.array([[1.0, -3, 2], [0, 1, 2], [1, 2, 0]]):
        assert_same(compiled(p), np.roots(p))


def test_mapped_roots_raise_if_only_some_examples_start_with_zero():
    with pytest.raises(ValueError, match="must not start with 0"):
        wg.vmap(wnp.roots)(np.array([[1.0, 2], [0, 1]]))


def test_zero_coefficients_have_derivatives():
    p = np.array([1.0, -3, 2, 0])
    found = np.roots(p)
    expected = -np.vander(found, 4) / np.polyval(np.polyder(p), found)[:, None]
    assert_same(wg.jacrev(wnp.roots)(p), expected)
    assert_same(wg.jacfwd(wnp.roots)(p), expected)
    assert_same(wg.grad(lambda a: wnp.polymul(a, [1, 2])[0])(np.array([0.0, 1])), np.array([2.0, 1]))
