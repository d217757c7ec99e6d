"""Weighted averages, covariances and correlation coefficients."""

from __future__ import annotations

import math
from typing import Literal, overload

from wengert.arrays import elementwise as ew
from wengert.arrays.creation import full, zeros
from wengert.arrays.nn_primitives import raise_if
from wengert.arrays.shaping import broadcast_to, concat, permute_dims
from wengert.core.dtypes import DTypeLike, as_dtype, float64, is_inexact, real_of
from wengert.core.shapes import as_axes
from wengert.numpy.arguments import as_array, from_value
from wengert.numpy.wrapping import numpy_function
from wengert.ops.ordering import iota
from wengert.tensors.numpy_tensor import common_dtype
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor

__all__ = ["average", "corrcoef", "cov"]


def broadcast_weights(weights: ArrayLike, x: Tensor, axis: Axes, caller: str) -> Tensor:
    """Return `weights` with the shape of `x`. They must have that shape, or else the sizes of `x` along `axis`."""
    w = as_array(weights, caller)
    if w.shape == x.shape:
        return w
    if axis is None:
        raise TypeError(f"{caller}: weights has shape {w.shape} and a has {x.shape}; say with axis= where they align")
    axes = as_axes(axis, x.ndim, caller)
    if w.shape != (expected := tuple(x.shape[n] for n in axes)):
        raise ValueError(f"{caller}: weights must have shape {expected} or {x.shape}, not {w.shape}")
    in_order = permute_dims(w, [axes.index(n) for n in sorted(axes)])
    return broadcast_to(in_order.reshape([size if n in axes else 1 for n, size in enumerate(x.shape)]), x.shape)


@overload
def average(
    a: ArrayLike,
    axis: Axes = None,
    weights: ArrayLike | None = None,
    returned: Literal[False] = False,
    *,
    keepdims: bool = False,
) -> Tensor: ...
@overload
def average(
    a: ArrayLike,
    axis: Axes = None,
    weights: ArrayLike | None = None,
    *,
    returned: Literal[True],
    keepdims: bool = False,
) -> tuple[Tensor, Tensor]: ...
@numpy_function
def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike | None = None, returned: bool = False, *, keepdims: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the weighted mean over `axis`, and with `returned` also the sum of the weights.

    Weights that sum to 0 raise `ZeroDivisionError`, also in compiled code.
    """
    caller = "average"
    x = as_array(a, caller)
    axes = as_axes(axis, x.ndim, caller)
    if weights is None:
        mean = x.mean(axes, keepdims=keepdims)
        return (mean, full(mean.shape, math.prod(x.shape[n] for n in axes), dtype=mean.dtype)) if returned else mean
    w = broadcast_weights(weights, x, axis, caller)
    w = as_array(w, caller, common_dtype(x.dtype if is_inexact(x.dtype) else float64, w.dtype))
    total = w.sum(axes, keepdims=keepdims)
    raise_if(total == 0, f"{caller}: the weights sum to 0; give some element a weight", ZeroDivisionError)
    mean = (x * w).sum(axes, keepdims=keepdims) / total
    return (mean, total) if returned else mean


def _variables(m: ArrayLike, y: ArrayLike | None, rowvar: bool, dtype: DTypeLike | None, caller: str) -> Tensor:
    """Return the data as one matrix, with a row for each variable and a column for each observation."""
    arrays = [as_array(x, caller) for x in (m, y) if x is not None]
    shapes = " and ".join(str(x.shape) for x in arrays)
    if any(x.ndim > 2 for x in arrays):
        raise ValueError(f"{caller}: the data must be vectors or matrices, not of shape {shapes}; reshape them")
    target = common_dtype(*[x.dtype for x in arrays], float64) if dtype is None else as_dtype(dtype, caller)
    if not is_inexact(target):
        raise TypeError(f"{caller}: dtype must be a float or a complex dtype, not {target}")
    first, *others = [as_array(x if x.ndim == 2 else x.reshape(1, x.size), caller, target) for x in arrays]
    if not rowvar:
        first = first.T if arrays[0].ndim == 2 else first
        others = [x.T if x.shape[0] != 1 else x for x in others]
    if others and first.shape[1] != others[0].shape[1]:
        raise ValueError(f"{caller}: shapes {shapes} have different numbers of observations; check rowvar")
    return as_array(concat([first, *others]), caller) if others else first


def _observation_weights(weights: ArrayLike | None, count: int, argument: str) -> Tensor | None:
    if weights is None:
        return None
    w = as_array(weights, "cov", float64)
    if w.shape != (count,):
        raise RuntimeError(
            f"cov: {argument} must have one number for each of {count} observations, not shape {w.shape}"
        )
    raise_if((w < 0).any(), f"cov: {argument} must not be negative")
    return w


def _covariance(data: Tensor, ddof: float, frequencies: Tensor | None, importances: Tensor | None) -> Tensor:
    """Return the covariance matrix of the rows of `data`."""
    if not data.shape[0]:
        return zeros((0, 0))
    factors = [w for w in (frequencies, importances) if w is not None]
    if factors:
        weights = math.prod(factors[1:], start=factors[0])
        total = weights.sum()
        raise_if(total == 0, "cov: the weights sum to 0; give some observation a weight", ZeroDivisionError)
        deviations = data - ((data * weights).sum(1, keepdims=True) / total).astype(data.dtype)
        weighted = deviations * weights
        degrees_of_freedom = total - (ddof if importances is None else ddof * (weights * importances).sum() / total)
    else:
        weighted = deviations = data - data.mean(1, keepdims=True)
        degrees_of_freedom = as_array(data.shape[1] - ddof, "cov", float64)
    products = deviations @ ew.conj(weighted).T
    return products * (1 / ew.maximum(degrees_of_freedom, 0)).astype(real_of(products.dtype))


@numpy_function
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return the covariance matrix of the variables in `m` and `y`, or a scalar if there is only one.

    Args:
        m: A vector of observations, or a matrix with a row for each variable.
        y: More variables, laid out like `m`.
        rowvar: If False, each column is a variable.
        bias: Sets the default of `ddof`, which is 0 if `bias` is True, and otherwise 1.
        ddof: The sums of products are divided by the number of observations minus this.
        fweights: How often each observation was made, as whole numbers.
        aweights: How much each observation counts, relative to the others.
        dtype: The dtype in which to compute, by default at least float64.
    """
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: ddof must be a whole number, not {ddof}")
    data = _variables(m, y, rowvar, dtype, "cov")
    frequencies = _observation_weights(fweights, data.shape[1], "fweights")
    importances = _observation_weights(aweights, data.shape[1], "aweights")
    if frequencies is not None:
        message = "cov: fweights must be whole numbers; pass other weights as aweights"
        raise_if((frequencies != ew.round(frequencies)).any(), message, TypeError)
    matrix = _covariance(data, (0 if bias else 1) if ddof is None else ddof, frequencies, importances)
    return matrix[0, 0] if matrix.shape[0] == 1 else matrix


@numpy_function
def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Tensor:
    """Return the matrix of Pearson's correlation coefficients. The arguments are those of `cov`."""
    matrix = _covariance(_variables(x, y, rowvar, dtype, "corrcoef"), 1, None, None)
    if matrix.shape[0] == 1:
        return matrix[0, 0] / matrix[0, 0]
    diagonal = from_value(iota(matrix.shape[:1]))
    scales = ew.sqrt(matrix[diagonal, diagonal].real)
    coefficients = matrix / scales[:, None] / scales
    # Rounding can push a coefficient past 1. The excess is removed as a constant, which keeps every derivative.
    real, imag = coefficients.detach().real, coefficients.detach().imag
    coefficients = coefficients - (real - ew.clip(real, -1, 1))
    return coefficients - 1j * (imag - ew.clip(imag, -1, 1)) if matrix.dtype.kind == "c" else coefficients
