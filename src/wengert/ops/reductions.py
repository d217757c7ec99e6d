"""Reductions other than the plain sum, and NumPy's reductions in terms of them."""

import math
from collections.abc import Sequence

import numpy as np

from wengert.core.dtypes import DType, bool_, int64, uint64
from wengert.core.op import RESULT, Cotangent, Masked
from wengert.core.shapes import Shape, as_axes, as_axis
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.linear import filled, full_mask
from wengert.ops.pointwise import cast, where
from wengert.ops.shaping import moved, reshape, transpose
from wengert.ops.slicing import concat, slice_axis


class Extremum(Reduction):
    """The greatest or least element. Tied elements share its derivative equally."""

    __slots__ = ()
    protects = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        result: np.ndarray = getattr(np, self.combine).reduce(args[0], self.axes, keepdims=self.keepdims)
        return result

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


def _axes(x: Value, axis: object, caller: str) -> tuple[int, ...]:
    return tuple(range(x.ndim) if axis is None else sorted(as_axes(axis, x.ndim, caller)))


def _widened(x: Value, dtype: DType | None) -> Value:
    """Small integers would overflow in a sum or a product."""
    kind = x.dtype.kind
    return x if dtype is None and kind == "f" else cast(x, dtype or (uint64 if kind == "u" else int64))


def _refuse_empty(op: Reduction, x: Value) -> None:
    if not op.count(x.shape):
        raise ValueError(f"{op.name}: shape {x.shape} has no element along axes {op.axes}, so there is no {op.name}")


def total(x: Value, axis: object, keepdims: bool, dtype: DType | None = None) -> Value:
    return Sum(_axes(x, axis, "sum"), keepdims)(_widened(x, dtype))


def product(x: Value, axis: object, keepdims: bool, dtype: DType | None = None) -> Value:
    """Multiplies halves until one element is left, so that every derivative is right at zeros too."""
    over = Reduction(_axes(x, axis, "prod"), keepdims)
    x, n = _widened(x, dtype), over.count(x.shape)
    shape = over.infer(ArrayType(x.shape, x.dtype)).shape
    if n == 0:
        return filled(shape, 1, x.dtype)
    x = reshape(transpose(x, moved(x.ndim, over.axes, range(len(over.axes)))), (n, math.prod(shape)))
    while (n := x.shape[0]) > 1:
        pairs = ew.multiply(slice_axis(x, 0, 0, n // 2), slice_axis(x, 0, n // 2, n - n % 2))
        x = concat([pairs, slice_axis(x, 0, n - 1, n)], 0) if n % 2 else pairs
    return reshape(x, shape)


def extremum(kind: type[Extremum], x: Value, axis: object, keepdims: bool) -> Value:
    op = kind(_axes(x, axis, kind.__name__.lower()), keepdims)
    _refuse_empty(op, x)
    return op(x)


def arg_extremum(kind: type[ArgExtremum], x: Value, axis: object, keepdims: bool) -> Value:
    if axis is None:
        return reshape(arg_extremum(kind, reshape(x, (x.size,)), 0, False), (1,) * x.ndim if keepdims else ())
    op = kind((as_axis(axis, x.ndim, kind.__name__.lower()),), keepdims)
    _refuse_empty(op, x)
    return op(x)


def any_true(x: Value, axis: object, keepdims: bool) -> Value:
    return Sum(_axes(x, axis, "any"), keepdims)(cast(x, bool_))


def all_true(x: Value, axis: object, keepdims: bool) -> Value:
    return ew.logical_not(Sum(_axes(x, axis, "all"), keepdims)(ew.logical_not(cast(x, bool_))))


def mean(x: Value, axis: object, keepdims: bool) -> Value:
    op = Sum(_axes(x, axis, "mean"), keepdims)
    return ew.divide(op(x), op.count(x.shape))


def variance(x: Value, axis: object, keepdims: bool, correction: float, caller: str = "var") -> Value:
    if not isinstance(correction, int | float):
        raise TypeError(f"{caller}: correction must be a number, not {type(correction).__name__}")
    op = Sum(_axes(x, axis, caller), keepdims)
    squares = ew.square(ew.subtract(x, mean(x, op.axes, keepdims=True)))
    return ew.divide(op(squares), max(op.count(x.shape) - correction, 0))


def deviation(x: Value, axis: object, keepdims: bool, correction: float) -> Value:
    spread = variance(x, axis, keepdims, correction, "std")
    return where(ew.equal(spread, 0), 0, ew.sqrt(spread))  # equal values are a kink, with slope 0
