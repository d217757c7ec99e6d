"""Staging: the interpreter that computes nothing, and records each op as an equation of a program.

This is the tracing behind `jit`, and behind the bodies of loops and branches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.ir.program import Atom, Equation, Literal, Program, Var
from wengert.core.ir.verifier import check_pass
from wengert.core.op import MultiOp, Op, Stager, stage_effects_in, staging
from wengert.core.shapes import checked_shape
from wengert.core.values import ArrayType, Level, Tracer, Value, escaped_tracer_error, strip_closed_tracers, type_of
from wengert.interpreters.symbolic_constants import CONSTANTS, DeferredOp, SymbolicConstant
from wengert.ops.broadcasting import Broadcast
from wengert.ops.size_values import Fill

_MAX_COMPARED_ELEMENTS = 64  # Constants up to this size share a literal if their contents are equal.


class StagingTracer(Tracer):
    """Stands for a variable of the program that is being traced. It has a shape and a dtype, but no values."""

    __slots__ = ("var",)

    def __init__(self, level: Level, var: Var) -> None:
        self.level = level
        self.var = var
        self.shape, self.dtype = var.type

    def lower(self) -> Value:
        if self.level.closed:
            raise escaped_tracer_error(self.level)
        assert isinstance(self.level, StagingInterpreter)
        if (value := self.level.constant_fold(self)) is not None:
            return value
        message = (
            f"inside {self.level.name} a tensor has no values yet, so NumPy cannot read them; "
            "use wengert's functions instead of NumPy's or SciPy's, and index only tensors with it"
        )
        if self.level.is_jit:
            message += "; or use wg.callback, or name the argument that it comes from in static_argnums"
        raise TypeError(message)

    def concretize(self) -> np.ndarray:
        assert isinstance(self.level, StagingInterpreter)
        return super().concretize() if self.level.closed else self.level.concretize(self)

    def as_size(self) -> int:
        assert isinstance(self.level, StagingInterpreter)
        return super().as_size() if self.level.closed else self.level.size_of(self)

    def as_bounded_size(self) -> int | None:
        assert isinstance(self.level, StagingInterpreter)
        return self.level.bounded_size_of(self)


class StagingInterpreter(Stager):
    """Builds a program from the ops that are applied to its tracers.

    A tracer of an enclosing transform that the function closes over becomes an extra input. `closure` maps each such
    tracer to its input variable.

    Args:
        name: The transform's name, which is only shown in messages.
        is_jit: Whether the trace is for `jit`, so that an error may suggest remedies such as `static_argnums`.
    """

    pass_name = "tracing"  # The verifier blames this pass for a malformed program.
    constants = CONSTANTS

    def __init__(self, name: str, is_jit: bool = False) -> None:
        super().__init__(name)
        self.is_jit = is_jit
        self.inputs: list[Var] = []
        self.equations: list[Equation] = []
        self.closure: dict[Tracer, Var] = {}
        # Keyed by an array's id, and for a small array also by its contents. Each entry keeps its array alive, so that
        # no other array can get the same id.
        self._constants: dict[Hashable, tuple[np.ndarray, Atom]] = {}
        self._deferred_results: dict[DeferredOp, tuple[Var, ...]] = {}

    def input(self, type: ArrayType) -> StagingTracer:
        """Add an input to the program, and return its tracer."""
        self.inputs.append(Var(type))
        return StagingTracer(self, self.inputs[-1])

    def concretize(self, x: StagingTracer) -> np.ndarray:
        """Return the value of `x` for Python to act on, as in `if x:`. Only `GuardingInterpreter` can do that."""
        raise self.unreadable_error("use wg.cond or wg.where instead of `if`, and index a tensor instead of a list")

    def unreadable_error(self, advice: str) -> TypeError:
        return TypeError(f"inside {self.name} Python cannot read a traced value; {advice}")

    def size_of(self, x: Tracer) -> int:
        return int(x.concretize())

    def constant_fold(self, x: StagingTracer) -> np.ndarray | None:
        """Return the values of `x` if the program may treat them as constant, and otherwise None."""
        return None

    def atom(self, value: Value) -> Atom:
        """Return the variable or the literal that stands for `value` in the program."""
        value = strip_closed_tracers(value)
        if not isinstance(value, Tracer):
            return self._constant(np.asarray(value))
        if isinstance(value, StagingTracer) and value.level is self:
            return value.var
        if isinstance(value, SymbolicConstant):
            return self._symbolic_constant(value)
        return self.closure.setdefault(value, Var(type_of(value)))

    def _symbolic_constant(self, x: SymbolicConstant) -> Var:
        """Add the equations that compute `x`, unless the program has them already, and return its variable."""
        for deferred in x.source.with_dependencies(skipped=self._deferred_results):
            op = Broadcast(deferred.op.shape) if isinstance(deferred.op, Fill) else deferred.op
            args = tuple(map(self.atom, deferred.args))
            self._deferred_results[deferred] = self.add_equation(op, args, deferred.types)
        return self._deferred_results[x.source][x.index]

    def _constant(self, array: np.ndarray) -> Atom:
        """Return a literal for `array`, or the broadcast of a smaller literal if `array` repeats its elements.

        A compiled kernel then does not have to load an array of zeros from memory.
        """
        if (entry := self._constants.get(id(array))) is not None:
            return entry[1]
        compact = unbroadcast(array)
        is_small = compact.size <= _MAX_COMPARED_ELEMENTS
        key = (compact.dtype, compact.shape, compact.tobytes()) if is_small else id(array)
        _, atom = self._constants.setdefault(key, (array, Literal(compact)))
        if compact.shape != array.shape:
            (atom,) = self.add_equation(Broadcast(array.shape), (atom,), [type_of(array)])
        self._constants[id(array)] = array, atom
        return atom

    def add_equation(self, op: Op | MultiOp, args: tuple[Atom, ...], types: Sequence[ArrayType]) -> tuple[Var, ...]:
        """Append an equation whose results have these `types`, and return the result variables."""
        results = tuple(map(Var, types))
        if active_hooks and debug_hooks.thread.hooks:
            for var in results:
                var.location = debug_hooks.location_of(op.name)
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
        """Return the traced program. Its inputs are the declared ones, followed by those in `closure`."""
        atoms = tuple(map(self.atom, outputs))
        program = Program((*self.inputs, *self.closure.values()), tuple(self.equations), atoms)
        return check_pass(self.pass_name, program)


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """Return a smaller array that broadcasts to `array`, or `array` itself if there is no obvious one.

    Axes with a stride of 0 shrink to size 1, and an array whose elements all have the same bits becomes a scalar.
    """
    if not array.ndim or not array.size:
        return array
    compact = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    parts = [compact] if compact.itemsize <= 8 else [compact.real, compact.imag]  # No integer dtype has 128 bits.
    bit_patterns = [part.view(f"u{part.itemsize}") for part in parts]
    # Comparing the first element with the last rules out most arrays without a pass over all elements.
    if all(bits.flat[0] == bits.flat[-1] and bits.min() == bits.max() for bits in bit_patterns):
        return np.asarray(compact.flat[0])
    return array if compact.shape == array.shape else compact


def trace_to_program(
    f: Callable[[list[Value]], Sequence[Value]],
    types: Sequence[ArrayType],
    interpreter: StagingInterpreter | None = None,
) -> Program:
    """Trace `f` on inputs of these `types`, and return its program. `f` must not close over a tracer.

    Without an `interpreter`, error messages name the enclosing trace, or no transform if there is none.
    """
    if interpreter is None and isinstance(staging.level, StagingInterpreter):
        interpreter = StagingInterpreter(staging.level.name, staging.level.is_jit)
    elif interpreter is None:
        interpreter = StagingInterpreter("a traced function")
    try:
        # The program may be cached and called from elsewhere, so it must not record the current source location.
        with stage_effects_in(interpreter), debug_hooks.at_location(debug_hooks.UNKNOWN_LOCATION):
            return interpreter.finish(f([interpreter.input(type) for type in types]))
    finally:
        interpreter.closed = True
