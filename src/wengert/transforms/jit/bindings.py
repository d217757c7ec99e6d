"""Finds all that a function can reach by name: globals, closure variables, attributes and items."""

from __future__ import annotations

import array
import dataclasses
import operator
import os
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, MutableSequence
from contextvars import ContextVar
from functools import cached_property, partial
from queue import SimpleQueue
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import NamedTuple

import numpy as np

from wengert.core import dlpack
from wengert.core.tree import exact, is_registered
from wengert.tensors.tensor import Tensor
from wengert.utils import bytecode
from wengert.utils.forms import ATOMS
from wengert.utils.packages import is_library, is_standard_or_ours, package_of

_ATOMS = tuple(ATOMS)
_DATA = (*_ATOMS, np.ndarray, np.generic, Tensor, tuple, list, deque, set, Mapping, FunctionType)
_GENERATORS = ("Generator", "RandomState", "BitGenerator", "SeedSequence")
_CONSTRUCTORS = ("__init__", "__post_init__")
# Code that uses these may read any attribute or global.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "globals", "eval"}
MISSING = object()


class Watched:
    """A class of ours whose instances hold the user's code or state, so that all their attributes are followed."""

    _overridable: tuple[str, ...] = ()  # the methods of a user's subclass that our code calls


class Binding(NamedTuple):
    """The `value` that `read` gave when it was found. `owner` and `key` say where it is stored."""

    name: str
    owner: object
    key: Hashable
    read: Callable[[], object]
    value: object

    @property
    def place(self) -> tuple[int, Hashable]:
        """Equal for bindings that read the same thing, by whatever name it was reached."""
        return id(self.owner), self.key if isinstance(self.key, _ATOMS) else id(self.key)

    def current(self) -> object:
        try:
            return self.read()
        except (LookupError, ValueError):  # a list has shrunk, or a closure's variable has no value
            return MISSING

    def holds(self) -> bool:
        now = self.current()
        return now is self.value or (isinstance(now, _ATOMS) and exact(now) == exact(self.value))

    def restore(self) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.key] = self.value
        elif isinstance(self.owner, MutableSequence) and isinstance(self.key, int):
            operator.setitem(self.owner, self.key, self.value)
        elif isinstance(self.owner, CellType):
            self.owner.cell_contents = self.value
        elif isinstance(self.key, str) and not isinstance(self.owner, MappingProxyType):
            object.__setattr__(self.owner, self.key, self.value)


class Item(NamedTuple):
    """An object is reached as an item of the container with this id."""

    container: int
    key: Hashable


class Method(NamedTuple):
    """An object is reached as the `self` of its built-in method of this name."""

    name: str


# How code gets at an object: by a "variable" or an ".attribute", as said above, or in a way that is not known.
Route = str | Item | Method | None


class Bindings:
    """What is reachable from `roots` through the user's code, apart from the `opaque` code.

    Of the user's objects it follows the attributes that this code mentions. A library's code is not read, so all
    attributes of a library's object count, but not those of further library objects behind it.
    """

    def __init__(self, roots: Mapping[str, object], opaque: Collection[CodeType] = ()) -> None:
        self.found: list[Binding] = []
        self.unbound: list[Binding] = []  # names that the code might bind for the first time
        self.tensors: list[Tensor] = []
        self.keys: list[tuple[Tensor, object]] = []  # tensors that are keys or members, each with its dict or set
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.lists: list[object] = []
        self.generators: list[object] = []  # of random numbers
        self.iterators: list[tuple[str, Iterator[object]]] = []
        self.codes: list[CodeType] = []  # the user's, with the functions nested in them
        self.names: set[str] = set()  # that this code mentions
        self.libraries: set[str] = set()  # the modules of all other code
        self.routes: dict[int, set[Route]] = defaultdict(set)  # by the id of the object
        self._opaque = opaque
        self._owners: list[tuple[str, object, set[str]]] = []  # each with the attributes that have been followed
        self._seen: dict[int, object] = {}
        self._pending: list[tuple[str, object, Route]] = []
        # The user's own package may be installed. Another library's array, passed as an argument, is only data.
        code_roots = [root for root in roots.values() if not hasattr(type(root), "__array__")]
        self._own_packages = {package_of(getattr(root, "__module__", None)) for root in code_roots}
        self.add(roots)

    def add(self, roots: Mapping[str, object]) -> None:
        self._pending += [(name, root, None) for name, root in roots.items()]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for owner in self._owners:  # more code may have brought more names
                self._follow_attributes(*owner)

    @property
    def reflects(self) -> bool:
        """Whether the code may read an attribute or a global that it does not name."""
        return not self.names.isdisjoint(_REFLECTION)

    def mention(self, functions: Collection[Callable[..., object]]) -> bool:
        """Whether the code names one of them, or holds it under another name."""
        return any(f.__name__ in self.names or any(x.value is f for x in self.found) for f in functions)

    def _bind(self, name: str, owner: object, key: Hashable, read: Callable[[], object], route: Route = None) -> None:
        try:
            self.found.append(Binding(name, owner, key, read, value := read()))
        except ValueError:  # a closure's variable that has no value yet
            self.unbound.append(Binding(name, owner, key, read, MISSING))
            return
        if not isinstance(value, _ATOMS):
            self._pending.append((name, value, route))
        if isinstance(value, type):  # a class that is named may be instantiated
            self._follow(name, *[vars(cls).get(method) for cls in value.__mro__ for method in _CONSTRUCTORS])

    def _bind_attribute(self, name: str, owner: object, key: str, route: Route = None) -> None:
        self._bind(name, owner, key, partial(getattr, owner, key, MISSING), route)

    def _follow(self, name: str, *objects: object) -> None:
        self._pending += [(name, x, None) for x in objects if not isinstance(x, _ATOMS)]

    def _is_users(self, module_name: str | None) -> bool:
        is_own = package_of(module_name) in self._own_packages and not is_standard_or_ours(module_name)
        if is_own or not is_library(module_name):
            return True
        self.libraries.add(module_name or "")
        return False

    def _visit(self, name: str, x: object, route: Route) -> None:
        self.routes[id(x)].add(route)
        if id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, Tensor):
            self.tensors.append(x)
        elif isinstance(x, FunctionType):
            self._visit_function(name, x)
        elif isinstance(x, MethodType):
            self._follow("self", x.__self__)
            self._follow(name, x.__func__)
        elif isinstance(x, partial):
            self._follow(name, x.func, x.args, x.keywords)
        elif isinstance(x, property | cached_property | staticmethod | classmethod):
            self._follow(name, *[getattr(x, part, None) for part in ("fget", "fset", "func", "__func__")])
        elif is_generator(x):
            self.generators.append(x)
        elif isinstance(x, ModuleType):
            self._is_users(x.__name__)
            if x is not sys and package_of(x.__name__) != "wengert":
                self._owners.append((name, x, set()))
        elif isinstance(x, type):
            self._visit_class(name, x)
        else:
            self._visit_contents(name, x)
            self._visit_instance(name, x)

    def _visit_function(self, name: str, f: FunctionType) -> None:
        self._follow(name, getattr(f, "__wrapped__", None))
        if f in (os.getenv, os.path.expandvars):
            self._follow("os.environ", os.environ)
        if f.__code__ in self._opaque:
            return
        if not self._is_users(f.__globals__.get("__name__")):  # a wrapper, such as a hook's, may hold the user's code
            self._follow(name, *filter(callable, map(_contents, f.__closure__ or ())))
            self._follow(name, vars(f).get("registry"))  # the overloads of `singledispatch`
            return
        self.codes += (codes := list(_nested(f.__code__, self._opaque)))
        names = {text for code in codes for text in (*code.co_names, *code.co_consts) if isinstance(text, str)}
        self.names |= names
        self._owners.append((name, f, set()))
        # Reloading a module in a notebook replaces these in the old function.
        for part in filter(partial(getattr, f), ("__code__", "__defaults__", "__kwdefaults__")):
            self._bind_attribute(f"{name}.{part}", f, part)
        for variable, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            if not self._opaque or any(bytecode.uses_free_variable(code, variable) for code in codes):
                self._bind(variable, cell, None, partial(getattr, cell, "cell_contents"), variable)
        for module in names & sys.modules.keys():  # it may be imported inside the function
            self._follow(module, sys.modules[module])
        for variable in names & f.__globals__.keys():
            self._bind(variable, f.__globals__, variable, partial(f.__globals__.get, variable, MISSING), variable)
        for space in (f.__globals__, vars(f)):
            for key in names - space.keys():
                self.unbound.append(Binding(key, space, key, partial(space.get, key, MISSING), MISSING))

    def _visit_class(self, name: str, cls: type) -> None:
        if self._is_users(cls.__module__):
            self._owners.append((name, cls, set()))
            self.names.update(cls._overridable if issubclass(cls, Watched) else ())
            self._bind(f"the attributes of {name}", cls, len, vars(cls).__len__)
            for base in cls.__bases__:
                self._follow(base.__name__, base)

    def _visit_contents(self, name: str, x: object) -> None:
        if isinstance(x, tuple):
            parts = [(n, part) for n, part in enumerate(x) if not isinstance(part, _ATOMS)]
            self._pending += [(f"{name}[{n}]", part, Item(id(x), n)) for n, part in parts]
        elif isinstance(x, list | deque):
            self.lists.append(x)
            self._bind(f"the length of {name}", x, len, x.__len__)
            for n in range(len(x)):
                self._bind(f"{name}[{n}]", x, n, partial(x.__getitem__, n), Item(id(x), n))
        elif isinstance(x, dict | MappingProxyType):  # any other mapping keeps its items in its attributes
            self._bind(f"the keys of {name}", x, len, partial(_has_keys, x, list(x)) if len(x) > 1 else x.__len__)
            self._visit_keys(f"a key of {name}", x)
            for key in list(x):
                item = Item(id(x), key if isinstance(key, _ATOMS) else id(key))
                self._bind(f"{name}[{key!r:.40}]", x, key, partial(x.get, key, MISSING), item)
        elif isinstance(x, set | frozenset):
            self._bind(name, x, None, partial(x.__eq__, frozenset(x)))
            self._visit_keys(f"a member of {name}", x)
        elif isinstance(x, np.ndarray):
            self.arrays.append((name, x))
            self._follow(name, *(x.flat if x.dtype == object else ()))
        elif isinstance(x, bytearray | array.array | memoryview):
            self._bind(f"the contents of {name}", x, None, partial(bytes, x))
        elif isinstance(x, weakref.ref):
            self._bind(name, x, None, x)
        elif isinstance(x, SimpleQueue):
            self._bind(f"the length of {name}", x, None, x.qsize)
        elif isinstance(x, ContextVar):
            self._bind(name, x, None, partial(x.get, MISSING))
        elif isinstance(x, Iterator):
            self.iterators.append((name, x))

    def _visit_keys(self, name: str, container: Collection[object]) -> None:
        keys = list(container)
        self._follow(name, *keys)
        self.keys += [(key, container) for key in keys if isinstance(key, Tensor)]

    def _visit_instance(self, name: str, x: object) -> None:
        if _is_namespace(x) or self._is_users(type(x).__module__):
            self._owners.append((name, x, set()))
            self._follow(name, type(x))
            count = (lambda: len(vars(x))) if isinstance(x, threading.local) else getattr(x, "__dict__", ()).__len__
            self._bind(f"the attributes of {name}", x, len, count)
            return
        if callable(x):
            self._is_users(getattr(x, "__module__", None))  # a built-in function's module is not that of its class
            if "__wrapped__" in getattr(x, "__dict__", {}):
                self._bind_attribute(name, x, "__wrapped__")
            self._pending.append((name, getattr(x, "__self__", None), Method(str(getattr(x, "__name__", "")))))
        if package_of(type(x).__module__) not in ("wengert", "builtins"):
            self._owners.append((name, x, set()))
            if hasattr(type(x), "__array__") and not isinstance(x, np.ndarray | np.generic):  # such as a data frame
                self._bind(f"the contents of {name}", x, None, partial(_contents_as_bytes, x))

    def _follow_attributes(self, name: str, owner: object, followed: set[str]) -> None:
        namespace: Mapping[str, object] = getattr(owner, "__dict__", {})
        is_instance = not isinstance(owner, ModuleType | type | FunctionType)
        classes = type(owner).__mro__ if is_instance else ()
        slots = {key for cls in classes for key, x in vars(cls).items() if isinstance(x, MemberDescriptorType)}
        is_record = isinstance(owner, Watched) or dataclasses.is_dataclass(owner) or is_registered(owner)
        takes_all = is_instance and (is_record or self.reflects)
        module = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__ if is_instance else None
        is_foreign = module is not None and not _is_namespace(owner) and not self._is_users(module)
        if is_foreign and isinstance(owner, ModuleType):
            self._follow_library_module(name, owner, followed)
            return
        for key in (namespace.keys() | slots) - followed:
            is_named = key in self.names
            is_special = isinstance(owner, type) and _is_special_method(key, namespace[key])
            if is_named or is_special or (self._is_state(namespace.get(key)) if is_foreign else takes_all):
                followed.add(key)
                route = f".{key}" if is_named and not is_foreign else None
                if key in slots or isinstance(owner, threading.local):  # each thread has a namespace of its own
                    self._bind_attribute(f"{name}.{key}", owner, key, route)
                else:
                    self._bind(f"{name}.{key}", namespace, key, partial(namespace.get, key, MISSING), route)

    def _is_state(self, x: object) -> bool:
        """Whether an attribute of a library's object is data or the user's code, and not more of the library."""
        return isinstance(x, _DATA) or is_generator(x) or self._is_users(type(x).__module__)

    def _follow_library_module(self, name: str, module: ModuleType, followed: set[str]) -> None:
        """Guard a library module's data, such as `os.environ`. Assume that its functions are never rebound."""
        namespace = vars(module)
        for key in (namespace.keys() & self.names) - followed:
            followed.add(key)
            if callable(value := namespace[key]) or isinstance(value, ModuleType):
                self._follow(f"{name}.{key}", value)
            elif not key.startswith("_"):
                self._bind(f"{name}.{key}", namespace, key, partial(namespace.get, key, MISSING))


def is_generator(x: object) -> bool:
    """Whether `x` is a random generator, of Python's or NumPy's, that has a state."""
    module = sys.modules.get("numpy.random")
    classes = [getattr(module, name) for name in _GENERATORS] if module is not None else []
    return isinstance(x, tuple(classes)) or (isinstance(x, random.Random) and not isinstance(x, random.SystemRandom))


def _has_keys(mapping: Mapping[object, object], keys: list[object]) -> bool:
    """Their order counts too, since code may iterate."""
    return len(mapping) == len(keys) and all(map(operator.is_, mapping, keys))


def _is_namespace(x: object) -> bool:
    return isinstance(x, Watched | SimpleNamespace | threading.local) or type(x).__module__ == "argparse"


def _is_special_method(key: str, value: object) -> bool:
    return key.startswith("__") and key not in _CONSTRUCTORS and callable(value)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _contents_as_bytes(x: object) -> bytes | str:
    values = dlpack.as_array(x)
    return repr(values.tolist()) if values.dtype == object else values.tobytes()


def _nested(code: CodeType, opaque: Collection[CodeType]) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant not in opaque:
            yield from _nested(constant, opaque)
