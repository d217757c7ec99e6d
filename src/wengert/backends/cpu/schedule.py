"""Chooses how a kernel runs on a CPU: its vector width, its use of the cache, and its split into tasks for threads.

*Cost* is the estimated number of instructions for one element, and *work* is cost times the number of elements.

If the extents of loops are symbolic, the code is chosen for typical values (`estimate`), and the split into tasks is
computed later, from the actual values. A *row-by-row* kernel has several nests, and runs them all on one row at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from typing import NamedTuple

from wengert.backends.cpu import threads
from wengert.backends.cpu.instructions import is_library_call
from wengert.backends.cpu.mathlib import POLYNOMIALS
from wengert.backends.cpu.toolchain import Target
from wengert.compiler.kernels import NO_BUFFER, Access, Kernel, LoopNest, accesses_in, cost
from wengert.compiler.memory import ALIGNMENT
from wengert.core.ir.scalar import walk
from wengert.core.sizes.numbers import Size, derive, estimate, is_symbolic

MAX_TASKS = 64
ENOUGH_TASKS = 8  # An axis that allows this many tasks is chosen for the split, even if an inner axis allows more.
MAX_ROWS_AT_ONCE = 4
MAX_VECTOR_WIDTH = 64
MAX_SHORT_COLUMN_ROWS = 16  # Columns with up to this many rows are reduced one vector of columns at a time.
LONG_REDUCTION = 1 << 16  # A reduction over an array of at least this many elements counts as long.
COLUMN_BLOCK = 4096  # A long reduction of columns works on this many columns at a time.
LAST_LEVEL_CACHE_BYTES = 24 << 20  # A kernel can expect to keep this much in the last-level cache.

_MIN_TASK_WORK = 1 << 16  # This takes some microseconds, which pays for handing the task to another thread.
_CORE_CACHE_ELEMENTS = 1 << 19  # This many elements do not fit in the cache of one core.
_MIN_UNROLLED_ELEMENTS = 4096  # For fewer elements, unrolled code takes longer to compile than it ever saves.
_MAX_MEMORY_BOUND_COST = 12  # Up to this cost, a kernel mostly waits for memory.
_MAX_QUICKLY_COMPILED_COST = 40
_MAX_UNROLLED_COST = 120  # Above this cost, a kernel has no registers to spare for unrolling.
_MIN_COLUMNS_PER_ROW = 8  # A row with fewer columns is too short to gain from being read in memory order.


def kernel_sizes(kernel: Kernel) -> list[int]:
    """Return the symbolic sizes that the kernel's code needs, each once. The offsets of buffers are not among them."""
    sizes: list[int] = []
    for nest in kernel.nests:
        sizes += nest.shape
        for buffer, offset, strides in nest.accesses():
            sizes += [offset, *strides] if buffer is NO_BUFFER or buffer in kernel.locals else strides
    return list(dict.fromkeys(size for size in sizes if type(size) is Size))


def calls_library(nest: LoopNest) -> bool:
    """Return whether the nest calls C's math library, which handles one SIMD lane at a time."""
    return any(is_library_call(node.opcode, node.dtype) and node.opcode not in POLYNOMIALS for node in nest.nodes)


def element_cost(nest: LoopNest) -> int:
    """Return the cost of one iteration, including its store and the overhead of the loop."""
    return 2 + cost(nest.nodes)


def _is_statically_smaller(nest: LoopNest, iterations: int) -> bool:
    """Return whether `nest.size < iterations`. A symbolic size counts as large, which does little harm if wrong."""
    return not is_symbolic(nest.shape) and nest.size < iterations


# Vector width


def vector_width(nest: LoopNest, target: Target) -> int:
    """Return the number of iterations of the last loop that run at once."""
    if not nest.shape:
        return 1
    if nest.is_ordered and not nest.is_parallel_axis(len(nest.shape) - 1):
        return 1
    float_sizes = [node.dtype.itemsize for node in nest.nodes if node.dtype.kind == "f"]
    register_width = target.vector_bytes // max(float_sizes or [node.dtype.itemsize for node in nest.nodes])
    padded_length = 1 << (estimate(nest.shape[-1]) - 1).bit_length()  # The length, rounded up to a power of two.
    return min(register_width * _unroll_factor(nest), MAX_VECTOR_WIDTH, padded_length)


def _unroll_factor(nest: LoopNest) -> int:
    """Return the number of registers that a vector spans. Several registers hide the latency of each instruction."""
    nest_cost = cost(nest.nodes)
    if _is_statically_smaller(nest, _MIN_UNROLLED_ELEMENTS) or nest_cost > _MAX_UNROLLED_COST:
        return 1
    if calls_library(nest) or _accesses_lanes_separately(nest):
        return 1
    is_worth_compiling = nest_cost <= _MAX_QUICKLY_COMPILED_COST or estimate(nest.size) >= _CORE_CACHE_ELEMENTS
    return 4 if is_worth_compiling and len(nest.stores) <= 2 else 2


def _accesses_lanes_separately(nest: LoopNest) -> bool:
    """Return whether the last loop has a strided access, or a gather whose index differs between SIMD lanes."""
    if any(estimate(access.strides[-1]) > 1 for access in nest.accesses()):
        return True
    index_nodes = walk(index for node in nest.nodes if node.opcode == "load" for index in node.args)
    return any(access.strides[-1] for access in accesses_in(index_nodes))


# Reductions


def is_long_column_reduction(nest: LoopNest) -> bool:
    """Return whether a nest whose last loop is not reduced is so large that it should be read in memory order."""
    rows = estimate(nest.shape[max(nest.reduced)]) if nest.reduced else 0
    has_bools = any(store.value.dtype.kind == "b" for store in nest.stores)
    if has_bools or rows <= MAX_SHORT_COLUMN_ROWS:
        return False
    return estimate(nest.shape[-1]) >= _MIN_COLUMNS_PER_ROW and not _is_statically_smaller(nest, LONG_REDUCTION)


def is_memory_bound_row_reduction(nest: LoopNest) -> bool:
    """Return whether the nest only reduces contiguous rows, and waits for memory more than it computes."""
    only_reduces = len(nest.stores) == 1 and nest.stores[0].combine is not None
    reduces_last_axis = len(nest.shape) - 1 in nest.reduced
    is_contiguous = all(estimate(access.strides[-1]) <= 1 for access in nest.reads())
    is_memory_bound = estimate(nest.size) >= _CORE_CACHE_ELEMENTS and rows_at_once(nest) > 1
    return only_reduces and reduces_last_axis and is_contiguous and is_memory_bound


def rows_at_once(nest: LoopNest) -> int:
    """Return the number of rows that a long reduction reads at a time. Only a cheap reduction gains from several."""
    return MAX_ROWS_AT_ONCE if cost(nest.nodes) <= _MAX_MEMORY_BOUND_COST else 1


# Streaming stores and prefetching


def _outgrows_cache(bytes_written: int, bytes_read: int) -> bool:
    """Return whether a result would be evicted from the cache before anything reads it.

    Such a result is better written with streaming stores, because an ordinary store first fetches the cache line that
    it overwrites. The inputs count for at most twice the result, so that a small result always stays in the cache.
    """
    return bytes_written + min(bytes_read, 2 * bytes_written) > LAST_LEVEL_CACHE_BYTES


def streamed_writes(kernel: Kernel, target: Target) -> list[Access]:
    """Return the writes that should use streaming stores. They must be contiguous, and every vector must be aligned.

    A kernel with symbolic sizes tests the size and the alignment of these writes when it runs.
    """
    read_buffers = {access.buffer for access in kernel.reads()}
    contiguous_writes = [
        (nest, access)
        for nest in kernel.nests
        if not _is_statically_smaller(nest, _CORE_CACHE_ELEMENTS) and not nest.reduced and not nest.is_ordered
        for access in nest.writes()
        if access.strides[-1] == 1 and access.buffer not in read_buffers and access.buffer not in kernel.locals
    ]
    if kernel_sizes(kernel):
        # A row-by-row kernel prefetches each result that it does not stream, so it could not choose at run time.
        return [access for _, access in contiguous_writes] if len(kernel.nests) == 1 else []
    bytes_read = sum(estimate(buffer.nbytes) for buffer in read_buffers)
    streamed = []
    for nest, access in contiguous_writes:
        if type(access.offset) is Size:
            continue
        itemsize = access.buffer.dtype.itemsize
        alignment = math.gcd(access.offset, vector_width(nest, target), *access.strides[:-1]) * itemsize
        if alignment % ALIGNMENT == 0 and _outgrows_cache(nest.size * itemsize, bytes_read):
            streamed.append(access)
    return streamed


Prefetch = tuple[Access, int]  # Stands for the memory that lies this many elements after the access's current element.


def prefetches(kernel: Kernel, streamed: Collection[Access]) -> tuple[LoopNest, list[Prefetch]]:
    """Return the nest of a row-by-row kernel that computes most, and the memory that this nest should prefetch.

    The nest prefetches the next row of each input and the current row of each output, so that the other nests do not
    wait for memory.
    """
    costliest_nest = max(kernel.nests, key=lambda nest: estimate(nest.size) * cost(nest.nodes))
    if estimate(costliest_nest.size) < _CORE_CACHE_ELEMENTS or len(costliest_nest.shape) != 2:
        return costliest_nest, []
    distances = {access: access.strides[0] for access in kernel.reads()}
    distances |= {access: 0 for access in kernel.writes() if access not in streamed}
    distances = {access: distance for access, distance in distances.items() if access.buffer not in kernel.scratch}
    dense_strides = (costliest_nest.shape[1], 1)
    dense_prefetches = [(access, distance) for access, distance in distances.items() if access.strides == dense_strides]
    return costliest_nest, dense_prefetches


# Tasks


class TaskSplit(NamedTuple):
    """A split of the loop `axis` into `tasks` tasks, each of which runs up to `chunk` iterations.

    The fields are symbolic if the kernel's extents are. `axis` is then one of the `candidate_axes`.
    """

    axis: int
    chunk: int
    tasks: int
    candidate_axes: tuple[int, ...]


def count_tasks(work: int) -> int:
    return max(min(work // _MIN_TASK_WORK, MAX_TASKS), 1)


def split_into_tasks(kernel: Kernel, target: Target) -> TaskSplit | None:
    """Return how threads share the kernel, or None if it always runs as a single task."""
    first = kernel.nests[0]
    last_axis = len(first.shape) - 1
    work = sum(nest.size * element_cost(nest) for nest in kernel.nests)
    axes = [axis for axis in range(len(first.shape)) if axis not in first.reduced]
    max_tasks = MAX_TASKS
    if first.is_ordered:
        axes = [axis for axis in axes if first.is_parallel_axis(axis)]
        # Every task of a scatter reads all the indices, so more tasks than threads would only repeat that work.
        max_tasks = min(max_tasks, threads.active_count())
    is_dynamic = type(work) is Size
    if not axes or max_tasks < 2 or (not is_dynamic and count_tasks(work) < 2):
        return None
    if is_dynamic and len(axes) > 1 and type(first.shape[axes[-1]]) is int and first.shape[axes[-1]] < COLUMN_BLOCK:
        axes.pop()  # A short inner loop is faster with constant bounds.

    # A chunk of the last axis consists of whole vectors, or of whole blocks of columns.
    grains = dict.fromkeys(axes, 1)
    if last_axis in axes:
        has_column_blocks = len(kernel.nests) == 1 and is_long_column_reduction(first)
        grains[last_axis] = COLUMN_BLOCK if has_column_blocks else vector_width(first, target)
    extents = [first.shape[axis] for axis in axes]
    choose = _split_chooser(tuple(grains.items()), max_tasks)
    axis, chunk, tasks = (derive(field, work, *extents, low=0) for field in choose)
    return TaskSplit(axis, chunk, tasks, tuple(axes) if is_dynamic else (axis,))


@cache
def _split_chooser(grains: tuple[tuple[int, int], ...], max_tasks: int) -> list[Callable[..., int]]:
    """Return three functions of `(work, *extents)`, which give the `axis`, `chunk` and `tasks` of a `TaskSplit`.

    `grains` has a pair `(axis, grain)` for each axis that may be split. A chunk of that axis is a multiple of `grain`.
    """

    @lru_cache(1)
    def choose(work: int, *extents: int) -> tuple[int, int, int]:
        wanted_tasks = min(count_tasks(work), max_tasks)
        grain_counts = [max(-(-extent // grain), 1) for extent, (_, grain) in zip(extents, grains, strict=True)]
        # Split the outermost axis that allows enough tasks, or else the axis that allows most.
        choice = max(range(len(grains)), key=lambda n: min(grain_counts[n], ENOUGH_TASKS))
        axis, grain = grains[choice]
        grains_per_task = -(-grain_counts[choice] // wanted_tasks)
        return axis, grains_per_task * grain, -(-grain_counts[choice] // grains_per_task)

    return [lambda *sizes, field=field: choose(*sizes)[field] for field in range(3)]
