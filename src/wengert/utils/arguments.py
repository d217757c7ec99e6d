"""Validates arguments that are neither arrays nor numbers.

In each function, `caller` is the name of the public function and `argument` the name of its parameter. Both appear in
the error message.
"""

import os
import reprlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def wrong_type(x: object, caller: str, argument: str, expected: str) -> TypeError:
    """Return the error for an argument `x` that is not what `expected` describes, such as "a list"."""
    return TypeError(f"{caller}: {argument} must be {expected}, not {type(x).__name__} {reprlib.repr(x)}")


def require_callable(f: object, caller: str, argument: str = "the first argument") -> Callable[..., object]:
    """Return `f`, or raise if it is not callable."""
    if not callable(f):
        raise TypeError(f"{caller}: {argument} must be a function, not {type(f).__name__}")
    return f


def as_flag(x: object, caller: str, argument: str) -> bool:
    """Return `x` as a bool. Raise unless it is a Python or NumPy bool, 0 or 1."""
    if not isinstance(x, int | np.bool_) or x not in (0, 1):
        raise wrong_type(x, caller, argument, "True or False")
    return bool(x)


def as_choice(x: object, choices: Collection[str], caller: str, argument: str) -> str:
    """Return `x`, or raise if it is not one of `choices`."""
    if not isinstance(x, str) or x not in choices:
        raise ValueError(f"{caller}: {argument} must be one of {list(choices)}, not {reprlib.repr(x)}")
    return x


def as_list(xs: Iterable[T], caller: str, argument: str, of: type = object) -> list[T]:
    """Return the items of `xs` as a list. Raise if `xs` is a string or a scalar, or an item's type is not `of`."""
    if isinstance(xs, str) or not isinstance(xs, Iterable) or getattr(xs, "ndim", 1) == 0:
        raise wrong_type(xs, caller, argument, "a list")
    items = list(xs)
    for x in items:
        if not isinstance(x, of):
            raise wrong_type(x, caller, f"each of {argument}", f"a {of.__name__}")
    return items


def as_path(path: object, caller: str) -> Path:
    """Return a string or path-like object as a `Path`, with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise wrong_type(path, caller, "the path", "a string or a Path")
    return Path(path).expanduser()
