"""Running sums and products along the last axis, and the product of all elements."""

from collections.abc import Sequence

import numpy as np

from wengert.core.dtypes import widest
from wengert.core.op import RESULT, Cotangent, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import Sum
from wengert.ops.linear import Linear, filled
from wengert.ops.pointwise import cast, conj
from wengert.ops.shaping import reshape
from wengert.ops.slicing import Slice, along, concat, flip, slice_axis


class Cumulative(Op):
    """Folds with the scalar opcode `combine`, in the widest dtype of its kind."""

    __slots__ = ()
    combine = ""

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        return np.asarray(getattr(np, self.combine).accumulate(x, -1, widest(x.dtype)), x.dtype)

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


class CumSum(Cumulative, Linear):
    __slots__ = ()
    combine = "add"

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return _backwards(self(_backwards(g)))


class CumProd(Cumulative):
    """Its rules divide by nothing, so they are right at zeros to every order."""

    __slots__ = ()
    combine = "multiply"

    def reads(self, index: int) -> tuple[int, ...]:
        return (0, RESULT)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return _recurrence(args[0], tangents[0] * shifted(result, 1))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        later = _recurrence(shifted(_backwards(conj(saved[0])), 1), _backwards(g))
        return _backwards(later) * shifted(conj(saved[RESULT]), 1)


cumsum, cumprod = CumSum(), CumProd()


class Prod(Op):
    """The product along the last axis, which is not empty."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        return np.asarray(x.prod(-1, widest(x.dtype)), x.dtype)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(args[0].shape[:-1], args[0].dtype)

    def expand(self, *args: Value) -> Value:
        (x,) = args
        return Slice(along(x.shape, x.ndim - 1, x.shape[-1] - 1))(cumprod(x))

    def reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return Sum((result.ndim,))(tangents[0] * others(args[0]))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return reshape(g, (*g.shape, 1)) * conj(others(saved[0]))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


prod = Prod()


def _backwards(x: Value) -> Value:
    return flip(x, x.ndim - 1)


def _run(x: Value, start: int, stop: int) -> Value:
    return slice_axis(x, x.ndim - 1, start, stop)


def shifted(x: Value, first: int) -> Value:
    """Each element moved one place up the last axis, after `first`."""
    n = x.shape[-1]
    return concat([filled((*x.shape[:-1], 1), first, x.dtype), _run(x, 0, n - 1)], x.ndim - 1) if n else x


def others(x: Value) -> Value:
    """For each element, the product of all others along the last axis."""
    wide = cast(x, widest(x.dtype))
    return cast(cumprod(shifted(wide, 1)) * _backwards(cumprod(shifted(_backwards(wide), 1))), x.dtype)


def _recurrence(a: Value, b: Value) -> Value:
    """The y for which `y[i] = a[i] * y[i - 1] + b[i]`, by steps that double their reach."""
    n, reach, axis = a.shape[-1], 1, a.ndim - 1
    while reach < n:
        factors = _run(a, reach, n)
        b = concat([_run(b, 0, reach), _run(b, reach, n) + factors * _run(b, 0, n - reach)], axis)
        a = concat([_run(a, 0, reach), factors * _run(a, 0, n - reach)], axis)
        reach *= 2
    return b
