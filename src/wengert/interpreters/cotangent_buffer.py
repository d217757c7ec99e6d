"""The cotangent of an array that eager code has written piece by piece, which the backward pass updates in place.

The vjp of a write reads a part of the cotangent and clears that part, and the vjp of a read adds to a part. One
buffer serves all the versions of the array in turn, so a loop of reads and writes costs only the size of those parts.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wengert.core.cotangent_types import Cotangent, DeferredCotangent, MaskedCotangent
from wengert.core.values import NUMPY_TYPES, Value
from wengert.interpreters.eager_values import copy_arrays, is_eager
from wengert.interpreters.graph import Node
from wengert.interpreters.view_update import ViewUpdate
from wengert.ops.cotangents import PiecewiseCotangent, accumulate, resolve
from wengert.ops.gathering import MANY_UPDATES, GatherCotangent
from wengert.ops.indexing import Selection
from wengert.ops.linear import zeros_like
from wengert.ops.shaping import Reshape, Transpose
from wengert.ops.slicing import Slice, SliceCotangent, to_numpy_index
from wengert.ops.views import ViewOp, read_through

_ALL_SELECTED = np.array(True)
_MAX_VIEW_DEPTH = 8  # Without a limit, each view of a long chain would search the whole chain.


class _Term(NamedTuple):
    """A contribution to the elements in `window`, or at `indices` if those are given. An index may repeat."""

    window: tuple[int | slice, ...]
    indices: tuple[np.ndarray, ...]
    value: Value
    mask: np.ndarray


class CotangentBuffer(DeferredCotangent):
    """A masked cotangent whose arrays may be overwritten.

    Attributes:
        value: A NumPy array, or a tracer around such arrays if the backward pass is itself differentiated or batched.
        mask: A NumPy array of the same shape.
        is_private: Whether nothing else refers to the arrays. Otherwise they are copied before they are changed.
    """

    def __init__(self, value: Value, mask: np.ndarray) -> None:
        self.value = value
        self.mask = mask
        self.is_private = False

    def resolve(self, with_mask: bool) -> Value | MaskedCotangent:
        self.is_private = False
        return MaskedCotangent(self.value, self.mask) if with_mask and not self.mask.all() else self.value

    def take(self, path: Sequence[ViewOp]) -> Value | MaskedCotangent:
        """Return the cotangent of the elements that the view ops in `path` select, and clear those elements."""
        value = copy_arrays(read_through(self.value, path), lambda _: True)
        mask = np.array(read_through(self.mask, path))
        update = ViewUpdate(path, self.is_private)
        self.value = update(self.value, zeros_like(value))
        self.mask = update.evaluate(self.mask, np.zeros(mask.shape, bool))
        self.is_private = True
        return value if mask.all() else MaskedCotangent(value, mask)

    def add(self, other: Cotangent) -> Cotangent:
        if self.add_to_view([], other) or self._add_with_ops(other):
            return self
        return accumulate(self.resolve(with_mask=True), resolve(other, with_mask=True))

    def add_to_view(self, views: Sequence[Slice | Reshape | Transpose], g: Cotangent) -> bool:
        """Try to add `g` to the elements that the chain of `views` selects, and return whether that succeeded."""
        if not self.is_private or type(self.value) is not np.ndarray or (terms := _terms_of(g)) is None:
            return False
        value, mask = self.value, self.mask
        for view in views:
            value, mask = view.evaluate(value), view.evaluate(mask)
        is_copy = bool(views) and not (value.base is self.value and mask.base is self.mask)  # A reshape may copy.
        if is_copy or not all(type(term.value) in NUMPY_TYPES for term in terms):
            return False
        for term in terms:
            if term.indices:
                np.add.at(value, term.indices, np.asarray(term.value))
                np.logical_or.at(mask, term.indices, term.mask)
            else:
                value[term.window] += term.value
                mask[term.window] |= term.mask
        return True

    def _add_with_ops(self, g: Cotangent) -> bool:
        """Try to add `g` with ops, which also take tracers, and return whether that succeeded."""
        terms = _terms_of(g) if self.is_private else None
        if terms is None or any(term.indices or not is_eager(term.value) for term in terms):
            return False
        for term in terms:
            selection = Selection(self.value.shape, term.window)
            self.value = ViewUpdate([selection], in_place=True)(self.value, selection.get(self.value) + term.value)
            self.mask[term.window] |= term.mask
        return True


def _terms_of(g: Cotangent | None) -> list[_Term] | None:
    """Return the terms of the sum `g`, or None unless NumPy can apply their indices and masks."""
    pieces: list[tuple[tuple[int | slice, ...], Sequence[Value], Value | MaskedCotangent]] = []
    while g is not None:
        if isinstance(g, SliceCotangent):
            pieces += [(to_numpy_index(key), (), part) for key, part in zip(g.keys, g.parts, strict=True)]
        elif isinstance(g, GatherCotangent) and all(map(_is_short_index, g.keys)):
            pieces += [((), key, part) for key, part in zip(g.keys, g.parts, strict=True)]
        else:
            pieces.append(((), (), resolve(g, with_mask=True)))
            break
        g = g.other_terms
    terms = []
    for window, indices, part in pieces:
        value, mask = _value_and_mask(part)
        if type(mask) not in NUMPY_TYPES:
            return None
        terms.append(_Term(window, tuple(map(np.asarray, indices)), value, np.asarray(mask)))
    return terms


def _value_and_mask(g: Value | MaskedCotangent) -> tuple[Value, Value]:
    return (g.value, g.mask) if isinstance(g, MaskedCotangent) else (g, _ALL_SELECTED)


def _is_short_index(indices: Sequence[Value]) -> bool:
    """Return whether `indices` are NumPy arrays, and few enough that their updates can be summed in the same dtype."""
    return all(type(i) in NUMPY_TYPES for i in indices) and np.broadcast(*map(np.asarray, indices)).size <= MANY_UPDATES


def backward_of_write(node: Node, g: Cotangent, needed: set[Node]) -> list[tuple[Node, Cotangent]]:
    """Like `node.backward` for the node of a `ViewUpdate`, but pass a buffer on to the array's previous version."""
    if (previous := node.parents[0]) is None or previous not in needed:
        return node.backward(g, needed, None)
    if not isinstance(g, CotangentBuffer):
        g = resolve(g, with_mask=True)
        value, mask = _value_and_mask(g)
        if not is_eager(value) or type(mask) not in NUMPY_TYPES:
            return node.backward(g, needed, None)
        g = CotangentBuffer(value, np.broadcast_to(np.asarray(mask), value.shape))
    assert isinstance(node.op, ViewUpdate)
    g_part, part = g.take(node.op.path), node.parents[1]
    return [(previous, g), (part, g_part)] if part is not None and part in needed else [(previous, g)]


def add_to_base(node: Node, g: Cotangent, pending: dict[Node, Cotangent], targets: Collection[Node]) -> bool:
    """If `node` is a view of an array that has a buffer, try to add `g` to that buffer. Return True on success.

    For `x.T[i]`, this avoids the cotangent of `x.T`, which is as large as `x`.
    """
    views: list[Slice | Reshape | Transpose] = []
    while isinstance(g, PiecewiseCotangent) and isinstance(node.op, Slice | Reshape | Transpose):
        if (parent := node.parents[0]) is None or len(views) == _MAX_VIEW_DEPTH:
            break
        views.insert(0, node.op)
        if isinstance(buffer := pending.get(parent), CotangentBuffer):
            return buffer.add_to_view(views, g)
        if parent in targets or parent.metadata is not None:  # The cotangent of this view is wanted.
            break
        node = parent
    return False
