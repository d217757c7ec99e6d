"""A compiled program as an operation. Its derivatives and batched forms are compiled programs too, made when needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import TypeVar, cast

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, DeviceArray, mixed_devices_error
from wengert.core.dtypes import bool_, compute_dtype
from wengert.core.executable import Executable
from wengert.core.ir.program import Equation, Program, Var, apply_op, split_at
from wengert.core.op import MultiOp, Op
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.flat_transforms import (
    CotangentLayout,
    batch_program,
    flatten_cotangents,
    unflatten_cotangents,
)
from wengert.interpreters.forward import JVPInterpreter
from wengert.interpreters.guards import Guard
from wengert.interpreters.recording import Recorder, vjp_flat
from wengert.interpreters.split_executable import SplitExecutable
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import Broadcast
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import Elementwise
from wengert.utils.lists import expand_list, not_none
from wengert.utils.locks import CachedProperty

T = TypeVar("T")
R = TypeVar("R")
Flags = tuple[bool, ...]


class Call(MultiOp):
    """A call of a compiled program. Every program, for every device, is compiled by `executable`.

    Args:
        program: The program.
        visible: How many of the leading results reach the user, by default all. The others are residuals.
        updates: Maps the position of an output to the position of the input that it will replace.
        label: The name under which graphs, profiles and messages show the call.
    """

    def __init__(
        self, program: Program, visible: int | None = None, updates: Mapping[int, int] | None = None, label: str = "jit"
    ) -> None:
        self.program = program
        self.visible = len(program.outputs) if visible is None else visible
        self.updates = updates or {}
        self.label = label
        self.types = [var.type for var in program.inputs]
        self.has_effects = program.has_effects
        self._executables: dict[tuple[Device, Flags, bool], Executable] = {}
        self._jvps: dict[Flags, tuple[Call, Flags]] = {}
        self._batches: dict[tuple[Flags, int, Hashable], tuple[Call, Flags]] = {}
        self._splits: dict[Flags, ForwardBackwardSplit] = {}

    @property
    def name(self) -> str:
        return self.label

    def derived(self, program: Program, visible: int) -> Call:
        """Return a call of a transformed version of this program, under the same label."""
        return Call(program, visible, label=self.label)

    def executable(self, device: Device, args: Sequence[Value] = ()) -> Executable:
        """Return the program compiled for `device`. On an accelerator, it depends on which `args` are on the host."""
        on_host = () if device is CPU else self._find_host_arguments(device, args)
        key = device, on_host, bool(active_hooks) and debug_hooks.times_kernels()
        if key not in self._executables:
            with debug_hooks.phase("compiling"):
                if device is CPU:
                    executable = device._compile(self.program, self.updates)
                else:
                    executable = SplitExecutable(device, self.program, on_host, self.updates)
            self._executables.setdefault(key, executable)
        return self._executables[key]

    def _find_host_arguments(self, device: Device, args: Sequence[Value]) -> Flags:
        """Flag the arguments that are on the host, and raise if any other is not on `device`."""
        for x in args:
            if isinstance(x, DeviceArray) and x.device is not device:
                raise mixed_devices_error(self.name, x.device, device)
        return tuple([not isinstance(x, DeviceArray) for x in args])

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return cast("list[np.ndarray]", self.executable(CPU)(args))

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        """Without guards, since NumPy may round otherwise."""
        return self.program.replay(args, lambda op, values: values if isinstance(op, Guard) else apply_op(op, values))

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [atom.type for atom in self.program.outputs]

    def expand(self, args: Sequence[Value]) -> list[Value]:
        return self.program.replay(args)

    def for_recompute(self) -> MultiOp:
        return self._rerun if self.has_effects else self

    @CachedProperty
    def _rerun(self) -> Call:
        return self.derived(self.program.for_recompute(), self.visible)

    def in_stages(self) -> Callable[[Sequence[Value]], list[Value]] | None:
        return None if self._stages is None else self._stages.replay

    @CachedProperty
    def _stages(self) -> Program | None:
        stages = split_at(self.program, self.program.outputs[: self.visible])
        if len(stages) < 2:
            return None
        lines = [Equation(self.derived(stage, 0), stage.inputs, results) for stage, results in stages]
        return Program(self.program.inputs, tuple(lines), self.program.outputs)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        call, moving = _once(self._jvps, tuple(not_none(tangents)), self._derive_jvp)
        results = call(*args, *[tangent for tangent in tangents if tangent is not None])
        return results[: len(moving)], expand_list(results[len(moving) :], moving)

    def _derive_jvp(self, moving: Flags) -> tuple[Call, Flags]:
        found: list[Value | None] = []

        def pushed(values: list[Value]) -> list[Value]:
            level, count = JVPInterpreter("jvp"), len(moving)
            results = self.program.replay(list(map(level.wrap, values[:count], expand_list(values[count:], moving))))
            found.extend(map(level.tangent_of, results))
            return [*map(level.unwrap, results), *[tangent for tangent in found if tangent is not None]]

        return self.derived(
            trace_to_program(pushed, [*self.types, *compress(self.types, moving)]), self.visible
        ), tuple(not_none(found))

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        key = tuple(batched), args[batched.index(True)].shape[0], axis_name
        call, results_batched = _once(self._batches, key, partial(self._derive_batch, list(map(type_of, args))))
        return call(*args), results_batched

    def _derive_batch(self, types: list[ArrayType], key: tuple[Flags, int, Hashable]) -> tuple[Call, Flags]:
        batched, _, axis_name = key
        program, found = batch_program(self.program, types, batched, axis_name)
        return self.derived(program, self.visible), tuple(found)

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        split = _once(self._splits, tuple(wanted), partial(ForwardBackwardSplit, self))
        results = split.forward(*args)
        count = len(split.depends)
        return results[:count], split.depends, partial(split.pull, [*args, *results[count:]])


class ForwardBackwardSplit:
    """A program cut in two for reverse mode.

    The forward half also returns residuals: the costly results that the backward half needs. What is cheap, the
    backward half computes again from them and the arguments, where it fuses into kernels that run anyway.
    """

    def __init__(self, call: Call, wanted: Flags) -> None:
        self.program, self.types, self.wanted = call.program, call.types, wanted
        self._backwards: dict[tuple[CotangentLayout, Flags], tuple[Call, CotangentLayout]] = {}
        self.depends: list[bool] = []

        def recorded(args: list[Value]) -> list[Value]:
            recorder = Recorder("grad")
            results = self.program.replay([recorder.track(x) if on else x for x, on in zip(args, wanted, strict=True)])
            self.depends = not_none(map(recorder.node_of, results))
            return list(map(recorder.unwrap, results))

        forward = trace_to_program(recorded, self.types)

        # Every trace of both halves starts with these same equations, so a residual is known by its position.
        self.length = len(forward.equations)
        costly = [(n, line) for n, line in enumerate(forward.equations) if _is_costly(line.op)]
        self.positions = [(n, k) for n, line in costly for k in range(len(line.results))]
        general, _ = self._backward(tuple(map(int, self.depends)), (False,) * len(wanted))
        used = {atom for equation in general.equations for atom in equation.args}.union(general.outputs)
        self.positions = list(compress(self.positions, [var in used for var in general.inputs[len(wanted) :]]))
        outputs = (*forward.outputs, *self._residuals(forward))
        self.forward = (
            call.derived(Program(forward.inputs, forward.equations, outputs), call.visible) if self.positions else call
        )

    def _residuals(self, program: Program) -> list[Var]:
        return [program.equations[n].results[k] for n, k in self.positions]

    def _backward(self, layout: CotangentLayout, with_masks: Flags) -> tuple[Program, CotangentLayout]:
        """The program from the arguments, the residuals and the results' cotangents to those of the arguments."""
        count, found = len(self.types), list[int]()

        def both_halves(values: list[Value]) -> list[Value]:
            ends, useful = unflatten_cotangents(layout, values[count:]), compress(with_masks, self.wanted)
            parts = vjp_flat(self.program.replay, values[:count], self.wanted, ends, useful)
            arrays, found[:] = flatten_cotangents(expand_list(parts, self.wanted), with_masks)
            return arrays

        outputs = zip([atom.type for atom in self.program.outputs], layout, strict=True)
        seeds = [ArrayType(y.shape, dtype) for y, n in outputs for dtype in (compute_dtype(y.dtype), bool_)[:n]]
        joint = trace_to_program(both_halves, self.types + seeds)
        inputs = (*joint.inputs[:count], *self._residuals(joint), *joint.inputs[count:])
        effects = [var for line in joint.equations[self.length :] if line.op.has_effects for var in line.results]
        lines = Program(inputs, joint.equations, (*joint.outputs, *effects)).pruned(with_checks=False).equations
        return Program(inputs, lines, joint.outputs), tuple(found)

    def _derive(self, key: tuple[CotangentLayout, Flags]) -> tuple[Call, CotangentLayout]:
        program, layout = self._backward(*key)
        return Call(program, visible=0), layout

    def pull(
        self, saved: Sequence[Value], seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]
    ) -> list[Cotangent | None]:
        arrays, layout = flatten_cotangents(seeds, [True] * len(seeds))
        call, found = _once(self._backwards, (layout, tuple(with_masks)), self._derive)
        return unflatten_cotangents(found, call(*saved, *arrays))


def _is_costly(op: Op | MultiOp) -> bool:
    return isinstance(op, MultiOp) or not (
        op.makes_view or op.can_fail or isinstance(op, Elementwise | Broadcast | Iota)
    )


def _once(cache: dict[T, R], key: T, derive: Callable[[T], R]) -> R:
    if key not in cache:
        cache[key] = derive(key)
    return cache[key]
