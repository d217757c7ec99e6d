"""A loop of known length that runs along the first axis of its inputs and stacks its outputs."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from wengert.core.ir.program import Atom, Program, Var
from wengert.core.op import Cotangent, MultiOp, Op, Pullback
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.flat_transforms import (
    FlatFunction,
    batched_outputs,
    compress_list,
    expand_list,
    fixed_point,
    flatten_cotangents,
    instantiate_zeros,
    jvp_flat,
    not_none,
    propagate_nonzero,
    split_list,
    unflatten_cotangents,
    vjp_flat,
    vmap_flat,
)
from wengert.interpreters.control.loop import MAX_EAGER_STEPS, ZERO, ControlFlowOp, run_loop
from wengert.interpreters.control.masks import added, flat, for_loop
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import broadcast
from wengert.ops.contraction import Bilinear
from wengert.ops.elementwise import reassign
from wengert.ops.gathering import Scatter, gather
from wengert.ops.linear import filled
from wengert.ops.shaping import moveaxis


class Scan(ControlFlowOp):
    """Its arguments are the carry, the `scanned` sequences, and the rest. Its results are the carry and sequences."""

    def __init__(self, body: Program, carried: int, scanned: int, length: int, reverse: bool) -> None:
        super().__init__(body)
        self.carried, self.scanned, self.length, self.reverse = carried, scanned, length, reverse

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        stacked = [ArrayType((self.length, *y.type.shape), y.type.dtype) for y in self.body.outputs[self.carried :]]
        return [*args[: self.carried], *stacked]

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self.compiled(args) if self.length > MAX_EAGER_STEPS else self.evaluate_op_by_op(args)

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        carry, xs, rest = split_list(args, self.carried, self.scanned)
        stacks = [np.empty(*type) for type in self.infer([type_of(x) for x in args])[self.carried :]]
        for n in range(self.length)[:: -1 if self.reverse else 1]:
            carry, ys = split_list(
                list(map(np.asarray, self.body.replay([*carry, *[x[n] for x in xs], *rest]))), self.carried
            )
            for stack, y in zip(stacks, ys, strict=True):
                stack[n] = y
        return carry + stacks

    def lowered(self, args: Sequence[Value]) -> list[Value]:
        types = self.infer([type_of(x) for x in args])[self.carried :]
        starts = [*args[: self.carried], *[filled(shape, 0, dtype) for shape, dtype in types]]

        def step(values: list[Value]) -> list[Value]:
            (_, done), carry, stacks, xs, rest = split_list(values, 2, self.carried, len(types), self.scanned)
            position = self.length - 1 - done if self.reverse else done
            carry, ys = split_list(
                self.body.replay([*carry, *[gather(x, [position]) for x in xs], *rest]), self.carried
            )
            stacks = [Scatter(1)(stack, y, position) for stack, y in zip(stacks, ys, strict=True)]
            return [done + 1 < self.length, done + 1, *carry, *stacks]

        return (
            run_loop(step, [np.array(True), ZERO, *starts, *args[self.carried :]], self.length)[2:]
            if self.length
            else starts
        )

    def _like(self, step: FlatFunction, carry: list[Value], xs: list[Value], rest: list[Value]) -> list[Value]:
        return scan(step, carry, xs, rest, self.length, self.reverse)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        size = args[batched.index(True)].shape[0]
        inputs, outputs = fixed_point(partial(batched_outputs, self.body, (axis_name, size)), batched, self.carried)
        carry, xs, rest = split_list(args, self.carried, self.scanned)
        carry = [
            broadcast(x, (size, *x.shape)) if now and not was else x
            for x, now, was in zip(carry, inputs, batched, strict=False)
        ]
        step = partial(vmap_flat, self.body.replay, batched=inputs, axis=(axis_name, size), wanted=outputs)
        carry, ys = split_list(self._like(step, carry, _swapped(xs, inputs[self.carried :]), rest), self.carried)
        return carry + _swapped(ys, outputs[self.carried :]), outputs

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        moving, moves = propagate_nonzero(self.body, not_none(tangents), self.carried)
        n, m, _ = map(sum, split_list(moving, self.carried, self.scanned))

        def step(values: list[Value]) -> list[Value]:
            carry, dcarry, xs, dxs, rest, drest = split_list(
                values, self.carried, n, self.scanned, m, len(args) - self.carried - self.scanned
            )
            results, slopes = jvp_flat(
                self.body.replay, carry + xs + rest, expand_list(dcarry + dxs + drest, moving), moves
            )
            return results[: self.carried] + slopes[:n] + results[self.carried :] + slopes[n:]

        (carry, xs, rest), (dcarry, dxs, drest) = (
            split_list(args, self.carried, self.scanned),
            split_list(instantiate_zeros(tangents, args, moving), n, m),
        )
        results = self._like(step, carry + dcarry, xs + dxs, rest + drest)
        carry, dcarry, ys, dys = split_list(results, self.carried, n, len(moves) - self.carried)
        return carry + ys, expand_list(dcarry + dys, moves)

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        """It keeps the carry and the matrix products of each step, and the backward pass computes the rest again."""
        moving, moves = propagate_nonzero(self.body, wanted, self.carried)
        rerun = self.for_recompute()
        products = [var for var, is_read in _products(rerun.body).items() if is_read]
        keeping = Program(
            self.body.inputs, self.body.equations, (*self.body.outputs, *self.body.inputs[: self.carried], *products)
        )
        results, history = split_list(
            self._like(keeping.replay, *split_list(args, self.carried, self.scanned)), len(moves)
        )
        return results, moves, partial(rerun._pull, args, history, moving)

    def _recalling(self, products: Sequence[Value], values: list[Value]) -> list[Value]:
        """The body. Its products are computed only to be differentiated, and the compiler drops that."""
        known = iter(expand_list(products, _products(self.body).values()))

        def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
            if isinstance(op, MultiOp):
                return op(*args)
            kept = next(known) if isinstance(op, Bilinear) else None
            return [op(*args) if kept is None else reassign(op(*args), kept)]

        return self.body.replay(values, apply)

    def _pull(
        self,
        args: Sequence[Value],
        history: list[Value],
        moving: list[bool],
        seeds: Sequence[Cotangent | None],
        with_masks: Sequence[bool],
    ) -> list[Cotangent | None]:
        carry, xs, rest = split_list(args, self.carried, self.scanned)
        n, m, k = map(sum, split_list(moving, self.carried, self.scanned))
        of_carry, of_rest = range(n), range(n + m, n + m + k)
        masks = for_loop(self.body, self.carried, moving, seeds, with_masks)
        stacks, layout = flatten_cotangents(seeds[self.carried :], [True] * (len(seeds) - self.carried))

        def sizes() -> tuple[int, int]:
            return sum(masks.layout(of_carry)), sum(masks.layout(of_rest))

        def step(values: list[Value]) -> list[Value]:
            counts = *sizes(), self.carried, len(history) - self.carried, self.scanned, len(stacks)
            gs, totals, state, products, elements, gys, others = split_list(values, *counts)
            ends = expand_list(masks.cotangents(of_carry, gs), moving[: self.carried]) + unflatten_cotangents(
                layout, gys
            )
            inputs = state + elements + others
            parts = vjp_flat(partial(self._recalling, products), inputs, moving, ends, masks.useful)
            own, each, shared = split_list(masks.results(parts, compress_list(inputs, moving)), n, m)
            return flat(own) + added(totals, shared) + flat(each)

        def backward() -> Callable[[], list[Value]]:
            gs = masks.groups(compress_list(seeds[: self.carried], moving), compress_list(carry, moving))
            totals = masks.groups([None] * k, compress_list(rest, moving[self.carried + self.scanned :]), n + m)
            return _traced(step, flat(gs + totals), [*history, *xs, *stacks], rest, self.length, not self.reverse)

        gs, totals, gxs = split_list(masks.settle(backward)(), *sizes())
        return expand_list(masks.cotangents(range(n + m + k), gs + gxs + totals), moving)


def _products(body: Program) -> dict[Var, bool]:
    """The matrix products in order, and whether the value of each is read. `reassign` takes only a derivative."""
    read: set[Atom] = set(body.outputs)
    for op, args, results in reversed(body.equations):
        if op.can_fail or not read.isdisjoint(results):
            read.update(args[1:] if op is reassign else args)
    return {results[0]: results[0] in read for op, _, results in body.equations if isinstance(op, Bilinear)}


def _swapped(sequences: list[Value], batched: Sequence[bool]) -> list[Value]:
    return [moveaxis(x, 0, 1) if is_batch else x for x, is_batch in zip(sequences, batched, strict=False)]


def scan(
    step: FlatFunction, carry: list[Value], xs: list[Value], rest: list[Value], length: int, reverse: bool
) -> list[Value]:
    """`step` takes the carry, an element of each of `xs` and the `rest`. It closes over no tracer."""
    return _traced(step, carry, xs, rest, length, reverse)()


def _traced(
    step: FlatFunction, carry: list[Value], xs: list[Value], rest: list[Value], length: int, reverse: bool
) -> Callable[[], list[Value]]:
    """`scan`, ready to run."""
    types = [*map(type_of, carry), *[ArrayType(x.shape[1:], x.dtype) for x in xs], *map(type_of, rest)]
    return partial(Scan(trace_to_program(step, types), len(carry), len(xs), length, reverse), *carry, *xs, *rest)
