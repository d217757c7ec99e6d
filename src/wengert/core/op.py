"""The interface of ops and of their interpreters, and `bind`, the one function through which ops are applied."""

from __future__ import annotations

import contextvars
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, MaskedCotangent, Pullback
from wengert.core.debug_hooks import active_hooks
from wengert.core.shapes import Shape, checked_shape
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import symbols_of
from wengert.core.values import ArrayType, Level, Tracer, Value, strip_closed_tracers, type_of

# NumPy keeps its error state in a context variable. In this context, all floating-point warnings are off.
_no_warnings_context = contextvars.Context()
_no_warnings_context.run(np.seterr, all="ignore")

# `no_fp_warnings().run(f, ...)` lets NaN and inf arise without warnings, at a tenth of the cost of `np.errstate`.
no_fp_warnings = _no_warnings_context.copy

# The values that a derivative rule reads are numbered by argument. This number stands for the op's result.
RESULT = -1


class NoDerivativeError(TypeError):
    """A user's function has no derivative rule for the mode in which it is being differentiated."""


class Operation:
    """The base of `Op` and `MultiOp`. An op's parameters are its fields, so equal ops compare and hash equal."""

    __slots__ = ()

    can_fail = False  # Whether the op checks values and may raise. If so, it runs even if its result is unused.
    has_effects = False  # Whether the op has side effects. If so, it runs on every call, even on constant arguments.
    # Whether the op's fields may hold symbolic sizes even if no operand has any. NumPy cannot evaluate such an op.
    may_hold_sizes = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def describe(self) -> str:
        """Return the text for a program listing: the name, with any parameters that the types do not show."""
        return self.name


class Op(Operation):
    """A primitive with one result. Its rules take values, so they serve higher derivatives and nested transforms."""

    __slots__ = ()

    uses_mask = False  # Whether `vjp_masked` uses the cotangent's mask, instead of dropping it.
    makes_view = False  # Whether `evaluate` may return a NumPy view of an argument.

    def __call__(self, *args: Value) -> Value:
        return bind(self, args)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        """Compute the result on NumPy arrays."""
        raise NotImplementedError

    def infer(self, *args: ArrayType) -> ArrayType:
        """Return the type of the result, or raise if the op does not accept arguments of these types."""
        raise NotImplementedError

    def expand(self, *args: Value) -> Value | None:
        """Compute the result with other ops. An op that the compiler cannot lower directly must implement this."""
        return None

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> Value:
        """Apply the op so that it cannot raise unless `is_active` is true.

        Under `vmap`, every batch element runs every branch of a `cond`, including the branches that it does not take.
        """
        return self(*args)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        """Return the positions of the values that `vjp` needs for argument `index`, or None if it has no derivative."""
        return None

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        """Return the tangent of the result. None stands for a zero tangent, and at least one tangent is not None."""
        raise NotImplementedError

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        """Return the cotangent of argument `index`, which has `shape`, given the cotangent `g` of the result.

        `saved` holds the arguments and then the result, but only the positions that `vjp_reads` names are valid.
        """
        raise NotImplementedError

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        """Like `vjp`, for a cotangent with a mask."""
        return self.vjp(index, g.value, saved, shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        """Apply the op to a batch. The batch is the first axis of the result and of each batched argument."""
        raise NotImplementedError


@dataclass(slots=True, unsafe_hash=True)
class SizeBinding(Op):
    """An op that makes its operand the value of `symbol`, which is at most `capacity`.

    This is the base of `ops.size_values.BoundedSize`, which `Program` has to recognize but cannot import.
    """

    symbol: Symbol
    capacity: int


class MultiOp(Operation):
    """An op with any number of results, such as a loop or a call of a compiled program."""

    __slots__ = ()

    def __call__(self, *args: Value) -> list[Value]:
        level = highest_level(args)
        # An effect must become part of the program that is being traced, even if no argument belongs to that trace.
        stager = staging.level if self.has_effects else None
        if stager is not None and (level is None or level.priority < stager.priority):
            level = stager
        if level is None and self.may_hold_sizes:
            level = _level_for_constants(self)
        if isinstance(level, Interpreter):
            return self(*map(strip_closed_tracers, args)) if level.closed else level.apply_multi(self, args)
        arrays = [np.asarray(arg) for arg in args]
        if active_hooks:
            return list(debug_hooks.on_evaluate(self, arrays, lambda: no_fp_warnings().run(self.evaluate, arrays)))
        return list(no_fp_warnings().run(self.evaluate, arrays))

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        """Compute the results on NumPy arrays."""
        raise NotImplementedError

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[Value] | None:
        """Compute the results without compiled code, for debugging. Return None if `evaluate` does that already."""
        return None

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        """Return the types of the results."""
        raise NotImplementedError

    def expand(self, args: Sequence[Value]) -> list[Value] | None:
        """Compute the results with other ops, if this op is to be inlined into a program that is being traced."""
        return None

    def for_recompute(self) -> MultiOp:
        """Return the op without the effects that its results do not depend on, so that a backward pass can rerun it."""
        return self

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        """Apply the op so that it cannot raise, run a callback or enter a loop unless `is_active` is true."""
        return self(*args)

    def in_stages(self) -> Callable[[Sequence[Value]], list[Value]] | None:
        """If one result is computed from another, return a function that applies the op as several ops in a row.

        The autograd graph then shows the dependence, so one result can be differentiated with respect to the other.
        """
        return None

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        """Return the results and their tangents. None stands for a zero tangent."""
        raise NotImplementedError

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        """Return the results, a flag for each result that depends on the `wanted` arguments, and the pullback."""
        raise NotImplementedError

    def nonzero_results(self, in_nonzero: Sequence[bool]) -> Iterable[bool]:
        """Return which results may have a nonzero tangent, given the arguments that have one."""
        return itertools.repeat(True)

    def check_differentiable(self, needed: Iterable[bool]) -> None:
        """Raise if a backward pass needs the cotangent of an argument for which the pullback gives none."""

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        """Apply the op to a batch whose axis is called `axis_name`. Return the results, and which are batched."""
        raise NotImplementedError


class Interpreter(Level):
    """A level that has tracers, and gives ops on those tracers their meaning."""

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        raise NotImplementedError

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        raise NotImplementedError


class Stager(Interpreter):
    """An interpreter that builds a program. `interpreters/staging.py` implements it.

    Attributes:
        constants: The level that takes an op with symbolic sizes if all its operands are NumPy arrays.
    """

    constants: Interpreter

    def atom(self, value: Value) -> object:
        """Make `value` part of the program, and return the variable or the literal that stands for it there."""
        raise NotImplementedError

    def size_of(self, x: Tracer) -> int:
        """Return the integer scalar `x` as a size."""
        raise NotImplementedError

    def bounded_size_of(self, x: Tracer) -> int | None:
        """Like `size_of`, for the operand of a `SizeBinding`. Return None inside a loop's body or a branch."""
        return None


class _StagingState(threading.local):
    level: Interpreter | None = None  # The innermost interpreter that is building a program in this thread.


staging = _StagingState()


@contextmanager
def stage_effects_in(level: Interpreter | None) -> Iterator[None]:
    """Send ops with effects to `level`, even if their arguments are constants. With None, effects happen at once."""
    outer_level, staging.level = staging.level, level
    try:
        yield
    finally:
        staging.level = outer_level


def highest_level(args: Sequence[Value]) -> Level | None:
    """Return the level with the highest priority among the tracers in `args`, or None if all are NumPy arrays."""
    highest = None
    for arg in args:
        if isinstance(arg, Tracer) and (highest is None or arg.level.priority > highest.priority):
            highest = arg.level
    return highest


def _level_for_constants(op: Operation) -> Level | None:
    """Return the level for an op whose operands are NumPy arrays, or None if NumPy can evaluate it."""
    return staging.level.constants if isinstance(staging.level, Stager) and symbols_of(op) else None


def bind(op: Op, args: Sequence[Value]) -> Value:
    """Apply `op`: hand it to the highest level among its arguments, or evaluate it if all are NumPy arrays."""
    level = None
    for arg in args:  # This inlines `highest_level`, because every op passes here.
        if isinstance(arg, Tracer) and (level is None or arg.level.priority > level.priority):
            level = arg.level
    if op.may_hold_sizes and level is None and staging.level is not None:
        level = _level_for_constants(op)
    if isinstance(level, Interpreter):
        return bind(op, [strip_closed_tracers(arg) for arg in args]) if level.closed else level.apply(op, args)
    evaluate: Callable[..., np.ndarray] = op.evaluate
    try:
        return _evaluate_with_hooks(op, args) if active_hooks else no_fp_warnings().run(evaluate, *args)
    except (ValueError, OverflowError) as error:
        numpy_error = error
    # The op's own shape rule gives a better message than NumPy, so let it raise first.
    checked_shape(op.infer(*map(type_of, args)).shape, op.name)
    raise numpy_error


def _evaluate_with_hooks(op: Op, args: Sequence[Value]) -> Value:
    return debug_hooks.on_evaluate(op, args, lambda: [no_fp_warnings().run(op.evaluate, *map(np.asarray, args))])[0]
