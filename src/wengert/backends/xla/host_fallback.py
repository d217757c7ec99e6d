"""A program that needs the host: the stretches in between are compiled, and Python goes from one to the next."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import cast

import numpy as np

from wengert.backends.xla.render import needs_host
from wengert.core.devices import CPU, DeviceArray
from wengert.core.ir.program import Atom, Equation, Literal, Program, Var
from wengert.core.op import MultiOp, Op, no_fp_warnings
from wengert.core.values import Value, concretize
from wengert.interpreters.control.loop import ControlFlowOp, Loop, operations, programs_in
from wengert.interpreters.placement import Accelerator, Run
from wengert.interpreters.staging import trace_to_program


def _leaves_device(line: Equation) -> bool:
    inside = [op for program in programs_in(line.op) for op in operations(program)]
    return any(needs_host(op, replicated=False) for op in (line.op, *inside))


def _visit(device: Accelerator, op: Op | MultiOp, atoms: Sequence[Atom]) -> Run:
    if isinstance(op, Loop):
        body = device._compile(op.body, {})

        def repeat(inputs: Sequence[DeviceArray], _: Collection[int]) -> list[DeviceArray]:
            state = list(inputs)
            while concretize(state[0]):
                state[: op.carried] = body(state, ())
            return state[: op.carried]

        return repeat
    if isinstance(op, ControlFlowOp):
        return device._compile(trace_to_program(op.lowered, [atom.type for atom in atoms]), {})
    assert isinstance(op, MultiOp)
    types = op.infer([atom.type for atom in atoms])

    def on_host(inputs: Sequence[DeviceArray], _: Collection[int]) -> list[DeviceArray]:
        results = no_fp_warnings().run(op.evaluate, [np.asarray(CPU._receive(x)) for x in inputs])
        return [
            cast("DeviceArray", device._upload(np.asarray(y, type.dtype)))
            for y, type in zip(results, types, strict=True)
        ]

    return on_host


def in_stretches(device: Accelerator, program: Program) -> Run:
    named = [*[line.args for line in program.equations], program.outputs]
    last_use = {atom: position for position, atoms in enumerate(named) for atom in atoms}
    steps: list[tuple[Run, Sequence[Atom], Sequence[Var], int]] = []
    end = 0
    for leaves_device, group in groupby(program.equations, _leaves_device):
        lines = tuple(group)
        if leaves_device:
            steps += [
                (_visit(device, op, args), args, results, n) for n, (op, args, results) in enumerate(lines, end + 1)
            ]
        end += len(lines)
        if not leaves_device:
            made = dict.fromkeys(var for line in lines for var in line.results)
            inputs = tuple(
                dict.fromkeys(x for line in lines for x in line.args if isinstance(x, Var) and x not in made)
            )
            outputs = tuple(var for var in made if last_use.get(var, -1) >= end)
            steps.append((device._compile(Program(inputs, lines, outputs), {}), inputs, outputs, end))
    wanted = [*[atom for _, args, _, _ in steps for atom in args], *program.outputs]
    constants: dict[Atom, Value] = {x: device._upload(x.value) for x in wanted if isinstance(x, Literal)}

    def run(inputs: Sequence[DeviceArray], _: Collection[int]) -> list[DeviceArray]:
        values: dict[Atom, Value] = {**dict(zip(program.inputs, inputs, strict=True)), **constants}
        for step, args, results, end in steps:
            values.update(zip(results, step(cast("list[DeviceArray]", [values[x] for x in args]), ()), strict=True))
            values = {atom: x for atom, x in values.items() if last_use.get(atom, -1) >= end}
        return cast("list[DeviceArray]", [values[atom] for atom in program.outputs])

    return run
