"""A program as StableHLO. The renderer is a level, so a rule may be written in terms of other ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from wengert.backends.xla import collectives, data_movement, products, reductions, routines, scalars
from wengert.backends.xla.text import Hlo, Writer
from wengert.core.dtypes import int32, int64
from wengert.core.ir.program import Program
from wengert.core.op import MultiOp, Op, Operation, stage_effects_in
from wengert.core.values import ArrayType, Value, type_of
from wengert.core.world import Intent, World
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.loop import ControlFlowOp, Loop, operations
from wengert.interpreters.mesh import MeshAxis
from wengert.interpreters.staging import trace_to_program
from wengert.ops import exchange
from wengert.ops.broadcasting import Broadcast, Sum, broadcast
from wengert.ops.contraction import Matmul
from wengert.ops.convolution import Convolve, Windows
from wengert.ops.correlation import Correlate
from wengert.ops.cumulative import Cumulative, Prod
from wengert.ops.decompositions import Cholesky, Solve
from wengert.ops.effects import Effect
from wengert.ops.elementwise import equal
from wengert.ops.extrema import ArgExtremum, Extremum, Max, Min
from wengert.ops.fourier import Fourier
from wengert.ops.gathering import BoundsCheck, Gather, Scatter
from wengert.ops.linear import broadcast_scalar
from wengert.ops.ordering import ArgSort, Iota
from wengert.ops.pointwise import Elementwise, cast, where
from wengert.ops.routine import Routine
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.slicing import Assemble, Slice, Update

_RULES: Mapping[type, Callable[..., Value]] = {
    Reshape: data_movement.reshaped,
    Transpose: data_movement.transposed,
    Broadcast: data_movement.repeated,
    Slice: data_movement.sliced,
    Update: data_movement.updated,
    Assemble: data_movement.assembled,
    Windows: data_movement.windows,
    Gather: data_movement.gathered,
    Scatter: data_movement.scattered,
    Sum: reductions.reduction,
    Extremum: reductions.reduction,
    ArgExtremum: reductions.first_extremum,
    Prod: reductions.product,
    Cumulative: reductions.running,
    ArgSort: reductions.order,
    Iota: reductions.count,
    Matmul: products.product,
    Convolve: products.convolution,
    Correlate: products.correlation,
}
_MULTI_RULES: Mapping[type, Callable[..., Sequence[Value]]] = {
    Fourier: routines.spectrum,
    Cholesky: routines.cholesky,
    Solve: routines.triangular,
    exchange.RankSum: collectives.total,
    exchange.RankAllToAll: collectives.swapped,
    exchange.RankAllGather: collectives.stacked,
    exchange.RankPermute: collectives.routed,
}
_NO_FAILURE: list[Value] = [np.zeros((), int64)] * 3


def _family(op: Operation, rules: Mapping[type, object]) -> type:
    """The class under which its rule stands, or else `object`."""
    return next((cls for cls in type(op).__mro__ if cls in rules), object)


def needs_host(op: Operation, replicated: bool) -> bool:
    """Whether StableHLO has nothing for it: Python code, most of LAPACK, and messages that leave the executable."""
    if isinstance(op, exchange.Exchange):
        return not (replicated and isinstance(op.world, MeshAxis))
    if isinstance(op, Solve):
        return op.form == "full"
    return isinstance(op, Routine | Effect) and _family(op, _MULTI_RULES) is object


def _is_composite(op: Operation) -> bool:
    is_known = not isinstance(op, Op) or isinstance(op, Elementwise | BoundsCheck) or _family(op, _RULES) is not object
    return isinstance(op, Custom) or not is_known


def expanded(program: Program) -> Program:
    """With only the ops that have a rule or need the host. A composite op may turn out to need it."""

    def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
        if isinstance(op, MultiOp) and not isinstance(op, Custom):
            return (op.with_programs(expanded) if isinstance(op, ControlFlowOp) else op)(*args)
        if isinstance(op, Op) and not _is_composite(op):
            return [op(*args)]
        parts = trace_to_program(
            op.lowered if isinstance(op, Custom) else partial(_expansion, op), list(map(type_of, args))
        )
        return parts.replay(args, apply)

    if not any(map(_is_composite, operations(program))):
        return program
    return trace_to_program(lambda args: program.replay(args, apply), [var.type for var in program.inputs]).pruned()


def _expansion(op: Op, args: list[Value]) -> list[Value]:
    if (result := op.expand(*args)) is None:
        raise TypeError(f"{op.name} cannot be written as StableHLO")
    return [result]


def _worlds(op: ControlFlowOp) -> list[World]:
    """Those whose devices meet inside it, and so must go the same way even if one of them has failed."""
    inside = [x for program in op.programs for x in operations(program)]
    return list(dict.fromkeys(x.world for x in inside if isinstance(x, exchange.Exchange)))


class Renderer(Writer):
    """Writes programs that are `expanded` and do not need the host.

    After a failed check the program goes on, but leaves its loops, and skips branches in which devices meet.

    Attributes:
        checks: Those that have been written, numbered from 1.
        failure: The number of the first that failed, or 0, and the least and the greatest value that it saw.
    """

    def __init__(self, platform: str | None, can_fail: bool) -> None:
        super().__init__(platform)
        self.can_fail = can_fail
        self.checks: list[BoundsCheck] = []
        self.failure = _NO_FAILURE

    def render(self, program: Program, args: Sequence[Value]) -> list[Value]:
        with stage_effects_in(self):
            return program.replay(list(map(self.lifted, args)))

    def has_failed(self, worlds: Sequence[World] = ()) -> Value:
        """On this device, or on any that it reaches through `worlds`."""
        own = ~equal(self.failure[0], 0)
        with stage_effects_in(self):
            return reduce(lambda failed, world: exchange.RankSum(world, Intent("check")).apply(failed), worlds, own)

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        shape, dtype = op.infer(*map(type_of, args))
        result: Value
        if 0 in shape:
            result = broadcast_scalar(shape, 0, dtype)
        elif isinstance(op, Elementwise):
            result = broadcast(self.lifted(scalars.rendered(self, op.expression, args)), shape)
        elif isinstance(op, BoundsCheck):
            result = self._checked(op, *args)
        else:
            result = _RULES[_family(op, _RULES)](op, *map(self.lifted, args))
        return self.lifted(result)

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        given, types = list(map(self.lifted, args)), op.infer([type_of(x) for x in args])
        if isinstance(op, Loop):
            results = self._loop(op, given)
        elif isinstance(op, Branch):
            results = self._branch(op, given[0], given[1:], types)
        elif isinstance(op, ControlFlowOp):
            results = op.lowered(given)
        elif not all(type.size for type in types):
            results = [broadcast_scalar(shape, 0, dtype) for shape, dtype in types]
        else:
            assert not needs_host(op, replicated=True)
            results = list(_MULTI_RULES[_family(op, _MULTI_RULES)](op, *given))
        return list(map(self.lifted, results))

    def _checked(self, check: BoundsCheck, x: Value) -> Value:
        self.checks.append(check)
        least, greatest = (fold(tuple(range(x.ndim)))(x) if x.ndim else x for fold in (Min, Max))
        is_first = ((least < check.low) | (greatest > check.high)) & equal(self.failure[0], 0)
        found = [np.array(len(self.checks), int64), least, greatest]
        self.failure = [where(is_first, new, old) for new, old in zip(found, self.failure, strict=True)]
        return x

    def _loop(self, op: Loop, args: list[Hlo]) -> list[Value]:
        """After the carry come the failure, if the body can fail, and the number of rounds, if that is known."""
        before, carried = self.failure, op.carried
        starts = [*args[:carried], *before * op.can_fail, *[np.zeros((), int64)] * (op.rounds is not None)]

        def enter(state: Sequence[Value]) -> None:
            self.failure = list(state[carried : carried + 3]) if op.can_fail else before

        def goes_on(*state: Hlo) -> list[Value]:
            enter(state)
            if op.rounds is not None:
                flag, may_stop = state[-1] < op.rounds, op.can_fail  # a plain count spares a GPU the wait for the flag
            else:  # IREE's compiler crashes on a condition that is the carried flag itself
                flag, may_stop = equal(cast(state[0], int32), 1), self.can_fail
            return [flag & ~self.has_failed(_worlds(op)) if may_stop else flag]

        def step(*state: Hlo) -> list[Value]:
            enter(state)
            carry = self.render(op.body, [*state[:carried], *args[carried:]])
            return [*carry, *self.failure * op.can_fail, *([] if op.rounds is None else [state[-1] + 1])]

        types = list(map(type_of, starts))
        ends = self.emit("while", starts, types, [self.region(types, goes_on), self.region(types, step)])
        enter(ends)
        return list(ends[:carried])

    def _branch(self, op: Branch, index: Hlo, args: list[Hlo], types: list[ArrayType]) -> list[Value]:
        if len(op.programs) == 1:  # `remat`, whose second run XLA would otherwise merge with the first
            return self.render(
                op.body, self.emit("optimization_barrier", args, list(map(type_of, args))) if args else []
            )
        before, arms = self.failure, [partial(self.render, program, args) for program in op.programs]
        if self.can_fail and (worlds := _worlds(op)):
            index = self.lifted(where(self.has_failed(worlds), len(arms), index))
            arms.append(partial(list, [broadcast_scalar(shape, 0, dtype) for shape, dtype in types]))

        def region(arm: Callable[[], list[Value]]) -> str:
            self.failure = before
            return self.region([], lambda: [*arm(), *self.failure * op.can_fail])

        kept = [ArrayType((), int64)] * 3 * op.can_fail
        results = self.emit("case", [cast(index, int32)], [*types, *kept], list(map(region, arms)))
        self.failure = list(results[len(types) :]) if op.can_fail else before
        return list(results[: len(types)])
