"""Reductions that are built from other functions: `logsumexp`, those that skip NaN, and quantiles."""

from __future__ import annotations

import math

from wengert.arrays.creation import asarray
from wengert.arrays.elementwise import clip, exp, expm1, floor, isfinite, isnan, log1p, where
from wengert.arrays.indexing import take
from wengert.arrays.interpolation import lerp
from wengert.arrays.nn_primitives import upper_bound
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import moveaxis, permute_dims
from wengert.arrays.sorting import sort
from wengert.core.dtypes import float64, int64, real_of
from wengert.core.shapes import as_axes
from wengert.ops.broadcasting import Sum
from wengert.ops.gathering import raise_if_any
from wengert.ops.moments import divided_sum
from wengert.ops.pointwise import map_complex_parts
from wengert.ops.shaping import permutation_to_end
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.arguments import as_flag
from wengert.utils.habit_hooks import explains_arguments


@computes_half_in_float32
def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` over `axis`, by default over all axes, without overflow in the exponentials.

    Where all elements are -inf, the result is -inf and the gradient is 0, not NaN.

    >>> wg.logsumexp(wg.tensor([1000.0, -wg.inf]))
    Tensor(1000., dtype=float32)
    """
    x = as_inexact(x, "logsumexp")
    axes = as_axes(axis, x.ndim, "logsumexp")
    real_part = x.detach().real
    shift = upper_bound(real_part, axes)
    shift = where(isfinite(shift), shift, 0)
    # The largest term is 1, and adding it would round the small terms away, so `expm1` and `log1p` keep it out of the
    # sum. Elements of -inf are masked, because a row of them would get the gradient 0 / 0.
    is_max = real_part == shift
    terms = where(is_max, expm1(x - shift), where(real_part == -math.inf, 0, exp(x - shift)))
    result = log1p(terms.sum(axes, keepdims=True) + (is_max.sum(axes, keepdims=True) - 1)) + shift
    return result if keepdims else result.squeeze(axes).clone()


@explains_arguments
def nansum(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Sum `x` over `axis`, by default over all axes, and skip the elements that are NaN. Their gradient is 0.

    >>> wg.nansum(wg.tensor([1.0, wg.nan, 3.0]))
    Tensor(4., dtype=float32)
    """
    x = as_tensor(x, "nansum")
    return where(isnan(x), False, x).sum(as_axes(axis, x.ndim, "nansum"), keepdims=keepdims)


@computes_half_in_float32
def nanmean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Average `x` over `axis`, by default over all axes, and skip the elements that are NaN. Their gradient is 0.

    Where every element is NaN, so is the result.

    >>> wg.nanmean(wg.tensor([1.0, wg.nan, 3.0]))
    Tensor(2., dtype=float32)
    """
    x = as_inexact(x, "nanmean")
    axes = as_axes(axis, x.ndim, "nanmean")
    sum_op = Sum(tuple(sorted(axes)), as_flag(keepdims, "nanmean", "keepdims"))
    count = to_value((~isnan(x)).sum(axes, keepdims=keepdims), "nanmean", real_of(x.dtype))
    without_nans = to_value(where(isnan(x), 0, x), "nanmean")
    return wrap(map_complex_parts(lambda part: divided_sum(part, sum_op, count), without_nans))


def _quantile(x: ArrayLike, q: ArrayLike, axis: Axes, keepdims: bool, caller: str) -> Tensor:
    x = as_inexact(x, caller)
    q = asarray(wrap(to_value(q, caller, float64)), device=x.device)
    axes = as_axes(axis, x.ndim, caller)

    # Merge the reduced axes into one last axis, and sort along it. The quantile of no elements is NaN.
    batch_shape = [size for dim, size in enumerate(x.shape) if dim not in axes]
    count = math.prod(x.shape[dim] for dim in axes)
    rows = permute_dims(x, permutation_to_end(x.ndim, axes)).reshape(*batch_shape, count)
    rows = sort(rows) if count else (rows.sum(-1, keepdims=True) + math.nan)
    last = rows.shape[-1] - 1

    # The check returns zeros. Adding them makes the indices depend on the check, so compiled code runs it first.
    is_outside = to_value(~((q >= 0) & (q <= 1)), caller)
    zeros = wrap(raise_if_any(is_outside, ValueError, f"{caller}: q must lie from 0 to 1"))
    positions = q.reshape(-1) * last + zeros.reshape(-1)
    below = clip(floor(positions.detach()).astype(int64), 0, max(last - 1, 0))
    low = take(rows, below, -1)
    high = take(rows, clip(below + 1, 0, last), -1)
    quantiles = lerp(low, high, positions - below, below + 1 - positions)
    quantiles = where(isnan(rows[..., -1:]), rows[..., -1:], quantiles)  # a NaN in a row sorts to its end

    reduced_shape = [1 if dim in axes else size for dim, size in enumerate(x.shape)] if keepdims else batch_shape
    return moveaxis(quantiles, -1, 0).reshape((*q.shape, *reduced_shape)).clone()


@computes_half_in_float32
def quantile(x: ArrayLike, q: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the quantiles of `x` over `axis`, interpolated linearly between elements, or NaN if any element is NaN.

    Args:
        x: The real numbers to reduce.
        q: A fraction from 0 to 1, or an array of fractions. The axes of `q` come first in the result.
        axis: One axis or a tuple of axes, by default all.
        keepdims: If True, the reduced axes stay in the result with size 1.

    >>> wg.quantile(wg.tensor([0.0, 10.0, 20.0]), [0.25, 1.0])
    Tensor([ 5., 20.], dtype=float32)
    """
    return _quantile(x, q, axis, keepdims, "quantile")


@computes_half_in_float32
def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the median of `x` over `axis`, by default over all axes, or NaN if any element is NaN.

    For an even number of elements, this is the mean of the middle two, as in NumPy. PyTorch returns the lower one.

    >>> wg.median(wg.tensor([1.0, 2.0, 3.0, 10.0]))
    Tensor(2.5, dtype=float32)
    """
    return _quantile(x, 0.5, axis, keepdims, "median")
