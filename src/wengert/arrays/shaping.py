"""Functions that rearrange, join and convert tensors. A view is live: writes to it or its base show in both."""

import itertools
from collections.abc import Sequence

from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DTypeLike, as_dtype
from wengert.core.shapes import Ints, as_axes, as_axis, as_ints, as_shape, broadcast_shapes, broadcasts_to
from wengert.core.values import Value
from wengert.ops import shaping, slicing
from wengert.ops.broadcasting import Broadcast
from wengert.tensors.cell import ReshapeView, TransposeView
from wengert.tensors.operands import ArrayLike, promoted, to_value
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap


def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """A snapshot of `x` in another dtype, or without `copy` `x` itself if it has that. Floats keep their history."""
    x = as_tensor(x, "astype")
    x = x if device is None else x.to(device)
    return x if not copy and x._weak_dtype is None and x.dtype == as_dtype(dtype, "astype") else x.astype(dtype)


def reshape(x: ArrayLike, /, shape: Ints, *, copy: bool | None = None) -> Tensor:
    """A view of `x` in another shape, or with `copy` a snapshot. One size may be -1."""
    view = as_tensor(x, "reshape").reshape(shape)
    return view.clone() if copy else view


def squeeze(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """A view of `x` without the given axes of size 1, by default all of them."""
    return as_tensor(x, "squeeze").squeeze(axis)


def expand_dims(x: ArrayLike, /, axis: Ints = 0) -> Tensor:
    """A view of `x` with an axis of size 1 at each given position of the result."""
    x = as_tensor(x, "expand_dims")
    return x._view(ReshapeView(shaping.expanded(x.shape, axis, "expand_dims")))


def permute_dims(x: ArrayLike, /, axes: Ints) -> Tensor:
    """A view whose axis `i` is axis `axes[i]` of `x`."""
    x = as_tensor(x, "permute_dims")
    return x._view(TransposeView(shaping.permutation(axes, x.ndim, "permute_dims")))


def moveaxis(x: ArrayLike, /, source: Ints, destination: Ints) -> Tensor:
    """A view of `x` with the `source` axes at `destination`, and the others in their order."""
    x = as_tensor(x, "moveaxis")
    old, new = as_axes(source, x.ndim, "moveaxis", "source"), as_axes(destination, x.ndim, "moveaxis", "destination")
    if len(old) != len(new):
        raise ValueError(f"moveaxis: source {source} and destination {destination} must name equally many axes")
    return x._view(TransposeView(shaping.moved(x.ndim, old, new)))


def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """A view of `x` with its last two axes swapped."""
    return as_tensor(x, "matrix_transpose").mT


def flip(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """A view of `x` that runs backwards along `axis`, by default along all axes."""
    x = as_tensor(x, "flip")
    axes = as_axes(axis, x.ndim, "flip")
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def broadcast_to(x: ArrayLike, /, shape: Ints) -> Tensor:
    """A snapshot of `x`, repeated to fill `shape`."""
    value, sizes = to_value(x, "broadcast_to"), as_shape(shape, "broadcast_to")
    if not broadcasts_to(value.shape, sizes):
        raise ValueError(
            f"broadcast_to: shape {value.shape} does not broadcast to {sizes}; "
            "aligned from the right, each size must be the new one or 1"
        )
    return wrap(Broadcast(sizes)(value))


def _parts(arrays: Sequence[ArrayLike], caller: str) -> list[Value]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{caller}: pass a list or tuple of tensors, not {type(arrays).__name__}")
    if not arrays:
        raise ValueError(f"{caller}: the list is empty; pass at least one tensor")
    return promoted(caller, arrays)


def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have. With `axis=None` they are flattened first."""
    parts = _parts(arrays, "concat")
    if axis is None:
        parts = [shaping.reshape(part, (part.size,)) for part in parts]
    first = parts[0].shape
    at = 0 if axis is None else as_axis(axis, len(first), "concat")
    for position, shape in enumerate(part.shape for part in parts):
        if len(shape) != len(first) or shape[:at] + shape[at + 1 :] != first[:at] + first[at + 1 :]:
            raise ValueError(f"concat: shapes {first} and {shape} (item {position}) may differ only along axis {at}")
    return wrap(slicing.concat(parts, at))


def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    parts = _parts(arrays, "stack")
    first = parts[0].shape
    for position, part in enumerate(parts):
        if part.shape != first:
            raise ValueError(f"stack: shapes {first} and {part.shape} (item {position}) differ; they must be equal")
    return wrap(slicing.stack(parts, as_axis(axis, len(first) + 1, "stack")))


def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis."""
    x = as_tensor(x, "unstack")
    at = as_axis(axis, x.ndim, "unstack")
    return tuple(x[(*[slice(None)] * at, i)] for i in range(x.shape[at]))


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """Snapshots of the arrays, each repeated to their common shape."""
    tensors = [as_tensor(x, "broadcast_arrays") for x in arrays]
    shape = broadcast_shapes("broadcast_arrays", *[x.shape for x in tensors])
    return tuple(broadcast_to(x, shape) for x in tensors)


def split(x: ArrayLike, /, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Views that cut `x` along an axis: into so many equal parts, or at the given positions."""
    x = as_tensor(x, "split")
    at, cuts = as_axis(axis, x.ndim, "split"), as_ints(indices_or_sections, "split", "indices_or_sections")
    if not (isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", False)):
        if cuts[0] < 1 or x.shape[at] % cuts[0]:
            raise ValueError(
                f"split: axis {at} of shape {x.shape} has no {cuts[0]} equal parts; pass positions instead"
            )
        cuts = tuple(n * x.shape[at] // cuts[0] for n in range(1, cuts[0]))
    return [x[(*[slice(None)] * at, slice(*run))] for run in itertools.pairwise((None, *cuts, None))]
