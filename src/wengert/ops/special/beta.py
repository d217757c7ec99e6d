"""The logarithm of the beta function, composed of other ops so as to avoid cancellation, also in its derivatives."""

import math

from wengert.core.dtypes import float64
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.pointwise import cast, where
from wengert.ops.special.gamma import STIRLING_START, gammaln, stirling_series


def stirling_difference(x: Value, step: Value) -> Value:
    """Return the difference between Stirling's formula for `gammaln` at `x + step` and at `x`."""
    return (x - 0.5) * ew.log1p(step / x) + step * (ew.log(x + step) - 1)


def in_order(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the smaller and the larger. `minimum` and `maximum` would give a wrong second derivative at a tie."""
    return where(a < b, a, b), where(a < b, b, a)


def _is_pole(x: Value) -> Value:
    return (x <= 0) & ew.equal(x, ew.floor(x))


def betaln(a: Value, b: Value) -> Value:
    """Return `gammaln(a) + gammaln(b) - gammaln(a + b)`, computed in float64."""
    small, large = in_order(cast(a, float64), cast(b, float64))
    # The poles of `gammaln(small)` and `gammaln(a + b)` can cancel. The limit is a beta function of positive numbers.
    poles_cancel = _is_pole(small) & _is_pole(small + large) & (large > 0) & ew.isfinite(small)
    small, large = in_order(where(poles_cancel, 1 - (small + large), small), large)

    total, series = small + large, stirling_series(0)
    log_gamma_small = gammaln(small)
    neither_large = log_gamma_small + (gammaln(large) - gammaln(total))
    correction = series(large) - series(total)
    one_large = log_gamma_small - stirling_difference(large, small) + correction
    both_large = (
        (0.5 * (math.log(2 * math.pi) - ew.log(small)) + series(small) + correction)
        - small * ew.log1p(large / small)
        - (large - 0.5) * ew.log1p(small / large)
    )
    result = where((large < STIRLING_START) | (total < STIRLING_START), neither_large, one_large)
    result = where(small >= STIRLING_START, both_large, result)
    result = where(ew.equal(large, math.inf) & ew.isfinite(small), -small * math.inf, result)
    return cast(where(_is_pole(small) | _is_pole(large), math.inf, result), a.dtype)
