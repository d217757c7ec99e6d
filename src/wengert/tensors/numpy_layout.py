"""Works out the strides that a view would have in NumPy, which decide whether NumPy's `reshape` copies.

wengert can make any reshape a view. But NumPy programs write to the result of `image[:, :2].ravel()`, and rely on its
being a copy.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from wengert.core.shapes import Shape
from wengert.ops.indexing import Selection
from wengert.ops.slicing import Window
from wengert.tensors.cell import Cell, ReshapeView, TransposeView, ViewInfo, ViewOp
from wengert.tensors.view_merging import WindowView

_ONE_BYTE = np.zeros(1, np.uint8)


def is_contiguous(x: Cell) -> bool:
    """Return whether NumPy would keep the elements of `x` next to each other, in row-major order."""
    return type(x._tag) is not ViewInfo or _layout_of(x).flags.c_contiguous


def can_reshape_without_copy(x: Cell, shape: Shape) -> bool:
    return type(x._tag) is not ViewInfo or _reshaped(_layout_of(x), shape) is not None


def _layout_of(x: Cell) -> np.ndarray:
    """Return an array with the shape and the strides of `x`. It has no memory behind it, so it must never be read."""
    steps = []
    while isinstance(view_info := x._tag, ViewInfo):
        steps.append((view_info.op, x._value.shape))
        x = view_info.base
    layout = _contiguous(x._value.shape)
    for op, shape in reversed(steps):
        viewed = _apply(op, layout) if layout.size else None
        layout = _contiguous(shape) if viewed is None else viewed
    return layout


def _contiguous(shape: Shape) -> np.ndarray:
    return as_strided(_ONE_BYTE, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], writeable=False)


def _reshaped(layout: np.ndarray, shape: Shape) -> np.ndarray | None:
    try:
        return layout.reshape(shape, copy=False)
    except ValueError:
        return None


def _apply(op: ViewOp, layout: np.ndarray) -> np.ndarray | None:
    """Return the layout after `op`, or None if NumPy has no such view."""
    if isinstance(op, ReshapeView):
        return _reshaped(layout, op.shape)
    if isinstance(op, TransposeView):
        return layout.transpose(op.axes)
    if isinstance(op, WindowView):
        return _sliced(layout, op.window).transpose(op.axes)
    if not (isinstance(op, Selection) and op.is_basic):
        return None
    expanded = _reshaped(_sliced(layout, op.window), op.expanded_shape)
    # Only the strides matter, so 0 can stand for a traced index.
    window = tuple(0 if axis in op.axes else range(size) for axis, size in enumerate(op.expanded_shape))
    return None if expanded is None else _sliced(expanded, window)


def _sliced(layout: np.ndarray, window: Window) -> np.ndarray:
    index = [x if isinstance(x, int) else slice(x.start, None if x.stop < 0 else x.stop, x.step) for x in window]
    # An empty range may start at -1, which a slice would count from the end.
    index = [slice(0) if isinstance(x, range) and not x else part for x, part in zip(window, index, strict=True)]
    return layout[(*index, ...)]  # With the dots, NumPy returns a view even of one element, and reads nothing.
