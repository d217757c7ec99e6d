"""Replaces matrix products and reductions with equivalent ops that run faster on a CPU, before lowering.

Small products and reductions become elementwise ops, which fuse with their neighbors. Long reductions with few results
are split into chunks, so that several threads can work on them. The chunks depend on the shapes alone, so the number of
threads never changes how a result is rounded.
"""

from __future__ import annotations

import itertools
import math
import operator
from functools import reduce

from wengert.backends.cpu.schedule import COLUMN_BLOCK, LONG_REDUCTION, MAX_TASKS
from wengert.compiler import products
from wengert.compiler.simplify import DeduplicatingInterpreter
from wengert.core.dtypes import is_half
from wengert.core.op import Op
from wengert.core.sizes.numbers import derive, estimate, is_bounded, is_symbolic, provably_at_most, provably_equal
from wengert.core.sizes.ranges import between
from wengert.core.values import ELEMENTWISE, Value, type_of
from wengert.interpreters.staging import StagingTracer
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.contraction import Matmul, matmul
from wengert.ops.convolution import FoldedMatmul
from wengert.ops.elementwise import add, less, minimum
from wengert.ops.extrema import Extremum
from wengert.ops.gathering import gather
from wengert.ops.ordering import iota
from wengert.ops.pointwise import where
from wengert.ops.shaping import Transpose, reshape
from wengert.ops.slicing import Assemble, Slice, concat, full_window, slice_axis

_MAX_TINY_PRODUCT = 512  # With at most this many multiplications, a product is not worth a call of the GEMM kernel.
# The same limit for sizes that the running program computes. It is higher because Python must then plan each GEMM call.
_MAX_TINY_BOUNDED_PRODUCT = 1 << 19
_UNROLLED_TERM_COUNTS = (2, 3, 4)  # A reduction over this many terms is unrolled.
_MIN_CHUNK_TERMS = 32  # A chunk of a split reduction has at least this many terms for each result.
_MIN_PARALLEL_ITEMS = 16  # This many results, or indices of an axis, are enough to share out among threads.


def rewrite(op: Op, args: list[Value]) -> Value | None:
    """Return the result of `op` computed with other ops, or None to keep the op."""
    if isinstance(op, Matmul):
        is_complex = args[0].dtype.kind == "c"
        return products.complex_product(_real_matmul, *args) if is_complex else _matmul_without_gemm(*args)
    if isinstance(op, FoldedMatmul):
        a, b = args
        is_thin = _is_thin(math.prod(a.shape[1 : 1 + op.row_ndim]), *b.shape[1:])
        return _matmul_without_gemm(op.as_matrices(a), b) if is_thin else None
    if isinstance(op, Sum | Extremum):
        if op.count(args[0].shape) in _UNROLLED_TERM_COUNTS:
            return _unroll_reduction(op, *args)
        return _reduce_in_two_stages(op, *args)
    if isinstance(op, Assemble) and len(args) == 1 and not op.tiles:
        return _pad_at_ends(op, *args)
    return None


def _pad_at_ends(op: Assemble, part: Value) -> Value | None:
    """Pad `part` with a gather of its rows, which fuses with later ops, if the padding is short and at the end.

    The gradient of pooling has such padding when a size is symbolic, since the windows may leave a remainder.
    """
    (window,) = op.windows
    if not is_symbolic(op.shape) or is_bounded(part.size) or not provably_equal(window, full_window(part.shape)):
        return None
    if 2 * estimate(part.size) <= estimate(math.prod(op.shape)):
        return None
    padded_axes = [axis for axis, size in enumerate(op.shape) if not provably_equal(part.shape[axis], size)]
    count = max(padded_axes, default=part.ndim) + 1
    if count >= part.ndim or not all(provably_at_most(1, length) for length in part.shape[:count]):
        return None
    positions = [iota((*[1] * axis, size, *[1] * (count - axis - 1))) for axis, size in enumerate(op.shape[:count])]
    is_inside = reduce(operator.and_, [less(positions[axis], part.shape[axis]) for axis in padded_axes])
    rows = gather(part, [minimum(x, length - 1) for x, length in zip(positions, part.shape, strict=False)])
    rows = add(rows, 0) if part.dtype.kind in "fc" else rows  # The original op also turns -0.0 into 0.0.
    return where(reshape(is_inside, (*is_inside.shape, *[1] * (part.ndim - count))), rows, 0)


def _unroll_reduction(op: Reduction, x: Value) -> Value | None:
    """Compute a reduction over a few terms as elementwise ops on slices, which fuse with the ops after them."""
    if is_half(x.dtype) or not x.size:
        return None
    ranges_by_axis = [
        [range(index, index + 1) for index in range(size)] if axis in op.axes else [between(0, size)]
        for axis, size in enumerate(x.shape)
    ]
    first_term, *other_terms = [Slice(window)(x) for window in itertools.product(*ranges_by_axis)]
    if op.combine == "add" and x.dtype.kind == "f":
        first_term = add(first_term, 0)  # A sum starts from 0.0, so a sum of negative zeros is 0.0 and not -0.0.
    total = reduce(ELEMENTWISE[op.combine], other_terms, first_term)
    return reshape(total, op.infer(type_of(x)).shape)


def _real_matmul(a: Value, b: Value) -> Value:
    result = _matmul_without_gemm(a, b)
    return matmul(a, b) if result is None else result


def _is_thin(rows: int, depth: int, columns: int) -> bool:
    """Return whether a product is too narrow or too small to fill the tiles of the GEMM kernel."""
    is_narrow = any(provably_at_most(size, 1) for size in (rows, depth, columns))
    work = rows * depth * columns
    if is_bounded(work):
        return is_narrow or estimate(work) <= _MAX_TINY_BOUNDED_PRODUCT
    return is_narrow or provably_at_most(work, _MAX_TINY_PRODUCT)


def _matmul_without_gemm(a: Value, b: Value) -> Value | None:
    """Compute a thin or non-float product as a sum of elementwise products. Return None if GEMM should compute it."""
    rows, depth = a.shape[-2:]
    columns = b.shape[-1]
    if a.dtype.kind == "f" and not _is_thin(rows, depth, columns):
        return None
    terms = products.matmul_terms(a, b)
    sum_over_depth = Sum((a.ndim - 1,))
    # If `b` is transposed, each result is a sum over contiguous memory, and threads can share out the results.
    if estimate(rows * columns) >= _MIN_PARALLEL_ITEMS and _is_transposed(b):
        return sum_over_depth(terms)
    result = _reduce_in_two_stages(sum_over_depth, terms)
    return sum_over_depth(terms) if result is None else result


def _is_transposed(x: Value) -> bool:
    """Return whether `x` is the result of a transpose that moves the last axis."""
    if not isinstance(x, StagingTracer) or not isinstance(x.level, DeduplicatingInterpreter):
        return False
    op = x.level.producer_ops.get(x.var)
    return isinstance(op, Transpose) and op.axes[-1] != x.ndim - 1


def _count_reduction_chunks(axis_size: int, terms_per_result: int, terms: int) -> int:
    """Return the number of chunks into which to split a reduced axis. Prefer a count that divides it evenly."""
    limit = max(min(MAX_TASKS, axis_size, terms_per_result // _MIN_CHUNK_TERMS, terms // (LONG_REDUCTION // 4)), 1)
    return next((count for count in range(limit, limit // 2, -1) if axis_size % count == 0), limit)


def _reduce_in_two_stages(op: Reduction, x: Value) -> Value | None:
    """Reduce chunks of a long axis, and then the results of the chunks. Return None if that would not pay.

    Each thread can then take a chunk, and read it in memory order.
    """
    terms_per_result = op.count(x.shape)
    is_short = provably_at_most(x.size, LONG_REDUCTION - 1) or estimate(terms_per_result) < 2 * _MIN_CHUNK_TERMS
    # The number of chunks is chosen in Python, which would be too slow for a size that changes in each step of a loop.
    if is_short or is_half(x.dtype) or is_bounded(x.size):
        return None
    innermost_axis = max(axis for axis, size in enumerate(x.shape) if size != 1)
    # If the innermost axis is kept, a task takes a whole block of columns, so 8 tasks need far more results.
    enough_results_for_threads = _MIN_PARALLEL_ITEMS if innermost_axis in op.axes else 8 * COLUMN_BLOCK
    has_enough_rows = innermost_axis not in op.axes and estimate(math.prod(x.shape[: op.axes[0]])) >= 8
    if has_enough_rows or estimate(math.prod(op.keepdims_shape(x.shape))) >= enough_results_for_threads:
        return None

    # Split the first reduced axis that is long enough, or else the longest.
    long_axes = [axis for axis in op.axes if estimate(x.shape[axis]) >= _MIN_PARALLEL_ITEMS]
    axis = long_axes[0] if long_axes else max(op.axes, key=lambda axis: estimate(x.shape[axis]))
    size = x.shape[axis]
    chunks = derive(_count_reduction_chunks, size, terms_per_result, x.size, low=1)
    chunk_size = size // chunks
    remainder_start = chunks * chunk_size

    reduction = type(op)
    chunked_shape = (*x.shape[:axis], chunks, chunk_size, *x.shape[axis + 1 :])
    chunked = reshape(slice_axis(x, axis, 0, remainder_start), chunked_shape)
    partial_results = reduction(tuple(n + 1 if n >= axis else n for n in op.axes))(chunked)
    kept_shape = op.keepdims_shape(x.shape)
    partial_results = reshape(partial_results, (*kept_shape[:axis], chunks, *kept_shape[axis + 1 :]))
    if remainder_start != size:
        remainder = reduction(op.axes, keepdims=True)(slice_axis(x, axis, remainder_start, size))
        partial_results = concat([partial_results, remainder], axis)
    return op(partial_results)
