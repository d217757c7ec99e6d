"""Determinants and the pseudo-inverse."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import real_of
from wengert.core.values import ArrayType, Value
from wengert.ops import lapack
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import adjoint, matmul
from wengert.ops.cumulative import others
from wengert.ops.factoring import SVD, Factorisation, Tangents, inverse, only
from wengert.ops.linear import zeros_like
from wengert.ops.matrices import as_row, diagonal, epsilon, largest, offsets, summed
from wengert.ops.pointwise import cast, conj, imag, join, real, where
from wengert.ops.routine import Routine
from wengert.ops.shaping import reshape, swap_last


@dataclass(slots=True, unsafe_hash=True)
class Det(Routine):
    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(np.linalg.det(args[0]))]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [ArrayType(args[0].shape[:-2], args[0].dtype)]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        return [summed(Cofactors()(*args)[0] * only(given))]


@dataclass(slots=True, unsafe_hash=True)
class Cofactors(Factorisation):
    def compute(self, *args: np.ndarray) -> np.ndarray:
        return lapack.cofactors(*args)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        """Between the singular vectors the matrix is diagonal, and there the derivative needs no division."""
        u, s, vh = SVD(full=False)(*args)
        change = matmul(matmul(adjoint(u), only(given)), adjoint(vh))
        is_diagonal = offsets(change) == 0
        without_pair = cast(where(is_diagonal, 0, others(where(is_diagonal, 1, as_row(s)))), u.dtype)
        along = Sum((u.ndim - 1,), keepdims=True)(without_pair * as_row(diagonal(change)))
        inner = where(is_diagonal, along, -without_pair * swap_last(change))
        phase = Det()(u)[0] * Det()(vh)[0]
        return [reshape(phase, (*phase.shape, 1, 1)) * matmul(matmul(conj(u), inner), conj(vh))]


@dataclass(slots=True, unsafe_hash=True)
class SlogDet(Routine):
    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(x) for x in np.linalg.slogdet(args[0])]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        ((shape, dtype),) = args
        return [ArrayType(shape[:-2], dtype), ArrayType(shape[:-2], real_of(dtype))]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        growth = summed(swap_last(inverse(args[0])) * only(given))
        turn = results[0] * join(zeros_like(results[1]), imag(growth)) if growth.dtype.kind == "c" else None
        return [turn, real(growth)]


@dataclass(slots=True, unsafe_hash=True)
class PInv(Factorisation):
    """The pseudo-inverse of the first argument. The second is the relative size below which a singular value is 0."""

    def compute(self, *args: np.ndarray) -> np.ndarray:
        return np.linalg.pinv(args[0], args[1])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        *stack, m, n = args[0].shape
        return [ArrayType((*stack, n, m), args[0].dtype)]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        a, (p,), da = args[0], results, given[0]
        if da is None:
            return [None]
        left, right = matmul(matmul(p, adjoint(p)), adjoint(da)), matmul(adjoint(da), matmul(adjoint(p), p))
        change = left - matmul(matmul(left, a), p) + right - matmul(p, matmul(a, right)) - matmul(matmul(p, da), p)
        # The formula is that for a constant rank. It does not hold if more than rounding was cut off.
        is_exact = largest(a - matmul(matmul(a, p), a)) <= epsilon(a) ** 0.5 * largest(a)
        return [change * where(is_exact, np.ones((), a.dtype), np.nan)]
