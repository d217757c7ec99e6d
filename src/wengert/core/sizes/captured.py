"""Keeps the sizes right that a Python function has closed over, when that function runs after its trace has ended.

A callback or a custom derivative rule may refer to `n = x.shape[0]` of the trace that created it. When it runs for a
later call, `n` must stand for the size in that call.
"""

from __future__ import annotations

import gc
import threading
import types
from collections.abc import Callable, Iterable
from typing import NamedTuple, ParamSpec, TypeVar

from wengert.core.sizes import numbers
from wengert.core.sizes.numbers import Symbolic, from_symbol, pin
from wengert.core.sizes.polynomials import Symbol

P = ParamSpec("P")
T = TypeVar("T")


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
        """Return a function that calls `f` while each symbol of an ended trace stands for its size."""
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


def pin_reachable(roots: Iterable[object], opaque: tuple[type, ...]) -> None:
    """Pin the symbolic numbers that `roots` refer to, other than through globals, classes or instances of `opaque`."""
    skipped = (type, types.ModuleType, types.FrameType, *opaque)
    pending, seen = list(roots), set[int]()
    while pending:
        x = pending.pop()
        if id(x) in seen or issubclass(type(x), skipped):
            continue
        seen.add(id(x))
        if issubclass(type(x), Symbolic):
            pin(x)
        elif type(x) is types.FunctionType:
            pending += [x.__closure__, x.__defaults__, x.__kwdefaults__]
        else:
            pending += gc.get_referents(x)
