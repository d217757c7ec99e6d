"""Determinants, with derivatives that are also correct for singular matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import real_of
from wengert.core.values import ArrayType, Value
from wengert.ops import lapack
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import adjoint
from wengert.ops.cumulative import product_of_others
from wengert.ops.decompositions import SVD, Factorization, SingularValues, Tangents, inverse, only_tangent
from wengert.ops.elementwise import not_equal, stop_gradient
from wengert.ops.linear import zeros_like
from wengert.ops.matrices import (
    as_column,
    as_row,
    diagonal,
    diagonal_mask,
    epsilon,
    identity_like,
    matmul_chain,
    matrix_sum,
    max_magnitude,
)
from wengert.ops.pointwise import cast, conj, imag, make_complex, real, where
from wengert.ops.reductions import reduce_all
from wengert.ops.routine import Routine
from wengert.ops.shaping import swap_last


@dataclass(slots=True, unsafe_hash=True)
class Det(Routine):
    """The determinant of each matrix: `(..., n, n)` gives `(...)`."""

    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(np.linalg.det(args[0]))]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [ArrayType(args[0].shape[:-2], args[0].dtype)]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        return [matrix_sum(Cofactors()(*args)[0] * only_tangent(tangents))]


@dataclass(slots=True, unsafe_hash=True)
class Cofactors(Factorization):
    """The matrix of cofactors of `(..., n, n)`, which is the derivative of the determinant."""

    def compute(self, *args: np.ndarray) -> np.ndarray:
        return lapack.cofactors(*args)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        """Use the inverse, which has derivatives of every order, for well-conditioned matrices, and else the SVD."""
        (a,) = args
        da = only_tangent(tangents)
        singular_values = as_row(SingularValues(a.shape[-1])(stop_gradient(a))[0])
        is_well_conditioned = reduce_all(
            singular_values > epsilon(a) ** 0.25 * max_magnitude(singular_values), -1, True
        )
        determinant = as_row(as_column(Det()(stop_gradient(a))[0]))
        use_inverse = is_well_conditioned & not_equal(determinant, 0)  # the determinant may have underflowed
        invertible = where(use_inverse, a, identity_like(a))
        relative_change = swap_last(matmul_chain(inverse(invertible), da))
        (cofactors,) = self(invertible)
        trace = as_row(as_column(matrix_sum(where(diagonal_mask(a), relative_change, 0))))
        by_inverse = cofactors * trace - matmul_chain(cofactors, relative_change)
        by_svd = _cofactors_tangent_by_svd(where(use_inverse, stop_gradient(a), a), da)
        return [where(use_inverse, by_inverse, by_svd)]


def _cofactors_tangent_by_svd(a: Value, da: Value) -> Value:
    """Return the tangent of the cofactors of `a`, which may be singular.

    In the basis of its singular vectors `a` is diagonal, and the tangent of a diagonal matrix's cofactors needs no
    division.
    """
    u, s, vh = SVD(full=False, k=a.shape[-1])(a)
    projected = matmul_chain(matmul_chain(adjoint(u), da), adjoint(vh))
    is_diagonal = diagonal_mask(projected)
    # At [i, j], the product of all singular values except numbers i and j.
    without_pair = cast(where(is_diagonal, 0, product_of_others(where(is_diagonal, 1, as_row(s)))), u.dtype)
    diagonal_tangent = Sum((u.ndim - 1,), keepdims=True)(without_pair * as_row(diagonal(projected)))
    tangent = where(is_diagonal, diagonal_tangent, -without_pair * swap_last(projected))
    return as_row(as_column(Det()(u)[0] * Det()(vh)[0])) * matmul_chain(matmul_chain(conj(u), tangent), conj(vh))


@dataclass(slots=True, unsafe_hash=True)
class SlogDet(Routine):
    """The sign and the log of the absolute value of the determinant: `(..., n, n)` gives two results `(...)`."""

    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(x) for x in np.linalg.slogdet(args[0])]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        ((shape, dtype),) = args
        return [ArrayType(shape[:-2], dtype), ArrayType(shape[:-2], real_of(dtype))]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        log_det_tangent = matrix_sum(swap_last(inverse(args[0])) * only_tangent(tangents))
        sign_tangent = (
            results[0] * make_complex(zeros_like(results[1]), imag(log_det_tangent))
            if log_det_tangent.dtype.kind == "c"
            else None
        )
        return [sign_tangent, real(log_det_tangent)]
