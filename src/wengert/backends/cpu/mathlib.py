"""Elementary functions as branch-free polynomials, which vectorize where calls to C's math library would not.

Each function reduces its argument to a small interval, and evaluates a truncated Taylor series there. The expressions
may contain three opcodes that only `loop_body` knows:

- `library_fallback(condition, *args, approximation)` is `approximation`, except in the rare SIMD lanes where the
  condition holds. Those lanes call the C function that the node's `detail` names, on `args`.
- `branch(condition, a, b)` is `where`. Scalar code branches and computes only one side.
- `fast_path(condition, cheap, general)` is `general`, which equals `cheap` where the condition holds. Scalar code
  branches and computes only one side, and vector code ignores `cheap`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from wengert.core.dtypes import DType, int32
from wengert.core.ir.scalar import Expr, call, equal, literal, polynomial, select

LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747229615390820314")


class FloatLayout:
    """The bit layout of float32 or float64, and the operations that depend on it."""

    def __init__(self, dtype: DType) -> None:
        info = np.finfo(dtype)
        self.dtype = dtype
        self.signed_dtype = np.dtype(f"int{info.bits}")
        self.unsigned_dtype = np.dtype(f"uint{info.bits}")
        self.mantissa_bits = info.nmant
        self.bias = info.maxexp - 1
        self.is_float32 = info.bits == 32

    def split_constant(self, number: Fraction, count: int) -> list[float]:
        """Return `count` floats of decreasing magnitude, whose exact sum approximates `number`."""
        parts: list[float] = []
        for _ in range(count):
            remainder = number - sum(map(Fraction, parts))
            parts.append(float(np.array(float(remainder), self.dtype)))
        return parts

    def round_product(self, x: Expr, scale: float, offset: int = 0) -> tuple[Expr, Expr]:
        """Return `n = round(x * scale)` as a float, and an integer that has `n + offset` in its low bits."""
        # Floats as large as this constant are 1 apart, so adding it rounds and leaves the result in the mantissa.
        magic = literal(1.5 * 2**self.mantissa_bits + offset, self.dtype)
        shifted = call("fma", x, scale, magic)
        return shifted - magic, shifted.bitcast(self.unsigned_dtype)

    def subtract_multiple(self, x: Expr, n: Expr, unit: Fraction, parts: int) -> Expr:
        """Return `x - n * unit`, with `unit` split into `parts` floats for accuracy (Cody-Waite range reduction)."""
        for part in self.split_constant(unit, parts):
            x = call("fma", n, -part, x)
        return x

    def power_of_two(self, biased_exponent: Expr) -> Expr:
        """Return `2**n`, given an integer that has `n + bias` in its low bits."""
        return (biased_exponent << self.mantissa_bits).bitcast(self.dtype)


_polynomial = partial(polynomial, fused=True)


def _at_most(x: Expr, bound: float) -> Expr:
    return select(x > bound, bound, x)  # A NaN passes through, as in `_at_least`.


def _at_least(x: Expr, bound: float) -> Expr:
    return select(x < bound, bound, x)


def _split_exp(x: Expr, layout: FloatLayout, offset: int) -> tuple[Expr, Expr]:
    """Find the integer `n` and the small `q` with `exp(x) = 2**n * (1 + q)`, and return `n + offset` and `q`."""
    n, offset_n = layout.round_product(x, 1 / math.log(2), offset)
    r = layout.subtract_multiple(x, n, LN2, parts=2)
    coefficients = [1 / math.factorial(k) for k in range(2, 8 if layout.is_float32 else 14)]
    return offset_n, call("fma", r * r, _polynomial(r, coefficients), r)


def exp(x: Expr) -> Expr:
    layout = FloatLayout(x.dtype)
    underflow, overflow = (-104, 89) if layout.is_float32 else (-746, 710)
    exponent, q = _split_exp(_at_least(_at_most(x, overflow), underflow), layout, 2 * layout.bias)
    # `2**n` is applied as two factors, so that the result can overflow to infinity or be subnormal.
    half_exponent = exponent >> 1
    scale = layout.power_of_two(half_exponent)
    return call("fma", q, scale, scale) * layout.power_of_two(exponent - half_exponent)


def expm1(x: Expr) -> Expr:
    layout = FloatLayout(x.dtype)
    overflow = 89 if layout.is_float32 else 710
    # Below -40, the result rounds to -1.
    exponent, q = _split_exp(_at_least(_at_most(x, overflow), -40), layout, layout.bias - 1)
    half_scale = layout.power_of_two(exponent)  # `2**n` itself may overflow although the result is finite.
    return select(abs(x) < 1e-20, x, 2 * call("fma", half_scale, q, half_scale - 0.5))


def tanh(x: Expr) -> Expr:
    layout = FloatLayout(x.dtype)
    exponent, q = _split_exp(_at_most(2 * abs(x), 40), layout, layout.bias)  # Beyond 40, the result rounds to 1.
    scale = layout.power_of_two(exponent)
    expm1_of_2x = call("fma", scale, q, scale - 1)
    return call("copysign", expm1_of_2x / (expm1_of_2x + 2), x)


def log(x: Expr) -> Expr:
    layout = FloatLayout(x.dtype)
    # Write `x` as `2**n * (1 + f)`, with `1 + f` between sqrt(1/2) and sqrt(2).
    is_subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = select(is_subnormal, x * 2.0**64, x).bitcast(layout.signed_dtype)
    exponent = (bits - literal(math.sqrt(0.5), x.dtype).bitcast(layout.signed_dtype)) >> layout.mantissa_bits
    f = (bits - (exponent << layout.mantissa_bits)).bitcast(x.dtype) - 1
    n = exponent.cast(int32).cast(x.dtype) - select(is_subnormal, literal(64, x.dtype), 0)
    # log(1 + f) = 2 * atanh(s) = 2 * s + s * tail, where 2 * s = f - s * f.
    s = f / (2 + f)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if layout.is_float32 else 10)])
    ln2_high, ln2_low = layout.split_constant(LN2, 2)
    result = call("fma", n, ln2_high, f + call("fma", s, tail - f, n * ln2_low))
    special_result = select(x > 0, x, select(equal(x, 0), literal(-math.inf, x.dtype), math.nan))
    return select((x > 0) & (x < math.inf), result, special_result)


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    # The first-order correction for the rounding error of `1 + x`.
    correction = select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return select(equal(rounded, 1), x, log(rounded) + correction)


def _sin_or_cos_series(r: Expr, name: str) -> Expr:
    """Return the sine or the cosine of `r`, for `abs(r) <= pi / 4`."""
    square = r * r
    terms = range(1, 6 if FloatLayout(r.dtype).is_float32 else 10)
    if name == "cos":
        return call("fma", square, _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in terms]), 1)
    return call("fma", r * square, _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms[:-1]]), r)


def _sin_or_cos(x: Expr, name: str) -> Expr:
    layout = FloatLayout(x.dtype)
    n, quadrant = layout.round_product(x, 2 / math.pi)
    r = layout.subtract_multiple(x, n, HALF_PI, parts=3)
    if name == "cos":
        quadrant = quadrant + 1  # cos(x) = sin(x + pi / 2)
    is_even_quadrant = equal(quadrant & 1, 0)
    series = Expr("branch", (is_even_quadrant, _sin_or_cos_series(r, "sin"), _sin_or_cos_series(r, "cos")), x.dtype)
    result = select(equal(quadrant & 2, 0), series, -series)
    if name == "sin":
        result = select(equal(x, 0), x, result)  # Keep the sign of a zero.
    is_too_large_to_reduce = abs(x) > (1e5 if layout.is_float32 else 1e9)
    result = Expr("library_fallback", (is_too_large_to_reduce, x, result), x.dtype, name)
    needs_no_reduction = (abs(x) > 0) & (abs(x) < 0.785)  # The bound is just below pi / 4.
    return Expr("fast_path", (needs_no_reduction, _sin_or_cos_series(x, name), result), x.dtype)


POLYNOMIALS: dict[str, Callable[[Expr], Expr]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "sin": lambda x: _sin_or_cos(x, "sin"),
    "cos": lambda x: _sin_or_cos(x, "cos"),
}
