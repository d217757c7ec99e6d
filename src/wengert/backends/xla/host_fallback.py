"""Runs a program that contains ops which XLA cannot compile, such as callbacks and most of LAPACK.

The program is partitioned at those ops. Each run of equations between them is compiled as an executable of its own,
and Python calls the executables and the host ops in turn. Each of these parts is a *stage*. An *atom* is a variable or
a literal of the program.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from wengert.backends.xla.render import needs_host
from wengert.core.devices import CPU
from wengert.core.dtypes import int64
from wengert.core.executable import Executable
from wengert.core.ir.analysis import dead_after
from wengert.core.ir.program import EQUATION_DATAFLOW, Atom, Equation, Literal, Program, variables_in
from wengert.core.ir.verifier import check_pass
from wengert.core.op import MultiOp, no_fp_warnings
from wengert.core.values import Value, concretize
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.control_flow_op import subprograms, walk_ops
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.placement import Accelerator
from wengert.interpreters.staging import trace_to_program
from wengert.ops.size_values import BoundedSize

_MAX_CACHED_SIZES = 1024


class PartitionedExecutable(Executable):
    """Runs the stages of a program in order. The memory of a donated input is never reused."""

    def __init__(self, device: Accelerator, program: Program) -> None:
        self.program = program
        self.stages = _compile_stages(device, program)
        self.dead_atoms = dead_after([(*stage.inputs, *stage.outputs) for stage in self.stages], program.outputs)
        used_atoms = [*[atom for stage in self.stages for atom in stage.inputs], *program.outputs]
        self.constants: dict[Atom, Value] = {x: device._upload(x.value) for x in used_atoms if isinstance(x, Literal)}

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        values = self.constants.copy()
        values.update(zip(self.program.inputs, inputs, strict=True))
        for stage, dead in zip(self.stages, self.dead_atoms, strict=True):
            results = stage.run([values[atom] for atom in stage.inputs])
            values.update(zip(stage.outputs, results, strict=True))
            for atom in dead:
                del values[atom]
        return [values[atom] for atom in self.program.outputs]


_StageFunction = Callable[[Sequence[Value]], list[Value]]


class _CompiledStage(NamedTuple):
    """A part of the program, ready to run on the values of `inputs`."""

    run: _StageFunction
    inputs: Sequence[Atom]
    outputs: Sequence[Atom]


def _contains_host_op(equation: Equation) -> bool:
    nested_ops = [op for program in subprograms(equation.op) for op in walk_ops(program)]
    return any(needs_host(op, replicated=False) for op in (equation.op, *nested_ops))


def _compile_host_equation(device: Accelerator, equation: Equation) -> _StageFunction:
    """Return a function that runs an equation whose op needs the host, or holds a program that does."""
    op = equation.op
    if isinstance(op, Loop):
        body = device._compile(op.body, {})

        def run_loop_in_python(inputs: Sequence[Value]) -> list[Value]:
            state = list(inputs)
            while concretize(state[0]):  # The first carry is the loop's condition.
                state[: op.num_carry] = body(state)
            return state[: op.num_carry]

        return run_loop_in_python
    if isinstance(op, Branch):
        branches = [device._compile(program, {}) for program in op.programs]
        return lambda inputs: branches[int(concretize(inputs[0]))](inputs[1:])
    if isinstance(op, Scan):
        return device._compile(trace_to_program(op.decompose, [atom.type for atom in equation.args]), {})
    assert isinstance(op, MultiOp)
    dtypes = [var.type.dtype for var in equation.results]

    def run_on_host(inputs: Sequence[Value]) -> list[Value]:
        results = no_fp_warnings().run(op.evaluate, [np.asarray(CPU._receive(x)) for x in inputs])
        return [device._upload(np.asarray(result, dtype)) for result, dtype in zip(results, dtypes, strict=True)]

    return run_on_host


def _compile_for_each_size(device: Accelerator, program: Program) -> _StageFunction:
    """Return a function of `[size, *inputs]` that runs `program`, whose first op gives a symbol the value `size`."""
    binding, *others = program.equations

    @lru_cache(_MAX_CACHED_SIZES)
    def compile_for(size: int) -> Executable:
        equations = (binding._replace(args=(Literal(np.array(size, int64)),)), *others)
        replay = Program(program.inputs, equations, program.outputs).replay  # Replaying substitutes a known size.
        return device._compile(trace_to_program(replay, [var.type for var in program.inputs]), {})

    return lambda inputs: compile_for(int(concretize(inputs[0])))(inputs[1:])


def _compile_stages(device: Accelerator, program: Program) -> list[_CompiledStage]:
    """Make a stage of each equation that needs the host, and of each run of equations between those.

    A `BoundedSize` op computes a size at run time, and XLA needs static sizes. So the first such op and all later
    equations form one last stage, which is compiled again for each size.
    """
    end = next((n for n, x in enumerate(program.equations) if isinstance(x.op, BoundedSize)), len(program.equations))
    groups: list[list[Equation]] = []
    for uses_host, group in groupby(program.equations[:end], _contains_host_op):
        equations = list(group)
        groups += [[equation] for equation in equations] if uses_host else [equations]
    groups += [list(program.equations[end:])] if end < len(program.equations) else []
    stages = []
    for stage in EQUATION_DATAFLOW.partition(groups, variables_in(program.outputs)):
        first = stage.steps[0]
        if isinstance(first.op, BoundedSize):
            run = _compile_for_each_size(device, Program(stage.inputs, stage.steps, stage.outputs))
            stages.append(_CompiledStage(run, [*first.args, *stage.inputs], stage.outputs))
        elif _contains_host_op(first):
            stages.append(_CompiledStage(_compile_host_equation(device, first), first.args, first.results))
        else:
            part = check_pass("the host fallback", Program(stage.inputs, stage.steps, stage.outputs))
            stages.append(_CompiledStage(device._compile(part, {}), stage.inputs, stage.outputs))
    return stages
