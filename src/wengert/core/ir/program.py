"""The program IR: a typed list of equations in which each variable is assigned once, like a jaxpr in JAX."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.ir.analysis import Dataflow, dead_after
from wengert.core.op import MultiOp, Op, SizeBinding
from wengert.core.sizes.numbers import bounds, from_symbol
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import SizeMap, except_symbols, map_sizes, substitute_sizes, symbols_of
from wengert.core.values import ArrayType, Tracer, Value, type_of
from wengert.utils.locks import CachedProperty
from wengert.utils.source_info import SourceLocation

_MAX_PRINTED_ELEMENTS = 6  # A listing shows a larger constant as "...".


class Var:
    """A variable of a program: an input, or a result of an equation. Variables compare by identity."""

    __slots__ = ("location", "type")

    def __init__(self, type: ArrayType) -> None:
        self.type = type
        self.location: SourceLocation | None = None  # Recorded only if a debug hook is active during tracing.


class Literal:
    """A constant array that a program uses as an argument or an output."""

    __slots__ = ("type", "value")
    location = None

    def __init__(self, value: np.ndarray) -> None:
        self.value = value
        self.type = type_of(value)


Atom: TypeAlias = Var | Literal
# Applies an op to its arguments and returns its results. A transform passes its own to `Program.replay`.
Apply: TypeAlias = Callable[[Op | MultiOp, list[Value]], list[Value]]


def variables_in(atoms: Iterable[Atom]) -> list[Var]:
    """Return `atoms` without the literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


class Equation(NamedTuple):
    """One application of an op: `results = op(*args)`."""

    op: Op | MultiOp
    args: tuple[Atom, ...]
    results: tuple[Var, ...]

    @property
    def location(self) -> SourceLocation | None:
        """The line of the user's code that this equation was traced from, if that was recorded."""
        return self.results[0].location if self.results else None

    def reads(self) -> list[Var]:
        """Return the variables that must be defined before this equation. Liveness is based on these."""
        return variables_in(self.args)

    def apply_at_location(self, apply: Apply, op: Op | MultiOp, args: list[Value]) -> list[Value]:
        """Return `apply(op, args)`, while debug hooks see this equation's source location as the current one."""
        location = debug_hooks.complete_location(self.location or SourceLocation(self.op.name))
        with debug_hooks.at_location(location):
            return apply(op, args)


EQUATION_DATAFLOW: Dataflow[Equation, Var] = Dataflow(reads=Equation.reads, writes=lambda equation: equation.results)


def apply_op(op: Op | MultiOp, args: list[Value]) -> list[Value]:
    """Apply an op of either kind, and return its results as a list."""
    return [op(*args)] if isinstance(op, Op) else op(*args)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A traced function: its input variables, its equations in the order in which they run, and its outputs.

    Printing a program shows one equation per line, with the dtype and shape of each variable.
    """

    inputs: tuple[Var, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Atom, ...]

    def replay(self, args: Sequence[Value], apply: Apply = apply_op) -> list[Value]:
        """Run the equations on `args` one by one, and return the outputs.

        To transform a program, replay it on tracers, or pass an `apply` that replaces some of the ops.

        An equation may *bind* a symbol to a size that it computes, such as the length of `x[:i]` in a loop (see
        `sizes/bounded.py`). The replay replaces that symbol with the size if the size is known. Otherwise it makes a
        new symbol, so that two replays of one program do not share a symbol.
        """
        values = dict(zip(self.inputs, args, strict=True))
        bindings = self._bindings
        sizes: dict[Symbol, int] = {}

        def read(atom: Atom) -> Value:
            return atom.value if isinstance(atom, Literal) else values[atom]

        for equation, dead_variables in zip(self.equations, self._dead_variables, strict=True):
            op, atoms, result_vars = equation
            operands = [read(atom) for atom in atoms]
            if sizes and id(equation) in self._bounded_symbols_used:
                op = substitute_sizes(op, sizes)
            if bindings and isinstance(op, SizeBinding):
                results = _bind_size(op, operands, sizes, apply)
            else:
                results = equation.apply_at_location(apply, op, operands) if active_hooks else apply(op, operands)
            values.update(zip(result_vars, results, strict=True))
            del operands, results  # These lists would keep dead arrays in memory during the next equation.
            for var in dead_variables:
                del values[var]
        return [read(atom) for atom in self.outputs]

    @CachedProperty
    def _bindings(self) -> dict[Symbol, Var]:
        """Maps each symbol that the program binds to the result of the equation that binds it."""
        return {op.symbol: results[0] for op, _, results in self.equations if isinstance(op, SizeBinding)}

    @CachedProperty
    def _bounded_symbols_used(self) -> dict[int, list[Symbol]]:
        """Maps the id of an equation to the symbols of `_bindings` in its op and result types, if there are any."""
        found = {id(x): symbols_of((x.op, [var.type for var in x.results])) for x in self.equations}
        return {key: used for key, symbols in found.items() if (used := [x for x in symbols if x in self._bindings])}

    @CachedProperty
    def _dead_variables(self) -> list[list[Var]]:
        """For each equation, the variables that are not needed after it."""
        uses = [(*equation.reads(), *equation.results) for equation in self.equations]
        return dead_after(uses, variables_in(self.outputs))

    def pruned(self, with_checks: bool = True) -> Program:
        """Return the program without dead code.

        An equation is dead if no output depends on it, or if the results that are needed from it are also among
        the program's inputs, as a backward program's residuals are. With `with_checks`, an equation that can fail is
        kept even then.
        """
        inputs = set(self.inputs)
        must_run = (lambda equation: equation.op.can_fail) if with_checks else None
        dataflow = Dataflow(self._reads_with_sizes, EQUATION_DATAFLOW.writes) if self._bindings else EQUATION_DATAFLOW
        live = dataflow.liveness(self.equations, variables_in(self.outputs), must_run, available=inputs)
        equations = [
            equation if inputs.isdisjoint(equation.results) else _with_unused_results(equation, inputs)
            for equation in live.steps
        ]
        return Program(self.inputs, tuple(equations), self.outputs)

    def _reads_with_sizes(self, equation: Equation) -> list[Var]:
        return [*equation.reads(), *[self._bindings[x] for x in self._bounded_symbols_used.get(id(equation), ())]]

    def map_sizes(self, replace: SizeMap) -> Program:
        """Return the program with `replace` applied to each symbolic size, but not to the symbols that it binds."""
        if self._bindings:
            replace = except_symbols(self._bindings, replace)
        new_vars: dict[Atom, Var] = {}

        def define(var: Var) -> Var:
            if (type := map_sizes(var.type, replace)) is not var.type:
                new_vars[var] = Var(type)
                new_vars[var].location = var.location
            return new_vars.get(var, var)

        def read(atoms: Sequence[Atom]) -> tuple[Atom, ...]:
            return tuple([new_vars.get(atom, atom) for atom in atoms])

        inputs = tuple(map(define, self.inputs))
        equations = tuple(
            Equation(map_sizes(op, replace), read(args), tuple(map(define, results)))
            for op, args, results in self.equations
        )
        has_new_ops = any(new.op is not old.op for new, old in zip(equations, self.equations, strict=True))
        return Program(inputs, equations, read(self.outputs)) if new_vars or has_new_ops else self

    @CachedProperty
    def can_fail(self) -> bool:
        """Whether some equation can raise an error that depends on the values, such as an index out of range."""
        return any(equation.op.can_fail for equation in self.equations)

    @CachedProperty
    def has_effects(self) -> bool:
        """Whether some equation acts outside the program, as a print or a callback does."""
        return any(equation.op.has_effects for equation in self.equations)

    def for_recompute(self) -> Program:
        """Return the program without the effects that no output depends on, for a backward pass to run again."""
        if not self.has_effects:
            return self
        equations = tuple(
            equation._replace(op=equation.op.for_recompute()) if isinstance(equation.op, MultiOp) else equation
            for equation in self.pruned(with_checks=False).equations
        )
        return Program(self.inputs, equations, self.outputs)

    def __repr__(self) -> str:
        return "\n".join(format_program(self))


def _bind_size(op: SizeBinding, operands: list[Value], sizes: dict[Symbol, int], apply: Apply) -> list[Value]:
    """Replay `op`, and record in `sizes` the size that replaces the op's symbol in later equations."""
    (length,), old = operands, op.symbol
    if (size := length.as_bounded_size() if isinstance(length, Tracer) else int(length)) is not None:
        sizes[old] = size
        return operands
    symbol = Symbol(old.name, old.low, min(old.high, bounds(op.capacity)[1]), is_bounded=True)
    sizes[old] = from_symbol(symbol)
    return apply(type(op)(symbol, op.capacity), operands)


def split_at(program: Program, cuts: Sequence[Atom]) -> list[tuple[Program, tuple[Var, ...]]]:
    """Split `program` into stages, so that each variable in `cuts` is read only by stages after the one that makes it.

    Integer and bool variables cause no cut, since they have no derivative. Each stage is returned with its output
    variables, which are those that later stages or the program's outputs use.
    """
    differentiable_cuts = {atom for atom in cuts if atom.type.dtype.kind not in "biu"}
    first_readable_stage: dict[Var, int] = {}
    groups: defaultdict[int, list[Equation]] = defaultdict(list)
    last_check_stage = 0  # No equation may move ahead of a check that came before it.
    for equation in program.equations:
        stage = max([last_check_stage, *[first_readable_stage.get(var, 0) for var in equation.reads()]])
        if equation.op.can_fail:
            last_check_stage = stage
        for var in equation.results:
            first_readable_stage[var] = stage + 1 if var in differentiable_cuts else stage
        groups[stage].append(equation)
    stages = EQUATION_DATAFLOW.partition([groups[stage] for stage in sorted(groups)], variables_in(program.outputs))
    return [(Program(stage.inputs, stage.steps, stage.outputs), stage.outputs) for stage in stages]


def _with_unused_results(equation: Equation, inputs: set[Var]) -> Equation:
    """Replace the results that are among `inputs` with new variables, so that no variable is defined twice."""
    return equation._replace(results=tuple(Var(var.type) if var in inputs else var for var in equation.results))


def format_program(program: Program) -> list[str]:
    """Return the text of the header, of each equation, and of the `return` statement.

    An array constant is declared on a line of its own, which is part of the text of its first user.
    """
    names: dict[Atom, str] = {}

    def name_of(atom: Atom) -> str:
        if isinstance(atom, Literal) and not atom.type.shape:
            return str(atom.value[()])
        return names.setdefault(atom, _variable_name(len(names)))

    def declare(atom: Atom) -> str:
        return f"{name_of(atom)}: {atom.type}"

    def declare_constants(atoms: Iterable[Atom]) -> str:
        text = ""
        for atom in atoms:
            if isinstance(atom, Literal) and atom.type.shape and atom not in names:
                elements = atom.value.tolist() if atom.value.size <= _MAX_PRINTED_ELEMENTS else "..."
                text += f"  {declare(atom)} = constant({elements})\n"
        return text

    entries = [f"program({', '.join(map(declare, program.inputs))}):"]
    for op, args, results in program.equations:
        constants = declare_constants(args)
        operands = ", ".join(map(name_of, args))
        entries.append(f"{constants}  {', '.join(map(declare, results))} = {op.describe()}({operands})")
    constants = declare_constants(program.outputs)
    entries.append(f"{constants}  return {', '.join(map(name_of, program.outputs))}".rstrip())
    return entries


def _variable_name(index: int) -> str:
    """Return name number `index` of the sequence a, b, ..., z, aa, ab, and so on."""
    prefix, letter = divmod(index, 26)
    return (_variable_name(prefix - 1) if prefix else "") + string.ascii_lowercase[letter]
