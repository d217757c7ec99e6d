"""Transforms a program with symbolic sizes, for instance into its derivative.

The rules of a transform may ask questions about the sizes that the first trace did not ask. So each transformed
program is a *variant* with guards of its own, and sizes that fail those guards get another variant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from wengert.core.ir.program import Program
from wengert.core.sizes.numbers import from_symbol
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.core.sizes.scope import SizeGuards, SizeScope
from wengert.core.sizes.substitution import map_sizes, substitute_sizes

T = TypeVar("T")


class Variant(NamedTuple, Generic[T]):
    """The `result` of a transform, which is valid if `guards` hold. `symbols` stand for those of the original."""

    result: T
    symbols: Sequence[Symbol]
    guards: SizeGuards

    def values_for(self, sizes: Sequence[int]) -> SymbolValues | None:
        """Return the values of the result's symbols, given those of the original's, or None if a guard fails."""
        values = SymbolValues(zip(self.symbols, sizes, strict=True))
        return values if self.guards.first_failure(values) is None else None


def trace_variant(
    transform: Callable[[Program], T], program: Program, symbols: Sequence[Symbol], sizes: Sequence[int]
) -> Variant[T]:
    """Apply `transform` to `program`, with `sizes` as the examples of the program's `symbols`."""
    if not symbols:
        return Variant(transform(program), (), SizeGuards(()))
    scope = SizeScope()
    new_symbols = [scope.new_symbol(size, symbol.low, symbol.high) for symbol, size in zip(symbols, sizes, strict=True)]
    with scope.opened():
        result = transform(substitute_sizes(program, dict(zip(symbols, map(from_symbol, new_symbols), strict=True))))
        return Variant(map_sizes(result, scope.abstract), new_symbols, scope.guards_at(0))
