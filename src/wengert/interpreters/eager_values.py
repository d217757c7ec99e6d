"""Finds the NumPy arrays beneath the tracers of eager transforms, so that writes to them can happen in place.

An *eager value* is a NumPy array, or a tracer of `grad`, `jvp` or `vmap` that holds only eager values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from wengert.core.values import NUMPY_TYPES, Tracer, Value
from wengert.ops.views import is_small_view_of_written_array


def is_eager(x: Value) -> bool:
    if not isinstance(x, Tracer):
        return type(x) in NUMPY_TYPES
    return bool(x.eager_parts) and all(is_eager(getattr(x, part)) for part in x.eager_parts)


def copy_arrays(x: Value, should_copy: Callable[[np.ndarray], bool]) -> Value:
    """Return `x` with copies of those of its arrays that `should_copy` accepts. A tracer stays the same object."""
    if type(x) is np.ndarray:
        return x.copy(order="K") if should_copy(x) else x
    if isinstance(x, Tracer):
        for part in x.eager_parts:
            setattr(x, part, copy_arrays(getattr(x, part), should_copy))
    return x


def copy_if_small_view(x: Value) -> Value:
    """Copy `x` if it is a small view of a written array. Keeping the view would make the next write copy that array."""
    return copy_arrays(x, is_small_view_of_written_array)


def _refcount(holder: object, attribute: str) -> int:
    return sys.getrefcount(getattr(holder, attribute))


class _Holder:
    def __init__(self) -> None:
        self.value = object()


# The count for an object that only one attribute refers to. It is measured because it depends on the Python version.
_UNSHARED_REFCOUNT = _refcount(_Holder(), "value")


def is_sole_holder(holder: object, attribute: str) -> bool:
    """Return whether the eager value in this attribute of `holder`, and every array in it, has no other reference."""
    if _refcount(holder, attribute) != _UNSHARED_REFCOUNT:
        return False
    x = getattr(holder, attribute)
    return not isinstance(x, Tracer) or all(is_sole_holder(x, part) for part in x.eager_parts)
