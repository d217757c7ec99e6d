"""Functions that join and split arrays, and that insert and delete slices. Only splitting returns views."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, cast

import numpy as np

from wengert.arrays import shaping
from wengert.arrays.creation import arange, ones
from wengert.arrays.elementwise import where
from wengert.arrays.indexing import take
from wengert.arrays.nn_primitives import is_concrete_on_host
from wengert.arrays.shaping import broadcast_to, concat_for, slice_along
from wengert.arrays.sorting import argsort
from wengert.core.dtypes import DTypeLike, as_dtype, bool_, is_inexact
from wengert.core.shapes import Ints, Shape, as_axis, broadcasts_to
from wengert.numpy.arguments import (
    Casting,
    along_axis,
    as_array,
    as_indices,
    as_positions,
    check_cast,
    promote_as_arrays,
    require_ndim,
    with_leading_axes,
    without_leading_axes,
)
from wengert.numpy.shapes import ndim, with_three_axes
from wengert.numpy.wrapping import as_target, numpy_function
from wengert.tensors.methods import Out
from wengert.tensors.numpy_tensor import common_dtype, operand_type
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = [
    "append", "array_split", "block", "column_stack", "concat", "concatenate", "delete", "dsplit", "dstack", "hsplit",
    "hstack", "insert", "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip

Arrays: TypeAlias = Sequence[ArrayLike] | Tensor | np.ndarray  # An array counts as the sequence of its rows.

# Joining


def _items(arrays: Arrays, caller: str) -> list[ArrayLike]:
    """Return the arrays to join as a list."""
    if not hasattr(arrays, "__getitem__") or getattr(arrays, "ndim", 1) == 0:
        raise TypeError(f"{caller}: pass the arrays as a list or a tuple, not as {type(arrays).__name__}")
    if not len(arrays):
        raise ValueError(f"{caller}: there is nothing to join; pass at least one array")
    return list(arrays)


def _arrays(arrays: Arrays, caller: str) -> list[Tensor]:
    return [as_array(x, caller) for x in _items(arrays, caller)]


def _in_one_dtype(
    caller: str, parts: Sequence[ArrayLike], dtype: DTypeLike | None, casting: Casting, out: Out = None
) -> list[Tensor]:
    """Convert `parts` to `dtype` or that of `out`, by default to their common dtype, if `casting` allows it."""
    if out is not None:
        if dtype is not None:
            raise TypeError(f"{caller}: pass either out or dtype, since out has a dtype of its own")
        dtype = as_target(out, caller, "out").dtype
    types = dict.fromkeys(operand_type(x, caller) for x in parts)
    target = common_dtype(*types) if dtype is None else as_dtype(dtype, caller)
    for source in types:
        check_cast(common_dtype(source, target) if isinstance(source, type) else source, target, casting, caller)
    return [as_array(x, caller, target) for x in parts]


def _join(
    caller: str, parts: Sequence[Tensor], axis: int, dtype: DTypeLike | None = None, casting: Casting = "same_kind"
) -> Tensor:
    return concat_for(caller, _in_one_dtype(caller, parts, dtype, casting), axis)


@numpy_function
def concatenate(
    arrays: Arrays,
    /,
    axis: int | None = 0,
    out: Out = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> Tensor:
    """Return the arrays joined along an existing axis. With `axis=None`, they are flattened first."""
    parts = _in_one_dtype("concatenate", _items(arrays, "concatenate"), dtype, casting, out)
    return concat_for("concatenate", parts, axis)


concat = concatenate


@numpy_function
def stack(
    arrays: Arrays, axis: int = 0, out: Out = None, *, dtype: DTypeLike | None = None, casting: Casting = "same_kind"
) -> Tensor:
    """Return the arrays, which have the same shape, joined along a new axis."""
    return shaping.stack(_in_one_dtype("stack", _arrays(arrays, "stack"), dtype, casting, out), axis)


@numpy_function
def vstack(tup: Arrays, *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Tensor:
    """Return the arrays joined along the first axis. A vector counts as a row."""
    return _join("vstack", [with_leading_axes(x, 2) for x in _arrays(tup, "vstack")], 0, dtype, casting)


@numpy_function
def hstack(tup: Arrays, *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Tensor:
    """Return the arrays joined along the second axis, or end to end if they are vectors or scalars."""
    parts = [with_leading_axes(x, 1) for x in _arrays(tup, "hstack")]
    return _join("hstack", parts, 0 if parts[0].ndim == 1 else 1, dtype, casting)


@numpy_function
def dstack(tup: Arrays) -> Tensor:
    """Return the arrays joined along the third axis, after `atleast_3d`."""
    return _join("dstack", [with_three_axes(x) for x in _arrays(tup, "dstack")], 2)


@numpy_function
def column_stack(tup: Arrays) -> Tensor:
    """Return the arrays joined along the second axis. A vector counts as a column."""
    return _join("column_stack", [x if x.ndim > 1 else x.reshape(x.size, 1) for x in _arrays(tup, "column_stack")], 1)


def _blocks_with_depths(nested: object, depth: int = 0) -> Iterator[tuple[ArrayLike, int]]:
    """Yield each block in the nested lists, with the number of lists around it."""
    if isinstance(nested, tuple):
        raise TypeError("block: the blocks must be arranged in lists, not in a tuple")
    if not isinstance(nested, list):
        yield cast("ArrayLike", nested), depth
    elif not nested:
        raise ValueError("block: a list is empty; each list needs at least one block")
    else:
        for item in nested:
            yield from _blocks_with_depths(item, depth + 1)


@numpy_function
def block(arrays: ArrayLike) -> Tensor:
    """Return the array that nested lists of blocks make up. The innermost lists are joined along the last axis."""
    blocks, depths = zip(*_blocks_with_depths(arrays), strict=True)
    if len(set(depths)) > 1:
        raise ValueError(f"block: every block must be nested in as many lists, but the depths are {set(depths)}")
    axis_count = max(depths[0], *map(ndim, blocks))

    def assemble(nested: object, axis: int) -> Tensor:
        if isinstance(nested, list):
            return _join("block", [assemble(item, axis + 1) for item in nested], axis)
        return with_leading_axes(as_array(nested, "block"), axis_count)

    return assemble(arrays, axis_count - depths[0]).clone()


@numpy_function
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tensor:
    """Return a new array with `values` after `arr` along `axis`. By default, both are flattened."""
    return concat_for("append", promote_as_arrays("append", arr, values), axis)


# Inserting and deleting


def _positions(indices: Tensor, length: int, highest: int, caller: str) -> Tensor:
    """Check that `indices` lie from `-length` to `highest`, and return them with `length` added to negative ones."""
    message = f"{caller}: index {{}} is out of range for an axis of size {{}}"
    return as_positions(indices, length, highest, message, caller, length)


def _new_slices(values: Tensor, shape: Shape) -> Tensor:
    """Broadcast the values for `insert` as an assignment would."""
    source = without_leading_axes(values, len(shape))
    if not broadcasts_to(source.shape, shape):
        raise ValueError(f"insert: values of shape {values.shape} do not broadcast to the new slices, of shape {shape}")
    return broadcast_to(source, shape)


@numpy_function
def insert(arr: ArrayLike, obj: ArrayLike | slice, values: ArrayLike, axis: int | None = None) -> Tensor:
    """Return a copy of `arr` with `values` put before the positions `obj` along `axis`. `axis=None` flattens `arr`.

    Integer positions may be traced. If `obj` is a mask, it decides the size of the result, so `vmap` cannot batch it.
    """
    array, axis = along_axis(arr, axis, "insert")
    length = array.shape[axis]
    indices = as_array(np.arange(*obj.indices(length)) if isinstance(obj, slice) else obj, "insert")
    if indices.ndim > 1 or (indices.dtype == bool_ and not indices.ndim):
        raise ValueError(f"insert: obj must be an integer, a slice or a vector, not {obj!r:.60}")
    indices = arange(indices.size)[indices] if indices.dtype == bool_ else as_indices(indices, "insert", "obj")
    positions = _positions(indices, length, length, "insert")

    new, count = as_array(values, "insert", array.dtype), positions.size
    if count == 1:
        # Any number of slices can go at one position. For a scalar position, they lie along the first axis of `values`.
        new = with_leading_axes(new, array.ndim)
        new = new if positions.ndim else shaping.moveaxis(new, 0, axis)
        count = new.shape[axis]
    new = _new_slices(new, (*array.shape[:axis], count, *array.shape[axis + 1 :]))
    if positions.size == 1 and is_concrete_on_host(indices):
        cut = int(indices.item())
        return shaping.concat([slice_along(array, axis, None, cut), new, slice_along(array, axis, cut, None)], axis)
    # The new slices come first, so a stable sort by position puts each before the old slice at its position.
    order = argsort(shaping.concat([broadcast_to(positions, count), arange(length)]), stable=True)
    return take(shaping.concat([new, array], axis), order, axis)


def _delete_one(array: Tensor, index: Tensor, axis: int) -> Tensor:
    """Delete one slice. The shape of the result is then known even if `index` is traced."""
    length = array.shape[axis]
    position = _positions(index.reshape(()), length, length - 1, "delete")
    if is_concrete_on_host(position):
        cut = int(position)
        return shaping.concat([slice_along(array, axis, None, cut), slice_along(array, axis, cut + 1, None)], axis)
    is_before = shaping.expand_dims(arange(length - 1) < position, range(1, array.ndim - axis))
    return where(is_before, slice_along(array, axis, None, -1), slice_along(array, axis, 1, None))


@numpy_function
def delete(arr: ArrayLike, obj: ArrayLike | slice, axis: int | None = None) -> Tensor:
    """Return a copy of `arr` without the slices at `obj` along `axis`. `axis=None` flattens `arr`.

    With a mask or several positions, the size of the result depends on the values of `obj`. So `vmap` can batch `obj`
    only if it is a single position.
    """
    array, axis = along_axis(arr, axis, "delete")
    length = array.shape[axis]
    indices = as_array(np.arange(*obj.indices(length)) if isinstance(obj, slice) else obj, "delete")
    if indices.dtype == bool_:
        if indices.shape != (length,):
            raise ValueError(f"delete: a mask must have shape ({length},), like axis {axis}, not {indices.shape}")
        is_kept = ~indices
    elif is_inexact(indices.dtype) and indices.size:
        raise IndexError(f"delete: obj must be integers or bools, not {indices.dtype}; convert with astype")
    elif indices.size == 1:
        return _delete_one(array, indices, axis)
    else:
        is_kept = ones(length, dtype=bool_)
        is_kept[_positions(as_indices(indices, "delete"), length, length - 1, "delete")] = False
    return array[(*[slice(None)] * axis, is_kept)]


# Splitting


def _split(caller: str, array: Tensor, indices_or_sections: Ints, axis: int, is_even: bool = True) -> list[Tensor]:
    axis = as_axis(axis, array.ndim, caller)
    if ndim(cast("ArrayLike", indices_or_sections)):
        return shaping.split(array, tuple(cast("Iterable[int]", indices_or_sections)), axis)
    count = int(cast("int", indices_or_sections))  # NumPy also takes a float, such as `len(x) / 2`.
    if count < 1:
        raise ValueError(f"{caller}: the number of sections must be at least 1, not {indices_or_sections}")
    size, remainder = divmod(array.shape[axis], count)
    if remainder and is_even:
        raise ValueError(
            f"{caller}: axis {axis} of shape {array.shape} does not divide into {count} equal parts; use array_split"
        )
    bounds = [n * size + min(n, remainder) for n in range(count + 1)]
    return [slice_along(array, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


@numpy_function
def split(ary: ArrayLike, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Return views of a number of equal parts of `ary` along `axis`, or of the parts between the given indices."""
    return _split("split", as_array(ary, "split"), indices_or_sections, axis)


@numpy_function
def array_split(ary: ArrayLike, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Like `split`, but if the parts cannot be equal, the first ones are longer by one."""
    return _split("array_split", as_array(ary, "array_split"), indices_or_sections, axis, is_even=False)


@numpy_function
def hsplit(ary: ArrayLike, indices_or_sections: Ints) -> list[Tensor]:
    """Like `split`, along the second axis, or along the only axis of a vector."""
    array = require_ndim(ary, 1, "hsplit")
    return _split("hsplit", array, indices_or_sections, 0 if array.ndim == 1 else 1)


@numpy_function
def vsplit(ary: ArrayLike, indices_or_sections: Ints) -> list[Tensor]:
    """Like `split`, along the first of two or more axes."""
    return _split("vsplit", require_ndim(ary, 2, "vsplit"), indices_or_sections, 0)


@numpy_function
def dsplit(ary: ArrayLike, indices_or_sections: Ints) -> list[Tensor]:
    """Like `split`, along the third axis."""
    return _split("dsplit", require_ndim(ary, 3, "dsplit"), indices_or_sections, 2)


@numpy_function
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return views of the slices of `x` along `axis`, or the elements of a vector as scalars."""
    return shaping.unstack(as_array(x, "unstack"), axis)
