"""Ops that read or overwrite a window whose position is an operand, as `x[i, 1:-1]` does for a traced `i`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import bool_
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.sizes.ranges import length_of, positions
from wengert.core.values import ArrayType, Value
from wengert.ops.linear import broadcast_scalar, full_mask, zeros_like
from wengert.ops.slicing import Slice, Update, Window, window_shape


@dataclass(slots=True, unsafe_hash=True)
class _ShiftedWindow(Op):
    """The last operands are int64 scalars, one for each of `axes`, which shift `window` along that axis.

    The caller has checked that the shifted window is empty or lies within the array.
    """

    window: Window
    axes: tuple[int, ...]
    uses_mask = True

    def _shifted(self, offsets: Sequence[np.ndarray]) -> Window:
        window = list(self.window)
        for axis, offset in zip(self.axes, map(int, offsets), strict=True):
            part = window[axis]
            if isinstance(part, int):
                window[axis] = part + offset
            else:
                window[axis] = positions(part.start + offset, length_of(part), part.step)
        return tuple(window)


class DynamicSlice(_ShiftedWindow):
    """Reads the shifted window of its first operand."""

    __slots__ = ()
    makes_view = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return Slice(self._shifted(args[1:])).evaluate(args[0])

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(window_shape(self.window), args[0].dtype)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return None if index else tuple(range(1, 1 + len(self.axes)))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return self(tangents[0], *args[1:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return self.vjp_masked(index, MaskedCotangent(g, broadcast_scalar((), True, bool_)), saved, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        update = DynamicUpdate(self.window, self.axes)
        value, mask = (update(broadcast_scalar(shape, 0, x.dtype), x, *saved[1:-1]) for x in (g.value, full_mask(g)))
        return MaskedCotangent(value, mask)


class DynamicUpdate(_ShiftedWindow):
    """A copy of the first operand, with the shifted window overwritten by the second, which has the window's shape."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return Update(self._shifted(args[2:])).evaluate(*args[:2])

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return tuple(range(2, 2 + len(self.axes))) if index < 2 else None

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        dx, d_part = (zeros_like(x) if t is None else t for x, t in zip(args[:2], tangents, strict=False))
        return self(dx, d_part, *args[2:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if index == 1:
            return DynamicSlice(self.window, self.axes)(g, *saved[2:-1])
        # Mask out the overwritten elements, so that a NaN in their derivatives cannot reach a gradient.
        return self.vjp_masked(index, MaskedCotangent(g, broadcast_scalar((), True, bool_)), saved, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        offsets, arrays = saved[2:-1], (g.value, full_mask(g))
        if index == 1:
            value, mask = (DynamicSlice(self.window, self.axes)(x, *offsets) for x in arrays)
        else:
            value, mask = (self(x, broadcast_scalar(window_shape(self.window), 0, x.dtype), *offsets) for x in arrays)
        return MaskedCotangent(value, mask)
