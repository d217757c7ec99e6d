"""Detects a user's function that yields the same object again after it has modified the object.

The problem:

    def generate():
        example = Example()
        for row in rows:
            example.pixels = decode(row)
            yield example

A batch of these elements holds the last row many times over. `snapshot.py` prevents this for arrays and containers by
copying them. An arbitrary object cannot be copied safely: the copy would lose its identity, and might duplicate a large
table or an open file. So such objects are remembered for a few elements. If an object is yielded again and has
changed, reading the dataset raises an error.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from wengert.data.checksum import checksum, is_foreign_array
from wengert.tensors.tensor import Tensor
from wengert.utils.attributes import attributes_of
from wengert.utils.holder_adapters import ATOMIC_TYPES
from wengert.utils.holders import INSTANCE_ADAPTER, adapter_for

# An object's attributes, a container's items, or a list with the checksum of an array.
ShallowState: TypeAlias = Mapping[str, object] | list[object]

LARGE_BYTES = 2**20  # A larger object is probably a table that all elements share, and is compared only rarely.
_BYTES_PER_ITEM = 256  # Comparing one item of a container takes about as long as the checksum of this many bytes.
_MAX_PARTS = 64  # At most this many objects are tracked within one object, found breadth first.
_REMEMBERED_ELEMENTS = 8  # An object is remembered this long, because a generator may refill several objects in turn.
_CONTAINERS = (list, tuple, dict, set, deque)


def _is_buffer(x: object) -> bool:
    return isinstance(x, Tensor | np.ndarray | bytearray) or is_foreign_array(x)


def _should_track(x: object) -> bool:
    # Files, iterators and callables, such as a tokenizer with a cache, are expected to change.
    if type(x) in ATOMIC_TYPES or callable(x) or isinstance(x, np.memmap | io.IOBase | Iterator):
        return False
    if isinstance(x, _CONTAINERS) or _is_buffer(x):
        return True
    # An image that has not been loaded from its file changes when it is first read.
    # `INSTANCE_ADAPTER` is the adapter for an ordinary object, whose state is in its attributes.
    return adapter_for(x) is INSTANCE_ADAPTER and not hasattr(type(x), "__array_interface__")


def _shallow_state(x: object) -> ShallowState:
    if isinstance(x, _CONTAINERS):
        return [*x, *x.values()] if isinstance(x, dict) else list(x)
    if _is_buffer(x):
        return [checksum(x)]
    # A private attribute that is None is probably a cache, and filling a cache does not count as a change.
    return {name: value for name, value in attributes_of(x).items() if value is not None or name[0] != "_"}


def _is_large(x: object) -> bool:
    """Return whether comparing the state of `x` at every appearance would be too slow."""
    if isinstance(x, _CONTAINERS):
        return len(x) * _BYTES_PER_ITEM > LARGE_BYTES
    return _is_buffer(x) and getattr(x, "nbytes", LARGE_BYTES + 1) > LARGE_BYTES  # An unknown size counts as large.


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMIC_TYPES and a == b)


@dataclass
class _TrackedObject:
    """An object that appeared in a recent element, and the state that it had when it was last compared."""

    x: object
    state: ShallowState
    is_large: bool
    last_position: int
    appearances: int = 1

    @property
    def is_compared_this_time(self) -> bool:
        """Whether the latest appearance is compared. For a large object, only the 2nd, 4th, 8th, ... are."""
        return not self.is_large or self.appearances.bit_count() == 1

    def check_unchanged(self, caller: str) -> None:
        old, new = self.state, _shallow_state(self.x)
        if isinstance(old, Mapping) and isinstance(new, Mapping):  # An object may gain attributes.
            is_unchanged = all(_is_same(value, new.get(name)) for name, value in old.items())
        else:
            is_unchanged = len(old) == len(new) and all(map(_is_same, old, new))
        if not is_unchanged:
            raise ValueError(
                f"{caller}: an object of a class that is not copied has come again with a changed "
                f"{type(self.x).__name__}, so the earlier elements have changed too; make a new object with new arrays "
                "for each element, as copy.deepcopy does, or use a dict or a dataclass"
            )
        self.state = new


class ReuseCheck:
    """Tracks the objects that were not copied, over the elements of one epoch."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.position = 0
        self.recent: dict[int, _TrackedObject] = {}  # keyed by the object's id

    def track(self, x: object) -> None:
        """Note that the current element contains `x`. Raise if `x`, or an object inside it, came before and changed."""
        parts = [x] if _should_track(x) else []
        for part in parts:  # The loop appends to `parts`, and so searches breadth first.
            tracked = self.recent.get(id(part))
            if tracked is None:
                tracked = _TrackedObject(part, _shallow_state(part), _is_large(part), self.position)
                self.recent[id(part)] = tracked
            elif tracked.last_position == self.position:
                continue
            else:
                tracked.last_position = self.position
                tracked.appearances += 1
                if tracked.is_compared_this_time:
                    tracked.check_unchanged(self.caller)
            state = tracked.state
            children = list(state.values()) if isinstance(state, Mapping) else state[:_MAX_PARTS]
            trackable = list(filter(_should_track, children))
            parts += trackable[: _MAX_PARTS - len(parts)]

    def end_element(self) -> None:
        """Move on to the next element, and forget the objects that have not appeared for a while."""
        self.position += 1
        if self.recent:
            oldest = self.position - _REMEMBERED_ELEMENTS
            self.recent = {key: tracked for key, tracked in self.recent.items() if tracked.last_position >= oldest}

    def end_epoch(self) -> None:
        """Compare the large objects that were not compared at their last appearance."""
        for tracked in self.recent.values():
            if not tracked.is_compared_this_time:
                tracked.check_unchanged(self.caller)
