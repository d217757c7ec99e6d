"""Lets a function that is composed of several ops round only once for float16 and bfloat16."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar, cast

import numpy as np

from wengert import tree
from wengert.core.dtypes import DType, float32, is_half, promote
from wengert.tensors.tensor import Tensor, as_tensor

P = ParamSpec("P")
T = TypeVar("T")
_ARRAYS, _SEQUENCES = (Tensor, np.ndarray, np.generic), (tuple, list)


def _dtypes(arguments: Iterable[object]) -> list[DType]:
    """The dtypes of the arrays among the arguments, and in their tuples and lists. Python numbers have none."""
    found: list[DType] = []
    for x in arguments:
        if isinstance(x, Tensor):
            if x._weak is None:
                found.append(x._value.dtype)
        elif isinstance(x, _ARRAYS):
            found.append(x.dtype)
        elif isinstance(x, _SEQUENCES):
            found += _dtypes(x)
    return found


def rounded_once(f: Callable[P, T]) -> Callable[P, T]:
    """Half-precision arguments go in as float32, and float32 results come back in the dtype of the operands.

    Keyword-only arguments, such as a mask or class weights, are options: they do not decide the dtype of the result.
    """
    options = inspect.getfullargspec(f).kwonlyargs
    call = cast("Callable[..., object]", f)

    def widen(x: object) -> object:
        if not any(map(is_half, _dtypes([x]))):
            return x
        return as_tensor(x, f.__name__).astype(float32) if isinstance(x, _ARRAYS) else tree.map(widen, x)

    @functools.wraps(f)
    def widened(*args: object, **kwargs: object) -> object:
        if not any(map(is_half, _dtypes((*args, *kwargs.values())))):
            return call(*args, **kwargs)
        operands = _dtypes([*args, *[x for name, x in kwargs.items() if name not in options]])
        result = call(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})
        if not any(map(is_half, operands)):
            return result
        dtype = functools.reduce(promote, operands)
        return tree.map(lambda y: y.astype(dtype) if y.dtype == float32 else y, result)

    return cast("Callable[P, T]", widened)
