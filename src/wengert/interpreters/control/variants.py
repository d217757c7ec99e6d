"""Transforms a program with symbolic sizes, for instance into its derivative.

The rules of a transform may branch on sizes, as in `if n == 1`, where the original trace did not. So each transformed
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
    """The `result` of a transform, which is valid if `guards` hold. `symbols` replace the original symbols."""

    result: T
    symbols: Sequence[Symbol]
    guards: SizeGuards

    def values_for(self, sizes: Sequence[int]) -> SymbolValues | None:
        """Map `symbols` to `sizes`, the values of the original program's symbols. Return None if a guard fails."""
        values = SymbolValues(zip(self.symbols, sizes, strict=True))
        return values if self.guards.first_failure(values) is None else None


def trace_variant(
    transform: Callable[[Program], T], program: Program, symbols: Sequence[Symbol], sizes: Sequence[int]
) -> Variant[T]:
    """Apply `transform` to `program`, whose `symbols` have the values `sizes` while it is traced."""
    if not symbols:
        return Variant(transform(program), (), SizeGuards(()))
    scope = SizeScope()
    new_symbols = [scope.new_symbol(size, symbol.low, symbol.high) for symbol, size in zip(symbols, sizes, strict=True)]
    with scope.opened():
        result = transform(substitute_sizes(program, dict(zip(symbols, map(from_symbol, new_symbols), strict=True))))
        return Variant(map_sizes(result, scope.abstract), new_symbols, scope.guards_at(0))
