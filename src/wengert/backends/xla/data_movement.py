"""The ops that only move elements: views, windows, gather and scatter."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from wengert.backends.xla.reductions import combining
from wengert.backends.xla.text import Hlo, integer, integers, listed
from wengert.core.dtypes import bool_, int64
from wengert.core.shapes import Shape, broadcast_shapes, row_major_strides
from wengert.core.values import Value, type_of
from wengert.ops.broadcasting import Broadcast, broadcast
from wengert.ops.convolution import Windows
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
    stack,
    window_along,
)


def reshaped(op: Reshape, x: Hlo) -> Value:
    return x.then("reshape", gives=x.shaped(op.shape))


def transposed(op: Transpose, x: Hlo) -> Value:
    return x.then("transpose", gives=op.infer(type_of(x)), permutation=integers(op.axes))


def repeated(op: Broadcast, x: Hlo) -> Value:
    axes = range(len(op.shape) - x.ndim, len(op.shape))
    return x.then("broadcast_in_dim", gives=x.shaped(op.shape), broadcast_dimensions=integers(axes))


# Windows


def _ascending(window: Window) -> tuple[list[range], list[int]]:
    """Runs over the same elements, and the axes along which the window goes the other way."""
    runs = [run if len(run) > 1 else range(run.start, run.start + 1) for run in as_ranges(window)]
    return [run[::-1] if run.step < 0 else run for run in runs], [n for n, run in enumerate(runs) if run.step < 0]


def _reversed(x: Hlo, axes: Sequence[int]) -> Hlo:
    return x.then("reverse", dimensions=integers(axes)) if axes else x


def sliced(op: Slice, x: Hlo) -> Value:
    runs, backward = _ascending(op.window)
    if tuple(runs) != full_window(x.shape):
        x = x.then(
            "slice",
            gives=x.shaped(map(len, runs)),
            start_indices=integers(run.start for run in runs),
            limit_indices=integers(run[-1] + 1 for run in runs),
            strides=integers(run.step for run in runs),
        )
    return reshape(_reversed(x, backward), op.infer(type_of(x)).shape)


def _aligned(part: Hlo, window: Window) -> tuple[Hlo, list[range]]:
    """The part as its elements lie in the whole."""
    runs, backward = _ascending(window)
    return _reversed(part.level.lifted(reshape(part, tuple(map(len, runs)))), backward), runs


def _padded(part: Hlo, window: Window, shape: Shape) -> Value:
    part, runs = _aligned(part, window)
    return part.then(
        "pad",
        np.zeros((), part.dtype),
        gives=part.shaped(shape),
        edge_padding_low=integers(run.start for run in runs),
        edge_padding_high=integers(size - 1 - run[-1] for run, size in zip(runs, shape, strict=True)),
        interior_padding=integers(run.step - 1 for run in runs),
    )


def _is_block(window: Window) -> bool:
    return all(run.step == 1 for run in _ascending(window)[0])


def updated(op: Update, x: Hlo, part: Hlo) -> Value:
    if not part.size:
        return x
    if not _is_block(op.window):
        mask = _padded(x.level.lifted(broadcast_scalar(part.shape, True, bool_)), op.window, x.shape)
        return where(mask, _padded(part, op.window, x.shape), x)
    part, runs = _aligned(part, op.window)
    return x.then("dynamic_update_slice", part, *[np.array(run.start, int64) for run in runs])


def assembled(op: Assemble, *args: Hlo) -> Value:
    writer, pairs = args[0].level, [(window, x) for window, x in zip(op.windows, args, strict=True) if x.size]
    if pairs and (axis := concatenation_axis(tuple(window for window, _ in pairs), op.shape)) is not None:
        in_order = sorted(pairs, key=lambda pair: as_ranges(pair[0])[axis].start)
        parts = [_aligned(x, window)[0] for window, x in in_order]
        return parts[0].then("concatenate", *parts[1:], gives=parts[0].shaped(op.shape), dimension=integer(axis))
    total: Value = writer.lifted(broadcast_scalar(op.shape, 0, args[0].dtype))
    for n, (window, x) in enumerate(pairs):
        if op.tiles:
            total = Update(window)(total, x)
        elif n and _is_block(window) and 16 * x.size < total.size:  # a small part costs only its own size
            total = Update(window)(total, add(Slice(window)(total), x))
        else:
            total = add(total, _padded(x, window, op.shape)) if n else _padded(x, window, op.shape)
    return total


def windows(op: Windows, x: Hlo) -> Value:
    """Axis by axis, so that the slices are only as many as the window's sides are long."""
    first, result = x.ndim - 1 - len(op.geometry), broadcast(x, x.shape)
    for axis, way in enumerate(op.geometry, first):
        runs = [range(n * way.dilation, way.padded, way.stride)[: way.places] for n in range(way.window)]
        result = stack([Slice(window_along(result.shape, axis, run))(result) for run in runs], result.ndim - 1)
    return result


# Gather and scatter. StableHLO keeps an index that is out of range inside the array, and a check has seen it by then.


def _from_the_front(indices: Sequence[Value], sizes: Shape) -> list[Value]:
    return [where(i < 0, i + size, i) for i, size in zip(indices, sizes, strict=False)]


def _corner(indices: Sequence[Value], x: Hlo) -> list[Value]:
    return [*indices, *[np.zeros((), int64)] * (x.ndim - len(indices))]


def _places(indices: Sequence[Value]) -> Shape:
    return broadcast_shapes("index", *[i.shape for i in indices])


def gathered(op: Gather, x: Hlo, *given: Hlo) -> Value:
    type, indices, places = op.infer(*map(type_of, (x, *given))), _from_the_front(given, x.shape), _places(given)
    if not x.size:
        return broadcast_scalar(type.shape, 0, type.dtype)
    sizes = (1,) * op.count + x.shape[op.count :]
    if math.prod(places) == 1:
        corner = _corner([reshape(i, ()) for i in indices], x)
        return reshape(x.then("dynamic_slice", *corner, gives=x.shaped(sizes), slice_sizes=integers(sizes)), type.shape)
    picked = listed(range(op.count))
    numbers = (
        f"#stablehlo.gather<offset_dims = {listed(range(len(places), len(type.shape)))}, "
        f"collapsed_slice_dims = {picked}, start_index_map = {picked}, index_vector_dim = {len(places)}>"
    )
    vectors = stack([broadcast(i, places) for i in indices], len(places))
    return x.then("gather", vectors, gives=type, dimension_numbers=numbers, slice_sizes=integers(sizes))


def _scatter(x: Hlo, parts: Value, indices: Sequence[Value], combine: str | None) -> Value:
    """Of flat indices."""
    writer, picked = x.level, listed(range(len(indices)))
    numbers = (
        f"#stablehlo.scatter<update_window_dims = {listed(range(1, parts.ndim))}, inserted_window_dims = {picked}, "
        f"scatter_dims_to_operand_dims = {picked}, index_vector_dim = 1>"
    )
    region = combining(writer, combine, x.dtype) if combine else writer.region([x.shaped(())] * 2, lambda _, new: [new])
    vectors = concat([reshape(i, (i.size, 1)) for i in indices], 1)
    return writer.emit("scatter", [x, vectors, parts], [type_of(x)], [region], scatter_dimension_numbers=numbers)[0]


def _last_writers(x: Hlo, indices: Sequence[Value]) -> Value:
    """For each write, the last one to the same place. A GPU makes them in any order."""
    sizes, turns = x.shape[: len(indices)], Iota(indices[0].shape)(x)
    if turns.size**2 > math.prod(sizes):
        return Gather(len(indices))(
            _scatter(x.level.lifted(broadcast_scalar(sizes, 0, int64)), turns, indices, "maximum"), *indices
        )
    flat = reduce(add, [i * stride for i, stride in zip(indices, row_major_strides(sizes), strict=True)])
    return Max((1,))(where(equal(reshape(flat, (flat.size, 1)), flat), turns, 0))


def scattered(op: Scatter, x: Hlo, given_parts: Hlo, *given: Hlo) -> Value:
    places, rest = _places(given), x.shape[op.count :]
    if not (count := math.prod(places)):
        return x
    indices = [reshape(broadcast(i, places), (count,)) for i in _from_the_front(given, x.shape)]
    parts = reshape(broadcast(given_parts, places + rest), (count, *rest))
    if isinstance(op, ScatterAdd):
        return _scatter(x, parts, indices, "add")
    if count == 1:
        corner = _corner([reshape(i, ()) for i in indices], x)
        return x.then("dynamic_update_slice", reshape(parts, (1,) * op.count + rest), *corner)
    return _scatter(x, Gather(1)(parts, _last_writers(x, indices)), indices, None)
