"""Chooses the adapter with which to look inside an object, and decides which objects are not looked into.

A *holder* is any object that refers to others, such as a list, a closure or an instance of a user's class. Those others
are its *parts*. An *adapter* lists the parts of one type of holder, and copies the holder with some parts replaced.

A search for tensors must enter the user's functions, containers and helper objects. It must stop at objects that the
whole program shares, such as classes, Python modules and loggers, or else it would reach everything in the process.
"""

from __future__ import annotations

import gc
import sys
import weakref
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import _lru_cache_wrapper, lru_cache, partial
from queue import Queue
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import TypeVar, cast

import numpy as np

from wengert.utils.function_adapter import FunctionAdapter
from wengert.utils.holder_adapters import (
    ATOMIC_TYPES,
    CopyableAdapter,
    DictAdapter,
    ExtensionTypeAdapter,
    HolderAdapter,
    ImmutableAdapter,
    MappingProxyAdapter,
    ObjectArrayAdapter,
    PartialAdapter,
    SequenceAdapter,
    SetAdapter,
    WeakReferenceAdapter,
)
from wengert.utils.packages import is_library, package_of

T = TypeVar("T")
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
# The classes of the standard library that are written in Python and that users keep their own objects in.
_STANDARD_HOLDERS = (Namespace, ChainMap, UserDict, UserList, Queue)
_BUILTIN_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_MAX_PLAIN_DATA_DEPTH = 5

INSTANCE_ADAPTER = HolderAdapter[object]()  # for instances of ordinary Python classes
_EXTENSION_TYPE_ADAPTER = ExtensionTypeAdapter()
_adapters: dict[type, HolderAdapter[object]] = {}


def register(cls: type[T], adapter: HolderAdapter[T]) -> None:
    """Use `adapter` for the instances of `cls` and of its subclasses."""
    _adapters[cls] = cast("HolderAdapter[object]", adapter)
    _adapter_for_class.cache_clear()


def adapter_for(x: object) -> HolderAdapter[object] | None:
    """Return the adapter for `x`, or None if `x` holds nothing of the user's or is shared by the whole program."""
    cls: type = type(x)
    if cls is FunctionType and _is_library_function(cast("FunctionType", x)):
        return None
    return _adapter_for_class(cls)


def _is_library_function(f: FunctionType) -> bool:
    """Return whether `f` is a top-level function of a library, such as `nn.relu`."""
    return is_library(f.__module__) and getattr(sys.modules.get(f.__module__), f.__qualname__, None) is f


def _is_written_in_python(cls: type) -> bool:
    """Return whether a `class` statement made `cls`. Such a class is allocated on the heap, and is mutable."""
    return bool(cls.__flags__ & _HEAP_TYPE_FLAG) and not cls.__flags__ & _IMMUTABLE_TYPE_FLAG


@lru_cache(maxsize=1024)
def _adapter_for_class(cls: type) -> HolderAdapter[object] | None:
    if cls in ATOMIC_TYPES or issubclass(cls, type | ModuleType | np.generic):
        return None
    for base, adapter in _adapters.items():
        if issubclass(cls, base):
            return adapter
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    if not all(map(_is_written_in_python, cls.__mro__[:-1])):
        is_holder = is_callable or issubclass(cls, Iterator | Collection) or _is_written_in_python(cls)
        return _EXTENSION_TYPE_ADAPTER if is_holder else None
    package = package_of(cls.__module__)
    if package == "wengert":
        # A callable, such as a `custom_vjp`, wraps the user's code, and is searched. Other objects of wengert's, such
        # as an optimizer, only refer to weights that a model owns.
        return INSTANCE_ADAPTER if is_callable else None
    if package in sys.stdlib_module_names and not issubclass(cls, _STANDARD_HOLDERS):
        return None
    return INSTANCE_ADAPTER


def _construct_method(_: MethodType, parts: list[object]) -> MethodType:
    function, instance = parts
    return MethodType(cast("Callable[..., object]", function), instance)


def _construct_lru_cache(original: _lru_cache_wrapper[object], parts: list[object]) -> object:
    return lru_cache(**original.cache_parameters())(cast("Callable[..., object]", parts[0]))


# An `ImmutableAdapter` takes a function that makes a copy from the original and the new parts, or None if no copy can
# be made. Any further arguments name the attributes that are the parts.
register(list, SequenceAdapter())
register(deque, SequenceAdapter())
register(dict, DictAdapter())
register(set, SetAdapter())
register(SimpleNamespace, CopyableAdapter())
register(np.ndarray, ObjectArrayAdapter())
register(FunctionType, FunctionAdapter())
register(tuple, ImmutableAdapter[tuple[object, ...]](lambda x, parts: tuple.__new__(type(x), parts)))
register(frozenset, ImmutableAdapter[frozenset[object]](lambda x, parts: type(x)(parts), ordered=False))
register(MappingProxyType, MappingProxyAdapter())
register(MethodType, ImmutableAdapter(_construct_method, "__func__", "__self__"))
register(BuiltinMethodType, ImmutableAdapter(None, "__self__"))
register(MethodWrapperType, ImmutableAdapter(None, "__self__"))
register(partial, PartialAdapter())
register(weakref.ref, WeakReferenceAdapter(lambda _, parts: weakref.ref(parts[0])))
register(weakref.ProxyType, WeakReferenceAdapter(lambda _, parts: weakref.proxy(parts[0])))
register(weakref.CallableProxyType, WeakReferenceAdapter(lambda _, parts: weakref.proxy(parts[0])))
register(_lru_cache_wrapper, ImmutableAdapter(_construct_lru_cache, "__wrapped__"))


def is_plain_data(x: object) -> bool:
    """Return whether `x` consists only of built-in containers, numbers, strings and numeric NumPy arrays.

    A search can skip such an object. This test is quick even for a large vocabulary, because it looks at the set of
    types at each depth. For very deep or cyclic data it gives up and returns False.
    """
    if type(x) not in _BUILTIN_CONTAINERS and type(x) is not np.ndarray:
        return False
    objects: Sequence[object] = [x]  # all those at the current depth
    for _ in range(_MAX_PLAIN_DATA_DEPTH):
        types = set(map(type, objects)) - ATOMIC_TYPES
        other_types = types - _BUILTIN_CONTAINERS
        if not all(issubclass(cls, np.ndarray | np.generic) for cls in other_types):
            return False
        if other_types and any(isinstance(y, np.ndarray) and y.dtype == object for y in objects):
            return False
        if types.isdisjoint(_BUILTIN_CONTAINERS):
            return True
        objects = gc.get_referents(*objects)
    return False
