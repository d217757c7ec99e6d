"""The op table and random programs on XLA, compared with the CPU. Each test compiles its cases as one program."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.op_cases import (
    every_row,
    extreme_values,
    is_differentiable,
    nonlinearity,
    random_arguments,
    rows_where,
)
from tests.support.op_table import COMPLEX
from tests.support.random_programs import random_program

pytestmark = pytest.mark.heavy


def on_xla(f, args):
    device = wg.devices("xla")[0]
    with wg.device(device):
        found = f(wg.tree.map(wg.asarray, args))
    assert all(x.device is device for x in wg.tree.leaves(found))
    return found


def for_each_case(f):
    return lambda cases: [f(*args) for args in cases]


def on_cpu(f, args):
    return f(wg.tree.map(wg.asarray, args))


@every_row
def test_values(row):
    usual = "float32" if "float32" in row.dtypes else row.dtypes[0]
    cases = [random_arguments(row, shapes, usual) for shapes in row.cases]
    cases += [random_arguments(row, row.cases[0], dtype) for dtype in row.dtypes if dtype != usual]
    expected = on_cpu(for_each_case(row.ours), cases)
    assert_same(on_xla(wg.jit(for_each_case(row.ours)), cases), expected, epsilons=row.tolerance)
    assert_same(on_xla(for_each_case(row.ours), cases[:1]), expected[:1], epsilons=row.tolerance)


@rows_where(lambda row: row.pointwise)
def test_extreme_values(row):
    """XLA flushes subnormal numbers to zero, so they and the smallest normal number are left out."""
    usable = lambda x: x[~((x != 0) & (abs(x) <= np.finfo(x.dtype).tiny))] if x.dtype.kind == "f" else x
    cases = [np.meshgrid(*[usable(extreme_values(x))] * len(row.cases[0])) for x in row.dtypes if x not in COMPLEX]
    for found, expected in zip(
        on_xla(wg.jit(for_each_case(row.ours)), cases), on_cpu(for_each_case(row.ours), cases), strict=True
    ):
        if expected.dtype.kind == "f":
            info = np.finfo(expected.dtype)
            np.testing.assert_allclose(found, expected, rtol=16 * info.eps, atol=info.tiny, strict=True)
        else:
            assert_same(found, expected)


@rows_where(is_differentiable)
def test_gradients(row):
    cases = [random_arguments(row, row.cases[0], dtype) for dtype in ("float32", "complex128") if dtype in row.dtypes]
    loss = lambda *xs: nonlinearity(row.ours(*xs).astype(wg.complex128)).sum()
    gradients = for_each_case(wg.grad(loss, tuple(range(len(row.cases[0])))))
    cases = cases or [random_arguments(row, row.cases[0], "float64")]
    assert_same(on_xla(wg.jit(gradients), cases), on_cpu(gradients, cases), tol=1e-3)


@pytest.mark.parametrize("name", ["asin", "acos", "atan", "asinh", "acosh", "atanh", "sqrt", "log", "sinh", "log2"])
def test_complex_functions_on_both_sides_of_their_cuts(name):
    z = np.empty((8, 8), complex)
    z.real, z.imag = np.meshgrid(*[[-30, -2, -0.5, -0.0, 0.0, 1e-9, 0.5, 2]] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(on_xla(getattr(wg, name), z), getattr(np, name)(z), rtol=1e-13, atol=1e-17)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_is_rounded_where_the_program_says(half):
    def f(x):
        y = x.astype(half)
        return [z.astype(wg.float32) for z in (y, y @ y.T, y.sum(0), y.max(1), wg.sort(y), y[[0, 0]], wg.exp(y) + y)]

    x = np.random.default_rng(0).normal(size=(4, 300)).astype("f")
    found, expected = on_xla(wg.jit(f), x), on_cpu(f, x)
    np.testing.assert_array_equal(found[0], expected[0])
    assert_same(found, expected, 2 * wg.finfo(half).eps)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed):
    f, args = random_program(seed)
    both = wg.value_and_grad(lambda xs: sum(wg.sin(y).sum() for y in f(*xs)))
    arrays = [x.numpy() for x in args]
    for found, expected in zip(*map(wg.tree.leaves, (on_xla(wg.jit(both), arrays), both(args))), strict=True):
        assert_close(found, expected, 1e-8)
