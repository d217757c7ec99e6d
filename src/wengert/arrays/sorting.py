"""Sorting, searching, and sets. NaN sorts last, and equal elements keep their order."""

from typing import NamedTuple

import numpy as np

from wengert.arrays.elementwise import isnan, where
from wengert.arrays.indexing import integers, take, take_along_axis
from wengert.arrays.shaping import concat, flip, moveaxis
from wengert.core.dtypes import accumulation_dtype, bool_, compute_dtype, int64, is_inexact
from wengert.core.op import highest_level
from wengert.core.shapes import as_axis, as_int
from wengert.ops import ordering
from wengert.ops.cumulative import cumsum
from wengert.ops.gathering import gather
from wengert.ops.indexing import true_positions
from wengert.tensors.operands import ArrayLike, is_weak, result_dtype, to_value
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def comparable(caller: str, *arrays: ArrayLike, inexact: bool = False) -> list[Tensor]:
    """In one dtype, which is a wide one where an array of integers becomes floats."""
    dtype = result_dtype(caller, (*arrays, 0.0) if inexact else arrays)
    has_integers = any(not is_weak(x) and not is_inexact(result_dtype(caller, [x])) for x in arrays)
    return [wrap(to_value(x, caller, accumulation_dtype(dtype) if has_integers else dtype)) for x in arrays]


def _keys(x: Tensor, caller: str) -> Tensor:
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: complex numbers have no order; take abs or real first")
    return x.detach().astype(compute_dtype(x.dtype))


def _order(x: Tensor, axis: int, descending: bool, caller: str) -> Tensor:
    at = as_axis(axis, x.ndim, caller)
    keys = moveaxis(_keys(x, caller), at, -1)
    order = wrap(ordering.argsort(to_value(flip(keys, -1) if descending else keys, caller)))
    return moveaxis(keys.shape[-1] - 1 - flip(order, -1) if descending else order, -1, at)


def argsort(x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort `x` along `axis`. The sort is stable, whatever `stable` says."""
    return _order(as_tensor(x, "argsort"), axis, descending, "argsort").clone()


def sort(x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """`x`, sorted along `axis`. Each element takes its derivative with it."""
    x = as_tensor(x, "sort")
    return take_along_axis(x, _order(x, axis, descending, "sort"), axis)


def top_k(x: ArrayLike, k: int, /, axis: int = -1) -> TopK:
    """The `k` greatest elements along `axis`, from the greatest down, and their positions."""
    x, count = as_tensor(x, "top_k"), as_int(k, "top_k", "k")
    at = as_axis(axis, x.ndim, "top_k")
    if not 0 <= count <= x.shape[at]:
        raise ValueError(f"top_k: k is {count}, but axis {at} of shape {x.shape} has {x.shape[at]} elements")
    indices = _order(x, at, True, "top_k")[(*[slice(None)] * at, slice(count))].clone()
    return TopK(take_along_axis(x, indices, at), indices)


def searchsorted(x1: ArrayLike, x2: ArrayLike, /, side: str = "left", sorter: ArrayLike | None = None) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: to the "left" or the "right" of its equals."""
    line, items = (_keys(x, "searchsorted") for x in comparable("searchsorted", x1, x2))
    if line.ndim != 1 or side not in ("left", "right"):
        raise ValueError(f'searchsorted: pass a vector and side "left" or "right", not shape {line.shape} and {side!r}')
    if sorter is not None:
        if (order := integers(sorter, "searchsorted", "sorter")).shape != line.shape:
            raise ValueError(f"searchsorted: sorter must have the vector's shape, {line.shape}, not {order.shape}")
        line = take(line, wrap(order))
    values = [to_value(x, "searchsorted") for x in (line, items)]
    if highest_level(values) is None:
        return wrap(
            np.asarray(np.searchsorted(line.numpy(), items.numpy(), "left" if side == "left" else "right"), int64)
        )
    # Bisection without a branch: the same steps for every item, and none that leaves the vector.
    found, remaining = wrap(np.zeros(items.shape, int64)), line.size
    while remaining:
        half = max(remaining // 2, 1)
        probe = wrap(gather(values[0], [to_value(found + (half - 1), "searchsorted")]))
        is_before = (
            (probe < items) | (isnan(items) & ~isnan(probe)) if side == "left" else (probe <= items) | isnan(items)
        )
        found, remaining = where(is_before, found + half, found), remaining - half
    return found


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is among those of `x2`."""
    items, pool = (x.detach() for x in comparable("isin", x1, x2))
    if pool.size <= 16 or pool.dtype.kind == "c":
        found = (items[..., None] == pool.reshape(-1)).any(-1)
    else:
        line = sort(pool.reshape(-1))
        found = line[searchsorted(line[:-1], items)] == items
    return ~found if invert else found


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The number of elements over `axis` that are not zero."""
    return as_tensor(x, "count_nonzero").astype(bool_).sum(axis, keepdims=keepdims)


def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """For each axis, the positions along it of the elements that are not zero."""
    x = as_tensor(x, "nonzero")
    if not x.ndim:
        raise ValueError("nonzero: a tensor without axes has no positions; use bool(x)")
    return tuple(map(wrap, true_positions(to_value(x.astype(bool_), "nonzero"), "nonzero")))


def _unique(x: ArrayLike, caller: str) -> UniqueAll:
    x = as_tensor(x, caller)
    flat = x.detach().reshape(-1)
    order = argsort(flat.imag) if x.dtype.kind == "c" else None
    order = argsort(flat) if order is None else order[argsort(flat.real[order])]
    line = flat[order]
    is_new = concat([np.ones(min(x.size, 1), bool), line[1:] != line[:-1]])
    starts = wrap(true_positions(to_value(is_new, caller), caller)[0])
    inverse, indices = wrap(np.zeros(x.size, int64)), order[starts]
    inverse[order] = wrap(cumsum(to_value(is_new, caller, int64))) - 1
    return UniqueAll(
        take(x, indices), indices, inverse.reshape(x.shape).clone(), concat([starts, [x.size]])[1:] - starts
    )


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """The distinct elements in order, where each first stands, which one each element is, and how many there are."""
    return _unique(x, "unique_all")


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """The distinct elements in order, and how often each occurs."""
    found = _unique(x, "unique_counts")
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The distinct elements in order, and the positions in those that give `x` back."""
    found = _unique(x, "unique_inverse")
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: ArrayLike, /) -> Tensor:
    """The distinct elements in order. Each NaN counts as distinct."""
    return _unique(x, "unique_values").values
