"""Functions that reshape, transpose, join, split and convert tensors.

Each docstring says whether the result is a view or a copy. As in NumPy, a write to a view changes its base, and a
write to the base shows in the view.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DTypeLike, as_dtype
from wengert.core.shapes import Ints, as_axes, as_axis, as_ints, as_shape, broadcast_shapes, broadcasts_to
from wengert.core.values import Value
from wengert.ops import shaping, slicing
from wengert.ops.broadcasting import Broadcast
from wengert.tensors.cell import ReshapeView, TransposeView
from wengert.tensors.operands import ArrayLike, promote_to_values, to_value
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.habit_hooks import explains_arguments


def slice_along(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """Return the view `start:stop` of `x` along `axis`, which must not be negative."""
    return x[(*[slice(None)] * axis, slice(start, stop))]


def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """Convert `x` to another dtype. A conversion between floating-point dtypes is differentiable.

    Unlike in NumPy, a float that is out of range for an integer dtype saturates, and NaN becomes 0.

    Args:
        x: The tensor to convert.
        dtype: The dtype of the result.
        copy: If False, return `x` itself when it already has this dtype and is on this device.
        device: The device of the result, by default that of `x`.

    >>> wg.astype(wg.tensor([1.9, 300.0, wg.nan]), wg.uint8)
    Tensor([  1, 255,   0], dtype=uint8)
    """
    x = as_tensor(x, "astype")
    if device is not None:
        x = x.to(device)
    if not copy and x._weak_dtype is None and x.dtype == as_dtype(dtype, "astype"):
        return x
    return x.astype(dtype)


def reshape(x: ArrayLike, /, shape: Ints, *, copy: bool | None = None) -> Tensor:
    """Return a view of `x` with a new shape and the same elements in row-major order.

    Unlike in NumPy and PyTorch, the result is a view even if `x` is not contiguous.

    Args:
        x: The tensor to reshape.
        shape: The new shape. One size may be -1, and is then inferred from the others.
        copy: If True, return a copy instead of a view.

    >>> wg.reshape(wg.arange(6), (2, -1)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    view = as_tensor(x, "reshape").reshape(shape)
    return view.clone() if copy else view


@explains_arguments
def squeeze(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """Return a view of `x` without the given axes, which must have size 1. By default, remove every axis of size 1.

    >>> wg.squeeze(wg.ones((1, 3, 1)), axis=0).shape
    (3, 1)
    """
    return as_tensor(x, "squeeze").squeeze(axis)


@explains_arguments
def expand_dims(x: ArrayLike, /, axis: Ints = 0) -> Tensor:
    """Return a view of `x` with new axes of size 1. `axis` gives their positions in the result.

    >>> wg.expand_dims(wg.ones(3), (0, -1)).shape
    (1, 3, 1)
    """
    x = as_tensor(x, "expand_dims")
    return x._view(ReshapeView(shaping.expanded_shape(x.shape, axis, "expand_dims")))


@explains_arguments
def permute_dims(x: ArrayLike, /, axes: Ints) -> Tensor:
    """Return a view of `x` with its axes reordered: axis `i` of the result is axis `axes[i]` of `x`.

    This is `transpose` in NumPy and `permute` in PyTorch.

    >>> wg.permute_dims(wg.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    x = as_tensor(x, "permute_dims")
    return x._view(TransposeView(shaping.as_permutation(axes, x.ndim, "permute_dims")))


def moveaxis(x: ArrayLike, /, source: Ints, destination: Ints) -> Tensor:
    """Return a view of `x` with the axes `source` moved to the positions `destination`. Other axes keep their order.

    >>> wg.moveaxis(wg.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    x = as_tensor(x, "moveaxis")
    sources = as_axes(source, x.ndim, "moveaxis", "source")
    destinations = as_axes(destination, x.ndim, "moveaxis", "destination")
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: source {source} and destination {destination} must name the same number of axes")
    return x._view(TransposeView(shaping.moveaxis_permutation(x.ndim, sources, destinations)))


def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Return a view of `x` with its last two axes swapped, as `x.mT` does."""
    return as_tensor(x, "matrix_transpose").mT


@explains_arguments
def flip(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """Return a view of `x` with the elements reversed along `axis`, by default along every axis.

    >>> wg.flip(wg.tensor([[1, 2], [3, 4]]), axis=1).tolist()
    [[2, 1], [4, 3]]
    """
    x = as_tensor(x, "flip")
    axes = as_axes(axis, x.ndim, "flip")
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def broadcast_to(x: ArrayLike, /, shape: Ints) -> Tensor:
    """Broadcast `x` to `shape`.

    Unlike in NumPy, the result is not a view: it can be written to, and it does not see later writes to `x`.

    >>> wg.broadcast_to(wg.tensor([1, 2]), (2, 2)).tolist()
    [[1, 2], [1, 2]]
    """
    value, sizes = to_value(x, "broadcast_to"), as_shape(shape, "broadcast_to")
    if not broadcasts_to(value.shape, sizes):
        raise ValueError(
            f"broadcast_to: shape {value.shape} does not broadcast to {sizes}; "
            "aligned from the right, each size must equal the new size or be 1"
        )
    return wrap(Broadcast(sizes)(value))


def _promote_list(arrays: Sequence[ArrayLike], caller: str) -> list[Value]:
    """Check that `arrays` is a nonempty list or tuple, and return its items as values of one dtype."""
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{caller}: pass a list or tuple of tensors, not {type(arrays).__name__}")
    if not arrays:
        raise ValueError(f"{caller}: the list is empty; pass at least one tensor")
    return promote_to_values(caller, arrays)


@explains_arguments
def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis, and promote them to one dtype.

    Args:
        arrays: A list or tuple of tensors whose shapes differ only along `axis`.
        axis: The axis to join along. With None, the tensors are flattened first.

    >>> wg.concat([wg.ones((2, 3)), wg.zeros((2, 1))], axis=1).shape
    (2, 4)
    """
    return concat_for("concat", arrays, axis)


def concat_for(caller: str, arrays: Sequence[ArrayLike], axis: int | None) -> Tensor:
    """Implement `concat`, with errors that name the public function `caller`."""
    parts = _promote_list(arrays, caller)
    if axis is None:
        parts = [shaping.reshape(part, (part.size,)) for part in parts]
    first = parts[0].shape
    axis = 0 if axis is None else as_axis(axis, len(first), caller)
    for position, shape in enumerate(part.shape for part in parts):
        if len(shape) != len(first) or shape[:axis] + shape[axis + 1 :] != first[:axis] + first[axis + 1 :]:
            raise ValueError(
                f"{caller}: shapes {first} and {shape} (item {position}) may differ only along axis {axis}"
            )
    return wrap(slicing.concat(parts, axis))


@explains_arguments
def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Tensor:
    """Join tensors along a new axis, and promote them to one dtype.

    Args:
        arrays: A list or tuple of tensors of the same shape.
        axis: The position of the new axis in the result.

    >>> wg.stack([wg.tensor([1, 2]), wg.tensor([3, 4])], axis=1).tolist()
    [[1, 3], [2, 4]]
    """
    parts = _promote_list(arrays, "stack")
    first = parts[0].shape
    for position, part in enumerate(parts):
        if part.shape != first:
            raise ValueError(f"stack: shapes {first} and {part.shape} (item {position}) differ; they must be equal")
    return wrap(slicing.stack(parts, as_axis(axis, len(first) + 1, "stack")))


@explains_arguments
def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Tensor, ...]:
    """Return the slices of `x` along `axis`, each without that axis. This is the inverse of `stack`.

    The slices are views, except that the elements of a vector are copies.

    >>> wg.unstack(wg.tensor([[1, 2], [3, 4]]), axis=1)
    (Tensor([1, 3], dtype=int64), Tensor([2, 4], dtype=int64))
    """
    x = as_tensor(x, "unstack")
    axis = as_axis(axis, x.ndim, "unstack")
    return tuple(x[(*[slice(None)] * axis, i)] for i in range(x.shape[axis]))


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """Broadcast the arrays to their common shape. Each keeps its dtype, and the results are not views.

    >>> [x.shape for x in wg.broadcast_arrays(wg.ones((2, 1)), wg.ones(3))]
    [(2, 3), (2, 3)]
    """
    tensors = [as_tensor(x, "broadcast_arrays") for x in arrays]
    shape = broadcast_shapes("broadcast_arrays", *[x.shape for x in tensors])
    return tuple(broadcast_to(x, shape) for x in tensors)


@explains_arguments
def split(x: ArrayLike, /, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Split `x` along an axis, and return a list of views.

    Args:
        x: The tensor to split.
        indices_or_sections: The number of equal parts, or a sequence of the indices at which to split. This follows
            NumPy. PyTorch's `split` takes the sizes of the parts instead.
        axis: The axis to split along.

    >>> [part.tolist() for part in wg.split(wg.arange(6), 2)]
    [[0, 1, 2], [3, 4, 5]]
    >>> [part.tolist() for part in wg.split(wg.arange(6), [1, 4])]
    [[0], [1, 2, 3], [4, 5]]
    """
    x = as_tensor(x, "split")
    axis = as_axis(axis, x.ndim, "split")
    indices = as_ints(indices_or_sections, "split", "indices_or_sections")
    if not (isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", False)):
        (sections,) = indices
        if sections < 1 or x.shape[axis] % sections:
            raise ValueError(
                f"split: axis {axis} of shape {x.shape} does not divide into {sections} equal parts; "
                "pass a list of the indices at which to split instead"
            )
        indices = tuple(n * x.shape[axis] // sections for n in range(1, sections))
    return [slice_along(x, axis, start, stop) for start, stop in itertools.pairwise((None, *indices, None))]
