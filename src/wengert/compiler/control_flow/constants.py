"""Propagates constants through loops and branches, and bypasses the results that merely repeat an operand.

A constant here is an array whose elements are all the same, such as a mask that is true everywhere. The analysis is
optimistic: a carry counts as constant until some step is seen to change it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from wengert.compiler.window_ops import read_for
from wengert.core.ir.program import Atom, Equation, Literal, Program, Var
from wengert.core.op import no_fp_warnings
from wengert.core.sizes.numbers import provably_at_most
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.loop import Loop
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Broadcast, Sum
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate
from wengert.ops.gathering import Gather, Scatter, ScatterAdd
from wengert.ops.pointwise import Elementwise, where
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.slicing import Assemble, Slice, Update

Constant: TypeAlias = np.ndarray | None  # The value of every element, or None if the elements may vary.

# For each op on bools, the value of one operand that decides the result alone. The other value has no effect.
_DECIDING_VALUES: dict[object, bool] = {
    **dict.fromkeys([ew.logical_or, ew.bitwise_or, ew.add, ew.maximum], True),
    **dict.fromkeys([ew.logical_and, ew.bitwise_and, ew.multiply, ew.minimum], False),
}


def propagate_constants(program: Program) -> Program:
    """Return the program with constants as literals, unchanged carries as invariants, and repeated operands merged."""
    constants = _Constants()
    while constants.has_changed:
        constants.has_changed = False
        constants.visit(program, [None] * len(program.inputs))
    return _Rewriter(constants).rewrite(program, program.inputs)


def _common(values: Sequence[Constant]) -> Constant:
    """Return the constant that all `values` are, bit for bit, or None."""
    first = values[0]
    return (
        first if first is not None and all(x is not None and x.tobytes() == first.tobytes() for x in values) else None
    )


class _Constants:
    """The constant of each variable so far, or None if it varies. An entry can only change from a constant to None."""

    def __init__(self) -> None:
        self.values: dict[Atom, Constant] = {}
        self.has_changed = True

    def of(self, atom: Atom) -> Constant:
        return atom.value if isinstance(atom, Literal) and not atom.type.shape else self.values.get(atom)

    def _merge(self, variables: Sequence[Var], values: Sequence[Constant]) -> None:
        for var, value in zip(variables, values, strict=False):
            if (old := self.values.setdefault(var, value)) is not None and _common([old, value]) is None:
                self.values[var] = None
                self.has_changed = True

    def visit(self, program: Program, inputs: Sequence[Constant]) -> list[Constant]:
        """Sweep once over the program and its nested programs, and return the `Constant` of each output."""
        self._merge(program.inputs, inputs)
        for equation in program.equations:
            op, atoms, results = equation
            args = list(map(self.of, atoms))
            if isinstance(op, Loop):
                self._merge(op.body.inputs, self.visit(op.body, args))
                self._merge(results, list(map(self.of, op.body.inputs)))
            elif isinstance(op, Branch):
                for branch in op.programs if args[0] is None else [op.programs[int(args[0])]]:
                    self._merge(results, self.visit(branch, args[1:]))
            elif any(x is not None for x in args):
                self._merge(results, [_constant_result(equation, args)] * len(results))
            else:
                self._merge(results, [None] * len(results))
        return list(map(self.of, program.outputs))


def _constant_result(equation: Equation, args: Sequence[Constant]) -> Constant:
    op, atoms, results = equation
    is_bool = all(var.type.dtype.kind == "b" for var in results)
    match op:
        case Broadcast() | Reshape() | Transpose() | Slice() | DynamicSlice() | Gather():
            return args[0]
        case ScatterAdd():
            total, part = args[:2]
            return total if is_bool and (total or (part is not None and not part)) else None
        case Update() | DynamicUpdate() | Scatter():
            return _common(args[:2])
        case Assemble() if op.tiles:
            return _common(args)
        case Sum() if is_bool:
            return args[0] if not args[0] or provably_at_most(1, atoms[0].type.size) else None
        case Elementwise() if op is where:
            return _common(args[1:]) if args[0] is None else args[1 if args[0] else 2]
        case Elementwise() if op is not ew.pow:  # NumPy raises for some powers, which the program may never reach.
            known = [x for x in args if x is not None]
            if len(known) == len(args):
                return np.asarray(no_fp_warnings().run(op.evaluate, *known), results[0].type.dtype)
            if is_bool and op in _DECIDING_VALUES:
                return next((x for x in known if x == _DECIDING_VALUES[op]), None)
    return None


class _Rewriter:
    """Replaces the variables that equal a constant or another variable. Their equations are left as dead code."""

    def __init__(self, constants: _Constants) -> None:
        self.constants = constants
        self.aliases: dict[Atom, Atom] = {}
        self.producers: dict[Atom, Equation] = {}

    def _read(self, atoms: Sequence[Atom]) -> tuple[Atom, ...]:
        return tuple([self.aliases.get(atom, atom) for atom in atoms])

    def rewrite(self, program: Program, operands: Sequence[Atom]) -> Program:
        """Return the rewritten program. If several inputs receive the same operand, only the first input is read."""
        equations: list[Equation] = []

        def replace(var: Var, equal: Atom | None) -> None:
            if (value := self.constants.of(var)) is not None:
                equal = Literal(value)
            if equal is not None and equal.type != var.type:
                broadcast = Var(var.type)
                broadcast.location = var.location
                equations.append(Equation(Broadcast(var.type.shape), (equal,), (broadcast,)))
                self.constants.values[broadcast] = value
                equal = broadcast
            if equal is not None:
                self.aliases[var] = equal

        first_inputs: dict[Atom, Var] = {}
        for var, operand in zip(program.inputs, operands, strict=True):
            replace(var, first_inputs.setdefault(operand, var))
        for op, args, results in program.equations:
            equation, equal_atoms = self._rewrite_equation(Equation(op, self._read(args), results))
            equations.append(equation)
            for var in results:
                self.producers[var] = equation
                replace(var, equal_atoms.get(var))
        return Program(program.inputs, tuple(equations), self._read(program.outputs))

    def _rewrite_equation(self, equation: Equation) -> tuple[Equation, Mapping[Var, Atom]]:
        """Return the new equation, and the operand that each result equals after broadcasting, if there is one."""
        op, args, results = equation
        if isinstance(op, Loop):
            return self._rewrite_loop(op, args, results)
        if isinstance(op, Branch):
            programs = [self.rewrite(program, args[1:]) for program in op.programs]
            operands: dict[Atom, Atom] = {var: x for p in programs for var, x in zip(p.inputs, args[1:], strict=True)}
            sources = [{operands.get(program.outputs[n]) for program in programs} for n in range(len(results))]
            passed = {var: x for var, (x, *others) in zip(results, sources, strict=True) if x and not others}
            return Equation(Branch(*programs), args, results), passed
        operand = self._unchanged_operand(equation)
        return equation, {} if operand is None else {results[0]: operand}

    def _rewrite_loop(
        self, op: Loop, args: Sequence[Atom], results: Sequence[Var]
    ) -> tuple[Equation, Mapping[Var, Atom]]:
        """Turn each carry that the body returns unchanged into an invariant operand, except for the condition."""
        body = self.rewrite(op.body, [*op.body.inputs[: op.num_carry], *args[op.num_carry :]])
        unchanged = [n for n in range(1, op.num_carry) if body.outputs[n] is body.inputs[n]]
        carry = [n for n in range(op.num_carry) if n not in unchanged]
        order = [*carry, *unchanged, *range(op.num_carry, len(args))]
        body = Program(tuple(body.inputs[n] for n in order), body.equations, tuple(body.outputs[n] for n in carry))
        equation = Equation(Loop(body, op.trip_count), tuple(args[n] for n in order), tuple(results[n] for n in carry))
        return equation, {results[n]: args[n] for n in unchanged}

    def _unchanged_operand(self, equation: Equation) -> Atom | None:
        op, args, results = equation
        values = list(map(self.constants.of, args))
        if op is where and values[0] is not None:
            return args[1 if values[0] else 2]
        if isinstance(op, Elementwise) and op in _DECIDING_VALUES and results[0].type.dtype.kind == "b":
            is_neutral = [x is not None and x != _DECIDING_VALUES[op] for x in values]
            return args[1] if is_neutral[0] else args[0] if is_neutral[1] else None
        if isinstance(op, ScatterAdd) and results[0].type.dtype.kind == "b":
            return args[0] if values[1] is not None and not values[1] else None
        if isinstance(op, Update | DynamicUpdate) and (read := self.producers.get(args[1])):
            return args[0] if read.op == read_for(op) and read.args == (args[0], *args[2:]) else None
        return None
