"""Polynomials as vectors of coefficients, with the highest power first.

Where NumPy drops leading zeros, so do these functions. `jit` compiles a path for each number of zeros, `vmap` drops
only the zeros that all examples have, and the body of `scan` or `cond` drops none.
"""

from __future__ import annotations

import numpy as np

from wengert.arrays.creation import arange, eye, ones, ones_like, zeros, zeros_like
from wengert.arrays.elementwise import sqrt
from wengert.arrays.nn_primitives import is_concrete_on_host, may_be_differentiated, with_derivative_of
from wengert.arrays.sequences import convolve, cumulative_prod
from wengert.arrays.shaping import concat, stack
from wengert.core.dtypes import float64, float_info, is_half
from wengert.numpy import linalg
from wengert.numpy.arguments import as_array, as_inexact, promote
from wengert.numpy.products import as_factors
from wengert.numpy.value_dependent import is_known_true, known_minimum
from wengert.numpy.wrapping import numpy_function
from wengert.ops.gathering import raise_if_any
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor
from wengert.utils.source_info import warn

__all__ = [
    "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval", "roots",
]  # fmt: skip

_NEGLIGIBLE_REMAINDER = 1e-8  # NumPy's `polydiv` drops leading coefficients up to this size.


def _as_coefficients(p: object, caller: str) -> Tensor:
    """Return `p` as a vector. A number is a polynomial of degree 0."""
    coefficients = as_array(p, caller)
    if coefficients.ndim > 1:
        raise ValueError(f"{caller}: the coefficients must be a vector, not shape {coefficients.shape}")
    return coefficients.reshape(-1)


def _count_leading(mask: Tensor) -> int:
    """Return how many elements at the start of `mask` are known to be true."""
    return known_minimum(cumulative_prod(mask).sum())


def _without_fraction(number: float, caller: str, argument: str) -> int:
    """Return a degree or an order as an int. NumPy accepts a float for these."""
    if int(number) < 0:
        raise ValueError(f"{caller}: {argument} must not be negative, but is {number}")
    return int(number)


@numpy_function
def polyval(p: ArrayLike, x: ArrayLike) -> Tensor:
    """Return the value of the polynomial `p` at `x`, by Horner's rule. Further axes of `p` broadcast with `x`."""
    coefficients, points = as_array(p, "polyval"), as_array(x, "polyval")
    if not coefficients.ndim:
        raise TypeError("polyval: p must be a sequence of coefficients, not a number; write [p]")
    total = as_array(zeros_like(points), "polyval")
    for coefficient in coefficients:
        total = total * points + coefficient
    return total


def _aligned(caller: str, *polynomials: ArrayLike) -> list[Tensor]:
    """Return the polynomials with leading zeros that give them the same length."""
    arrays = [x if x.ndim else x[None] for x in as_factors(caller, *polynomials)]
    length = max(map(len, arrays))
    return [as_array(concat([zeros((length - len(x), *x.shape[1:]), x.dtype), x]), caller) for x in arrays]


@numpy_function
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """Return the sum of two polynomials."""
    first, second = _aligned("polyadd", a1, a2)
    return first + second


@numpy_function
def polysub(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """Return the difference of two polynomials."""
    first, second = _aligned("polysub", a1, a2)
    return first - second


@numpy_function
def polymul(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """Return the product of two polynomials, without the leading zeros of either."""
    vectors = [_as_coefficients(x, "polymul") for x in as_factors("polymul", a1, a2)]
    factors = [x if x.size else zeros(1, x.dtype) for x in vectors]
    # The zeros are dropped from the product and not from the factors, because it has a derivative with respect to them.
    return convolve(factors[0], factors[1])[sum(_count_leading(x[:-1] == 0) for x in factors) :]


@numpy_function
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Tensor, Tensor]:
    """Return the quotient and the remainder of `u` divided by `v`. The remainder has no leading zeros."""
    dividend, divisor = promote("polydiv", *[as_inexact(_as_coefficients(p, "polydiv"), "polydiv") for p in (u, v)])
    if not dividend.size or not divisor.size:
        raise IndexError(f"polydiv: u and v need a coefficient, but have shapes {dividend.shape} and {divisor.shape}")
    remainder, terms = dividend.clone(), []
    for start in range(len(dividend) - len(divisor) + 1):
        terms.append(remainder[start] / divisor[0])
        remainder[start : start + len(divisor)] -= terms[-1] * divisor
    remainder = remainder[min(len(terms), len(remainder) - 1) :]
    quotient = stack(terms) if terms else zeros(1, dividend.dtype)
    return quotient, remainder[_count_leading(abs(remainder[:-1]) <= _NEGLIGIBLE_REMAINDER) :]


@numpy_function
def polyder(p: ArrayLike, m: int = 1) -> Tensor:
    """Return the derivative of order `m` of a polynomial."""
    coefficients = _as_coefficients(p, "polyder")
    for _ in range(_without_fraction(m, "polyder", "m")):
        coefficients = coefficients[:-1] * arange(len(coefficients) - 1, 0, -1)
    return coefficients


@numpy_function
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Tensor:
    """Return a polynomial integrated `m` times. `k` has the constant of each integration, or one for all; 0 if None."""
    coefficients = _as_coefficients(p, "polyint")
    count = _without_fraction(m, "polyint", "m")
    constants = _as_coefficients(0.0 if k is None else k, "polyint")
    if len(constants) != 1 and len(constants) < count:
        raise ValueError(f"polyint: k must have one constant, or one for each of {count} integrations, not {k}")
    for step in range(count):
        raised = coefficients / arange(len(coefficients), 0, -1)
        constant = constants if len(constants) == 1 else constants[step : step + 1]
        coefficients = as_array(concat(promote("polyint", raised, constant)), "polyint")
    return coefficients


@numpy_function
def poly(seq_of_zeros: ArrayLike) -> Tensor:
    """Return the monic polynomial that has the given roots, or the characteristic polynomial of a square matrix.

    The result is real for a real matrix, and for roots that come in conjugate pairs, under the rules of `eigvals`.
    """
    given = as_inexact(seq_of_zeros, "poly")
    given = given.astype(float64) if is_half(given.dtype) else given
    if given.ndim > 1 and (given.shape != (len(given),) * 2 or not given.size):
        raise ValueError(f"poly: pass a vector of roots or a square matrix that is not empty, not shape {given.shape}")
    points = linalg.eigvals(given) if given.ndim == 2 else given.reshape(-1)
    if not points.size:
        return ones(())
    product, zero = ones(1, points.dtype), zeros(1, points.dtype)
    for root in points:
        product = concat([product, zero]) - root * concat([zero, product])
    if points.dtype.kind != "c":
        return product
    column = points[:, None]
    is_real = given.dtype.kind != "c" or is_known_true((column == points).sum(1) == (column == points.conj()).sum(1))
    return product.real if is_real else product


def _companion_eigenvalues(p: Tensor) -> Tensor:
    if len(p) < 2:
        return as_array(zeros(0), "roots")
    return linalg.eigvals(concat([(-p[1:] / p[0])[None], eye(len(p) - 2, len(p) - 1, dtype=p.dtype)]))


@numpy_function
def roots(p: ArrayLike) -> Tensor:
    """Return the roots of a polynomial. The dtype is real if `p` and all roots are real, under the rules of `eigvals`.

    A leading zero that cannot be dropped, because only some examples of `vmap` have it, raises `ValueError`.
    """
    coefficients = as_inexact(_as_coefficients(p, "roots"), "roots")
    coefficients = coefficients[_count_leading(coefficients == 0) :]
    if not coefficients.size:
        return zeros(0)
    message = "roots: under this transform the number of roots is fixed, so p must not start with 0; slice it off"
    raise_if_any(to_value(coefficients[0] == 0, "roots"), ValueError, message)
    zero_count = _count_leading(coefficients[::-1] == 0)
    found = _companion_eigenvalues(coefficients[: len(coefficients) - zero_count])
    if not zero_count:
        return found
    found = concat([found, zeros(zero_count, found.dtype)])
    if not may_be_differentiated(coefficients):
        return found
    # The roots have a derivative with respect to the trailing zeros too, so take it from the whole polynomial.
    whole = _companion_eigenvalues(coefficients)
    nearest = whole[abs(found[:, None] - whole).argmin(1)]
    surrogate = nearest if found.dtype.kind == "c" else nearest.real
    return with_derivative_of(found.detach(), surrogate.astype(found.dtype))


def _check_samples(x: Tensor, y: Tensor, weights: Tensor | None) -> None:
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(x) != len(y):
        raise TypeError(
            "polyfit: x must be a vector that is not empty, and y a vector or a matrix of the same length, not shapes "
            f"{x.shape} and {y.shape}"
        )
    if weights is not None and weights.shape != x.shape:
        raise TypeError(f"polyfit: w must have one weight for each of {len(x)} points, not shape {weights.shape}")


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

    `w` multiplies each residual. With `full`, the squared residuals, the rank, the singular values and `rcond` follow
    the coefficients. Otherwise with `cov` their covariance matrix does, scaled by the residuals unless "unscaled".
    A fit of deficient rank gives NumPy's `RankWarning`, but not under `jit` or `vmap`.
    """
    count = _without_fraction(deg, "polyfit", "deg") + 1
    points, heights = as_inexact(x, "polyfit"), as_inexact(y, "polyfit")
    weights = None if w is None else as_inexact(w, "polyfit")
    _check_samples(points, heights, weights)
    if rcond is None:
        rcond = len(points) * float_info(points.dtype).eps

    powers = [as_array(ones_like(points), "polyfit", np.promote_types(points.dtype, float64))]
    for _ in range(count - 1):
        powers.append(powers[-1] * points)
    design = as_array(stack(powers[::-1], 1), "polyfit")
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
    if len(points) <= count:
        raise ValueError(f'polyfit: scaling the covariance needs more than {count} points; pass cov="unscaled"')
    return coefficients, covariance * (residuals / (len(points) - count))
