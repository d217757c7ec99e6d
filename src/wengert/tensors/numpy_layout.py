"""Works out the strides that a view would have in NumPy, which decide whether NumPy's `reshape` copies.

wengert can make any reshape a view. But NumPy programs write to the result of `image[:, :2].ravel()`, and expect
`image` not to change. Strides count elements here, and a tensor that is not a view is taken to be row-major.

A view keeps a `ViewInfo` in its `_tag`, with the tensor that it was taken from (its *base*) and the op that computes
it. A *window* is a slice with a range or an integer for each axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import open_scopes, resolve
from wengert.core.sizes.substitution import map_sizes, substitute_sizes, symbols_of
from wengert.ops.indexing import Selection
from wengert.ops.slicing import Window, window_shape
from wengert.ops.views import ViewOp
from wengert.tensors.cell import Cell, ReshapeView, TransposeView, ViewInfo
from wengert.tensors.dtype_views import ImaginaryPart, RealPart
from wengert.tensors.view_merging import WindowView

T = TypeVar("T")
Strides = Sequence[int]

_LONG_AXIS = 1 << 20


def is_contiguous(x: Cell) -> bool:
    """Return whether NumPy would keep the elements of `x` next to each other, in row-major order."""
    if type(x._tag) is not ViewInfo:
        return True
    shape, size = _with_typical_sizes((x.shape, x.size))
    return size < 2 or _merged_axes(shape, _strides_of(x)) == [(size, 1)]


def can_reshape_without_copy(x: Cell, shape: Shape) -> bool:
    if type(x._tag) is not ViewInfo:
        return True
    old_shape, new_shape = _with_typical_sizes((x.shape, shape))
    return math.prod(old_shape) < 2 or _reshaped(old_shape, _strides_of(x), new_shape) is not None


def _with_typical_sizes(x: T) -> T:
    """Replace each bounded size in `x` by a typical value: one less than its upper bound.

    A bounded size is computed inside a staged loop or branch, as the length of `a[:i]` is. In most steps of a loop,
    such a slice is shorter than its axis.
    """
    symbols = [symbol for symbol in symbols_of(map_sizes(x, resolve)) if symbol.is_bounded] if open_scopes else []
    values = {symbol: int(max(min(symbol.high, _LONG_AXIS) - 1, 1)) for symbol in symbols}
    return substitute_sizes(map_sizes(x, resolve), values) if values else x


def _strides_of(x: Cell) -> Strides:
    """Return the strides of a cell that is not empty."""
    steps = []
    while isinstance(view_info := x._tag, ViewInfo):
        steps.append((view_info.op, view_info.base.shape, x.shape))
        x = view_info.base
    strides = _row_major(_with_typical_sizes(x.shape))
    for op, old_shape, new_shape in reversed(_with_typical_sizes(steps)):
        viewed = _apply(op, old_shape, strides)
        # Any other view, such as a diagonal or a broadcast, gets gaps along each axis, so that no two axes merge.
        strides = _row_major((*[size + 1 for size in new_shape], 2))[:-1] if viewed is None else viewed
    return strides


def _row_major(shape: Shape) -> Strides:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _apply(op: ViewOp, shape: Shape, strides: Strides) -> Strides | None:
    """Return the strides after `op`, or None if they are not known."""
    if isinstance(op, ReshapeView):
        return _reshaped(shape, strides, op.shape)
    if isinstance(op, RealPart | ImaginaryPart):
        return [2 * stride for stride in strides]
    if isinstance(op, TransposeView | WindowView):
        sliced = _sliced(strides, op.window) if isinstance(op, WindowView) else strides
        return [sliced[axis] for axis in op.axes]
    if isinstance(op, Selection) and op.is_basic:
        # A basic index slices out a window, and inserts axes for `None`.
        return _reshaped(window_shape(op.window), _sliced(strides, op.window), op.expanded_shape)
    return None


def _sliced(strides: Strides, window: Window) -> Strides:
    """Return the strides after slicing by `window`. An integer in the window drops its axis."""
    return [stride * part.step for stride, part in zip(strides, window, strict=True) if not isinstance(part, int)]


def _merged_axes(shape: Shape, strides: Strides) -> list[tuple[int, int]]:
    """Merge the neighboring axes that one stride can step through. Return their sizes and strides, innermost first."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if merged and stride == math.prod(merged[-1]):
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, stride))
    return merged


def _reshaped(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """Return the strides for `new_shape`, or None if one of its axes would span a gap between the old axes."""
    merged = iter(_merged_axes(shape, strides))
    remaining, stride = 1, 1
    new_strides = []
    for size in reversed(new_shape):
        if remaining == 1 and size != 1:
            remaining, stride = next(merged)
        if remaining % size:
            return None
        new_strides.append(stride)
        remaining, stride = remaining // size, stride * size
    return new_strides[::-1]
