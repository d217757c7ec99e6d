"""The op table on a GPU, beside the CPU."""

import numpy as np
import pytest
from op_table import ROWS
from support import gpu, same
from test_ops import bent, draw, extremes, is_differentiable, rows

import wengert as wg

IN_FLOAT64 = ("gammaln", "digamma")  # which need functions that WebGPU refuses in that dtype
SOME_DTYPES = ("float32", "int64", "int8", "uint32", "bool")


def runs(row):
    return row.name.split()[0] not in IN_FLOAT64


def dtypes_of(row):
    return [dtype for dtype in SOME_DTYPES if dtype in row.dtypes] or row.dtypes[:1]


def check(f, args, **tolerance):
    device, expected = gpu(), f(*map(wg.asarray, args))
    with wg.device(device):
        found = f(*map(wg.asarray, args))
    assert all(x.device is device for x in wg.tree.leaves(found))
    same(found, expected, **tolerance)


@rows(runs)
def test_values(row):
    for dtype in dtypes_of(row):
        for shapes in row.cases if dtype == "float32" else row.cases[:1]:
            check(row.ours, draw(row, shapes, dtype), epsilons=row.tolerance)


@rows(lambda row: runs(row) and row.pointwise)
def test_extreme_values(row):
    for dtype in dtypes_of(row):
        if dtype != "complex64":
            check(row.ours, np.meshgrid(*[extremes(dtype)] * len(row.cases[0])), epsilons=row.tolerance)


@rows(lambda row: runs(row) and "float32" in row.dtypes and is_differentiable(row))
def test_gradients(row):
    args = draw(row, row.cases[0], "float32")
    loss = lambda *xs: bent(row.ours(*xs).astype(wg.complex64)).sum()
    check(wg.jit(wg.grad(loss, tuple(range(len(args))))), args, tol=1e-3)


@pytest.mark.parametrize("row", [row for row in ROWS if not runs(row)], ids=lambda row: row.name)
def test_the_others_are_refused_by_name(row):
    with pytest.raises(TypeError, match=r"no \w+ in float64"):
        row.ours(wg.ones(3, device=gpu()))
