"""The pseudo-inverse and linear least squares.

For an m x n matrix, the jvp rules order their products so that they never form a square matrix of the larger size. In
them, `p` is the pseudo-inverse of `a`, and `da` is the tangent of `a`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.values import ArrayType, Value
from wengert.ops import lapack
from wengert.ops.contraction import adjoint
from wengert.ops.decompositions import Factorization, Tangents
from wengert.ops.elementwise import logical_or
from wengert.ops.linear import zeros_like
from wengert.ops.matrices import as_column, as_row, epsilon, matmul_chain, max_magnitude, nan_unless
from wengert.ops.pointwise import where


@dataclass(slots=True, unsafe_hash=True)
class PInv(Factorization):
    """The pseudo-inverse `(..., n, m)` of a matrix `(..., m, n)`, and its rank `(...)`.

    The second operand, of shape `(...)`, is a relative tolerance: singular values up to that multiple of the largest
    count as zero. The rank is a float, so that it can be NaN after a failure.

    Attributes:
        equilibrate: Whether the columns are scaled to the same norm before the tolerance is applied.
    """

    equilibrate: bool = False

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        a, rtol = args
        p, rank = lapack.pseudo_inverse(a, rtol, self.equilibrate)
        return np.broadcast_to(p, a.mT.shape).astype(a.dtype), np.full(rtol.shape, rank)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        *stack, m, n = args[0].shape
        return [ArrayType((*stack, n, m), args[0].dtype), args[1]]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        a, da = args[0], tangents[0]
        p = results[0]
        rank = as_row(as_column(results[1]))
        if da is None:
            return [None, None]
        if a.shape[-2] < a.shape[-1]:
            return [adjoint(_tall_pinv_tangent(adjoint(a), adjoint(p), rank, adjoint(da))), None]
        return [_tall_pinv_tangent(a, p, rank, da), None]


def _tall_pinv_tangent(a: Value, p: Value, rank: Value, da: Value) -> Value:
    """Return the tangent of the pseudo-inverse of a matrix that has at least as many rows as columns."""
    m, n = a.shape[-2:]
    p_da = matmul_chain(p, da)
    left = matmul_chain(p, adjoint(p), adjoint(da))
    right = matmul_chain(adjoint(p_da), p)
    # At full rank, the projection onto the null space is exactly zero. Computing it would only amplify rounding errors.
    left = where(rank < m, left - matmul_chain(left, a, p), 0)
    right = where(rank < n, right - matmul_chain(p, a, right), 0)
    return nan_unless(_has_constant_rank(a, p, rank), left + right - matmul_chain(p_da, p))


def _has_constant_rank(a: Value, p: Value, rank: Value) -> Value:
    """Return whether the tolerance cut off nothing but rounding errors, which the formulas for the tangents assume."""
    m, n = a.shape[-2:]
    truncated = matmul_chain(a, p, a) if m < n else matmul_chain(a, matmul_chain(p, a))
    return logical_or(rank >= min(m, n), max_magnitude(a - truncated) <= epsilon(a) ** 0.5 * max_magnitude(a))


@dataclass(slots=True, unsafe_hash=True)
class LeastSquares(Factorization):
    """Solves `a @ x = b` in the least squares sense.

    The operands are `a` of shape `(..., m, n)`, `b` of shape `(..., m, k)` and a tolerance.
    The results are `x = pinv(a) @ b`, the residuals `b - a @ x` and the rank. Both products suffer from cancellation,
    so they are part of this op, which computes in double precision.
    The tolerance, the rank and `equilibrate` are as in `PInv`.
    """

    equilibrate: bool

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        a, b, rtol = args
        p, rank = lapack.pseudo_inverse(a, rtol, self.equilibrate)
        x = p @ b
        return x, b - a @ x, np.full(rtol.shape, rank)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        a, b, rtol = args
        return [ArrayType((*b.shape[:-2], a.shape[-1], b.shape[-1]), b.dtype), b, rtol]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        a, b, rtol = args
        x, residuals, _ = results
        da, db, _ = tangents
        p, ranks = PInv(self.equilibrate)(a, rtol)
        residual_change = zeros_like(b) if db is None else db  # the tangent of `b - a @ x` with `x` held fixed
        if da is None:
            dx = matmul_chain(p, residual_change)
        else:
            m, n = a.shape[-2:]
            rank = as_row(as_column(ranks))
            residual_change = residual_change - matmul_chain(da, x)
            # The column space of `a` rotates, which matters only if `b` does not lie in it.
            column_term = where(rank < m, matmul_chain(adjoint(p), matmul_chain(adjoint(da), residuals)), 0)
            # The row space rotates too, which moves the least-norm solution if `a` has a null space.
            row_term = matmul_chain(adjoint(da), matmul_chain(adjoint(p), x))
            dx = matmul_chain(p, residual_change + column_term)
            dx = dx + where(rank < n, row_term - matmul_chain(p, matmul_chain(a, row_term)), 0)
            dx = nan_unless(_has_constant_rank(a, p, rank), dx)
        return [dx, residual_change - matmul_chain(a, dx), None]
