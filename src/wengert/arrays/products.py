"""Products of vectors, matrices and tensors. The two operands are promoted to one dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import moveaxis
from wengert.core.shapes import Ints, as_axes, as_axis, as_int, broadcast_shapes
from wengert.ops import contraction
from wengert.tensors.operands import ArrayLike, matrix_product
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, wrap


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the matrix product `x1 @ x2`.

    Shapes `(..., m, k)` and `(..., k, n)` give `(..., m, n)`, and the leading axes broadcast. A vector is treated as a
    row on the left and as a column on the right, and the result then lacks that axis.

    >>> wg.matmul(wg.ones((5, 2, 3)), wg.ones((3, 4))).shape
    (5, 2, 4)
    """
    return wrap(matrix_product(contraction.matmul, "matmul", x1, x2))


def dot(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """Return the dot product as NumPy defines it: a sum over the last axis of `a` and the second to last axis of `b`.

    If `b` is a vector, the sum is over its only axis. Unlike in `matmul`, the leading axes do not broadcast: the result
    has the other axes of `a`, followed by the other axes of `b`.

    >>> wg.dot(wg.tensor([1, 2]), wg.tensor([3, 4]))
    Tensor(11, dtype=int64)
    >>> wg.dot(wg.ones((5, 2, 3)), wg.ones((6, 3, 4))).shape
    (5, 2, 6, 4)
    """
    return wrap(matrix_product(contraction.dot, "dot", a, b))


@computes_half_in_float32
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors along `axis`, which is `sum(conj(x1) * x2, axis)`.

    Both operands must have the same size along `axis`. The other axes broadcast.

    >>> wg.vecdot(wg.tensor([[1, 2], [3, 4]]), wg.tensor([1, 10]))
    Tensor([21, 43], dtype=int64)
    """
    a, b = promote_args("vecdot", x1, x2)
    first, second = (moveaxis(x, as_axis(axis, x.ndim, "vecdot"), -1) for x in (a, b))
    if first.shape[-1] != second.shape[-1]:
        raise ValueError(f"vecdot: shapes {a.shape} and {b.shape} must have the same size along axis {axis}")
    broadcast_shapes("vecdot", first.shape, second.shape)
    return (first.conj() * second).sum(-1, dtype=a.dtype)


def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: int | Sequence[Ints] = 2) -> Tensor:
    """Contract `x1` with `x2`: multiply them, and sum over the given pairs of axes.

    Args:
        x1: The first tensor.
        x2: The second tensor.
        axes: A number `n`, to contract the last `n` axes of `x1` with the first `n` axes of `x2`. Or a pair
            `(axes of x1, axes of x2)`. Axes that are contracted with each other must have the same size.

    Returns:
        A tensor with the remaining axes of `x1`, followed by the remaining axes of `x2`.

    >>> wg.tensordot(wg.ones((2, 3, 4)), wg.ones((3, 5)), axes=([1], [0])).shape
    (2, 4, 5)
    """
    a, b = promote_args("tensordot", x1, x2)
    if not isinstance(axes, Sequence):
        count = as_int(axes, "tensordot", "axes")
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise ValueError(f"tensordot: shapes {a.shape} and {b.shape} do not both have {count} axes to sum over")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a number or a pair, not {axes}")
    a_axes = as_axes(axes[0], a.ndim, "tensordot", "axes")
    b_axes = as_axes(axes[1], b.ndim, "tensordot", "axes")
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ValueError(f"tensordot: axes {a_axes} of shape {a.shape} do not match axes {b_axes} of shape {b.shape}")
    # With the contracted axes last in `a` and first in `b`, the contraction is one matrix product.
    count = len(a_axes)
    a = moveaxis(a, a_axes, range(-count, 0))
    b = moveaxis(b, b_axes, range(count))
    row_shape, column_shape = a.shape[: a.ndim - count], b.shape[count:]
    inner_size = math.prod(b.shape[:count])
    product = a.reshape(math.prod(row_shape), inner_size) @ b.reshape(inner_size, math.prod(column_shape))
    return product.reshape(row_shape + column_shape).clone()
