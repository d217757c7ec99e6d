"""Eager execution on accelerators.

An array on an accelerator is a tracer of that device's interpreter, which is the lowest level. The interpreter runs
each op as a small compiled program, so a backend only has to compile programs and to move arrays.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from wengert.core.devices import Device, DeviceArray
from wengert.core.executable import Executable
from wengert.core.ir.program import Program, apply_op
from wengert.core.op import Interpreter, MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.split_executable import SplitExecutable
from wengert.interpreters.staging import trace_to_program, unbroadcast
from wengert.ops.broadcasting import broadcast
from wengert.ops.elementwise import positive, reassign, stop_gradient
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape
from wengert.ops.transfer import Transfer

_MAX_CACHED_OPS = 4096  # Each device keeps the compiled programs of this many single ops.


class Accelerator(Device):
    """A device other than the CPU. Its arrays are tracers, which a `DeviceInterpreter` handles."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._interpreter = DeviceInterpreter(self)

    def _description(self) -> str:
        """Return the name of the hardware."""
        raise NotImplementedError

    def _compile_call(self, program: Program, on_host: Sequence[bool], updates: Mapping[int, int]) -> Executable:
        return SplitExecutable(self, program, on_host, updates)

    def _compile_for_mesh(self, mesh: Device, program: Program, updates: Mapping[int, int]) -> Executable | None:
        """Compile one executable for a whole mesh whose first member is this device, if the backend can do that."""
        return None

    def _reshape_view(self, x: DeviceArray, shape: Shape) -> DeviceArray | None:
        """Return the memory of `x` with another shape, if the backend needs no program for that."""
        return None

    def __repr__(self) -> str:
        return f"{self.name} ({self._description()})"


class DeviceInterpreter(Interpreter):
    """Runs eager ops on one accelerator, by compiling each op as a program with one equation."""

    def __init__(self, device: Accelerator) -> None:
        super().__init__(device.name)
        self.device = device
        self.priority -= sys.maxsize  # Every transform ranks higher, even one that was opened before this device.
        self._cached_call_for = lru_cache(_MAX_CACHED_OPS)(_call_for)

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        x = args[-1]
        if isinstance(op, Transfer):
            return op.perform(x)
        if isinstance(x, DeviceArray) and op in (positive, stop_gradient, reassign):
            return x  # These ops return their last argument unchanged, so they need no kernel.
        if isinstance(x, DeviceArray) and isinstance(op, Reshape):
            view = self.device._reshape_view(x, op.shape)
            if view is not None:
                return view
        return self._run_single_op(op, args)[0]

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        if isinstance(op, Custom):
            return op.decompose(args)
        if isinstance(op, Call):
            return op.launch(self.device, args)
        return self._run_single_op(op, args)

    def _run_single_op(self, op: Op | MultiOp, args: Sequence[Value]) -> list[Value]:
        # A broadcast NumPy operand is uploaded in its shape before broadcasting, and the program broadcasts it again.
        inputs = [x if isinstance(x, DeviceArray) else unbroadcast(np.asarray(x)) for x in args]
        # Loops and callbacks are new objects each time, so caching their programs would only keep them alive.
        call_for = self._cached_call_for if isinstance(op, Op | Routine) else _call_for
        call = call_for(op, tuple(map(type_of, inputs)), tuple([x.shape for x in args]))
        return call.launch(self.device, inputs, reported_as=(op, args))


def _call_for(op: Op | MultiOp, types: tuple[ArrayType, ...], shapes: tuple[Shape, ...]) -> Call:
    """Return a program that broadcasts inputs of these types to these shapes, and applies `op` to them."""
    program = trace_to_program(lambda inputs: apply_op(op, list(map(broadcast, inputs, shapes))), types)
    return Call(program, label=op.name)
