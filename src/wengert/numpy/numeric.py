"""Elementwise functions that are not ufuncs, and comparisons of whole arrays."""

from __future__ import annotations

import math

import numpy as np

from wengert import special
from wengert.arrays import closeness, elementwise as ew, reductions
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.sequences import cumulative_sum, diff
from wengert.core.dtypes import DTypeLike, as_dtype, bool_, float64, float_info, is_inexact
from wengert.core.shapes import as_axis, as_int
from wengert.numpy import elementwise as ufuncs
from wengert.numpy.arguments import NO_VALUE, Casting, NoValue, as_array, as_inexact, check_cast, promote
from wengert.numpy.ufuncs import masked_result
from wengert.numpy.wrapping import as_target, numpy_function
from wengert.tensors.methods import Order, Out
from wengert.tensors.numpy_tensor import NumPyScalar
from wengert.tensors.operands import ArrayLike
from wengert.tensors.reading import is_traced
from wengert.tensors.tensor import Tensor

__all__ = [
    "allclose",
    "angle",
    "around",
    "array_equal",
    "array_equiv",
    "clip",
    "fix",
    "i0",
    "imag",
    "isclose",
    "iscomplex",
    "isneginf",
    "isposinf",
    "isreal",
    "nan_to_num",
    "real",
    "real_if_close",
    "round",
    "sinc",
    "unwrap",
]  # fmt: skip

_SINC_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(12)]  # `sin(y) / y` in powers of `y**2`.


@numpy_function
def clip(
    a: ArrayLike,
    a_min: ArrayLike | NoValue | None = NO_VALUE,
    a_max: ArrayLike | NoValue | None = NO_VALUE,
    out: Out = None,
    *,
    min: ArrayLike | NoValue | None = NO_VALUE,
    max: ArrayLike | NoValue | None = NO_VALUE,
    where: ArrayLike = True,
    casting: Casting = "same_kind",
    order: Order = "K",
    dtype: DTypeLike | None = None,
    subok: bool = True,
) -> Tensor:
    """Limit the elements of `a` to the range between two bounds. A bound of None leaves that side unlimited.

    Where `a` equals a bound, the gradient goes to the bound. The options from `where` on are those of a ufunc.
    """
    if (a_min is NO_VALUE) != (a_max is NO_VALUE):
        raise TypeError("clip: give both a_min and a_max; write None for a side that has no bound")
    if a_min is not NO_VALUE and (min is not NO_VALUE or max is not NO_VALUE):
        raise ValueError("clip: give the bounds either as a_min and a_max, or as min and max, but not both ways")
    x = as_array(a, "clip")
    low, high = (min, max) if a_min is NO_VALUE else (a_min, a_max)
    if x.dtype.kind in "iu":  # A Python int beyond the range of the dtype limits nothing, and would not convert.
        low = None if isinstance(low, int) and low < np.iinfo(x.dtype).min else low
        high = None if isinstance(high, int) and high > np.iinfo(x.dtype).max else high
    bounds = {side: b for side, b in (("min", low), ("max", high)) if b is not None and b is not NO_VALUE}
    operands = promote("clip", x, *bounds.values())
    if dtype is not None:
        check_cast(operands[0].dtype, as_dtype(dtype, "clip"), casting, "clip")
        operands = [as_array(operand, "clip", dtype) for operand in operands]
    x, limits = operands[0], dict(zip(bounds, operands[1:], strict=True))
    if x.dtype.kind == "c":
        clipped = x.clone()[()]
        for name, limit in limits.items():
            clipped = (ufuncs.maximum if name == "min" else ufuncs.minimum)(clipped, limit)
    else:
        clipped = ew.clip(x, **limits)
    return masked_result(clipped, out, where, casting, "clip")


@numpy_function
def round(a: ArrayLike, decimals: int = 0, out: Out = None) -> Tensor:
    """Round to a number of decimals, with ties going to the even digit. Negative `decimals` round to tens and so on."""
    x, decimals = as_array(a, "round"), as_int(decimals, "round", "decimals")
    if x.dtype.kind in "iu":
        if -decimals > math.log10(np.iinfo(x.dtype).max):  # The dtype cannot hold the power of ten.
            return round(x.astype(float64), decimals).astype(x.dtype)
        return x.__round__(decimals) if decimals < 0 else x.clone()[()]
    if not decimals:
        return ufuncs.rint(x)
    if x.dtype == bool_:
        raise TypeError("round: bools have no decimals to round; convert with astype")
    if x.dtype.kind == "c":
        rounded = x.clone()
        rounded.real, rounded.imag = round(x.real, decimals), round(x.imag, decimals)
        return rounded[()]
    # As in NumPy, the scale is a power of ten that the dtype holds exactly, not its reciprocal.
    scale = as_array(10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf, "round", x.dtype)
    return ufuncs.rint(x * scale) / scale if decimals > 0 else ufuncs.rint(x / scale) * scale


@numpy_function
def around(a: ArrayLike, decimals: int = 0, out: Out = None) -> Tensor:
    """Round to a number of decimals. This is the older name of `round`."""
    return round(a, decimals)


def fix(x: ArrayLike, out: Out = None) -> Tensor:
    """Round each element toward zero, as `trunc` does."""
    return ufuncs.trunc(x, out=out)


def _like_argument(part: Tensor, argument: ArrayLike) -> Tensor:
    """Return `part` as a scalar if `argument` is a number and not an array."""
    is_array = isinstance(argument, Tensor | np.ndarray) and type(argument) is not NumPyScalar
    return part if is_array or part.ndim else part[()]


@numpy_function
def real(val: ArrayLike) -> Tensor:
    """Return a view of the real part of `val`."""
    return _like_argument(as_array(val, "real").real, val)


@numpy_function
def imag(val: ArrayLike) -> Tensor:
    """Return a view of the imaginary part of `val`. For a real `val` it is zeros, and cannot be written."""
    return _like_argument(as_array(val, "imag").imag, val)


@numpy_function
def angle(z: ArrayLike, deg: bool = False) -> Tensor:
    """Return the phase of each complex number, from -pi to pi, or in degrees with `deg`."""
    z = as_array(z, "angle")
    # The phase of a real number is piecewise constant, but the derivative of `arctan2` is NaN at the origin.
    radians = ufuncs.arctan2(z.imag, z.real) if z.dtype.kind == "c" else ufuncs.arctan2(0, z.detach())
    return radians * (180 / math.pi) if deg else radians


@numpy_function
def unwrap(
    p: ArrayLike, discont: ArrayLike | None = None, axis: int = -1, *, period: ArrayLike = 2 * math.pi
) -> Tensor:
    """Add multiples of `period` to the phases `p`, so that no step along `axis` is larger than half a period.

    A step that is smaller than `discont` is kept in any case.
    """
    phases, period = promote("unwrap", as_array(p, "unwrap"), period)
    axis = as_axis(axis, phases.ndim, "unwrap")
    steps = diff(phases, axis=axis)
    half = period / 2 if is_inexact(period.dtype) else period // 2
    wrapped = (steps + half) % period - half
    # A step of exactly half a period could go either way, so it keeps its direction.
    wrapped = ew.where((wrapped == -period / 2) & (steps > 0), half, wrapped)
    corrections = ew.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    if not phases.shape[axis]:
        return phases.clone()
    return phases + cumulative_sum(corrections, axis, dtype=phases.dtype, include_initial=True)


@numpy_function
def real_if_close(a: ArrayLike, tol: float = 100) -> Tensor:
    """Return the real part of `a` if all imaginary parts are below `tol`, and otherwise `a`.

    A `tol` above 1 is in units of the machine epsilon. The result's dtype depends on the values of `a`, so `vmap`
    cannot batch `a`.
    """
    x = as_array(a, "real_if_close")
    if x.dtype.kind != "c":
        return x
    limit = tol * float(float_info(x.real.dtype).eps) if tol > 1 else tol
    return x.real if reductions.all(abs(x.imag) < limit) else x


@numpy_function
def iscomplex(x: ArrayLike) -> Tensor:
    """Return whether each element has a nonzero imaginary part."""
    return as_array(x, "iscomplex").imag != 0


@numpy_function
def isreal(x: ArrayLike) -> Tensor:
    """Return whether the imaginary part of each element is zero."""
    return as_array(x, "isreal").imag == 0


def _equals_infinity(x: ArrayLike, infinity: float, out: Out, caller: str) -> Tensor:
    array = as_array(x, caller)
    if array.dtype.kind == "c":
        raise TypeError(f"{caller}: a complex infinity has no sign; test the real or the imaginary part")
    return ufuncs.equal(array, infinity, out=out)


def isposinf(x: ArrayLike, out: Out = None) -> Tensor:
    """Return whether each element is inf."""
    return _equals_infinity(x, math.inf, out, "isposinf")


def isneginf(x: ArrayLike, out: Out = None) -> Tensor:
    """Return whether each element is -inf."""
    return _equals_infinity(x, -math.inf, out, "isneginf")


@numpy_function
def nan_to_num(
    x: ArrayLike,
    copy: bool | None = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Tensor:
    """Replace NaN and the infinities, by default with 0 and the largest floats. Without `copy`, do so in place."""
    replaced = ew.nan_to_num(as_array(x, "nan_to_num"), nan, posinf, neginf)
    if copy or not isinstance(x, Tensor | np.ndarray) or type(x) is NumPyScalar:
        return replaced
    as_target(x, "nan_to_num", "x")[...] = replaced
    return as_array(x, "nan_to_num")


@numpy_function
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether `abs(a - b) <= atol + rtol * abs(b)` for each element. An infinity is close only to itself."""
    x, y = promote("isclose", a, b)
    return closeness.isclose(x, y, rtol, atol, equal_nan)


def _as_bool(answer: Tensor) -> bool | Tensor:
    """Return `answer` as Python's bool, as NumPy does, unless `jit` or `vmap` is tracing it."""
    return answer if is_traced(answer) else bool(answer)


@numpy_function
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> bool | Tensor:
    """Return whether `isclose` holds for all elements. Under `jit` and `vmap` the answer is a tensor."""
    x, y = promote("allclose", a, b)
    return _as_bool(closeness.allclose(x, y, rtol, atol, equal_nan))


def _as_arrays(caller: str, *arguments: ArrayLike) -> list[Tensor] | None:
    """Return the arguments as arrays, or None if one is None or a ragged list, which equal no array."""
    try:
        return None if any(x is None for x in arguments) else [as_array(x, caller) for x in arguments]
    except ValueError:
        return None


@numpy_function
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> bool | Tensor:
    """Return whether two arrays have the same shape and elements. Under `jit` and `vmap` the answer may be a tensor."""
    if (arrays := _as_arrays("array_equal", a1, a2)) is None:
        return a1 is None and a2 is None
    x, y = arrays
    if x.shape != y.shape:
        return False
    return _as_bool(reductions.all((x == y) | (ew.isnan(x) & ew.isnan(y)) if equal_nan else x == y))


@numpy_function
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> bool | Tensor:
    """Return whether two arrays broadcast, and are then equal. Under `jit` and `vmap` the answer may be a tensor."""
    if (arrays := _as_arrays("array_equiv", a1, a2)) is None:
        return a1 is None and a2 is None
    x, y = arrays
    if any(m != n and 1 not in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False)):
        return False
    return _as_bool(reductions.all(x == y))


@numpy_function
def i0(x: ArrayLike) -> Tensor:
    """Return the modified Bessel function of the first kind and order 0, for real `x`."""
    return special.i0(as_inexact(x, "i0"))


@numpy_function
def sinc(x: ArrayLike) -> Tensor:
    """Return `sin(pi * x) / (pi * x)`, which is 1 at 0. Its derivatives are right there too, up to order 23."""
    return _sinc(as_inexact(x, "sinc"))


@computes_half_in_float32
def _sinc(x: Tensor) -> Tensor:
    y = math.pi * x
    # Near 0, the derivatives of `sin(y) / y` lose their digits to cancellation, so the Taylor series is used there.
    is_small = abs(y) < 1
    square = ew.square(ew.where(is_small, y, 0))
    series = square * _SINC_SERIES[-1]
    for coefficient in reversed(_SINC_SERIES[1:-1]):
        series = (series + coefficient) * square
    large = ew.where(is_small, 1, y)
    return ew.where(is_small, series + 1, ew.sin(large) / large)
