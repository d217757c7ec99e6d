"""Pushes slices toward the inputs, so that each op computes only the box of its result that is used."""

from collections.abc import Sequence

from wengert.compiler.simplify import Sharing
from wengert.core.debug_hooks import active_hooks
from wengert.core.ir.program import Atom, Equation, Literal, Program, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import Broadcast, Reduction
from wengert.ops.contraction import Matmul
from wengert.ops.pointwise import Elementwise
from wengert.ops.shaping import Reshape, Transpose, inverse
from wengert.ops.slicing import Slice, Window, shape_of, whole

Box = tuple[range, ...]  # a window with steps of 1


def narrow(program: Program) -> Program:
    used: dict[Atom, Box] = {atom: whole(atom.type.shape) for atom in program.outputs}
    plans: list[tuple[Op | MultiOp, Sequence[Box], Box | None]] = []
    for equation in reversed(program.equations):
        box = used.get(equation.results[0])
        is_part = box is not None and all(box) and box != whole(equation.results[0].type.shape)
        plan = _restricted(equation, box) if box is not None and (is_part or isinstance(equation.op, Slice)) else None
        op, needs = plan or (equation.op, [whole(atom.type.shape) for atom in equation.args])
        plans.append((op, needs, box if plan else None))
        for atom, need in zip(equation.args, needs, strict=True):
            used[atom] = _hull(used.get(atom, need), need)
    if all(box is None or isinstance(op, Slice) for op, _, box in plans):
        return program

    def narrowed(args: list[Value]) -> list[Value]:
        held: dict[Atom, tuple[Value, Box]] = {}
        held.update((var, (x, whole(x.shape))) for var, x in zip(program.inputs, args, strict=True))

        def read(atom: Atom, need: Box) -> Value:
            value, box = (atom.value, whole(atom.type.shape)) if isinstance(atom, Literal) else held[atom]
            return value if box == need else Slice(_within(need, box))(value)

        for line, (op, needs, box) in zip(program.equations, reversed(plans), strict=True):
            values = list(map(read, line.args, needs))
            found = line.apply_at_location(apply_op, op, values) if active_hooks else apply_op(op, values)
            for var, value in zip(line.results, found, strict=True):
                held[var] = value, whole(value.shape) if box is None else box
        return [read(atom, whole(atom.type.shape)) for atom in program.outputs]

    return trace_to_program(narrowed, [var.type for var in program.inputs], Sharing()).pruned()


def _restricted(equation: Equation, box: Box) -> tuple[Op, list[Box]] | None:
    """The op that computes `box` of the result, and the box that it needs of each argument."""
    op, shapes = equation.op, [atom.type.shape for atom in equation.args]
    if not all(box):
        return None
    match op:
        case Elementwise():
            return op, [_before_broadcast(box, shape) for shape in shapes]
        case Broadcast():
            return Broadcast(shape_of(box)), [_before_broadcast(box, shapes[0])]
        case Transpose():
            return op, [tuple(box[axis] for axis in inverse(op.axes))]
        case Matmul():
            inner = range(shapes[0][-1])
            return op, [(*box[:-1], inner), (*box[:-2], inner, box[-1])]
        case Reduction():
            kept = iter([part for axis, part in enumerate(box) if not (op.keepdims and axis in op.axes)])
            return op, [tuple(range(size) if axis in op.axes else next(kept) for axis, size in enumerate(shapes[0]))]
        case Slice():
            parts = iter(box)
            window = [run if isinstance(run, int) else _part_of(run, next(parts)) for run in op.window]
            need = tuple(range(run, run + 1) if isinstance(run, int) else _hull_of(run) for run in window)
            return Slice(_within(window, need)), [need]
        case Reshape():
            need_before = _before_reshape(box, op.shape, shapes[0])
            return None if need_before is None else (Reshape(shape_of(box)), [need_before])
    return None


def _before_broadcast(box: Box, shape: Shape) -> Box:
    return tuple(
        range(1) if size == 1 else part for size, part in zip(shape, box[len(box) - len(shape) :], strict=True)
    )


def _before_reshape(box: Box, new: Shape, old: Shape) -> Box | None:
    """The same box in the old shape, if it cuts only axes that the reshape leaves as they are."""
    before, cut = list(whole(old)), {axis for axis, part in enumerate(box) if part != range(new[axis])}
    old_axes, new_axes = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    for direction in (1, -1):
        for old_axis, new_axis in zip(old_axes[::direction], new_axes[::direction], strict=False):
            if old[old_axis] != new[new_axis]:
                break
            before[old_axis] = box[new_axis]
            cut.discard(new_axis)
    return None if cut else tuple(before)


def _part_of(run: range, part: range) -> range:
    return run[part.start : part.stop]


def _hull_of(run: range) -> range:
    return range(min(run[0], run[-1]), max(run[0], run[-1]) + 1)


def _hull(a: Box, b: Box) -> Box:
    return tuple(range(min(x.start, y.start), max(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def _within(window: Sequence[int | range], box: Box) -> Window:
    """`window`, counted from the corner of `box`."""
    return tuple(
        run - part.start if isinstance(run, int) else range(run.start - part.start, run.stop - part.start, run.step)
        for run, part in zip(window, box, strict=True)
    )
