"""Splits a program into a part for the host and a part for a device.

A training step does a little arithmetic on small values that live on the host: learning rates, step counts and random
keys. That arithmetic stays on the host, so that these values can be updated and read without waiting for the device.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wengert.core.ir.program import EQUATION_DATAFLOW, Equation, Program, Var, variables_in
from wengert.core.ir.verifier import check_pass
from wengert.core.op import Op

MAX_HOST_ELEMENTS = 16  # The host computes only with arrays of at most this many elements.
_PASS_NAME = "split_host_and_device"


@dataclass(frozen=True)
class HostSplit:
    """A program as two programs that run one after the other. "Original" refers to the program that was split.

    Attributes:
        host_program: Takes all the original inputs. It returns the inputs of `device_program`, followed by the
            outputs in `host_outputs`. It computes only on host inputs, and passes the other inputs through.
        device_program: Returns the original outputs that are not in `host_outputs`, in their order.
        host_outputs: The positions, in ascending order, of the original outputs that the host computes.
        forwarded_inputs: If the host has nothing to do, the position among the original inputs of each input of
            `device_program`, so that a caller can skip `host_program`. Otherwise None.
        donatable_inputs: For each original input that an output replaces and that the device receives, its position
            among the inputs of `device_program`.
        device_updates: The original `updates`, as positions among the outputs and inputs of `device_program`.
    """

    host_program: Program
    device_program: Program
    host_outputs: tuple[int, ...]
    forwarded_inputs: tuple[int, ...] | None
    donatable_inputs: dict[int, int]
    device_updates: dict[int, int]


def split_host_and_device(program: Program, on_host: Sequence[bool], updates: Mapping[int, int]) -> HostSplit:
    """Split `program` so that the host computes whatever follows from small host inputs alone.

    Every output ends up on the device, except one that the host can compute and that replaces a host input.

    Args:
        program: The program to split.
        on_host: For each input, whether its value is on the host.
        updates: Maps the position of an output to the position of the input that it will replace.
    """
    host_equations, device_equations, host_variables = _assign_equations(program, on_host)
    host_outputs = tuple(
        position
        for position in sorted(updates)
        if on_host[updates[position]] and program.outputs[position] in host_variables
    )
    device_outputs = [position for position in range(len(program.outputs)) if position not in host_outputs]

    device_results = tuple(program.outputs[position] for position in device_outputs)
    live_equations = Program((), tuple(device_equations), device_results).pruned().equations
    device_inputs = EQUATION_DATAFLOW.free_values(live_equations, variables_in(device_results))
    device_program = check_pass(_PASS_NAME, Program(device_inputs, live_equations, device_results))
    host_results = (*device_inputs, *[program.outputs[position] for position in host_outputs])
    host_program = check_pass(_PASS_NAME, Program(program.inputs, tuple(host_equations), host_results).pruned())

    forwarded_inputs = None
    if not host_program.equations and not host_outputs:
        original_position = {var: position for position, var in enumerate(program.inputs)}
        forwarded_inputs = tuple(original_position[var] for var in device_inputs)
    device_position = {var: position for position, var in enumerate(device_inputs)}
    donatable_inputs = {
        replaced: device_position[program.inputs[replaced]]
        for replaced in updates.values()
        if program.inputs[replaced] in device_position
    }
    device_updates = {
        position: donatable_inputs[updates[output]]
        for position, output in enumerate(device_outputs)
        if updates.get(output) in donatable_inputs
    }
    return HostSplit(host_program, device_program, host_outputs, forwarded_inputs, donatable_inputs, device_updates)


def _assign_equations(program: Program, on_host: Sequence[bool]) -> tuple[list[Equation], list[Equation], set[Var]]:
    """Return the host's equations, the device's equations, and the small variables whose values the host has.

    An equation that depends on constants alone goes to both sides, which saves transferring its result.
    """
    host_variables = {
        var for var, is_on_host in zip(program.inputs, on_host, strict=True) if is_on_host and _is_small(var)
    }
    constant_variables: set[Var] = set()
    host_equations = []
    device_equations = []
    for equation in program.equations:
        operands = equation.reads()
        is_simple = isinstance(equation.op, Op) and not equation.op.can_fail
        if is_simple and all(map(_is_small, equation.results)) and host_variables.issuperset(operands):
            host_equations.append(equation)
            host_variables.update(equation.results)
            if constant_variables.issuperset(operands):
                device_equations.append(equation)
                constant_variables.update(equation.results)
        else:
            device_equations.append(equation)
    return host_equations, device_equations, host_variables


def _is_small(var: Var) -> bool:
    return var.type.size <= MAX_HOST_ELEMENTS
