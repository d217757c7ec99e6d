"""Linear systems, least squares, inverses and determinants. A singular system gives NaN for that matrix only."""

from __future__ import annotations

import math
from typing import NamedTuple

from wengert.arrays.arranging import tril, triu
from wengert.arrays.creation import eye
from wengert.arrays.elementwise import where
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import broadcast_to
from wengert.core.dtypes import bool_, float64, float_info, int64, real_of
from wengert.core.shapes import as_int, broadcasts_to
from wengert.core.sizes.numbers import derive_float, pin
from wengert.linalg.decompositions import svdvals
from wengert.linalg.operands import as_matrices, broadcast_system, run_routine
from wengert.ops.decompositions import Solve, inverse
from wengert.ops.determinants import Det, SlogDet
from wengert.ops.least_squares import LeastSquares, PInv
from wengert.ops.reductions import squared_modulus
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, as_tensor, wrap


class SlogdetResult(NamedTuple):
    """The result of `slogdet`. The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


class LstsqResult(NamedTuple):
    """The result of `lstsq`. The docstring of `lstsq` describes the fields."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _solve(form: str, a: Tensor, b: Tensor, caller: str) -> Tensor:
    """Solve `a @ x = b`, where `form` says whether `a` is "full", "lower" triangular or "upper" triangular."""
    (x,) = run_routine(Solve(form), *broadcast_system(a, b, caller))
    return x[..., 0].clone() if b.ndim == 1 else x


@computes_half_in_float32
def solve(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Solve the linear system `x1 @ x = x2` for `x`. A singular matrix gives NaN, where NumPy raises an error.

    Args:
        x1: Square matrices of shape `(..., n, n)`.
        x2: One vector of shape `(n,)`, or matrices of shape `(..., n, k)` whose batch axes broadcast with those of
            `x1`. For a batch of vectors, pass `x2[..., None]`.

    Returns:
        The solution, of shape `(..., n)` for a vector, and `(..., n, k)` for matrices.

    >>> wg.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])
    Tensor([1., 2.], dtype=float32)
    """
    a, b = promote_args("solve", x1, x2, inexact=True)
    return _solve("full", as_matrices(a, "solve", square=True), b, "solve")


@computes_half_in_float32
def solve_triangular(a: ArrayLike, b: ArrayLike, /, *, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """Solve `a @ x = b` for `x`, where `a` is triangular. The shapes are those of `solve`.

    Args:
        a: Square matrices. Only one triangle is read, and the other gets a gradient of 0.
        b: The right-hand side: one vector, or matrices.
        lower: If True, read the lower triangle of `a` instead of the upper.
        unit_diagonal: If True, take the diagonal of `a` to be all ones.

    >>> wg.linalg.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0], lower=True)
    Tensor([1., 2.], dtype=float32)
    """
    a, b = promote_args("solve_triangular", a, b, inexact=True)
    a = as_matrices(a, "solve_triangular", square=True)
    a = tril(a) if lower else triu(a)
    if unit_diagonal:
        a = where(eye(a.shape[-1], dtype=bool_, device=a.device), 1, a)
    return _solve("lower" if lower else "upper", a, b, "solve_triangular")


@computes_half_in_float32
def inv(x: ArrayLike, /) -> Tensor:
    """Return the inverse of square matrices of shape `(..., n, n)`.

    A singular matrix gives NaN, where NumPy and PyTorch raise an error.

    >>> wg.linalg.inv([[2.0, 0.0], [0.0, 4.0]]).tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    return wrap(inverse(to_value(as_matrices(x, "inv", square=True), "inv")))


@computes_half_in_float32
def det(x: ArrayLike, /) -> Tensor:
    """Return the determinant of square matrices. Shape `(..., n, n)` gives shape `(...)`.

    The first and second derivatives are correct for singular matrices too.

    >>> wg.linalg.det([[1.0, 2.0], [3.0, 4.0]])
    Tensor(-2., dtype=float32)
    """
    return run_routine(Det(), as_matrices(x, "det", square=True))[0]


@computes_half_in_float32
def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """Return the sign of the determinant and the logarithm of its absolute value, as `(sign, logabsdet)`.

    Use this where `det` would overflow or underflow. For a singular matrix, the results are 0 and -inf, and the
    derivative is NaN. For a complex matrix, the sign is a complex number of absolute value 1.

    >>> sign, logabsdet = wg.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])
    >>> sign.item(), logabsdet.item()
    (-1.0, 0.0)
    """
    return SlogdetResult(*run_routine(SlogDet(), as_matrices(x, "slogdet", square=True)))


def _default_rtol(rows: int, columns: int, epsilon: float) -> float:
    """Return the size, relative to the largest singular value, up to which a singular value may be rounding error.

    There are two sources of error. The factorization's error grows with the longer side of the matrix, but the
    factorization runs in float64 for every dtype. The error from rounding the elements depends on their own dtype, but
    grows only with the shorter side.
    """
    short, long = sorted((rows, columns))
    factorization_error = long * float(float_info(float64).eps)
    element_error = min(long, 4 * math.sqrt(short)) * epsilon
    return max(factorization_error, element_error)


def _as_rtol(a: Tensor, rtol: ArrayLike | None, caller: str) -> Tensor:
    """Return the relative tolerance for each matrix in `a`, as a tensor with the batch shape of `a`."""
    epsilon = float(float_info(a.dtype).eps)
    if rtol is None:
        rtol = derive_float(_default_rtol, *a.shape[-2:], epsilon)
    tolerance = wrap(to_value(rtol, caller, real_of(a.dtype))).detach()
    batch_shape = a.shape[:-2]
    if not broadcasts_to(tolerance.shape, batch_shape):
        raise ValueError(f"{caller}: rtol of shape {tolerance.shape} does not broadcast to batch shape {batch_shape}")
    # As in NumPy's `lstsq`, a negative tolerance stands for the machine epsilon.
    tolerance = where(tolerance < 0, epsilon, tolerance)
    return broadcast_to(tolerance, batch_shape)


@computes_half_in_float32
def pinv(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """Return the Moore-Penrose pseudo-inverse of `x`. Shape `(..., m, n)` gives shape `(..., n, m)`.

    Args:
        x: The matrices to invert.
        rtol: Singular values up to `rtol` times the largest are treated as 0. It is one number, or one for each matrix.
            The default discards only rounding error. If `rtol` discards more than that, the derivative is NaN.

    >>> wg.linalg.pinv([[1.0, 1.0]]).tolist()
    [[0.5], [0.5]]
    """
    a = as_matrices(x, "pinv")
    return run_routine(PInv(), a, _as_rtol(a, rtol, "pinv"))[0]


@computes_half_in_float32
def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """Return the rank of each matrix in `x`: the number of singular values above `rtol` times the largest.

    `rtol` is one number, or one for each matrix. As in `pinv`, the default discards only rounding error.

    >>> wg.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]])
    Tensor(1, dtype=int64)
    """
    a = as_matrices(x, "matrix_rank").detach()
    values = svdvals(a)
    return (values > _as_rtol(a, rtol, "matrix_rank")[..., None] * values[..., :1]).sum(-1)


@computes_half_in_float32
def lstsq(a: ArrayLike, b: ArrayLike, /, rcond: ArrayLike | None = None) -> LstsqResult:
    """Solve a least-squares problem: find the `x` that minimizes `norm(a @ x - b)`.

    If several solutions fit equally well, the one with the smallest norm is returned. Unlike NumPy's, this function
    takes batches, and always returns the residuals.

    Args:
        a: Matrices of shape `(..., m, n)`.
        b: One vector of shape `(m,)`, or matrices of shape `(..., m, k)` whose batch axes broadcast with those of `a`.
        rcond: Singular values up to `rcond` times the largest are treated as 0. The default discards only rounding
            error, and first scales the columns of `a` to the same magnitude, so that their units do not affect the
            rank. If `rcond` discards more than rounding error, the derivative is NaN.

    Returns:
        A named tuple of four tensors. `solution` has shape `(..., n)` for a vector `b`, and otherwise `(..., n, k)`.
        `residuals` has the sum of squared errors for each column of `b`, and shape `(..., 1)` or `(..., k)`. `rank` is
        the rank of `a`, and `singular_values` are the singular values of `a` in descending order.

    >>> a = wg.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])  # fit an intercept and a slope to three points
    >>> fit = wg.linalg.lstsq(a, [1.0, 4.0, 4.0])
    >>> fit.solution, fit.residuals
    (Tensor([1.5, 1.5], dtype=float32), Tensor([1.5], dtype=float32))
    """
    a, b = promote_args("lstsq", a, b, inexact=True)
    batched_a, batched_b = broadcast_system(as_matrices(a, "lstsq"), b, "lstsq")
    tolerance = broadcast_to(_as_rtol(a, rcond, "lstsq"), batched_a.shape[:-2])
    x, residuals, ranks = run_routine(LeastSquares(equilibrate=rcond is None), batched_a, batched_b, tolerance)
    if ranks.size:
        # The op returns each rank as a float, which is NaN after a failure. The index below removes the repeated ranks
        # along the batch axes over which `a` was broadcast.
        unbroadcast_index = (*[0] * (batched_a.ndim - a.ndim), *map(slice, a.shape[:-2]))
        rank = where(ranks > 0, ranks, 0).astype(int64)[unbroadcast_index].clone()
    else:
        rank = matrix_rank(a, rtol=rcond)
    squared_errors = wrap(squared_modulus(to_value(residuals, "lstsq"))).sum(-2)
    solution = x[..., 0].clone() if b.ndim == 1 else x
    return LstsqResult(solution, squared_errors, rank, svdvals(a))


@computes_half_in_float32
def matrix_power(x: ArrayLike, n: int, /) -> Tensor:
    """Raise square matrices to the integer power `n`. 0 gives the identity, and a negative `n` a power of the inverse.

    >>> wg.linalg.matrix_power([[1, 1], [1, 0]], 5).tolist()
    [[8, 5], [5, 3]]
    """
    a = as_tensor(x, "matrix_power")
    exponent = pin(as_int(n, "matrix_power", "n"))
    as_matrices(a, "matrix_power", square=True)  # only for its check, because integers must stay integers
    if exponent == 0:
        return broadcast_to(eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape)
    base = inv(a) if exponent < 0 else a.clone()
    # Square and multiply, going through the binary digits of the exponent after its leading 1.
    result = base
    for digit in f"{abs(exponent):b}"[1:]:
        result = result @ result
        if digit == "1":
            result = result @ base
    return result
