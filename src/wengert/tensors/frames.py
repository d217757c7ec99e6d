"""Frames: how the running thread reads and writes cells, at the top level or inside a transform.

Inside a transform, a cell from outside is represented by a twin that is made when it is first used. Changes go to the
twin, and reach the cell itself when the transform has ended without an error.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from wengert.core.devices import CPU, Device, device_of
from wengert.core.dtypes import DType, float32, is_half
from wengert.core.values import NUMPY_TYPES, Level, Tracer, Value, strip_closed_tracers
from wengert.core.world import Axis
from wengert.interpreters.graph import Node, source_node
from wengert.interpreters.recording import GradTracer, Recorder, detached
from wengert.ops.elementwise import reassign
from wengert.ops.transfer import move
from wengert.tensors.cell import (
    TOP,
    Cell,
    Donation,
    FrameTag,
    SharedMemory,
    ViewInfo,
    ViewOp,
    check_not_read_only,
    invalidate_views,
    root_of,
    shared_part,
    tag_of,
    write_in_place,
)
from wengert.tensors.dtype_views import CastView
from wengert.tensors.view_merging import skip_unused_bases


class Mode(NamedTuple):
    """The settings under which a function runs. With its inputs, they decide what a trace of it holds."""

    recording: bool = True  # False under no_grad
    default_float: DType = float32
    taping: bool = False  # a tape is open
    differentiator: str | None = None  # the innermost transform that takes derivatives
    transform: str | None = None  # the innermost transform other than jit
    inlining: bool = False  # a jitted function is simply called: inside another trace, or under no_jit
    eager: bool = False  # under no_jit, where loops and branches are Python's too
    device: Device | None = None  # that `wg.device` has chosen
    debug_hooks: tuple[str, ...] = ()  # the tools of `wg.debug` that are at work, by name
    detects_nans: bool = False  # Under `wg.debug.detect_nans`, every write is an op that leaves its arguments intact.
    stream: Hashable = None  # what stands in for the global random stream
    axes: tuple[Axis, ...] = ()  # those that have a name, or span ranks

    @property
    def is_tracing(self) -> bool:
        return self.inlining and not self.eager


class Tape(Protocol):
    def _sees(self, node: Node) -> bool: ...


@dataclass(eq=False)
class TapeWatch:
    """The source node that tapes give to a cell without history."""

    cell: Cell
    node: Node


@dataclass(eq=False)
class Capture:
    """A cell from outside the frame, and its twin inside."""

    position: int
    original: Cell
    proxy: Cell
    was_leaf: bool
    watched: bool  # it has history only because a tape outside watches it
    tracked_write: bool | None = None  # None until it is written
    grad_known: bool = False  # the twin's `.grad` has been fetched or set
    grad_set: bool = False


class Frame:
    def __init__(self, parent: Frame | None = None, level: Level | None = None, mode: Mode | None = None) -> None:
        self.parent, self.level = parent, level
        # Its recorder opens after the level and so ranks above it: under vmap, a tape sees single examples.
        self.tag: FrameTag = TOP if parent is None else FrameTag(parent.tag, Recorder("history", is_history=True))
        self.recorder = self.tag.recorder
        self.unspent_tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        self.open_tapes: dict[Tape, dict[int, TapeWatch]] = {}  # each with what it watches, by the id of the cell
        self.watches: weakref.WeakValueDictionary[int, TapeWatch] = weakref.WeakValueDictionary()
        self.watched: dict[int, TapeWatch] = {}  # those of the open tapes
        self.captures: dict[int, Capture] = {}  # by the id of the twin
        self.proxies: dict[int, Cell] = {}  # by the id of the outer cell
        self.outer_history: dict[Node, Cell] = {}  # sources whose history goes on outside, and the outer cell of each
        self.idle_hooks: set[object] = set()
        self.set_mode(mode or Mode())

    def set_mode(self, mode: Mode) -> None:
        self.mode = mode
        self.device = mode.device  # Every eager op reads this, and an attribute is quicker than a tuple's field.
        # A cell with this home can be read without calling `read`.
        self.direct_tag = self.tag if mode.recording and not self.watched else None

    def tapes_changed(self) -> None:
        before = self.watched
        self.watched = {key: watch for watches in self.open_tapes.values() for key, watch in watches.items()}
        for key in before.keys() ^ self.watched.keys():
            invalidate_views(root_of((before.get(key) or self.watched[key]).cell))
        taping = bool(self.open_tapes) or (self.parent is not None and self.parent.mode.taping)
        self.set_mode(self.mode._replace(taping=taping))

    def watch(self, cell: Cell, tape: Tape) -> TapeWatch:
        """The watch on a local cell, which all tapes share."""
        watch = self.watches.setdefault(id(cell), TapeWatch(cell, source_node(cell._value)))
        if tape in self.open_tapes and id(cell) not in self.watched:
            self.watched[id(cell)] = watch
            invalidate_views(root_of(cell))
            self.set_mode(self.mode)
        return watch

    def stack(self) -> list[Frame]:
        """This frame and those around it."""
        return [self, *(self.parent.stack() if self.parent else ())]

    # Reading

    def read(self, cell: Cell) -> Value:
        if cell._tag is self.direct_tag:
            return cell._value
        value = self.read_with_history(cell)
        return value if self.mode.recording else detached(value)

    def read_with_history(self, cell: Cell) -> Value:
        """The value with its history, even under `no_grad`."""
        if cell._tag is not self.tag:
            cell = self.resolve(cell)
            if not isinstance(cell._value, Tracer) and (part := shared_part(cell)) is not None:
                return self._watched(cell, part.copy())
        return self._watched(cell, cell._value) if self.watched else cell._value

    def _watched(self, cell: Cell, value: Value) -> Value:
        if (watch := self.watched.get(id(cell))) and not self.recorder.node_of(value):
            return GradTracer(self.recorder, value, watch.node)
        return value

    def resolve(self, cell: Cell) -> Cell:
        """The cell that stands for `cell` here, with its value up to date."""
        while type(cell._tag) is Donation:
            cell._tag.wait_for(cell)
        if cell._tag is self.tag:
            return cell
        if tag_of(cell).recorder.closed:
            _adopt(cell)
        if tag_of(cell) is not self.tag:
            return self.capture(cell)
        stale = []
        view = cell
        while isinstance(lens := view._tag, ViewInfo) and lens.stale:
            stale.append((view, lens))
            view = lens.base
        for view, lens in reversed(stale):
            self._derive(view, lens)
        return cell

    def _derive(self, view: Cell, lens: ViewInfo) -> None:
        """Bring a view up to date. It keeps its node, and so its hooks and its place on tapes, while its base does."""
        base: Value | None = None if self.watched else shared_part(lens.base)
        if base is None:
            base = self.read_with_history(lens.base) if lens.recording else detached(self.read_with_history(lens.base))
        parent = self.recorder.node_of(base)
        is_same = parent is not None and lens.parent is not None and parent is lens.parent()
        if is_same and lens.node is not None and lens.node.saved is not None:
            value: Value = GradTracer(self.recorder, lens.op.get(self.recorder.unwrap(base)), lens.node)
        else:
            value = lens.op.get(base)
        if parent is not None:
            lens.parent, lens.node = weakref.ref(parent), self.recorder.node_of(value)
        lens.cache(view, value)

    def node_of(self, cell: Cell) -> Node | None:
        return self.recorder.node_of(self.read_with_history(cell))

    def is_leaf(self, cell: Cell) -> bool:
        """Whether `cell` requires grad for its own sake, and not because of what it was computed from."""
        return _leaf_node(self.resolve(cell), self.recorder) is not None

    # Writing

    def view(self, cell: Cell, step: ViewOp, cls: type[Cell]) -> Cell:
        base = self.resolve(cell)
        lens = ViewInfo(base, step, self.tag, self.mode.recording)
        if lens.root is not base:
            skip_unused_bases(base)
        view = cls._new(base._value, lens)
        self._derive(view, lens)
        return view

    def check_writable(self, cell: Cell) -> None:
        if self.is_leaf(root_of(self.resolve(cell))):
            raise RuntimeError(
                "a leaf that requires grad cannot be changed while history is recorded; "
                "use assign, assign_add or assign_sub, or change it under wg.no_grad()"
            )

    def write(self, cell: Cell, part: Value, tracked: bool, step: ViewOp | None = None) -> None:
        """Replace the value of `cell`, or what `step` takes of it. What is written untracked is a constant."""
        if tracked:
            self.check_writable(cell)
        self.put(cell, part if tracked else detached(part), tracked, step)

    def put(self, cell: Cell, part: Value, tracked: bool, step: ViewOp | None = None) -> None:
        root = self.resolve(cell)
        if root._is_read_only or root._tag is not self.tag:
            check_not_read_only(root)
        path = [] if step is None else [(root, step)]
        while isinstance(lens := root._tag, ViewInfo):
            root = lens.base
            path.append((root, lens.op))
        if type(part) not in NUMPY_TYPES or device_of(root._value) is not CPU:  # A write keeps the target's device.
            part = move(part, device_of(root._value))
        invalidate_views(root)
        plain = path and not isinstance(part, Tracer) and id(root) not in self.watched
        plain = plain and not (self.mode.detects_nans and type(root) is not SharedMemory)
        if not (plain and write_in_place(root, [step for _, step in reversed(path)], np.asarray(part))):
            for base, way in path:
                part = way.put(self.read_with_history(base), part)
            if type(root) is SharedMemory and isinstance(part, np.ndarray) and write_in_place(root, [], part):
                invalidate_views(root)
            else:
                self._store(root, part, tracked)
        if loan := self.captures.get(id(root)):
            loan.tracked_write = tracked or bool(loan.tracked_write)

    def keeps_node(self, cell: Cell) -> bool:
        """Whether `cell` stays the same source when constants are written to it: it is a leaf, or watched outside."""
        loan = self.captures.get(id(cell))
        return self.is_leaf(cell) or (loan is not None and loan.watched and not loan.tracked_write)

    def _store(self, cell: Cell, value: Value, tracked: bool) -> None:
        node = self.recorder.node_of(cell._value)
        if node and not tracked and self.keeps_node(cell):
            old, value = self.recorder.unwrap(cell._value), detached(value)
            # Seen from outside this frame too, what follows depends on the same leaf.
            value = GradTracer(self.recorder, reassign(old, value) if isinstance(old, Tracer) else value, node)
        elif node and _is_owner(cell, node) and (successor := self.recorder.node_of(value)):
            successor.ensure_metadata().owner = weakref.ref(cell)  # retain_grad goes on
        cell._value = value
        invalidate_views(cell)

    def set_requires_grad(self, cell: Cell, wanted: bool) -> None:
        cell = self.resolve(cell)
        if self.recorder.node_of(cell._value) is None:
            if not wanted:
                return
            cell._value = self.recorder.unwrap(self.read_with_history(cell))
            cell._tag = self.tag  # a view parts from its base, which would otherwise overwrite the leaf
            cell._value = self._resumed(cell)
        elif wanted:
            return
        elif node := _leaf_node(cell, self.recorder):
            cell._paused = self.recorder, node
            cell._value = detached(cell._value) if id(cell) in self.captures else self.recorder.unwrap(cell._value)
        else:
            raise RuntimeError("requires_grad_: only a leaf can stop requiring grad; use detach() on a computed tensor")
        invalidate_views(cell)

    def _resumed(self, cell: Cell) -> GradTracer:
        """The cell's value as a leaf. A cell that was a leaf before keeps its hooks and its earlier results."""
        leaf = _as_leaf(cell, cell._value, self.recorder)
        if (paused := self._paused(cell)) is None:
            return leaf
        (recorder, old), new = paused, leaf.node
        is_alike = (old.shape, old.dtype, old.ensure_metadata().device) == (
            new.shape,
            new.dtype,
            new.ensure_metadata().device,
        )
        if recorder is self.recorder and is_alike:
            return GradTracer(recorder, cell._value, old)
        new.ensure_metadata().hooks = (
            old.ensure_metadata().hooks
        )  # the same table, from which their handles remove them
        return leaf

    def _paused(self, cell: Cell) -> tuple[Recorder, Node] | None:
        paused: tuple[Recorder, Node] | None = getattr(cell, "_paused", None)
        loan = self.captures.get(id(cell))
        return self.outside()._paused(loan.original) if paused is None and loan is not None else paused

    def grad_of(self, cell: Cell) -> Cell | None:
        cell = self.resolve(cell)
        if (loan := self.captures.get(id(cell))) and not loan.grad_known:
            cell._grad, loan.grad_known = self.fetch_grad(loan), True
        return cell._grad

    def set_grad(self, cell: Cell, grad: Cell | None) -> None:
        cell = self.resolve(cell)
        cell._grad = grad
        if loan := self.captures.get(id(cell)):
            loan.grad_known = loan.grad_set = True

    def as_grad(self, cell: Cell, total: Cell) -> Cell:
        """The `.grad` of `cell` that shows `total`. In half precision a sum stops growing, so it views float32."""
        dtype = cell._value.dtype
        is_wider = is_half(dtype) and total._value.dtype == float32
        return self.view(total, CastView(dtype), type(total)) if is_wider else total

    def total_of(self, grad: Cell) -> Cell:
        """The inverse of `as_grad`."""
        lens = (grad := self.resolve(grad))._tag
        return lens.base if isinstance(lens, ViewInfo) and isinstance(lens.op, CastView) else grad

    # Cells from outside

    def outside(self) -> Frame:
        if self.parent is None:
            raise RuntimeError("a tensor that belongs to a running transform was used outside it, or by another thread")
        return self.parent

    def capture(self, cell: Cell) -> Cell:
        outer = self.outside().resolve(cell)
        if (twin := self.proxies.get(id(outer))) is None:
            twin = self.proxies[id(outer)] = self.make_proxy(outer, lambda value: value)
        return twin

    def fetch_grad(self, loan: Capture) -> Cell | None:
        return self.outside().grad_of(loan.original)

    def make_proxy(self, cell: Cell, convert: Callable[[Value], Value]) -> Cell:
        """A new twin of `cell`, holding its converted value. It requires grad if the cell does."""
        parent = self.outside()
        cell = parent.resolve(cell)
        outside = parent.node_of(cell)
        watched = outside is not None and (parent.recorder.node_of(cell._value) is None or parent.keeps_node(cell))
        # A frame that is itself under no_grad detaches what it reads, and must keep what it does not overwrite.
        twin = cell._proxy(
            convert(parent.read(cell) if self.mode.recording else parent.read_with_history(cell)), self.tag
        )
        loan = self.captures[id(twin)] = Capture(len(self.captures), cell, twin, parent.is_leaf(cell), watched)
        if outside is not None:
            twin._value = value = self.recorder.track(twin._value)
            if outside.metadata is not None:
                value.node.ensure_metadata().hooks = dict(outside.metadata.hooks)
            if loan.was_leaf:
                value.node.ensure_metadata().owner = weakref.ref(twin)
            else:
                self.outer_history[value.node] = cell
        return twin


def _is_owner(cell: Cell, node: Node) -> bool:
    return node.metadata is not None and node.metadata.owner is not None and node.metadata.owner() is cell


def _leaf_node(cell: Cell, recorder: Recorder) -> Node | None:
    node = recorder.node_of(cell._value)
    return node if node and not node.parents and _is_owner(cell, node) else None


def _as_leaf(cell: Cell, value: Value, recorder: Recorder) -> GradTracer:
    leaf = recorder.track(value)
    leaf.node.ensure_metadata().owner = weakref.ref(cell)
    return leaf


def _adopt(cell: Cell) -> None:
    """Move a cell that outlived its transform to the nearest home that is still open."""
    home = born = tag_of(cell)
    while home.recorder.closed and home.outer is not None:
        home = home.outer
    if isinstance(lens := cell._tag, ViewInfo) and lens.stale:
        _adopt(lens.base)
        cell._value = lens.op.get(lens.base._value)
    value = strip_closed_tracers(cell._value)
    if _leaf_node(cell, born.recorder) and not home.recorder.node_of(value):
        value = _as_leaf(cell, value, home.recorder)
    cell._value, cell._tag = value, home


class _ThreadState(threading.local):
    frame = Frame()  # for a finalizer that the garbage collector runs while a new thread is making its own

    def __init__(self) -> None:
        self.frame = Frame()


thread_state = _ThreadState()
