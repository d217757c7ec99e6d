"""NumPy's indexing in terms of slices and gathers, for reading and for writing."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, SupportsIndex

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.shapes import MAX_AXES, Shape, broadcast_shapes, row_major_strides
from wengert.core.values import Tracer, Value, concretize
from wengert.ops.broadcasting import Sum
from wengert.ops.cumulative import cumsum
from wengert.ops.elementwise import floor_divide, remainder
from wengert.ops.gathering import Scatter, checked, gather
from wengert.ops.linear import filled
from wengert.ops.ordering import Count
from wengert.ops.pointwise import cast, where
from wengert.ops.shaping import inverse, moved, reshape, transpose
from wengert.ops.slicing import Slice, Update, Window, shape_of, slice_axis, to_index, whole


class Selection:
    """The elements that an index picks out of an array of a known shape.

    It takes a window, adds the new axes, and gathers along those axes that the index has arrays for.
    """

    def __init__(self, shape: Shape, index: Sequence[object]) -> None:
        window: list[int | range] = []
        spread: list[int] = []  # the window's shape with the new axes
        self.axes: list[int] = []
        self.indices: list[Value] = []
        items = _spelled_out(shape, index)
        any_array = any(isinstance(item, np.ndarray | Tracer | _Flag) for item in items)
        # As in NumPy, arrays that together pick nothing may hold any positions.
        picks_none = any_array and any(map(_is_empty, items))
        for item in items:
            axis = len(window)
            if item is None:
                spread.append(1)
            elif isinstance(item, slice):
                window.append(run := _run(item, shape[axis]))
                spread.append(len(run))
            elif isinstance(item, _Flag):
                self.axes.append(len(spread))
                self.indices.append(np.zeros(int(item.picks), np.int64))
                spread.append(1)
            elif isinstance(item, int) and not any_array:
                window.append(_position(item, shape, axis))
            elif isinstance(item, int | np.ndarray | Tracer):
                window.append(range(shape[axis]))
                self.axes.append(len(spread))
                if picks_none and not isinstance(item, int) and item.ndim:
                    self.indices.append(np.zeros(item.shape, np.int64))
                else:
                    self.indices.append(_positions(item, shape, axis))
                spread.append(shape[axis])
        self.window: Window = tuple(window)
        self.spread = self.shape = tuple(spread)
        # An index of single positions, even traced ones, picks a part that can be a live view.
        self.is_basic = not any(i.ndim for i in self.indices)
        if self.indices:
            self._plan_gather(items)
        if (count := max(len(self.spread), len(self.shape))) > MAX_AXES:
            raise IndexError(f"index: it needs {count} axes, and the limit is {MAX_AXES}")

    def _plan_gather(self, items: Sequence[object]) -> None:
        try:
            places = broadcast_shapes("index", *[i.shape for i in self.indices])
        except ValueError as error:
            raise IndexError(*error.args) from None
        rest = tuple(size for axis, size in enumerate(self.spread) if axis not in self.axes)
        # NumPy leaves the picked axes in place only if nothing, not even an empty `...`, stands between them.
        turns = [n for n, item in enumerate(items) if isinstance(item, int | np.ndarray | Tracer | _Flag)]
        start = self.axes[0] if turns[-1] - turns[0] < len(turns) else 0
        self.before = moved(len(self.spread), self.axes, range(len(self.axes)))
        self.after = moved(len(places + rest), range(len(places)), range(start, start + len(places)))
        self.shape = rest[:start] + places + rest[start:]

    def _windowed(self, x: Value) -> Value:
        is_all = self.indices and self.window == whole(x.shape)
        return reshape(x if is_all else Slice(self.window)(x), self.spread)

    def get(self, x: Value) -> Value:
        part = self._windowed(x)
        return transpose(gather(transpose(part, self.before), self.indices), self.after) if self.indices else part

    def put(self, x: Value, part: Value) -> Value:
        """`x` with `part`, which has the selection's shape, in its place."""
        if self.indices:
            target = transpose(self._windowed(x), self.before)
            target = Scatter(len(self.indices))(target, transpose(part, inverse(self.after)), *self.indices)
            part = transpose(target, inverse(self.before))
        part = reshape(part, shape_of(self.window))
        return reshape(part, x.shape) if self.window == whole(x.shape) else Update(self.window)(x, part)

    def put_in_place(self, x: np.ndarray, part: np.ndarray) -> bool:
        """Overwrite the selection in an array that nothing else holds, unless an index is traced."""
        indices = [i for i in self.indices if not isinstance(i, Tracer)]
        if len(indices) < len(self.indices):
            return False
        target = x[(*to_index(self.window), ...)].reshape(self.spread)  # only adds axes, so it is a view
        if indices:
            Scatter(len(indices)).write(target.transpose(self.before), part.transpose(inverse(self.after)), indices)
        else:
            target[...] = part
        return True


def selection(shape: Shape, index: Sequence[object]) -> Selection:
    """A loop mostly takes the same slices again, so those are remembered."""
    key: list[int | tuple[int | None, ...]] = []
    for part in index:
        if type(part) is int:
            key.append(part)
        elif type(part) is slice and _PLAIN.issuperset(map(type, ends := (part.start, part.stop, part.step))):
            key.append(ends)
        else:
            return Selection(shape, index)
    return _sliced(shape, *key)


_PLAIN = frozenset([int, type(None)])


@lru_cache(1024)
def _sliced(shape: Shape, *parts: int | tuple[int | None, ...]) -> Selection:
    return Selection(shape, [slice(*part) if isinstance(part, tuple) else part for part in parts])


class Masking:
    """Writes the same part wherever a traced mask holds, which needs no size that depends on values."""

    def __init__(self, shape: Shape, mask: Tracer) -> None:
        _check_mask(mask.shape, shape, 0)
        self.shape = shape[mask.ndim :]
        self.mask = reshape(mask, mask.shape + (1,) * len(self.shape))

    def get(self, x: Value) -> Value:
        return where(self.mask, x, 0)

    def put(self, x: Value, part: Value) -> Value:
        return where(self.mask, part, x)


def true_positions(mask: Value, caller: str) -> list[Value]:
    """NumPy's `nonzero`. Of a traced mask, only the count is observed."""
    if not isinstance(mask, Tracer):
        return [np.asarray(positions, np.int64) for positions in np.nonzero(mask)]
    flat = reshape(mask, (mask.size,))
    ranks = cumsum(cast(flat, int64))
    try:
        count = int(concretize(Sum((0,))(cast(flat, int64))))
    except TypeError:
        raise TypeError(
            f"{caller}: inside vmap the result's size must not depend on values; use wg.where instead"
        ) from None
    # The positions that are not wanted all land on one spare element.
    found = Scatter(1)(filled((count + 1,), 0, int64), Count(flat.shape)(flat), where(flat, ranks - 1, count))
    found = slice_axis(found, 0, 0, count)
    strides = row_major_strides(mask.shape)
    return [remainder(floor_divide(found, stride), size) for stride, size in zip(strides, mask.shape, strict=True)]


def _check_mask(mask: Shape, shape: Shape, axis: int) -> None:
    # As in NumPy, an axis of a mask that is empty fits any.
    if len(mask) > len(shape) - axis or any(
        size not in (0, wanted) for size, wanted in zip(mask, shape[axis:], strict=False)
    ):
        raise IndexError(f"index: a mask of shape {mask} does not fit axis {axis} of shape {shape}")


class _Flag(NamedTuple):
    """A bool as an index: it adds an axis, and picks its one position or none."""

    picks: bool


def _is_empty(item: object) -> bool:
    return not item.picks if isinstance(item, _Flag) else isinstance(item, np.ndarray | Tracer) and not item.size


def _spelled_out(shape: Shape, index: Sequence[object]) -> list[object]:
    """The index with masks as positions and every axis named. A `...` that stood in it stays as a separator."""
    items = [_item(item) for item in index]
    used = sum(_axes_used(item) for item in items)
    dots = [n for n, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1:
        raise IndexError("index: only one `...` is allowed")
    if used > len(shape):
        raise IndexError(f"index: {used} indices are too many for shape {shape}")
    at = dots[0] if dots else len(items)
    items[at:at] = [slice(None)] * (len(shape) - used)
    spelled: list[object] = []
    axis = 0
    for item in items:
        if isinstance(item, np.ndarray | Tracer) and item.dtype.kind == "b":
            _check_mask(item.shape, shape, axis)
            spelled += true_positions(item, "index") if item.ndim else [_Flag(bool(concretize(item)))]
        else:
            spelled.append(item)
        axis += _axes_used(item)
    return spelled


def _axes_used(item: object) -> int:
    if isinstance(item, np.ndarray | Tracer) and item.dtype.kind == "b":
        return item.ndim
    return item is not None and item is not Ellipsis


def _item(item: object) -> object:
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
        return operator.index(item)
    raise IndexError(f"index: use integers, slices, None, `...` or arrays, not {type(item).__name__} {item!r}")


def _run(part: slice, size: int) -> range:
    try:
        run = range(size)[part]
    except (TypeError, ValueError):
        for end in (part.start, part.stop, part.step):
            is_array = isinstance(end, np.ndarray) and (end.ndim or end.dtype.kind not in "iu")
            if is_array or not isinstance(end, SupportsIndex | None):
                raise TypeError(f"index: a slice takes integers or None, not {end!r:.80}; use // or int()") from None
        if part.step is not None and operator.index(part.step) == 0:
            raise ValueError("index: the step of a slice must not be zero; leave it out for a step of 1") from None
        raise  # a tensor has said why it is no integer
    return run if len(run) > 1 else range(run.start, run.start + 1) if run else range(0)


def _out_of_range(shape: Shape, axis: int) -> str:
    return f"index: {{}} is out of range for axis {axis} of shape {shape}"


def _position(index: int, shape: Shape, axis: int) -> int:
    if not -shape[axis] <= index < shape[axis]:
        raise IndexError(_out_of_range(shape, axis).format(index))
    return index % shape[axis]


def _positions(index: int | Value, shape: Shape, axis: int) -> Value:
    if isinstance(index, int):
        return np.asarray(_position(index, shape, axis), np.int64)
    return checked(index, -shape[axis], shape[axis] - 1, IndexError, _out_of_range(shape, axis))
