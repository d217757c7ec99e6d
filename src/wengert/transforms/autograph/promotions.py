"""Detects arithmetic that goes wrong because a staged statement has given a Python number another type.

After `m = 50000; if c: m = x[0]`, `m` is an int32 on both paths. That is exact wherever `m` meets another int32, but
`m * m` would wrap. So each result of a statement remembers the constants that it may stand for. Arithmetic that Python
might do on numbers alone is tried on those constants in both types, and if the results differ, Python runs the
statement.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice, product
from typing import TypeVar, cast

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES
from wengert.core.sizes.numbers import Symbolic
from wengert.tensors.number import TracedNumber
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.variables import UnstageableError
from wengert.transforms.jit.control_plan import Promotion, PromotionConflict, current_plan

T = TypeVar("T")

_MAX_TRIALS = 16
_ROUNDING = 2**-6  # A relative error that the rounding of the shortest floats may cause.


def _is_constant(x: object) -> bool:
    return type(x) in SCALAR_DTYPES and not isinstance(x, Symbolic)


def note_promotion(result: object, sources: Iterable[object], statement: Hashable, is_cheap: bool = False) -> None:
    """Record the constants among `sources`, the values of which `statement` has made `result`."""
    if isinstance(result, Tensor) and not result.shape:
        promotions = current_plan().promotions
        numbers = [n for x in sources for n in (promotions[id(x)].numbers if id(x) in promotions else [x])]
        dtype, is_number = result._value.dtype, isinstance(result, TracedNumber)
        changed = [n for n in numbers if _is_constant(n) and (not is_number or SCALAR_DTYPES[type(n)] != dtype)]
        if changed:
            promotions[id(result)] = Promotion(result, changed[:_MAX_TRIALS], statement, is_cheap)


def _refuse(promotion: Promotion) -> None:
    plan = current_plan()
    if promotion.statement in plan.staging:  # A loop may still be staged after its first steps.
        raise UnstageableError(PromotionConflict.reason)
    raise PromotionConflict(promotion.statement)


def as_index(x: T) -> T:
    """Return `x`, an index or a bound of a range. It must not be a float that stands for an int."""
    promotion = current_plan().promotions.get(id(x))
    if promotion and cast("Tensor", x)._value.dtype.kind not in "biu" and int in map(type, promotion.numbers):
        _refuse(promotion)
    return x


def _as_promoted(number: object, tensor: object) -> object:
    """Return the number that `tensor` holds in place of `number`."""
    if not isinstance(tensor, Tensor):
        return number
    scalar = np.asarray(number).astype(tensor._value.dtype)[()]
    return scalar.item() if isinstance(tensor, TracedNumber) else scalar


def check_arithmetic(function: Callable[..., object], *operands: object) -> Promotion | None:
    """Check `function(*operands)` before it is computed. Return the constants that its result may stand for."""
    promotions = current_plan().promotions
    involved = [promotions[id(x)] for x in operands if id(x) in promotions]
    choices: list[Sequence[object]] = []
    for x in operands if involved else ():
        if id(x) in promotions:
            choices.append(promotions[id(x)].numbers)
        elif isinstance(x, TracedNumber):
            choices.append([x._value.dtype.type(1).item()])
        elif _is_constant(x):
            choices.append([x])
        else:
            return None
    if not involved:
        return None
    results = []
    with np.errstate(all="ignore"):
        for numbers in islice(product(*choices), _MAX_TRIALS):
            try:
                results.append(function(*numbers))
            except (ArithmeticError, TypeError, ValueError):  # This path may never be taken.
                continue
            promoted = list(map(_as_promoted, numbers, operands))
            is_rounded = any(np.asarray(x).item() != n for x, n in zip(promoted, numbers, strict=True))
            is_strict = is_rounded and all(x.is_cheap for x in involved)
            if not _gives(function, promoted, results[-1], 0 if is_strict else _ROUNDING):
                _refuse(involved[0])
    return involved[0]._replace(numbers=results)


def _gives(function: Callable[..., object], operands: Sequence[object], expected: object, tolerance: float) -> bool:
    try:
        actual, wanted = np.asarray(function(*operands)).item(), cast("complex", expected)
        if isinstance(actual, int):
            return actual == wanted
        return cmath.isclose(actual, wanted, rel_tol=tolerance) or (cmath.isnan(actual) and cmath.isnan(wanted))
    except (ArithmeticError, TypeError, ValueError):
        return False


def after_arithmetic(promotion: Promotion | None, result: T) -> T:
    """Return `result`, after noting what `check_arithmetic` has found out about it."""
    if promotion is not None:
        note_promotion(result, promotion.numbers, promotion.statement, promotion.is_cheap)
    return result
