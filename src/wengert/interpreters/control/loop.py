"""A loop whose number of steps depends on values, as one operation."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat as endlessly, takewhile
from typing import Self

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.dtypes import int64
from wengert.core.ir.program import Program
from wengert.core.op import MultiOp, Operation
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.flat_transforms import (
    FlatFunction,
    instantiate_zeros,
    jvp_flat,
    propagate_nonzero,
    replay_predicated,
    vmap_flat,
)
from wengert.interpreters.control.masks import added, flat, for_loop
from wengert.interpreters.recording import vjp_flat
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import broadcast, broadcast_batch_axis
from wengert.ops.collectives import Collective
from wengert.ops.exchange import RankSum
from wengert.ops.gathering import BoundsCheck, Scatter, gather
from wengert.ops.pointwise import cast, where
from wengert.ops.reductions import reduce_any
from wengert.utils.lists import compress_list, expand_list, not_none, split_list

MAX_EAGER_STEPS = 32  # steps that run eagerly before it pays to compile the rest
_CHECKPOINTS = 34  # one for each bit of the count of steps, one for the start, and a spare
ZERO = np.zeros((), int64)


class ControlFlowOp(MultiOp):
    """An operation that holds programs. Arguments that are added at its end become their last inputs."""

    def __init__(self, *programs: Program) -> None:
        self.programs = programs
        self.can_fail, self.has_effects = any(x.can_fail for x in programs), any(x.has_effects for x in programs)

    @property
    def body(self) -> Program:
        return self.programs[0]

    def with_programs(self, change: Callable[[Program], Program]) -> Self:
        changed = copy.copy(self)
        ControlFlowOp.__init__(changed, *map(change, self.programs))
        return changed

    def for_recompute(self) -> Self:
        return self.with_programs(Program.for_recompute) if self.has_effects else self

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        def gated(program: Program) -> Program:
            types = [*[var.type for var in program.inputs], type_of(is_active)]
            return trace_to_program(lambda values: replay_predicated(values[-1], program, values[:-1]), types)

        return self.with_programs(gated)(*args, is_active)

    def describe(self) -> str:
        return self.name + "".join("{" + str(program).replace("\n", "\n    ") + "}" for program in self.programs)

    def lowered(self, args: Sequence[Value]) -> list[Value]:
        """The results by way of `Loop`, which is all that the compiler knows."""
        raise NotImplementedError

    def compiled(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return Call(trace_to_program(lambda values: self(*values), [type_of(x) for x in args])).evaluate(args)


class Loop(ControlFlowOp):
    """Runs `body` while the first of its arguments, a bool, holds.

    The body's outputs are the next values of the leading arguments, the carry. The other arguments stay as they are.
    """

    def __init__(self, body: Program, rounds: int | None = None) -> None:
        """A known number of `rounds` spares a device the wait for the flag."""
        super().__init__(body)
        self.carried, self.rounds = len(body.outputs), rounds

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        values = self._advanced(args, range(MAX_EAGER_STEPS))
        return self.compiled(values) if values[0] else values[: self.carried]

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self._advanced(args, endlessly(None))[: self.carried]

    def _advanced(self, args: Sequence[np.ndarray], rounds: Iterable[object]) -> list[np.ndarray]:
        values = list(args)
        for _ in takewhile(lambda _: values[0], rounds):
            values[: self.carried] = map(np.asarray, self.body.replay(values))
        return values

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args[: self.carried])

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        return Loop(self.body)(args[0] & is_active, *args[1:])

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        """Goes on while any lane does, and leaves the others as they are."""
        carry, flags = (
            broadcast_batch_axis(args, batched)[: self.carried],
            [*[True] * self.carried, *batched[self.carried :]],
        )

        def lane(values: list[Value]) -> list[Value]:
            return [
                where(values[0], new, old)
                for new, old in zip(replay_predicated(values[0], self.body, values), values, strict=False)
            ]

        def step(values: list[Value]) -> list[Value]:
            kept = vmap_flat(lane, values[1:], flags, (axis_name, carry[0].shape[0]), endlessly(True))
            return [in_any(kept[0]), *kept]

        def in_any(goes_on: Value) -> Value:
            """With a collective in the body, the lanes of all ranks go round together."""
            flag = reduce_any(goes_on, 0, False)
            return flag if spanning is None else RankSum(spanning.axis.world, spanning.intent).apply(flag)

        inside = (op for op in operations(self.body) if isinstance(op, Collective))
        spanning = next((op for op in inside if op.axis.name == axis_name), None)
        return run_loop(step, [in_any(carry[0]), *carry, *args[self.carried :]])[1:], [True] * self.carried

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        moving, moves = propagate_nonzero(self.body, not_none(tangents), self.carried)
        counts = self.carried, sum(moves), len(args) - self.carried

        def step(values: list[Value]) -> list[Value]:
            carry, slopes, rest, other_slopes = split_list(values, *counts)
            results, slopes = jvp_flat(
                self.body.replay, carry + rest, expand_list(slopes + other_slopes, moving), moves
            )
            return results + slopes

        slopes, other_slopes = split_list(instantiate_zeros(tangents, args, moving), sum(moves))
        results = run_loop(step, [*args[: self.carried], *slopes, *args[self.carried :], *other_slopes])
        return results[: self.carried], expand_list(results[self.carried :], moves)

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        def counting(values: list[Value]) -> list[Value]:
            carry, (steps,), rest = split_list(values, self.carried, 1)
            return [*self.body.replay(carry + rest), steps + 1]

        *results, steps = run_loop(counting, [*args[: self.carried], ZERO, *args[self.carried :]])
        moving, moves = propagate_nonzero(self.body, wanted, self.carried)
        return results, moves, partial(self.for_recompute()._pull, args, steps, moving)

    def _pull(
        self,
        args: Sequence[Value],
        steps: Value,
        moving: list[bool],
        seeds: Sequence[Cotangent | None],
        with_masks: Sequence[bool],
    ) -> list[Cotangent | None]:
        """Goes back step by step, computing each carry again from the nearest checkpoint.

        The checkpoints are at the steps whose numbers are binary prefixes of the current one, so that a stack of fixed
        size serves any length, and n steps cost n log n.
        """
        n, count = self.carried, sum(moving[: self.carried])
        of_carry, of_rest = range(count), range(count, sum(moving))
        masks = for_loop(self.body, n, moving, seeds, with_masks)

        def advance(values: list[Value]) -> list[Value]:
            (_, position, depth), carry, stacks, (target,), rest = split_list(values, 3, n, n, 1)
            carry, position = self.body.replay(carry + rest), position + 1
            is_prefix = target - position < (position & -position)
            depth = depth + cast(is_prefix, int64)
            slot = where(is_prefix, depth, _CHECKPOINTS - 1)
            return [position < target, position, depth, *carry, *map(Scatter(1), stacks, carry, endlessly(slot))]

        def retreat(values: list[Value]) -> list[Value]:
            sizes = sum(masks.layout(of_carry)), sum(masks.layout(of_rest))
            (_, target, start, depth), stacks, gs, totals, rest = split_list(values, 4, n, *sizes)
            carry = [gather(stack, [depth]) for stack in stacks]
            (_, _, depth), carry, stacks = split_list(
                run_loop(advance, [start < target, start, depth, *carry, *stacks, target, *rest]), 3, n
            )
            ends = expand_list(masks.cotangents(of_carry, gs), moving[:n])
            parts = vjp_flat(self.body.replay, carry + rest, moving, ends, masks.useful)
            own, shared = split_list(masks.results(parts, compress_list(carry + rest, moving)), count)
            counters = target > 0, target - 1, target & (target - 1), where(depth > 0, depth - 1, 0)
            return [*counters, *stacks, *flat(own), *added(totals, shared)]

        last = (
            BoundsCheck(0, 2 ** (_CHECKPOINTS - 2), OverflowError, "while_loop: {} steps are too many to go back")(
                steps
            )
            - 1
        )
        stacks = [broadcast(x, (_CHECKPOINTS, *x.shape)) for x in args[:n]]

        def backward() -> Callable[[], list[Value]]:
            starts = masks.groups([*compress_list(seeds, moving), *[None] * len(of_rest)], compress_list(args, moving))
            values = [last >= 0, last, ZERO, ZERO, *stacks, *flat(starts), *args[n:]]
            return partial(Loop(trace_to_program(retreat, list(map(type_of, values)))), *values)

        arrays = masks.settle(backward)()[4 + n :]
        return expand_list(masks.cotangents(range(sum(moving)), arrays), moving)


def programs_in(op: Operation) -> Sequence[Program]:
    return (
        op.programs if isinstance(op, ControlFlowOp) else [op.program] if isinstance(op, Custom) and op.program else []
    )


def operations(program: Program) -> Iterator[Operation]:
    """Those inside its loops, branches and custom functions too."""
    for op, _, _ in program.equations:
        yield op
        for inner in programs_in(op):
            yield from operations(inner)


def run_loop(step: FlatFunction, args: Sequence[Value], rounds: int | None = None) -> list[Value]:
    """The last carry of a `Loop` over `step`, which closes over no tracer."""
    return Loop(trace_to_program(step, [type_of(x) for x in args]), rounds)(*args)
