"""Writing to a part of a NumPy array through a chain of views, at a cost that depends only on the size of the part.

Here a *path* is a sequence of view ops that leads from an array to the written elements, as in `x.T[1:][i] = part`.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from wengert.core.shapes import is_small_part
from wengert.core.values import Value
from wengert.ops.indexing import Selection, UndoLog, overwrite

# The live arrays of which a part has been overwritten, by id. They will probably be written again.
written_arrays: dict[int, weakref.ref[np.ndarray]] = {}


class ViewOp(Protocol):
    """The relation between a view and its base, such as a slice or a transpose."""

    def get(self, x: Value) -> Value:
        """Return the view's value, given the base's value `x`."""

    def put(self, x: Value, part: Value) -> Value:
        """Return the base's value `x` with the viewed elements replaced by `part`."""


def read_through(x: Value, path: Sequence[ViewOp]) -> Value:
    """Return the elements of `x` that `path` leads to."""
    for view_op in path:
        x = view_op.get(x)
    return x


def replace_through(x: Value, path: Sequence[ViewOp], part: Value) -> Value:
    """Return a copy of `x` in which `part` replaces the elements that `path` leads to."""
    bases = [x]
    for view_op in path[:-1]:
        bases.append(view_op.get(bases[-1]))
    for view_op, base in zip(reversed(path), reversed(bases), strict=True):
        part = view_op.put(base, part)
    return part


def owns_writable_memory(x: np.ndarray) -> bool:
    """Return whether whoever holds the only reference to `x` may overwrite it."""
    return x.flags.owndata and x.flags.writeable


def overwrite_through(
    array: np.ndarray, path: Sequence[ViewOp], part: np.ndarray, undo_log: UndoLog | None = None
) -> bool:
    """Try to write `part` into `array` itself, and return whether that succeeded."""
    # A `Selection` is an index such as `x[i, 2:]`. Reading it may copy, so if it comes last it does the write.
    last_op = path[-1] if path else None
    target = read_through(array, path[:-1] if isinstance(last_op, Selection) else path)
    if target is not array and not (isinstance(target, np.ndarray) and np.may_share_memory(target, array)):
        return False  # An index is traced, or a reshape had to copy.
    if (key := id(array)) not in written_arrays:
        written_arrays[key] = weakref.ref(array, partial(written_arrays.pop, key))
    if isinstance(last_op, Selection):
        return last_op.put_in_place(target, part, undo_log)
    overwrite(target, part, undo_log)
    return True


def is_small_view_of_written_array(x: np.ndarray) -> bool:
    """Return whether `x` is a small view of one of `written_arrays`. While `x` lives, a write must copy that array."""
    base = x.base
    return base is not None and id(base) in written_arrays and is_small_part(x.size, base.size)
