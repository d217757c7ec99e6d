"""Sliding windows. A tensor has no strides, so NumPy's `as_strided` has no counterpart."""

from __future__ import annotations

from wengert.arrays.shaping import moveaxis
from wengert.core.shapes import Ints, as_axis, as_ints, as_shape
from wengert.numpy.arguments import as_array
from wengert.numpy.shapes import ReadOnlyView
from wengert.numpy.wrapping import numpy_function
from wengert.ops.indexing import selection
from wengert.ops.ordering import iota
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = ["sliding_window_view"]


@numpy_function
def sliding_window_view(
    x: ArrayLike, window_shape: Ints, axis: Ints | None = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    """Return a view of every window of `x` along `axis`, by default along all axes. The axes of a window come last.

    Unlike in NumPy, the windows take memory of their own.
    """
    caller = "sliding_window_view"
    windows, sizes = as_array(x, caller), as_shape(window_shape, caller)
    shape = windows.shape
    given_axes = range(len(shape)) if axis is None else as_ints(axis, caller, "axis")
    axes = [as_axis(dim, len(shape), caller) for dim in given_axes]
    if len(axes) != len(sizes):
        raise ValueError(f"{caller}: window_shape {sizes} needs one size for each of the axes {axes} of shape {shape}")
    for dim, size in zip(axes, sizes, strict=True):
        if size > windows.shape[dim]:
            raise ValueError(f"{caller}: window_shape {sizes} does not fit along axis {dim} of shape {shape}")
        positions = iota((windows.shape[dim] - size + 1, 1)) + iota((size,))
        windows = moveaxis(windows._view(selection(windows.shape, [*[slice(None)] * dim, positions])), dim + 1, -1)
    return windows if writeable else windows._view(ReadOnlyView(windows.shape, caller))
