"""Loss functions. `reduction` is "mean" or "sum" over the examples, or "none" for the loss of each."""

import numpy as np

from wengert.api.elementwise import isinf, log, log1p, where
from wengert.api.precision import rounded_once
from wengert.core.arguments import choice
from wengert.core.dtypes import int64, is_inexact
from wengert.core.shapes import as_int, broadcasts_to
from wengert.nn.activations import log_softmax, softplus
from wengert.ops.gathering import checked, refuse
from wengert.tensors.bounds import above_zero, is_plain_zero, real
from wengert.tensors.converting import as_inexact, going_with
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap


def _reduced(losses: Tensor, reduction: str, caller: str) -> Tensor:
    choice(reduction, ("mean", "sum", "none"), caller, "reduction")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _paired(predictions: ArrayLike, targets: ArrayLike, caller: str) -> tuple[Tensor, Tensor]:
    """The targets take the dtype of the predictions. Broadcasting a column with a row would be a silent mistake."""
    x = as_inexact(predictions, caller)
    y = going_with(x, targets, caller, x.dtype)
    if y.shape not in (x.shape, ()):
        raise ValueError(f"{caller}: predictions of shape {x.shape} need targets of the same shape, not {y.shape}")
    return x, y


def _weights(weight: ArrayLike | None, like: Tensor, caller: str, argument: str) -> Tensor | int:
    if weight is None:
        return 1
    weights = going_with(like, weight, caller, like.dtype)
    if not broadcasts_to(weights.shape, like.shape):
        raise ValueError(f"{caller}: {argument} of shape {weights.shape} does not broadcast to shape {like.shape}")
    return weights


def _share(share: Tensor | float, cost: Tensor) -> Tensor:
    """`share * cost`, where an outcome that is impossible and never happens costs nothing."""
    return share * where((share == 0) & isinf(cost), 0, cost)


@rounded_once
def mse_loss(predictions: ArrayLike, targets: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    x, y = _paired(predictions, targets, "mse_loss")
    error = x - y
    squares = error.real**2 + error.imag**2 if error.dtype.kind == "c" else error * error
    return _reduced(squares, reduction, "mse_loss")


@rounded_once
def huber_loss(predictions: ArrayLike, targets: ArrayLike, *, delta: float = 1.0, reduction: str = "mean") -> Tensor:
    """Half the squared error up to `delta`, and from there on a straight line, so that outliers weigh less."""
    x, y = _paired(predictions, targets, "huber_loss")
    above_zero(delta, "huber_loss", "delta")
    error = x - y
    losses = where(abs(error) <= delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))
    return _reduced(losses, reduction, "huber_loss")


@rounded_once
def binary_cross_entropy_with_logits(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of `sigmoid(logits)` with `targets`, which lie from 0 to 1.

    `weight` scales each loss, and `pos_weight` the part of it that is for the positive class.
    """
    caller = "binary_cross_entropy_with_logits"
    z, y = _paired(logits, targets, caller)
    losses = _share(_weights(pos_weight, z, caller, "pos_weight") * y, softplus(-z)) + _share(1 - y, softplus(z))
    return _reduced(losses * _weights(weight, z, caller, "weight"), reduction, caller)


@rounded_once
def binary_cross_entropy(
    probabilities: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The same for probabilities. A logarithm of 0 counts as -100. Prefer the form with logits, which rounds less."""
    caller = "binary_cross_entropy"
    p, y = _paired(probabilities, targets, caller)
    message = f"{caller}: a probability lies outside 0 to 1; for logits use binary_cross_entropy_with_logits"
    refuse(to_value(((p < 0) | (p > 1)).any(), caller), ValueError, message)
    losses = -y * where(p == 0, -100, log(p)) - (1 - y) * where(p == 1, -100, log1p(-p))
    return _reduced(losses * _weights(weight, p, caller, "weight"), reduction, caller)


@rounded_once
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The negative log probability that `softmax(logits)` gives to the right class.

    Args:
        logits: Unnormalised scores, with the classes on the last axis.
        labels: The right class of each example: integers, in the shape of `logits` without its last axis. Or the
            probability of each class, in the shape of `logits`.
        weight: A weight for each class. The mean over integer labels is then a weighted one.
        ignore_index: A label whose examples count for nothing. The mean of no examples is 0.
        label_smoothing: The share of each label's probability that is spread evenly over all classes.
        reduction: "mean", "sum" or "none".

    >>> wg.nn.cross_entropy(wg.zeros((3, 2)), wg.tensor([0, 1, 1]))
    Tensor(0.6931472, dtype=float32)
    """
    caller = "cross_entropy"
    scores = as_inexact(logits, caller)
    targets = going_with(scores, labels, caller)
    real(label_smoothing, caller, "label_smoothing", 0, 1)
    are_shares = is_inexact(targets.dtype) and targets.shape == scores.shape and ignore_index is None
    if targets.dtype.kind not in "iu" and not are_shares:
        raise TypeError(
            f"{caller}: labels must be class numbers, not {targets.dtype}; convert with astype or argmax. "
            f"Probabilities need the shape of the logits, {scores.shape}, and no ignore_index"
        )
    if not scores.ndim or (targets.shape != scores.shape[:-1] and not are_shares):
        raise ValueError(
            f"{caller}: logits of shape {scores.shape} need labels of shape {scores.shape[:-1]}, not "
            f"{targets.shape}; the last axis of the logits holds the classes"
        )
    classes, costs = scores.shape[-1], -log_softmax(scores)
    weights = None if weight is None else going_with(scores, weight, caller, scores.dtype)
    if weights is not None:
        if weights.shape != (classes,):
            raise ValueError(f"{caller}: weight must have shape {(classes,)}, one for each class, not {weights.shape}")
        costs = _share(weights, costs)
    if are_shares:
        shares = targets.astype(scores.dtype) * (1 - label_smoothing) + label_smoothing / classes
        return _reduced(_share(shares, costs).sum(-1), reduction, caller)
    counts = None if ignore_index is None else targets != as_int(ignore_index, caller, "ignore_index")
    chosen = _classes(targets if counts is None else where(counts, targets, 0), classes)
    losses = where(chosen[..., None] == np.arange(classes, dtype=int64), costs, 0).sum(-1)
    if not is_plain_zero(label_smoothing):
        losses = (1 - label_smoothing) * losses + _share(label_smoothing, costs.mean(-1))
    if counts is not None:
        losses = where(counts, losses, 0)
    if reduction != "mean" or (counts is None and weights is None):
        return _reduced(losses, reduction, caller)
    total = where(True if counts is None else counts, 1 if weights is None else weights[chosen], 0).sum()
    return losses.sum() / where(total == 0, 1, total)


def _classes(labels: Tensor, count: int) -> Tensor:
    message = f"cross_entropy: label {{}} is out of range for {count} classes; use 0 to {count - 1}, or ignore_index"
    return wrap(checked(to_value(labels, "cross_entropy"), 0, count - 1, IndexError, message))
