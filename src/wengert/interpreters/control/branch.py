"""A choice among programs, of which only one runs."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import repeat as endlessly

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.dtypes import is_inexact
from wengert.core.ir.program import Program
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.flat_transforms import (
    FlatFunction,
    batched_outputs,
    flatten_cotangents,
    instantiate_zeros,
    jvp_flat,
    propagate_nonzero,
    replay_predicated,
    unflatten_cotangents,
    vmap_flat,
)
from wengert.interpreters.control.loop import ControlFlowOp, run_loop
from wengert.interpreters.control.masks import Masks, flat
from wengert.interpreters.recording import detached, vjp_flat
from wengert.interpreters.staging import trace_to_program
from wengert.ops.elementwise import equal
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import where
from wengert.utils.lists import compress_list, expand_list, not_none, split_list


class Branch(ControlFlowOp):
    """Its first argument is the number of the program, which is in range, and the others are that program's."""

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [atom.type for atom in self.programs[0].outputs]

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return list(map(np.asarray, self.programs[int(args[0])].replay(args[1:])))

    def lowered(self, args: Sequence[Value]) -> list[Value]:
        """Each program is a loop that runs once or not at all."""
        results: list[Value] = [broadcast_scalar(shape, 0, dtype) for shape, dtype in self.infer([])]
        skipped = 1 + len(results)

        def once(program: Program, values: list[Value]) -> list[Value]:
            return [np.array(False), *program.replay(values[skipped:])]

        for n, program in enumerate(self.programs):
            results = run_loop(partial(once, program), [equal(args[0], n), *results, *args[1:]])[1:]
        return results

    def _moves(self, inputs: Sequence[bool]) -> list[bool]:
        return list(map(any, zip(*[propagate_nonzero(program, inputs)[1] for program in self.programs], strict=True)))

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        axis = axis_name, args[batched.index(True)].shape[0]
        if batched[0]:
            results = vmap_flat(self._all_and_select, args, batched, axis, endlessly(True))
            return results, [True] * len(results)
        wanted = list(map(any, zip(*[batched_outputs(x, axis, batched[1:]) for x in self.programs], strict=True)))
        each = [partial(vmap_flat, x.replay, batched=batched[1:], axis=axis, wanted=wanted) for x in self.programs]
        return branch(each, args[0], args[1:]), wanted

    def _all_and_select(self, args: list[Value]) -> list[Value]:
        results: list[Value] = []
        for n, program in enumerate(self.programs):
            is_taken = equal(args[0], n)
            # Selecting the arguments too keeps a NaN in a branch that is not taken out of their gradients.
            found = replay_predicated(
                is_taken, program, [where(is_taken, x, detached(x)) if is_inexact(x.dtype) else x for x in args[1:]]
            )
            results = [where(is_taken, new, old) for new, old in zip(found, results, strict=True)] if n else found
        return results

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        moving = not_none(tangents[1:])
        moves = self._moves(moving)

        def with_slopes(program: Program, values: list[Value]) -> list[Value]:
            results, slopes = jvp_flat(
                program.replay, values[: len(moving)], expand_list(values[len(moving) :], moving), moves
            )
            return results + slopes

        each = [partial(with_slopes, program) for program in self.programs]
        results, slopes = split_list(
            branch(each, args[0], [*args[1:], *instantiate_zeros(tangents[1:], args[1:], moving)]), len(moves)
        )
        return results, expand_list(slopes, moves)

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        results, count = self(*args), len(args) - 1

        def pullback(seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
            arrays, layout = flatten_cotangents(seeds, [True] * len(seeds))
            masks, given = Masks(compress_list(with_masks, wanted)), [*args[1:], *arrays]

            def backward(program: Program, values: list[Value]) -> list[Value]:
                ends = unflatten_cotangents(layout, values[count:])
                parts = vjp_flat(program.replay, values[:count], wanted[1:], ends, masks.useful)
                return flat(masks.results(parts, compress_list(args, wanted)))

            each = [partial(backward, program) for program in self.for_recompute().programs]
            found = masks.settle(partial(_traced, each, given))(args[0], *given)
            return expand_list(masks.cotangents(range(sum(wanted)), found), wanted)

        return results, self._moves(wanted[1:]), pullback


def _traced(functions: Sequence[FlatFunction], args: Sequence[Value]) -> Branch:
    return Branch(*[trace_to_program(f, [type_of(x) for x in args]) for f in functions])


def branch(functions: Sequence[FlatFunction], index: Value, args: Sequence[Value]) -> list[Value]:
    """The functions close over no tracer, and their results have the same types."""
    return _traced(functions, args)(index, *args)
