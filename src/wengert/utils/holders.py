"""Which objects hold others, and the form by which each such holder comes apart.

Unlike a tree, a holder may be any object: a function, a method, a set, or an instance of any class.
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

from wengert.utils.forms import (
    ATOMS,
    ArrayForm,
    Copyable,
    DictForm,
    Form,
    Immutable,
    PartialForm,
    ProxyForm,
    Sealed,
    SequenceForm,
    SetForm,
    WeakForm,
)
from wengert.utils.function_form import FunctionForm
from wengert.utils.packages import is_library, package_of

__all__ = ["ATOMS", "INSTANCE", "form_of", "is_plain_data", "register"]

T = TypeVar("T")
_PYTHON_CLASS, _CLASS_FLAGS = 1 << 9, 1 << 9 | 1 << 8  # allocated on the heap, and not immutable
_STANDARD_HOLDERS = (Namespace, ChainMap, UserDict, UserList, Queue)


INSTANCE, _SEALED = Form[object](), Sealed()
_forms: dict[type, Form[object]] = {}


def register(cls: type[T], form: Form[T]) -> None:
    _forms[cls] = cast("Form[object]", form)
    _form_of_class.cache_clear()


def form_of(x: object) -> Form[object] | None:
    """None for an object that holds nothing of the user's, or is shared by the whole program, as a logger is."""
    cls: type = type(x)
    return None if cls is FunctionType and _is_published(cast("FunctionType", x)) else _form_of_class(cls)


def _is_published(f: FunctionType) -> bool:
    """Whether `f` is a top-level function of a library, such as `nn.relu`."""
    return is_library(f.__module__) and getattr(sys.modules.get(f.__module__), f.__qualname__, None) is f


@lru_cache(maxsize=1024)
def _form_of_class(cls: type) -> Form[object] | None:
    if cls in ATOMS or issubclass(cls, type | ModuleType | np.generic):
        return None
    if known := [form for base, form in _forms.items() if issubclass(cls, base)]:
        return known[0]
    is_callable, package = any("__call__" in vars(base) for base in cls.__mro__), package_of(cls.__module__)
    if any(base.__flags__ & _CLASS_FLAGS != _PYTHON_CLASS for base in cls.__mro__[:-1]):
        is_holder = (
            is_callable or issubclass(cls, Iterator | Collection) or cls.__flags__ & _CLASS_FLAGS == _PYTHON_CLASS
        )
        return _SEALED if is_holder else None
    if package == "wengert":
        return INSTANCE if is_callable else None
    return INSTANCE if package not in sys.stdlib_module_names or issubclass(cls, _STANDARD_HOLDERS) else None


def _method(_: MethodType, parts: list[object]) -> MethodType:
    return MethodType(cast("Callable[..., object]", parts[0]), parts[1])


def _cached(x: _lru_cache_wrapper[object], parts: list[object]) -> object:
    return lru_cache(**x.cache_parameters())(cast("Callable[..., object]", parts[0]))


register(list, SequenceForm())
register(deque, SequenceForm())
register(dict, DictForm())
register(set, SetForm())
register(SimpleNamespace, Copyable())
register(np.ndarray, ArrayForm())
register(FunctionType, FunctionForm())
register(tuple, Immutable[tuple[object, ...]](lambda x, parts: tuple.__new__(type(x), parts)))
register(frozenset, Immutable[frozenset[object]](lambda x, parts: type(x)(parts), has_names=False))
register(MappingProxyType, ProxyForm())
register(MethodType, Immutable(_method, "__func__", "__self__"))
register(BuiltinMethodType, Immutable(None, "__self__"))
register(MethodWrapperType, Immutable(None, "__self__"))
register(partial, PartialForm())
register(weakref.ref, WeakForm(lambda _, parts: weakref.ref(parts[0])))
register(weakref.ProxyType, WeakForm(lambda _, parts: weakref.proxy(parts[0])))
register(weakref.CallableProxyType, WeakForm(lambda _, parts: weakref.proxy(parts[0])))
register(_lru_cache_wrapper, Immutable(_cached, "__wrapped__"))

_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})


def is_plain_data(x: object) -> bool:
    """Whether `x` is built-in containers of numbers, strings and their arrays. It is quick even for a large table."""
    if type(x) not in _CONTAINERS and type(x) is not np.ndarray:
        return False
    level: Sequence[object] = [x]
    for _ in range(5):  # deeper data, or a cycle, is left to the caller's own search
        others = set(map(type, level)) - ATOMS
        if not all(cls in _CONTAINERS or issubclass(cls, np.ndarray | np.generic) for cls in others):
            return False
        if not others <= _CONTAINERS and any(isinstance(y, np.ndarray) and y.dtype == object for y in level):
            return False
        if others.isdisjoint(_CONTAINERS):
            return True
        level = gc.get_referents(*level)
    return False
