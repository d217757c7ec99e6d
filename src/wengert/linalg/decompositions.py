"""Factorisations. One that fails gives NaN for that matrix alone."""

from typing import NamedTuple

from wengert.arrays.precision import rounded_once
from wengert.linalg.operands import hermitian_part, matrices, run
from wengert.ops.decompositions import QR, SVD, Cholesky, Eig, EigH, SingularValues
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@rounded_once
def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` whose `L @ L.mT.conj()` is the Hermitian part of `x`; with `upper`, its adjoint."""
    (lower,) = run(Cholesky(), hermitian_part(matrices(x, "cholesky", square=True)))
    return lower.mT.conj() if upper else lower


@rounded_once
def eigh(x: ArrayLike, /) -> EigResult:
    """The rising eigenvalues of the Hermitian part of `x`, and its eigenvectors as columns."""
    return EigResult(*run(EigH(), hermitian_part(matrices(x, "eigh", square=True))))


@rounded_once
def eigvalsh(x: ArrayLike, /) -> Tensor:
    """The rising eigenvalues of the Hermitian part of `x`."""
    return run(EigH(vectors=False), hermitian_part(matrices(x, "eigvalsh", square=True)))[0]


@rounded_once
def eig(x: ArrayLike, /) -> EigResult:
    """The eigenvalues, and the right eigenvectors as columns of length 1. Both are complex."""
    return EigResult(*run(Eig(), matrices(x, "eig", square=True)))


@rounded_once
def eigvals(x: ArrayLike, /) -> Tensor:
    """The eigenvalues, as complex numbers."""
    return run(Eig(vectors=False), matrices(x, "eigvals", square=True))[0]


@rounded_once
def qr(x: ArrayLike, /, mode: str = "reduced") -> QRResult:
    """`Q` with orthonormal columns and upper triangular `R`, whose product is `x`. With "complete", `Q` is square."""
    as_choice(mode, ("reduced", "complete"), "qr", "mode")
    return QRResult(*run(QR(mode == "complete"), matrices(x, "qr")))


@rounded_once
def svd(x: ArrayLike, /, full_matrices: bool = True) -> SVDResult:
    """`U`, the falling singular values `S`, and `Vh`. Without `full_matrices`, `(U * S) @ Vh` is `x`."""
    return SVDResult(*run(SVD(bool(full_matrices)), matrices(x, "svd")))


@rounded_once
def svdvals(x: ArrayLike, /) -> Tensor:
    """The falling singular values."""
    return run(SingularValues(), matrices(x, "svdvals"))[0]
