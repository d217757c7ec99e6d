"""Checks of arguments that are neither arrays nor sizes."""

import math
import os
import reprlib
from collections.abc import Callable, Collection, Iterable
from numbers import Real
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

T = TypeVar("T")
_OBJECT = np.dtype(object)


def _wrong_type(x: object, caller: str, argument: str, wanted: str) -> TypeError:
    return TypeError(f"{caller}: {argument} must be {wanted}, not {type(x).__name__} {reprlib.repr(x)}")


def require_callable(f: object, caller: str, argument: str = "the first argument") -> Callable[..., object]:
    if not callable(f):
        raise TypeError(f"{caller}: {argument} must be a function, not {type(f).__name__}")
    return f


def _number(x: T, caller: str, argument: str, is_right: Callable[[float], object], must: str) -> T:
    if not isinstance(x, Real) and (getattr(x, "shape", None) != () or getattr(x, "dtype", _OBJECT).kind in "cOSU"):
        raise _wrong_type(x, caller, argument, "one real number")
    try:
        holds = bool(is_right(cast("float", x)))
    except TypeError:  # under vmap or in a loop's body, where Python cannot read it
        return x
    if not holds:
        raise ValueError(f"{caller}: {argument} must {must}, not {x}")
    return x


def real(x: T, caller: str, argument: str, low: float = -math.inf, high: float = math.inf) -> T:
    """One number within these bounds, which may be a tensor."""
    must = f"lie from {low} to {high}" if high < math.inf else f"be at least {low}" if low > -math.inf else "not be NaN"
    return _number(x, caller, argument, lambda x: (x >= low) & (x <= high), must)


def above_zero(x: T, caller: str, argument: str) -> T:
    return _number(x, caller, argument, lambda x: x > 0, "be positive")


def flag(x: object, caller: str, argument: str) -> bool:
    if not isinstance(x, int | np.bool_) or x not in (0, 1):
        raise _wrong_type(x, caller, argument, "True or False")
    return bool(x)


def choice(x: object, choices: Collection[str], caller: str, argument: str) -> str:
    if not isinstance(x, str) or x not in choices:
        raise ValueError(f"{caller}: {argument} must be one of {list(choices)}, not {reprlib.repr(x)}")
    return x


def listed(xs: Iterable[T], caller: str, argument: str, of: type = object) -> list[T]:
    if isinstance(xs, str) or not isinstance(xs, Iterable) or getattr(xs, "ndim", 1) == 0:
        raise _wrong_type(xs, caller, argument, "a list")
    for x in (items := list(xs)):
        if not isinstance(x, of):
            raise _wrong_type(x, caller, f"each of {argument}", f"a {of.__name__}")
    return items


def as_path(path: object, caller: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise _wrong_type(path, caller, "the path", "a string or a Path")
    return Path(path).expanduser()
