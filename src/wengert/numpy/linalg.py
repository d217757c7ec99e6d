"""The functions of `wg.linalg`, with NumPy's defaults, cutoffs and errors.

Where `wg.linalg` gives NaN for a matrix that is singular or not positive definite, these functions raise `LinAlgError`,
also under `vmap` and `jit`. A compiled function cannot catch that error itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple, overload

import numpy as np
from numpy.linalg import LinAlgError

from wengert import linalg
from wengert.arrays.elementwise import isfinite, isnan, where
from wengert.arrays.indexing import take_along_axis
from wengert.arrays.nn_primitives import host_array, is_concrete_on_host, raise_if
from wengert.arrays.shaping import flip, moveaxis
from wengert.arrays.sorting import argsort
from wengert.core.dtypes import DTypeLike, float64, float_info, real_of
from wengert.core.shapes import Ints, as_axes, as_int
from wengert.core.sizes.numbers import estimate
from wengert.linalg.decompositions import EigResult, QRResult, SVDResult
from wengert.linalg.operands import as_matrices, hermitian_part
from wengert.linalg.systems import SlogdetResult
from wengert.numpy import products
from wengert.numpy.arguments import NO_VALUE, NoValue, as_array, as_inexact, from_value, promote, promote_as_arrays
from wengert.numpy.value_dependent import is_known_true
from wengert.numpy.wrapping import numpy_function
from wengert.ops.ordering import iota
from wengert.tensors.methods import Out
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor
from wengert.utils.arguments import as_choice

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer", "pinv",
    "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot",
    "vector_norm",
]  # fmt: skip

_MATRIX_AXES = (-2, -1)
# Programs look for NumPy's words, such as "Singular matrix", in the text of the error.
_SINGULAR = "Singular matrix; use lstsq or pinv, or add a small multiple of the identity"


class EighResult(NamedTuple):
    """The result of `eigh`. The eigenvector for `eigenvalues[..., i]` is `eigenvectors[..., :, i]`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _matrices(a: ArrayLike, caller: str, square: bool = False) -> Tensor:
    return as_matrices(as_inexact(a, caller), caller, square)


def _raise_if_failed(result: Tensor, operands: Sequence[Tensor], caller: str, reason: str) -> Tensor:
    """Return `result`, but raise if `operands` are finite and a result matrix is all NaN, which marks a failure."""
    if result.size and not (is_concrete_on_host(result) and not np.isnan(host_array(result)).any()):
        has_failed = isnan(result).all(_MATRIX_AXES)
        for operand in operands:
            has_failed = has_failed & isfinite(operand).all(_MATRIX_AXES)
        raise_if(has_failed, f"{caller}: {reason}", LinAlgError)
    return result


def _from_triangle(a: ArrayLike, triangle: str, caller: str) -> Tensor:
    """Return the Hermitian matrices that have the lower ("L") or upper ("U") triangle of `a`."""
    as_choice(triangle.upper(), ("L", "U"), caller, "UPLO")
    x = _matrices(a, caller, square=True)
    rows, columns = iota((x.shape[-1], 1)), iota(x.shape[-1:])
    is_read = rows >= columns if triangle.upper() == "L" else rows <= columns
    return where(from_value(is_read), x, x.mT.conj())


def _svd_operand(a: ArrayLike, hermitian: bool, caller: str) -> Tensor:
    """Return `a` as the matrices for a function that is based on the SVD. Raise `LinAlgError` if `a` has a NaN."""
    x = hermitian_part(_from_triangle(a, "L", caller)) if hermitian else _matrices(a, caller)
    message = f"{caller}: SVD did not converge, because the matrix contains NaN; remove or replace the NaN"
    raise_if(isnan(x).any(), message, LinAlgError)
    return x


# Linear systems


@numpy_function
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    """Return the `x` for which `a @ x` is `b`: one vector, or a stack of matrices. A singular `a` raises."""
    matrices, sides = promote("solve", _matrices(a, "solve", square=True), as_inexact(b, "solve"))
    x = linalg.solve(matrices, sides)
    solution, columns = (x[..., None], sides[:, None]) if sides.ndim == 1 else (x, sides)
    _raise_if_failed(solution, [matrices, columns], "solve", _SINGULAR)
    return x


@numpy_function
def inv(a: ArrayLike) -> Tensor:
    """Return the inverse of each square matrix. A singular matrix raises `LinAlgError`."""
    x = _matrices(a, "inv", square=True)
    return _raise_if_failed(linalg.inv(x), [x], "inv", _SINGULAR)


@numpy_function
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Ints | None = None) -> Tensor:
    """Return the `x` for which `tensordot(a, x, x.ndim)` is `b`, after moving `axes` of `a` to the end."""
    coefficients, sides = as_array(a, "tensorsolve"), as_array(b, "tensorsolve")
    if axes is not None:
        moved = as_axes(axes, coefficients.ndim, "tensorsolve", "axes")
        coefficients = moveaxis(coefficients, moved, range(-len(moved), 0))
    shape = coefficients.shape[sides.ndim :]
    size = math.prod(shape)
    if coefficients.size != size * size:
        raise LinAlgError(
            f"tensorsolve: the first {sides.ndim} axes of shape {coefficients.shape} must have as many elements as the "
            "other axes"
        )
    return solve(coefficients.reshape(size, size), sides.reshape(-1)).reshape(shape)


@numpy_function
def tensorinv(a: ArrayLike, ind: int = 2) -> Tensor:
    """Return the inverse of `a` as a matrix whose rows are indexed by its first `ind` axes, and columns by the rest."""
    x = as_array(a, "tensorinv")
    if as_int(ind, "tensorinv", "ind") <= 0:
        raise ValueError(f"tensorinv: ind must be positive, not {ind}")
    rows, columns = x.shape[:ind], x.shape[ind:]
    return inv(x.reshape(math.prod(rows), math.prod(columns))).reshape(columns + rows)


@numpy_function
def pinv(
    a: ArrayLike,
    rcond: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | NoValue | None = NO_VALUE,
) -> Tensor:
    """Return the pseudo-inverse of each matrix, ignoring singular values up to `rcond` or `rtol` times the largest.

    The default is 1e-15, and `rtol=None` means `max(m, n)` times the machine epsilon. If an ignored singular value is
    larger than rounding error, the derivative is NaN.
    """
    x = _svd_operand(a, hermitian, "pinv")
    if rtol is NO_VALUE:
        rtol = 1e-15 if rcond is None else rcond
    elif rcond is not None:
        raise ValueError("pinv: pass either rcond or rtol, not both")
    return linalg.pinv(x, rtol=_default_rtol(x) if rtol is None else rtol)


def _default_rtol(a: Tensor) -> float:
    """Return NumPy's relative cutoff for singular values, which in float32 can be larger than that of `wg.linalg`."""
    return max(a.shape[-2:]) * float(float_info(a.dtype).eps)


@numpy_function
def lstsq(a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `x` that minimizes `norm(a @ x - b)`, the squared residuals, and the rank and singular values of `a`.

    The residuals are empty unless `a` has more rows than columns, and full rank. The rank is ignored for this in the
    body of `scan` or `cond`. Under `vmap`, a deficient rank empties the residuals only if every example has one.
    """
    matrix, sides = promote("lstsq", as_inexact(a, "lstsq"), as_inexact(b, "lstsq"))
    if matrix.ndim != 2 or sides.ndim not in (1, 2) or matrix.shape[0] != sides.shape[0]:
        raise LinAlgError(
            f"lstsq: a must be a matrix, and b a vector or a matrix with as many rows, not shapes {matrix.shape} and "
            f"{sides.shape}; for stacks, use wg.linalg.lstsq"
        )
    # NumPy solves in double precision, and takes its cutoff from that precision, whatever the dtype.
    dtype = matrix.dtype
    wide = _svd_operand(matrix, False, "lstsq").astype(np.promote_types(dtype, float64))
    x, residuals, rank, values = linalg.lstsq(wide, sides, _default_rtol(wide) if rcond is None else rcond)
    rows, columns = matrix.shape
    if rows <= columns or is_known_true(rank < columns):
        residuals = residuals[:0]
    return x.astype(dtype), residuals.astype(real_of(dtype)), rank.astype(np.int32)[()], values.astype(real_of(dtype))


@numpy_function
def det(a: ArrayLike) -> Tensor:
    """Return the determinant of each square matrix."""
    return linalg.det(as_inexact(a, "det"))


@numpy_function
def slogdet(a: ArrayLike) -> SlogdetResult:
    """Return the sign of each determinant, and the logarithm of its absolute value."""
    return linalg.slogdet(as_inexact(a, "slogdet"))


@numpy_function
def matrix_power(a: ArrayLike, n: int) -> Tensor:
    """Return each square matrix to the integer power `n`. A negative power of a singular matrix raises."""
    exponent = as_int(n, "matrix_power", "n")
    return linalg.matrix_power(inv(a) if exponent < 0 else as_array(a, "matrix_power"), abs(exponent)).clone()


# Decompositions


@numpy_function
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """Return the lower Cholesky factor, or the upper. Only that triangle of `a` is read, and gets a gradient.

    A matrix that is not positive definite raises `LinAlgError`.
    """
    x = _from_triangle(a, "U" if upper else "L", "cholesky")
    reason = "Matrix is not positive definite; if only by rounding, add a small multiple of the identity"
    return _raise_if_failed(linalg.cholesky(x, upper=upper), [x], "cholesky", reason)


@overload
def qr(a: ArrayLike, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(a: ArrayLike, mode: Literal["r"]) -> Tensor: ...
@numpy_function
def qr(a: ArrayLike, mode: str = "reduced") -> QRResult | Tensor:
    """Return the factors `Q` and `R`, or with mode "r" only `R`. NumPy's mode "raw" is not supported."""
    as_choice(mode, ("reduced", "complete", "r"), "qr", "mode")
    factors = linalg.qr(as_inexact(a, "qr"), "reduced" if mode == "r" else mode)
    return factors.R if mode == "r" else factors


@numpy_function
def eigh(a: ArrayLike, UPLO: str = "L") -> EighResult:  # noqa: N803
    """Return the ascending eigenvalues, and the eigenvectors, of the Hermitian matrices with triangle `UPLO` of `a`.

    With "U", the eigenvectors may differ from NumPy's in sign or phase, which is arbitrary.
    """
    return EighResult(*linalg.eigh(_from_triangle(a, UPLO, "eigh")))


@numpy_function
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Tensor:  # noqa: N803
    """Return the ascending eigenvalues of the Hermitian matrices that have the triangle `UPLO` of `a`."""
    return linalg.eigvalsh(_from_triangle(a, UPLO, "eigvalsh"))


def _finite_square(a: ArrayLike, caller: str) -> Tensor:
    x = _matrices(a, caller, square=True)
    message = f"{caller}: the matrix must not contain infs or NaNs; remove or replace them"
    raise_if(~isfinite(x).all(), message, LinAlgError)
    return x


def _has_real_spectrum(a: Tensor, eigenvalues: Tensor) -> bool:
    return a.dtype.kind != "c" and is_known_true(eigenvalues.imag == 0)


@numpy_function
def eig(a: ArrayLike) -> EigResult:
    """Return the eigenvalues and right eigenvectors of square matrices. `eigvals` says when their dtype is real."""
    x = _finite_square(a, "eig")
    values, vectors = linalg.eig(x)
    return EigResult(values.real, vectors.real) if _has_real_spectrum(x, values) else EigResult(values, vectors)


@numpy_function
def eigvals(a: ArrayLike) -> Tensor:
    """Return the eigenvalues of square matrices. The dtype is real if `a` and all the eigenvalues are real.

    `jit` compiles one path for each of the two dtypes. Under `vmap` the dtype is real only if the eigenvalues of every
    example are real, as for a stack of matrices. The dtype is always complex in the body of `scan`, `cond` and the
    like, and in a `jit` that is inside `vmap`.
    """
    x = _finite_square(a, "eigvals")
    values = linalg.eigvals(x)
    return values.real if _has_real_spectrum(x, values) else values


def _hermitian_svd(a: ArrayLike) -> SVDResult:
    eigenvalues, eigenvectors = eigh(a)
    order = flip(argsort(abs(eigenvalues)), -1)
    signed = take_along_axis(eigenvalues, order)
    u = take_along_axis(eigenvectors, order[..., None, :])
    return SVDResult(u, abs(signed), where(signed[..., None, :] < 0, -u, u).mT.conj())


def _singular_values(a: ArrayLike, hermitian: bool, caller: str) -> Tensor:
    return linalg.svdvals(_svd_operand(a, hermitian, caller))


@overload
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: Literal[True] = True, hermitian: bool = False
) -> SVDResult: ...
@overload
def svd(a: ArrayLike, full_matrices: bool = True, *, compute_uv: Literal[False], hermitian: bool = False) -> Tensor: ...
@overload
def svd(a: ArrayLike, full_matrices: bool, compute_uv: bool, hermitian: bool = False) -> SVDResult | Tensor: ...
@numpy_function
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Tensor:
    """Return the singular value decomposition `(U, S, Vh)`, or without `compute_uv` only `S`.

    Complex singular vectors may differ from NumPy's in phase, which is arbitrary.
    """
    if not compute_uv:
        return _singular_values(a, hermitian, "svd")
    return _hermitian_svd(a) if hermitian else linalg.svd(_svd_operand(a, False, "svd"), full_matrices)


@numpy_function
def svdvals(x: ArrayLike, /) -> Tensor:
    """Return the singular values of each matrix, in descending order."""
    return _singular_values(x, False, "svdvals")


# Norms and other measures


@numpy_function
def norm(x: ArrayLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return a vector norm over one axis, or a matrix norm over two. By default, the 2-norm of all the elements.

    Unlike NumPy's, it does not overflow or underflow in an intermediate step. Its gradient at zero is 0.
    """
    order = "fro" if isinstance(ord, str) and ord == "f" else ord
    return linalg.norm(as_inexact(x, "norm"), order, axis, keepdims)[()]


@numpy_function
def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return the norm of order `ord` over `axis`. Several axes, by default all, are treated as one vector."""
    return linalg.vector_norm(as_inexact(x, "vector_norm"), axis=axis, keepdims=keepdims, ord=ord)[()]


@numpy_function
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Tensor:
    """Return the norm of order `ord` of each matrix."""
    return norm(_matrices(x, "matrix_norm"), ord, _MATRIX_AXES, keepdims)


@numpy_function
def cond(x: ArrayLike, p: float | str | None = None) -> Tensor:
    """Return the condition number of each matrix in the norm of order `p`, by default 2. It is inf if singular."""
    uses_svd = p in (None, 2, -2)
    a = _matrices(x, "cond", square=not uses_svd)
    if 0 in a.shape[-2:]:
        raise LinAlgError(f"cond: the empty matrices of shape {a.shape} have no condition number")
    if uses_svd:
        values = _singular_values(a, False, "cond")
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        ratio = matrix_norm(a, ord=p) * matrix_norm(linalg.inv(a), ord=p)
    return where(isnan(ratio) & ~isnan(a).any(_MATRIX_AXES), math.inf, ratio)


@numpy_function
def matrix_rank(
    A: ArrayLike,  # noqa: N803
    tol: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | None = None,
) -> Tensor:
    """Return how many singular values of each matrix exceed `tol`, or `rtol` times the largest.

    By default `rtol` is `max(m, n)` times the machine epsilon.
    """
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: pass either tol or rtol, not both")
    a = as_inexact(A, "matrix_rank").detach()
    if a.ndim < 2:
        return (a != 0).any().sum()
    values = _singular_values(a, hermitian, "matrix_rank")
    if tol is not None:
        return (values > as_array(tol, "matrix_rank")[..., None]).sum(-1)
    relative = as_array(_default_rtol(a) if rtol is None else rtol, "matrix_rank")
    return (values > values[..., :1] * relative[..., None]).sum(-1)


# Products and parts of matrices


@numpy_function
def multi_dot(arrays: Iterable[ArrayLike], *, out: Out = None) -> Tensor:
    """Return the product of matrices, in the order that is cheapest. The first and the last may be vectors."""
    factors = [as_array(x, "multi_dot") for x in arrays]
    if len(factors) < 2:
        raise ValueError(f"multi_dot: pass at least two arrays, not {len(factors)}")
    if len(factors) == 2:
        return products.dot(factors[0], factors[1])
    first, *middle, last = factors
    if any(x.ndim != 2 for x in middle) or not {first.ndim, last.ndim} <= {1, 2}:
        shapes = [x.shape for x in factors]
        raise LinAlgError(f"multi_dot: pass matrices, with a vector only at either end, not shapes {shapes}")
    # Factor `n` has `sizes[n]` rows and `sizes[n + 1]` columns.
    inner_sizes = [x.shape[0] for x in factors[1:]]
    sizes = list(map(estimate, [math.prod(first.shape[:-1]), *inner_sizes, math.prod(last.shape[1:])]))

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """Return the fewest multiplications for the product of `factors[start:stop]`, and where to split it."""
        options = [
            (cheapest(start, split)[0] + cheapest(split, stop)[0] + sizes[start] * sizes[split] * sizes[stop], split)
            for split in range(start + 1, stop)
        ]
        return min(options, default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        split = cheapest(start, stop)[1]
        return factors[start] if split == start else product(start, split) @ product(split, stop)

    # Filling the cache from the short products up keeps the recursion shallow.
    for length in range(2, len(factors)):
        for start in range(len(factors) - length + 1):
            cheapest(start, start + length)
    return product(0, len(factors))


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the matrix product `x1 @ x2`."""
    return products.matmul(x1, x2)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors along `axis`, with `x1` conjugated."""
    return products.vecdot(x1, x2, axis=axis)


def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: int | Sequence[Ints] = 2) -> Tensor:
    """Return the sum of products over `axes`, as `wengert.numpy.tensordot` does."""
    return products.tensordot(x1, x2, axes)


@numpy_function
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the outer product of two vectors."""
    return linalg.outer(*promote_as_arrays("outer", x1, x2))


@numpy_function
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the vectors along `axis`, which must have 3 elements."""
    return linalg.cross(*promote_as_arrays("cross", x1, x2), axis=axis)


@numpy_function
def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """Return a view of a diagonal of each matrix. Unlike NumPy's, it can be written to."""
    return linalg.diagonal(as_array(x, "diagonal"), offset=offset)


@numpy_function
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the sum of a diagonal of each matrix."""
    return linalg.trace(as_array(x, "trace"), offset=offset, dtype=dtype)


@numpy_function
def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Return a view of `x` with its last two axes swapped."""
    return linalg.matrix_transpose(as_array(x, "matrix_transpose"))
