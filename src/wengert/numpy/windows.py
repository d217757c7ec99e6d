"""The symmetric windows of signal processing. Each has `M` points of float64."""

# ruff: noqa: N803
from __future__ import annotations

import math
from collections.abc import Callable

from wengert import special
from wengert.arrays.creation import arange, ones
from wengert.arrays.elementwise import cos, sqrt
from wengert.core.dtypes import float64
from wengert.numpy.arguments import as_array
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = ["bartlett", "blackman", "hamming", "hanning", "kaiser"]


def _window(M: float, profile: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `profile` at `M` evenly spaced points from -1 to 1. A window of one point is 1."""
    count = M if isinstance(M, int) else float(M)
    if count <= 1:
        return ones(int(count == 1))
    return profile(arange(1 - count, count, 2, dtype=float64) / (count - 1))


@numpy_function
def bartlett(M: float) -> Tensor:
    """Return the triangular window, which is 0 at both ends."""
    return _window(M, lambda t: 1 - abs(t))


@numpy_function
def blackman(M: float) -> Tensor:
    """Return the Blackman window, a sum of three cosines."""
    return _window(M, lambda t: 0.42 + 0.5 * cos(math.pi * t) + 0.08 * cos(2 * math.pi * t))


@numpy_function
def hamming(M: float) -> Tensor:
    """Return the Hamming window, a raised cosine that is 0.08 at both ends."""
    return _window(M, lambda t: 0.54 + 0.46 * cos(math.pi * t))


@numpy_function
def hanning(M: float) -> Tensor:
    """Return the Hann window, a raised cosine that is 0 at both ends."""
    return _window(M, lambda t: 0.5 + 0.5 * cos(math.pi * t))


@numpy_function
def kaiser(M: float, beta: ArrayLike) -> Tensor:
    """Return the Kaiser window, which narrows as `beta` grows. It is differentiable with respect to `beta`."""
    shape = as_array(beta, "kaiser", float64)
    return _window(M, lambda t: special.i0(shape * sqrt(1 - t * t)) / special.i0(shape))
