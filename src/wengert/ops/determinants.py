"""Determinants."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import real_of
from wengert.core.values import ArrayType, Value
from wengert.ops import lapack
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import adjoint
from wengert.ops.cumulative import others
from wengert.ops.decompositions import SVD, Factorisation, SingularValues, Tangents, inverse, only
from wengert.ops.elementwise import not_equal, stop_gradient
from wengert.ops.linear import zeros_like
from wengert.ops.matrices import as_column, as_row, diagonal, epsilon, largest, offsets, product, summed
from wengert.ops.pointwise import cast, conj, imag, join, real, where
from wengert.ops.reductions import all_true
from wengert.ops.routine import Routine
from wengert.ops.shaping import swap_last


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
        """Through the inverse where that is accurate, since it has derivatives of every order."""
        (a,), da = args, only(given)
        values = as_row(SingularValues()(stop_gradient(a))[0])
        is_regular = all_true(values > epsilon(a) ** 0.25 * largest(values), -1, True) & not_equal(
            as_row(as_column(Det()(stop_gradient(a))[0])), 0
        )
        regular = where(is_regular, a, np.eye(a.shape[-1], dtype=a.dtype))
        growth, cofactors = swap_last(product(inverse(regular), da)), self(regular)[0]
        usual = cofactors * as_row(as_column(summed(where(offsets(a) == 0, growth, 0)))) - product(cofactors, growth)
        return [where(is_regular, usual, _singular_tangent(where(is_regular, stop_gradient(a), a), da))]


def _singular_tangent(a: Value, da: Value) -> Value:
    """Between the singular vectors the matrix is diagonal, and there the cofactors' derivative needs no division."""
    u, s, vh = SVD(full=False)(a)
    change = product(product(adjoint(u), da), adjoint(vh))
    is_diagonal = offsets(change) == 0
    without_pair = cast(where(is_diagonal, 0, others(where(is_diagonal, 1, as_row(s)))), u.dtype)
    along = Sum((u.ndim - 1,), keepdims=True)(without_pair * as_row(diagonal(change)))
    inner = where(is_diagonal, along, -without_pair * swap_last(change))
    return as_row(as_column(Det()(u)[0] * Det()(vh)[0])) * product(product(conj(u), inner), conj(vh))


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
