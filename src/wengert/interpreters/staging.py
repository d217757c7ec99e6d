"""Staging: a level that computes nothing and writes each op down as a line of a program."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.ir.program import Atom, Equation, Literal, Program, Var
from wengert.core.op import MultiOp, Op, stage_effects_in
from wengert.core.shapes import checked_shape
from wengert.core.values import ArrayType, Level, Tracer, Value, escaped_tracer_error, strip_closed_tracers, type_of
from wengert.ops.broadcasting import Broadcast


class StagingTracer(Tracer):
    __slots__ = ("var",)

    def __init__(self, level: Level, var: Var) -> None:
        self.level, self.var = level, var
        self.shape, self.dtype = var.type

    def lower(self) -> Value:
        if self.level.closed:
            raise escaped_tracer_error(self.level)
        assert isinstance(self.level, StagingInterpreter)
        if (value := self.level.constant_fold(self)) is not None:
            return value
        raise TypeError(
            f"inside {self.level.name} a tensor has no values yet, so NumPy cannot read them; "
            "use wengert's functions instead of NumPy's or SciPy's, and index only tensors with it"
            + "; or use wg.callback, or name the argument that it comes from in static_argnums"
            * (self.level.name == "jit")
        )

    def concretize(self) -> np.ndarray:
        assert isinstance(self.level, StagingInterpreter)
        return super().concretize() if self.level.closed else self.level.concretize(self)


class StagingInterpreter(Level):
    """Builds a program. A tracer of a lower level that it meets becomes one more input, listed in `closure`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.inputs: list[Var] = []
        self.equations: list[Equation] = []
        self.closure: dict[Tracer, Var] = {}
        self._constants: dict[Hashable, tuple[np.ndarray, Atom]] = {}

    def input(self, type: ArrayType) -> StagingTracer:
        self.inputs.append(Var(type))
        return StagingTracer(self, self.inputs[-1])

    def concretize(self, x: StagingTracer) -> np.ndarray:
        raise TypeError(
            f"inside {self.name} Python cannot read a traced value; use wg.cond or wg.where instead of `if`, "
            "index a tensor instead of a list, and use wg.dynamic_slice for a slice"
        )

    def constant_fold(self, x: StagingTracer) -> np.ndarray | None:
        """The values of `x`, if the program may take them for a constant."""
        return None

    def atom(self, value: Value) -> Atom:
        value = strip_closed_tracers(value)
        if not isinstance(value, Tracer):
            return self._constant(np.asarray(value))
        if isinstance(value, StagingTracer) and value.level is self:
            return value.var
        return self.closure.setdefault(value, Var(type_of(value)))

    def _constant(self, array: np.ndarray) -> Atom:
        """A literal, or the broadcast of a smaller one: zeros then cost no memory traffic."""
        if (known := self._constants.get(id(array))) is not None:
            return known[1]
        core = unbroadcast(array)
        key = (core.dtype, core.shape, core.tobytes()) if core.size <= 64 else id(array)
        atom = self._constants.setdefault(key, (array, Literal(core)))[1]
        if core.shape != array.shape:
            atom = self.add_equation(Broadcast(array.shape), (atom,), [type_of(array)])[0]
        self._constants[id(array)] = array, atom  # holding the array keeps its id its own
        return atom

    def add_equation(self, op: Op | MultiOp, args: tuple[Atom, ...], types: Sequence[ArrayType]) -> tuple[Var, ...]:
        results = tuple(map(Var, types))
        for var in results if active_hooks else ():
            var.location = debug_hooks.location_of(op.name) if debug_hooks.thread.hooks else None
        self.equations.append(Equation(op, args, results))
        return results

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        type = op.infer(*map(type_of, args))
        checked_shape(type.shape, op.name)
        return StagingTracer(self, self.add_equation(op, tuple(map(self.atom, args)), [type])[0])

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        if (results := op.expand(args)) is not None:
            return results
        types = op.infer([type_of(arg) for arg in args])
        return [StagingTracer(self, var) for var in self.add_equation(op, tuple(map(self.atom, args)), types)]

    def finish(self, outputs: Sequence[Value]) -> Program:
        atoms = tuple(map(self.atom, outputs))
        return Program((*self.inputs, *self.closure.values()), tuple(self.equations), atoms)


def unbroadcast(array: np.ndarray) -> np.ndarray:
    if not array.ndim or not array.size:
        return array
    core = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    words = [x.view(f"u{x.itemsize}") for x in ([core] if core.itemsize <= 8 else [core.real, core.imag])]
    if all(bits.flat[0] == bits.flat[-1] and bits.min() == bits.max() for bits in words):
        return np.asarray(core.flat[0])
    return array if core.shape == array.shape else core


def trace_to_program(
    f: Callable[[list[Value]], Sequence[Value]], types: Sequence[ArrayType], stager: StagingInterpreter | None = None
) -> Program:
    """The program of a function on values that closes over no tracer."""
    stager = stager or StagingInterpreter("jit")
    try:
        with (
            stage_effects_in(stager),
            debug_hooks.at_location(debug_hooks.UNKNOWN_LOCATION),
        ):  # the program may serve other lines too
            return stager.finish(f([stager.input(type) for type in types]))
    finally:
        stager.closed = True
