"""The op behind `jit`: a call of a compiled program.

Differentiating or batching a call gives a call of a transformed program, so that `grad(jit(f))` and `vmap(jit(f))` run
compiled code too. Each transformed program is traced on first use, and cached on the original call.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import TypeVar

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, DeviceArray, mixed_devices_error
from wengert.core.dtypes import bool_, compute_dtype
from wengert.core.executable import Executable
from wengert.core.ir.program import EQUATION_DATAFLOW, Equation, Program, Var, apply_op, split_at, variables_in
from wengert.core.op import MultiOp, Op
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.flat_transforms import (
    CotangentLayout,
    FlatFunction,
    batch_program,
    flatten_cotangents,
    unflatten_cotangents,
)
from wengert.interpreters.forward import JVPInterpreter
from wengert.interpreters.guards import Guard
from wengert.interpreters.recording import Recorder, vjp_flat
from wengert.interpreters.staging import StagingInterpreter, trace_to_program
from wengert.ops.broadcasting import Broadcast
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import Elementwise
from wengert.utils.lists import compress_list, expand_list, not_none, split_list
from wengert.utils.locks import CachedProperty

Key = TypeVar("Key")
T = TypeVar("T")
Flags = tuple[bool, ...]  # One flag for each argument, or for each result.


class Call(MultiOp):
    """A call of a compiled program. On every device, `executable` compiles the program and `launch` runs it.

    Args:
        program: The program.
        num_visible: How many of the leading results reach the user, by default all. The others are residuals.
        updates: Maps the position of an output to the position of the input that it will replace.
        label: The name under which graphs, profiles and messages show the call.
    """

    def __init__(
        self,
        program: Program,
        num_visible: int | None = None,
        updates: Mapping[int, int] | None = None,
        label: str = "jit",
    ) -> None:
        self.program = program
        self.num_visible = len(program.outputs) if num_visible is None else num_visible
        self.updates = updates or {}
        self.label = label
        self.types = [var.type for var in program.inputs]
        self.has_effects = program.has_effects
        self._executables: dict[tuple[Device, Flags, bool], Executable] = {}
        self._jvp_calls: dict[Flags, tuple[Call, Flags]] = {}
        self._batched_calls: dict[tuple[Flags, int, Hashable], tuple[Call, Flags]] = {}
        self._splits: dict[Flags, ForwardBackwardSplit] = {}

    @property
    def name(self) -> str:
        return self.label

    def with_program(self, program: Program, num_visible: int) -> Call:
        """Return a call of a transformed version of this program, under the same label."""
        return Call(program, num_visible, label=self.label)

    def trace(self, f: FlatFunction, types: Sequence[ArrayType]) -> Program:
        """Trace a transformed version of this program. An error in a user's derivative rule then names this call."""
        return trace_to_program(f, types, StagingInterpreter(self.label, is_jit=True))

    def launch(
        self,
        device: Device,
        args: Sequence[Value],
        outputs: list[Value] | None = None,
        donated: Collection[int] = (),
        reported_as: tuple[Op | MultiOp, Sequence[Value]] | None = None,
    ) -> list[Value]:
        """Run the program on `device`, and return its results. Only `jit`'s fast entry runs a call in another way.

        Args:
            device: The device to run on.
            args: NumPy arrays, or arrays on `device`. None of them is a tracer of a transform.
            outputs: An empty list that receives the results, even if Ctrl-C arrives while the program runs.
            donated: The positions of the arguments that may be overwritten. This requires `outputs`.
            reported_as: The op and the arguments that debug hooks see, by default this call and `args`.
        """
        executable = self.executable(device, args)
        results = [] if outputs is None else outputs
        if active_hooks and device is not CPU:  # A CPU executable reports each of its kernels to the hooks itself.
            op, op_args = reported_as or (self, args)
            results += debug_hooks.on_evaluate(op, op_args, partial(executable, args))
        elif outputs is None:
            return executable(args)
        else:
            executable.call_into(outputs, args, donated)
        return results

    def executable(self, device: Device, args: Sequence[Value] = ()) -> Executable:
        """Return the program compiled for `device`. On an accelerator, it depends on which `args` are on the host."""
        on_host = () if device is CPU else self._find_host_arguments(device, args)
        key = device, on_host, bool(active_hooks) and debug_hooks.times_kernels()
        if key not in self._executables:
            with debug_hooks.phase("compiling"):
                executable = device._compile_call(self.program, on_host, self.updates)
            self._executables.setdefault(key, executable)
        return self._executables[key]

    def _find_host_arguments(self, device: Device, args: Sequence[Value]) -> Flags:
        """Flag the arguments that are on the host, and raise if any other is not on `device`."""
        for x in args:
            if isinstance(x, DeviceArray) and x.device is not device:
                raise mixed_devices_error(self.name, x.device, device)
        return tuple([not isinstance(x, DeviceArray) for x in args])

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        return self.launch(CPU, args)

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        """Replay the program without its guards, which could fail only because NumPy rounds differently."""
        return self.program.replay(args, lambda op, values: values if isinstance(op, Guard) else apply_op(op, values))

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [atom.type for atom in self.program.outputs]

    def expand(self, args: Sequence[Value]) -> list[Value]:
        return self.program.replay(args)

    def for_recompute(self) -> MultiOp:
        return self._without_effects if self.has_effects else self

    @CachedProperty
    def _without_effects(self) -> Call:
        return self.with_program(self.program.for_recompute(), self.num_visible)

    def in_stages(self) -> Callable[[Sequence[Value]], list[Value]] | None:
        return None if self._staged_program is None else self._staged_program.replay

    @CachedProperty
    def _staged_program(self) -> Program | None:
        """The program as several calls in a row, or None if no visible result is computed from another."""
        stages = split_at(self.program, self.program.outputs[: self.num_visible])
        if len(stages) < 2:
            return None
        equations = [Equation(self.with_program(stage, 0), stage.inputs, results) for stage, results in stages]
        return Program(self.program.inputs, tuple(equations), self.program.outputs)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        call, out_nonzero = _cached(self._jvp_calls, tuple(not_none(tangents)), self._trace_jvp)
        outputs = call(*args, *[tangent for tangent in tangents if tangent is not None])
        num_results = len(out_nonzero)
        return outputs[:num_results], expand_list(outputs[num_results:], out_nonzero)

    def _trace_jvp(self, in_nonzero: Flags) -> tuple[Call, Flags]:
        """Return a call that also takes and returns the nonzero tangents, and which results have such a tangent."""
        out_nonzero: list[bool] = []

        def run_jvp(values: list[Value]) -> list[Value]:
            level = JVPInterpreter("jvp")
            args, tangents = split_list(values, len(in_nonzero))
            results = self.program.replay(list(map(level.wrap, args, expand_list(tangents, in_nonzero))))
            out_tangents = [level.tangent_of(y) for y in results]
            out_nonzero.extend(not_none(out_tangents))
            return [*map(level.unwrap, results), *[tangent for tangent in out_tangents if tangent is not None]]

        program = self.trace(run_jvp, [*self.types, *compress(self.types, in_nonzero)])
        return self.with_program(program, self.num_visible), tuple(out_nonzero)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        size = args[batched.index(True)].shape[0]
        key = tuple(batched), size, axis_name
        call, out_batched = _cached(self._batched_calls, key, partial(self._trace_batched, args))
        return call(*args), out_batched

    def _trace_batched(self, args: Sequence[Value], key: tuple[Flags, int, Hashable]) -> tuple[Call, Flags]:
        """Return the batched call for arguments like `args`, and which of its results are batched."""
        batched, _, axis_name = key
        program, out_batched = batch_program(self.program, list(map(type_of, args)), batched, axis_name)
        return self.with_program(program, self.num_visible), tuple(out_batched)

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        split = _cached(self._splits, tuple(wanted), partial(ForwardBackwardSplit, self))
        outputs = split.forward(*args)
        num_results = len(split.out_nonzero)
        saved = [*args, *outputs[num_results:]]
        return outputs[:num_results], split.out_nonzero, partial(split.pullback, saved)


class ForwardBackwardSplit:
    """A call split into a forward program and a backward program, for reverse mode.

    The forward program also returns residuals: the costly intermediate values that the backward program needs. The
    backward program recomputes the cheap values from the residuals and the arguments, because that work fuses into
    kernels that run anyway.

    Args:
        call: The call to differentiate.
        wanted: For each argument, whether it gets a cotangent.

    Attributes:
        forward: The call that returns the results, followed by the residuals.
        out_nonzero: For each result, whether it depends on a wanted argument.
    """

    def __init__(self, call: Call, wanted: Flags) -> None:
        self.call = call
        self.program = call.program
        self.types = call.types
        self.wanted = wanted
        self._backward_calls: dict[tuple[CotangentLayout, Flags], tuple[Call, CotangentLayout]] = {}

        forward, self.out_nonzero = self._trace_forward()
        self._num_forward_equations = len(forward.equations)
        # Every trace of the vjp starts with the equations of `forward`, though with new variables. So a residual is
        # identified by the index of its equation and its index among that equation's results.
        self._residual_indices = [
            (equation_index, result_index)
            for equation_index, equation in enumerate(forward.equations)
            if _is_costly(equation.op)
            for result_index in range(len(equation.results))
        ]
        self._drop_unused_residuals()
        self.forward = call
        if self._residual_indices:
            outputs = (*forward.outputs, *self._residuals_in(forward))
            self.forward = call.with_program(Program(forward.inputs, forward.equations, outputs), call.num_visible)

    def _trace_forward(self) -> tuple[Program, list[bool]]:
        """Trace the program as reverse mode runs it. Also return which results depend on a wanted argument."""
        out_nonzero: list[bool] = []

        def run_recorded(args: list[Value]) -> list[Value]:
            recorder = Recorder("grad")
            inputs = [recorder.track(x) if is_wanted else x for x, is_wanted in zip(args, self.wanted, strict=True)]
            results = self.program.replay(inputs)
            out_nonzero.extend(not_none(map(recorder.node_of, results)))
            return list(map(recorder.unwrap, results))

        return self.call.trace(run_recorded, self.types), out_nonzero

    def _drop_unused_residuals(self) -> None:
        """Keep only the residuals that the backward program reads when every result has a dense cotangent."""
        dense_layout = tuple(map(int, self.out_nonzero))  # A dense cotangent is one array, and a zero one is none.
        backward, _ = self._trace_backward(dense_layout, (False,) * len(self.wanted))
        used = set(EQUATION_DATAFLOW.free_values(backward.equations, variables_in(backward.outputs)))
        is_used = [var in used for var in backward.inputs[len(self.types) :]]
        self._residual_indices = compress_list(self._residual_indices, is_used)

    def _residuals_in(self, trace: Program) -> list[Var]:
        return [trace.equations[equation].results[result] for equation, result in self._residual_indices]

    def _trace_backward(self, layout: CotangentLayout, with_masks: Flags) -> tuple[Program, CotangentLayout]:
        """Return the backward program, and the layout of the cotangents that it returns.

        The program takes the arguments, the residuals, and the results' cotangents as `layout` describes them. It
        returns the cotangents of the arguments, with a mask only where `with_masks` asks for one.
        """
        num_args = len(self.types)
        arg_layout: list[int] = []

        def run_vjp(values: list[Value]) -> list[Value]:
            args, arrays = split_list(values, num_args)
            cotangents = unflatten_cotangents(layout, arrays)
            wanted_masks = compress(with_masks, self.wanted)
            arg_cotangents = vjp_flat(self.program.replay, args, self.wanted, cotangents, wanted_masks)
            outputs, output_layout = flatten_cotangents(expand_list(arg_cotangents, self.wanted), with_masks)
            arg_layout.extend(output_layout)
            return outputs

        vjp = self.call.trace(run_vjp, self.types + self._cotangent_types(layout))
        # Once the residuals are inputs, pruning removes the forward equations that computed them. It also removes the
        # checks and effects of the forward pass, which have already run, but the backward pass must keep its effects.
        inputs = (*vjp.inputs[:num_args], *self._residuals_in(vjp), *vjp.inputs[num_args:])
        backward_equations = vjp.equations[self._num_forward_equations :]
        effects = [var for equation in backward_equations if equation.op.has_effects for var in equation.results]
        pruned = Program(inputs, vjp.equations, (*vjp.outputs, *effects)).pruned(with_checks=False)
        return Program(inputs, pruned.equations, vjp.outputs), tuple(arg_layout)

    def _cotangent_types(self, layout: CotangentLayout) -> list[ArrayType]:
        """Return the types of the arrays that represent the results' cotangents."""
        types: list[ArrayType] = []
        for output, num_arrays in zip(self.program.outputs, layout, strict=True):
            shape, dtype = output.type
            value_and_mask = [ArrayType(shape, compute_dtype(dtype)), ArrayType(shape, bool_)]
            types += value_and_mask[:num_arrays]
        return types

    def _make_backward_call(self, key: tuple[CotangentLayout, Flags]) -> tuple[Call, CotangentLayout]:
        program, arg_layout = self._trace_backward(*key)
        return self.call.with_program(program, num_visible=0), arg_layout

    def pullback(
        self, saved: Sequence[Value], cotangents: Sequence[Cotangent | None], with_masks: Sequence[bool]
    ) -> list[Cotangent | None]:
        """Return the cotangents of the arguments. `saved` holds the arguments followed by the residuals."""
        arrays, layout = flatten_cotangents(cotangents, [True] * len(cotangents))
        call, arg_layout = _cached(self._backward_calls, (layout, tuple(with_masks)), self._make_backward_call)
        return unflatten_cotangents(arg_layout, call(*saved, *arrays))


def _is_costly(op: Op | MultiOp) -> bool:
    """Return whether saving the op's results for the backward pass is cheaper than recomputing them."""
    if isinstance(op, MultiOp):
        return True
    return not (op.makes_view or op.can_fail or isinstance(op, Elementwise | Broadcast | Iota))


def _cached(cache: dict[Key, T], key: Key, compute: Callable[[Key], T]) -> T:
    if key not in cache:
        cache[key] = compute(key)
    return cache[key]
