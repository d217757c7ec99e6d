"""Finds and replaces the symbolic numbers inside shapes, ops, programs and other immutable objects."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Protocol, TypeVar, cast

from wengert.core.sizes.numbers import Symbolic, from_symbol, substitute
from wengert.core.sizes.polynomials import Symbol, SymbolValues, as_factor
from wengert.core.sizes.ranges import SymbolicRange, positions

T = TypeVar("T")


class SizeMap(Protocol):
    """Returns the number that replaces a symbolic number."""

    def __call__(self, number: T, /) -> T: ...


def map_sizes(x: T, replace: SizeMap) -> T:
    """Return `x` with `replace` applied to each symbolic number in it. Parts without one are shared, not copied.

    This looks into tuples, lists and dataclasses. Any other class that holds sizes defines a method `map_sizes`.
    """
    return cast("T", _map_sizes(x, replace))


def _map_sizes(x: object, replace: SizeMap) -> object:
    cls = type(x)
    if cls is int or cls is range:
        return x
    if isinstance(x, Symbolic):
        return replace(x)
    if isinstance(x, SymbolicRange):
        return positions(replace(x.start), replace(x.length), x.step)
    if (method := getattr(cls, "map_sizes", None)) is not None:
        return method(x, replace)
    if isinstance(x, tuple | list):
        items = [_map_sizes(item, replace) for item in x]
        rebuild: Callable[[list[object]], object] = getattr(cls, "_make", cls)
        return x if all(new is old for new, old in zip(items, x, strict=True)) else rebuild(items)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        old_fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        changes = {name: new for name, old in old_fields.items() if (new := _map_sizes(old, replace)) is not old}
        return dataclasses.replace(x, **changes) if changes else x
    return x


def except_symbols(symbols: Collection[Symbol], replace: SizeMap) -> SizeMap:
    """Return a map that acts as `replace` does, except that it leaves `symbols` as they are."""

    def replace_others(number: T) -> T:
        if not isinstance(number, Symbolic) or number.symbols.isdisjoint(symbols):
            return replace(number)
        old = {symbol: from_symbol(symbol) for symbol in number.symbols}
        new = {symbol: size if symbol in symbols else replace(size) for symbol, size in old.items()}
        return number if all(new[symbol] is old[symbol] for symbol in old) else substitute(number, new.__getitem__)

    return replace_others


def symbols_of(x: object) -> list[Symbol]:
    """Return the symbols that occur in `x`, oldest first."""
    found: set[Symbol] = set()

    def note(number: T) -> T:
        if isinstance(number, Symbolic):
            found.update(number.symbols)
        return number

    map_sizes(x, note)
    return sorted(found, key=lambda symbol: symbol.number)


def substitute_sizes(x: T, sizes: Mapping[Symbol, int]) -> T:
    """Return `x` with each symbol in `sizes` replaced by its entry, which may be symbolic too."""

    def value_of(symbol: Symbol) -> int:
        return sizes[symbol] if symbol in sizes else from_symbol(symbol)

    return map_sizes(x, lambda number: substitute(number, value_of))


def evaluate_sizes(x: T, values: SymbolValues) -> T:
    """Return `x` with each symbolic number replaced by its value."""

    def evaluate(number: T) -> T:
        return cast("T", values.evaluate(number.polynomial)) if isinstance(number, Symbolic) else number

    return map_sizes(x, cast("SizeMap", evaluate))


def size_evaluator(x: T) -> Callable[[SymbolValues], T]:
    """Return a function like `partial(evaluate_sizes, x)` for nested tuples, which skips the parts without sizes."""
    return cast("Callable[[SymbolValues], T]", _size_evaluator(x) or (lambda _: x))


def _size_evaluator(x: object) -> Callable[[SymbolValues], object] | None:
    if isinstance(x, Symbolic):
        polynomial = x.polynomial
        factor = as_factor(polynomial)
        return (lambda values: values.evaluate(polynomial)) if factor is None else operator.itemgetter(factor)
    if not isinstance(x, tuple):
        return None
    evaluators = [(n, evaluator) for n, evaluator in enumerate(map(_size_evaluator, x)) if evaluator is not None]

    def evaluate(values: SymbolValues) -> object:
        items = list(x)
        for position, evaluator in evaluators:
            items[position] = evaluator(values)
        return tuple.__new__(type(x), items)

    return evaluate if evaluators else None
