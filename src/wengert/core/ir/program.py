"""The program IR: a typed list of operations, each result assigned once."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.op import MultiOp, Op
from wengert.core.values import ArrayType, Value, type_of
from wengert.utils.locks import CachedProperty
from wengert.utils.source_info import SourceLocation


class Var:
    __slots__ = ("location", "type")

    def __init__(self, type: ArrayType) -> None:
        self.type = type
        self.location: SourceLocation | None = None  # known only if it was traced for a watcher


class Literal:
    __slots__ = ("type", "value")
    location = None

    def __init__(self, value: np.ndarray) -> None:
        self.value, self.type = value, type_of(value)


Atom: TypeAlias = Var | Literal
Apply: TypeAlias = Callable[[Op | MultiOp, list[Value]], list[Value]]


class Equation(NamedTuple):
    op: Op | MultiOp
    args: tuple[Atom, ...]
    results: tuple[Var, ...]

    @property
    def location(self) -> SourceLocation | None:
        return self.results[0].location if self.results else None

    def apply_at_location(self, apply: Apply, op: Op | MultiOp, args: list[Value]) -> list[Value]:
        """Apply `op` for this equation, so that a watcher learns of the line that it came from."""
        with debug_hooks.at_location(debug_hooks.complete_location(self.location or SourceLocation(self.op.name))):
            return apply(op, args)


def apply_op(op: Op | MultiOp, args: list[Value]) -> list[Value]:
    return [op(*args)] if isinstance(op, Op) else op(*args)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A traced function. `str` gives its listing."""

    inputs: tuple[Var, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Atom, ...]

    def replay(self, args: Sequence[Value], apply: Apply = apply_op) -> list[Value]:
        """Apply the operations to `args` one by one. On tracers, this is how a program is transformed."""
        values = dict(zip(self.inputs, args, strict=True))

        def read(atom: Atom) -> Value:
            return atom.value if isinstance(atom, Literal) else values[atom]

        for line, spent in zip(self.equations, self._last_uses, strict=True):
            op, atoms, results = line
            given = [read(atom) for atom in atoms]
            found = line.apply_at_location(apply, op, given) if active_hooks else apply(op, given)
            values.update(zip(results, found, strict=True))
            del given, found  # or they would outlive their last use
            for var in spent:
                del values[var]
        return [read(atom) for atom in self.outputs]

    @CachedProperty
    def _last_uses(self) -> list[list[Var]]:
        """For each equation, the variables that nothing names after it."""
        later, found = set(self.outputs), []
        for _, args, results in reversed(self.equations):
            found.append([x for x in {*args, *results} if isinstance(x, Var) and x not in later])
            later.update(args, results)
        return found[::-1]

    def pruned(self, with_checks: bool = True) -> Program:
        """Without the equations that no output needs, and those whose results have been made inputs."""
        given, needed, kept = set(self.inputs), set(self.outputs), []
        for equation in reversed(self.equations):
            wanted = any(var in needed and var not in given for var in equation.results)
            if wanted or (with_checks and equation.op.can_fail):
                needed.update(equation.args)
                kept.append(equation)
        return Program(self.inputs, tuple(reversed(kept)), self.outputs)

    @CachedProperty
    def can_fail(self) -> bool:
        return any(equation.op.can_fail for equation in self.equations)

    @CachedProperty
    def has_effects(self) -> bool:
        return any(equation.op.has_effects for equation in self.equations)

    def for_recompute(self) -> Program:
        """Without the effects that no output depends on."""
        if not self.has_effects:
            return self
        lines = self.pruned(with_checks=False).equations
        muted = [line._replace(op=line.op.for_recompute()) if isinstance(line.op, MultiOp) else line for line in lines]
        return Program(self.inputs, tuple(muted), self.outputs)

    def __repr__(self) -> str:
        names: dict[Atom, str] = {}
        lines = []

        def declare(atom: Atom) -> str:
            names[atom] = _letters(len(names))
            return f"{names[atom]}: {atom.type}"

        def mention(atom: Atom) -> str:
            if isinstance(atom, Literal) and atom not in names:
                if not atom.type.shape:
                    return str(atom.value[()])
                shown = atom.value.tolist() if atom.value.size <= 6 else "..."
                lines.append(f"  {declare(atom)} = constant({shown})")
            return names[atom]

        lines.append(f"program({', '.join(map(declare, self.inputs))}):")
        for op, args, results in self.equations:
            operands = ", ".join(map(mention, args))
            lines.append(f"  {', '.join(map(declare, results))} = {op.describe()}({operands})")
        returned = ", ".join(map(mention, self.outputs))
        return "\n".join([*lines, f"  return {returned}".rstrip()])


def cut_at(program: Program, cuts: Sequence[Atom]) -> list[tuple[Program, tuple[Var, ...]]]:
    """The program as stages, in none of which anything is computed from a float among `cuts` that the same stage makes.

    Each stage comes with its outputs, which are the variables that later stages or the program's outputs name.
    """
    ends = {atom for atom in cuts if atom.type.dtype.kind not in "biu"}
    made_in: dict[Atom, int] = {}
    groups: defaultdict[int, list[Equation]] = defaultdict(list)
    wanted = set(program.outputs)
    checked = 0
    for equation in program.equations:
        stage = max([checked, *[made_in[arg] + (arg in ends) for arg in equation.args if arg in made_in]])
        checked = stage if equation.op.can_fail else checked  # nothing runs ahead of a check that stood before it
        wanted.update(arg for arg in equation.args if made_in.get(arg, stage) < stage)
        made_in.update(dict.fromkeys(equation.results, stage))
        groups[stage].append(equation)
    stages = []
    for stage, equations in sorted(groups.items()):
        args = dict.fromkeys(arg for equation in equations for arg in equation.args)
        inputs = tuple(arg for arg in args if isinstance(arg, Var) and made_in.get(arg) != stage)
        outputs = tuple(var for equation in equations for var in equation.results if var in wanted)
        stages.append((Program(inputs, tuple(equations), outputs), outputs))
    return stages


def _letters(index: int) -> str:
    """a to z, then aa, ab and so on."""
    rest, last = divmod(index, 26)
    return (_letters(rest - 1) if rest else "") + string.ascii_lowercase[last]
