"""Initial values for weights. An initializer is a function of a key, a shape and a dtype.

`zeros` and `ones` are initializers, and the other functions return one. A weight's last axis holds the outputs, the one
before it the inputs, and any others a convolution's window.
"""

import math
from collections.abc import Callable

from wengert import linalg, random
from wengert.arrays import creation
from wengert.arrays.elementwise import where
from wengert.core.dtypes import DTypeLike, compute_dtype
from wengert.core.shapes import Shape
from wengert.random.distributions import dtype_for
from wengert.tensors.operands import ArrayLike
from wengert.tensors.scalar_arguments import real
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "normal",
    "ones",
    "orthogonal",
    "uniform",
    "variance_scaling",
    "zeros",
]

Initializer = Callable[[ArrayLike, Shape, DTypeLike | None], Tensor]
_TRUNCATED_DEVIATION = 0.87962566103423978  # of a standard normal that is cut at 2


def zeros(key: ArrayLike, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    """An initializer itself, to be passed without a call."""
    return creation.zeros(shape, dtype=dtype)


def ones(key: ArrayLike, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    """An initializer itself, to be passed without a call."""
    return creation.ones(shape, dtype=dtype)


def _drawn(draw: Callable[[ArrayLike, Shape, DTypeLike], Tensor]) -> Initializer:
    """Halves are drawn in float32."""

    def initializer(key: ArrayLike, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
        chosen = dtype_for(dtype, "initializer")
        return draw(key, tuple(shape), compute_dtype(chosen)).astype(chosen)

    return initializer


def constant(value: ArrayLike) -> Initializer:
    """`value`, broadcast to the shape."""
    return _drawn(lambda key, shape, dtype: creation.zeros(shape, dtype=dtype) + value)


def normal(stddev: float = 0.01) -> Initializer:
    """Normal around 0."""
    real(stddev, "normal", "stddev")
    return _drawn(lambda key, shape, dtype: stddev * random.normal(key, shape, dtype))


def uniform(bound: float = 0.01) -> Initializer:
    """Uniform between `-bound` and `bound`."""
    real(bound, "uniform", "bound", 0)
    return _drawn(lambda key, shape, dtype: random.uniform(key, shape, dtype, -bound, bound))


def variance_scaling(scale: float, mode: str, distribution: str) -> Initializer:
    """With variance `scale / fan`.

    Args:
        scale: The variance for a fan of 1.
        mode: Which fan: "fan_in", "fan_out" or "fan_avg".
        distribution: "normal", "truncated_normal" or "uniform".
    """
    shares = {"fan_in": 1.0, "fan_out": 0.0, "fan_avg": 0.5}
    real(scale, "variance_scaling", "scale", 0)
    as_choice(mode, shares, "variance_scaling", "mode")
    as_choice(distribution, ("normal", "truncated_normal", "uniform"), "variance_scaling", "distribution")

    def draw(key: ArrayLike, shape: Shape, dtype: DTypeLike) -> Tensor:
        *window, inputs, outputs = _matrix_like(shape, "variance_scaling")
        fan = math.prod(window) * (shares[mode] * inputs + (1 - shares[mode]) * outputs)
        deviation = math.sqrt(scale / max(fan, 1))
        if distribution == "uniform":
            return random.uniform(key, shape, dtype, -1, 1) * (math.sqrt(3) * deviation)
        if distribution == "normal":
            return random.normal(key, shape, dtype) * deviation
        return random.truncated_normal(key, -2, 2, shape, dtype) * (deviation / _TRUNCATED_DEVIATION)

    return _drawn(draw)


def glorot_uniform() -> Initializer:
    """The default of most layers."""
    return variance_scaling(1, "fan_avg", "uniform")


def glorot_normal() -> Initializer:
    """Truncated normal, with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling(1, "fan_avg", "truncated_normal")


def he_uniform() -> Initializer:
    """Keeps the variance through `relu`."""
    return variance_scaling(2, "fan_in", "uniform")


def he_normal() -> Initializer:
    """Truncated normal, with variance `2 / fan_in`."""
    return variance_scaling(2, "fan_in", "truncated_normal")


def lecun_normal() -> Initializer:
    """Truncated normal, with variance `1 / fan_in`."""
    return variance_scaling(1, "fan_in", "truncated_normal")


def orthogonal(scale: float = 1.0) -> Initializer:
    """With the last axis as columns: orthonormal columns, or rows if those are fewer, times `scale`."""
    real(scale, "orthogonal", "scale")

    def draw(key: ArrayLike, shape: Shape, dtype: DTypeLike) -> Tensor:
        rows, columns = math.prod(_matrix_like(shape, "orthogonal")[:-1]), shape[-1]
        q, r = linalg.qr(random.normal(key, (max(rows, columns), min(rows, columns)), dtype))
        q = where(linalg.diagonal(r) < 0, -q, q)  # which makes every such matrix equally likely
        return scale * (q.T if rows < columns else q).reshape(shape)

    return _drawn(draw)


def _matrix_like(shape: Shape, caller: str) -> Shape:
    if len(shape) < 2:
        raise ValueError(f"{caller}: shape {shape} needs an axis of inputs and one of outputs")
    return shape
