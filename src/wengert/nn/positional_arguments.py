"""Catches calls of a layer's constructor that were written for another library.

PyTorch's `Conv2d(3, 16, 5)` starts with the number of input channels, which our layers learn from their input.
Python's own error for the extra argument would not say that. These decorators let a layer see its positional arguments
before they are bound, and leave the constructor's signature as it is.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Concatenate, ParamSpec, TypeVar

from wengert.utils.habit_hooks import add_call_advice

P = ParamSpec("P")
LayerT = TypeVar("LayerT")
Constructor = Callable[Concatenate[LayerT, P], None]
PositionalArgsHook = Callable[[object, tuple[object, ...], Mapping[str, object]], None]


def on_positional_args(hook: PositionalArgsHook) -> Callable[[Constructor[LayerT, P]], Constructor[LayerT, P]]:
    """Decorate `__init__`, so that `hook` is first called with the new layer and the arguments."""

    def decorate(init: Constructor[LayerT, P]) -> Constructor[LayerT, P]:
        @functools.wraps(init)
        def init_with_hook(layer: LayerT, /, *args: P.args, **kwargs: P.kwargs) -> None:
            hook(layer, args, kwargs)
            try:
                init(layer, *args, **kwargs)
            except TypeError as error:
                add_call_advice(error, init, (layer, *args), kwargs)
                raise

        return init_with_hook

    return decorate


def allow_at_most(count: int, last: str, remedy: str) -> PositionalArgsHook:
    """Return a hook that raises a TypeError with `remedy` if there are more than `count` positional arguments.

    `last` names the last positional parameter. If the call also passes `last` by keyword, that is one argument more.
    In `remedy`, "{call}" stands for the user's call without its first argument, which in PyTorch is the input size.
    """

    def check(layer: object, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        if len(args) == count and last in kwargs:  # as in `Conv2d(3, 16, kernel_size=5)`
            args = (*args, kwargs[last])
        if len(args) > count:
            name = type(layer).__name__
            call = f"{name}({', '.join(map(repr, args[1 : count + 1]))})"
            raise TypeError(f"{name}: got {len(args)} arguments where it takes {count}; {remedy.format(call=call)}")

    return check
