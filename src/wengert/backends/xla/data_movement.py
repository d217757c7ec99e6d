"""Rules for the ops that only move elements: reshapes, slices, sliding windows, gather and scatter.

Each `render_` function writes one op as StableHLO. An `Hlo` is a tracer for a StableHLO value. Its `level` is the
object that writes the StableHLO text, so applying an ordinary op to an `Hlo` emits the code for that op.

A `Window` is a basic index into an array, with an int or a range for each axis. `Slice` reads a window, `Update`
overwrites a window, and `Assemble` adds several parts into their windows of an array of zeros. The op `Windows` is
unrelated: it lists the sliding windows of a convolution. A gather or a scatter indexes the first `op.count` axes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import cast

import numpy as np

from wengert.backends.xla.reductions import combiner_region
from wengert.backends.xla.writer import Hlo, format_list, int_attribute, ints_attribute
from wengert.core.dtypes import bool_, int64
from wengert.core.shapes import Shape, broadcast_shapes, row_major_strides
from wengert.core.values import Value, type_of
from wengert.ops.broadcasting import Broadcast, broadcast
from wengert.ops.convolution import Windows
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate, ShiftedWindowOp
from wengert.ops.elementwise import add, equal
from wengert.ops.extrema import Max
from wengert.ops.gathering import Gather, Scatter, ScatterAdd
from wengert.ops.linear import broadcast_scalar
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import where
from wengert.ops.shaping import Reshape, Transpose, reshape
from wengert.ops.slicing import (
    Assemble,
    Slice,
    Update,
    Window,
    as_ranges,
    concat,
    concatenation_axis,
    full_window,
    shift_part,
    stack,
    window_along,
    window_shape,
)

_SMALL_PART_RATIO = 16  # A part of an `Assemble` is small if the result is more than this many times as large.


def render_reshape(op: Reshape, x: Hlo) -> Value:
    return x.emit("reshape", result_type=x.type_with_shape(op.shape))


def render_transpose(op: Transpose, x: Hlo) -> Value:
    return x.emit("transpose", result_type=op.infer(type_of(x)), permutation=ints_attribute(op.axes))


def render_broadcast(op: Broadcast, x: Hlo) -> Value:
    trailing_axes = ints_attribute(range(len(op.shape) - x.ndim, len(op.shape)))
    return x.emit("broadcast_in_dim", result_type=x.type_with_shape(op.shape), broadcast_dimensions=trailing_axes)


# Slices. StableHLO has no negative strides, so a descending range becomes an ascending range and a `reverse`.


def _to_ascending(window: Window) -> tuple[list[range], list[int]]:
    """Return ascending ranges over the elements of `window`, and the axes along which the window descends."""
    spans = cast("Sequence[range]", as_ranges(window))  # XLA compiles for static sizes.
    ranges = [span if len(span) > 1 else range(span.start, span.start + 1) for span in spans]
    descending_axes = [axis for axis, span in enumerate(ranges) if span.step < 0]
    return [span[::-1] if span.step < 0 else span for span in ranges], descending_axes


def _has_unit_steps(window: Window) -> bool:
    ranges, _ = _to_ascending(window)
    return all(span.step == 1 for span in ranges)


def _reverse(x: Hlo, axes: Sequence[int]) -> Hlo:
    return x.emit("reverse", dimensions=ints_attribute(axes)) if axes else x


def render_slice(op: Slice, x: Hlo) -> Value:
    ranges, descending_axes = _to_ascending(op.window)
    if tuple(ranges) != full_window(x.shape):
        x = x.emit(
            "slice",
            result_type=x.type_with_shape(map(len, ranges)),
            start_indices=ints_attribute(span.start for span in ranges),
            limit_indices=ints_attribute(span[-1] + 1 for span in ranges),
            strides=ints_attribute(span.step for span in ranges),
        )
    return reshape(_reverse(x, descending_axes), op.infer(type_of(x)).shape)


def _align_to_target(part: Hlo, window: Window) -> tuple[Hlo, list[range]]:
    """Return `part` with the axes and element order of the array that it goes into, and its ascending ranges there."""
    ranges, descending_axes = _to_ascending(window)
    with_all_axes = part.level.as_hlo(reshape(part, tuple(map(len, ranges))))
    return _reverse(with_all_axes, descending_axes), ranges


def _pad_to_shape(part: Hlo, window: Window, shape: Shape) -> Value:
    """Return an array of `shape` that has `part` in `window`, and zeros elsewhere."""
    part, ranges = _align_to_target(part, window)
    return part.emit(
        "pad",
        np.zeros((), part.dtype),
        result_type=part.type_with_shape(shape),
        edge_padding_low=ints_attribute(span.start for span in ranges),
        edge_padding_high=ints_attribute(size - 1 - span[-1] for span, size in zip(ranges, shape, strict=True)),
        interior_padding=ints_attribute(span.step - 1 for span in ranges),
    )


def render_update(op: Update, x: Hlo, part: Hlo) -> Value:
    if not part.size:
        return x
    if not _has_unit_steps(op.window):  # `dynamic_update_slice` takes no strides.
        all_true = x.level.as_hlo(broadcast_scalar(part.shape, True, bool_))
        return where(_pad_to_shape(all_true, op.window, x.shape), _pad_to_shape(part, op.window, x.shape), x)
    part, ranges = _align_to_target(part, op.window)
    return x.emit("dynamic_update_slice", part, *[np.array(span.start, int64) for span in ranges])


def _enclosing_block(op: ShiftedWindowOp, offsets: Sequence[Hlo]) -> tuple[list[Value], Shape, Window]:
    """Return the start and the shape of the smallest block around the op's window, and the window within that block."""
    ranges, _ = _to_ascending(op.window)
    starts: list[Value] = [np.array(span.start, int64) for span in ranges]
    for axis, offset in zip(op.axes, offsets, strict=True):
        starts[axis] = offset + starts[axis] if ranges[axis].start else offset
    window = tuple(shift_part(part, -span.start) for part, span in zip(op.window, ranges, strict=True))
    return starts, tuple(span[-1] - span.start + 1 for span in ranges), window


def _read_block(x: Hlo, starts: Sequence[Value], shape: Shape) -> Hlo:
    return x.emit("dynamic_slice", *starts, result_type=x.type_with_shape(shape), slice_sizes=ints_attribute(shape))


def render_dynamic_slice(op: DynamicSlice, x: Hlo, *offsets: Hlo) -> Value:
    if not x.size:  # No index into an empty array is valid, so a bounds check has already failed.
        return broadcast_scalar(window_shape(op.window), 0, x.dtype)
    starts, shape, window = _enclosing_block(op, offsets)
    return Slice(window)(_read_block(x, starts, shape))


def render_dynamic_update(op: DynamicUpdate, x: Hlo, part: Hlo, *offsets: Hlo) -> Value:
    if not part.size:
        return x
    starts, shape, window = _enclosing_block(op, offsets)
    if _has_unit_steps(window):
        return x.emit("dynamic_update_slice", _align_to_target(part, window)[0], *starts)
    return x.emit("dynamic_update_slice", Update(window)(_read_block(x, starts, shape), part), *starts)


def render_assemble(op: Assemble, *args: Hlo) -> Value:
    parts = [(window, x) for window, x in zip(op.windows, args, strict=True) if x.size]
    if parts and (axis := concatenation_axis(tuple(window for window, _ in parts), op.shape)) is not None:
        parts.sort(key=lambda part: as_ranges(part[0])[axis].start)
        first, *others = [_align_to_target(x, window)[0] for window, x in parts]
        return first.emit(
            "concatenate", *others, result_type=first.type_with_shape(op.shape), dimension=int_attribute(axis)
        )
    result: Value = args[0].level.as_hlo(broadcast_scalar(op.shape, 0, args[0].dtype))
    for n, (window, x) in enumerate(parts):
        if op.tiles:  # The windows do not overlap, so nothing has to be added.
            result = Update(window)(result, x)
        elif n == 0:
            result = _pad_to_shape(x, window, op.shape)
        elif _has_unit_steps(window) and _SMALL_PART_RATIO * x.size < result.size:
            # An update in place costs only the size of the part, whereas a padded sum costs the size of the result.
            result = Update(window)(result, add(Slice(window)(result), x))
        else:
            result = add(result, _pad_to_shape(x, window, op.shape))
    return result


def render_windows(op: Windows, x: Hlo) -> Value:
    """Stack slices one axis at a time, so that a window of 5 by 5 takes 10 slices instead of 25."""
    result: Value = x
    for axis, dimension in enumerate(op.geometry, x.ndim - 1 - len(op.geometry)):
        starts = [offset * dimension.dilation for offset in range(dimension.window)]
        ranges = [range(start, dimension.padded_size, dimension.stride)[: dimension.output_size] for start in starts]
        result = stack([Slice(window_along(result.shape, axis, span))(result) for span in ranges], result.ndim - 1)
    return result


# Gather and scatter. An index that is out of range has already failed a bounds check. The program continues after that,
# which is safe because StableHLO never accesses memory outside the array.


def _wrap_negative(indices: Sequence[Value], shape: Shape) -> list[Value]:
    return [where(index < 0, index + size, index) for index, size in zip(indices, shape, strict=False)]


def _start_indices(indices: Sequence[Value], ndim: int) -> list[Value]:
    """Return the `ndim` scalars at which a dynamic slice starts: the one-element `indices`, followed by zeros."""
    zero = np.zeros((), int64)
    return [*[reshape(index, ()) for index in indices], *[zero] * (ndim - len(indices))]


def _index_shape(indices: Sequence[Value]) -> Shape:
    return broadcast_shapes("index", *[index.shape for index in indices])


def render_gather(op: Gather, x: Hlo, *signed_indices: Hlo) -> Value:
    result_type = op.infer(*map(type_of, (x, *signed_indices)))
    indices = _wrap_negative(signed_indices, x.shape)
    index_shape = _index_shape(indices)
    if not x.size:
        return broadcast_scalar(result_type.shape, 0, result_type.dtype)
    slice_shape = (1,) * op.count + x.shape[op.count :]
    slice_sizes = ints_attribute(slice_shape)
    if math.prod(index_shape) == 1:
        return reshape(_read_block(x, _start_indices(indices, x.ndim), slice_shape), result_type.shape)
    index_ndim = len(index_shape)
    indexed_axes = format_list(range(op.count))
    dimension_numbers = (
        f"#stablehlo.gather<offset_dims = {format_list(range(index_ndim, len(result_type.shape)))}, "
        f"collapsed_slice_dims = {indexed_axes}, start_index_map = {indexed_axes}, index_vector_dim = {index_ndim}>"
    )
    index_vectors = stack([broadcast(index, index_shape) for index in indices], index_ndim)
    return x.emit(
        "gather", index_vectors, result_type=result_type, dimension_numbers=dimension_numbers, slice_sizes=slice_sizes
    )


def _emit_scatter(x: Hlo, updates: Value, indices: Sequence[Value], combine: str | None) -> Value:
    """Combine `updates` with `x[indices]`, for one-dimensional indices. A `combine` of None overwrites."""
    writer = x.level
    indexed_axes = format_list(range(len(indices)))
    dimension_numbers = (
        f"#stablehlo.scatter<update_window_dims = {format_list(range(1, updates.ndim))}, "
        f"inserted_window_dims = {indexed_axes}, scatter_dims_to_operand_dims = {indexed_axes}, index_vector_dim = 1>"
    )
    if combine:
        region = combiner_region(writer, combine, x.dtype)
    else:
        region = writer.region([x.type_with_shape(())] * 2, lambda old, new: [new])
    index_vectors = concat([reshape(index, (index.size, 1)) for index in indices], 1)
    operands = [x, index_vectors, updates]
    return writer.emit("scatter", operands, [type_of(x)], [region], scatter_dimension_numbers=dimension_numbers)[0]


def _last_write_to_same_index(x: Hlo, indices: Sequence[Value]) -> Value:
    """Return, for each write to `x`, the number of the last write that has the same index."""
    indexed_shape = x.shape[: len(indices)]
    write_numbers = Iota(indices[0].shape)(x)
    if write_numbers.size**2 > math.prod(indexed_shape):  # A table is then smaller than a comparison of all pairs.
        zeros = x.level.as_hlo(broadcast_scalar(indexed_shape, 0, int64))
        last_writes = _emit_scatter(zeros, write_numbers, indices, "maximum")
        return Gather(len(indices))(last_writes, *indices)
    strides = row_major_strides(indexed_shape)
    flat_index = reduce(add, [index * stride for index, stride in zip(indices, strides, strict=True)])
    is_same_index = equal(reshape(flat_index, (flat_index.size, 1)), flat_index)
    return Max((1,))(where(is_same_index, write_numbers, 0))


def render_scatter(op: Scatter, x: Hlo, updates: Hlo, *signed_indices: Hlo) -> Value:
    index_shape = _index_shape(signed_indices)
    slice_shape = x.shape[op.count :]
    write_count = math.prod(index_shape)
    if not write_count:
        return x
    indices = _wrap_negative(signed_indices, x.shape)
    indices = [reshape(broadcast(index, index_shape), (write_count,)) for index in indices]
    flat_updates = reshape(broadcast(updates, index_shape + slice_shape), (write_count, *slice_shape))
    if isinstance(op, ScatterAdd):
        return _emit_scatter(x, flat_updates, indices, "add")
    if write_count == 1:
        starts = _start_indices(indices, x.ndim)
        return x.emit("dynamic_update_slice", reshape(flat_updates, (1,) * op.count + slice_shape), *starts)
    # A GPU performs the writes in any order, so all writes to one index carry the value of the last of them.
    final_updates = Gather(1)(flat_updates, _last_write_to_same_index(x, indices))
    return _emit_scatter(x, final_updates, indices, None)
