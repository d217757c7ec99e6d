"""Runs a program whose symbolic sizes come from its arguments' shapes, or are computed from data.

A compiled `Call` needs all its sizes when it is launched, to plan its memory and to divide its work. So a program
that computes a size, such as the number of elements that a mask selects, is cut into *stages*. Each stage but the last
computes one size. Python then checks the guards on that size, and launches the next stage.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from wengert.core.devices import Device
from wengert.core.ir.program import EQUATION_DATAFLOW, Atom, Equation, Literal, Program, Var, variables_in
from wengert.core.shapes import Shape
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.core.sizes.scope import SizeGuard, SizeGuards, SizeScope
from wengert.core.sizes.substitution import map_sizes, symbols_of
from wengert.core.values import Value, concretize
from wengert.interpreters.control.call import Call
from wengert.ops.size_values import DefineSize

MIN_DYNAMIC_SIZE = 2  # An axis of size 0 or 1 is static, because so many rules treat those sizes differently.
_MAX_BOUND_CALLS = 256  # Each stage caches its `Call` for this many combinations of sizes.

# For each argument, each axis has a symbol if it is dynamic, and otherwise its size.
ShapePattern = Sequence[Sequence[Symbol | int]]


class SizeGuardFailure(Exception):  # noqa: N818 - This is a signal to `jit`, not an error.
    """`guard` does not hold for the sizes that the program has computed so far, which are `known_sizes`."""

    def __init__(self, guard: SizeGuard, known_sizes: Sequence[int]) -> None:
        self.guard = guard
        self.known_sizes = known_sizes


class ProgramStage:
    """A part of a program, whose inputs and outputs are variables of the whole program."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.program = call.generic_program
        self._call_for_sizes = lru_cache(_MAX_BOUND_CALLS)(call.with_sizes)

    def call_for(self, values: SymbolValues) -> Call:
        return self._call_for_sizes(self.call.sizes_in(values))


class ComputedSize(NamedTuple):
    """One size that depends on data: `symbol` gets the value of `var`, and `guards` are then checked.

    `stage` computes `var`. It is None if no equation has to run first.
    """

    stage: ProgramStage | None
    var: Atom
    symbol: Symbol
    guards: SizeGuards


class DynamicProgram:
    """A traced program with symbolic sizes, and the guards that say for which sizes it is right.

    Args:
        traced: The call of the program as it was traced, whose symbols still belong to `scope`.
        scope: The scope of the trace. It must still be open.
        pattern: The shapes of the arguments.
    """

    def __init__(self, traced: Call, scope: SizeScope, pattern: ShapePattern) -> None:
        self.program = program = map_sizes(traced.generic_program, scope.abstract)
        self.pattern = pattern
        self.all_guards = list(scope.guards.values())
        self.guards = scope.guards_at(0)

        def make_stage(part: Program, updates: Mapping[int, int] | None = None) -> ProgramStage:
            return ProgramStage(Call(part, updates=updates, label=traced.label, symbols=symbols_of(part)))

        groups, definitions = _group_by_stage(program.equations)
        sizes = [equation.args[0] for equation in definitions]
        *early_parts, last_part = EQUATION_DATAFLOW.partition(groups, variables_in([*program.outputs, *sizes]))
        self.computed_sizes = [
            ComputedSize(
                make_stage(Program(part.inputs, part.steps, part.outputs)) if part.steps else None,
                equation.args[0],
                equation.op.symbol,
                scope.guards_at(number),
            )
            for number, (part, equation) in enumerate(zip(early_parts, definitions, strict=True), 1)
            if isinstance(equation.op, DefineSize)
        ]

        # The last stage starts with the program's own inputs, so that the positions of donated inputs stay the same.
        early_results = {var for part in early_parts for var in part.outputs}
        inputs = (*program.inputs, *[var for var in last_part.inputs if var in early_results])
        self.last_positions = [n for n, atom in enumerate(program.outputs) if atom not in early_results]
        outputs = tuple(program.outputs[position] for position in self.last_positions)
        updates = {n: traced.updates[old] for n, old in enumerate(self.last_positions) if old in traced.updates}
        self.last_stage = make_stage(Program(inputs, last_part.steps, outputs), updates)

    @property
    def has_dynamic_axes(self) -> bool:
        return any(isinstance(axis, Symbol) for axes in self.pattern for axis in axes)

    def match_pattern(self, shapes: Sequence[Shape]) -> SymbolValues | None:
        """Return the values of the symbols in `pattern`, or None if one of the static sizes differs."""
        values = SymbolValues()
        for axes, shape in zip(self.pattern, shapes, strict=True):
            for axis, size in zip(axes, shape, strict=True):
                if isinstance(axis, Symbol) and size >= MIN_DYNAMIC_SIZE:
                    values[axis] = size
                elif axis != size:
                    return None
        return values

    def bind(self, shapes: Sequence[Shape]) -> Call | StagedCall | None:
        """Return the call for arguments of these shapes, or None if the program does not serve them."""
        values = self.match_pattern(shapes)
        if values is None or self.guards.first_failure(values) is not None:
            return None
        if self.computed_sizes:
            return StagedCall(self, values)
        return self.last_stage.call.with_sizes(self.last_stage.call.sizes_in(values))


def _group_by_stage(equations: Sequence[Equation]) -> tuple[list[list[Equation]], list[Equation]]:
    """Return the equations of each stage, and the `DefineSize` equations that end all stages but the last.

    An equation runs as late as it can, so that it can fuse with its users and update an input in place. Checks and
    effects keep their order.
    """
    groups: list[list[Equation]] = []
    definitions: list[Equation] = []
    pending: list[Equation] = []
    for equation in equations:
        if not isinstance(equation.op, DefineSize):
            pending.append(equation)
            continue
        needed = EQUATION_DATAFLOW.liveness(pending, equation.reads(), must_run=lambda x: x.op.can_fail).steps
        needed_ids = set(map(id, needed))
        pending = [x for x in pending if id(x) not in needed_ids]
        groups.append(needed)
        definitions.append(equation)
    return [*groups, pending], definitions


class StagedCall:
    """Stands in for a `Call` of a program that computes sizes, once the shapes of its arguments are known."""

    def __init__(self, dynamic: DynamicProgram, values: SymbolValues, checks_values: bool = True) -> None:
        self.dynamic = dynamic
        self.values = values
        self.checks_values = checks_values
        self.has_effects = dynamic.program.has_effects
        self.updates = dynamic.last_stage.call.updates

    def without_guards(self) -> StagedCall:
        """Return a call that skips the guards on values. The guards on sizes stay, to prevent buffer overruns."""
        return StagedCall(self.dynamic, self.values, checks_values=False)

    def __call__(self, *args: Value) -> list[Value]:
        """Apply each stage as an op, so that enclosing transforms see it."""
        call, inputs, variables = self._run_early_stages(args, lambda stage, values: stage(*values))
        return self._merge_outputs(call(*inputs), variables)

    def launch(self, device: Device, args: Sequence[Value], outputs: list[Value], donated: Collection[int]) -> None:
        """Like `Call.launch`. Only the last stage, which runs after all guards, overwrites the `donated` inputs."""
        call, inputs, variables = self._run_early_stages(args, lambda stage, values: stage.launch(device, values))
        last_outputs: list[Value] = []
        try:
            call.launch(device, inputs, last_outputs, donated)
        finally:
            if len(last_outputs) == len(self.dynamic.last_positions):  # The stage has run, even if Ctrl-C came.
                outputs += self._merge_outputs(last_outputs, variables)

    def _run_early_stages(
        self, args: Sequence[Value], run: Callable[[Call, list[Value]], list[Value]]
    ) -> tuple[Call, list[Value], dict[Var, Value]]:
        """Compute all sizes. Return the last stage's call and inputs, and the values of the variables so far."""
        dynamic, values = self.dynamic, SymbolValues(self.values)
        variables = dict(zip(dynamic.program.inputs, args, strict=True))
        read = partial(_read, variables)
        known_sizes = []
        for stage, var, symbol, guards in dynamic.computed_sizes:
            if stage is not None:
                results = run(self._call_for(stage, values), list(map(read, stage.program.inputs)))
                variables.update(zip(variables_in(stage.program.outputs), results, strict=True))
            values[symbol] = size = int(concretize(read(var)))
            known_sizes.append(size)
            if (guard := guards.first_failure(values)) is not None:
                raise SizeGuardFailure(guard, known_sizes)
        last_stage = dynamic.last_stage
        return self._call_for(last_stage, values), list(map(read, last_stage.program.inputs)), variables

    def _call_for(self, stage: ProgramStage, values: SymbolValues) -> Call:
        return stage.call_for(values) if self.checks_values else stage.call_for(values).without_guards()

    def _merge_outputs(self, last_outputs: list[Value], variables: Mapping[Var, Value]) -> list[Value]:
        atoms = self.dynamic.program.outputs
        by_position = dict(zip(self.dynamic.last_positions, last_outputs, strict=True))
        return [by_position[n] if n in by_position else _read(variables, atom) for n, atom in enumerate(atoms)]


def _read(variables: Mapping[Var, Value], atom: Atom) -> Value:
    return atom.value if isinstance(atom, Literal) else variables[atom]
