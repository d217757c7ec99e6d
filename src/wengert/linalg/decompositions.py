"""Matrix decompositions: Cholesky, eigenvalues, QR and SVD. One that fails gives NaN for that matrix only."""

from __future__ import annotations

from typing import NamedTuple

from wengert.arrays.precision import computes_half_in_float32
from wengert.linalg.operands import as_matrices, hermitian_part, run_routine
from wengert.ops.decompositions import QR, SVD, Cholesky, Eig, EigH, SingularValues
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice


class EigResult(NamedTuple):
    """The result of `eig` and `eigh`. The eigenvector for `eigenvalues[..., i]` is `eigenvectors[..., :, i]`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """The result of `qr`: `Q` with orthonormal columns, and the upper triangular `R`."""

    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    """The result of `svd`: left singular vectors as columns, singular values, and right singular vectors as rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


@computes_half_in_float32
def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """Return the Cholesky factor of `x`: the lower triangular `L` for which `L @ L.mT.conj()` equals `x`.

    A matrix that is not positive definite gives NaN, where NumPy and PyTorch raise an error.

    Args:
        x: Hermitian matrices of shape `(..., n, n)`. The function uses `(x + x.mT.conj()) / 2`, whereas NumPy reads one
            triangle, so the gradient is Hermitian.
        upper: If True, return the upper triangular factor `L.mT.conj()` instead.

    >>> wg.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    (lower,) = run_routine(Cholesky(), hermitian_part(as_matrices(x, "cholesky", square=True)))
    return lower.mT.conj() if upper else lower


@computes_half_in_float32
def eigh(x: ArrayLike, /) -> EigResult:
    """Return the eigenvalues and eigenvectors of real symmetric or complex Hermitian matrices.

    The derivative of an eigenvector is NaN if its eigenvalue is repeated. The other derivatives are not affected.

    Args:
        x: Matrices of shape `(..., n, n)`. The function uses `(x + x.mT.conj()) / 2`, whereas NumPy reads one triangle.

    Returns:
        A named tuple. `eigenvalues`, of shape `(..., n)`, are real and ascending. `eigenvectors`, of shape
        `(..., n, n)`, has orthonormal columns, each of which is unique only up to its sign or phase.

    >>> x = wg.tensor([[2.0, 1.0], [1.0, 2.0]])
    >>> values, vectors = wg.linalg.eigh(x)
    >>> values
    Tensor([1., 3.], dtype=float32)
    >>> np.allclose(x @ vectors, vectors * values)
    True
    """
    return EigResult(*run_routine(EigH(), hermitian_part(as_matrices(x, "eigh", square=True))))


@computes_half_in_float32
def eigvalsh(x: ArrayLike, /) -> Tensor:
    """Return the ascending eigenvalues of real symmetric or complex Hermitian matrices, as `eigh` does.

    Shape `(..., n, n)` gives shape `(..., n)`.

    >>> wg.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]])
    Tensor([1., 3.], dtype=float32)
    """
    return run_routine(EigH(vectors=False), hermitian_part(as_matrices(x, "eigvalsh", square=True)))[0]


@computes_half_in_float32
def eig(x: ArrayLike, /) -> EigResult:
    """Return the eigenvalues and right eigenvectors of square matrices of shape `(..., n, n)`.

    The derivative is NaN for a defective eigenvalue, and for an eigenvector whose eigenvalue is repeated.

    Returns:
        A named tuple. `eigenvalues`, of shape `(..., n)`, are in no particular order. `eigenvectors`, of shape
        `(..., n, n)`, has columns of norm 1. Unlike in NumPy, both are always complex.

    >>> wg.linalg.eig([[0.0, -1.0], [1.0, 0.0]]).eigenvalues
    Tensor([0.+1.j, 0.-1.j], dtype=complex64)
    """
    return EigResult(*run_routine(Eig(), as_matrices(x, "eig", square=True)))


@computes_half_in_float32
def eigvals(x: ArrayLike, /) -> Tensor:
    """Return the eigenvalues of square matrices, in no particular order. Unlike in NumPy, they are always complex.

    Shape `(..., n, n)` gives shape `(..., n)`.

    >>> wg.linalg.eigvals([[2.0, 1.0], [0.0, 3.0]])
    Tensor([2.+0.j, 3.+0.j], dtype=complex64)
    """
    return run_routine(Eig(vectors=False), as_matrices(x, "eigvals", square=True))[0]


@computes_half_in_float32
def qr(x: ArrayLike, /, mode: str = "reduced") -> QRResult:
    """Factor `x` as `Q @ R`, where `Q` has orthonormal columns and `R` is upper triangular.

    If the columns of `x` are linearly dependent, the derivative is NaN from the first dependent column on.

    Args:
        x: Matrices of shape `(..., m, n)`.
        mode: With "reduced", `Q` has shape `(..., m, k)` and `R` has shape `(..., k, n)`, where `k = min(m, n)`. With
            "complete", they have shapes `(..., m, m)` and `(..., m, n)`.

    >>> q, r = wg.linalg.qr(wg.ones((5, 3)))
    >>> q.shape, r.shape
    ((5, 3), (3, 3))
    """
    as_choice(mode, ("reduced", "complete"), "qr", "mode")
    a = as_matrices(x, "qr")
    return QRResult(*run_routine(QR(a.shape[-2] if mode == "complete" else min(a.shape[-2:])), a))


@computes_half_in_float32
def svd(x: ArrayLike, /, full_matrices: bool = True) -> SVDResult:
    """Return the singular value decomposition of `x`, as a named tuple `(U, S, Vh)`.

    `S` has the `k = min(m, n)` singular values in descending order. The derivative of a singular vector is NaN if its
    singular value is repeated. The other derivatives are not affected.

    Args:
        x: Matrices of shape `(..., m, n)`.
        full_matrices: If True, `U` has shape `(..., m, m)` and `Vh` has shape `(..., n, n)`. If False, they have shapes
            `(..., m, k)` and `(..., k, n)`, and `(U * S[..., None, :]) @ Vh` equals `x`.

    >>> u, s, vh = wg.linalg.svd(wg.ones((5, 3)), full_matrices=False)
    >>> u.shape, s.shape, vh.shape
    ((5, 3), (3,), (3, 3))
    """
    a = as_matrices(x, "svd")
    return SVDResult(*run_routine(SVD(bool(full_matrices), min(a.shape[-2:])), a))


@computes_half_in_float32
def svdvals(x: ArrayLike, /) -> Tensor:
    """Return the singular values of `x` in descending order. Shape `(..., m, n)` gives shape `(..., min(m, n))`.

    >>> wg.linalg.svdvals([[3.0, 0.0], [0.0, -4.0]])
    Tensor([4., 3.], dtype=float32)
    """
    a = as_matrices(x, "svdvals")
    return run_routine(SingularValues(min(a.shape[-2:])), a)[0]
