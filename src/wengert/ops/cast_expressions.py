"""Casts between dtypes, written as scalar expressions so that every backend gives the same result."""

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


def cast_expression(x: Expr, target: DType) -> Expr:
    """Return the expression that casts `x` to `target`.

    A cast from complex to real takes the real part, a cast from float to integer saturates, and a cast to half
    precision is correctly rounded.
    """
    if x.dtype.kind == "c" and target.kind not in "bc":
        x = x.cast(real_of(x.dtype))
    if compute_dtype(x.dtype).kind == "f" and target.kind in "iu":
        return _saturating_cast(x.cast(compute_dtype(x.dtype)), target)
    if is_half(target) and x.dtype.kind in "iu" and x.dtype.itemsize >= 4 and target != float16:
        # float16 can skip this step: it overflows on any integer that float32 would have to round.
        x = _round_to_odd_float64(x)
    if is_half(target) and x.dtype == float64:
        x = _round_to_odd_float32(x)
    return x.cast(target)


def _saturating_cast(x: Expr, target: DType) -> Expr:
    """Cast the float `x` to an integer dtype: truncate, clamp to the dtype's range, and map NaN to 0."""
    lowest, highest = np.iinfo(target).min, np.iinfo(target).max
    in_range = x.cast(int32 if target.itemsize < 4 or target == int32 else int64).cast(target)
    if target == uint64:
        in_range = select(x >= 2.0**63, (x - 2.0**63).cast(int64).cast(uint64) ^ 2**63, in_range)
    underflow = select(x < 0, literal(lowest, target), 0) if lowest else 0
    # Compare with `highest + 1`, a power of two, because `highest` itself may not be representable as a float.
    return select(x >= float(highest + 1), highest, select(x > float(lowest), in_range, underflow))


# Backends cast to half precision by way of float32, and rounding twice can give the wrong neighbor. So the earlier
# steps "round to odd": an inexact result gets a last bit of 1. That never creates a tie, so the last step gives the
# correctly rounded result (Boldo and Melquiond).


def _round_to_odd_float32(x: Expr) -> Expr:
    nearest = x.cast(float32)
    bits = nearest.bitcast(uint32)
    round_trip = nearest.cast(float64)
    toward_zero = select(abs(round_trip) > abs(x), bits - 1, bits)
    return select(call("not_equal", round_trip, x), toward_zero | 1, bits).bitcast(float32)


def _round_to_odd_float64(x: Expr) -> Expr:
    if x.dtype.itemsize < 8:
        return x.cast(float64)
    # Drop the low 11 bits, so that 53 remain, and set the last remaining bit if any dropped bit was set.
    odd = (x | (x & 0x7FF) + 0x7FF) >> 11 << 11
    return select(abs(x.cast(float64)) < 2.0**53, x, odd).cast(float64)
