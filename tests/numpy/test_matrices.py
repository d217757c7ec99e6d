"""Edge cases, views and errors of the functions on diagonals and triangles."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy


@pytest.mark.parametrize(
    "code",
    [
        "np.diag(v)",
        "np.diag([1, 2], -2), np.diag(m, -5), np.diagflat(3, 1), np.trace([[True]]), np.trace(m, 9)",
        "np.trace(c, out=v[:4])",
        "np.tril(m, 9)",
        "np.tri(2, 3, -1, None), np.tri(-1), np.tri(np.array(2), k=np.array(1))",
        "np.vander(v, 2, True)",
        "np.vander([1, 2], 4), np.vander([])",
        "np.fill_diagonal(m, 2.7)",
        "np.fill_diagonal(m.T, [7, 8])",
        "np.fill_diagonal(m[:, ::-1], v)",
        "np.fill_diagonal(c.reshape(8, 3), m, wrap=True)",
        "np.fill_diagonal(m, [])",
    ],
)
def test_results_and_views_match_numpy(code):
    assert_like_numpy(code)


@pytest.mark.parametrize(
    "code",
    [
        "np.diag(c)",
        "np.diag(1)",
        "np.diagonal(v)",
        "np.diagonal(m, 0, 1, -1)",
        "np.trace(m, 0, 0, 2)",
        "np.vander(m)",
        "np.vander(v, -1)",
        "np.fill_diagonal(v, 0)",
        "np.fill_diagonal(c, 0)",
    ],
)
def test_errors_match_numpy(code):
    assert_raises_like_numpy(code)


def test_a_diagonal_sees_writes_to_its_matrix():
    matrix = wnp.zeros((2, 2))
    diagonal = wnp.diag(matrix)
    matrix += 1
    assert diagonal.tolist() == [1, 1]


def test_fill_diagonal_writes_to_numpys_own_array():
    array = np.zeros((2, 2))
    wnp.fill_diagonal(array, wnp.array([1, 2]))
    assert_same(array, np.diag([1.0, 2.0]))


def test_vander_has_its_true_derivative_at_zero():
    assert wg.jacfwd(lambda x: wnp.vander(x, 4))(wnp.zeros(1)).ravel().tolist() == [0, 0, 1, 0]
