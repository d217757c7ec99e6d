"""Checks of an argument that is one number, such as a rate or a tolerance. It may be a tensor."""

import math
from numbers import Real
from typing import TypeVar, cast

import numpy as np

from wengert.ops.gathering import raise_if_any
from wengert.tensors.cell import Cell
from wengert.tensors.operands import to_value
from wengert.utils.arguments import wrong_type

T = TypeVar("T")
_OBJECT = np.dtype(object)


def known(condition: object) -> bool | None:
    """None under `vmap` or in a loop's body, where Python cannot read it."""
    try:
        return bool(condition)
    except TypeError:
        return None


def require(condition: object, demand: str, given: object) -> None:
    """Raises a ValueError unless the condition holds: now, or else when the program runs."""
    if (holds := known(condition)) is None:
        raise_if_any(~to_value(condition, demand), ValueError, demand)
    elif not holds:
        raise ValueError(f"{demand}, not {given:g}" if isinstance(given, Cell) else f"{demand}, not {given}")


def is_plain_zero(x: object) -> bool:
    """Whether the work that `x` scales can be left out. A tensor may be 0 and still have a derivative."""
    return not isinstance(x, Cell) and x == 0


def one_number(x: object, caller: str, argument: str) -> float:
    if not isinstance(x, Real) and (getattr(x, "shape", None) != () or getattr(x, "dtype", _OBJECT).kind in "cOSU"):
        raise wrong_type(x, caller, argument, "one real number")
    return cast("float", x)


def real(x: T, caller: str, argument: str, low: float = -math.inf, high: float = math.inf) -> T:
    must = f"lie from {low} to {high}" if high < math.inf else f"be at least {low}" if low > -math.inf else "not be NaN"
    number = one_number(x, caller, argument)
    require((number >= low) & (number <= high), f"{caller}: {argument} must {must}", x)
    return x


def above_zero(x: T, caller: str, argument: str) -> T:
    require(one_number(x, caller, argument) > 0, f"{caller}: {argument} must be positive", x)
    return x
