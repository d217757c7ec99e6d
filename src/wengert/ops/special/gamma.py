"""The gamma function, its logarithm, and the derivatives of its logarithm."""

import math
from functools import cache, reduce

import numpy as np

from wengert.core.ir.scalar import Expr, call, equal, literal, polynomial, select
from wengert.ops.pointwise import Elementwise
from wengert.ops.special import coefficients
from wengert.ops.special.expressions import approximate, in_float64, special_op

# The Bernoulli numbers B2, B4, ..., B16, for asymptotic series.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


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
    small = u * (u - 1) * approximate(coefficients.GAMMALN, 2 * u - 1) + recurrence_term
    # Stirling's series needs an argument of at least 10, so shift by 7 with `gamma(x + 1) = x * gamma(x)`.
    z = select(magnitude < 10, magnitude + 7, magnitude)
    shift_factors = select(magnitude < 10, reduce(Expr.__mul__, [magnitude + k for k in range(7)]), 1)
    series = polynomial(1 / z / z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]) / z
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
    terms = [b * math.factorial(2 * k + n - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)]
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
    return special_op(name, in_float64(lambda x: _polygamma(n, x)), lambda g, x: g * polygamma(n + 1)(x))


gammaln = special_op("gammaln", in_float64(_gammaln), lambda g, x: g * polygamma(0)(x))
