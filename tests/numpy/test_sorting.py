"""Ties, NaN, complex numbers and errors in sorting and searching."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.numpy_oracle import assert_same_outcome

PARTS = (np.nan, 1.0, np.inf, -2.0)
COMPLEX = np.array([complex(real, imag) for real in PARTS for imag in PARTS] * 2)
REAL = np.array(PARTS * 2)

CALLS = [
    lambda np: np.argsort(COMPLEX, kind="stable"),
    lambda np: (np.sort(COMPLEX).real, np.sort(COMPLEX).imag),
    lambda np: np.lexsort((COMPLEX[:8], REAL)),
    lambda np: [np.searchsorted(np.sort(x), x, side) for x in (COMPLEX, REAL) for side in ("left", "right")],
    lambda np: np.searchsorted([1j, 2], 1),
    lambda np: np.searchsorted(np.array([0.1], "float32"), 0.1, "right"),
    lambda np: np.searchsorted(np.array([1], "uint8"), [-1, 300]),
    lambda np: np.searchsorted([1], 1, "middle"),
    lambda np: np.searchsorted([[1]], 1),
    lambda np: np.searchsorted([1, 2], 5, sorter=[0, 2]),
    lambda np: np.sort(1),
    lambda np: np.sort([1], kind="bubble"),
    lambda np: np.sort([1], kind="stable", stable=True),
    lambda np: np.sort([1], order="x"),
    lambda np: np.lexsort(()),
    lambda np: np.lexsort([3, 1]),
    lambda np: np.lexsort(([1, 2], [1])),
    lambda np: np.partition([2, 1], 2),
    lambda np: np.partition([2, 1], 0.0),
    lambda np: np.partition([], 3),
    lambda np: np.argpartition([2, 1], 0, kind="quick"),
    lambda np: [np.digitize(REAL, bins, right) for bins in ([], [1], [1, 1], [1, 1, -2]) for right in (False, True)],
    lambda np: np.digitize(1, [0, 1, np.nan]),
    lambda np: np.digitize(1, [0, 2, 1]),
    lambda np: np.digitize(1j, [0]),
]


@pytest.mark.parametrize("call", CALLS, ids=range(len(CALLS)))
def test_edge_cases_match_numpy(call):
    assert_same_outcome(call, epsilons=0)


def test_sort_keeps_the_order_of_signed_zeros_and_nans():
    x = np.random.default_rng(0).choice([0.0, -0.0, np.nan, -np.nan, 1], (100, 2))
    assert wnp.sort(x, 0).numpy().tobytes() == np.sort(x, 0, stable=True).tobytes()


def test_methods_sort_in_place_and_functions_copy():
    x = wnp.array([[3, 1, 2], [9, 8, 7]])
    wnp.sort(x)[0] = 0
    x[0].sort()
    assert x.tolist() == [[1, 2, 3], [9, 8, 7]]


def test_compiled_digitize_follows_and_checks_its_bins():
    compiled = wg.jit(lambda bins: wnp.digitize(0.5, bins))
    assert [compiled(wnp.array(bins)).item() for bins in ([0, 1, 2], [2, 1, 0])] == [1, 2]
    with pytest.raises(ValueError, match="ascend or descend"):
        compiled(wnp.array([0, 2, 1]))
