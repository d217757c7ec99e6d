"""Handles the symbolic sizes that closures and results keep after their trace has ended.

A custom derivative rule may refer to `n = x.shape[0]` of the trace that created it. When the rule is traced for a later
call, `n` must stand for the size in that call. Other code that runs after the trace needs plain ints and floats.
"""

from __future__ import annotations

import gc
import operator
import threading
import types
from collections.abc import Callable, Iterable
from typing import NamedTuple, ParamSpec, TypeVar, cast

from wengert.core.sizes import numbers
from wengert.core.sizes.numbers import Symbolic, from_symbol
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import SizeMap

P = ParamSpec("P")
T = TypeVar("T")
K = TypeVar("K")

_NOT_SEARCHED = (int, float, str, type, types.ModuleType, types.FrameType)


class CapturedSizes(NamedTuple):
    """The symbols of a trace, and the size that each stands for. `map_sizes` updates `sizes` along with an op."""

    symbols: tuple[Symbol, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of_running_traces(cls) -> CapturedSizes:
        thread = threading.current_thread()
        symbols = tuple(x for scope in numbers.open_scopes.copy() if scope.thread is thread for x in scope.stages)
        return cls(symbols, tuple(map(from_symbol, symbols)))

    def bind(self, f: Callable[P, T]) -> Callable[P, T]:
        """Return a function that calls `f` while each symbol of an ended trace resolves to its entry in `sizes`."""
        if not self.symbols:
            return f

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            pairs = zip(self.symbols, self.sizes, strict=True)
            outer_sizes = numbers.rebound.sizes
            numbers.rebound.sizes = outer_sizes | {x: size for x, size in pairs if x.scope not in numbers.open_scopes}
            try:
                return f(*args, **kwargs)
            finally:
                numbers.rebound.sizes = outer_sizes

        return call


def replace_reachable(root: T, replace: SizeMap, opaque: tuple[type, ...]) -> T:
    """Apply `replace` to each symbolic number that `root` refers to, and store the result in its place if possible.

    Lists, dicts, closure variables and attributes are changed in place, and tuples and slices are copied. The search
    does not go through globals or classes. Of an instance of `opaque`, only the sizes in its shape go to `replace`.
    """
    pending: list[object] = []
    seen: dict[int, object] = {}  # Holding the objects keeps their ids unique.

    def replaced(x: object) -> object:
        if issubclass(type(x), Symbolic):
            return replace(x)
        if type(x) is slice:
            bounds = x.start, x.stop, x.step
            return x if (new := replaced(bounds)) is bounds else slice(*cast("tuple[object, ...]", new))
        if isinstance(x, tuple):
            items = list(map(replaced, x))
            return x if all(map(operator.is_, items, x)) else tuple.__new__(type(x), items)
        if id(x) not in seen and not issubclass(type(x), _NOT_SEARCHED):
            seen[id(x)] = x
            pending.append(x)
        return x

    def changes(items: Iterable[tuple[K, object]]) -> list[tuple[K, object]]:
        return [(key, new) for key, old in items if (new := replaced(old)) is not old]

    result = replaced(root)
    while pending:
        x = pending.pop()
        if issubclass(type(x), opaque):
            replaced(getattr(x, "shape", None))
        elif type(x) is types.FunctionType:
            replaced((x.__closure__, x.__defaults__, x.__kwdefaults__))
        elif isinstance(x, types.CellType):
            for _, new in changes(enumerate(gc.get_referents(x))):  # A closure variable may have no value yet.
                x.cell_contents = new
        elif isinstance(x, dict):
            dict.update(x, changes(list(dict.items(x))))  # A subclass may give `update` another meaning.
        elif isinstance(x, list):
            for position, new in changes(enumerate(x)):
                list.__setitem__(x, position, new)
        else:
            replaced((getattr(x, "__dict__", None), *gc.get_referents(x)))
    return cast("T", result)
