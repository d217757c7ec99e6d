"""NumPy's indexing, for reading and for writing, built from slices, gathers and scatters."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, SupportsIndex

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.op import highest_level, staging
from wengert.core.shapes import MAX_AXES, Shape, broadcast_shapes, index_or_size, row_major_strides
from wengert.core.sizes.bounded import demand_equal
from wengert.core.sizes.numbers import is_bounded, open_scopes, pin, provably_equal
from wengert.core.sizes.ranges import Positions, between, length_of, slice_positions
from wengert.core.sizes.substitution import SizeMap, map_sizes
from wengert.core.values import Tracer, Value, as_size, concretize
from wengert.ops.broadcasting import Sum
from wengert.ops.cumulative import cumsum
from wengert.ops.dynamic_slicing import ShiftedWindow
from wengert.ops.elementwise import add, floor_divide, remainder
from wengert.ops.gathering import Scatter, ScatterAdd, check_bounds, gather
from wengert.ops.linear import broadcast_scalar
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import cast, scalar_value, where
from wengert.ops.shaping import inverse_permutation, moveaxis_permutation, reshape, transpose
from wengert.ops.slicing import Window, full_window, slice_axis, to_numpy_index, window_shape
from wengert.ops.traced_slices import BodyStager, body_stager_of, traced_slice

UndoLog = list[Callable[[], object]]  # For each write in place, a function that restores the old elements.


class Selection:
    """The elements that a NumPy index selects from an array of a known shape.

    Reading takes three steps: slice out `window`, reshape to insert the new axes, and gather along the axes that are
    indexed by arrays. `expanded_shape` is the shape after the first two steps.

    Attributes:
        window: The positions that the slices and integers of the index take along each axis.
        shifted_axes: The axes along which `window` is moved by a traced scalar.
        offsets: That scalar for each of `shifted_axes`.
        axes: The axes of `expanded_shape` that are indexed by arrays.
        indices: The integer array for each of `axes`. Masks have been converted to integers.
        shape: The shape of the result.
        is_basic: Whether there are no `indices`, so that the result can be a view.
        gather_order: If there are `indices`, the permutation that moves `axes` to the front for the gather.
        result_order: If there are `indices`, the permutation that puts the gather's axes in NumPy's order.
    """

    def __init__(self, shape: Shape, index: Sequence[object]) -> None:
        window: list[int | Positions] = []
        expanded_shape: list[int] = []
        offsets: dict[int, Value] = {}
        self.axes: list[int] = []
        self.indices: list[Value] = []
        items, from_masks = _expand_index(shape, index)
        index_arrays = [item for item in items if isinstance(item, np.ndarray | Tracer | _BoolIndex)]
        self.is_basic = all(isinstance(item, Tracer) and not item.ndim for item in index_arrays)
        # As in NumPy, index arrays are not checked for range if together they select nothing.
        selects_nothing = _differ_in_shape(index_arrays) and any(map(_is_empty, index_arrays))
        for item in items:
            axis = len(window)
            if item is None:
                expanded_shape.append(1)
            elif isinstance(item, slice):
                positions, offset = _slice_to_range(item, shape[axis])
                if offset is not None:
                    offsets[axis] = offset
                window.append(positions)
                expanded_shape.append(length_of(positions))
            elif isinstance(item, _BoolIndex):
                self.axes.append(len(expanded_shape))
                self.indices.append(np.zeros(int(item.is_true), np.int64))
                expanded_shape.append(1)
            elif isinstance(item, int) and self.is_basic and not _is_checked_later(item, shape[axis]):
                window.append(_checked_int(item, shape, axis))
            elif isinstance(item, int | Tracer) and self.is_basic:
                window.append(0)
                offsets[axis] = _checked_position(item, shape, axis)
            elif isinstance(item, int | np.ndarray | Tracer):
                window.append(between(0, shape[axis]))
                self.axes.append(len(expanded_shape))
                if selects_nothing and not isinstance(item, int) and item.ndim:
                    self.indices.append(broadcast_scalar(item.shape, 0, int64))
                elif not isinstance(item, int) and id(item) in from_masks:
                    self.indices.append(item)
                else:
                    self.indices.append(_checked_indices(item, shape, axis))
                expanded_shape.append(shape[axis])
        self.window: Window = tuple(window)
        self.expanded_shape = self.shape = tuple(expanded_shape)
        self.shifted_axes, self.offsets = tuple(offsets), tuple(offsets.values())
        if self.indices:
            self._plan_gather(items)
        if (count := max(len(self.expanded_shape), len(self.shape))) > MAX_AXES:
            raise IndexError(f"index: it needs {count} axes, and the limit is {MAX_AXES}")

    def _plan_gather(self, items: Sequence[object]) -> None:
        """Set the permutations around the gather, and the shape of its result."""
        try:
            index_shape = broadcast_shapes("index", *[i.shape for i in self.indices])
        except ValueError as error:
            raise IndexError(*error.args) from None
        other_sizes = tuple(size for axis, size in enumerate(self.expanded_shape) if axis not in self.axes)
        # NumPy leaves the axes of advanced indices in place only if nothing, not even an empty `...`, stands between
        # those indices. Otherwise they come first.
        advanced = [n for n, item in enumerate(items) if isinstance(item, int | np.ndarray | Tracer | _BoolIndex)]
        are_adjacent = advanced[-1] - advanced[0] < len(advanced)
        start = self.axes[0] if are_adjacent else 0
        self.gather_order = moveaxis_permutation(len(self.expanded_shape), self.axes, range(len(self.axes)))
        index_ndim = len(index_shape)
        self.result_order = moveaxis_permutation(
            index_ndim + len(other_sizes), range(index_ndim), range(start, start + index_ndim)
        )
        self.shape = other_sizes[:start] + index_shape + other_sizes[start:]

    @property
    def _shifted_window(self) -> ShiftedWindow:
        return ShiftedWindow(self.window, self.shifted_axes, self.offsets)

    def _covers(self, shape: Shape) -> bool:
        return not self.offsets and provably_equal(self.window, full_window(shape))

    def _slice_and_expand(self, x: Value) -> Value:
        skips_slice = self.indices and self._covers(x.shape)
        return reshape(x if skips_slice else self._shifted_window.read(x), self.expanded_shape)

    def get(self, x: Value) -> Value:
        """Return `x[index]`."""
        part = self._slice_and_expand(x)
        if not self.indices:
            return part
        return transpose(gather(transpose(part, self.gather_order), self.indices), self.result_order)

    def put(self, x: Value, part: Value) -> Value:
        """Return a copy of `x` after `x[index] = part`. `part` has the selection's shape."""
        if self.indices:
            target = transpose(self._slice_and_expand(x), self.gather_order)
            target = Scatter(len(self.indices))(
                target, transpose(part, inverse_permutation(self.result_order)), *self.indices
            )
            part = transpose(target, inverse_permutation(self.gather_order))
        part = reshape(part, window_shape(self.window))
        return reshape(part, x.shape) if self._covers(x.shape) else self._shifted_window.write(x, part)

    @property
    def operands(self) -> list[Value]:
        """The offsets and the index arrays, which may be traced."""
        return [*self.offsets, *self.indices]

    def with_operands(self, operands: Sequence[Value]) -> "Selection":
        changed = copy.copy(self)
        changed.offsets, changed.indices = tuple(operands[: len(self.offsets)]), list(operands[len(self.offsets) :])
        return changed

    def map_sizes(self, replace: SizeMap) -> "Selection":
        old_fields = self.window, self.expanded_shape, self.shape
        if (new_fields := map_sizes(old_fields, replace)) is old_fields:
            return self
        mapped = copy.copy(self)
        mapped.window, mapped.expanded_shape, mapped.shape = new_fields
        return mapped

    def put_in_place(self, x: np.ndarray, part: np.ndarray, undo_log: UndoLog | None = None) -> bool:
        """Do `x[index] = part` in place and return True, or return False if an index is traced.

        The caller must be the only holder of `x`.
        """
        indices = [i for i in self.indices if not isinstance(i, Tracer)]
        if len(indices) < len(self.indices) or (self.offsets and highest_level(self.offsets)):
            return False
        window = self._shifted_window.to_static() if self.offsets else self.window
        # The reshape only inserts axes, so `target` is a view of `x`.
        target = x[(*to_numpy_index(window), ...)].reshape(self.expanded_shape)
        if indices:
            updates = part.transpose(inverse_permutation(self.result_order))
            scatter, target = Scatter(len(indices)), target.transpose(self.gather_order)
            if undo_log is not None:
                undo_log.append(partial(scatter.write, target, np.array(target[tuple(indices)]), indices))
            scatter.write(target, updates, indices)
        else:
            overwrite(target, part, undo_log)
        return True


def overwrite(target: np.ndarray, part: np.ndarray, undo_log: UndoLog | None) -> None:
    if undo_log is not None:
        undo_log.append(partial(np.copyto, target, target.copy()))
    target[...] = part


def selection(shape: Shape, index: Sequence[object]) -> Selection:
    """Return the `Selection` of `index` in `shape`. Plain integers and slices are cached, since loops repeat them."""
    if open_scopes:  # A trace with symbols is running. The cache would hash its symbolic sizes, which pins them.
        return Selection(shape, index)
    key: list[int | tuple[int | None, ...]] = []
    for part in index:
        if type(part) is int:
            key.append(part)
        elif type(part) is slice:
            bounds = (part.start, part.stop, part.step)
            if not _CACHEABLE_BOUNDS.issuperset(map(type, bounds)):
                return Selection(shape, index)
            key.append(bounds)
        else:
            return Selection(shape, index)
    return _cached_selection(shape, *key)


_CACHEABLE_BOUNDS = frozenset([int, type(None)])


@lru_cache(1024)
def _cached_selection(shape: Shape, *parts: int | tuple[int | None, ...]) -> Selection:
    # A long loop over `x[i]` never repeats an index. Copying and shifting the selection of `x[0]` is much quicker
    # than building a new selection.
    in_range = [part for part, size in zip(parts, shape, strict=False) if type(part) is int and 0 <= part < size]
    if len(in_range) == len(parts) and any(in_range):
        moved = object.__new__(Selection)
        vars(moved).update(vars(_cached_selection(shape, *[0] * len(parts))))
        moved.window = (*in_range, *moved.window[len(parts) :])
        return moved
    return Selection(shape, [slice(*part) if isinstance(part, tuple) else part for part in parts])


class MaskedAssignment:
    """The target of `x[mask] = part`, where `mask` is traced and `part` is the same for every selected position.

    It uses `where`, so no shape depends on the number of selected positions.
    """

    def __init__(self, shape: Shape, mask: Tracer) -> None:
        _check_mask(mask.shape, shape, 0)
        self.shape = shape[mask.ndim :]
        self.mask = reshape(mask, mask.shape + (1,) * len(self.shape))

    def get(self, x: Value) -> Value:
        return where(self.mask, x, 0)

    def put(self, x: Value, part: Value) -> Value:
        return where(self.mask, part, x)


def size_from_data(x: Value, caller: str, remedy: str = "use wg.where instead", limit: int | None = None) -> int:
    """Return the integer scalar `x`, which decides the size of a result. Under `jit` it is guarded or symbolic.

    If `x` is known to lie from 0 to `limit`, the body of a loop or a branch may compute it too. The result is then a
    *bounded size*, which is a symbol whose value may differ in each step.
    """
    try:
        if limit is not None and (body := body_stager_of(x)) is not None:
            return body.size_at_most(x, limit)
        return as_size(x)
    except TypeError as error:
        # The message has the form "reason; remedy". Its remedy is meant for an `if` on a traced value, so replace it.
        reason, _, _ = str(error).partition(";")
        raise type(error)(f"{caller}: the result's size depends on values, but {reason}; {remedy}") from None


def repeated_positions(counts: Value, caller: str, remedy: str) -> Value:
    """Return the vector that has `counts[i]` copies of each position `i`. The int64 `counts` must not be negative."""
    if not isinstance(counts, Tracer):
        return np.repeat(np.arange(counts.size, dtype=int64), counts)
    total = max(size_from_data(Sum((0,))(counts), caller, remedy), 0)
    # The copies of one position form a run. Element `k` of the result is the number of runs whose stop is at most `k`.
    # For the counts [2, 0, 1], the stops are [2, 2, 3] and the result is [0, 0, 2].
    ends = ScatterAdd(1)(
        broadcast_scalar((total + 1,), 0, int64), broadcast_scalar(counts.shape, 1, int64), cumsum(counts)
    )
    return cumsum(slice_axis(ends, 0, 0, total))


def true_positions(mask: Value, caller: str) -> list[Value]:
    """Return the indices of the true elements of `mask` along each axis, like NumPy's `nonzero`.

    If `mask` is traced, the number of true elements becomes a guard or a symbolic size.
    """
    if not isinstance(mask, Tracer):
        return [np.asarray(positions, np.int64) for positions in np.nonzero(mask)]
    flat = reshape(mask, (mask.size,))
    running_count = cumsum(cast(flat, int64))
    total = Sum((0,))(cast(flat, int64))
    count = max(size_from_data(total, caller, limit=mask.size), 0)  # `max` tells a symbol its lower bound.
    slots = mask.size if is_bounded(count) else count
    # Each true element writes its index to the next slot. False elements all write to one extra slot, which is cut off.
    flat_indices = Scatter(1)(
        broadcast_scalar((slots + 1,), 0, int64), Iota(flat.shape)(flat), where(flat, running_count - 1, slots)
    )
    flat_indices = slice_axis(flat_indices, 0, 0, count)
    axes = zip(row_major_strides(mask.shape), mask.shape, strict=True)
    indices = [flat_indices] if mask.ndim == 1 else [remainder(floor_divide(flat_indices, s), n) for s, n in axes]
    if (body := body_stager_of(mask)) is not None:
        body.note_mask(mask, total, indices)
    return indices


def _check_mask(mask_shape: Shape, shape: Shape, axis: int) -> None:
    # As in NumPy, an empty axis of the mask matches an axis of any size.
    pairs = zip(mask_shape, shape[axis:], strict=False)
    sizes_match = all(provably_equal(size, 0) or demand_equal(size, goal, "index") or not size for size, goal in pairs)
    if len(mask_shape) > len(shape) - axis or not sizes_match:
        raise IndexError(f"index: a mask of shape {mask_shape} does not fit axis {axis} of shape {shape}")


class _BoolIndex(NamedTuple):
    """A scalar bool in an index. It adds an axis, of size 1 if it is true and of size 0 otherwise."""

    is_true: bool


def _differ_in_shape(index_arrays: Sequence[object]) -> bool:
    shapes = [getattr(item, "shape", None) for item in index_arrays]
    return not all(provably_equal(shape, shapes[0]) for shape in shapes)


def _is_empty(item: object) -> bool:
    if isinstance(item, _BoolIndex):
        return not item.is_true
    return isinstance(item, np.ndarray | Tracer) and not is_bounded(item.size) and not item.size


def _expand_index(shape: Shape, index: Sequence[object]) -> tuple[list[object], set[int]]:
    """Return `index` with masks converted to integer arrays, and with a full slice for each axis that it omits.

    An ellipsis stays in the list although it then stands for no axis, because it separates advanced indices. The
    second result has the ids of the arrays that come from masks, which need no range check.
    """
    items = [_normalize_item(item) for item in index]
    axes_used = sum(_axes_used(item) for item in items)
    ellipses = [n for n, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("index: only one `...` is allowed")
    if axes_used > len(shape):
        raise IndexError(f"index: {axes_used} indices are too many for shape {shape}")
    insert_at = ellipses[0] if ellipses else len(items)
    items[insert_at:insert_at] = [slice(None)] * (len(shape) - axes_used)
    expanded: list[object] = []
    axis = 0
    for item in items:
        if isinstance(item, np.ndarray | Tracer) and item.dtype.kind == "b":
            _check_mask(item.shape, shape, axis)
            expanded += true_positions(item, "index") if item.ndim else [_BoolIndex(bool(concretize(item)))]
        else:
            expanded.append(item)
        axis += _axes_used(item)
    return expanded, set(map(id, expanded)) - set(map(id, items))


def _axes_used(item: object) -> int:
    """Return the number of axes of the indexed array that `item` consumes."""
    if isinstance(item, np.ndarray | Tracer) and item.dtype.kind == "b":
        return item.ndim
    return item is not None and item is not Ellipsis


def _normalize_item(item: object) -> object:
    """Return one item of an index as an int, a slice, None, an ellipsis or an array, or raise `IndexError`."""
    if type(item) in (int, slice) or item is None or item is Ellipsis:
        return item
    if isinstance(item, np.ndarray | np.generic | Tracer | bool):
        array = item if isinstance(item, Tracer) else np.asarray(item)
        if array.dtype.kind in "iu":
            return int(array) if isinstance(array, np.ndarray) and not array.ndim else array
        if array.dtype.kind == "b":
            return array
        raise IndexError(f"index: an array must hold integers or bools, not {array.dtype}")
    if isinstance(item, SupportsIndex):
        return index_or_size(item)
    raise IndexError(f"index: use integers, slices, None, `...` or arrays, not {type(item).__name__} {item!r}")


def _slice_to_range(part: slice, size: int) -> tuple[Positions, Value | None]:
    """Return the positions that the slice `part` takes from an axis of `size`, and any offset that shifts them."""
    start, stop, step = _slice_bound(part.start), _slice_bound(part.stop), _static_bound(part.step)
    if step == 0:
        raise ValueError("index: the step of a slice must not be zero; leave it out for a step of 1")
    step = 1 if step is None else pin(step)
    body = staging.level
    if isinstance(body, BodyStager) and any(isinstance(x, Tracer) or is_bounded(x) for x in (start, stop, size)):
        return traced_slice(body, start, stop, step, size)
    assert not isinstance(start, Value)
    assert not isinstance(stop, Value)
    return slice_positions(start, stop, step, size), None


def _slice_bound(bound: object) -> int | Value | None:
    """Return the start or the stop of a slice. In the body of a loop or a branch, a traced one stays traced."""
    if isinstance(staging.level, BodyStager) and (read := getattr(bound, "_as_slice_bound", None)) is not None:
        value: int | Value = read()
        return value if isinstance(value, int) or body_stager_of(value) else as_size(value)
    return _static_bound(bound)


def _static_bound(bound: object) -> int | None:
    if bound is None or type(bound) is int:
        return bound
    is_array = isinstance(bound, np.ndarray) and (bound.ndim or bound.dtype.kind not in "iu")
    if is_array or not isinstance(bound, SupportsIndex):
        raise TypeError(f"index: a slice takes integers or None, not {bound!r:.80}; use // or int()")
    return index_or_size(bound)


_OUT_OF_RANGE = "index: {} is out of range for axis {} of shape {}"


def _checked_int(index: int, shape: Shape, axis: int) -> int:
    position = index + shape[axis] if index < 0 else index
    if not 0 <= position < shape[axis]:
        raise IndexError(_OUT_OF_RANGE.format(index, axis, shape))
    return position


def _is_checked_later(index: int, size: int) -> bool:
    return staging.level is not None and (is_bounded(index) or is_bounded(size))


def _checked_position(index: int | Value, shape: Shape, axis: int) -> Value:
    """Return the scalar `index` as a position from the start of the axis."""
    body = None if isinstance(index, int) else body_stager_of(index)
    if body is not None and not isinstance(index, int) and body.sizes.proves_order(0, body.formula_of(index)):
        return check_bounds(index, 0, shape[axis] - 1, IndexError, _OUT_OF_RANGE, axis, shape)
    position = _checked_indices(index, shape, axis)
    return where(position < 0, add(position, shape[axis]), position)


def _checked_indices(index: int | Value, shape: Shape, axis: int) -> Value:
    if isinstance(index, int):
        if not _is_checked_later(index, shape[axis]):
            return scalar_value(_checked_int(index, shape, axis), int64)
        index = scalar_value(index, int64)
    return check_bounds(index, -shape[axis], shape[axis] - 1, IndexError, _OUT_OF_RANGE, axis, shape)
