"""Loss functions."""

import numpy as np

from wengert.api.elementwise import where
from wengert.api.precision import rounded_once
from wengert.core.dtypes import int64
from wengert.nn.activations import log_softmax
from wengert.ops.gathering import checked
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, as_tensor, wrap


@rounded_once
def cross_entropy(logits: ArrayLike, labels: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """The negative log probability that `softmax(logits)` gives to the right class.

    Args:
        logits: Unnormalised scores, with the classes on the last axis.
        labels: The right class of each example: integers, in the shape of `logits` without its last axis.
        reduction: "mean" or "sum" over the examples, or "none" for the loss of each.

    >>> wg.nn.cross_entropy(wg.zeros((3, 2)), wg.tensor([0, 1, 1]))
    Tensor(0.6931472, dtype=float32)
    """
    scores, chosen = as_tensor(logits, "cross_entropy"), to_value(labels, "cross_entropy")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'cross_entropy: reduction must be "mean", "sum" or "none", not {reduction!r}')
    if chosen.dtype.kind not in "iu":
        raise TypeError(
            f"cross_entropy: labels must be class numbers, not {chosen.dtype}; convert with astype or argmax"
        )
    if not scores.ndim or chosen.shape != scores.shape[:-1]:
        raise ValueError(
            f"cross_entropy: logits of shape {scores.shape} need labels of shape {scores.shape[:-1]}, not "
            f"{chosen.shape}; the last axis of the logits holds the classes"
        )
    classes = scores.shape[-1]
    message = f"cross_entropy: label {{}} is out of range for {classes} classes; use 0 to {classes - 1}"
    is_label = wrap(checked(chosen, 0, classes - 1, IndexError, message))[..., None] == np.arange(classes, dtype=int64)
    losses = where(is_label, -log_softmax(scores), 0).sum(-1)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
