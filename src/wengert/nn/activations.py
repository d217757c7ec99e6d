"""Activation functions. All but `softmax` and `log_softmax` act on each element separately."""

from __future__ import annotations

import math

from wengert.arrays.elementwise import exp, expm1, greater, log, logaddexp, multiply, where
from wengert.arrays.nn_primitives import relu, sigmoid, upper_bound
from wengert.arrays.precision import computes_half_in_float32
from wengert.core.shapes import Ints, as_axes
from wengert.special import erfc
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_flag

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772


@computes_half_in_float32
def leaky_relu(x: ArrayLike, /, negative_slope: float = 0.01) -> Tensor:
    """Return `x` where it is positive, and `negative_slope * x` elsewhere.

    >>> wg.nn.leaky_relu(wg.tensor([-2.0, 2.0]), 0.25).tolist()
    [-0.5, 2.0]
    """
    x = as_inexact(x, "leaky_relu")
    return where(x > 0, x, multiply(negative_slope, x))


@computes_half_in_float32
def elu(x: ArrayLike, /, alpha: float = 1.0) -> Tensor:
    """Return `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_inexact(x, "elu")
    # At 0 the linear branch has derivative 1, and the other has `alpha`. Use the branch whose derivative is smaller.
    is_linear = where(greater(alpha, 1), x >= 0, x > 0)
    return where(is_linear, x, multiply(alpha, expm1(x)))


@computes_half_in_float32
def selu(x: ArrayLike, /) -> Tensor:
    """Return `1.0507 * elu(x, 1.6733)`, the scaled `elu` that keeps activations at mean 0 and variance 1."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


def _apply_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Return `x * gate`, for a gate that rises from 0 to 1 as `x` grows."""
    # Far from 0, `x * gate` equals `relu(x)`. There, the product or its derivative might multiply inf by 0.
    return where(abs(x) > 1000, relu(x), x * gate)


@computes_half_in_float32
def gelu(x: ArrayLike, /, approximate: bool = False) -> Tensor:
    """Return `x` times the cumulative distribution function of the standard normal at `x`.

    Args:
        x: An array of any shape.
        approximate: Whether to use `0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))` instead.
    """
    x = as_inexact(x, "gelu")
    if not as_flag(approximate, "gelu", "approximate"):
        return _apply_gate(x, 0.5 * erfc(x * -math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 equals sigmoid(2 * u), which avoids cancellation for negative u.
    return _apply_gate(x, sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))


@computes_half_in_float32
def silu(x: ArrayLike, /) -> Tensor:
    """Return `x * sigmoid(x)`, which is also called swish."""
    x = as_inexact(x, "silu")
    return _apply_gate(x, sigmoid(x))


@computes_half_in_float32
def softplus(x: ArrayLike, /) -> Tensor:
    """Return `log(1 + exp(x))`, computed without overflow."""
    return logaddexp(as_inexact(x, "softplus"), 0)


@computes_half_in_float32
def log_sigmoid(x: ArrayLike, /) -> Tensor:
    """Return `log(sigmoid(x))`. The result is finite even where `sigmoid(x)` rounds to 0."""
    return -softplus(-as_inexact(x, "log_sigmoid"))


def _subtract_max(x: ArrayLike, axis: Ints, caller: str) -> Tensor:
    """Return `x` minus its maximum. That keeps `exp` from overflowing, and changes neither softmax nor its gradient."""
    scores = as_inexact(x, caller)
    as_axes(axis, scores.ndim, caller)
    return scores - upper_bound(scores, axis)


@computes_half_in_float32
def softmax(x: ArrayLike, /, axis: Ints = -1) -> Tensor:
    """Return `exp(x)`, scaled so that it sums to 1 over `axis`, which is one axis or a tuple of axes.

    >>> wg.nn.softmax(wg.tensor([0.0, 0.0, -float("inf")]))
    Tensor([0.5, 0.5, 0. ], dtype=float32)
    """
    weights = exp(_subtract_max(x, axis, "softmax"))
    return weights / weights.sum(axis, keepdims=True)


@computes_half_in_float32
def log_softmax(x: ArrayLike, /, axis: Ints = -1) -> Tensor:
    """Return `log(softmax(x, axis))`. The result is finite even where `softmax` rounds to 0.

    >>> wg.nn.log_softmax(wg.tensor([0.0, -200.0])).tolist()
    [0.0, -200.0]
    """
    scores = _subtract_max(x, axis, "log_softmax")
    return scores - log(exp(scores).sum(axis, keepdims=True))
