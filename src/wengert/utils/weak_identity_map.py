"""A weak mapping whose keys are told apart by identity."""

import weakref
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakIdentityMap(Generic[K, V]):
    """Keeps a value for as long as its key lives. A `WeakKeyDictionary` would compare tensors with `==`."""

    def __init__(self) -> None:
        self.values: dict[int, V] = {}  # by the id of the key
        self._keys: dict[int, weakref.ref[K]] = {}

    def get(self, key: K) -> V | None:
        return self.values.get(id(key))

    def __setitem__(self, key: K, value: V) -> None:
        identity, owner = id(key), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                del alive.values[identity], alive._keys[identity]

        self._keys.setdefault(identity, weakref.ref(key, forget))
        self.values[identity] = value

    def items(self) -> list[tuple[K, V]]:
        alive = [reference() for reference in list(self._keys.values())]
        return [(key, self.values[id(key)]) for key in alive if key is not None]
