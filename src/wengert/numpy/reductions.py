"""Sums, products, extrema, means and variances, with NumPy's options.

`axis` is one axis, a tuple of axes, or None for all. `where` is a mask of the elements to include, and the others get a
gradient of exactly 0. A call without `dtype`, `out`, `initial` or `where` goes straight to the tensor's method.
"""

from __future__ import annotations

import math

from wengert.arrays import elementwise as ew, sequences
from wengert.arrays.shaping import broadcast_to
from wengert.core.dtypes import DTypeLike, as_dtype, bool_, compute_dtype, is_inexact, real_of
from wengert.core.shapes import Shape, as_axes, broadcasts_to
from wengert.core.sizes.numbers import is_bounded
from wengert.numpy.arguments import NO_VALUE, NoValue, along_axis, as_array, as_inexact
from wengert.numpy.elementwise import add, logical_and, logical_or, maximum, minimum, multiply, subtract
from wengert.numpy.ufuncs import as_mask, ufunc
from wengert.numpy.wrapping import as_target, numpy_function
from wengert.tensors.methods import Out
from wengert.tensors.numpy_tensor import common_dtype, operand_type
from wengert.tensors.operands import ArrayLike
from wengert.tensors.scalar_arguments import check_real_scalar
from wengert.tensors.tensor import Axes, Tensor

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "max",
    "mean", "min", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip

Initial = ArrayLike | NoValue | None


def cast_for_out(result: Tensor, out: Out, caller: str) -> Tensor:
    """Return `result` in the dtype of `out`. Unlike a ufunc, a reduction may store floats in an array of integers."""
    return result if out is None else as_array(result, caller, as_target(out, caller, "out").dtype)


def broadcast_mask(where: ArrayLike, shape: Shape, caller: str) -> Tensor:
    """Return the argument `where` as bools with the shape of the array that is reduced."""
    mask = as_mask(where, caller)
    if not broadcasts_to(mask.shape, shape):
        raise ValueError(f"{caller}: where has shape {mask.shape}, which must broadcast to the array's shape, {shape}")
    return broadcast_to(mask, shape)


def reduction_axes(x: Tensor, axis: Axes, caller: str) -> tuple[int, ...]:
    """Return the axes that `axis` names. NumPy accepts the axes 0 and -1 for a scalar, and reduces nothing."""
    return () if not x.ndim and axis in (0, -1) else as_axes(axis, x.ndim, caller)


def reduce_with(
    f: ufunc[Tensor],
    x: Tensor,
    axis: Axes,
    dtype: DTypeLike | None,
    out: Out,
    keepdims: bool,
    initial: Initial,
    where: ArrayLike,
    caller: str,
) -> Tensor:
    """Reduce `x` with a ufunc. The arguments are checked here, so that an error names the user's function."""
    axes = reduction_axes(x, axis, caller)
    mask = True if where is True else broadcast_mask(where, x.shape, caller)
    if dtype is None and out is not None and f.identity is not None:
        dtype = common_dtype(x.dtype, as_target(out, caller, "out").dtype)
    target = None if dtype is None else as_dtype(dtype, caller)
    return cast_for_out(f.reduce(x, axes, target, None, keepdims, initial, mask), out, caller)


@numpy_function
def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return the sum over `axis`, plus `initial`. Without `dtype`, bools and integers are summed in 64 bits."""
    x = as_array(a, "sum")
    if dtype is None and out is None and initial is NO_VALUE and where is True and x.ndim:
        return x.sum(axis, keepdims=keepdims)
    return reduce_with(add, x, axis, dtype, out, keepdims, initial, where, "sum")


@numpy_function
def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return the product over `axis`, times `initial`. The derivatives are correct even where elements are zero."""
    x = as_array(a, "prod")
    if dtype is None and out is None and initial is NO_VALUE and where is True and x.ndim:
        return x.prod(axis, keepdims=keepdims)
    return reduce_with(multiply, x, axis, dtype, out, keepdims, initial, where, "prod")


@numpy_function
def any(a: ArrayLike, axis: Axes = None, out: Out = None, keepdims: bool = False, *, where: ArrayLike = True) -> Tensor:
    """Return whether any element over `axis` is nonzero."""
    x = as_array(a, "any")
    if where is True and x.ndim:
        return x.any(axis, keepdims=keepdims)
    return reduce_with(logical_or, x, axis, None, None, keepdims, NO_VALUE, where, "any")


@numpy_function
def all(a: ArrayLike, axis: Axes = None, out: Out = None, keepdims: bool = False, *, where: ArrayLike = True) -> Tensor:
    """Return whether every element over `axis` is nonzero."""
    x = as_array(a, "all")
    if where is True and x.ndim:
        return x.all(axis, keepdims=keepdims)
    return reduce_with(logical_and, x, axis, None, None, keepdims, NO_VALUE, where, "all")


def _complex_argmax(z: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    """Return the index of the first NaN, or else of the largest real part, with ties broken by the imaginary part."""
    z = z.detach()
    real = ew.where(ew.isnan(z), math.nan, z.real)
    is_candidate = real == real.max(axis, keepdims=True)
    largest_imag = ew.where(is_candidate, z.imag, -math.inf).max(axis, keepdims=True)
    return (ew.isnan(z) | (is_candidate & (z.imag == largest_imag))).argmax(axis, keepdims=keepdims)


def extremum(
    a: ArrayLike, is_max: bool, axis: Axes, keepdims: bool, initial: Initial, where: ArrayLike, caller: str
) -> Tensor:
    """Return the maximum of `a` if `is_max`, and otherwise the minimum."""
    x = as_array(a, caller)
    has_initial = initial is not NO_VALUE and initial is not None
    # A size that a compiled loop or branch computes is unknown here, so the reduction checks it at run time.
    is_empty = not is_bounded(x.size) and not x.size
    if not has_initial and is_empty and 0 in [x.shape[n] for n in as_axes(axis, x.ndim, caller)]:
        raise ValueError(f"{caller}: shape {x.shape} has no element to compare along axis={axis}; check the size first")
    if not has_initial and where is True and x.ndim and x.dtype.kind != "c":
        return x.max(axis, keepdims=keepdims) if is_max else x.min(axis, keepdims=keepdims)
    if not has_initial and where is not True:
        raise ValueError(f"{caller}: where may leave no element, so also give the result for that case, as initial")
    return reduce_with(maximum if is_max else minimum, x, axis, None, None, keepdims, initial, where, caller)


@numpy_function
def max(
    a: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return the largest of `initial` and the elements over `axis`. Tied elements share the gradient equally.

    NaN wins over any number. Complex numbers are ordered by their real part, and then by their imaginary part.
    """
    return cast_for_out(extremum(a, True, axis, keepdims, initial, where, "max"), out, "max")


@numpy_function
def min(
    a: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return the smallest of `initial` and the elements over `axis`. Ties, NaN and order are as for `max`."""
    return cast_for_out(extremum(a, False, axis, keepdims, initial, where, "min"), out, "min")


amax = max
amin = min


@numpy_function
def ptp(a: ArrayLike, axis: Axes = None, out: Out = None, keepdims: bool = False) -> Tensor:
    """Return the maximum minus the minimum over `axis`, in the dtype of `a`."""
    x = as_array(a, "ptp")
    if x.dtype == bool_:
        raise TypeError("ptp: bools cannot be subtracted; convert with astype")
    largest, smallest = (extremum(x, is_max, axis, keepdims, NO_VALUE, True, "ptp") for is_max in (True, False))
    return cast_for_out(largest - smallest, out, "ptp")


@numpy_function
def argmax(a: ArrayLike, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the first maximum along `axis`, by default in the flattened array."""
    x = as_array(a, "argmax")
    axis = None if not x.ndim and axis in (0, -1) else axis
    return _complex_argmax(x, axis, keepdims) if x.dtype.kind == "c" else x.argmax(axis, keepdims=keepdims)


@numpy_function
def argmin(a: ArrayLike, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the first minimum along `axis`, by default in the flattened array."""
    x = as_array(a, "argmin")
    axis = None if not x.ndim and axis in (0, -1) else axis
    return _complex_argmax(-x, axis, keepdims) if x.dtype.kind == "c" else x.argmin(axis, keepdims=keepdims)


def masked_mean(
    x: Tensor, axis: Axes, dtype: DTypeLike | None, keepdims: bool, mask: Tensor | None, caller: str
) -> Tensor:
    """Return the mean of the elements of `x` that `mask` selects, or NaN where it selects none."""
    axes = as_axes(axis, x.ndim, caller)
    x = as_inexact(x, caller) if dtype is None else as_array(x, caller, dtype)
    if mask is None and is_inexact(x.dtype):
        return x.mean(axes, keepdims=keepdims)
    count = math.prod(x.shape[n] for n in axes) if mask is None else mask.sum(axes, keepdims=keepdims)
    terms = x if mask is None else ew.where(mask, x, False)
    total = terms.sum(axes, compute_dtype(x.dtype), keepdims=keepdims)
    return ew.where(count > 0, total / count, math.nan).astype(x.dtype)


@numpy_function
def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tensor:
    """Return the mean over `axis`. Integers give float64. The mean of no elements is NaN, without a warning."""
    x = as_array(a, "mean")
    if dtype is None and out is None and where is True:
        return x.mean(axis, keepdims=keepdims)
    mask = None if where is True else broadcast_mask(where, x.shape, "mean")
    return cast_for_out(masked_mean(x, axis, dtype, keepdims, mask, "mean"), out, "mean")


def as_correction(ddof: float, correction: float | NoValue, caller: str) -> float:
    """Return `correction`, which is the Array API's name for `ddof`, if it was given, and otherwise `ddof`."""
    if correction is not NO_VALUE and ddof != 0:
        raise ValueError(f"{caller}: correction is another name for ddof, so give only one of them")
    return check_real_scalar(ddof if correction is NO_VALUE else correction, caller, "ddof")


def masked_dispersion(
    x: Tensor,
    axes: tuple[int, ...],
    dtype: DTypeLike | None,
    ddof: float,
    keepdims: bool,
    mask: Tensor | None,
    center: ArrayLike | NoValue | None,
    caller: str,
    is_std: bool,
) -> Tensor:
    """Return the variance of the elements that `mask` selects, or with `is_std` its square root."""
    x = as_inexact(x, caller)
    target = None if dtype is None else as_dtype(dtype, caller)
    wide = x.astype(compute_dtype(x.dtype if target is None else common_dtype(x.dtype, target)), copy=False)
    if center is NO_VALUE or center is None:
        target = real_of(x.dtype) if target is None else target
        center = masked_mean(wide, axes, None if is_inexact(target) else target, True, mask, caller)
    elif target is None:
        target = real_of(common_dtype(x.dtype, operand_type(center, caller)))
    deviations = subtract(wide, center)
    if mask is not None:
        deviations = ew.where(mask, deviations, 0)
    squares = deviations.real**2 + deviations.imag**2 if deviations.dtype.kind == "c" else deviations**2
    total = squares.sum(axes, None if is_inexact(target) else target, keepdims=keepdims)
    count = math.prod(x.shape[n] for n in axes) if mask is None else mask.sum(axes, keepdims=keepdims)
    result = total / ew.maximum(count - ddof, 0)
    if is_std:
        result = ew.where(result == 0, 0, ew.sqrt(result))  # The square root has no derivative at 0.
    return ew.where((count > 0) | (count > ddof), result, math.nan).astype(target)


def _dispersion(
    a: ArrayLike,
    axis: Axes,
    dtype: DTypeLike | None,
    ddof: float,
    keepdims: bool,
    where: ArrayLike,
    center: ArrayLike | NoValue | None,
    *,
    is_std: bool,
) -> Tensor:
    caller = "std" if is_std else "var"
    x = as_array(a, caller)
    axes = as_axes(axis, x.ndim, caller)
    # Without degrees of freedom `Tensor.std` and `Tensor.var` give NaN, whereas NumPy divides by 0.
    if dtype is None and where is True and center is NO_VALUE and math.prod([x.shape[n] for n in axes]) > ddof:
        return (x.std if is_std else x.var)(axis, correction=ddof, keepdims=keepdims)
    mask = None if where is True else broadcast_mask(where, x.shape, caller)
    return masked_dispersion(x, axes, dtype, ddof, keepdims, mask, center, caller, is_std)


@numpy_function
def var(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | NoValue | None = NO_VALUE,
    correction: float | NoValue = NO_VALUE,
) -> Tensor:
    """Return the sum of the `n` squared deviations over `axis`, divided by `n - ddof`.

    `correction` is another name for `ddof`. `mean` is an optional precomputed mean, as with `keepdims=True`.
    """
    ddof = as_correction(ddof, correction, "var")
    return cast_for_out(_dispersion(a, axis, dtype, ddof, keepdims, where, mean, is_std=False), out, "var")


@numpy_function
def std(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | NoValue | None = NO_VALUE,
    correction: float | NoValue = NO_VALUE,
) -> Tensor:
    """Return the square root of `var`. Where all elements are equal, the gradient is 0."""
    ddof = as_correction(ddof, correction, "std")
    return cast_for_out(_dispersion(a, axis, dtype, ddof, keepdims, where, mean, is_std=True), out, "std")


def running_total(
    f: ufunc[Tensor],
    a: ArrayLike,
    axis: int | None,
    dtype: DTypeLike | None,
    out: Out,
    caller: str,
    include_initial: bool = False,
) -> Tensor:
    """Return the running sum if `f` is `add`, or the running product if it is `multiply`."""
    x, axis = along_axis(a, axis, caller, min_ndim=1)
    if dtype is None and out is not None:
        dtype = common_dtype(x.dtype, as_target(out, caller, "out").dtype)
    accumulate = sequences.cumulative_prod if f is multiply else sequences.cumulative_sum
    totals = accumulate(as_array(x, caller, dtype), axis, include_initial=include_initial)
    return cast_for_out(totals if dtype is None else as_array(totals, caller, dtype), out, caller)


@numpy_function
def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> Tensor:
    """Return the running sum along `axis`, by default of the flattened array."""
    return running_total(add, a, axis, dtype, out, "cumsum")


@numpy_function
def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> Tensor:
    """Return the running product along `axis`, by default of the flattened array."""
    return running_total(multiply, a, axis, dtype, out, "cumprod")


def _require_axis(x: ArrayLike, axis: int | None, caller: str) -> Tensor:
    array = as_array(x, caller)
    if axis is None and array.ndim > 1:
        raise ValueError(f"{caller}: shape {array.shape} has several axes; say which with axis=")
    return array


@numpy_function
def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    include_initial: bool = False,
) -> Tensor:
    """Return the running sum along `axis`, which only a vector may omit. With `include_initial`, it starts with 0."""
    caller = "cumulative_sum"
    return running_total(add, _require_axis(x, axis, caller), axis, dtype, out, caller, include_initial)


@numpy_function
def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    include_initial: bool = False,
) -> Tensor:
    """Return the running product along `axis`, which only a vector may omit. With `include_initial`, 1 comes first."""
    caller = "cumulative_prod"
    return running_total(multiply, _require_axis(x, axis, caller), axis, dtype, out, caller, include_initial)
