"""What an op must say about itself, and the one way in which ops are applied."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.shapes import Shape, checked_shape
from wengert.core.values import ArrayType, Level, Tracer, Value, strip_closed_tracers, type_of

_silenced = contextvars.Context()
_silenced.run(np.seterr, all="ignore")
# `no_fp_warnings().run(f, ...)` lets NaN and inf arise without warnings, at a tenth of the cost of np.errstate.
no_fp_warnings = _silenced.copy


class _Staging(threading.local):
    level: Level | None = None  # the innermost one that is writing a program


staging = _Staging()


@contextmanager
def stage_effects_in(level: Level | None) -> Iterator[None]:
    """Have `level` write effects into its program. With None they happen at once."""
    before, staging.level = staging.level, level
    try:
        yield
    finally:
        staging.level = before


class MaskedCotangent:
    """A cotangent that is zero wherever `mask` is False because those elements were not selected.

    Unlike a computed zero, it stays zero when it meets NaN or inf. The mask broadcasts to the value.
    """

    __slots__ = ("mask", "value")

    def __init__(self, value: Value, mask: Value) -> None:
        self.value, self.mask = value, mask


class DeferredCotangent:
    """A cotangent that is a sum of parts, each for some elements, and is put together only when it is read."""

    def add(self, other: Cotangent) -> DeferredCotangent:
        """The sum, for which both terms are given up."""
        raise NotImplementedError

    def resolve(self, with_mask: bool) -> Value | MaskedCotangent:
        raise NotImplementedError


Cotangent: TypeAlias = Value | MaskedCotangent | DeferredCotangent
Pullback: TypeAlias = Callable[[Sequence[Cotangent | None], Sequence[bool]], list[Cotangent | None]]
RESULT = -1  # the position of an op's result, after its arguments, among the values that a rule reads


class NoDerivativeError(TypeError):
    """A function of the user's has no rule for the mode in which it is differentiated."""


class Operation:
    """What a line of a program applies. Parameters are fields, so equal operations compare and hash equal."""

    __slots__ = ()
    can_fail = False  # it can fail on values, so it runs even if its result is unused
    has_effects = False  # it acts outside the program, so it also runs each time, even on constants

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def describe(self) -> str:
        """The name with the parameters that the types of a program's line do not show."""
        return self.name


class Op(Operation):
    """A primitive with one result. Its rules are written on values, so they serve every order and nesting."""

    __slots__ = ()
    uses_mask = False  # whether `vjp_masked` makes use of a mask
    makes_view = False

    def __call__(self, *args: Value) -> Value:
        return bind(self, args)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def infer(self, *args: ArrayType) -> ArrayType:
        """The result's type. Raises if the arguments do not fit."""
        raise NotImplementedError

    def expand(self, *args: Value) -> Value | None:
        """The result by way of other ops, for a primitive that the compiler does not know."""
        return None

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> Value:
        """For a lane that may be idle, and must then not fail a check."""
        return self(*args)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        """The positions of the values that `vjp` needs for argument `index`; None if that has no derivative."""
        return None

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        """The result's tangent. None stands for zero, and at least one tangent is given."""
        raise NotImplementedError

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        """The cotangent of argument `index`, which has `shape`. Only the `vjp_reads` of `saved` are valid."""
        raise NotImplementedError

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return self.vjp(index, g.value, saved, shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        """The op on a batch. Batched arguments, and the result, have the batch as their first axis."""
        raise NotImplementedError


class MultiOp(Operation):
    """An operation with any number of results, such as a call of a compiled program."""

    __slots__ = ()

    def __call__(self, *args: Value) -> list[Value]:
        level = highest_level(args)
        if (
            self.has_effects
            and staging.level is not None
            and (level is None or level.priority < staging.level.priority)
        ):
            level = staging.level
        if level is None:
            arrays = [np.asarray(arg) for arg in args]
            if active_hooks:
                return list(debug_hooks.on_evaluate(self, arrays, lambda: no_fp_warnings().run(self.evaluate, arrays)))
            return list(no_fp_warnings().run(self.evaluate, arrays))
        return self(*map(strip_closed_tracers, args)) if level.closed else level.apply_multi(self, args)

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[Value] | None:
        """The results op by op, if `evaluate` may run compiled code."""
        return None

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        raise NotImplementedError

    def expand(self, args: Sequence[Value]) -> list[Value] | None:
        """The results by way of other operations, if this one is not to stand in a program itself."""
        return None

    def for_recompute(self) -> MultiOp:
        """The same results, with only those effects that they depend on: a backward pass computes them again."""
        return self

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        """For a lane that may be idle, and must then not fail a check, call back or enter a loop."""
        return self(*args)

    def in_stages(self) -> Callable[[Sequence[Value]], list[Value]] | None:
        """Where one result is computed from another, the same in several steps, so that history shows it."""
        return None

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        raise NotImplementedError

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        """The results, which of them depend on the `wanted` arguments, and the backward pass.

        That takes the results' cotangents, and for each argument whether a mask on its cotangent would be of use.
        """
        raise NotImplementedError

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        """The results for a batch whose axis has this name, and which of them are batched."""
        raise NotImplementedError


def highest_level(args: Sequence[Value]) -> Level | None:
    top = None
    for arg in args:
        if isinstance(arg, Tracer) and (top is None or arg.level.priority > top.priority):
            top = arg.level
    return top


def _watched(op: Op, args: Sequence[Value]) -> Value:
    return debug_hooks.on_evaluate(op, args, lambda: [no_fp_warnings().run(op.evaluate, *map(np.asarray, args))])[0]


def bind(op: Op, args: Sequence[Value]) -> Value:
    """Hand `op` to the highest level among its arguments, or evaluate it if there is none."""
    level = None
    for arg in args:  # `highest_level`, without the cost of a call
        if isinstance(arg, Tracer) and (level is None or arg.level.priority > level.priority):
            level = arg.level
    if level is not None:
        return bind(op, [strip_closed_tracers(arg) for arg in args]) if level.closed else level.apply(op, args)
    evaluate: Callable[..., np.ndarray] = op.evaluate
    try:
        return _watched(op, args) if active_hooks else no_fp_warnings().run(evaluate, *args)
    except (ValueError, OverflowError) as error:
        failure = error
    checked_shape(op.infer(*map(type_of, args)).shape, op.name)  # says what is wrong in our words
    raise failure
