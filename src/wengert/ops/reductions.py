"""Reductions other than the plain sum, and NumPy's reductions in terms of them."""

import math
from collections.abc import Sequence

import numpy as np

from wengert.core.arguments import flag
from wengert.core.backend import LARGE
from wengert.core.dtypes import DType, bool_, constant, int64, is_inexact, limits, uint64
from wengert.core.op import RESULT, Cotangent, Masked
from wengert.core.shapes import Shape, as_axes, as_axis
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.cotangents import dense
from wengert.ops.cumulative import prod
from wengert.ops.linear import full_mask
from wengert.ops.pointwise import cast, imag, in_float32, join, real, where
from wengert.ops.shaping import reshape, to_end, transpose


class Extremum(Reduction):
    """The greatest or least element. Tied elements share its derivative equally."""

    __slots__ = ()
    protects = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.size >= LARGE and (result := self.in_kernel(x)) is not None:
            return result
        return np.asarray(getattr(np, self.combine).reduce(x, self.axes, keepdims=self.keepdims))

    def reads(self, index: int) -> tuple[int, ...]:
        return (0, RESULT)

    def _winners(self, x: Value, result: Value) -> tuple[Value, Value]:
        """Which elements attain the result, and how many do."""
        wins = ew.equal(x, reshape(result, self.kept_shape(x.shape))) | ew.isnan(x)
        return wins, Sum(self.axes, keepdims=True)(cast(wins, x.dtype))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        wins, count = self._winners(args[0], result)
        assert tangents[0] is not None
        return Sum(self.axes, self.keepdims)(where(wins, tangents[0] / count, 0))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        wins, count = self._winners(saved[0], saved[RESULT])
        return Masked(where(wins, reshape(g, count.shape) / count, 0), wins)

    def vjp_masked(self, index: int, g: Masked, saved: Sequence[Value], shape: Shape) -> Cotangent:
        part = self.vjp(index, g.value, saved, shape)
        assert isinstance(part, Masked)
        return Masked(part.value, part.mask & reshape(full_mask(g), self.kept_shape(shape)))


class Max(Extremum):
    __slots__ = ()
    combine = "maximum"


class Min(Extremum):
    __slots__ = ()
    combine = "minimum"


class ArgExtremum(Reduction):
    """The first position, along one axis, of the greatest or least element or of a NaN."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(getattr(args[0], self.name)(self.axes[0], keepdims=self.keepdims), int64)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(super().infer(*args).shape, int64)


class ArgMax(ArgExtremum):
    __slots__ = ()
    combine = "maximum"


class ArgMin(ArgExtremum):
    __slots__ = ()
    combine = "minimum"


class Length(Reduction):
    """The root of the sum of squares. No square under- or overflows, and its slope at 0 is 0."""

    __slots__ = ()
    protects = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def expand(self, *args: Value) -> Value:
        (x,), add = args, Sum(self.axes, self.keepdims)
        if not self.count(x.shape):
            return add(x)
        largest, bound = Max(self.axes, keepdims=True)(ew.abs_(x)), 2.0 ** (limits(x.dtype).maxexp // 4)
        # Scaling by a power of two rounds nothing.
        scale = where(
            largest > bound, constant(bound**-3, x.dtype), where(largest < 1 / bound, bound**3, constant(1, x.dtype))
        )
        root = ew.sqrt(add(ew.square(ew.multiply(x, scale))))
        return ew.divide(root, reshape(scale, root.shape))

    def reads(self, index: int) -> tuple[int, ...]:
        return (0, RESULT)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        direction = ew.cosine(args[0], reshape(result, self.kept_shape(args[0].shape)))
        return Sum(self.axes, self.keepdims)(tangents[0] * direction)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        kept = self.kept_shape(shape)
        return reshape(g, kept) * ew.cosine(saved[0], reshape(saved[RESULT], kept))

    def vjp_masked(self, index: int, g: Masked, saved: Sequence[Value], shape: Shape) -> Cotangent:
        mask = reshape(full_mask(g), self.kept_shape(shape))
        return Masked(where(mask, dense(self.vjp(index, g.value, saved, shape)), 0), mask)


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
        return reshape(arg_extremum(reshape(x, (x.size,)), kind, 0, False), (1,) * x.ndim if keepdims else ())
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
    if not isinstance(correction, int | float):
        raise TypeError(f"{caller}: correction must be a number, not {type(correction).__name__}")
    op = Sum(_axes(x, axis, caller))
    freedom = op.count(x.shape) - correction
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
