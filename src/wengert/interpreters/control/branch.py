"""The op behind `cond` and `switch`: it holds several programs, and runs the program that an index selects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.ir.program import Program
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.control_flow_op import ControlFlowOp
from wengert.interpreters.control.flat_transforms import (
    FlatFunction,
    flatten_cotangents,
    instantiate_zeros,
    jvp_flat,
    propagate_nonzero,
    unflatten_cotangents,
)
from wengert.interpreters.control.masks import CotangentMasks, flatten_groups
from wengert.interpreters.recording import vjp_flat
from wengert.interpreters.staging import trace_to_program
from wengert.utils.lists import compress_list, expand_list, not_none, split_list


class Branch(ControlFlowOp):
    """Runs one of `programs`, all of which have the same input types and the same output types.

    The op's first argument is the index of the program, which must be in range. The other arguments are the operands,
    which become the inputs of that program.
    """

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [atom.type for atom in self.programs[0].outputs]

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        index, *operands = args
        return list(map(np.asarray, self.programs[int(index)].replay(operands)))

    @property
    def is_remat(self) -> bool:
        return len(self.programs) == 1

    def nonzero_results(self, in_nonzero: Sequence[bool]) -> list[bool]:
        return _in_any_branch(propagate_nonzero(program, in_nonzero[1:])[1] for program in self.programs)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        """Run one `Branch` whose operands and results are followed by their nonzero tangents."""
        index, *operands = args
        in_nonzero = not_none(tangents[1:])
        out_nonzero = self.nonzero_results(not_none(tangents))

        def run_jvp(program: Program, values: list[Value]) -> list[Value]:
            inputs, in_tangents = split_list(values, len(operands))
            outputs, out_tangents = jvp_flat(program.replay, inputs, expand_list(in_tangents, in_nonzero), out_nonzero)
            return outputs + out_tangents

        functions = [partial(run_jvp, program) for program in self.programs]
        dense_tangents = instantiate_zeros(tangents[1:], operands, in_nonzero)
        results, result_tangents = split_list(branch(functions, index, operands + dense_tangents), len(out_nonzero))
        return results, expand_list(result_tangents, out_nonzero)

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        """Run the op and save only its arguments. The pullback is a `Branch` that recomputes the selected program.

        A cotangent may have a mask, which says which of its elements `where` or an index selected (see `masks.py`). A
        program returns only arrays, so it returns each cotangent as a group: the value, and then the mask if any. All
        branches must return the same groups, but only tracing shows whether a branch makes a mask. So the branches
        are traced repeatedly, with the masks that were found so far, until no branch needs another mask.
        """
        index, *operands = args
        wanted_operands = wanted[1:]  # The index is an integer, so it never gets a cotangent.
        results = self(*args)

        def pullback(cotangents: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
            cotangent_arrays, layout = flatten_cotangents(cotangents, with_masks=[True] * len(cotangents))
            masks = CotangentMasks(compress_list(with_masks, wanted))

            def run_vjp(program: Program, values: list[Value]) -> list[Value]:
                inputs, arrays = split_list(values, len(operands))
                out_cotangents = unflatten_cotangents(layout, arrays)
                in_cotangents = vjp_flat(program.replay, inputs, wanted_operands, out_cotangents, masks.with_masks)
                return flatten_groups(masks.to_output_groups(in_cotangents, compress_list(args, wanted)))

            functions = [partial(run_vjp, program) for program in self.for_recompute().programs]
            backward_operands = operands + cotangent_arrays
            backward_op = masks.trace_to_fixed_point(partial(_trace_branch, functions, backward_operands))
            backward_results = backward_op(index, *backward_operands)
            return expand_list(masks.unflatten(range(sum(wanted)), backward_results), wanted)

        return results, self.nonzero_results(wanted), pullback


def _in_any_branch(flags_by_branch: Iterable[Sequence[bool]]) -> list[bool]:
    """Return, for each result, whether any branch has its flag set."""
    return [any(flags) for flags in zip(*flags_by_branch, strict=True)]


def _trace_branch(functions: Sequence[FlatFunction], operands: Sequence[Value]) -> Branch:
    types = [type_of(x) for x in operands]
    return Branch(*[trace_to_program(f, types) for f in functions])


def branch(functions: Sequence[FlatFunction], index: Value, operands: Sequence[Value]) -> list[Value]:
    """Return `functions[index](operands)`, where `index` may be traced.

    The functions must not close over a tracer, and their results must have the same types.
    """
    return _trace_branch(functions, operands)(index, *operands)
