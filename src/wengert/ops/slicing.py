"""Ops that read, overwrite or assemble slices whose positions do not depend on the values of arrays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import bool_
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import estimate, is_symbolic, open_scopes, provably_at_most, provably_equal
from wengert.core.sizes.ranges import Positions, SymbolicRange, between, length_of, positions, subrange
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast_batch_axis
from wengert.ops.cotangents import PiecewiseCotangent
from wengert.ops.linear import Linear, broadcast_scalar

# A window is a slice of an array that lies within its bounds. For each axis it has a range of positions, or an integer,
# which takes one position and drops the axis.
Window: TypeAlias = tuple[int | Positions, ...]


def full_window(shape: Shape) -> tuple[Positions, ...]:
    """Return the window that covers all of an array of `shape`."""
    return tuple([between(0, size) for size in shape] if is_symbolic(shape) else map(range, shape))


def window_shape(window: Window) -> Shape:
    """Return the shape of the slice that `window` takes."""
    return tuple([length_of(part) for part in window if not isinstance(part, int)])


def shift_part(part: int | Positions, distance: int) -> int | Positions:
    """Return one axis of a window, moved by `distance`."""
    return part + distance if isinstance(part, int) else positions(part.start + distance, length_of(part), part.step)


def subwindow(window: Window, inner: Window) -> Window:
    """Return the window of `x` that is `x[window][inner]`."""

    def select(part: Positions, selected: int | Positions) -> int | Positions:
        return part.start + selected * part.step if isinstance(selected, int) else subrange(part, selected)

    inner_parts = iter(inner)  # An integer in `window` drops its axis, which therefore has no part in `inner`.
    return tuple([part if isinstance(part, int) else select(part, next(inner_parts)) for part in window])


@lru_cache(1024)
def to_numpy_index(window: Window) -> tuple[int | slice, ...]:
    """Return `window` as a NumPy index."""
    return tuple([part if isinstance(part, int) else _to_slice(part) for part in window])


def _to_slice(part: Positions) -> slice:
    return slice(part.start, None if part.stop < 0 else part.stop, part.step) if length_of(part) else slice(0)


def _format_window(window: Window) -> str:
    def show(part: int | Positions) -> str:
        if isinstance(part, int):
            return str(part)
        bounds = part if isinstance(part, SymbolicRange) else _to_slice(part)
        start, stop = 0 if bounds.start is None else bounds.start, "" if bounds.stop is None else bounds.stop
        return f"{start}:{stop}" if bounds.step in (1, None) else f"{start}:{stop}:{bounds.step}"

    return f"[{', '.join(map(show, window))}]"


@dataclass(slots=True, unsafe_hash=True)
class Slice(Linear):
    """Reads `window` of its operand."""

    window: Window
    makes_view = True
    may_hold_sizes = True

    def describe(self) -> str:
        return f"slice{_format_window(self.window)}"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return args[0][to_numpy_index(self.window)]

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(window_shape(self.window), args[0].dtype)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return SliceCotangent(shape, self.window, g)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return SliceCotangent(shape, self.window, g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        (x,) = args
        return Slice((between(0, x.shape[0]), *self.window))(x)


@dataclass(slots=True, unsafe_hash=True)
class Assemble(Linear):
    """An array of zeros of `shape`, with each operand added to its window. Concatenation and padding use it.

    Attributes:
        windows: The window of each operand.
        tiles: Whether the windows cover every element exactly once, so that operands are copied, not added.
    """

    shape: Shape
    windows: tuple[Window, ...]
    tiles: bool
    may_hold_sizes = True

    def describe(self) -> str:
        return "assemble" + "".join(map(_format_window, self.windows))

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        result = (np.empty if self.tiles else np.zeros)(self.shape, args[0].dtype)
        for window, part in zip(self.windows, args, strict=True):
            if self.tiles:
                result[to_numpy_index(window)] = part
            else:
                result[to_numpy_index(window)] += part
        return result

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(self.shape, args[0].dtype)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Slice(self.windows[index])(g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        parts = broadcast_batch_axis(args, batched)
        size = parts[0].shape[0]
        return Assemble((size, *self.shape), tuple((between(0, size), *w) for w in self.windows), self.tiles)(*parts)


@dataclass(slots=True, unsafe_hash=True)
class Update(Linear):
    """A copy of the first operand, with `window` overwritten by the second, which has the window's shape."""

    window: Window
    may_hold_sizes = True

    def describe(self) -> str:
        return f"update{_format_window(self.window)}"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        result = np.array(args[0], order="C")
        result[to_numpy_index(self.window)] = args[1]
        return result

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Slice(self.window)(g) if index else self(g, broadcast_scalar(window_shape(self.window), 0, g.dtype))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if index == 1:
            return self.transpose(index, g, shape)
        # Mask out the overwritten elements, so that a NaN in their derivatives cannot reach a gradient.
        return self.vjp_masked(index, MaskedCotangent(g, broadcast_scalar(shape, True, bool_)), saved, shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        x, part = broadcast_batch_axis(args, batched)
        return Update((between(0, x.shape[0]), *self.window))(x, part)


class SliceCotangent(PiecewiseCotangent[Window]):
    """The deferred cotangent of an array that was sliced. Each key is the window of one slice."""

    def assemble(self, parts: list[Value]) -> Value:
        return Assemble(self.shape, tuple(self.keys), self.covers_all())(*parts)

    def covers_all(self) -> bool:
        windows = tuple(self.keys)
        if provably_equal(windows, (full_window(self.shape),)):
            return True
        # While a trace with symbols is running, the cache would hash its symbolic sizes, which pins them.
        return (concatenation_axis if open_scopes else _cached_concatenation_axis)(windows, self.shape) is not None


def concatenation_axis(windows: tuple[Window, ...], shape: Shape) -> int | None:
    """Return the axis along which `windows` split an array of `shape` into adjacent pieces, as in a concatenation.

    Return None unless the windows provably cover that axis exactly once and take the whole of every other axis.
    """
    ranges = list(map(as_ranges, windows))
    whole = full_window(shape)
    cut_axes = {axis for window in ranges for axis, part in enumerate(window) if not provably_equal(part, whole[axis])}
    if len(cut_axes) != 1:
        is_single_whole_window = not cut_axes and len(windows) == 1  # That is a concatenation along any axis.
        return 0 if shape and is_single_whole_window else None
    (axis,) = cut_axes
    end = 0
    for part in sorted((window[axis] for window in ranges), key=lambda part: estimate(part.start)):
        if not provably_equal(part, positions(end, length_of(part))):
            return None
        end += length_of(part)
    return axis if provably_equal(end, shape[axis]) else None


_cached_concatenation_axis = lru_cache(256)(concatenation_axis)


def as_ranges(window: Window) -> tuple[Positions, ...]:
    """Return `window` with each integer replaced by a range of length 1, so that no axis is dropped."""
    return tuple(positions(part, 1) if isinstance(part, int) else part for part in window)


def window_along(shape: Shape, axis: int, part: int | Positions) -> Window:
    """Return the window that takes `part` of `axis`, and the whole of every other axis of `shape`."""
    return (*full_window(shape[:axis]), part, *full_window(shape[axis + 1 :]))


def slice_axis(x: Value, axis: int, start: int, stop: int) -> Value:
    return Slice(window_along(x.shape, axis, between(start, stop)))(x)


def flip(x: Value, axis: int) -> Value:
    size = x.shape[axis]
    return x if provably_at_most(size, 1) else Slice(window_along(x.shape, axis, positions(size - 1, size, -1)))(x)


def concat(parts: Sequence[Value], axis: int) -> Value:
    ends = list(itertools.accumulate([part.shape[axis] for part in parts], initial=0))
    shape = (*parts[0].shape[:axis], ends[-1], *parts[0].shape[axis + 1 :])
    windows = tuple(window_along(shape, axis, between(start, stop)) for start, stop in itertools.pairwise(ends))
    return Assemble(shape, windows, tiles=True)(*parts)


def stack(parts: Sequence[Value], axis: int) -> Value:
    shape = (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])
    return Assemble(shape, tuple(window_along(shape, axis, i) for i in range(len(parts))), tiles=True)(*parts)
