"""The scan op: a loop of known length that runs along the first axis of its inputs and stacks its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.ir.analysis import Dataflow
from wengert.core.ir.program import EQUATION_DATAFLOW, Equation, Program, Var, variables_in
from wengert.core.op import MultiOp, Op
from wengert.core.sizes.numbers import is_bounded
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.control_flow_op import evaluate_compiled, walk_ops
from wengert.interpreters.control.flat_transforms import (
    FlatFunction,
    flatten_cotangents,
    instantiate_zeros,
    jvp_flat,
    propagate_nonzero,
    unflatten_cotangents,
)
from wengert.interpreters.control.loop import MAX_EAGER_STEPS, ZERO, run_loop
from wengert.interpreters.control.loop_op import LoopOp
from wengert.interpreters.control.masks import add_to_totals, flatten_groups, masks_for_loop
from wengert.interpreters.recording import vjp_flat
from wengert.interpreters.staging import trace_to_program
from wengert.ops.contraction import Bilinear
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate, row_at
from wengert.ops.elementwise import less, reassign
from wengert.ops.gathering import Gather, Scatter
from wengert.ops.linear import broadcast_scalar
from wengert.ops.slicing import Update
from wengert.utils.lists import compress_list, expand_list, not_none, split_list

_INDEXING_OPS = DynamicSlice | DynamicUpdate | Gather | Scatter | Update


class Scan(LoopOp):
    """Runs `body` once for each of `length` positions, from the last to the first if `reverse` is set.

    The op's arguments come in three groups: `num_carry` initial values of the carry, `num_xs` sequences (`xs`), and
    values that are the same in every step (`consts`). The body takes the carry, one element of each sequence, and the
    consts. It returns the next carry, and one element of each output sequence (`ys`). The op's results are the final
    carry and the stacked output sequences.
    """

    def __init__(self, body: Program, num_carry: int, num_xs: int, length: int, reverse: bool) -> None:
        super().__init__(body, num_carry)
        self.num_xs = num_xs
        self.length = length
        self.reverse = reverse

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [*args[: self.num_carry], *self._stacked_types()]

    def _stacked_types(self) -> list[ArrayType]:
        """Return the types of the output sequences."""
        return [ArrayType((self.length, *y.type.shape), y.type.dtype) for y in self.body.outputs[self.num_carry :]]

    def body_types(
        self, operands: Sequence[ArrayType], results: Sequence[ArrayType]
    ) -> tuple[list[ArrayType], list[ArrayType]]:
        """Return the input types and the output types that the body must have, for the IR verifier."""
        carry, xs, consts = split_list(operands, self.num_carry, self.num_xs)
        inputs = [*carry, *map(_element_type, xs), *consts]
        outputs = [*carry, *map(_element_type, results[self.num_carry :])]
        return inputs, outputs

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        return self.evaluate_op_by_op(args) if self.is_short(args) else evaluate_compiled(self, args)

    def is_short(self, args: Sequence[np.ndarray]) -> bool:
        return self.length <= MAX_EAGER_STEPS and not self.has_inner_loop()

    def uses_loop_vjp(self) -> bool:
        """Return True only if a step indexes an array or has a loop. Otherwise, saving each carry is cheap enough."""
        is_indexing_or_loop = (isinstance(op, _INDEXING_OPS | LoopOp) for op in walk_ops(self.body))
        return self.allows_tape() and any(is_indexing_or_loop)

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        carry, xs, consts = split_list(args, self.num_carry, self.num_xs)
        stacks = [np.empty(shape, dtype) for shape, dtype in self._stacked_types()]
        for position in reversed(range(self.length)) if self.reverse else range(self.length):
            outputs = self.body.replay([*carry, *[x[position] for x in xs], *consts])
            carry, ys = split_list(list(map(np.asarray, outputs)), self.num_carry)
            for stack, y in zip(stacks, ys, strict=True):
                stack[position] = y
        return carry + stacks

    def decompose(self, args: Sequence[Value]) -> list[Value]:
        """Compute the results with a `Loop` that also carries a step counter and the output sequences."""
        empty_stacks = [broadcast_scalar(shape, 0, dtype) for shape, dtype in self._stacked_types()]
        initial_state = [*args[: self.num_carry], *empty_stacks]
        if not self.length:
            return initial_state

        def step(values: list[Value]) -> list[Value]:
            (_, count), carry, stacks, xs, consts = split_list(
                values, 2, self.num_carry, len(empty_stacks), self.num_xs
            )
            position = self.length - 1 - count if self.reverse else count
            outputs = self.body.replay([*carry, *[row_at(x.shape, position).read(x) for x in xs], *consts])
            carry, ys = split_list(outputs, self.num_carry)
            stacks = [row_at(stack.shape, position).write(stack, y) for stack, y in zip(stacks, ys, strict=True)]
            return [count + 1 < self.length, count + 1, *carry, *stacks]

        has_steps = less(ZERO, self.length)  # A symbolic length may turn out to be 0.
        _, _, *results = run_loop(step, [has_steps, ZERO, *initial_state, *args[self.num_carry :]], self.length)
        return results

    def _scan_with(self, step: FlatFunction, carry: list[Value], xs: list[Value], consts: list[Value]) -> list[Value]:
        """Run a scan with the same length and direction as this one, but with another body."""
        return scan(step, carry, xs, consts, self.length, self.reverse)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        """Run one scan in which each group of arguments and results is followed by its nonzero tangents (`dots`)."""
        in_nonzero, out_nonzero = propagate_nonzero(self.body, not_none(tangents), self.num_carry)
        num_carry_dots, num_xs_dots, _ = map(sum, split_list(in_nonzero, self.num_carry, self.num_xs))
        num_consts = len(args) - self.num_carry - self.num_xs
        num_ys = len(out_nonzero) - self.num_carry

        def step(values: list[Value]) -> list[Value]:
            carry, carry_dots, xs, xs_dots, consts, consts_dots = split_list(
                values, self.num_carry, num_carry_dots, self.num_xs, num_xs_dots, num_consts
            )
            in_tangents = expand_list(carry_dots + xs_dots + consts_dots, in_nonzero)
            outputs, out_tangents = jvp_flat(self.body.replay, carry + xs + consts, in_tangents, out_nonzero)
            carry, ys = split_list(outputs, self.num_carry)
            carry_dots, ys_dots = split_list(out_tangents, num_carry_dots)
            return carry + carry_dots + ys + ys_dots

        carry, xs, consts = split_list(args, self.num_carry, self.num_xs)
        dense_tangents = instantiate_zeros(tangents, args, in_nonzero)
        carry_dots, xs_dots, consts_dots = split_list(dense_tangents, num_carry_dots, num_xs_dots)
        results = self._scan_with(step, carry + carry_dots, xs + xs_dots, consts + consts_dots)
        carry, carry_dots, ys, ys_dots = split_list(results, self.num_carry, num_carry_dots, num_ys)
        return carry + ys, expand_list(carry_dots + ys_dots, out_nonzero)

    def linearize_by_steps(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Pullback]:
        """Run the scan, saving each step's carry and matrix products. The backward pass recomputes everything else."""
        in_nonzero, out_nonzero = propagate_nonzero(self.body, wanted, self.num_carry)
        recomputed_scan = self.for_recompute()
        products = [var for var, is_saved in _products_to_save(recomputed_scan.body).items() if is_saved]
        outputs = (*self.body.outputs, *self.body.inputs[: self.num_carry], *products)
        saving_body = Program(self.body.inputs, self.body.equations, outputs)
        carry, xs, consts = split_list(args, self.num_carry, self.num_xs)
        results, residuals = split_list(self._scan_with(saving_body.replay, carry, xs, consts), len(out_nonzero))
        return results, partial(recomputed_scan._backward, args, residuals, in_nonzero)

    def _replay_with_saved_products(self, products: Sequence[Value], values: list[Value]) -> list[Value]:
        """Replay the body, taking the values of its matrix products from the saved `products`.

        Each product is still traced, so that it can be differentiated. The compiler then removes it as dead code.
        """
        saved_products = iter(expand_list(products, _products_to_save(self.body).values()))

        def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
            if isinstance(op, MultiOp):
                return op(*args)
            saved = next(saved_products) if isinstance(op, Bilinear) else None
            return [op(*args) if saved is None else reassign(op(*args), saved)]

        return self.body.replay(values, apply)

    def _backward(
        self,
        args: Sequence[Value],
        residuals: list[Value],
        nonzero: list[bool],
        cotangents: Sequence[Cotangent | None],
        with_masks: Sequence[bool],
    ) -> list[Cotangent | None]:
        """Return the cotangents of `args`, computed by a scan in the opposite direction.

        That scan carries the cotangents of the carry, and the running sums of the cotangents of the consts. Its output
        sequences are the cotangents of `xs`. Below, `ct` is short for cotangent. In a flat list, a cotangent takes up
        one array, or two if it has a mask.

        Args:
            args: The arguments of the forward scan.
            residuals: The stacked carries and matrix products that `linearize_by_steps` saved.
            nonzero: For each argument, whether it gets a cotangent.
            cotangents: The cotangents of the results.
            with_masks: For each argument, whether the caller can make use of a mask on its cotangent.
        """
        carry, xs, consts = split_list(args, self.num_carry, self.num_xs)
        carry_nonzero, xs_nonzero, consts_nonzero = split_list(nonzero, self.num_carry, self.num_xs)
        # The positions of the three groups among the arguments that get a cotangent.
        carry_positions = range(sum(carry_nonzero))
        xs_positions = range(carry_positions.stop, carry_positions.stop + sum(xs_nonzero))
        consts_positions = range(xs_positions.stop, sum(nonzero))
        masks = masks_for_loop(self.body, self.num_carry, nonzero, cotangents, with_masks)
        ys_cotangents = cotangents[self.num_carry :]
        stacked_ys_cts, ys_layout = flatten_cotangents(ys_cotangents, [True] * len(ys_cotangents))
        num_products = len(residuals) - self.num_carry

        def carried_counts() -> tuple[int, int]:
            """Count the arrays of the two carried groups. The counts grow when tracing discovers a mask."""
            return sum(masks.layout(carry_positions)), sum(masks.layout(consts_positions))

        def step(values: list[Value]) -> list[Value]:
            carry_cts, consts_totals, carry, products, xs, ys_cts, consts = split_list(
                values, *carried_counts(), self.num_carry, num_products, self.num_xs, len(stacked_ys_cts)
            )
            output_cts = expand_list(masks.unflatten(carry_positions, carry_cts), carry_nonzero)
            output_cts += unflatten_cotangents(ys_layout, ys_cts)
            inputs = carry + xs + consts
            body = partial(self._replay_with_saved_products, products)
            input_cts = vjp_flat(body, inputs, nonzero, output_cts, masks.with_masks)
            groups = masks.to_output_groups(input_cts, compress_list(inputs, nonzero))
            carry_groups, xs_groups, consts_groups = split_list(groups, len(carry_positions), len(xs_positions))
            consts_totals = add_to_totals(consts_totals, consts_groups)
            return flatten_groups(carry_groups) + consts_totals + flatten_groups(xs_groups)

        def trace_backward_scan() -> Callable[[], list[Value]]:
            final_carry_cts = compress_list(cotangents[: self.num_carry], nonzero)
            carry_groups = masks.to_groups(final_carry_cts, compress_list(carry, nonzero))
            zero_totals = masks.to_groups(
                [None] * len(consts_positions), compress_list(consts, consts_nonzero), consts_positions.start
            )
            sequences = [*residuals, *xs, *stacked_ys_cts]
            initial_carry = flatten_groups(carry_groups + zero_totals)
            return _trace_scan(step, initial_carry, sequences, consts, self.length, not self.reverse)

        run_backward_scan = masks.trace_to_fixed_point(trace_backward_scan)
        carry_cts, consts_cts, xs_cts = split_list(run_backward_scan(), *carried_counts())
        return expand_list(masks.unflatten(range(sum(nonzero)), carry_cts + xs_cts + consts_cts), nonzero)


def _values_read(equation: Equation) -> list[Var]:
    """Return the variables whose values the equation needs.

    `reassign(x, y)` has the value of `y` and the derivative of `x`, so it does not need the value of `x`.
    """
    return (equation._replace(args=equation.args[1:]) if equation.op is reassign else equation).reads()


def _products_to_save(body: Program) -> dict[Var, bool]:
    """Map the result of each matrix product in `body`, in order, to whether it is needed and can be stacked."""
    dataflow = Dataflow(reads=_values_read, writes=EQUATION_DATAFLOW.writes)
    live = dataflow.liveness(body.equations, variables_in(body.outputs), must_run=lambda equation: equation.op.can_fail)
    products = [results[0] for op, _, results in body.equations if isinstance(op, Bilinear)]
    return {var: var in live.values and not is_bounded(var.type.size) for var in products}


def _element_type(sequence: ArrayType) -> ArrayType:
    return ArrayType(sequence.shape[1:], sequence.dtype)


def scan(
    step: FlatFunction, carry: list[Value], xs: list[Value], consts: list[Value], length: int, reverse: bool
) -> list[Value]:
    """Scan `step` over `xs`, and return the final carry followed by the output sequences.

    `step` takes one flat list: the carry, an element of each of `xs`, and `consts`. It must not close over a tracer.
    """
    return _trace_scan(step, carry, xs, consts, length, reverse)()


def _trace_scan(
    step: FlatFunction, carry: list[Value], xs: list[Value], consts: list[Value], length: int, reverse: bool
) -> Callable[[], list[Value]]:
    """Trace the body for `scan`, and return a function that runs the scan."""
    types = [*map(type_of, carry), *[_element_type(type_of(x)) for x in xs], *map(type_of, consts)]
    op = Scan(trace_to_program(step, types), len(carry), len(xs), length, reverse)
    return partial(op, *carry, *xs, *consts)
