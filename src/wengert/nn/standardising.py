"""Normalisation by the statistics of the input itself, whose last axis holds the features."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from wengert.arrays.elementwise import maximum, minimum, sqrt
from wengert.arrays.precision import rounded_once
from wengert.core.dtypes import float_info
from wengert.core.shapes import as_positive_int
from wengert.core.values import Tracer
from wengert.interpreters.recording import detached
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.scalar_arguments import one_number
from wengert.tensors.tensor import Tensor, wrap

Moments = tuple[Tensor, Tensor]  # a mean and a variance
_OFFSET = 8  # standard deviations from 0, beyond which the rounding of a mean shows in the result


def as_features(x: ArrayLike, eps: float, caller: str, least: int = 1) -> Tensor:
    one_number(eps, caller, "eps")
    x = as_inexact(x, caller)
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: dtype {x.dtype} is not supported; normalise the real and imaginary parts")
    if x.ndim < least:
        raise ValueError(
            f"{caller}: the input must be ({'batch, ' * (least > 1)}..., features), not of shape {x.shape}"
        )
    return x


def per_feature(values: ArrayLike, x: Tensor, caller: str, argument: str) -> Tensor:
    """One value for each feature of `x`."""
    found = wrap(to_value(values, caller, x.dtype))
    if found.shape != x.shape[-1:]:
        raise ValueError(f"{caller}: for shape {x.shape}, {argument} must have shape {x.shape[-1:]}, not {found.shape}")
    return found


def scale_and_shift(x: Tensor, weight: ArrayLike | None, bias: ArrayLike | None, caller: str) -> Tensor:
    x = x if weight is None else x * per_feature(weight, x, caller, "weight")
    return x if bias is None else x + per_feature(bias, x, caller, "bias")


def _scale(size: Tensor, eps: float) -> Tensor:
    """A factor for numbers up to `size`, after which neither their squares nor `eps` under- or overflow."""
    info = float_info(size.dtype)
    least, most = float(info.tiny), float(info.eps / info.tiny)  # whose reciprocals are normal numbers too
    return (1 / minimum(maximum(size, abs(eps) ** 0.5 + least), most)).detach()


def _is_eager(x: Tensor) -> bool:
    """Whether Python can read what is computed from `x` without a guard or a wait for a device."""
    return not isinstance(detached(to_value(x, "normalisation")), Tracer)


def _array(x: Tensor) -> np.ndarray:
    return np.asarray(detached(to_value(x, "normalisation")))


def _is_moderate(square: Tensor) -> bool:
    """Whether nothing has under- or overflowed in these mean squares, or will in the derivatives of their roots."""
    least, values = float(float_info(square.dtype).tiny) ** 0.25, _array(square)
    return bool(least < values.min(initial=1) and values.max(initial=1) < 1 / least)


def _centred(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the variance."""
    centred = x - (mean := x.mean(axes, keepdims=True))
    return centred, mean, (centred * centred).mean(axes, keepdims=True)


def standardised(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Callable[[float], Moments]]:
    """The result, and a function that gives a multiple of the mean and of the variance.

    Eager code first tries the plain formula, which saves several passes over `x`.
    """
    if _is_eager(x):
        centred, mean, variance = _centred(x, axes)
        if _is_moderate(square := variance + eps) and (abs(_array(mean)) <= _OFFSET * np.sqrt(_array(variance))).all():
            return centred * (1 / sqrt(square)), lambda share: (share * mean, share * variance)
    return _standardised_at_any_scale(x, axes, eps)


def _standardised_at_any_scale(
    x: Tensor, axes: tuple[int, ...], eps: float
) -> tuple[Tensor, Callable[[float], Moments]]:
    """`standardised`, however far from 0 and however large or small `x` is.

    The result depends on neither the origin nor the unit of `x`, so both are chosen for accuracy. The origin is the
    point of the range that is nearest to 0, which makes a constant exactly 0.
    """
    values = x.detach()
    low, high = (values.min(axes, keepdims=True), values.max(axes, keepdims=True)) if x.size else (values, values)
    origin, scale = minimum(maximum(low, 0), high), _scale(high - low, eps)
    centred, mean, variance = _centred((x - origin) * scale, axes)

    def moments(share: float) -> Moments:
        return share * (origin + mean / scale), share * variance / scale / scale

    return centred * (1 / sqrt(variance + eps * scale * scale)), moments


def _refuse_shape(weight: ArrayLike | None, x: Tensor, caller: str) -> None:
    if (
        isinstance(weight, tuple | list)
        and all(type(n) is int for n in weight)
        and tuple(weight) == x.shape[-len(weight) :]
    ):
        raise TypeError(
            f"{caller}: the second argument is the weight, but {weight} is PyTorch's normalized_shape; leave it out, "
            "since the last axis is normalised"
        )


@rounded_once
def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Tensor:
    """`x` with mean 0 and variance 1 along its last axis, times `weight`, plus `bias`."""
    x = as_features(x, eps, "layer_norm")
    _refuse_shape(weight, x, "layer_norm")
    return scale_and_shift(standardised(x, (-1,), eps)[0], weight, bias, "layer_norm")


@rounded_once
def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> Tensor:
    """`x` over the root of its mean square along the last axis, times `weight`."""
    x = as_features(x, eps, "rms_norm")
    _refuse_shape(weight, x, "rms_norm")
    if _is_eager(x) and _is_moderate(square := (x * x).mean(-1, keepdims=True) + eps):
        return scale_and_shift(x * (1 / sqrt(square)), weight, None, "rms_norm")
    scale = _scale(abs(x.detach()).max(-1, keepdims=True) if x.size else x, eps)
    scaled = x * scale
    square = (scaled * scaled).mean(-1, keepdims=True)
    return scale_and_shift(scaled * (1 / sqrt(square + eps * scale * scale)), weight, None, "rms_norm")


@rounded_once
def group_norm(
    x: ArrayLike, groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Tensor:
    """`(batch, ..., channels)`, standardised within each example and each of `groups` runs of channels."""
    x = as_features(x, eps, "group_norm", 2)
    if x.shape[-1] % as_positive_int(groups, "group_norm", "groups"):
        raise ValueError(f"group_norm: the channels of shape {x.shape} cannot be cut into {groups} groups")
    parts = x.reshape(len(x), math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    return scale_and_shift(standardised(parts, (1, 3), eps)[0].reshape(x.shape), weight, bias, "group_norm")
