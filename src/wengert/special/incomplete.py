"""The regularized incomplete gamma and beta functions, by a quadrature with a fixed number of nodes.

Series and continued fractions need ever more terms as the parameters grow. The quadrature costs the same everywhere,
has no loop, and can be differentiated with respect to the parameters.

As a function of `log(t)` for the gamma distribution, and of `logit(t)` for the beta distribution, the density is
log-concave. We integrate it from `x` away from its mode, with nodes that are scaled to the distance over which it
decays. That gives the mass of one tail, and the other tail has the rest. If `a < 1`, the left tail decays too slowly
for the quadrature. Its leading power `t ** (a - 1)` is then integrated exactly, and only the remainder by quadrature.

All values here are in float64. Only forward mode differentiates this code, so `where` may discard any NaN.
"""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from wengert.core.dtypes import DType, float64
from wengert.core.ir.scalar import Expr, call, equal, literal, polynomial, select
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Sum
from wengert.ops.pointwise import Elementwise, where
from wengert.ops.shaping import reshape
from wengert.ops.special.beta import betaln, in_order, stirling_difference
from wengert.ops.special.expressions import special_op
from wengert.ops.special.gamma import STIRLING_START, gammaln, stirling_series
from wengert.special.distribution_function import DistributionFunction

_UNDERFLOW = -750  # `exp` of anything less is 0.


def _exp_remainder_expression(x: Expr) -> Expr:
    series = x * x * polynomial(x, [1 / math.factorial(k) for k in range(2, 16)])
    return select(abs(x) < 0.5, series, call("exp", x) - 1 - x)


# `exp(x) - 1 - x`
_exp_remainder = special_op("exp_remainder", _exp_remainder_expression, lambda g, x: g * ew.expm1(x))
# `x ** y` at `x = 0`, with its one-sided derivatives. Not every backend has `pow` in float64.
_power_of_zero: Elementwise = special_op(
    "power_of_zero",
    lambda x, y: select(equal(x, 0) & (y > 0), 0, select(equal(y, 0), literal(1, y.dtype), math.inf)),
    lambda g, x, y: g * where(ew.equal(y, 0), 0, y * _power_of_zero(x, y - 1)),
    lambda g, y, out: g * where(y > 0, out, -math.inf),
)


@cache
def _quadrature_rule(dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of a double-exponential rule for a decaying function on the positive axis."""
    step, first, last = (0.08, -45, 53) if dtype == float64 else (0.16, -18, 23)
    grid = step * np.arange(first, last + 1)
    nodes = np.exp(grid - np.exp(-grid))
    return nodes, step * nodes * (1 + np.exp(-grid))


def _with_node_axis(*values: Value) -> list[Value]:
    return [reshape(x, (*x.shape, 1)) for x in values]


def _integrate(dtype: DType, integrand: Value) -> Value:
    return Sum((integrand.ndim - 1,))(integrand * _quadrature_rule(dtype)[1])


def _exp(exponent: Value) -> Value:
    """Return `exp(exponent)`. Where that underflows, its derivative is 0 even if that of `exponent` overflows."""
    return where(exponent < _UNDERFLOW, 0, ew.exp(exponent))


def _width(slope: Value, curvature: Value) -> Value:
    """Return the distance over which `exp(-f)` decays, given the first two derivatives of `f`."""
    # The integral does not depend on where the nodes are, so the nodes need no derivative.
    return ew.stop_gradient(1 / (ew.maximum(slope, 0) + ew.sqrt(curvature)))


def _log_poisson(a: Value, mean: Value, log_mean: Value, excess: Value, shift: int) -> Value:
    """Return the logarithm of `mean ** (a - shift) * exp(-mean) / gamma(a + 1)`, where `excess` is `mean - a`.

    For a large `a` the three terms cancel, so this uses the saddle-point form of Loader (2000).
    """
    direct = (a - shift) * log_mean - mean - gammaln(a + 1)
    relative = excess / a
    log_ratio = where(relative > -0.5, ew.log1p(relative), ew.log(mean / a))
    deviance = where(abs(log_ratio) < 0.5, a * _exp_remainder(log_ratio), excess - a * log_ratio)
    saddle_point = -deviance - stirling_series(0)(a) - 0.5 * (ew.log(a) + math.log(2 * math.pi))
    return where(a < STIRLING_START, direct, saddle_point - shift * log_mean if shift else saddle_point)


def _log_pochhammer(x: Value, a: Value) -> Value:
    """Return `gammaln(x + a) - gammaln(x)` for `a < 1`, with an error that shrinks in proportion to `a`."""
    growth = a / x  # The recurrence that shifts `x` up yields the factor `1 + growth`.
    for k in range(1, STIRLING_START):
        growth = growth + (1 + growth) * (a / (x + k))
    z = x + STIRLING_START
    middle = z + 0.5 * a
    midpoint_rule = a * (stirling_series(1)(middle) + a * a / 24 * stirling_series(3)(middle))
    correction = where(a < 0.01, midpoint_rule, stirling_series(0)(z + a) - stirling_series(0)(z))
    return stirling_difference(z, a) + correction - ew.log1p(growth)


def _log_series_start(a: Value, log_x: Value, remainder: Value) -> Value:
    """Return the logarithm of `x ** a * (1 + a * remainder) / gamma(a + 1)`, for `a < 1`."""
    return a * log_x - _log_pochhammer(np.ones(()), a) + ew.log1p(a * remainder)


def _choose_tail(is_wanted: Value, tail: Value, is_slow: Value, log_slow_tail: Value) -> Value:
    """Return the mass of the integrated tail where `is_wanted`, and 1 minus that mass elsewhere.

    The mass is `tail`, except where the tail decays slowly (`is_slow`), where it is `exp(log_slow_tail)`.
    """
    slow = where(is_wanted, ew.exp(log_slow_tail), -ew.expm1(log_slow_tail))
    return where(is_slow, slow, where(is_wanted, tail, 1 - tail))


# The gamma distribution


def _nan_outside_gamma_domain(a: Value, x: Value, value: Value) -> Value:
    is_valid = (a >= 0) & (x >= 0) & ((a > 0) | (x > 0)) & (ew.isfinite(a) | ew.isfinite(x))
    return where(is_valid, value, math.nan)


def _gamma_tail(is_upper: bool, dtype: DType, a: Value, x: Value) -> Value:
    nodes, log_x = _quadrature_rule(dtype)[0], ew.log(x)
    is_left = x - a < 1
    # The substitution is `t = x * exp(direction * s)`.
    direction = where(is_left, -np.ones(()), 1)
    slope = direction * (x - a)
    width = _width(slope, x)
    a_, x_, slope_, width_, direction_ = _with_node_axis(a, x, slope, width, direction)
    s = width_ * nodes
    integral = width * _integrate(dtype, _exp(-slope_ * s - x_ * _exp_remainder(direction_ * s)))
    log_factor = _log_poisson(a, x, log_x, x - a, 0)
    tail = where(log_factor < _UNDERFLOW, 0, a * integral * ew.exp(log_factor))

    remainder = _integrate(dtype, ew.exp(-a_ * nodes) * ew.expm1(x_ * -np.exp(-nodes)))
    is_wanted = ~is_left if is_upper else is_left
    value = _choose_tail(is_wanted, tail, is_left & (a < 1), _log_series_start(a, log_x, remainder))
    value = where(ew.equal(x, 0) | ew.isinf(a), float(is_upper), where(ew.isinf(x), float(not is_upper), value))
    return _nan_outside_gamma_domain(a, x, value)


def _gamma_density(a: Value, x: Value) -> Value:
    inside = a * _exp(_log_poisson(a, x, ew.log(x), x - a, 1))
    at_zero = _power_of_zero(x, a - 1) * ew.exp(-x - gammaln(a))
    return _nan_outside_gamma_domain(a, x, where(ew.isinf(a + x), 0, where(ew.equal(x, 0), at_zero, inside)))


# The beta distribution, with `y = 1 - x`


def _nan_outside_beta_domain(a: Value, b: Value, x: Value, value: Value) -> Value:
    is_valid = (a >= 0) & (b >= 0) & ((a > 0) | (b > 0)) & (ew.isfinite(a) | ew.isfinite(b)) & (x >= 0) & (x <= 1)
    return where(is_valid, value, math.nan)


def _log_beta_kernel(a: Value, b: Value, x: Value, shift: int) -> Value:
    """Return the logarithm of `x ** (a - shift) * y ** (b - shift) / beta(a, b)`, divided by `a * b / (a + b)`."""
    total, y = a + b, 1 - x
    log_total, excess = ew.log(total), b * x - a * y
    return (
        _log_poisson(a, total * x, log_total + ew.log(x), excess, shift)
        + _log_poisson(b, total * y, log_total + ew.log1p(-x), -excess, shift)
        - _log_poisson(total, total, log_total, np.zeros(()), 2 * shift)
    )


def _beta_tail(dtype: DType, a: Value, b: Value, x: Value) -> Value:
    nodes, y = _quadrature_rule(dtype)[0], 1 - x
    is_left = (b + 1) * x < (a + 1) * y
    # The right tail is the left tail of the mirrored distribution, so `p, q, u, v` are `a, b, x, y` or `b, a, y, x`.
    p, q, u, v = (where(is_left, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    # The substitution is `logit(t) = logit(u) - s`.
    slope, total = p * v - q * u, a + b
    width = _width(slope, total * x * y)
    p_, q_, u_, v_, slope_, width_, total_ = _with_node_axis(p, q, u, v, slope, width, total)
    s = width_ * nodes
    bend = ew.log1p(v_ * _exp_remainder(u_ * s) + u_ * _exp_remainder(-v_ * s))
    integral = width * _integrate(dtype, _exp(-slope_ * s - total_ * bend))
    log_factor = _log_beta_kernel(a, b, x, 0)
    tail = where(log_factor < _UNDERFLOW, 0, _harmonic_factor(a, b) * integral * ew.exp(log_factor))

    remainder = _integrate(dtype, ew.exp(-p_ * nodes) * ew.expm1((q_ - 1) * ew.log1p(u_ * -np.exp(-nodes))))
    log_slow_tail = _log_series_start(p, ew.log(u), remainder) + _log_pochhammer(q, p)
    value = _choose_tail(is_left, tail, p < 1, log_slow_tail)
    value = where(ew.isinf(a), 0, where(ew.isinf(b), 1, value))
    return _nan_outside_beta_domain(a, b, x, where(ew.equal(x, 0), 0, where(ew.equal(x, 1), 1, value)))


def _harmonic_factor(a: Value, b: Value) -> Value:
    """Return `a * b / (a + b)`, in a form that does not overflow, and whose derivatives do not cancel."""
    small, large = in_order(a, b)
    return small / (1 + small / large)


def _beta_density(a: Value, b: Value, x: Value) -> Value:
    inside = _harmonic_factor(a, b) * _exp(_log_beta_kernel(a, b, x, 1))
    p, q, u = (where(x < 0.5, *pair) for pair in ((a, b), (b, a), (x, 1 - x)))
    # For a large `p` the factor `exp(...)` may overflow, although the density and its first derivatives are 0.
    at_end = where(p < STIRLING_START, _power_of_zero(u, p - 1) * ew.exp((q - 1) * ew.log1p(-u) - betaln(a, b)), 0)
    return _nan_outside_beta_domain(a, b, x, where(ew.isinf(a + b), 0, where(ew.equal(u, 0), at_end, inside)))


gammainc = DistributionFunction("gammainc", partial(_gamma_tail, False), _gamma_density, (0, 0))
gammaincc = DistributionFunction("gammaincc", partial(_gamma_tail, True), lambda a, x: -_gamma_density(a, x), (0, 0))
betainc = DistributionFunction("betainc", _beta_tail, _beta_density, (0, 0, 0))
