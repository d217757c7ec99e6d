"""Diagonals, traces, and the outer and cross products."""

from __future__ import annotations

from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import moveaxis, stack
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import as_axis, as_int, broadcast_shapes
from wengert.ops.indexing import selection
from wengert.ops.ordering import iota
from wengert.tensors.operands import ArrayLike
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, as_tensor


def _diagonal(x: ArrayLike, offset: int, caller: str) -> Tensor:
    a = as_tensor(x, caller)
    k = as_int(offset, caller, "offset")
    if a.ndim < 2:
        raise ValueError(f"{caller}: shape {a.shape} is not a matrix, or a batch of matrices")
    a = a[..., max(-k, 0) :, max(k, 0) :]
    positions = iota((min(a.shape[-2:]),))
    return a._view(selection(a.shape, [..., positions, positions]))


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """Return a view of a diagonal of each matrix in `x`. Unlike in NumPy, the view can be written to.

    Args:
        x: Matrices of shape `(..., m, n)`. `numpy.diagonal` uses the first two axes instead.
        offset: 0 is the main diagonal, and positive numbers are above it.

    >>> wg.linalg.diagonal([[1, 2], [3, 4]])
    Tensor([1, 4], dtype=int64)
    """
    return _diagonal(x, offset, "diagonal")


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the sum of a diagonal of each matrix in `x`. `offset` is as in `diagonal`, and `dtype` as in `sum`.

    >>> wg.linalg.trace([[1, 2], [3, 4]])
    Tensor(5, dtype=int64)
    """
    return _diagonal(x, offset, "trace").sum(-1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the outer product of two vectors: the matrix whose element `[i, j]` is `x1[i] * x2[j]`.

    >>> wg.linalg.outer([1, 2], [1, 10]).tolist()
    [[1, 10], [2, 20]]
    """
    a, b = promote_args("outer", x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer: pass two vectors, not shapes {a.shape} and {b.shape}")
    return a[:, None] * b


@computes_half_in_float32
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the vectors along `axis`, which must have size 3. The other axes broadcast.

    >>> wg.linalg.cross([1, 0, 0], [0, 1, 0])
    Tensor([0, 0, 1], dtype=int64)
    """
    operands = promote_args("cross", x1, x2)
    a, b = (moveaxis(x, as_axis(axis, x.ndim, "cross"), -1) for x in operands)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(
            f"cross: shapes {operands[0].shape} and {operands[1].shape} must have 3 elements along axis {axis}"
        )
    broadcast_shapes("cross", a.shape, b.shape)
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)
