"""Ops that a GPU computes better in another way."""

from wengert.compiler.products import as_sum, by_parts
from wengert.core.dtypes import float32
from wengert.core.op import Op
from wengert.core.values import ELEMENTWISE, Value
from wengert.ops.contraction import Matmul, matmul
from wengert.ops.convolution import Folded
from wengert.ops.cumulative import Cumulative
from wengert.ops.pointwise import in_float32
from wengert.ops.slicing import concat, slice_axis


def rewrite(op: Op, args: list[Value]) -> Value | None:
    if isinstance(op, Matmul):
        return by_parts(_product, *args) if args[0].dtype.kind == "c" else None if _is_tiled(*args) else as_sum(*args)
    if isinstance(op, Folded) and (args[0].dtype != float32 or not all(x.size for x in args)):
        return as_sum(op.as_matrices(args[0]), args[1])
    return in_float32(_by_doubling)(args[0], op.combine) if isinstance(op, Cumulative) else None


def _is_tiled(a: Value, b: Value) -> bool:
    return a.dtype == float32 and min(*a.shape[-2:], b.shape[-1]) > 1


def _product(a: Value, b: Value) -> Value:
    return matmul(a, b) if _is_tiled(a, b) else as_sum(a, b)


def _by_doubling(x: Value, combine: str) -> Value:
    """Each round combines every element with the one that lies twice as far before it as in the last."""
    last, length = x.ndim - 1, x.shape[-1]
    for gap in [1 << n for n in range(max(length - 1, 0).bit_length())]:
        later = ELEMENTWISE[combine](slice_axis(x, last, 0, length - gap), slice_axis(x, last, gap, length))
        x = concat([slice_axis(x, last, 0, gap), later], last)
    return x
