"""Linear systems and matrix factorisations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import complex_of, real_of
from wengert.core.values import ArrayType, Value, type_of
from wengert.ops import elementwise as ew, lapack
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.contraction import adjoint, matmul
from wengert.ops.extrema import ArgMax
from wengert.ops.linear import zeros_like
from wengert.ops.matrices import (
    as_column,
    as_row,
    columns,
    diagonal,
    epsilon,
    inverse_gaps,
    largest,
    magnitude,
    noise,
    offsets,
    rows,
    safe_reciprocal,
)
from wengert.ops.pointwise import cast, conj, imag, join, real, where
from wengert.ops.routine import Routine
from wengert.ops.slicing import concat

Tangents = Sequence[Value | None]


def only(given: Tangents) -> Value:
    assert given[0] is not None
    return given[0]


class Factorisation(Routine):
    """A routine that can fail, and then gives NaN for that matrix."""

    __slots__ = ()

    def compute(self, *args: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        raise NotImplementedError

    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return lapack.each_matrix(self.compute, args, self.infer([type_of(x) for x in args]))


@dataclass(slots=True, unsafe_hash=True)
class Solve(Factorisation):
    """The x for which `a @ x = b`. The `form` of `a` is "full", or "lower" or "upper" if the rest of it is zero."""

    form: str = "full"

    def describe(self) -> str:
        return f"solve[{self.form}]"

    def compute(self, *args: np.ndarray) -> np.ndarray:
        a, b = args
        if self.form == "lower":
            return lapack.solve_upper(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]
        return lapack.solve_upper(a, b) if self.form == "upper" else np.linalg.solve(a, b)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [args[1]]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        da, db = given
        first, *rest = [x for x in (db, None if da is None else -matmul(da, results[0])) if x is not None]
        return list(self(args[0], sum(rest, first)))

    def cotangents(self, args: Sequence[Value], results: Sequence[Value], g: Value) -> list[Value]:
        (by_b,) = Solve({"lower": "upper", "upper": "lower"}.get(self.form, "full"))(adjoint(args[0]), g)
        return [-matmul(by_b, adjoint(results[0])), by_b]


def inverse(a: Value) -> Value:
    return Solve()(a, broadcast(np.eye(a.shape[-1], dtype=a.dtype), a.shape))[0]


@dataclass(slots=True, unsafe_hash=True)
class Cholesky(Factorisation):
    def compute(self, *args: np.ndarray) -> np.ndarray:
        return np.linalg.cholesky(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        (lower,), solve = results, Solve("lower")
        (inner,) = solve(lower, adjoint(solve(lower, only(given))[0]))
        above = offsets(lower)
        return [matmul(lower, where(above < 0, inner, where(above == 0, 0.5 * inner, 0)))]


def _in_phase(bases: list[Value], changes: list[Value]) -> list[Value]:
    """Complex vectors may turn in phase together. Those of the first basis have a real first entry, which stays so."""
    if bases[0].dtype.kind != "c" or not bases[0].size:
        return changes
    first = real(rows(bases[0], 0, 1))
    is_fixed = abs(first) > epsilon(first) ** 0.5
    turn = where(is_fixed, imag(rows(changes[0], 0, 1)) / first, 0)
    return [change - basis * join(zeros_like(turn), turn) for basis, change in zip(bases, changes, strict=True)]


@dataclass(slots=True, unsafe_hash=True)
class EigH(Factorisation):
    vectors: bool = True

    def compute(self, *args: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        return np.linalg.eigh(args[0]) if self.vectors else np.linalg.eigvalsh(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        (a,) = args
        return [ArrayType(a.shape[:-1], real_of(a.dtype)), *[a] * self.vectors]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        w, v = results if self.vectors else EigH()(*args)
        inner = matmul(adjoint(v), matmul(only(given), v))
        if not self.vectors:
            return [real(diagonal(inner))]
        dv = matmul(v, cast(inverse_gaps(w), v.dtype) * inner)
        return [real(diagonal(inner)), *_in_phase([v], [dv])]


@dataclass(slots=True, unsafe_hash=True)
class Eig(Factorisation):
    vectors: bool = True

    def compute(self, *args: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        return np.linalg.eig(args[0]) if self.vectors else np.linalg.eigvals(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        shape, dtype = args[0].shape, complex_of(args[0].dtype)
        return [ArrayType(shape[:-1], dtype), *[ArrayType(shape, dtype)] * self.vectors]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        w, v = results if self.vectors else Eig()(*args)
        left = inverse(v)
        left = left * where(largest(left) < epsilon(v) ** -0.75, np.ones((), v.dtype), np.nan)  # a defective matrix
        inner = matmul(left, matmul(cast(only(given), v.dtype), v))
        if not self.vectors or not v.shape[-1]:
            return [diagonal(inner), *[None] * self.vectors]
        free, down = matmul(v, inverse_gaps(w) * inner), Sum((v.ndim - 2,), keepdims=True)
        # Each vector keeps its length of 1, and its largest entry stays real.
        is_largest = ew.equal(ArgMax(down.axes, keepdims=True)(magnitude(v)), np.arange(v.shape[-1])[:, None])
        turn = imag(down(where(is_largest, free, 0)) / down(where(is_largest, v, 0)))
        return [diagonal(inner), free - v * join(real(down(conj(v) * free)), turn)]


def _completed(basis: Value, change: Value) -> Value:
    """The tangent of an orthonormal `basis`, from that of its first columns. The others turn as little as they can."""
    known = change.shape[-1]
    if known == basis.shape[-1]:
        return change
    rest = -matmul(columns(basis, 0, known), matmul(adjoint(change), columns(basis, known)))
    return concat([change, rest], basis.ndim - 1)


@dataclass(slots=True, unsafe_hash=True)
class SVD(Factorisation):
    full: bool

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        return lapack.svd(args[0], self.full)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        (*stack, m, n), dtype = args[0]
        k = min(m, n)
        u, vh = ((m, m), (n, n)) if self.full else ((m, k), (k, n))
        return [ArrayType((*stack, *u), dtype), ArrayType((*stack, k), real_of(dtype)), ArrayType((*stack, *vh), dtype)]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        da, s, (m, n) = only(given), results[1], args[0].shape[-2:]
        k, scale = min(m, n), largest(as_row(s))
        u, v = columns(results[0], 0, k), adjoint(rows(results[2], 0, k))
        inner = matmul(adjoint(u), matmul(da, v))
        sums = safe_reciprocal(as_row(s) + as_column(s), scale)
        sums = sums if u.dtype.kind == "c" else where(offsets(sums) == 0, 0, sums)
        shared = 0.5 * (inner + adjoint(inner)) * cast(inverse_gaps(s), u.dtype)
        opposed = 0.5 * (inner - adjoint(inner)) * cast(sums, u.dtype)
        du, dv = matmul(u, shared + opposed), matmul(v, shared - opposed)
        by_size = cast(safe_reciprocal(as_row(s), scale), u.dtype)
        if m > k:
            du = du + (matmul(da, v) - matmul(u, inner)) * by_size
        if n > k:
            dv = dv + (matmul(adjoint(da), u) - matmul(v, adjoint(inner))) * by_size
        dv, du = _in_phase([v, u], [dv, du])
        return [_completed(results[0], du), real(diagonal(inner)), adjoint(_completed(adjoint(results[2]), dv))]


@dataclass(slots=True, unsafe_hash=True)
class SingularValues(Factorisation):
    def compute(self, *args: np.ndarray) -> np.ndarray:
        return np.linalg.svdvals(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return SVD(full=False).infer(args)[1:2]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        u, _, vh = SVD(full=False)(*args)
        return [real(Sum((u.ndim - 2,))(conj(u) * matmul(only(given), adjoint(vh))))]


@dataclass(slots=True, unsafe_hash=True)
class QR(Factorisation):
    complete: bool

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        return np.linalg.qr(args[0], "complete" if self.complete else "reduced")

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        (*stack, m, n), dtype = args[0]
        k = m if self.complete else min(m, n)
        return [ArrayType((*stack, m, k), dtype), ArrayType((*stack, k, n), dtype)]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        a, da, k = args[0], only(given), min(args[0].shape[-2:])
        q, r = columns(results[0], 0, k), columns(rows(results[1], 0, k), 0, k)
        is_lost = (offsets(r) == 0) & (
            magnitude(r) <= noise(r) * Sum((r.ndim - 2,), keepdims=True)(magnitude(r))
        )  # the columns are dependent
        scaled = adjoint(Solve("lower")(adjoint(where(is_lost, 0, r)), adjoint(columns(da, 0, k)))[0])
        inner, above = matmul(adjoint(q), scaled), offsets(r)
        lower = where(above < 0, inner, where(above == 0, 0.5 * inner, 0))
        turn = lower - adjoint(lower)
        dq, dr = scaled + matmul(q, turn - inner), where(above >= 0, matmul(inner - turn, r), 0)
        if a.shape[-1] > k:
            dr = concat([dr, matmul(adjoint(dq), columns(a, k)) + matmul(adjoint(q), columns(da, k))], a.ndim - 1)
        if results[1].shape[-2] > k:
            dr = concat([dr, zeros_like(rows(results[1], k))], a.ndim - 2)
        return [_completed(results[0], dq), dr]
