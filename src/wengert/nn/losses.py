"""Loss functions. `reduction` is "mean" or "sum" over the examples, or "none" for the loss of each."""

import math
from functools import reduce
from operator import add

import numpy as np

from wengert.arrays.creation import ones
from wengert.arrays.elementwise import isfinite, log, log1p, maximum, minimum, where
from wengert.arrays.precision import rounded_once
from wengert.core.dtypes import DType, float_info, int64, is_inexact
from wengert.core.shapes import as_int, broadcasts_to
from wengert.interpreters.recording import GradTracer
from wengert.nn.activations import log_softmax, softplus
from wengert.ops.gathering import checked, refuse
from wengert.tensors.operands import ArrayLike, result_dtype, to_value
from wengert.tensors.promotion import as_inexact, as_tensor_like, promote_args
from wengert.tensors.scalar_arguments import above_zero, is_plain_zero, real
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.arguments import as_choice

_REDUCTIONS = ("mean", "sum", "none")
_SLACK = 0.02  # in a sum of probabilities, which may have been rounded to half precision or to two digits
_TELLING = 8  # the fewest examples from which swapped arguments can be told


def _reduced(losses: Tensor, reduction: str, caller: str) -> Tensor:
    as_choice(reduction, _REDUCTIONS, caller, "reduction")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _paired(predictions: ArrayLike, targets: ArrayLike, caller: str) -> tuple[Tensor, Tensor]:
    """The targets take the dtype of the predictions. Broadcasting a column with a row would be a silent mistake."""
    x = as_inexact(predictions, caller)
    if x is not predictions and not is_inexact(result_dtype(caller, [predictions])):
        x, _ = promote_args(caller, predictions, targets, inexact=True)  # integers must not round float64 targets
    y = as_tensor_like(x, targets, caller, x.dtype)
    if y.shape not in (x.shape, ()):
        raise ValueError(f"{caller}: predictions of shape {x.shape} need targets of the same shape, not {y.shape}")
    return x, y


def _weights(weight: ArrayLike | None, like: Tensor, caller: str, argument: str) -> Tensor | int:
    if weight is None:
        return 1
    weights = as_tensor_like(like, weight, caller, like.dtype)
    if not broadcasts_to(weights.shape, like.shape):
        raise ValueError(f"{caller}: {argument} of shape {weights.shape} does not broadcast to shape {like.shape}")
    return weights


def _share(share: Tensor | float, cost: Tensor) -> Tensor:
    """`share * cost`, where an outcome that is impossible and never happens costs nothing, nor does a NaN."""
    return share * where((share == 0) & ~isfinite(cost), 0, cost)


def _refuse(is_wrong: Tensor, caller: str, complaint: str) -> None:
    refuse(to_value(is_wrong.any(), caller), ValueError, f"{caller}: {complaint}")


def _are_hard(x: Tensor) -> Tensor:
    return ((x == 0) | (x == 1)).all()


def _is_recorded(x: Tensor) -> bool:
    """Whether a backward pass of any style could reach `x`."""
    return isinstance(to_value(x, "loss"), GradTracer)


def _refuse_swapped(predictions: Tensor, targets: Tensor, caller: str) -> None:
    """Raise for many constant predictions that look like labels, beside targets that look like a model's output.

    Smoothed labels have only two values, and a model that starts at zero or has collapsed predicts only one.
    """
    if min(predictions.size, targets.size) < _TELLING or _is_recorded(predictions):
        return
    y = targets.detach()
    are_varied = ((y > maximum(y.min(), 0)) & (y < minimum(y.max(), 1))).any()
    _refuse(
        _are_hard(predictions) & (predictions.min() < predictions.max()) & are_varied,
        caller,
        "the predictions are all zeros and ones, as labels are, and the targets are not; pass the targets second, or "
        "clip the predictions if they are meant",
    )


def _binary(losses: Tensor, targets: Tensor, weights: Tensor | int, reduction: str, caller: str) -> Tensor:
    """Checks the targets, and weighs and reduces the losses. An example of weight 0 may have any target."""
    is_outside = (targets < -_SLACK) | (targets > 1 + _SLACK)
    if reduction == "none":  # the caller may yet leave these examples out
        losses = losses * where(is_outside, math.nan, ones((), dtype=losses.dtype, device=losses.device))
    else:
        _refuse(
            is_outside & (weights != 0) if isinstance(weights, Tensor) else is_outside,
            caller,
            "a target lies outside 0 to 1; scale the targets to that range, and pass them second, after the "
            "predictions. To ignore an example, give it a weight of 0",
        )
    return _reduced(_share(weights, losses) if isinstance(weights, Tensor) else losses, reduction, caller)


@rounded_once
def mse_loss(predictions: ArrayLike, targets: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    x, y = _paired(predictions, targets, "mse_loss")
    error = x - y
    parts = [error.real, error.imag] if error.dtype.kind == "c" else [error]
    if as_choice(reduction, _REDUCTIONS, "mse_loss", "reduction") != "mean":
        return _reduced(reduce(add, [part * part for part in parts]), reduction, "mse_loss")
    scale = 0.5 ** error.size.bit_length()  # exact, and no square overflows unless the mean does
    return reduce(add, [part * (part * scale) for part in parts]).sum() / (error.size * scale)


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

    `weight` scales each loss, and `pos_weight` the part of it that is for the positive class. A target out of
    range raises, unless its weight is 0. With `reduction="none"` its loss is NaN, which `where` can leave out.
    """
    caller = "binary_cross_entropy_with_logits"
    z, y = _paired(logits, targets, caller)
    _refuse_swapped(z, y, caller)
    losses = _share(_weights(pos_weight, z, caller, "pos_weight") * y, softplus(-z)) + _share(1 - y, softplus(z))
    return _binary(losses, y, _weights(weight, z, caller, "weight"), reduction, caller)


def binary_cross_entropy(
    probabilities: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The same for probabilities. Prefer the form with logits, which rounds less.

    A logarithm of 0 counts as -100, and has a steep but finite slope that leads away from the wrong answer.
    """
    return _of_probabilities(
        probabilities,
        targets,
        as_tensor(probabilities, "binary_cross_entropy").dtype,
        weight=weight,
        reduction=reduction,
    )


@rounded_once
def _of_probabilities(
    probabilities: ArrayLike, targets: ArrayLike, stored: DType, *, weight: ArrayLike | None, reduction: str
) -> Tensor:
    caller = "binary_cross_entropy"
    p, y = _paired(probabilities, targets, caller)
    _refuse(
        (p < 0) | (p > 1), caller, "a probability lies outside 0 to 1; for logits use binary_cross_entropy_with_logits"
    )
    if p.ndim and (not is_inexact(stored) or (_is_recorded(y) and not _is_recorded(p))):
        complaint = "the probabilities are constant zeros and ones; pass the targets second, or clip these if meant"
        _refuse(_are_hard(p) & ~_are_hard(y), caller, complaint)
    _refuse_swapped(p, y, caller)
    weights = _weights(weight, p, caller, "weight")
    # At 0 and 1, use the derivative at the nearest representable probability, so a sigmoid's gradient stays below 1.
    info = float_info(stored if is_inexact(stored) else p.dtype)
    above_0, below_1 = max(float(info.smallest_subnormal), 1e-12), max(float(info.epsneg), 1e-12)
    # Below this the slope would overflow, so it grows no more.
    least = float(float_info(p.dtype).tiny) * (maximum(weights.detach(), 1) if isinstance(weights, Tensor) else 1)
    logarithm, still = log(p), p.detach()
    capped = where(p == 0, p / above_0 - 100, logarithm.detach() + (p - still) / least)
    hit, miss = where(p < least, capped, logarithm), where(p == 1, (1 - p) / below_1 - 100, log1p(-p))
    return _binary(-y * hit - (1 - y) * miss, y, weights, reduction, caller)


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
            probability of each class, in the shape of `logits`; an example with zeros for all counts as a loss of 0.
        weight: A weight for each class. The mean over integer labels is then a weighted one.
        ignore_index: A label whose examples count for nothing. The mean of no examples is 0.
        label_smoothing: The share of each label's probability that is spread evenly over all classes.
        reduction: "mean", "sum" or "none".

    >>> wg.nn.cross_entropy(wg.zeros((3, 2)), wg.tensor([0, 1, 1]))
    Tensor(0.6931472, dtype=float32)
    """
    caller = "cross_entropy"
    scores = as_inexact(logits, caller)
    targets = as_tensor_like(scores, labels, caller)
    real(label_smoothing, caller, "label_smoothing", 0, 1)
    are_shares = is_inexact(targets.dtype) and targets.shape == scores.shape and ignore_index is None
    if targets.dtype.kind not in "iu" and not are_shares:
        raise TypeError(
            f"{caller}: labels must be class numbers, not {targets.dtype}; convert with astype or argmax. "
            f"Probabilities need the shape of the logits, {scores.shape}, and no ignore_index. The logits come first"
        )
    if not scores.ndim or (targets.shape != scores.shape[:-1] and not are_shares):
        raise ValueError(
            f"{caller}: logits of shape {scores.shape} need labels of shape {scores.shape[:-1]}, not "
            f"{targets.shape}; the logits come first, and their last axis holds the classes"
        )
    classes, costs = scores.shape[-1], -log_softmax(scores)
    weights = None if weight is None else as_tensor_like(scores, weight, caller, scores.dtype)
    if weights is not None:
        if weights.shape != (classes,):
            raise ValueError(f"{caller}: weight must have shape {(classes,)}, one for each class, not {weights.shape}")
        costs = _share(weights, costs)
    if are_shares:
        probabilities = _probabilities(as_tensor_like(scores, labels, caller, scores.dtype), scores)
        shares = probabilities * (1 - label_smoothing) + label_smoothing / classes
        return _reduced(_share(shares, costs).sum(-1), reduction, caller)
    counts = None if ignore_index is None else targets != as_int(ignore_index, caller, "ignore_index")
    chosen = _classes(targets if counts is None else where(counts, targets, 0), classes)
    losses = where(chosen[..., None] == np.arange(classes, dtype=int64), costs, 0).sum(-1)
    if not is_plain_zero(label_smoothing):
        losses = _share(1 - label_smoothing, losses) + _share(label_smoothing, costs.mean(-1))
    if counts is not None:
        losses = where(counts, losses, 0)
    if reduction != "mean" or (counts is None and weights is None):
        return _reduced(losses, reduction, caller)
    total = where(True if counts is None else counts, 1 if weights is None else weights[chosen], 0).sum()
    return (losses / where(total == 0, 1, total)).sum()


def _probabilities(labels: Tensor, logits: Tensor) -> Tensor:
    totals = labels.detach().sum(-1, keepdims=True)
    _refuse(
        (labels < 0) | ((abs(totals - 1) > _SLACK) & (totals != 0)),
        "cross_entropy",
        "labels in the shape of the logits must be probabilities that sum to 1 over the last axis; pass the logits "
        "first and the labels second, with the classes last, or divide the labels by their sum",
    )
    if logits.size > logits.shape[-1]:  # Keras's order, with a softmax's output
        _refuse(
            _are_hard(logits) & (logits.detach().sum(-1) == 1).all() & ~_are_hard(labels),
            "cross_entropy",
            "the logits are one-hot, as labels are; pass the logits first, or logits - 1 if these are meant",
        )
    return labels


def _classes(labels: Tensor, count: int) -> Tensor:
    message = f"cross_entropy: label {{}} is out of range for {count} classes; use 0 to {count - 1}, or ignore_index"
    return wrap(checked(to_value(labels, "cross_entropy"), 0, count - 1, IndexError, message))
