"""Special functions. Each is one scalar expression, which serves NumPy and compiled code alike."""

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

_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4 and so on


def _special(name: str, expression: Callable[..., Expr], *partials: Callable[..., Value]) -> Elementwise:
    return Elementwise(name, None, *partials, takes=FLOATS, expression=expression)


def _fit(table: Mapping[int, Sequence[float]], x: Expr) -> Expr:
    return polynomial(x, table[x.dtype.itemsize])


def _in_float64(expression: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: expression(x.cast(float64)).cast(x.dtype)


# The error function and its kin


def _erfcx(x: Expr) -> Expr:
    return 0.5 * _fit(coefficients.ERFCX, 1 - 8 / (x + 4)) / (x + 0.5)


def _erfcx_slope(x: Expr) -> Expr:
    """Far out, `2 x erfcx(x)` and `2 / sqrt(pi)` cancel, and the asymptotic series takes over."""
    series = [(-0.5) ** k * math.prod(range(1, 2 * k + 2, 2)) / -math.sqrt(math.pi) for k in range(14)]
    inverse = 1 / x / x
    return select(x > 12, inverse * polynomial(inverse, series), 2 * x * _erfcx(x) - _TWO_BY_ROOT_PI)


def _erf(x: Expr) -> Expr:
    tail = 1 - call("exp", -x * x) * _erfcx(abs(x))
    return select(abs(x) < 1, x * _fit(coefficients.ERF, 2 * x * x - 1), call("copysign", tail, x))


def _erfc(x: Expr) -> Expr:
    size = select(abs(x) > 28, 28, abs(x))
    high = call("rint", size * 64) / 64  # its square is exact, where that of x would lose digits in the exponent
    tail = call("exp", (high - size) * (high + size)) * _erfcx(size) * call("exp", -high * high)
    return select(abs(x) < 0.5, 1 - x * _fit(coefficients.ERF, 2 * x * x - 1), select(x < 0, 2 - tail, tail))


def _erfinv(x: Expr) -> Expr:
    w = -call("log", (1 - x) * (1 + x))
    root = call("sqrt", w)
    tail = _fit(coefficients.ERFINV_TAIL, root - 3)
    if x.dtype == float64:
        tail = select(root > 4, _fit(coefficients.ERFINV_FAR_TAIL, (root - 5.0625) / 1.0625), tail)
    return x * select(w < 4, _fit(coefficients.ERFINV_CENTRE, 0.5 * w - 1), select(equal(w, math.inf), w, tail))


def _bell(g: Value, x: Value) -> Value:
    return g * (_TWO_BY_ROOT_PI * ew.exp(-x * x))


erf = _special("erf", _erf, lambda g, x: _bell(g, x))
erfc = _special("erfc", _erfc, lambda g, x: -_bell(g, x))
erfinv = _special("erfinv", _erfinv, lambda g, out: g * (ew.exp(out * out) / _TWO_BY_ROOT_PI))
# `exp(x**2) * erfc(x)` and its derivative, for x that is not negative
erfcx: Elementwise = _special("erfcx", _erfcx, lambda g, x: g * erfcx_slope(x))
erfcx_slope: Elementwise = _special(
    "erfcx_slope", _in_float64(_erfcx_slope), lambda g, x, out: 2 * g * (x * out + erfcx(x))
)


def log_ndtr(x: Value) -> Value:
    z = ew.multiply(x, math.sqrt(0.5))
    left = ew.subtract(ew.log(ew.multiply(erfcx(ew.negative(z)), 0.5)), ew.square(z))
    return where(x < 0, left, ew.log1p(ew.multiply(erfc(z), -0.5)))


# The gamma function's logarithm and its derivatives


def _sin_pi(x: Expr) -> Expr:
    """Of up to a half."""
    return x * polynomial(x * x, [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)])


def _gammaln(x: Expr) -> Expr:
    size = abs(x)
    u = size - call("minimum", call("floor", size), 2)
    step = select(size < 1, -call("log", size), select(size < 2, 0, call("log1p", u)))
    small = u * (u - 1) * _fit(coefficients.GAMMALN, 2 * u - 1) + step
    z = select(size < 10, size + 7, size)  # far enough out for Stirling's series
    skipped = select(size < 10, reduce(Expr.__mul__, [size + k for k in range(7)]), 1)
    series = polynomial(1 / z / z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    large = (z - 0.5) * (call("log", z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - call("log", skipped)
    positive = select(size < 3, small, large)
    sine = abs(_sin_pi(x - call("rint", x)))
    reflected = math.log(math.pi) - call("log", sine) - call("log", size) - positive
    return select(x < 0, select(equal(size, math.inf), size, reflected), positive)


def _polygamma(n: int, x: Expr) -> Expr:
    def power(base: Expr, exponent: int) -> Expr:
        return reduce(Expr.__mul__, [base] * exponent, literal(1, base.dtype))

    start, steps, sign = select(x < 0, 1 - x, x), 10 + n, (-1) ** (n + 1)
    inverse = 1 / (start + steps)
    terms = [b * math.factorial(2 * k + n - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    series = math.factorial(n) / 2 + inverse * polynomial(inverse * inverse, terms)
    total = power(inverse, n + 1) * series + (math.factorial(n - 1) * power(inverse, n) if n else call("log", inverse))
    for k in reversed(range(steps)):
        total = total + math.factorial(n) * power(1 / (start + k if k else start), n + 1)
    cotangent = np.polynomial.Polynomial([0, 1])  # its derivatives are polynomials in itself
    for _ in range(n):
        cotangent = -np.polynomial.Polynomial([1, 0, 1]) * cotangent.deriv()
    angle = x - call("rint", x)
    wave = math.pi ** (n + 1) * polynomial(_sin_pi(0.5 - abs(angle)) / _sin_pi(angle), cotangent.coef.real.tolist())
    reflected = select(equal(angle, 0), math.inf if n % 2 else math.nan, -total - wave)
    return select(x < 0, reflected, sign * total)


@cache
def polygamma(n: int) -> Elementwise:
    """The derivative of order n of the digamma function."""
    name = f"polygamma{n}" if n else "digamma"
    return _special(name, _in_float64(lambda x: _polygamma(n, x)), lambda g, x: g * polygamma(n + 1)(x))


gammaln = _special("gammaln", _in_float64(_gammaln), lambda g, x: g * polygamma(0)(x))

# Logarithms of probabilities


def _logit(x: Expr) -> Expr:
    near_half = call("log1p", (2 * x - 1) / (1 - x))
    return select(x < 0.3, call("log", x / (1 - x)), near_half)


logit = _special("logit", _logit, lambda g, x: g / (x * (1 - x)))
xlogy = _special(
    "xlogy",
    lambda x, y: select(equal(x, 0) & ~scalar.isnan(y), 0, x * call("log", y)),
    lambda g, y: g * ew.log(y),
    lambda g, x, y: g * (x / where(ew.equal(x, 0) & ew.equal(y, 0), 1, y)),
)
