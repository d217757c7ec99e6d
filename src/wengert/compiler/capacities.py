"""Upper bounds of the sizes that depend on bounded symbols, whose values are known only while a loop runs."""

import math
import operator
from collections.abc import Iterable

from wengert.compiler.kernels import BindSize, Step, walk_steps
from wengert.core.sizes.numbers import Size, derive, from_polynomial, to_polynomial
from wengert.core.sizes.polynomials import (
    Factor,
    Formula,
    Monomial,
    Polynomial,
    Symbol,
    as_constant,
    bounds,
    of_factor,
    symbols_in,
)


class Capacities:
    """Bounds sizes from above, given the *capacity* (the greatest value) of each symbol that `steps` bind."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._by_symbol = {step.symbol: step.capacity for step in walk_steps(steps) if isinstance(step, BindSize)}

    def of(self, size: int) -> int:
        """Return a size without bounded symbols that is at least `size`."""
        return self._of_polynomial(size.polynomial) if type(size) is Size and self._by_symbol else size

    def _is_bounded(self, polynomial: Polynomial) -> bool:
        return not symbols_in(polynomial).isdisjoint(self._by_symbol)

    def _of_polynomial(self, polynomial: Polynomial) -> int:
        return sum(self._of_term(monomial, coefficient) for monomial, coefficient in polynomial)

    def _of_term(self, monomial: Monomial, coefficient: int) -> int:
        term = ((monomial, coefficient),)
        if not self._is_bounded(term):
            return from_polynomial(term)
        if all(map(_is_nonnegative, monomial)) or (len(monomial) == 1 and coefficient > 0):
            return coefficient * math.prod(map(self._of_factor, monomial)) if coefficient > 0 else 0
        return self._magnitude(term)

    def _magnitude(self, polynomial: Polynomial) -> int:
        """Return an upper bound of the polynomial's absolute value."""
        return sum(abs(c) * math.prod(map(self._magnitude_of_factor, monomial)) for monomial, c in polynomial)

    def _magnitude_of_factor(self, factor: Factor) -> int:
        size = self._of_factor(factor)
        if _is_nonnegative(factor):
            return size
        if not self._is_bounded(of_factor(factor)):
            return derive(max, size, -size, low=0)
        return derive(
            max, 0, *map(self._magnitude, _operands(factor)), low=0
        )  # For a quotient, a minimum or a maximum.

    def _of_factor(self, factor: Factor) -> int:
        if not self._is_bounded(of_factor(factor)):
            return from_polynomial(of_factor(factor))
        if isinstance(factor, Symbol):
            return self._of_polynomial(to_polynomial(self._by_symbol[factor]))
        assert isinstance(factor, Formula)
        operands = _operands(factor)
        if factor.function is operator.floordiv:
            return self._of_polynomial(operands[0]) // (as_constant(operands[1]) or 1)
        assert factor.function in (min, max), "the size of a buffer cannot be any other function of a bounded size"
        return derive(min if factor.function is min else max, *map(self._of_polynomial, operands))


def _operands(factor: Factor) -> list[Polynomial]:
    return [arg for arg in factor.args if isinstance(arg, tuple)] if isinstance(factor, Formula) else []


def _is_nonnegative(factor: Factor) -> bool:
    if bounds(of_factor(factor))[0] >= 0:
        return True
    if not isinstance(factor, Formula) or factor.function not in (min, max):
        return False
    return (all if factor.function is min else any)(bounds(operand)[0] >= 0 for operand in _operands(factor))
