"""Decisions that suit a CPU: how wide the vectors are, how memory is walked, and how work is shared out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wengert.backends.cpu import threads
from wengert.backends.cpu.instructions import is_library_call
from wengert.backends.cpu.machine import Target
from wengert.backends.cpu.mathlib import POLYNOMIALS
from wengert.compiler.kernels import Access, Kernel, LoopNest, access_of, cost
from wengert.compiler.memory import ALIGNMENT
from wengert.core.ir.scalar import walk

_TASK_WORK = 1 << 16  # instructions on single elements: some microseconds, which pays for handing the task over
MOST_TASKS = 64
LONG_REDUCTION = 1 << 16
COLUMNS = 4096  # that a long reduction of columns takes at a time
_BEYOND_CACHE = 1 << 19  # elements that no longer fit the cache of one core
_WORTH_UNROLLING = 4096  # elements; for fewer, the longer code costs more to compile than it ever saves
# Instructions for each element, up to which a kernel waits for memory, is quick to compile, and has registers to spare.
_IDLE, _LIGHT, _ROOMY = 12, 40, 120
_LAST_CACHE = 24 << 20  # bytes that a kernel can expect to keep in the outermost cache


def calls_library(nest: LoopNest) -> bool:
    return any(is_library_call(x.opcode, x.dtype) and x.opcode not in POLYNOMIALS for x in nest.nodes)


def lanes(nest: LoopNest, target: Target) -> int:
    """How many steps of the last loop run at once. Several registers' worth hides the latency of each instruction."""
    nodes = nest.nodes
    if not nest.shape:
        return 1
    if nest.is_ordered and not nest.is_parallel_axis(len(nest.shape) - 1):
        return 1
    floats = [node.dtype.itemsize for node in nodes if node.dtype.kind == "f"]
    native = target.vector_bytes // max(floats or [node.dtype.itemsize for node in nodes])
    work = cost(nodes)
    jumps = any(abs(access.strides[-1]) > 1 for access in nest.accesses()) or any(
        any(a.strides[-1] for a in map(access_of, walk(x.args)) if a) for x in nodes if x.opcode == "load"
    )
    is_heavy = calls_library(nest) or jumps or nest.size < _WORTH_UNROLLING or work > _ROOMY
    repays_compiling = work <= _LIGHT or nest.size >= _BEYOND_CACHE
    unroll = 1 if is_heavy else 4 if repays_compiling and len(nest.stores) <= 2 else 2
    return min(native * unroll, 64, 1 << (nest.shape[-1] - 1).bit_length())


def sums_by_rows(nest: LoopNest) -> bool:
    """Whether a reduction whose last loop is free is long enough to add several rows at a time."""
    rows = nest.shape[max(nest.reduced)] if nest.reduced else 0
    has_bools = any(store.value.dtype.kind == "b" for store in nest.stores)
    return rows > 16 and nest.shape[-1] >= 8 and nest.size >= LONG_REDUCTION and not has_bools


def abreast(nest: LoopNest) -> int:
    """How many rows a long reduction takes at a time. Only one that computes little gains from several."""
    return 4 if cost(nest.nodes) <= _IDLE else 1


def folds_abreast(nest: LoopNest) -> bool:
    """Whether it folds along its last loop, and waits for memory more than it computes."""
    only_folds = len(nest.stores) == 1 and len(nest.shape) - 1 in nest.reduced and nest.stores[0].combine is not None
    in_order = all(abs(x.strides[-1]) <= 1 for x in nest.reads())
    return only_folds and in_order and nest.size >= _BEYOND_CACHE and abreast(nest) > 1


def outgrows_cache(written: int, read: int) -> bool:
    """Whether a result of so many bytes is better written past the cache. A small one never is, whatever is read.

    It would be pushed out before it is read, and an ordinary store first fetches the line that it overwrites.
    """
    return written + min(read, 2 * written) > _LAST_CACHE


def streamed(kernel: Kernel, target: Target) -> list[Access]:
    """The results for which that holds. Each is written in whole vectors, which the allocator has aligned."""
    read, found = {x.buffer for x in kernel.reads()}, []
    traffic = sum(buffer.nbytes for buffer in read)
    for nest in [nest for nest in kernel.nests if nest.size >= _BEYOND_CACHE and not (nest.reduced or nest.is_ordered)]:
        for x in [x for x in nest.writes() if x.strides[-1] == 1 and x.buffer not in read.union(kernel.locals)]:
            size, step = x.buffer.dtype.itemsize, math.gcd(x.offset, lanes(nest, target), *x.strides[:-1])
            found += [x] * (step * size % ALIGNMENT == 0 and outgrows_cache(nest.size * size, traffic))
    return found


def ahead(kernel: Kernel, streamed: Sequence[Access]) -> tuple[LoopNest, list[tuple[Access, int]]]:
    """Of nests that run row by row, the one that computes most; and the memory that would keep the others waiting.

    That is the next row of what is read, and this row of what is written.
    """
    busiest = max(kernel.nests, key=lambda nest: nest.size * cost(nest.nodes))
    if busiest.size < _BEYOND_CACHE or len(busiest.shape) != 2:
        return busiest, []
    wanted = {x: x.strides[0] * x.buffer.dtype.itemsize for x in kernel.reads()}
    wanted |= {x: 0 for x in kernel.writes() if x not in streamed}
    return busiest, [(x, bytes) for x, bytes in wanted.items() if x.strides == (busiest.shape[1], 1)]


class Split(NamedTuple):
    """Each of `tasks` runs `chunk` steps of the loop `axis`."""

    axis: int
    chunk: int
    tasks: int


def tasks_for(work: int) -> int:
    return max(min(work // _TASK_WORK, MOST_TASKS), 1)


def split(kernel: Kernel, target: Target) -> Split | None:
    first = kernel.nests[0]
    wanted = tasks_for(sum(nest.size * (2 + cost(nest.nodes)) for nest in kernel.nests))
    free = [axis for axis in range(len(first.shape)) if axis not in first.reduced]
    if first.is_ordered:  # each task goes through all the indices
        free, wanted = [axis for axis in free if first.is_parallel_axis(axis)], min(wanted, threads.active_count())
    if wanted < 2 or not free:
        return None
    grain = {axis: lanes(first, target) if axis == len(first.shape) - 1 else 1 for axis in free}
    if len(kernel.nests) == 1 and free[-1] == len(first.shape) - 1 and sums_by_rows(first):
        grain[free[-1]] = COLUMNS
    steps = {axis: math.ceil(first.shape[axis] / grain[axis]) for axis in free}
    axis = max(free, key=lambda axis: min(steps[axis], 8))
    chunk = math.ceil(steps[axis] / wanted) * grain[axis]
    return Split(axis, chunk, math.ceil(first.shape[axis] / chunk))
