"""Medians, quantiles and percentiles. The gradient goes to the elements that a stable sort puts at the quantile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from wengert.arrays import elementwise as ew
from wengert.arrays.creation import full
from wengert.arrays.indexing import take_along_axis
from wengert.arrays.interpolation import lerp
from wengert.arrays.nn_primitives import raise_if
from wengert.arrays.sequences import cumulative_sum
from wengert.arrays.shaping import concat, moveaxis
from wengert.arrays.sorting import searchsorted
from wengert.core.dtypes import DType, compute_dtype, float64, int64, is_inexact
from wengert.core.shapes import Shape, as_axes
from wengert.numpy.arguments import as_array, as_inexact
from wengert.numpy.reductions import cast_for_out
from wengert.numpy.sorting import lexicographic_order
from wengert.numpy.statistics import broadcast_weights
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.methods import Out
from wengert.tensors.numpy_tensor import common_dtype, operand_type
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor
from wengert.transforms.vmap import vmap
from wengert.utils.arguments import as_choice

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

# A method maps the number of elements `n` and the fraction `q` to a position among the sorted elements, counted from 0.
Method = Callable[[Tensor, Tensor], Tensor]


def _plotting_position(alpha: float, beta: float) -> Method:
    """Return the method that takes the k-th smallest element as the quantile `(k - alpha) / (n + 1 - alpha - beta)`."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# These methods give an integer position, so the result is one of the elements and keeps their dtype.
_SELECTING_METHODS: dict[str, Method] = {
    "inverted_cdf": lambda n, q: ew.ceil(n * q) - 1,
    "closest_observation": lambda n, q: ew.round(n * q) - 1,
    "lower": lambda n, q: ew.floor((n - 1) * q),
    "higher": lambda n, q: ew.ceil((n - 1) * q),
    "nearest": lambda n, q: ew.round((n - 1) * q),
}
_METHODS: dict[str, Method] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (ew.floor((n - 1) * q) + ew.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (ew.floor(n * q) + ew.ceil(n * q) - 1) / 2,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
    **_SELECTING_METHODS,
}


def _reduced_shape(shape: Shape, axes: Sequence[int], keepdims: bool) -> Shape:
    """Return the shape that is left of `shape` after a reduction over `axes`."""
    return tuple(1 if n in axes else size for n, size in enumerate(shape) if keepdims or n not in axes)


def _merge_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return `x` as a matrix, with one row for each element of the result of a reduction over `axes`."""
    rows = moveaxis(x, tuple(axes), tuple(range(-len(axes), 0)))
    return rows.reshape(math.prod(_reduced_shape(x.shape, axes, False)), math.prod(x.shape[n] for n in axes))


class _SortedRows:
    """The rows of a matrix in ascending order, with NaN last. Only the elements that are asked for get gathered.

    Attributes:
        order: The indices that sort each row.
        counts: A column with the number of elements of each row that take part.
    """

    def __init__(self, rows: Tensor, skips_nan: bool, caller: str) -> None:
        self._rows, self._skips_nan, self._caller = rows, skips_nan, caller
        keys = rows.detach()
        self.order = lexicographic_order([keys])
        counts = (~ew.isnan(keys)).sum(1, keepdims=True) if skips_nan else [[rows.shape[1]]]
        self.counts = as_array(counts, caller)

    def at(self, positions: Tensor) -> Tensor:
        """Return the elements at the integer `positions` of each row. A position beyond either end means that end."""
        inside = ew.maximum(ew.minimum(positions.detach().astype(int64), self.counts - 1), 0)
        return as_array(take_along_axis(self._rows, take_along_axis(self.order, inside)), self._caller)

    def between(self, positions: Tensor, dtype: DType) -> Tensor:
        """Interpolate linearly between the elements on both sides of `positions`."""
        last = (self.counts - 1).astype(positions.dtype)
        # Unlike `clip`, `where` keeps the derivative with respect to a position that lies exactly on an end.
        positions = ew.where(positions < 0, 0, ew.where(positions > last, last, positions))
        below = ew.maximum(ew.minimum(ew.floor(positions.detach()), last - 1), 0)
        low, high = (self.at(n).astype(compute_dtype(dtype)) for n in (below, below + 1))
        return lerp(low, high, positions - below, 1 - (positions - below)).astype(dtype)

    def with_nan(self, results: Tensor) -> Tensor:
        """Return `results` with NaN for each row that has a NaN. If NaNs are skipped, the row must be all NaN."""
        if not is_inexact(self._rows.dtype):
            return results
        if self._skips_nan:
            return ew.where(self.counts > 0, results, math.nan)
        largest = self.at(self.counts - 1)
        return ew.where(ew.isnan(largest), largest.astype(results.dtype), results)


def _median(a: ArrayLike, axis: Axes, out: Out, keepdims: bool, caller: str, *, skips_nan: bool = False) -> Tensor:
    x = as_inexact(a, caller)
    axes = as_axes(axis, x.ndim, caller)
    if not x.size:
        return cast_for_out(x.mean(axes, keepdims=keepdims), out, caller)
    rows = _SortedRows(_merge_axes(x, axes), skips_nan, caller)
    middle = rows.at(concat([(rows.counts - 1) // 2, rows.counts // 2], 1))
    medians = rows.with_nan(middle.mean(1, keepdims=True))
    return cast_for_out(medians.reshape(_reduced_shape(x.shape, axes, keepdims)).astype(x.dtype), out, caller)


@numpy_function
def median(
    a: ArrayLike, axis: Axes = None, out: Out = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """Return the median over `axis`, or NaN if any element is NaN. `a` is never overwritten."""
    return _median(a, axis, out, keepdims, "median")


@numpy_function
def nanmedian(
    a: ArrayLike, axis: Axes = None, out: Out = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """Return the `median` of the elements that are not NaN, or NaN if all elements are NaN."""
    return _median(a, axis, out, keepdims, "nanmedian", skips_nan=True)


def _weighted_positions(rows: _SortedRows, weights: Tensor, fractions: Tensor, caller: str) -> Tensor:
    """Return, for each row and fraction, the first position at which the cumulative share of the weight reaches it."""
    running = cumulative_sum(take_along_axis(weights, rows.order), 1)
    total = running[:, -1:]
    is_unusable = (~ew.isfinite(total) | (total == 0)) & (rows.counts > 0)
    raise_if(is_unusable, f"{caller}: the weights of each slice must have a finite sum that is not 0")
    # The leading elements without weight must not become the quantile 0.
    shares = ew.where(running == 0, -1, running / total).astype(fractions.dtype)
    return vmap(lambda row: searchsorted(row, fractions))(shares)


def _as_weights(weights: ArrayLike, x: Tensor, axis: Axes, method: str, skips_nan: bool, caller: str) -> Tensor:
    if method != "inverted_cdf":
        raise ValueError(f'{caller}: weights need method="inverted_cdf", not {method!r}')
    w = as_array(broadcast_weights(weights, x, axis, caller).detach(), caller, float64)
    raise_if((w < 0).any(), f"{caller}: weights must not be negative")
    return ew.where(ew.isnan(x), 0, w) if skips_nan else w


def _quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes,
    out: Out,
    method: str,
    keepdims: bool,
    weights: ArrayLike | None,
    caller: str,
    *,
    scale: int = 1,
    skips_nan: bool = False,
) -> Tensor:
    """Return the quantiles at the fractions `q / scale`."""
    x, fractions = as_array(a, caller), as_inexact(q, caller) / scale
    if "c" in (x.dtype.kind, fractions.dtype.kind):
        raise TypeError(f"{caller}: complex numbers have no quantiles; take abs or real first")
    as_choice(method, _METHODS, caller, "method")
    raise_if(~((fractions >= 0) & (fractions <= 1)), f"{caller}: q must lie from 0 to {scale}")
    axes = as_axes(axis, x.ndim, caller)
    shape = (*fractions.shape, *_reduced_shape(x.shape, axes, keepdims))
    w = None if weights is None else _as_weights(weights, x, axis, method, skips_nan, caller)

    # In NumPy, an integer `q` (0 or 1) selects an extreme without interpolation, and a Python float `q` does not
    # promote float32 data.
    q_is_integer = scale == 1 and not is_inexact(as_array(q, caller).dtype)
    selects = method in _SELECTING_METHODS or (method == "linear" and q_is_integer)
    is_weak = isinstance(operand_type(q, caller), type)
    dtype = x.dtype if selects else common_dtype(x.dtype, float if is_weak else fractions.dtype)
    if not math.prod(x.shape[n] for n in axes):
        if not skips_nan:
            raise IndexError(f"{caller}: shape {x.shape} has no element along axes {axes}; nan{caller} gives NaN then")
        return cast_for_out(full(shape, math.nan, dtype=common_dtype(x.dtype, float)), out, caller)

    rows = _SortedRows(_merge_axes(x, axes), skips_nan, caller)
    fractions = fractions.reshape(-1).astype(compute_dtype(fractions.dtype))
    if w is None:
        positions = _METHODS[method](rows.counts.astype(fractions.dtype), fractions)
    else:
        positions = _weighted_positions(rows, _merge_axes(w, axes), fractions, caller)
    results = rows.with_nan(rows.at(positions) if selects else rows.between(positions, dtype))
    return cast_for_out(as_array(results, caller).T.reshape(shape).astype(dtype), out, caller)


@numpy_function
def quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
) -> Tensor:
    """Return the quantiles over `axis`, or NaN if any element is NaN. They are differentiable in `a` and in `q`.

    Between a number and an infinity the result is that infinity, where NumPy may give NaN.

    Args:
        a: The real numbers to reduce.
        q: A fraction from 0 to 1, or an array of fractions. The axes of `q` come first in the result.
        axis: One axis or a tuple of axes, by default all.
        out: The array that receives the result.
        overwrite_input: Has no effect: `a` is never overwritten.
        method: Any of NumPy's 13 estimators, such as "linear", "nearest", "hazen" or "inverted_cdf".
        keepdims: If True, the reduced axes stay in the result with size 1.
        weights: How much each element counts, laid out as for `average`. This needs the method "inverted_cdf".
    """
    return _quantile(a, q, axis, out, method, keepdims, weights, "quantile")


@numpy_function
def percentile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
) -> Tensor:
    """Return `quantile(a, q / 100)`, with the same options."""
    return _quantile(a, q, axis, out, method, keepdims, weights, "percentile", scale=100)


@numpy_function
def nanquantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
) -> Tensor:
    """Return the `quantile` of the elements that are not NaN, or NaN if all elements are NaN."""
    return _quantile(a, q, axis, out, method, keepdims, weights, "nanquantile", skips_nan=True)


@numpy_function
def nanpercentile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
) -> Tensor:
    """Return `nanquantile(a, q / 100)`, with the same options."""
    return _quantile(a, q, axis, out, method, keepdims, weights, "nanpercentile", scale=100, skips_nan=True)
