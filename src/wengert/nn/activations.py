"""Activation functions."""

import math

from wengert.arrays.elementwise import exp, expm1, greater, log, logaddexp, multiply, where
from wengert.arrays.precision import rounded_once
from wengert.core.shapes import Ints, as_axes
from wengert.ops import elementwise as ew
from wengert.special import erfc
from wengert.tensors.operands import ArrayLike, floating
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor, unary, wrap
from wengert.utils.arguments import as_flag


def relu(x: ArrayLike, /) -> Tensor:
    """`x` where it is positive, and 0 elsewhere. Its slope at 0 is 0."""
    return unary(ew.relu, x)


def sigmoid(x: ArrayLike, /) -> Tensor:
    """`1 / (1 + exp(-x))`, without overflow."""
    return unary(ew.sigmoid, x)


@rounded_once
def leaky_relu(x: ArrayLike, /, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_inexact(x, "leaky_relu")
    return where(x > 0, x, multiply(negative_slope, x))


@rounded_once
def elu(x: ArrayLike, /, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_inexact(x, "elu")
    is_straight = where(greater(alpha, 1), x >= 0, x > 0)  # at 0 the lesser slope counts
    return where(is_straight, x, multiply(alpha, expm1(x)))


@rounded_once
def selu(x: ArrayLike, /) -> Tensor:
    """The `elu` that is scaled to keep a mean of 0 and a variance of 1."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    """`x * gate`, which far from 0 is `relu`. There the product, or its derivative, might multiply inf by 0."""
    return where(abs(x) > 1000, relu(x), x * gate)


@rounded_once
def gelu(x: ArrayLike, /, approximate: bool = False) -> Tensor:
    """`x` times the standard normal distribution function of `x`. With `approximate`, by the formula with `tanh`."""
    x = as_inexact(x, "gelu")
    if not as_flag(approximate, "gelu", "approximate"):
        return _gated(x, 0.5 * erfc(x * -math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative u.
    return _gated(x, sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))


@rounded_once
def silu(x: ArrayLike, /) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    x = as_inexact(x, "silu")
    return _gated(x, sigmoid(x))


@rounded_once
def softplus(x: ArrayLike, /) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return logaddexp(as_inexact(x, "softplus"), 0)


@rounded_once
def log_sigmoid(x: ArrayLike, /) -> Tensor:
    """The logarithm of `sigmoid`, finite where that rounds to 0."""
    return -softplus(-as_inexact(x, "log_sigmoid"))


def _shifted(x: ArrayLike, axis: Ints, caller: str) -> Tensor:
    """`x` less its maximum, which changes neither softmax nor its derivatives and keeps `exp` from overflowing."""
    scores = wrap(floating(x, caller))
    as_axes(axis, scores.ndim, caller)
    return scores - scores.detach().max(axis, keepdims=True) if scores.size else scores


@rounded_once
def softmax(x: ArrayLike, /, axis: Ints = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 over `axis`.

    >>> wg.nn.softmax(wg.tensor([0.0, 0.0, -float("inf")]))
    Tensor([0.5, 0.5, 0. ], dtype=float32)
    """
    weights = exp(_shifted(x, axis, "softmax"))
    return weights / weights.sum(axis, keepdims=True)


@rounded_once
def log_softmax(x: ArrayLike, /, axis: Ints = -1) -> Tensor:
    """The logarithm of `softmax`, finite where that rounds to 0."""
    scores = _shifted(x, axis, "log_softmax")
    return scores - log(exp(scores).sum(axis, keepdims=True))
