"""Histograms and `bincount`. They are differentiable with respect to the weights.

If `bins` is a number or a vector of edges, the result has a fixed size, so `jit` and `vmap` work. If an estimator such
as "auto" chooses the number of bins from the data, `jit` guards on that number, and `vmap` cannot batch the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Sized
from typing import TypeAlias, cast

import numpy as np

from wengert.arrays import elementwise as ew
from wengert.arrays.creation import arange
from wengert.arrays.indexing import segment_sum
from wengert.arrays.nn_primitives import check_in_range, raise_if
from wengert.arrays.sequences import diff
from wengert.arrays.shaping import broadcast_to
from wengert.arrays.sorting import searchsorted, sort
from wengert.core.dtypes import bool_, float64, is_inexact, uint8
from wengert.core.shapes import Shape, as_int
from wengert.numpy.arguments import as_array, as_indices, as_inexact, promote
from wengert.numpy.quantiles import quantile
from wengert.numpy.ranges import linspace
from wengert.numpy.wrapping import numpy_function
from wengert.ops.indexing import size_from_data
from wengert.tensors.numpy_tensor import common_dtype, operand_type
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.reading import static_values
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice
from wengert.utils.source_info import warn

__all__ = ["bincount", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]

Range: TypeAlias = Sequence[ArrayLike] | Tensor | np.ndarray | None  # The lowest and the highest edge.
Ranges: TypeAlias = Sequence[Range] | Tensor | np.ndarray | None


def _totals(slots: Tensor, weights: Tensor | None, size: int, caller: str) -> Tensor:
    """Return, for each index below `size`, the sum of the `weights` (by default 1) where `slots` has that index."""
    terms = broadcast_to(as_array(1, caller), slots.shape) if weights is None else weights
    return as_array(segment_sum(terms, slots, size), caller)


def _as_weights(weights: ArrayLike | None, shape: Shape, caller: str) -> Tensor | None:
    if weights is None:
        return None
    w = as_array(weights, caller)
    if w.shape != shape:
        raise ValueError(f"{caller}: weights must have shape {shape}, with one for each value, not {w.shape}")
    return w.reshape(-1)


def _as_float_weights(weights: ArrayLike | None, shape: Shape, caller: str) -> Tensor | None:
    w = _as_weights(weights, shape, caller)
    if w is not None and w.dtype.kind == "c":
        raise TypeError(f"{caller}: weights must be real; count the real and the imaginary parts separately")
    return None if w is None else as_array(w, caller, float64)


@numpy_function
def bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: int = 0) -> Tensor:
    """Return how often each integer from 0 up occurs in the vector `x`, or the sum of its `weights`.

    The length of the result depends on the largest integer, so `jit` guards on the length or makes it symbolic. Under
    `vmap` and in the body of a loop, the length is `minlength`, and an integer that does not fit raises `ValueError`.

    >>> import wengert.numpy as np
    >>> print(wg.vmap(lambda x: np.bincount(x, minlength=3))(np.array([[0, 0], [2, 1]])))
    [[2 0 0]
     [0 1 1]]
    """
    caller = "bincount"
    slots, size = as_indices(x, caller, "x"), as_int(minlength, caller, "minlength")
    if slots.ndim != 1:
        raise ValueError(f"{caller}: x must be a vector, not of shape {slots.shape}; flatten it with ravel")
    if size < 0:
        raise ValueError(f"{caller}: minlength must not be negative, but is {size}")
    if slots.size:
        raise_if(slots.min() < 0, f"{caller}: x must not be negative; subtract its minimum first")
        needed = ew.maximum(slots.max() + 1, size)
        try:
            size = size_from_data(to_value(needed, caller), caller, "pass a minlength that exceeds every element")
        except TypeError:
            if not size:
                raise
            message = f"{caller}: under this transform every element must be below minlength, {{1}}; raise minlength"
            check_in_range(needed, size, ValueError, message, caller, details=[size])
    return _totals(slots, _as_float_weights(weights, slots.shape, caller), size, caller)


def _span(x: Tensor) -> Tensor:
    return x.max() - x.min()


def _doane_width(x: Tensor, n: int) -> Tensor:
    if n < 3:
        return _span(x) * 0
    skewness = (((x - x.mean()) / x.std()) ** 3).mean()
    standard_error = math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
    return ew.where(x.std() > 0, _span(x) / (1 + np.log2(n) + ew.log2(1 + abs(skewness) / standard_error)), 0)


def _freedman_diaconis_width(x: Tensor, n: int) -> Tensor:
    lower, upper = quantile(x, [0.25, 0.75])
    return 2 * (upper - lower) * math.pow(n, -1 / 3)


def _automatic_width(x: Tensor, n: int) -> Tensor:
    """Return the smaller of the widths "fd" and "sturges". A lower bound on "fd" prevents a huge number of bins."""
    robust_width = ew.maximum(_freedman_diaconis_width(x, n), _WIDTH_RULES["sqrt"](x, n) / 2)
    return ew.minimum(robust_width, _WIDTH_RULES["sturges"](x, n))


# Each rule gives the width of a bin for the `n` values `x`. It rounds as NumPy does, because the width often divides
# the range exactly, and one bit then decides the number of bins.
_WIDTH_RULES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "auto": _automatic_width,
    "doane": _doane_width,
    "fd": _freedman_diaconis_width,
    "rice": lambda x, n: _span(x) / (2 * math.pow(n, 1 / 3)),
    "scott": lambda x, n: math.pow(24 * math.sqrt(math.pi) / n, 1 / 3) * x.std(),
    "sqrt": lambda x, n: _span(x) / np.sqrt(n),
    "sturges": lambda x, n: _span(x) / (np.log2(n) + 1),
}


def _stone_width(x: Tensor, n: int, low: Tensor, high: Tensor, caller: str) -> Tensor:
    """Return the width that minimizes the leave-one-out estimate of the integrated squared error."""
    most = max(100, math.isqrt(n))
    # Row `k` holds the edges of `k + 1` bins, padded with infinities, so one search evaluates all the candidates.
    counts, steps = as_array(arange(1, most + 1), caller), as_array(arange(most + 1), caller)
    edges = steps.astype(low.dtype) * ((high - low) / counts.astype(low.dtype))[:, None] + low
    edges = ew.where(steps < counts[:, None], edges, math.inf).astype(x.dtype)
    shares = diff(searchsorted(sort(x), edges)) / n
    widths = _span(x).astype(float64) / counts
    best = ((2 - (n + 1) * (shares * shares).sum(1)) / widths).argmin()
    if static_values(best == most - 1, caller, "pass the number of bins"):
        warn(f"{caller}: the estimator stopped at its limit of {most} bins, and more may fit better", RuntimeWarning)
    return _span(x) / (best + 1).astype(x.dtype)


def _estimated_count(x: Tensor, rule: str, low: Tensor, high: Tensor, has_range: bool, caller: str) -> int:
    """Return the number of bins that the estimator `rule` chooses for the values from `low` to `high`."""
    values, low, high = as_inexact(x.detach(), caller), low.detach(), high.detach()
    if has_range:
        values = values[(values >= low.astype(values.dtype)) & (values <= high.astype(values.dtype))]
    if not (n := int(values.size)):
        return 1
    width = _stone_width(values, n, low, high, caller) if rule == "stone" else _WIDTH_RULES[rule](values, n)
    usable_width = width if is_inexact(x.dtype) else ew.maximum(width, 1)  # Narrower bins could hold no integer.
    count = ew.where(width > 0, ew.ceil((high - low) / usable_width), 1)
    return int(static_values(count, caller, "pass the number of bins"))


def _outer_edges(x: Tensor, limits: Range, caller: str) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest edge as floats. They are `limits`, or else the extremes of `x`."""
    if limits is None:
        low, high = promote(caller, *((x.min(), x.max()) if x.size else (0, 1)), inexact=True)
        message = f"{caller}: the values include NaN or an infinity, so they give no range; pass range="
    else:
        if len(limits) != 2:
            raise ValueError(f"{caller}: a range must be a pair (low, high), but this one has {len(limits)} items")
        low, high = promote(caller, *limits, inexact=True)
        message = f"{caller}: range must be two finite numbers, with the lower one first"
    raise_if(~(ew.isfinite(low) & ew.isfinite(high) & (low <= high)), message)
    margin = (low == high).astype(low.dtype) / 2
    return low - margin, high + margin


def _as_bins(bins: ArrayLike, caller: str) -> int | Tensor:
    """Check `bins`, and return it as a number of bins or as a vector of edges."""
    edges = as_array(bins, caller)
    if not edges.ndim:
        if (count := as_int(bins, caller, "bins")) < 1:
            raise ValueError(f"{caller}: the number of bins must be at least 1, not {count}")
        return count
    if edges.ndim != 1 or not edges.size:
        raise ValueError(f"{caller}: bins must be a number or a vector of edges, not of shape {edges.shape}")
    raise_if((edges[:-1] > edges[1:]).any(), f"{caller}: the edges in bins must not decrease; sort them")
    return edges


def _as_values(a: ArrayLike, caller: str) -> Tensor:
    x = as_array(a, caller)
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: complex numbers have no order; take abs or real first")
    return x.astype(uint8) if x.dtype == bool_ else x


def _edges(x: Tensor, bins: ArrayLike | str, limits: Range, has_weights: bool, caller: str) -> Tensor:
    """Return the edges of the bins for the vector `x`."""
    if isinstance(bins, str):
        as_choice(bins, [*_WIDTH_RULES, "stone"], caller, "bins")
        if has_weights:
            raise TypeError(f"{caller}: the estimator {bins!r} cannot use weights; pass the number of bins")
        low, high = _outer_edges(x, limits, caller)
        count = _estimated_count(x, bins, low, high, limits is not None, caller)
    elif isinstance(given := _as_bins(bins, caller), Tensor):
        return given
    else:
        count, (low, high) = given, _outer_edges(x, limits, caller)
    dtype = common_dtype(x.dtype, *[operand_type(end, caller) for end in (() if limits is None else limits)])
    edges = linspace(low, high, count + 1, dtype=dtype if is_inexact(dtype) else float64)
    message = f"{caller}: the range is too narrow to hold {{1}} bins in {edges.dtype}; use fewer, or widen the range"
    check_in_range((edges[:-1] >= edges[1:]).sum(), 0, ValueError, message, caller, details=[count])
    return edges


def _slots(x: Tensor, edges: Tensor, caller: str) -> Tensor:
    """Return the bin of each value, counted from 1. Slot 0 lies below all bins, and slot `len(edges)` above them."""
    x, edges = promote(caller, x.detach(), edges.detach())
    # A bin includes its lower edge, and the last bin includes its upper edge too. NaN sorts above all edges.
    return ew.where(x == edges[-1], edges.size - 1, searchsorted(edges, x, "right"))


@numpy_function
def histogram_bin_edges(
    a: ArrayLike, bins: ArrayLike | str = 10, range: Range = None, weights: ArrayLike | None = None
) -> Tensor:
    """Return the edges that `histogram` would use."""
    caller = "histogram_bin_edges"
    x = _as_values(a, caller)
    return _edges(x.reshape(-1), bins, range, _as_weights(weights, x.shape, caller) is not None, caller)


@numpy_function
def histogram(
    a: ArrayLike,
    bins: ArrayLike | str = 10,
    range: Range = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Return how many values of `a` fall into each bin, and the edges of the bins.

    A bin includes its lower edge, and the last bin includes both. Values outside all bins are left out.

    Args:
        a: The values, of any shape.
        bins: A number of equal bins, a vector of edges, or the name of an estimator for the number: "auto", "doane",
            "fd", "rice", "scott", "sqrt", "stone" or "sturges".
        range: The lowest and the highest edge of equal bins, by default the extremes of `a`.
        density: If True, scale the result so that its integral over the bins is 1.
        weights: The amount that each value adds to its bin, in place of 1. The result has the dtype of `weights`.

    >>> import wengert.numpy as np
    >>> wg.jacrev(lambda w: np.histogram([0.1, 0.2, 0.9], 2, weights=w)[0])(np.ones(3)).tolist()
    [[1.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    caller = "histogram"
    x = _as_values(a, caller)
    x, w = x.reshape(-1), _as_weights(weights, x.shape, caller)
    edges = _edges(x, bins, range, w is not None, caller)
    totals = _totals(_slots(x, edges, caller), w, edges.size + 1, caller)[1:-1]
    totals = totals.astype(totals.dtype if w is None else w.dtype)
    return (totals / diff(edges).astype(float64) / totals.sum() if density else totals), edges


def _length(x: object) -> int | None:
    """Return the length of a sequence or an array, or None for a scalar."""
    return len(x) if isinstance(x, Sized) and getattr(x, "shape", None) != () else None


def _joint_histogram(
    columns: Sequence[Tensor], bins: ArrayLike, ranges: Ranges, density: bool, weights: ArrayLike | None, caller: str
) -> tuple[Tensor, list[Tensor]]:
    """Return the histogram of the points that have the coordinates `columns`, and its edges along each axis."""
    ndim = len(columns)
    for argument, given in (("bins", bins), ("range", ranges)):
        if _length(given) not in (None, ndim):
            raise ValueError(f"{caller}: {argument} needs an item for each of {ndim} axes, but has {_length(given)}")
    all_bins = [bins] * ndim if _length(bins) is None else list(cast("Sequence[ArrayLike]", bins))
    all_edges, slots = [], as_array(0, caller)
    for x, axis_bins, limits in zip(columns, all_bins, [None] * ndim if ranges is None else ranges, strict=True):
        edges = _as_bins(axis_bins, caller)
        if isinstance(edges, int):
            edges = linspace(*_outer_edges(x, limits, caller), edges + 1)
        all_edges.append(edges)
        slots = slots * (edges.size + 1) + _slots(x, edges, caller)

    shape = [edges.size + 1 for edges in all_edges]
    totals = _totals(slots, _as_float_weights(weights, slots.shape, caller), math.prod(shape), caller)
    totals = totals.reshape(shape)[(slice(1, -1),) * ndim].astype(float64)
    if not density:
        return totals, all_edges
    scaled = totals
    for axis, edges in enumerate(all_edges):
        scaled = scaled / diff(edges).astype(float64).reshape(-1, *[1] * (ndim - 1 - axis))
    return scaled / totals.sum(), all_edges


@numpy_function
def histogramdd(
    sample: ArrayLike,
    bins: ArrayLike = 10,
    range: Ranges = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Return the float64 histogram of points in several dimensions, and a list of the edges along each axis.

    `sample` is a matrix with a row for each point, or a list with a vector for each coordinate. `bins` is one number,
    or has a number or edges for each axis. `range` has a pair or None for each axis. The rest is as for `histogram`.
    """
    caller = "histogramdd"
    points = _as_values(sample, caller)
    if points.ndim > 2:
        raise ValueError(f"{caller}: sample must be a matrix with a row for each point, not of shape {points.shape}")
    columns = [points.reshape(-1)] if points.ndim < 2 else list(points.T if hasattr(sample, "shape") else points)
    return _joint_histogram(columns, bins, range, bool(density), weights, caller)


@numpy_function
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: ArrayLike = 10,
    range: Ranges = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the float64 histogram of the points `(x, y)`, with a row for each bin of `x`, and the edges of both axes.

    `bins` is a number or edges for both axes, or a pair of them. The rest is as for `histogramdd`.
    """
    caller = "histogram2d"
    columns = promote(caller, _as_values(x, caller), _as_values(y, caller))
    if columns[0].ndim != 1 or columns[0].shape != columns[1].shape:
        shapes = f"{columns[0].shape} and {columns[1].shape}"
        raise ValueError(f"{caller}: x and y must be vectors of the same length, not of shapes {shapes}")
    pair = bins if _length(bins) in (None, 1, 2) else [bins, bins]
    totals, (x_edges, y_edges) = _joint_histogram(columns, pair, range, bool(density), weights, caller)
    return totals, x_edges, y_edges
