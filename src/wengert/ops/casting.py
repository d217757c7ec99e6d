"""Conversions between dtypes as scalar expressions, which give the same result on every backend."""

import numpy as np

from wengert.core.dtypes import (
    DType,
    compute_dtype,
    float16,
    float32,
    float64,
    int32,
    int64,
    is_half,
    real_of,
    uint32,
    uint64,
)
from wengert.core.ir.scalar import Expr, call, literal, select


def converted(x: Expr, target: DType) -> Expr:
    if x.dtype.kind == "c" and target.kind not in "bc":
        x = x.cast(real_of(x.dtype))
    if compute_dtype(x.dtype).kind == "f" and target.kind in "iu":
        return _saturated(x.cast(compute_dtype(x.dtype)), target)
    if is_half(target) and x.dtype.kind in "iu" and x.dtype.itemsize >= 4 and target != float16:
        x = _as_odd_float64(x)  # float16 needs none of this, since it overflows before float32 rounds an integer
    if is_half(target) and x.dtype == float64:
        x = _as_odd_float32(x)
    return x.cast(target)


def _saturated(x: Expr, target: DType) -> Expr:
    """The nearest integer that fits, toward zero, and 0 for NaN."""
    least, most = np.iinfo(target).min, np.iinfo(target).max
    within = x.cast(int32 if target.itemsize < 4 or target == int32 else int64).cast(target)
    if target == uint64:
        within = select(x >= 2.0**63, (x - 2.0**63).cast(int64).cast(uint64) ^ 2**63, within)
    below = select(x < 0, literal(least, target), 0) if least else 0
    # Both bounds are exact as floats, which `most` itself need not be.
    return select(x >= float(most + 1), most, select(x > float(least), within, below))


# Backends reach half precision through float32, and so would round twice. If each earlier step rounds to the neighbour
# whose last bit is 1, it never makes a tie, and the last step gives the correctly rounded result (Boldo and Melquiond).


def _as_odd_float32(x: Expr) -> Expr:
    nearest = x.cast(float32)
    bits, back = nearest.bitcast(uint32), nearest.cast(float64)
    toward_zero = select(abs(back) > abs(x), bits - 1, bits)
    return select(call("not_equal", back, x), toward_zero | 1, bits).bitcast(float32)


def _as_odd_float64(x: Expr) -> Expr:
    if x.dtype.itemsize < 8:
        return x.cast(float64)
    odd = (x | (x & 0x7FF) + 0x7FF) >> 11 << 11
    return select(abs(x.cast(float64)) < 2.0**53, x, odd).cast(float64)
