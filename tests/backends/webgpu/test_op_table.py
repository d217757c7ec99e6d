"""The op table on WebGPU, compared with the CPU."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.devices import webgpu_device
from tests.support.op_cases import (
    extreme_values,
    is_differentiable,
    nonlinearity,
    random_arguments,
    rows_where,
)

pytestmark = pytest.mark.heavy

SOME_DTYPES = ("float32", "int64", "int8", "uint32", "bool")


def dtypes_of(row):
    return [dtype for dtype in SOME_DTYPES if dtype in row.dtypes] or row.dtypes[:1]


def compiles_in_time(row):
    """The incomplete functions use so much emulated float64 that a software adapter takes minutes to compile them."""
    return row.name.split()[0] not in ("gammainc", "gammaincc", "betainc")


def check(f, args, **tolerance):
    device, expected = webgpu_device(), f(*map(wg.asarray, args))
    with wg.device(device):
        found = f(*map(wg.asarray, args))
    assert all(x.device is device for x in wg.tree.leaves(found))
    assert_same(found, expected, **tolerance)


@rows_where(compiles_in_time)
def test_values(row):
    for dtype in dtypes_of(row):
        for shapes in row.cases if dtype == "float32" else row.cases[:1]:
            check(row.ours, random_arguments(row, shapes, dtype), epsilons=row.tolerance)


@rows_where(lambda row: row.pointwise)
def test_extreme_values(row):
    for dtype in dtypes_of(row):
        if dtype != "complex64":
            check(row.ours, np.meshgrid(*[extreme_values(dtype)] * len(row.cases[0])), epsilons=row.tolerance)


@rows_where(lambda row: "float32" in row.dtypes and is_differentiable(row) and compiles_in_time(row))
def test_gradients(row):
    args = random_arguments(row, row.cases[0], "float32")
    loss = lambda *xs: nonlinearity(row.ours(*xs).astype(wg.complex64)).sum()
    check(wg.jit(wg.grad(loss, tuple(range(len(args))))), args, tol=1e-3)
