"""The symbols of one trace, and the guards that say for which values of those symbols the trace is right.

An equality does more than add a guard. One of its symbols is replaced by an expression in the others, so that sizes
that must be equal also have the same polynomial, which is all that the compiler looks at.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from wengert.core.sizes import numbers, polynomials
from wengert.core.sizes.polynomials import Polynomial, Symbol, SymbolValues
from wengert.utils.source_info import SourceLocation, user_location

T = TypeVar("T")

# A guard keeps one property of a polynomial's value as it was while tracing.
GuardKind = Literal["is zero", "is nonnegative", "value", "type"]
_PROPERTIES: dict[GuardKind, Callable[[float], object]] = {
    "is zero": lambda x: x == 0,
    "is nonnegative": lambda x: x >= 0,
    "value": repr,  # Unlike the number, its text tells -0.0 from 0.0, and makes NaN equal to itself.
    "type": type,
}


class SizeGuard(NamedTuple):
    """Requires that the property `kind` of the polynomial's value is `expected`. The code at `location` caused it."""

    polynomial: Polynomial
    kind: GuardKind
    expected: object
    location: SourceLocation

    def holds(self, values: SymbolValues) -> bool:
        try:
            return _PROPERTIES[self.kind](values.evaluate(self.polynomial)) == self.expected
        except (ArithmeticError, ValueError, TypeError):
            return False

    def describe(self) -> str:
        """Return the guard as a comparison, such as "s0 >= 10"."""
        if self.kind in ("value", "type"):
            text = polynomials.format_polynomial(self.polynomial)
            return f"{text} == {self.expected}" if self.kind == "value" else f"{text} is a real number"
        common_factor = math.gcd(*[coefficient for _, coefficient in self.polynomial])
        reduced = tuple((monomial, coefficient // common_factor) for monomial, coefficient in self.polynomial)
        left = tuple(term for term in reduced if term[1] > 0)
        right = polynomials.subtract(left, reduced)
        symbols = ("!=", "==") if self.kind == "is zero" else ("<", ">=")
        relation = symbols[bool(self.expected)]
        return f"{polynomials.format_polynomial(left)} {relation} {polynomials.format_polynomial(right)}"


class SizeScope:
    """Creates the symbols of a trace, decides comparisons from the symbols' examples, and records the guards.

    Attributes:
        examples: The values of the symbols in the call that is being traced.
        guards: The guards so far, in order, by their polynomial and kind.
        stages: The stage of each symbol: 0 if its value is known before the program starts, and k if it is the k-th
            size that the program computes from data.
    """

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.examples = SymbolValues()
        self.guards: dict[tuple[Polynomial, GuardKind], SizeGuard] = {}
        self.stages: dict[Symbol, int] = {}
        self._abstract: dict[Symbol, Symbol] = {}

    def new_symbol(self, example: int, low: float, high: float = math.inf, stage: int = 0) -> Symbol:
        symbol = Symbol(f"s{len(self.stages)}", low, high, self)
        self.examples[symbol] = example
        self.stages[symbol] = stage
        return symbol

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Run a trace in the block. A `Size` that Python keeps beyond the block acts as its value in this call."""
        numbers.open_scopes.append(self)
        try:
            yield
        finally:
            numbers.open_scopes.remove(self)
            for symbol in self.stages:
                symbol.replacement = polynomials.of_constant(int(self.examples[symbol]))

    def abstract(self, number: T) -> T:
        """Return `number` as the finished program has it: resolved, and in terms of abstract symbols."""
        return numbers.substitute(numbers.resolve(number), self._abstract_size)

    def _abstract_size(self, symbol: Symbol) -> int:
        if symbol.scope is not self:  # The symbol belongs to an enclosing trace.
            return numbers.from_symbol(symbol)
        if symbol not in self._abstract:
            self._abstract[symbol] = Symbol(symbol.name, symbol.low, symbol.high, None, polynomials.of_factor(symbol))
        return numbers.from_symbol(self._abstract[symbol])

    def stage_of(self, polynomial: Polynomial) -> int:
        """Return the first stage at which all symbols of `polynomial` are known."""
        return max([self.stages.get(symbol, 0) for symbol in polynomials.symbols_in(polynomial)], default=0)

    def guards_at(self, stage: int) -> SizeGuards:
        """Return the guards that can be checked at `stage`, and not before."""
        return SizeGuards([guard for guard in self.guards.values() if self.stage_of(guard.polynomial) == stage])

    # The questions that symbolic numbers ask

    def example(self, polynomial: Polynomial) -> float:
        return self.examples.evaluate(polynomial)

    def guard_type(self, polynomial: Polynomial) -> None:
        self._guard(polynomial, "type")

    def is_nonnegative(self, polynomial: Polynomial) -> bool:
        outcome = bool(self._guard(polynomial, "is nonnegative"))
        negated = polynomials.subtract(polynomials.of_constant(-1), polynomial)
        self._tighten_bounds(polynomial if outcome else negated)
        return outcome

    def is_zero(self, polynomial: Polynomial) -> bool:
        low, high = polynomials.bounds(polynomial)
        if not low <= 0 <= high:
            return False
        if self._guard(polynomial, "is zero"):
            self._eliminate(polynomial)
            return True
        if low == 0 or high == 0:  # The polynomial is then positive or negative.
            magnitude = polynomial if low == 0 else polynomials.scale(polynomial, -1)
            self._tighten_bounds(polynomials.subtract(magnitude, polynomials.of_constant(1)))
        return False

    def pin(self, polynomial: Polynomial) -> float:
        value = self.example(polynomial)
        self._guard(polynomial, "value")
        if type(value) is int:
            self._solve_linear(polynomials.subtract(polynomial, polynomials.of_constant(value)))
        return value

    def _guard(self, polynomial: Polynomial, kind: GuardKind) -> object:
        """Guard the property `kind` of `polynomial`, and return that property for the examples."""
        if (polynomial, kind) not in self.guards:
            expected = _PROPERTIES[kind](self.example(polynomial))
            self.guards[polynomial, kind] = SizeGuard(polynomial, kind, expected, user_location("guard"))
        return self.guards[polynomial, kind].expected

    # Learning from guards

    def _tighten_bounds(self, nonnegative: Polynomial) -> None:
        """If a polynomial that is known to be `nonnegative` is linear in one symbol, narrow that symbol's bounds."""
        terms, constant = polynomials.split_constant(nonnegative)
        (monomial, coefficient), *other_terms = terms
        symbol = monomial[0]
        if other_terms or len(monomial) > 1 or not isinstance(symbol, Symbol):
            return
        if coefficient > 0:
            symbol.low = max(symbol.low, -(constant // coefficient))
        else:
            symbol.high = min(symbol.high, constant // -coefficient)
        if symbol.low == symbol.high:
            symbol.replacement = polynomials.of_constant(int(symbol.low))

    def _eliminate(self, zero: Polynomial) -> None:
        """Replace symbols until the polynomial, which is 0 under the guards, is 0 as a polynomial too."""
        stage = self.stage_of(zero)
        while zero := zero and _without_positive_factors(zero):
            if self.stage_of(zero) < stage:  # The earlier stages are compiled with the replacement too.
                self._guard(zero, "is zero")
            if self._solve_linear(zero):
                return
            if not self._split_by_remainder(zero):
                self.pin(polynomials.of_factor(self._latest_symbols(zero)[0]))
            zero = numbers.to_polynomial(numbers.resolve(numbers.from_polynomial(zero)))

    def _latest_symbols(self, polynomial: Polynomial) -> list[Symbol]:
        """Return the polynomial's symbols of the latest stage, newest first.

        Only these may be replaced: a symbol of an earlier stage is needed before the later symbols are known.
        """
        stage = self.stage_of(polynomial)
        symbols = [symbol for symbol in polynomials.symbols_in(polynomial) if self.stages.get(symbol) == stage]
        return sorted(symbols, key=lambda symbol: -symbol.number)

    def _solve_linear(self, zero: Polynomial) -> bool:
        """Try to solve `zero == 0` for a symbol that occurs only in a linear term, and replace that symbol."""
        coefficients = dict(zero)
        for symbol in self._latest_symbols(zero):
            coefficient = coefficients.get((symbol,))
            rest = tuple(term for term in zero if term[0] != (symbol,))
            if coefficient and symbol not in polynomials.symbols_in(rest):
                symbol.replacement = polynomials.divide_exactly(rest, polynomials.of_constant(-coefficient))
                if symbol.replacement is not None:
                    return True
        return False

    def _split_by_remainder(self, zero: Polynomial) -> bool:
        """Try to remove a floor division by `d`, by writing its symbol as `d * quotient + remainder`.

        The remainder is guarded. This is how `n % 4 == 0` turns `n` into `4 * quotient`.
        """
        replaceable = self._latest_symbols(zero)
        for monomial, _ in zero:
            for dividend, divisor in filter(None, map(polynomials.constant_division, monomial)):
                terms, _ = polynomials.split_constant(dividend)
                factors = [factor for inner, _ in terms for factor in inner]
                if symbols := [symbol for symbol in replaceable if symbol in factors]:
                    # A symbol that is a multiple of the divisor makes a whole product divisible.
                    multiples = [symbol for symbol in symbols if self.examples[symbol] % divisor == 0]
                    self._split_symbol((multiples or symbols)[0], divisor)
                    return True
        return False

    def _split_symbol(self, symbol: Symbol, divisor: int) -> None:
        whole = polynomials.of_factor(symbol)
        example, remainder = divmod(int(self.examples[symbol]), divisor)
        low = symbol.low if math.isinf(symbol.low) else -((remainder - symbol.low) // divisor)
        high = symbol.high if math.isinf(symbol.high) else (symbol.high - remainder) // divisor
        quotient = self.new_symbol(example, low, high, self.stages[symbol])
        quotient.definition = polynomials.floor_divide(whole, polynomials.of_constant(divisor))
        self._guard(polynomials.subtract(whole, polynomials.scale(quotient.definition, divisor)), "value")
        multiple = polynomials.scale(polynomials.of_factor(quotient), divisor)
        symbol.replacement = polynomials.add(multiple, polynomials.of_constant(remainder))


def _without_positive_factors(zero: Polynomial) -> Polynomial:
    """Divide out the common factors that cannot be 0, so that `n * m == 6 * n` is solved for `m`."""
    for factor in zero[0][0]:
        divisor = polynomials.of_factor(factor)
        if polynomials.bounds(divisor)[0] > 0:
            zero = polynomials.divide_exactly(zero, divisor) or zero
    return zero


@dataclass(frozen=True, slots=True)
class SizeGuards:
    """Guards that are checked together, in the order in which they were recorded."""

    guards: Sequence[SizeGuard]

    def first_failure(self, values: SymbolValues) -> SizeGuard | None:
        for guard in self.guards:
            if not guard.holds(values):
                return guard
        return None
