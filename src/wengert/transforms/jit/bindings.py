"""Finds the Python state that a function can reach: globals, closure variables, attributes and items.

The search does not run the function. It starts from the function object, follows the names that the bytecode mentions,
and records a `Binding` for each value that it reads on the way. `assumptions.py` turns those bindings into guards,
which make `jit` trace the function again when a value has changed.
"""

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
from wengert.core.exact_comparison import exact
from wengert.core.tree import is_registered
from wengert.tensors.tensor import Tensor
from wengert.utils import bytecode
from wengert.utils.holder_adapters import ATOMIC_TYPES
from wengert.utils.packages import is_library, is_standard_or_ours, package_of

_ATOMS = tuple(ATOMIC_TYPES)  # Immutable types with nothing inside to search, such as numbers and strings.
# The attributes of a library's object are followed if they have one of these types.
_DATA_TYPES = (*_ATOMS, np.ndarray, np.generic, Tensor, tuple, list, deque, set, Mapping, FunctionType)
_NUMPY_GENERATOR_CLASSES = ("Generator", "RandomState", "BitGenerator", "SeedSequence")
_CONSTRUCTORS = ("__init__", "__post_init__")
# Code that mentions one of these names may read any attribute or global.
_REFLECTION_NAMES = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "globals", "eval"}
MISSING = object()  # The value of a name that is not bound.


class Guarded:
    """The base of wengert's classes that hold user code or state, such as `Module`. `jit` guards every attribute."""

    # The methods that wengert calls on a user's subclass. They are searched even if the user's code never names them.
    _overridable: tuple[str, ...] = ()


class Binding(NamedTuple):
    """A variable, attribute or item, with the value that it had before tracing.

    A binding may also stand for a property of a container, such as its length.

    Attributes:
        name: The name in messages, such as "self.layers[0]".
        owner: The namespace, container, closure cell or object that stores the value.
        key: The key, index or attribute name in `owner`. A binding for the size or the keys of `owner` has `len` here.
        read: Returns the current value.
        value: The value that `read` returned during the search.
    """

    name: str
    owner: object
    key: Hashable
    read: Callable[[], object]
    value: object

    @property
    def location(self) -> tuple[int, Hashable]:
        """A key that is equal for bindings of the same storage, whatever their names."""
        return id(self.owner), self.key if isinstance(self.key, _ATOMS) else id(self.key)

    def current(self) -> object:
        try:
            return self.read()
        except (LookupError, ValueError):  # A list has shrunk, or a closure variable has no value.
            return MISSING

    def holds(self) -> bool:
        """Return whether the value is still the same object, or an equal number or string of the same type."""
        current = self.current()
        return current is self.value or (isinstance(current, _ATOMS) and exact(current) == exact(self.value))

    def restore(self) -> None:
        """Write the recorded value back, if `owner` allows that."""
        if isinstance(self.owner, dict):
            self.owner[self.key] = self.value
        elif isinstance(self.owner, MutableSequence) and isinstance(self.key, int):
            operator.setitem(self.owner, self.key, self.value)
        elif isinstance(self.owner, CellType):
            self.owner.cell_contents = self.value
        elif isinstance(self.key, str) and not isinstance(self.owner, MappingProxyType):
            object.__setattr__(self.owner, self.key, self.value)


class ItemAccess(NamedTuple):
    """The code accesses an object as `container[key]`."""

    container_id: int
    key: Hashable


class MethodAccess(NamedTuple):
    """The code accesses an object through a bound built-in method, as after `append = log.append`."""

    name: str


# How the code accesses an object. A string is a variable ("x") or an attribute (".x"), and None means unknown.
Access = str | ItemAccess | MethodAccess | None


class Bindings:
    """The bindings and objects that the user's code can reach from `roots`.

    On an object of the user's, the search follows the attributes that the user's code mentions. The search does not
    read library code, so on a library's object it follows all attributes, except those that hold more library objects.

    Args:
        roots: The objects to start from, by the names that messages give them.
        skipped_code: Code that the search must not read.

    Attributes:
        bound: The bindings that have a value.
        unbound: The names that have no value yet, and that the code might assign to.
        tensors: The reachable tensors.
        tensor_keys: The tensors that are keys of a dict or members of a set, each with that container.
        arrays: The reachable NumPy arrays, each with its name.
        lists: The reachable lists and deques.
        random_generators: The reachable random generators of Python and NumPy.
        iterators: The reachable iterators, each with its name.
        codes: The user's code objects, including those of nested functions.
        names: The names and string constants that `codes` mention.
        libraries: The names of the modules of all other reachable code.
        accesses: By the id of each reachable object, the ways in which the code accesses that object.
    """

    def __init__(self, roots: Mapping[str, object], skipped_code: Collection[CodeType] = ()) -> None:
        self.bound: list[Binding] = []
        self.unbound: list[Binding] = []
        self.tensors: list[Tensor] = []
        self.tensor_keys: list[tuple[Tensor, object]] = []
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.lists: list[object] = []
        self.random_generators: list[object] = []
        self.iterators: list[tuple[str, Iterator[object]]] = []
        self.codes: list[CodeType] = []
        self.names: set[str] = set()
        self.libraries: set[str] = set()
        self.accesses: dict[int, set[Access]] = defaultdict(set)
        self._skipped_code = skipped_code
        # The objects whose attributes are followed, each with its name and the attributes that are already done.
        self._owners: list[tuple[str, object, set[str]]] = []
        self._visited: dict[int, object] = {}  # It keeps the objects alive, so that no id is reused.
        self._pending: list[tuple[str, object, Access]] = []
        # The packages of the roots count as the user's code, even if they are installed like libraries. A root that is
        # another library's array is only data, so its package does not count.
        code_roots = [root for root in roots.values() if not hasattr(type(root), "__array__")]
        self._own_packages = {package_of(getattr(root, "__module__", None)) for root in code_roots}
        self.add(roots)

    def add(self, roots: Mapping[str, object]) -> None:
        """Extend the search to further roots."""
        self._pending += [(name, root, None) for name, root in roots.items()]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for owner in self._owners:  # Newly found code may mention more attributes of a known object.
                self._follow_attributes(*owner)

    @property
    def uses_reflection(self) -> bool:
        """Whether the code may read an attribute or a global that it does not name."""
        return not self.names.isdisjoint(_REFLECTION_NAMES)

    def mentions_any(self, functions: Collection[Callable[..., object]]) -> bool:
        """Return whether the code names one of `functions`, or reaches one under another name."""
        return any(f.__name__ in self.names or any(x.value is f for x in self.bound) for f in functions)

    def _bind(self, name: str, owner: object, key: Hashable, read: Callable[[], object], access: Access = None) -> None:
        """Record a binding, and queue its value for a visit."""
        try:
            value = read()
        except ValueError:  # A closure variable has no value yet.
            self.unbound.append(Binding(name, owner, key, read, MISSING))
            return
        self.bound.append(Binding(name, owner, key, read, value))
        if not isinstance(value, _ATOMS):
            self._pending.append((name, value, access))
        if isinstance(value, type):  # The code may instantiate a class that it names.
            self._follow(name, *[vars(cls).get(method) for cls in value.__mro__ for method in _CONSTRUCTORS])

    def _bind_attribute(self, name: str, owner: object, key: str, access: Access = None) -> None:
        self._bind(name, owner, key, partial(getattr, owner, key, MISSING), access)

    def _follow(self, name: str, *objects: object) -> None:
        """Queue `objects` for a visit, without recording a binding."""
        self._pending += [(name, x, None) for x in objects if not isinstance(x, _ATOMS)]

    def _is_user_module(self, module_name: str | None) -> bool:
        """Return whether a module is the user's code. If it is not, add it to `libraries`."""
        is_own = package_of(module_name) in self._own_packages and not is_standard_or_ours(module_name)
        if is_own or not is_library(module_name):
            return True
        self.libraries.add(module_name or "")
        return False

    def _visit(self, name: str, x: object, access: Access) -> None:
        self.accesses[id(x)].add(access)
        if id(x) in self._visited:
            return
        self._visited[id(x)] = x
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
        elif _is_random_generator(x):
            self.random_generators.append(x)
        elif isinstance(x, ModuleType):
            self._is_user_module(x.__name__)  # This records a library.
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
        if f.__code__ in self._skipped_code:
            return
        if not self._is_user_module(f.__globals__.get("__name__")):
            # A library's function may wrap the user's code, as a decorator or a hook does.
            self._follow(name, *filter(callable, map(_cell_contents, f.__closure__ or ())))
            self._follow(name, vars(f).get("registry"))  # `singledispatch` keeps its overloads here.
            return
        codes = list(code_with_nested(f.__code__, self._skipped_code))
        self.codes += codes
        names = {text for code in codes for text in (*code.co_names, *code.co_consts) if isinstance(text, str)}
        self.names |= names
        self._owners.append((name, f, set()))
        # Reloading a module in a notebook replaces these attributes of the old function.
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(f, attribute):
                self._bind_attribute(f"{name}.{attribute}", f, attribute)
        for variable, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            # Leave out a variable that `f` only passes on to a nested function that is skipped.
            if not self._skipped_code or any(bytecode.uses_free_variable(code, variable) for code in codes):
                self._bind(variable, cell, None, partial(getattr, cell, "cell_contents"), variable)
        for module in names & sys.modules.keys():  # The function may import the module in its body.
            self._follow(module, sys.modules[module])
        for variable in names & f.__globals__.keys():
            self._bind(variable, f.__globals__, variable, partial(f.__globals__.get, variable, MISSING), variable)
        for namespace in (f.__globals__, vars(f)):
            for key in names - namespace.keys():
                self.unbound.append(Binding(key, namespace, key, partial(namespace.get, key, MISSING), MISSING))

    def _visit_class(self, name: str, cls: type) -> None:
        if self._is_user_module(cls.__module__):
            self._owners.append((name, cls, set()))
            self.names.update(cls._overridable if issubclass(cls, Guarded) else ())
            self._bind(f"the attributes of {name}", cls, len, vars(cls).__len__)
            for base in cls.__bases__:
                self._follow(base.__name__, base)

    def _visit_contents(self, name: str, x: object) -> None:
        """Record the contents of a built-in container, or of a similar object of NumPy or the standard library."""
        if isinstance(x, tuple):
            parts = [(n, part) for n, part in enumerate(x) if not isinstance(part, _ATOMS)]
            self._pending += [(f"{name}[{n}]", part, ItemAccess(id(x), n)) for n, part in parts]
        elif isinstance(x, list | deque):
            self.lists.append(x)
            self._bind(f"the length of {name}", x, len, x.__len__)
            for n in range(len(x)):
                self._bind(f"{name}[{n}]", x, n, partial(x.__getitem__, n), ItemAccess(id(x), n))
        elif isinstance(x, dict | MappingProxyType):  # Any other mapping keeps its items in its attributes.
            self._bind(f"the keys of {name}", x, len, partial(_has_keys, x, list(x)) if len(x) > 1 else x.__len__)
            self._visit_keys(f"a key of {name}", x)
            for key in list(x):
                item = ItemAccess(id(x), key if isinstance(key, _ATOMS) else id(key))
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
        self.tensor_keys += [(key, container) for key in keys if isinstance(key, Tensor)]

    def _visit_instance(self, name: str, x: object) -> None:
        """Arrange to follow the attributes of `x`."""
        if _is_namespace(x) or self._is_user_module(type(x).__module__):
            self._owners.append((name, x, set()))
            self._follow(name, type(x))
            # The `__dict__` of a thread-local object differs between threads, so it is looked up on each read.
            count = (lambda: len(vars(x))) if isinstance(x, threading.local) else getattr(x, "__dict__", ()).__len__
            self._bind(f"the attributes of {name}", x, len, count)
            return
        if callable(x):
            # Record the library of a built-in function, which is not the module of the function's class.
            self._is_user_module(getattr(x, "__module__", None))
            if "__wrapped__" in getattr(x, "__dict__", {}):
                self._bind_attribute(name, x, "__wrapped__")
            self._pending.append((name, getattr(x, "__self__", None), MethodAccess(str(getattr(x, "__name__", "")))))
        if package_of(type(x).__module__) not in ("wengert", "builtins"):
            self._owners.append((name, x, set()))
            if hasattr(type(x), "__array__") and not isinstance(x, np.ndarray | np.generic):  # A data frame, say.
                self._bind(f"the contents of {name}", x, None, partial(_contents_as_bytes, x))

    def _follow_attributes(self, name: str, owner: object, followed: set[str]) -> None:
        """Record the attributes of `owner` that the code may read, apart from those that are in `followed`."""
        namespace: Mapping[str, object] = getattr(owner, "__dict__", {})
        is_instance = not isinstance(owner, ModuleType | type | FunctionType)
        classes = type(owner).__mro__ if is_instance else ()
        slots = {key for cls in classes for key, x in vars(cls).items() if isinstance(x, MemberDescriptorType)}
        # Generic code, such as tree flattening, reads the fields of these objects without naming them.
        is_record = isinstance(owner, Guarded) or dataclasses.is_dataclass(owner) or is_registered(owner)
        follows_all = is_instance and (is_record or self.uses_reflection)
        module = type(owner).__module__ if is_instance else None
        if isinstance(owner, ModuleType):
            module = owner.__name__
        is_from_library = module is not None and not _is_namespace(owner) and not self._is_user_module(module)
        if is_from_library and isinstance(owner, ModuleType):
            self._follow_library_module(name, owner, followed)
            return
        for key in (namespace.keys() | slots) - followed:
            is_named = key in self.names
            is_special = isinstance(owner, type) and _is_special_method(key, namespace[key])
            # A library's code is not searched, so it may read any of its object's data.
            if is_named or is_special or (self._is_state(namespace.get(key)) if is_from_library else follows_all):
                followed.add(key)
                access = f".{key}" if is_named and not is_from_library else None
                if key in slots or isinstance(owner, threading.local):  # Each thread has a namespace of its own.
                    self._bind_attribute(f"{name}.{key}", owner, key, access)
                else:
                    self._bind(f"{name}.{key}", namespace, key, partial(namespace.get, key, MISSING), access)

    def _is_state(self, x: object) -> bool:
        """Return whether `x`, an attribute of a library's object, is data or a user's object, and so is followed."""
        return isinstance(x, _DATA_TYPES) or _is_random_generator(x) or self._is_user_module(type(x).__module__)

    def _follow_library_module(self, name: str, module: ModuleType, followed: set[str]) -> None:
        """Guard a library module's data, such as `os.environ`. Assume that its functions are never rebound."""
        namespace = vars(module)
        for key in (namespace.keys() & self.names) - followed:
            followed.add(key)
            if callable(value := namespace[key]) or isinstance(value, ModuleType):
                self._follow(f"{name}.{key}", value)
            elif not key.startswith("_"):
                self._bind(f"{name}.{key}", namespace, key, partial(namespace.get, key, MISSING))


def _is_random_generator(x: object) -> bool:
    """Return whether `x` is a random generator of Python or NumPy that has a state."""
    module = sys.modules.get("numpy.random")
    classes = [getattr(module, name) for name in _NUMPY_GENERATOR_CLASSES] if module is not None else []
    return isinstance(x, tuple(classes)) or (isinstance(x, random.Random) and not isinstance(x, random.SystemRandom))


def _has_keys(mapping: Mapping[object, object], keys: list[object]) -> bool:
    """Return whether `mapping` has exactly these keys. Their order counts too, because code may iterate over them."""
    return len(mapping) == len(keys) and all(map(operator.is_, mapping, keys))


def _is_namespace(x: object) -> bool:
    """Return whether `x` holds the user's attributes, although its class may be a library's."""
    return isinstance(x, Guarded | SimpleNamespace | threading.local) or type(x).__module__ == "argparse"


def _is_special_method(key: str, value: object) -> bool:
    return key.startswith("__") and key not in _CONSTRUCTORS and callable(value)


def _cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _contents_as_bytes(x: object) -> bytes | str:
    values = dlpack.as_array(x)
    return repr(values.tolist()) if values.dtype == object else values.tobytes()


def code_with_nested(code: CodeType, skipped_code: Collection[CodeType]) -> Iterator[CodeType]:
    """Yield `code` and the code of the functions that are defined in it, at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant not in skipped_code:
            yield from code_with_nested(constant, skipped_code)
