"""A mapping that holds its keys weakly and compares them by identity."""

import weakref
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakIdentityMap(Generic[K, V]):
    """A mapping that keeps each value while its key lives. A `WeakKeyDictionary` would compare tensors with `==`."""

    def __init__(self) -> None:
        self.values: dict[int, V] = {}  # keyed by the id of the key
        self._keys: dict[int, weakref.ref[K]] = {}

    def get(self, key: K) -> V | None:
        return self.values.get(id(key))

    def __setitem__(self, key: K, value: V) -> None:
        key_id = id(key)
        weak_self = weakref.ref(self)  # A strong reference from the callback would make a reference cycle.

        def forget(_: object) -> None:
            mapping = weak_self()
            if mapping is not None:
                del mapping.values[key_id], mapping._keys[key_id]

        self._keys.setdefault(key_id, weakref.ref(key, forget))
        self.values[key_id] = value

    def items(self) -> list[tuple[K, V]]:
        keys = [reference() for reference in list(self._keys.values())]
        return [(key, self.values[id(key)]) for key in keys if key is not None]
