"""Finds the operands whose buffers an equation can reuse, and the reads that an update in place does not disturb."""

from collections.abc import Sequence

from wengert.compiler.kernels import Buffer
from wengert.core.ir.program import Atom, Equation, Program
from wengert.core.sizes.numbers import provably_at_most
from wengert.core.sizes.ranges import Positions, length_of
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.loop import Loop
from wengert.ops.contraction import AddProduct
from wengert.ops.dynamic_slicing import DynamicUpdate, ShiftedWindowOp
from wengert.ops.gathering import Scatter
from wengert.ops.shaping import Reshape
from wengert.ops.slicing import Slice, Update


def _previous_versions(program: Program) -> dict[Atom, Atom]:
    """Map each result that can stay in the buffer of an operand to that operand.

    The operand is called the result's previous *version*. `taping/blocks.py` follows fewer ops, because it has to undo
    each write, while this map only guides the choice of buffers.
    """
    previous: dict[Atom, Atom] = {}
    for op, args, results in program.equations:
        if isinstance(op, Update | DynamicUpdate | Scatter | AddProduct | Reshape | Loop):
            previous.update(zip(results, args, strict=False))
        elif isinstance(op, Branch):
            previous.update((results[result], args[1 + operand]) for result, operand in updated_operands(op).items())
    return previous


def _versions_of(atom: Atom, previous: dict[Atom, Atom]) -> list[Atom]:
    """Return `atom` and all of its previous versions, of which the oldest comes last."""
    versions = [atom]
    while versions[-1] in previous:
        versions.append(previous[versions[-1]])
    return versions


def updated_operands(op: Branch) -> dict[int, int]:
    """Map the position of a result to the position of an input that some branch returns there, unchanged or updated."""
    operands: dict[int, int] = {}
    for program in op.programs:
        previous = _previous_versions(program)
        input_positions: dict[Atom, int] = {var: position for position, var in enumerate(program.inputs)}
        for result, output in enumerate(program.outputs):
            operand = input_positions.get(_versions_of(output, previous)[-1])
            if operand is not None and operand not in operands.values():
                operands.setdefault(result, operand)
    return operands


def find_destinations(program: Program, results: Sequence[Buffer]) -> dict[Atom, Buffer]:
    """Map each version of a body's outputs to the buffer among `results` in which that output has to end up."""
    previous = _previous_versions(program) if results else {}
    destinations: dict[Atom, Buffer] = {}
    for output, buffer in zip(program.outputs, results, strict=False):
        for version in _versions_of(output, previous):
            destinations.setdefault(version, buffer)
    return destinations


def reads_no_other_element(read: Equation, write: Equation) -> bool:
    """Return whether a loop over two windows of the same shape never reads an element that another iteration writes.

    A *window* is the part of an array that a slice selects. The loop reads the window of `read` and writes that of
    `write`. That is safe if the windows are disjoint along some axis. It is also safe if they differ only along axes on
    which both have a single position, as `x[i]` and `x[j]` do: they are then either the same or disjoint.
    """
    if read.args[0] is not write.args[0]:
        return False
    are_aligned = True
    for (a, a_offset), (b, b_offset) in zip(_axes_of(read), _axes_of(write), strict=True):
        (a_low, a_high), (b_low, b_high) = _span(a), _span(b)
        if a_offset is b_offset and (provably_at_most(a_high + 1, b_low) or provably_at_most(b_high + 1, a_low)):
            return True
        are_aligned &= (a_low == a_high and b_low == b_high) or (a_offset is b_offset and a == b)
    return are_aligned


def _axes_of(equation: Equation) -> list[tuple[int | Positions, Atom | None]]:
    """Return, for each axis, the window's index or range, and the operand that shifts it at run time, or None."""
    op, args, _ = equation
    assert isinstance(op, Slice | Update | ShiftedWindowOp)
    offsets = dict(zip(op.axes[::-1], args[::-1], strict=False)) if isinstance(op, ShiftedWindowOp) else {}
    return [(part, offsets.get(axis)) for axis, part in enumerate(op.window)]


def _span(part: int | Positions) -> tuple[int, int]:
    """Return the lowest and the highest position of a nonempty part of a window."""
    if isinstance(part, int):
        return part, part
    last = part.start + (length_of(part) - 1) * part.step
    return (part.start, last) if part.step > 0 else (last, part.start)
