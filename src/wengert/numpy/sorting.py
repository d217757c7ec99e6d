"""Sorting and searching in NumPy's order, in which NaN comes last and complex numbers compare lexicographically.

Every sort is stable, whatever `kind` asks for, so indices can differ from those of NumPy's default sort at ties.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from wengert.arrays import shaping, sorting
from wengert.arrays.creation import zeros
from wengert.arrays.elementwise import isnan, where
from wengert.arrays.indexing import take_along_axis
from wengert.arrays.nn_primitives import check_in_range, raise_if
from wengert.arrays.sequences import cumulative_sum
from wengert.core.dtypes import complex64, complex128, int64
from wengert.core.shapes import as_axis
from wengert.numpy.arguments import along_axis, as_array, as_indices, promote_as_arrays
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = ["argpartition", "argsort", "digitize", "lexsort", "partition", "searchsorted", "sort", "sort_complex"]


def _real_keys(x: Tensor) -> list[Tensor]:
    """Return real keys that order the elements as NumPy does, with the most significant key last."""
    if x.dtype.kind != "c":
        return [x]
    # The finite and infinite numbers come first, then those with NaN in the imaginary part, the real part, and both.
    return [x.imag, x.real, 2 * isnan(x.real).astype("int8") + isnan(x.imag)]


def lexicographic_order(keys: Iterable[Tensor], axis: int = -1) -> Tensor:
    """Return the indices that sort along `axis` by the last of `keys`. The earlier keys break ties."""
    first, *others = [part for key in keys for part in _real_keys(key.detach())]
    order = sorting.argsort(first, axis)
    for key in others:
        order = take_along_axis(order, sorting.argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def _sorted(x: Tensor, axis: int) -> Tensor:
    return take_along_axis(x, lexicographic_order([x], axis), axis) if x.dtype.kind == "c" else sorting.sort(x, axis)


def _check_no_fields(order: str | Sequence[str] | None, caller: str) -> None:
    if order is not None:
        raise ValueError(f"{caller}: order names fields, which a tensor does not have; use lexsort for several keys")


def _check_sort_options(kind: str | None, order: str | Sequence[str] | None, stable: bool | None, caller: str) -> None:
    _check_no_fields(order, caller)
    if kind is not None and stable is not None:
        raise ValueError(f"{caller}: pass kind or stable, not both")
    if kind is not None and not str(kind).lower().startswith(("q", "m", "h", "s")):  # NumPy reads only one letter.
        raise ValueError(f'{caller}: kind must be "quicksort", "mergesort", "heapsort" or "stable", not {kind!r}')


@numpy_function
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: str | Sequence[str] | None = None,
    *,
    stable: bool | None = None,
) -> Tensor:
    """Return a copy that is sorted along `axis`. Each element gets the gradient of the position that it moves to."""
    _check_sort_options(kind, order, stable, "sort")
    return _sorted(*along_axis(a, axis, "sort"))


@numpy_function
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: str | Sequence[str] | None = None,
    *,
    stable: bool | None = None,
) -> Tensor:
    """Return the indices that sort along `axis`. Equal elements always keep their order."""
    _check_sort_options(kind, order, stable, "argsort")
    x, axis = along_axis(a, axis, "argsort", min_ndim=1)
    return lexicographic_order([x], axis)


@numpy_function
def lexsort(keys: Iterable[ArrayLike], axis: int = -1) -> Tensor:
    """Return the indices that sort along `axis` by the last of `keys`. The earlier keys break ties."""
    arrays = [as_array(key, "lexsort") for key in keys]
    if not arrays:
        raise TypeError("lexsort: keys is empty; pass a sequence of one or more arrays")
    for key in arrays[1:]:
        if key.shape != arrays[0].shape:
            raise ValueError(f"lexsort: all keys must have one shape, but got {arrays[0].shape} and {key.shape}")
    if not arrays[0].ndim and axis in (0, -1):
        return zeros((), dtype=int64)
    return lexicographic_order(arrays, as_axis(axis, arrays[0].ndim, "lexsort"))


@numpy_function
def sort_complex(a: ArrayLike) -> Tensor:
    """Return `a` as complex numbers, sorted along the last axis by the real part and then by the imaginary part."""
    x = _sorted(*along_axis(a, -1, "sort_complex"))
    if x.dtype.kind == "c":
        return x
    return x.astype(complex64 if x.dtype.kind in "iu" and x.dtype.itemsize <= 2 else complex128)


def _check_partition(x: Tensor, kth: ArrayLike, axis: int, kind: str, caller: str) -> None:
    if kind != "introselect":
        raise ValueError(f'{caller}: kind must be "introselect", not {kind!r}')
    positions = as_array(kth, caller)
    if positions.ndim > 1 or positions.dtype.kind == "b":
        raise ValueError(f"{caller}: kth must be one integer or a vector of them, not {kth!r:.60}")
    positions, size = as_indices(positions, caller, "kth"), x.shape[axis]
    if x.size:
        message = f"{caller}: kth {{}} is out of range for axis {axis} of shape {{}}"
        check_in_range(positions, size - 1, ValueError, message, caller, first=-size, details=[x.shape])


@numpy_function
def partition(
    a: ArrayLike,
    kth: ArrayLike,
    axis: int | None = -1,
    kind: Literal["introselect"] = "introselect",
    order: str | Sequence[str] | None = None,
) -> Tensor:
    """Return a copy in which the elements at `kth` are in sorted position, with no larger element before them.

    NumPy leaves the order of the other elements unspecified. Here they are sorted too.
    """
    _check_no_fields(order, "partition")
    x, axis = along_axis(a, axis, "partition")
    _check_partition(x, kth, axis, kind, "partition")
    return _sorted(x, axis)


@numpy_function
def argpartition(
    a: ArrayLike,
    kth: ArrayLike,
    axis: int | None = -1,
    kind: Literal["introselect"] = "introselect",
    order: str | Sequence[str] | None = None,
) -> Tensor:
    """Return indices that partition along `axis`. Unlike in NumPy, they sort fully, as `argsort` does."""
    _check_no_fields(order, "argpartition")
    x, axis = along_axis(a, axis, "argpartition", min_ndim=1)
    _check_partition(x, kth, axis, kind, "argpartition")
    return lexicographic_order([x], axis)


def _search_by_merging(table: Tensor, queries: Tensor, side: str) -> Tensor:
    """Compute `searchsorted` for any dtype: sort both arrays together, and count table entries before each query."""
    flat = queries.reshape(-1)
    # The sort is stable, so the array that comes first wins the ties.
    start = 0 if side == "left" else table.size
    order = lexicographic_order([shaping.concat([flat, table] if side == "left" else [table, flat])])
    is_entry = (order < start) | (order >= start + flat.size)
    counts = zeros(order.shape, dtype=int64)
    counts[order] = cumulative_sum(is_entry, dtype=int64)
    return counts[start : start + flat.size].reshape(queries.shape).clone()[()]


@numpy_function
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: Literal["left", "right"] = "left", sorter: ArrayLike | None = None
) -> Tensor:
    """Return the indices at which the elements of `v` belong in the sorted vector `a`, or in `a[sorter]`."""
    caller = "searchsorted"
    table, queries = promote_as_arrays(caller, a, v)
    if table.ndim != 1:
        raise ValueError(f"{caller}: a must be a vector, not of shape {table.shape}")
    if side not in ("left", "right"):
        raise ValueError(f'{caller}: side must be "left" or "right", not {side!r}')
    if sorter is not None:
        order = as_indices(sorter, caller, "sorter")
        if order.shape != table.shape:
            raise ValueError(f"{caller}: sorter must have the shape of a, {table.shape}, not {order.shape}")
        message = f"{caller}: sorter has the index {{}}, which is out of range for shape {{}}"
        table = table[check_in_range(order, table.size - 1, ValueError, message, caller, details=[table.shape])]
    return (_search_by_merging if table.dtype.kind == "c" else sorting.searchsorted)(table, queries, side)


@numpy_function
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tensor:
    """Return the index of the bin of each element. The edges `bins` may ascend or descend, and may be traced."""
    values, edges = as_array(x, "digitize"), as_array(bins, "digitize")
    if "c" in (values.dtype.kind, edges.dtype.kind):
        raise TypeError("digitize: x and bins must be real; take abs or real first")
    if edges.ndim != 1:
        raise ValueError(f"digitize: bins must be a vector, not of shape {edges.shape}")
    ascends, descends = (edges[:-1] < edges[1:]).any(), (edges[:-1] > edges[1:]).any()
    raise_if(ascends & descends, "digitize: bins must either ascend or descend; sort them")
    indices = searchsorted(where(descends, edges[::-1], edges), values, "left" if right else "right")
    return where(descends, edges.shape[0] - indices, indices)
