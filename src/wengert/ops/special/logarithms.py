"""The logistic function, logarithms of probabilities, and the terms of entropies."""

import math

import numpy as np

from wengert.core.ir import scalar
from wengert.core.ir.scalar import Expr, call, equal, select
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.pointwise import FLOATS, Elementwise, where
from wengert.ops.special.expressions import special_op


def _logit(x: Expr) -> Expr:
    """Return `log(x / (1 - x))`. Near 0.5 the ratio is close to 1, so `log1p` keeps more digits."""
    near_half = call("log1p", (2 * x - 1) / (1 - x))
    return select(x < 0.3, call("log", x / (1 - x)), near_half)


def _log_ratio(x: Expr, y: Expr) -> Expr:
    """Return `log(x / y)`, also where the ratio is close to 1, overflows or underflows."""
    ratio = x / y
    is_normal = (ratio > float(np.finfo(x.dtype).tiny)) & (ratio < math.inf)
    far = select(is_normal, call("log", ratio), call("log", x) - call("log", y))
    return select((ratio > 0.5) & (ratio < 2), call("log1p", (x - y) / y), far)


def _rel_entr(x: Expr, y: Expr) -> Expr:
    value = select(equal(x, 0), 0, x * _log_ratio(x, y))
    is_infinite = (x < 0) | (y < 0) | ((x > 0) & equal(y, 0))
    return select(scalar.isnan(x) | scalar.isnan(y), math.nan, select(is_infinite, math.inf, value))


def _quotient(x: Value, y: Value) -> Value:
    """Return `x / y`, but 0 where both are 0. A function that is 0 for `x = 0` does not depend on `y` there."""
    return x / where(ew.equal(x, 0) & ew.equal(y, 0), 1, y)


# This is `sigmoid` with a derivative that keeps its digits in the right tail, where `1 - out` would round to 0.
expit: Elementwise = Elementwise(
    "expit",
    ew.sigmoid.function,
    lambda g, x, out: g * (out * expit(-x)),
    input_kinds=FLOATS,
    expression=ew.sigmoid.expression,
)
log_expit = special_op(
    "log_expit", lambda x: call("minimum", x, 0) - call("log1p", call("exp", -abs(x))), lambda g, x: g * expit(-x)
)
logit = special_op("logit", _logit, lambda g, x: g / (x * (1 - x)))
xlogy = special_op(
    "xlogy",
    lambda x, y: select(equal(x, 0) & ~scalar.isnan(y), 0, x * call("log", y)),
    lambda g, y: g * ew.log(y),
    lambda g, x, y: g * _quotient(x, y),
)
xlog1py = special_op(
    "xlog1py",
    lambda x, y: select(equal(x, 0) & ~scalar.isnan(y), 0, x * call("log1p", y)),
    lambda g, y: g * ew.log1p(y),
    lambda g, x, y: g * _quotient(x, 1 + y),
)
entr = special_op(
    "entr",
    lambda x: select(x < 0, -math.inf, select(equal(x, 0), 0, -x * call("log", x))),
    lambda g, x: g * (-1 - ew.log(x)),
)
log_ratio = special_op("log_ratio", _log_ratio, lambda g, x: g / x, lambda g, y: -g / y)
rel_entr = special_op(
    "rel_entr", _rel_entr, lambda g, x, y: g * (1 + log_ratio(x, y)), lambda g, x, y: -g * _quotient(x, y)
)
