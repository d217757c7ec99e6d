"""The maximum or the mean of each window. The stride is by default the window's size, and padding never counts."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from wengert.arrays.elementwise import isnan, where
from wengert.arrays.precision import rounded_once
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Ints
from wengert.nn.conventions import at_most, positionals
from wengert.nn.layer import Layer
from wengert.nn.module import MisfitError
from wengert.nn.sliding import Padding, WindowError, as_padding, axis_names, for_each_axis, geometry
from wengert.ops.convolution import Geometry, windows
from wengert.ops.elementwise import reassign
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.compiled import Compiled


def _apply(axes: Geometry, is_max: bool, x: Tensor) -> Tensor:
    count = len(axes)
    if all(axis.stride == axis.window and axis.padded == axis.size for axis in axes):
        # These windows are a reshape, whose transpose is one too.
        tiled = x[(slice(None), *[slice(axis.places * axis.window) for axis in axes])]
        parts = tiled.reshape(len(x), *[n for axis in axes for n in (axis.places, axis.window)], x.shape[-1])
        within = tuple(range(2, 2 * count + 1, 2))
        return parts.max(within) if is_max else parts.mean(within)
    within, ones = tuple(range(-1 - count, -1)), np.ones((*x.shape[1:-1], 1), x.dtype)
    if not is_max:
        scale = 0.5 ** math.prod(axis.window for axis in axes).bit_length()  # exact, and keeps the sum from overflowing
        parts = wrap(windows(to_value(x, "pool"), axes))
        return (parts * scale).sum(within) / (wrap(windows(ones, axes)).sum(within) * scale)
    parts = wrap(windows(to_value(x, "pool"), axes, -math.inf))
    greatest = parts.detach().max(within, keepdims=True)
    # Padding would tie with elements of -inf and share their gradient. Times NaN it equals nothing, and the maximum
    # takes its derivative from the mean of the real winners.
    wins = (parts * wrap(windows(ones, axes, math.nan)) == greatest) | isnan(parts)
    mean = where(wins, parts, 0).sum(within) / wins.astype(x.dtype).sum(within)
    return wrap(reassign(to_value(mean, "pool"), to_value(greatest.squeeze(within), "pool")))


_compiled = Compiled(_apply, (0, 1), ours="pool")


@rounded_once
def _pool(x: ArrayLike, count: int, is_max: bool, size: Ints, stride: Ints | None, padding: Padding) -> Tensor:
    caller = f"{'max' if is_max else 'avg'}_pool{count}d"
    x, window = as_inexact(x, caller), for_each_axis(size, count, caller, "kernel_size")
    if x.ndim != count + 2:
        raise ValueError(f"{caller}: the input must be ({', '.join(axis_names(count))}), not of shape {x.shape}")
    axes = geometry(x.shape[1:-1], window, window if stride is None else stride, padding, 1, caller)
    if any(max(axis.before, axis.after) >= axis.window for axis in axes):
        raise ValueError(f"{caller}: padding {padding} must be less than the window, {window}")
    return _compiled(axes, is_max, x)


def max_pool1d(x: ArrayLike, kernel_size: Ints, *, stride: Ints | None = None, padding: Padding = "valid") -> Tensor:
    """Like `max_pool2d`, for `(batch, length, channels)`."""
    return _pool(x, 1, True, kernel_size, stride, padding)


def max_pool2d(x: ArrayLike, kernel_size: Ints, *, stride: Ints | None = None, padding: Padding = "valid") -> Tensor:
    """The maximum of each window of `(batch, height, width, channels)`. `padding` is as for `conv2d`."""
    return _pool(x, 2, True, kernel_size, stride, padding)


def avg_pool1d(x: ArrayLike, kernel_size: Ints, *, stride: Ints | None = None, padding: Padding = "valid") -> Tensor:
    """Like `avg_pool2d`, for `(batch, length, channels)`."""
    return _pool(x, 1, False, kernel_size, stride, padding)


def avg_pool2d(x: ArrayLike, kernel_size: Ints, *, stride: Ints | None = None, padding: Padding = "valid") -> Tensor:
    """The mean of each window of `(batch, height, width, channels)`, over the elements that are not padding."""
    return _pool(x, 2, False, kernel_size, stride, padding)


class Pooling(Layer):
    _count: ClassVar[int]
    _is_max: ClassVar[bool]

    @positionals(at_most(1, "pass stride= and padding= by keyword"))
    def __init__(
        self,
        kernel_size: Ints = 2,
        *,
        stride: Ints | None = None,
        padding: Padding = "valid",
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.kernel_size = for_each_axis(kernel_size, self._count, self._caller, "kernel_size")
        self.stride = for_each_axis(kernel_size if stride is None else stride, self._count, self._caller, "stride")
        self.padding = as_padding(padding, self._count, self._caller)

    def _settings(self) -> str:
        return str(self.kernel_size) + f", stride={self.stride}" * (self.stride != self.kernel_size)

    def forward(self, x: ArrayLike) -> Tensor:
        x = self._input(x, *axis_names(self._count))
        try:
            return _pool(x, self._count, self._is_max, self.kernel_size, self.stride, self.padding)
        except WindowError as error:
            raise MisfitError(self, f"got an input of shape {x.shape}, but {error.complaint}") from None


class MaxPool1D(Pooling):
    """`max_pool1d` as a layer."""

    _count, _is_max = 1, True


class MaxPool2D(Pooling):
    """`max_pool2d` as a layer."""

    _count, _is_max = 2, True


class AvgPool1D(Pooling):
    """`avg_pool1d` as a layer."""

    _count, _is_max = 1, False


class AvgPool2D(Pooling):
    """`avg_pool2d` as a layer."""

    _count, _is_max = 2, False
