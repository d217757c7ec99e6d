"""Coordinate grids, arrays of indices, and the objects such as `r_` and `mgrid` that build arrays from slices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, SupportsIndex, TypeVar, overload

import numpy as np
from numpy import index_exp, ndindex, s_

from wengert.arrays.shaping import broadcast_to, concat, moveaxis, stack
from wengert.arrays.sorting import nonzero
from wengert.core.dtypes import DTypeLike, as_dtype, bool_, int64
from wengert.core.shapes import Ints, Shape, as_int, as_shape
from wengert.core.sizes.ranges import count_steps
from wengert.numpy.arguments import as_array, from_value, promote, with_leading_axes
from wengert.numpy.creation import ones, parse_array, zeros
from wengert.numpy.ranges import arange, linspace, range_bounds, static_number
from wengert.numpy.wrapping import as_numpy_result, numpy_function
from wengert.ops import slicing
from wengert.ops.broadcasting import broadcast
from wengert.ops.ordering import iota
from wengert.ops.pointwise import cast
from wengert.tensors.numpy_tensor import common_dtype, natural_dtype, operand_type
from wengert.tensors.operands import ArrayLike, is_weak
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice

__all__ = [
    "c_", "diag_indices", "diag_indices_from", "fromfunction", "index_exp", "indices", "ix_", "mask_indices",
    "meshgrid", "mgrid", "ndenumerate", "ndindex", "ogrid", "r_", "s_", "tril_indices", "tril_indices_from",
    "triu_indices", "triu_indices_from",
]  # fmt: skip

T = TypeVar("T")


def open_grid(vectors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return views of `vectors` that broadcast to a grid. Sizes 2 and 3 give the shapes `(2, 1)` and `(1, 3)`."""
    axes = range(len(vectors))
    return tuple(x.reshape([x.size if axis == own else 1 for axis in axes]) for own, x in enumerate(vectors))


def _dense_grid(vectors: Sequence[Tensor]) -> Tensor:
    """Return the coordinates of all points of the grid, stacked along a new first axis."""
    shape = [x.size for x in vectors]
    return stack([broadcast_to(x, shape) for x in open_grid(vectors)])


@numpy_function
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: Literal["xy", "ij"] = "xy"
) -> tuple[Tensor, ...]:
    """Return the coordinates of every point of a grid, as one array for each vector. "xy" swaps the first two axes.

    With `sparse`, the results only broadcast to the grid. With `copy=False`, they are views.
    """
    as_choice(indexing, ("xy", "ij"), "meshgrid", "indexing")
    vectors = [parse_array(x, "meshgrid") for x in xi]
    order = list(range(len(xi)))
    if indexing == "xy":
        order[:2] = reversed(order[:2])
    sparse_grid = open_grid([vectors[axis] for axis in order])
    shape = [x.size for x in sparse_grid]
    grid = [sparse_grid[axis] if sparse else broadcast_to(sparse_grid[axis], shape) for axis in order]
    return tuple(x.copy() if copy else x for x in grid)


def _bounds(item: object, caller: str) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
    """Return the start, stop and step of a slice, with their defaults."""
    if not isinstance(item, slice) or item.stop is None:
        raise TypeError(f"{caller}: expected a slice with a stop, as in {caller}[0:5], not {item!r:.60}")
    return 0 if item.start is None else item.start, item.stop, 1 if item.step is None else item.step


def _point_count(step: ArrayLike, caller: str) -> int | None:
    """Return the number of points that an imaginary step, such as `5j`, asks for. A real step gives None."""
    return int(abs(complex(static_number(step, caller, "step")))) if natural_dtype(step, caller).kind == "c" else None


def _step_count(bounds: Sequence[ArrayLike], caller: str) -> int:
    """Return the number of points of a slice whose start, stop and step are `bounds`."""
    start, stop, step = range_bounds(bounds, caller)
    if step == 0:
        raise ZeroDivisionError(f"{caller}: a step must not be zero")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return count_steps(start, stop, step)
    return math.ceil((np.real(stop) - np.real(start)) / np.real(step))


class SliceGrid:
    """Builds a grid from slices. A step such as `5j` asks for that many points, and includes the stop.

    `mgrid` stacks the coordinates of all points, and `ogrid` gives a tuple of arrays that broadcast to them.
    """

    def __init__(self, name: str, is_open: bool) -> None:
        self._name, self._is_open = name, is_open

    def __repr__(self) -> str:
        return f"wengert.numpy.{self._name}"

    @overload
    def __getitem__(self, key: slice) -> Tensor: ...
    @overload
    def __getitem__(self, key: Sequence[slice]) -> Tensor | tuple[Tensor, ...]: ...
    @numpy_function
    def __getitem__(self, key: slice | Sequence[slice]) -> Tensor | tuple[Tensor, ...]:
        if not isinstance(key, tuple | list):
            start, stop, step = _bounds(key, self._name)
            return arange(start, stop, step) if _point_count(step, self._name) is None else self._vectors([key])[0]
        vectors = self._vectors(key)
        return open_grid(vectors) if self._is_open else _dense_grid(vectors)

    def _vectors(self, slices: Sequence[object]) -> list[Tensor]:
        """Return the coordinates along each axis, in the common dtype of all the numbers in `slices`."""
        name = self._name
        bounds = [_bounds(item, name) for item in slices]
        counts = [_point_count(step, name) for _, _, step in bounds]
        # An imaginary step counts as a float.
        numbers = [
            (start, stop, step if count is None else 1.0)
            for (start, stop, step), count in zip(bounds, counts, strict=True)
        ]
        dtype = common_dtype(int, *[operand_type(x, name) for triple in numbers for x in triple])
        vectors = []
        for triple, count in zip(numbers, counts, strict=True):
            start, stop, step = (as_array(x, name, dtype) for x in triple)
            if count is None:
                count = _step_count(triple, name)
            else:
                step = (stop - start) / max(count - 1, 1)
            vectors.append(arange(count, dtype=dtype) * step + start)
        return vectors


mgrid = SliceGrid("mgrid", is_open=False)
ogrid = SliceGrid("ogrid", is_open=True)


class Concatenator:
    """Joins numbers, arrays and slices. `r_` joins along the first axis, and `c_` joins vectors as columns.

    A slice stands for `arange`, or for `linspace` if it has a step such as `5j`. A first item such as "0,2,1" sets
    three options: the axis along which to join, the number of axes to which each item is padded with axes of size 1,
    and the position of the item's own axes among those.
    """

    def __init__(self, name: str, axis: int, ndim: int, position: int) -> None:
        self._name, self._defaults = name, (axis, ndim, position)

    def __repr__(self) -> str:
        return f"wengert.numpy.{self._name}"

    @numpy_function
    def __getitem__(self, key: ArrayLike | slice | str | tuple[ArrayLike | slice | str, ...]) -> Tensor:
        name = self._name
        items: list[object] = list(key) if isinstance(key, tuple) else [key]
        axis, ndim, position = self._parse(items.pop(0)) if items and isinstance(items[0], str) else self._defaults
        if not items:
            raise ValueError(f"{name}: there is nothing to join; write {name}[a, b]")
        parts = []
        for x in promote(name, *map(self._expand, items)):
            added = max(ndim - x.ndim, 0)
            first = position + added + 1 if position < 0 else position
            padded = with_leading_axes(x, ndim)
            if added and x.ndim and first < added:
                padded = moveaxis(padded, range(added, ndim), range(first, first + x.ndim))
            parts.append(padded)
        return concat(parts, axis)

    def _parse(self, directive: object) -> tuple[int, ...]:
        """Return `(axis, ndim, position)`. A string such as "0,2" sets the first few, and the rest are defaults."""
        if directive in ("r", "c"):
            raise TypeError(
                f"{self._name}: {directive!r} asks for a matrix, which is out of scope; "
                "write '0,2' for a row, or '0,2,0' for a column"
            )
        try:
            options = tuple(map(int, str(directive).split(",")[:3]))
        except ValueError:
            raise ValueError(
                f"{self._name}: a string must hold up to three integers, as in '0,2,1', not {directive!r:.60}"
            ) from None
        return options + self._defaults[len(options) :]

    def _expand(self, item: object) -> object:
        """Return the array that `item` stands for. A Python number is unchanged, so that its dtype stays weak."""
        if isinstance(item, str):
            raise ValueError(f"{self._name}: the string {item!r} must be the first item")
        if not isinstance(item, slice):
            return item if is_weak(item) else parse_array(item, self._name)
        start, stop, step = _bounds(item, self._name)
        count = _point_count(step, self._name)
        return arange(start, stop, step) if count is None else linspace(start, stop, count)


r_ = Concatenator("r_", axis=0, ndim=1, position=-1)
c_ = Concatenator("c_", axis=-1, ndim=2, position=0)


@numpy_function
def ix_(*args: ArrayLike) -> tuple[Tensor, ...]:
    """Return indices that select the cross product of the given vectors. A vector of bools selects where it is true."""
    vectors = []
    for given in args:
        x = parse_array(given, "ix_")
        if x.ndim != 1:
            raise ValueError(f"ix_: each argument must be a vector, but one has shape {x.shape}; flatten it")
        if not x.size and not isinstance(given, Tensor | np.ndarray):
            x = x.astype(int64)
        vectors.append(nonzero(x)[0] if x.dtype == bool_ else x)
    return open_grid(vectors)


@overload
def indices(dimensions: Ints, dtype: DTypeLike = int, sparse: Literal[False] = False) -> Tensor: ...
@overload
def indices(dimensions: Ints, dtype: DTypeLike = int, *, sparse: Literal[True]) -> tuple[Tensor, ...]: ...
@numpy_function
def indices(dimensions: Ints, dtype: DTypeLike = int, sparse: bool = False) -> Tensor | tuple[Tensor, ...]:
    """Return each element's index along each axis: stacked, or with `sparse` as a tuple of arrays that broadcast."""
    shape, dtype = as_shape(dimensions, "indices"), as_dtype(dtype, "indices")
    axes = range(len(shape))
    grid = [cast(iota(tuple(shape[own] if axis == own else 1 for axis in axes)), dtype) for own in axes]
    if sparse:
        return tuple(map(from_value, grid))
    return from_value(slicing.stack([broadcast(x, shape) for x in grid], 0)) if grid else zeros(0, dtype)


def fromfunction(
    function: Callable[..., T],
    shape: Ints,
    *,
    dtype: DTypeLike = float,
    like: ArrayLike | None = None,
    **kwargs: object,
) -> T:
    """Call `function` once, with an array of indices for each axis of `shape`, and return its result."""
    return function(*indices(shape, dtype), **kwargs)


def ndenumerate(arr: ArrayLike) -> Iterator[tuple[Shape, Tensor]]:
    """Return an iterator over the pairs of an index and its element, in row-major order."""
    x = parse_array(arr, "ndenumerate")
    return ((index, x[index]) for index in np.ndindex(x.shape))


def _as_arrays(arrays: Sequence[np.ndarray]) -> tuple[Tensor, ...]:
    return tuple(as_array(x, "indices") for x in arrays)


@numpy_function
def diag_indices(n: SupportsIndex, ndim: int = 2) -> tuple[Tensor, ...]:
    """Return the indices of the main diagonal of an array with `ndim` axes of size `n`."""
    return (arange(as_int(n, "diag_indices", "n")),) * as_int(ndim, "diag_indices", "ndim")


@numpy_function
def diag_indices_from(arr: ArrayLike) -> tuple[Tensor, ...]:
    """Return the indices of the main diagonal of `arr`."""
    shape = as_array(arr, "diag_indices_from").shape
    if len(shape) < 2 or shape[1:] != shape[:-1]:
        raise ValueError(f"diag_indices_from: arr must have two or more axes of one size, but has shape {shape}")
    return diag_indices(shape[0], len(shape))


def _triangle_arguments(
    n: SupportsIndex, k: SupportsIndex, m: SupportsIndex | None, caller: str
) -> tuple[int, int, int]:
    return as_int(n, caller, "n"), as_int(k, caller, "k"), as_int(n if m is None else m, caller, "m")


def _matrix_shape(arr: ArrayLike, caller: str) -> Shape:
    shape = as_array(arr, caller).shape
    if len(shape) != 2:
        raise ValueError(f"{caller}: arr must be a matrix, but has shape {shape}; pass one matrix of the batch")
    return shape


@numpy_function
def tril_indices(n: SupportsIndex, k: SupportsIndex = 0, m: SupportsIndex | None = None) -> tuple[Tensor, ...]:
    """Return the rows and columns of the elements on and below the diagonal `k` of an `n` by `m` matrix."""
    return _as_arrays(np.tril_indices(*_triangle_arguments(n, k, m, "tril_indices")))


@numpy_function
def triu_indices(n: SupportsIndex, k: SupportsIndex = 0, m: SupportsIndex | None = None) -> tuple[Tensor, ...]:
    """Return the rows and columns of the elements on and above the diagonal `k` of an `n` by `m` matrix."""
    return _as_arrays(np.triu_indices(*_triangle_arguments(n, k, m, "triu_indices")))


@numpy_function
def tril_indices_from(arr: ArrayLike, k: SupportsIndex = 0) -> tuple[Tensor, ...]:
    """Return the rows and columns of the elements on and below the diagonal `k` of the matrix `arr`."""
    rows, columns = _matrix_shape(arr, "tril_indices_from")
    return tril_indices(rows, k, columns)


@numpy_function
def triu_indices_from(arr: ArrayLike, k: SupportsIndex = 0) -> tuple[Tensor, ...]:
    """Return the rows and columns of the elements on and above the diagonal `k` of the matrix `arr`."""
    rows, columns = _matrix_shape(arr, "triu_indices_from")
    return triu_indices(rows, k, columns)


def mask_indices(n: SupportsIndex, mask_func: Callable[[Tensor, int], ArrayLike], k: int = 0) -> tuple[Tensor, ...]:
    """Return the rows and columns at which `mask_func(ones((n, n), int), k)` is not zero."""
    return as_numpy_result(nonzero(as_array(mask_func(ones((n, n), int64), k), "mask_indices")))
