"""NumPy's reductions on values: these functions check `axis` and `keepdims`, pick dtypes, and apply the ops."""

import math

from wengert.core.dtypes import DType, bool_, int64, is_inexact, uint64
from wengert.core.shapes import as_axes, as_axis
from wengert.core.sizes.numbers import is_bounded
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.cumulative import prod
from wengert.ops.extrema import ArgExtremum, EuclideanNorm, Extremum
from wengert.ops.gathering import raise_if_any
from wengert.ops.linear import broadcast_scalar
from wengert.ops.moments import Dispersion, Mean, StandardDeviation, Variance
from wengert.ops.pointwise import cast, imag, in_float32, map_complex_parts, real, scalar_value
from wengert.ops.shaping import permutation_to_end, reshape, transpose
from wengert.ops.slicing import concat
from wengert.utils.arguments import as_flag


def _reduction_fields(x: Value, axis: object, keepdims: object, caller: str) -> tuple[tuple[int, ...], bool]:
    """Check the user's `axis` and `keepdims`, and return them as the fields of a `Reduction`."""
    axes = tuple(range(x.ndim) if axis is None else sorted(as_axes(axis, x.ndim, caller)))
    return axes, keepdims is not False and as_flag(keepdims, caller, "keepdims")


def cast_to_accumulator(x: Value, dtype: DType | None) -> Value:
    """Cast `x` to `dtype` for a sum or product. By default integers and bools get 64 bits, to avoid overflow."""
    if dtype is None and is_inexact(x.dtype):
        return x
    return cast(x, dtype or (uint64 if x.dtype.kind == "u" else int64))


def _check_has_extremum(op: Reduction, x: Value, allows_empty: bool = False) -> None:
    if x.dtype.kind == "c":
        raise TypeError(f"{op.name}: complex numbers have no order; take abs or real first")
    if not allows_empty and is_bounded(count := op.count(x.shape)):
        message = f"{op.name}: a slice or a selection has no element along axes {op.axes}, so there is no {op.name}"
        raise_if_any(ew.equal(scalar_value(count, int64), 0), ValueError, message)
    elif not allows_empty and not op.count(x.shape):
        raise ValueError(f"{op.name}: shape {x.shape} has no element along axes {op.axes}, so there is no {op.name}")


@in_float32
def _sum(x: Value, op: Sum) -> Value:
    return op(x)


def reduce_sum(x: Value, axis: object, keepdims: bool, dtype: DType | None = None) -> Value:
    return _sum(cast_to_accumulator(x, dtype), Sum(*_reduction_fields(x, axis, keepdims, "sum")))


def reduce_prod(x: Value, axis: object, keepdims: bool, dtype: DType | None = None) -> Value:
    reduction = Reduction(*_reduction_fields(x, axis, keepdims, "prod"))
    x = cast_to_accumulator(x, dtype)
    n = reduction.count(x.shape)
    shape = reduction.infer(ArrayType(x.shape, x.dtype)).shape
    if not is_bounded(n) and n == 0:  # An empty product is 1. The empty sum gives it the right shape.
        return ew.add(_sum(x, Sum(reduction.axes, keepdims)), 1)
    factors = reshape(transpose(x, permutation_to_end(x.ndim, reduction.axes)), (*shape, n))
    if is_bounded(n):  # A loop or a branch computes `n`, which may be 0. `prod` needs a factor, so append a 1.
        factors = concat([factors, broadcast_scalar((*shape, 1), 1, x.dtype)], len(shape))
    return in_float32(prod)(factors)


@in_float32
def extremum(x: Value, op_class: type[Extremum], axis: object, keepdims: bool, allows_empty: bool = False) -> Value:
    op = op_class(*_reduction_fields(x, axis, keepdims, op_class.__name__.lower()))
    _check_has_extremum(op, x, allows_empty)
    return op(x)


@in_float32
def arg_extremum(x: Value, op_class: type[ArgExtremum], axis: object, keepdims: bool) -> Value:
    caller = op_class.__name__.lower()
    if axis is None:
        shape = (1,) * x.ndim if as_flag(keepdims, caller, "keepdims") else ()
        return reshape(arg_extremum(reshape(x, (x.size,)), op_class, 0, False), shape)
    op = op_class((as_axis(axis, x.ndim, caller),), as_flag(keepdims, caller, "keepdims"))
    _check_has_extremum(op, x)
    return op(x)


def reduce_any(x: Value, axis: object, keepdims: bool) -> Value:
    return Sum(*_reduction_fields(x, axis, keepdims, "any"))(cast(x, bool_))


def reduce_all(x: Value, axis: object, keepdims: bool) -> Value:
    return ew.logical_not(Sum(*_reduction_fields(x, axis, keepdims, "all"))(ew.logical_not(cast(x, bool_))))


@in_float32
def mean(x: Value, axis: object, keepdims: bool) -> Value:
    return map_complex_parts(Mean(*_reduction_fields(x, axis, keepdims, "mean")), x)


def squared_modulus(x: Value) -> Value:
    return ew.add(ew.square(real(x)), ew.square(imag(x))) if x.dtype.kind == "c" else ew.square(x)


@in_float32
def _dispersion(x: Value, op_class: type[Dispersion], fields: tuple[tuple[int, ...], bool], correction: float) -> Value:
    """Return the variance or standard deviation of `x`, or NaN if `correction` leaves no degrees of freedom."""
    count = Sum(*fields).count(x.shape)
    if is_bounded(count):  # A loop or a branch computes `count`, which may be 0, but `Dispersion` needs an element.
        squares = squared_modulus(ew.subtract(x, mean(x, fields[0], True)))
        result = ew.divide(Sum(*fields)(squares), ew.maximum(scalar_value(count - float(correction), squares.dtype), 0))
        return result if op_class is Variance else ew.sqrt(result)
    if not count or not count > correction:
        return ew.multiply(Sum(*fields)(real(x)), math.nan)
    # The standard deviation of one element is constantly 0, like its variance. `Variance` gives it derivatives of every
    # order, where the square root would have a kink.
    return (op_class if count > 1 else Variance)(*fields, count - float(correction))(x)


def variance(x: Value, axis: object, keepdims: bool, correction: float) -> Value:
    return _dispersion(x, Variance, _reduction_fields(x, axis, keepdims, "var"), correction)


def standard_deviation(x: Value, axis: object, keepdims: bool, correction: float) -> Value:
    return _dispersion(x, StandardDeviation, _reduction_fields(x, axis, keepdims, "std"), correction)


def euclidean_norm(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """Return the Euclidean norm of `x` over `axes`."""
    return EuclideanNorm(axes, as_flag(keepdims, "norm", "keepdims"))(
        ew.hypot(real(x), imag(x)) if x.dtype.kind == "c" else x
    )
