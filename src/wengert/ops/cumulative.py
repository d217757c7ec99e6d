"""Running sums and products along the last axis, and the product of all elements."""

from collections.abc import Sequence

import numpy as np

from wengert.core.dtypes import accumulation_dtype
from wengert.core.op import Cotangent, MaskedCotangent, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import Sum
from wengert.ops.cotangents import dense
from wengert.ops.linear import Linear, filled, full_mask
from wengert.ops.pointwise import cast, conj, restricted, where
from wengert.ops.shaping import reshape
from wengert.ops.slicing import Slice, along, concat, flip, slice_axis


class Cumulative(Op):
    """Folds with the scalar opcode `combine`, in the widest dtype of its kind."""

    __slots__ = ()
    combine = ""

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        return np.asarray(getattr(np, self.combine).accumulate(x, -1, accumulation_dtype(x.dtype)), x.dtype)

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
    uses_mask = True

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        x = _widened(args[0])
        return cast(_recurrence(x, _widened(tangents[0]) * self(shifted(x, 1))), result.dtype)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        x = conj(_widened(saved[0]))
        later = _recurrence(shifted(_backwards(x), 1), _backwards(_widened(g)))
        return cast(_backwards(later) * self(shifted(x, 1)), g.dtype)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        is_used = cumsum.transpose(0, full_mask(g), shape)  # a factor of some selected product
        return restricted(dense(self.vjp(index, g.value, [where(is_used, saved[0], 0)], shape)), is_used)


cumsum, cumprod = CumSum(), CumProd()


class Prod(Op):
    """The product along the last axis, which is not empty."""

    __slots__ = ()
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        return np.asarray(x.prod(-1, accumulation_dtype(x.dtype)), x.dtype)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(args[0].shape[:-1], args[0].dtype)

    def expand(self, *args: Value) -> Value:
        (x,) = args
        return Slice(along(x.shape, x.ndim - 1, x.shape[-1] - 1))(cumprod(x))

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return Sum((result.ndim,))(tangents[0] * others(args[0]))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return reshape(g, (*g.shape, 1)) * conj(others(saved[0]))

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return restricted(dense(self.vjp(index, g.value, saved, shape)), reshape(full_mask(g), (*shape[:-1], 1)))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


prod = Prod()


def _widened(x: Value) -> Value:
    """A product of some of the factors may leave the range of float32 although the result does not."""
    return cast(x, accumulation_dtype(x.dtype))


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
    wide = _widened(x)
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
