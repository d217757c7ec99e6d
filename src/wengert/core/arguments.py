"""Checks of arguments that are neither arrays nor sizes."""

import math
import os
import reprlib
from collections.abc import Callable, Collection, Iterable
from numbers import Real
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def _wrong_type(x: object, caller: str, argument: str, wanted: str) -> TypeError:
    return TypeError(f"{caller}: {argument} must be {wanted}, not {type(x).__name__} {reprlib.repr(x)}")


def require_callable(f: object, caller: str, argument: str = "the first argument") -> Callable[..., object]:
    if not callable(f):
        raise TypeError(f"{caller}: {argument} must be a function, not {type(f).__name__}")
    return f


def real(x: T, caller: str, argument: str, low: float = -math.inf, high: float = math.inf) -> T:
    """One real number within these bounds. That in a tensor may be traced, and so is not looked at."""
    if isinstance(x, Real):
        if not low <= float(x) <= high:
            bounds = f"lie from {low} to {high}" if high < math.inf else f"be at least {low}"
            raise ValueError(f"{caller}: {argument} must {bounds if low > -math.inf else 'be a number'}, not {x}")
    elif getattr(x, "shape", None) != () or getattr(x, "dtype", np.dtype(object)).kind in "cOSU":
        raise _wrong_type(x, caller, argument, "one real number")
    return x


def above_zero(x: T, caller: str, argument: str) -> T:
    if isinstance(real(x, caller, argument), Real) and isinstance(x, Real) and float(x) <= 0:
        raise ValueError(f"{caller}: {argument} must be positive, not {x}")
    return x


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
