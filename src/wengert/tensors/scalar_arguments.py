"""Validates arguments that are a single number, such as a rate or a tolerance.

Such an argument may be a tensor, and may be traced. A condition that Python cannot read is checked when the program
runs. `caller` and `argument` are the names of the public function and of its parameter, for error messages.
"""

from __future__ import annotations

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
_NOT_REAL = "cOSU"  # The dtype kinds of complex numbers, objects, bytes and strings.


def try_bool(condition: object) -> bool | None:
    """Return `bool(condition)`, or None where Python cannot read it, as under `vmap` or in a loop's body."""
    try:
        return bool(condition)
    except TypeError:
        return None


def require(condition: object, message: str, given: object) -> None:
    """Raise a ValueError with `message` unless `condition` holds for the argument `given`."""
    if (holds := try_bool(condition)) is None:
        raise_if_any(~to_value(condition, message), ValueError, message)
    elif not holds:
        raise ValueError(f"{message}, not {given:g}" if isinstance(given, Cell) else f"{message}, not {given}")


def is_constant_zero(x: object) -> bool:
    """Return whether a term that is scaled by `x` can be skipped. Never for a tensor, which may need a gradient."""
    return not isinstance(x, Cell) and x == 0


def check_real_scalar(x: object, caller: str, argument: str) -> float:
    """Return `x`, which must be a real number, or a real array or tensor without axes."""
    if not isinstance(x, Real) and (getattr(x, "shape", None) != () or getattr(x, "dtype", _OBJECT).kind in _NOT_REAL):
        raise wrong_type(x, caller, argument, "one real number")
    return cast("float", x)


def check_real(x: T, caller: str, argument: str, low: float = -math.inf, high: float = math.inf) -> T:
    """Return `x`, which must be one real number from `low` to `high`, inclusive."""
    if high < math.inf:
        requirement = f"lie from {low} to {high}"
    elif low > -math.inf:
        requirement = f"be at least {low}"
    else:
        requirement = "not be NaN"
    number = check_real_scalar(x, caller, argument)
    require((number >= low) & (number <= high), f"{caller}: {argument} must {requirement}", x)
    return x


def check_positive(x: T, caller: str, argument: str) -> T:
    """Return `x`, which must be one positive number."""
    require(check_real_scalar(x, caller, argument) > 0, f"{caller}: {argument} must be positive", x)
    return x
