"""Pushes slices toward the inputs, so that each op computes only the part of its result that is used.

For example, `exp(x)[:2]` becomes `exp(x[:2])`. A backward walk finds the bounding box of the used elements of each
variable. The program is then traced again, with each op restricted to the box of its result.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wengert.compiler.simplify import DeduplicatingInterpreter
from wengert.core.debug_hooks import active_hooks
from wengert.core.ir.program import Atom, Equation, Literal, Program
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import Size, provably_at_most
from wengert.core.sizes.ranges import Positions, between, length_of, positions
from wengert.core.values import Value
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import Broadcast, Reduction
from wengert.ops.contraction import Matmul
from wengert.ops.dynamic_slicing import DynamicSlice
from wengert.ops.pointwise import Elementwise
from wengert.ops.shaping import Reshape, Transpose, inverse_permutation
from wengert.ops.slicing import Slice, Window, full_window, subwindow, window_shape

BoundingBox = tuple[Positions, ...]  # For each axis, a range of indices with step 1.


class _NarrowedOp(NamedTuple):
    """An op that computes `result_box` of an equation's result from `arg_boxes` of the equation's arguments."""

    op: Op | MultiOp
    arg_boxes: Sequence[BoundingBox]
    result_box: BoundingBox | None  # None if the equation is left as it is.


def narrow(program: Program) -> Program:
    """Return a program with the same outputs, whose ops skip the elements that later slices would discard."""
    narrowed_ops = _narrow_ops(program)
    if all(result_box is None or isinstance(op, Slice) for op, _, result_box in narrowed_ops):
        return program  # No op that computes anything would get smaller.

    interpreter = DeduplicatingInterpreter("narrow")
    apply = interpreter.fold_or_stage

    def replay_narrowed(args: list[Value]) -> list[Value]:
        # For each variable, the part of it that has been computed, and the box that this part covers.
        parts: dict[Atom, tuple[Value, BoundingBox]] = {
            var: (x, full_window(x.shape)) for var, x in zip(program.inputs, args, strict=True)
        }

        def read(atom: Atom, needed_box: BoundingBox) -> Value:
            value, box = (atom.value, full_window(atom.type.shape)) if isinstance(atom, Literal) else parts[atom]
            return value if box == needed_box else Slice(_relative_to(needed_box, box))(value)

        for equation, (op, arg_boxes, result_box) in zip(program.equations, narrowed_ops, strict=True):
            operands = list(map(read, equation.args, arg_boxes))
            results = equation.apply_at_location(apply, op, operands) if active_hooks else apply(op, operands)
            for var, value in zip(equation.results, results, strict=True):
                parts[var] = value, full_window(value.shape) if result_box is None else result_box
        return [read(atom, full_window(atom.type.shape)) for atom in program.outputs]

    input_types = [var.type for var in program.inputs]
    return trace_to_program(replay_narrowed, input_types, interpreter).pruned()


def _narrow_ops(program: Program) -> list[_NarrowedOp]:
    """Walk backward from the outputs, and return the narrowed form of each equation's op, in program order."""
    used_boxes: dict[Atom, BoundingBox] = {atom: full_window(atom.type.shape) for atom in program.outputs}
    narrowed_ops = []
    for equation in reversed(program.equations):
        box = used_boxes.get(equation.results[0]) if equation.results else None
        narrowed = None
        if box is not None and all(map(length_of, box)):  # No range of the box is empty.
            is_partly_used = box != full_window(equation.results[0].type.shape)
            # A slice needs only part of its argument, even if all of its result is used.
            if is_partly_used or isinstance(equation.op, Slice):
                narrowed = _restrict_to_box(equation, box)
        if narrowed is None:
            narrowed = _NarrowedOp(equation.op, [full_window(atom.type.shape) for atom in equation.args], None)
        narrowed_ops.append(narrowed)
        for atom, arg_box in zip(equation.args, narrowed.arg_boxes, strict=True):
            used_boxes[atom] = tuple(map(_union, used_boxes.get(atom, arg_box), arg_box, atom.type.shape))
    return narrowed_ops[::-1]


def _restrict_to_box(equation: Equation, box: BoundingBox) -> _NarrowedOp | None:
    """Return the op that computes a nonempty `box` of the equation's result, or None if there is no such op."""
    op = equation.op
    shapes = [atom.type.shape for atom in equation.args]
    match op:
        case Elementwise():
            return _NarrowedOp(op, [_box_before_broadcast(box, shape) for shape in shapes], box)
        case Broadcast():
            return _NarrowedOp(Broadcast(window_shape(box)), [_box_before_broadcast(box, shapes[0])], box)
        case Transpose():
            return _NarrowedOp(op, [tuple(box[axis] for axis in inverse_permutation(op.axes))], box)
        case Matmul():
            contracted = between(0, shapes[0][-1])
            return _NarrowedOp(op, [(*box[:-1], contracted), (*box[:-2], contracted, box[-1])], box)
        case Reduction():
            kept_ranges = iter([indices for axis, indices in enumerate(box) if not (op.keepdims and axis in op.axes)])
            arg_box = tuple(between(0, n) if axis in op.axes else next(kept_ranges) for axis, n in enumerate(shapes[0]))
            return _NarrowedOp(op, [arg_box], box)
        case DynamicSlice():
            return _NarrowedOp(DynamicSlice(subwindow(op.window, box), op.axes), list(map(full_window, shapes)), box)
        case Slice():
            window = subwindow(op.window, box)
            arg_box = tuple(map(_enclosing_range, window, shapes[0]))
            return _NarrowedOp(Slice(_relative_to(window, arg_box)), [arg_box], box)
        case Reshape():
            old_box = _box_before_reshape(box, op.shape, shapes[0])
            return None if old_box is None else _NarrowedOp(Reshape(window_shape(box)), [old_box], box)
    return None


def _box_before_broadcast(box: BoundingBox, shape: Shape) -> BoundingBox:
    """Return the box of an array of `shape` that is needed for `box` of its broadcast."""
    trailing_ranges = box[len(box) - len(shape) :]
    return tuple(range(1) if size == 1 else indices for size, indices in zip(shape, trailing_ranges, strict=True))


def _box_before_reshape(box: BoundingBox, new_shape: Shape, old_shape: Shape) -> BoundingBox | None:
    """Return the same elements as a box in `old_shape`, or None if `box` slices an axis that the reshape changes."""
    old_box = list(full_window(old_shape))
    unmatched_axes = {axis for axis, indices in enumerate(box) if indices != between(0, new_shape[axis])}
    old_axes = [axis for axis, size in enumerate(old_shape) if size != 1]
    new_axes = [axis for axis, size in enumerate(new_shape) if size != 1]
    for direction in (1, -1):  # Pair up the leading axes of equal size, and then the trailing ones.
        for old_axis, new_axis in zip(old_axes[::direction], new_axes[::direction], strict=False):
            if old_shape[old_axis] != new_shape[new_axis]:
                break
            old_box[old_axis] = box[new_axis]
            unmatched_axes.discard(new_axis)
    return None if unmatched_axes else tuple(old_box)


def _enclosing_range(index: int | Positions, size: int) -> Positions:
    """Return a range with step 1 that contains an index, or a range of indices, of an axis of `size`."""
    if isinstance(index, int):
        return positions(index, 1)
    length = length_of(index)
    if type(length) is Size and abs(index.step) > 1:  # The range may be empty, and then has no last index.
        return between(0, size)
    last = index.start + (length - 1) * index.step
    return between(index.start, last + 1) if index.step > 0 else between(last, index.start + 1)


def _union(a: Positions, b: Positions, size: int) -> Positions:
    """Return a range that contains both ranges. If two symbolic bounds cannot be compared, use the axis's bound."""
    start = a.start if provably_at_most(a.start, b.start) else b.start if provably_at_most(b.start, a.start) else 0
    stop = a.stop if provably_at_most(b.stop, a.stop) else b.stop if provably_at_most(a.stop, b.stop) else size
    return between(start, stop)


def _relative_to(window: Sequence[int | Positions], box: BoundingBox) -> Window:
    """Return `window` with its indices counted from the first corner of `box`."""
    starts = [indices.start for indices in box]
    return tuple(
        index - start if isinstance(index, int) else positions(index.start - start, length_of(index), index.step)
        for index, start in zip(window, starts, strict=True)
    )
