"""NumPy's reductions, with their axes and options, in terms of the primitives."""

import math

from wengert.core.dtypes import DType, bool_, int64, is_inexact, uint64
from wengert.core.shapes import as_axes, as_axis
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.cumulative import prod
from wengert.ops.extrema import ArgExtremum, Extremum, Length
from wengert.ops.moments import Mean, Spread, StandardDeviation, Variance
from wengert.ops.pointwise import by_part, cast, imag, in_float32, real
from wengert.ops.shaping import reshape, to_end, transpose
from wengert.utils.arguments import as_flag


def _axes(x: Value, axis: object, caller: str) -> tuple[int, ...]:
    return tuple(range(x.ndim) if axis is None else sorted(as_axes(axis, x.ndim, caller)))


def _over(x: Value, axis: object, keepdims: object, caller: str) -> tuple[tuple[int, ...], bool]:
    return _axes(x, axis, caller), keepdims is not False and as_flag(keepdims, caller, "keepdims")


def widened(x: Value, dtype: DType | None) -> Value:
    """Small integers would overflow in a sum or a product."""
    if dtype is None and is_inexact(x.dtype):
        return x
    return cast(x, dtype or (uint64 if x.dtype.kind == "u" else int64))


def _require_order(op: Reduction, x: Value) -> None:
    if x.dtype.kind == "c":
        raise TypeError(f"{op.name}: complex numbers have no order; take abs or real first")
    if not op.count(x.shape):
        raise ValueError(f"{op.name}: shape {x.shape} has no element along axes {op.axes}, so there is no {op.name}")


@in_float32
def _sum(x: Value, op: Sum) -> Value:
    return op(x)


def total(x: Value, axis: object, keepdims: bool, dtype: DType | None = None) -> Value:
    return _sum(widened(x, dtype), Sum(*_over(x, axis, keepdims, "sum")))


def product(x: Value, axis: object, keepdims: bool, dtype: DType | None = None) -> Value:
    over = Reduction(*_over(x, axis, keepdims, "prod"))
    x, n = widened(x, dtype), over.count(x.shape)
    shape = over.infer(ArrayType(x.shape, x.dtype)).shape
    if n == 0:
        return ew.add(_sum(x, Sum(over.axes, keepdims)), 1)
    return in_float32(prod)(reshape(transpose(x, to_end(x.ndim, over.axes)), (*shape, n)))


@in_float32
def extremum(x: Value, kind: type[Extremum], axis: object, keepdims: bool) -> Value:
    op = kind(*_over(x, axis, keepdims, kind.__name__.lower()))
    _require_order(op, x)
    return op(x)


@in_float32
def arg_extremum(x: Value, kind: type[ArgExtremum], axis: object, keepdims: bool) -> Value:
    if axis is None:
        shape = (1,) * x.ndim * as_flag(keepdims, kind.__name__.lower(), "keepdims")
        return reshape(arg_extremum(reshape(x, (x.size,)), kind, 0, False), shape)
    op = kind((as_axis(axis, x.ndim, kind.__name__.lower()),), as_flag(keepdims, kind.__name__.lower(), "keepdims"))
    _require_order(op, x)
    return op(x)


def any_true(x: Value, axis: object, keepdims: bool) -> Value:
    return Sum(*_over(x, axis, keepdims, "any"))(cast(x, bool_))


def all_true(x: Value, axis: object, keepdims: bool) -> Value:
    return ew.logical_not(Sum(*_over(x, axis, keepdims, "all"))(ew.logical_not(cast(x, bool_))))


@in_float32
def mean(x: Value, axis: object, keepdims: bool) -> Value:
    return by_part(Mean(*_over(x, axis, keepdims, "mean")), x)


def squared_modulus(x: Value) -> Value:
    return ew.add(ew.square(real(x)), ew.square(imag(x))) if x.dtype.kind == "c" else ew.square(x)


@in_float32
def _spread(x: Value, kind: type[Spread], over: tuple[tuple[int, ...], bool], correction: float) -> Value:
    count = Sum(*over).count(x.shape)
    if not count or not count > correction:
        return ew.multiply(Sum(*over)(real(x)), math.nan)
    # One element is always at its mean, so its standard deviation is as constant as its variance, and has no kink.
    return (kind if count > 1 else Variance)(*over, count - float(correction))(x)


def variance(x: Value, axis: object, keepdims: bool, correction: float) -> Value:
    return _spread(x, Variance, _over(x, axis, keepdims, "var"), correction)


def deviation(x: Value, axis: object, keepdims: bool, correction: float) -> Value:
    return _spread(x, StandardDeviation, _over(x, axis, keepdims, "std"), correction)


def length(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    return Length(axes, as_flag(keepdims, "norm", "keepdims"))(ew.hypot(real(x), imag(x)) if x.dtype.kind == "c" else x)
