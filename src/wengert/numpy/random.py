"""NumPy's random numbers, returned as tensors. A seed gives the same numbers as in NumPy.

NumPy itself makes the draws, from state that a compiled program cannot reach. So if a function draws, `jit` traces it
again on every call, and all the examples of a `vmap` share one draw. The keys of `wg.random` have neither limit.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from wengert.core.sizes.numbers import pin
from wengert.numpy.arguments import as_array
from wengert.tensors.tensor import Tensor
from wengert.utils.packages import is_library, module_of

if TYPE_CHECKING:
    from numpy.random import *  # noqa: F403


def _returning_tensors(draw: Callable[..., object], is_method: bool = False) -> Callable[..., object]:
    @functools.wraps(draw)
    def wrapper(*args: object, **kwargs: object) -> object:
        result = draw(*map(pin, args), **{name: pin(x) for name, x in kwargs.items()})  # NumPy needs real ints.
        # SciPy, and NumPy's own methods, draw from a generator that they are given, and need NumPy's arrays.
        is_for_user = not (is_method and is_library(module_of(sys._getframe(1))))
        is_numeric = isinstance(result, np.ndarray) and result.dtype.kind in "biufc" and result is not kwargs.get("out")
        return as_array(result, draw.__name__) if is_for_user and is_numeric else result

    return wrapper


def _shuffle(shuffle_array: Callable[..., None], x: object, *options: object, **keywords: object) -> None:
    """Shuffle `x` in place. NumPy would swap the rows of a tensor through views, and so duplicate some of them."""
    if not isinstance(x, Tensor):
        return shuffle_array(x, *options, **keywords)
    positions = np.arange(x.size).reshape(x.shape)
    shuffle_array(positions, *options, **keywords)
    x[...] = x.reshape(-1)[positions]
    return None


def _methods_for_tensors(base: type) -> dict[str, object]:
    """Return the members of a subclass of one of NumPy's generators, whose methods take and return tensors."""
    methods = {name: x for name, x in vars(base).items() if callable(x) and not name.startswith("_")}
    members: dict[str, object] = {name: _returning_tensors(method, is_method=True) for name, method in methods.items()}
    members["shuffle"] = lambda self, *args, **kwargs: _shuffle(methods["shuffle"].__get__(self), *args, **kwargs)
    members["__reduce__"] = lambda self: (type(self), *vars(base)["__reduce__"](self)[1:])  # A copy keeps this class.
    return members | {"__doc__": f"NumPy's `{base.__name__}`, whose draws are tensors.", "__module__": __name__}


_GENERATORS = {
    base.__name__: type(base.__name__, (base,), _methods_for_tensors(base))
    for base in (np.random.Generator, np.random.RandomState)
}


def _default_rng(seed: np.random.Generator | int | None = None) -> object:
    """Return a `Generator` with NumPy's default bit generator. If `seed` is a generator, the two share their state."""
    return _GENERATORS["Generator"](np.random.default_rng(seed).bit_generator)


def _public_names() -> dict[str, object]:
    theirs = {name: getattr(np.random, name) for name in np.random.__all__}
    ours = {name: x if isinstance(x, type) else _returning_tensors(x) for name, x in theirs.items()}
    ours["shuffle"] = functools.wraps(np.random.shuffle)(functools.partial(_shuffle, np.random.shuffle))
    return ours | _GENERATORS | {"default_rng": _default_rng}


globals().update(_public_names(), __all__=np.random.__all__)
