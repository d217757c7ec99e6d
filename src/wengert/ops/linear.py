"""The base class of linear ops, which define a transpose and get their jvp and vjp from it."""

from collections.abc import Sequence

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.op import Op, staging
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import is_symbolic, provably_equal
from wengert.core.values import Value
from wengert.ops.size_values import Fill


def broadcast_scalar(shape: Shape, number: object, dtype: np.dtype) -> Value:
    """Return an array of `shape` filled with `number`. Its strides are zero, so it stores only one element."""
    if staging.level is not None and is_symbolic(shape):
        return Fill(shape)(np.array(number, dtype))
    return np.ndarray(shape, dtype, np.array(number, dtype), strides=(0,) * len(shape))


def zeros_like(x: Value) -> Value:
    return broadcast_scalar(x.shape, 0, x.dtype)


class Linear(Op):
    """An op that is jointly linear in all its operands."""

    __slots__ = ()
    uses_mask = True

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        """Apply the op's transpose to `g`, giving the cotangent of operand `index`, which has `shape`.

        This is also called on the bool mask of a `MaskedCotangent`, which marks the elements that `where` or an index
        has selected. For a mask, addition is a logical or.
        """
        raise NotImplementedError

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return ()

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        return self(*[zeros_like(x) if t is None else t for x, t in zip(args, tangents, strict=True)])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return self.transpose(index, g, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return MaskedCotangent(self.transpose(index, g.value, shape), self.transpose(index, full_mask(g), shape))


def full_mask(g: MaskedCotangent) -> Value:
    """Return the mask of `g`, broadcast to the shape of its value."""
    shape = g.value.shape
    return g.mask if provably_equal(g.mask.shape, shape) else g.mask | broadcast_scalar(shape, False, g.mask.dtype)
