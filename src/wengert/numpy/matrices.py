"""Functions that build matrices from vectors, and that read or write their diagonals and triangles."""

from __future__ import annotations

import numpy as np

from wengert.arrays import arranging
from wengert.arrays.creation import ones, zeros
from wengert.arrays.sequences import cumulative_prod
from wengert.arrays.shaping import broadcast_to, moveaxis
from wengert.core.dtypes import DTypeLike, as_dtype, int64
from wengert.core.shapes import as_axes, as_int, as_shape
from wengert.linalg import products
from wengert.numpy.arguments import as_array, from_value, require_ndim
from wengert.numpy.shapes import cycled
from wengert.numpy.wrapping import as_target, numpy_function
from wengert.ops.elementwise import floor_divide, remainder
from wengert.ops.ordering import iota
from wengert.tensors.methods import Out
from wengert.tensors.numpy_tensor import common_dtype
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = ["diag", "diagflat", "diagonal", "fill_diagonal", "trace", "tri", "tril", "triu", "vander"]

# NumPy's signatures name the sizes of a matrix `N` and `M`.
# ruff: noqa: N803


def _diagonal_matrix(vector: Tensor, offset: int) -> Tensor:
    size = vector.shape[0] + abs(offset)
    matrix = zeros((size, size), dtype=vector.dtype)
    products.diagonal(matrix, offset=offset)[...] = vector
    return matrix


@numpy_function
def diag(v: ArrayLike, k: int = 0) -> Tensor:
    """Return a matrix with the vector `v` on diagonal `k`, or a view of diagonal `k` if `v` is a matrix."""
    array, offset = as_array(v, "diag"), as_int(k, "diag", "k")
    if array.ndim not in (1, 2):
        raise ValueError(f"diag: v must be a vector or a matrix, not of shape {array.shape}; see diagonal and diagflat")
    return _diagonal_matrix(array, offset) if array.ndim == 1 else products.diagonal(array, offset=offset)


@numpy_function
def diagflat(v: ArrayLike, k: int = 0) -> Tensor:
    """Return a matrix with the elements of `v` on diagonal `k`."""
    return _diagonal_matrix(as_array(v, "diagflat").ravel(), as_int(k, "diagflat", "k"))


def _as_matrices(a: ArrayLike, axis1: int, axis2: int, caller: str) -> Tensor:
    """Return a view of `a` with the two axes moved to the end."""
    array = require_ndim(a, 2, caller)
    return moveaxis(array, as_axes((axis1, axis2), array.ndim, caller, "(axis1, axis2)"), (-2, -1))


@numpy_function
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a view of a diagonal in the plane of two axes, as the last axis. Unlike NumPy's, it can be written to."""
    return products.diagonal(_as_matrices(a, axis1, axis2, "diagonal"), offset=offset)


@numpy_function
def trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: Out = None
) -> Tensor:
    """Return the sum of `diagonal(a, offset, axis1, axis2)`."""
    return products.trace(_as_matrices(a, axis1, axis2, "trace"), offset=offset, dtype=dtype)


@numpy_function
def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = float, *, like: ArrayLike | None = None
) -> Tensor:
    """Return a matrix of `N` rows and `M` columns, with ones on diagonal `k` and below it, and zeros above."""
    shape = [max(as_int(N, "tri", "N"), 0), max(as_int(N if M is None else M, "tri", "M"), 0)]
    return arranging.tril(ones(shape, dtype=None if dtype is None else as_dtype(dtype, "tri")), k)


def _with_rows(m: ArrayLike, caller: str) -> Tensor:
    """Return `m` as an array. A vector stands for the square matrix that has it in every row."""
    array = as_array(m, caller)
    return broadcast_to(array, array.shape * 2) if array.ndim == 1 else array


@numpy_function
def tril(m: ArrayLike, k: int = 0) -> Tensor:
    """Return a copy of each matrix in `m` with zeros above diagonal `k`."""
    return arranging.tril(_with_rows(m, "tril"), k)


@numpy_function
def triu(m: ArrayLike, k: int = 0) -> Tensor:
    """Return a copy of each matrix in `m` with zeros below diagonal `k`."""
    return arranging.triu(_with_rows(m, "triu"), k)


@numpy_function
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Tensor:
    """Return the Vandermonde matrix, whose `N` columns are the powers of the vector `x`, by default descending."""
    vector = as_array(x, "vander")
    if vector.ndim != 1:
        raise ValueError(f"vander: x must be a vector, but has shape {vector.shape}; flatten it with ravel")
    rows, columns = as_shape((vector.shape[0], vector.shape[0] if N is None else N), "vander")
    factors = broadcast_to(vector.astype(common_dtype(vector.dtype, int64))[:, None], (rows, max(columns - 1, 0)))
    powers = cumulative_prod(factors, axis=1, include_initial=True)[:, :columns]
    return (powers if increasing else powers[:, ::-1]).clone()


@numpy_function
def fill_diagonal(a: Tensor | np.ndarray, val: ArrayLike, wrap: bool = False) -> None:
    """Write `val`, repeated if it is too short, to the main diagonal of `a`. Gradients flow through the write.

    With `wrap`, the diagonal of a tall matrix starts again after each square block and one skipped row.
    """
    target = as_target(a, "fill_diagonal", "a")
    if target.ndim < 2 or (target.ndim > 2 and target.shape[1:] != target.shape[:-1]):
        raise ValueError(f"fill_diagonal: a must be a matrix, or have more axes of one size, not shape {target.shape}")
    values = as_array(val, "fill_diagonal", target.dtype)
    if not (values.size and target.size):
        return
    height, width = target.shape[:2]
    steps = iota((height - height // (width + 1) if wrap else min(height, width),))
    rows, columns = from_value(steps + floor_divide(steps, width)), from_value(remainder(steps, width))
    target[(rows, *[columns] * (target.ndim - 1))] = cycled(values, steps.size)
