"""The arithmetic of the normalization layers, made accurate for inputs of any magnitude.

The textbook formula `(x - mean) / sqrt(variance + eps)` fails in float32 in two ways. For values near 1e30 the variance
overflows. For values such as 1e6 + noise, the rounding error of the mean is as large as the noise. The robust formulas
here first shift and rescale `x`, which does not change the exact result.

Shifting and rescaling take extra passes over `x`. So eager code, which can inspect the mean and the variance, tries the
textbook formula first.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from wengert.arrays.elementwise import maximum, minimum, sqrt
from wengert.arrays.nn_primitives import host_array, is_concrete_on_host, lower_bound, upper_bound
from wengert.core.dtypes import float_info
from wengert.tensors.tensor import Tensor

# Given a factor, returns `factor * mean` and `factor * variance`. The product may be finite where the variance is not.
ScaledMoments = Callable[[float], tuple[Tensor, Tensor]]
# If the mean lies more than this many standard deviations from 0, its rounding error shows in the result.
_MAX_MEAN_IN_DEVIATIONS = 8


def standardize(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, ScaledMoments]:
    """Return `(x - mean) / sqrt(variance + eps)` over `axes`, and a function that computes the mean and variance."""
    if is_concrete_on_host(x):
        centered, mean, variance = _center(x, axes)
        mean_square = variance + eps
        if _is_in_safe_range(mean_square) and _is_near_zero(mean, variance):
            return centered * (1 / sqrt(mean_square)), lambda factor: (factor * mean, factor * variance)
    return _standardize_robustly(x, axes, eps)


def _standardize_robustly(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, ScaledMoments]:
    low, high = lower_bound(x, axes), upper_bound(x, axes)
    # Subtract the number from `low` to `high` that is nearest to 0. This turns a constant input into exact zeros.
    offset = minimum(maximum(low, 0), high)
    scale = _safe_scale(high - low, eps)
    centered, mean, variance = _center((x - offset) * scale, axes)

    def scaled_moments(factor: float) -> tuple[Tensor, Tensor]:
        return factor * (offset + mean / scale), factor * variance / scale / scale

    return centered * (1 / sqrt(variance + eps * scale * scale)), scaled_moments


def divide_by_rms(x: Tensor, eps: float) -> Tensor:
    """Return `x / sqrt(mean(x**2) + eps)`, with the mean taken over the last axis."""
    if is_concrete_on_host(x):
        mean_square = (x * x).mean(-1, keepdims=True) + eps
        if _is_in_safe_range(mean_square):
            return x * (1 / sqrt(mean_square))
    scale = _safe_scale(upper_bound(abs(x.detach()), -1), eps)
    scaled = x * scale
    mean_square = (scaled * scaled).mean(-1, keepdims=True)
    return scaled * (1 / sqrt(mean_square + eps * scale * scale))


def _center(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x - mean`, the mean and the variance."""
    mean = x.mean(axes, keepdims=True)
    centered = x - mean
    return centered, mean, (centered * centered).mean(axes, keepdims=True)


def _safe_scale(magnitude: Tensor, eps: float) -> Tensor:
    """Return a factor that brings the larger of `magnitude` and `sqrt(eps)` near 1, so that squaring is safe."""
    info = float_info(magnitude.dtype)
    # Between these bounds, neither a number nor its reciprocal is subnormal.
    smallest = float(info.tiny)
    largest = float(info.eps / info.tiny)
    return (1 / minimum(maximum(magnitude, abs(eps) ** 0.5 + smallest), largest)).detach()


def _is_in_safe_range(mean_square: Tensor) -> bool:
    """Return whether the values are so far from underflow and overflow that the backward pass is safe too."""
    # The fourth root leaves room for the higher powers of `mean_square` that the derivative of `1 / sqrt` computes.
    bound = float(float_info(mean_square.dtype).tiny) ** 0.25
    values = host_array(mean_square)
    return bool(bound < values.min(initial=1) and values.max(initial=1) < 1 / bound)


def _is_near_zero(mean: Tensor, variance: Tensor) -> bool:
    return bool((abs(host_array(mean)) <= _MAX_MEAN_IN_DEVIATIONS * np.sqrt(host_array(variance))).all())
