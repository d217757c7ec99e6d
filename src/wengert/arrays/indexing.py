"""Functions that read or write at positions which are themselves tensors. A position out of range is an IndexError."""

from collections.abc import Sequence

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.shapes import Ints, as_axis, as_int, as_shape, broadcast_shapes, broadcasts_to
from wengert.core.values import Tracer, Value
from wengert.ops import elementwise as ew, gathering
from wengert.ops.broadcasting import broadcast
from wengert.ops.gathering import checked, gather
from wengert.ops.indexing import Selection
from wengert.ops.linear import filled
from wengert.ops.pointwise import cast, where
from wengert.ops.reductions import widened
from wengert.tensors.operands import ArrayLike, promoted, to_value
from wengert.tensors.reading import known
from wengert.tensors.tensor import Tensor, as_tensor, wrap


def integers(x: object, caller: str, argument: str) -> Value:
    value = to_value(x, caller)
    if value.dtype.kind not in "iu" and value.size:
        raise TypeError(f"{caller}: {argument} must be integers, not {value.dtype}; convert with astype")
    return value if value.size else cast(value, int64)


def _within(indices: Value, shape: tuple[int, ...], axis: int, caller: str, lowest: int | None = None) -> Value:
    message = f"{caller}: index {{}} is out of range for axis {axis} of shape {shape}"
    return checked(indices, -shape[axis] if lowest is None else lowest, shape[axis] - 1, IndexError, message)


def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along an axis, by default the elements of the flattened tensor."""
    x = as_tensor(x, "take")
    x, at = (x.reshape(-1), 0) if axis is None else (x, as_axis(axis, x.ndim, "take"))
    index = [*[slice(None)] * at, integers(indices, "take", "indices")]
    return wrap(Selection(x.shape, index).get(to_value(x, "take")))


def _along(x: Value, indices: Value, axis: int, caller: str) -> list[Value]:
    """An index for each axis: `indices` for `axis`, and for the others all their positions."""
    if indices.ndim != x.ndim:
        raise ValueError(f"{caller}: indices of shape {indices.shape} must have as many axes as the tensor, {x.shape}")
    broadcast_shapes(caller, *[(*shape[:axis], 1, *shape[axis + 1 :]) for shape in (x.shape, indices.shape)])
    grids: list[Value] = list(np.ix_(*[np.arange(size, dtype=int64) for size in x.shape]))
    grids[axis] = _within(indices, x.shape, axis, caller)
    return grids


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int = -1) -> Tensor:
    """For each line of `x` along `axis`, its elements at the matching line of `indices`. The other axes broadcast."""
    value, caller = to_value(x, "take_along_axis"), "take_along_axis"
    return wrap(
        gather(value, _along(value, integers(indices, caller, "indices"), as_axis(axis, value.ndim, caller), caller))
    )


def scatter_add(x: ArrayLike, indices: ArrayLike, updates: ArrayLike, /, axis: int = 0) -> Tensor:
    """A copy of `x` with `updates` added at `indices` along `axis`. Repeated positions add up.

    It undoes `take` if `indices` has at most one axis, and otherwise `take_along_axis`.

    >>> wg.scatter_add(wg.zeros(3), [2, 0, 2], [1.0, 2.0, 3.0])
    Tensor([2., 0., 4.], dtype=float32)
    """
    (value, parts), places = promoted("scatter_add", (x, updates)), integers(indices, "scatter_add", "indices")
    at = as_axis(axis, value.ndim, "scatter_add")
    if places.ndim > 1:
        index = _along(value, places, at, "scatter_add")
        shape = broadcast_shapes("scatter_add", *[i.shape for i in index])
    else:
        leading = np.ix_(*[np.arange(size, dtype=int64) for size in (*value.shape[:at], *[1] * places.ndim)])[:at]
        index = [*leading, _within(places, value.shape, at, "scatter_add")]
        shape = (*value.shape[:at], *places.shape, *value.shape[at + 1 :])
    if not broadcasts_to(parts.shape, shape):
        raise ValueError(f"scatter_add: updates of shape {parts.shape} do not broadcast to those picked, {shape}")
    return wrap(gathering.scatter_add(value, broadcast(parts, shape), index))


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, /, num_segments: int | None = None) -> Tensor:
    """Row `i` is the sum of the rows of `data` whose id is `i`. Under `vmap`, `num_segments` must be given."""
    value, ids = to_value(data, "segment_sum"), integers(segment_ids, "segment_sum", "segment_ids")
    if ids.shape != value.shape[: ids.ndim]:
        raise ValueError(f"segment_sum: segment_ids of shape {ids.shape} must match the first axes of {value.shape}")
    if num_segments is None:
        num_segments = int(known(wrap(ids).max(), "segment_sum", "pass num_segments")) + 1 if ids.size else 0
    shape = (*as_shape(as_int(num_segments, "segment_sum", "num_segments"), "segment_sum"), *value.shape[ids.ndim :])
    value = widened(value, None)
    places = _within(ids, shape, 0, "segment_sum", lowest=0)
    return wrap(gathering.scatter_add(filled(shape, 0, value.dtype), value, [places]))


def _window(shape: tuple[int, ...], starts: Sequence[ArrayLike], sizes: tuple[int, ...], caller: str) -> Selection:
    if not (isinstance(starts, list | tuple) or getattr(starts, "ndim", 0) == 1) or not len(starts) == len(
        sizes
    ) == len(shape):
        raise ValueError(
            f"{caller}: a tensor of shape {shape} needs a start and a size for each axis; the sizes are {sizes}"
        )
    index: list[object] = []
    for axis, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=True)):
        first = integers(start, caller, "start_indices")
        if first.shape or size > length:
            raise ValueError(
                f"{caller}: along axis {axis} of shape {shape}, give one start and a size that fits, not {size}"
            )
        message = f"{caller}: {size} elements from {{}} on are out of range for axis {axis} of shape {shape}"
        first = checked(first, -length, length, IndexError, message)
        first = checked(where(first < 0, ew.add(first, length), first), 0, length - size, IndexError, message)
        index.append(first if isinstance(first, Tracer) else slice(int(first), int(first) + size))
    # Between traced axes a slice would make NumPy's rules move them to the front, so those are spelled out too.
    traced = [axis for axis, item in enumerate(index) if isinstance(item, Tracer)]
    for axis in range(traced[0], traced[-1] + 1) if traced else ():
        item, steps = index[axis], np.arange(sizes[axis], dtype=int64).reshape(-1, *[1] * (traced[-1] - axis))
        index[axis] = steps + (item.start if isinstance(item, slice) else item)
    return Selection(shape, index)


def dynamic_slice(x: ArrayLike, /, start_indices: Sequence[ArrayLike], slice_sizes: Ints) -> Tensor:
    """A snapshot of the window of `slice_sizes` that begins at `start_indices`, which may be traced."""
    value = to_value(x, "dynamic_slice")
    window = _window(value.shape, start_indices, as_shape(slice_sizes, "dynamic_slice"), "dynamic_slice")
    return wrap(ew.positive(window.get(value)))


def dynamic_update_slice(x: ArrayLike, update: ArrayLike, /, start_indices: Sequence[ArrayLike]) -> Tensor:
    """A copy of `x` with `update` in the window that begins at `start_indices`, which may be traced."""
    value, part = promoted("dynamic_update_slice", (x, update))
    return wrap(ew.positive(_window(value.shape, start_indices, part.shape, "dynamic_update_slice").put(value, part)))
