"""Looking inside objects that hold others, and copying such a holder with some of its parts replaced.

Unlike a tree, a holder may be any object: a function, a method, a set, or an instance of any class.
"""

from __future__ import annotations

import copy
import gc
import sys
import weakref
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from queue import Queue
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import cast

import numpy as np

from wengert.core.attributes import attributes_of, set_attributes
from wengert.core.packages import is_library, package_of
from wengert.core.tree import Tree
from wengert.core.variables import uses_of

ATOMS: frozenset[type] = frozenset({bool, int, float, complex, str, bytes, type(None)})
Key = str | int  # of a part: an attribute's name or an item's position
Changes = Mapping[Key, object]

_PYTHON_CLASS, _CLASS_FLAGS = 1 << 9, 1 << 9 | 1 << 8  # allocated on the heap, and not immutable
_STANDARD_HOLDERS = (Namespace, ChainMap, UserDict, UserList, Queue)


class Form:
    """How one class of holder comes apart. This base class serves instances of classes that are written in Python.

    A copy is made in two steps, so that its parts may refer back to it: `start`, and then `finish`.
    """

    has_names = True  # whether a part has the same key in every process
    owns = True  # or else it only refers to its parts

    def attributes(self, x: Tree) -> dict[str, object]:
        return attributes_of(x)

    def items(self, x: Tree) -> list[object]:
        return []

    def set_attributes(self, x: Tree, values: Mapping[str, object]) -> None:
        set_attributes(x, values)

    def set_items(self, x: Tree, items: list[Tree]) -> None:
        raise NotImplementedError

    def parts(self, x: object) -> dict[Key, object]:
        return dict(chain(enumerate(self.items(x)), self.attributes(x).items()))

    def label(self, key: Key, parts: Changes) -> str:
        """The step to a part, as one would write it."""
        return f"[{key}]" if isinstance(key, int) else f".{key.strip('._') if key.endswith('__') else key.lstrip('.')}"

    def can_copy(self, x: Tree, keys: Collection[Key]) -> bool:
        return not hasattr(type(x), "__del__")  # or else the copy would release the original's resources

    def start(self, x: Tree, keys: Collection[Key]) -> object:
        """A copy in which the parts at `keys` are yet to be replaced, or None if the holder is immutable."""
        new = object.__new__(type(x))
        set_attributes(new, attributes_of(x))
        return new

    def finish(self, x: Tree, started: object, changes: Changes) -> object:
        if any(isinstance(key, int) for key in changes):
            self.set_items(started, [changes.get(n, item) for n, item in enumerate(self.items(x))])
        self.set_attributes(started, {key: part for key, part in changes.items() if isinstance(key, str)})
        return started


class _Copyable(Form):
    def start(self, x: Tree, keys: Collection[Key]) -> object:
        return copy.copy(x)


class _Sequence(_Copyable):
    def attributes(self, x: Tree) -> dict[str, object]:
        return {} if type(x) is list else attributes_of(x)

    def items(self, x: Tree) -> list[object]:
        return list(x)

    def set_items(self, x: Tree, items: list[Tree]) -> None:
        x.clear()
        x.extend(items)


class _Set(_Sequence):
    has_names = False

    def set_items(self, x: Tree, items: list[Tree]) -> None:
        x.clear()
        x.update(items)


class _Dict(_Copyable):
    """Keys and values take turns as its items."""

    def items(self, x: Tree) -> list[object]:
        return list(chain.from_iterable(x.items()))

    def set_items(self, x: Tree, items: list[Tree]) -> None:
        x.clear()
        for key, value in zip(items[::2], items[1::2], strict=True):
            x[key] = value

    def label(self, key: Key, parts: Changes) -> str:
        if isinstance(key, str):
            return super().label(key, parts)
        if key % 2 == 0:
            return f"[key{key // 2}]"
        return f"[{parts[key - 1]!r}]" if type(parts[key - 1]) in ATOMS else f"[value{key // 2}]"


class _Array(_Copyable):
    def items(self, x: Tree) -> list[object]:
        return list(x.flat) if x.dtype == object else []

    def set_items(self, x: Tree, items: list[Tree]) -> None:
        for index, item in zip(np.ndindex(x.shape), items, strict=True):
            x[index] = item


class Immutable(Form):
    """A holder that is made from its parts: `make(x, parts)`. Those are the attributes `names`, or else its items."""

    def __init__(self, make: Callable[[Tree, list[Tree]], object] | None, *names: str, has_names: bool = True) -> None:
        self.make, self.names, self.has_names = make, names, has_names

    def attributes(self, x: Tree) -> dict[str, object]:
        return {name: getattr(x, name) for name in self.names}

    def items(self, x: Tree) -> list[object]:
        return [] if self.names else list(x)

    def can_copy(self, x: Tree, keys: Collection[Key]) -> bool:
        return self.make is not None

    def start(self, x: Tree, keys: Collection[Key]) -> object:
        return None

    def finish(self, x: Tree, started: object, changes: Changes) -> object:
        assert self.make is not None
        return self.make(x, [changes.get(key, part) for key, part in self.parts(x).items()])


class _Weak(Immutable):
    owns = False

    def items(self, x: Tree) -> list[object]:
        with suppress(ReferenceError):
            return [x() if issubclass(type(x), weakref.ref) else x.__repr__.__self__]
        return []


class _Proxy(_Dict):
    def start(self, x: Tree, keys: Collection[Key]) -> object:
        return None

    def attributes(self, x: Tree) -> dict[str, object]:
        return {}

    def finish(self, x: Tree, started: object, changes: Changes) -> object:
        return MappingProxyType(cast("dict[object, object]", super().finish(x, {}, changes)))


class _Partial(Form):
    """Its items are its positional arguments, and its attributes the function and the keyword arguments."""

    def attributes(self, x: Tree) -> dict[str, object]:
        return {"__func__": x.func, **x.keywords}

    def items(self, x: Tree) -> list[object]:
        return list(x.args)

    def start(self, x: Tree, keys: Collection[Key]) -> object:
        return None

    def finish(self, x: Tree, started: object, changes: Changes) -> object:
        keywords = {name: changes.get(name, value) for name, value in x.keywords.items()}
        args = [changes.get(n, value) for n, value in enumerate(x.args)]
        new = partial.__new__(type(x), cast("Tree", changes.get("__func__", x.func)), *args, **keywords)
        vars(new).update(vars(x))
        return new


# A module's live globals, behind a few that differ for one function. Python takes only a dict for globals.
_Globals = type("_Globals", (ChainMap, dict), {})


class _Function(Form):
    """Its attributes are its variables: the defaults, the closure and, unless it is a library's, the globals it loads.

    The function's own attributes, such as `__wrapped__`, come with a dot before their names.
    """

    def attributes(self, x: Tree) -> dict[str, object]:
        found, scope = _defaults(x) | (x.__kwdefaults__ or {}), x.__globals__
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
        if not is_library(scope.get("__name__")):
            found |= {name: scope[name] for name in uses_of(x.__code__).globals if name in scope}
        # `__wrapped__` comes first, so that no path depends on what a decorator calls its variables.
        return {f".{name}": value for name, value in vars(x).items()} | found

    def can_copy(self, x: Tree, keys: Collection[Key]) -> bool:
        uses = uses_of(x.__code__)
        return not (uses.writes_globals and any(key in uses.globals for key in keys))

    def start(self, x: Tree, keys: Collection[Key]) -> object:
        pairs = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
        cells = tuple(CellType() if name in keys else cell for name, cell in pairs)
        scope = x.__globals__
        if any(key in uses_of(x.__code__).globals for key in keys):
            scope = copy.copy(scope) if type(scope) is _Globals else _Globals({}, scope)
        f = FunctionType(x.__code__, scope, x.__name__, x.__defaults__, cells)
        f.__kwdefaults__, f.__module__, f.__qualname__ = copy.copy(x.__kwdefaults__), x.__module__, x.__qualname__
        vars(f).update(vars(x))
        return f

    def set_attributes(self, x: Tree, values: Mapping[str, object]) -> None:
        cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
        for name, value in values.items():
            if name in cells:
                cells[name].cell_contents = value
            elif name in (defaults := _defaults(x)):
                x.__defaults__ = tuple((defaults | {name: value}).values())
            elif name.startswith("."):
                setattr(x, name[1:], value)
            else:
                (x.__kwdefaults__ if name in (x.__kwdefaults__ or ()) else x.__globals__)[name] = value


def _defaults(f: FunctionType) -> dict[str, object]:
    code, values = f.__code__, f.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(values) : code.co_argcount], values, strict=True))


class _Sealed(Form):
    """A holder that is written in C, such as an iterator. The garbage collector knows its parts."""

    has_names = False

    def items(self, x: Tree) -> list[object]:
        return gc.get_referents(x)

    def can_copy(self, x: Tree, keys: Collection[Key]) -> bool:
        return False


INSTANCE, _SEALED = Form(), _Sealed()
_forms: dict[type | tuple[type, ...], Form] = {
    (list, deque): _Sequence(),
    dict: _Dict(),
    set: _Set(),
    SimpleNamespace: _Copyable(),
    np.ndarray: _Array(),
    FunctionType: _Function(),
    tuple: Immutable(lambda x, parts: tuple.__new__(type(x), parts)),
    frozenset: Immutable(lambda x, parts: type(x)(parts), has_names=False),
    MappingProxyType: _Proxy(),
    MethodType: Immutable(lambda _, parts: MethodType(*parts), "__func__", "__self__"),
    (BuiltinMethodType, MethodWrapperType): Immutable(None, "__self__"),
    partial: _Partial(),
    weakref.ref: _Weak(lambda _, parts: weakref.ref(*parts)),
    weakref.ProxyTypes: _Weak(lambda _, parts: weakref.proxy(*parts)),
    type(lru_cache(len)): Immutable(lambda x, parts: lru_cache(**x.cache_parameters())(*parts), "__wrapped__"),
}


def register(cls: type, form: Form) -> None:
    _forms[cls] = form
    _form_of_class.cache_clear()


def form_of(x: object) -> Form | None:
    """None for an object that holds nothing of the user's, or is shared by the whole program, as a logger is."""
    cls: type = type(x)
    return None if cls is FunctionType and _is_published(cast("FunctionType", x)) else _form_of_class(cls)


def _is_published(f: FunctionType) -> bool:
    """Whether `f` is a top-level function of a library, such as `nn.relu`."""
    return is_library(f.__module__) and getattr(sys.modules.get(f.__module__), f.__qualname__, None) is f


@lru_cache(maxsize=1024)
def _form_of_class(cls: type) -> Form | None:
    if cls in ATOMS or issubclass(cls, type | ModuleType | np.generic):
        return None
    if known := [form for bases, form in _forms.items() if issubclass(cls, bases)]:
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
