"""The cell, which is the mutable state of a tensor, and the views between cells.

A cell either holds its own value or is a view of a *base* cell. Following the bases leads to the *root*, which is not
a view. A write to a view replaces the root's value, and marks all views of that root as stale.

Values are immutable in principle. As an optimization, an array is overwritten in place when its reference count shows
that only its cell holds it.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from wengert.core.dtypes import DType
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.core.world import Axis
from wengert.interpreters.eager_values import is_sole_holder
from wengert.interpreters.graph import Node
from wengert.interpreters.recording import GradTracer, Recorder
from wengert.ops.linear import zeros_like
from wengert.ops.shaping import Reshape, Transpose, inverse_permutation, reshape, transpose
from wengert.ops.views import ViewOp, overwrite_through, owns_writable_memory


class FrameTag:
    """Names the frame in which a cell's value is valid, without keeping that frame alive.

    Attributes:
        outer: The tag of the enclosing frame, or None at the top level.
        recorder: The level that builds the frame's autograd graph. It is closed once the frame has ended.
    """

    def __init__(self, outer: FrameTag | None, recorder: Recorder) -> None:
        self.outer = outer
        self.recorder = recorder


# The top-level frames of all threads share this tag, and therefore share their tensors and their history.
TOP_LEVEL_TAG = FrameTag(None, Recorder("history", is_history=True))


class Cell:
    """The state of a tensor. Read and write it through the running `Frame`.

    Attributes:
        _value: The current value. A stale view holds a placeholder with the right shape and dtype.
        _tag: The tag of the cell's frame. A view has its `ViewInfo` here instead, so that a single comparison tells
            an eager op whether it may use `_value` directly.
        _grad: The cell that `.grad` returns.
        _views: For a root, the views whose cached values are up to date.
        _weak_dtype: For a weak scalar, the dtype that it takes when no other operand decides. Otherwise None.
        _frozen_leaf: For a leaf that has stopped requiring grad, its former recorder and graph node. The node holds
            the leaf's hooks.
        _origin: For a tensor in a module that was rebuilt from a tree, such as a module of gradients, the parameter
            that was in the same position. See `nn/machinery/origins.py`.
    """

    __slots__ = ("__weakref__", "_frozen_leaf", "_grad", "_origin", "_tag", "_value", "_views")
    _value: Value
    _tag: FrameTag | ViewInfo
    _grad: Cell | None
    _views: set[weakref.ref[Cell]] | None
    _weak_dtype: DType | None = None
    _is_read_only = False
    _is_key = False  # Whether the cell holds random keys.
    _follows_numpy = False  # Whether operators follow NumPy's rules for dtypes. See `numpy_tensor.py`.
    # These two slots stay unset on most cells, so that they add nothing to the cost of creating a cell.
    _frozen_leaf: tuple[Recorder, Node]
    _origin: tuple[object, ...]

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._value.shape

    if not TYPE_CHECKING:  # To a type checker, the shape stays read-only.

        @shape.setter
        def shape(self, shape: Shape) -> None:
            raise AttributeError(f"a tensor's shape cannot be assigned; write `x = x.reshape({shape})`")

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        return self._value.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._value.size

    def _claim(self, value: Value) -> Value:
        """Return the value that `jit` passes to its program for this cell, which holds `value`.

        Only the cell with the global random key overrides this, so that no two threads draw from the same key.
        """
        return value

    def _new_like(self, value: Value, tag: FrameTag) -> Cell:
        """Return a new tensor for a value that is derived from this cell, such as its gradient or its clone."""
        raise NotImplementedError

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        """Return a new cell of the same class, for use as this cell's proxy inside a transform, or as its copy."""
        return self._new(value, tag)

    def _per_example_values(self, axis: Axis) -> Cell | None:
        """Return a separate value for each example of a `vmap`, stacked, or None if the examples share this cell."""
        return None

    @classmethod
    def _new(cls, value: Value, tag: FrameTag | ViewInfo) -> Self:
        cell = object.__new__(cls)
        cell._value, cell._tag, cell._grad, cell._views = value, tag, None, None
        return cell


@dataclass(slots=True)
class ReshapeView:
    shape: Shape

    def get(self, x: Value) -> Value:
        return Reshape(self.shape)(x)

    def put(self, x: Value, part: Value) -> Value:
        return reshape(part, x.shape)


@dataclass(slots=True)
class TransposeView:
    axes: tuple[int, ...]

    def get(self, x: Value) -> Value:
        return Transpose(self.axes)(x)

    def put(self, x: Value, part: Value) -> Value:
        return transpose(part, inverse_permutation(self.axes))


class ViewInfo:
    """The data that makes a cell a view. The view's value is `op.get` of the value of `base`.

    Attributes:
        base: The cell that the view was taken from, which may be a view itself.
        op: The relation between the view and `base`.
        tag: The tag of the view's frame.
        recording: False if the view was taken under `no_grad`, in which case it never has history.
        root: The root of `base`.
        stale: Whether the root has been written since the view's value was cached.
        node: The graph node that the view had when its value was last computed.
        base_node: The node that `base` had at that time. The reference is weak, because pruning keeps all history that
            descends from a referenced node, so a stale view would keep that history from being freed.
    """

    __slots__ = ("base", "base_node", "node", "op", "recording", "root", "stale", "tag")

    def __init__(self, base: Cell, op: ViewOp, tag: FrameTag, recording: bool) -> None:
        self.base = base
        self.op = op
        self.tag = tag
        self.recording = recording
        self.root = root_of(base)
        self.stale = False
        self.node: Node | None = None
        self.base_node: weakref.ref[Node] | None = None

    def cache(self, view: Cell, value: Value) -> None:
        """Store the up-to-date `value` in `view`, and register the view for invalidation by the root's next write."""
        view._value = value
        self.stale = False
        root = root_of(self.root)
        if (views := root._views) is None:
            views = root._views = set()
        views.add(weakref.ref(view, views.discard))


class SharedMemory(Cell):
    """The hidden root of the tensors that share `array` with another library.

    Either library may change the array at any time. So a read copies the elements that it needs, and a write goes into
    the array itself.
    """

    __slots__ = ("array",)
    array: np.ndarray


def share_memory(cell: Cell, array: np.ndarray, tag: FrameTag) -> None:
    """Make `cell` a view of all of `array`."""
    invalidate_views(cell)
    memory = SharedMemory._new(array, tag)
    memory.array = cell._value = array
    cell._tag = ViewInfo(memory, ReshapeView(array.shape), tag, recording=True)
    cell._tag.stale = True


def shared_part(cell: Cell) -> np.ndarray | None:
    """Return the elements of `cell` within another library's array, or None if `cell` does not share its memory."""
    root = root_of(cell)
    if type(root) is not SharedMemory or root._value is not root.array:
        return None
    view_ops = []
    while isinstance(view_info := cell._tag, ViewInfo):
        view_ops.append(view_info.op)
        cell = view_info.base
    part: Value = root.array
    for view_op in reversed(view_ops):
        part = view_op.get(part)
    return np.asarray(part) if cell is root else None


def root_of(cell: Cell) -> Cell:
    """Return the cell that holds the values of `cell`, which is `cell` itself unless it is a view."""
    while isinstance(cell._tag, ViewInfo):  # This repeats only if `share_memory` has turned a former root into a view.
        cell = cell._tag.root
    return cell


def check_not_read_only(cell: Cell) -> None:
    """Raise if `cell` is read-only, as a value of a `state_dict()` is, or is a view of such a cell."""
    while not cell._is_read_only:
        if not isinstance(view_info := cell._tag, ViewInfo):
            return
        cell = view_info.base
    raise RuntimeError(
        "this tensor is a snapshot, as the values of a state_dict() are, so a write would not reach its owner; use "
        "assign on the Variable itself, or compute new tensors (state[name] = state[name] / 2) for load_state_dict"
    )


def tag_of(cell: Cell) -> FrameTag:
    return cell._tag.tag if isinstance(cell._tag, ViewInfo) else cell._tag


def invalidate_views(root: Cell) -> None:
    """Mark the views of `root` as stale, and drop their references to its array."""
    views, root._views = root._views, None
    while views:
        view = views.pop()()
        if view is not None and isinstance(view._tag, ViewInfo):
            view._value = zeros_like(view._value)  # Broadcast zeros keep the shape and dtype, and take no memory.
            view._tag.stale = True


def _value_refcount(cell: Cell) -> int:
    return sys.getrefcount(cell._value)


# The count for a value that only its cell refers to. It is measured because it depends on the Python version.
_UNSHARED_REFCOUNT = _value_refcount(Cell._new(np.empty(0), TOP_LEVEL_TAG))


def _wrapped_array_refcount(cell: Cell) -> int:
    return sys.getrefcount(cast("GradTracer", cell._value).value)


class Suspension(FrameTag):
    """A tag that takes the place of a cell's usual tag, so that each use of the cell calls `wait_for` first."""

    def wait_for(self, cell: Cell) -> None:
        """Give `cell` its usual tag back once the cell can be used, or raise."""
        raise NotImplementedError


class Donation(Suspension):
    """A temporary tag for the cells whose arrays a compiled call may be overwriting.

    Inside the `with` block, another thread that reads one of these cells waits until the call has finished.
    """

    def __init__(self, tag: FrameTag, cells: Sequence[Cell]) -> None:
        super().__init__(tag.outer, tag.recorder)
        self.tag = tag
        self.cells = cells
        self.lock = threading.RLock()
        self.process_id = os.getpid()

    def __enter__(self) -> Self:
        self.lock.acquire()
        for cell in self.cells:
            if cell._tag is self.tag:
                cell._tag = self
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            for cell in self.cells:
                if cell._tag is self:
                    cell._tag = self.tag
        finally:
            self.lock.release()

    def wait_for(self, cell: Cell) -> None:
        """Wait until the compiled call has finished, and give `cell` its usual tag back."""
        # After a fork, the thread that holds the lock does not exist in the child, and so would never release it.
        with self.lock if self.process_id == os.getpid() else nullcontext():
            if cell._tag is self:
                cell._tag = self.tag

    def can_donate(self, cell: Cell, known_references: int) -> bool:
        """Return whether only `cell` holds its array. `known_references` counts the caller's own references."""
        if cell._tag is not self:
            return False
        invalidate_views(cell)
        if _value_refcount(cell) != _UNSHARED_REFCOUNT + known_references:
            return False
        return type(cell._value) is not GradTracer or _wrapped_array_refcount(cell) == _UNSHARED_REFCOUNT


def _may_overwrite(root: Cell) -> bool:
    """Return whether the array of `root` may be changed in place, instead of being replaced."""
    if type(root) is SharedMemory:
        return root._value is root.array and root.array.flags.writeable
    return isinstance(root._value, np.ndarray) and is_sole_holder(root, "_value") and owns_writable_memory(root._value)


def write_in_place(root: Cell, view_ops: Sequence[ViewOp], part: np.ndarray) -> bool:
    """Try to write `part` directly into the array of `root`, and return whether that succeeded.

    The array may be overwritten if it is shared with another library, or if nothing but `root` refers to it. The caller
    must first invalidate the views, which refer to the array too. `view_ops` lead from `root` to the written elements.
    """
    return _may_overwrite(root) and overwrite_through(cast("np.ndarray", root._value), view_ops, part)
