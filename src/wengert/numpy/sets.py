"""The distinct elements of an array, and the operations on arrays as sets.

Except for `isin`, the size of the result depends on the values, so `jit` guards on that size or makes it symbolic,
and `vmap` cannot batch the arguments. The gradient of a distinct element goes to its first occurrence.
"""

from __future__ import annotations

import math
from typing import Literal, overload

from wengert.arrays import shaping, sorting
from wengert.arrays.creation import arange, ones, zeros
from wengert.arrays.elementwise import isnan
from wengert.arrays.indexing import take, take_along_axis
from wengert.arrays.sequences import cumulative_sum
from wengert.arrays.sorting import UniqueAll, UniqueCounts, UniqueInverse, describe_runs
from wengert.core.dtypes import bool_, int64, is_inexact
from wengert.numpy.arguments import along_axis, as_array, promote, promote_as_arrays
from wengert.numpy.sorting import lexicographic_order, searchsorted, sort
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip

_MAX_SEPARATE_SORTS = 8  # Rows with up to this many columns are sorted by one column at a time.


def _differs_from_previous(x: Tensor, equal_nan: bool) -> Tensor:
    """Return whether each element after the first along the last axis differs from the one before it."""
    differs = x[..., 1:] != x[..., :-1]
    if equal_nan and is_inexact(x.dtype):
        is_nan = isnan(x)
        return differs & ~(is_nan[..., 1:] & is_nan[..., :-1])
    return differs


def _run_starts(differs: Tensor, count: int) -> Tensor:
    """Return whether each of `count` sorted items starts a run of equal items. The first always does."""
    return shaping.concat([ones(min(count, 1), dtype=bool_), differs])


def _row_order(rows: Tensor) -> Tensor:
    """Return the indices that sort the rows of a matrix lexicographically."""
    columns = rows.detach().T
    # Each round halves the number of columns and keeps the order of the rows: two neighboring columns become one that
    # holds the rank of each pair. For example, the pairs (5, 1), (2, 7), (5, 0) become 2, 0, 1.
    while len(columns) > _MAX_SEPARATE_SORTS:
        if len(columns) % 2:
            columns = shaping.concat([columns, columns[-1:]])
        keys = [columns[1::2], columns[::2]]
        order = lexicographic_order(keys)
        minor, major = (_differs_from_previous(take_along_axis(key, order), equal_nan=True) for key in keys)
        columns = zeros(order.shape, dtype=int64)
        columns[arange(order.shape[0])[:, None], order[:, 1:]] = cumulative_sum(minor | major, axis=1, dtype=int64)
    return lexicographic_order(columns[::-1]) if len(columns) else arange(rows.shape[0])


def _distinct(x: Tensor, equal_nan: bool = True) -> Tensor:
    """Return the distinct elements of `x` in ascending order."""
    ascending = sort(x, None)
    return ascending[_run_starts(_differs_from_previous(ascending, equal_nan), x.size)]


def _distinct_with_counts(x: Tensor, equal_nan: bool) -> tuple[Tensor, Tensor]:
    ascending = sort(x, None)
    (starts,) = sorting.nonzero(_run_starts(_differs_from_previous(ascending, equal_nan), x.size))
    return ascending[starts], shaping.concat([starts, [x.size]])[1:] - starts


def _distinct_slices(x: Tensor, axis: int, equal_nan: bool = True) -> UniqueAll:
    """Return the distinct slices of `x` along `axis`, with their indices and counts."""
    count = x.shape[axis]
    if x.ndim == 1:
        order = lexicographic_order([x])
        differs = _differs_from_previous(x.detach()[order], equal_nan)
    else:
        slices = shaping.moveaxis(x.detach(), axis, 0)
        rows = slices.reshape(count, math.prod(slices.shape[1:]))
        order = _row_order(rows)
        differs = _differs_from_previous(rows[order].T, equal_nan=False).any(0)
    first_indices, inverse, counts = describe_runs(order, _run_starts(differs, count), "unique")
    return UniqueAll(take(x, first_indices, axis), first_indices, inverse, counts)


@overload
def unique(ar: ArrayLike, *, axis: int | None = None, equal_nan: bool = True, sorted: bool = True) -> Tensor: ...
@overload
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Tensor | tuple[Tensor, ...]: ...
@numpy_function
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Tensor | tuple[Tensor, ...]:
    """Return the distinct elements, or the distinct slices along `axis`, in ascending order.

    Args:
        ar: The array, which is flattened unless `axis` is given.
        return_index: Also return the index of the first occurrence of each.
        return_inverse: Also return the indices into the result that rebuild `ar`.
        return_counts: Also return how often each occurs.
        axis: The axis whose slices are compared.
        equal_nan: Whether all NaNs count as one element. As in NumPy, slices with a NaN are always distinct.
        sorted: Has no effect: the result is always sorted.
    """
    array = as_array(ar, "unique")
    x, slice_axis = along_axis(array, axis, "unique")
    if x.ndim == 1 and not (return_index or return_inverse):  # Sorting without indices is many times faster.
        return _distinct_with_counts(x, equal_nan) if return_counts else _distinct(x, equal_nan)
    values, first_indices, inverse, counts = _distinct_slices(x, slice_axis, equal_nan)
    if axis is None:
        inverse = inverse.reshape(array.shape)
    options = ((first_indices, return_index), (inverse, return_inverse), (counts, return_counts))
    extras = [extra for extra, is_wanted in options if is_wanted]
    return (values, *extras) if extras else values


@numpy_function
def unique_all(x: ArrayLike) -> UniqueAll:
    """Return the named tuple `(values, indices, inverse_indices, counts)`. Each NaN counts as distinct."""
    return UniqueAll(*unique(as_array(x, "unique_all"), True, True, True, equal_nan=False))


@numpy_function
def unique_counts(x: ArrayLike) -> UniqueCounts:
    """Return the named tuple `(values, counts)`. Each NaN counts as distinct."""
    return UniqueCounts(*unique(as_array(x, "unique_counts"), return_counts=True, equal_nan=False))


@numpy_function
def unique_inverse(x: ArrayLike) -> UniqueInverse:
    """Return the named tuple `(values, inverse_indices)`. Each NaN counts as distinct."""
    return UniqueInverse(*unique(as_array(x, "unique_inverse"), return_inverse=True, equal_nan=False))


@numpy_function
def unique_values(x: ArrayLike) -> Tensor:
    """Return the distinct elements in ascending order (NumPy promises no order). Each NaN counts as distinct."""
    return _distinct(as_array(x, "unique_values"), equal_nan=False)


@numpy_function
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Literal["sort", "table"] | None = None,
) -> Tensor:
    """Return whether each element occurs in `test_elements`. `assume_unique` and `kind` are hints without effect."""
    arrays = as_array(element, "isin"), as_array(test_elements, "isin")
    if kind not in (None, "sort", "table"):
        raise ValueError(f'isin: kind must be None, "sort" or "table", not {kind!r}')
    if kind == "table" and any(is_inexact(x.dtype) for x in arrays):
        raise ValueError('isin: kind="table" needs integers or bools; leave kind out')
    queries, candidates = promote("isin", *arrays)
    if candidates.dtype.kind != "c" or not candidates.size:
        return sorting.isin(queries, candidates, invert=bool(invert))
    # `wg` cannot sort complex numbers, so it would compare all pairs.
    table = sort(candidates.detach(), None)
    is_found = table[searchsorted(table[:-1], queries)] == queries
    return ~is_found if invert else is_found


def _as_set(x: ArrayLike, assume_unique: bool, caller: str) -> Tensor:
    array = as_array(x, caller)
    return array.reshape(-1) if assume_unique else _distinct(array)


def _joined(first: ArrayLike, second: ArrayLike, caller: str) -> Tensor:
    return shaping.concat(promote_as_arrays(caller, first, second), axis=None)


@numpy_function
def intersect1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Return the sorted elements that both arrays have, and with `return_indices` their first flat index in each."""
    caller = "intersect1d"
    if not return_indices:
        both = sort(_joined(_as_set(ar1, assume_unique, caller), _as_set(ar2, assume_unique, caller), caller))
        return both[:-1][both[:-1] == both[1:]]
    first, second = (_distinct_slices(as_array(x, caller).reshape(-1), 0) for x in (ar1, ar2))
    both = _joined(first.values, second.values, caller)
    order = lexicographic_order([both])
    ascending = both[order]
    (matches,) = sorting.nonzero(ascending[:-1] == ascending[1:])
    origins = shaping.concat([first.indices, second.indices])[order]
    return ascending[matches], origins[matches], origins[matches + 1]


@numpy_function
def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Tensor:
    """Return the sorted elements that either array has."""
    return _distinct(_joined(ar1, ar2, "union1d"))


@numpy_function
def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tensor:
    """Return the distinct elements of `ar1` that `ar2` lacks. They are sorted unless `assume_unique` is true."""
    values = _as_set(ar1, assume_unique, "setdiff1d")
    return values[isin(values, as_array(ar2, "setdiff1d"), invert=True)]


@numpy_function
def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Tensor:
    """Return the sorted elements that exactly one of the arrays has."""
    caller = "setxor1d"
    both = sort(_joined(_as_set(ar1, assume_unique, caller), _as_set(ar2, assume_unique, caller), caller))
    starts = _run_starts(_differs_from_previous(both, equal_nan=False), both.size)
    ends = shaping.concat([starts[1:], starts[:1]])
    return both[starts & ends]
