"""Renders a program as StableHLO.

`Renderer` is an interpreter level, and rendering a program is replaying it on `Hlo` tracers. So the rule for an op may
either write StableHLO or call other ops. This module holds the tables of rules, and the rules for control flow and for
bounds checks.

An `Hlo` stands for one value of the StableHLO code. An *exchange* is an op that communicates between ranks, and a
*mesh* is a grid of devices that all run the same program. A `Routine` is a LAPACK or FFT call, and a `Custom` is a call
of a function with custom derivative rules.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from wengert.backends.xla import collectives, data_movement, linalg, matmul, reductions, scalars
from wengert.backends.xla.writer import Hlo, Writer
from wengert.compiler.taping.expansion import expand_loop_vjps
from wengert.core.dtypes import int32, int64
from wengert.core.ir.program import Program
from wengert.core.op import MultiOp, Op, Operation, stage_effects_in
from wengert.core.values import ArrayType, Value, type_of
from wengert.core.world import CollectiveSignature, World
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.control_flow_op import ControlFlowOp, walk_ops
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.mesh import MeshAxis
from wengert.interpreters.staging import trace_to_program
from wengert.ops import exchange
from wengert.ops.broadcasting import Broadcast, Sum, broadcast
from wengert.ops.contraction import Matmul
from wengert.ops.convolution import Convolve, Windows
from wengert.ops.correlation import Correlate
from wengert.ops.cumulative import Cumulative, Prod
from wengert.ops.decompositions import Cholesky, Solve
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate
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
from wengert.ops.size_values import BoundedSize, SizeValue
from wengert.ops.slicing import Assemble, Slice, Update

_RULES: Mapping[type, Callable[..., Value]] = {
    Reshape: data_movement.render_reshape,
    Transpose: data_movement.render_transpose,
    Broadcast: data_movement.render_broadcast,
    Slice: data_movement.render_slice,
    Update: data_movement.render_update,
    DynamicSlice: data_movement.render_dynamic_slice,
    DynamicUpdate: data_movement.render_dynamic_update,
    Assemble: data_movement.render_assemble,
    Windows: data_movement.render_windows,
    Gather: data_movement.render_gather,
    Scatter: data_movement.render_scatter,
    Sum: reductions.render_reduction,
    Extremum: reductions.render_reduction,
    ArgExtremum: reductions.render_arg_extremum,
    Prod: reductions.render_prod,
    Cumulative: reductions.render_cumulative,
    ArgSort: reductions.render_argsort,
    Iota: reductions.render_iota,
    Matmul: matmul.render_matmul,
    Convolve: matmul.render_convolve,
    Correlate: matmul.render_correlate,
}
_MULTI_OUTPUT_RULES: Mapping[type, Callable[..., Sequence[Value]]] = {
    Fourier: linalg.render_fft,
    Cholesky: linalg.render_cholesky,
    Solve: linalg.render_triangular_solve,
    exchange.RankSum: collectives.render_all_reduce,
    exchange.RankAllToAll: collectives.render_all_to_all,
    exchange.RankAllGather: collectives.render_all_gather,
    exchange.RankPermute: collectives.render_permute,
}
_NO_FAILURE: list[Value] = [np.zeros((), int64)] * 3  # The failure record before any check has failed.
_Result = TypeVar("_Result")


def _find_rule(op: Operation, rules: Mapping[type, Callable[..., _Result]]) -> Callable[..., _Result] | None:
    """Return the rule for the class of `op` or for its nearest base class, or None if there is no rule."""
    return next((rules[cls] for cls in type(op).__mro__ if cls in rules), None)


def needs_host(op: Operation, replicated: bool) -> bool:
    """Return whether StableHLO cannot express `op`.

    That is true of callbacks, bounded sizes, most of LAPACK, and exchanges with ranks outside the executable.
    `replicated` says whether the executable spans a whole mesh, whose devices can then use collectives.
    """
    if isinstance(op, exchange.Exchange):
        return not (replicated and isinstance(op.world, MeshAxis))
    if isinstance(op, Solve):
        return op.form == "full"  # StableHLO solves only triangular systems.
    return isinstance(op, Routine | Effect | BoundedSize) and _find_rule(op, _MULTI_OUTPUT_RULES) is None


def find_host_op(program: Program, replicated: bool) -> Operation | None:
    """Return the first op of `program`, or of a nested program, that needs the host. Return None if no op does."""
    return next((op for op in walk_ops(program) if needs_host(op, replicated)), None)


def _is_composite(op: Operation) -> bool:
    """Return whether `op` has no rule, and has to be expanded into other ops."""
    if isinstance(op, Op):  # A `SizeValue` needs no rule: it has no operands, so replaying it gives a constant.
        needs_no_rule = isinstance(op, Elementwise | BoundsCheck | SizeValue | BoundedSize)
        return not needs_no_rule and _find_rule(op, _RULES) is None
    return isinstance(op, Custom)


def expand_composites(program: Program) -> Program:
    """Return an equivalent program in which every op has a rule or needs the host.

    Call this before `find_host_op`, because the expansion of an op may contain an op that needs the host.
    """

    def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
        if isinstance(op, MultiOp) and not isinstance(op, Custom):
            return (op.with_programs(expand_composites) if isinstance(op, ControlFlowOp) else op)(*args)
        if isinstance(op, Op) and not _is_composite(op):
            return [op(*args)]
        expand = op.decompose if isinstance(op, Custom) else partial(_expand_op, op)
        return trace_to_program(expand, list(map(type_of, args))).replay(args, apply)

    program = expand_loop_vjps(program)
    if not any(map(_is_composite, walk_ops(program))):
        return program
    return trace_to_program(lambda args: program.replay(args, apply), [var.type for var in program.inputs]).pruned()


def _expand_op(op: Op, args: list[Value]) -> list[Value]:
    if (result := op.expand(*args)) is None:
        raise TypeError(f"{op.name} cannot be written as StableHLO")
    return [result]


def _communicating_worlds(op: ControlFlowOp) -> list[World]:
    """Return the worlds of the collectives inside `op`.

    All devices of such a world must take the same path through `op`, even if a check has failed on only one device.
    Otherwise the other devices would wait forever.
    """
    nested_ops = [nested for program in op.programs for nested in walk_ops(program)]
    return list(dict.fromkeys(nested.world for nested in nested_ops if isinstance(nested, exchange.Exchange)))


def _zeros(types: Sequence[ArrayType]) -> list[Value]:
    return [broadcast_scalar(shape, 0, dtype) for shape, dtype in types]


class Renderer(Writer):
    """Writes programs that have no composite ops and do not need the host.

    StableHLO cannot raise, so a failed bounds check is only recorded. The program then continues, but it leaves its
    loops, and it skips any branch that contains a collective.

    Attributes:
        can_fail: Whether the whole program contains a bounds check.
        checks: The bounds checks that have been written. The id of a check is its position, counted from 1.
        failure_record: Three int64 scalars, as of the current point in the program: the id of the first check that
            failed, or 0 if none has, and the least and the greatest index that the check saw.
    """

    def __init__(self, platform: str | None, can_fail: bool) -> None:
        super().__init__(platform)
        self.can_fail = can_fail
        self.checks: list[BoundsCheck] = []
        self.failure_record = _NO_FAILURE

    def render(self, program: Program, args: Sequence[Value]) -> list[Value]:
        """Write the ops of `program` into the current block, and return the program's outputs."""
        with stage_effects_in(self):
            return program.replay(list(map(self.as_hlo, args)))

    def has_failed(self, worlds: Sequence[World] = ()) -> Value:
        """Return a bool scalar: whether a check has failed on this device, or on any device of `worlds`."""
        failed = ~equal(self.failure_record[0], 0)
        with stage_effects_in(self):
            for world in worlds:
                failed = exchange.RankSum(world, CollectiveSignature("check")).apply(failed)
        return failed

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        shape, dtype = op.infer(*map(type_of, args))
        result: Value
        if 0 in shape:
            result = broadcast_scalar(shape, 0, dtype)
        elif isinstance(op, Elementwise):
            result = broadcast(self.as_hlo(scalars.render_expression(self, op.expression, args)), shape)
        elif isinstance(op, BoundsCheck):
            result = self._render_bounds_check(op, *args)
        else:
            rule = _find_rule(op, _RULES)
            assert rule is not None, f"{op.name} should have been expanded"
            result = rule(op, *map(self.as_hlo, args))
        return self.as_hlo(result)

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        operands = list(map(self.as_hlo, args))
        result_types = op.infer([type_of(x) for x in args])
        if isinstance(op, Loop):
            results = self._render_loop(op, operands)
        elif isinstance(op, Branch):
            results = self._render_branch(op, operands[0], operands[1:], result_types)
        elif isinstance(op, Scan):
            results = op.decompose(operands)
        elif not all(type.size for type in result_types):
            results = _zeros(result_types)
        else:
            rule = _find_rule(op, _MULTI_OUTPUT_RULES)
            assert rule is not None
            assert not needs_host(op, replicated=True)
            results = list(rule(op, *operands))
        return list(map(self.as_hlo, results))

    def _render_bounds_check(self, check: BoundsCheck, x: Value) -> Value:
        self.checks.append(check)
        least, greatest = (extremum(tuple(range(x.ndim)))(x) if x.ndim else x for extremum in (Min, Max))
        is_out_of_bounds = (least < check.low) | (greatest > check.high)
        is_first_failure = is_out_of_bounds & equal(self.failure_record[0], 0)
        new_record = [np.array(len(self.checks), int64), least, greatest]
        self.failure_record = [
            where(is_first_failure, new, old) for new, old in zip(new_record, self.failure_record, strict=True)
        ]
        return x

    def _record_if_fallible(self, op: ControlFlowOp) -> list[Value]:
        """Return the failure record if `op` can fail, or else an empty list. The regions of `op` pass it on."""
        return self.failure_record if op.can_fail else []

    def _render_loop(self, op: Loop, args: list[Hlo]) -> list[Value]:
        """Write a `while` op.

        Its state is the loop's carry, then the failure record if the body can fail, and then an iteration counter if
        the trip count is known.
        """
        outer_record = self.failure_record
        carry_count, trip_count = op.num_carry, op.trip_count

        def restore_record(state: Sequence[Value]) -> None:
            self.failure_record = list(state[carry_count:][: len(_NO_FAILURE)]) if op.can_fail else outer_record

        def condition(*state: Hlo) -> list[Value]:
            restore_record(state)
            if trip_count is not None:
                # If the condition is only a count, a GPU does not have to wait for its value in each iteration.
                continues = state[-1] < trip_count
                stops_on_failure = op.can_fail
            else:
                # IREE's compiler crashes on a condition that returns the carried flag, `state[0]`, itself.
                continues = equal(cast(state[0], int32), 1)
                stops_on_failure = self.can_fail  # After any earlier failure, this loop might never end.
            return [continues & ~self.has_failed(_communicating_worlds(op)) if stops_on_failure else continues]

        def body(*state: Hlo) -> list[Value]:
            restore_record(state)
            carry = self.render(op.body, [*state[:carry_count], *args[carry_count:]])
            counter = [] if trip_count is None else [state[-1] + 1]
            return [*carry, *self._record_if_fallible(op), *counter]

        initial_counter = [] if trip_count is None else [np.zeros((), int64)]
        initial_state = [*args[:carry_count], *self._record_if_fallible(op), *initial_counter]
        types = list(map(type_of, initial_state))
        regions = [self.region(types, condition), self.region(types, body)]
        final_state = self.emit("while", initial_state, types, regions)
        restore_record(final_state)
        return list(final_state[:carry_count])

    def _render_branch(self, op: Branch, index: Hlo, args: list[Hlo], result_types: list[ArrayType]) -> list[Value]:
        """Write a `case` op, whose results end with the failure record if a branch can fail."""
        if len(op.programs) == 1:
            # This is `remat`. Without the barrier, XLA would merge the recomputation with the forward pass.
            operands = self.emit("optimization_barrier", args, list(map(type_of, args))) if args else []
            return self.render(op.body, operands)

        outer_record = self.failure_record
        branches = [partial(self.render, program, args) for program in op.programs]
        if self.can_fail and (worlds := _communicating_worlds(op)):
            # After a failure the devices might disagree on the index, so they all take an extra branch that is empty.
            index = self.as_hlo(where(self.has_failed(worlds), len(branches), index))
            branches.append(partial(_zeros, result_types))

        def write_region(branch: Callable[[], list[Value]]) -> str:
            self.failure_record = outer_record
            return self.region([], lambda: [*branch(), *self._record_if_fallible(op)])

        types = [*result_types, *map(type_of, self._record_if_fallible(op))]
        results = self.emit("case", [cast(index, int32)], types, list(map(write_region, branches)))
        self.failure_record = list(results[len(result_types) :]) if op.can_fail else outer_record
        return list(results[: len(result_types)])
