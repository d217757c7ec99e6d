"""Vector and matrix norms. They never underflow or overflow in an intermediate step, and have gradient 0 at zero."""

from __future__ import annotations

import math

from wengert.arrays.elementwise import isfinite, where
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import moveaxis
from wengert.core.dtypes import float64, float_info
from wengert.core.shapes import as_axes
from wengert.linalg.decompositions import svdvals
from wengert.linalg.operands import as_matrices
from wengert.ops.reductions import euclidean_norm
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.scalar_arguments import check_real
from wengert.tensors.tensor import Axes, Tensor, wrap
from wengert.utils.habit_hooks import explains_arguments


def _max_or_min(magnitudes: Tensor, axis: Axes, keepdims: bool, order: float) -> Tensor:
    """Return the minimum over `axis` if `order` is negative, and else the maximum, which is 0 for no elements."""
    if order < 0:
        return magnitudes.min(axis, keepdims=keepdims)
    return magnitudes.max(axis, keepdims=keepdims) if magnitudes.size else magnitudes.sum(axis, keepdims=keepdims)


@computes_half_in_float32
def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return the vector norm `sum(abs(x) ** ord) ** (1 / ord)` over `axis`.

    The powers do not underflow or overflow. The gradient at a vector of zeros is 0, where JAX gives NaN.

    Args:
        x: The tensor to reduce.
        axis: One axis or a tuple of axes, by default all. Several axes are treated as one vector.
        keepdims: If True, the reduced axes stay in the result with size 1.
        ord: The order of the norm. `inf` gives the largest absolute value, `-inf` gives the smallest, and 0 counts the
            nonzero elements.

    >>> wg.linalg.vector_norm(wg.tensor([[3.0, 4.0], [0.0, 1.0]]), axis=1)
    Tensor([5., 1.], dtype=float32)
    """
    x = as_inexact(x, "vector_norm")
    axes = tuple(sorted(as_axes(axis, x.ndim, "vector_norm")))
    ord = float(check_real(ord, "vector_norm", "ord"))
    if ord == 2:
        return wrap(euclidean_norm(to_value(x, "vector_norm"), axes, keepdims))
    magnitudes = abs(x)
    if ord == 0:
        return (magnitudes != 0).astype(magnitudes.dtype).sum(axes, keepdims=keepdims)
    if ord == 1 or (ord > 0 and not x.size):
        return magnitudes.sum(axes, keepdims=keepdims)
    if math.isinf(ord):
        return _max_or_min(magnitudes, axes, keepdims, ord)
    # Dividing by the element that dominates the sum keeps the powers in range.
    extreme = _max_or_min(magnitudes.detach(), axes, True, ord)
    scale = where(isfinite(extreme) & (extreme > 0), extreme, 1)
    powers = (magnitudes / scale) ** ord
    if 0 < ord < 1:
        powers = where(magnitudes == 0, 0, powers)  # the derivative of the power would be infinite at 0
    norms = where(extreme == 0, 0, scale * powers.sum(axes, keepdims=True) ** (1 / ord))
    return norms if keepdims else norms.squeeze(axes).clone()  # The clone makes the result a tensor and not a view.


@computes_half_in_float32
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Return the norm of each matrix in `x`.

    Args:
        x: Matrices of shape `(..., m, n)`.
        keepdims: If True, the result has shape `(..., 1, 1)` instead of `(...)`.
        ord: "fro" gives the Frobenius norm, and "nuc" the sum of the singular values. 2 gives the largest singular
            value, 1 the largest sum of absolute values in a column, and `inf` the largest such sum in a row. -2, -1
            and `-inf` give the smallest instead.

    >>> wg.linalg.matrix_norm([[1.0, -2.0], [3.0, 4.0]], ord=1)
    Tensor(6., dtype=float32)
    """
    a = as_matrices(x, "matrix_norm")
    ord = ord if isinstance(ord, str) else check_real(ord, "matrix_norm", "ord")
    if ord == "fro":
        norms = vector_norm(a, axis=(-2, -1))
    elif ord in ("nuc", 2, -2):
        values = svdvals(a)
        # A singular value has a kink at 0, as `abs` does, so a value that is 0 up to rounding gets no gradient.
        is_nonzero = values > float(float_info(float64).eps) * values[..., :1]
        values = where(is_nonzero, values, values.detach())
        norms = values.sum(-1) if isinstance(ord, str) else _max_or_min(values, -1, False, ord)
    elif not isinstance(ord, str) and abs(ord) in (1, math.inf):
        summed_axis = -2 if abs(ord) == 1 else -1
        norms = _max_or_min(abs(a).sum(summed_axis), -1, False, ord)
    else:
        raise ValueError(f'matrix_norm: ord must be "fro", "nuc", ±1, ±2 or ±inf, not {ord!r}')
    return norms[..., None, None].clone() if keepdims else norms


@explains_arguments
def norm(x: ArrayLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return a vector norm or a matrix norm, as `numpy.linalg.norm` does. The gradient at zero is 0.

    Args:
        x: The tensor to reduce.
        ord: The order of the norm, as in `vector_norm` for one axis and in `matrix_norm` for two axes. By default the
            result is the square root of the sum of squares, over any number of axes.
        axis: One axis or a tuple of axes, by default all.
        keepdims: If True, the reduced axes stay in the result with size 1.

    >>> wg.linalg.norm([3.0, 4.0])
    Tensor(5., dtype=float32)
    """
    x = as_inexact(x, "norm")
    axes = as_axes(axis, x.ndim, "norm")
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm: ord {ord!r} is not defined over {len(axes)} axes of shape {x.shape}; pass axis=")
    norms = matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return moveaxis(norms, (-2, -1), axes) if keepdims else norms
