"""Every check on every row of the op table of `wengert.numpy`. NumPy itself is the oracle."""

import inspect
import itertools
import warnings

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.heavy import sample_cases
from tests.support.numpy_rows import all_rows, names_without_rows
from tests.support.op_cases import check_derivatives, nonlinearity, random_arguments
from wengert.numpy.arguments import as_array
from wengert.tensors.numpy_tensor import NumPyTensor

ROWS = all_rows()


def rows_where(condition, every=1):
    """Run a test on the rows for which `condition` holds, but in `make test` only on one in `every`."""
    return pytest.mark.parametrize("row", sample_cases(list(filter(condition, ROWS)), every), ids=lambda row: row.name)


def tensors(arrays):
    return [as_array(x, "test") for x in arrays]


def expected_result(row, args):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return row.call(np, *[x.copy() for x in args])


def is_differentiable(row):
    if not (row.is_smooth and row.cases[0] and "float64" in row.dtypes):
        return False
    result = expected_result(row, random_arguments(row, row.cases[0], "float64"))
    return any(np.asarray(x).dtype.kind in "fc" for x in wg.tree.leaves(result))


def float_results(row, *args):
    return [x for x in wg.tree.leaves(row.call(wnp, *tensors(args))) if x.dtype.kind in "fc"]


@rows_where(lambda row: True)
def test_values_and_dtypes_match_numpy(row):
    for dtype, shapes in itertools.product(row.dtypes, row.cases):
        args = random_arguments(row, shapes, dtype)
        result = row.call(wnp, *tensors(args))
        assert_same(result, expected_result(row, args), epsilons=row.tolerance)
        assert all(isinstance(x, NumPyTensor) for x in wg.tree.leaves(result) if isinstance(x, wg.Tensor))


@rows_where(lambda row: row.has_fixed_size, every=25)
def test_jit_matches_numpy(row):
    args = random_arguments(row, row.cases[0], row.dtypes[0])
    compiled = wg.jit(lambda *xs: row.call(wnp, *xs))
    assert_same(compiled(*tensors(args)), expected_result(row, args), epsilons=row.tolerance)
    other_args = random_arguments(row, row.cases[0], row.dtypes[0], salt=1)
    assert_same(compiled(*tensors(other_args)), expected_result(row, other_args), epsilons=row.tolerance)


@rows_where(is_differentiable, every=15)
def test_derivatives_match_finite_differences(row):
    for dtype in {"float64", "complex128"} & set(row.dtypes):
        args = random_arguments(row, row.cases[0], dtype)
        check_derivatives(
            lambda *xs: list(map(nonlinearity, float_results(row, *xs))), args, 2, np.random.default_rng(0)
        )


@rows_where(lambda row: row.has_fixed_size and row.cases[0], every=15)
def test_vmap_matches_a_loop(row):
    examples = [random_arguments(row, row.cases[0], row.dtypes[0], salt) for salt in range(3)]
    looped = [wg.tree.leaves(expected_result(row, args)) for args in examples]
    batches = tensors(map(np.stack, zip(*examples, strict=True)))
    mapped = wg.vmap(lambda *xs: tensors(wg.tree.leaves(row.call(wnp, *xs))))(*batches)
    assert_same(mapped, list(map(np.stack, zip(*looped, strict=True))), epsilons=row.tolerance)


def test_every_function_has_a_row():
    modules = {"": wnp, "linalg.": wnp.linalg, "fft.": wnp.fft}
    public = {prefix + name: getattr(module, name) for prefix, module in modules.items() for name in module.__all__}
    functions = {name for name, x in public.items() if inspect.isfunction(x) or isinstance(x, wnp.ufunc)}
    ours = {name for name in functions if public[name].__module__.startswith("wengert")}
    assert len(ours) > 50
    assert ours - names_without_rows() - {row.name.split()[0] for row in ROWS} == set()
