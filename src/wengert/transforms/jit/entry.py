"""A cache entry of `jit`: one traced run of a function, with the guards under which it can serve another call.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. A *frame* is the scope of a running
transform, or the top level. A value's *history* is the autograd graph that leads to it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wengert.core.devices import CPU, Device, DeviceArray, device_of
from wengert.core.ir.program import Program
from wengert.core.op import highest_level
from wengert.core.shapes import Shape
from wengert.core.values import Tracer, Value
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.staged_call import DynamicProgram, StagedCall
from wengert.interpreters.placement import DeviceInterpreter
from wengert.interpreters.recording import detached
from wengert.ops.transfer import move, owns_memory
from wengert.tensors import functionalization, history
from wengert.tensors.cell import Cell, Donation, FrameTag, root_of
from wengert.tensors.frames import Frame
from wengert.tensors.functionalization import Change
from wengert.tensors.placement import common_device
from wengert.tensors.python_number import NumberGuards
from wengert.transforms import numpy_arguments
from wengert.transforms.jit.arguments import Inputs
from wengert.transforms.jit.assumptions import Assumptions
from wengert.transforms.jit.autograph_state import ControlReport
from wengert.transforms.jit.inputs import IdentityGuard, InputSpec
from wengert.transforms.jit.results import InputLeaf, OutputLeaf, ResultSpec
from wengert.utils.source_info import SourceLocation


@dataclass(frozen=True, slots=True, eq=False)
class CacheEntry:
    """A traced function as a pure program, and all that is needed to call that program instead of the function.

    The program's inputs are those of `inputs`, followed by `closure`. Its outputs are the values of `results`, followed
    by a value for each of `changes` that writes to a tensor or sets a `.grad`.

    Attributes:
        call: The program, for the shapes of this entry's signature.
        dynamic: The program for other shapes too, or None if all its sizes are static.
        inputs: Where the inputs come from.
        closure: The tracers of enclosing transforms, and the device arrays, that reached an op as bare values, and not
            through a captured tensor. Each call passes these same values.
        results: How to build the function's result from the outputs.
        changes: The function's side effects on its inputs, such as a write or a new `.grad`.
        new_leaves: The positions of the inputs that the function made require grad.
        written_arrays: The positions of the NumPy arguments that the function wrote to.
        has_history: Whether an output may need history outside the call.
        assumptions: The guards on Python's state, such as globals and attributes.
        number_guards: The guards on the Python numbers among the arguments, whose arithmetic must match Python's.
        identity_guard: The guard for a function that compares an argument with a captured tensor, as in `x is w`.
        guard_outcomes: The values that Python read from traced tensors, in order. The program itself checks these.
        guard_locations: The line of the user's code that read each of those values.
        size_positions: The positions in `guard_outcomes` of the integers that are used as sizes. It is None if the
            trace has symbols, because such integers then become symbols and get no guard.
        uncacheable_reason: Why the entry serves only the call that was traced, or None if it can be reused.
        tag: Identifies the frame in which the function was traced.
        is_in_named_axis: Whether the function was traced inside a map with a named axis. The program may then contain
            collectives, so it can be compiled only after that map has batched it.
        is_library_call: Whether the function is one of wengert's own, such as an optimizer's update.
        control: What `autograph` has done with the loops and branches.
    """

    call: Call | StagedCall
    dynamic: DynamicProgram | None
    inputs: InputSpec
    closure: list[Value]
    results: ResultSpec
    changes: list[Change]
    new_leaves: tuple[int, ...]
    written_arrays: tuple[int, ...]
    has_history: bool
    assumptions: Assumptions
    number_guards: NumberGuards | None
    identity_guard: IdentityGuard | None
    guard_outcomes: tuple[int, ...]
    guard_locations: tuple[SourceLocation, ...]
    size_positions: tuple[int, ...] | None
    uncacheable_reason: str | None
    tag: FrameTag
    is_in_named_axis: bool
    is_library_call: bool
    control: ControlReport

    @property
    def program(self) -> Program:
        """The program of an entry that was traced without symbols."""
        assert isinstance(self.call, Call)
        return self.call.program

    def for_shapes(self, shapes: Sequence[Shape]) -> CacheEntry | None:
        """Return the entry that runs the same trace on arguments of other shapes, or None if the trace cannot."""
        call = None if self.dynamic is None else self.dynamic.bind(shapes)
        return None if call is None else replace(self, call=call)

    def match(self, frame: Frame, arguments: Inputs) -> Inputs | None:
        """Return the program's inputs for a call with this entry's signature, or None if a guard fails."""
        if self.identity_guard is not None and not self.identity_guard.holds(arguments.cells):
            return None
        if self.number_guards is not None and not self.number_guards.holds(arguments.values):
            return None
        return self.inputs.collect(frame, arguments) if self.assumptions.hold() else None

    def writes_to_aliased_input(self, inputs: Inputs) -> bool:
        """Return whether the program writes to elements that it also reads through another input."""
        return (
            bool(self.changes)
            and functionalization.find_aliased_write(inputs.cells, self.changes, deduplicated=True) is not None
        )

    def without_guards(self) -> CacheEntry:
        """Return a copy whose program does not check `guard_outcomes`."""
        return replace(self, call=self.call.without_guards())

    def full_program(self) -> Program:
        """Return the program with an output for every tensor of the result, even one that is just an input."""
        program = self.program
        returned = [
            (program.inputs if isinstance(leaf, InputLeaf) else program.outputs)[leaf.position]
            for leaf in self.results.leaves
            if isinstance(leaf, InputLeaf | OutputLeaf)
        ]
        return Program(program.inputs, program.equations, (*returned, *program.outputs[self.results.count :]))

    def run(self, frame: Frame, inputs: Inputs) -> object:
        """Run the program, commit its changes, and return the function's result."""
        outputs: list[Value] = []
        if self.changes:
            self._prepare_changes(frame, inputs)
        try:
            self._compute(frame, inputs, outputs)
            # The results of a library call are not shown to the user, and later code may still discard a NaN in them.
            if frame.mode.detects_nans and not self.is_library_call:
                history.report_to_debug_hooks("a result of a compiled function", outputs)
            result = self.results.build(frame, inputs, outputs)
            if self.changes:
                self._commit(frame, inputs, outputs)
        except KeyboardInterrupt:
            if outputs:  # Donated inputs may have been overwritten, so the call must count as complete.
                self._commit(frame, inputs, outputs)
            raise
        return result

    def _prepare_changes(self, frame: Frame, inputs: Inputs) -> None:
        """Raise if a change cannot be made. Then make `new_leaves` require grad, so that the call records history."""
        functionalization.check_changes(frame, inputs.cells, self.changes)
        for position in self.written_arrays:
            others = [x for n, x in inputs.numpy_arguments.items() if n != position]
            captured = [guard.array for guard in self.assumptions.arrays.guards.values()]
            numpy_arguments.check_writable("jit", inputs.numpy_arguments[position], others + captured)
        for position in self.new_leaves:
            frame.set_requires_grad(inputs.cells[position], True)
            inputs.values[position] = frame.read_with_history(inputs.cells[position])

    def _commit(self, frame: Frame, inputs: Inputs, outputs: list[Value]) -> None:
        functionalization.commit_changes(frame, inputs.cells, self.changes, outputs[self.results.count :])
        for position in self.written_arrays:
            numpy_arguments.write_back(inputs.numpy_arguments[position], inputs.cells[position])

    def _compute(self, frame: Frame, inputs: Inputs, outputs: list[Value]) -> None:
        """Fill `outputs`, reusing the memory of each updated input that nothing else refers to."""
        mode, updated = frame.mode, self.call.updates.values()
        # An open tape, or an enclosing `grad` or `jvp`, may differentiate even outputs that had no history when traced.
        is_differentiated_outside = mode.taping or mode.differentiator is not None
        needs_history = self.has_history or is_differentiated_outside
        # A backward pass, an enclosing transform and the NaN detector all still need the old values of the inputs.
        if not updated or needs_history or frame.parent is not None or mode.detects_nans:
            return self._launch(frame, inputs, needs_history, (), outputs)
        with Donation(frame.tag, [inputs.cells[n] for n in updated]) as donation:
            # Donation relies on reference counts, so it must discount our own references. Every value is in `inputs`,
            # and an argument's value is also in the `Inputs` that `match` was given.
            arity = self.inputs.arity
            donated = {
                n for n in updated if donation.can_donate(inputs.cells[n], known_references=2 if n < arity else 1)
            }
            return self._launch(frame, inputs, False, donated, outputs)

    def _launch(
        self, frame: Frame, inputs: Inputs, needs_history: bool, donated: Collection[int], outputs: list[Value]
    ) -> None:
        """Fill `outputs`, by launching the program directly or by applying the call as an op."""
        call, mode = self.call, frame.mode
        args = inputs.values + self.closure
        if not needs_history:
            args = list(map(detached, args))
        level = highest_level(args)  # The innermost transform or device that traces an argument, if there is one.
        numpy_positions = [*inputs.numpy_arguments, *self.inputs.array_positions]  # These are the user's own arrays.
        device: Device = CPU
        if level is not None or mode.device is not None:
            device = common_device("jit", [x for n, x in enumerate(inputs.cells) if n not in numpy_positions]) or CPU

        # Enclosing transforms, enclosing traces with effects, and the NaN detector must all see the call as an op.
        applies_as_op = level is not None and not isinstance(level, DeviceInterpreter)
        if device is not CPU:
            donated = {n for n in donated if isinstance(x := args[n], DeviceArray) and owns_memory(x)}
            args[: len(inputs.values)] = _move_tracers(args[: len(inputs.values)], device)
        elif not donated and (call.has_effects or mode.detects_nans):
            applies_as_op = True
        if applies_as_op or device is not CPU:
            # History may keep the arguments, and the user or a callback may write to the original arrays.
            for position in numpy_positions:
                args[position] = np.array(args[position])

        old_values = self._snapshot(inputs.cells) if call.has_effects else ()
        try:
            if applies_as_op:
                outputs += call(*args)
            else:
                call.launch(device, args, outputs, donated)
        finally:
            if old_values:
                _check_not_written(old_values)

    def _snapshot(self, cells: Sequence[Cell]) -> list[tuple[Cell, Value]]:
        """Pair each input with its present value. The random stream is left out, as a callback may draw from it."""
        return [(cell, root_of(cell)._value) for n, cell in enumerate(cells) if n not in self.inputs.stream_positions]


def _check_not_written(old_values: Sequence[tuple[Cell, Value]]) -> None:
    """Raise if a callback has written to an input during the call, because the program has missed that write."""
    for cell, old in old_values:
        if root_of(cell)._value is not old:
            raise RuntimeError(
                f"callback: a tensor of shape {old.shape} was written during a call of a compiled function that uses "
                "the tensor; return the new values from the callback, and assign them in the function"
            )


def _move_tracers(values: list[Value], device: Device) -> list[Value]:
    """Move the tracers among `values` to `device`, in two cases. Otherwise the executable uploads its own inputs.

    An op runs where its arguments are, so with every value on the CPU the call would ignore a `wg.device` scope. On a
    mesh of devices, copying a value to each device must be an op, so that the derivative sums over the copies.
    """
    is_mesh = bool(device._members)
    if is_mesh or all(device_of(x) is CPU for x in values):
        return [move(x, device) if isinstance(x, Tracer) else x for x in values]
    return values
