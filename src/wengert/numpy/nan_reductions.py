"""The reductions that skip NaN. A NaN element gets a gradient of exactly 0.

Where NumPy warns that a slice holds nothing but NaN, these functions return NaN silently.
"""

from __future__ import annotations

import math

from wengert.arrays import elementwise as ew
from wengert.arrays.nn_primitives import raise_if
from wengert.core.dtypes import DTypeLike, as_dtype, is_inexact, real_of
from wengert.core.shapes import as_axes
from wengert.numpy import reductions
from wengert.numpy.arguments import NO_VALUE, NoValue, as_array
from wengert.numpy.elementwise import add, multiply
from wengert.numpy.reductions import Initial, broadcast_mask, cast_for_out
from wengert.numpy.wrapping import as_target, numpy_function
from wengert.tensors.methods import Out
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum",
    "nanvar",
]  # fmt: skip


def _without_nan(a: ArrayLike, replacement: complex, caller: str) -> Tensor:
    x = as_array(a, caller)
    return as_array(ew.where(ew.isnan(x), replacement, x), caller) if is_inexact(x.dtype) else x


def _extremum_identity(x: Tensor, is_max: bool) -> complex:
    """Return the identity of `max` for the dtype of `x`, which is -inf, or of `min` if `is_max` is False."""
    infinity = -math.inf if is_max else math.inf
    return complex(infinity, infinity) if x.dtype.kind == "c" else infinity


def _included(x: Tensor, where: ArrayLike, caller: str) -> Tensor:
    """Return the mask of the elements that `where` selects and that are not NaN."""
    return ~ew.isnan(x) if where is True else ~ew.isnan(x) & broadcast_mask(where, x.shape, caller)


@numpy_function
def nansum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return `sum`, with each NaN counted as 0."""
    x = _without_nan(a, 0, "nansum")
    return reductions.reduce_with(add, x, axis, dtype, out, keepdims, initial, where, "nansum")


@numpy_function
def nanprod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return `prod`, with each NaN counted as 1."""
    x = _without_nan(a, 1, "nanprod")
    return reductions.reduce_with(multiply, x, axis, dtype, out, keepdims, initial, where, "nanprod")


@numpy_function
def nancumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> Tensor:
    """Return `cumsum`, with each NaN counted as 0."""
    return reductions.running_total(add, _without_nan(a, 0, "nancumsum"), axis, dtype, out, "nancumsum")


@numpy_function
def nancumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> Tensor:
    """Return `cumprod`, with each NaN counted as 1."""
    return reductions.running_total(multiply, _without_nan(a, 1, "nancumprod"), axis, dtype, out, "nancumprod")


def _extremum(
    a: ArrayLike, is_max: bool, axis: Axes, keepdims: bool, initial: Initial, where: ArrayLike, caller: str
) -> Tensor:
    x = as_array(a, caller)
    if not is_inexact(x.dtype):
        return reductions.extremum(x, is_max, axis, keepdims, initial, where, caller)
    identity = _extremum_identity(x, is_max)
    has_number = _included(x, where, caller).any(reductions.reduction_axes(x, axis, caller), keepdims=keepdims)
    if initial is not NO_VALUE and initial is not None:  # An initial NaN is skipped like any other.
        start = as_array(initial, caller, x.dtype)
        has_number, initial = has_number | ~ew.isnan(start), _without_nan(start, identity, caller)
    best = reductions.extremum(_without_nan(x, identity, caller), is_max, axis, keepdims, initial, where, caller)
    return ew.where(has_number, best, math.nan)


@numpy_function
def nanmax(
    a: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return the `max` of the elements that are not NaN, or NaN if all elements are NaN."""
    return cast_for_out(_extremum(a, True, axis, keepdims, initial, where, "nanmax"), out, "nanmax")


@numpy_function
def nanmin(
    a: ArrayLike,
    axis: Axes = None,
    out: Out = None,
    keepdims: bool = False,
    initial: Initial = NO_VALUE,
    where: ArrayLike = True,
) -> Tensor:
    """Return the `min` of the elements that are not NaN, or NaN if all elements are NaN."""
    return cast_for_out(_extremum(a, False, axis, keepdims, initial, where, "nanmin"), out, "nanmin")


def _without_nan_for_search(a: ArrayLike, is_max: bool, axis: int | None, caller: str) -> Tensor:
    """Return `a` with each NaN replaced by -inf for `argmax`, or inf for `argmin`. Raise if a slice is all NaN."""
    x = as_array(a, caller).detach()
    has_only_nan = ew.isnan(x).all(reductions.reduction_axes(x, axis, caller))
    raise_if(has_only_nan, f"{caller}: a slice has no element other than NaN; drop it or fill it first")
    return _without_nan(x, _extremum_identity(x, is_max), caller)


@numpy_function
def nanargmax(a: ArrayLike, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Tensor:
    """Return the `argmax` of the elements that are not NaN. Raise `ValueError` if all elements are NaN."""
    return reductions.argmax(_without_nan_for_search(a, True, axis, "nanargmax"), axis, keepdims=keepdims)


@numpy_function
def nanargmin(a: ArrayLike, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Tensor:
    """Return the `argmin` of the elements that are not NaN. Raise `ValueError` if all elements are NaN."""
    return reductions.argmin(_without_nan_for_search(a, False, axis, "nanargmin"), axis, keepdims=keepdims)


def _check_can_hold_nan(x: Tensor, dtype: DTypeLike | None, out: Out, caller: str) -> None:
    if not is_inexact(x.dtype):
        return
    if dtype is not None and not is_inexact(as_dtype(dtype, caller)):
        raise TypeError(f"{caller}: the result may be NaN, so dtype must be a float, not {as_dtype(dtype, caller)}")
    if out is not None and not is_inexact(as_target(out, caller, "out").dtype):
        raise TypeError(f"{caller}: the result may be NaN, so out must hold floats, not {out.dtype}")


@numpy_function
def nanmean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tensor:
    """Return the `mean` of the elements that are not NaN, or NaN if all elements are NaN."""
    caller = "nanmean"
    x = as_array(a, caller)
    _check_can_hold_nan(x, dtype, out, caller)
    result = reductions.masked_mean(x, axis, dtype, keepdims, _included(x, where, caller), caller)
    return cast_for_out(result, out, caller)


def _dispersion(
    a: ArrayLike,
    axis: Axes,
    dtype: DTypeLike | None,
    out: Out,
    ddof: float,
    keepdims: bool,
    where: ArrayLike,
    center: ArrayLike | NoValue | None,
    *,
    is_std: bool,
) -> Tensor:
    caller = "nanstd" if is_std else "nanvar"
    x = as_array(a, caller)
    _check_can_hold_nan(x, dtype, out, caller)
    axes, mask = as_axes(axis, x.ndim, caller), _included(x, where, caller)
    result = reductions.masked_dispersion(x, axes, dtype, ddof, keepdims, mask, center, caller, is_std)
    if is_inexact(x.dtype):
        result = ew.where(mask.sum(axes, keepdims=keepdims) > ddof, result, math.nan)
        result = result.astype(real_of(x.dtype) if dtype is None else dtype)
    return cast_for_out(result, out, caller)


@numpy_function
def nanvar(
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
    """Return the `var` of the elements that are not NaN, or NaN if there are at most `ddof` of them."""
    ddof = reductions.as_correction(ddof, correction, "nanvar")
    return _dispersion(a, axis, dtype, out, ddof, keepdims, where, mean, is_std=False)


@numpy_function
def nanstd(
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
    """Return the `std` of the elements that are not NaN, or NaN if there are at most `ddof` of them."""
    ddof = reductions.as_correction(ddof, correction, "nanstd")
    return _dispersion(a, axis, dtype, out, ddof, keepdims, where, mean, is_std=True)
