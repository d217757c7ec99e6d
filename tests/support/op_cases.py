"""Helpers that select rows of the op table and make arguments for them."""

import warnings
import zlib

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import sample_cases
from tests.support.op_table import ROWS

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


def sampled_rows(every):
    """Return a decorator that runs a slow test on every row, but in `make test` only on one row in `every`."""
    return pytest.mark.parametrize("row", sample_cases(ROWS, every), ids=lambda row: row.name)


def rows_where(condition, every=1):
    """Return a decorator that runs a test on the rows that meet `condition`, but in `make test` on one in `every`."""
    return pytest.mark.parametrize("row", sample_cases(filter(condition, ROWS), every), ids=lambda row: row.name)


def random_arguments(row, shapes, dtype, salt=0):
    """Return one array for each shape, with values in the row's domain. Another `salt` gives other values."""
    rng = np.random.default_rng([zlib.crc32(row.name.encode()), salt])
    low, high = row.domain
    if dtype == "bool":
        return [np.asarray(rng.random(shape) < 0.5) for shape in shapes]
    if dtype.startswith("complex"):
        return [np.asarray(rng.uniform(low, high, s) + 1j * rng.uniform(-1, 1, s)).astype(dtype) for s in shapes]
    low = max(low, 0) if dtype.startswith("u") else low
    return [np.asarray(rng.uniform(low, high, shape)).astype(dtype) for shape in shapes]


def reference_result(row, args):
    """Return what the row's reference function computes, with its warnings suppressed."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return row.reference(*args)


def extreme_values(dtype):
    """Return the edge values of a dtype: zeros, the ends of its range, NaN, and thresholds of overflow."""
    if dtype == "bool":
        return np.array([False, True])
    if dtype.startswith("float"):
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 1e-9, 0.5, 1, 1.5, 2, 3, 88, 100, 709, 1e6, info.max, np.inf]
        return np.array([np.nan, *sizes, *[-size for size in map(float, sizes)]], dtype)
    info = np.iinfo(dtype)
    numbers = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 7, info.bits - 1, info.bits, info.max - 1, info.max]
    return np.array([n for n in numbers if n >= info.min], dtype)


def is_differentiable(row):
    if row.needs_torch:  # These rows all return floats, and PyTorch may be missing while pytest collects the tests.
        return True
    if "float64" not in row.dtypes:
        return False
    return reference_result(row, random_arguments(row, row.cases[0], "float64")).dtype.kind in "fc"


def nonlinearity(y):
    """Return a real nonlinear function of `y`. Applied after a linear op, it gives a nonzero second derivative."""
    return wg.sin(y.real) + wg.sin(2 * y.imag)


def inner(xs, ys):
    return sum(float((np.conj(x) * y).sum().real) for x, y in zip(xs, ys, strict=True))


def normal_like(x, rng):
    return rng.standard_normal(x.shape) + (1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else 0)


def check_derivatives(f, args, order, rng):
    """Both modes of `f`, which gives a list, against central differences; then the same for both derivatives."""
    step, tangents = 1e-6, [normal_like(x, rng) for x in args]
    ahead, behind = (f(*[wg.asarray(x + s * t) for x, t in zip(args, tangents, strict=True)]) for s in (step, -step))
    expected_tangents = [((a - b) / (2 * step)).numpy() for a, b in zip(ahead, behind, strict=True)]
    cotangents = [normal_like(tangent, rng) for tangent in expected_tangents]
    forward = lambda *xs: wg.jvp(f, xs, tangents)[1]
    reverse = lambda *xs: list(wg.vjp(f, *xs)[1](cotangents))
    for actual, expected in zip(forward(*args), expected_tangents, strict=True):
        assert_close(actual, expected, 1e-6)
    assert_close(inner(reverse(*args), tangents), inner(cotangents, expected_tangents), 1e-6)
    if order > 1:
        check_derivatives(forward, args, order - 1, rng)
        check_derivatives(reverse, args, order - 1, rng)
