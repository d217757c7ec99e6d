"""The edge cases, errors and transforms of the histograms and `bincount`."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.heavy import heavy_case
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy
from tests.support.numpy_rows.statistics import ESTIMATORS

NAN, INF = np.nan, np.inf
NORMAL = np.random.default_rng(0).normal(size=256)
POINTS = NORMAL[:12].reshape(6, 2)


@pytest.mark.parametrize("dtype", ["float64", heavy_case("float32")])
def test_values_on_edges_fall_where_numpy_puts_them(dtype):
    x = (np.arange(-3, 75) / 10).astype(dtype)
    for histogram in (wnp.histogram, wg.jit(wnp.histogram)):
        for options in ({"bins": 70, "range": (0.1, 7.1)}, {"bins": 77}):
            assert_same(histogram(x, **options), np.histogram(x, **options), epsilons=0)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimators_match_numpy(estimator):
    samples = [NORMAL, NORMAL.astype("float32"), [], [2.0, 2.0, 2.0], [1.0, 4.0]]
    assert_like_numpy(lambda np: [np.histogram_bin_edges(x, estimator) for x in samples])
    assert_like_numpy(lambda np: np.histogram(NORMAL, estimator, range=(-1, 4)))


@pytest.mark.parametrize(
    "call",
    [
        lambda np: np.histogram([NAN, INF, -INF, 1, 2], 2, (0, 2), weights=[NAN, 1, 1, 1, INF]),
        lambda np: [np.histogram([0, 1, 1, 5], edges) for edges in ([0, 1, 1], [0, 0, 1, 1, 5], [-INF, 1, INF], [1])],
        lambda np: [np.histogram([1, 2], range=(3, 3)), np.histogram([1, 2], range(4), density=True)],
        lambda np: np.histogram([2**60, 2**60 + 1], [2**60, 2**60 + 1, 2**60 + 2]),
        lambda np: np.histogram([0, 1, 1], 2, weights=[1j, 2, 3j]),
        lambda np: np.histogram([0, 1, 2] * 50, "sqrt"),
        lambda np: np.histogram(NORMAL, POINTS.size, POINTS[0] * [-1, -9]),
        lambda np: [np.histogram2d(*POINTS.T, bins) for bins in (3, [2, 3], [-1, 0, 1], ([-1, 1], [0, 1, 2]))],
        lambda np: np.histogram2d([], [], 2, [[0, 1], [2, 4]]),
        lambda np: [np.histogramdd(list(POINTS.T), 2), np.histogramdd([1, 2, 2], [[1, 2, 3]], weights=[1, 2, 3])],
        lambda np: [np.bincount([], minlength=2), np.bincount([4], minlength=2)],
    ],
)
def test_edge_cases_match_numpy(call):
    assert_like_numpy(call)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("bincount", lambda f: f([1, -1])),
        ("bincount", lambda f: f(NORMAL)),
        ("bincount", lambda f: f([[1]])),
        ("bincount", lambda f: f([1], [1, 2])),
        ("bincount", lambda f: f([1], np.array([1j]))),
        ("bincount", lambda f: f([1], minlength=-1)),
        ("histogram", lambda f: f([1, NAN])),
        ("histogram", lambda f: f([1], 0)),
        ("histogram", lambda f: f([1], 2.5)),
        ("histogram", lambda f: f([1], [2, 1])),
        ("histogram", lambda f: f([1], [[1, 2]])),
        ("histogram", lambda f: f([1], "best")),
        ("histogram", lambda f: f([1], "auto", weights=[1])),
        ("histogram", lambda f: f([1], range=(2, 1))),
        ("histogram_bin_edges", lambda f: f([1], weights=[1, 2])),
        ("histogram2d", lambda f: f([1], [1, 2])),
        ("histogramdd", lambda f: f(POINTS, [1, 2, 3])),
        ("histogramdd", lambda f: f(POINTS, range=[(0, 1)])),
    ],
)
def test_errors_match_numpy(name, call):
    assert_raises_like_numpy(lambda np: call(getattr(np, name)), match=f"^{name}: ")


@pytest.mark.heavy
def test_sizes_that_depend_on_the_data_compile():
    compiled = wg.jit(lambda x: (wnp.bincount(x), wnp.histogram(x, "sturges", (0, 4))))
    for x in np.array([[0, 1, 1], [7, 9, 2], [0, 3, 1]]):
        assert_same(compiled(x), (np.bincount(x), np.histogram(x, "sturges", (0, 4))))


def test_batched_bincount_needs_a_minlength_that_fits():
    with pytest.raises(TypeError, match="pass a minlength"):
        wg.vmap(wnp.bincount)(np.array([[0, 2]]))
    with pytest.raises(ValueError, match="below minlength"):
        wg.vmap(lambda x: wnp.bincount(x, minlength=2))(np.array([[0, 2]]))
