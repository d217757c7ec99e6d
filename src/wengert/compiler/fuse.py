"""Fuses loop nests with each other: first those with the same loops, then those that work on the same rows."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable

from wengert.compiler.kernels import (
    Access,
    Buffer,
    Kernel,
    Nest,
    Plan,
    Repeat,
    Step,
    Verify,
    access_of,
    buffers,
    is_observable,
    restride,
)
from wengert.core.ir.scalar import Expr, rewrite
from wengert.core.shapes import Shape

_REACH = 12  # steps that a nest may move up to join another
_MOST_NODES = 200
_MOST_BUFFERS = 16
_ROW_BYTES = 1 << 16  # what one row of a fused kernel may keep, so that it stays in cache
_MOST_NESTS = 8


def fuse(plan: Plan) -> Plan:
    return Plan(plan.inputs, plan.outputs, _fused(plan.steps, plan.outputs))


def _fused(steps: list[Step], outputs: list[Buffer]) -> list[Step]:
    steps = [Repeat(x.carry, _fused(x.body, x.carry), x.rounds) if isinstance(x, Repeat) else x for x in steps]
    steps = _without_dead_stores(_merge_siblings(steps), outputs)
    return _share_rows([_tidied(step) if isinstance(step, Nest) else step for step in steps], outputs)


def _merge_siblings(steps: list[Step]) -> list[Step]:
    """Nests over the same shape that touch a common buffer make one pass over memory."""
    merged: list[Step] = []
    written: dict[Buffer, int] = {}
    checked = -1
    for step in steps:
        position = len(merged)
        if isinstance(step, Nest) and step.fresh:
            earliest = max([position - _REACH, 0, *[written.get(access.buffer, 0) for access in step.reads()]])
            if any(node.opcode == "load" and node.args for node in step.nodes):
                earliest = max(earliest, checked + 1)  # no index is used before it is verified
            for candidate in reversed(range(earliest, position)):
                host = merged[candidate]
                if isinstance(host, Nest) and (both := _merged(host, step)):
                    merged[candidate], position = both, candidate
                    break
        if position == len(merged):
            merged.append(step)
        checked = position if isinstance(step, Verify | Repeat) else checked
        written.update((access.buffer, position) for access in step.writes())
    return merged


def _in_shape(nest: Nest, shape: Shape) -> Nest:
    """The nest in other loops over as many elements, if strides can walk those."""
    if nest.shape == shape or nest.size != math.prod(shape) or nest.reduced:
        return nest
    found = {x.strides: restride(x.strides, nest.shape, shape) for x in nest.accesses()}
    strides = {old: new for old, new in found.items() if new is not None}
    return nest.moved(shape, (), lambda x: x.restrided(strides[x.strides])) if strides == found else nest


def _merged(first: Nest, second: Nest) -> Nest | None:
    if {x.buffer for x in first.writes()} & {x.buffer for x in second.reads()}:
        second = _in_shape(second, first.shape)
    if (
        not first.fresh
        or first.shape != second.shape
        or (first.reduced and second.reduced not in (first.reduced, set()))
    ):
        return None
    ours, theirs = set(buffers(first)), set(buffers(second))
    if ours.isdisjoint(theirs) or len(ours | theirs) > _MOST_BUFFERS:
        return None
    nodes, outputs = second.nodes, {access.buffer for access in first.writes()}
    stored: dict[Hashable, Expr] = {store.access: store.value for store in first.stores if store.combine is None}
    loads = [node for node in nodes if (access := access_of(node)) and access.buffer in outputs]
    if len(first.nodes) + len(nodes) > _MOST_NODES or any(node.args or node.detail not in stored for node in loads):
        return None
    roots = rewrite(second.roots(), lambda node: stored.get(node.detail, node) if node.opcode == "load" else node)
    return Nest(first.shape, first.stores + second.with_roots(roots), first.reduced or second.reduced)


def _without_dead_stores(steps: list[Step], outputs: list[Buffer]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if isinstance(step, Nest):
            stores = [store for store in step.stores if store.access.buffer in needed]
            reduced = step.reduced if any(store.combine for store in stores) else frozenset()
            step = Nest(step.shape, stores, reduced, step.fresh)
        if is_observable(step) or any(access.buffer in needed for access in step.writes()):
            needed.update(access.buffer for access in step.reads())
            kept.append(step)
    return kept[::-1]


def _tidied(nest: Nest) -> Nest:
    """With each node once, as few loops as possible, and the loop that walks memory most closely last."""
    nodes: dict[Hashable, Expr] = {}
    roots = rewrite(nest.roots(), lambda x: nodes.setdefault((x.opcode, x.args, x.dtype, x.detail), x))
    nest = Nest(nest.shape, nest.with_roots(roots), nest.reduced, nest.fresh)
    accesses = nest.accesses()
    loops: list[tuple[int, int]] = []  # each as its last axis and its extent
    for axis, extent in enumerate(nest.shape):
        if extent == 1:
            continue
        outer = loops[-1][0] if loops else axis
        follows_on = all(access.strides[outer] == access.strides[axis] * extent for access in accesses)
        if loops and follows_on and (outer in nest.reduced) == (axis in nest.reduced):
            extent *= loops.pop()[1]
        loops.append((axis, extent))

    def jumps(loop: tuple[int, int]) -> int:
        return sum(abs(access.strides[loop[0]]) > 1 for access in accesses + nest.writes())

    if loops and not nest.is_ordered:
        closest = min(reversed(loops), key=jumps)
        loops.sort(key=lambda loop: loop == closest)
    reduced = [n for n, (axis, _) in enumerate(loops) if axis in nest.reduced]
    shape = tuple(extent for _, extent in loops)
    return nest.moved(shape, reduced, lambda access: access.restrided(access.strides[axis] for axis, _ in loops))


def _share_rows(steps: list[Step], outputs: list[Buffer]) -> list[Step]:
    """A reduction along rows and the nests that follow it run row by row, while the row is in cache."""
    grouped: list[Step] = []
    for step in steps:
        last = grouped[-1] if grouped else None
        if isinstance(step, Nest) and isinstance(last, Kernel) and (nest := _by_rows(step, last)):
            last.nests.append(nest)
        else:
            grouped.append(Kernel([step]) if isinstance(step, Nest) else step)
    users = Counter(itertools.chain(outputs, *[set(buffers(step)) for step in grouped]))
    for step in grouped:
        if isinstance(step, Kernel) and len(step.nests) > 1:
            rows = step.nests[0].shape[0]
            for buffer in [access.buffer for access in step.writes() if users[access.buffer] == 1]:
                if sum(local.nbytes for local in (*step.locals, buffer)) <= _ROW_BYTES * rows:
                    step.locals[buffer] = buffer.size // rows
    return grouped


def _by_rows(nest: Nest, kernel: Kernel) -> Nest | None:
    """`nest` with the kernel's rows as its first loop, if each row then reads only what the same row has written."""
    first = kernel.nests[0]
    if first.reduced != {1} or len(first.shape) != 2 or 8 * first.shape[1] > _ROW_BYTES:
        return None
    rows = first.shape[0]
    if not (first.fresh and nest.fresh) or len(kernel.nests) >= _MOST_NESTS or not nest.shape or 0 in nest.reduced:
        return None
    if len(nest.shape) == 1 and nest.size > rows and nest.size % rows == 0:
        length = nest.size // rows
        nest = nest.moved(
            (rows, length), (), lambda access: access.restrided([access.strides[0] * length, *access.strides])
        )
    if nest.shape[0] != rows:
        return None
    inside = {access.buffer for access in kernel.writes()}
    loads = [(node, access) for node in nest.nodes if (access := access_of(node)) and access.buffer in inside]
    if not loads or any(node.args or not _stays_in_row(access, nest) for node, access in loads):
        return None
    return nest if all(_stays_in_row(access, x) for x in (first, nest) for access in x.writes()) else None


def _stays_in_row(access: Access, nest: Nest) -> bool:
    row, *strides = access.strides
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, nest.shape[1:], strict=True)]
    lowest, highest = (access.offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return row * nest.shape[0] == access.buffer.size and lowest >= 0 and highest < row
