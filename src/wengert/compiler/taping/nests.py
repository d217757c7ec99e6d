"""Linearizes a loop, with the loops and branches inside it, by saving values on tapes for the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from wengert.compiler.merge_windows import merge_windows
from wengert.compiler.taping.backward import BackwardBlock
from wengert.compiler.taping.blocks import Block
from wengert.compiler.taping.forward import read_atom, run_forward
from wengert.compiler.taping.planning import BlockPlan
from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.ir.program import Program, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.values import Value, type_of
from wengert.interpreters.control.control_flow_op import ControlFlowOp
from wengert.interpreters.control.loop_op import LoopOp
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.staging import trace_to_program
from wengert.ops.elementwise import positive


def linearize_by_taping(loop: LoopOp, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Pullback]:
    """Run the loop in the current trace. Return its results, and a pullback that must be called exactly once.

    The pullback pops the records that the loop has pushed, so a second call would find the tapes empty.
    """
    program = merge_windows(_normalize(trace_to_program(partial(apply_op, loop), list(map(type_of, args)))))
    plan = BlockPlan(Block(program, None, wanted))
    plan.plan_rules()
    values = run_forward(plan, args)

    def pullback(cotangents: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
        backward = BackwardBlock(plan, values)
        for output, g in zip(program.outputs, cotangents, strict=True):
            backward.add(output, g)
        backward.run()
        return [backward.cotangents.get(var) for var in program.inputs]

    return [read_atom(values, atom) for atom in program.outputs], pullback


def _normalize(program: Program) -> Program:
    """Return the program with a `Loop` for each scan of the nest, and without the copies that `clone` has made."""

    def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
        if op is positive:
            return args
        if isinstance(op, Scan) and op.allows_tape():
            return op.with_programs(_normalize).decompose(args)
        if isinstance(op, ControlFlowOp) and not isinstance(op, Scan) and not op.is_remat:
            return op.with_programs(_normalize)(*args)
        return apply_op(op, args)

    return trace_to_program(lambda args: program.replay(args, apply), [var.type for var in program.inputs]).pruned()
