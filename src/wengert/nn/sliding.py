"""The stride, padding and dilation that users give to convolution and pooling, as a geometry."""

from collections.abc import Sequence

from wengert.core.shapes import Ints, Shape, as_int, as_ints
from wengert.ops.convolution import Geometry, Sliding

# "valid", "same", one width for all ends, or for each axis one width or a pair of them.
Padding = str | int | Sequence[int | Sequence[int]]
Widths = tuple[tuple[int, ...], ...]


def axis_names(count: int) -> tuple[str, ...]:
    return ("batch", *(("length",) if count == 1 else ("height", "width")), "channels")


def for_each_axis(given: Ints, count: int, caller: str, argument: str, least: int = 1) -> Shape:
    numbers = as_ints(given, caller, argument)
    if len(numbers) not in (1, count) or min(numbers) < least:
        raise ValueError(f"{caller}: {argument} must be one integer or {count}, each at least {least}, not {given}")
    return numbers * (count // len(numbers))


def as_padding(padding: Padding, count: int, caller: str) -> Widths | str:
    """Either "same", or a pair of widths for each axis."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'{caller}: padding must be "valid", "same" or widths, not {padding!r}')
        return padding if padding == "same" else ((0, 0),) * count
    entries = padding if isinstance(padding, list | tuple) else [as_int(padding, caller, "padding")] * count
    if len(entries) != count:
        raise ValueError(f"{caller}: padding needs a width or a pair of widths for each of {count} axes, not {padding}")
    return tuple(for_each_axis(entry, 2, caller, "padding", least=0) for entry in entries)


def geometry(sizes: Shape, window: Shape, stride: Ints, padding: Padding, dilation: Ints, caller: str) -> Geometry:
    """With "same" there are `ceil(size / stride)` places, and odd padding has its greater half at the end."""
    count = len(sizes)
    strides, dilations = (
        for_each_axis(stride, count, caller, "stride"),
        for_each_axis(dilation, count, caller, "dilation"),
    )
    widths, found = as_padding(padding, count, caller), []
    for n, size in enumerate(sizes):
        axis = Sliding(size, window[n], strides[n], dilations[n], 0, 0)
        total = max((-(-size // axis.stride) - 1) * axis.stride + axis.span - size, 0)
        before, after = (total // 2, total - total // 2) if isinstance(widths, str) else widths[n]
        found.append(axis._replace(before=before, after=after))
    if any(axis.padded < axis.span or min(axis.size, axis.window) < 1 for axis in found):
        raise WindowError(
            caller, f"a window that spans {tuple(x.span for x in found)} does not fit sizes {sizes} with their padding"
        )
    return tuple(found)


class WindowError(ValueError):
    """A layer makes its own error of the complaint."""

    def __init__(self, caller: str, complaint: str = "") -> None:
        super().__init__(caller, complaint)
        self.complaint = complaint

    def __str__(self) -> str:
        return ": ".join(self.args)
