"""Reductions that are composed of others."""

import math

from wengert.arrays.creation import asarray
from wengert.arrays.elementwise import clip, exp, expm1, floor, isfinite, isnan, log1p, where
from wengert.arrays.indexing import take
from wengert.arrays.interpolation import between
from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import moveaxis, permute_dims
from wengert.arrays.sorting import sort
from wengert.core.dtypes import float64, int64, real_of
from wengert.core.shapes import as_axes
from wengert.ops.broadcasting import Sum
from wengert.ops.gathering import refuse
from wengert.ops.moments import divided_sum
from wengert.ops.pointwise import by_part
from wengert.ops.shaping import to_end
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.arguments import as_flag


@rounded_once
def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, without overflow.

    >>> wg.logsumexp(wg.tensor([1000.0, -wg.inf]))
    Tensor(1000., dtype=float32)
    """
    x = as_inexact(x, "logsumexp")
    axes, sizes = as_axes(axis, x.ndim, "logsumexp"), x.detach().real
    top = sizes.max(axes, keepdims=True) if x.size else sizes.sum(axes, keepdims=True)
    top = where(isfinite(top), top, 0)
    # The 1 of the greatest term stays out of the sum, which it would swamp. Selecting keeps a row of -inf, whose slope
    # is 0 / 0, out of the gradient.
    is_top = sizes == top
    terms = where(is_top, expm1(x - top), where(sizes == -math.inf, 0, exp(x - top)))
    total = log1p(terms.sum(axes, keepdims=True) + (is_top.sum(axes, keepdims=True) - 1)) + top
    return total if keepdims else total.squeeze(axes).clone()


def nansum(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis` of the elements that are not NaN."""
    x = as_tensor(x, "nansum")
    return where(isnan(x), False, x).sum(as_axes(axis, x.ndim, "nansum"), keepdims=keepdims)


@rounded_once
def nanmean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis` of the elements that are not NaN."""
    x = as_inexact(x, "nanmean")
    axes = as_axes(axis, x.ndim, "nanmean")
    add = Sum(tuple(sorted(axes)), as_flag(keepdims, "nanmean", "keepdims"))
    count = to_value((~isnan(x)).sum(axes, keepdims=keepdims), "nanmean", real_of(x.dtype))
    return wrap(by_part(lambda part: divided_sum(part, add, count), to_value(where(isnan(x), 0, x), "nanmean")))


def _quantile(x: ArrayLike, q: ArrayLike, axis: Axes, keepdims: bool, caller: str) -> Tensor:
    x = as_inexact(x, caller)
    levels = asarray(wrap(to_value(q, caller, float64)), device=x.device)
    axes = as_axes(axis, x.ndim, caller)
    kept, n = [size for at, size in enumerate(x.shape) if at not in axes], math.prod(x.shape[at] for at in axes)
    shape = (*levels.shape, *([1 if at in axes else size for at, size in enumerate(x.shape)] if keepdims else kept))
    lines = permute_dims(x, to_end(x.ndim, axes)).reshape(*kept, n)
    lines = sort(lines) if n else (lines.sum(-1, keepdims=True) + math.nan)
    last = lines.shape[-1] - 1
    is_outside = to_value(~((levels >= 0) & (levels <= 1)), caller)
    zeros = wrap(refuse(is_outside, ValueError, f"{caller}: q must lie from 0 to 1"))
    places = levels.reshape(-1) * last + zeros.reshape(-1)
    below = clip(floor(places.detach()).astype(int64), 0, max(last - 1, 0))
    low, high = take(lines, below, -1), take(lines, clip(below + 1, 0, last), -1)
    found = where(isnan(lines[..., -1:]), lines[..., -1:], between(low, high, places - below, below + 1 - places))
    return moveaxis(found, -1, 0).reshape(shape).clone()


@rounded_once
def quantile(x: ArrayLike, q: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The value below which the share `q` of the elements lies, interpolated linearly. The axes of `q` come first."""
    return _quantile(x, q, axis, keepdims, "quantile")


@rounded_once
def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle element over `axis`, or the mean of the two middle ones."""
    return _quantile(x, 0.5, axis, keepdims, "median")
