"""Replaces each `LoopVJP` with loops, and merges its forward pass with the loop that it differentiates."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from wengert.core.cotangent_types import Pullback
from wengert.core.ir.program import Program, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.values import Value
from wengert.interpreters.control.control_flow_op import ControlFlowOp, subprograms, walk_ops
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.loop_op import LoopOp
from wengert.interpreters.control.loop_vjp import LoopVJP
from wengert.interpreters.staging import trace_to_program

# Takes a loop, its arguments, and a flag for each argument that needs a cotangent. Returns the results and a pullback.
Linearizer = Callable[[LoopOp, Sequence[Value], Sequence[bool]], tuple[list[Value], Pullback]]


def linearize_by_steps(loop: LoopOp, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Pullback]:
    return loop.linearize_by_steps(args, wanted)


def expand_loop_vjps(program: Program, linearize: Linearizer = linearize_by_steps) -> Program:
    """Return the program with each `LoopVJP` replaced by the loops that `linearize` gives.

    If the program also runs the forward loop, the loop from `linearize` takes its place, so that it runs only once.
    """
    while _has_loop_vjp(program):  # The backward pass of a nest may contain the `LoopVJP` of an inner loop.
        program = _expand_outermost(program, linearize)
    return program


def _has_loop_vjp(program: Program) -> bool:
    return any(isinstance(op, LoopVJP) for op in walk_ops(program))


def _expand_outermost(program: Program, linearize: Linearizer) -> Program:
    if not _has_loop_vjp(program):
        return program
    wanted_by_loop = {
        (op.loop.origin, args[: len(op.wanted)]): op.wanted
        for op, args, _ in reversed(program.equations)
        if isinstance(op, LoopVJP)
    }
    # For each forward loop in turn, the `wanted` flags of the first `LoopVJP` that differentiates it, or None.
    wanted_flags = iter(
        [wanted_by_loop.pop((op.origin, args), None) for op, args, _ in program.equations if isinstance(op, LoopOp)]
    )
    pullbacks: dict[Hashable, tuple[Pullback, Sequence[Value]]] = {}  # Holding the arguments keeps their ids unique.

    def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
        if isinstance(op, LoopVJP):
            primals = args[: len(op.wanted)]
            saved = pullbacks.pop((op.loop.origin, op.wanted, *map(id, primals)), None)
            return op.apply_pullback(saved[0] if saved else linearize(op.loop, primals, op.wanted)[1], args)
        if isinstance(op, LoopOp) and (wanted := next(wanted_flags)) is not None:
            results, pullback = linearize(op, args, wanted)
            pullbacks[op.origin, wanted, *map(id, args)] = pullback, args
            return results
        if isinstance(op, ControlFlowOp):
            return op.with_programs(partial(_expand_outermost, linearize=linearize))(*args)
        if isinstance(op, Custom) and any(map(_has_loop_vjp, subprograms(op))):
            return op.decompose(args)
        return apply_op(op, args)

    return trace_to_program(lambda args: program.replay(args, apply), [var.type for var in program.inputs]).pruned()
