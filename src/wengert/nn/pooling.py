"""Max pooling and average pooling of arrays whose channels come last. Padding never affects a maximum or a mean."""

from __future__ import annotations

import math
from typing import ClassVar, NamedTuple

from wengert.arrays.elementwise import isnan, where
from wengert.arrays.nn_primitives import with_derivative_of
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.windows import (
    Padding,
    WindowError,
    WindowLayout,
    WindowOptions,
    as_padding,
    as_per_axis,
    extract_windows,
    input_axis_names,
    padding_mask,
)
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Ints, Shape
from wengert.core.sizes.numbers import provably_equal
from wengert.nn.layer import Layer
from wengert.nn.module import LayerError
from wengert.nn.positional_arguments import allow_at_most, on_positional_args
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.compiled import library_jit
from wengert.utils.habit_hooks import explains_arguments


class _Pooling(NamedTuple):
    """The checked options of a pooling."""

    caller: str
    window: Shape
    sliding: WindowOptions
    is_max: bool


def _reduce_windows(pooling: _Pooling, x: Tensor) -> Tensor:
    """Return the maximum or the mean of each window of `x`."""
    caller, window, sliding, is_max = pooling
    layout = sliding.layout(x.shape[1:-1], window, caller)
    if all(axis.stride == axis.window and provably_equal(axis.padded_size, axis.size) for axis in layout):
        return _reduce_tiles(layout, is_max, x)
    window_axes = tuple(range(-1 - len(layout), -1))
    if not is_max:
        # Scaling by a power of two is exact, and keeps the sum from overflowing where the mean does not.
        scale = 0.5 ** math.prod(axis.window for axis in layout).bit_length()
        sums = (extract_windows(x, layout) * scale).sum(window_axes)
        return sums / (padding_mask(layout, x.dtype).sum(window_axes) * scale)
    windows = extract_windows(x, layout, -math.inf)
    maxima = windows.detach().max(window_axes, keepdims=True)
    # The derivative is that of the mean of the elements that attain the maximum. If a window's maximum is -inf, the
    # padding would attain it too, and take a share of the gradient. So the padding is made NaN, which equals nothing.
    is_maximum = (windows * padding_mask(layout, x.dtype, math.nan) == maxima) | isnan(windows)
    mean_of_maxima = where(is_maximum, windows, 0).sum(window_axes) / is_maximum.astype(x.dtype).sum(window_axes)
    return with_derivative_of(maxima.squeeze(window_axes), mean_of_maxima)


def _reduce_tiles(layout: WindowLayout, is_max: bool, x: Tensor) -> Tensor:
    """Pool unpadded windows that tile `x`. A reshape of `x` yields the windows, which makes the backward pass cheap."""
    cropped = x[(slice(None), *[slice(axis.output_size * axis.window) for axis in layout])]
    tile_sizes = [size for axis in layout for size in (axis.output_size, axis.window)]
    tiles = cropped.reshape(x.shape[0], *tile_sizes, x.shape[-1])
    window_axes = tuple(range(2, 2 * len(layout) + 1, 2))
    return tiles.max(window_axes) if is_max else tiles.mean(window_axes)


# Pooling runs compiled even in eager code, with the same code for all batch sizes and spatial sizes of `x`.
_jitted_reduce_windows = library_jit(_reduce_windows, "pool", 0, dynamic={1: slice(-1)})


@computes_half_in_float32
def _pool(
    x: ArrayLike, kernel_size: Ints, stride: Ints | None, padding: Padding, spatial_dims: int, is_max: bool
) -> Tensor:
    """Check the arguments and pool."""
    caller = f"{'max' if is_max else 'avg'}_pool{spatial_dims}d"
    x = as_inexact(x, caller)
    window = as_per_axis(kernel_size, spatial_dims, caller, "kernel_size")
    if x.ndim != spatial_dims + 2:
        axis_names = ", ".join(input_axis_names(spatial_dims))
        raise ValueError(f"{caller}: the input must be ({axis_names}), not of shape {x.shape}")
    sliding = WindowOptions.parse(spatial_dims, window if stride is None else stride, padding, 1, caller)
    widths = sliding.padding
    if not isinstance(widths, str) and any(max(pair) >= size for pair, size in zip(widths, window, strict=True)):
        raise ValueError(f"{caller}: padding {padding} must be less than the window, {window}")
    return _jitted_reduce_windows(_Pooling(caller, window, sliding, is_max), x)


@explains_arguments
def max_pool1d(x: ArrayLike, kernel_size: Ints, stride: Ints | None = None, *, padding: Padding = "valid") -> Tensor:
    """Return the maximum of each window of `(batch, length, channels)`. The arguments are as for `max_pool2d`.

    >>> wg.nn.max_pool1d(wg.arange(4.0).reshape(1, 4, 1), 2).flatten().tolist()
    [1.0, 3.0]
    """
    return _pool(x, kernel_size, stride, padding, spatial_dims=1, is_max=True)


@explains_arguments
def max_pool2d(x: ArrayLike, kernel_size: Ints, stride: Ints | None = None, *, padding: Padding = "valid") -> Tensor:
    """Return the maximum of each window, in the shape `(batch, new height, new width, channels)`.

    Args:
        x: The images, `(batch, height, width, channels)`.
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The step between windows. The default is `kernel_size`.
        padding: "valid", "same" or widths, as for `conv2d`. Each width must be less than the window.

    >>> wg.nn.max_pool2d(wg.ones((1, 8, 8, 3)), 2).shape
    (1, 4, 4, 3)
    """
    return _pool(x, kernel_size, stride, padding, spatial_dims=2, is_max=True)


@explains_arguments
def avg_pool1d(x: ArrayLike, kernel_size: Ints, stride: Ints | None = None, *, padding: Padding = "valid") -> Tensor:
    """Return the mean of each window of `(batch, length, channels)`. The arguments are as for `max_pool2d`.

    Padding does not count toward a mean.

    >>> wg.nn.avg_pool1d(wg.arange(3.0).reshape(1, 3, 1), 2, padding="same").flatten().tolist()
    [0.5, 2.0]
    """
    return _pool(x, kernel_size, stride, padding, spatial_dims=1, is_max=False)


@explains_arguments
def avg_pool2d(x: ArrayLike, kernel_size: Ints, stride: Ints | None = None, *, padding: Padding = "valid") -> Tensor:
    """Return the mean of each window of `(batch, height, width, channels)`. The arguments are as for `max_pool2d`.

    Padding does not count toward a mean, as with PyTorch's `count_include_pad=False`.

    >>> wg.nn.avg_pool2d(wg.ones((1, 8, 8, 3)), 2).shape
    (1, 4, 4, 3)
    """
    return _pool(x, kernel_size, stride, padding, spatial_dims=2, is_max=False)


class PoolingLayer(Layer):
    """The base class of the pooling layers."""

    _spatial_dims: ClassVar[int]
    _is_max: ClassVar[bool]

    @on_positional_args(allow_at_most(2, "stride", "pass padding= by keyword"))
    def __init__(
        self,
        kernel_size: Ints = 2,
        stride: Ints | None = None,
        *,
        padding: Padding = "valid",
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        caller, spatial_dims = self._class_name, self._spatial_dims
        self.kernel_size = as_per_axis(kernel_size, spatial_dims, caller, "kernel_size")
        self.stride = as_per_axis(kernel_size if stride is None else stride, spatial_dims, caller, "stride")
        self.padding = as_padding(padding, spatial_dims, caller)

    def _extra_repr(self) -> str:
        stride = "" if self.stride == self.kernel_size else f", stride={self.stride}"
        return f"{self.kernel_size}{stride}"

    def forward(self, x: ArrayLike) -> Tensor:
        """Map `(batch, *spatial sizes, channels)` to `(batch, *new sizes, channels)`."""
        x = self._as_input(x, *input_axis_names(self._spatial_dims))
        try:
            return _pool(x, self.kernel_size, self.stride, self.padding, self._spatial_dims, self._is_max)
        except WindowError as error:
            raise LayerError(self, f"got an input of shape {x.shape}, but {error.reason}") from None


class MaxPool1D(PoolingLayer):
    """A layer that applies `max_pool1d` to `(batch, length, channels)`. It takes the same arguments as `MaxPool2D`."""

    _spatial_dims = 1
    _is_max = True


class MaxPool2D(PoolingLayer):
    """A layer that takes the maximum of each window of `(batch, height, width, channels)`.

    Args:
        kernel_size: The size of the window: one number, or one for each spatial axis.
        stride: The step between windows. The default is `kernel_size`.
        padding: "valid", "same" or widths, as for `conv2d`. Each width must be less than the window.
        name: A name for error messages and for `print(model)`.
        dtype: A dtype to convert the input to. By default the input keeps its dtype.

    >>> wg.nn.MaxPool2D(2)(wg.ones((1, 8, 8, 3))).shape
    (1, 4, 4, 3)
    """

    _spatial_dims = 2
    _is_max = True


class AvgPool1D(PoolingLayer):
    """A layer that applies `avg_pool1d` to `(batch, length, channels)`. It takes the same arguments as `MaxPool2D`."""

    _spatial_dims = 1
    _is_max = False


class AvgPool2D(PoolingLayer):
    """A layer that applies `avg_pool2d` to `(batch, height, width, channels)`. Its arguments are as for `MaxPool2D`."""

    _spatial_dims = 2
    _is_max = False
