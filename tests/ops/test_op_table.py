"""Every check on every row of the op table."""

import gc
import inspect
import itertools

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import heavy_case
from tests.support.op_cases import (
    check_derivatives,
    extreme_values,
    is_differentiable,
    nonlinearity,
    random_arguments,
    reference_result,
    rows_where,
    sampled_rows,
)
from tests.support.op_table import COMPLEX, NOT_OPS, ROWS
from wengert.core.op import Op
from wengert.core.values import ELEMENTWISE
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine


def noncontiguous(x):
    """The same values as a tensor whose memory is neither contiguous nor in order."""
    if not x.ndim:
        return wg.asarray(x)
    return wg.asarray(np.repeat(x.T[::-1], 2, axis=-1))[::-1, ..., ::2].T if x.ndim > 1 else wg.asarray(x[::-1])[::-1]


@pytest.mark.parametrize("row", [heavy_case(row) if row.needs_torch else row for row in ROWS], ids=lambda row: row.name)
def test_values_match_numpy(row):
    for dtype, shapes in itertools.product(row.dtypes, row.cases):
        args = random_arguments(row, shapes, dtype)
        for convert in (wg.asarray, noncontiguous):
            assert_same(row.ours(*map(convert, args)), reference_result(row, args), epsilons=row.tolerance)


@sampled_rows(every=31)
def test_jit_matches_eager(row):
    for dtype in row.dtypes:
        cases = [random_arguments(row, shapes, dtype) for shapes in row.cases]
        compiled = wg.jit(lambda cases: [row.ours(*args) for args in cases])
        eager = [row.ours(*map(wg.asarray, args)) for args in cases]
        assert_same(compiled(cases), eager, epsilons=row.tolerance)
        assert_same(compiled(wg.tree.map(noncontiguous, cases)), eager, epsilons=row.tolerance)


@rows_where(lambda row: row.pointwise, every=4)
@pytest.mark.heavy
def test_extreme_values_match_numpy(row):
    for dtype in set(row.dtypes) - set(COMPLEX):
        args = np.meshgrid(*[extreme_values(dtype)] * len(row.cases[0]))
        expected = reference_result(row, args)
        for actual in (row.ours(*args).numpy(), wg.jit(row.ours)(*args).numpy()):
            assert actual.dtype == expected.dtype
            if actual.dtype.kind != "f":
                np.testing.assert_array_equal(actual, expected)
                continue
            info = np.finfo(dtype)
            np.testing.assert_allclose(actual, expected, rtol=4 * info.eps, atol=2 * info.smallest_subnormal)
            if row.name not in ("maximum", "minimum", "relu"):  # NumPy's own zeros differ by processor there
                zeros = expected == 0
                np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@rows_where(lambda row: "float32" in row.dtypes and row.name.split()[0] not in ("nextafter", "astype"))
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.heavy
def test_half_precision_is_computed_in_float32_and_rounded(row, half):
    args = [wg.asarray(x, half) for x in random_arguments(row, row.cases[0], "float32")]
    expected = row.ours(*[x.astype(wg.float32) for x in args])
    for actual in (row.ours(*args), wg.jit(row.ours)(*args)):
        assert actual.dtype == (half if expected.dtype == wg.float32 else expected.dtype)
        assert_close(actual.astype(wg.complex128), expected.astype(wg.complex128), 8 * wg.finfo(half).eps)
    if expected.dtype == wg.float32:
        grads = wg.jit(wg.grad(lambda xs: row.ours(*xs).sum()))(args)
        assert [g.dtype for g in grads] == [x.dtype for x in args]


def wide_dtypes(row):
    return [dtype for dtype in ("float64", "complex128") if dtype in row.dtypes]


@rows_where(is_differentiable)
def test_derivatives_match_finite_differences(row):
    for dtype in wide_dtypes(row):
        check_derivatives(
            lambda *xs: [nonlinearity(row.ours(*xs))],
            random_arguments(row, row.cases[0], dtype),
            2,
            np.random.default_rng(0),
        )


@rows_where(is_differentiable)
@pytest.mark.heavy
def test_compiled_derivatives_match_eager(row):
    def derivatives(f, args):
        y, pullback = wg.vjp(f, *args)
        return pullback(y * y / (1 + abs(y) ** 2)), wg.jvp(f, args, args)[1]

    for shapes, dtype in zip(row.cases[:3], itertools.cycle(wide_dtypes(row))):
        args = random_arguments(row, shapes, dtype)
        eager = derivatives(row.ours, args)
        assert [g.shape for g in eager[0]] == shapes
        assert_same(wg.jit(lambda args: derivatives(row.ours, args))(args), eager, 1e-11)
    assert_same(derivatives(wg.jit(row.ours), args), eager, 1e-11)


@sampled_rows(every=7)
def test_vmap_matches_a_loop(row):
    dtype = "float64" if "float64" in row.dtypes else row.dtypes[0]
    functions = [row.ours]
    if is_differentiable(row):
        functions.append(wg.grad(lambda *xs: nonlinearity(row.ours(*xs)).sum(), tuple(range(len(row.cases[0])))))
    for f, shapes in itertools.product(functions, row.cases[:3]):
        examples = [random_arguments(row, shapes, dtype, salt) for salt in range(3)]
        for axes in itertools.product((0, -1, None), repeat=len(shapes)):
            if set(axes) == {None}:
                continue
            columns = [
                [c[0]] * 3 if axis is None else c for c, axis in zip(zip(*examples, strict=True), axes, strict=True)
            ]
            looped = [f(*map(wg.asarray, args)) for args in zip(*columns, strict=True)]
            batches = [
                wg.asarray(c[0]) if axis is None else np.stack(c, axis) for c, axis in zip(columns, axes, strict=True)
            ]
            assert_same(wg.vmap(f, axes)(*batches), wg.tree.map(lambda *ys: np.stack(ys), *looped), 1e-11)


def test_every_public_function_has_a_row():
    public = [
        (name, getattr(module, name))
        for module in (wg, wg.nn, wg.linalg, wg.fft, wg.special)
        for name in module.__all__
    ]
    functions = {name for name, value in public if inspect.isfunction(value)}
    assert functions - NOT_OPS - {row.name.split()[0] for row in ROWS} == set()


@pytest.mark.heavy
def test_every_primitive_is_reached_by_a_row():
    def leaves(cls):
        return [cls] * ("evaluate" in dir(cls) and not cls.__subclasses__()) + [
            leaf for subclass in cls.__subclasses__() for leaf in leaves(subclass)
        ]

    reached = set()
    for row in ROWS:
        functions = [
            row.ours,
            *[wg.grad(lambda *xs, row=row: nonlinearity(row.ours(*xs)).sum())] * is_differentiable(row),
        ]
        for f in functions:
            for dtype in wide_dtypes(row) or row.dtypes[:1]:
                reached |= {
                    line.op.name for line in wg.make_program(f)(*random_arguments(row, row.cases[0], dtype)).equations
                }
    gc.collect()  # `dataclass(slots=True)` replaces a class, and the original stays a subclass until it is collected.
    classes = [cls for cls in leaves(Op) + leaves(Routine) if not issubclass(cls, Elementwise)]
    # The op for a higher derivative of a special function exists only once some test has asked for it.
    declared = {name for name in ELEMENTWISE if "polygamma" not in name and "_derivative" not in name}
    declared |= {cls.__name__.lower() for cls in classes}
    assert declared - NOT_OPS - reached == set()
