"""Traces the body of a loop or a branch, in which a traced integer may become a bounded size.

A *bounded size*, such as the length of `x[:i]`, differs from step to step but never exceeds a known *capacity*.

The interpreter gives each integer a *formula*: a polynomial in the loop counters, the sizes and any unknown integers.
The formulas show which slices have equal lengths, and which have a static length because their bounds are never
clamped. For example, `x[i : i + 2]` has length 2 if `i` is in `range(len(x) - 1)`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.ir.program import Atom, Equation, Literal, Program, Var
from wengert.core.op import stage_effects_in, staging
from wengert.core.sizes.bounded import BoundedScope
from wengert.core.sizes.numbers import Size, bounds, from_symbol, is_bounded, provably_equal, resolve
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import map_sizes, symbols_of
from wengert.core.values import Tracer, Value, unwrapped
from wengert.interpreters.dense_masks import MaskUses, without_selections
from wengert.interpreters.guards import MAX_SIZE_EXPRESSION_DEPTH, GuardingInterpreter, size_arithmetic
from wengert.interpreters.staging import StagingInterpreter, StagingTracer
from wengert.ops import elementwise as ew
from wengert.ops.gathering import BoundsCheck, SizeCheck, saturated_int64
from wengert.ops.pointwise import where
from wengert.ops.size_values import BoundedSize, SizeValue
from wengert.ops.traced_slices import BodyStager, Integer, body_stager_of

_MAX_CAPACITY = 2**31  # Memory is planned for the capacity, so a looser bound than this is of no use.


class _IntegerSymbol(Symbol):
    """Stands for a traced integer that is not a size, such as a loop counter. It never appears in a program."""

    __slots__ = ()


class BodyInterpreter(GuardingInterpreter, BodyStager):
    """Builds the program of a body. Python cannot read a traced value here, so the program has no guards."""

    def __init__(self, name: str) -> None:
        super().__init__(name, path=None)
        outer = staging.level.sizes if isinstance(staging.level, BodyStager) else None
        self.sizes = BoundedScope(outer, lambda: staging.level is self, self._refuse)
        self._formulas: dict[Atom, int] = {}
        self._unknowns: list[Var] = []  # The integers whose formula is a symbol of their own.
        self._lengths: list[tuple[int, Symbol]] = []  # Each bounded size's key and symbol. Equal keys, equal sizes.
        self._masks: dict[Symbol, MaskUses] = {}  # By the symbol for the number of true elements.

    def _refuse(self) -> NoReturn:
        raise self.unreadable_error(
            "a size that is computed from a traced value, as that of x[:i] or x[mask] is, differs from step to step, "
            "so it can be neither read nor compared, and no result can have it; use wg.where with a static size"
        )

    # Integers as polynomials

    def declare_range(self, x: Value, start: Integer | None, stop: Integer | None, step: int) -> None:
        """Record that the integer scalar `x` is in `range(start, stop, step)`. None stands for an unknown limit."""
        limits, sign = np.iinfo(x.dtype), 1 if step > 0 else -1
        behind, ahead = (int(limits.min), int(limits.max))[::sign]
        first, last = self._limit(start, behind), self._limit(stop, ahead + sign) - sign
        if type(start) is int and type(last) is int:
            last -= (last - first) % step
        low, high = (first, last)[::sign]
        symbol = _IntegerSymbol("i", bounds(low)[0], bounds(high)[1])
        if symbol.low <= symbol.high:  # Otherwise the loop takes no step.
            self.sizes.ranges[symbol] = low, high
            self._formulas[self.atom(unwrapped(x))] = from_symbol(symbol)

    def inherit_formula(self, var: Var) -> None:
        """Record that the input `var` keeps, in every step, the value that it has in the enclosing body."""
        outer = unwrapped(self._values[var])
        if isinstance(outer, StagingTracer) and isinstance(outer.level, BodyInterpreter) and outer.dtype.kind in "iu":
            self._formulas[var] = outer.level.formula_of(outer)

    def formula_of(self, x: Integer) -> int:
        return resolve(x if isinstance(x, int) else self._formula(self.atom(unwrapped(x)), MAX_SIZE_EXPRESSION_DEPTH))

    def _limit(self, x: Integer | None, default: int) -> int:
        """Return the formula of `x`, or `default` if `x` is unknown or its arithmetic may wrap around."""
        if x is None or not (isinstance(x, int) or body_stager_of(x)):
            return default
        formula = self.formula_of(x)
        return formula if self._fits(formula, int64) else default

    def _fits(self, formula: int, dtype: np.dtype) -> bool:
        """Return whether `formula` lies within the limits of `dtype`. The size of an array always fits an int64."""
        limits = np.iinfo(dtype)
        ends = self.sizes.least(formula), -self.sizes.least(-formula)
        if dtype == int64 and all(map(self.is_size, ends)):
            return all(isinstance(x, Size) or limits.min <= x <= limits.max for x in ends)
        return self.sizes.proves_order(int(limits.min), formula, int(limits.max))

    def _formula(self, atom: Atom, depth: int) -> int:
        """Return a polynomial that equals `atom`. For an int64 it may differ by a multiple of 2**64."""
        if isinstance(atom, Literal):
            return int(atom.value)
        if atom not in self._formulas:
            self._index_new_equations()
            equation = self._producers.get(atom)
            formula = self._formula_from_operands(equation, depth - 1) if equation and depth else None
            is_usable = formula is not None and (atom.type.dtype == int64 or self._fits(formula, atom.type.dtype))
            self._formulas[atom] = formula if formula is not None and is_usable else self._unknown(atom)
        return self._formulas[atom]

    def _formula_from_operands(self, equation: Equation, depth: int) -> int | None:
        if isinstance(equation.op, SizeValue):
            return equation.op.size
        if (function := size_arithmetic(equation)) is None:
            return None
        operands = [self._formula(arg, depth) for arg in equation.args]
        is_division = function in (operator.floordiv, operator.mod)
        return None if is_division and not self._fits(operands[0], int64) else function(*operands)

    def _unknown(self, var: Var) -> int:
        for earlier in self._unknowns:
            if self._are_computed_alike(var, earlier, 2 * MAX_SIZE_EXPRESSION_DEPTH):
                return self._formulas[earlier]
        self._unknowns.append(var)
        limits = np.iinfo(var.type.dtype)
        return from_symbol(_IntegerSymbol("x", int(limits.min), int(limits.max)))

    # Sizes

    def is_size(self, formula: int) -> bool:
        return not any(isinstance(symbol, _IntegerSymbol) for symbol in symbols_of(resolve(formula)))

    def capacity_of(self, formula: int) -> int | None:
        greatest = -self.sizes.least(-formula)
        if self.is_size(greatest) and not is_bounded(greatest):
            return greatest
        high = bounds(greatest)[1]
        return int(high) if high <= _MAX_CAPACITY else None

    def size_of(self, x: Tracer) -> int:
        formula = self.formula_of(x)
        if self.is_size(formula):
            return formula
        capacity = self.capacity_of(formula)
        if capacity is None or bounds(capacity)[0] > _MAX_CAPACITY or not self.sizes.proves_order(0, formula):
            return super().size_of(x)
        return self.size_at_most(saturated_int64(x), max(capacity, 0))

    def size_at_most(self, length: Value, limit: int) -> int:
        capacity = self.capacity_of(limit)
        if capacity is None or staging.level is not self:
            self._refuse()
        return self.bounded_size(length, capacity, self.formula_of(length))

    def bounded_size(self, length: Value, capacity: int, key: int) -> int:
        for earlier_key, symbol in self._lengths:
            if provably_equal(resolve(key - earlier_key), 0):
                return resolve(from_symbol(symbol))
        symbol = self.sizes.new_symbol(capacity)
        self._lengths.append((key, symbol))
        operand = self.atom(unwrapped(length))
        self.add_equation(BoundedSize(self.sizes.abstract[symbol], capacity), (operand,), [operand.type])
        return from_symbol(symbol)

    def note_mask(self, mask: Value, total: Value, indices: Sequence[Value]) -> None:
        count = self.formula_of(total)
        for key, symbol in self._lengths:
            if provably_equal(key, count):  # Equal keys mean that the masks are computed alike.
                uses = self._masks.setdefault(symbol, MaskUses(self.atom(unwrapped(mask)), []))
                if provably_equal(mask.shape, uses.mask.type.shape):
                    uses.indices.append(tuple(self.atom(unwrapped(x)) for x in indices))

    def finish(self, outputs: Sequence[Value]) -> Program:
        if not self.sizes.stages:
            return super().finish(outputs)
        shapes = map_sizes([x.shape for x in outputs], resolve)
        if not self.sizes.stages.keys().isdisjoint(symbols_of(shapes)):
            self._refuse()
        replaced = {self.sizes.abstract[symbol]: symbol for symbol in self.sizes.demanded_by}
        equations, self.equations = self.equations, []
        for equation in equations:
            if isinstance(equation.op, BoundedSize) and equation.op.symbol in replaced:
                self.equations += self._check_of_length(equation.args[0], replaced[equation.op.symbol])
            else:
                self.equations.append(equation)
        program = super().finish(outputs)
        for symbol, uses in reversed(self._masks.items()):  # A later mask may select from an earlier selection.
            if symbol not in self.sizes.demanded_by:
                program = without_selections(program, uses, symbol, self.sizes.abstract[symbol])
        self.sizes.make_abstract()
        return program.map_sizes(resolve)

    def _check_of_length(self, length: Atom, symbol: Symbol) -> list[Equation]:
        """Return equations that check `length` at run time, after an op has required `symbol` to equal another size.

        The check replaces the equation that defined `symbol`, because all later equations rely on the equality.
        """
        expected = resolve(from_symbol(symbol))
        message = (
            f"{self.sizes.demanded_by[symbol]}: shapes do not fit, because a slice or a selection has the length {{}} "
            f"and must have {'that of another one' if is_bounded(expected) else 'the length {}'}; "
            f"inside {self.name}, a length that varies is not broadcast even if it is 1"
        )
        stager = StagingInterpreter(self.name)
        assert isinstance(length, Var)
        x = StagingTracer(stager, length)
        with stage_effects_in(stager):
            if is_bounded(expected):
                SizeCheck(-1, -1, ValueError, message)(where(ew.equal(x, expected), -1, x))
            else:
                BoundsCheck(expected, expected, ValueError, message, (expected,))(x)
        return stager.equations
