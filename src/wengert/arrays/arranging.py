"""Functions that repeat, shift, pad or mask the elements of a tensor. None of them returns a view."""

from __future__ import annotations

from itertools import cycle, islice

import numpy as np

from wengert.arrays.elementwise import where
from wengert.arrays.indexing import as_index_array, take
from wengert.arrays.shaping import broadcast_to, concat, slice_along
from wengert.core.shapes import Ints, as_axis, as_int, as_ints, as_shape, broadcasts_to, index_or_size
from wengert.core.sizes.numbers import derive, provably_equal
from wengert.core.sizes.substitution import symbols_of
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import broadcast
from wengert.ops.gathering import check_bounds
from wengert.ops.indexing import repeated_positions, size_from_data
from wengert.ops.ordering import Iota, iota
from wengert.ops.shaping import reshape
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import place
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.arguments import as_choice
from wengert.utils.habit_hooks import explains_arguments

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@explains_arguments
def repeat(x: ArrayLike, repeats: ArrayLike, /, axis: int | None = None) -> Tensor:
    """Repeat each slice of `x` along an axis. This is `repeat_interleave` in PyTorch; see also `tile`.

    Args:
        x: The tensor whose slices are repeated.
        repeats: One count for all slices, or a vector with a count for each slice. The counts decide the shape of the
            result, so `vmap` cannot batch them.
        axis: The axis to repeat along. By default `x` is flattened first.

    >>> wg.repeat(wg.tensor([1, 2, 3]), [2, 0, 1])
    Tensor([1, 1, 3], dtype=int64)
    """
    x = as_tensor(x, "repeat")
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = as_axis(axis, x.ndim, "repeat")
    length = x.shape[axis]
    counts = as_index_array(repeats, "repeat", "repeats")
    requirement = "repeat: repeats must be one count or {1} counts, none of them negative, not {0}"
    is_single = counts.ndim < 2 and provably_equal(counts.size, 1)
    if not (is_single or counts.shape in ((length,), (1,))):
        raise ValueError(requirement.format(f"an array of shape {counts.shape}", length))
    counts = check_bounds(counts, 0, None, ValueError, requirement, length)
    remedy = "pass a static count, or use wg.where"
    if not is_single:
        return take(x, wrap(repeated_positions(broadcast(counts, (length,)), "repeat", remedy)), axis)
    # A single count needs no gather: broadcast along a new axis, and merge that axis into `axis`.
    count = repeats if isinstance(repeats, int) else size_from_data(reshape(counts, ()), "repeat", remedy)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    repeated = broadcast_to(x.reshape(*before, length, 1, *after), (*before, length, count, *after))
    return repeated.reshape(*before, length * count, *after).clone()


@explains_arguments
def tile(x: ArrayLike, repetitions: Ints, /) -> Tensor:
    """Repeat the whole of `x` along each axis.

    Args:
        x: The tensor to repeat.
        repetitions: The number of copies along each axis. If `repetitions` and `x.shape` differ in length, the shorter
            is padded with leading ones.

    >>> wg.tile(wg.tensor([1, 2]), (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    x = as_tensor(x, "tile")
    counts = as_shape(repetitions, "tile")
    ndim = max(x.ndim, len(counts))
    counts = (1,) * (ndim - len(counts)) + counts
    sizes = (1,) * (ndim - x.ndim) + x.shape
    # Put a new axis before each axis, broadcast along the new axes, and merge each pair of axes.
    pairs = list(zip(counts, sizes, strict=True))
    interleaved = x.reshape([n for size in sizes for n in (1, size)])
    repeated = broadcast_to(interleaved, [n for pair in pairs for n in pair])
    return repeated.reshape([count * size for count, size in pairs]).clone()


@explains_arguments
def roll(x: ArrayLike, /, shift: Ints, axis: Axes = None) -> Tensor:
    """Shift the elements of `x` along an axis. Elements that move past the end come back at the start.

    Args:
        x: The tensor to shift.
        shift: How far to shift toward higher indices: one integer, or one for each axis in `axis`.
        axis: The axis or axes to shift along. By default `x` is flattened, shifted and reshaped back.

    >>> wg.roll(wg.arange(4), 1)
    Tensor([3, 0, 1, 2], dtype=int64)
    """
    x = as_tensor(x, "roll")
    shifts = as_ints(shift, "roll", "shift")
    if axis is None:
        return roll(x.reshape(-1), sum(shifts), 0).reshape(x.shape).clone()
    axes = [as_axis(dim, x.ndim, "roll") for dim in as_ints(axis, "roll", "axis")]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: shift {shift} must be one number, or one for each of the axes {axis}")
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for distance, dim in zip(islice(cycle(shifts), count), cycle(axes)):
        start = -distance % max(x.shape[dim], 1)
        x = concat([slice_along(x, dim, start, None), slice_along(x, dim, None, start)], dim)
    return x.clone()


def _as_pad_widths(pad_width: object) -> np.ndarray:
    """Return `pad_width` as a NumPy array of Python integers, which under `jit` may be symbolic sizes."""
    if isinstance(pad_width, int) and not isinstance(pad_width, bool):
        width = np.empty((), object)
        width[()] = as_int(pad_width, "pad", "pad_width")
        return width
    if isinstance(pad_width, list | tuple) and symbols_of(pad_width):
        return np.stack(list(map(_as_pad_widths, pad_width)))
    widths = as_tensor(pad_width, "pad")
    if widths.dtype.kind not in "iu" and widths.size:
        raise TypeError(f"pad: pad_width must be integers, not {pad_width!r}")
    sizes = np.empty(widths.size, object)
    for position, element in enumerate(widths.reshape(-1)):
        sizes[position] = index_or_size(element)
    return sizes.reshape(widths.shape)


def _source_positions(outside: Value, size: int, mode: str) -> Value:
    """Map border positions, which lie `outside` `range(size)`, to the positions that `pad` copies them from."""
    if mode == "edge":
        return ew.minimum(ew.maximum(outside, 0), size - 1)
    if mode == "wrap":
        return ew.remainder(outside, size)
    # One period of a mirrored border runs up the axis and down again.
    period = 2 * size if mode == "symmetric" else derive(max, 2 * size - 2, 1, low=1)
    phase = ew.remainder(outside, period)
    return ew.minimum(phase, ew.subtract(period - (mode == "symmetric"), phase))


@explains_arguments
def pad(x: ArrayLike, /, pad_width: ArrayLike, mode: str = "constant", *, constant_values: ArrayLike = 0) -> Tensor:
    """Add a border around `x`, as `numpy.pad` does.

    Args:
        x: The tensor to pad.
        pad_width: One width for every side, one pair `(before, after)` for every axis, or a pair for each axis. Unlike
            in PyTorch, the pairs start at the first axis, and a width must not be negative.
        mode: How to fill the border. "constant" uses `constant_values`, "edge" repeats the edge element, "reflect"
            mirrors without the edge element, "symmetric" mirrors with it, and "wrap" continues from the other end.
        constant_values: The value of a constant border, in any of the three forms of `pad_width`.

    >>> wg.pad(wg.tensor([1, 2, 3]), (1, 2))
    Tensor([0, 1, 2, 3, 0, 0], dtype=int64)
    >>> wg.pad(wg.tensor([1, 2, 3]), 2, mode="reflect")
    Tensor([3, 2, 1, 2, 3, 2, 1], dtype=int64)
    """
    x = as_tensor(x, "pad")
    widths = _as_pad_widths(pad_width)
    fills = wrap(place(to_value(constant_values, "pad", x.dtype), x.device))
    as_choice(mode, _PAD_MODES, "pad", "mode")
    if (widths < 0).any() or not all(broadcasts_to(shape, (x.ndim, 2)) for shape in (widths.shape, fills.shape)):
        raise ValueError(
            f"pad: for shape {x.shape}, pad_width and constant_values must each be one number, a pair, "
            f"or {x.ndim} pairs, and the widths must not be negative"
        )
    fills = broadcast_to(fills, (x.ndim, 2))
    for axis, axis_widths in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        if provably_equal(tuple(axis_widths), (0, 0)):
            continue
        if mode == "constant":
            before, after = (
                broadcast_to(fills[axis, side], (*x.shape[:axis], width, *x.shape[axis + 1 :]))
                for side, width in enumerate(axis_widths)
            )
            x = concat([before, x, after], axis)
        elif size := x.shape[axis]:
            front, back = (
                take(x, wrap(_source_positions(ew.add(iota((width,)), start), size, mode)), axis)
                for width, start in zip(axis_widths, (-axis_widths[0], size), strict=True)
            )
            x = concat([front, x, back], axis)
        elif any(axis_widths):
            raise ValueError(f'pad: axis {axis} of shape {x.shape} is empty, so only mode "constant" can extend it')
    return x.clone()


def _triangle(x: ArrayLike, k: int, caller: str, side: int) -> Tensor:
    """Keep diagonal `k` and the elements above it (`side` is 1) or below it (`side` is -1), and zero the others."""
    x = as_tensor(x, caller)
    if x.ndim < 2:
        raise ValueError(f"{caller}: shape {x.shape} needs at least two axes")
    rows, columns = (wrap(Iota((size,))(to_value(x, caller))) for size in x.shape[-2:])
    is_kept = side * columns >= side * (rows[:, None] + as_int(k, caller, "k"))
    return where(is_kept, x, False)  # False is the zero that promotes to every dtype


@explains_arguments
def tril(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Return the lower triangle of each matrix in `x`, with zeros above it.

    Args:
        x: Matrices of shape `(..., m, n)`.
        k: The last diagonal to keep. 0 is the main diagonal, and positive numbers are above it.

    >>> wg.tril(wg.tensor([[1, 2], [3, 4]])).tolist()
    [[1, 0], [3, 4]]
    """
    return _triangle(x, k, "tril", -1)


@explains_arguments
def triu(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Return the upper triangle of each matrix in `x`, with zeros below it.

    Args:
        x: Matrices of shape `(..., m, n)`.
        k: The first diagonal to keep. 0 is the main diagonal, and positive numbers are above it.

    >>> wg.triu(wg.tensor([[1, 2], [3, 4]]), k=1).tolist()
    [[0, 2], [0, 0]]
    """
    return _triangle(x, k, "triu", 1)


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Return the coordinates of every point of a grid, as one tensor for each input vector.

    Args:
        *arrays: The coordinates along each dimension of the grid.
        indexing: For vectors of lengths `m, n, ...`, "xy" gives results of shape `(n, m, ...)` and "ij" gives
            `(m, n, ...)`. The default is NumPy's. PyTorch's default is "ij".

    >>> xs, ys = wg.meshgrid(wg.tensor([1, 2, 3]), wg.tensor([4, 5]))
    >>> xs.tolist(), ys.tolist()
    ([[1, 2, 3], [1, 2, 3]], [[4, 4, 4], [5, 5, 5]])
    """
    as_choice(indexing, ("xy", "ij"), "meshgrid", "indexing")
    vectors = [as_tensor(x, "meshgrid").reshape(-1) for x in arrays]
    axes = list(range(len(vectors)))  # the axis of the grid along which each vector runs
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        broadcast_to(vector.reshape(vector.size, *[1] * (len(shape) - 1 - axis)), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    )
