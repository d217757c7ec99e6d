"""Loss functions. Each takes the model's output first and the targets second, as in PyTorch.

Keras has the opposite order, and swapped arguments would silently train on the wrong loss. So the classification losses
raise if their first argument looks like labels and their second like a model's output.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add, ge

from wengert.arrays.creation import ones
from wengert.arrays.elementwise import isfinite, log, log1p, maximum, minimum, where
from wengert.arrays.nn_primitives import check_in_range, has_history, one_hot_mask, raise_if
from wengert.arrays.precision import computes_half_in_float32
from wengert.core.dtypes import DType, float_info, is_inexact
from wengert.core.shapes import as_int, broadcasts_to
from wengert.core.sizes.numbers import derive, provably_equal
from wengert.nn.activations import log_softmax, softplus
from wengert.tensors.operands import ArrayLike, result_dtype
from wengert.tensors.promotion import as_inexact, as_tensor_like, promote_args
from wengert.tensors.scalar_arguments import check_positive, check_real, is_constant_zero
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.utils.arguments import as_choice
from wengert.utils.habit_hooks import explains_arguments

_REDUCTIONS = ("mean", "sum", "none")
_PROBABILITY_TOLERANCE = 0.02  # targets may have been rounded to half precision, or to two digits
_MIN_SIZE_TO_DETECT_SWAP = 8  # fewer predictions may look like labels by chance


def _reduce(losses: Tensor, reduction: str, caller: str) -> Tensor:
    as_choice(reduction, _REDUCTIONS, caller, "reduction")
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def _as_predictions_and_targets(predictions: ArrayLike, targets: ArrayLike, caller: str) -> tuple[Tensor, Tensor]:
    """Return both as tensors in the dtype of the predictions.

    The targets must be a scalar or have the same shape, since broadcasting `(n, 1)` with `(n,)` is a common mistake.
    """
    x = as_inexact(predictions, caller)
    if x is not predictions and not is_inexact(result_dtype(caller, [predictions])):
        # Integer predictions become float32 by default, which would round float64 targets.
        x, _ = promote_args(caller, predictions, targets, inexact=True)
    y = as_tensor_like(x, targets, caller, x.dtype)
    if y.shape not in (x.shape, ()):
        raise ValueError(f"{caller}: predictions of shape {x.shape} need targets of the same shape, not {y.shape}")
    return x, y


def _as_weights(weight: ArrayLike | None, predictions: Tensor, caller: str, argument: str) -> Tensor | int:
    """Return `weight` as a tensor that broadcasts to the predictions, or the number 1 if it is None."""
    if weight is None:
        return 1
    weights = as_tensor_like(predictions, weight, caller, predictions.dtype)
    if not broadcasts_to(weights.shape, predictions.shape):
        raise ValueError(
            f"{caller}: {argument} of shape {weights.shape} does not broadcast to shape {predictions.shape}"
        )
    return weights


def _weigh(weight: Tensor | float, loss: Tensor) -> Tensor:
    """Return `weight * loss`, where a weight of 0 gives 0 even if the loss is inf or NaN."""
    return weight * where((weight == 0) & ~isfinite(loss), 0, loss)


def _raise_if_any(is_wrong: Tensor, caller: str, reason: str) -> None:
    raise_if(is_wrong.any(), f"{caller}: {reason}")


def _is_all_zeros_and_ones(x: Tensor) -> Tensor:
    return ((x == 0) | (x == 1)).all()


def _check_not_swapped(predictions: Tensor, targets: Tensor, caller: str) -> None:
    """Raise if the predictions look like binary labels, and the targets look like the output of a model."""
    # The targets are a scalar, or have the shape of the predictions. A scalar is too small for this check.
    is_large = derive(ge, targets.size, _MIN_SIZE_TO_DETECT_SWAP)
    if has_history(predictions) or provably_equal(is_large, False) or not targets.size:
        return
    y = targets.detach()
    # Smoothed labels have only two distinct values, so a third value between them suggests a model's output.
    # If a symbolic size turns out to be small, `1 - is_large` is 1. No target then lies between the bounds.
    has_intermediate_values = ((y > maximum(y.min(), 1 - is_large)) & (y < minimum(y.max(), 1))).any()
    # A model that starts at zero, or has collapsed, may well predict only 0 or only 1.
    has_both_labels = _is_all_zeros_and_ones(predictions) & (predictions.min() < predictions.max())
    _raise_if_any(
        has_both_labels & has_intermediate_values,
        caller,
        "the predictions are all zeros and ones, as labels are, and the targets are not; pass the targets second, or "
        "clip the predictions if they are meant",
    )


def _reduce_binary_losses(
    losses: Tensor, targets: Tensor, weights: Tensor | int, reduction: str, caller: str
) -> Tensor:
    """Check the range of the targets, and weigh and reduce the losses. An element of weight 0 may have any target."""
    is_out_of_range = (targets < -_PROBABILITY_TOLERANCE) | (targets > 1 + _PROBABILITY_TOLERANCE)
    if reduction == "none":  # do not raise, since the caller may still mask these elements
        losses = losses * where(is_out_of_range, math.nan, ones((), dtype=losses.dtype, device=losses.device))
    else:
        _raise_if_any(
            is_out_of_range & (weights != 0) if isinstance(weights, Tensor) else is_out_of_range,
            caller,
            "a target lies outside 0 to 1; scale the targets to that range, and pass them second, after the "
            "predictions. To ignore an example, give it a weight of 0",
        )
    return _reduce(_weigh(weights, losses) if isinstance(weights, Tensor) else losses, reduction, caller)


@computes_half_in_float32
def mse_loss(predictions: ArrayLike, targets: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """Return the mean of `abs(predictions - targets) ** 2`.

    Args:
        predictions: Real or complex numbers, of any shape.
        targets: An array of the same shape, or a scalar. Other shapes raise instead of broadcasting.
        reduction: "mean" or "sum" over all elements, or "none" for the loss of each element.

    >>> wg.nn.mse_loss(wg.tensor([1.0, 3.0]), wg.tensor([1.0, 0.0]))
    Tensor(4.5, dtype=float32)
    """
    x, y = _as_predictions_and_targets(predictions, targets, "mse_loss")
    error = x - y
    parts = [error.real, error.imag] if error.dtype.kind == "c" else [error]
    if as_choice(reduction, _REDUCTIONS, "mse_loss", "reduction") != "mean":
        return _reduce(reduce(add, [part * part for part in parts]), reduction, "mse_loss")
    # Scaling by a power of two is exact, and keeps the squares from overflowing where their mean does not.
    scale = 0.5 ** derive(int.bit_length, error.size, low=0)
    return reduce(add, [part * (part * scale) for part in parts]).sum() / (error.size * scale)


@computes_half_in_float32
def huber_loss(predictions: ArrayLike, targets: ArrayLike, *, delta: float = 1.0, reduction: str = "mean") -> Tensor:
    """Return the Huber loss, which is less sensitive to outliers than the squared error.

    It is `0.5 * error**2` where `abs(error) <= delta`, and `delta * (abs(error) - 0.5 * delta)` elsewhere.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape, or a scalar.
        delta: The positive error at which the loss changes from quadratic to linear.
        reduction: "mean" or "sum" over all elements, or "none" for the loss of each element.

    >>> wg.nn.huber_loss(wg.tensor([0.5, 10.0]), 0.0, reduction="none").tolist()
    [0.125, 9.5]
    """
    x, y = _as_predictions_and_targets(predictions, targets, "huber_loss")
    check_positive(delta, "huber_loss", "delta")
    error = x - y
    losses = where(abs(error) <= delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))
    return _reduce(losses, reduction, "huber_loss")


@computes_half_in_float32
def binary_cross_entropy_with_logits(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the binary cross-entropy between `sigmoid(logits)` and `targets`.

    Args:
        logits: Unnormalized scores, of any shape.
        targets: Numbers from 0 to 1, in the same shape. A target out of range raises, unless its weight is 0. With
            `reduction="none"` it gives a loss of NaN instead, which `where` can mask.
        weight: A factor for each loss, which broadcasts to the shape of `logits`.
        pos_weight: A factor for the term of the positive class, which broadcasts to the shape of `logits`.
        reduction: "mean" or "sum" over all elements, or "none" for the loss of each element.

    >>> wg.nn.binary_cross_entropy_with_logits(wg.zeros(2), wg.tensor([0.0, 1.0]))
    Tensor(0.6931472, dtype=float32)
    """
    caller = "binary_cross_entropy_with_logits"
    z, y = _as_predictions_and_targets(logits, targets, caller)
    _check_not_swapped(z, y, caller)
    positive_term = _weigh(_as_weights(pos_weight, z, caller, "pos_weight") * y, softplus(-z))
    losses = positive_term + _weigh(1 - y, softplus(z))
    return _reduce_binary_losses(losses, y, _as_weights(weight, z, caller, "weight"), reduction, caller)


@explains_arguments
def binary_cross_entropy(
    probabilities: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None, reduction: str = "mean"
) -> Tensor:
    """Return the mean of `-targets * log(probabilities) - (1 - targets) * log(1 - probabilities)`.

    Prefer `binary_cross_entropy_with_logits`, which is more accurate. Here `log(0)` counts as -100, and has a large but
    finite derivative, so that a model can recover from a prediction that is certain and wrong.

    Args:
        probabilities: Numbers from 0 to 1, of any shape.
        targets: Numbers from 0 to 1, in the same shape, as for `binary_cross_entropy_with_logits`.
        weight: A factor for each loss, which broadcasts to the shape of `probabilities`.
        reduction: "mean" or "sum" over all elements, or "none" for the loss of each element.

    >>> wg.nn.binary_cross_entropy(wg.tensor([0.5, 0.5]), wg.tensor([0.0, 1.0]))
    Tensor(0.6931472, dtype=float32)
    """
    original_dtype = as_tensor(probabilities, "binary_cross_entropy").dtype
    return _binary_cross_entropy(probabilities, targets, original_dtype, weight=weight, reduction=reduction)


@computes_half_in_float32
def _binary_cross_entropy(
    probabilities: ArrayLike, targets: ArrayLike, original_dtype: DType, *, weight: ArrayLike | None, reduction: str
) -> Tensor:
    """Compute the loss. `original_dtype` is the dtype that the probabilities had before half precision was widened."""
    caller = "binary_cross_entropy"
    p, y = _as_predictions_and_targets(probabilities, targets, caller)
    _raise_if_any(
        (p < 0) | (p > 1), caller, "a probability lies outside 0 to 1; for logits use binary_cross_entropy_with_logits"
    )
    # Even in a small batch, the arguments look swapped if the probabilities are integers, or if only the targets have
    # autograd history.
    if p.ndim and (not is_inexact(original_dtype) or (has_history(y) and not has_history(p))):
        reason = "the probabilities are constant zeros and ones; pass the targets second, or clip these if meant"
        _raise_if_any(_is_all_zeros_and_ones(p) & ~_is_all_zeros_and_ones(y), caller, reason)
    _check_not_swapped(p, y, caller)
    weights = _as_weights(weight, p, caller, "weight")

    # At 0 and 1, use the derivative at the nearest representable probability. `gap_above_0` and `gap_below_1` are the
    # distances to those probabilities. The gradient that reaches the input of a preceding sigmoid then stays below 1.
    info = float_info(original_dtype if is_inexact(original_dtype) else p.dtype)
    # The floor of 1e-12, which PyTorch also uses, keeps the derivative `1 / gap` far from overflow.
    gap_above_0 = max(float(info.smallest_subnormal), 1e-12)
    gap_below_1 = max(float(info.epsneg), 1e-12)
    # Below this threshold the derivative `weight / p` would overflow, so the derivative at the threshold is used.
    threshold = float(float_info(p.dtype).tiny) * (maximum(weights.detach(), 1) if isinstance(weights, Tensor) else 1)
    exact_log_p = log(p)
    detached_p = p.detach()
    # `p / gap_above_0` and `p - detached_p` are 0 where they are used. They only supply the derivative.
    capped_log_p = where(p == 0, p / gap_above_0 - 100, exact_log_p.detach() + (p - detached_p) / threshold)
    log_p = where(p < threshold, capped_log_p, exact_log_p)
    log_1_minus_p = where(p == 1, (1 - p) / gap_below_1 - 100, log1p(-p))
    return _reduce_binary_losses(-y * log_p - (1 - y) * log_1_minus_p, y, weights, reduction, caller)


@computes_half_in_float32
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """Return the negative log probability that `softmax(logits)` gives to the correct class.

    Args:
        logits: Unnormalized scores, `(..., classes)`. Unlike in PyTorch, the classes are always on the last axis.
        labels: Either the correct class of each example, as integers of shape `(...)`, or the probability of each
            class, `(..., classes)`. An example whose probabilities are all 0 has a loss of 0.
        weight: A weight for each class, `(classes,)`. With integer labels, the mean is then a weighted mean.
        ignore_index: An integer label whose examples are left out. If all examples are left out, the mean is 0.
        label_smoothing: The fraction of each label's probability that is spread evenly over all classes.
        reduction: "mean" or "sum" over the examples, or "none" for the loss of each example, `(...)`.

    >>> wg.nn.cross_entropy(wg.zeros((3, 2)), wg.tensor([0, 1, 1]))
    Tensor(0.6931472, dtype=float32)
    """
    caller = "cross_entropy"
    scores = as_inexact(logits, caller)
    targets = as_tensor_like(scores, labels, caller)
    check_real(label_smoothing, caller, "label_smoothing", 0, 1)
    are_probabilities = is_inexact(targets.dtype) and targets.shape == scores.shape and ignore_index is None
    if targets.dtype.kind not in "iu" and not are_probabilities:
        raise TypeError(
            f"{caller}: labels must be class numbers, not {targets.dtype}; convert with astype or argmax. "
            f"Probabilities need the shape of the logits, {scores.shape}, and no ignore_index. The logits come first"
        )
    if not scores.ndim or (targets.shape != scores.shape[:-1] and not are_probabilities):
        raise ValueError(
            f"{caller}: logits of shape {scores.shape} need labels of shape {scores.shape[:-1]}, not "
            f"{targets.shape}; the logits come first, and their last axis holds the classes"
        )
    num_classes = scores.shape[-1]
    class_losses = -log_softmax(scores)  # the loss of each example, for each class that might be the correct one
    weights = None if weight is None else as_tensor_like(scores, weight, caller, scores.dtype)
    if weights is not None:
        if weights.shape != (num_classes,):
            raise ValueError(
                f"{caller}: weight must have shape {(num_classes,)}, one for each class, not {weights.shape}"
            )
        class_losses = _weigh(weights, class_losses)

    if are_probabilities:
        probabilities = as_tensor_like(scores, labels, caller, scores.dtype)
        _check_label_probabilities(probabilities, scores)
        smoothed = probabilities * (1 - label_smoothing) + label_smoothing / num_classes
        return _reduce(_weigh(smoothed, class_losses).sum(-1), reduction, caller)

    is_counted = None if ignore_index is None else targets != as_int(ignore_index, caller, "ignore_index")
    classes = _as_class_indices(targets if is_counted is None else where(is_counted, targets, 0), num_classes)
    losses = where(one_hot_mask(classes, num_classes), class_losses, 0).sum(-1)
    if not is_constant_zero(label_smoothing):
        losses = _weigh(1 - label_smoothing, losses) + _weigh(label_smoothing, class_losses.mean(-1))
    if is_counted is not None:
        losses = where(is_counted, losses, 0)
    if reduction != "mean" or (is_counted is None and weights is None):
        return _reduce(losses, reduction, caller)
    example_weights = 1 if weights is None else weights[classes]
    total_weight = where(True if is_counted is None else is_counted, example_weights, 0).sum()
    return (losses / where(total_weight == 0, 1, total_weight)).sum()


def _check_label_probabilities(labels: Tensor, logits: Tensor) -> None:
    """Raise unless each row of `labels` is a probability distribution or all zeros, and the arguments are in order."""
    totals = labels.detach().sum(-1, keepdims=True)
    _raise_if_any(
        (labels < 0) | ((abs(totals - 1) > _PROBABILITY_TOLERANCE) & (totals != 0)),
        "cross_entropy",
        "labels in the shape of the logits must be probabilities that sum to 1 over the last axis; pass the logits "
        "first and the labels second, with the classes last, or divide the labels by their sum",
    )
    # In Keras's order, one-hot labels come first and a softmax's output second, which passes the check above. The
    # logits of a single example may be one-hot by chance, so only a batch of several is tested.
    if logits.size > logits.shape[-1]:
        _raise_if_any(
            _is_all_zeros_and_ones(logits) & (logits.detach().sum(-1) == 1).all() & ~_is_all_zeros_and_ones(labels),
            "cross_entropy",
            "the logits are one-hot, as labels are; pass the logits first, or logits - 1 if these are meant",
        )


def _as_class_indices(labels: Tensor, count: int) -> Tensor:
    """Return `labels` as int64, and raise an IndexError unless all lie from 0 to `count - 1`."""
    message = "cross_entropy: label {} is out of range for {} classes; use 0 to {}, or ignore_index"
    return check_in_range(labels, count - 1, IndexError, message, "cross_entropy", details=[count, count - 1])
