"""Checks of an argument that is one number, such as a rate or a tolerance. It may be a tensor."""

import math
from collections.abc import Callable
from numbers import Real
from typing import TypeVar, cast

import numpy as np

from wengert.core.arguments import wrong_type
from wengert.ops.gathering import refuse
from wengert.tensors.operands import to_value

T = TypeVar("T")
_OBJECT = np.dtype(object)


def _number(x: T, caller: str, argument: str, is_right: Callable[[float], object], must: str) -> T:
    if not isinstance(x, Real) and (getattr(x, "shape", None) != () or getattr(x, "dtype", _OBJECT).kind in "cOSU"):
        raise wrong_type(x, caller, argument, "one real number")
    holds, message = is_right(cast("float", x)), f"{caller}: {argument} must {must}"
    try:
        if not holds:
            raise ValueError(f"{message}, not {x}")
    except TypeError:  # under vmap or in a loop's body Python cannot read it, so the program checks
        refuse(~to_value(holds, caller), ValueError, message)
    return x


def real(x: T, caller: str, argument: str, low: float = -math.inf, high: float = math.inf) -> T:
    must = f"lie from {low} to {high}" if high < math.inf else f"be at least {low}" if low > -math.inf else "not be NaN"
    return _number(x, caller, argument, lambda x: (x >= low) & (x <= high), must)


def above_zero(x: T, caller: str, argument: str) -> T:
    return _number(x, caller, argument, lambda x: x > 0, "be positive")
