"""Rows for the reductions that skip NaN, and for quantiles, covariances and histograms."""

import numpy

from tests.support.numpy_rows import NUMERIC, USUAL, NumPyRow
from tests.support.numpy_rows.reductions import CUBE, MASK, WITH_COMPLEX, rows

FLOATS = ("float64", "float32")
WIDE = ("float64", "int64")  # Before NumPy 2.4, several percentiles of float32 data were float32.
METHODS = (
    *("inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf", "hazen", "weibull"),
    *("linear", "median_unbiased", "normal_unbiased", "lower", "higher", "midpoint", "nearest"),
)
ESTIMATORS = ("auto", "doane", "fd", "rice", "scott", "sqrt", "stone", "sturges")
FRACTIONS = [0, 0.1, 0.375, 0.5, 0.625, 0.9, 1]
IS_NAN = numpy.array([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0]], bool)
WEIGHTED = {"method": "inverted_cdf", "weights": [[0, 1, 2, 5]] * 3}
EDGES = [-2, -0.5, 0, 2.5]


def with_nans(x):
    return x + numpy.where(IS_NAN, numpy.nan, 0).astype(x.dtype) if x.dtype.kind in "fc" else x


def nan_rows(names, label="", dtypes=WITH_COMPLEX, **options):
    for name in names.split():
        call = lambda np, x, name=name: getattr(np, name)(with_nans(x), **options)
        yield NumPyRow(f"{name} {label}".strip(), call, [[(3, 4)]], dtypes)


def weighted_cov(np, x, y, w):
    return np.cov(x, y, rowvar=False, fweights=[1, 2, 0, 3], aweights=w)


ROWS = [
    *nan_rows("nansum nanprod nanmax nanmin nanargmax nanargmin nanmean nanvar nanstd nanmedian", axis=1),
    *nan_rows("nancumsum nancumprod"),
    *nan_rows("nansum nanmax", "where", USUAL, axis=1, keepdims=True, initial=1, where=MASK),
    *nan_rows("nanmean", "where", where=MASK),
    *nan_rows("nanstd", "where", where=MASK, ddof=1),
    *rows("median average", "", [[(2, 3)], [(5,)], [()]], WITH_COMPLEX),
    *rows("median average", "axes", axis=(2, 0), keepdims=True),
    *rows("quantile", "", [[(2, 3)], [()]], NUMERIC, q=0.3),
    *rows("percentile", "axes", CUBE, WIDE, q=[[10, 50]], axis=(0, 2), keepdims=True),
    *[row for m in METHODS for row in rows("quantile", m, [[(2, 4)], [(1, 1)]], WIDE, q=FRACTIONS, axis=1, method=m)],
    *nan_rows("nanquantile", "", WIDE, q=FRACTIONS, axis=1, method="hazen"),
    *nan_rows("nanpercentile", "", NUMERIC, q=30, axis=0),
    *nan_rows("quantile nanquantile", "weights", NUMERIC, q=FRACTIONS, axis=1, **WEIGHTED),
    NumPyRow("quantile traced q", lambda np, x, q: np.quantile(x, q), [[(5,), (2,)]], ("float64",), (0, 1)),
    NumPyRow(
        "average weights", lambda np, x, w: np.average(x, (2, 0), w, True), [[(2, 3, 4), (4, 2)]], NUMERIC, (1, 3)
    ),
    *rows("cov corrcoef", "", [[(3, 5)], [(5,)]], WITH_COMPLEX),
    *rows("cov corrcoef", "dtype", [[(5, 3)]], ("float32", "int8"), rowvar=False, dtype="float32"),
    NumPyRow("cov weights", weighted_cov, [[(4, 2), (4,), (4,)]], NUMERIC, (1, 4)),
    NumPyRow("corrcoef pair", lambda np, x, y: np.corrcoef(x, y), [[(5,), (5,)]], FLOATS),
    NumPyRow("bincount", lambda np, x: np.bincount(x), [[(9,)], [(0,)]], ("int64", "uint8", "bool"), (0, 5), 1, False),
    NumPyRow("bincount minlength", lambda np, x: np.bincount(x, minlength=6), [[(9,)]], ("int64",), (0, 5)),
    NumPyRow("bincount weights", lambda np, w: np.bincount([3, 0, 3], w), [[(3,)]]),
    *rows("histogram histogram_bin_edges", "", [[(3, 5)], [()], [(0,)]]),
    *rows("histogram", "density", [[(15,)]], bins=3, range=(-2, 1), density=True),
    NumPyRow(
        "histogram weights",
        lambda np, x, w: np.histogram(x, EDGES, weights=w),
        [[(9,), (9,)]],
        NUMERIC,
    ),
    NumPyRow("histogram estimator", lambda np, x: np.histogram(x, "fd"), [[(9,)]], has_fixed_size=False),
    NumPyRow("histogram2d", lambda np, x, y, w: np.histogram2d(x, y, [2, EDGES], weights=w), [[(6,)] * 3], NUMERIC),
    *rows("histogramdd", "", [[(7, 3)], [(7,)]], NUMERIC, bins=2),
    *rows("histogramdd", "density", [[(7, 2)]], WIDE, bins=(2, 3), range=[None, (-3, 3)], density=True),
]
