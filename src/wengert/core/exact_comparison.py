"""A comparison of Python values that is stricter than `==`, for cache keys and the static parts of trees.

A function may behave differently for 1, 1.0 and True, or for 0.0 and -0.0, although `==` finds them equal. So `jit`
must not reuse a trace across such values.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Hashable
from typing import NamedTuple

_SIMPLE_TYPES = frozenset([str, int, bool, type(None), types.FunctionType])


def exact(value: object) -> Hashable:
    """Return a key for `value` that tells apart values that `==` does not, such as 1, 1.0 and True, or 0.0 and -0.0."""
    if type(value) in _SIMPLE_TYPES:
        return type(value), value
    if isinstance(value, tuple):  # An `ExactAttribute` already compares exactly, and its value may not be hashable.
        return value if type(value) is ExactAttribute else (type(value), *map(exact, value))
    if isinstance(value, frozenset):
        return frozenset(map(exact, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return value, *[exact(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    # Numbers are compared by their text, in which 0.0 differs from -0.0, and NaN equals NaN.
    is_number = hasattr(type(value), "imag") and not hasattr(value, "__len__")
    return type(value), repr(value) if is_number else value


def _are_equal(a: object, b: object) -> bool:
    """Compare two values that need not be hashable, as strictly as `exact` does."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict) and isinstance(b, dict):
        return _are_equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    try:
        return exact(a) == exact(b)
    except ValueError:  # `==` compared arrays elementwise, so there is no single answer.
        return False


class ExactAttribute(NamedTuple):
    """An attribute's name and value, which compare exactly. The pair is hashable even if the value is not."""

    name: str
    value: object

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExactAttribute) and self.name == other.name and _are_equal(self.value, other.value)
