"""Comparisons within a tolerance."""

from __future__ import annotations

from wengert.arrays import elementwise as ew, reductions
from wengert.core.dtypes import accumulation_dtype, compute_dtype, float64, is_inexact
from wengert.core.shapes import broadcast_shapes
from wengert.tensors.operands import ArrayLike, is_weak, result_dtype, to_value
from wengert.tensors.tensor import Tensor, wrap


def isclose(
    a: ArrayLike, b: ArrayLike, /, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether `abs(a - b) <= atol + rtol * abs(b)` for each element. An infinity is close only to itself.

    Args:
        a: The values to check. All four arrays broadcast. Integers and Python numbers are compared in float64.
        b: The reference values, which scale `rtol`.
        rtol: The relative tolerance.
        atol: The absolute tolerance, which dominates where `b` is near 0.
        equal_nan: Whether NaN is close to NaN.

    >>> wg.isclose(wg.tensor([1.0, 2.0, wg.nan]), wg.tensor([1.000001, 2.1, wg.nan]))
    Tensor([ True, False, False], dtype=bool)
    """
    return _isclose("isclose", a, b, rtol, atol, equal_nan)


def allclose(
    a: ArrayLike, b: ArrayLike, /, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether `isclose` holds for all elements. The result is a tensor, so that it can be traced.

    >>> bool(wg.allclose(wg.sqrt(wg.tensor([2.0, 3.0])) ** 2, [2, 3]))
    True
    """
    return reductions.all(_isclose("allclose", a, b, rtol, atol, equal_nan))


def _isclose(caller: str, a: ArrayLike, b: ArrayLike, rtol: ArrayLike, atol: ArrayLike, equal_nan: bool) -> Tensor:
    dtype = result_dtype(caller, (a, b))
    if not is_inexact(dtype):
        dtype = float64  # A difference of integers could overflow, and float32 cannot tell large ones apart.
    elif is_weak(a) and is_weak(b):
        dtype = accumulation_dtype(dtype)
    x, y = (wrap(to_value(operand, caller, dtype)).astype(compute_dtype(dtype), copy=False) for operand in (a, b))
    broadcast_shapes(caller, x.shape, y.shape)
    tolerance = ew.add(atol, ew.multiply(rtol, ew.abs(y)))
    is_close = (ew.less_equal(ew.abs(x - y), tolerance) & ew.isfinite(y)) | (x == y)
    return is_close | (ew.isnan(x) & ew.isnan(y)) if equal_nan else is_close
