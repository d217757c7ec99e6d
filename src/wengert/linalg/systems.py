"""Linear systems, inverses and determinants. A singular system gives NaN for that matrix alone."""

import math
from typing import NamedTuple

from wengert.arrays.arranging import tril, triu
from wengert.arrays.creation import eye
from wengert.arrays.elementwise import where
from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import broadcast_to
from wengert.core.dtypes import bool_, float64, float_info, int64, real_of
from wengert.core.shapes import as_int, broadcasts_to
from wengert.linalg.decompositions import svdvals
from wengert.linalg.operands import as_columns, matrices, run
from wengert.ops.decompositions import Solve, inverse
from wengert.ops.determinants import Det, SlogDet
from wengert.ops.least_squares import LeastSquares, PInv
from wengert.ops.reductions import squared_modulus
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, as_tensor, wrap


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _solved(form: str, a: Tensor, b: Tensor, caller: str) -> Tensor:
    (x,) = run(Solve(form), *as_columns(a, b, caller))
    return x[..., 0].clone() if b.ndim == 1 else x


@rounded_once
def solve(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`, a vector or a stack of matrices.

    >>> wg.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])
    Tensor([1., 2.], dtype=float32)
    """
    a, b = promote_args("solve", x1, x2, inexact=True)
    return _solved("full", matrices(a, "solve", square=True), b, "solve")


@rounded_once
def solve_triangular(a: ArrayLike, b: ArrayLike, /, *, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """Like `solve`, reading only the upper or `lower` triangle of `a`, and with `unit_diagonal` not its diagonal."""
    a, b = promote_args("solve_triangular", a, b, inexact=True)
    a = (tril if lower else triu)(matrices(a, "solve_triangular", square=True))
    a = where(eye(a.shape[-1], dtype=bool_, device=a.device), 1, a) if unit_diagonal else a
    return _solved("lower" if lower else "upper", a, b, "solve_triangular")


@rounded_once
def inv(x: ArrayLike, /) -> Tensor:
    """The inverse."""
    return wrap(inverse(to_value(matrices(x, "inv", square=True), "inv")))


@rounded_once
def det(x: ArrayLike, /) -> Tensor:
    """The determinant. Its first and second derivatives are right for singular matrices too."""
    return run(Det(), matrices(x, "det", square=True))[0]


@rounded_once
def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its absolute value."""
    return SlogdetResult(*run(SlogDet(), matrices(x, "slogdet", square=True)))


def _rounding_level(a: Tensor) -> float:
    """The size, relative to the largest, of the singular values that rounding can make.

    Only the error of the factorisation grows with the longer side, and that runs in float64 for every dtype.
    """
    short, long = sorted(a.shape[-2:])
    return max(long * float(float_info(float64).eps), min(long, 4 * math.sqrt(short)) * float(float_info(a.dtype).eps))


def _tolerance(a: Tensor, rtol: ArrayLike | None, caller: str) -> Tensor:
    given = _rounding_level(a) if rtol is None else rtol
    tolerance = wrap(to_value(given, caller, real_of(a.dtype))).detach()
    if not broadcasts_to(tolerance.shape, a.shape[:-2]):
        raise ValueError(f"{caller}: rtol of shape {tolerance.shape} does not broadcast to the stack {a.shape[:-2]}")
    tolerance = where(tolerance < 0, float(float_info(a.dtype).eps), tolerance)  # NumPy's way to ask for that
    return broadcast_to(tolerance, a.shape[:-2])


@rounded_once
def pinv(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as 0; by default only rounding does."""
    a = matrices(x, "pinv")
    return run(PInv(), a, _tolerance(a, rtol, "pinv"))[0]


@rounded_once
def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """The number of singular values that `pinv` would not count as 0."""
    a = matrices(x, "matrix_rank").detach()
    values = svdvals(a)
    return (values > _tolerance(a, rtol, "matrix_rank")[..., None] * values[..., :1]).sum(-1)


@rounded_once
def lstsq(a: ArrayLike, b: ArrayLike, /, rcond: ArrayLike | None = None) -> LstsqResult:
    """The shortest `x` that minimises the length of `a @ x - b`. `rcond` is the `rtol` of `pinv`.

    Without `rcond`, the columns are first scaled to one size, so that their units do not decide which directions count.
    Also gives the sum of squared residuals of each column, whatever the rank; the rank; and the singular values.
    """
    a, b = promote_args("lstsq", a, b, inexact=True)
    stack, columns = as_columns(matrices(a, "lstsq"), b, "lstsq")
    tolerance = broadcast_to(_tolerance(a, rcond, "lstsq"), stack.shape[:-2])
    x, residuals, ranks = run(LeastSquares(balances=rcond is None), stack, columns, tolerance)
    own = (*[0] * (stack.ndim - a.ndim), *map(slice, a.shape[:-2]))  # without the repetitions for `b`
    rank = where(ranks > 0, ranks, 0).astype(int64)[own].clone() if ranks.size else matrix_rank(a, rtol=rcond)
    squares = wrap(squared_modulus(to_value(residuals, "lstsq"))).sum(-2)
    return LstsqResult(x[..., 0].clone() if b.ndim == 1 else x, squares, rank, svdvals(a))


@rounded_once
def matrix_power(x: ArrayLike, n: int, /) -> Tensor:
    """The product of `n` copies of a square matrix, or of `-n` copies of its inverse."""
    a, count = as_tensor(x, "matrix_power"), as_int(n, "matrix_power", "n")
    matrices(a, "matrix_power", square=True)
    if count == 0:
        return broadcast_to(eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape)
    result = a = inv(a) if count < 0 else a.clone()
    for digit in f"{abs(count):b}"[1:]:
        result = result @ result @ a if digit == "1" else result @ result
    return result
