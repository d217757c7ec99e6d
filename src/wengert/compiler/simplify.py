"""Simplifies a program: constant folding, and the removal of dead code, common subexpressions and identities.

The pass also replaces composite ops, custom functions and scans with the ops that can be lowered.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from wengert.core.ir.program import Atom, Program, Var, apply_op
from wengert.core.op import MultiOp, Op, highest_level
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.staging import StagingInterpreter, trace_to_program
from wengert.ops.elementwise import positive, reassign, stop_gradient
from wengert.ops.gathering import BoundsCheck
from wengert.ops.slicing import Assemble, Slice, full_window

# Computes an op's result in another way, or returns None to leave the op as it is.
Rewrite = Callable[[Op, list[Value]], Value | None]


class DeduplicatingInterpreter(StagingInterpreter):
    """A staging interpreter that eliminates common subexpressions: an equation that it has seen is not added again."""

    def __init__(self, pass_name: str) -> None:
        super().__init__("jit")
        self.pass_name = pass_name
        self.producer_ops: dict[Var, Op | MultiOp] = {}  # Lets a rewrite see which op computed its argument.
        self._results: dict[Hashable, tuple[Var, ...]] = {}

    def add_equation(self, op: Op | MultiOp, args: tuple[Atom, ...], types: Sequence[ArrayType]) -> tuple[Var, ...]:
        results = None if op.has_effects else self._results.get((op, args))
        if results is None:
            results = self._results[op, args] = super().add_equation(op, args, types)
            self.producer_ops.update(dict.fromkeys(results, op))
        return results

    def fold_or_stage(self, op: Op | MultiOp, args: list[Value]) -> list[Value]:
        """Apply `op`. Stage loops, branches and failing checks even on constants: the program may never reach them."""
        if isinstance(op, Loop | Branch):
            return self.apply_multi(op, args)
        if isinstance(op, BoundsCheck) and not _has_tracer(args):
            try:
                return [op(*args)]
            except op.error:
                return [self.apply(op, args)]
        return apply_op(op, args)


def simplify(program: Program, rewrite: Rewrite | None = None) -> Program:
    """Return the simplified program, in which the backend's `rewrite` has been applied to each op.

    The program is traced again. That folds constants, because an op without a traced argument is simply evaluated.
    """

    def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
        if isinstance(op, MultiOp):
            if isinstance(op, Branch) and not op.is_remat and not _has_tracer(args[:1]):
                return op.programs[int(np.asarray(args[0]))].replay(args[1:], apply)
            if isinstance(op, Loop | Branch):
                return interpreter.fold_or_stage(op.with_programs(partial(simplify, rewrite=rewrite)), args)
            if isinstance(op, Scan) or (isinstance(op, Custom) and (op.has_effects or _has_tracer(args))):
                return trace_to_program(op.decompose, [type_of(x) for x in args]).replay(args, apply)
            return op(*args)
        if _is_identity(op, args):
            return args[-1:]
        replacement = None if rewrite is None else rewrite(op, args)
        if replacement is None and _has_tracer(args):
            replacement = op.expand(*args)
        return interpreter.fold_or_stage(op, args) if replacement is None else [replacement]

    interpreter = DeduplicatingInterpreter("simplify" if rewrite is None else "the backend's rewrites")
    input_types = [var.type for var in program.inputs]
    return trace_to_program(lambda args: program.replay(args, apply), input_types, interpreter).pruned()


def _has_tracer(args: Sequence[Value]) -> bool:
    return highest_level(args) is not None


def _is_identity(op: Op, args: Sequence[Value]) -> bool:
    """Return whether the op's value is its last argument. All derivatives have been taken by this stage."""
    if isinstance(op, Slice):
        return op.window == full_window(args[0].shape)
    if isinstance(op, Assemble):
        # Unless the windows tile the result, the argument is added to zeros, which turns -0.0 into 0.0.
        return op.tiles and op.windows == (full_window(op.shape),)
    return op in (stop_gradient, positive, reassign)
