"""Sorting, searching and set functions. NaN counts as larger than any number, and every sort is stable."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from wengert.arrays.creation import full, ones, zeros_like
from wengert.arrays.indexing import as_index_array, take, take_along_axis
from wengert.arrays.shaping import concat, flip, moveaxis, slice_along
from wengert.core.dtypes import accumulation_dtype, bool_, compute_dtype, float32, float64, int64, is_inexact
from wengert.core.op import highest_level
from wengert.core.shapes import as_axis, as_int
from wengert.core.sizes.numbers import provably_at_most, provably_equal
from wengert.core.values import Tracer, Value
from wengert.interpreters.control.loop import run_loop
from wengert.ops import elementwise as ew, ordering
from wengert.ops.cumulative import cumsum
from wengert.ops.gathering import gather
from wengert.ops.indexing import true_positions
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import scalar_value, where
from wengert.tensors.operands import ArrayLike, is_weak, result_dtype, to_value
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.habit_hooks import explains_arguments

_MAX_LINEAR_SEARCH = 16  # up to this many candidates, `isin` compares with each of them instead of sorting them


class TopK(NamedTuple):
    """The result of `top_k`: the largest elements and their indices."""

    values: Tensor
    indices: Tensor


class UniqueAll(NamedTuple):
    """The result of `unique_all`. See that function for the fields."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`: the distinct elements, and how often each occurs."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`: the distinct elements, and the indices into them that rebuild the input."""

    values: Tensor
    inverse_indices: Tensor


def promote_for_comparison(caller: str, *arrays: ArrayLike, inexact: bool = False) -> list[Tensor]:
    """Promote the arrays to one dtype in which they can be compared. With `inexact`, that dtype is not an integer.

    If any array holds integers, the dtype is widened to 64 bits, because float32 cannot tell large integers apart.
    """
    dtype = result_dtype(caller, arrays, inexact)
    has_integers = any(not is_weak(x) and not is_inexact(result_dtype(caller, [x])) for x in arrays)
    return [wrap(to_value(x, caller, accumulation_dtype(dtype) if has_integers else dtype)) for x in arrays]


def _sort_keys(x: Tensor, caller: str) -> Tensor:
    """Return `x` without history, and with half precision widened to float32. Raise if `x` is complex."""
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: complex numbers have no order; take abs or real first")
    return x.detach().astype(compute_dtype(x.dtype))


def _sort_indices(x: Tensor, axis: int, descending: bool, caller: str) -> Tensor:
    """Return the indices that sort `x` along `axis`, with equal elements in their original order."""
    axis = as_axis(axis, x.ndim, caller)
    keys = moveaxis(_sort_keys(x, caller), axis, -1)
    if descending:
        # Reversing an ascending sort would also reverse the ties, so reverse the input too, and map the indices back.
        reversed_indices = wrap(ordering.argsort(to_value(flip(keys, -1), caller)))
        indices = keys.shape[-1] - 1 - flip(reversed_indices, -1)
    else:
        indices = wrap(ordering.argsort(to_value(keys, caller)))
    return moveaxis(indices, -1, axis)


@explains_arguments
def argsort(x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """Return the int64 indices that sort `x` along `axis`. The arguments are those of `sort`.

    Equal elements keep their order, also in a descending sort.

    >>> wg.argsort(wg.tensor([20, 10, 20]), descending=True)
    Tensor([0, 2, 1], dtype=int64)
    """
    return _sort_indices(as_tensor(x, "argsort"), axis, descending, "argsort").clone()


@explains_arguments
def sort(x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """Return a sorted copy of `x`. Unlike `torch.sort`, this returns no indices; use `argsort` for those.

    Each element of `x` gets the gradient of the position that it is sorted to.

    Args:
        x: The real numbers to sort. NaN counts as larger than any number.
        axis: The axis to sort along.
        descending: If True, the largest element comes first.
        stable: Ignored, because the sort is always stable: equal elements keep their order.

    >>> wg.sort(wg.tensor([3.0, wg.nan, 1.0]))
    Tensor([ 1.,  3., nan], dtype=float32)
    """
    x = as_tensor(x, "sort")
    value = to_value(x, "sort")
    if not descending and isinstance(value, np.ndarray) and (x.dtype.kind in "iu" or x.dtype in (float32, float64)):
        return wrap(_sort_array(value, as_axis(axis, x.ndim, "sort")))
    return take_along_axis(x, _sort_indices(x, axis, descending, "sort"), axis)


def _sort_array(array: np.ndarray, axis: int) -> np.ndarray:
    """Sort a plain array. No gradient needs the indices, so use NumPy's unstable sort, which is over 10x faster."""
    rows = np.moveaxis(array, axis, -1)
    result = np.sort(rows)
    if array.dtype.kind == "f":  # Only zeros and NaNs can tie and still differ, so restore their original order.
        result[result == 0] = rows[rows == 0]
        result[np.isnan(result)] = rows[np.isnan(rows)]
    return np.ascontiguousarray(np.moveaxis(result, -1, axis))


@explains_arguments
def top_k(x: ArrayLike, k: int, /, axis: int = -1) -> TopK:
    """Return the `k` largest elements along `axis` in descending order, and their indices.

    At a tie, the lower index comes first. NaN counts as larger than any number.

    Returns:
        A named tuple `(values, indices)`. Both have the shape of `x`, but with size `k` along `axis`.

    >>> values, indices = wg.top_k(wg.tensor([1, 9, 4, 9]), 3)
    >>> values.tolist(), indices.tolist()
    ([9, 9, 4], [1, 3, 2])
    """
    x = as_tensor(x, "top_k")
    k = as_int(k, "top_k", "k")
    axis = as_axis(axis, x.ndim, "top_k")
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"top_k: k is {k}, but axis {axis} of shape {x.shape} has {x.shape[axis]} elements")
    order = _sort_indices(x, axis, descending=True, caller="top_k")
    indices = slice_along(order, axis, None, k).clone()
    return TopK(take_along_axis(x, indices, axis), indices)


def searchsorted(x1: ArrayLike, x2: ArrayLike, /, side: str = "left", sorter: ArrayLike | None = None) -> Tensor:
    """Return the indices at which the elements of `x2` would be inserted into `x1` to keep it sorted.

    Args:
        x1: A vector in ascending order.
        x2: The numbers to look up. The result is int64 and has this shape.
        side: Whether a number goes to the "left" or to the "right" of the elements that equal it.
        sorter: The indices that sort `x1`, if `x1` is not sorted itself.

    >>> wg.searchsorted([10, 20, 30], [20, 25])
    Tensor([1, 2], dtype=int64)
    >>> wg.searchsorted([10, 20, 30], [20, 25], side="right")
    Tensor([2, 2], dtype=int64)
    """
    caller = "searchsorted"
    table, queries = (_sort_keys(x, caller) for x in promote_for_comparison(caller, x1, x2))
    if table.ndim != 1 or side not in ("left", "right"):
        raise ValueError(f'{caller}: pass a vector and side "left" or "right", not shape {table.shape} and {side!r}')
    if sorter is not None:
        order = as_index_array(sorter, caller, "sorter")
        if order.shape != table.shape:
            raise ValueError(f"searchsorted: sorter must have the vector's shape, {table.shape}, not {order.shape}")
        table = take(table, wrap(order))
    if provably_equal(table.size, 0):
        return zeros_like(queries, int64)
    values = to_value(table, caller), to_value(queries, caller)
    if highest_level(values) is not None:
        return wrap(_binary_search(*values, side))
    # Both operands are plain NumPy arrays, so NumPy can do the search.
    indices = np.searchsorted(table.numpy(), queries.numpy(), "left" if side == "left" else "right")
    return wrap(np.asarray(indices, int64))


def _binary_search(table: Value, queries: Value, side: str) -> Value:
    """Compute `searchsorted` with ops that can be traced.

    The search is branchless: every query takes the same number of steps, and no step reads outside `table`.
    """

    def step(values: list[Value]) -> list[Value]:
        _, remaining, indices, table, queries = values
        half = ew.maximum(ew.floor_divide(remaining, 2), 1)
        probe = gather(table, [indices + (half - 1)])
        if side == "left":
            is_probe_before = (probe < queries) | (ew.isnan(queries) & ~ew.isnan(probe))
        else:
            is_probe_before = (probe <= queries) | ew.isnan(queries)
        return [remaining > half, remaining - half, where(is_probe_before, indices + half, indices)]

    size = scalar_value(table.size, int64)
    carry = [size > 0, size, broadcast_scalar(queries.shape, 0, int64)]
    if isinstance(size, Tracer):  # The size is symbolic, so the number of steps is too.
        return run_loop(step, [*carry, table, queries])[-1]
    while carry[0]:
        carry = step([*carry, table, queries])
    return carry[-1]


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Return whether each element of `x1` occurs anywhere in `x2`, or with `invert=True` whether it does not.

    The result has the shape of `x1`. NaN is never found, since it does not equal itself.

    >>> wg.isin(wg.tensor([1, 2, 3]), [3, 1]).tolist()
    [True, False, True]
    """
    queries, candidates = (x.detach() for x in promote_for_comparison("isin", x1, x2))
    if provably_at_most(candidates.size, _MAX_LINEAR_SEARCH) or candidates.dtype.kind == "c" or not candidates.size:
        is_found = (queries[..., None] == candidates.reshape(-1)).any(-1)
    else:
        table = sort(candidates.reshape(-1))
        # Searching without the last element keeps every index in range.
        is_found = table[searchsorted(table[:-1], queries)] == queries
    return ~is_found if invert else is_found


@explains_arguments
def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Count the nonzero elements of `x` over `axis`, by default over all axes.

    >>> wg.count_nonzero(wg.tensor([[0, 1], [2, 3]]), axis=1)
    Tensor([1, 2], dtype=int64)
    """
    return as_tensor(x, "count_nonzero").astype(bool_).sum(axis, keepdims=keepdims)


@explains_arguments
def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """Return the indices of the nonzero elements of `x`, as a tuple with one int64 vector for each axis.

    This is NumPy's layout, and PyTorch's with `as_tuple=True`. The size of the result depends on the data, so `vmap`
    cannot batch `x`.

    >>> wg.nonzero(wg.tensor([[0, 5], [7, 0]]))
    (Tensor([0, 1], dtype=int64), Tensor([1, 0], dtype=int64))
    """
    x = as_tensor(x, "nonzero")
    if not x.ndim:
        raise ValueError("nonzero: a scalar has no indices; use bool(x)")
    return tuple(map(wrap, true_positions(to_value(x.astype(bool_), "nonzero"), "nonzero")))


def describe_runs(order: Tensor, is_run_start: Tensor, caller: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first index of each run of equal items, the run of each item, and the length of each run.

    `order` sorts the items stably, and `is_run_start` marks the sorted items that differ from the one before.
    """
    run_starts = wrap(true_positions(to_value(is_run_start, caller), caller)[0])
    inverse = zeros_like(order)
    inverse[order] = wrap(cumsum(to_value(is_run_start, caller, int64))) - 1
    return (
        order[run_starts],
        inverse,
        concat([run_starts, full(1, order.size, int64, device=order.device)])[1:] - run_starts,
    )


def _unique(x: ArrayLike, caller: str) -> UniqueAll:
    """Compute the result of `unique_all` by sorting `x` and finding where each run of equal elements starts."""
    x = as_tensor(x, caller)
    flat = x.detach().reshape(-1)
    if x.dtype.kind == "c":  # two stable sorts order by the real part, and break ties by the imaginary part
        order = argsort(flat.imag)
        order = order[argsort(flat.real[order])]
    else:
        order = argsort(flat)
    ascending = flat[order]
    is_run_start = concat([ones(min(x.size, 1), bool_, device=x.device), ascending[1:] != ascending[:-1]])
    first_indices, inverse, counts = describe_runs(order, is_run_start, caller)
    return UniqueAll(take(x, first_indices), first_indices, inverse.reshape(x.shape).clone(), counts)


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """Return the distinct elements of `x`, as `unique_values` does, together with their indices and counts.

    Returns:
        A named tuple of four tensors. `values` has the distinct elements in ascending order. `indices` has the first
        index of each in the flattened `x`. `inverse_indices` has the shape of `x`, and `values[inverse_indices]` equals
        `x`. `counts` says how often each distinct element occurs.

    >>> [field.tolist() for field in wg.unique_all(wg.tensor([7, 5, 7]))]
    [[5, 7], [1, 0], [1, 0, 1], [1, 2]]
    """
    return _unique(x, "unique_all")


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """Return a named tuple `(values, counts)`: the result of `unique_values`, and how often each value occurs.

    >>> wg.unique_counts(wg.tensor([7, 5, 7])).counts
    Tensor([1, 2], dtype=int64)
    """
    unique = _unique(x, "unique_counts")
    return UniqueCounts(unique.values, unique.counts)


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """Return a named tuple `(values, inverse_indices)`: the result of `unique_values`, and indices that rebuild `x`.

    >>> values, inverse_indices = wg.unique_inverse(wg.tensor([7, 5, 7]))
    >>> values[inverse_indices]
    Tensor([7, 5, 7], dtype=int64)
    """
    unique = _unique(x, "unique_inverse")
    return UniqueInverse(unique.values, unique.inverse_indices)


def unique_values(x: ArrayLike, /) -> Tensor:
    """Return the distinct elements of `x` as a vector in ascending order. Each NaN counts as distinct.

    The gradient of each value goes to its first occurrence in `x`. The size of the result depends on the data, so
    `vmap` cannot batch `x`.

    >>> wg.unique_values(wg.tensor([[7, 5], [7, 1]]))
    Tensor([1, 5, 7], dtype=int64)
    """
    return _unique(x, "unique_values").values
