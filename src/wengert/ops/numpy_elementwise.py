"""The elementwise ops that only `wengert.numpy` has, because composing them from others would be slow or inexact."""

from __future__ import annotations

import math

import numpy as np

from wengert.core.dtypes import DType, float_info, int32, uint8
from wengert.core.ir.scalar import Expr, call, equal, literal, select
from wengert.ops import elementwise as ew
from wengert.ops.pointwise import FLOATS, INTEGERS, REALS, Elementwise


def _is_finite_and_nonzero(x: Expr) -> Expr:
    return (abs(x) > 0) & (abs(x) < math.inf)


def _integer_dtype(kind: str, x: Expr) -> DType:
    """Return the signed or unsigned integer dtype that has as many bits as `x`."""
    return np.dtype(f"{kind}{x.dtype.itemsize}")


def _cbrt_expression(x: Expr) -> Expr:
    """Refine `x ** (1 / 3)` with one Newton step, since 1/3 is rounded. The root of a perfect cube is then exact."""
    root = call("copysign", call("pow", abs(x), 1 / 3), x)
    return select(_is_finite_and_nonzero(x), root - (root - x / (root * root)) / 3, x)


cbrt = Elementwise("cbrt", np.cbrt, lambda g, out: g / (3 * out * out), input_kinds=FLOATS, expression=_cbrt_expression)


def _fmod_expression(x: Expr, y: Expr) -> Expr:
    if x.dtype.kind == "f":
        return call("fmod", x, y)
    # The processor traps on a divisor of 0, and may on -1. For both, NumPy gives what a divisor of 1 gives.
    return call("fmod", x, select(equal(y, 0) | equal(y, -1) if x.dtype.kind == "i" else equal(y, 0), 1, y))


fmod = Elementwise(
    "fmod",
    np.fmod,
    lambda g: g,
    lambda g, x, y, out: -g * ew.round((x - out) / y),
    input_kinds=REALS,
    expression=_fmod_expression,
)

# Exponents


def _ldexp_expression(x: Expr, y: Expr) -> Expr:
    """Multiply by `2**y` in three factors, because `2**y` may overflow or underflow even if `x * 2**y` does not.

    The most extreme factor comes last, so that a subnormal result is rounded only once.
    """
    limits = float_info(x.dtype)
    remaining = y.cast(int32)
    factors = []
    for _ in range(3):
        exponent = call("minimum", call("maximum", remaining, limits.minexp), limits.maxexp - 1)
        biased = (exponent + (limits.maxexp - 1)).cast(_integer_dtype("i", x))
        factors.append((biased << limits.nmant).bitcast(x.dtype))
        remaining = remaining - exponent
    return x * factors[2] * factors[1] * factors[0]


# `x * 2**y`. Operands have one dtype, so the exponent `y` is a float. It must be a whole number that fits in int32.
ldexp: Elementwise = Elementwise(
    "ldexp",
    lambda x, y: np.ldexp(x, y.astype(int32)),
    lambda g, y: ldexp(g, y),
    None,
    input_kinds=FLOATS,
    expression=_ldexp_expression,
)


def _binary_exponent_expression(x: Expr) -> Expr:
    limits = float_info(x.dtype)
    is_subnormal = abs(x) < float(limits.smallest_normal)
    bits = abs(select(is_subnormal, x * 2.0**64, x)).bitcast(_integer_dtype("i", x))
    exponent = (bits >> limits.nmant).cast(int32) + limits.minexp
    return select(_is_finite_and_nonzero(x), select(is_subnormal, exponent - 64, exponent), 0)


# The `n` for which `abs(x) / 2**n` lies in [0.5, 1), or 0 if there is none.
binary_exponent = Elementwise(
    "binary_exponent",
    lambda x: np.frexp(x)[1],
    input_kinds=FLOATS,
    result_dtype=int32,
    expression=_binary_exponent_expression,
)

# Integers


def _bitwise_count_expression(x: Expr) -> Expr:
    """Add up neighboring groups of 1, 2, 4 and more bits, all groups at once."""
    counts, bits = abs(x).cast(_integer_dtype("u", x)), 8 * x.dtype.itemsize
    for width in (2**n for n in range(bits.bit_length() - 1)):
        even_groups = literal((2**bits - 1) // (2**width + 1), counts.dtype)
        counts = (counts & even_groups) + (counts >> width & even_groups)
    return counts.cast(uint8)


bitwise_count = Elementwise(
    "bitwise_count", np.bitwise_count, input_kinds=INTEGERS, result_dtype=uint8, expression=_bitwise_count_expression
)
