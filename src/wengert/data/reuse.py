"""Finding objects that the user's code fills again and again, among those that cannot safely be copied.

A copy of an arbitrary object would lose its identity, and might duplicate a large table or a resource.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from wengert.data.digests import checksum, is_foreign_array
from wengert.tensors.tensor import Tensor
from wengert.utils.attributes import attributes_of
from wengert.utils.holders import ATOMS, INSTANCE, form_of

LARGE = 2**20  # bytes, above which an object that comes again is not compared every time
_PARTS = 64  # of one object that are watched, nearest first
# An object is remembered for this many further elements, because a generator may refill several buffers in turn.
_MEMORY = 8
# One item of a container counts as this many bytes, because comparing it takes about as long as comparing them.
_ITEM = 256
_CONTAINERS = (list, tuple, dict, set, deque)


def _is_buffer(x: object) -> bool:
    return isinstance(x, Tensor | np.ndarray | bytearray) or is_foreign_array(x)


def _is_watched(x: object) -> bool:
    """Files, iterators and callables, such as a tokenizer with a cache, are meant to change."""
    if type(x) in ATOMS or callable(x) or isinstance(x, np.memmap | io.IOBase | Iterator):
        return False
    if isinstance(x, _CONTAINERS) or _is_buffer(x):
        return True
    return form_of(x) is INSTANCE and not hasattr(type(x), "__array_interface__")


def _state(x: object) -> tuple[Mapping[str, object] | list[object], int]:
    """The attributes, items or checksum of `x` itself, and the cost of comparing them, in bytes."""
    if isinstance(x, _CONTAINERS):
        return [*x, *x.values()] if isinstance(x, dict) else list(x), len(x) * _ITEM
    if _is_buffer(x):
        return [checksum(x)], getattr(x, "nbytes", LARGE + 1)
    # A private attribute that is None is most likely a cache that is yet to be filled.
    return {name: part for name, part in attributes_of(x).items() if part is not None or name[0] != "_"}, 0


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMS and a == b)


@dataclass
class _Sighting:
    x: object
    state: Mapping[str, object] | list[object]
    cost: int
    latest: int  # the element in which it came last
    count: int = 1

    def compare(self, caller: str) -> None:
        before, (now, _) = self.state, _state(self.x)
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            is_same = all(_is_same(part, now.get(name)) for name, part in before.items())
        else:
            is_same = len(before) == len(now) and all(map(_is_same, before, now))
        if not is_same:
            raise ValueError(
                f"{caller}: an object of a class that is not copied has come again with a changed "
                f"{type(self.x).__name__}, so the earlier elements have changed too; make a new object with new arrays "
                "for each element, as copy.deepcopy does, or use a dict or a dataclass"
            )
        self.state = now


class ReuseCheck:
    """Watches the uncopied objects in the elements of one pass."""

    def __init__(self, caller: str) -> None:
        self.caller, self.position = caller, 0
        self.recent: dict[int, _Sighting] = {}

    def see(self, x: object) -> None:
        waiting = [x] if _is_watched(x) else []
        for part in waiting:
            sighting = self.recent.get(id(part))
            if sighting is None:
                sighting = self.recent[id(part)] = _Sighting(part, *_state(part), self.position)
            elif sighting.latest == self.position:
                continue
            else:
                sighting.latest, sighting.count = self.position, sighting.count + 1
                if sighting.cost <= LARGE or sighting.count.bit_count() == 1:
                    sighting.compare(self.caller)
            inner = list(sighting.state.values()) if isinstance(sighting.state, Mapping) else sighting.state[:_PARTS]
            waiting += list(filter(_is_watched, inner))[: _PARTS - len(waiting)]

    def end_element(self) -> None:
        self.position += 1
        if self.recent:
            self.recent = {key: x for key, x in self.recent.items() if self.position - x.latest <= _MEMORY}

    def end_pass(self) -> None:
        for sighting in self.recent.values():
            if sighting.cost > LARGE and sighting.count.bit_count() > 1:
                sighting.compare(self.caller)
