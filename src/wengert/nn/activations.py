"""Activation functions."""

from wengert.api.elementwise import exp, log
from wengert.api.precision import rounded_once
from wengert.core.shapes import Ints, as_axes
from wengert.ops import elementwise as ew
from wengert.tensors.operands import ArrayLike, floating
from wengert.tensors.tensor import Tensor, unary, wrap


def relu(x: ArrayLike, /) -> Tensor:
    """`x` where it is positive, and 0 elsewhere. Its slope at 0 is 0."""
    return unary(ew.relu, x)


def sigmoid(x: ArrayLike, /) -> Tensor:
    """`1 / (1 + exp(-x))`, without overflow."""
    return unary(ew.sigmoid, x)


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
