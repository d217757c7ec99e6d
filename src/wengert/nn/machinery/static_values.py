"""Compares the attributes of modules that are not tensors, such as sizes and activation functions.

These attributes are part of a module's tree structure. Two modules share a compiled trace, and can be combined by
`tree.map`, only if their structures are equal. Python's `==` is too strict for that: each instance of a model that
sets `self.activation = lambda x: 2 * x` has its own function object. So functions are compared by code and variables.

A *holder* is an object that refers to others, such as a list, a closure or a `partial`. Its *parts* are its items and
attributes. Each type of holder has an *adapter*, an object that lists the parts (`utils/holders.py`).

`jit` guards every attribute of an object that derives from `Guarded`, and does not look into wengert's other classes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, MethodType
from typing import cast

import numpy as np

from wengert.core.exact_comparison import exact
from wengert.tensors.tensor import Tensor
from wengert.transforms.custom import CustomFunction
from wengert.transforms.jit.bindings import Guarded
from wengert.transforms.jit.compiled import Compiled
from wengert.utils import holders
from wengert.utils.holder_adapters import ATOMIC_TYPES, HolderAdapter, HolderKey, ImmutableAdapter

# The only part of a jitted function is the function that it wraps. A copy starts with an empty cache.
holders.register(
    Compiled,
    ImmutableAdapter[Compiled[..., object]](
        lambda f, parts: f._with_function(cast("Callable[..., object]", parts[0])), "__wrapped__"
    ),
)

_CALLABLES_COMPARED_BY_PARTS = (FunctionType, MethodType, partial, Compiled, CustomFunction)


class StaticValue(Guarded):
    """An attribute value that holds no leaf of the module. Two are equal if either can replace the other."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value if type(self.value) in ATOMIC_TYPES else type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticValue) and _are_equivalent(self.value, other.value, ())


class HiddenFromJit:
    """A box that `jit` does not look into when it searches for the values to guard."""

    def __init__(self, value: object) -> None:
        self.value = value


class HolderPrototype(Guarded):
    """A copy of a function or helper object, in which placeholders stand for the module's layers and weights.

    With placeholders inside, the copy's methods must not run. So `==` and the guards of `jit` see only its code or
    class, and its parts at `keys`.
    """

    def __init__(self, holder: object, adapter: HolderAdapter[object], keys: Collection[HolderKey]) -> None:
        self.holder = HiddenFromJit(holder)
        self.code = holder if isinstance(holder, FunctionType) else type(holder)
        parts = adapter.parts(holder)
        self.parts = {key: parts[key] for key in keys} if adapter.has_stable_keys else frozenset(parts.values())

    def __hash__(self) -> int:
        return id(self.code.__code__ if isinstance(self.code, FunctionType) else self.code)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HolderPrototype):
            return False
        return hash(self) == hash(other) and _are_equivalent(self.parts, other.parts, ())


def _are_equivalent(a: object, b: object, ancestor_ids: tuple[int, ...]) -> bool:
    """Compare by contents. `ancestor_ids` has the objects that enclose `a`, so that the recursion stops at a cycle."""
    if type(a) is not type(b):
        return False
    if a is b or id(a) in ancestor_ids:
        return True
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if not (type(a) in (list, tuple, dict) or isinstance(a, _CALLABLES_COMPARED_BY_PARTS)):
        # `exact` tells apart values such as (1,) and (1.0,). `is True` rejects an `==` that returns an array.
        return not isinstance(a, Tensor) and (exact(a) == exact(b)) is True
    if isinstance(a, FunctionType) and isinstance(b, FunctionType) and a.__code__ is not b.__code__:
        return False
    adapter = holders.adapter_for(a)
    if adapter is None:
        return False
    a_parts, b_parts = adapter.parts(a), adapter.parts(b)
    if a_parts.keys() != b_parts.keys():
        return False
    return all(_are_equivalent(part, b_parts[key], (*ancestor_ids, id(a))) for key, part in a_parts.items())
