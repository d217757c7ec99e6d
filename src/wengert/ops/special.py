"""Special functions. Each is one scalar expression, which is both evaluated with NumPy and compiled."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce

import numpy as np

from wengert.core.dtypes import float64
from wengert.core.ir import scalar
from wengert.core.ir.scalar import Expr, call, equal, literal, polynomial, select
from wengert.core.values import Value
from wengert.ops import coefficients, elementwise as ew
from wengert.ops.pointwise import FLOATS, Elementwise, where

_TWO_OVER_SQRT_PI = 2 / math.sqrt(math.pi)
# The Bernoulli numbers B2, B4, ..., B16, for asymptotic series.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _special_op(name: str, expression: Callable[..., Expr], *partials: Callable[..., Value]) -> Elementwise:
    return Elementwise(name, None, *partials, input_kinds=FLOATS, expression=expression)


def _approximate(table: Mapping[int, Sequence[float]], x: Expr) -> Expr:
    """Evaluate at `x` the polynomial that a table of `coefficients` has for the dtype of `x`."""
    return polynomial(x, table[x.dtype.itemsize])


def _in_float64(expression: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: expression(x.cast(float64)).cast(x.dtype)


# The error function and related functions


def _erfcx(x: Expr) -> Expr:
    """Return `exp(x**2) * erfc(x)` for x >= 0. `coefficients` explains the change of variable, here and below."""
    return 0.5 * _approximate(coefficients.ERFCX, 1 - 8 / (x + 4)) / (x + 0.5)


def _erfcx_derivative(x: Expr) -> Expr:
    """Return `2 x erfcx(x) - 2 / sqrt(pi)`. For large `x` the two terms cancel, so an asymptotic series is used."""
    series = [(-0.5) ** k * math.prod(range(1, 2 * k + 2, 2)) / -math.sqrt(math.pi) for k in range(14)]
    inverse_square = 1 / x / x
    return select(x > 12, inverse_square * polynomial(inverse_square, series), 2 * x * _erfcx(x) - _TWO_OVER_SQRT_PI)


def _erf(x: Expr) -> Expr:
    tail = 1 - call("exp", -x * x) * _erfcx(abs(x))
    return select(abs(x) < 1, x * _approximate(coefficients.ERF, 2 * x * x - 1), call("copysign", tail, x))


def _erfc(x: Expr) -> Expr:
    magnitude = select(abs(x) > 28, 28, abs(x))  # the tail is 0 from there on, and infinity would give NaN below
    # `exp` amplifies the rounding error of `x * x`. So split off a coarse part of `x`, whose square is exact.
    coarse = call("rint", magnitude * 64) / 64
    tail = call("exp", (coarse - magnitude) * (coarse + magnitude)) * _erfcx(magnitude) * call("exp", -coarse * coarse)
    return select(abs(x) < 0.5, 1 - x * _approximate(coefficients.ERF, 2 * x * x - 1), select(x < 0, 2 - tail, tail))


def _erfinv(x: Expr) -> Expr:
    w = -call("log", (1 - x) * (1 + x))
    root = call("sqrt", w)
    tail = _approximate(coefficients.ERFINV_TAIL, root - 3)
    if x.dtype == float64:
        tail = select(root > 4, _approximate(coefficients.ERFINV_FAR_TAIL, (root - 5.0625) / 1.0625), tail)
    return x * select(w < 4, _approximate(coefficients.ERFINV_CENTER, 0.5 * w - 1), select(equal(w, math.inf), w, tail))


def _erf_partial(g: Value, x: Value) -> Value:
    return g * (_TWO_OVER_SQRT_PI * ew.exp(-x * x))


erf = _special_op("erf", _erf, lambda g, x: _erf_partial(g, x))
erfc = _special_op("erfc", _erfc, lambda g, x: -_erf_partial(g, x))
erfinv = _special_op("erfinv", _erfinv, lambda g, out: g * (ew.exp(out * out) / _TWO_OVER_SQRT_PI))
# `exp(x**2) * erfc(x)` and its derivative, for x >= 0
erfcx: Elementwise = _special_op("erfcx", _erfcx, lambda g, x: g * erfcx_derivative(x))
erfcx_derivative: Elementwise = _special_op(
    "erfcx_derivative", _in_float64(_erfcx_derivative), lambda g, x, out: 2 * g * (x * out + erfcx(x))
)


def log_ndtr(x: Value) -> Value:
    """Return the log of the standard normal CDF. For negative `x` it uses `erfcx`, because the CDF underflows."""
    z = ew.multiply(x, math.sqrt(0.5))
    left_tail = ew.subtract(ew.log(ew.multiply(erfcx(ew.negative(z)), 0.5)), ew.square(z))
    return where(x < 0, left_tail, ew.log1p(ew.multiply(erfc(z), -0.5)))


# The gamma function's logarithm and its derivatives


def _sin_pi(x: Expr) -> Expr:
    """Return `sin(pi * x)` for `abs(x) <= 0.5`, from its Taylor series."""
    return x * polynomial(x * x, [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)])


def _gammaln(x: Expr) -> Expr:
    """Return `log(abs(gamma(x)))`.

    It uses a polynomial for `abs(x) < 3`, Stirling's series above that, and the reflection formula for negative `x`.
    """
    magnitude = abs(x)
    u = magnitude - call("minimum", call("floor", magnitude), 2)
    recurrence_term = select(magnitude < 1, -call("log", magnitude), select(magnitude < 2, 0, call("log1p", u)))
    small = u * (u - 1) * _approximate(coefficients.GAMMALN, 2 * u - 1) + recurrence_term
    # Stirling's series needs an argument of at least 10, so shift by 7 with `gamma(x + 1) = x * gamma(x)`.
    z = select(magnitude < 10, magnitude + 7, magnitude)
    shift_factors = select(magnitude < 10, reduce(Expr.__mul__, [magnitude + k for k in range(7)]), 1)
    series = polynomial(1 / z / z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    large = (z - 0.5) * (call("log", z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - call("log", shift_factors)
    positive = select(magnitude < 3, small, large)
    sine = abs(_sin_pi(x - call("rint", x)))
    reflected = math.log(math.pi) - call("log", sine) - call("log", magnitude) - positive
    return select(x < 0, select(equal(magnitude, math.inf), magnitude, reflected), positive)


def _polygamma(n: int, x: Expr) -> Expr:
    """Return the `n`th derivative of the digamma function.

    A recurrence shifts the argument up to where the asymptotic series is accurate. Negative `x` uses the reflection
    formula.
    """

    def power(base: Expr, exponent: int) -> Expr:
        return reduce(Expr.__mul__, [base] * exponent, literal(1, base.dtype))

    start = select(x < 0, 1 - x, x)
    steps = 10 + n
    sign = (-1) ** (n + 1)
    inverse = 1 / (start + steps)
    terms = [b * math.factorial(2 * k + n - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    series = math.factorial(n) / 2 + inverse * polynomial(inverse * inverse, terms)
    total = power(inverse, n + 1) * series + (math.factorial(n - 1) * power(inverse, n) if n else call("log", inverse))
    for k in reversed(range(steps)):
        total = total + math.factorial(n) * power(1 / (start + k if k else start), n + 1)
    # Each derivative of cot is a polynomial in cot, because cot' = -(1 + cot**2).
    cot_derivative = np.polynomial.Polynomial([0, 1])
    for _ in range(n):
        cot_derivative = -np.polynomial.Polynomial([1, 0, 1]) * cot_derivative.deriv()
    angle = x - call("rint", x)
    cot = _sin_pi(0.5 - abs(angle)) / _sin_pi(angle)  # cot(pi * x)
    reflection_term = math.pi ** (n + 1) * polynomial(cot, cot_derivative.coef.real.tolist())
    reflected = select(equal(angle, 0), math.inf if n % 2 else math.nan, -total - reflection_term)
    return select(x < 0, reflected, sign * total)


@cache
def polygamma(n: int) -> Elementwise:
    """Return the op for the `n`th derivative of the digamma function."""
    name = f"polygamma{n}" if n else "digamma"
    return _special_op(name, _in_float64(lambda x: _polygamma(n, x)), lambda g, x: g * polygamma(n + 1)(x))


gammaln = _special_op("gammaln", _in_float64(_gammaln), lambda g, x: g * polygamma(0)(x))

# Logarithms of probabilities


def _logit(x: Expr) -> Expr:
    """Return `log(x / (1 - x))`. Near 0.5 the ratio is close to 1, so `log1p` keeps more digits."""
    near_half = call("log1p", (2 * x - 1) / (1 - x))
    return select(x < 0.3, call("log", x / (1 - x)), near_half)


logit = _special_op("logit", _logit, lambda g, x: g / (x * (1 - x)))
xlogy = _special_op(
    "xlogy",
    lambda x, y: select(equal(x, 0) & ~scalar.isnan(y), 0, x * call("log", y)),
    lambda g, y: g * ew.log(y),
    lambda g, x, y: g * (x / where(ew.equal(x, 0) & ew.equal(y, 0), 1, y)),
)
