"""Reductions, running sums and sorting."""

import numpy as np

from wengert.backends.xla.scalars import opaque
from wengert.backends.xla.text import Hlo, Writer, dense, integer, integers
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


def combining(writer: Writer, combine: str, dtype: DType) -> str:
    """The region of a fold."""
    return writer.region([ArrayType((), dtype)] * 2, lambda a, b: [ELEMENTWISE[combine](a, b)])


def _start(combine: str, dtype: DType) -> np.ndarray:
    return np.asarray(
        int(combine == "multiply") if combine in ("add", "multiply") else reduction_identity(combine, dtype), dtype
    )


def _widened(x: Hlo, combine: str) -> Value:
    """XLA sums in a tree, which needs no wider total. A product might leave the range on its way."""
    return cast(x, accumulation_dtype(x.dtype) if combine == "multiply" else compute_dtype(x.dtype))


def _folded(x: Hlo, axes: tuple[int, ...], combine: str) -> Value:
    wide = _widened(x, combine)
    operands, region = [wide, _start(combine, wide.dtype)], combining(x.level, combine, wide.dtype)
    (total,) = x.level.emit(
        "reduce", operands, [Reduction(axes).infer(type_of(wide))], [region], dimensions=integers(axes)
    )
    return cast(total, x.dtype)


def reduction(op: Reduction, x: Hlo) -> Value:
    if op.combine != "add" and x.origin.opcode == "multiply" and is_inexact(x.dtype):
        # In `x - max(x)` a fused multiply-add would use the unrounded product. XLA's own barrier does not stop that.
        x = x.level.replace(x, opaque(x))
    return reshape(_folded(x, op.axes, op.combine), op.infer(type_of(x)).shape)


def product(op: Prod, x: Hlo) -> Value:
    return _folded(x, (x.ndim - 1,), "multiply")


def running(op: Cumulative, x: Hlo) -> Value:
    wide, padding = _widened(x, op.combine), np.zeros((x.ndim, 2), int64)
    padding[-1, 0] = x.shape[-1] - 1
    (totals,) = x.level.emit(
        "reduce_window",
        [wide, _start(op.combine, wide.dtype)],
        [type_of(wide)],
        [combining(x.level, op.combine, wide.dtype)],
        window_dimensions=integers([*[1] * (x.ndim - 1), x.shape[-1]]),
        padding=dense(padding),
    )
    return cast(totals, x.dtype)


def _positions(writer: Writer, shape: Shape, axis: int) -> Hlo:
    return writer.emit("iota", [], [ArrayType(shape, int64)], iota_dimension=integer(axis))[0]


def count(op: Iota, x: Hlo) -> Value:
    return reshape(_positions(x.level, (op.infer().size,), 0), op.shape)


def first_extremum(op: ArgExtremum, x: Hlo) -> Value:
    """In one pass, since two might not see the very same numbers."""

    def better(a: Hlo, i: Hlo, b: Hlo, j: Hlo) -> list[Value]:
        wins, ties = a > b if op.combine == "maximum" else a < b, equal(a, b)
        if is_inexact(a.dtype):
            wins, ties = wins | (isnan(a) & ~isnan(b)), ties | (isnan(a) & isnan(b))
        wins = wins | (ties & (i < j))
        return [where(wins, a, b), where(wins, i, j)]

    writer, shape = x.level, Reduction(op.axes).infer(type_of(x)).shape
    _, found = writer.emit(
        "reduce",
        [x, _positions(writer, x.shape, op.axes[0]), _start(op.combine, x.dtype), np.array(2**31 * 2**31, int64)],
        [x.shaped(shape), ArrayType(shape, int64)],
        [writer.region([x.shaped(()), ArrayType((), int64)] * 2, better)],
        dimensions=integers(op.axes),
    )
    return reshape(found, op.infer(type_of(x)).shape)


def order(op: ArgSort, x: Hlo) -> Value:
    def comes_first(a: Hlo, b: Hlo, *_: Hlo) -> list[Value]:
        return [(a < b) | (isnan(b) & ~isnan(a)) if is_inexact(a.dtype) else a < b]

    writer, positions = x.level, _positions(x.level, x.shape, x.ndim - 1)
    region = writer.region([x.shaped(())] * 2 + [positions.shaped(())] * 2, comes_first)
    types = [type_of(x), type_of(positions)]
    return writer.emit("sort", [x, positions], types, [region], dimension=integer(x.ndim - 1), is_stable="true")[1]
