"""How each class of container comes apart, and how it is copied with some of its parts replaced."""

from __future__ import annotations

import copy
import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, MutableSequence
from contextlib import suppress
from functools import partial
from itertools import chain
from types import MappingProxyType, MethodType
from typing import Generic, TypeVar, cast

import numpy as np

from wengert.utils.attributes import attributes_of, set_attributes

T = TypeVar("T")
ATOMS: frozenset[type] = frozenset({bool, int, float, complex, str, bytes, type(None)})
Key = str | int  # names a part of an object: an attribute's name or an item's position
Changes = Mapping[Key, object]


class Form(Generic[T]):
    """How one class of holder comes apart. This base class serves instances of classes that are written in Python.

    A copy is made in two steps, so that its parts may refer back to it: `start`, and then `finish`.
    """

    has_names = True  # whether a part has the same key in every process
    owns = True  # or else it only refers to its parts

    def attributes(self, x: T) -> dict[str, object]:
        return attributes_of(x)

    def items(self, x: T) -> list[object]:
        return []

    def set_attributes(self, x: T, values: Mapping[str, object]) -> None:
        set_attributes(x, values)

    def set_items(self, x: T, items: list[object]) -> None:
        raise NotImplementedError

    def parts(self, x: T) -> dict[Key, object]:
        return dict(chain(enumerate(self.items(x)), self.attributes(x).items()))

    def label(self, key: Key, parts: Changes) -> str:
        """The step to a part, as one would write it."""
        return f"[{key}]" if isinstance(key, int) else f".{key.strip('._') if key.endswith('__') else key.lstrip('.')}"

    def can_copy(self, x: T, keys: Collection[Key]) -> bool:
        return not hasattr(type(x), "__del__")  # or else the copy would release the original's resources

    def start(self, x: T, keys: Collection[Key]) -> T | None:
        """A copy in which the parts at `keys` are yet to be replaced, or None if the holder is immutable."""
        new = object.__new__(type(x))
        set_attributes(new, attributes_of(x))
        return new

    def finish(self, x: T, started: T | None, changes: Changes) -> object:
        assert started is not None
        if any(isinstance(key, int) for key in changes):
            self.set_items(started, [changes.get(n, item) for n, item in enumerate(self.items(x))])
        self.set_attributes(started, {key: part for key, part in changes.items() if isinstance(key, str)})
        return started


class Copyable(Form[T]):
    def start(self, x: T, keys: Collection[Key]) -> T | None:
        return copy.copy(x)


class SequenceForm(Copyable[MutableSequence[object]]):
    def attributes(self, x: MutableSequence[object]) -> dict[str, object]:
        return {} if type(x) is list else attributes_of(x)

    def items(self, x: MutableSequence[object]) -> list[object]:
        return list(x)

    def set_items(self, x: MutableSequence[object], items: list[object]) -> None:
        x.clear()
        x.extend(items)


class SetForm(Copyable[set[object]]):
    has_names = False

    def items(self, x: set[object]) -> list[object]:
        return list(x)

    def set_items(self, x: set[object], items: list[object]) -> None:
        x.clear()
        x.update(items)


class DictForm(Copyable[Mapping[object, object]]):
    """Keys and values take turns as its items."""

    def items(self, x: Mapping[object, object]) -> list[object]:
        return list(chain.from_iterable(x.items()))

    def set_items(self, x: Mapping[object, object], items: list[object]) -> None:
        assert isinstance(x, dict)
        x.clear()
        for key, value in zip(items[::2], items[1::2], strict=True):
            x[key] = value

    def label(self, key: Key, parts: Changes) -> str:
        if isinstance(key, str):
            return super().label(key, parts)
        if key % 2 == 0:
            return f"[key{key // 2}]"
        return f"[{parts[key - 1]!r}]" if type(parts[key - 1]) in ATOMS else f"[value{key // 2}]"


class ArrayForm(Copyable[np.ndarray]):
    def items(self, x: np.ndarray) -> list[object]:
        return list(x.flat) if x.dtype == object else []

    def set_items(self, x: np.ndarray, items: list[object]) -> None:
        for index, item in zip(np.ndindex(x.shape), items, strict=True):
            x[index] = item


class Immutable(Form[T]):
    """A holder that is made from its parts: `make(x, parts)`. Those are the attributes `names`, or else its items."""

    def __init__(self, make: Callable[[T, list[object]], object] | None, *names: str, has_names: bool = True) -> None:
        self.make, self.names, self.has_names = make, names, has_names

    def attributes(self, x: T) -> dict[str, object]:
        return {name: getattr(x, name) for name in self.names}

    def items(self, x: T) -> list[object]:
        return [] if self.names else list(cast("Iterable[object]", x))

    def can_copy(self, x: T, keys: Collection[Key]) -> bool:
        return self.make is not None

    def start(self, x: T, keys: Collection[Key]) -> None:
        return None

    def finish(self, x: T, started: object, changes: Changes) -> object:
        assert self.make is not None
        return self.make(x, [changes.get(key, part) for key, part in self.parts(x).items()])


class WeakForm(Immutable[object]):
    owns = False

    def items(self, x: object) -> list[object]:
        with suppress(ReferenceError):
            return [x() if isinstance(x, weakref.ref) else cast("MethodType", x.__repr__).__self__]
        return []


class ProxyForm(DictForm):
    """A read-only view of a dict."""

    def start(self, x: Mapping[object, object], keys: Collection[Key]) -> None:
        return None

    def attributes(self, x: Mapping[object, object]) -> dict[str, object]:
        return {}

    def finish(self, x: Mapping[object, object], started: object, changes: Changes) -> object:
        return MappingProxyType(cast("dict[object, object]", super().finish(x, {}, changes)))


class PartialForm(Form[partial[object]]):
    """Its items are its positional arguments, and its attributes the function and the keyword arguments."""

    def attributes(self, x: partial[object]) -> dict[str, object]:
        return {"__func__": x.func, **x.keywords}

    def items(self, x: partial[object]) -> list[object]:
        return list(x.args)

    def start(self, x: partial[object], keys: Collection[Key]) -> None:
        return None

    def finish(self, x: partial[object], started: object, changes: Changes) -> object:
        keywords = {name: changes.get(name, value) for name, value in x.keywords.items()}
        args = [changes.get(n, value) for n, value in enumerate(x.args)]
        function = cast("Callable[..., object]", changes.get("__func__", x.func))
        new = partial.__new__(type(x), function, *args, **keywords)
        vars(new).update(vars(x))
        return new


class Sealed(Form[object]):
    """A holder that is written in C, such as an iterator. The garbage collector knows its parts."""

    has_names = False

    def items(self, x: object) -> list[object]:
        return gc.get_referents(x)

    def can_copy(self, x: object, keys: Collection[Key]) -> bool:
        return False
