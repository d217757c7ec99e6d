"""Samplers that apply a formula to uniform random bits: uniform, normal, truncated normal, exponential and Bernoulli.

Half precision has too few bits for these formulas, so such samples are computed in float32 and then rounded.
"""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from wengert.arrays import elementwise as ew
from wengert.core import dtypes
from wengert.core.dtypes import DType, DTypeLike, as_dtype, bool_, compute_dtype, float32, kind
from wengert.core.shapes import Ints, Shape, as_shape, broadcast_shapes, broadcasts_to
from wengert.ops.pointwise import make_complex
from wengert.ops.special.error_function import erf, erfcx, erfinv
from wengert.ops.threefry import bernoulli_margin, unit_float
from wengert.random.compiled_draws import compiled_if_frequent, compiled_if_large
from wengert.random.keys import as_key, bits, cipher_inputs, split_unchecked
from wengert.tensors.operands import ArrayLike, default_float, result_dtype, to_value
from wengert.tensors.tensor import Tensor, unary, wrap
from wengert.utils.habit_hooks import explains_arguments

# An interval that starts more than this many standard deviations from the mean is sampled with `_tail_quantile`.
_TAIL_THRESHOLD = 1.5
_TAIL_NEWTON_STEPS = 8


def dtype_for(dtype: DTypeLike | None, caller: str, kinds: str = "f") -> DType:
    """Return the dtype of a sample, by default the default float. Raise unless its NumPy kind code is in `kinds`."""
    dtype = default_float() if dtype is None else as_dtype(dtype, caller)
    if kind(dtype) not in kinds:
        supported = "floats" if "f" in kinds else "integers"
        raise TypeError(f"{caller}: dtype {dtype} is not supported, only {supported} are")
    return dtype


def sample_shape(shape: Ints | None, caller: str, *parameters: Tensor) -> Shape:
    """Return the shape of a sample, by default the broadcast shape of the distribution's parameters."""
    parameter_shape = broadcast_shapes(caller, *[x.shape for x in parameters])
    sizes = parameter_shape if shape is None else as_shape(shape, caller)
    if not broadcasts_to(parameter_shape, sizes):
        raise ValueError(f"{caller}: parameters of shape {parameter_shape} do not broadcast to shape {sizes}")
    return sizes


def _as_parameters(caller: str, dtype: DType, *parameters: ArrayLike) -> list[Tensor]:
    return [wrap(to_value(x, caller, dtype)) for x in parameters]


def unit_uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Sample float32 or float64 uniformly from [0, 1). Every sample is a multiple of the dtype's epsilon."""
    return wrap(unit_float(dtype)(to_value(bits(key, shape, np.dtype(f"u{dtype.itemsize}")), "uniform")))


@compiled_if_frequent
def minus_uniform(key: Tensor, shape: Shape, p: Tensor) -> Tensor:
    """Return `p - u`, where `u` is the sample that `unit_uniform` gives for this key.

    A float32 `u` has only 23 random bits. It is extended to 46 bits here, so that a result near 0 is accurate.
    """
    if p.dtype != float32:
        return p - unit_uniform(key, shape, p.dtype)
    return wrap(bernoulli_margin(to_value(p, "uniform"), *cipher_inputs(key, shape)))


@compiled_if_large
def _standard_uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Like `unit_uniform`, but compiled if it is large. Other samplers are compiled whole, and call `unit_uniform`."""
    return unit_uniform(key, shape, dtype)


@compiled_if_large
def _uniform(key: Tensor, shape: Shape, dtype: DType, low: Tensor, high: Tensor) -> Tensor:
    scale = ew.isinf(high - low).astype(low.dtype) + 1  # 2 where `high - low` overflows, to halve both bounds
    u = unit_uniform(key, shape, low.dtype)
    x = ((u * (high / scale - low / scale) + low / scale) * scale).astype(dtype)
    start, end = low.detach().astype(dtype), high.detach().astype(dtype)
    # Rounding can reach the excluded bound. Step back from it by adding a constant, which keeps the derivative.
    return x + ew.where(x == end, ew.nextafter(end, start) - end, 0)


@explains_arguments
def uniform(
    key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None, minval: ArrayLike = 0.0, maxval: ArrayLike = 1.0
) -> Tensor:
    """Sample uniformly from `minval` up to but excluding `maxval`. The result is differentiable with respect to both.

    Args:
        key: A key from `key`, `split` or `next_key`.
        shape: The shape of the result.
        dtype: A floating-point dtype, by default the default float dtype.
        minval: The lower bound, which broadcasts to `shape`.
        maxval: The upper bound, which broadcasts to `shape`. It is never returned, not even through rounding.

    >>> x = wg.random.uniform(wg.random.key(0), (100,), minval=2, maxval=3)
    >>> bool(((x >= 2) & (x < 3)).all())
    True
    """
    key = as_key(key, "uniform")
    dtype = dtype_for(dtype, "uniform")
    has_default_bounds = type(minval) is type(maxval) is float and (minval, maxval) == (0, 1)
    if has_default_bounds and dtype == compute_dtype(dtype):
        return _standard_uniform(key, as_shape(shape, "uniform"), dtype)
    bounds = _as_parameters("uniform", compute_dtype(dtype), minval, maxval)
    return _uniform(key, sample_shape(shape, "uniform", *bounds), dtype, *bounds)


@compiled_if_large
def standard_normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Sample the standard normal distribution, without checking the arguments."""
    if dtype.kind == "c":
        parts = [
            to_value(standard_normal(subkey, shape, dtypes.real_of(dtype)) / math.sqrt(2), "normal")
            for subkey in split_unchecked(key, (2,))
        ]
        return wrap(make_complex(*parts))
    # Invert the distribution function on the open interval (-1, 1), since `erfinv(-1)` is infinite.
    lowest = float(dtypes.float_info(compute_dtype(dtype)).epsneg) - 1
    u = 2 * unit_uniform(key, shape, compute_dtype(dtype)) + lowest
    return (math.sqrt(2) * unary(erfinv, u)).astype(dtype)


@explains_arguments
def normal(key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None) -> Tensor:
    """Sample the normal distribution with mean 0 and variance 1.

    Args:
        key: A key from `key`, `split` or `next_key`.
        shape: The shape of the result.
        dtype: A real or complex floating-point dtype, by default the default float dtype. The real and imaginary parts
            of a complex sample each have variance 1/2.

    >>> print(f"{wg.random.normal(wg.random.key(0)):.4f}")
    1.6226
    """
    return standard_normal(as_key(key, "normal"), as_shape(shape, "normal"), dtype_for(dtype, "normal", "fc"))


def _scaled_tail_mass(x: Tensor) -> Tensor:
    """Return the normal probability above `x`, times `2 * exp(x**2 / 2)` so that it does not underflow."""
    return unary(erfcx, x / math.sqrt(2))


def _tail_quantile(u: Tensor, near: Tensor, far: Tensor) -> Tensor:
    """Return the quantile `u` of the normal distribution truncated to `(near, far)`, an interval in its right tail.

    There `erf` is too close to 1 to be inverted, so this uses Newton's method on the logarithm of the tail's mass.
    """
    near_mass = _scaled_tail_mass(near)

    def log_relative_mass(x: Tensor, scaled_mass: Tensor) -> Tensor:
        """Return the logarithm of the mass above `x` divided by the mass above `near`, without underflow."""
        return ew.log(scaled_mass / near_mass) - (x - near) * (x / 2 + near / 2)

    log_far_mass = ew.where(ew.isinf(far), -math.inf, log_relative_mass(far, _scaled_tail_mass(far)))
    target = ew.log(1 - u + u * ew.exp(log_far_mass))
    x = near
    for _ in range(_TAIL_NEWTON_STEPS):
        scaled_mass = _scaled_tail_mass(x)
        x = x + (log_relative_mass(x, scaled_mass) - target) * math.sqrt(math.pi / 2) * scaled_mass
    return x


@compiled_if_large
def _truncated_normal(
    key: Tensor, shape: Shape, dtype: DType, lower: Tensor, upper: Tensor, may_be_in_tail: bool
) -> Tensor:
    """Sample by inverting the distribution function. `may_be_in_tail` adds the formula for distant intervals."""
    u = unit_uniform(key, shape, lower.dtype)
    erf_lower, erf_upper = (
        ew.where(ew.isinf(bound), ew.sign(bound), unary(erf, bound / math.sqrt(2))) for bound in (lower, upper)
    )
    below_one = 1 - float(dtypes.float_info(lower.dtype).epsneg)
    x = math.sqrt(2) * unary(erfinv, ew.clip(u * (erf_upper - erf_lower) + erf_lower, -below_one, below_one))
    if may_be_in_tail:
        # An interval in the left tail is mirrored into the right tail.
        is_left = upper < -_TAIL_THRESHOLD
        mirrored_u = ew.minimum(1 - u, below_one)  # the quantile 1 of an unbounded interval would be infinite
        tail_u = ew.where(is_left, mirrored_u, u).astype(dtypes.float64)
        near = ew.where(is_left, -upper, lower).astype(dtypes.float64)
        far = ew.where(is_left, -lower, upper).astype(dtypes.float64)
        tail_x = _tail_quantile(tail_u, near, far).astype(x.dtype)
        x = ew.where(is_left, -tail_x, ew.where(lower > _TAIL_THRESHOLD, tail_x, x))
    # Rounding must not put a sample on a bound.
    smallest = ew.nextafter(lower.astype(dtype), math.inf)
    largest = ew.nextafter(upper.astype(dtype), -math.inf)
    return ew.where(lower < upper, ew.clip(x.astype(dtype), smallest, largest), math.nan)


@explains_arguments
def truncated_normal(
    key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Ints | None = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Sample the standard normal distribution, restricted to the open interval from `lower` to `upper`.

    The result is differentiable with respect to both bounds, and stays accurate for an interval far from the mean. It
    is NaN where `lower` is not less than `upper`.

    Args:
        key: A key from `key`, `split` or `next_key`.
        lower: The lower bound, which may be -inf.
        upper: The upper bound, which may be inf.
        shape: The shape of the result, by default the broadcast shape of the bounds.
        dtype: A floating-point dtype, by default the default float dtype.

    >>> x = wg.random.truncated_normal(wg.random.key(0), -2, 2, (100,))
    >>> bool((abs(x) < 2).all())
    True
    """
    caller = "truncated_normal"
    dtype = dtype_for(dtype, caller)
    low, high = _as_parameters(caller, compute_dtype(dtype), lower, upper)
    # If the bounds are Python numbers, we can tell here whether the costly formula for the tails is needed.
    are_numbers = {type(lower), type(upper)} <= {int, float}
    is_central = are_numbers and max(cast("float", lower), -cast("float", upper)) <= _TAIL_THRESHOLD
    key = as_key(key, caller)
    return _truncated_normal(key, sample_shape(shape, caller, low, high), dtype, low, high, not is_central)


@compiled_if_large
def _exponential(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    return (-ew.log1p(-unit_uniform(key, shape, compute_dtype(dtype)))).astype(dtype)


@explains_arguments
def exponential(key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None) -> Tensor:
    """Sample the exponential distribution with rate 1. For another rate, divide the result by that rate.

    The arguments are those of `normal`, except that `dtype` must be real.

    >>> wg.random.exponential(wg.random.key(0), (2, 3)).shape
    (2, 3)
    """
    return _exponential(as_key(key, "exponential"), as_shape(shape, "exponential"), dtype_for(dtype, "exponential"))


@compiled_if_large
def _bernoulli(key: Tensor, shape: Shape, dtype: DType, p: Tensor) -> Tensor:
    return (minus_uniform(key, shape, p.detach()) > 0).astype(dtype)


@explains_arguments
def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: Ints | None = None, dtype: DTypeLike = bool_) -> Tensor:
    """Sample True with probability `p`, and otherwise False. The result is not differentiable with respect to `p`.

    Args:
        key: A key from `key`, `split` or `next_key`.
        p: The probability, or an array of probabilities that broadcasts to `shape`.
        shape: The shape of the result, by default that of `p`.
        dtype: The dtype of the result. A numeric dtype gives ones and zeros.

    >>> wg.random.bernoulli(wg.random.key(0), wg.tensor([0.0, 1.0])).tolist()
    [False, True]
    """
    p_dtype = dtype_for(result_dtype("bernoulli", (p, 0.0)), "bernoulli")
    (probability,) = _as_parameters("bernoulli", compute_dtype(p_dtype), p)
    key = as_key(key, "bernoulli")
    return _bernoulli(key, sample_shape(shape, "bernoulli", probability), as_dtype(dtype, "bernoulli"), probability)
