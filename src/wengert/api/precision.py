"""Lets a function that is composed of several ops round only once for float16 and bfloat16."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numpy as np

from wengert import tree
from wengert.core.dtypes import float32, is_half, promote
from wengert.tensors.tensor import Tensor, as_tensor

P = ParamSpec("P")
T = TypeVar("T")


def rounded_once(f: Callable[P, T]) -> Callable[P, T]:
    """Halves among the positional arguments go in as float32, and float32 results come back in their dtype."""

    def is_narrow(x: object) -> bool:
        return isinstance(x, Tensor | np.ndarray) and is_half(x.dtype)

    @functools.wraps(f)
    def widened(*args: object, **kwargs: object) -> object:
        call = cast("Callable[..., object]", f)
        if not any(map(is_narrow, args)):
            return call(*args, **kwargs)
        dtype = functools.reduce(promote, [x.dtype for x in args if isinstance(x, Tensor | np.ndarray)])
        result = call(*[as_tensor(x, f.__name__).astype(float32) if is_narrow(x) else x for x in args], **kwargs)
        return tree.map(lambda y: y.astype(dtype) if y.dtype == float32 else y, result)

    return cast("Callable[P, T]", widened)
