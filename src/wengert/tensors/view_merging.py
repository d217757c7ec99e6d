"""Merging the steps of views, so that a loop such as `x = x[1:]` does not keep a chain of all its earlier views."""

import sys
from dataclasses import dataclass

from wengert.core.values import Value
from wengert.ops.indexing import Selection
from wengert.ops.shaping import inverse_permutation, transpose
from wengert.ops.slicing import Slice, Update, Window, full_window, window_shape
from wengert.tensors.cell import Cell, ReshapeView, TransposeView, ViewInfo, ViewOp


@dataclass(slots=True)
class WindowView:
    """A window with its axes permuted. Any number of slices and transposes come to that."""

    window: Window
    axes: tuple[int, ...]

    def get(self, x: Value) -> Value:
        return transpose(Slice(self.window)(x), self.axes)

    def put(self, x: Value, part: Value) -> Value:
        return Update(self.window)(x, transpose(part, inverse_permutation(self.axes)))

    def then(self, step: "WindowView") -> "WindowView":
        window = list(self.window)
        runs = [(axis, run) for axis, run in enumerate(window) if isinstance(run, range)]
        for position, part in zip(self.axes, step.window, strict=True):
            axis, run = runs[position]
            window[axis] = run[part] if isinstance(part, int) else _within(run, part)
        kept = [position for position, part in zip(self.axes, step.window, strict=True) if isinstance(part, range)]
        return WindowView(tuple(window), tuple(sorted(kept).index(kept[axis]) for axis in step.axes))


def _within(run: range, part: range) -> range:
    if not part:
        return part
    step = run.step * part.step if len(part) > 1 else 1
    return range(run[part[0]], run[part[-1]] + (1 if step > 0 else -1), step)


def _as_windowing(lens: ViewInfo) -> WindowView | None:
    step = lens.op
    if isinstance(step, TransposeView):
        return WindowView(full_window(lens.base._value.shape), step.axes)
    if isinstance(step, Selection) and not step.indices and step.spread == window_shape(step.window):
        return WindowView(step.window, tuple(range(len(step.spread))))
    return step if isinstance(step, WindowView) else None


def _merged(outer: ViewInfo, inner: ViewInfo) -> ViewOp | None:
    if isinstance(outer.op, ReshapeView) and isinstance(inner.op, ReshapeView):
        return inner.op
    first, second = _as_windowing(outer), _as_windowing(inner)
    return first and second and first.then(second)


def skip_unused_bases(view: Cell) -> None:
    """While the base of `view` is a view that nothing else holds, take `view` from the base of that one instead."""
    while isinstance(inner := view._tag, ViewInfo) and isinstance(outer := inner.base._tag, ViewInfo):
        # With history, the base's node may have hooks. The two references are the lens's and the argument.
        if outer.node or sys.getrefcount(inner.base) > 2 or inner.base._is_read_only:
            return
        if (step := _merged(outer, inner)) is None:
            return
        lens = ViewInfo(outer.base, step, inner.tag, outer.recording and inner.recording)
        lens.stale = inner.stale
        view._tag = lens
        del outer  # or it would count as a reference to the next base
