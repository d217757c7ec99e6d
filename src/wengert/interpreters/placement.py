"""The lowest level: it runs each op on a device's arrays as a program there.

What a program computes from a few numbers on the host alone (rates, counts of steps, keys) stays on the host.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import cast

import numpy as np

from wengert.core import debug_hooks, devices
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import Device, DeviceArray
from wengert.core.ir.program import Atom, Equation, Literal, Program, Var, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Level, Value, type_of
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.staging import trace_to_program, unbroadcast
from wengert.ops.broadcasting import broadcast
from wengert.ops.elementwise import positive, reassign, stop_gradient
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape
from wengert.ops.transfer import Transfer

_FEW = 16  # elements
_REMEMBERED = 4096  # programs of single ops
Flags = tuple[bool, ...]
# From a program's inputs, and the positions of those whose memory it may take over, to its outputs.
Run = Callable[[Sequence[DeviceArray], Collection[int]], list[DeviceArray]]


class Accelerator(Device):
    """A backend says how arrays get there and back, and how a program is compiled."""

    _level: OnDevice

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._level = OnDevice(self)

    def _description(self) -> str:
        raise NotImplementedError

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Run:
        """`updates` has, for some outputs, the input that each will replace."""
        raise NotImplementedError

    def _compile_for(self, mesh: Device, program: Program, updates: Mapping[int, int]) -> Run | None:
        """One executable for a whole mesh, of which this is the first device, if the backend can make it."""
        return None

    def _reshaped(self, x: DeviceArray, shape: Shape) -> DeviceArray | None:
        """The same memory in another shape, if that needs no program."""
        return None

    def __repr__(self) -> str:
        return f"{self.name} ({self._description()})"


class Hosted:
    """A program, cut in a part for the host and the rest. An output is on the device, unless it updates the host."""

    def __init__(self, device: Accelerator, program: Program, on_host: Flags, updates: Mapping[int, int]) -> None:
        here = {var for var, is_here in zip(program.inputs, on_host, strict=True) if is_here}
        known: set[Atom] = {var for var in here if var.type.size <= _FEW}
        first: list[Equation] = []
        rest: list[Equation] = []
        constant: set[Atom] = set()  # these each side computes for itself
        for line in program.equations:
            is_small = all(var.type.size <= _FEW for var in line.results)
            variables = [x for x in line.args if not isinstance(x, Literal)]
            if is_small and known.issuperset(variables) and isinstance(line.op, Op) and not line.op.can_fail:
                first.append(line)
                known.update(line.results)
                if not constant.issuperset(variables):
                    continue
                constant.update(line.results)
            rest.append(line)
        self.kept = {n: atom for n in sorted(updates) if on_host[updates[n]] and (atom := program.outputs[n]) in known}
        made_there = [n for n in range(len(program.outputs)) if n not in self.kept]
        outputs = tuple(program.outputs[n] for n in made_there)
        rest = list(Program((), tuple(rest), outputs).pruned().equations)
        made = {var for line in rest for var in line.results}
        used = [*[x for line in rest for x in line.args], *outputs]
        sent = tuple(dict.fromkeys(x for x in used if isinstance(x, Var) and x not in made))
        self.first = Program(program.inputs, tuple(first), (*sent, *self.kept.values())).pruned()
        self.device, self.count = device, len(sent)
        given = {var: n for n, var in enumerate(program.inputs)}
        self.sources = [given[var] for var in sent if var in given]  # all of them, if the host has no work
        places = {var: n for n, var in enumerate(sent)}
        self.places = {old: places[var] for old in updates.values() if (var := program.inputs[old]) in places}
        replaced = {k: self.places[updates[n]] for k, n in enumerate(made_there) if updates.get(n) in self.places}
        self.run = device._compile(Program(sent, tuple(rest), outputs), replaced)

    def __call__(self, args: Sequence[Value], spare: Collection[int] = ()) -> list[Value]:
        values = self.first.replay(args) if self.first.equations or self.kept else [args[n] for n in self.sources]
        inputs = [x if isinstance(x, DeviceArray) else self.device._upload(np.asarray(x)) for x in values[: self.count]]
        free = {self.places[n] for n in spare if n in self.places}
        results: list[Value] = list(self.run(cast("list[DeviceArray]", inputs), free))
        for position, value in zip(self.kept, values[self.count :], strict=True):
            results.insert(position, value)
        return results


class OnDevice(Level):
    def __init__(self, device: Accelerator) -> None:
        super().__init__(device.name)
        self.device, self.priority = device, self.priority - sys.maxsize
        self._calls: weakref.WeakKeyDictionary[Call, dict[Flags, Hosted]] = weakref.WeakKeyDictionary()
        self._single = lru_cache(_REMEMBERED)(self._compile)

    def _on_host(self, caller: str, args: Sequence[Value]) -> Flags:
        for x in args:
            if isinstance(x, DeviceArray) and x.device is not self.device:
                raise devices.mixed_devices_error(caller, x.device, self.device)
        return tuple(not isinstance(x, DeviceArray) for x in args)

    def _compile(self, op: Op | MultiOp, on_host: Flags, *types: tuple[ArrayType, ArrayType]) -> Hosted:
        """Each argument has the type in which it comes, and that to which it is repeated."""

        def single(values: list[Value]) -> list[Value]:
            args = [broadcast(x, whole.shape) for x, (_, whole) in zip(values, types, strict=True)]
            return apply_op(op, args)

        return Hosted(self.device, trace_to_program(single, [given for given, _ in types]), on_host, {})

    def _run(self, compile: Callable[..., Hosted], op: Op | MultiOp, args: Sequence[Value]) -> list[Value]:
        cores = [x if isinstance(x, DeviceArray) else unbroadcast(np.asarray(x)) for x in args]
        types = zip(map(type_of, cores), map(type_of, args), strict=True)
        return _watched(op, args, partial(compile(op, self._on_host(op.name, args), *types), cores))

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        x = args[-1]
        if isinstance(op, Transfer):
            return op.perform(x)
        if isinstance(x, DeviceArray) and op in (positive, stop_gradient, reassign):
            return x
        if isinstance(x, DeviceArray) and isinstance(op, Reshape) and (view := self.device._reshaped(x, op.shape)):
            return view
        return self._run(self._single, op, args)[0]

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        if isinstance(op, Custom):
            return op.lowered(args)
        if not isinstance(op, Call):
            return self._run(self._single if isinstance(op, Routine) else self._compile, op, args)
        return self.call(op, args, ())

    def call(self, op: Call, args: Sequence[Value], spare: Collection[int]) -> list[Value]:
        """It may take over the memory of the `spare` arguments, which then show the values that replace them."""
        return _watched(op, args, partial(self.compiled(op, self._on_host(op.name, args)), args, spare))

    def compiled(self, op: Call, on_host: Flags) -> Hosted:
        known = self._calls.setdefault(op, {})
        if on_host not in known:
            with debug_hooks.phase("compiling"):
                known[on_host] = Hosted(self.device, op.program, on_host, op.updates)
        return known[on_host]


def _watched(op: Op | MultiOp, args: Sequence[Value], run: Callable[[], list[Value]]) -> list[Value]:
    return list(debug_hooks.on_evaluate(op, args, run)) if active_hooks else run()
