"""Decides how the backward pass of each block gets the values of the forward pass that it needs.

A value is *pushed* to a tape, *recomputed* from other values, *restored* as a version of a chain, or *passed* in by the
enclosing block. Each choice costs the bytes that it adds to the tapes in one run of the block, and the cheapest wins.
So an index that follows from the counters is recomputed, a scalar that is read from a changing array is pushed, and a
long slice of an array in which a step changes one element is read again after the writes have been undone.

`blocks.py` defines *block*, *chain* and *version*.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from wengert.compiler.kernels import cost
from wengert.compiler.taping.blocks import Block, Chain, estimate_bytes
from wengert.compiler.window_ops import READS, WRITES, read_for
from wengert.core.dtypes import int64
from wengert.core.ir.program import Atom, Equation, Literal, Var
from wengert.core.ir.scalar import Expr, walk
from wengert.core.op import RESULT, Op
from wengert.core.values import ArrayType
from wengert.interpreters.control.loop import Loop
from wengert.ops.broadcasting import Broadcast
from wengert.ops.gathering import BoundsCheck
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import Elementwise
from wengert.ops.size_values import BoundedSize, SizeValue
from wengert.ops.tape import LoopTape

_MAX_SEARCH_DEPTH = 24  # The search for a way to recompute a value goes back this many equations.
_MAX_SCALAR_COST = 24  # A scalar op with more instructions, such as `exp`, is slower than a push and a pop.


class Method(enum.Enum):
    PUSH = enum.auto()
    RECOMPUTE = enum.auto()
    RESTORE = enum.auto()
    PASS = enum.auto()
    COUNT = enum.auto()  # A counter is computed from the number of the step.


class Option(NamedTuple):
    """A way to get a value in the backward pass.

    Attributes:
        costs: The bytes added to the tapes, by pushed variable or restored chain. A key that options share counts once.
        reads_chain: Whether the value depends on a restored version of a chain, in this block or in an outer block.
        last_position: The last equation whose rule can use the value. At a later equation, the backward pass has not
            yet restored the versions that the value depends on.
    """

    method: Method
    costs: Mapping[Hashable, int]
    reads_chain: bool = False
    last_position: float = math.inf

    @property
    def total(self) -> int:
        return sum(self.costs.values())


_FREE = Option(Method.PASS, {})


class BlockPlan:
    """What one block pushes, and how its backward pass gets each value.

    Args:
        parent: The plan of the enclosing block, if there is one.
        position: The position of this block's op among the equations of the enclosing block.

    Attributes:
        chosen: The option for each variable that the backward pass uses.
        children: The plans of the blocks of each loop and branch, by the position of its equation.
        overwritten: For each write to a restored chain, by position, a variable for the elements that it overwrites.
        trip_counts: For each inner loop that has to count its steps, by position, a variable for that number.
        scalar_tape: The tape for all scalars that the block pushes, which form one record at the block's end.
        array_tapes: A tape for each array that the block pushes. An array is pushed as soon as it is computed, before a
            write can overwrite the memory that it views.
    """

    def __init__(self, block: Block, parent: BlockPlan | None = None, position: int = 0) -> None:
        self.block = block
        self.parent = parent
        self.position = position
        self.chosen: dict[Var, Option] = {}
        self.overwritten: dict[int, Var] = {}
        self.trip_counts: dict[int, Var] = {}
        self.scalar_tape = LoopTape()
        self.array_tapes: dict[Var, LoopTape] = {}
        self.reversed_positions: set[int] = set()  # The loops and branches that have a backward pass.
        self.children = {n: [BlockPlan(child, self, n) for child in blocks] for n, blocks in block.children.items()}
        self._has_planned_rules = False

    @property
    def pushed_scalars(self) -> list[Var]:
        return [var for var, option in self.chosen.items() if option.method is Method.PUSH and not var.type.shape]

    @property
    def restored_chains(self) -> list[Chain]:
        return [chain for chain in self.block.chains.values() if chain.is_restored]

    def uses_tapes(self) -> bool:
        """Return whether this block or an inner block pushes a value or restores a chain."""
        inner_plans = [plan for plans in self.children.values() for plan in plans]
        is_local_user = bool(self.pushed_scalars or self.array_tapes or self.restored_chains)
        return is_local_user or any(plan.uses_tapes() for plan in inner_plans)

    def inputs_from_parent(self) -> list[int]:
        """Return the positions of the inputs whose arguments the backward pass takes from the enclosing block."""
        methods = [
            (n, self.chosen[var].method) for n, var in enumerate(self.block.program.inputs) if var in self.chosen
        ]
        return [n for n, method in methods if method in (Method.PASS, Method.COUNT)]

    def plan_rules(self) -> None:
        """Provide the values that the derivative rules of this block and of its inner blocks read."""
        if self._has_planned_rules:
            return
        self._has_planned_rules = True
        block = self.block
        last_readers: dict[Atom, int] = {}
        for position, equation in enumerate(block.program.equations):
            if isinstance(equation.op, BoundedSize):
                self._provide(equation.args[0], len(block.program.equations))
            elif position not in block.children:
                last_readers |= dict.fromkeys(atoms_read_by_rules(equation, block.active), position)
        # In the order of definition, a value is chosen before the values that could be recomputed from it.
        for atom in sorted(
            last_readers, key=lambda atom: block.positions.get(atom, -1) if isinstance(atom, Var) else -1
        ):
            self._provide(atom, last_readers[atom])
        for position in block.children:
            if not block.active.isdisjoint(block.program.equations[position].results):
                self._reverse(position)

    def _reverse(self, position: int) -> None:
        """Give the loop or branch at `position` a backward pass."""
        if position in self.reversed_positions:
            return
        self.reversed_positions.add(position)
        op, args, _ = self.block.program.equations[position]
        if not isinstance(op, Loop):
            self._provide(args[0], position)
        elif op.trip_count is None:
            self.trip_counts[position] = self._push(Var(ArrayType((), int64)))
        for child in self.children[position]:
            child.plan_rules()

    # Comparing the options

    def _argument_of(self, var: Var) -> Atom:
        """Return the atom of the enclosing block that is passed to the input `var`."""
        assert self.parent is not None
        args = self.parent.block.program.equations[self.position].args
        return args[self.block.first_operand + self.block.input_positions[var]]

    def _same_chains(self, chain: Chain) -> list[tuple[BlockPlan, Chain]]:
        """Return `chain`, and each chain of a sibling branch with the same input and output, with their plans."""
        assert self.parent is not None
        pairs = [(plan, plan.block.chains.get(chain.output)) for plan in self.parent.children[self.position]]
        return [(plan, other) for plan, other in pairs if other is not None and other.input == chain.input]

    def _cheapest(self, atom: Atom, position: int, known: dict[Var, Option], depth: int = _MAX_SEARCH_DEPTH) -> Option:
        """Return the best way to get `atom` for the rule of the equation at `position`. `known` caches the answers."""
        if isinstance(atom, Literal) or self.parent is None:  # The outermost block simply keeps its values.
            return _FREE
        if (chosen := self.chosen.get(atom)) is not None and position <= chosen.last_position:
            return chosen
        if atom not in known:
            push = Option(Method.PUSH, {atom: estimate_bytes(atom.type)})
            other = None if chosen is not None else self._alternative_to_push(atom, position, known, depth)
            # Scalars decide the shapes of the arrays that are popped, so they are needed before any write is undone.
            is_usable = other is not None and not (other.reads_chain and not atom.type.shape)
            known[atom] = other if other is not None and is_usable and other.total < max(push.total, 1) else push
        return known[atom]

    def _alternative_to_push(self, var: Var, position: int, known: dict[Var, Option], depth: int) -> Option | None:
        block = self.block
        costs: Mapping[Hashable, int]
        chain = block.chain_of.get(var)
        if chain is not None and (isinstance(block.op, Loop) or any(x.writes for _, x in self._same_chains(chain))):
            next_write = [*chain.writes, math.inf][chain.versions.index(var)]
            # Restoring costs a push and a pop of the old elements, and a second write.
            costs = {} if chain.is_restored else {chain: 2 * chain.written_bytes}
            return Option(Method.RESTORE, costs, True, next_write - 1) if position < next_write else None
        if var in block.positions:
            equation = block.program.equations[block.positions[var]]
            if not depth or not _can_recompute(equation):
                return None
            options = [self._cheapest(arg, position, known, depth - 1) for arg in operands_of(equation)]
            return Option(
                Method.RECOMPUTE,
                {key: nbytes for option in options for key, nbytes in option.costs.items()},
                any(option.reads_chain for option in options),
                min([option.last_position for option in options], default=math.inf),
            )
        if block.input_positions[var] < block.num_carry:
            return Option(Method.COUNT, {}) if block.input_positions[var] in block.induction_variables else None
        assert self.parent is not None
        outer = self.parent._cheapest(self._argument_of(var), self.position, {})
        # One push in the enclosing block serves all steps of a loop.
        costs = {} if isinstance(block.op, Loop) and not outer.reads_chain else outer.costs
        return Option(Method.PASS, costs, outer.reads_chain)

    # Committing to an option

    def _provide(self, atom: Atom, position: int, known: dict[Var, Option] | None = None) -> None:
        """Make `atom` available to the derivative rule of the equation at `position`."""
        known = {} if known is None else known
        option = self._cheapest(atom, position, known)
        if isinstance(atom, Literal) or self.parent is None or option is self.chosen.get(atom):
            return
        self.chosen[atom] = option._replace(costs={})
        block = self.block
        if option.method is Method.PUSH:
            self._push(atom)
        elif option.method is Method.RESTORE:
            self._restore(block.chain_of[atom])
        elif option.method is Method.RECOMPUTE:
            for arg in operands_of(block.program.equations[block.positions[atom]]):
                self._provide(arg, position, known)
        else:
            self.parent._provide(self._argument_of(atom), self.position)
            if option.method is Method.COUNT:
                self._provide(block.induction_variables[block.input_positions[atom]].increment, position)

    def _push(self, var: Var) -> Var:
        self.chosen[var] = Option(Method.PUSH, {})
        if var.type.shape:
            self.array_tapes[var] = LoopTape()
        return var

    def _restore(self, chain: Chain) -> None:
        """Have the backward pass start from the chain's last version, and undo each write."""
        assert self.parent is not None
        for plan, same_chain in self._same_chains(chain):  # All branches must give back the array as it was before.
            if not same_chain.is_restored:
                plan._undo_writes(same_chain)
        result = self.parent.block.program.equations[self.position].results[chain.output]
        self.parent._provide(result, self.position)

    def _undo_writes(self, chain: Chain) -> None:
        chain.is_restored = True
        for position, version in zip(chain.writes, chain.versions[1:], strict=True):
            op, args, _ = self.block.program.equations[position]
            if isinstance(op, WRITES):
                old_type = read_for(op).infer(*[arg.type for arg in (args[0], *args[2:])])
                self.overwritten[position] = self._push(Var(old_type))
                for index in args[2:]:
                    self._provide(index, position)
            else:
                self._reverse(position)
                for child, inner in zip(
                    self.children[position], self.block.inner_chains(position, version), strict=True
                ):
                    if not inner.is_restored:
                        child._undo_writes(inner)


def atoms_read_by_rules(equation: Equation, active: set[Atom]) -> list[Atom]:
    """Return the operands and results that the derivative rules of `equation` read."""
    op, args, results = equation
    if active.isdisjoint(results):
        return []
    if not isinstance(op, Op):  # The op runs again in the backward pass.
        return list(args)
    reads = [read for index, arg in enumerate(args) if arg in active for read in op.vjp_reads(index) or ()]
    return [results[0] if read == RESULT else args[read] for read in reads]


def operands_of(equation: Equation) -> tuple[Atom, ...]:
    """Return the operands whose values the equation needs. `Iota` never reads the value of its operand."""
    return () if isinstance(equation.op, Iota) else equation.args


def _can_recompute(equation: Equation) -> bool:
    op, args, results = equation
    if isinstance(op, Elementwise) and not results[0].type.shape:
        expression = op.expression(*[Expr("load", (), arg.type.dtype) for arg in args])
        nodes = walk([expression])
        has_only_instructions = all(node.opcode in ("divide", "sqrt", "fmod") or cost([node]) <= 1 for node in nodes)
        return has_only_instructions and len(nodes) <= _MAX_SCALAR_COST
    is_view = isinstance(op, Op) and op.makes_view
    return is_view or isinstance(op, Elementwise | READS | Broadcast | Iota | SizeValue | BoundsCheck | BoundedSize)
