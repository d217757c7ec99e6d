"""Ops that a CPU computes better in another way."""

import itertools
import math
from functools import reduce

from wengert.backends.cpu.schedule import COLUMNS, LONG_REDUCTION, MOST_TASKS
from wengert.compiler import products
from wengert.compiler.simplify import Sharing
from wengert.core.dtypes import is_half
from wengert.core.op import Op
from wengert.core.values import ELEMENTWISE, Value, type_of
from wengert.interpreters.staging import StagingTracer
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.contraction import Matmul, matmul
from wengert.ops.convolution import Folded
from wengert.ops.elementwise import add
from wengert.ops.extrema import Extremum
from wengert.ops.shaping import Transpose, moveaxis, reshape
from wengert.ops.slicing import Slice, concat, slice_axis

_TINY_PRODUCT = 512  # multiplications
_FEW_TERMS = 4
_DEEP, _MOST_PARTS = 2048, 16  # the least depth of a part of a product, and the most parts


def rewrite(op: Op, args: list[Value]) -> Value | None:
    if isinstance(op, Matmul):
        return products.by_parts(_real_product, *args) if args[0].dtype.kind == "c" else _product(op, *args)
    if isinstance(op, Folded):
        return _folded(op, *args)
    if isinstance(op, Sum | Extremum):
        return _term_by_term(op, *args) if 1 < op.count(args[0].shape) <= _FEW_TERMS else _in_two_stages(op, *args)
    return None


def _parts(rows: int, depth: int, columns: int, divisible: int) -> int:
    """Into how many a product is cut along its depth, because its result is too small for threads to share."""
    most = min(depth // max(_DEEP, 4 * rows, 4 * columns), _MOST_PARTS)
    return next((n for n in range(most, 1, -1) if divisible % n == 0), 1)


def _product(op: Matmul, a: Value, b: Value) -> Value | None:
    if (loops := _as_sum(a, b)) is not None or a.ndim > 2:
        return loops
    (rows, depth), columns = a.shape, b.shape[1]
    if (n := _parts(rows, depth, columns, depth)) < 2:
        return None
    return Sum((0,))(op(moveaxis(reshape(a, (rows, n, depth // n)), 1, 0), reshape(b, (n, depth // n, columns))))


def _folded(op: Folded, a: Value, b: Value) -> Value | None:
    cut, (groups, depth, columns) = 1 + op.rows, b.shape
    if _is_thin(rows := math.prod(a.shape[1:cut]), depth, columns):
        return _as_sum(op.as_matrices(a), b)
    if groups > 1 or (n := _parts(rows, depth, columns, a.shape[cut])) < 2:
        return None
    stack = moveaxis(reshape(a, (*a.shape[1:cut], n, a.shape[cut] // n, *a.shape[cut + 1 :])), op.rows, 0)
    return Sum((0,), keepdims=True)(op(stack, reshape(b, (n, depth // n, columns))))


def _term_by_term(op: Reduction, x: Value) -> Value | None:
    """A fold of a few terms is elementwise on slices, and so fuses with what comes after it."""
    if is_half(x.dtype) or not x.size:
        return None
    runs = [
        [range(n, n + 1) for n in range(size)] if axis in op.axes else [range(size)]
        for axis, size in enumerate(x.shape)
    ]
    first, *others = [Slice(window)(x) for window in itertools.product(*runs)]
    # A sum starts from 0, so that of negative zeros is positive.
    total = reduce(
        ELEMENTWISE[op.combine], others, add(first, 0) if op.combine == "add" and x.dtype.kind == "f" else first
    )
    return reshape(total, op.infer(type_of(x)).shape)


def _real_product(a: Value, b: Value) -> Value:
    loops = _as_sum(a, b)
    return matmul(a, b) if loops is None else loops


def _is_thin(*sizes: int) -> bool:
    return min(sizes) < 2 or math.prod(sizes) <= _TINY_PRODUCT


def _as_sum(a: Value, b: Value) -> Value | None:
    """A product that would not fill the tiles of the GEMM becomes loops, which fuse with their neighbours."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dtype.kind == "f" and not _is_thin(m, k, n):
        return None
    terms = products.terms(a, b)
    total = Sum((a.ndim - 1,))
    # With `b` transposed each result is a sum along memory, so threads share out the results.
    staged = None if m * n >= 16 and _is_transposed(b) else _in_two_stages(total, terms)
    return total(terms) if staged is None else staged


def _is_transposed(x: Value) -> bool:
    op = x.level.makers.get(x.var) if isinstance(x, StagingTracer) and isinstance(x.level, Sharing) else None
    return isinstance(op, Transpose) and op.axes[-1] != x.ndim - 1


def _in_two_stages(op: Reduction, x: Value) -> Value | None:
    """Folds stretches of a long axis and then their results, for threads to share and to walk memory in order.

    The stretches depend on the shape alone, so the number of threads changes no rounding.
    """
    count = op.count(x.shape)
    if x.size < LONG_REDUCTION or count < 64 or is_half(x.dtype):
        return None
    last = max(axis for axis, size in enumerate(x.shape) if size > 1)
    if x.size // count >= (16 if last in op.axes else 8 * COLUMNS):  # results enough to share out
        return None
    axis = next((axis for axis in op.axes if x.shape[axis] >= 16), max(op.axes, key=x.shape.__getitem__))
    size = x.shape[axis]
    most = min(MOST_TASKS, size, count // 32, x.size // (LONG_REDUCTION // 4))
    stretches = next((n for n in range(most, most // 2, -1) if size % n == 0), most)
    even, kind = size - size % stretches, type(op)
    cut = reshape(slice_axis(x, axis, 0, even), (*x.shape[:axis], stretches, even // stretches, *x.shape[axis + 1 :]))
    kept = op.kept_shape(x.shape)
    parts = kind(tuple(n + (n >= axis) for n in op.axes))(cut)
    parts = reshape(parts, (*kept[:axis], stretches, *kept[axis + 1 :]))
    if even < size:
        parts = concat([parts, kind(op.axes, keepdims=True)(slice_axis(x, axis, even, size))], axis)
    return op(parts)
