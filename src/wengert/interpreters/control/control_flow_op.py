"""The base class of the ops that hold the programs of a loop or a branch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Self

import numpy as np

from wengert.core.ir.program import Program
from wengert.core.op import MultiOp, Operation
from wengert.core.sizes.substitution import SizeMap, map_sizes
from wengert.core.values import Value, type_of
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.flat_transforms import (
    replay_predicated,
)
from wengert.interpreters.staging import trace_to_program


class ControlFlowOp(MultiOp):
    """An op that holds programs: a `Loop`, a `Scan` or a `Branch`.

    In every subclass, an argument that is appended to the op's arguments becomes the last input of each program.
    """

    may_hold_sizes = True

    def __init__(self, *programs: Program) -> None:
        self.programs = programs
        self.can_fail = any(program.can_fail for program in programs)
        self.has_effects = any(program.has_effects for program in programs)

    @property
    def body(self) -> Program:
        return self.programs[0]

    @property
    def is_remat(self) -> bool:
        """Whether the op comes from `remat`, and so exists only to be recomputed in the backward pass."""
        return False

    def with_programs(self, transform: Callable[[Program], Program]) -> Self:
        """Return a copy of this op in which `transform` has been applied to each program."""
        op = copy.copy(self)
        ControlFlowOp.__init__(op, *map(transform, self.programs))
        return op

    def map_sizes(self, replace: SizeMap) -> Self:
        old_fields = list(vars(self).values())
        if (new_fields := map_sizes(old_fields, replace)) is old_fields:
            return self
        op = copy.copy(self)
        vars(op).update(zip(vars(self), new_fields, strict=True))
        return op

    def for_recompute(self) -> Self:
        return self.with_programs(Program.for_recompute) if self.has_effects else self

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        def add_predicate_input(program: Program) -> Program:
            types = [*[var.type for var in program.inputs], type_of(is_active)]
            return trace_to_program(lambda values: replay_predicated(values[-1], program, values[:-1]), types)

        return self.with_programs(add_predicate_input)(*args, is_active)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        # Imported here to avoid a cycle: the rules look into nested ops and build scans, so they import all subclasses.
        from wengert.interpreters.control.batch_rules import batch_control_flow

        return batch_control_flow(self, args, batched, axis_name)

    def describe(self) -> str:
        listings = [str(program).replace("\n", "\n    ") for program in self.programs]
        return self.name + "".join("{" + listing + "}" for listing in listings)


def evaluate_compiled(op: MultiOp, args: Sequence[np.ndarray]) -> Sequence[Value]:
    """Compile a program that consists of `op` alone, and run it on the CPU."""
    program = trace_to_program(lambda values: op(*values), [type_of(x) for x in args])
    return Call(program, label=op.name).evaluate(args)


def subprograms(op: Operation) -> Sequence[Program]:
    """Return the programs that a control flow op or a staged custom function holds. Other ops hold none."""
    if isinstance(op, ControlFlowOp):
        return op.programs
    return [op.program] if isinstance(op, Custom) and op.program else []


def walk_ops(program: Program) -> Iterator[Operation]:
    """Yield every op of `program`, including the ops inside its loops, branches and custom functions."""
    for op, _, _ in program.equations:
        yield op
        for inner_program in subprograms(op):
            yield from walk_ops(inner_program)
