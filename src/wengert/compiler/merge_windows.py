"""Merges the views through which a program reads and writes an array, so that each access costs only its own size.

`a[i][j] = v` is traced as three ops: read the row, update the row, and write the row back. The pass turns those into
one update of one element. It keeps every derivative as it is, so it may run before differentiation.

A *window* is the part of an array that a slice selects: an integer or a range for each axis. A `ShiftedWindow` also has
offsets that are known only at run time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from wengert.compiler.simplify import DeduplicatingInterpreter
from wengert.core.ir.program import Atom, Equation, Program
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.sizes.ranges import length_of
from wengert.core.values import Value, type_of
from wengert.interpreters.control.control_flow_op import ControlFlowOp, walk_ops
from wengert.interpreters.control.loop_op import LoopOp
from wengert.interpreters.staging import trace_to_program
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate, ShiftedWindow
from wengert.ops.elementwise import add, multiply
from wengert.ops.gathering import BoundsCheck
from wengert.ops.shaping import Reshape, Transpose, inverse_permutation, reshape, transpose
from wengert.ops.slicing import Slice, Update, full_window, subwindow, window_shape


def merge_windows(program: Program) -> Program:
    """Return the program with its windows merged and its common subexpressions removed, also in nested programs."""
    if not any(isinstance(op, Update | DynamicSlice | DynamicUpdate) for op in walk_ops(program)):
        return program
    merger = _Merger()
    input_types = [var.type for var in program.inputs]
    merged = trace_to_program(lambda args: program.replay(args, merger.apply), input_types, merger.stager)
    return _without_overwritten_updates(merged.pruned())


class _View(NamedTuple):
    """A window of `base` with its axes rearranged. The window has an integer wherever it takes a single position.

    Attributes:
        axes: For each axis of the view, the axis of `base` along which it runs. None marks a *unit axis*: an axis of
            size 1 that has no counterpart in the window.
    """

    base: Value
    window: ShiftedWindow
    axes: tuple[int | None, ...]

    @classmethod
    def whole(cls, x: Value) -> _View:
        return cls(x, ShiftedWindow(full_window(x.shape)), tuple(range(x.ndim)))._without_unit_ranges()

    def _without_unit_ranges(self) -> _View:
        parts = tuple(x if isinstance(x, int) or length_of(x) != 1 else x.start for x in self.window.window)
        axes = tuple(None if axis is None or isinstance(parts[axis], int) else axis for axis in self.axes)
        return _View(self.base, self.window._replace(window=parts), axes)

    def sliced(self, inner: ShiftedWindow) -> _View | None:
        """Return the window `inner` of this view, or None if `inner` may select nothing along a unit axis."""
        pairs = list(zip(self.axes, inner.window, strict=True))
        if any(axis is None and not isinstance(part, int) and length_of(part) != 1 for axis, part in pairs):
            return None
        offsets = dict(zip(self.window.axes, self.window.offsets, strict=True))
        for position, offset in zip(inner.axes, inner.offsets, strict=True):
            if (axis := self.axes[position]) is not None:
                step = getattr(self.window.window[axis], "step", 1)
                shift = offset if step == 1 else multiply(offset, step)
                offsets[axis] = add(offsets[axis], shift) if axis in offsets else shift
        inner_parts = {axis: part for axis, part in pairs if axis is not None}
        parts = subwindow(self.window.window, tuple(inner_parts[axis] for axis in sorted(inner_parts)))
        window = ShiftedWindow(parts, tuple(sorted(offsets)), tuple(offsets[axis] for axis in sorted(offsets)))
        axes = tuple(axis for axis, part in pairs if not isinstance(part, int))
        return _View(self.base, window, axes)._without_unit_ranges()

    def rearranged(self, op: Transpose | Reshape) -> _View | None:
        """Return the result of `op` on this view, or None for a reshape that merges or splits axes."""
        if isinstance(op, Transpose):
            return self._replace(axes=tuple(self.axes[axis] for axis in op.axes))
        if _without_ones(op.shape) != _without_ones(self.shape):
            return None
        long_axes = (axis for axis in self.axes if axis is not None)
        return self._replace(axes=tuple(None if size == 1 else next(long_axes) for size in op.shape))

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else window_shape(self.window.window[axis : axis + 1])[0] for axis in self.axes)

    @property
    def _order(self) -> tuple[int, ...]:
        """The permutation that takes the axes of the window to the axes of the view, not counting unit axes."""
        long_axes = [axis for axis in self.axes if axis is not None]
        return tuple(map(sorted(long_axes).index, long_axes))

    def from_window(self, part: Value) -> Value:
        return reshape(transpose(part, self._order), self.shape)

    def to_window(self, part: Value) -> Value:
        return transpose(reshape(part, _without_ones(self.shape)), inverse_permutation(self._order))


class _Edit(NamedTuple):
    """Describes a variable as the value that `view` has after `view.base[window] = part`."""

    view: _View
    window: ShiftedWindow
    part: Value


class _Merger:
    """Traces a program again, and keeps track of which variables are views of others.

    The ops that a merge makes unnecessary are traced all the same, and are then removed as dead code.

    Attributes:
        views: The `_View` of each variable that is a slice, transpose or reshape of another.
        edits: The `_Edit` of each variable that results from a write, to a view or to a whole array.
        checked: The result of each range check, by its operand and its bounds.
        overwritten: The arrays whose memory an update may have taken over. Reading one again would force a copy.
    """

    def __init__(self) -> None:
        self.stager = DeduplicatingInterpreter("merge_windows")
        self.views: dict[Atom, _View] = {}
        self.edits: dict[Atom, _Edit] = {}
        self.checked: dict[Hashable, Value] = {}
        self.overwritten: set[Atom] = set()

    def apply(self, op: Op | MultiOp, args: list[Value]) -> list[Value]:
        match op:
            case Slice() | DynamicSlice():
                return [self._read(args[0], _window_of(op, args[1:]))]
            case Update() | DynamicUpdate():
                return [self._write(args[0], _window_of(op, args[2:]), args[1])]
            case Transpose() | Reshape():
                return [self._rearrange(op, args[0])]
            case BoundsCheck() if type(op) is BoundsCheck:
                # Checks that differ only in their messages give one result, so that equal offsets are recognized.
                key = self.stager.atom(args[0]), op.low, op.high
                if key not in self.checked:
                    (self.checked[key],) = self.stager.fold_or_stage(op, args)
                return [self.checked[key]]
            case ControlFlowOp():
                results = self.stager.fold_or_stage(op.with_programs(merge_windows), args)
                result_types = list(map(type_of, results))
                carry = args[: op.num_carry] if isinstance(op, LoopOp) else args
                self.overwritten.update(self.stager.atom(x) for x in carry if type_of(x) in result_types)
                return results
        return self.stager.fold_or_stage(op, args)

    def _view_of(self, x: Value) -> _View:
        view = self.views.get(self.stager.atom(x))
        return _View.whole(x) if view is None or self.stager.atom(view.base) in self.overwritten else view

    def _key(self, window: ShiftedWindow) -> Hashable:
        return window.window, window.axes, *map(self.stager.atom, window.offsets)

    def _are_same(self, a: _View, b: _View) -> bool:
        have_same_base = self.stager.atom(a.base) is self.stager.atom(b.base)
        return have_same_base and a.axes == b.axes and self._key(a.window) == self._key(b.window)

    def _is_whole(self, view: _View) -> bool:
        return self._are_same(view, _View.whole(view.base))

    def _read(self, x: Value, window: ShiftedWindow) -> Value:
        view = self._view_of(x).sliced(window)
        if view is None:
            return window.read(x)
        edit = self.edits.get(self.stager.atom(view.base))
        if edit and self._is_whole(edit.view) and self._key(edit.window) == self._key(view.window):
            return view.from_window(edit.part)
        result = window.read(x) if view.base is x else view.from_window(view.window.read(view.base))
        self._note_view(result, view)
        return result

    def _note_view(self, x: Value, view: _View) -> None:
        if not self._is_whole(view):
            self.views[self.stager.atom(x)] = view

    def _write(self, x: Value, window: ShiftedWindow, part: Value) -> Value:
        view = self._view_of(x)
        target = view.sliced(window)
        self.overwritten.add(self.stager.atom(x))
        if target is None:
            return window.write(x, part)
        inner = self.edits.get(self.stager.atom(part))
        if inner and self._are_same(inner.view, target):  # An updated view is being written back.
            edit = inner._replace(view=view)
            if self._is_whole(view):
                return self._commit(edit)
        else:
            edit = _Edit(view, target.window, target.to_window(part))
        result = window.write(x, part)
        self.edits[self.stager.atom(result)] = edit
        return result

    def _commit(self, edit: _Edit) -> Value:
        """Apply `edit`, whose view must be the whole base, and return the updated base."""
        result = edit.window.write(edit.view.base, edit.part)
        self.overwritten.add(self.stager.atom(edit.view.base))
        self.edits[self.stager.atom(result)] = edit
        return result

    def _rearrange(self, op: Transpose | Reshape, x: Value) -> Value:
        edit = self.edits.get(self.stager.atom(x))
        edited_view = edit and edit.view.rearranged(op)
        if edit and edited_view and self._is_whole(edited_view):
            return self._commit(edit._replace(view=edited_view))
        result = op(x)
        if edit and edited_view:
            self.edits[self.stager.atom(result)] = edit._replace(view=edited_view)
        if view := self._view_of(x).rearranged(op):
            self._note_view(result, view)
        return result


def _window_of(op: Slice | Update | DynamicSlice | DynamicUpdate, offsets: Sequence[Value]) -> ShiftedWindow:
    return ShiftedWindow(op.window) if isinstance(op, Slice | Update) else op.shifted_by(offsets)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _without_overwritten_updates(program: Program) -> Program:
    """Skip each update whose only use is another update of the same window."""
    use_counts = Counter([*[arg for equation in program.equations for arg in equation.args], *program.outputs])
    updates: dict[Atom, Equation] = {}
    equations = list(program.equations)
    for position, (op, args, results) in enumerate(equations):
        if isinstance(op, Update | DynamicUpdate):
            earlier = updates.get(args[0])
            if earlier and use_counts[args[0]] == 1 and (earlier.op, earlier.args[2:]) == (op, args[2:]):
                equations[position] = Equation(op, (earlier.args[0], *args[1:]), results)
            updates[results[0]] = equations[position]
    return Program(program.inputs, tuple(equations), program.outputs).pruned()
