"""The lowest level: it runs each op on a device's arrays as a program there.

What a program computes from a few numbers on the host alone (rates, counts of steps, keys) stays on the host.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from wengert.core import devices
from wengert.core.devices import Device, Placed, Sharded
from wengert.core.op import MultiOp, Op
from wengert.core.program import Atom, Equation, Literal, Program, Var
from wengert.core.values import ArrayType, Level, Value, type_of
from wengert.ops.broadcasting import broadcast
from wengert.ops.elementwise import positive, reassign, stop_gradient
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape
from wengert.ops.transfer import Transfer
from wengert.transforms.call import Call
from wengert.transforms.custom import Custom
from wengert.transforms.staging import trace, without_repeats

_FEW = 16  # elements
_REMEMBERED = 4096  # programs of single ops
Flags = tuple[bool, ...]


class Accelerator(Device):
    """A backend says how arrays get there and back, and how a program is compiled."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._level = OnDevice(self)

    def _description(self) -> str:
        raise NotImplementedError

    def _compile(self, program: Program) -> Callable[[Sequence[Placed]], list[Placed]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.name} ({self._description()})"


class Hosted:
    """A program, cut in a part for the host and the rest. Its outputs are on the device, unless they `stay`."""

    def __init__(self, device: Accelerator, program: Program, on_host: Flags, stay: Sequence[int] = ()) -> None:
        here = {var for var, is_here in zip(program.inputs, on_host, strict=True) if is_here}
        known: set[Atom] = {var for var in here if var.type.size <= _FEW}
        first: list[Equation] = []
        rest: list[Equation] = []
        for line in program.equations:
            is_small = all(var.type.size <= _FEW for var in line.results)
            is_known = all(x in known or isinstance(x, Literal) for x in line.args)
            if is_small and is_known and isinstance(line.op, Op) and not line.op.checks:
                known.update(line.results)
            (first if known.issuperset(line.results) else rest).append(line)
        self.kept = {n: atom for n in stay if (atom := program.outputs[n]) in known}
        outputs = tuple(atom for n, atom in enumerate(program.outputs) if n not in self.kept)
        rest = list(Program((), tuple(rest), outputs).pruned().equations)
        made = {var for line in rest for var in line.results}
        used = [*[x for line in rest for x in line.args], *outputs]
        sent = tuple(dict.fromkeys(x for x in used if isinstance(x, Var) and x not in made))
        self.first = Program(program.inputs, tuple(first), (*sent, *self.kept.values())).pruned()
        self.device, self.count, self.run = device, len(sent), device._compile(Program(sent, tuple(rest), outputs))

    def __call__(self, args: Sequence[Value]) -> list[Value]:
        values = self.first.replay(args)
        inputs = [x if isinstance(x, Placed) else self.device._upload(np.asarray(x)) for x in values[: self.count]]
        results: list[Value] = list(self.run([x for x in inputs if isinstance(x, Placed)]))
        for position, value in sorted(zip(self.kept, values[self.count :], strict=True), key=lambda pair: pair[0]):
            results.insert(position, value)
        return results


class OnDevice(Level):
    def __init__(self, device: Accelerator) -> None:
        super().__init__(device.name)
        self.device, self.rank = device, self.rank - sys.maxsize
        self._calls: weakref.WeakKeyDictionary[Call, dict[Flags, Hosted]] = weakref.WeakKeyDictionary()
        self._single = lru_cache(_REMEMBERED)(self._compile)

    def _on_host(self, caller: str, args: Sequence[Value]) -> Flags:
        for x in args:
            if isinstance(x, Placed) and x.device is not self.device:
                raise devices.mixed(caller, x.device, self.device)
        return tuple(not isinstance(x, Placed) for x in args)

    def _compile(self, op: Op | MultiOp, on_host: Flags, *types: tuple[ArrayType, ArrayType]) -> Hosted:
        """Each argument has the type in which it comes, and that to which it is repeated."""

        def single(values: list[Value]) -> list[Value]:
            args = [broadcast(x, whole.shape) for x, (_, whole) in zip(values, types, strict=True)]
            return [op(*args)] if isinstance(op, Op) else op(*args)

        return Hosted(self.device, trace(single, [given for given, _ in types]), on_host)

    def _run(self, compile: Callable[..., Hosted], op: Op | MultiOp, args: Sequence[Value]) -> list[Value]:
        cores = [x if isinstance(x, Placed) else without_repeats(np.asarray(x)) for x in args]
        types = zip(map(type_of, cores), map(type_of, args), strict=True)
        return compile(op, self._on_host(op.name, args), *types)(cores)

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        x = args[-1]
        if isinstance(op, Transfer):
            return op.perform(x)
        if isinstance(x, Placed) and (isinstance(op, Reshape) or op in (positive, stop_gradient, reassign)):
            return (
                x
                if isinstance(x, Sharded) and not isinstance(op, Reshape)
                else Placed(self.device, x.memory, op.infer(*map(type_of, args)))
            )
        return self._run(self._single, op, args)[0]

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        if isinstance(op, Custom):
            return op.lowered(args)
        if not isinstance(op, Call):
            return self._run(self._single if isinstance(op, Routine) else self._compile, op, args)
        on_host, compiled = self._on_host(op.name, args), self._calls.setdefault(op, {})
        if on_host not in compiled:
            stay = [new for new, old in op.updates.items() if on_host[old]]
            compiled[on_host] = Hosted(self.device, op.program, on_host, stay)
        return compiled[on_host](args)
