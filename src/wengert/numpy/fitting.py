"""The least-squares fit of a polynomial to points."""

from __future__ import annotations

import numpy as np

from wengert.arrays.elementwise import sqrt
from wengert.arrays.nn_primitives import is_concrete_on_host
from wengert.core.dtypes import float64, float_info
from wengert.numpy import linalg
from wengert.numpy.arguments import as_array, as_inexact
from wengert.numpy.matrices import vander
from wengert.numpy.polynomials import as_degree
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor
from wengert.utils.source_info import warn

__all__ = ["polyfit"]


def _check_samples(x: Tensor, y: Tensor, weights: Tensor | None) -> None:
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or x.shape[0] != y.shape[0]:
        raise TypeError(
            "polyfit: x must be a vector that is not empty, and y a vector or a matrix of the same length, not shapes "
            f"{x.shape} and {y.shape}"
        )
    if weights is not None and weights.shape != x.shape:
        raise TypeError(f"polyfit: w must have one weight for each of {x.shape[0]} points, not shape {weights.shape}")


@numpy_function
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: ArrayLike | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Tensor | tuple[Tensor, ...]:
    """Return the polynomial of degree `deg` that fits the points by least squares, or one for each column of `y`.

    `w` multiplies each residual. With `full`, the result is `(coefficients, squared residuals, rank, singular values,
    rcond)`. Otherwise, with `cov`, it is `(coefficients, covariance)`. The covariance is scaled by the residuals unless
    `cov` is "unscaled". A fit of deficient rank gives NumPy's `RankWarning`, but not under `jit` or `vmap`.
    """
    count = as_degree(deg, "polyfit", "deg") + 1
    points, heights = as_inexact(x, "polyfit"), as_inexact(y, "polyfit")
    weights = None if w is None else as_inexact(w, "polyfit")
    _check_samples(points, heights, weights)
    if rcond is None:
        rcond = points.shape[0] * as_array(float_info(points.dtype).eps, "polyfit")

    design = vander(as_array(points, "polyfit", np.promote_types(points.dtype, float64)), count)
    per_column = (..., *[None] * (heights.ndim - 1))  # This index lets an array broadcast over the columns of `y`.
    if weights is not None:
        design, heights = design * weights[:, None], heights * weights[per_column]
    # Columns of equal norm make the problem better conditioned.
    scales = sqrt((design * design).sum(0))
    design = design / scales
    solution, residuals, rank, singular_values = linalg.lstsq(design, heights, rcond)
    coefficients = solution / scales[per_column]

    if full:
        return coefficients, residuals, rank, singular_values, as_array(rcond, "polyfit")[()]
    if is_concrete_on_host(rank) and rank < count:
        warn("polyfit: the fit may be poorly conditioned; lower deg, or center x", np.exceptions.RankWarning)
    if not cov:
        return coefficients
    covariance = (linalg.inv(design.T @ design) / (scales[:, None] * scales))[per_column]
    if cov == "unscaled":
        return coefficients, covariance
    if points.shape[0] <= count:
        raise ValueError(f'polyfit: scaling the covariance needs more than {count} points; pass cov="unscaled"')
    return coefficients, covariance * (residuals / (points.shape[0] - count))
