"""The cache of one jitted function.

A *signature* is a call's cache key: the types of its inputs, its static arguments and the settings in force. Each entry
is one trace, for one *path*: one sequence of outcomes of the Python branches on traced values. An entry is *stale* if a
global, attribute or NumPy array that the trace read has changed since.

An entry with symbolic sizes is also filed under its *family*, the signature without the sizes of the arguments. When a
call of that family has a new signature, the entry is bound to the call's shapes, and the bound entry is cached under
the new signature.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from wengert.core.shapes import Shape
from wengert.tensors.cell import Cell
from wengert.transforms.jit.captured_arrays import LARGE_ARRAY_BYTES
from wengert.transforms.jit.entry import CacheEntry
from wengert.transforms.jit.fast_path import FastEntry

MAX_PATHS = 32  # A function that takes more paths for one signature runs eagerly instead.
_MAX_ENTRIES = 2 * MAX_PATHS + 1  # For one signature. This leaves room for as many stale entries as valid ones.
_MAX_SIGNATURES = 256


class JitCache:
    """Maps each signature to its entries, which differ in their guards. The most recently used entry comes first.

    Attributes:
        fast_entry: A shortcut that repeats a recent pure call without computing a signature. It is tried first.
        changing_arrays: By id, the captured NumPy arrays that have been seen to change in place.
    """

    def __init__(self) -> None:
        self.fast_entry: FastEntry | None = None
        self.changing_arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._entries: dict[Hashable, tuple[CacheEntry, ...]] = {}
        self._dynamic_entries: dict[Hashable, tuple[CacheEntry, ...]] = {}  # By family.
        self._last_used: CacheEntry | None = None
        self._replaced_tensors: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()  # By id.
        self._switches_between_tensors = False  # Whether a captured tensor was replaced and later used again.

    def __len__(self) -> int:
        """Return the number of signatures."""
        return len(self._entries)

    def lookup(self, signature: Hashable) -> tuple[CacheEntry, ...]:
        return self._entries.get(signature, ())

    def all_entries(self) -> list[CacheEntry]:
        """Return one entry for each trace."""
        groups = [*self._entries.values(), *self._dynamic_entries.values()]
        return list({entry.tag: entry for entries in groups for entry in entries}.values())

    @property
    def has_dynamic_entries(self) -> bool:
        return bool(self._dynamic_entries)

    def dynamic_entries(self, family: Hashable) -> tuple[CacheEntry, ...]:
        return self._dynamic_entries.get(family, ())

    def bind(
        self, signature: Hashable, family: Hashable, shapes: Sequence[Shape], tried: Sequence[CacheEntry]
    ) -> tuple[CacheEntry, ...]:
        """Add and return the entries of `family` that serve `shapes`, except for the traces that have been `tried`."""
        tried_tags = {entry.tag for entry in tried}
        candidates = [entry.for_shapes(shapes) for entry in self.dynamic_entries(family) if entry.tag not in tried_tags]
        entries = tuple(entry for entry in candidates if entry is not None)
        for entry in entries:
            self.insert(signature, entry)
        return entries

    def mark_used(self, signature: Hashable, entry: CacheEntry) -> bool:
        """Move `entry` to the front. Return whether another entry had been used last."""
        if entry is self._last_used:
            return False
        self._last_used = entry
        entries = self.lookup(signature)
        if entries and entries[0] is not entry:
            self._entries[signature] = (entry, *[other for other in entries if other is not entry])
        return True

    def insert(self, signature: Hashable, entry: CacheEntry | None) -> None:
        """Add a new entry. With None, only record the signature, for a call whose trace cannot be reused."""
        _prepend(self._entries, signature, entry, _MAX_ENTRIES)
        self._last_used = None

    def insert_dynamic(self, family: Hashable, entry: CacheEntry) -> None:
        _prepend(self._dynamic_entries, family, entry, _MAX_SIGNATURES)

    def clear(self) -> None:
        self._entries.clear()
        self._dynamic_entries.clear()
        self._last_used = self.fast_entry = None

    def evict_changed_arrays(self, signature: Hashable) -> None:
        """Note the captured arrays that have changed in place, and drop the entries that keep a large old copy."""
        for entry in self.lookup(signature):
            changed = [guard.array for guard in entry.assumptions.changed_arrays()]
            self.changing_arrays.update({id(array): array for array in changed})
            if any(array.nbytes >= LARGE_ARRAY_BYTES for array in changed):  # A small array may well change back.
                self.evict(entry)

    def evict_replaced_tensors(self, new_entry: CacheEntry) -> None:
        """Drop the stale entries that keep a replaced tensor alive, such as the weights of the previous model.

        A function that switches back and forth between tensors keeps all its entries.
        """
        current = set(map(id, new_entry.inputs.captured_tensors))
        self._switches_between_tensors |= not current.isdisjoint(self._replaced_tensors.keys())
        if self._switches_between_tensors:
            return
        for entry in self.all_entries():
            replaced = {id(x): x for x in entry.inputs.captured_tensors if id(x) not in current}
            if replaced and not entry.assumptions.hold():
                self._replaced_tensors.update(replaced)
                self.evict(entry)

    def evict(self, entry: CacheEntry) -> None:
        """Drop the entry's trace, for all shapes."""
        for groups in (self._entries, self._dynamic_entries):
            for key, entries in list(groups.items()):
                groups[key] = tuple(other for other in entries if other.tag is not entry.tag)
        self._last_used = self.fast_entry = None


def _prepend(
    groups: dict[Hashable, tuple[CacheEntry, ...]], key: Hashable, entry: CacheEntry | None, max_entries: int
) -> None:
    """Put `entry` first in its group, and drop the oldest entries and groups that exceed the limits."""
    entries = groups.get(key, ())
    groups[key] = entries if entry is None else (entry, *entries)[:max_entries]
    for oldest in list(groups)[:-_MAX_SIGNATURES]:
        groups.pop(oldest, None)
