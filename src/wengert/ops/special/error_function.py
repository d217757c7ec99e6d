"""The error function and its relatives, among them the distribution function of the normal distribution."""

import math

from wengert.core.dtypes import float64
from wengert.core.ir.scalar import Expr, call, equal, polynomial, select
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.pointwise import Elementwise, where
from wengert.ops.special import coefficients
from wengert.ops.special.expressions import approximate, in_float64, special_op

_TWO_OVER_SQRT_PI = 2 / math.sqrt(math.pi)


def _erfcx(x: Expr) -> Expr:
    """Return `exp(x**2) * erfc(x)` for x >= 0. `coefficients` explains the change of variable, here and below."""
    return 0.5 * approximate(coefficients.ERFCX, 1 - 8 / (x + 4)) / (x + 0.5)


def _erfcx_derivative(x: Expr) -> Expr:
    """Return `2 x erfcx(x) - 2 / sqrt(pi)`. For large `x` the two terms cancel, so an asymptotic series is used."""
    series = [(-0.5) ** k * math.prod(range(1, 2 * k + 2, 2)) / -math.sqrt(math.pi) for k in range(14)]
    inverse_square = 1 / x / x
    return select(x > 12, inverse_square * polynomial(inverse_square, series), 2 * x * _erfcx(x) - _TWO_OVER_SQRT_PI)


def _erf(x: Expr) -> Expr:
    tail = 1 - call("exp", -x * x) * _erfcx(abs(x))
    return select(abs(x) < 1, x * approximate(coefficients.ERF, 2 * x * x - 1), call("copysign", tail, x))


def _erfc(x: Expr) -> Expr:
    magnitude = select(abs(x) > 28, 28, abs(x))  # the tail is 0 from there on, and infinity would give NaN below
    # `exp` amplifies the rounding error of `x * x`. So split off a coarse part of `x`, whose square is exact.
    coarse = call("rint", magnitude * 64) / 64
    tail = call("exp", (coarse - magnitude) * (coarse + magnitude)) * _erfcx(magnitude) * call("exp", -coarse * coarse)
    return select(abs(x) < 0.5, 1 - x * approximate(coefficients.ERF, 2 * x * x - 1), select(x < 0, 2 - tail, tail))


def _erfinv(x: Expr) -> Expr:
    w = -call("log", (1 - x) * (1 + x))
    root = call("sqrt", w)
    tail = approximate(coefficients.ERFINV_TAIL, root - 3)
    if x.dtype == float64:
        tail = select(root > 4, approximate(coefficients.ERFINV_FAR_TAIL, (root - 5.0625) / 1.0625), tail)
    return x * select(w < 4, approximate(coefficients.ERFINV_CENTER, 0.5 * w - 1), select(equal(w, math.inf), w, tail))


def _erf_partial(g: Value, x: Value) -> Value:
    return g * (_TWO_OVER_SQRT_PI * ew.exp(-x * x))


erf = special_op("erf", _erf, lambda g, x: _erf_partial(g, x))
erfc = special_op("erfc", _erfc, lambda g, x: -_erf_partial(g, x))
erfinv = special_op("erfinv", _erfinv, lambda g, out: g * (ew.exp(out * out) / _TWO_OVER_SQRT_PI))
# `exp(x**2) * erfc(x)` and its derivative, for x >= 0
erfcx: Elementwise = special_op("erfcx", _erfcx, lambda g, x: g * erfcx_derivative(x))
erfcx_derivative: Elementwise = special_op(
    "erfcx_derivative", in_float64(_erfcx_derivative), lambda g, x, out: 2 * g * (x * out + erfcx(x))
)


def log_ndtr(x: Value) -> Value:
    """Return the log of the standard normal CDF. For negative `x` it uses `erfcx`, because the CDF underflows."""
    z = ew.multiply(x, math.sqrt(0.5))
    left_tail = ew.subtract(ew.log(ew.multiply(erfcx(ew.negative(z)), 0.5)), ew.square(z))
    return where(x < 0, left_tail, ew.log1p(ew.multiply(erfc(z), -0.5)))
