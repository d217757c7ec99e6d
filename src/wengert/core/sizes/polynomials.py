"""Integer polynomials over symbols, in a canonical form, so that equal polynomials are equal tuples.

A factor of a term is a symbol, or a `Formula`: a function of other polynomials, such as a floor division.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeAlias

Bounds: TypeAlias = tuple[float, float]  # The least and the greatest value, which may be infinite.
Function: TypeAlias = Callable[..., float]

_factor_numbers = itertools.count()


class GuardRecorder(Protocol):
    """The part of `scope.SizeScope` that a symbol of a running trace needs."""

    thread: threading.Thread
    stages: dict[Symbol, int]

    def is_zero(self, polynomial: Polynomial) -> bool: ...
    def is_nonnegative(self, polynomial: Polynomial) -> bool: ...
    def pin(self, polynomial: Polynomial) -> float: ...
    def guard_type(self, polynomial: Polynomial) -> None: ...
    def example(self, polynomial: Polynomial) -> float: ...


class Factor:
    """A symbol or a formula. Factors compare by identity, and are ordered by `number`, the order of their creation."""

    __slots__ = ("__weakref__", "number")

    def __init__(self) -> None:
        self.number = next(_factor_numbers)


Monomial: TypeAlias = tuple[Factor, ...]  # In ascending order. A power repeats its factor.
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]  # Monomials and nonzero coefficients, highest degree first.


class Symbol(Factor):
    """An integer that is known only when a program runs, such as the length of an argument's axis.

    Attributes:
        name: The name in listings.
        low: A lower bound, or minus infinity.
        high: An upper bound, or infinity.
        scope: The scope that records the guards on this symbol, or None if the symbol is abstract.
        definition: How to compute the symbol from other symbols, unless its value is read from a call.
        replacement: The polynomial that a guard has shown the symbol to equal. `resolve` substitutes it from then on.
        is_bounded: Whether the body of a loop or a branch computes the symbol, anew each time that it runs.
    """

    __slots__ = ("definition", "high", "is_bounded", "low", "name", "replacement", "scope")

    def __init__(
        self,
        name: str,
        low: float = 0,
        high: float = math.inf,
        scope: GuardRecorder | None = None,
        definition: Polynomial | None = None,
        is_bounded: bool = False,
    ) -> None:
        super().__init__()
        self.name = name
        self.low = low
        self.high = high
        self.scope = scope
        self.definition = definition
        self.is_bounded = is_bounded
        self.replacement: Polynomial | None = None

    def __repr__(self) -> str:
        return self.name


class Formula(Factor):
    """`function(*args)`, which is opaque to the algebra. `formula` returns one object for equal formulas.

    A formula whose value is a float is never part of a sum or a product. Arithmetic on it builds another formula.
    """

    __slots__ = ("args", "final_bounds", "function", "low", "symbols")

    def __init__(self, function: Function, args: tuple[Polynomial | float, ...], low: float) -> None:
        super().__init__()
        self.function = function
        self.args = args
        self.low = low
        self.symbols = set[Symbol]().union(*[symbols_in(arg) for arg in args if isinstance(arg, tuple)])
        self.final_bounds: Bounds | None = None  # Cached if the symbols are abstract, as their bounds never change.


_formulas: weakref.WeakValueDictionary[Hashable, Formula] = weakref.WeakValueDictionary()


def formula(function: Function, args: tuple[Polynomial | float, ...], low: float = -math.inf) -> Polynomial:
    """Return the polynomial for `function(*args)`, whose value is at least `low`."""
    # A key that held the factors would keep their scope alive, and through it the formula. `repr` tells -0.0 from 0.0.
    key = function, *[_by_numbers(arg) if isinstance(arg, tuple) else repr(arg) for arg in args]
    return of_factor(_formulas.get(key) or _formulas.setdefault(key, Formula(function, args, low)))


def _by_numbers(polynomial: Polynomial) -> Hashable:
    return tuple([(coefficient, *[factor.number for factor in monomial]) for monomial, coefficient in polynomial])


def of_factor(factor: Factor) -> Polynomial:
    return (((factor,), 1),)


def of_constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def as_constant(polynomial: Polynomial) -> int | None:
    """Return the value of a polynomial that has no factors, and otherwise None."""
    if not polynomial:
        return 0
    monomial, coefficient = polynomial[0]
    return None if monomial else coefficient


def as_factor(polynomial: Polynomial) -> Factor | None:
    """Return the factor that a polynomial consists of, or None if the polynomial is anything else."""
    if len(polynomial) != 1:
        return None
    ((monomial, coefficient),) = polynomial
    return monomial[0] if coefficient == 1 and len(monomial) == 1 else None


def split_constant(polynomial: Polynomial) -> tuple[Polynomial, int]:
    """Return the terms that have factors, and the constant term."""
    if polynomial and not polynomial[-1][0]:
        return polynomial[:-1], polynomial[-1][1]
    return polynomial, 0


def symbols_in(polynomial: Polynomial) -> set[Symbol]:
    """Return the symbols of a polynomial, including those in the arguments of its formulas."""
    found: set[Symbol] = set()
    for monomial, _ in polynomial:
        for factor in monomial:
            if isinstance(factor, Symbol):
                found.add(factor)
            elif isinstance(factor, Formula):
                found |= factor.symbols
    return found


# Arithmetic

_number_of = operator.attrgetter("number")


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    """The graded lexicographic order, which long division needs."""
    return -len(term[0]), [factor.number for factor in term[0]]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    coefficients: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    nonzero = [term for term in coefficients.items() if term[1]]
    return tuple(sorted(nonzero, key=_term_order) if len(nonzero) > 1 else nonzero)


def add(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect(a + b)


def scale(a: Polynomial, number: int) -> Polynomial:
    return tuple([(monomial, coefficient * number) for monomial, coefficient in a]) if number else ()


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return () if a == b else add(a, scale(b, -1))


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    if (number := as_constant(b)) is not None:
        return scale(a, number)
    return _collect((tuple(sorted(x + y, key=_number_of)), c * d) for x, c in a for y, d in b)


def divide_exactly(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """Return the polynomial that gives `dividend` when multiplied by the nonzero `divisor`, if there is one."""
    leading_monomial, leading_coefficient = divisor[0]
    quotient: Polynomial = ()
    while dividend:
        monomial, coefficient = dividend[0]
        other_factors = list(monomial)
        for factor in leading_monomial:
            if factor not in other_factors:
                return None
            other_factors.remove(factor)
        if coefficient % leading_coefficient:
            return None
        term = ((tuple(other_factors), coefficient // leading_coefficient),)
        quotient = add(quotient, term)
        dividend = subtract(dividend, multiply(term, divisor))
    return quotient


def floor_divide(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    """Return `dividend // divisor`, with as much as possible moved out of the division. The divisor is not 0."""
    number = as_constant(divisor)
    if number is None:
        for factor in map(of_factor, divisor[0][0]):  # A common factor cancels.
            reduced_dividend, reduced_divisor = divide_exactly(dividend, factor), divide_exactly(divisor, factor)
            if reduced_dividend is not None and reduced_divisor is not None:
                return floor_divide(reduced_dividend, reduced_divisor)
        quotient = divide_exactly(dividend, divisor)
        return formula(operator.floordiv, (dividend, divisor)) if quotient is None else quotient
    if number < 0:
        return floor_divide(scale(dividend, -1), of_constant(-number))
    whole_part = _collect((monomial, coefficient // number) for monomial, coefficient in dividend)
    terms, constant = split_constant(_collect((monomial, coefficient % number) for monomial, coefficient in dividend))
    if not terms:
        return whole_part
    common = math.gcd(number, *[coefficient for _, coefficient in terms])
    terms = tuple((monomial, coefficient // common) for monomial, coefficient in terms)
    constant, number = constant // common, number // common
    if (inner := constant_division(as_factor(terms))) is not None:  # (a // b + c) // d is (a + b * c) // (b * d).
        inner_dividend, inner_divisor = inner
        merged = add(inner_dividend, of_constant(constant * inner_divisor))
        return add(whole_part, floor_divide(merged, of_constant(inner_divisor * number)))
    rest = formula(operator.floordiv, (add(terms, of_constant(constant)), of_constant(number)))
    low, high = bounds(rest)
    return add(whole_part, of_constant(int(low)) if low == high else rest)


def constant_division(factor: Factor | None) -> tuple[Polynomial, int] | None:
    """Return the dividend and the divisor if `factor` is a floor division of integers by a constant."""
    if not isinstance(factor, Formula) or factor.function is not operator.floordiv:
        return None
    dividend, divisor = factor.args
    number = as_constant(divisor) if isinstance(divisor, tuple) else None
    return (dividend, number) if isinstance(dividend, tuple) and number is not None else None


# Bounds


def _factor_bounds(factor: Factor) -> Bounds:
    if isinstance(factor, Symbol):
        return factor.low, factor.high
    assert isinstance(factor, Formula)
    if factor.final_bounds is None and all(symbol.scope is None for symbol in factor.symbols):
        factor.final_bounds = _formula_bounds(factor)
    return factor.final_bounds or _formula_bounds(factor)


def _formula_bounds(factor: Formula) -> Bounds:
    if (division := constant_division(factor)) is not None:
        dividend, divisor = division
        low, high = (x if math.isinf(x) else x // divisor for x in bounds(dividend))
        return low, high
    if factor.function is operator.floordiv and all(isinstance(x, tuple) and bounds(x)[0] >= 0 for x in factor.args):
        return 0, math.inf
    return factor.low, math.inf


def _interval(polynomial: Polynomial, factor_bounds: Callable[[Factor], Bounds]) -> Bounds:
    """Return bounds by interval arithmetic, which treats the terms as independent of each other."""
    total_low: float = 0
    total_high: float = 0
    for monomial, coefficient in polynomial:
        term: Bounds = coefficient, coefficient
        for factor in monomial:
            products = [x * y if x and y else 0 for x in term for y in factor_bounds(factor)]  # 0 times infinity is 0.
            term = min(products), max(products)
        total_low += term[0]
        total_high += term[1]
    return total_low, total_high


def bounds(polynomial: Polynomial) -> Bounds:
    """Return a lower and an upper bound of the polynomial. They need not be tight."""
    low, high = _interval(polynomial, _factor_bounds)
    if len(polynomial) < 2 or not (math.isinf(low) and math.isinf(high)):
        return low, high
    return _bounds_without_a_division(polynomial) or _bounds_from_lower_ends(polynomial) or (low, high)


def _bounds_without_a_division(polynomial: Polynomial) -> Bounds | None:
    """Bound a polynomial with a term `c * (a // d)`, by writing that term as `c * (a - remainder) / d`."""
    for monomial, coefficient in polynomial:
        if len(monomial) == 1 and (division := constant_division(monomial[0])) is not None:
            dividend, divisor = division
            other_terms = subtract(polynomial, ((monomial, coefficient),))
            low, high = bounds(add(scale(other_terms, divisor), scale(dividend, coefficient)))
            slack = -coefficient * (divisor - 1)  # What the greatest remainder adds.
            low, high = low + min(slack, 0), high + max(slack, 0)
            return low if math.isinf(low) else -(-low // divisor), high if math.isinf(high) else high // divisor
    return None


def _bounds_from_lower_ends(polynomial: Polynomial) -> Bounds | None:
    """Bound a polynomial by writing each factor as its lower bound plus t: for n = 1 + t, `n * m - m` is `t * m`."""
    if len(polynomial[0][0]) < 2:
        return None
    shifted: Polynomial = ()
    for monomial, coefficient in polynomial:
        term = of_constant(coefficient)
        for factor in monomial:
            start = _factor_bounds(factor)[0]
            if math.isinf(start):
                return None
            term = multiply(term, add(of_factor(factor), of_constant(int(start))))
        shifted = add(shifted, term)
    return _interval(shifted, lambda _: (0, math.inf))


# Evaluating and printing


class SymbolValues(dict[Factor, float]):
    """The values of symbols in one call. Formulas, and symbols that have a definition, are computed on first use."""

    def __missing__(self, factor: Factor) -> float:
        if isinstance(factor, Formula):
            value = factor.function(*[self.evaluate(x) if isinstance(x, tuple) else x for x in factor.args])
        elif isinstance(factor, Symbol) and factor.definition is not None:
            value = self.evaluate(factor.definition)
        else:
            raise KeyError(factor)
        self[factor] = value
        return value

    def evaluate(self, polynomial: Polynomial) -> float:
        total: float | None = None  # Starting from 0 would turn a formula's -0.0 into 0.0.
        for monomial, coefficient in polynomial:
            term: float = coefficient
            for factor in monomial:
                term *= self[factor]
            total = term if total is None else total + term
        return 0 if total is None else total


def format_polynomial(polynomial: Polynomial) -> str:
    """Return the polynomial as a Python expression, such as "2*s0 + (s1//4) - 1"."""
    terms = []
    for monomial, coefficient in polynomial:
        factors = list(map(_format_factor, monomial))
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        terms.append(f"{'-' if coefficient < 0 else '+'} {'*'.join(factors)}")
    text = " ".join(terms) or "+ 0"
    return text[2:] if text[0] == "+" else f"-{text[2:]}"


def _format_factor(factor: Factor) -> str:
    if not isinstance(factor, Formula):
        return repr(factor)
    args = [format_polynomial(x) if isinstance(x, tuple) else repr(x) for x in factor.args]
    if factor.function is operator.floordiv:
        return "(" + "//".join(x if x.isalnum() else f"({x})" for x in args) + ")"
    # The compiler's own formulas, such as the number of chunks of a reduction, have many long arguments.
    return f"{factor.function.__name__.lstrip('_')}({', '.join(args) if len(args) <= 2 else '...'})"
