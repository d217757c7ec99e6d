"""Replaces the ops that the WebGPU backend has no good kernel for with equivalent ops, before lowering."""

from __future__ import annotations

from wengert.compiler.products import complex_product, matmul_as_sum
from wengert.core.dtypes import float32
from wengert.core.op import Op
from wengert.core.values import ELEMENTWISE, Value
from wengert.ops.contraction import Matmul, matmul
from wengert.ops.convolution import FoldedMatmul
from wengert.ops.cumulative import Cumulative
from wengert.ops.pointwise import in_float32
from wengert.ops.slicing import concat, slice_axis


def rewrite(op: Op, args: list[Value]) -> Value | None:
    """Return the result of `op` computed with other ops, or None to keep the op."""
    if isinstance(op, Matmul):
        if args[0].dtype.kind == "c":
            return complex_product(_real_matmul, *args)
        return None if _fits_matmul_shader(*args) else matmul_as_sum(*args)
    # A `FoldedMatmul` is a convolution's product, whose left operand has several axes for its rows and its columns.
    if isinstance(op, FoldedMatmul) and (args[0].dtype != float32 or not all(x.size for x in args)):
        return matmul_as_sum(op.as_matrices(args[0]), args[1])
    if isinstance(op, Cumulative):
        return in_float32(_parallel_prefix_scan)(args[0], op.combine)
    return None


def _fits_matmul_shader(a: Value, b: Value) -> bool:
    """Return whether the tiled shader applies: it takes float32 matrices with more than one row and column."""
    return a.dtype == float32 and min(*a.shape[-2:], b.shape[-1]) > 1


def _real_matmul(a: Value, b: Value) -> Value:
    return matmul(a, b) if _fits_matmul_shader(a, b) else matmul_as_sum(a, b)


def _parallel_prefix_scan(x: Value, combine: str) -> Value:
    """Compute a cumulative reduction along the last axis in log2(length) elementwise passes (Hillis and Steele).

    Each pass combines every element with the one `gap` positions before it, and the gap doubles from pass to pass.
    """
    axis = x.ndim - 1
    length = x.shape[axis]
    gap = 1
    while gap < length:
        combined = ELEMENTWISE[combine](slice_axis(x, axis, 0, length - gap), slice_axis(x, axis, gap, length))
        x = concat([slice_axis(x, axis, 0, gap), combined], axis)
        gap *= 2
    return x
