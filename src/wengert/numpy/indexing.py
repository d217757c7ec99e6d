"""Functions that select, find or overwrite elements by a mask or by indices, and that convert between kinds of index.

Masks and indices may be traced. Where the size of the result depends on a mask, `vmap` cannot batch the mask, and
`jit` guards on that size or makes it symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal, overload

import numpy as np

from wengert.arrays import elementwise, indexing, shaping, sorting
from wengert.arrays.creation import arange, zeros
from wengert.arrays.nn_primitives import check_in_range, raise_if
from wengert.arrays.sequences import cumulative_sum
from wengert.core.dtypes import DType, bool_, int64
from wengert.core.shapes import Ints, Shape, as_axis, as_ints, broadcast_shapes, broadcasts_to
from wengert.numpy.arguments import (
    Casting,
    along_axis,
    as_array,
    as_indices,
    as_positions,
    check_cast,
    have_same_size,
    promote,
    with_leading_axes,
    without_leading_axes,
)
from wengert.numpy.grids import open_grid
from wengert.numpy.shapes import cycled
from wengert.numpy.ufuncs import as_mask
from wengert.numpy.wrapping import as_target, numpy_function
from wengert.tensors.methods import Out
from wengert.tensors.methods.ndarray import IndexMode
from wengert.tensors.numpy_tensor import common_dtype, operand_type
from wengert.tensors.operands import ArrayLike, is_weak
from wengert.tensors.tensor import Tensor

__all__ = [
    "argwhere", "choose", "compress", "copyto", "count_nonzero", "extract", "flatnonzero", "nonzero", "place", "put",
    "put_along_axis", "putmask", "ravel_multi_index", "select", "take", "take_along_axis", "unravel_index", "where",
]  # fmt: skip


@overload
def where(condition: ArrayLike, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Tensor: ...
@numpy_function
def where(
    condition: ArrayLike, x: ArrayLike | None = None, y: ArrayLike | None = None, /
) -> Tensor | tuple[Tensor, ...]:
    """Return `x` where `condition` is true and `y` elsewhere. Without `x` and `y`, return `nonzero(condition)`.

    An element that is not selected contributes exactly 0 to the gradient, even if it is NaN.

    >>> import wengert.numpy as np
    >>> print(wg.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())(np.array([4.0, -1.0])))
    [0.25 0.  ]
    """
    mask = as_array(condition, "where", bool_)
    if x is None and y is None:
        return sorting.nonzero(mask)
    if x is None or y is None:
        raise ValueError("where: pass both x and y, or neither; a tensor cannot hold None, so use np.nan for a gap")
    return elementwise.where(mask, *promote("where", x, y))


@numpy_function
def select(condlist: Iterable[ArrayLike], choicelist: Iterable[ArrayLike], default: ArrayLike = 0) -> Tensor:
    """Return, for each element, the choice that belongs to the first true condition, or `default` if none is true."""
    masks = [as_array(condition, "select") for condition in condlist]
    *choices, result = promote("select", *choicelist, default)
    if not masks or len(masks) != len(choices):
        raise ValueError(
            f"select: got {len(masks)} conditions and {len(choices)} choices; pass one or more, and as many of each"
        )
    for position, mask in enumerate(masks):
        if mask.dtype != bool_:
            raise TypeError(f"select: condlist[{position}] must hold bools, not {mask.dtype}; compare it with 0")
    broadcast_shapes("select", *[x.shape for x in (*masks, *choices, result)])
    for mask, choice in zip(reversed(masks), reversed(choices), strict=True):
        result = elementwise.where(mask, choice, result)
    return result


def _apply_mode(indices: Tensor, size: int, mode: str, caller: str, *, is_subscript: bool) -> Tensor:
    """Return `indices` in the range from 0 to `size - 1`, by the rule `mode`.

    `is_subscript` matters in the mode "raise". If it is True, a negative index counts from the end, as in `x[-1]`, and
    an index out of range raises `IndexError`. If it is False, any index outside 0 to `size - 1` raises `ValueError`.
    """
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'{caller}: mode must be "raise", "wrap" or "clip", not {mode!r}')
    if not indices.size:
        return indices
    if not size:
        error = IndexError if is_subscript else ValueError
        raise error(f"{caller}: an axis of size 0 has no elements to index")
    if mode == "wrap":
        return indices % size
    if mode == "clip":
        return elementwise.clip(indices, 0, size - 1)
    message = f'{caller}: index {{}} is out of range for size {{}}; fix it, or pass mode="wrap" or mode="clip"'
    if is_subscript:
        return as_positions(indices, size, size - 1, message, caller, size)
    return check_in_range(indices, size - 1, ValueError, message, caller, details=[size])


def _as_subscripts(x: ArrayLike, caller: str, argument: str) -> Tensor:
    """Return the indices of `take` or `put`, in which NumPy truncates Python's floats but rejects arrays of floats."""
    is_python_data = isinstance(x, list | tuple) or is_weak(x)
    return as_array(x, caller, int64) if is_python_data else as_indices(x, caller, argument)


@numpy_function
def choose(a: ArrayLike, choices: ArrayLike, out: Out = None, mode: IndexMode = "raise") -> Tensor:
    """Return the array whose element `i` is `choices[a[i]][i]`, after `a` and the choices are broadcast together."""
    if isinstance(choices, list | tuple) and choices:
        options = promote("choose", *choices)
        shape = broadcast_shapes("choose", *[option.shape for option in options])
        table = shaping.stack([shaping.broadcast_to(option, shape) for option in options])
    else:
        table = as_array(choices, "choose")
    if not table.ndim or not table.shape[0]:
        error = ValueError if table.ndim else TypeError
        raise error(f"choose: choices must be a sequence of one or more arrays, but has shape {table.shape}")
    indices = _apply_mode(as_indices(a, "choose", "a"), table.shape[0], mode, "choose", is_subscript=False)
    shape = broadcast_shapes("choose", indices.shape, table.shape[1:])
    return table[(shaping.broadcast_to(indices, shape), *_index_grid(table.shape[1:]))]


def _index_grid(shape: Shape) -> list[Tensor]:
    """Return an index for each axis, such that together they broadcast to all positions in `shape`."""
    return list(open_grid([arange(size) for size in shape]))


@numpy_function
def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: Out = None, mode: IndexMode = "raise"
) -> Tensor:
    """Return the slices of `a` at `indices` along `axis`, by default the elements of the flattened `a`."""
    x, axis = along_axis(a, axis, "take", min_ndim=1)
    positions = _as_subscripts(indices, "take", "indices")
    if mode != "raise":  # `wg.take` checks the range itself.
        positions = _apply_mode(positions, x.shape[axis], mode, "take", is_subscript=True)
    return indexing.take(x, positions, axis)


def _indices_along_axis(indices: ArrayLike, caller: str) -> Tensor:
    array = as_array(indices, caller)
    if array.dtype.kind not in "iu":
        raise IndexError(f"{caller}: indices must be integers, not {array.dtype}; convert with astype")
    return array


def _check_other_axes(shape: Shape, index_shape: Shape, axis: int, caller: str) -> None:
    """Check that the indices for `axis` have as many axes as an array of `shape`, and broadcast along the others."""
    if len(shape) != len(index_shape):
        raise ValueError(f"{caller}: indices of shape {index_shape} must have as many axes as arr, of shape {shape}")
    other_axes = [(shape[n], index_shape[n]) for n in range(len(shape)) if n != axis]
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in other_axes):
        raise IndexError(f"{caller}: indices of shape {index_shape} must broadcast with {shape}, except on axis {axis}")


@numpy_function
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tensor:
    """Return the elements at `indices` along `axis`, with separate indices for each position on the other axes."""
    caller = "take_along_axis"
    x, axis = along_axis(arr, axis, caller)
    positions = _indices_along_axis(indices, caller)
    _check_other_axes(x.shape, positions.shape, axis, caller)
    return indexing.take_along_axis(x, positions, axis)


def _assign(target: Tensor | np.ndarray, index: Sequence[Tensor], values: Tensor, caller: str) -> None:
    """Run `target[index] = values`. For a target without axes, the index refers to a new axis of size 1."""
    x = target if isinstance(target, Tensor) else as_array(target, caller)
    with_leading_axes(x, 1)[tuple(index)] = values
    if x is not target:
        target[...] = x


def _unravel(positions: Tensor, shape: Shape) -> list[Tensor]:
    """Return the index along each axis for valid row-major `positions`. For one axis, that is `positions` itself."""
    index = []
    for size in reversed(shape[1:]):
        quotient = positions // max(size, 1)
        index.append(positions - quotient * size)
        positions = quotient
    return [positions, *reversed(index)]


@numpy_function
def put(a: Tensor | np.ndarray, ind: ArrayLike, v: ArrayLike, mode: IndexMode = "raise") -> None:
    """Write `v`, repeated if it is too short, at the indices `ind` of the flattened `a`. The last write wins."""
    target = as_target(a, "put", "a")
    positions = _apply_mode(_as_subscripts(ind, "put", "ind").reshape(-1), target.size, mode, "put", is_subscript=True)
    values = as_array(v, "put", target.dtype)
    if positions.size and values.size:
        _assign(target, _unravel(positions, target.shape), cycled(values, positions.size), "put")


@numpy_function
def put_along_axis(arr: Tensor | np.ndarray, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    """Write `values` to the elements of `arr` that `take_along_axis` would read."""
    caller = "put_along_axis"
    target, positions = as_target(arr, caller, "arr"), _indices_along_axis(indices, caller)
    shape = (target.size,) if axis is None else target.shape
    position_axis = as_axis(axis or 0, len(shape), caller)
    _check_other_axes(shape, positions.shape, position_axis, caller)
    size = shape[position_axis]
    message = f"{caller}: index {{}} is out of range for axis {axis} of shape {{}}"
    positions = as_positions(positions, size, size - 1, message, caller, target.shape)
    if axis is None:
        index = _unravel(positions, target.shape)
    else:
        index = _index_grid(shape)
        index[position_axis] = positions
    _assign(target, index, as_array(values, caller, target.dtype), caller)


def _mask_and_values(target: Tensor | np.ndarray, mask: ArrayLike, values: ArrayLike, caller: str) -> list[Tensor]:
    """Return the arguments of `putmask` or `place` as a mask in the shape of `target` and a vector of its dtype."""
    selected = as_array(mask, caller, bool_)
    if not have_same_size(selected, target):
        raise ValueError(f"{caller}: the mask has shape {selected.shape}, but must have the size of {target.shape}")
    if isinstance(values, Tensor | np.ndarray) and values.ndim:
        check_cast(values.dtype, target.dtype, "safe", caller)
    return [selected.reshape(target.shape), as_array(values, caller, target.dtype).reshape(-1)]


@numpy_function
def putmask(a: Tensor | np.ndarray, /, mask: ArrayLike, values: ArrayLike) -> None:
    """Where `mask` is true, write the element of `values` that has the same flat index. Too few values are repeated."""
    target = as_target(a, "putmask", "a")
    selected, source = _mask_and_values(target, mask, values, "putmask")
    if source.size:
        target[...] = elementwise.where(selected, cycled(source, target.size).reshape(target.shape), target)


@numpy_function
def place(arr: Tensor | np.ndarray, mask: ArrayLike, vals: ArrayLike) -> None:
    """Write `vals[n]` at the `n`-th element of `arr` where `mask` is true. If `vals` is too short, it is repeated."""
    target = as_target(arr, "place", "arr")
    selected, source = _mask_and_values(target, mask, vals, "place")
    if not source.size:
        raise_if(selected, "place: the mask selects elements, so vals must not be empty")
        return
    ranks = (cumulative_sum(selected.reshape(-1), dtype=int64) - 1) % source.size
    target[...] = elementwise.where(selected, source[ranks].reshape(target.shape), target)


def _source_dtype(src: ArrayLike, target: DType) -> DType:
    """Return the dtype of `src`. A Python number takes the dtype `target`, unless its kind is higher (float > int)."""
    own = operand_type(src, "copyto")
    return common_dtype(target, own) if isinstance(own, type) else own


@numpy_function
def copyto(dst: Tensor | np.ndarray, src: ArrayLike, casting: Casting = "same_kind", where: ArrayLike = True) -> None:
    """Write the broadcast `src` into `dst`, at the elements for which the mask `where` is true."""
    target = as_target(dst, "copyto", "dst")
    check_cast(_source_dtype(src, target.dtype), target.dtype, casting, "copyto")
    source, mask = as_array(src, "copyto", target.dtype), as_mask(where, "copyto")
    source = without_leading_axes(source, target.ndim)
    for argument, x in (("src", source), ("where", mask)):
        if not broadcasts_to(x.shape, target.shape):
            raise ValueError(f"copyto: {argument} of shape {x.shape} does not broadcast to dst's, {target.shape}")
    target[...] = source if where is True else elementwise.where(mask, source, target)


@numpy_function
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None, out: Out = None) -> Tensor:
    """Return the slices of `a` along `axis` where the vector `condition` is true. `condition` may be shorter."""
    mask = as_array(condition, "compress", bool_)
    if mask.ndim != 1:
        raise ValueError(f"compress: condition must be a vector, not of shape {mask.shape}; use extract, or flatten it")
    x, axis = along_axis(a, axis, "compress", min_ndim=1)
    size = x.shape[axis]
    message = f"compress: condition is true beyond the {{1}} elements of axis {axis} of shape {{2}}"
    (positions,) = sorting.nonzero(mask)
    positions = check_in_range(positions, size - 1, IndexError, message, "compress", details=[size, x.shape])
    return indexing.take(x, positions, axis)


@numpy_function
def extract(condition: ArrayLike, arr: ArrayLike) -> Tensor:
    """Return the elements of the flattened `arr` at which the flattened `condition` is true."""
    return compress(as_array(condition, "extract").reshape(-1), as_array(arr, "extract"))


@numpy_function
def nonzero(a: ArrayLike) -> tuple[Tensor, ...]:
    """Return the indices of the nonzero elements, as one vector for each axis."""
    return sorting.nonzero(as_array(a, "nonzero"))


@numpy_function
def flatnonzero(a: ArrayLike) -> Tensor:
    """Return the indices of the nonzero elements of the flattened `a`."""
    return sorting.nonzero(as_array(a, "flatnonzero").reshape(-1))[0]


@numpy_function
def argwhere(a: ArrayLike) -> Tensor:
    """Return the indices of the nonzero elements, as a matrix with one row for each such element."""
    x = as_array(a, "argwhere")
    return shaping.stack(sorting.nonzero(x), 1) if x.ndim else zeros((flatnonzero(x).size, 0), dtype=int64)


@numpy_function
def count_nonzero(a: ArrayLike, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the number of nonzero elements over `axis`, by default over all axes."""
    return sorting.count_nonzero(as_array(a, "count_nonzero"), axis, keepdims=keepdims)


def _shape_in_order(shape: Ints, order: str, caller: str) -> Shape:
    """Return `shape` with the axis that varies fastest in `order` last."""
    if order not in ("C", "F"):
        raise ValueError(f'{caller}: order must be "C" or "F", not {order!r}')
    sizes = as_ints(shape, caller, "shape")
    if any(size < 0 for size in sizes) or math.prod(sizes) >= 2**63:
        raise ValueError(f"{caller}: shape {sizes} must have no negative size, and fewer than 2**63 elements")
    return sizes if order == "C" else sizes[::-1]


@numpy_function
def ravel_multi_index(
    multi_index: Iterable[ArrayLike],
    dims: Ints,
    mode: IndexMode | Sequence[IndexMode] = "raise",
    order: Literal["C", "F"] = "C",
) -> Tensor:
    """Return the flat indices in an array of shape `dims` for `multi_index`, which has the indices along each axis."""
    caller = "ravel_multi_index"
    shape = _shape_in_order(dims, order, caller)
    index = [as_indices(x, caller, "multi_index") for x in multi_index]
    modes = [mode] * len(shape) if isinstance(mode, str) else list(mode)
    if not len(index) == len(modes) == len(shape):
        raise ValueError(f"{caller}: dims has {len(shape)} axes, but got {len(index)} indices and {len(modes)} modes")
    flat = zeros(broadcast_shapes(caller, *[x.shape for x in index]), dtype=int64)
    step = 1 if order == "C" else -1
    for x, size, axis_mode in zip(index[::step], shape, modes[::step], strict=True):
        flat = flat * size + _apply_mode(x, size, axis_mode, caller, is_subscript=False)
    return flat


@numpy_function
def unravel_index(indices: ArrayLike, shape: Ints, order: Literal["C", "F"] = "C") -> tuple[Tensor, ...]:
    """Return the indices along each axis that correspond to the flat `indices` in an array of `shape`."""
    caller = "unravel_index"
    sizes, flat = _shape_in_order(shape, order, caller), as_indices(indices, caller)
    if flat.ndim and not sizes:
        raise ValueError(f"{caller}: the shape () takes a single index, not indices of shape {flat.shape}")
    count = math.prod(sizes)
    message = f"{caller}: index {{}} is out of range for {{}} elements"
    flat = check_in_range(flat, count - 1, ValueError, message, caller, details=[count])
    index = _unravel(flat.clone(), sizes)[: len(sizes)]
    return tuple(index if order == "C" else reversed(index))
