"""The primitives under convolution and pooling, and the parsing of their stride, padding and dilation.

Both slide a window over the spatial axes of an array of shape `(batch, *spatial sizes, channels)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from wengert.core.dtypes import DType
from wengert.core.shapes import Ints, Shape, as_int, as_ints
from wengert.core.sizes.numbers import derive, pin, provably_at_most, provably_equal
from wengert.core.values import Value
from wengert.ops.convolution import IMAGE, Convolve, Geometry, WindowDimension, sliding_windows
from wengert.ops.linear import broadcast_scalar
from wengert.ops.shaping import moveaxis, reshape
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor, wrap

# "valid", "same", one width for both ends of every axis, or for each axis one width or a `(before, after)` pair.
Padding = str | int | Sequence[int | Sequence[int]]
PaddingWidths = tuple[tuple[int, ...], ...]  # a `(before, after)` pair for each spatial axis
WindowLayout = Geometry  # for each spatial axis: its size, and the window's size, stride, dilation and padding


class WindowError(ValueError):
    """The window does not fit into the padded input. A layer catches this, and reports `reason` in its own error."""

    def __init__(self, caller: str, reason: str = "") -> None:
        super().__init__(caller, reason)
        self.reason = reason

    def __str__(self) -> str:
        return ": ".join(self.args)


def input_axis_names(spatial_dims: int) -> tuple[str, ...]:
    """Return the names of the input's axes, for error messages."""
    return ("batch", "length", "channels") if spatial_dims == 1 else ("batch", "height", "width", "channels")


def as_per_axis(option: Ints, count: int, caller: str, argument: str, minimum: int = 1) -> Shape:
    """Return an option such as `stride=2` or `stride=(2, 1)` as a tuple of `count` integers."""
    numbers = as_ints(option, caller, argument)
    if len(numbers) not in (1, count) or min(numbers) < minimum:
        raise ValueError(f"{caller}: {argument} must be one integer or {count}, each at least {minimum}, not {option}")
    return numbers if len(numbers) == count else numbers * count


def as_padding(padding: Padding, spatial_dims: int, caller: str) -> PaddingWidths | str:
    """Return `padding` as widths. Only "same" stays a string, since its widths depend on the size of the input."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'{caller}: padding must be "valid", "same" or widths, not {padding!r}')
        return padding if padding == "same" else ((0, 0),) * spatial_dims
    entries = padding if isinstance(padding, list | tuple) else [as_int(padding, caller, "padding")] * spatial_dims
    if len(entries) != spatial_dims:
        raise ValueError(
            f"{caller}: padding needs a width or a pair of widths for each of {spatial_dims} axes, not {padding}"
        )
    return tuple(as_per_axis(entry, 2, caller, "padding", minimum=0) for entry in entries)


class WindowOptions(NamedTuple):
    """How a window slides, whatever the size of the input. Each field has an entry for each spatial axis."""

    stride: Shape
    padding: PaddingWidths | str
    dilation: Shape

    @classmethod
    def parse(cls, spatial_dims: int, stride: Ints, padding: Padding, dilation: Ints, caller: str) -> WindowOptions:
        """Check the user's options."""
        strides = as_per_axis(stride, spatial_dims, caller, "stride")
        dilations = as_per_axis(dilation, spatial_dims, caller, "dilation")
        return cls(strides, as_padding(padding, spatial_dims, caller), dilations)

    def layout(self, sizes: Shape, window: Shape, caller: str) -> WindowLayout:
        """Return how a window of shape `window` moves over spatial axes of these `sizes`. Raise if it does not fit."""
        window = tuple(map(pin, window))  # The backward pass has code for each position in the window.
        axes = []
        for n, size in enumerate(sizes):
            unpadded = WindowDimension(size, window[n], self.stride[n], self.dilation[n], 0, 0)
            before, after = _same_padding(unpadded) if isinstance(self.padding, str) else self.padding[n]
            axes.append(unpadded._replace(before=before, after=after))
        if any(axis.size < 1 or axis.window < 1 or axis.padded_size < axis.span for axis in axes):
            spans = tuple(axis.span for axis in axes)
            raise WindowError(caller, f"a window that spans {spans} does not fit sizes {sizes} with their padding")
        return tuple(axes)


def _same_padding(axis: WindowDimension) -> tuple[int, int]:
    """Return the padding that gives `ceil(size / stride)` outputs. If the total is odd, the end gets the extra one."""
    if provably_equal(axis.span, 1):
        return 0, 0
    total = axis.span - 1 - (axis.size - 1) % axis.stride
    if not provably_at_most(axis.stride, axis.span):  # The last window may then end before the input does.
        total = derive(max, total, 0, low=0)
    return total // 2, total - total // 2


def extract_windows(x: Tensor, layout: WindowLayout, fill: float = 0) -> Tensor:
    """Pad `x` with `fill`, and return all its windows, in the shape `(batch, *output sizes, *window, channels)`."""
    return wrap(sliding_windows(to_value(x, "pool"), layout, fill))


def padding_mask(layout: WindowLayout, dtype: DType, fill: float = 0) -> Tensor:
    """Return a constant that broadcasts with `extract_windows`, and is 1 inside the input and `fill` in the padding."""
    ones = broadcast_scalar((*[axis.size for axis in layout], 1), 1, dtype)
    return wrap(sliding_windows(ones, layout, fill))


def convolve(x: Tensor, weight: Tensor, layout: WindowLayout, groups: int, is_transposed: bool) -> Tensor:
    """Convolve `x` with `weight`. The caller has checked the shapes and promoted the dtypes.

    If `is_transposed`, then `layout` has the sizes of the result.
    """
    grouped_x = _groups_first(x, groups)
    grouped_weight = _groups_first(weight, groups)
    if is_transposed:
        grouped_y = Convolve(layout, result_role=IMAGE)(grouped_weight, grouped_x)
    else:
        grouped_y = Convolve(layout)(grouped_x, grouped_weight)
    groups_last = moveaxis(grouped_y, 0, x.ndim - 1)
    return wrap(reshape(groups_last, (*groups_last.shape[:-2], groups * groups_last.shape[-1])))


def _groups_first(x: Tensor, groups: int) -> Value:
    """Rearrange `(..., channels)` as `(groups, ..., channels / groups)`."""
    value = reshape(to_value(x, "conv"), (*x.shape[:-1], groups, x.shape[-1] // groups))
    return moveaxis(value, x.ndim - 1, 0)
