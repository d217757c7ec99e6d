"""Adapters that list the parts of an arbitrary Python object, and copy the object with some parts replaced.

A tree can be taken apart only if its class is registered. But users also keep tensors in objects that are not trees,
such as `functools.partial(nn.dense, weight=w)`. To differentiate with respect to `w`, a transform must find `w` in that
object, and make another `partial` that has a new tensor in place of `w`.

Any object that refers to others is called a *holder* here, and the objects that it refers to are its *parts*: its
items, keyed by position, and its attributes, keyed by name. An *adapter* gives uniform access to the parts of one
family of holders, such as dicts.
"""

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
# The immutable built-in types whose instances have no parts.
ATOMIC_TYPES: frozenset[type] = frozenset({bool, int, float, complex, str, bytes, type(None)})
HolderKey = str | int  # names a part of a holder: an attribute's name or an item's position
Parts = Mapping[HolderKey, object]


class HolderAdapter(Generic[T]):
    """Reads, replaces and copies the parts of one family of holders.

    This base class serves instances of classes that are written in Python.

    A copy is made in two steps, because a new part may refer back to the copy, as in `helper.itself = helper`.
    `start_copy` allocates the copy, and `finish` puts the new parts into it.
    """

    # Whether a part has the same key in every process, so that it can be saved under that key. Not so in a set.
    has_stable_keys = True
    owns_parts = True  # whether a search for weights follows the parts; it does not follow a weak reference

    def attributes(self, x: T) -> dict[str, object]:
        return attributes_of(x)

    def items(self, x: T) -> list[object]:
        return []

    def set_attributes(self, x: T, values: Mapping[str, object]) -> None:
        set_attributes(x, values)

    def set_items(self, x: T, items: list[object]) -> None:
        raise NotImplementedError

    def parts(self, x: T) -> dict[HolderKey, object]:
        """Return the items by position, followed by the attributes by name."""
        return dict(chain(enumerate(self.items(x)), self.attributes(x).items()))

    def label(self, key: HolderKey, parts: Parts) -> str:
        """Return the text that stands for the part at `key` in a path, such as "[0]" or ".weight"."""
        if isinstance(key, int):
            return f"[{key}]"
        name = key.strip("._") if key.endswith("__") else key.lstrip(".")  # `__self__` is shown as `self`
        return f".{name}"

    def can_copy(self, x: T, keys: Collection[HolderKey]) -> bool:
        """Return whether `x` can be copied with the parts at `keys` replaced."""
        return not hasattr(type(x), "__del__")  # the copy's finalizer would release the original's resources

    def start_copy(self, x: T, keys: Collection[HolderKey]) -> T | None:
        """Return a shallow copy whose parts at `keys` can be replaced, or None if `x` is immutable."""
        duplicate = object.__new__(type(x))
        set_attributes(duplicate, attributes_of(x))
        return duplicate

    def finish(self, x: T, duplicate: T | None, new_parts: Parts) -> object:
        """Return the copy of `x` that has `new_parts`. `duplicate` is the result of `start_copy`."""
        assert duplicate is not None
        if any(isinstance(key, int) for key in new_parts):
            self.set_items(duplicate, [new_parts.get(n, item) for n, item in enumerate(self.items(x))])
        self.set_attributes(duplicate, {key: part for key, part in new_parts.items() if isinstance(key, str)})
        return duplicate


class CopyableAdapter(HolderAdapter[T]):
    """The adapter for mutable holders that `copy.copy` can copy."""

    def start_copy(self, x: T, keys: Collection[HolderKey]) -> T | None:
        return copy.copy(x)


class SequenceAdapter(CopyableAdapter[MutableSequence[object]]):
    """The adapter for lists and deques."""

    def attributes(self, x: MutableSequence[object]) -> dict[str, object]:
        return {} if type(x) is list else attributes_of(x)

    def items(self, x: MutableSequence[object]) -> list[object]:
        return list(x)

    def set_items(self, x: MutableSequence[object], items: list[object]) -> None:
        x.clear()
        x.extend(items)


class SetAdapter(CopyableAdapter[set[object]]):
    has_stable_keys = False

    def items(self, x: set[object]) -> list[object]:
        return list(x)

    def set_items(self, x: set[object], items: list[object]) -> None:
        x.clear()
        x.update(items)


class DictAdapter(CopyableAdapter[Mapping[object, object]]):
    """The adapter for dicts. A key may hold a tensor too, so the items are `[key0, value0, key1, value1, ...]`."""

    def items(self, x: Mapping[object, object]) -> list[object]:
        return list(chain.from_iterable(x.items()))

    def set_items(self, x: Mapping[object, object], items: list[object]) -> None:
        assert isinstance(x, dict)
        x.clear()
        for key, value in zip(items[::2], items[1::2], strict=True):
            x[key] = value

    def label(self, key: HolderKey, parts: Parts) -> str:
        if isinstance(key, str):
            return super().label(key, parts)
        if key % 2 == 0:
            return f"[key{key // 2}]"
        dict_key = parts[key - 1]
        return f"[{dict_key!r}]" if type(dict_key) in ATOMIC_TYPES else f"[value{key // 2}]"


class ObjectArrayAdapter(CopyableAdapter[np.ndarray]):
    """The adapter for NumPy arrays. Only an array of dtype `object` has items."""

    def items(self, x: np.ndarray) -> list[object]:
        return list(x.flat) if x.dtype == object else []

    def set_items(self, x: np.ndarray, items: list[object]) -> None:
        for index, item in zip(np.ndindex(x.shape), items, strict=True):
            x[index] = item


class ImmutableAdapter(HolderAdapter[T]):
    """The adapter for holders that are copied by calling their constructor, such as tuples and bound methods.

    Args:
        construct: Given the original and the list of all parts, returns the copy. None if no copy can be made.
        attribute_names: The attributes that are the holder's parts. Without any, the parts are the holder's items.
        ordered: Whether the items have the same order in every process.
    """

    def __init__(
        self, construct: Callable[[T, list[object]], object] | None, *attribute_names: str, ordered: bool = True
    ) -> None:
        self.construct = construct
        self.attribute_names = attribute_names
        self.has_stable_keys = ordered

    def attributes(self, x: T) -> dict[str, object]:
        return {name: getattr(x, name) for name in self.attribute_names}

    def items(self, x: T) -> list[object]:
        return [] if self.attribute_names else list(cast("Iterable[object]", x))

    def can_copy(self, x: T, keys: Collection[HolderKey]) -> bool:
        return self.construct is not None

    def start_copy(self, x: T, keys: Collection[HolderKey]) -> None:
        return None

    def finish(self, x: T, duplicate: object, new_parts: Parts) -> object:
        assert self.construct is not None
        return self.construct(x, [new_parts.get(key, part) for key, part in self.parts(x).items()])


class WeakReferenceAdapter(ImmutableAdapter[object]):
    """The adapter for `weakref.ref` and `weakref.proxy`. The only item is the referent."""

    owns_parts = False

    def items(self, x: object) -> list[object]:
        if isinstance(x, weakref.ref):
            return [x()]
        with suppress(ReferenceError):
            # A proxy does not reveal its referent, but a method that is looked up through it is bound to the referent.
            return [cast("MethodType", x.__repr__).__self__]
        return []


class MappingProxyAdapter(DictAdapter):
    """The adapter for `types.MappingProxyType`, the read-only view of a dict."""

    def start_copy(self, x: Mapping[object, object], keys: Collection[HolderKey]) -> None:
        return None

    def attributes(self, x: Mapping[object, object]) -> dict[str, object]:
        return {}

    def finish(self, x: Mapping[object, object], duplicate: object, new_parts: Parts) -> object:
        return MappingProxyType(cast("dict[object, object]", super().finish(x, {}, new_parts)))


class PartialAdapter(HolderAdapter[partial[object]]):
    """The adapter for `functools.partial`.

    The items are the positional arguments. The attributes are the function and the keyword arguments.
    """

    def attributes(self, x: partial[object]) -> dict[str, object]:
        return {"__func__": x.func, **x.keywords}

    def items(self, x: partial[object]) -> list[object]:
        return list(x.args)

    def start_copy(self, x: partial[object], keys: Collection[HolderKey]) -> None:
        return None

    def finish(self, x: partial[object], duplicate: object, new_parts: Parts) -> object:
        keywords = {name: new_parts.get(name, value) for name, value in x.keywords.items()}
        args = [new_parts.get(n, value) for n, value in enumerate(x.args)]
        function = cast("Callable[..., object]", new_parts.get("__func__", x.func))
        new_partial = partial.__new__(type(x), function, *args, **keywords)
        vars(new_partial).update(vars(x))
        return new_partial


class ExtensionTypeAdapter(HolderAdapter[object]):
    """The adapter for other holders that are written in C, such as `itertools.cycle`.

    The garbage collector can list their parts, but the parts have no names and cannot be replaced.
    """

    has_stable_keys = False

    def items(self, x: object) -> list[object]:
        return gc.get_referents(x)

    def can_copy(self, x: object, keys: Collection[HolderKey]) -> bool:
        return False
