"""Ops that read or overwrite a window whose position is an operand, as `x[i, 1:-1]` does for a traced `i`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import bool_, int64
from wengert.core.op import Op, highest_level
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import provably_equal
from wengert.core.sizes.ranges import between, length_of
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast_batch_axis
from wengert.ops.cotangents import PiecewiseCotangent
from wengert.ops.gathering import Scatter, gather, sum_of_scatters
from wengert.ops.linear import broadcast_scalar, full_mask, zeros_like
from wengert.ops.ordering import iota
from wengert.ops.pointwise import scalar_value
from wengert.ops.shaping import pad_batch
from wengert.ops.slicing import Slice, SliceCotangent, Update, Window, shift_part, window_along, window_shape

_MAX_UPDATES_IN_A_ROW = 8  # Outside compiled code each update copies the array, so more parts go into one scatter.


class ShiftedWindow(NamedTuple):
    """A window (a static slice, see `slicing.py`) that is moved along `axes[i]` by the int64 scalar `offsets[i]`.

    `axes` is in ascending order. The moved window is empty or lies within the array, but `window` may lie outside it.
    """

    window: Window
    axes: tuple[int, ...] = ()
    offsets: tuple[Value, ...] = ()

    def read(self, x: Value) -> Value:
        return DynamicSlice(self.window, self.axes)(x, *self.offsets) if self.axes else Slice(self.window)(x)

    def write(self, x: Value, part: Value) -> Value:
        op = DynamicUpdate(self.window, self.axes) if self.axes else Update(self.window)
        return op(x, part, *self.offsets)

    def add(self, x: Value, part: Value) -> Value:
        """Return `x` with `part` added to the window. For bools, adding is a logical or."""
        old = self.read(x)
        return self.write(x, old | part if part.dtype == bool_ else old + part)

    def to_static(self) -> Window:
        """Return the moved window. The offsets must not be traced."""
        window = list(self.window)
        for axis, offset in zip(self.axes, self.offsets, strict=True):
            part, shift = window[axis], int(np.asarray(offset))
            window[axis] = shift_part(part, shift)
        return tuple(window)

    def to_indices(self, shape: Shape) -> list[Value]:
        """Return the index arrays with which a gather reads this window of an array of `shape`.

        An offset may be a vector, whose axis then comes first in the result of the gather.
        """
        is_whole = [provably_equal(part, between(0, size)) for part, size in zip(self.window, shape, strict=True)]
        count = 1 + max(axis for axis in range(len(shape)) if axis in self.axes or not is_whole[axis])
        ndim = len(window_shape(self.window[:count]))
        indices: list[Value] = []
        for axis, part in enumerate(self.window[:count]):
            if isinstance(part, int):
                indices.append(scalar_value(part, int64))
            else:
                later_axes = len(window_shape(self.window[axis + 1 : count]))
                indices.append(iota((length_of(part), *[1] * later_axes)) * part.step + scalar_value(part.start, int64))
        for axis, offset in zip(self.axes, self.offsets, strict=True):
            shift = pad_batch(offset, ndim) if offset.ndim else offset
            indices[axis] = shift if provably_equal(self.window[axis], 0) else indices[axis] + shift
        return indices


def row_at(shape: Shape, position: Value) -> ShiftedWindow:
    """Return the window `[position]` of an array of `shape`."""
    return ShiftedWindow(window_along(shape, 0, 0), (0,), (position,))


@dataclass(slots=True, unsafe_hash=True)
class ShiftedWindowOp(Op):
    """An op on a `ShiftedWindow`, whose offsets are the last operands. The caller has checked their range."""

    window: Window
    axes: tuple[int, ...]
    uses_mask = True
    may_hold_sizes = True

    def describe(self) -> str:
        """Show the window as an index, in which `@` stands for the next offset."""

        def show(axis: int) -> str:
            part = self.window[axis]
            bounds = [part] if isinstance(part, int) else [part.start, part.stop]
            texts = [f"@+{x}".replace("+-", "-").removesuffix("+0") if axis in self.axes else f"{x}" for x in bounds]
            return ":".join(texts if isinstance(part, int) or part.step == 1 else [*texts, str(part.step)])

        return f"{self.name.replace('dynamic', 'dynamic_')}[{', '.join(map(show, range(len(self.window))))}]"

    def shifted_by(self, offsets: Sequence[Value]) -> ShiftedWindow:
        return ShiftedWindow(self.window, self.axes, tuple(offsets))

    def _for_batch(self, size: int, offsets: Sequence[Value]) -> ShiftedWindow:
        """Return this window with a leading batch axis of `size`, of which it takes every position."""
        return ShiftedWindow((between(0, size), *self.window), tuple(axis + 1 for axis in self.axes), tuple(offsets))

    def _batch_indices(self, shape: Shape, offsets: Sequence[Value]) -> list[Value]:
        """Return the index arrays for a batch of arrays of `shape`, each of which has its own offsets."""
        indices = self.shifted_by(offsets).to_indices(shape[1:])
        return [pad_batch(iota(shape[:1]), max(i.ndim for i in indices) - 1), *indices]


class DynamicSlice(ShiftedWindowOp):
    """Reads the shifted window of its first operand."""

    __slots__ = ()
    makes_view = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return Slice(self.shifted_by(args[1:]).to_static()).evaluate(args[0])

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(window_shape(self.window), args[0].dtype)

    def with_indices(self, x: Value, *offsets: Value) -> Value:
        """Compute the result with a gather."""
        return gather(x, self.shifted_by(offsets).to_indices(x.shape))

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return None if index else tuple(range(1, 1 + len(self.axes)))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return self(tangents[0], *args[1:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return _deferred_cotangent(shape, self.shifted_by(saved[1:-1]), g)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return _deferred_cotangent(shape, self.shifted_by(saved[1:-1]), g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        x, *offsets = args
        if not any(batched[1:]):
            return self._for_batch(x.shape[0], offsets).read(x)
        return gather(x, self._batch_indices(x.shape, offsets)) if batched[0] else self.with_indices(*args)


class DynamicUpdate(ShiftedWindowOp):
    """A copy of the first operand, with the shifted window overwritten by the second, which has the window's shape."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return Update(self.shifted_by(args[2:]).to_static()).evaluate(*args[:2])

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def with_indices(self, x: Value, part: Value, *offsets: Value) -> Value:
        """Compute the result with a scatter."""
        indices = self.shifted_by(offsets).to_indices(x.shape)
        return Scatter(len(indices))(x, part, *indices)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return tuple(range(2, 2 + len(self.axes))) if index < 2 else None

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        dx, d_part = (zeros_like(x) if t is None else t for x, t in zip(args[:2], tangents, strict=False))
        return self(dx, d_part, *args[2:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if index == 1:
            return self.shifted_by(saved[2:-1]).read(g)
        # Mask out the overwritten elements, so that a NaN in their derivatives cannot reach a gradient.
        return self.vjp_masked(index, MaskedCotangent(g, broadcast_scalar((), True, bool_)), saved, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        window, arrays = self.shifted_by(saved[2:-1]), (g.value, full_mask(g))
        if index == 1:
            value, mask = map(window.read, arrays)
        else:
            value, mask = (window.write(x, broadcast_scalar(window_shape(self.window), 0, x.dtype)) for x in arrays)
        return MaskedCotangent(value, mask)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        x, part = broadcast_batch_axis(args, batched)[:2]
        if not any(batched[2:]):
            return self._for_batch(x.shape[0], args[2:]).write(x, part)
        indices = self._batch_indices(x.shape, args[2:])
        return Scatter(len(indices))(x, part, *indices)


class DynamicSliceCotangent(PiecewiseCotangent[ShiftedWindow]):
    """The deferred cotangent of an array that was read at traced positions. Each key is the window of one read."""

    def assemble(self, parts: list[Value]) -> Value:
        if len(parts) > _MAX_UPDATES_IN_A_ROW:
            return sum_of_scatters(self.shape, [window.to_indices(self.shape) for window in self.keys], parts)
        total = self.keys[0].write(broadcast_scalar(self.shape, 0, parts[0].dtype), parts[0])
        for window, part in zip(self.keys[1:], parts[1:], strict=True):
            total = window.add(total, part)
        return total


def _deferred_cotangent(shape: Shape, window: ShiftedWindow, g: Value | MaskedCotangent) -> Cotangent:
    if highest_level(window.offsets) is None:
        return SliceCotangent(shape, window.to_static(), g)
    return DynamicSliceCotangent(shape, window, g)
