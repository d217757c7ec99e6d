"""Distributions that are a function of uniform bits. They are differentiable in their float parameters.

Half precision has too few bits to draw with, so those draws are made in float32 and then rounded.
"""

import math
from typing import cast

import numpy as np

from wengert.arrays import elementwise as ew
from wengert.core import dtypes
from wengert.core.dtypes import DType, DTypeLike, as_dtype, bool_, compute_dtype, float32, kind
from wengert.core.shapes import Ints, Shape, as_shape, broadcast_shapes, broadcasts_to
from wengert.ops import special
from wengert.ops.pointwise import join
from wengert.ops.threefry import unit_float, unit_margin
from wengert.random.keys import as_key, bits, children, cipher_inputs, compiled_if_frequent, compiled_if_large
from wengert.tensors.operands import ArrayLike, default_float, result_dtype, to_value
from wengert.tensors.tensor import Tensor, unary, wrap


def dtype_for(dtype: DTypeLike | None, caller: str, kinds: str = "f") -> DType:
    chosen = default_float() if dtype is None else as_dtype(dtype, caller)
    if kind(chosen) not in kinds:
        raise TypeError(
            f"{caller}: dtype {chosen} is not supported, only {'floats' if 'f' in kinds else 'integers'} are"
        )
    return chosen


def shape_for(shape: Ints | None, caller: str, *parameters: Tensor) -> Shape:
    """The shape of a draw, by default that of its parameters."""
    joint = broadcast_shapes(caller, *[x.shape for x in parameters])
    sizes = joint if shape is None else as_shape(shape, caller)
    if not broadcasts_to(joint, sizes):
        raise ValueError(f"{caller}: parameters of shape {joint} do not broadcast to shape {sizes}")
    return sizes


def _parameters(caller: str, dtype: DType, *given: ArrayLike) -> list[Tensor]:
    return [wrap(to_value(x, caller, dtype)) for x in given]


def unit(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Uniform on [0, 1) in float32 or float64, as a multiple of the dtype's epsilon."""
    return wrap(unit_float(dtype)(to_value(bits(key, shape, np.dtype(f"u{dtype.itemsize}")), "uniform")))


@compiled_if_frequent
def margin(key: Tensor, shape: Shape, p: Tensor) -> Tensor:
    """`p - u` for the draw `u` of `unit`, continued to at least 46 bits so that a small result is accurate."""
    if p.dtype != float32:
        return p - unit(key, shape, p.dtype)
    return wrap(unit_margin(to_value(p, "uniform"), *cipher_inputs(key, shape)))


def _next_after(x: Tensor, direction: Tensor | float) -> Tensor:
    """`nextafter`, for half precision too."""
    if x.dtype == compute_dtype(x.dtype):
        return ew.nextafter(x, direction)
    limits = dtypes.float_info(x.dtype)
    wide = ew.clip(x.astype(float32), float(limits.min), float(limits.max))
    # Between a half and one and a half times the spacing on either side, so the sum rounds to the neighbour.
    step = ew.maximum(abs(wide) * (0.625 * float(limits.eps)), float(limits.smallest_subnormal))
    return (wide + (ew.sign(direction - wide) * step).detach()).astype(x.dtype)


@compiled_if_large
def _standard_uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    return unit(key, shape, dtype)


@compiled_if_large
def _uniform(key: Tensor, shape: Shape, dtype: DType, low: Tensor, high: Tensor) -> Tensor:
    scale = ew.isinf(high - low).astype(low.dtype) + 1  # halving keeps the width of a huge interval finite
    x = ((unit(key, shape, low.dtype) * (high / scale - low / scale) + low / scale) * scale).astype(dtype)
    start, end = low.detach().astype(dtype), high.detach().astype(dtype)
    return x + ew.where(x == end, _next_after(end, start) - end, 0)  # rounding can reach the excluded bound


def uniform(
    key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None, minval: ArrayLike = 0.0, maxval: ArrayLike = 1.0
) -> Tensor:
    """Uniform from `minval` up to but without `maxval`."""
    key, chosen = as_key(key, "uniform"), dtype_for(dtype, "uniform")
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1) and chosen == compute_dtype(chosen):
        return _standard_uniform(key, as_shape(shape, "uniform"), chosen)
    bounds = _parameters("uniform", compute_dtype(chosen), minval, maxval)
    return _uniform(key, shape_for(shape, "uniform", *bounds), chosen, *bounds)


@compiled_if_large
def gaussian(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    if dtype.kind == "c":
        parts = [
            to_value(gaussian(one, shape, dtypes.real_of(dtype)) / math.sqrt(2), "normal")
            for one in children(key, (2,))
        ]
        return wrap(join(*parts))
    lowest = float(dtypes.float_info(compute_dtype(dtype)).epsneg) - 1
    return (math.sqrt(2) * unary(special.erfinv, 2 * unit(key, shape, compute_dtype(dtype)) + lowest)).astype(dtype)


def normal(key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None) -> Tensor:
    """Normal with mean 0 and variance 1, real or complex.

    >>> print(f"{wg.random.normal(wg.random.key(0)):.4f}")
    1.6226
    """
    return gaussian(as_key(key, "normal"), as_shape(shape, "normal"), dtype_for(dtype, "normal", "fc"))


def _scaled_tail(x: Tensor) -> Tensor:
    return unary(special.erfcx, x / math.sqrt(2))


def _far_tail(share: Tensor, near: Tensor, far: Tensor) -> Tensor:
    """Inverts the distribution beyond `near`, where erf is too close to 1, by Newton's method on its logarithm."""
    start = _scaled_tail(near)

    def log_mass_beyond(x: Tensor, tail: Tensor) -> Tensor:
        """Relative to the mass beyond `near`, which may itself underflow."""
        return ew.log(tail / start) - (x - near) * (x / 2 + near / 2)

    end = ew.where(ew.isinf(far), -math.inf, log_mass_beyond(far, _scaled_tail(far)))
    target, x = ew.log(1 - share + share * ew.exp(end)), near
    for _ in range(8):
        tail = _scaled_tail(x)
        x = x + (log_mass_beyond(x, tail) - target) * math.sqrt(math.pi / 2) * tail
    return x


@compiled_if_large
def _truncated(key: Tensor, shape: Shape, dtype: DType, lower: Tensor, upper: Tensor, may_be_far: bool) -> Tensor:
    share = unit(key, shape, lower.dtype)
    low, high = (ew.where(ew.isinf(x), ew.sign(x), unary(special.erf, x / math.sqrt(2))) for x in (lower, upper))
    inside = 1 - float(dtypes.float_info(lower.dtype).epsneg)
    x = math.sqrt(2) * unary(special.erfinv, ew.clip(share * (high - low) + low, -inside, inside))
    if may_be_far:
        is_left = upper < -_FAR
        mirrored = ew.minimum(1 - share, inside)  # a share of 1 would be an infinite end
        ends = (
            ew.where(is_left, a, b).astype(dtypes.float64)
            for a, b in ((mirrored, share), (-upper, lower), (-lower, upper))
        )
        tail = _far_tail(*ends).astype(x.dtype)
        x = ew.where(is_left, -tail, ew.where(lower > _FAR, tail, x))
    first, last = _next_after(lower.astype(dtype), math.inf), _next_after(upper.astype(dtype), -math.inf)
    return ew.where(lower < upper, ew.clip(x.astype(dtype), first, last), math.nan)


_FAR = 1.5  # standard deviations


def truncated_normal(
    key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Ints | None = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Standard normal, given that it lies between `lower` and `upper`. It is NaN where nothing does."""
    chosen = dtype_for(dtype, "truncated_normal")
    low, high = _parameters("truncated_normal", compute_dtype(chosen), lower, upper)
    is_central = {type(lower), type(upper)} <= {int, float} and max(cast("float", lower), -cast("float", upper)) <= _FAR
    return _truncated(
        as_key(key, "truncated_normal"),
        shape_for(shape, "truncated_normal", low, high),
        chosen,
        low,
        high,
        not is_central,
    )


@compiled_if_large
def _exponential(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    return (-ew.log1p(-unit(key, shape, compute_dtype(dtype)))).astype(dtype)


def exponential(key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None) -> Tensor:
    """Exponential with mean 1."""
    return _exponential(as_key(key, "exponential"), as_shape(shape, "exponential"), dtype_for(dtype, "exponential"))


@compiled_if_large
def _bernoulli(key: Tensor, shape: Shape, dtype: DType, p: Tensor) -> Tensor:
    return (margin(key, shape, p.detach()) > 0).astype(dtype)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: Ints | None = None, dtype: DTypeLike = bool_) -> Tensor:
    """True with probability `p`."""
    (chance,) = _parameters("bernoulli", compute_dtype(dtype_for(result_dtype("bernoulli", (p, 0.0)), "bernoulli")), p)
    return _bernoulli(
        as_key(key, "bernoulli"), shape_for(shape, "bernoulli", chance), as_dtype(dtype, "bernoulli"), chance
    )
