"""Merges consecutive view ops, so that a loop such as `x = x[1:]` does not keep all its earlier views alive.

A view's `ViewInfo`, which it keeps in `_tag`, holds its *base* (the tensor that it was taken from) and its *view op*.
The op's `get` computes the view from the base's value, and its `put` writes a new value of the view back. A *window* is
a slice with a range or an integer for each axis.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass

from wengert.core.sizes.ranges import subrange
from wengert.core.values import Value
from wengert.ops.indexing import Selection
from wengert.ops.shaping import inverse_permutation, transpose
from wengert.ops.slicing import Slice, Update, Window, full_window, window_shape
from wengert.ops.views import ViewOp
from wengert.tensors.cell import Cell, ReshapeView, TransposeView, ViewInfo


@dataclass(slots=True)
class WindowView:
    """A slice followed by a transpose. Any sequence of slices and transposes can be written in this form."""

    window: Window
    axes: tuple[int, ...]

    def get(self, x: Value) -> Value:
        return transpose(Slice(self.window)(x), self.axes)

    def put(self, x: Value, part: Value) -> Value:
        return Update(self.window)(x, transpose(part, inverse_permutation(self.axes)))

    def then(self, second: WindowView) -> WindowView:
        """Return the single view op that equals this op followed by `second`."""
        window = list(self.window)
        # An integer in a window drops its axis, so only the ranges are axes of the sliced array.
        sliced_axes = [(axis, indices) for axis, indices in enumerate(window) if not isinstance(indices, int)]
        for position, selected in zip(self.axes, second.window, strict=True):
            axis, indices = sliced_axes[position]
            if isinstance(selected, int):
                window[axis] = indices.start + selected * indices.step
            else:
                window[axis] = subrange(indices, selected)
        kept = [position for position, part in zip(self.axes, second.window, strict=True) if not isinstance(part, int)]
        return WindowView(tuple(window), tuple(sorted(kept).index(kept[axis]) for axis in second.axes))


def _as_window_view(view_info: ViewInfo) -> WindowView | None:
    """Return the view's op as a `WindowView`, or None if it does more than slice and transpose."""
    op = view_info.op
    if isinstance(op, TransposeView):
        return WindowView(full_window(view_info.base._value.shape), op.axes)
    # A `Selection` is a NumPy index. It is a plain slice if it holds no arrays and inserts no new axes.
    if isinstance(op, Selection) and not op.operands and len(op.expanded_shape) == len(window_shape(op.window)):
        return WindowView(op.window, tuple(range(len(op.expanded_shape))))
    return op if isinstance(op, WindowView) else None


def _merge_view_ops(base_info: ViewInfo, view_info: ViewInfo) -> ViewOp | None:
    """Return one view op that equals the op of `base_info` followed by the op of `view_info`, if there is one."""
    if isinstance(base_info.op, ReshapeView) and isinstance(view_info.op, ReshapeView):
        return view_info.op
    first, second = _as_window_view(base_info), _as_window_view(view_info)
    return first and second and first.then(second)


def skip_unused_bases(view: Cell) -> None:
    """While the base of `view` is a view that nothing else refers to, attach `view` to the base's base instead."""
    while isinstance(view_info := view._tag, ViewInfo) and isinstance(base_info := view_info.base._tag, ViewInfo):
        # A base with history stays, because its node may have hooks. An unused base has two references: the attribute
        # `view_info.base`, and the argument of `getrefcount`.
        if base_info.node or sys.getrefcount(view_info.base) > 2 or view_info.base._is_read_only:
            return
        if (merged_op := _merge_view_ops(base_info, view_info)) is None:
            return
        merged_info = ViewInfo(base_info.base, merged_op, view_info.tag, base_info.recording and view_info.recording)
        merged_info.stale = view_info.stale
        view._tag = merged_info
        del base_info  # It refers to the new base, and would be counted in the next iteration.
