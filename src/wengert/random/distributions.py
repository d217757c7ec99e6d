"""Distributions that are a function of uniform bits. They are differentiable in their float parameters."""

import math

import numpy as np

from wengert.api import elementwise as ew
from wengert.api.indexing import integers
from wengert.core import dtypes
from wengert.core.dtypes import DType, DTypeLike, bool_, canonical, int64, kind, uint64, working
from wengert.core.shapes import Ints, Shape, as_shape, broadcast_shapes, broadcasts_to
from wengert.ops import special
from wengert.ops.gathering import refuse
from wengert.ops.pointwise import join
from wengert.ops.threefry import unit_float
from wengert.random.keys import as_key, bits, children, compiled_if_frequent, compiled_if_large
from wengert.tensors.operands import ArrayLike, default_float, result_dtype, to_value
from wengert.tensors.tensor import Tensor, unary, wrap


def dtype_for(dtype: DTypeLike | None, caller: str, kinds: str = "f") -> DType:
    chosen = default_float() if dtype is None else canonical(dtype, caller)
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
    """Uniform on [0, 1)."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    drawn = bits(key, shape, unsigned)
    drawn = drawn << 8 if dtype.kind == "V" else drawn  # bfloat16 takes its mantissa from the low byte
    return wrap(unit_float(dtype)(to_value(drawn, "uniform")))


@compiled_if_large
def between(key: Tensor, shape: Shape, dtype: DType, low: Tensor | float, high: Tensor | float) -> Tensor:
    low, high = _parameters("uniform", dtype, low, high)
    return unit(key, shape, dtype) * (high - low) + low


def uniform(
    key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None, minval: ArrayLike = 0.0, maxval: ArrayLike = 1.0
) -> Tensor:
    """Uniform from `minval` up to `maxval`."""
    chosen = dtype_for(dtype, "uniform")
    bounds = _parameters("uniform", chosen, minval, maxval)
    return between(as_key(key, "uniform"), shape_for(shape, "uniform", *bounds), chosen, *bounds)


@compiled_if_large
def gaussian(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    if dtype.kind == "c":
        parts = [
            to_value(gaussian(one, shape, dtypes.real_of(dtype)) / math.sqrt(2), "normal")
            for one in children(key, (2,))
        ]
        return wrap(join(*parts))
    lowest = float(dtypes.limits(dtype).epsneg) - 1
    return math.sqrt(2) * unary(special.erfinv, between(key, shape, dtype, lowest, 1.0))


def normal(key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None) -> Tensor:
    """Normal with mean 0 and variance 1, real or complex.

    >>> print(f"{wg.random.normal(wg.random.key(0)):.4f}")
    1.6226
    """
    return gaussian(as_key(key, "normal"), as_shape(shape, "normal"), dtype_for(dtype, "normal", "fc"))


def _log_tail(x: Tensor) -> Tensor:
    return wrap(special.log_ndtr(to_value(-x, "truncated_normal")))


def _far_tail(share: Tensor, near: Tensor, far: Tensor) -> Tensor:
    """Inverts the distribution beyond `near`, where erf is too close to 1, by Newton's method on its logarithm."""
    start, end = _log_tail(near), ew.where(ew.isinf(far), -math.inf, _log_tail(far))
    target, x = start + ew.log(1 - share + share * ew.exp(end - start)), near
    for _ in range(8):
        x = x + (_log_tail(x) - target) * math.sqrt(math.pi / 2) * unary(special.erfcx, x / math.sqrt(2))
    return x


@compiled_if_large
def _truncated(key: Tensor, shape: Shape, dtype: DType, lower: Tensor, upper: Tensor, may_be_far: bool) -> Tensor:
    share = unit(key, shape, dtype).astype(lower.dtype)
    low, high = (ew.where(ew.isinf(x), ew.sign(x), unary(special.erf, x / math.sqrt(2))) for x in (lower, upper))
    inside = 1 - float(dtypes.limits(lower.dtype).epsneg)
    x = math.sqrt(2) * unary(special.erfinv, ew.clip(share * (high - low) + low, -inside, inside))
    if may_be_far:
        is_left = upper < -_FAR
        ends = (
            ew.where(is_left, a, b).astype(dtypes.float64)
            for a, b in ((1 - share, share), (-upper, lower), (-lower, upper))
        )
        tail = _far_tail(*ends).astype(x.dtype)
        x = ew.where(is_left, -tail, ew.where(lower > _FAR, tail, x))
    x = ew.clip(x, ew.nextafter(lower, math.inf), ew.nextafter(upper, -math.inf))
    return ew.where(lower < upper, x, math.nan).astype(dtype)


_FAR = 3.0  # standard deviations


def truncated_normal(
    key: ArrayLike, lower: ArrayLike, upper: ArrayLike, shape: Ints | None = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Standard normal, given that it lies between `lower` and `upper`. It is NaN where nothing does."""
    chosen = dtype_for(dtype, "truncated_normal")
    low, high = _parameters("truncated_normal", working(chosen), lower, upper)
    is_central = isinstance(lower, int | float) and isinstance(upper, int | float) and lower <= _FAR and upper >= -_FAR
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
    return -ew.log1p(-unit(key, shape, dtype))


def exponential(key: ArrayLike, shape: Ints = (), dtype: DTypeLike | None = None) -> Tensor:
    """Exponential with mean 1."""
    return _exponential(as_key(key, "exponential"), as_shape(shape, "exponential"), dtype_for(dtype, "exponential"))


@compiled_if_large
def _bernoulli(key: Tensor, shape: Shape, dtype: DType, p: Tensor) -> Tensor:
    return (unit(key, shape, p.dtype) < p).astype(dtype)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: Ints | None = None, dtype: DTypeLike = bool_) -> Tensor:
    """True with probability `p`."""
    (chance,) = _parameters("bernoulli", working(dtype_for(result_dtype("bernoulli", (p, 0.0)), "bernoulli")), p)
    return _bernoulli(
        as_key(key, "bernoulli"), shape_for(shape, "bernoulli", chance), canonical(dtype, "bernoulli"), chance
    )


@compiled_if_large
@compiled_if_frequent
def _offsets(key: Tensor, shape: Shape, dtype: DType, span: Tensor) -> Tensor:
    """Uniform below `span`, where 0 stands for all of `dtype`. Twice the bits keep the remainder's bias small."""
    (high, low), span = (bits(one, shape, dtype) for one in children(key, (2,))), span.astype(dtype)
    root = 2 ** (4 * dtype.itemsize) % span
    return ew.where(span == 0, low, (high % span * (root * root % span) + low % span) % span)


def randint(
    key: ArrayLike, shape: Ints, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike | None = None
) -> Tensor:
    """Uniform integers from `minval` up to but without `maxval`.

    Without a `dtype` they are int64, and are drawn as int32 wherever the bounds fit that, as JAX's are.
    """
    key, chosen = as_key(key, "randint"), dtype_for(int64 if dtype is None else dtype, "randint", "iu")
    limits, joint = np.iinfo(chosen), uint64 if chosen == uint64 else int64
    # The last value fits the dtype even where the bound above it does not.
    top = maxval - 1 if isinstance(maxval, int) else wrap(integers(maxval, "randint", "maxval")).astype(joint) - 1
    first, last = (
        wrap(to_value(x, "randint", joint))
        if isinstance(x, int)
        else wrap(integers(x, "randint", "minval")).astype(joint)
        for x in (minval, top)
    )
    sizes = shape_for(shape, "randint", first, last)
    is_wrong = (first > last) | (first < limits.min) | (last > limits.max)
    message = f"randint: minval must be below maxval, and the range must fit {chosen}; the shape comes before them"
    zeros = wrap(refuse(to_value(is_wrong, "randint"), ValueError, message))
    span = (last - first + 1).astype(uint64) + zeros.astype(uint64)
    is_narrow = (first >= -(2**31)) & (last < 2**31) if dtype is None else chosen.itemsize < 8
    if isinstance(is_narrow, Tensor) and not (isinstance(minval, int) and isinstance(maxval, int)):
        offsets = ew.where(is_narrow, _offsets(key, sizes, dtypes.uint32, span), _offsets(key, sizes, uint64, span))
    else:
        offsets = _offsets(key, sizes, dtypes.uint32 if is_narrow else uint64, span)
    return (first + offsets.astype(joint)).astype(chosen)
