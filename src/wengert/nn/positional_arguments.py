"""Catches calls of a layer's constructor that were written for another library.

PyTorch's `Conv2d(3, 16, 5)` starts with the number of input channels, which our layers learn from their input.
Python's own error for the extra argument would not say that. These decorators let a layer see its positional arguments
before they are bound, and leave the constructor's signature as it is.
"""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
LayerT = TypeVar("LayerT")
Constructor = Callable[Concatenate[LayerT, P], None]
PositionalArgsHook = Callable[[object, tuple[object, ...]], None]


def on_positional_args(hook: PositionalArgsHook) -> Callable[[Constructor[LayerT, P]], Constructor[LayerT, P]]:
    """Decorate `__init__`, so that `hook` is first called with the new layer and the positional arguments."""

    def decorate(init: Constructor[LayerT, P]) -> Constructor[LayerT, P]:
        @functools.wraps(init)
        def init_with_hook(layer: LayerT, /, *args: P.args, **kwargs: P.kwargs) -> None:
            hook(layer, args)
            init(layer, *args, **kwargs)

        return init_with_hook

    return decorate


def allow_at_most(count: int, remedy: str) -> PositionalArgsHook:
    """Return a hook that raises a TypeError with `remedy` if there are more than `count` positional arguments."""

    def check(layer: object, args: tuple[object, ...]) -> None:
        if len(args) > count:
            raise TypeError(
                f"{type(layer).__name__}: got {len(args)} positional arguments, but takes {count}; {remedy}"
            )

    return check
