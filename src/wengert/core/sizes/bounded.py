"""The sizes that the body of a loop or a branch computes, such as the length of `x[:i]`.

Such a *bounded size* differs from step to step, so it has no example and allows no guard. It only has a *capacity*, a
size that it never exceeds. While the body is traced, a comparison of such a size is decided by its bounds if possible.
If an op demands that two sizes be equal, they are assumed equal and checked at run time. Anything else that needs the
size's value raises a `TypeError`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NoReturn

from wengert.core.sizes import numbers, polynomials
from wengert.core.sizes.numbers import (
    Symbolic,
    bounds,
    from_symbol,
    is_bounded,
    provably_at_most,
    provably_equal,
    resolve,
)
from wengert.core.sizes.polynomials import Polynomial, Symbol
from wengert.core.sizes.substitution import substitute_sizes, symbols_of


class BoundedScope:
    """The bounded sizes of one body, and what is known about the body's integers.

    Args:
        outer: The scope of the enclosing body, if there is one.
        is_innermost: Tells whether the ops that are being applied go into this body, and not into one inside it.
        refuse: Raises the error that says that Python needs the value of a size.

    Attributes:
        stages: The symbols of this body's sizes, in order. As in `SizeScope`, each maps to its stage, here always 0.
        abstract: For each of those symbols, the symbol that the finished program has in its place.
        demanded_by: For each symbol that an equality has replaced, the name of the op that demanded the equality.
        single_positions: The lengths of slices such as `x[i : i + 1]`, which are 1 unless they are clamped.
        ranges: The least and the greatest value of each size and each loop counter, in terms of earlier symbols.
    """

    def __init__(
        self, outer: BoundedScope | None, is_innermost: Callable[[], bool], refuse: Callable[[], NoReturn]
    ) -> None:
        self.thread = threading.current_thread()
        self.stages: dict[Symbol, int] = {}
        self.abstract: dict[Symbol, Symbol] = {}
        self.demanded_by: dict[Symbol, str] = {}
        self.single_positions: list[int] = []
        self.ranges: dict[Symbol, tuple[int, int]] = {} if outer is None else outer.ranges
        self._is_innermost = is_innermost
        self._refuse = refuse

    def new_symbol(self, capacity: int) -> Symbol:
        if not self.stages:  # Register only at the first symbol, since an open scope turns off fast paths.
            numbers.open_scopes.append(self)
        name, high = f"n{sum(x.is_bounded for x in self.ranges)}", bounds(capacity)[1]
        symbol = Symbol(name, 0, high, self, is_bounded=True)
        self.stages[symbol] = 0
        self.abstract[symbol] = Symbol(name, 0, high, is_bounded=True)
        self.ranges[symbol] = 0, capacity
        return symbol

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the scope for a `with` block that traces the body."""
        try:
            yield
        finally:
            self.make_abstract()
            if self.stages:
                numbers.open_scopes.remove(self)

    def make_abstract(self) -> None:
        """From now on, let each size resolve to the size that the finished program has."""
        for symbol, abstract in self.abstract.items():
            if symbol.replacement is None:
                symbol.replacement = polynomials.of_factor(abstract)

    def least(self, size: int) -> int:
        """Return a lower bound of `size`, in which symbols are replaced by an end of their range where possible."""
        size = resolve(size)
        while ranged := [symbol for symbol in symbols_of(size) if symbol in self.ranges]:
            symbol = ranged[-1]
            slope = substitute_sizes(size, {symbol: from_symbol(symbol) + 1}) - size
            rises = provably_at_most(0, slope)
            if not rises and not provably_at_most(slope, 0):
                break
            size = resolve(substitute_sizes(size, {symbol: self.ranges[symbol][0 if rises else 1]}))
        return size

    def proves_order(self, *sizes: int) -> bool:
        """Return whether each of `sizes` is known to be at most the next."""
        return all(provably_at_most(0, self.least(b - a)) for a, b in pairwise(sizes))

    def unify(self, difference: int, caller: str) -> None:
        """Replace the newest symbol of `difference` so that it becomes 0. The body will check that at run time."""
        symbol = [x for x in symbols_of(difference) if x.is_bounded][-1]
        rest = substitute_sizes(difference, {symbol: 0})
        coefficient = substitute_sizes(difference, {symbol: from_symbol(symbol) + 1}) - difference
        # An inner body may never run, so an equality that it demands need not hold for the sizes of this body.
        if not self._is_innermost() or isinstance(coefficient, Symbolic) or abs(coefficient) != 1:
            self._refuse()
        value = -rest * coefficient
        if not is_bounded(value) and not 0 <= value <= self.ranges[symbol][1]:
            self._refuse()
        symbol.replacement = numbers.to_polynomial(value)
        self.demanded_by[symbol] = caller

    def is_zero(self, polynomial: Polynomial) -> bool:
        low, high = polynomials.bounds(polynomial)
        return self._refuse() if low <= 0 <= high else False

    def is_nonnegative(self, polynomial: Polynomial) -> bool:
        return self.proves_order(0, numbers.from_polynomial(polynomial)) or self._refuse()

    def pin(self, polynomial: Polynomial) -> NoReturn:
        self._refuse()

    example = guard_type = pin


def _open_scope_of(size: int) -> BoundedScope | None:
    scope = size.scope if isinstance(size, Symbolic) else None
    return scope if isinstance(scope, BoundedScope) else None


def demand_equal(a: int, b: int, caller: str) -> bool:
    """Return `a == b`, where the op named `caller` will raise if the result is False.

    Since unequal sizes are an error anyway, bounded sizes are assumed equal, and the body checks that at run time.
    """
    if type(a) is int and type(b) is int:
        return a == b
    difference = resolve(a - b)
    if (scope := _open_scope_of(difference)) is not None:
        low, high = bounds(difference)
        if low <= 0 <= high:
            scope.unify(difference, caller)
    return a == b


def broadcasts_as_one(size: int, target: int) -> bool:
    """Return whether a bounded `size` should be taken to be 1 when it is broadcast with `target`.

    A broadcast needs `size == target` or `size == 1`, and the same case must hold in every step. The second case is
    chosen if `size` is always less than `target`, or is the length of a slice such as `x[i : i + 1]`.
    """
    if (scope := _open_scope_of(resolve(size))) is None:
        return False
    is_single = any(provably_equal(size, x) for x in scope.single_positions)
    return bounds(size)[1] < bounds(target)[0] or (is_single and bounds(target)[1] > 1)
