"""Upper bounds of the sizes that depend on bounded symbols, whose values are known only while a loop runs."""

import math
import operator
from collections.abc import Iterable

from wengert.compiler.kernels import BindSize, Step, walk_steps
from wengert.core.sizes.numbers import Size, derive, from_polynomial, to_polynomial
from wengert.core.sizes.polynomials import Factor, Formula, Polynomial, Symbol, as_constant, of_factor, symbols_in


class Capacities:
    """The capacities of the symbols that `steps` bind."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._by_symbol = {step.symbol: step.capacity for step in walk_steps(steps) if isinstance(step, BindSize)}

    def of(self, size: int) -> int:
        """Return a size without bounded symbols that is at least `size`."""
        return self._of_polynomial(size.polynomial) if type(size) is Size and self._by_symbol else size

    def _is_bounded(self, polynomial: Polynomial) -> bool:
        return not symbols_in(polynomial).isdisjoint(self._by_symbol)

    def _of_polynomial(self, polynomial: Polynomial) -> int:
        """No factor is negative, so a term that is subtracted is at most 0."""
        return sum(
            coefficient * math.prod(map(self._of_factor, monomial))
            for monomial, coefficient in polynomial
            if coefficient > 0 or not self._is_bounded(((monomial, coefficient),))
        )

    def _of_factor(self, factor: Factor) -> int:
        if not self._is_bounded(of_factor(factor)):
            return from_polynomial(of_factor(factor))
        if isinstance(factor, Symbol):
            return self._of_polynomial(to_polynomial(self._by_symbol[factor]))
        assert isinstance(factor, Formula)
        operands = [arg for arg in factor.args if isinstance(arg, tuple)]
        if factor.function is operator.floordiv:
            return self._of_polynomial(operands[0]) // (as_constant(operands[1]) or 1)
        assert factor.function in (min, max), "the size of a buffer cannot be any other function of a bounded size"
        return derive(min if factor.function is min else max, *map(self._of_polynomial, operands))
