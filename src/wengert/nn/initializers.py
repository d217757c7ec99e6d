"""Initial values for weights.

An initializer is a function `(key, shape, dtype) -> Tensor`, which layers take as `weight_init`. `zeros` and `ones` are
initializers themselves. Each of the other functions returns an initializer.

A weight has the shape `(*window, inputs, outputs)`, where only a convolution has a window. Its `fan_in` is `inputs`,
and its `fan_out` is `outputs`, each multiplied by the number of elements in the window.

>>> wg.nn.Dense(4, weight_init=wg.nn.initializers.he_normal(), input_size=3).weight.shape
(3, 4)
"""

from __future__ import annotations

import math
from collections.abc import Callable

from wengert import linalg, random
from wengert.arrays import creation
from wengert.arrays.elementwise import where
from wengert.core.dtypes import DTypeLike, compute_dtype
from wengert.core.shapes import Shape
from wengert.random.distributions import dtype_for
from wengert.tensors.operands import ArrayLike
from wengert.tensors.scalar_arguments import check_real
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice
from wengert.utils.habit_hooks import explain_missing_names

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
_TRUNCATED_NORMAL_STDDEV = 0.87962566103423978  # of a standard normal that is truncated to the range from -2 to 2


def zeros(key: ArrayLike, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    """Return zeros. This is an initializer itself, so pass it without calling it: `weight_init=zeros`."""
    return creation.zeros(shape, dtype=dtype)


def ones(key: ArrayLike, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
    """Return ones. This is an initializer itself, so pass it without calling it: `weight_init=ones`."""
    return creation.ones(shape, dtype=dtype)


def _make_initializer(draw: Callable[[ArrayLike, Shape, DTypeLike], Tensor]) -> Initializer:
    """Return an initializer that calls `draw`. Half-precision values are drawn in float32, and then rounded."""

    def initializer(key: ArrayLike, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
        result_dtype = dtype_for(dtype, "initializer")
        return draw(key, tuple(shape), compute_dtype(result_dtype)).astype(result_dtype)

    return initializer


def constant(value: ArrayLike) -> Initializer:
    """Return an initializer that fills the weight with `value`, a number or an array that broadcasts to its shape.

    >>> wg.nn.initializers.constant(0.5)(wg.random.key(0), (1, 2)).tolist()
    [[0.5, 0.5]]
    """
    return _make_initializer(lambda key, shape, dtype: creation.zeros(shape, dtype=dtype) + value)


def normal(stddev: float = 0.01) -> Initializer:
    """Return an initializer that draws from a normal distribution with mean 0 and standard deviation `stddev`."""
    check_real(stddev, "normal", "stddev")
    return _make_initializer(lambda key, shape, dtype: stddev * random.normal(key, shape, dtype))


def uniform(bound: float = 0.01) -> Initializer:
    """Return an initializer that draws uniformly between `-bound` and `bound`."""
    check_real(bound, "uniform", "bound", 0)
    return _make_initializer(lambda key, shape, dtype: random.uniform(key, shape, dtype, -bound, bound))


def variance_scaling(scale: float, mode: str, distribution: str) -> Initializer:
    """Return an initializer that draws values with mean 0 and variance `scale / fan`.

    Args:
        scale: The numerator of the variance.
        mode: What `fan` is: "fan_in", "fan_out", or "fan_avg" for their mean.
        distribution: "normal", "uniform" or "truncated_normal". The last is cut off at two standard deviations, and
            then widened to have the requested variance.

    >>> init = wg.nn.initializers.variance_scaling(2.0, "fan_out", "uniform")
    >>> init(wg.random.key(0), (3, 3, 8, 16)).shape
    (3, 3, 8, 16)
    """
    fan_in_weights = {"fan_in": 1.0, "fan_out": 0.0, "fan_avg": 0.5}
    check_real(scale, "variance_scaling", "scale", 0)
    as_choice(mode, fan_in_weights, "variance_scaling", "mode")
    as_choice(distribution, ("normal", "truncated_normal", "uniform"), "variance_scaling", "distribution")

    def draw(key: ArrayLike, shape: Shape, dtype: DTypeLike) -> Tensor:
        _check_weight_shape(shape, "variance_scaling")
        *window, inputs, outputs = shape
        fan = math.prod(window) * (fan_in_weights[mode] * inputs + (1 - fan_in_weights[mode]) * outputs)
        stddev = math.sqrt(scale / max(fan, 1))
        if distribution == "uniform":
            return random.uniform(key, shape, dtype, -1, 1) * (math.sqrt(3) * stddev)
        if distribution == "normal":
            return random.normal(key, shape, dtype) * stddev
        return random.truncated_normal(key, -2, 2, shape, dtype) * (stddev / _TRUNCATED_NORMAL_STDDEV)

    return _make_initializer(draw)


def glorot_uniform() -> Initializer:
    """Return a uniform initializer with variance `2 / (fan_in + fan_out)`. It is the default of most layers."""
    return variance_scaling(1, "fan_avg", "uniform")


def glorot_normal() -> Initializer:
    """Return a truncated normal initializer with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling(1, "fan_avg", "truncated_normal")


def he_uniform() -> Initializer:
    """Return a uniform initializer with variance `2 / fan_in`, which suits layers that are followed by `relu`."""
    return variance_scaling(2, "fan_in", "uniform")


def he_normal() -> Initializer:
    """Return a truncated normal initializer with variance `2 / fan_in`, which suits layers followed by `relu`."""
    return variance_scaling(2, "fan_in", "truncated_normal")


def lecun_normal() -> Initializer:
    """Return a truncated normal initializer with variance `1 / fan_in`."""
    return variance_scaling(1, "fan_in", "truncated_normal")


def orthogonal(scale: float = 1.0) -> Initializer:
    """Return an initializer that draws a random orthogonal matrix, multiplied by `scale`.

    The weight's last axis gives the columns, and its other axes together give the rows. The columns are orthonormal,
    unless there are fewer rows than columns, in which case the rows are.

    >>> w = wg.nn.initializers.orthogonal()(wg.random.key(0), (5, 3))
    >>> np.allclose(w.T @ w, np.eye(3), atol=1e-5)
    True
    """
    check_real(scale, "orthogonal", "scale")

    def draw(key: ArrayLike, shape: Shape, dtype: DTypeLike) -> Tensor:
        _check_weight_shape(shape, "orthogonal")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = linalg.qr(random.normal(key, (max(rows, columns), min(rows, columns)), dtype))
        q = where(linalg.diagonal(r) < 0, -q, q)  # fixing the signs makes every orthogonal matrix equally likely
        return scale * (q.T if rows < columns else q).reshape(shape)

    return _make_initializer(draw)


def _check_weight_shape(shape: Shape, caller: str) -> None:
    if len(shape) < 2:
        raise ValueError(f"{caller}: shape {shape} needs an axis of inputs and one of outputs")


explain_missing_names(__name__)
