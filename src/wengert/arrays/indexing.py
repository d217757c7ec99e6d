"""Functions that gather, scatter or slice at indices that may themselves be tensors.

The indices may be traced, so new index values do not make `jit` compile again. An index that is out of range raises
`IndexError`, also under `jit`, whereas JAX clamps or drops it.
"""

from __future__ import annotations

from collections.abc import Sequence

from wengert.core.dtypes import int64
from wengert.core.shapes import Ints, Shape, as_axis, as_int, as_shape, broadcast_shapes, broadcasts_to
from wengert.core.sizes.numbers import provably_equal
from wengert.core.sizes.ranges import Positions, positions
from wengert.core.values import Tracer, Value
from wengert.ops import elementwise as ew, gathering
from wengert.ops.broadcasting import broadcast
from wengert.ops.dynamic_slicing import ShiftedWindow
from wengert.ops.extrema import Max
from wengert.ops.gathering import check_bounds, gather
from wengert.ops.indexing import Selection, size_from_data
from wengert.ops.linear import broadcast_scalar
from wengert.ops.ordering import iota
from wengert.ops.pointwise import cast, where
from wengert.ops.reductions import cast_to_accumulator, extremum
from wengert.tensors.operands import ArrayLike, promote_to_values, to_value
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.habit_hooks import explains_arguments


def as_index_array(x: object, caller: str, argument: str) -> Value:
    """Return `x` as a value with an integer dtype, or raise `TypeError`. An empty `x` may have any dtype."""
    value = to_value(x, caller)
    if value.dtype.kind not in "iu" and value.size:
        raise TypeError(f"{caller}: {argument} must be integers, not {value.dtype}; convert with astype")
    return value if value.dtype.kind in "iu" and not provably_equal(value.size, 0) else cast(value, int64)


def _check_in_range(indices: Value, shape: tuple[int, ...], axis: int, caller: str, lowest: int | None = None) -> Value:
    """Return `indices` as int64, or raise `IndexError` if one is out of range. `lowest=0` rejects negative indices."""
    message = f"{caller}: index {{}} is out of range for axis {axis} of shape {{}}"
    first = -shape[axis] if lowest is None else lowest
    return check_bounds(indices, first, shape[axis] - 1, IndexError, message, shape)


@explains_arguments
def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Tensor:
    """Gather the slices of `x` at `indices` along an axis. `take(x, i, axis=1)` is `x[:, i]`, but never a view.

    Args:
        x: The tensor to read from.
        indices: Integers of any shape. A negative index counts from the end. One that is out of range raises
            `IndexError`, also under `jit`.
        axis: The axis to index. By default `x` is flattened first.

    Returns:
        A tensor of shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`.

    >>> wg.take(wg.tensor([[1, 2, 3], [4, 5, 6]]), [2, 0], axis=1).tolist()
    [[3, 1], [6, 4]]
    """
    x = as_tensor(x, "take")
    if axis is None:
        x, axis = x.reshape(-1), 0
    else:
        axis = as_axis(axis, x.ndim, "take")
    index = [*[slice(None)] * axis, as_index_array(indices, "take", "indices")]
    return wrap(Selection(x.shape, index).get(to_value(x, "take")))


def _open_grids(shape: Shape) -> list[Value]:
    """Return an `arange` for each axis, shaped to broadcast against the others, as `np.ix_` does."""
    return [iota((size, *[1] * (len(shape) - 1 - axis))) for axis, size in enumerate(shape)]


def _index_along_axis(x: Value, indices: Value, axis: int, caller: str) -> list[Value]:
    """Return an advanced index into `x` that has `indices` for `axis`, and an `arange` for every other axis."""
    if indices.ndim != x.ndim:
        raise ValueError(f"{caller}: indices of shape {indices.shape} must have as many axes as the tensor, {x.shape}")
    broadcast_shapes(caller, *[(*shape[:axis], 1, *shape[axis + 1 :]) for shape in (x.shape, indices.shape)])
    grids = _open_grids(x.shape)
    grids[axis] = _check_in_range(indices, x.shape, axis, caller)
    return grids


@explains_arguments
def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int = -1) -> Tensor:
    """Gather elements of `x` along an axis, with separate indices for each position on the other axes.

    For a matrix and `axis=1`, `result[i, j]` is `x[i, indices[i, j]]`. This is `gather` in PyTorch, except that the
    other axes broadcast. The gradients of an element that is taken several times add up.

    Args:
        x: The tensor to read from.
        indices: Integers with as many axes as `x`, such as the result of `argsort`. A negative index counts from the
            end. One that is out of range raises `IndexError`, also under `jit`.
        axis: The axis to index.

    Returns:
        A new tensor with the size of `indices` along `axis`, and the broadcast size along every other axis.

    >>> scores = wg.tensor([[10, 20, 30], [40, 50, 60]])
    >>> wg.take_along_axis(scores, [[2], [0]], axis=1).tolist()
    [[30], [40]]
    """
    caller = "take_along_axis"
    value = to_value(x, caller)
    index_values = as_index_array(indices, caller, "indices")
    axis = as_axis(axis, value.ndim, caller)
    return wrap(gather(value, _index_along_axis(value, index_values, axis, caller)))


def scatter_add(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, /, axis: int = 0) -> Tensor:
    """Return a copy of `x` with `updates` added at `indices` along an axis. Updates at a repeated index add up.

    Args:
        x: The tensor to add to. It is not modified.
        indices: A scalar or a vector selects whole slices, as in `take` and PyTorch's `index_add`. With more axes,
            `indices` selects single elements, as in `take_along_axis` and PyTorch's `scatter_add`.
        updates: The numbers to add. They broadcast to the shape of the selected elements.
        axis: The axis to index.

    >>> wg.scatter_add(wg.zeros(3), [2, 0, 2], [1.0, 2.0, 3.0])
    Tensor([2., 0., 4.], dtype=float32)
    """
    caller = "scatter_add"
    value, update_values = promote_to_values(caller, (x, updates))
    index_values = as_index_array(indices, caller, "indices")
    axis = as_axis(axis, value.ndim, caller)
    if index_values.ndim > 1:
        index = _index_along_axis(value, index_values, axis, caller)
        shape = broadcast_shapes(caller, *[i.shape for i in index])
    else:
        # The axes before `axis` are indexed by aranges, shaped so that they broadcast against the indices.
        grid_shape = (*value.shape[:axis], *[1] * index_values.ndim)
        leading_index = _open_grids(grid_shape)[:axis]
        index = [*leading_index, _check_in_range(index_values, value.shape, axis, caller)]
        shape = (*value.shape[:axis], *index_values.shape, *value.shape[axis + 1 :])
    if not broadcasts_to(update_values.shape, shape):
        raise ValueError(
            f"scatter_add: updates of shape {update_values.shape} do not broadcast to shape {shape}, "
            "which is the shape that the indices select"
        )
    return wrap(gathering.scatter_add(value, broadcast(update_values, shape), index))


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, /, num_segments: int | None = None) -> Tensor:
    """Sum the rows of `data` by segment: row `i` of the result is the sum of the rows whose id is `i`.

    Args:
        data: The numbers to sum. Bools and integers are summed in 64 bits.
        segment_ids: Integers whose shape matches the leading axes of `data`. They need not be sorted. An id that is
            negative or too large raises `IndexError`, whereas JAX drops its row.
        num_segments: The number of rows of the result, by default the largest id plus 1. With the default, the size
            of the result depends on the data, so `vmap` cannot batch the ids.

    Returns:
        A tensor of shape `(num_segments, *data.shape[segment_ids.ndim:])`. A segment without rows sums to 0.

    >>> wg.segment_sum(wg.tensor([1.0, 2.0, 3.0]), [0, 2, 0])
    Tensor([4., 0., 2.], dtype=float32)
    """
    caller = "segment_sum"
    value = to_value(data, caller)
    ids = as_index_array(segment_ids, caller, "segment_ids")
    if ids.shape != value.shape[: ids.ndim]:
        raise ValueError(f"segment_sum: segment_ids of shape {ids.shape} must match the first axes of {value.shape}")
    if num_segments is None:
        largest = size_from_data(extremum(ids, Max, None, False), caller, "pass num_segments") if ids.size else -1
        num_segments = largest + 1
    (row_count,) = as_shape(as_int(num_segments, caller, "num_segments"), caller)
    shape = (row_count, *value.shape[ids.ndim :])
    value = cast_to_accumulator(value, None)
    ids = _check_in_range(ids, shape, 0, caller, lowest=0)
    return wrap(gathering.scatter_add(broadcast_scalar(shape, 0, value.dtype), value, [ids]))


def _checked_window(shape: Shape, starts: Sequence[ArrayLike], sizes: Shape, caller: str) -> ShiftedWindow:
    """Return the window of `sizes` that begins at `starts`, or raise if it does not fit in `shape`."""
    is_sequence = isinstance(starts, list | tuple) or getattr(starts, "ndim", 0) == 1
    if not is_sequence or not len(starts) == len(sizes) == len(shape):
        raise ValueError(
            f"{caller}: a tensor of shape {shape} needs a start and a size for each axis; the sizes are {sizes}"
        )
    window: list[Positions] = []
    offsets: dict[int, Value] = {}
    for axis, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=True)):
        first = as_index_array(start, caller, "start_indices")
        if first.shape or size > length:
            raise ValueError(
                f"{caller}: along axis {axis} of shape {shape}, the start must be one integer and the size at most "
                f"{length}, but the start has shape {first.shape} and the size is {size}"
            )
        message = f"{caller}: {{1}} elements from {{0}} on are out of range for axis {axis} of shape {{2}}"
        first = check_bounds(first, -length, length, IndexError, message, size, shape)
        first = where(first < 0, ew.add(first, length), first)
        first = check_bounds(first, 0, length - size, IndexError, message, size, shape)
        if isinstance(first, Tracer):
            offsets[axis] = first
        window.append(positions(0 if isinstance(first, Tracer) else int(first), size))
    return ShiftedWindow(tuple(window), tuple(offsets), tuple(offsets.values()))


def dynamic_slice(x: ArrayLike, /, start_indices: Sequence[ArrayLike], slice_sizes: Ints) -> Tensor:
    """Return a copy of a window of `x` whose position may be traced, as in the body of a `scan` or under `vmap`.

    Args:
        x: The tensor to read from.
        start_indices: The index at which the window starts on each axis. A negative index counts from the end. A
            window that does not fit raises `IndexError`, whereas JAX moves it until it fits.
        slice_sizes: The size of the window on each axis, which is the shape of the result.

    >>> wg.dynamic_slice(wg.arange(5), [wg.tensor(1)], [3])
    Tensor([1, 2, 3], dtype=int64)
    """
    value = to_value(x, "dynamic_slice")
    window = _checked_window(value.shape, start_indices, as_shape(slice_sizes, "dynamic_slice"), "dynamic_slice")
    return wrap(ew.positive(window.read(value)))


def dynamic_update_slice(x: ArrayLike, update: ArrayLike, /, start_indices: Sequence[ArrayLike]) -> Tensor:
    """Return a copy of `x` in which a window is replaced by `update`. The position of the window may be traced.

    Args:
        x: The tensor to copy. It is not modified.
        update: The new contents of the window, with as many axes as `x`.
        start_indices: The index at which the window starts on each axis, as in `dynamic_slice`.

    >>> wg.dynamic_update_slice(wg.arange(5), [8, 9], [wg.tensor(1)])
    Tensor([0, 8, 9, 3, 4], dtype=int64)
    """
    value, update_value = promote_to_values("dynamic_update_slice", (x, update))
    window = _checked_window(value.shape, start_indices, update_value.shape, "dynamic_update_slice")
    return wrap(ew.positive(window.write(value, update_value)))
