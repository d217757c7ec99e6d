"""The functions that rewritten code calls, and the conversion of the functions that it calls in turn."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TypeVar

from wengert.ops.gathering import raise_if_any
from wengert.tensors.operands import to_value
from wengert.transforms.autograph import conversion
from wengert.transforms.autograph.attempts import CALLER, current_plan, require_python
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
from wengert.transforms.autograph.builtin_functions import TRACED_FORMS
from wengert.transforms.autograph.loops import after_loop, run_for, run_while
from wengert.transforms.autograph.source import UnconvertibleError
from wengert.transforms.autograph.steps import ITERABLE_FUNCTIONS, as_python_iterable, is_numeric_array, take
from wengert.utils.packages import is_library

__all__ = [
    "after_loop",
    "both",
    "choose",
    "either",
    "negate",
    "require_python",
    "run_for",
    "run_if",
    "run_unless_exited",
    "run_while",
    "truth",
]

T = TypeVar("T")


def converted(f: FunctionType) -> FunctionType:
    try:
        return conversion.convert(f, sys.modules[__name__])
    except UnconvertibleError as error:
        current_plan().reasons[f"the function {f.__qualname__}"] = str(error)
        return f


def callee(f: object) -> object:
    """Return the function to call in place of `f`."""
    if isinstance(f, FunctionType):
        return f if is_library(f.__globals__.get("__name__")) else converted(f)
    if isinstance(f, MethodType):
        return MethodType(callee(f.__func__), f.__self__)
    if type(f) in (BuiltinFunctionType, type):
        return TRACED_FORMS.get(f, f)
    return f


def iterable_callee(f: object) -> object:
    """Like `callee`, for a call whose result a `for` loop goes over."""
    if type(f) is type and f in ITERABLE_FUNCTIONS:
        return ITERABLE_FUNCTIONS[f]
    return lambda *args, **kwargs: callee(f)(*map(as_python_iterable, args), **kwargs)


class _IndexableArray:
    def __init__(self, array: object) -> None:
        self._array = array

    def __getitem__(self, index: object) -> object:
        return take(self._array, index)


def indexable(x: object) -> object:
    return _IndexableArray(x) if is_numeric_array(x) else x


def as_python(x):
    return x


def is_same(a, b):
    return a is b


def check_bound(is_bound: Condition, name: str) -> None:
    if is_bound is not True:
        message = f"cannot access local variable '{name}' where it is not associated with a value"
        raise_if_any(to_value(negate(is_bound), CALLER), UnboundLocalError, message)


def note_raise(error: T) -> T:
    error = error() if isinstance(error, type) and issubclass(error, BaseException) else error
    current_plan().raised = error
    return error


@contextmanager
def catching_errors() -> Iterator[None]:
    plan = current_plan()
    plan.open_tries += 1
    try:
        yield
    finally:
        plan.open_tries -= 1
