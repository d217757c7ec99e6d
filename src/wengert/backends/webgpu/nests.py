"""Renders loop nests as shaders. There are three kinds of nest: elementwise, scatter and reduction.

A *loop nest* has one loop for each axis of its `shape`. Its body evaluates a graph of scalar expressions (its *nodes*),
and writes the results with its `stores`. A store with a `combine` opcode reduces over the axes in `nest.reduced`. A
store with a `dynamic_offset` is a scatter. A *dispatch* is one launch of a shader. Each buffer that a shader uses takes
one or more *bindings*, of which a GPU allows only a few.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from wengert.backends.webgpu import scalars
from wengert.backends.webgpu.shader import THREADS, Counters, Dispatch, Limits, Shader
from wengert.compiler.kernels import (
    Access,
    Buffer,
    LoopNest,
    Store,
    accesses_in,
    dense_access,
    load,
    reduction_identity,
)
from wengert.core.ir.scalar import Expr, rewrite, walk

_TERMS_PER_THREAD = 64  # In a reduction, a thread ordinarily combines this many elements (*terms*) in a loop.
_CHUNKS_WHEN_SATURATED = 16  # The chunks per result to aim for, if the results of a reduction alone saturate the GPU.
_SATURATING_THREADS = 1 << 14  # This many threads keep a GPU busy.
_MAX_REDUCTION_SIZE = 2**31 - 2**24  # With more terms or results, a 32-bit index could overflow.

# Some drivers silently end a thread's loops after 65,535 iterations in total, including those in called functions.
_ITERATION_BUDGET = 1 << 15
# The software implementations of these opcodes contain loops, which count toward that limit.
_OPCODES_WITH_LOOPS = ("divide", "fmod", "sqrt", "pow", "log", "log1p")
_MAX_ITERATIONS_PER_OPCODE = 140


def dispatches(nest: LoopNest, limits: Limits) -> Iterator[Dispatch]:
    """Yield the dispatches that run `nest`, in order."""
    for part in _split_to_fit_bindings(nest, limits):
        if part.reduced:
            yield from _render_reduction(part, limits)
        elif part.is_ordered:  # Two iterations may write the same element.
            yield from _render_scatter(part, limits)
        else:
            yield _render_elementwise(part, limits)


def _max_iterations_per_thread(nest: LoopNest) -> int:
    """Return how many iterations of `nest` one thread can run within the drivers' limit on loops."""
    looping_nodes = sum(node.opcode in _OPCODES_WITH_LOOPS for node in nest.nodes)
    return max(_ITERATION_BUDGET // (1 + _MAX_ITERATIONS_PER_OPCODE * looping_nodes), 1)


# Splitting a nest that uses too many buffers


def _split_to_fit_bindings(nest: LoopNest, limits: Limits) -> Iterator[LoopNest]:
    """Yield nests that together do the work of `nest`, and that each leave a binding free for the renderer's own use.

    The stores are separated first. If that is not enough, subexpressions are computed into temporary buffers.
    """
    while _count_bindings(nest.accesses(), limits) >= limits.max_bindings:
        if len(nest.stores) > 1 and nest.is_sole_writer:  # No other step writes this nest's buffers.
            for store in nest.stores:
                reduced = nest.reduced if store.combine else frozenset()
                yield from _split_to_fit_bindings(LoopNest(nest.shape, [store], reduced), limits)
            return
        node = _best_node_to_precompute(nest, limits)
        if node is None and len(nest.stores) > 1:
            yield from _store_through_temporaries(nest, limits)
            return
        if node is None:
            break
        temporary = dense_access(Buffer(node.dtype, nest.size), nest.shape)
        yield LoopNest(nest.shape, [Store(temporary, node)])
        nest = _replace_node(nest, node, load(temporary))
    yield nest


def _store_through_temporaries(nest: LoopNest, limits: Limits) -> Iterator[LoopNest]:
    """Split a nest that may read memory that it writes, by computing all expressions before the first store."""
    temporaries = [dense_access(Buffer(root.dtype, nest.size), nest.shape) for root in nest.roots()]
    for temporary, root in zip(temporaries, nest.roots(), strict=True):
        yield from _split_to_fit_bindings(LoopNest(nest.shape, [Store(temporary, root)]), limits)
    for store in nest.with_roots(map(load, temporaries)):
        yield replace(nest, stores=[store])


def _count_bindings(accesses: Iterable[Access], limits: Limits) -> int:
    return sum(map(limits.page_count, {access.buffer for access in accesses if access.buffer.size}))


def _best_node_to_precompute(nest: LoopNest, limits: Limits) -> Expr | None:
    """Return the node that saves the most bindings if a separate nest computes it, or None if no node saves any."""
    written = {access.buffer for access in nest.writes()}
    scores = {}
    for node in nest.nodes:
        reads = accesses_in(walk([node]))
        read_bindings = _count_bindings(reads, limits)
        result_bindings = limits.page_count(Buffer(node.dtype, nest.size))
        saving = read_bindings - result_bindings
        fits = read_bindings + result_bindings < limits.max_bindings
        if saving > 0 and fits and written.isdisjoint(access.buffer for access in reads):
            scores[node] = saving, node.depth
    return max(scores, key=scores.__getitem__, default=None)


def _replace_node(nest: LoopNest, old: Expr, new: Expr) -> LoopNest:
    roots = rewrite(nest.roots(), lambda node: new if node is old else node)
    return replace(nest, stores=nest.with_roots(roots))


# Elementwise nests and scatters


def _emit_iteration(shader: Shader, nest: LoopNest, counters: Counters) -> dict[Expr, str]:
    """Emit the nest's expressions and the stores that do not reduce. Return the variable that holds each node."""
    variables = shader.evaluate(nest.roots(), counters)
    for access, value, combine, dynamic_offset in nest.stores:
        if combine is None:
            position = shader.position(access, counters, None if dynamic_offset is None else variables[dynamic_offset])
            shader.store(access.buffer, position, variables[value])
    return variables


def _render_elementwise(nest: LoopNest, limits: Limits) -> Dispatch:
    """Give each iteration a thread of its own."""
    shader = Shader(limits)
    index = shader.global_thread_index()
    with shader.block(f"if {index} < {nest.size}"):
        _emit_iteration(shader, nest, shader.unravel(index, dict(enumerate(nest.shape))))
    return shader.dispatch(math.ceil(nest.size / THREADS))


def _render_scatter(nest: LoopNest, limits: Limits) -> Iterator[Dispatch]:
    """Give all iterations that might write the same element to one thread, which runs them in order.

    If those iterations exceed the drivers' limit on loops, they are spread over consecutive dispatches.
    """
    parallel_axes = {axis: size for axis, size in enumerate(nest.shape) if nest.is_parallel_axis(axis)}
    serial_axes = {axis: size for axis, size in enumerate(nest.shape) if axis not in parallel_axes}
    thread_count = math.prod(parallel_axes.values())
    step_count = math.prod(serial_axes.values())
    max_steps = _max_iterations_per_thread(nest)
    for start in range(0, step_count, max_steps):
        shader = Shader(limits)
        index = shader.global_thread_index()
        first = shader.load_parameter(start) if step_count > max_steps else "0"
        with shader.block(f"if {index} < {thread_count}"):
            counters = shader.unravel(index, parallel_axes)
            with shader.block(f"for (var step = {first}; step < min({first} + {max_steps}, {step_count}); step++)"):
                _emit_iteration(shader, nest, counters | shader.unravel("step", serial_axes))
        yield shader.dispatch(math.ceil(thread_count / THREADS))


# Reductions


class _ReductionSchedule(NamedTuple):
    """How the work of a reduction is divided among threads.

    The terms of each result are cut into chunks. Several threads of one workgroup each reduce a share of a chunk, and
    then combine their accumulators in shared memory.

    Attributes:
        chunk_size: The number of terms in a chunk.
        threads_per_chunk: The number of threads for each chunk, which is a power of two.
        threads_are_adjacent: Whether the threads of a chunk are neighbours. Otherwise neighbouring threads work
            on neighbouring results. The choice makes neighbouring threads read neighbouring elements.
    """

    chunk_size: int
    threads_per_chunk: int
    threads_are_adjacent: bool

    @property
    def chunks_per_group(self) -> int:
        return THREADS // self.threads_per_chunk


def _schedule_reduction(nest: LoopNest, result_count: int, term_count: int) -> _ReductionSchedule:
    is_saturated = result_count >= _SATURATING_THREADS
    terms_per_thread = _TERMS_PER_THREAD
    if is_saturated:  # More chunks would add no parallelism, and their partial results would take memory.
        terms_per_thread = max(terms_per_thread, math.ceil(term_count / _CHUNKS_WHEN_SATURATED))
    terms_per_thread = min(terms_per_thread, _max_iterations_per_thread(nest))

    reduces_last_axis = len(nest.shape) - 1 in nest.reduced
    # A thread is worth having if it gets at least 4 terms. If the last axis is kept, a workgroup's threads are first
    # spread over neighbouring results, and a chunk may use the threads that remain, or 8 if that is more.
    useful_threads = term_count // 4 if reduces_last_axis or not is_saturated else 1
    max_threads = THREADS if reduces_last_axis else max(THREADS // (1 << result_count.bit_length()), 8)
    threads_per_chunk = min(1 << max(useful_threads.bit_length() - 1, 0), max_threads)  # A power of two.
    return _ReductionSchedule(threads_per_chunk * terms_per_thread, threads_per_chunk, reduces_last_axis)


def _render_reduction(nest: LoopNest, limits: Limits) -> Iterator[Dispatch]:
    """Reduce each chunk of terms. If a result has several chunks, further dispatches reduce their partial results."""
    kept_axes = {axis: size for axis, size in enumerate(nest.shape) if axis not in nest.reduced}
    reduced_axes = {axis: size for axis, size in enumerate(nest.shape) if axis in nest.reduced}
    result_count = math.prod(kept_axes.values())
    term_count = math.prod(reduced_axes.values())
    if max(result_count, term_count) > _MAX_REDUCTION_SIZE:
        raise ValueError(
            f"WebGPU cannot reduce {term_count:,} terms into each of {result_count:,} results, because both numbers "
            f"must be at most {_MAX_REDUCTION_SIZE:,}; reduce the tensor in smaller pieces"
        )
    schedule = _schedule_reduction(nest, result_count, term_count)
    chunk_size, threads_per_chunk = schedule.chunk_size, schedule.threads_per_chunk
    chunks_per_group = schedule.chunks_per_group
    chunks_per_result = math.ceil(term_count / chunk_size)
    total_chunks = result_count * chunks_per_result
    reductions = [store for store in nest.stores if store.combine]

    shader = Shader(limits)
    if schedule.threads_are_adjacent:
        thread_in_chunk, chunk_in_group = shader.let(f"thread % {threads_per_chunk}"), f"thread / {threads_per_chunk}"
    else:
        thread_in_chunk, chunk_in_group = shader.let(f"thread / {chunks_per_group}"), f"thread % {chunks_per_group}"
    global_chunk = shader.let(f"group * {chunks_per_group} + {chunk_in_group}")
    # A thread beyond the last chunk cannot return early, because every thread has to reach the barriers.
    is_active = shader.let(f"{global_chunk} < {total_chunks}")
    chunk = shader.let(f"{global_chunk} / {result_count}")
    counters = shader.unravel(f"{global_chunk} % {result_count}", kept_axes)

    identities = [reduction_identity(str(store.combine), store.value.dtype) for store in reductions]
    accumulators = [shader.let(scalars.constant(identity), "var") for identity in identities]
    stop = shader.let(f"select(0, min({term_count}, ({chunk} + 1) * {chunk_size}), {is_active})")
    first_term = f"{chunk} * {chunk_size} + {thread_in_chunk}"
    with shader.block(f"for (var term = {first_term}; term < {stop}; term += {threads_per_chunk})"):
        variables = _emit_iteration(shader, nest, counters | shader.unravel("term", reduced_axes))
        for store, accumulator in zip(reductions, accumulators, strict=True):
            _emit_accumulate(shader, store, accumulator, variables[store.value])
    if threads_per_chunk > 1:
        scratch = shader.shared_array("vec2u", THREADS)
        for store, accumulator in zip(reductions, accumulators, strict=True):
            _emit_tree_reduction(shader, store, accumulator, schedule, thread_in_chunk, scratch)

    partial_results = [Buffer(store.value.dtype, total_chunks) for store in reductions]
    with shader.block(f"if {is_active} && {thread_in_chunk} == 0"):
        for store, accumulator, buffer in zip(reductions, accumulators, partial_results, strict=True):
            if chunks_per_result > 1:
                shader.store(buffer, global_chunk, accumulator)
            else:
                shader.store(store.access.buffer, shader.position(store.access, counters), accumulator)
    yield shader.dispatch(math.ceil(total_chunks / chunks_per_group))

    if chunks_per_result > 1:
        shape = (chunks_per_result, *kept_axes.values())
        for store, buffer in zip(reductions, partial_results, strict=True):
            target = store.access.with_strides([0, *[store.access.strides[axis] for axis in kept_axes]])
            final_store = Store(target, load(dense_access(buffer, shape)), store.combine)
            yield from _render_reduction(LoopNest(shape, [final_store], frozenset([0])), limits)


def _emit_accumulate(shader: Shader, store: Store, accumulator: str, term: str) -> None:
    shader.emit(f"{accumulator} = {scalars.apply_opcode(str(store.combine), store.value.dtype, [accumulator, term])};")


def _emit_tree_reduction(
    shader: Shader, store: Store, accumulator: str, schedule: _ReductionSchedule, thread_in_chunk: str, scratch: str
) -> None:
    """Emit a tree reduction through the shared array `scratch`, which leaves a chunk's result in its first thread."""
    dtype = store.value.dtype
    component = "" if scalars.word_count(dtype) == 2 else ".x"
    thread_stride = 1 if schedule.threads_are_adjacent else schedule.chunks_per_group
    half = schedule.threads_per_chunk // 2
    while half:
        shader.emit(f"{scratch}[thread]{component} = {scalars.to_bits(accumulator, dtype)};", "workgroupBarrier();")
        with shader.block(f"if {thread_in_chunk} < {half}"):
            partner = f"{scratch}[thread + {half * thread_stride}]{component}"
            _emit_accumulate(shader, store, accumulator, shader.let(scalars.from_bits(partner, dtype)))
        shader.emit("workgroupBarrier();")
        half //= 2
