"""Checks that a program is well formed, so that a bug in a pass is reported by that pass and not by a later one.

Set the environment variable `WENGERT_VERIFY=1`, before wengert is imported, to check the result of tracing and of every
pass. The test suite does so. `wengert.compiler.verifier` checks the kernel IR under the same switch.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol, runtime_checkable

from wengert.core.ir.program import Atom, Equation, Program, Var, format_program, variables_in
from wengert.core.op import MultiOp, Op
from wengert.core.sizes.numbers import open_scopes
from wengert.core.values import ArrayType

ENABLED = os.environ.get("WENGERT_VERIFY") == "1"
_CONTEXT_LINES = 3  # An error shows this many lines before and after the faulty one.

# Programs are immutable, so a loop body that passes through many transforms has to be checked only once.
_verified_programs: weakref.WeakSet[Program] = weakref.WeakSet()


class VerificationError(AssertionError):
    """A pass has produced malformed IR. This is a bug in wengert, not in the user's code."""

    @classmethod
    def at_line(cls, pass_name: str, problem: str, lines: Sequence[str], position: int) -> VerificationError:
        """Return an error that names the pass, and shows `lines[position]` among its neighbors."""
        nearby = range(max(position - _CONTEXT_LINES, 0), min(position + _CONTEXT_LINES + 1, len(lines)))
        excerpt = []
        for index in nearby:
            marker = "> " if index == position else "  "
            excerpt += [marker + line for line in lines[index].splitlines()]
        return cls("\n".join([f"invalid IR after {pass_name}: {problem}", *excerpt]))


@runtime_checkable
class HasBodyTypes(Protocol):
    """An op, such as a scan, whose nested program has other types than the op's own operands and results."""

    def body_types(
        self, operands: Sequence[ArrayType], results: Sequence[ArrayType]
    ) -> tuple[list[ArrayType], list[ArrayType]]:
        """Return the input types and the output types that the nested program must have."""


def check_pass(pass_name: str, result: Program, original: Program | None = None) -> Program:
    """Return the `result` of a pass, after verifying it if the verifier is switched on."""
    if ENABLED:
        verify_program(result, pass_name, original)
    return result


def verify_program(program: Program, pass_name: str, original: Program | None = None) -> None:
    """Raise `VerificationError` unless `program` is well formed.

    Each variable must be defined once, before it is used. The results of each equation must have the types that its
    op infers. The same goes for nested programs, whose inputs and outputs must also match the equation that holds them.

    Args:
        program: The program to check.
        pass_name: The pass that produced the program, for the error message.
        original: The program that the pass was given, if the pass has to keep the input and output types.
    """

    def error(problem: str, line: int) -> VerificationError:
        return VerificationError.at_line(pass_name, problem, format_program(program), line)

    return_line = len(program.equations) + 1
    if original is not None:
        if problem := _type_mismatch("the inputs", _types(program.inputs), _types(original.inputs)):
            raise error(problem, 0)
        if problem := _type_mismatch("the outputs", _types(program.outputs), _types(original.outputs)):
            raise error(problem, return_line)
    if program in _verified_programs:
        return
    defined = set(program.inputs)
    if len(defined) < len(program.inputs):
        raise error("an input is listed twice", 0)
    for line, equation in enumerate(program.equations, 1):
        if problem := _definition_problem(equation, defined) or _type_problem(equation):
            raise error(problem, line)
        defined.update(equation.results)
        if isinstance(equation.op, MultiOp):
            for nested in _nested_programs(equation.op):
                if problem := _nested_type_problem(equation, nested):
                    raise error(problem, line)
                verify_program(nested, f"{pass_name}, inside {equation.op.name}")
    if not defined.issuperset(variables_in(program.outputs)):
        raise error("an output is never defined", return_line)
    _verified_programs.add(program)


def _definition_problem(equation: Equation, defined: set[Var]) -> str | None:
    if not defined.issuperset(equation.reads()):
        return f"{equation.op.name} uses a variable that is not defined before it"
    if not defined.isdisjoint(equation.results) or len(set(equation.results)) < len(equation.results):
        return f"{equation.op.name} defines a variable a second time"
    return None


def _type_problem(equation: Equation) -> str | None:
    op, operands = equation.op, _types(equation.args)
    try:
        inferred = [_infer(op, operands)] if isinstance(op, Op) else op.infer(operands)
    except (TypeError, ValueError, IndexError) as error:
        return f"{op.name} rejects operands of types {_format_types(operands)}: {error}"
    results = _types(equation.results)
    return None if results == inferred else _type_mismatch(f"the results of {op.name}", results, inferred)


def _infer(op: Op, operands: Sequence[ArrayType]) -> ArrayType:
    # During a trace with symbols, skip the cache: hashing a symbolic size would pin it.
    return op.infer(*operands) if open_scopes else _cached_infer(op, *operands)


@lru_cache(maxsize=4096)
def _cached_infer(op: Op, *operands: ArrayType) -> ArrayType:
    """Return the op's result type. Successive passes ask about mostly the same equations, hence the cache."""
    return op.infer(*operands)


def _nested_programs(op: MultiOp) -> Sequence[Program]:
    """Return the `programs` of a loop or a branch, or the `program` of a call.

    The classes of these ops belong to a higher layer, so they are recognized by their attributes.
    """
    program: Program | None = getattr(op, "program", None)
    programs: Sequence[Program] = getattr(op, "programs", ())
    return programs if program is None else [program]


def _nested_type_problem(equation: Equation, nested: Program) -> str | None:
    op, inputs, outputs = equation.op, _types(equation.args), _types(equation.results)
    if isinstance(op, HasBodyTypes):
        inputs, outputs = op.body_types(inputs, outputs)
    elif len(inputs) == len(nested.inputs) + 1 and not inputs[0].shape and inputs[0].dtype.kind in "biu":
        inputs = inputs[1:]  # The first operand of a branch selects the program, and is not passed to it.
    input_problem = _type_mismatch(f"the inputs of the program in {op.name}", _types(nested.inputs), inputs)
    return input_problem or _type_mismatch(f"the outputs of the program in {op.name}", _types(nested.outputs), outputs)


def _types(atoms: Iterable[Atom]) -> list[ArrayType]:
    return [atom.type for atom in atoms]


def _type_mismatch(subject: str, actual: list[ArrayType], expected: list[ArrayType]) -> str | None:
    if actual == expected:
        return None
    return f"{subject} have types {_format_types(actual)}, but should have {_format_types(expected)}"


def _format_types(types: Iterable[ArrayType]) -> str:
    return f"({', '.join(map(str, types))})"
