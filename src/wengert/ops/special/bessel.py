"""The modified Bessel functions of the first kind, of orders 0 and 1, and their derivatives.

`i1` is the derivative of `i0`, so all of them come from two series for `i0`: the power series near 0, and the
asymptotic series beyond. Derivatives are taken term by term. The usual recurrences would divide by 0 at `x = 0`, and
for the scaled functions `i0e` and `i1e` they would suffer from cancellation at large `x`.
"""

import math
from functools import cache

from wengert.core.ir.scalar import Expr, call, equal, polynomial, select
from wengert.ops.pointwise import Elementwise
from wengert.ops.special.expressions import in_float64, special_op

# Maps a float's size in bytes to the `x` at which the asymptotic series takes over, and the length of each series.
_SERIES = {4: (9, 18), 8: (20, 36)}


def _power_series(n: int, x: Expr) -> Expr:
    """Return the `n`th derivative of `i0`, for small `x >= 0`."""
    first, (_, terms) = (n + 1) // 2, _SERIES[x.dtype.itemsize]
    # The variable is scaled by a power of 2, so that the coefficients do not underflow float32.
    series = [
        math.perm(2 * k, n) * 16 ** (k - first) / (4**k * math.factorial(k) ** 2) for k in range(first, first + terms)
    ]
    total = polynomial(x * x * (1 / 16), series)
    return x * total if n % 2 else total


def _asymptotic_series(order: int, n: int, x: Expr) -> Expr:
    """Return the `n`th derivative of the product of `exp(-x)` and the `order`th derivative of `i0`, for large `x`."""
    # `series[k]` is the coefficient of `x ** -(k + 0.5)`.
    series = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, _SERIES[x.dtype.itemsize][1]):
        series.append(series[-1] * (2 * k - 1) ** 2 / (8 * k))
    for _ in range(order):
        series = [c - (k - 0.5) * series[k - 1] if k else c for k, c in enumerate(series)]
    for _ in range(n):
        series = [0, *[-(k + 0.5) * c for k, c in enumerate(series)]]
    return polynomial(1 / x, series) / call("sqrt", x)


def _with_parity(value: Expr, x: Expr, is_odd: bool) -> Expr:
    """Extend an even or odd function from `abs(x)` to `x`. An odd one is 0 at 0, even if it jumps there."""
    return select(equal(x, 0), x, select(x < 0, -value, value)) if is_odd else value


def _unscaled(n: int, x: Expr) -> Expr:
    magnitude = abs(x)
    root = call("exp", 0.5 * magnitude)  # `exp(magnitude)` overflows before the result does.
    large = root * _asymptotic_series(n, 0, magnitude) * root
    value = select(magnitude < _SERIES[x.dtype.itemsize][0], _power_series(n, magnitude), large)
    return _with_parity(value, x, n % 2 == 1)


def _scaled(order: int, n: int, x: Expr) -> Expr:
    magnitude = abs(x)
    first, *rest = [(-1) ** (n - k) * math.comb(n, k) * _power_series(order + k, magnitude) for k in range(n + 1)]
    small = sum(rest, first) * call("exp", -magnitude)
    value = select(magnitude < _SERIES[x.dtype.itemsize][0], small, _asymptotic_series(order, n, magnitude))
    return _with_parity(value, x, (order + n) % 2 == 1)


@cache
def _unscaled_op(n: int) -> Elementwise:
    """Return the op for the `n`th derivative of `i0`."""
    name = f"i{n}" if n < 2 else f"i0_derivative{n}"
    return special_op(name, lambda x: _unscaled(n, x), lambda g, x: g * _unscaled_op(n + 1)(x))


@cache
def _scaled_op(order: int, n: int) -> Elementwise:
    """Return the op for the `n`th derivative of `i0e` or `i1e`."""

    def expression(x: Expr) -> Expr:
        return _scaled(order, n, x)

    name = f"i{order}e_derivative{n}" if n else f"i{order}e"
    # The terms of the product rule alternate in sign, which would cost a derivative in float32 most of its digits.
    return special_op(name, in_float64(expression) if n else expression, lambda g, x: g * _scaled_op(order, n + 1)(x))


i0, i1 = _unscaled_op(0), _unscaled_op(1)
i0e, i1e = _scaled_op(0, 0), _scaled_op(1, 0)
