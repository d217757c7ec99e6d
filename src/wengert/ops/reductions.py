"""NumPy's reductions, with their axes and options, in terms of the primitives."""

import math

from wengert.core.arguments import flag
from wengert.core.dtypes import DType, bool_, int64, is_inexact, uint64
from wengert.core.shapes import as_axes, as_axis
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.cumulative import prod
from wengert.ops.extrema import ArgExtremum, Extremum, Length
from wengert.ops.pointwise import cast, imag, in_float32, join, real
from wengert.ops.shaping import reshape, to_end, transpose


def _axes(x: Value, axis: object, caller: str) -> tuple[int, ...]:
    return tuple(range(x.ndim) if axis is None else sorted(as_axes(axis, x.ndim, caller)))


def _over(x: Value, axis: object, keepdims: object, caller: str) -> tuple[tuple[int, ...], bool]:
    return _axes(x, axis, caller), keepdims is not False and flag(keepdims, caller, "keepdims")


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
        shape = (1,) * x.ndim * flag(keepdims, kind.__name__.lower(), "keepdims")
        return reshape(arg_extremum(reshape(x, (x.size,)), kind, 0, False), shape)
    op = kind((as_axis(axis, x.ndim, kind.__name__.lower()),), flag(keepdims, kind.__name__.lower(), "keepdims"))
    _require_order(op, x)
    return op(x)


def any_true(x: Value, axis: object, keepdims: bool) -> Value:
    return Sum(*_over(x, axis, keepdims, "any"))(cast(x, bool_))


def all_true(x: Value, axis: object, keepdims: bool) -> Value:
    return ew.logical_not(Sum(*_over(x, axis, keepdims, "all"))(ew.logical_not(cast(x, bool_))))


@in_float32
def mean(x: Value, axis: object, keepdims: bool) -> Value:
    op = Sum(*_over(x, axis, keepdims, "mean"))
    return _divided(op(x), op.count(x.shape))


def _divided(x: Value, count: float) -> Value:
    """Part by part, since complex division would turn an infinite part into NaN."""
    return join(ew.divide(real(x), count), ew.divide(imag(x), count)) if x.dtype.kind == "c" else ew.divide(x, count)


def squared_modulus(x: Value) -> Value:
    return ew.add(ew.square(real(x)), ew.square(imag(x))) if x.dtype.kind == "c" else ew.square(x)


def _deviations(x: Value, axis: object, correction: float, caller: str) -> tuple[Value, tuple[int, ...], float]:
    """The distances from the mean, the axes, and the degrees of freedom."""
    op = Sum(_axes(x, axis, caller))
    freedom = op.count(x.shape) - float(correction)
    return ew.subtract(x, mean(x, op.axes, True)), op.axes, freedom if freedom > 0 and op.count(x.shape) else math.nan


@in_float32
def variance(x: Value, axis: object, keepdims: bool, correction: float) -> Value:
    distances, axes, freedom = _deviations(x, axis, correction, "var")
    return ew.divide(Sum(axes, flag(keepdims, "var", "keepdims"))(squared_modulus(distances)), freedom)


@in_float32
def deviation(x: Value, axis: object, keepdims: bool, correction: float) -> Value:
    distances, axes, freedom = _deviations(x, axis, correction, "std")
    if Sum(axes).count(x.shape) == 1:  # the distance is always 0, which is no kink
        return ew.divide(Sum(axes, flag(keepdims, "std", "keepdims"))(real(distances)), math.sqrt(freedom))
    return ew.divide(length(distances, axes, keepdims), math.sqrt(freedom))


def length(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    return Length(axes, flag(keepdims, "norm", "keepdims"))(ew.hypot(real(x), imag(x)) if x.dtype.kind == "c" else x)
