"""The op table on a GPU, beside the CPU."""

import numpy as np
import pytest
from support import gpu, same
from test_ops import bent, draw, every_row, extremes, is_differentiable, rows

import wengert as wg

pytestmark = pytest.mark.thorough

SOME_DTYPES = ("float32", "int64", "int8", "uint32", "bool")


def dtypes_of(row):
    return [dtype for dtype in SOME_DTYPES if dtype in row.dtypes] or row.dtypes[:1]


def check(f, args, **tolerance):
    device, expected = gpu(), f(*map(wg.asarray, args))
    with wg.device(device):
        found = f(*map(wg.asarray, args))
    assert all(x.device is device for x in wg.tree.leaves(found))
    same(found, expected, **tolerance)


@every_row
def test_values(row):
    for dtype in dtypes_of(row):
        for shapes in row.cases if dtype == "float32" else row.cases[:1]:
            check(row.ours, draw(row, shapes, dtype), epsilons=row.tolerance)


@rows(lambda row: row.pointwise)
def test_extreme_values(row):
    for dtype in dtypes_of(row):
        if dtype != "complex64":
            check(row.ours, np.meshgrid(*[extremes(dtype)] * len(row.cases[0])), epsilons=row.tolerance)


@rows(lambda row: "float32" in row.dtypes and is_differentiable(row))
def test_gradients(row):
    args = draw(row, row.cases[0], "float32")
    loss = lambda *xs: bent(row.ours(*xs).astype(wg.complex64)).sum()
    check(wg.jit(wg.grad(loss, tuple(range(len(args))))), args, tol=1e-3)
