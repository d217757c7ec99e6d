"""The op behind `while_loop`, to which the compiler also reduces a scan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.dtypes import int64
from wengert.core.ir.program import Program
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.control_flow_op import evaluate_compiled
from wengert.interpreters.control.flat_transforms import (
    FlatFunction,
    instantiate_zeros,
    jvp_flat,
    propagate_nonzero,
)
from wengert.interpreters.control.loop_op import LoopOp
from wengert.interpreters.control.masks import add_to_totals, flatten_groups, masks_for_loop
from wengert.interpreters.recording import vjp_flat
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import broadcast
from wengert.ops.gathering import BoundsCheck, Scatter, gather
from wengert.ops.pointwise import cast, where
from wengert.utils.lists import compress_list, expand_list, not_none, split_list

MAX_EAGER_STEPS = 32  # Beyond this many steps, compiling a loop is faster than running its body op by op.
ZERO = np.zeros((), int64)  # The initial value of a step counter.

_STEP_BITS = 32  # Reverse mode handles loops of up to `2**_STEP_BITS` steps.
# A stack of checkpoints has a slot for the initial carry, one for each bit of a step's index, and a scratch slot.
_SCRATCH_SLOT = _STEP_BITS + 1
_check_step_count = BoundsCheck(
    0, 2**_STEP_BITS, OverflowError, "while_loop: {} steps are too many to differentiate in reverse mode"
)


class Loop(LoopOp):
    """Runs `body` for as long as a condition is true.

    The op's arguments are the initial carry, followed by values that are the same in every step (`consts`). The body
    takes the same values and returns the next carry. The first value of the carry is the condition, a bool scalar. The
    op's results are the final carry.

    Args:
        body: The program of one step.
        trip_count: The number of steps, if it is known. A device then does not have to wait for the condition.
    """

    def __init__(self, body: Program, trip_count: int | None = None) -> None:
        super().__init__(body, num_carry=len(body.outputs))
        self.trip_count = trip_count

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        values = self._run_eagerly(args, range(0 if self.has_inner_loop() else MAX_EAGER_STEPS))
        is_unfinished = values[0]
        return evaluate_compiled(self, values) if is_unfinished else values[: self.num_carry]

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self._run_eagerly(args, count())[: self.num_carry]

    def _run_eagerly(self, args: Sequence[np.ndarray], steps: Iterable[int]) -> list[np.ndarray]:
        """Run the body until the condition is false or `steps` is exhausted. Return the carry and the consts."""
        values = list(args)
        for _ in steps:
            if not values[0]:
                break
            values[: self.num_carry] = map(np.asarray, self.body.replay(values))
        return values

    def is_short(self, args: Sequence[np.ndarray]) -> bool:
        if self.has_effects or self.has_inner_loop():
            return False
        return not self._run_eagerly(args, range(MAX_EAGER_STEPS))[0]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args[: self.num_carry])

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        # An inactive loop takes no step, so the number of steps is not known in advance.
        return Loop(self.body)(args[0] & is_active, *args[1:])

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        """Run one loop in which the carry and the consts are each followed by their nonzero tangents (`dots`)."""
        in_nonzero, out_nonzero = propagate_nonzero(self.body, not_none(tangents), self.num_carry)
        num_carry_dots = sum(out_nonzero)
        num_consts = len(args) - self.num_carry

        def step(values: list[Value]) -> list[Value]:
            carry, carry_dots, consts, consts_dots = split_list(values, self.num_carry, num_carry_dots, num_consts)
            in_tangents = expand_list(carry_dots + consts_dots, in_nonzero)
            carry, carry_dots = jvp_flat(self.body.replay, carry + consts, in_tangents, out_nonzero)
            return carry + carry_dots

        carry, consts = split_list(args, self.num_carry)
        carry_dots, consts_dots = split_list(instantiate_zeros(tangents, args, in_nonzero), num_carry_dots)
        carry, carry_dots = split_list(run_loop(step, carry + carry_dots + consts + consts_dots), self.num_carry)
        return carry, expand_list(carry_dots, out_nonzero)

    def linearize_by_steps(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Pullback]:
        """Run the loop, saving only its arguments and the number of steps. The backward pass recomputes the rest."""
        *results, num_steps = run_counting_loop(self.body.replay, args, self.num_carry)
        in_nonzero, _ = propagate_nonzero(self.body, wanted, self.num_carry)
        return results, partial(self.for_recompute()._backward, args, num_steps, in_nonzero)

    def _backward(
        self,
        args: Sequence[Value],
        num_steps: Value,
        nonzero: list[bool],
        cotangents: Sequence[Cotangent | None],
        with_masks: Sequence[bool],
    ) -> list[Cotangent | None]:
        """Return the cotangents of `args`, computed by a loop that visits the steps from the last to the first.

        The vjp of a step needs the carry that went into that step. Saving every carry would need memory of a size that
        is unknown at compile time, so each carry is recomputed from the nearest checkpoint. While step `target` is
        differentiated, the checkpoints are at the binary prefixes of `target`: for step 0b1011, at the steps 0, 0b1000,
        0b1010 and 0b1011. They fit on a stack of fixed size, and n steps take O(n log n) time.

        Below, `ct` is short for cotangent. In a flat list, a cotangent takes up one array, or two if it has a mask.

        Args:
            args: The arguments of the forward loop.
            num_steps: The number of steps that the forward loop took.
            nonzero: For each argument, whether it gets a cotangent.
            cotangents: The cotangents of the results.
            with_masks: For each argument, whether the caller can make use of a mask on its cotangent.
        """
        initial_carry, consts = split_list(args, self.num_carry)
        carry_nonzero = nonzero[: self.num_carry]
        # The positions of the carry and of the consts among the arguments that get a cotangent.
        carry_positions = range(sum(carry_nonzero))
        consts_positions = range(carry_positions.stop, sum(nonzero))
        masks = masks_for_loop(self.body, self.num_carry, nonzero, cotangents, with_masks)

        def step(values: list[Value]) -> list[Value]:
            counts = self.num_carry, sum(masks.layout(carry_positions)), sum(masks.layout(consts_positions))
            # The four counters are the loop's condition, followed by the first three arguments of `_recompute_carry`.
            (_, target, checkpoint, top), stacks, carry_cts, consts_totals, consts = split_list(values, 4, *counts)
            carry, stacks, top = self._recompute_carry(target, checkpoint, top, stacks, consts)

            inputs = carry + consts
            output_cts = expand_list(masks.unflatten(carry_positions, carry_cts), carry_nonzero)
            input_cts = vjp_flat(self.body.replay, inputs, nonzero, output_cts, masks.with_masks)
            groups = masks.to_output_groups(input_cts, compress_list(inputs, nonzero))
            carry_groups, consts_groups = split_list(groups, len(carry_positions))

            # Pop the checkpoint of `target`. The next checkpoint is at `target` with its lowest set bit cleared.
            counters = target > 0, target - 1, target & (target - 1), where(top > 0, top - 1, 0)
            return [*counters, *stacks, *flatten_groups(carry_groups), *add_to_totals(consts_totals, consts_groups)]

        last_step = _check_step_count(num_steps) - 1
        initial_stacks = [broadcast(x, (_SCRATCH_SLOT + 1, *x.shape)) for x in initial_carry]

        def trace_backward_loop() -> Callable[[], list[Value]]:
            initial_cts = [*compress_list(cotangents, nonzero), *[None] * len(consts_positions)]
            groups = masks.to_groups(initial_cts, compress_list(args, nonzero))
            values = [last_step >= 0, last_step, ZERO, ZERO, *initial_stacks, *flatten_groups(groups), *consts]
            return partial(Loop(trace_to_program(step, list(map(type_of, values)))), *values)

        run_backward_loop = masks.trace_to_fixed_point(trace_backward_loop)
        _counters, _stacks, arg_cts = split_list(run_backward_loop(), 4, self.num_carry)
        return expand_list(masks.unflatten(range(sum(nonzero)), arg_cts), nonzero)

    def _recompute_carry(
        self, target: Value, checkpoint: Value, top: Value, stacks: list[Value], consts: list[Value]
    ) -> tuple[list[Value], list[Value], Value]:
        """Run forward from the top checkpoint to step `target`, pushing a checkpoint at each binary prefix of `target`.

        Args:
            target: The number of the step whose incoming carry is needed.
            checkpoint: The step number of the top checkpoint, which is a binary prefix of `target`.
            top: The slot of the top checkpoint.
            stacks: For each value of the carry, its checkpoints along the first axis.
            consts: The loop's arguments after the carry.

        Returns:
            The carry that goes into step `target`, the new `stacks`, and the new `top`.
        """

        def step(values: list[Value]) -> list[Value]:
            (_, position, top), carry, stacks, (target,), consts = split_list(
                values, 3, self.num_carry, self.num_carry, 1
            )
            carry = self.body.replay(carry + consts)
            position = position + 1
            is_prefix = target - position < (position & -position)  # `n & -n` is the lowest set bit of `n`.
            top = top + cast(is_prefix, int64)
            slot = where(is_prefix, top, _SCRATCH_SLOT)  # Every step writes to some slot, which avoids a branch.
            condition = position < target
            stacks = [Scatter(1)(stack, x, slot) for stack, x in zip(stacks, carry, strict=True)]
            return [condition, position, top, *carry, *stacks]

        carry = [gather(stack, [top]) for stack in stacks]
        results = run_loop(step, [checkpoint < target, checkpoint, top, *carry, *stacks, target, *consts])
        (_, _, top), carry, stacks = split_list(results, 3, self.num_carry)
        return carry, stacks, top


def run_loop(step: FlatFunction, args: Sequence[Value], trip_count: int | None = None) -> list[Value]:
    """Run a `Loop` whose body is `step`, and return the final carry. `step` must not close over a tracer."""
    return Loop(trace_to_program(step, [type_of(x) for x in args]), trip_count)(*args)


def run_counting_loop(step: FlatFunction, args: Sequence[Value], num_carry: int) -> list[Value]:
    """Like `run_loop`, but the final carry is followed by the number of steps."""

    def step_and_count(values: list[Value]) -> list[Value]:
        carry, (num_steps,), consts = split_list(values, num_carry, 1)
        return [*step(carry + consts), num_steps + 1]

    return run_loop(step_and_count, [*args[:num_carry], ZERO, *args[num_carry:]])
