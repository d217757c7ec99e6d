"""The error function and its relatives, among them the distribution function of the normal distribution."""

import math
from functools import cache

from wengert.core.dtypes import float64
from wengert.core.ir.scalar import Expr, call, equal, literal, polynomial, select
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.pointwise import Elementwise, where
from wengert.ops.special import coefficients
from wengert.ops.special.expressions import approximate, in_float64, power, special_op

_TWO_OVER_SQRT_PI = 2 / math.sqrt(math.pi)


def _erfcx_right(x: Expr) -> Expr:
    """Return `exp(x**2) * erfc(x)` for x >= 0. `coefficients.py` gives the variable of each polynomial."""
    return 0.5 * approximate(coefficients.ERFCX, 1 - 8 / (x + 4)) / (x + 0.5)


def _times_gaussian(factor: Expr, scale: float, x: Expr) -> Expr:
    """Return `factor * exp(scale * x**2)`, where `scale` is plus or minus a power of 2."""
    # From 40 on the result is 0 or infinite, and an infinite `x` would give NaN below.
    magnitude = select(abs(x) > 40, 40, abs(x))
    # `exp` amplifies the rounding error of `x * x`. So split off a coarse part of `x`, whose square is exact.
    coarse = call("rint", magnitude * 64) / 64
    rest = (magnitude - coarse) * (magnitude + coarse)
    return call("exp", scale * rest) * factor * call("exp", scale * coarse * coarse)


def _erfcx(x: Expr) -> Expr:
    right = _erfcx_right(abs(x))
    return select(x < 0, _times_gaussian(literal(2, x.dtype), 1, x) - right, right)


def _erfcx_derivative(n: int, x: Expr) -> Expr:
    """Return the `n`th derivative of `erfcx`. The recurrence loses digits for large `x`, so a series takes over."""
    previous = _erfcx(x)
    current = 2 * x * previous - _TWO_OVER_SQRT_PI
    for k in range(1, n):
        previous, current = current, 2 * x * current + 2 * k * previous
    series = [
        (-1) ** n * (-0.5) ** k * math.prod(range(1, 2 * k, 2)) * math.perm(2 * k + n, n) / math.sqrt(math.pi)
        for k in range(32)
    ]
    inverse = 1 / x
    return select(x > 7, power(inverse, n + 1) * polynomial(inverse * inverse, series), current)


def _erf(x: Expr) -> Expr:
    tail = 1 - call("exp", -x * x) * _erfcx_right(abs(x))
    return select(abs(x) < 1, x * approximate(coefficients.ERF, 2 * x * x - 1), call("copysign", tail, x))


def _erfc(x: Expr) -> Expr:
    tail = _times_gaussian(_erfcx_right(abs(x)), -1, x)
    return select(abs(x) < 0.5, 1 - x * approximate(coefficients.ERF, 2 * x * x - 1), select(x < 0, 2 - tail, tail))


def _ndtr(x: Expr) -> Expr:
    """Return `erfc(-x / sqrt(2)) / 2`, without the rounding error that the quotient would cause in the left tail."""
    z = x * math.sqrt(0.5)
    tail = _times_gaussian(0.5 * _erfcx_right(abs(z)), -0.5, x)
    center = 0.5 + 0.5 * z * approximate(coefficients.ERF, x * x - 1)
    return select(abs(z) < 0.5, center, select(x < 0, tail, 1 - tail))


def _erfinv_ratio(w: Expr) -> Expr:
    """Return `erfinv(x) / x` from `w = -log(1 - x**2)`, for any `x` that the dtype can tell apart from 1."""
    root = call("sqrt", w)
    tail = approximate(coefficients.ERFINV_TAIL, root - 3)
    if w.dtype == float64:
        tail = select(root > 4, approximate(coefficients.ERFINV_FAR_TAIL, (root - 5.0625) / 1.0625), tail)
    return select(w < 4, approximate(coefficients.ERFINV_CENTER, 0.5 * w - 1), select(equal(w, math.inf), w, tail))


def _erfinv(x: Expr) -> Expr:
    return x * _erfinv_ratio(-call("log", (1 - x) * (1 + x)))


def _ndtri(p: Expr) -> Expr:
    """Return `sqrt(2) * erfinv(2 * p - 1)`, without rounding a small `p` away."""
    w = -call("log", 4 * p * (1 - p))
    start, middle, radius = (36, 2.5625, 0.8125) if p.dtype == float64 else (16, 1.875, 0.5)
    extreme = call("sqrt", w) * approximate(coefficients.ERFINV_EXTREME_TAIL, (0.5 * call("log", w) - middle) / radius)
    return math.sqrt(2) * (2 * p - 1) * select((w > start) & (w < math.inf), extreme, _erfinv_ratio(w))


@cache
def _erfcx_derivative_op(n: int) -> Elementwise:
    expression = in_float64(lambda x: _erfcx_derivative(n, x))
    return special_op(f"erfcx_derivative{n}", expression, lambda g, x: g * _erfcx_derivative_op(n + 1)(x))


def _erf_partial(g: Value, x: Value) -> Value:
    return g * (_TWO_OVER_SQRT_PI * ew.exp(-x * x))


erf = special_op("erf", _erf, lambda g, x: _erf_partial(g, x))
erfc = special_op("erfc", _erfc, lambda g, x: -_erf_partial(g, x))
erfinv = special_op("erfinv", _erfinv, lambda g, out: g * (ew.exp(out * out) / _TWO_OVER_SQRT_PI))
erfcx = special_op("erfcx", _erfcx, lambda g, x: g * _erfcx_derivative_op(1)(x))
ndtr = special_op("ndtr", _ndtr, lambda g, x: g * (ew.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)))
ndtri = special_op("ndtri", _ndtri, lambda g, out: g * (ew.exp(0.5 * out * out) * math.sqrt(2 * math.pi)))


def log_ndtr(x: Value) -> Value:
    """Return the log of the standard normal CDF. For negative `x` it uses `erfcx`, because the CDF underflows."""
    z = ew.multiply(x, math.sqrt(0.5))
    left_tail = ew.subtract(ew.log(ew.multiply(erfcx(ew.negative(z)), 0.5)), ew.square(z))
    return where(x < 0, left_tail, ew.log1p(ew.multiply(erfc(z), -0.5)))
