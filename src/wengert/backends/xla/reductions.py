"""Rules for reductions, cumulative reductions, argmax and argmin, sorting and iota.

Each `render_` function writes one op as StableHLO. An `Hlo` is a tracer for a value of that code: its `level` is the
writer, and applying an ordinary op to it writes that op too. A *region* is a nested block of code, such as the function
that a reduction applies. `combine` is the name of the elementwise op that merges two elements, such as "add".
"""

from __future__ import annotations

import numpy as np

from wengert.backends.xla.scalars import hide_from_simplifier
from wengert.backends.xla.writer import Hlo, Writer, dense_attribute, int_attribute, ints_attribute
from wengert.compiler.kernels import reduction_identity
from wengert.core.dtypes import DType, accumulation_dtype, compute_dtype, int64, is_inexact
from wengert.core.shapes import Shape
from wengert.core.values import ELEMENTWISE, ArrayType, Value, type_of
from wengert.ops.broadcasting import Reduction
from wengert.ops.cumulative import Cumulative, Prod
from wengert.ops.elementwise import equal, isnan
from wengert.ops.extrema import ArgExtremum
from wengert.ops.ordering import ArgSort, Iota
from wengert.ops.pointwise import cast, where
from wengert.ops.shaping import reshape

_BEYOND_ANY_INDEX = 2**62


def combiner_region(writer: Writer, combine: str, dtype: DType) -> str:
    """Return the region that applies the elementwise op `combine` to two scalars, for a reduction or a scatter."""
    return writer.region([ArrayType((), dtype)] * 2, lambda a, b: [ELEMENTWISE[combine](a, b)])


def _identity(combine: str, dtype: DType) -> np.ndarray:
    return np.ones((), dtype) if combine == "multiply" else reduction_identity(combine, dtype)


def _cast_to_accumulator(x: Hlo, combine: str) -> Value:
    """XLA sums pairwise, so a sum needs no extra precision. A product is widened, or a partial product may overflow."""
    return cast(x, accumulation_dtype(x.dtype) if combine == "multiply" else compute_dtype(x.dtype))


def _emit_reduce(x: Hlo, axes: tuple[int, ...], combine: str) -> Value:
    wide = _cast_to_accumulator(x, combine)
    (result,) = x.level.emit(
        "reduce",
        [wide, _identity(combine, wide.dtype)],
        [Reduction(axes).infer(type_of(wide))],
        [combiner_region(x.level, combine, wide.dtype)],
        dimensions=ints_attribute(axes),
    )
    return cast(result, x.dtype)


def render_reduction(op: Reduction, x: Hlo) -> Value:
    # This is the maximum or minimum of a product: `x.producer` is the StableHLO op that computes `x`.
    if op.combine != "add" and x.producer.opcode == "multiply" and is_inexact(x.dtype):
        # In `x - max(x)` a fused multiply-add would use the unrounded product. XLA's own barrier does not stop that.
        x = x.level.replace_later_uses(x, hide_from_simplifier(x))
    return reshape(_emit_reduce(x, op.axes, op.combine), op.infer(type_of(x)).shape)


def render_prod(op: Prod, x: Hlo) -> Value:
    return _emit_reduce(x, (x.ndim - 1,), "multiply")


def render_cumulative(op: Cumulative, x: Hlo) -> Value:
    """Reduce the window that ends at each element. The window is as long as the last axis, whose start is padded."""
    wide = _cast_to_accumulator(x, op.combine)
    length = x.shape[-1]
    padding = np.zeros((x.ndim, 2), int64)
    padding[-1, 0] = length - 1
    (result,) = x.level.emit(
        "reduce_window",
        [wide, _identity(op.combine, wide.dtype)],
        [type_of(wide)],
        [combiner_region(x.level, op.combine, wide.dtype)],
        window_dimensions=ints_attribute([*[1] * (x.ndim - 1), length]),
        padding=dense_attribute(padding),
    )
    return cast(result, x.dtype)


def _emit_iota(writer: Writer, shape: Shape, axis: int) -> Hlo:
    """Return an array of `shape` that holds each element's index along `axis`."""
    return writer.emit("iota", [], [ArrayType(shape, int64)], iota_dimension=int_attribute(axis))[0]


def render_iota(op: Iota, x: Hlo) -> Value:
    return reshape(_emit_iota(x.level, (op.infer().size,), 0), op.shape)


def render_arg_extremum(op: ArgExtremum, x: Hlo) -> Value:
    """Reduce values and indices together. A second pass might recompute `x` with other rounding, and find no match."""

    def choose(a: Hlo, a_index: Hlo, b: Hlo, b_index: Hlo) -> list[Value]:
        a_wins = a > b if op.combine == "maximum" else a < b
        is_tie = equal(a, b)
        if is_inexact(a.dtype):
            a_wins = a_wins | (isnan(a) & ~isnan(b))
            is_tie = is_tie | (isnan(a) & isnan(b))
        a_wins = a_wins | (is_tie & (a_index < b_index))
        return [where(a_wins, a, b), where(a_wins, a_index, b_index)]

    writer = x.level
    shape = Reduction(op.axes).infer(type_of(x)).shape
    indices = _emit_iota(writer, x.shape, op.axes[0])
    _, best_indices = writer.emit(
        "reduce",
        [x, indices, _identity(op.combine, x.dtype), np.array(_BEYOND_ANY_INDEX, int64)],
        [x.type_with_shape(shape), ArrayType(shape, int64)],
        [writer.region([x.type_with_shape(()), ArrayType((), int64)] * 2, choose)],
        dimensions=ints_attribute(op.axes),
    )
    return reshape(best_indices, op.infer(type_of(x)).shape)


def render_argsort(op: ArgSort, x: Hlo) -> Value:
    def precedes(a: Hlo, b: Hlo, *_indices: Hlo) -> list[Value]:
        return [(a < b) | (isnan(b) & ~isnan(a)) if is_inexact(a.dtype) else a < b]

    writer, axis = x.level, x.ndim - 1
    indices = _emit_iota(writer, x.shape, axis)
    comparator = writer.region([x.type_with_shape(())] * 2 + [ArrayType((), int64)] * 2, precedes)
    _, sorted_indices = writer.emit(
        "sort",
        [x, indices],
        [type_of(x), type_of(indices)],
        [comparator],
        dimension=int_attribute(axis),
        is_stable="true",
    )
    return sorted_indices
