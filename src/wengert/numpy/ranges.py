"""Evenly spaced numbers, rounded exactly as in NumPy and differentiable with respect to their end points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, SupportsIndex, cast, overload

import numpy as np

from wengert.arrays import creation, elementwise as ew
from wengert.arrays.elementwise import where
from wengert.arrays.nn_primitives import raise_if, with_derivative_of
from wengert.arrays.shaping import moveaxis
from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DType, DTypeLike, as_dtype, float64, int64, is_inexact
from wengert.core.shapes import as_axis, as_int, broadcast_shapes, checked_shape
from wengert.core.sizes.numbers import Size, SymbolicFloat, pin
from wengert.numpy.arguments import as_array, from_value, promote, with_leading_axes
from wengert.numpy.elementwise import log10, power
from wengert.numpy.wrapping import numpy_function
from wengert.ops import pointwise
from wengert.ops.indexing import size_from_data
from wengert.ops.ordering import iota
from wengert.tensors.numpy_tensor import NumPyTensor, as_class, common_dtype
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.reading import static_values
from wengert.tensors.tensor import Tensor, wrap

__all__ = ["arange", "geomspace", "linspace", "logspace"]

_USE_LINSPACE = "use linspace instead"


def static_number(x: object, caller: str, argument: str) -> complex | np.generic:
    """Return a number on which the size of a result depends. Under `jit`, a traced number becomes a guard."""
    if isinstance(x, Tensor | np.ndarray):
        if x.ndim:
            raise TypeError(f"{caller}: {argument} must be one number, not an array of shape {x.shape}; see linspace")
        values = static_values(x, caller, _USE_LINSPACE) if isinstance(x, Tensor) else x
        x = values.item() if isinstance(x, Tensor) and x._weak_dtype is not None else values[()]
    if not isinstance(x, int | float | complex | np.generic):
        raise TypeError(f"{caller}: {argument} must be a number, not {x!r:.60}")
    return x


def range_bounds(bounds: Sequence[object], caller: str) -> list[complex | np.generic]:
    """Return the start, stop and step of a range as numbers. If all are integers, traced ones may become `Size`s."""
    if all(isinstance(x, int) or (isinstance(x, Tensor) and x.dtype == int64 and not x.ndim) for x in bounds):
        return [x if isinstance(x, int) else size_from_data(to_value(x, caller), caller, _USE_LINSPACE) for x in bounds]
    return [static_number(x, caller, name) for x, name in zip(bounds, ("start", "stop", "step"), strict=True)]


def _range_values(numbers: Sequence[complex | np.generic], dtype: DType | None) -> Tensor:
    """Return `numpy.arange(*numbers)`. Symbolic numbers are pinned unless `wg.arange` is sure to give that result."""
    types = set(map(type, numbers))
    is_integer_range = types <= {int, Size} and dtype in (None, int64, float64, np.int32, np.float32)
    is_float_range = types <= {int, Size, float, SymbolicFloat} and dtype in (None, float64)
    if types & {Size, SymbolicFloat} and (is_integer_range or is_float_range):
        return creation.arange(*cast("tuple[float, float, float]", numbers), dtype=dtype)
    values = cast("Callable[..., np.ndarray]", np.arange)(*map(pin, numbers), dtype=dtype)
    return wrap(values.view(as_dtype(values.dtype, "arange")))


@numpy_function
def arange(
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    step: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return the numbers from `start` up to but excluding `stop`, in steps of `step`. `arange(n)` counts from 0.

    The result is differentiable with respect to `start` and `step`. All three numbers decide its size, so `vmap` cannot
    map over them, and `jit` guards on the value of a traced float.
    """
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise TypeError("arange: pass at least stop, as in arange(5)")
    given = {"start": 0 if start is None else start, "stop": stop, "step": 1 if step is None else step}
    numbers = range_bounds(list(given.values()), "arange")
    if numbers[2] == 0:
        raise ZeroDivisionError("arange: step must not be zero")
    target = None if dtype is None else as_dtype(dtype, "arange")
    result = as_class(_range_values(numbers, target), NumPyTensor)
    if is_inexact(result.dtype) and any(isinstance(x, Tensor) and is_inexact(x.dtype) for x in (start, step)):
        # The formula supplies only the derivative, because NumPy rounds differently.
        first, spacing = (as_array(given[name], "arange", result.dtype) for name in ("start", "step"))
        result = with_derivative_of(result, first + spacing * creation.arange(result.size, dtype=result.dtype))
    return result if device is None else result.to(device)


def _as_count(num: SupportsIndex, caller: str) -> int:
    count = as_int(num, caller, "num")
    if count < 0:
        raise ValueError(f"{caller}: num must not be negative, but is {count}")
    return checked_shape((count,), caller)[0]


def _points(first: Tensor, last: Tensor, count: int, endpoint: bool, caller: str) -> tuple[Tensor, Tensor | float]:
    """Return evenly spaced points along a new first axis, and their spacing, which is NaN if there is none."""
    ndim = len(broadcast_shapes(caller, first.shape, last.shape))
    indices = from_value(pointwise.cast(iota((count, *[1] * ndim)), first.dtype))
    span, intervals = last - first, count - bool(endpoint)
    if intervals <= 0:
        return indices * span + first, np.nan
    step = span / intervals
    # If the step underflows, divide the indices instead of the span.
    underflows = (step == 0).any()
    divisor = where(underflows, as_array(intervals, caller, first.dtype), 1)
    points = indices / divisor * where(underflows, span, step) + first
    if endpoint:
        points[-1] = last
    return points, step


def _move_axis_and_cast(points: Tensor, dtype: DTypeLike | None, axis: int, caller: str) -> Tensor:
    """Move the first axis of `points` to `axis`, and convert the result to `dtype`."""
    axis = as_axis(axis, points.ndim, caller)
    return as_array(moveaxis(points, 0, axis) if axis else points, caller, dtype)


@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    retstep: Literal[False] = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike = None,
) -> Tensor: ...
@overload
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    *,
    retstep: Literal[True],
    dtype: DTypeLike | None = None,
    axis: int = 0,
    device: DeviceLike = None,
) -> tuple[Tensor, Tensor | float]: ...
@numpy_function
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike = None,
) -> Tensor | tuple[Tensor, Tensor | float]:
    """Return `num` evenly spaced numbers from `start` to `stop`, and with `retstep` also their spacing.

    The end points may be arrays, and the numbers then run along `axis`. An integer `dtype` rounds them down.
    """
    first, last = promote("linspace", start, stop, inexact=True)
    points, step = _points(first, last, _as_count(num, "linspace"), endpoint, "linspace")
    if dtype is not None and as_dtype(dtype, "linspace").kind in "iu":
        points = ew.floor(points)
    points = _move_axis_and_cast(points, dtype, axis, "linspace")
    points = points if device is None else points.to(device)
    return (points, step) if retstep else points


@numpy_function
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Tensor:
    """Return `base` to the powers `linspace(start, stop, num)`. `start`, `stop` and `base` may be arrays."""
    base_ndim = as_array(base, "logspace").ndim
    # If `base` is an array, NumPy treats Python's numbers as float64 instead of adapting them to the other end point.
    ends = [as_array(x, "logspace") if base_ndim else x for x in (start, stop)]
    first, last = promote("logspace", *ends, inexact=True)
    exponents, _ = _points(with_leading_axes(first, base_ndim), last, _as_count(num, "logspace"), endpoint, "logspace")
    return _move_axis_and_cast(power(base, exponents), dtype, axis, "logspace")


@numpy_function
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Tensor:
    """Return `num` numbers from `start` to `stop`, each a constant multiple of the one before it."""
    count = _as_count(num, "geomspace")
    ends = [as_array(x, "geomspace") for x in (start, stop)]
    requested = float64 if dtype is None else as_dtype(dtype, "geomspace")
    working = common_dtype(*[x.dtype for x in ends], requested, float)
    first, last = (as_array(x, "geomspace", working) for x in ends)
    raise_if((first == 0) | (last == 0), "geomspace: start and stop must not be zero; use linspace")
    # Rotate the sequence so that it starts on the positive real axis, away from the branch cut of the logarithm.
    direction = as_array(ew.sign(first), "geomspace")
    first, last = first / direction, last / direction
    exponents, _ = _points(log10(first), log10(last), count, endpoint, "geomspace")
    points = power(10.0, exponents)
    points[:1] = first
    if endpoint and count > 1:
        points[-1] = last
    return _move_axis_and_cast(points * direction, dtype, axis, "geomspace")
