"""Keeps a function that is composed of several ops from rounding its intermediate results.

Such a function computes in float32 if its arguments are in half precision, and in float64 if they are Python numbers.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeVar, cast

import numpy as np

from wengert import tree
from wengert.core.dtypes import DType, float32, float64, is_half, promote
from wengert.ops.pointwise import round_to_half, widen_half
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import is_weak, result_dtype, to_value
from wengert.tensors.scopes import default_dtype
from wengert.tensors.tensor import Tensor, WeakScalar, wrap
from wengert.utils.habit_hooks import add_call_advice

P = ParamSpec("P")
T = TypeVar("T")
_ARRAY_TYPES = (Tensor, np.ndarray, np.generic)
_SEQUENCE_TYPES = (tuple, list)


def _array_dtypes(arguments: Iterable[object]) -> list[DType]:
    """Return the dtypes of the arrays among `arguments`, also inside tuples and lists. Weak scalars are skipped."""
    dtypes: list[DType] = []
    for x in arguments:
        if isinstance(x, Tensor):
            if x._weak_dtype is None:
                dtypes.append(x._value.dtype)
        elif isinstance(x, _ARRAY_TYPES):
            dtypes.append(x.dtype)
        elif isinstance(x, _SEQUENCE_TYPES):
            dtypes += _array_dtypes(x)
    return dtypes


def are_weak_float32(args: Sequence[object]) -> bool:
    """Return whether all of `args` are weak, as Python numbers are, and together promote to float32."""
    return bool(args) and all(map(is_weak, args)) and result_dtype("promote", args) == float32


def call_on_python_numbers(f: Callable[..., Tensor], *args: object) -> Tensor:
    """Call `f` on Python numbers in float64. A scalar result is weak, as the arguments are. An array is float32."""
    with default_dtype(float64):
        result = f(*[x.astype(float64) if isinstance(x, WeakScalar) and x.dtype == float32 else x for x in args])
    if result.shape:
        return result.astype(float32)
    return WeakScalar.from_value(result._value, thread_state.frame.tag, float32)


def computes_half_in_float32(f: Callable[P, T]) -> Callable[P, T]:
    """Decorate `f` to widen half-precision arguments to float32, and to round its results to the operands' dtype.

    Keyword-only arguments, such as a mask or class weights, are options: they do not decide the dtype of the result.
    """
    option_names = inspect.getfullargspec(f).kwonlyargs
    call = cast("Callable[..., object]", f)

    def widen(x: object) -> object:
        if not any(map(is_half, _array_dtypes([x]))):
            return x
        return wrap(widen_half(to_value(x, f.__name__))) if isinstance(x, _ARRAY_TYPES) else tree.map(widen, x)

    @functools.wraps(f)
    def wrapper(*args: object, **kwargs: object) -> object:
        argument_dtypes = _array_dtypes((*args, *kwargs.values()))
        if not any(map(is_half, argument_dtypes)):
            if not argument_dtypes and are_weak_float32(args):
                return call_on_python_numbers(functools.partial(cast("Callable[..., Tensor]", f), **kwargs), *args)
            try:
                return call(*args, **kwargs)
            except TypeError as error:
                add_call_advice(error, f, args, kwargs)
                raise
        operand_dtypes = _array_dtypes([*args, *[x for name, x in kwargs.items() if name not in option_names]])
        result = call(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})
        if not any(map(is_half, operand_dtypes)):
            return result
        dtype = functools.reduce(promote, operand_dtypes)
        return tree.map(lambda y: wrap(round_to_half(to_value(y, f.__name__), dtype)), result)

    return cast("Callable[P, T]", wrapper)
