"""Products of vectors and matrices."""

import math
from collections.abc import Sequence

from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import moveaxis
from wengert.core.shapes import Ints, as_axes, as_axis, as_int, broadcast_shapes
from wengert.ops import contraction
from wengert.tensors.operands import ArrayLike, matrix_product
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, wrap


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 @ x2`: the matrix product over the last two axes. The others broadcast, and a vector counts as one matrix."""
    return wrap(matrix_product(contraction.matmul, "matmul", x1, x2))


def dot(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """NumPy's `dot`: a sum over the last axis of `a` and the second to last, or only, axis of `b`."""
    return wrap(matrix_product(contraction.dot, "dot", a, b))


@rounded_once
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The sum over `axis` of the conjugate of `x1` times `x2`. The other axes broadcast."""
    a, b = promote_args("vecdot", x1, x2)
    first, second = (moveaxis(x, as_axis(axis, x.ndim, "vecdot"), -1) for x in (a, b))
    if first.shape[-1] != second.shape[-1]:
        raise ValueError(f"vecdot: shapes {a.shape} and {b.shape} must be equally long along axis {axis}")
    broadcast_shapes("vecdot", first.shape, second.shape)
    return (first.conj() * second).sum(-1, dtype=a.dtype)


def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: int | Sequence[Ints] = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over a pair of lists of axes."""
    a, b = promote_args("tensordot", x1, x2)
    if not isinstance(axes, Sequence):
        if (count := as_int(axes, "tensordot", "axes")) not in range(min(a.ndim, b.ndim) + 1):
            raise ValueError(f"tensordot: shapes {a.shape} and {b.shape} have no {count} axes to sum over")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a number or a pair, not {axes}")
    left, right = as_axes(axes[0], a.ndim, "tensordot", "axes"), as_axes(axes[1], b.ndim, "tensordot", "axes")
    if [a.shape[n] for n in left] != [b.shape[n] for n in right]:
        raise ValueError(f"tensordot: axes {left} of shape {a.shape} do not match axes {right} of shape {b.shape}")
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    rows, inner, columns = a.shape[: a.ndim - len(left)], math.prod(b.shape[: len(right)]), b.shape[len(right) :]
    return (a.reshape(math.prod(rows), inner) @ b.reshape(inner, math.prod(columns))).reshape(rows + columns).clone()
