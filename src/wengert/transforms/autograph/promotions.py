"""Detects arithmetic that goes wrong because a staged statement has given a Python number another type.

After `m = 50000; if c: m = x[0]`, with an int32 `x`, `m` is an int32 on both paths. That is right wherever `m` is
combined with another int32 tensor, but `m * m` would overflow, which Python's int does not. So each result of a staged
statement remembers the constants that it may stand for, here 50000. If all operands of an operator may be Python
numbers, the operator is tried on those constants, once with Python's types and once with the promoted types. If the
results differ, the statement (here the `if`) runs in Python and is not staged.
"""

from __future__ import annotations

import cmath
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice, product
from typing import TypeVar, cast

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES
from wengert.core.sizes.numbers import Symbolic
from wengert.interpreters.batching import BatchInterpreter
from wengert.interpreters.guards import GuardingInterpreter
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedNumber
from wengert.tensors.python_number import fits_64_bits
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import CALLER
from wengert.transforms.autograph.variables import UnstageableError, cell_contents
from wengert.transforms.jit.autograph_state import Promotion, PromotionConflict, current_state

T = TypeVar("T")

_MAX_TRIALS = 16
_ROUNDING = 2**-6  # A relative error that the rounding of the shortest floats may cause.
_MAX_EXPONENT = 1100  # A power of two beyond this overflows every dtype, and may take Python hours.
_OPERATORS: dict[str, Callable[..., object]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "MatMult": operator.matmul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
    "BitAnd": operator.and_,
    "BitOr": operator.or_,
    "BitXor": operator.xor,
    "Invert": operator.invert,
    "UAdd": operator.pos,
    "USub": operator.neg,
}


class _Pending(threading.local):
    operands: list[object]  # The operands of the operator that has just been checked, last first.


_pending = _Pending()


def _is_constant(x: object) -> bool:
    return type(x) in SCALAR_DTYPES and not isinstance(x, Symbolic)


def note_promotion(result: object, sources: Iterable[object], statement: Hashable) -> None:
    """Record the constants that `result` may stand for. `statement` has merged the values `sources` into `result`."""
    if isinstance(result, Tensor) and not result.shape:
        promotions = current_state().promotions
        numbers = [n for x in sources for n in (promotions[id(x)].numbers if id(x) in promotions else [x])]
        dtype, is_number = result._value.dtype, isinstance(result, TracedNumber)
        changed = [
            n
            for n in numbers
            if fits_64_bits(n) and _is_constant(n) and (not is_number or SCALAR_DTYPES[type(n)] != dtype)
        ]
        if changed:
            promotions[id(result)] = Promotion(result, changed[:_MAX_TRIALS], statement)


def _refuse(promotion: Promotion) -> None:
    state = current_state()
    if promotion.statement in state.staging:  # A loop may still be staged after its first steps.
        raise UnstageableError(PromotionConflict.reason)
    raise PromotionConflict(promotion.statement)


def as_index(x: T) -> T:
    """Return `x`, an index or a bound of a range, after checking that no promotion has changed its kind of dtype.

    An int, a bool and a float all index differently.
    """
    if (promotion := current_state().promotions.get(id(x))) is not None:
        kind = cast("Tensor", x)._value.dtype.kind
        if any(isinstance(n, int) and SCALAR_DTYPES[type(n)].kind != kind for n in promotion.numbers):
            _refuse(promotion)
    return x


def _as_promoted(number: object, tensor: object) -> object:
    """Return `number` converted to the dtype of `tensor`, the operand that stands for it."""
    if not isinstance(tensor, Tensor):
        return number
    scalar = np.asarray(number).astype(tensor._value.dtype)[()]
    return scalar.item() if isinstance(tensor, TracedNumber) else scalar


def _possible_numbers(x: object) -> Sequence[object]:
    """Return the Python numbers that `x` may be. A number that is not known counts as 1."""
    if (promotion := current_state().promotions.get(id(x))) is not None:
        return promotion.numbers
    if isinstance(x, TracedNumber):
        return [x._value.dtype.type(1).item()]
    return [x] if _is_constant(x) else []


def check_arithmetic(name: str, *operands: object) -> Promotion | None:
    """Check the operator that `ast` calls `name`. Return the constants that its result may stand for."""
    promotions = current_state().promotions
    involved = [promotions[id(x)] for x in operands if id(x) in promotions]
    results = _try_on_constants(name, operands, involved) if involved else []
    _pending.operands = list(reversed(operands))
    return involved[0]._replace(numbers=results) if results else None


def next_operand() -> object:
    return _pending.operands.pop()


def _try_on_constants(name: str, operands: Sequence[object], involved: Sequence[Promotion]) -> list[object]:
    function, results = _OPERATORS[name], []
    # In `while t < 1: t += h`, even the rounding of `h` may change the number of steps.
    tested = [cell_contents(cell) for cell in current_state().tested_variables]
    ends_a_loop = any(isinstance(x, TracedNumber) and x is y for x in operands for y in tested)
    for numbers in islice(product(*map(_possible_numbers, operands)), _MAX_TRIALS):
        if name in ("Pow", "LShift") and type(numbers[1]) is int and numbers[1] > _MAX_EXPONENT:
            numbers = numbers[0], _MAX_EXPONENT
        try:
            expected = function(*numbers)
        except (ArithmeticError, TypeError, ValueError):  # This path may never be taken.
            continue
        with np.errstate(all="ignore"):
            promoted = list(map(_as_promoted, numbers, operands))
            is_rounded = any(np.asarray(x).item() != n for x, n in zip(promoted, numbers, strict=True))
            is_strict = ends_a_loop and is_rounded and _can_unroll()
            if not _gives(function, promoted, expected, 0 if is_strict else _ROUNDING):
                _refuse(involved[0])
        results.append(expected)
    return results


def _can_unroll() -> bool:
    """Return whether Python could read traced values here, if no statement were staged."""
    levels = [frame.level for frame in thread_state.frame.stack()]
    bodies = [x for x in levels if isinstance(x, GuardingInterpreter) and x.path is None]
    return all(x.name == CALLER for x in bodies) and not any(isinstance(x, BatchInterpreter) for x in levels)


def _gives(function: Callable[..., object], operands: Sequence[object], expected: object, tolerance: float) -> bool:
    try:
        actual, wanted = np.asarray(function(*operands)).item(), cast("complex", expected)
        if isinstance(actual, int):
            return actual == wanted
        return cmath.isclose(actual, wanted, rel_tol=tolerance) or (cmath.isnan(actual) and cmath.isnan(wanted))
    except (ArithmeticError, TypeError, ValueError):
        return False


def after_arithmetic(promotion: Promotion | None, result: T) -> T:
    """Return an operator's `result`, after recording the constants that `check_arithmetic` computed for it."""
    if promotion is not None:
        note_promotion(result, promotion.numbers, promotion.statement)
    return result
