"""Lets a constructor see which arguments came by position, as they do in a call written for another library."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
L = TypeVar("L")
Constructor = Callable[Concatenate[L, P], None]
Look = Callable[[object, tuple[object, ...]], None]


def positionals(look: Look) -> Callable[[Constructor[L, P]], Constructor[L, P]]:
    """Decorates `__init__`, so that `look` first gets the new layer and the positional arguments."""

    def decorate(init: Constructor[L, P]) -> Constructor[L, P]:
        @functools.wraps(init)
        def looking(layer: L, /, *args: P.args, **kwargs: P.kwargs) -> None:
            look(layer, args)
            init(layer, *args, **kwargs)

        return looking

    return decorate


def at_most(count: int, remedy: str) -> Look:
    def look(layer: object, args: tuple[object, ...]) -> None:
        if len(args) > count:
            raise TypeError(
                f"{type(layer).__name__}: got {len(args)} positional arguments, but takes {count}; {remedy}"
            )

    return look
