"""Fuses loop nests with each other, to save passes over memory. Lowering has already inlined the elementwise ops.

1. Nests with the same loops that use a common buffer are merged into one nest.
2. Stores that nothing reads any more are removed.
3. The loops of each nest are collapsed and reordered.
4. A reduction along rows and the nests that use its result become one kernel, which finishes each row while that row
   is in cache. Softmax and layer normalization are typical cases.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Set
from dataclasses import replace

from wengert.compiler.kernels import (
    STEP_DATAFLOW,
    Access,
    BindSize,
    BoundsCheckStep,
    Buffer,
    Conditional,
    Kernel,
    LoopNest,
    Plan,
    Step,
    TapeStep,
    WhileLoop,
    access_of,
    buffers_of,
    index_range,
    is_observable,
)
from wengert.compiler.reshaping import reshape_mapping
from wengert.core.ir.scalar import Expr, rewrite
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import bounds, estimate, exact_quotient, is_symbolic, provably_at_most

_MAX_MERGE_DISTANCE = 12  # A nest moves up by at most this many steps to join another nest.
_MAX_NODES_PER_NEST = 200
_MAX_BUFFERS_PER_NEST = 16
_MAX_NESTS_PER_KERNEL = 8
_MAX_ROW_BYTES = 1 << 16  # The data that a kernel keeps for one row must fit in cache.


def fuse(plan: Plan) -> Plan:
    """Return the plan with its nests fused, and each of them wrapped in a `Kernel`."""
    return Plan(plan.inputs, plan.outputs, _fuse_steps(plan.steps, plan.outputs))


def _fuse_steps(steps: list[Step], outputs: list[Buffer]) -> list[Step]:
    pushed = [buffer for step in steps if isinstance(step, TapeStep) and step.is_push for buffer in step.buffers]
    outputs = outputs + pushed
    steps = _merge_nests(list(map(_fuse_inside, steps)))
    steps = STEP_DATAFLOW.liveness(steps, outputs, must_run=is_observable, trim=_remove_dead_stores).steps
    steps = [_simplify_loops(_deduplicate_nodes(step)) if isinstance(step, LoopNest) else step for step in steps]
    return _group_into_kernels(steps, outputs)


def _fuse_inside(step: Step) -> Step:
    if isinstance(step, WhileLoop):
        return replace(step, body=_fuse_steps(step.body, step.carry))
    if isinstance(step, Conditional):
        return Conditional(step.index, [_fuse_steps(steps, step.results) for steps in step.branches], step.results)
    return step


def _merge_nests(steps: list[Step]) -> list[Step]:
    """Merge each nest into the nearest compatible earlier nest, without moving it ahead of the writes that it reads."""
    merged: list[Step] = []
    last_write: dict[Buffer, int] = {}  # Positions in `merged`, like `last_check`.
    last_check = last_binding = -1
    for step in steps:
        position = len(merged)
        if isinstance(step, LoopNest) and step.is_sole_writer:
            inputs_ready = max([last_write.get(access.buffer, 0) for access in step.reads()], default=0)
            earliest = max(inputs_ready, last_binding + 1, position - _MAX_MERGE_DISTANCE)
            has_gather = any(node.opcode == "load" and node.args for node in step.nodes)  # `args` is a dynamic offset.
            if has_gather:
                earliest = max(earliest, last_check + 1)  # A gather must not move ahead of the check of its indices.
            for candidate in reversed(range(earliest, position)):
                earlier_step = merged[candidate]
                if isinstance(earlier_step, LoopNest) and (combined := _try_merge(earlier_step, step)):
                    merged[candidate] = combined
                    position = candidate
                    break
        if position == len(merged):
            merged.append(step)
        if isinstance(step, BoundsCheckStep | WhileLoop | Conditional):
            last_check = position
        elif isinstance(step, BindSize | TapeStep):
            last_binding = position
        last_write.update((access.buffer, position) for access in step.writes())
    return merged


def _reshape_if_possible(nest: LoopNest, shape: Shape) -> LoopNest:
    """Return `nest` as loops over `shape` if strides can express that, and otherwise unchanged."""
    if nest.shape == shape or nest.size != math.prod(shape) or nest.reduced:
        return nest
    translate = reshape_mapping(nest.accesses(), nest.shape, shape)
    return nest if translate is None else nest.reindexed(shape, (), translate)


def _try_merge(first: LoopNest, second: LoopNest) -> LoopNest | None:
    """Return one nest that does the work of both, or None if that is impossible or would save nothing.

    `second` may read a result of `first` only at the element that the same iteration stores. That load is replaced
    by the stored expression.
    """
    first_outputs = {access.buffer for access in first.writes()}
    if any(access.buffer in first_outputs for access in second.reads()):
        second = _reshape_if_possible(second, first.shape)
    if not first.is_sole_writer or first.shape != second.shape:
        return None
    if first.reduced and second.reduced and first.reduced != second.reduced:
        return None
    first_buffers = set(buffers_of(first))
    second_buffers = set(buffers_of(second))
    if first_buffers.isdisjoint(second_buffers) or len(first_buffers | second_buffers) > _MAX_BUFFERS_PER_NEST:
        return None
    if len(first.nodes) + len(second.nodes) > _MAX_NODES_PER_NEST:
        return None
    stored: dict[Hashable, Expr] = {store.access: store.value for store in first.stores if store.combine is None}
    dependent_loads = [node for node in second.nodes if (access := access_of(node)) and access.buffer in first_outputs]
    # A load with `args` has a dynamic offset, so it may read any element.
    if any(node.args or node.detail not in stored for node in dependent_loads):
        return None
    roots = rewrite(second.roots(), lambda node: stored.get(node.detail, node) if node.opcode == "load" else node)
    return LoopNest(first.shape, first.stores + second.with_roots(roots), first.reduced or second.reduced)


def _remove_dead_stores(step: Step, needed: Set[Buffer]) -> Step:
    """Return `step` without the stores to buffers that are not `needed` after it."""
    if not isinstance(step, LoopNest):
        return step
    stores = [store for store in step.stores if store.access.buffer in needed]
    reduced = step.reduced if any(store.combine for store in stores) else frozenset()
    return LoopNest(step.shape, stores, reduced, step.is_sole_writer)


def _deduplicate_nodes(nest: LoopNest) -> LoopNest:
    """Eliminate common subexpressions, which inlining and merging have introduced."""
    unique_nodes: dict[Hashable, Expr] = {}
    roots = rewrite(nest.roots(), lambda x: unique_nodes.setdefault((x.opcode, x.args, x.dtype, x.detail), x))
    return LoopNest(nest.shape, nest.with_roots(roots), nest.reduced, nest.is_sole_writer)


def _simplify_loops(nest: LoopNest) -> LoopNest:
    """Collapse adjacent loops where strides allow, and move the loop with the most contiguous accesses innermost."""
    accesses = nest.accesses()
    extents: dict[int, int] = {}  # The extent of each new loop, by the innermost old axis that it covers.
    previous = None
    for axis, extent in enumerate(nest.shape):
        if extent == 1:
            continue
        if (
            previous is not None
            and (previous in nest.reduced) == (axis in nest.reduced)
            and all(access.strides[previous] == access.strides[axis] * extent for access in accesses)
        ):
            extent *= extents.pop(previous)
        extents[axis] = extent
        previous = axis

    def count_noncontiguous(axis: int) -> int:
        return sum(estimate(access.strides[axis]) > 1 for access in accesses + nest.writes())  # Stores count twice.

    axes = list(extents)
    if axes and not nest.is_ordered:
        innermost = min(reversed(axes), key=count_noncontiguous)
        axes.remove(innermost)
        axes.append(innermost)
    shape = tuple(extents[axis] for axis in axes)
    reduced = [position for position, axis in enumerate(axes) if axis in nest.reduced]
    return nest.reindexed(shape, reduced, lambda access: access.with_strides(access.strides[axis] for axis in axes))


def _group_into_kernels(steps: list[Step], outputs: list[Buffer]) -> list[Step]:
    """Wrap each nest in a kernel. A nest joins the kernel before it if the two can run row by row."""
    grouped: list[Step] = []
    for step in steps:
        previous = grouped[-1] if grouped else None
        if isinstance(step, LoopNest) and isinstance(previous, Kernel) and (nest := _align_with_rows(step, previous)):
            previous.nests.append(nest)
        else:
            grouped.append(Kernel([step]) if isinstance(step, LoopNest) else step)
    user_counts = Counter(itertools.chain(outputs, *[set(buffers_of(step)) for step in grouped]))
    for step in grouped:
        if isinstance(step, Kernel) and len(step.nests) > 1:
            _make_private_buffers_local(step, user_counts)
    return grouped


def _make_private_buffers_local(kernel: Kernel, user_counts: Counter[Buffer]) -> None:
    """Keep only one row of each buffer that no other step uses: on the stack if the row fits, or else in the buffer."""
    rows = kernel.nests[0].shape[0]
    for buffer in [access.buffer for access in kernel.writes() if user_counts[access.buffer] == 1]:
        row_size = exact_quotient(buffer.size, rows)
        if row_size is None:
            continue
        row_bytes = sum(size * local.dtype.itemsize for local, size in (kernel.locals | {buffer: row_size}).items())
        if not is_symbolic([row_size]) and row_bytes <= _MAX_ROW_BYTES:
            kernel.locals[buffer] = row_size
        else:
            kernel.scratch.add(buffer)


def _align_with_rows(nest: LoopNest, kernel: Kernel) -> LoopNest | None:
    """Return `nest` with the kernel's rows as its first loop, or None if it cannot join the kernel.

    The kernel must start with a reduction along rows that fit in cache. The nest must read some result of the kernel,
    and each of its rows may read only what the kernel wrote for the same row.
    """
    first = kernel.nests[0]
    if first.reduced != {1} or len(first.shape) != 2:
        return None
    rows, row_length = first.shape
    least_row_bytes = 8 * bounds(row_length)[0]  # At up to 8 bytes an element.
    if least_row_bytes > _MAX_ROW_BYTES or len(kernel.nests) >= _MAX_NESTS_PER_KERNEL:
        return None
    if not (first.is_sole_writer and nest.is_sole_writer) or not nest.shape or 0 in nest.reduced:
        return None
    length = exact_quotient(nest.size, rows)
    if len(nest.shape) == 1 and length is not None and length != 1:  # Split a collapsed loop again.
        nest = nest.reindexed(
            (rows, length), (), lambda access: access.with_strides([access.strides[0] * length, *access.strides])
        )
    if nest.shape[0] != rows:
        return None
    kernel_outputs = {access.buffer for access in kernel.writes()}
    loads = [(node, access) for node in nest.nodes if (access := access_of(node)) and access.buffer in kernel_outputs]
    if not loads or any(node.args or not _stays_in_row(access, nest) for node, access in loads):
        return None
    return nest if all(_stays_in_row(access, x) for x in (first, nest) for access in x.writes()) else None


def _stays_in_row(access: Access, nest: LoopNest) -> bool:
    """Return whether iteration `i` of the nest's first loop touches only row `i` of the buffer."""
    row_size, *inner_strides = access.strides
    reach = index_range(access.offset, inner_strides, nest.shape[1:])
    if reach is None or row_size * nest.shape[0] != access.buffer.size:
        return False
    lowest, highest = reach
    return provably_at_most(0, lowest) and provably_at_most(highest, row_size - 1)
