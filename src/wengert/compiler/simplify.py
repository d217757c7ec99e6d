"""Removes dead work, repeated work and identities, and folds constants."""

from collections.abc import Callable, Hashable, Sequence

from wengert.core.ir.program import Atom, Program, Var
from wengert.core.op import MultiOp, Op, highest_level
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.control.loop import ControlFlowOp, Loop
from wengert.interpreters.staging import StagingInterpreter, trace_to_program
from wengert.ops.elementwise import positive, reassign, stop_gradient
from wengert.ops.slicing import Assemble, Slice, whole

# Computes an op's result in another way, or returns None to leave the op as it is.
Rewrite = Callable[[Op, list[Value]], Value | None]


class Sharing(StagingInterpreter):
    """Writes each distinct equation once."""

    def __init__(self) -> None:
        super().__init__("jit")
        self.known: dict[Hashable, tuple[Var, ...]] = {}
        self.makers: dict[Var, Op | MultiOp] = {}

    def add_equation(self, op: Op | MultiOp, args: tuple[Atom, ...], types: Sequence[ArrayType]) -> tuple[Var, ...]:
        if op.has_effects or (op, args) not in self.known:
            self.known[op, args] = super().add_equation(op, args, types)
            self.makers.update(dict.fromkeys(self.known[op, args], op))
        return self.known[op, args]


def simplify(program: Program, rewrite: Rewrite | None = None) -> Program:
    """Replays the program, which evaluates every op whose arguments are all constants."""

    def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
        if isinstance(op, MultiOp):
            if isinstance(op, Loop):
                return Loop(simplify(op.body, rewrite), op.rounds)(*args)
            if (op.has_effects or highest_level(args) is not None) and isinstance(op, ControlFlowOp | Custom):
                return trace_to_program(op.lowered, [type_of(x) for x in args]).replay(args, apply)
            return op(*args)
        if _is_identity(op, args):
            return args[-1:]
        other = None if rewrite is None else rewrite(op, args)
        if other is None and highest_level(args) is not None:
            other = op.expand(*args)
        return [op(*args) if other is None else other]

    return trace_to_program(
        lambda args: program.replay(args, apply), [var.type for var in program.inputs], Sharing()
    ).pruned()


def _is_identity(op: Op, args: Sequence[Value]) -> bool:
    if isinstance(op, Slice):
        return op.window == whole(args[0].shape)
    if isinstance(op, Assemble):
        return op.tiles and op.windows == (whole(op.shape),)
    return op in (stop_gradient, positive, reassign)
