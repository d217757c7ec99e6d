"""The frame, through which the running thread reads and writes cells.

Each thread has a top-level frame, and each running transform adds another. When the code inside a transform first uses
a cell from outside, the frame *captures* that cell: it creates a *proxy* cell, which receives all reads and writes. If
the transform ends without an error, `functionalization.py` applies the proxy's changes to the original.

A cell's *tag* names its frame. A view is computed from its *base*, and following the bases leads to the *root*, which
holds the values. A *source node* is a node of the autograd graph without parents, at which a backward pass ends. A
node's *owner* is the cell whose `.grad` receives its cotangent, and a *leaf* is a cell that owns a source node.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from wengert.core.devices import CPU, Device, device_of
from wengert.core.dtypes import DType, float32, is_half
from wengert.core.values import NUMPY_TYPES, Level, Tracer, Value, strip_closed_tracers
from wengert.core.world import Axis
from wengert.interpreters.eager_values import copy_if_small_view, is_sole_holder
from wengert.interpreters.graph import Node, source_node
from wengert.interpreters.recording import GradTracer, Recorder, detached
from wengert.interpreters.view_update import ViewUpdate
from wengert.ops.elementwise import reassign
from wengert.ops.indexing import UndoLog
from wengert.ops.transfer import move
from wengert.ops.views import ViewOp
from wengert.tensors.cell import (
    TOP_LEVEL_TAG,
    Cell,
    FrameTag,
    SharedMemory,
    Suspension,
    ViewInfo,
    check_not_read_only,
    invalidate_views,
    root_of,
    shared_part,
    tag_of,
    write_in_place,
)
from wengert.tensors.dtype_views import CastView
from wengert.tensors.leaves import leaf_node, owns_node, track_as_leaf, track_as_leaf_again
from wengert.tensors.possible_aliases import PossibleAliases
from wengert.tensors.small_writes import is_small_eager_write
from wengert.tensors.view_merging import skip_unused_bases


class Mode(NamedTuple):
    """The scoped settings under which a function runs. A compiled function has separate traces for each mode."""

    recording: bool = True  # False under `no_grad`.
    # The dtype of `wg.default_dtype`, which overrides the default of the process. It is in a tuple because NumPy's
    # float64 compares equal to None, which would make two different modes equal.
    default_float: tuple[DType] | None = None
    taping: bool = False  # Whether a tape is open, in this frame or in an enclosing frame.
    differentiator: str | None = None  # The name of the innermost transform that takes derivatives.
    transform: str | None = None  # The name of the innermost transform other than `jit`.
    dry_run: bool = False  # True under `Module.build`, whose call only creates weights.
    inlining: bool = False  # Whether jitted functions run as plain Python: inside another trace, or under `no_jit`.
    eager: bool = False  # True under `no_jit`, where loops and branches run as plain Python too.
    device: Device | None = None  # The device of the enclosing `wg.device` scope.
    debug_hooks: tuple[str, ...] = ()  # The names of the active `wg.debug` tools.
    detects_nans: bool = False  # True under `wg.debug.detect_nans`, where writes copy instead of overwriting arrays.
    stream: Hashable = None  # The random generator that replaces the global one, if there is one.
    axes: tuple[Axis, ...] = ()  # The enclosing mapped axes that have a name or span several ranks.

    @property
    def is_tracing(self) -> bool:
        return self.inlining and not self.eager


class Tape(Protocol):
    """The part of `GradientTape` that frames and backward passes need."""

    def _has_recorded(self, node: Node) -> bool: ...


@dataclass(eq=False)
class TapeWatch:
    """A cell that is passed to `tape.watch`, and the source node that it has while such a tape is open."""

    cell: Cell
    node: Node


@dataclass(eq=False)
class Capture:
    """A cell from outside a frame, its proxy inside the frame, and what has been done to the proxy.

    Attributes:
        position: The index among the frame's captures.
        was_leaf: Whether the original was a leaf when it was captured.
        watched: Whether the original has a source node in the outer frame, because a tape watches it or it is a leaf.
        tracked_write: None until the proxy is written, and then whether any write recorded history.
        grad_known: Whether the proxy's `.grad` has been set, or fetched from the original.
        grad_set: Whether the proxy's `.grad` has been set.
    """

    position: int
    original: Cell
    proxy: Cell
    was_leaf: bool
    watched: bool
    tracked_write: bool | None = None
    grad_known: bool = False
    grad_set: bool = False


class Frame:
    """The context of the top level of a thread, or of one run of a transform.

    Attributes:
        parent: The enclosing frame, or None at the top level.
        level: The transform's interpreter, or None at the top level.
        tag: The tag of the cells that belong to this frame.
        recorder: The level that records this frame's history.
        usable_tapes: The tapes that may still compute a gradient, whose saved values must not be freed.
        open_tapes: The tapes that are recording, each with its watches by the id of the cell.
        watches: The watches of all tapes, open or not, by the id of the cell.
        watched: The watches of the open tapes, by the id of the cell.
        captures: The captures, by the id of the proxy.
        proxies: The proxies, by the id of the original.
        outer_history: The source nodes of proxies whose history continues in the outer frame, with their originals.
        direct_tag: The same as `tag`, or None while reads need extra work: under `no_grad`, or if a cell is watched.
        pending_hooks: The handles of the hooks that were registered inside the transform and have not run yet.
        possible_aliases: The pairs of cells that may alias after a staged loop or branch, or None if there are none.
    """

    def __init__(self, parent: Frame | None = None, level: Level | None = None, mode: Mode | None = None) -> None:
        self.parent = parent
        self.level = level
        # The recorder is created after `level` and so ranks above it. A tape inside `vmap` thus sees single examples.
        self.tag: FrameTag = (
            TOP_LEVEL_TAG if parent is None else FrameTag(parent.tag, Recorder("history", is_history=True))
        )
        self.recorder = self.tag.recorder
        self.usable_tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        self.open_tapes: dict[Tape, dict[int, TapeWatch]] = {}
        self.watches: weakref.WeakValueDictionary[int, TapeWatch] = weakref.WeakValueDictionary()
        self.watched: dict[int, TapeWatch] = {}
        self.captures: dict[int, Capture] = {}
        self.proxies: dict[int, Cell] = {}
        self.outer_history: dict[Node, Cell] = {}
        self.pending_hooks: set[object] = set()
        self.possible_aliases: PossibleAliases | None = None
        self.set_mode(mode or Mode())

    def set_mode(self, mode: Mode) -> None:
        self.mode = mode
        self.device = mode.device  # Every eager op reads this, and an attribute is quicker than a tuple's field.
        # An eager op may use the `_value` of a cell with this tag, without calling `read`.
        self.direct_tag = self.tag if mode.recording and not self.watched else None

    def update_tapes(self) -> None:
        """Bring `watched` and the mode up to date after a tape has opened or closed."""
        before = self.watched
        self.watched = {key: watch for watches in self.open_tapes.values() for key, watch in watches.items()}
        for key in before.keys() ^ self.watched.keys():  # The views of these cells gain or lose their history.
            invalidate_views(root_of((before.get(key) or self.watched[key]).cell))
        taping = bool(self.open_tapes) or (self.parent is not None and self.parent.mode.taping)
        self.set_mode(self.mode._replace(taping=taping))

    def watch(self, cell: Cell, tape: Tape) -> TapeWatch:
        """Start watching a cell of this frame for `tape`. All tapes share one watch for each cell."""
        watch = self.watches.setdefault(id(cell), TapeWatch(cell, source_node(cell._value)))
        if tape in self.open_tapes and id(cell) not in self.watched:
            self.watched[id(cell)] = watch
            invalidate_views(root_of(cell))
            self.set_mode(self.mode)
        return watch

    def stack(self) -> list[Frame]:
        """Return this frame and the frames that enclose it, innermost first."""
        return [self, *(self.parent.stack() if self.parent else ())]

    # Reading

    def read(self, cell: Cell) -> Value:
        """Return the value of `cell` for use in an op. Under `no_grad` the value is detached."""
        if cell._tag is self.direct_tag:
            return cell._value
        value = self.read_with_history(cell)
        return value if self.mode.recording else detached(value)

    def read_with_history(self, cell: Cell) -> Value:
        """Return the value of `cell` with its history, even under `no_grad`."""
        if cell._tag is not self.tag:
            cell = self.resolve(cell)
            # Memory that is shared through DLPack is copied, because the other library may change it at any time.
            if not isinstance(cell._value, Tracer) and (part := shared_part(cell)) is not None:
                return self._track_if_watched(cell, part.copy())
        return self._track_if_watched(cell, cell._value) if self.watched else cell._value

    def _track_if_watched(self, cell: Cell, value: Value) -> Value:
        if (watch := self.watched.get(id(cell))) and not self.recorder.node_of(value):
            return GradTracer(self.recorder, value, watch.node)
        return value

    def resolve(self, cell: Cell) -> Cell:
        """Return `cell`, or its proxy if it belongs to an outer frame. The result's `_value` is up to date."""
        while isinstance(cell._tag, Suspension):  # For example, a compiled call may be overwriting the cell's array.
            cell._tag.wait_for(cell)
        if cell._tag is self.tag:
            return cell
        if tag_of(cell).recorder.closed:
            _move_to_open_frame(cell)
        if tag_of(cell) is not self.tag:
            return self.capture(cell)
        stale_views = []  # The views whose root has been written since their values were cached.
        view = cell
        while isinstance(view_info := view._tag, ViewInfo) and view_info.stale:
            stale_views.append((view, view_info))
            view = view_info.base
        for view, view_info in reversed(stale_views):
            self._refresh_view(view, view_info)
        return cell

    def _refresh_view(self, view: Cell, view_info: ViewInfo) -> None:
        """Compute the value of a view from its base.

        As long as the base keeps its graph node, the view keeps its own node, so its hooks and tapes still reach it.
        """
        base: Value | None = None if self.watched else shared_part(view_info.base)
        if base is None:
            base = self.read_with_history(view_info.base)
            if not view_info.recording:
                base = detached(base)
        base_node = self.recorder.node_of(base)
        is_same_node = base_node is not None and view_info.base_node is not None and base_node is view_info.base_node()
        # A node whose saved values have been freed cannot be differentiated again, and so is not reused.
        if is_same_node and view_info.node is not None and view_info.node.saved is not None:
            value: Value = GradTracer(self.recorder, view_info.op.get(self.recorder.unwrap(base)), view_info.node)
        else:
            value = view_info.op.get(base)
        if base_node is not None:
            view_info.base_node = weakref.ref(base_node)
            view_info.node = self.recorder.node_of(value)
        view_info.cache(view, value)

    def view(self, cell: Cell, view_op: ViewOp, cls: type[Cell]) -> Cell:
        """Return a new view of `cell`, as an instance of `cls`."""
        base = self.resolve(cell)
        view_info = ViewInfo(base, view_op, self.tag, self.mode.recording)
        if view_info.root is not base:
            skip_unused_bases(base)  # Otherwise `x = x[1:]` in a loop would keep every earlier view alive.
        view = cls._new(base._value, view_info)
        self._refresh_view(view, view_info)
        return view

    def node_of(self, cell: Cell) -> Node | None:
        """Return the node of `cell` in this frame's history, or None if the cell has no history."""
        return self.recorder.node_of(self.read_with_history(cell))

    def is_leaf(self, cell: Cell) -> bool:
        """Return whether the user made `cell` require grad. A result that is computed from a leaf is not a leaf."""
        return leaf_node(self.resolve(cell), self.recorder) is not None

    # Writing

    def track_aliases(self) -> PossibleAliases:
        self.possible_aliases = self.possible_aliases or PossibleAliases(self.captures)
        return self.possible_aliases

    def check_writable(self, cell: Cell) -> None:
        """Raise if `cell` cannot take a write that records history."""
        if self.is_leaf(root_of(self.resolve(cell))):
            raise RuntimeError(
                "a leaf that requires grad cannot be changed while history is recorded; "
                "use assign, assign_add or assign_sub, or change it under wg.no_grad()"
            )

    def write(self, cell: Cell, part: Value, tracked: bool, view_op: ViewOp | None = None) -> None:
        """Replace the value of `cell`, or only the elements that `view_op` selects, with `part`.

        A `tracked` write records history, as `x += 1` does. Otherwise `part` becomes a constant, as with `assign`.
        """
        if tracked:
            self.check_writable(cell)
        self.put(cell, part if tracked else detached(part), tracked, view_op)

    def put(self, cell: Cell, part: Value, tracked: bool, view_op: ViewOp | None = None) -> None:
        """Like `write`, for a caller that has already checked the cell and, if necessary, detached `part`."""
        root = self.resolve(cell)
        if root._is_read_only or root._tag is not self.tag:
            check_not_read_only(root)
        path = [] if view_op is None else [(root, view_op)]  # The bases and view ops, from `cell` up to its root.
        while isinstance(view_info := root._tag, ViewInfo):
            root = view_info.base
            path.append((root, view_info.op))
        if type(part) not in NUMPY_TYPES or device_of(root._value) is not CPU:  # A write keeps the target's device.
            part = move(part, device_of(root._value))
        if self.possible_aliases is not None:
            self.possible_aliases.note_write(root)
        invalidate_views(root)
        may_write_in_place = (
            path
            and not isinstance(part, Tracer)
            and id(root) not in self.watched
            and not (self.mode.detects_nans and type(root) is not SharedMemory)
        )
        if not (may_write_in_place and write_in_place(root, [op for _, op in reversed(path)], np.asarray(part))):
            if type(root) is not SharedMemory and is_small_eager_write(root, path, part, self.watched):
                self._write_small_part(root, [op for _, op in reversed(path)], part, tracked)
            else:
                for base, op in path:
                    part = op.put(self.read_with_history(base), part)
                if type(root) is SharedMemory and isinstance(part, np.ndarray) and write_in_place(root, [], part):
                    invalidate_views(root)
                else:
                    self._store(root, part, tracked)
        if capture := self.captures.get(id(root)):
            capture.tracked_write = tracked or bool(capture.tracked_write)

    def _write_small_part(self, root: Cell, view_ops: Sequence[ViewOp], part: Value, tracked: bool) -> None:
        """Write `part` to the elements of `root` that `view_ops` lead to, without a copy of the rest if possible."""
        part = copy_if_small_view(part)  # The part may be a view of the root's own array.
        in_place = not self.mode.detects_nans and is_sole_holder(root, "_value")
        base, old_value = self.read_with_history(root), root._value
        undo_log: UndoLog = []
        try:
            self._store(root, ViewUpdate(view_ops, in_place, undo_log)(base, part), tracked)
        except BaseException:
            if root._value is old_value:  # Ctrl-C must not leave the new elements with the old history or tangents.
                for undo in reversed(undo_log):
                    undo()
            raise
        finally:
            undo_log.clear()  # The graph keeps the log, whose array references would force the next write to copy.

    def keeps_node(self, cell: Cell) -> bool:
        """Return whether `cell` keeps its source node in a write that records no history.

        A leaf does. So does the proxy of a cell that a tape watches, until a write to the proxy records history.
        """
        capture = self.captures.get(id(cell))
        return self.is_leaf(cell) or (capture is not None and capture.watched and not capture.tracked_write)

    def _store(self, cell: Cell, value: Value, tracked: bool) -> None:
        """Replace the whole value of a root cell."""
        node = self.recorder.node_of(cell._value)
        if node and not tracked and self.keeps_node(cell):
            old_value = self.recorder.unwrap(cell._value)
            value = detached(value)
            if isinstance(old_value, Tracer):  # Outer levels must also see later results as depending on this leaf.
                value = reassign(old_value, value)  # This has the new value, and the old value's derivative.
            value = GradTracer(self.recorder, value, node)
        elif node and owns_node(cell, node) and (new_node := self.recorder.node_of(value)):
            new_node.ensure_metadata().owner = weakref.ref(cell)  # `retain_grad` stays in effect after the write.
        cell._value = copy_if_small_view(value)
        invalidate_views(cell)

    # Leaves and their gradients

    def set_requires_grad(self, cell: Cell, requires_grad: bool) -> None:
        cell = self.resolve(cell)
        if self.recorder.node_of(cell._value) is None:
            if not requires_grad:
                return
            cell._value = self.recorder.unwrap(self.read_with_history(cell))
            cell._tag = self.tag  # A view stops being a view, or a write to its base would overwrite the leaf.
            cell._value = track_as_leaf_again(cell, self.recorder, self._frozen_leaf_of(cell))
        elif requires_grad:
            return
        elif node := leaf_node(cell, self.recorder):
            cell._frozen_leaf = self.recorder, node
            cell._value = detached(cell._value) if id(cell) in self.captures else self.recorder.unwrap(cell._value)
        else:
            raise RuntimeError("requires_grad_: only a leaf can stop requiring grad; use detach() on a computed tensor")
        invalidate_views(cell)

    def _frozen_leaf_of(self, cell: Cell) -> tuple[Recorder, Node] | None:
        """Return the recorder and node that `cell`, or a proxy's original, had before it stopped requiring grad."""
        frozen_leaf: tuple[Recorder, Node] | None = getattr(cell, "_frozen_leaf", None)
        if frozen_leaf is None and (capture := self.captures.get(id(cell))):
            return self.outside()._frozen_leaf_of(capture.original)
        return frozen_leaf

    def grad_of(self, cell: Cell) -> Cell | None:
        cell = self.resolve(cell)
        if (capture := self.captures.get(id(cell))) and not capture.grad_known:
            cell._grad = self.fetch_grad(capture)
            capture.grad_known = True
        return cell._grad

    def set_grad(self, cell: Cell, grad: Cell | None) -> None:
        cell = self.resolve(cell)
        cell._grad = grad
        if capture := self.captures.get(id(cell)):
            capture.grad_known = capture.grad_set = True

    def grad_from_accumulator(self, cell: Cell, accumulator: Cell) -> Cell:
        """Return the `.grad` for `cell`, given the cell that holds the sum of its gradients.

        A half-precision sum stops growing once its terms are small, so such a `.grad` is a view of a float32 sum.
        """
        dtype = cell._value.dtype
        is_wider = is_half(dtype) and accumulator._value.dtype == float32
        return self.view(accumulator, CastView(dtype), type(accumulator)) if is_wider else accumulator

    def accumulator_of(self, grad: Cell) -> Cell:
        """Return the cell that holds the sum behind a `.grad`. This is the inverse of `grad_from_accumulator`."""
        grad = self.resolve(grad)
        tag = grad._tag
        return tag.base if isinstance(tag, ViewInfo) and isinstance(tag.op, CastView) else grad

    # Capturing cells of outer frames

    def outside(self) -> Frame:
        """Return the parent frame. Raise at the top level, which a search reaches if no frame owns the cell."""
        if self.parent is None:
            raise RuntimeError("a tensor that belongs to a running transform was used outside it, or by another thread")
        return self.parent

    def capture(self, cell: Cell) -> Cell:
        """Return the proxy of a cell from an outer frame, and create the proxy on first use."""
        original = self.outside().resolve(cell)
        if (proxy := self.proxies.get(id(original))) is None:
            proxy = self.proxies[id(original)] = self.make_proxy(original, lambda value: value)
        return proxy

    def fetch_grad(self, capture: Capture) -> Cell | None:
        """Return the `.grad` that a proxy starts with."""
        return self.outside().grad_of(capture.original)

    def make_proxy(self, cell: Cell, convert: Callable[[Value], Value]) -> Cell:
        """Return a new proxy that holds `convert` of the value of `cell`. It requires grad if `cell` does."""
        parent = self.outside()
        cell = parent.resolve(cell)
        outer_node = parent.node_of(cell)
        watched = outer_node is not None and (parent.recorder.node_of(cell._value) is None or parent.keeps_node(cell))
        # A frame under `no_grad` detaches each read itself. Its proxy still needs the history, because a partial
        # write must keep the history of the other elements.
        value = parent.read(cell) if self.mode.recording else parent.read_with_history(cell)
        proxy = cell._new_proxy(convert(value), self.tag)
        capture = self.captures[id(proxy)] = Capture(len(self.captures), cell, proxy, parent.is_leaf(cell), watched)
        if outer_node is not None:
            proxy._value = source = self.recorder.track(proxy._value)
            if outer_node.metadata is not None:
                source.node.ensure_metadata().hooks = dict(outer_node.metadata.hooks)
            if capture.was_leaf:
                source.node.ensure_metadata().owner = weakref.ref(proxy)
            else:
                self.outer_history[source.node] = cell
        return proxy


def _move_to_open_frame(cell: Cell) -> None:
    """Move a cell that has outlived its transform to the nearest enclosing frame that is still running."""
    new_tag = old_tag = tag_of(cell)
    while new_tag.recorder.closed and new_tag.outer is not None:
        new_tag = new_tag.outer
    if isinstance(view_info := cell._tag, ViewInfo) and view_info.stale:
        _move_to_open_frame(view_info.base)
        cell._value = view_info.op.get(view_info.base._value)
    value = strip_closed_tracers(cell._value)
    if leaf_node(cell, old_tag.recorder) and not new_tag.recorder.node_of(value):
        value = track_as_leaf(cell, value, new_tag.recorder)
    cell._value, cell._tag = value, new_tag


class _ThreadState(threading.local):
    # A finalizer uses this default if the garbage collector runs it while a new thread is still creating its frame.
    frame = Frame()

    def __init__(self) -> None:
        self.frame = Frame()


class _ProcessState:
    """The settings that all threads share. Like the mode, they are part of the signature of a jitted call."""

    __slots__ = ("default_float",)

    def __init__(self) -> None:
        self.default_float = float32


thread_state = _ThreadState()
process_state = _ProcessState()
