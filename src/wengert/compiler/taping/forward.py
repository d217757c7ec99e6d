"""Traces the forward pass of a nest of loops and branches, which pushes the values that each `BlockPlan` asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from wengert.compiler.taping.planning import BlockPlan
from wengert.compiler.window_ops import read_for
from wengert.core.debug_hooks import active_hooks
from wengert.core.ir.program import Atom, Equation, Literal, Var, apply_op
from wengert.core.values import Value
from wengert.interpreters.control.branch import branch
from wengert.interpreters.control.loop import Loop, run_counting_loop, run_loop
from wengert.ops.tape import Push


def read_atom(values: Mapping[Var, Value], atom: Atom) -> Value:
    return atom.value if isinstance(atom, Literal) else values[atom]


def apply_equation(equation: Equation, args: list[Value]) -> list[Value]:
    """Apply the equation's op to `args`, in such a way that a profile shows the user's line."""
    return equation.apply_at_location(apply_op, equation.op, args) if active_hooks else apply_op(equation.op, args)


def run_forward(plan: BlockPlan, args: Sequence[Value]) -> dict[Var, Value]:
    """Apply the equations of the plan's block to `args`, and return the values of all variables."""
    program = plan.block.program
    values: dict[Var, Value] = {}

    def define(variables: Sequence[Var], results: Sequence[Value]) -> None:
        for var, value in zip(variables, results, strict=True):
            values[var] = value
            if var in plan.array_tapes:
                Push(plan.array_tapes[var])(value)

    define(program.inputs, args)
    for position, equation in enumerate(program.equations):
        op, atoms, variables = equation
        operands = [read_atom(values, atom) for atom in atoms]
        if position in plan.overwritten:
            define([plan.overwritten[position]], [read_for(op)(operands[0], *operands[2:])])
        if position not in plan.reversed_positions:
            define(variables, apply_equation(equation, operands))
        elif not isinstance(op, Loop):
            define(
                variables,
                branch([partial(_outputs, child) for child in plan.children[position]], operands[0], operands[1:]),
            )
        elif position in plan.trip_counts:
            step = partial(_outputs, plan.children[position][0])
            define([*variables, plan.trip_counts[position]], run_counting_loop(step, operands, op.num_carry))
        else:
            define(variables, run_loop(partial(_outputs, plan.children[position][0]), operands, op.trip_count))
    if plan.parent is not None and plan.pushed_scalars:
        Push(plan.scalar_tape)(*[values[var] for var in plan.pushed_scalars])
    return values


def _outputs(plan: BlockPlan, args: list[Value]) -> list[Value]:
    values = run_forward(plan, args)
    return [read_atom(values, atom) for atom in plan.block.program.outputs]
