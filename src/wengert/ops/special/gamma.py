"""The gamma function, its logarithm, and the derivatives of its logarithm."""

import math
from functools import cache, reduce

import numpy as np

from wengert.core.dtypes import float64
from wengert.core.ir.scalar import Expr, call, equal, polynomial, select
from wengert.ops.pointwise import Elementwise
from wengert.ops.special import coefficients
from wengert.ops.special.expressions import approximate, in_float64, power, special_op

# The Bernoulli numbers B2, B4, ..., B16, for asymptotic series.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
STIRLING_START = 10  # From this argument on, the asymptotic series are accurate to float64 precision.
MAX_POLYGAMMA_ORDER = 150  # The coefficients of much higher orders overflow float64.


def _sin_pi(x: Expr) -> Expr:
    """Return `sin(pi * x)` for `abs(x) <= 0.5`, from its Taylor series."""
    return x * polynomial(x * x, [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)])


def _stirling_series(n: int, z: Expr) -> Expr:
    terms = [(-1) ** n * b * math.factorial(2 * k + n - 2) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    inverse = 1 / z
    return polynomial(inverse * inverse, terms) * power(inverse, n + 1)


def _gammaln(x: Expr) -> Expr:
    """Return `log(abs(gamma(x)))`.

    It uses a polynomial for `abs(x) < 3`, Stirling's series above that, and the reflection formula for negative `x`.
    """
    magnitude = abs(x)
    u = magnitude - call("minimum", call("floor", magnitude), 2)
    recurrence_term = select(magnitude < 1, -call("log", magnitude), select(magnitude < 2, 0, call("log1p", u)))
    small = u * (u - 1) * approximate(coefficients.GAMMALN, 2 * u - 1) + recurrence_term
    # Stirling's series needs an argument of at least 10, so shift by 7 with `gamma(x + 1) = x * gamma(x)`.
    z = select(magnitude < 10, magnitude + 7, magnitude)
    shift_factors = select(magnitude < 10, reduce(Expr.__mul__, [magnitude + k for k in range(7)]), 1)
    series = _stirling_series(0, z)
    large = (z - 0.5) * (call("log", z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - call("log", shift_factors)
    positive = select(magnitude < 3, small, large)
    sine = abs(_sin_pi(x - call("rint", x)))
    reflected = math.log(math.pi) - call("log", sine) - call("log", magnitude) - positive
    return select(x < 0, select(equal(magnitude, math.inf), magnitude, reflected), positive)


def _gamma(x: Expr) -> Expr:
    """Return the gamma function, computed in float64. The factorials that float64 can hold exactly are exact."""
    dtype, x = x.dtype, x.cast(float64)
    magnitude = abs(x)
    u = magnitude - call("floor", magnitude)
    small = call("exp", u * (u - 1) * approximate(coefficients.GAMMALN, 2 * u - 1))  # gamma(1 + u)
    for k in range(1, 23):
        small = small * select(magnitude >= k + 1, u + k, 1)
    # Stirling's formula is split into the factors `root` and `rest`, because the result for a negative `x` can be
    # nonzero where their product overflows. Beyond 200 every result is infinite or 0.
    z = call("minimum", magnitude, 200)
    # `exp` amplifies the rounding error of the logarithm, but not by enough to show in float32.
    root = call("pow", z, 0.5 * z - 0.25) if dtype == float64 else call("exp", (0.5 * z - 0.25) * call("log", z))
    rest = root * call("exp", -z) * call("exp", _stirling_series(0, z)) * math.sqrt(2 * math.pi)
    root, rest = select(magnitude < 24, 1, root), select(magnitude < 24, small, rest)
    positive = select(magnitude < 1, small / x, root * rest)  # Dividing by `x` makes gamma(-0.0) negative.
    nearest = call("rint", x)
    is_even = equal(call("rint", 0.5 * nearest), 0.5 * nearest)
    sine = _sin_pi(select(is_even, x - nearest, nearest - x))
    reflected = math.pi / sine / select(magnitude < 1, small, magnitude * rest) / root
    return select(x < 0, select(equal(x, nearest), math.nan, reflected), positive).cast(dtype)


def _polygamma(n: int, x: Expr) -> Expr:
    """Return the `n`th derivative of the digamma function.

    A recurrence shifts the argument up to where the asymptotic series is accurate. Negative `x` uses the reflection
    formula.
    """

    def term(order: int, inverse: Expr) -> Expr:
        """Return `order! * inverse ** (order + 1)`. The power alone could underflow where the product does not."""
        if not order:
            return inverse
        root = power(inverse, (order + 1) // 2)
        return float(math.factorial(order)) * root * (root if order % 2 else root * inverse)

    start = select(x < 0, 1 - x, x)
    steps = 10 + n
    sign = (-1) ** (n + 1)
    inverse = 1 / (start + steps)
    terms = [b * math.comb(2 * k + n, n) / (2 * k + n) for k, b in enumerate(_BERNOULLI, 1)]
    series = 0.5 + inverse * polynomial(inverse * inverse, terms)
    total = term(n, inverse) * series + (term(n - 1, inverse) if n else call("log", inverse))
    for k in reversed(range(steps)):
        total = total + term(n, 1 / (start + k if k else start))
    # Each derivative of cot is a polynomial in cot, because cot' = -(1 + cot**2).
    cot_derivative = np.polynomial.Polynomial([0, 1])
    for _ in range(n):
        cot_derivative = -np.polynomial.Polynomial([1, 0, 1]) * cot_derivative.deriv()
    angle = x - call("rint", x)
    cot = _sin_pi(0.5 - abs(angle)) / _sin_pi(angle)  # cot(pi * x)
    reflection_term = math.pi ** (n + 1) * polynomial(cot, cot_derivative.coef.real.tolist())
    value = select(x < 0, -total - reflection_term, sign * total)
    if n:
        return select((x <= 0) & equal(x, call("rint", x)), sign * math.inf, value)
    return select((x < 0) & equal(angle, 0), math.nan, value)


@cache
def polygamma(n: int) -> Elementwise:
    """Return the op for the `n`th derivative of the digamma function."""
    name = f"polygamma{n}" if n else "digamma"
    return special_op(name, in_float64(lambda x: _polygamma(n, x)), lambda g, x: g * polygamma(n + 1)(x))


@cache
def stirling_series(n: int) -> Elementwise:
    """Return the op for the `n`th derivative of `gammaln(x) - stirling(x)`, for `x >= STIRLING_START`.

    `stirling(x)` is Stirling's formula, `(x - 0.5) * log(x) - x + log(2 * pi) / 2`.
    """
    name = f"stirling_series_derivative{n}" if n else "stirling_series"
    return special_op(name, lambda x: _stirling_series(n, x), lambda g, x: g * stirling_series(n + 1)(x))


gammaln = special_op("gammaln", in_float64(_gammaln), lambda g, x: g * polygamma(0)(x))
gamma = special_op("gamma", _gamma, lambda g, x, out: g * (out * polygamma(0)(x)))
