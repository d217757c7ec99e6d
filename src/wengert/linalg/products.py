"""Diagonals, and the products that only linear algebra has."""

import numpy as np

from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import moveaxis, stack
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import as_axis, as_int, broadcast_shapes
from wengert.ops.indexing import selection
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, as_tensor


def _diagonal(x: ArrayLike, offset: int, caller: str) -> Tensor:
    a, k = as_tensor(x, caller), as_int(offset, caller, "offset")
    if a.ndim < 2:
        raise ValueError(f"{caller}: shape {a.shape} is not a matrix, or a stack of them")
    a = a[..., max(-k, 0) :, max(k, 0) :]
    positions = np.arange(min(a.shape[-2:]))
    return a._view(selection(a.shape, [..., positions, positions]))


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """A view of the diagonal of each matrix that lies `offset` above the main one."""
    return _diagonal(x, offset, "diagonal")


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of `diagonal`."""
    return _diagonal(x, offset, "trace").sum(-1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix of the products of two vectors' elements."""
    a, b = promote_args("outer", x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer: pass two vectors, not shapes {a.shape} and {b.shape}")
    return a[:, None] * b


@rounded_once
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors of three elements along `axis`."""
    given = promote_args("cross", x1, x2)
    a, b = (moveaxis(x, as_axis(axis, x.ndim, "cross"), -1) for x in given)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"cross: shapes {given[0].shape} and {given[1].shape} must have 3 elements along axis {axis}")
    broadcast_shapes("cross", a.shape, b.shape)
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)
