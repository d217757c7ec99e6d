"""Keeps a function that is composed of several ops from rounding on the way, in half precision or Python's floats."""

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

P = ParamSpec("P")
T = TypeVar("T")
_ARRAYS, _SEQUENCES = (Tensor, np.ndarray, np.generic), (tuple, list)


def _dtypes(arguments: Iterable[object]) -> list[DType]:
    """The dtypes of the arrays among the arguments, and in their tuples and lists. Python numbers have none."""
    found: list[DType] = []
    for x in arguments:
        if isinstance(x, Tensor):
            if x._weak_dtype is None:
                found.append(x._value.dtype)
        elif isinstance(x, _ARRAYS):
            found.append(x.dtype)
        elif isinstance(x, _SEQUENCES):
            found += _dtypes(x)
    return found


def are_python_floats(args: Sequence[object]) -> bool:
    """Whether these are Python numbers alone, which computing with them would round to float32."""
    return bool(args) and all(map(is_weak, args)) and result_dtype("promote", args) == float32


def weakly(f: Callable[..., Tensor], *args: object) -> Tensor:
    """A scalar function of Python numbers, computed in 64 bits. The result is weak, as those numbers are."""
    with default_dtype(float64):
        result = f(*[x.astype(float64) if isinstance(x, WeakScalar) and x.dtype == float32 else x for x in args])
    return (
        WeakScalar.holding(result._value, thread_state.frame.tag, float32)
        if not result.shape
        else result.astype(float32)
    )


def computes_half_in_float32(f: Callable[P, T]) -> Callable[P, T]:
    """Half-precision arguments go in as float32, and float32 results come back in the dtype of the operands.

    Keyword-only arguments, such as a mask or class weights, are options: they do not decide the dtype of the result.
    """
    options = inspect.getfullargspec(f).kwonlyargs
    call = cast("Callable[..., object]", f)

    def widen(x: object) -> object:
        if not any(map(is_half, _dtypes([x]))):
            return x
        return wrap(widen_half(to_value(x, f.__name__))) if isinstance(x, _ARRAYS) else tree.map(widen, x)

    @functools.wraps(f)
    def widened(*args: object, **kwargs: object) -> object:
        if not any(map(is_half, given := _dtypes((*args, *kwargs.values())))):
            if not given and are_python_floats(args):
                return weakly(functools.partial(cast("Callable[..., Tensor]", f), **kwargs), *args)
            return call(*args, **kwargs)
        operands = _dtypes([*args, *[x for name, x in kwargs.items() if name not in options]])
        result = call(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})
        if not any(map(is_half, operands)):
            return result
        dtype = functools.reduce(promote, operands)
        return tree.map(lambda y: wrap(round_to_half(to_value(y, f.__name__), dtype)), result)

    return cast("Callable[P, T]", widened)
