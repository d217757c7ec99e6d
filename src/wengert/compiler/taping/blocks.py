"""Represents a nest of loops and branches as a tree of blocks, each with the analyses that reverse mode needs.

A *block* is one program of the nest: the body of a loop, a branch, or the straight-line code around them all. A *chain*
is an array that a block updates in place: a sequence of *versions* that leads from an input to an output, in which each
version is the result of a write to the one before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wengert.compiler.window_ops import WRITES
from wengert.core.ir.program import Atom, Equation, Literal, Program, Var, variables_in
from wengert.core.op import Operation
from wengert.core.sizes.numbers import estimate
from wengert.core.values import ArrayType
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.flat_transforms import is_differentiable, nonzero_variables, propagate_nonzero
from wengert.interpreters.control.loop import Loop
from wengert.ops.elementwise import add, subtract


def estimate_bytes(type: ArrayType) -> int:
    return estimate(type.size) * type.dtype.itemsize


def is_part_of_nest(op: Operation) -> bool:
    """Return whether the op's programs are blocks. Any other op is differentiated as a whole, by its own rules."""
    return (isinstance(op, Loop) and op.allows_tape()) or (isinstance(op, Branch) and not op.is_remat)


@dataclass(eq=False)
class Chain:
    """An array that a block updates in place.

    Attributes:
        input: The position of the first version among the block's inputs.
        output: The position of the last version among the block's outputs.
        versions: The versions, from the first to the last.
        writes: For each version but the first, the position of the equation that gives it. That equation may also be a
            loop or a branch whose blocks update the array in place.
        written_bytes: An estimate of the largest single write, including the writes in inner blocks.
        is_restored: Whether the forward pass pushes the elements that it overwrites, and the backward pass undoes the
            writes. `planning` decides this.
    """

    input: int
    output: int
    versions: list[Var]
    writes: list[int]
    written_bytes: int
    is_restored: bool = False


class InductionVariable(NamedTuple):
    """An integer carry to which each step adds `sign` times `increment`, a literal or an invariant input."""

    increment: Atom
    sign: int


@dataclass(eq=False)
class Block:
    """One program of the nest.

    Attributes:
        op: The loop or branch that holds the program, or None for the outermost block, which runs once.
        nonzero_inputs: For each input, whether it depends on an argument that gets a cotangent.
        active: The variables that get a cotangent.
        children: The blocks of each loop and branch among the equations, by the equation's position.
        chains: By the position of the output, the arrays that the block updates in place.
        induction_variables: By position, the carries whose value follows from the number of the step.
    """

    program: Program
    op: Operation | None
    nonzero_inputs: Sequence[bool]
    active: set[Atom] = field(init=False)
    children: dict[int, list[Block]] = field(init=False)
    chains: dict[int, Chain] = field(init=False)
    induction_variables: dict[int, InductionVariable] = field(init=False)

    def __post_init__(self) -> None:
        equations = self.program.equations
        self.positions = {var: position for position, equation in enumerate(equations) for var in equation.results}
        self.input_positions = {var: position for position, var in enumerate(self.program.inputs)}
        nonzero = nonzero_variables(self.program, self.nonzero_inputs)
        self.active = nonzero & _variables_that_reach_outputs(self.program)
        self.children = {
            position: _blocks_of(equation, nonzero)
            for position, equation in enumerate(equations)
            if is_part_of_nest(equation.op)
        }
        self.chains = {}
        self.chain_of: dict[Var, Chain] = {}
        for output in range(len(self.program.outputs) if self.op else 0):
            chain = self._find_chain(output)
            if chain is not None and self.chain_of.keys().isdisjoint(chain.versions):
                self.chains[output] = chain
                self.chain_of |= dict.fromkeys(chain.versions, chain)
        self.induction_variables = {
            n: x for n in range(self.num_carry) if (x := self._find_induction_variable(n)) is not None
        }

    @property
    def num_carry(self) -> int:
        return self.op.num_carry if isinstance(self.op, Loop) else 0

    @property
    def first_operand(self) -> int:
        """The position among the arguments of `op` that becomes the first input.

        A branch's first argument is its index, which its programs do not receive.
        """
        return 1 if isinstance(self.op, Branch) else 0

    def inner_chains(self, position: int, result: Var) -> list[Chain]:
        """Return the chains that give `result` in the blocks of the equation at `position`.

        The list is empty unless there is a chain in each of those blocks, and all start from the same operand.
        """
        output = self.program.equations[position].results.index(result)
        blocks = self.children.get(position, [])
        chains = [block.chains[output] for block in blocks if output in block.chains]
        return chains if len(chains) == len(blocks) and len({chain.input for chain in chains}) == 1 else []

    def _find_chain(self, output: int) -> Chain | None:
        """Follow the output back through the writes that a backward pass can undo.

        `compiler/in_place.py` follows more ops, because it only asks which buffer a result may reuse. Here every op
        must overwrite a slice whose old elements can be pushed, in all branches and at all levels.
        """
        version = self.program.outputs[output]
        if not version.type.shape:
            return None
        versions: list[Var] = []
        writes: list[int] = []
        written_bytes = 0
        while isinstance(version, Var) and version in self.positions:
            position = self.positions[version]
            op, args, _ = self.program.equations[position]
            versions.append(version)
            writes.append(position)
            if isinstance(op, WRITES):
                version = args[0]
                written_bytes = max(written_bytes, estimate_bytes(args[1].type))
            elif chains := self.inner_chains(position, version):
                version = args[self.children[position][0].first_operand + chains[0].input]
                written_bytes = max(written_bytes, *[chain.written_bytes for chain in chains])
            else:
                return None
        if isinstance(version, Literal) or (isinstance(self.op, Loop) and version is not self.program.inputs[output]):
            return None
        return Chain(self.input_positions[version], output, [version, *versions[::-1]], writes[::-1], written_bytes)

    def _find_induction_variable(self, carry: int) -> InductionVariable | None:
        old, new = self.program.inputs[carry], self.program.outputs[carry]
        if old.type.shape or old.type.dtype.kind not in "iu" or not isinstance(new, Var) or new not in self.positions:
            return None
        op, args, _ = self.program.equations[self.positions[new]]
        if op not in (add, subtract) or args[0] is not old:
            return None
        increment = args[1]
        is_invariant = isinstance(increment, Literal) or self.input_positions.get(increment, -1) >= self.num_carry
        return InductionVariable(increment, 1 if op is add else -1) if is_invariant else None


def _blocks_of(equation: Equation, nonzero: set[Atom]) -> list[Block]:
    op, flags = equation.op, [arg in nonzero for arg in equation.args]
    if isinstance(op, Loop):
        return [Block(op.body, op, propagate_nonzero(op.body, flags, op.num_carry)[0])]
    assert isinstance(op, Branch)
    return [Block(program, op, flags[1:]) for program in op.programs]


def _variables_that_reach_outputs(program: Program) -> set[Atom]:
    """Return the variables with respect to which an output may have a derivative."""
    reaching: set[Atom] = set(variables_in(program.outputs))
    for op, args, results in reversed(program.equations):
        if not reaching.isdisjoint(results):
            reaching.update(arg for index, arg in enumerate(args) if is_differentiable(op, index))
    return reaching
