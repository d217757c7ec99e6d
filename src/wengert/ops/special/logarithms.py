"""Logarithms of probabilities, and the terms of entropies."""

from wengert.core.ir import scalar
from wengert.core.ir.scalar import Expr, call, equal, select
from wengert.ops import elementwise as ew
from wengert.ops.pointwise import where
from wengert.ops.special.expressions import special_op


def _logit(x: Expr) -> Expr:
    """Return `log(x / (1 - x))`. Near 0.5 the ratio is close to 1, so `log1p` keeps more digits."""
    near_half = call("log1p", (2 * x - 1) / (1 - x))
    return select(x < 0.3, call("log", x / (1 - x)), near_half)


logit = special_op("logit", _logit, lambda g, x: g / (x * (1 - x)))
xlogy = special_op(
    "xlogy",
    lambda x, y: select(equal(x, 0) & ~scalar.isnan(y), 0, x * call("log", y)),
    lambda g, y: g * ew.log(y),
    lambda g, x, y: g * (x / where(ew.equal(x, 0) & ew.equal(y, 0), 1, y)),
)
