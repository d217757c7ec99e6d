"""Writing to a part of a NumPy array through a chain of views, at a cost that depends only on the size of the part.

A *path* is a sequence of view ops that leads from an array to the written elements, as in `x.T[1:][i] = part`.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import bool_
from wengert.core.shapes import Shape, is_small_part
from wengert.core.values import ArrayType, Value
from wengert.ops.indexing import Selection
from wengert.ops.linear import Linear, broadcast_scalar, zeros_like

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


def overwrite_through(array: np.ndarray, path: Sequence[ViewOp], part: np.ndarray) -> bool:
    """Try to write `part` into `array` itself, and return whether that succeeded."""
    # A `Selection` is an index such as `x[i, 2:]`. Reading it may copy, so a final one does the write itself.
    last_op = path[-1] if path else None
    target = read_through(array, path[:-1] if isinstance(last_op, Selection) else path)
    if target is not array and not (isinstance(target, np.ndarray) and np.may_share_memory(target, array)):
        return False  # An index is traced, or a reshape had to copy.
    if (key := id(array)) not in written_arrays:
        written_arrays[key] = weakref.ref(array, partial(written_arrays.pop, key))
    if isinstance(last_op, Selection):
        return last_op.put_in_place(target, part)
    target[...] = part
    return True


def pins_written_array(x: np.ndarray) -> bool:
    """Return whether `x` is a small view of a written array, whose next write would have to copy it all."""
    base = x.base
    return base is not None and id(base) in written_arrays and is_small_part(x.size, base.size)


@dataclass(slots=True, eq=False)
class ViewUpdate(Linear):
    """The first operand, with the second in place of the elements that `path` leads to, none of them twice.

    Only eager code applies this op, to NumPy arrays that may have graph nodes and tangents. The derivative rules also
    take traced cotangents.

    Attributes:
        path: The view ops, which only select and rearrange elements.
        in_place: Whether the caller gives up the first operand, with its tangents, so that they can be overwritten.
    """

    path: Sequence[ViewOp]
    in_place: bool

    @property
    def name(self) -> str:
        return "update"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        x, part = args
        result = x if self.in_place and x.flags.owndata and x.flags.writeable else np.array(x, order="C")
        if overwrite_through(result, self.path, np.asarray(part)):
            return result
        return np.array(replace_through(result, self.path, part), order="C")

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        g_part = read_through(g, self.path)
        return g_part if index else replace_through(g, self.path, zeros_like(g_part))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if index == 1:
            return self.transpose(index, g, shape)
        # Mask out the overwritten elements, so that a NaN in their derivatives cannot reach a gradient.
        return self.vjp_masked(index, MaskedCotangent(g, broadcast_scalar(shape, True, bool_)), saved, shape)
