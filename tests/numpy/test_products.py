"""Errors, views and edge cases of the products in `wengert.numpy`."""

import numpy as np
import pytest

import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy


@pytest.mark.parametrize(
    "expression",
    [
        "np.dot(2, 3)",
        "np.dot(np.float32([1, 2]), 0.1)",
        "np.dot([[1.0, 2]], [3, 4], np.zeros(1))",
        "np.vdot([1j, 2], [1j, 2])",
        "np.inner([1, 2], [3, 4])",
        "np.kron(2, 3)",
        "np.matmul([1, 2], [3, 4])",
        "np.matmul([[1, 2]], [3, 4], out=(np.zeros(1),))",
        "np.vecdot([1, 2], [3, 4], axis=0)",
        "np.tensordot([1, 2], [3, 4], 0)",
        "np.tensordot([[1, 2]], [[3, 4]], np.array([[1], [1]]))",
        "np.einsum('i,i', [1, 2], [3, 4], optimize='optimal')[()]",
        "np.einsum('', 2)",
        "np.einsum('i->', np.int8([100, 100]), dtype=float)",
        "np.einsum('i,i->i', [1.5], [2], dtype=int, casting='unsafe')",
        "np.einsum('ij->j', [[1, 2]], out=np.zeros(2))",
    ],
)
def test_edge_cases_match_numpy(expression):
    assert_like_numpy(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "np.dot([1, 2], [1])",
        "np.vdot([1, 2], [1])",
        "np.inner([1, 2], [1])",
        "np.matmul(2, [1])",
        "np.matmul([[1]], [[1]], axes=[0, 0, 0])",
        "np.vecdot([1, 2], [1])",
        "np.vecdot([1], [1], axis=0, axes=[0, 0])",
        "np.einsum('i')",
        "np.einsum('ij', [1])",
        "np.einsum([1], [52])",
        "np.einsum('i,i', [1.5], [1], dtype=int)",
        "np.cross([1], [1])",
        "np.cross([1, 2, 3], [1, 2, 3], axisc=1)",
    ],
)
def test_errors_match_numpy(expression):
    assert_raises_like_numpy(expression)


@pytest.mark.parametrize("subscripts", ["iij->ji", "iii->i", "...i->i...", "ijk->k"])
def test_einsum_gives_a_view_where_numpy_does(subscripts):
    arrays = [module.zeros((2, 2, 2)) for module in (wnp, np)]
    for module, x in zip((wnp, np), arrays, strict=True):
        module.einsum(subscripts, x)[1] = 5
    assert_same(*arrays)


def test_einsum_path_matches_numpy():
    arrays = [np.ones(shape) for shape in ((9, 2), (2, 9), (9, 1))]
    path, report = wnp.einsum_path("ij,jk,kl", *map(wnp.asarray, arrays))
    assert (path, report) == np.einsum_path("ij,jk,kl", *arrays)
    assert_same(wnp.einsum("ij,jk,kl", *arrays, optimize=path), np.einsum("ij,jk,kl", *arrays))


def test_an_array_multiplies_in_place_by_a_tensor():
    a = np.ones((2, 2))
    a @= wnp.ones((2, 2))
    assert_same(a, np.full((2, 2), 2.0))
