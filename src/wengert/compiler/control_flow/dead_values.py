"""Removes the carries, results, operands and tape entries on which no output and no check depends.

A carry that feeds only itself is dead too, which no pass over a single program could tell.
"""

from collections.abc import Sequence
from itertools import compress

from wengert.core.ir.program import Atom, Equation, Program
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.loop import Loop
from wengert.ops.tape import LoopTape, Pop, Push


def remove_dead_values(program: Program) -> Program:
    liveness = _Liveness()
    count = -1
    while count < len(liveness.live):
        count = len(liveness.live)
        liveness.visit(program, [True] * len(program.outputs))
    return liveness.trim(program, [True] * len(program.inputs), [True] * len(program.outputs))


class _Liveness:
    """Finds the needed values. `live` holds variables, and a pair `(tape, n)` for field `n` of a tape's records."""

    def __init__(self) -> None:
        self.live: set[Atom | tuple[LoopTape, int]] = set()

    def _flags(self, atoms: Sequence[Atom]) -> list[bool]:
        return [atom in self.live for atom in atoms]

    def _must_run(self, equation: Equation) -> bool:
        return equation.op.can_fail or not self.live.isdisjoint(equation.results)

    def _live_operands_and_results(self, equation: Equation) -> tuple[list[bool], list[bool]]:
        """Return which operands and which results an equation that runs has to keep."""
        op, args, results = equation
        match op:
            case Loop():
                inputs = self._flags(op.body.inputs)
                carry = [n == 0 or inputs[n] or var in self.live for n, var in enumerate(results)]
                return carry + inputs[op.num_carry :], carry
            case Branch():
                operands = map(any, zip(*[self._flags(program.inputs) for program in op.programs], strict=True))
                return [True, *operands], self._flags(results)
            case Push():
                return [(op.tape, n) in self.live for n in range(len(args))], []
            case Pop():
                return [], [(op.tape, n) in self.live for n in range(len(results))]
        return [True] * len(args), [True] * len(results)

    def visit(self, program: Program, live_outputs: Sequence[bool]) -> None:
        """Sweep backward once over the program and its nested programs."""
        self.live.update(compress(program.outputs, live_outputs))
        for equation in filter(self._must_run, reversed(program.equations)):
            op, args, results = equation
            if isinstance(op, Loop | Branch):
                for inner in op.programs:
                    self.visit(inner, self._live_operands_and_results(equation)[1])
            elif isinstance(op, Pop):
                self.live.update((op.tape, n) for n, var in enumerate(results) if var in self.live)
            self.live.update(compress(args, self._live_operands_and_results(equation)[0]))

    def trim(self, program: Program, live_inputs: Sequence[bool], live_outputs: Sequence[bool]) -> Program:
        """Return the program without its dead inputs, equations and outputs."""
        equations = []
        for equation in filter(self._must_run, program.equations):
            op, args, results = equation
            live_args, live_results = self._live_operands_and_results(equation)
            if isinstance(op, Loop):
                op = Loop(self.trim(op.body, live_args, live_results), op.trip_count)
            elif isinstance(op, Branch):
                op = Branch(*[self.trim(inner, live_args[1:], live_results) for inner in op.programs])
            elif isinstance(op, Pop):
                op = Pop(op.tape, tuple(compress(op.types, live_results)))
            if not isinstance(op, Push | Pop) or any(live_args + live_results):
                equations.append(Equation(op, tuple(compress(args, live_args)), tuple(compress(results, live_results))))
        inputs, outputs = compress(program.inputs, live_inputs), compress(program.outputs, live_outputs)
        return Program(tuple(inputs), tuple(equations), tuple(outputs))
