"""The pseudo-inverse and least squares. Their tangents form no matrix that is square in the longer side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.values import ArrayType, Value
from wengert.ops import lapack
from wengert.ops.contraction import adjoint
from wengert.ops.decompositions import Factorisation, Tangents
from wengert.ops.elementwise import logical_or
from wengert.ops.linear import zeros_like
from wengert.ops.matrices import as_column, as_row, epsilon, largest, nan_unless, product
from wengert.ops.pointwise import where


@dataclass(slots=True, unsafe_hash=True)
class PInv(Factorisation):
    """The pseudo-inverse of the first argument, and its rank as a float, which is NaN after a failure.

    The second argument is the relative size below which a singular value is 0. If the op `balances`, these are the
    singular values after scaling the columns to one size.
    """

    balances: bool = False

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        a, rtol = args
        p, rank = lapack.pseudo_inverse(a, rtol, self.balances)
        return np.broadcast_to(p, a.mT.shape).astype(a.dtype), np.full(rtol.shape, rank)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        *stack, m, n = args[0].shape
        return [ArrayType((*stack, n, m), args[0].dtype), args[1]]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        a, p, rank, da = args[0], results[0], as_row(as_column(results[1])), given[0]
        if da is None:
            return [None, None]
        if a.shape[-2] < a.shape[-1]:
            return [adjoint(_tall_tangent(adjoint(a), adjoint(p), rank, adjoint(da))), None]
        return [_tall_tangent(a, p, rank, da), None]


def _tall_tangent(a: Value, p: Value, rank: Value, da: Value) -> Value:
    (m, n), growth = a.shape[-2:], product(p, da)
    left, right = product(p, adjoint(p), adjoint(da)), product(adjoint(growth), p)
    # At full rank a projection vanishes, and computing it would only magnify rounding.
    left = where(rank < m, left - product(left, a, p), 0)
    right = where(rank < n, right - product(p, a, right), 0)
    return nan_unless(_has_constant_rank(a, p, rank), left + right - product(growth, p))


def _has_constant_rank(a: Value, p: Value, rank: Value) -> Value:
    """The formulas for the tangents do not hold if more than rounding was cut off."""
    m, n = a.shape[-2:]
    kept = product(a, p, a) if m < n else product(a, product(p, a))
    return logical_or(rank >= min(m, n), largest(a - kept) <= epsilon(a) ** 0.5 * largest(a))


@dataclass(slots=True, unsafe_hash=True)
class LeastSquares(Factorisation):
    """From `a`, `b` and the tolerance of `PInv` to `x = pinv(a) @ b`, the residuals `b - a @ x`, and the rank.

    Both products cancel, so they are part of the routine, where they run in double precision.
    """

    balances: bool

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        a, b, rtol = args
        p, rank = lapack.pseudo_inverse(a, rtol, self.balances)
        x = p @ b
        return x, b - a @ x, np.full(rtol.shape, rank)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        a, b, rtol = args
        return [ArrayType((*b.shape[:-2], a.shape[-1], b.shape[-1]), b.dtype), b, rtol]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        (a, b, rtol), (x, residuals, _), (da, db, _) = args, results, given
        p, ranks = PInv(self.balances)(a, rtol)
        change = zeros_like(b) if db is None else db
        if da is None:
            dx = product(p, change)
        else:
            (m, n), rank, change = a.shape[-2:], as_row(as_column(ranks)), change - product(da, x)
            tilt = where(rank < m, product(adjoint(p), product(adjoint(da), residuals)), 0)
            turn = product(adjoint(da), product(adjoint(p), x))
            dx = product(p, change + tilt) + where(rank < n, turn - product(p, product(a, turn)), 0)
            dx = nan_unless(_has_constant_rank(a, p, rank), dx)
        return [dx, change - product(a, dx), None]
