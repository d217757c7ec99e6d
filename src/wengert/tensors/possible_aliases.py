"""Tracks the tensors that may or may not share their elements, depending on the path that a compiled program takes.

After `y = a if c else b` with a traced `c`, `y` is a new tensor, whereas Python would make it `a` or `b` itself. Only a
write can tell the difference. So a write to `y` makes `a` and `b` *outdated*, and a write to one of those outdates `y`.
Most outdated tensors are never used again. A use raises `AliasConflict`. The code is then traced again, and Python runs
the statement that made the possible aliases (here the conditional expression) instead of staging it.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import partial

from wengert.tensors.cell import Cell, FrameTag, Suspension, invalidate_views, tag_of


class AliasConflict(BaseException):
    """A signal to trace again without staging `statement`. The user's `except Exception` must not catch it."""

    def __init__(self, statement: Hashable) -> None:
        self.statement = statement


class Outdated(Suspension):
    """The tag of a cell that may have missed a write."""

    def __init__(self, tag: FrameTag, statement: Hashable) -> None:
        super().__init__(tag.outer, tag.recorder)
        self.statement = statement

    def wait_for(self, cell: Cell) -> None:
        raise AliasConflict(self.statement)


class PossibleAliases:
    """The pairs of cells of one frame that may be the same tensor. None of these cells is a view.

    Attributes:
        protected: The ids of the cells that cannot be outdated, because they stand for tensors outside the frame, whose
            later uses the frame does not see.
    """

    def __init__(self, protected: Container[object]) -> None:
        self.protected = protected
        # By the id of a cell: a weak reference that removes the entry when the cell dies, and the cell's possible
        # aliases, each with the statement that made it one.
        self._entries: dict[int, tuple[weakref.ref[Cell], list[tuple[weakref.ref[Cell], Hashable]]]] = {}

    def _pairs(self, cell: Cell) -> Iterator[tuple[Cell, Hashable]]:
        for reference, statement in self._entries[id(cell)][1] if id(cell) in self._entries else ():
            if (other := reference()) is not None:
                yield other, statement

    def of(self, cell: Cell) -> list[Cell]:
        """Return `cell` and its possible aliases."""
        return [cell, *[other for other, _ in self._pairs(cell)]]

    def add(self, a: Cell, b: Cell, statement: Hashable) -> None:
        for cell, other in ((a, b), (b, a)):
            key, entries = id(cell), self._entries
            if key not in entries:
                entries[key] = weakref.ref(cell, partial(entries.pop, key)), []
            entries[key][1].append((weakref.ref(other), statement))

    def check_distinct(self, written: Sequence[Cell], used: Sequence[Cell]) -> None:
        """Raise if a cell that a function has `written` may alias another cell that the function has `used`."""
        used_ids = set(map(id, used))
        for cell in written:
            for other, statement in self._pairs(cell):
                if id(other) in used_ids:
                    raise AliasConflict(statement)

    def note_write(self, cell: Cell) -> None:
        for other, statement in list(self._pairs(cell)):
            self.outdate(other, statement)

    def outdate(self, cell: Cell, statement: Hashable) -> None:
        if id(cell) in self.protected:
            raise AliasConflict(statement)
        invalidate_views(cell)
        cell._tag = Outdated(tag_of(cell), statement)
