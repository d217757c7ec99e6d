"""A cell holds a value, or is a live view of part of another cell."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol, Self, cast

import numpy as np

from wengert.core.dtypes import DType
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.core.world import Axis
from wengert.interpreters.graph import Node
from wengert.interpreters.recording import GradTracer, Recorder
from wengert.ops.indexing import Selection
from wengert.ops.linear import zeros_like
from wengert.ops.shaping import Reshape, Transpose, inverse_permutation, reshape, transpose


class FrameTag:
    """Where a cell's value is valid: the top level, or one run of a transform. Its recorder keeps history there."""

    def __init__(self, outer: FrameTag | None, recorder: Recorder) -> None:
        self.outer, self.recorder = outer, recorder


TOP = FrameTag(None, Recorder("history", is_history=True))


class Cell:
    """The state of a tensor. A frame reads and writes it."""

    __slots__ = ("__weakref__", "_grad", "_origin", "_paused", "_tag", "_value", "_views")
    _value: Value
    _tag: FrameTag | ViewInfo
    _grad: Cell | None
    _views: set[weakref.ref[Cell]] | None  # those whose cached value is current
    _weak_dtype: DType | None = None  # of a traced Python number: the dtype that it takes where nothing else decides
    _is_read_only = False
    _is_key = False
    # These two are unset on most cells, so that making a cell costs nothing for them.
    _paused: tuple[Recorder, Node]  # the source node, with the hooks, that a frozen leaf had
    _origin: tuple[object, ...]  # of a module's leaf: the parameter that it stands for

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._value.shape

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
        """Return the value that a transform starts from. Only the global random stream returns another value."""
        return value

    def _like(self, value: Value, home: FrameTag) -> Cell:
        """A cell for something of this one's type, such as its gradient."""
        raise NotImplementedError

    def _proxy(self, value: Value, home: FrameTag) -> Self:
        """A cell that stands in for this one inside a transform."""
        return self._new(value, home)

    def _for_each_lane(self, axis: Axis) -> Cell | None:
        """For a cell that the examples of a `vmap` must not share, a value of their own for each of them."""
        return None

    @classmethod
    def _new(cls, value: Value, home: FrameTag | ViewInfo) -> Self:
        cell = object.__new__(cls)
        cell._value, cell._tag, cell._grad, cell._views = value, home, None, None
        return cell


class ViewOp(Protocol):
    """A way to take part of a value, and to put a changed part back."""

    def get(self, x: Value) -> Value: ...
    def put(self, x: Value, part: Value) -> Value: ...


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
    """Makes a cell a view: its value is `step.get` of that of `base`, and is cached until `root` is written."""

    __slots__ = ("base", "node", "op", "parent", "recording", "root", "stale", "tag")

    def __init__(self, base: Cell, step: ViewOp, home: FrameTag, recording: bool) -> None:
        self.base, self.op, self.tag, self.recording = base, step, home, recording
        self.root = root_of(base)
        self.stale = False
        # The last nodes that the view and its base had.
        self.node: Node | None = None
        self.parent: weakref.ref[Node] | None = None  # weak, or a stale view would keep all later history

    def cache(self, view: Cell, value: Value) -> None:
        view._value, self.stale = value, False
        root = root_of(self.root)
        if (views := root._views) is None:
            views = root._views = set()
        views.add(weakref.ref(view, views.discard))


class SharedMemory(Cell):
    """The hidden base of tensors that share `array` with another library.

    Either side may change it at any time, so reading copies the part that is read, and writing goes into the array.
    """

    __slots__ = ("array",)
    array: np.ndarray


def share(cell: Cell, array: np.ndarray, home: FrameTag) -> None:
    """Make `cell` a view of all of `array`."""
    invalidate_views(cell)
    memory = SharedMemory._new(array, home)
    memory.array = cell._value = array
    cell._tag = ViewInfo(memory, ReshapeView(array.shape), home, recording=True)
    cell._tag.stale = True


def shared_part(cell: Cell) -> np.ndarray | None:
    """What `cell` shows of another library's array, if that is where its values are."""
    root, steps = root_of(cell), []
    if type(root) is not SharedMemory or root._value is not root.array:
        return None
    while isinstance(lens := cell._tag, ViewInfo):
        steps.append(lens.op)
        cell = lens.base
    part: Value = root.array
    for step in reversed(steps):
        part = step.get(part)
    return np.asarray(part) if cell is root else None


def root_of(cell: Cell) -> Cell:
    while isinstance(cell._tag, ViewInfo):  # more than once only if a root has been shared since
        cell = cell._tag.root
    return cell


def check_not_read_only(cell: Cell) -> None:
    """Raise if `cell` is read-only, as a value of a `state_dict()` is, or is a view of such a cell."""
    while not cell._is_read_only:
        if not isinstance(lens := cell._tag, ViewInfo):
            return
        cell = lens.base
    raise RuntimeError(
        "this tensor is a snapshot, as the values of a state_dict() are, so a write would not reach its owner; use "
        "assign on the Variable itself, or compute new tensors (state[name] = state[name] / 2) for load_state_dict"
    )


def tag_of(cell: Cell) -> FrameTag:
    return cell._tag.tag if isinstance(cell._tag, ViewInfo) else cell._tag


def invalidate_views(root: Cell) -> None:
    """Make the views of `root` derive their values again, and let go of its array."""
    views, root._views = root._views, None
    while views:
        view = views.pop()()
        if view is not None and isinstance(view._tag, ViewInfo):
            view._value, view._tag.stale = zeros_like(view._value), True


def _holders(cell: Cell) -> int:
    return sys.getrefcount(cell._value)


_SOLE_HOLDER = _holders(Cell._new(np.empty(0), TOP))


def _array_holders(cell: Cell) -> int:
    return sys.getrefcount(cast("GradTracer", cell._value).value)


class Donation(FrameTag):
    """The home of cells whose arrays compiled code may be overwriting. Another thread that reads one waits."""

    def __init__(self, home: FrameTag, cells: Sequence[Cell]) -> None:
        super().__init__(home.outer, home.recorder)
        self.tag, self.cells = home, cells
        self.lock, self.process = threading.RLock(), os.getpid()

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
        with self.lock if self.process == os.getpid() else nullcontext():  # the lender does not survive a fork
            if cell._tag is self:
                cell._tag = self.tag

    def can_donate(self, cell: Cell, listed: int) -> bool:
        """Whether nothing but the cell holds its array, apart from the caller's `listed` references to its value."""
        if cell._tag is not self:
            return False
        invalidate_views(cell)
        if _holders(cell) != _SOLE_HOLDER + listed:
            return False
        return type(cell._value) is not GradTracer or _array_holders(cell) == _SOLE_HOLDER


def _may_overwrite(root: Cell) -> bool:
    if type(root) is SharedMemory:
        return root._value is root.array and root.array.flags.writeable
    if _holders(root) != _SOLE_HOLDER:  # its views hold it too
        return False
    return isinstance(root._value, np.ndarray) and root._value.flags.owndata and root._value.flags.writeable


def write_in_place(root: Cell, steps: Sequence[ViewOp], part: np.ndarray) -> bool:
    """Write into the array of `root` if that is shared, or if nobody could tell because nothing else holds it."""
    if not _may_overwrite(root):
        return False
    array, last = root._value, steps[-1] if steps else None
    target: Value = array
    for step in steps[:-1] if isinstance(last, Selection) else steps:
        target = step.get(target)
    if not isinstance(target, np.ndarray) or not np.may_share_memory(target, np.asarray(array)):
        return False  # an index is traced, or a reshape had to copy
    if isinstance(last, Selection):
        return last.put_in_place(target, part)
    target[...] = part
    return True
