"""The functions that rewritten code calls."""

from __future__ import annotations

from collections.abc import Callable

from wengert.core.sizes.numbers import Size, Symbolic, is_bounded
from wengert.ops.gathering import raise_if_any
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedNumber, as_traced_number
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import CALLER, require_python
from wengert.transforms.autograph.branches import (
    Condition,
    both,
    choose,
    either,
    negate,
    run_if,
    run_unless_exited,
    truth,
)
from wengert.transforms.autograph.builtin_functions import as_python, contains
from wengert.transforms.autograph.calls import callee
from wengert.transforms.autograph.context_managers import catching_errors, inside_manager, note_manager
from wengert.transforms.autograph.folds import generator
from wengert.transforms.autograph.loops import after_loop, run_for, run_while
from wengert.transforms.autograph.promotions import after_arithmetic, as_index, check_arithmetic, next_operand
from wengert.transforms.autograph.steps import ITERABLE_FUNCTIONS, as_python_iterable, is_numeric_array, take
from wengert.transforms.autograph.variables import before_update, is_mutable
from wengert.transforms.jit.autograph_state import current_state

__all__ = [
    "after_arithmetic",
    "after_loop",
    "as_index",
    "as_python",
    "before_update",
    "both",
    "callee",
    "catching_errors",
    "check_arithmetic",
    "choose",
    "contains",
    "either",
    "generator",
    "inside_manager",
    "negate",
    "next_operand",
    "note_manager",
    "require_python",
    "run_for",
    "run_if",
    "run_unless_exited",
    "run_while",
    "truth",
]


def iterable_callee(f: Callable[..., object]) -> Callable[..., object]:
    """Like `callee`, for a call whose result a `for` loop goes over. Its arguments may be `Steps`."""
    if type(f) is type and f in ITERABLE_FUNCTIONS:
        return ITERABLE_FUNCTIONS[f]
    return lambda *args, **kwargs: callee(f)(*map(as_python_iterable, args), **kwargs)


class _IndexableArray:
    def __init__(self, array: object) -> None:
        self._array = array

    def __getitem__(self, index: object) -> object:
        return take(self._array, index)


def indexable(x: object) -> object:
    """Return `x` for a subscript. A NumPy array gets a wrapper that takes traced indices too."""
    return _IndexableArray(x) if is_numeric_array(x) else x


def comparable(x: object) -> object:
    """Return `x` for a comparison. The length of a slice that changes from step to step becomes a traced number."""
    return as_traced_number(x) if isinstance(x, Size) and is_bounded(x) else x


def _require_known_type(x: object) -> None:
    if id(x) in current_state().possible_numbers:
        require_python("it asks for the type of a value that is a number on one path and a tensor on another")


def operand_for_type_test(f: object, x: object) -> object:
    """Return the argument for the call `f(x)`. If `f` tests the type, a plain number replaces a traced or symbolic one.

    So `isinstance(i, int)` is still true for the counter of a staged loop.
    """
    if not any(f is builtin for builtin in (type, isinstance, hasattr)):
        return x
    _require_known_type(x)
    if isinstance(x, TracedNumber):
        return x._value.dtype.type().item()
    return x._python_type() if isinstance(x, Symbolic) else x


def is_same(a: object, b: object) -> bool:
    """Return `a is b` as it would be without staging, which copies tensors and turns bools into traced values."""
    if isinstance(a, bool) or isinstance(b, bool):
        _require_known_type(b if isinstance(a, bool) else a)
        return as_python(a) is as_python(b)
    if a is not b and isinstance(a, Tensor) and isinstance(b, Tensor) and is_mutable(a) and is_mutable(b):
        require_python("it compares tensors with `is`")
        if (aliases := thread_state.frame.possible_aliases) is not None:
            aliases.check_distinct([a], [b])
    return a is b


def check_bound(is_bound: Condition, name: str) -> None:
    if is_bound is not True:
        message = f"cannot access local variable '{name}' where it is not associated with a value"
        raise_if_any(to_value(negate(is_bound), CALLER), UnboundLocalError, message)


def note_raise(error: object) -> object:
    """Mark the exception of a user's `raise` statement, to distinguish it from the errors that tracing causes."""
    error = error() if isinstance(error, type) and issubclass(error, BaseException) else error
    current_state().raised = error
    return error
