"""Norms. None under- or overflows on the way, and at zero each has the slope 0."""

import math

from wengert.arrays.elementwise import isfinite, where
from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import moveaxis
from wengert.core.dtypes import float64, float_info
from wengert.core.shapes import as_axes
from wengert.linalg.decompositions import svdvals
from wengert.linalg.operands import matrices
from wengert.ops.reductions import length
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.scalar_arguments import real
from wengert.tensors.tensor import Axes, Tensor, wrap


def _extreme(sizes: Tensor, axis: Axes, keepdims: bool, order: float) -> Tensor:
    if order < 0:
        return sizes.min(axis, keepdims=keepdims)
    return sizes.max(axis, keepdims=keepdims) if sizes.size else sizes.sum(axis, keepdims=keepdims)


@rounded_once
def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`. Order 0 counts what is not zero, and ±inf takes an extreme."""
    x = as_inexact(x, "vector_norm")
    axes = tuple(sorted(as_axes(axis, x.ndim, "vector_norm")))
    ord = float(real(ord, "vector_norm", "ord"))
    if ord == 2:
        return wrap(length(to_value(x, "vector_norm"), axes, keepdims))
    sizes = abs(x)
    if ord in (0, 1) or (ord > 0 and not x.size):
        return (sizes if ord else (sizes != 0).astype(sizes.dtype)).sum(axes, keepdims=keepdims)
    if math.isinf(ord):
        return _extreme(sizes, axes, keepdims, ord)
    extreme = _extreme(sizes.detach(), axes, True, ord)
    scale = where(isfinite(extreme) & (extreme > 0), extreme, 1)
    powers = (sizes / scale) ** ord
    powers = where(sizes == 0, 0, powers) if 0 < ord < 1 else powers  # a cusp, whose slope would be infinite
    norms = where(extreme == 0, 0, scale * powers.sum(axes, keepdims=True) ** (1 / ord))
    return norms if keepdims else norms.squeeze(axes).clone()


@rounded_once
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """The norm of each matrix: "fro", "nuc", or the operator norm of order 1, 2 or inf; a minus takes the least."""
    a = matrices(x, "matrix_norm")
    ord = ord if isinstance(ord, str) else real(ord, "matrix_norm", "ord")
    if ord == "fro":
        norms = vector_norm(a, axis=(-2, -1))
    elif ord in ("nuc", 2, -2):
        values = svdvals(a)
        values = where(values > float(float_info(float64).eps) * values[..., :1], values, values.detach())  # a kink
        norms = values.sum(-1) if isinstance(ord, str) else _extreme(values, -1, False, ord)
    elif not isinstance(ord, str) and abs(ord) in (1, math.inf):
        norms = _extreme(abs(a).sum(-2 if abs(ord) == 1 else -1), -1, False, ord)
    else:
        raise ValueError(f'matrix_norm: ord must be "fro", "nuc", ±1, ±2 or ±inf, not {ord!r}')
    return norms[..., None, None].clone() if keepdims else norms


def norm(x: ArrayLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """NumPy's `norm`: that of a vector for one axis, and of a matrix for two. By default, the length of all of `x`."""
    x = as_inexact(x, "norm")
    axes = as_axes(axis, x.ndim, "norm")
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm: ord {ord!r} does not suit {len(axes)} axes of shape {x.shape}; choose them with axis=")
    norms = matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return moveaxis(norms, (-2, -1), axes) if keepdims else norms
