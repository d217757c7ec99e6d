"""Cumulative sums and products along the last axis, and the product of that axis."""

from collections.abc import Sequence

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import accumulation_dtype
from wengert.core.op import RESULT, Op
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import is_symbolic
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import Sum, broadcast_batch_axis
from wengert.ops.cotangents import to_dense
from wengert.ops.linear import Linear, broadcast_scalar, full_mask
from wengert.ops.pointwise import cast, conj, mask_cotangent, where
from wengert.ops.shaping import reshape
from wengert.ops.slicing import Slice, concat, flip, slice_axis, window_along


class Cumulative(Op):
    """A cumulative reduction along the last axis with the scalar opcode `combine`.

    It accumulates in the widest dtype of the operand's kind. The result has the operand's shape and dtype.
    """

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
    """The cumulative sum along the last axis. On bools it is a cumulative logical or."""

    __slots__ = ()
    combine = "add"

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return _flip_last(self(_flip_last(g)))


class CumProd(Cumulative):
    """The cumulative product along the last axis.

    Its derivative rules never divide by an element, so derivatives of every order are correct at zeros.
    """

    __slots__ = ()
    combine = "multiply"
    uses_mask = True

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        x = _to_accumulation_dtype(args[0])
        return cast(linear_recurrence(x, _to_accumulation_dtype(tangents[0]) * self(_shift_right(x, 1))), result.dtype)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        x = conj(_to_accumulation_dtype(saved[0]))
        return cast(_solve_backward(x, _to_accumulation_dtype(g)) * self(_shift_right(x, 1)), g.dtype)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        # The mask marks the products that `where` or an index has selected. Only their factors get a cotangent.
        is_used = cumsum.transpose(0, full_mask(g), shape)
        return mask_cotangent(to_dense(self.vjp(index, g.value, [where(is_used, saved[0], 0)], shape)), is_used)


cumsum, cumprod = CumSum(), CumProd()


class Prod(Op):
    """The product along the last axis, which must not be empty: `(..., n)` gives `(...)`."""

    __slots__ = ()
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        return np.asarray(x.prod(-1, accumulation_dtype(x.dtype)), x.dtype)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(args[0].shape[:-1], args[0].dtype)

    def expand(self, *args: Value) -> Value:
        (x,) = args
        return Slice(window_along(x.shape, x.ndim - 1, x.shape[-1] - 1))(cumprod(x))

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return Sum((result.ndim,))(tangents[0] * product_of_others(args[0]))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return reshape(g, (*g.shape, 1)) * conj(product_of_others(saved[0]))

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return mask_cotangent(to_dense(self.vjp(index, g.value, saved, shape)), reshape(full_mask(g), (*shape[:-1], 1)))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


prod = Prod()


def _to_accumulation_dtype(x: Value) -> Value:
    """Widen `x`, since a partial product may overflow or underflow float32 even if the final result does not."""
    return cast(x, accumulation_dtype(x.dtype))


def _flip_last(x: Value) -> Value:
    return flip(x, x.ndim - 1)


def _slice_last(x: Value, start: int, stop: int) -> Value:
    return slice_axis(x, x.ndim - 1, start, stop)


def _shift_right(x: Value, first: int) -> Value:
    """Shift `x` by one along its last axis, dropping the last element and putting `first` at the start."""
    n = x.shape[-1]
    return (
        concat([broadcast_scalar((*x.shape[:-1], 1), first, x.dtype), _slice_last(x, 0, n - 1)], x.ndim - 1) if n else x
    )


def product_of_others(x: Value) -> Value:
    """Return, for each element, the product of all other elements along the last axis, without dividing."""
    wide = _to_accumulation_dtype(x)
    prefix_products = cumprod(_shift_right(wide, 1))
    suffix_products = _flip_last(cumprod(_shift_right(_flip_last(wide), 1)))
    return cast(prefix_products * suffix_products, x.dtype)


class LinearRecurrence(Op):
    """Solves `y[i] = a[i] * y[i - 1] + b[i]` along the last axis, with `y[0] = b[0]`.

    `a` and `b` have the same shape and dtype.
    """

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(_parallel_recurrence(*args))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[1]

    def expand(self, *args: Value) -> Value | None:
        """The number of steps of the parallel scan depends on the length, so a symbolic length is lowered to a loop."""
        return None if is_symbolic(args[0].shape[-1:]) else _parallel_recurrence(*args)

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,) if index else (0, RESULT)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        da, db = tangents
        terms = [] if db is None else [db]
        if da is not None:
            terms.append(da * _shift_right(result, 0))
        return self(args[0], sum(terms[1:], terms[0]))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        b_cotangent = _solve_backward(conj(saved[0]), g)
        return b_cotangent if index else b_cotangent * conj(_shift_right(saved[RESULT], 0))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*broadcast_batch_axis(args, batched))


def linear_recurrence(a: Value, b: Value) -> Value:
    """Apply `LinearRecurrence`. Expand it into simpler ops if possible, because sparsity detection needs those."""
    op = LinearRecurrence()
    return op(a, b) if (expanded := op.expand(a, b)) is None else expanded


def _solve_backward(a: Value, b: Value) -> Value:
    """Solve `y[i] = a[i + 1] * y[i + 1] + b[i]`, which is the transpose of `LinearRecurrence`."""
    return _flip_last(linear_recurrence(_shift_right(_flip_last(a), 1), _flip_last(b)))


def _parallel_recurrence(a: Value, b: Value) -> Value:
    """Compute `LinearRecurrence` by a parallel scan in log2(n) steps."""
    n = a.shape[-1]
    axis = a.ndim - 1
    offset = 1
    while offset < n:
        factors = _slice_last(a, offset, n)
        b = concat(
            [_slice_last(b, 0, offset), _slice_last(b, offset, n) + factors * _slice_last(b, 0, n - offset)], axis
        )
        a = concat([_slice_last(a, 0, offset), factors * _slice_last(a, 0, n - offset)], axis)
        offset *= 2
    return b
