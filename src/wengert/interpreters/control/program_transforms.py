"""Turns the program of a compiled call into the programs of its derivatives, and into its batched form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeAlias

from wengert.core.dtypes import bool_, compute_dtype
from wengert.core.ir.program import EQUATION_DATAFLOW, Program, Var, variables_in
from wengert.core.op import MultiOp, Op
from wengert.core.values import ArrayType, Value
from wengert.interpreters.control.flat_transforms import (
    BatchAxis,
    CotangentLayout,
    batch_program,
    batched_types,
    flatten_cotangents,
    unflatten_cotangents,
)
from wengert.interpreters.forward import JVPInterpreter
from wengert.interpreters.recording import Recorder, vjp_flat
from wengert.interpreters.staging import StagingInterpreter, trace_to_program
from wengert.ops.broadcasting import Broadcast
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import Elementwise
from wengert.ops.size_values import SizeValue
from wengert.utils.lists import expand_list, not_none, split_list

Flags: TypeAlias = tuple[bool, ...]  # One flag for each argument, or for each result.


def _stager(label: str) -> StagingInterpreter:
    """Return a staging interpreter named `label`, so that an error in a user's derivative rule names the call."""
    return StagingInterpreter(label, is_jit=True)


def _input_types(program: Program) -> list[ArrayType]:
    return [var.type for var in program.inputs]


def jvp_program(label: str, in_nonzero: Flags, program: Program) -> tuple[Program, Flags]:
    """Return a program that also takes and returns the nonzero tangents, and which results have such a tangent."""
    out_nonzero: list[bool] = []

    def run_jvp(values: list[Value]) -> list[Value]:
        level = JVPInterpreter("jvp")
        args, tangents = split_list(values, len(in_nonzero))
        results = program.replay(list(map(level.wrap, args, expand_list(tangents, in_nonzero))))
        out_tangents = [level.tangent_of(y) for y in results]
        out_nonzero.extend(not_none(out_tangents))
        return [*map(level.unwrap, results), *[tangent for tangent in out_tangents if tangent is not None]]

    types = _input_types(program)
    return trace_to_program(run_jvp, [*types, *compress(types, in_nonzero)], _stager(label)), tuple(out_nonzero)


def batched_program(batched: Flags, axis: BatchAxis, program: Program) -> tuple[Program, list[bool]]:
    """Return the program mapped over the `batched` inputs, and which of its results are batched."""
    axis_name, size = axis
    return batch_program(program, batched_types(program, batched, size), batched, axis_name)


def trace_forward(label: str, wanted: Flags, program: Program) -> tuple[Program, Residuals]:
    """Trace the program as reverse mode runs it. Also return all its costly values, as candidates for residuals."""
    stager = _stager(label)
    found: list[Residuals] = []

    def run_recorded(args: list[Value]) -> list[Value]:
        recorder = Recorder("grad")
        inputs = [recorder.track(x) if is_wanted else x for x, is_wanted in zip(args, wanted, strict=True)]
        results = program.replay(inputs)
        indices = tuple(
            (equation_index, result_index)
            for equation_index, equation in enumerate(stager.equations)
            if _is_costly(equation.op)
            for result_index in range(len(equation.results))
        )
        out_nonzero = tuple(not_none(map(recorder.node_of, results)))
        found.append(Residuals(label, wanted, out_nonzero, len(stager.equations), indices))
        return list(map(recorder.unwrap, results))

    return trace_to_program(run_recorded, _input_types(program), stager), found[0]


@dataclass(frozen=True, eq=False)
class Residuals:
    """The costly intermediate values that a forward program returns, because its backward program needs them.

    The backward program recomputes the cheap values from the residuals and the arguments, because that work fuses into
    kernels that run anyway.

    Attributes:
        label: The name of the call.
        wanted: For each argument, whether it gets a cotangent.
        out_nonzero: For each result, whether it depends on a wanted argument.
        num_forward_equations: The number of equations in the forward program. Every trace of the vjp starts with the
            same equations, though with new variables.
        indices: For each residual, the index of its equation and its index among that equation's results.
    """

    label: str
    wanted: Flags
    out_nonzero: Flags
    num_forward_equations: int
    indices: tuple[tuple[int, int], ...]

    def _variables_in(self, trace: Program) -> list[Var]:
        return [trace.equations[equation].results[result] for equation, result in self.indices]

    def append_to_outputs(self, forward: Program) -> Program:
        return Program(forward.inputs, forward.equations, (*forward.outputs, *self._variables_in(forward)))

    def used_by_backward(self, program: Program) -> Residuals:
        """Keep only the residuals that the backward program reads when every result has a dense cotangent."""
        dense_layout = tuple(map(int, self.out_nonzero))  # A dense cotangent is one array, and a zero one is none.
        backward, _ = self.trace_backward(dense_layout, (False,) * len(self.wanted), program)
        used = set(EQUATION_DATAFLOW.free_values(backward.equations, variables_in(backward.outputs)))
        is_used = [var in used for var in backward.inputs[len(program.inputs) :]]
        return replace(self, indices=tuple(compress(self.indices, is_used)))

    def trace_backward(
        self, layout: CotangentLayout, with_masks: Flags, program: Program
    ) -> tuple[Program, CotangentLayout]:
        """Return the backward program of `program`, and the layout of the cotangents that it returns.

        The backward program takes the arguments, the residuals, and the results' cotangents as `layout` describes
        them. It returns the cotangents of the arguments, with a mask only where `with_masks` asks for one.
        """
        num_args = len(program.inputs)
        arg_layout: list[int] = []

        def run_vjp(values: list[Value]) -> list[Value]:
            args, arrays = split_list(values, num_args)
            cotangents = unflatten_cotangents(layout, arrays)
            wanted_masks = compress(with_masks, self.wanted)
            arg_cotangents = vjp_flat(program.replay, args, self.wanted, cotangents, wanted_masks)
            outputs, output_layout = flatten_cotangents(expand_list(arg_cotangents, self.wanted), with_masks)
            arg_layout.extend(output_layout)
            return outputs

        types = _input_types(program) + _cotangent_types(program, layout)
        vjp = trace_to_program(run_vjp, types, _stager(self.label))
        # Once the residuals are inputs, pruning removes the forward equations that computed them. It also removes the
        # checks and effects of the forward pass, which have already run, but the backward pass must keep its effects.
        inputs = (*vjp.inputs[:num_args], *self._variables_in(vjp), *vjp.inputs[num_args:])
        backward_equations = vjp.equations[self.num_forward_equations :]
        effects = [var for equation in backward_equations if equation.op.has_effects for var in equation.results]
        pruned = Program(inputs, vjp.equations, (*vjp.outputs, *effects)).pruned(with_checks=False)
        return Program(inputs, pruned.equations, vjp.outputs), tuple(arg_layout)


def _cotangent_types(program: Program, layout: Sequence[int]) -> list[ArrayType]:
    """Return the types of the arrays that represent the cotangents of the program's results."""
    types: list[ArrayType] = []
    for output, num_arrays in zip(program.outputs, layout, strict=True):
        shape, dtype = output.type
        value_and_mask = [ArrayType(shape, compute_dtype(dtype)), ArrayType(shape, bool_)]
        types += value_and_mask[:num_arrays]
    return types


def _is_costly(op: Op | MultiOp) -> bool:
    """Return whether saving the op's results for the backward pass is cheaper than recomputing them."""
    if isinstance(op, MultiOp):
        return True
    return not (op.makes_view or op.can_fail or isinstance(op, Elementwise | Broadcast | Iota | SizeValue))
