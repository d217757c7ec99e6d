"""`wengert.numpy` under `jit(dynamic=True)`, where the sizes in shapes are symbols. NumPy itself is the oracle.

Warnings are errors in the tests, so a function that makes `jit` give up on symbolic sizes fails here.
"""

import re
import warnings

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.heavy import sample_cases
from tests.support.numpy_rows import all_rows
from tests.support.op_cases import random_arguments

# These sets name a row, or the function or the ufunc's method of several rows. Such a row runs at its first size only.
PINNING = {
    # These loop over an axis in Python. The axis of a polynomial is its degree, and that of a set of rows their width.
    *("fromiter", "ndenumerate", "unstack", "lexsort", "histogramdd", "unique axis", "frompyfunc", "vectorize branch"),
    *("apply_along_axis loop", "pad (1, 2) mirror_ends scale", "poly", "polyval", "polydiv", "polyder", "polyint"),
    # These combine pairs of elements in logarithmically many steps.
    *("fmax reduce", "logaddexp reduce", "logical_xor reduce", "bitwise_and reduce", "fmax accumulate"),
    *("maximum accumulate", "logaddexp accumulate", "logical_xor accumulate", "bitwise_and accumulate"),
    # These compute positions with NumPy, or equate two products of sizes.
    *("reduceat", "tril_indices_from", "triu_indices_from", "delete slice(1, None, 2) 1", "histogram estimator"),
    *("roots", "vdot", "cross plane", "reshape"),
}
BRANCHING = {  # The larger arguments change the outcome of a comparison, such as whether an axis is cropped or padded.
    *("fft.rfft", "fft.ihfft", "fft.rfftn", "fft.fftn repeated", "unpackbits with a count", "array_split"),
    *("trim_zeros", "pad (7, 2) reflect reflect_type"),
}
UNSPECIFIED = {"partition"}  # For a longer axis, NumPy returns another of the valid orders.


def numpy_result(call, args):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return call(np, *[x.copy() for x in args])


def count_traces(call, argument_lists, epsilons=100):
    """Check a dynamic `jit` of `call(wnp, *args)` against NumPy for each of the arguments, and count its traces."""
    compiled = wg.jit(lambda *args: call(wnp, *args), dynamic=True)
    for args in argument_lists:
        assert_same(compiled(*map(wnp.asarray, args)), numpy_result(call, args), epsilons=epsilons)
    return len(re.findall(r"^  trace \d+", compiled.explain(), re.MULTILINE))


def larger_arguments(row):
    """Return arguments with larger sizes than the row's first case, or None if the row's constants fit no others."""
    sizes = {size for shape in row.cases[0] for size in shape if size > 1}
    for growing in [sizes, *[{size} for size in sorted(sizes)]]:
        shapes = [tuple(size + 2 * (size in growing) for size in shape) for shape in row.cases[0]]
        args = random_arguments(row, shapes, row.dtypes[0])
        try:
            numpy_result(row.call, args)
        except (ValueError, IndexError, TypeError, RuntimeError):
            continue
        return args
    return None


def is_repetitive(row):
    """Return whether many other rows treat their sizes with the same code."""
    return isinstance(getattr(wnp, row.name, None), wnp.ufunc) or bool(re.search(r"reduceat$|^quantile ", row.name))


def rows_with_sizes():
    """Return the rows that have an axis to make symbolic, but only a sample of the repetitive ones."""
    rows = [row for row in all_rows() if any(size > 1 for shape in row.cases[0] for size in shape)]
    return [row for row in rows if not is_repetitive(row)] + list(filter(is_repetitive, rows))[::10]


@pytest.mark.parametrize("row", sample_cases(rows_with_sizes(), 50), ids=lambda row: row.name)
def test_one_trace_of_each_row_serves_two_sizes(row):
    first = random_arguments(row, row.cases[0], row.dtypes[0])
    is_listed = (PINNING | BRANCHING | UNSPECIFIED) & {row.name, *row.name.split()[:2]}
    second = None if is_listed else larger_arguments(row)
    assert count_traces(row.call, [first] if second is None else [first, second], row.tolerance) == 1


# Each function gets a float64 vector `x`, its values as float32 in `f` and as int8 in `i`, and its size `n`.
SIZE_ARGUMENTS = {
    "creation": lambda np, x, f, i, n: [
        *(np.zeros(n), np.full(n, n), np.full(n, n / 2), np.full_like(f, n), np.eye(n, k=1), np.tri(n)),
        *(np.array(x.shape), np.array([n, 0.5]), np.float32(n), np.prod(x.shape), np.hanning(n), np.fft.fftfreq(n)),
    ],
    "ranges": lambda np, x, f, i, n: [
        *(np.arange(n), np.arange(n, 0, -2), np.arange(n, dtype="float32"), np.arange(0, 1, 1 / n)),
        *(np.linspace(0, 1, n), np.linspace(-5, n, 3 * n + 1, dtype=int), np.geomspace(1, 8, n)),
    ],
    "promotion": lambda np, x, f, i, n: [
        *(x / n, f / n, i / n, i * n, i + n / 2, f * (n / 2), (x > 0) * n, i < 100 * n, np.sqrt(n), f / np.sqrt(n)),
        *(np.minimum(i, n), np.where(x > 0, n, i), np.clip(i, -100 * n, 100 * n), np.append(f, n)),
    ],
    "grids": lambda np, x, f, i, n: [np.mgrid[:n, :2], *np.ogrid[:n, 1:n], np.indices((n, 2)), np.r_[:n, x, n]],
    "arranging": lambda np, x, f, i, n: [
        *(np.roll(x, n // 2), np.repeat(x, n), np.tile(x, n), np.pad(x, (0, n)), np.pad(x, (1, n), "edge")),
        *(*np.split(x, [n // 2]), np.insert(x, -1, n), np.insert(x, n, 1), np.delete(x, n - 1)),
    ],
    "functions": lambda np, x, f, i, n: [
        np.piecewise(x, [x > 0], [lambda t: t * n, 0]),
        np.apply_along_axis(lambda row: row.sum() / n, 0, np.outer(x, x)),
    ],
    "counts": lambda np, x, f, i, n: [np.bincount(abs(i) * n), np.arange((x > 0).sum())],
}


def vectors(*sizes):
    return [[np.random.default_rng(size).uniform(-3, 3, size)] for size in sizes]


@pytest.mark.parametrize("name", sample_cases(list(SIZE_ARGUMENTS), 2))
def test_a_size_acts_as_a_python_int(name):
    def call(np, x):
        return SIZE_ARGUMENTS[name](np, x, x.astype("float32"), x.astype("int8"), x.shape[0])

    assert count_traces(call, vectors(5, 9, 14)) == 1


def test_a_function_that_needs_a_real_int_gets_one():
    def call(np, x):
        n = x.shape[0]
        return [np.random.default_rng(0).permutation(n), np.arange(-3, n, 0.5, int), np.arange(60 * n, dtype="uint8")]

    count_traces(call, vectors(3, 5))


def test_a_reshape_is_a_view_at_exactly_the_sizes_at_which_it_is_in_numpy():
    def call(np, x):
        x = x.copy()
        x[:, :4].reshape(-1)[...] = 0
        x[:, ::2].reshape(-1)[...] = 1
        return x

    count_traces(call, [[np.full((3, columns), 7.0)] for columns in (5, 4, 3, 6)])


@pytest.mark.parametrize(
    "call",
    sample_cases(
        [
            lambda x, k: wnp.delete(x, k),
            lambda x, k: wnp.partition(x, k),
            lambda x, k: wnp.put(x.copy(), k, 0),
            lambda x, k: wnp.put_along_axis(x.copy(), k[None], 0, 0),
            lambda x, k: wnp.unravel_index(k, x.shape),
            lambda x, k: wnp.searchsorted(x, 0, sorter=wnp.full(x.shape, k)),
            lambda x, k: wnp.compress(wnp.arange(9) == k, x),
        ],
        7,
    ),
)
def test_an_error_shows_the_sizes_of_the_call(call):
    compiled = wg.jit(call, dynamic=True)
    compiled(wnp.ones(4), wnp.array(1))
    with pytest.raises((IndexError, ValueError)) as expected:
        call(wnp.ones(6), wnp.array(7))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        compiled(wnp.ones(6), wnp.array(7))
