"""The edge cases, errors and gradients of averages, covariances and quantiles."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy
from tests.support.numpy_rows.statistics import METHODS

NAN, INF = np.nan, np.inf
MATRIX = np.array([[10, 7, 4, 5], [3, 2, 1, 8]])
HOLES = np.array([[1, NAN, 3, 0], [NAN, NAN, NAN, NAN], [5, 2, 4, 9]])
WEIGHTED = {"method": "inverted_cdf", "axis": 1}


@pytest.mark.parametrize("method", METHODS)
def test_every_whole_percentile_matches_numpy(method):
    data = np.where(np.tri(12, 20, 8), np.arange(20.0) ** 2, NAN)  # The rows have from 9 to 20 numbers.
    assert_like_numpy(lambda np: np.nanpercentile(data, range(101), 1, method=method))


@pytest.mark.parametrize(
    "call",
    [
        lambda np: [np.quantile(MATRIX, 1), np.quantile(MATRIX, [0, 1]), np.percentile(MATRIX, 100)],
        lambda np: [np.quantile(MATRIX.astype("float32"), q) for q in (0.5, [0.5], [])],
        lambda np: [np.quantile(MATRIX > 3, 0.5, method="lower"), np.quantile(MATRIX[:0], [0.5], 1)],
        lambda np: [f(HOLES, [0, 0.4], 1, method=m) for f in (np.quantile, np.nanquantile) for m in METHODS[::6]],
        lambda np: [np.median(HOLES, 1), np.median([]), np.median([1, INF]), np.median([-INF, 1, INF])],
        lambda np: [np.median(MATRIX[:0], 1), np.nanquantile([], 0.5), np.median(MATRIX.astype("float16"), ())],
        lambda np: np.percentile(MATRIX, 50, 0, out=MATRIX[0] * 1.0),
        lambda np: np.quantile(MATRIX, [0, 0.5, 1], weights=[[1, 1, 0, 0], [0, 2, 0, 2]], **WEIGHTED),
        lambda np: np.nanpercentile(HOLES, [0, 50, 100], weights=[[1, 9, 1, 0]] * 3, **WEIGHTED),
        lambda np: [np.average(MATRIX, 0, returned=True), np.average(MATRIX > 3, weights=MATRIX.astype("float32"))],
        lambda np: [x[()] for x in (np.cov([1.0]), np.cov([1, 2], ddof=2), np.cov([]))],
        lambda np: [np.cov(MATRIX, bias=True), np.cov(MATRIX[:0])],
        lambda np: [np.cov(MATRIX, fweights=[1, 2, 3, 4]), np.cov(MATRIX, aweights=[1, 2, 3, 4], ddof=0)],
        lambda np: [np.corrcoef([1, 1, 1], [1, 2, 3]), np.corrcoef(MATRIX[:0]), np.corrcoef(2.0)],
    ],
)
def test_edge_cases_match_numpy(call):
    assert_like_numpy(call)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("quantile", lambda f: f(MATRIX, 1.5)),
        ("percentile", lambda f: f(MATRIX, [50, NAN])),
        ("quantile", lambda f: f(MATRIX, 0.5, method="cubic")),
        ("quantile", lambda f: f(MATRIX * 1j, 0.5)),
        ("quantile", lambda f: f([], 0.5)),
        ("quantile", lambda f: f(MATRIX, 0.5, weights=MATRIX)),
        ("nanquantile", lambda f: f(MATRIX, 0.5, weights=-MATRIX, **WEIGHTED)),
        ("median", lambda f: f(MATRIX, 2)),
        ("average", lambda f: f(MATRIX, weights=[1, 2])),
        ("average", lambda f: f(MATRIX, 1, [1, 2])),
        ("average", lambda f: f(MATRIX, 0, [1, -1])),
        ("cov", lambda f: f(MATRIX[None])),
        ("cov", lambda f: f(MATRIX, ddof=0.5)),
        ("cov", lambda f: f(MATRIX, fweights=[1, 1, 1, 0.5])),
        ("cov", lambda f: f(MATRIX, aweights=[1, 1])),
        ("cov", lambda f: f(MATRIX, aweights=[1, 1, 1, -1])),
        ("corrcoef", lambda f: f(MATRIX, [1, 2])),
    ],
)
def test_errors_match_numpy(name, call):
    assert_raises_like_numpy(lambda np: call(getattr(np, name)), match=f"^{name}: ")


def test_compiled_code_checks_weights_and_fractions():
    with pytest.raises(ZeroDivisionError, match="sum to 0"):
        wg.jit(lambda w: wnp.average([1, 2], weights=w))(np.zeros(2))
    with pytest.raises(ValueError, match="from 0 to 100"):
        wg.jit(lambda q: wnp.percentile([1, 2], q))(101.0)


def test_the_derivative_at_the_extreme_fractions_is_one_sided():
    assert wg.grad(lambda q: wnp.quantile([0, 1, 5], q).sum())(np.array([0.0, 1.0])).tolist() == [2, 8]


def test_perfect_correlation_stays_within_one_and_keeps_its_curvature():
    x = np.random.default_rng(0).normal(size=(20, 3))
    assert abs(wnp.corrcoef(x, -3 * x)).max() == 1
    y, step = np.array([-1.0, 0, 1]), np.array([1.0, -2, 1])
    curvature = wg.grad(wg.grad(lambda t: wnp.corrcoef(y, y + t * step)[0, 1]))(np.float64(0))
    assert_same(curvature, np.float64(-3))
