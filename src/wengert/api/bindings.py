"""What a function can reach by name, noted so that a trace of it can tell when it has gone stale."""

from __future__ import annotations

import dataclasses
import dis
import operator
import pickle
import random
import sys
import sysconfig
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import NamedTuple

from wengert.core.tree import exact, is_registered
from wengert.tensors.tensor import Tensor

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_ATOMS = (bool, int, float, complex, str, bytes, type(None))
_REFLECTION = {"getattr", "vars", "__dict__"}  # code that uses these may read any attribute
_DRAWING = {"next", "__next__", "islice", "send"}  # code that uses these may advance any iterator
_PATIENCE = 100  # milliseconds
_MISSING = object()


class Watched:
    """A class of ours whose instances hold the user's code or state, so that all their attributes are followed."""

    _overridable: tuple[str, ...] = ()  # the methods of a user's subclass that our code calls


_NAMESPACES = (Watched, SimpleNamespace, Namespace, threading.local)


class Binding(NamedTuple):
    name: str
    read: Callable[[], object]
    value: object

    @property
    def place(self) -> tuple[Hashable, ...]:
        """Equal for bindings that read the same thing, by whatever name it was reached."""
        function, args = (self.read.func, self.read.args) if isinstance(self.read, partial) else (self.read, ())
        owner = id(getattr(function, "__self__", None))
        return owner, function.__name__, *[x if isinstance(x, _ATOMS) else id(x) for x in args]

    def is_bound(self) -> bool:
        try:
            return self.read() is not _MISSING
        except ValueError:
            return False

    def holds(self) -> bool:
        try:
            now = self.read()
        except (LookupError, ValueError):  # a list has shrunk, or a closure's variable is deleted
            return False
        return now is self.value or (isinstance(now, _ATOMS) and exact(now) == exact(self.value))


class Bindings:
    """The globals, closure variables, attributes and items that are reachable from `roots` through the user's code.

    Only attributes whose names that code mentions are followed. The `opaque` code is left out.
    """

    def __init__(self, roots: Mapping[str, object], opaque: Collection[CodeType] = ()) -> None:
        self._opaque = opaque
        self._ran: set[CodeType] | None = None
        self._has_drawn = False
        self.found: list[Binding] = []
        self.lengths: list[Binding] = []  # of lists, which a function may append to as a side effect
        self.tensors: list[Tensor] = []
        self._generators: list[object] = [getattr(random.random, "__self__", None)]
        self._names: set[str] = set()
        self._iterators: list[tuple[str, Iterator[object], int]] = []  # each with its hint of what is left
        self._unbound: list[Binding] = []  # names that the code might bind for the first time
        self._owners: list[tuple[str, object, set[str]]] = []  # each with the attributes that have been followed
        self._seen: dict[int, object] = {}
        self._own_packages = {_package(getattr(root, "__module__", None)) for root in roots.values()} - {"wengert"}
        self._pending = list(roots.items())
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for owner in self._owners:  # more code may have brought more names
                self._follow_attributes(*owner)
        self._random_states = self._states()
        self._seen.clear()
        self._owners.clear()
        self._prepare()

    def _prepare(self) -> None:
        self._all = self.found + self.lengths
        self._reads, self._values = [x.read for x in self._all], [x.value for x in self._all]

    def hold(self) -> bool:
        try:
            if not self._reads or all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return True
        except (LookupError, ValueError):
            return False
        return self.changed() is None

    def mention(self, functions: Collection[Callable[..., object]]) -> bool:
        """Whether the code names one of them, or holds it under another name."""
        return any(f.__name__ in self._names or any(x.value is f for x in self.found) for f in functions)

    def changed(self) -> str | None:
        """The name of a binding that no longer holds."""
        return next((binding.name for binding in self._all if not binding.holds()), None)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Where there may be callbacks, note which code runs: that of a callback may be called directly too."""
        if "callback" not in self._names or sys.getprofile() is not None:
            yield
            return
        ran = self._ran = set()
        sys.setprofile(lambda frame, event, arg: ran.add(frame.f_code))
        try:
            yield
        finally:
            sys.setprofile(None)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a callback that runs while tracing, because a guard needs its result."""
        ran = set(self._ran or ())
        self._has_drawn |= self._states() != self._random_states
        yield
        self._random_states = self._states()
        if self._ran is not None:
            self._ran &= ran

    def _leave_to(self, callbacks: Sequence[object], roots: Mapping[str, object]) -> None:
        """They run on every call, so what they alone reach cannot go stale."""
        codes = set() if self._ran is None else set(filter(None, map(_code_of, callbacks))) - self._ran
        narrow = Bindings(roots, codes)
        theirs = {x.place for x in Bindings(roots)._all} - {x.place for x in narrow._all}
        if "len" not in narrow._names:  # a list that is only filled, as by `log.append`
            filled = {id(f.__self__) for f in callbacks if isinstance(f, BuiltinMethodType)}
            theirs |= {x.place for x in self.lengths if x.place[0] in filled}
        self.found, self.lengths = ([x for x in xs if x.place not in theirs] for xs in (self.found, self.lengths))
        self._iterators = [x for x in self._iterators if x[0] in [name for name, *_ in narrow._iterators]]

    def after_tracing(self, roots: Mapping[str, object], callbacks: Sequence[object]) -> str | None:
        """Why the trace that has just run cannot stand for later calls, if it cannot."""
        if callbacks:
            self._leave_to(callbacks, roots)
        self.lengths = [binding for binding in self.lengths if binding.holds()]
        self._prepare()
        born = next((x.name for x in self._unbound if x.is_bound()), None)
        if (name := self.changed() or born) is not None:
            return f"it rebinds `{name}`; keep such state in a Variable and assign to that"
        for name, iterator, left in self._iterators:
            if self._names & _DRAWING or operator.length_hint(iterator) != left:
                return f"it takes items from the iterator `{name}`; pass them as arguments"
        if (self._has_drawn or self._states() != self._random_states) and not self._others_draw():
            return "it draws from `random` or `np.random`; use wg.random"
        return None

    def _others_draw(self) -> bool:
        """Whether the code names no generator, and the global ones go on changing while this thread does nothing."""
        modules = [random, sys.modules.get("numpy.random"), *[sys.modules["numpy"]] * ("random" in self._names)]
        is_named = any(
            any(x.value is module for module in modules) or _state(getattr(x.value, "__self__", None)) is not None
            for x in self.found
            if isinstance(x.value, ModuleType) or callable(x.value)
        )
        if is_named or len(self._generators) > 1 or threading.active_count() == 1:
            return False
        before = self._states()
        for _ in range(_PATIENCE):
            time.sleep(0.001)
            if self._states() != before:
                return True
        return False

    def _states(self) -> list[object]:
        legacy = [sys.modules["numpy.random"].mtrand._rand] if "numpy.random" in sys.modules else []
        return [_state(generator) for generator in self._generators + legacy]

    def _bind(self, name: str, read: Callable[[], object]) -> None:
        try:
            self.found.append(Binding(name, read, value := read()))
        except ValueError:  # a closure's variable that has no value yet
            self._unbound.append(Binding(name, read, _MISSING))
            return
        if not isinstance(value, _ATOMS):
            self._pending.append((name, value))
        if isinstance(value, type):  # a class that is named may be instantiated
            self._pending += [(name, vars(cls).get("__init__")) for cls in value.__mro__]

    def _is_users(self, module_name: str | None) -> bool:
        path = getattr(sys.modules.get(module_name or ""), "__file__", None)
        if _package(module_name) in sys.stdlib_module_names or _package(module_name) == "wengert":
            return False
        return path is None or not path.startswith(_LIBRARIES) or _package(module_name) in self._own_packages

    def _visit(self, name: str, x: object) -> None:
        if id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, Tensor):
            self.tensors.append(x)
        elif isinstance(x, FunctionType):
            self._visit_function(name, x)
        elif isinstance(x, MethodType):
            self._pending += [("self", x.__self__), (name, x.__func__)]
        elif isinstance(x, partial):
            self._pending += [(name, x.func), (name, x.args), (name, x.keywords)]
        elif isinstance(x, property | staticmethod | classmethod):
            self._pending.append((name, x.fget if isinstance(x, property) else x.__func__))
        elif _state(x) is not None:
            self._generators.append(x)
        elif isinstance(x, ModuleType | type):
            if self._is_users(x.__name__ if isinstance(x, ModuleType) else x.__module__):
                self._owners.append((name, x, set()))
                if isinstance(x, type):
                    self._names.update(x._overridable if issubclass(x, Watched) else ())
                    self._bind(f"the attributes of {name}", vars(x).__len__)
                self._pending += [(base.__name__, base) for base in getattr(x, "__bases__", ())]
        else:
            self._visit_items(name, x)
            if isinstance(x, _NAMESPACES) or self._is_users(type(x).__module__):
                self._owners.append((name, x, set()))
                self._pending.append((name, type(x)))
                self._bind(f"the attributes of {name}", partial(len, getattr(x, "__dict__", ())))
            elif callable(x):
                if "__wrapped__" in getattr(x, "__dict__", {}):
                    self._bind(name, partial(getattr, x, "__wrapped__"))
                self._pending.append((name, getattr(x, "__self__", None)))

    def _visit_function(self, name: str, f: FunctionType) -> None:
        if inner := getattr(f, "__wrapped__", None):
            self._pending.append((name, inner))
        if f.__code__ in self._opaque or not self._is_users(f.__globals__.get("__name__")):
            return
        self._names |= (names := set(_names_in(f.__code__, self._opaque)))
        self._pending += [(name, f.__defaults__), (name, f.__kwdefaults__)]
        self._owners.append((name, f, set()))
        for variable, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            if not self._opaque or _uses(f.__code__, variable, self._opaque):
                self._bind(variable, partial(getattr, cell, "cell_contents"))
        self._pending += [(module, sys.modules[module]) for module in names & sys.modules.keys()]  # imports inside it
        for variable in names & f.__globals__.keys():
            self._bind(variable, partial(f.__globals__.get, variable, _MISSING))
        for space in (f.__globals__, vars(f)):
            self._unbound += [Binding(key, partial(space.get, key, _MISSING), _MISSING) for key in names - space.keys()]

    def _visit_items(self, name: str, x: object) -> None:
        if isinstance(x, tuple):
            self._pending += [(f"{name}[{n}]", item) for n, item in enumerate(x) if not isinstance(item, _ATOMS)]
        elif isinstance(x, list | deque):
            self.lengths.append(Binding(f"the length of {name}", x.__len__, len(x)))
            for n in range(len(x)):
                self._bind(f"{name}[{n}]", partial(x.__getitem__, n))
        elif isinstance(x, Mapping) and not isinstance(x, Watched):
            self._bind(f"the keys of {name}", x.__len__)
            for key in list(x):
                self._pending.append((f"a key of {name}", key))
                self._bind(f"{name}[{key!r:.40}]", partial(x.get, key, _MISSING))
        elif isinstance(x, set):
            self._bind(name, partial(operator.eq, x, frozenset(x)))
            self._pending += [(f"a member of {name}", member) for member in x]
        elif isinstance(x, Iterator):
            self._iterators.append((name, x, operator.length_hint(x)))

    def _follow_attributes(self, name: str, owner: object, followed: set[str]) -> None:
        namespace: Mapping[str, object] = getattr(owner, "__dict__", {})
        is_instance = not isinstance(owner, ModuleType | type | FunctionType)
        classes = type(owner).__mro__ if is_instance else ()
        slots = {key for cls in classes for key, x in vars(cls).items() if isinstance(x, MemberDescriptorType)}
        is_record = isinstance(owner, Watched) or dataclasses.is_dataclass(owner) or is_registered(owner)
        takes_all = is_instance and (is_record or self._names & _REFLECTION)
        for key in (namespace.keys() | slots) - followed:
            is_special_method = (
                isinstance(owner, type) and key.startswith("__") and key != "__init__" and callable(namespace[key])
            )
            if takes_all or key in self._names or is_special_method:
                followed.add(key)
                read = partial(getattr, owner, key, _MISSING) if key in slots else partial(namespace.get, key, _MISSING)
                self._bind(f"{name}.{key}", read)


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _code_of(f: object) -> CodeType | None:
    while isinstance(f, partial | MethodType):
        f = f.func if isinstance(f, partial) else f.__func__
    code: CodeType | None = getattr(f if isinstance(f, FunctionType) else type(f).__call__, "__code__", None)
    return code


def _names_in(code: CodeType, opaque: Collection[CodeType]) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant not in opaque:
            yield from _names_in(constant, opaque)
        elif isinstance(constant, str):
            yield constant


def _uses(code: CodeType, variable: str, opaque: Collection[CodeType]) -> bool:
    """Whether the code reads or writes a closure's variable, and does not only hand it on to `opaque` code."""
    inner = [x for x in code.co_consts if isinstance(x, CodeType) and x not in opaque]
    own = any(x.opname.endswith("DEREF") and x.argval == variable for x in dis.get_instructions(code))
    return own or any(_uses(x, variable, opaque) for x in inner)


def _state(x: object) -> object:
    """Of a random generator, or else None."""
    if isinstance(x, random.Random):
        return None if isinstance(x, random.SystemRandom) else x.getstate()
    module = sys.modules.get("numpy.random")
    if module is not None and isinstance(x, module.Generator | module.RandomState):
        state = x.bit_generator.state if isinstance(x, module.Generator) else x.get_state(legacy=False)
        return pickle.dumps(state)
    return None
