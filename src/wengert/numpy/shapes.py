"""Functions that report or change the shape of an array, and that flip, shift or repeat its elements."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import cast, overload

import numpy as np

from wengert.arrays import arranging, shaping
from wengert.arrays.creation import arange, zeros
from wengert.arrays.indexing import take
from wengert.arrays.nn_primitives import is_concrete_on_host
from wengert.core import shapes
from wengert.core.dtypes import int64
from wengert.core.shapes import Ints, Shape, as_axes, as_axis, as_int, as_ints, as_shape, broadcasts_to
from wengert.core.sizes.numbers import Size, Symbolic
from wengert.core.values import Value
from wengert.numpy.arguments import as_array, require_ndim, with_leading_axes
from wengert.numpy.wrapping import numpy_function
from wengert.ops.broadcasting import Broadcast
from wengert.tensors.cell import Cell, root_of
from wengert.tensors.frames import thread_state
from wengert.tensors.methods import Order
from wengert.tensors.operands import ArrayLike, flatten_for_promotion
from wengert.tensors.reading import static_values
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "expand_dims",
    "flip", "fliplr", "flipud", "matrix_transpose", "moveaxis", "ndim", "permute_dims", "ravel", "repeat", "reshape",
    "resize", "roll", "rollaxis", "rot90", "shape", "size", "squeeze", "swapaxes", "tile", "transpose", "trim_zeros",
]  # fmt: skip


def shape(a: ArrayLike) -> Shape:
    """Return the size of each axis of `a`."""
    if isinstance(a, Cell):
        return a.shape
    is_plain_data = not any(isinstance(item, Cell | Symbolic) for item in flatten_for_promotion([a]))
    return np.shape(cast("np.ndarray", a)) if is_plain_data else as_array(a, "shape").shape


def ndim(a: ArrayLike) -> int:
    """Return the number of axes of `a`."""
    return len(shape(a))


def size(a: ArrayLike, axis: Ints | None = None) -> int:
    """Return the number of elements of `a`, or the number along one or more axes."""
    sizes = shape(a)
    return math.prod(sizes[dim] for dim in as_axes(axis, len(sizes), "size"))


# Reshaping


@numpy_function
def reshape(a: ArrayLike, /, shape: Ints, order: Order = "C", *, copy: bool | None = None) -> Tensor:
    """Return `a` with a new shape: a view if NumPy could make one and `copy` is not True, and otherwise a copy."""
    array = as_array(a, "reshape")
    result = array.reshape(shape, order=order)
    if copy is False and array.shape and root_of(result) is not root_of(thread_state.frame.resolve(array)):
        raise ValueError(f"reshape: copy is False, but this view of shape {array.shape} has no view of shape {shape}")
    return result.clone() if copy else result


@numpy_function
def ravel(a: ArrayLike, order: Order = "C") -> Tensor:
    """Return `a` with one axis, as a view if it is contiguous. The orders "A" and "K" mean "C"."""
    return as_array(a, "ravel").ravel(order)


@numpy_function
def squeeze(a: ArrayLike, axis: Ints | None = None) -> Tensor:
    """Return a view of `a` without the given axes of size 1, by default without all of them."""
    array = as_array(a, "squeeze")
    return array.squeeze(None if not array.ndim and axis in (0, -1) else axis)


@numpy_function
def expand_dims(a: ArrayLike, axis: Ints) -> Tensor:
    """Return a view of `a` with axes of size 1 at the positions `axis` of the result."""
    return shaping.expand_dims(as_array(a, "expand_dims"), axis)


def with_three_axes(x: Tensor) -> Tensor:
    """Return `x` as an image of shape `(rows, columns, channels)`, unless it has three or more axes already."""
    return x if x.ndim >= 3 else with_leading_axes(x, 2)[..., None]


def _one_or_all(arrays: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@overload
def atleast_1d(array: ArrayLike, /) -> Tensor: ...
@overload
def atleast_1d(first: ArrayLike, second: ArrayLike, /, *arys: ArrayLike) -> tuple[Tensor, ...]: ...
@numpy_function
def atleast_1d(*arys: ArrayLike) -> Tensor | tuple[Tensor, ...]:
    """Return each argument as an array, with a scalar turned into a vector. Several arguments give a tuple."""
    return _one_or_all([with_leading_axes(as_array(x, "atleast_1d"), 1) for x in arys])


@overload
def atleast_2d(array: ArrayLike, /) -> Tensor: ...
@overload
def atleast_2d(first: ArrayLike, second: ArrayLike, /, *arys: ArrayLike) -> tuple[Tensor, ...]: ...
@numpy_function
def atleast_2d(*arys: ArrayLike) -> Tensor | tuple[Tensor, ...]:
    """Like `atleast_1d`, but with at least two axes. A vector becomes a row."""
    return _one_or_all([with_leading_axes(as_array(x, "atleast_2d"), 2) for x in arys])


@overload
def atleast_3d(array: ArrayLike, /) -> Tensor: ...
@overload
def atleast_3d(first: ArrayLike, second: ArrayLike, /, *arys: ArrayLike) -> tuple[Tensor, ...]: ...
@numpy_function
def atleast_3d(*arys: ArrayLike) -> Tensor | tuple[Tensor, ...]:
    """Like `atleast_1d`, but with three or more axes. `(n,)` becomes `(1, n, 1)` and `(m, n)` becomes `(m, n, 1)`."""
    return _one_or_all([with_three_axes(as_array(x, "atleast_3d")) for x in arys])


# Reordering the axes


@numpy_function
def transpose(a: ArrayLike, axes: Ints | None = None) -> Tensor:
    """Return a view of `a` with its axes in the order `axes`, by default reversed."""
    return as_array(a, "transpose").transpose(axes)


permute_dims = transpose


@numpy_function
def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Return a view of `x` with its last two axes swapped."""
    return require_ndim(x, 2, "matrix_transpose").mT


@numpy_function
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Tensor:
    """Return a view of `a` with two axes exchanged."""
    return as_array(a, "swapaxes").swapaxes(axis1, axis2)


@numpy_function
def moveaxis(a: ArrayLike, source: Ints, destination: Ints) -> Tensor:
    """Return a view of `a` with the axes `source` moved to the positions `destination`."""
    return shaping.moveaxis(as_array(a, "moveaxis"), source, destination)


@numpy_function
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Tensor:
    """Return a view of `a` in which `axis` stands just before the axis that was at `start`."""
    array = as_array(a, "rollaxis")
    source = as_axis(axis, array.ndim, "rollaxis")
    successor = array.ndim if start == array.ndim else as_axis(start, array.ndim, "rollaxis", "start")
    return shaping.moveaxis(array, source, successor - 1 if source < successor else successor)


# Broadcasting


@dataclass(slots=True)
class ReadOnlyView:
    """A view op that broadcasts to `shape`. It refuses writes, since one element may appear in it many times."""

    shape: Shape
    caller: str

    def get(self, x: Value) -> Value:
        return Broadcast(self.shape)(x)

    def put(self, x: Value, part: Value) -> Value:
        raise ValueError(f"{self.caller}: the result is a read-only view; write to a copy() of it")


@numpy_function
def broadcast_to(array: ArrayLike, shape: Ints, subok: bool = False) -> Tensor:
    """Return a read-only view of `array` that is broadcast to `shape`."""
    x, sizes = as_array(array, "broadcast_to"), as_shape(shape, "broadcast_to")
    if not broadcasts_to(x.shape, sizes):
        raise ValueError(
            f"broadcast_to: shape {x.shape} does not broadcast to {sizes}; "
            "aligned from the right, each size must equal the new size or be 1"
        )
    return x._view(ReadOnlyView(sizes, "broadcast_to"))


@numpy_function
def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[Tensor, ...]:
    """Return views of the arrays in their common shape. A view that had to be broadcast is read-only."""
    arrays = [as_array(x, "broadcast_arrays") for x in args]
    sizes = shapes.broadcast_shapes("broadcast_arrays", *[x.shape for x in arrays])
    return tuple(x if x.shape == sizes else x._view(ReadOnlyView(sizes, "broadcast_arrays")) for x in arrays)


def broadcast_shapes(*args: Ints) -> Shape:
    """Return the shape to which arrays of these shapes would broadcast."""
    return shapes.broadcast_shapes("broadcast_shapes", *[as_shape(sizes, "broadcast_shapes") for sizes in args])


# Reordering the elements


@numpy_function
def flip(m: ArrayLike, axis: Ints | None = None) -> Tensor:
    """Return a view of `m` with the elements reversed along `axis`, by default along every axis."""
    return shaping.flip(as_array(m, "flip"), axis)


@numpy_function
def fliplr(m: ArrayLike) -> Tensor:
    """Return a view of `m` with the columns reversed."""
    return require_ndim(m, 2, "fliplr")[:, ::-1]


@numpy_function
def flipud(m: ArrayLike) -> Tensor:
    """Return a view of `m` with the rows reversed."""
    return require_ndim(m, 1, "flipud")[::-1]


@numpy_function
def rot90(m: ArrayLike, k: int = 1, axes: Ints = (0, 1)) -> Tensor:
    """Return a view of `m` after `k` quarter turns from the first of `axes` toward the second."""
    array = as_array(m, "rot90")
    plane = as_axes(axes, array.ndim, "rot90", "axes")
    if len(plane) != 2:
        raise ValueError(f"rot90: axes must name the two axes of a plane, not {axes}")
    first, second = plane
    turns = as_int(k, "rot90", "k") % 4
    flipped = shaping.flip(array, [(), (second,), plane, (first,)][turns])
    return flipped.swapaxes(first, second) if turns % 2 else flipped


@numpy_function
def roll(a: ArrayLike, shift: ArrayLike, axis: Ints | None = None) -> Tensor:
    """Return a copy of `a` that is shifted cyclically along `axis`, by default as if it were flat.

    `shift` may be traced, so `vmap` can batch it, and `jit` does not compile again for a new shift.
    """
    array = as_array(a, "roll")
    if type(shift) in (int, Size):
        return arranging.roll(array, cast("int", shift), axis)
    shifts = as_array(shift, "roll", int64)
    if shifts.ndim > 1:
        raise ValueError(f"roll: shift must be a number or a vector, but has shape {shifts.shape}")
    if is_concrete_on_host(shifts):
        return arranging.roll(array, static_values(shifts, "roll").tolist(), axis)
    rolled = array.ravel() if axis is None else array
    axes = [as_axis(dim, rolled.ndim, "roll") for dim in as_ints(0 if axis is None else axis, "roll", "axis")]
    pair_shape = shapes.broadcast_shapes("roll", shifts.shape, (len(axes),))
    for distance, dim in zip(shaping.broadcast_to(shifts, pair_shape), np.broadcast_to(axes, pair_shape), strict=True):
        length = rolled.shape[dim]
        rolled = take(rolled, arange(length) - distance % max(length, 1), dim)  # A negative index wraps around.
    return rolled.reshape(array.shape).clone()


# Changing the number of elements


def cycled(x: Tensor, count: int) -> Tensor:
    """Return a vector of `count` elements that repeats those of the non-empty `x`."""
    return arranging.tile(x.reshape(-1), -(-count // x.size))[:count]


@numpy_function
def resize(a: ArrayLike, new_shape: Ints) -> Tensor:
    """Return a new array of shape `new_shape` that repeats the elements of `a`, or holds zeros if `a` is empty."""
    array, sizes = as_array(a, "resize"), as_shape(new_shape, "resize")
    filled = cycled(array, math.prod(sizes)) if array.size else zeros(sizes, dtype=array.dtype)
    return as_array(filled, "resize").reshape(sizes).clone()


@numpy_function
def tile(A: ArrayLike, reps: Ints) -> Tensor:  # noqa: N803
    """Return a new array that repeats the whole of `A`, `reps` times along each axis."""
    return arranging.tile(as_array(A, "tile"), reps)


@numpy_function
def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Tensor:
    """Return a new array that repeats each slice of `a` along `axis`, by default each element of the flattened `a`.

    `repeats` decides the shape of the result, so `vmap` cannot batch it.
    """
    array = with_leading_axes(as_array(a, "repeat"), 1)
    if type(repeats) in (int, Size):
        return arranging.repeat(array, repeats, axis)
    counts = as_array(repeats, "repeat")
    # NumPy truncates Python's floats here, but rejects an array of floats.
    if counts.dtype.kind == "b" or not (counts.ndim and isinstance(repeats, Cell | np.ndarray)):
        counts = counts.astype(int64)
    return arranging.repeat(array, counts, axis)


def _count_leading_false(flags: Tensor) -> int:
    return int(static_values(flags.argmax(), "trim_zeros"))


@numpy_function
def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Ints | None = None) -> Tensor:
    """Return a view of `filt` without the slices of zeros at the front ("f") or the back ("b") of each axis.

    A flat list or tuple gives a list or tuple. The size of the result depends on the values, which `vmap` rejects.
    """
    array = as_array(filt, "trim_zeros")
    sides = as_choice(trim.lower(), ("fb", "bf", "f", "b"), "trim_zeros", "trim")
    is_nonzero = array != 0
    window = [slice(None)] * array.ndim
    for dim in as_axes(axis, array.ndim, "trim_zeros"):
        flags = is_nonzero.any(tuple(other for other in range(array.ndim) if other != dim))
        if static_values(flags.any(), "trim_zeros"):
            start = _count_leading_false(flags) if "f" in sides else 0
            window[dim] = slice(start, flags.size - _count_leading_false(flags[::-1]) if "b" in sides else None)
        else:
            window[dim] = slice(0)
    if isinstance(filt, list | tuple) and array.ndim == 1:
        return cast("Tensor", filt[window[0]])
    return array[tuple(window)]
