"""Predicts what batching does to nested loops and branches, without tracing them.

Each element of the batch is a *lane*. In *lockstep*, every op runs on all lanes at once. A loop or branch *diverges* if
its condition differs by lane. Its programs then run on all lanes, with a predicate that says which lanes are active,
and a *select* (a `where`) picks each lane's results.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from math import prod
from typing import NamedTuple

from wengert.core.dtypes import is_inexact
from wengert.core.ir.program import Atom, Equation, Program
from wengert.core.op import Op
from wengert.core.shapes import is_small_part
from wengert.core.sizes.numbers import estimate
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.control_flow_op import ControlFlowOp, walk_ops
from wengert.interpreters.control.flat_transforms import fixed_point
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.loop_op import LoopOp
from wengert.ops.broadcasting import Broadcast
from wengert.ops.collectives import Collective
from wengert.ops.dynamic_slicing import DynamicUpdate
from wengert.ops.elementwise import positive, reassign, stop_gradient
from wengert.ops.gathering import Gather, Scatter
from wengert.ops.size_values import BoundedSize, Fill
from wengert.ops.slicing import Update

# Lockstep handles the lanes in parallel. In each step, that saves about as much time as selecting this many elements.
_STEP_WORK = 64


class Cost(NamedTuple):
    """What lockstep costs one lane, if each loop takes one step.

    Attributes:
        work: Roughly the number of elements that the ops handle.
        selected: The number of elements that the added selects handle, not counting the selects inside loops.
        is_wasteful: Whether the selects in some loop cost much more than its ops.
        is_impossible: Whether the size of some array differs by lane.
    """

    work: int = 0
    selected: int = 0
    is_wasteful: bool = False
    is_impossible: bool = False


def _total(costs: Iterable[Cost]) -> Cost:
    work, selected, is_wasteful, is_impossible = zip(Cost(), *costs, strict=True)
    return Cost(sum(work), sum(selected), any(is_wasteful), any(is_impossible))


class Lockstep(NamedTuple):
    """How an op or a program runs in lockstep.

    Attributes:
        in_batched: Which arguments need a batch axis. A carry needs one if any step mixes a batched value into it.
        out_batched: Which results have a batch axis.
        diverges: Whether lanes may take different paths.
        cost: The cost, with that of all nested loops and branches.
    """

    in_batched: list[bool]
    out_batched: list[bool]
    diverges: bool
    cost: Cost


class BatchAnalysis:
    """Analyzes ops for the batch axis `axis_name`.

    Results are cached. A loop's body is analyzed repeatedly, so the time would otherwise be exponential in the depth.
    """

    def __init__(self, axis_name: Hashable) -> None:
        self.axis_name = axis_name
        self._known: dict[Hashable, Lockstep] = {}

    def of_op(self, op: ControlFlowOp, batched: Sequence[bool], is_predicated: bool = False) -> Lockstep:
        """Analyze `op`, given its batched arguments and whether an enclosing loop or branch diverges."""
        if isinstance(op, LoopOp):
            return self._of_loop(op, batched, is_predicated)
        assert isinstance(op, Branch)
        diverges = batched[0]
        is_float = [is_inexact(var.type.dtype) for var in op.body.inputs]  # These get a select if lanes diverge.
        in_batched = [
            flag or (diverges and is_selected) for flag, is_selected in zip(batched[1:], is_float, strict=True)
        ]
        programs = [self._of_program(program, in_batched, is_predicated or diverges) for program in op.programs]
        out_batched = [diverges or any(flags) for flags in zip(*[p.out_batched for p in programs], strict=True)]
        selected = [*op.body.outputs, *compress(op.body.inputs, is_float)]
        selects = Cost(selected=sum(map(_size, selected)) if diverges else 0)
        return Lockstep(list(batched), out_batched, diverges, _total([selects, *[p.cost for p in programs]]))

    def _of_loop(self, op: LoopOp, batched: Sequence[bool], is_predicated: bool) -> Lockstep:
        body, num_carry = op.body, op.num_carry
        in_batched, out_batched = fixed_point(
            lambda flags: self._of_program(body, flags, is_predicated).out_batched, batched, num_carry
        )
        diverges = isinstance(op, Loop) and (
            in_batched[0] or is_predicated or (any(batched) and self._spans_ranks(body))
        )
        if diverges:
            in_batched[:num_carry] = out_batched = [True] * num_carry
        work, selected, is_wasteful, is_impossible = self._of_program(body, in_batched, is_predicated or diverges).cost
        if diverges:
            selected += sum(_size(new) for new, old in zip(body.outputs, body.inputs, strict=False) if new is not old)
        is_wasteful = is_wasteful or is_small_part(work + _STEP_WORK, selected)
        return Lockstep(in_batched, out_batched, diverges, Cost(work, 0, is_wasteful, is_impossible))

    def _spans_ranks(self, body: Program) -> bool:
        """Return whether other ranks join a collective in `body`. Their condition may differ from this rank's."""
        collective = find_collective(body, self.axis_name)
        return collective is not None and collective.axis.world.size > 1

    def _of_program(self, program: Program, in_batched: Sequence[bool], is_predicated: bool) -> Lockstep:
        key = id(program), tuple(in_batched), is_predicated
        if key not in self._known:
            batched: set[Atom] = set(compress(program.inputs, in_batched))
            costs = []
            for equation in program.equations:
                flags, cost = self._of_equation(equation, [arg in batched for arg in equation.args], is_predicated)
                batched.update(compress(equation.results, flags))
                costs.append(cost)
            out_batched = [atom in batched for atom in program.outputs]
            self._known[key] = Lockstep(list(in_batched), out_batched, False, _total(costs))
        return self._known[key]

    def _of_equation(self, equation: Equation, batched: list[bool], is_predicated: bool) -> tuple[list[bool], Cost]:
        """Return which results of the equation are batched, and its cost."""
        op = equation.op
        if isinstance(op, ControlFlowOp):
            lockstep = self.of_op(op, batched, is_predicated)
            return lockstep.out_batched, lockstep.cost
        if isinstance(op, BoundedSize):
            return batched, Cost(is_impossible=batched[0])
        # An op that can fail or has an effect takes the predicate as another operand.
        is_batched = any(batched) or (is_predicated and (op.can_fail or op.has_effects))
        if isinstance(op, Collective) and op.axis.name == self.axis_name and op.result_is_replicated:
            is_batched = False
        return [is_batched] * len(equation.results), Cost(_work(equation))


def find_collective(program: Program, axis_name: Hashable) -> Collective | None:
    """Return the first collective over the axis `axis_name` anywhere in `program`, or None."""
    return next((op for op in walk_ops(program) if isinstance(op, Collective) and op.axis.name == axis_name), None)


def _size(atom: Atom) -> int:
    return prod(map(estimate, atom.type.shape))


def _work(equation: Equation) -> int:
    """Return roughly the number of elements that the equation handles once it is compiled."""
    op, args, results = equation
    is_identity = op is positive or op is stop_gradient or op is reassign
    if is_identity or isinstance(op, Broadcast | Fill) or (isinstance(op, Op) and op.makes_view):
        return 0
    if isinstance(op, Update | DynamicUpdate | Scatter):
        return _size(args[1])
    return max(map(_size, results if isinstance(op, Gather) else (*args, *results)), default=0)
