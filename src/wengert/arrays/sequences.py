"""Functions that treat an axis as a sequence: cumulative sums and products, differences, interpolation, convolution."""

from __future__ import annotations

import numpy as np

from wengert.arrays.arranging import pad
from wengert.arrays.creation import arange
from wengert.arrays.elementwise import clip, isnan, where
from wengert.arrays.interpolation import lerp
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import broadcast_to, concat, flip, slice_along
from wengert.arrays.sorting import promote_for_comparison, searchsorted
from wengert.core.dtypes import DTypeLike, as_dtype, is_inexact
from wengert.core.shapes import as_axis, as_int
from wengert.core.sizes.numbers import is_bounded
from wengert.ops import shaping, slicing
from wengert.ops.correlation import correlate
from wengert.ops.cumulative import Cumulative, cumprod, cumsum
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import in_float32
from wengert.ops.reductions import cast_to_accumulator
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import promote_args
from wengert.tensors.reading import is_traced
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.arguments import as_choice
from wengert.utils.habit_hooks import explains_arguments


def _accumulate(
    caller: str, op: Cumulative, x: ArrayLike, axis: int | None, dtype: DTypeLike | None, include_initial: bool
) -> Tensor:
    """Apply `cumsum` or `cumprod`, which work on the last axis, along `axis`."""
    value = cast_to_accumulator(to_value(x, caller), None if dtype is None else as_dtype(dtype, caller))
    if axis is None and value.ndim > 1:
        raise ValueError(f"{caller}: shape {value.shape} has several axes; say which with axis=")
    if not value.ndim:
        value = shaping.reshape(value, (1,))
    axis = as_axis(axis or 0, value.ndim, caller)
    last_axis = value.ndim - 1
    totals = in_float32(op)(shaping.moveaxis(value, axis, last_axis))
    if include_initial:
        identity = 1 if op is cumprod else 0
        totals = slicing.concat([broadcast_scalar((*totals.shape[:-1], 1), identity, totals.dtype), totals], last_axis)
    return wrap(shaping.moveaxis(totals, last_axis, axis))


@explains_arguments
def cumulative_sum(
    x: ArrayLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the cumulative sum of `x` along an axis. This is `cumsum` in NumPy and PyTorch.

    Args:
        x: The numbers to sum.
        axis: The axis to sum along. It is required if `x` has more than one axis.
        dtype: The dtype of the result. By default bools and integers are summed in 64 bits, and floats keep theirs.
        include_initial: If True, the result starts with 0, and is one element longer along `axis`.

    >>> wg.cumulative_sum(wg.tensor([1, 2, 3]), include_initial=True)
    Tensor([0, 1, 3, 6], dtype=int64)
    """
    return _accumulate("cumulative_sum", cumsum, x, axis, dtype, include_initial)


@explains_arguments
def cumulative_prod(
    x: ArrayLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the cumulative product of `x` along an axis. This is `cumprod` in NumPy and PyTorch.

    The arguments are those of `cumulative_sum`, except that with `include_initial` the result starts with 1.

    >>> wg.cumulative_prod(wg.tensor([2, 3, 4]))
    Tensor([ 2,  6, 24], dtype=int64)
    """
    return _accumulate("cumulative_prod", cumprod, x, axis, dtype, include_initial)


@explains_arguments
def diff(
    x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Tensor:
    """Return the differences `x[i + 1] - x[i]` along an axis. For bools, return whether the neighbors differ.

    Args:
        x: A tensor with at least one axis.
        n: How many times to take differences. Each time shortens `axis` by 1.
        axis: The axis along which to take differences.
        prepend: A number or a tensor to concatenate before `x` first.
        append: A number or a tensor to concatenate after `x` first.

    >>> wg.diff(wg.tensor([1, 4, 9]), prepend=0)
    Tensor([1, 3, 5], dtype=int64)
    """
    x = as_tensor(x, "diff")
    axis = as_axis(axis, x.ndim, "diff")
    if as_int(n, "diff", "n") < 0:
        raise ValueError(f"diff: n must not be negative, but is {n}")
    parts = promote_args("diff", *[part for part in (prepend, x, append) if part is not None])
    if len(parts) > 1:
        edge_shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concat([part if part.ndim else broadcast_to(part, edge_shape) for part in parts], axis)
    else:
        x = x.clone()
    for _ in range(n if is_bounded(x.shape[axis]) else min(n, x.shape[axis])):
        later, earlier = slice_along(x, axis, 1, None), slice_along(x, axis, None, -1)
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


@computes_half_in_float32
def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, /, left: ArrayLike | None = None, right: ArrayLike | None = None
) -> Tensor:
    """Interpolate linearly between the points `(xp, fp)`. The result is differentiable with respect to all arguments.

    Args:
        x: The positions at which to interpolate. The result has this shape.
        xp: A vector of increasing positions. The order is not checked.
        fp: The function's value at each position in `xp`.
        left: The result where `x < xp[0]`, by default `fp[0]`.
        right: The result where `x > xp[-1]`, by default `fp[-1]`.

    >>> wg.interp(wg.tensor([0.5, 3.0]), [0.0, 1.0, 2.0], [0.0, 10.0, 40.0])
    Tensor([ 5., 40.], dtype=float32)
    """
    heights = promote_args("interp", fp, x, xp, inexact=True)[0]
    # Integer positions become float64, because float32 cannot tell large integers such as timestamps apart.
    x, knots = promote_for_comparison("interp", x, xp, inexact=True)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ValueError(
            f"interp: xp and fp must be nonempty vectors of the same length, "
            f"not of shapes {knots.shape} and {heights.shape}"
        )
    upper = clip(searchsorted(knots, x, "right"), min(1, knots.size - 1), knots.size - 1)
    lower = clip(upper - 1, 0)
    start, stop, point = knots[lower] / 2, knots[upper] / 2, x / 2  # halved so that no difference overflows
    is_jump = (start == stop) & ~isnan(x)  # between two equal knots, take the value of the second
    from_low = where(is_jump, 1, (point - start) / (stop - start))
    to_high = where(is_jump, 0, (stop - point) / (stop - start))
    inside = lerp(heights[lower], heights[upper], from_low, to_high)
    before = heights[0] if left is None else left
    after = heights[-1] if right is None else right
    return where(x < knots[0], before, where(x > knots[-1], after, inside))


@computes_half_in_float32
def convolve(a: ArrayLike, v: ArrayLike, /, mode: str = "full") -> Tensor:
    """Return the discrete convolution of two vectors, as `numpy.convolve` does.

    Unlike a convolution layer, which computes a correlation, this reverses one of the vectors.

    Args:
        a: A vector of length `n`.
        v: A vector of length `m`.
        mode: "full" returns all `n + m - 1` elements. "same" returns the middle `max(n, m)` elements. "valid" returns
            the `abs(n - m) + 1` elements for which the vectors overlap completely.

    >>> wg.convolve([1.0, 2.0, 3.0], [1.0, -1.0])
    Tensor([ 1.,  1.,  1., -3.], dtype=float32)
    """
    short, long = sorted(promote_args("convolve", v, a), key=lambda x: x.size)
    if short.ndim > 1 or long.ndim > 1 or not short.size:
        raise ValueError(f"convolve: pass two vectors that are not empty, not shapes {long.shape} and {short.shape}")
    overhang, half = short.size - 1, short.size // 2
    widths = {"full": (overhang, overhang), "same": (half, overhang - half), "valid": (0, 0)}
    as_choice(mode, widths, "convolve", "mode")
    signal, kernel = pad(long.reshape(-1), widths[mode]), flip(short.reshape(-1))
    is_nan = kernel != kernel
    if mode == "valid" or not is_inexact(kernel.dtype) or not (is_traced(is_nan) or is_nan.any()):
        return _correlate(signal, kernel)

    # A NaN in the kernel times a padding zero is NaN. So zero the NaNs, and give NaN only where one overlaps the data.
    result = _correlate(signal, where(is_nan, 0, kernel))
    first = widths[mode][0] - arange(result.size, device=result.device)  # where in the kernel the data starts
    nans_before = cumulative_sum(is_nan, include_initial=True)
    start, stop = (clip(position, 0, kernel.size) for position in (first, first + long.size))
    return where(nans_before[stop] > nans_before[start], result * np.nan, result)


def _correlate(signal: Tensor, kernel: Tensor) -> Tensor:
    return wrap(correlate(to_value(signal, "convolve"), to_value(kernel, "convolve")))
