"""Decisions that suit a CPU: which ops to compute another way, how wide the vectors are, and how work is shared out."""

import math
from typing import NamedTuple

from wengert.backends.cpu import threads
from wengert.backends.cpu.instructions import is_library_call
from wengert.backends.cpu.machine import Target
from wengert.backends.cpu.mathlib import POLYNOMIALS
from wengert.compiler.kernels import Access, Kernel, Nest, access_of, cost
from wengert.compiler.simplify import Sharing
from wengert.core.dtypes import is_half
from wengert.core.op import Op
from wengert.core.scalar import walk
from wengert.core.values import Value
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.contraction import Matmul, matmul
from wengert.ops.convolution import Folded
from wengert.ops.elementwise import add, multiply, subtract
from wengert.ops.pointwise import imag, join, real
from wengert.ops.reductions import Extremum
from wengert.ops.shaping import Transpose, reshape
from wengert.ops.slicing import concat, slice_axis
from wengert.transforms.staging import Staged

_TASK_WORK = 1 << 17  # instructions on single elements: some microseconds, which pays for handing the task over
_MOST_TASKS = 64
_LONG_REDUCTION = 1 << 16
ROWS, COLUMNS = 8, 1024  # that a long reduction of columns takes at a time
_BEYOND_CACHE = 1 << 19  # elements
_TINY_PRODUCT = 512  # multiplications


def rewrite(op: Op, args: list[Value]) -> Value | None:
    if isinstance(op, Matmul):
        return _by_parts(*args) if args[0].dtype.kind == "c" else _as_sum(*args)
    if isinstance(op, Folded):
        (a, b), rows = args, math.prod(args[0].shape[1 : 1 + op.rows])
        return _as_sum(op.as_matrices(a), b) if _is_thin(rows, *b.shape[1:]) else None
    if isinstance(op, Sum | Extremum):
        return _in_two_stages(op, *args)
    return None


def _by_parts(x: Value, y: Value) -> Value:
    def product(a: Value, b: Value) -> Value:
        small = _as_sum(a, b)
        return matmul(a, b) if small is None else small

    a, b, c, d = real(x), imag(x), real(y), imag(y)
    return join(subtract(product(a, c), product(b, d)), add(product(a, d), product(b, c)))


def _is_thin(*sizes: int) -> bool:
    return min(sizes) < 2 or math.prod(sizes) <= _TINY_PRODUCT


def _as_sum(a: Value, b: Value) -> Value | None:
    """A product that would not fill the tiles of the GEMM becomes loops, which fuse with their neighbours."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dtype.kind == "f" and not _is_thin(m, k, n):
        return None
    terms = multiply(reshape(a, (*a.shape, 1)), reshape(b, (*b.shape[:-2], 1, k, n)))
    total = Sum((a.ndim - 1,))
    staged = None if m * n >= 16 and _is_transposed(b) else _in_two_stages(total, terms)
    return total(terms) if staged is None else staged


def _is_transposed(x: Value) -> bool:
    op = x.level.makers.get(x.var) if isinstance(x, Staged) and isinstance(x.level, Sharing) else None
    return isinstance(op, Transpose) and op.axes[-1] != x.ndim - 1


def _in_two_stages(op: Reduction, x: Value) -> Value | None:
    """Folds stretches of a long axis and then their results, for threads to share and to walk memory in order.

    The stretches depend on the shape alone, so the number of threads changes no rounding.
    """
    count = op.count(x.shape)
    if x.size < _LONG_REDUCTION or count < 64 or is_half(x.dtype):
        return None
    last = max(axis for axis, size in enumerate(x.shape) if size > 1)
    if x.size // count >= (16 if last in op.axes else 4 * COLUMNS):  # results enough to share out
        return None
    axis = next((axis for axis in op.axes if x.shape[axis] >= 16), max(op.axes, key=x.shape.__getitem__))
    size = x.shape[axis]
    most = min(_MOST_TASKS, size, count // 32, x.size // (_LONG_REDUCTION // 4))
    stretches = next((n for n in range(most, most // 2, -1) if size % n == 0), most)
    even, kind = size - size % stretches, type(op)
    cut = reshape(slice_axis(x, axis, 0, even), (*x.shape[:axis], stretches, even // stretches, *x.shape[axis + 1 :]))
    kept = op.kept_shape(x.shape)
    parts = kind(tuple(n + (n >= axis) for n in op.axes))(cut)
    parts = reshape(parts, (*kept[:axis], stretches, *kept[axis + 1 :]))
    if even < size:
        parts = concat([parts, kind(op.axes, keepdims=True)(slice_axis(x, axis, even, size))], axis)
    return op(parts)


def _is_apart(nest: Nest, axis: int) -> bool:
    """Whether, whatever the indices of an ordered nest are, no two steps of this loop write the same element."""
    shifts = walk(store.shift for store in nest.stores if store.shift is not None)
    return bool(nest.writes()[0].strides[axis]) and not any(x.strides[axis] for x in map(access_of, shifts) if x)


def lanes(nest: Nest, target: Target) -> int:
    """How many steps of the last loop run at once. Several registers' worth hides the latency of each instruction."""
    nodes = nest.nodes()
    if not nest.shape:
        return 1
    if nest.is_ordered and not _is_apart(nest, len(nest.shape) - 1):
        return 1
    floats = [node.dtype.itemsize for node in nodes if node.dtype.kind == "f"]
    native = target.vector_bytes // max(floats or [node.dtype.itemsize for node in nodes])
    work = cost(nodes)
    calls = any(is_library_call(x.opcode, x.dtype) and x.opcode not in POLYNOMIALS for x in nodes)
    jumps = any(abs(access.strides[-1]) > 1 for access in nest.accesses()) or any(
        any(a.strides[-1] for a in map(access_of, walk(x.args)) if a) for x in nodes if x.opcode == "load"
    )
    unroll = 1 if calls or jumps or nest.size < 4096 or work > 120 else 2 if work > 40 or len(nest.stores) > 2 else 4
    return min(native * unroll, 64, 1 << (nest.shape[-1] - 1).bit_length())


def sums_by_rows(nest: Nest, lanes: int) -> bool:
    """Whether a reduction whose last loop is free would jump through memory if it took one vector at a time."""
    rows = nest.shape[max(nest.reduced)] if nest.reduced else 0
    has_bools = any(store.value.dtype.kind == "b" for store in nest.stores)
    return rows > 2 * ROWS and nest.shape[-1] > 2 * lanes and nest.size >= _LONG_REDUCTION and not has_bools


def ahead(kernel: Kernel) -> tuple[Nest, list[tuple[Access, int]]]:
    """Of nests that run row by row, the one that computes most; and the memory that would keep the others waiting.

    That is the next row of what is read, and this row of what is written.
    """
    busiest = max(kernel.nests, key=lambda nest: nest.size * cost(nest.nodes()))
    if busiest.size < _BEYOND_CACHE or len(busiest.shape) != 2:
        return busiest, []
    wanted = {x: x.strides[0] * x.buffer.dtype.itemsize for x in kernel.reads()} | dict.fromkeys(kernel.writes(), 0)
    return busiest, [(x, bytes) for x, bytes in wanted.items() if x.strides == (busiest.shape[1], 1)]


class Split(NamedTuple):
    """Each of `tasks` runs `chunk` steps of the loop `axis`."""

    axis: int
    chunk: int
    tasks: int


def tasks_for(work: int) -> int:
    return max(min(work // _TASK_WORK, _MOST_TASKS), 1)


def split(kernel: Kernel, target: Target) -> Split | None:
    first = kernel.nests[0]
    wanted = tasks_for(sum(nest.size * (2 + cost(nest.nodes())) for nest in kernel.nests))
    free = [axis for axis in range(len(first.shape)) if axis not in first.reduced]
    if first.is_ordered:  # each task goes through all the indices
        free, wanted = [axis for axis in free if _is_apart(first, axis)], min(wanted, threads.count())
    if wanted < 2 or not free:
        return None
    grain = {axis: lanes(first, target) if axis == len(first.shape) - 1 else 1 for axis in free}
    if len(kernel.nests) == 1 and free[-1] == len(first.shape) - 1 and sums_by_rows(first, grain[free[-1]]):
        grain[free[-1]] = COLUMNS // 2
    steps = {axis: math.ceil(first.shape[axis] / grain[axis]) for axis in free}
    axis = max(free, key=lambda axis: min(steps[axis], 8))
    chunk = math.ceil(steps[axis] / wanted) * grain[axis]
    return Split(axis, chunk, math.ceil(first.shape[axis] / chunk))
