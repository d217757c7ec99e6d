"""Repeated elements, NaN, mixed dtypes and transforms in the set functions."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.numpy_oracle import assert_same_outcome

NANS = [np.nan, 2, 1, np.nan, 2]
COMPLEX = [complex(np.nan, 1), 2j, complex(1, np.nan), 3, 2j]
WIDE = np.random.default_rng(0).random((60, 37)) < 0.04

CALLS = [
    lambda np: [np.unique(x, True, True, True, equal_nan=equal) for x in (NANS, COMPLEX) for equal in (True, False)],
    lambda np: (np.unique(NANS), np.unique(COMPLEX), np.unique([]), np.unique(NANS, equal_nan=False)),
    lambda np: np.unique([[np.nan, 1], [0, 1], [np.nan, 1], [0, 1]], True, True, True, 0),
    lambda np: [np.unique(x, True, True, True, 0) for x in (WIDE, WIDE * 1.5, WIDE * 1j, WIDE[:1], WIDE[:0])],
    lambda np: np.unique(WIDE.reshape(3, 20, 37), axis=-2),
    lambda np: np.unique([1], axis=1),
    lambda np: np.unique_all(NANS).counts,
    lambda np: [np.isin(x, x[:2]) for x in (NANS, COMPLEX)],
    lambda np: np.isin([1, 50], range(40), invert=True),
    lambda np: np.isin(np.array([0.1], "float32"), 0.1),
    lambda np: np.isin([1.0], [1], kind="table"),
    lambda np: np.isin([1], [1], kind="hash"),
    lambda np: np.intersect1d([[3, 1], [1, 2]], [2.0, 3, 3], return_indices=True),
    lambda np: np.intersect1d([3, 1, 2], [2, 3], True, True),
    lambda np: [f(NANS, [2, np.nan, 5]) for f in (np.intersect1d, np.union1d, np.setdiff1d, np.setxor1d)],
    lambda np: [f([2, 1, 1], []) for f in (np.intersect1d, np.union1d, np.setdiff1d, np.setxor1d)],
    lambda np: [f([3, 1, 2], [2, 0], True) for f in (np.intersect1d, np.setdiff1d, np.setxor1d)],
]


@pytest.mark.parametrize("call", CALLS, ids=range(len(CALLS)))
def test_edge_cases_match_numpy(call):
    assert_same_outcome(call, epsilons=0)


def test_gradient_goes_to_the_first_occurrence():
    assert wg.grad(lambda x: wnp.unique(x).sum())(wnp.array([2.0, 1.0, 2.0])).tolist() == [1, 1, 0]


def test_jit_guards_on_the_size_and_vmap_raises():
    compiled = wg.jit(wnp.unique)
    assert [compiled(wnp.array(x)).tolist() for x in ([2, 1, 2], [3, 3, 3])] == [[1, 2], [3]]
    with pytest.raises(TypeError, match="size depends on values"):
        wg.vmap(wnp.unique)(wnp.eye(2))
