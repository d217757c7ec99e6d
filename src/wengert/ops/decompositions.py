"""Linear systems and matrix factorisations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import complex_of, real_of
from wengert.core.op import Cotangent, MaskedCotangent
from wengert.core.values import ArrayType, Value, type_of
from wengert.ops import elementwise as ew, lapack
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.contraction import adjoint
from wengert.ops.cotangents import dense, resolve
from wengert.ops.cumulative import cumsum
from wengert.ops.extrema import ArgMax, Max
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
    nan_unless,
    noise,
    offsets,
    product,
    rows,
    safe_reciprocal,
    selected,
)
from wengert.ops.pointwise import cast, conj, imag, join, real, restricted, where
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
        return {"lower": lapack.solve_lower, "upper": lapack.solve_upper, "full": np.linalg.solve}[self.form](*args)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [args[1]]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], given: Tangents) -> list[Value | None]:
        da, db = given
        first, *rest = [x for x in (db, None if da is None else -product(da, results[0])) if x is not None]
        return list(self(args[0], sum(rest, first)))

    def cotangents(self, args: Sequence[Value], results: Sequence[Value], g: Cotangent) -> Sequence[Cotangent]:
        g, (x,) = resolve(g, with_mask=True), results
        (by_b,) = Solve({"lower": "upper", "upper": "lower"}.get(self.form, "full"))(adjoint(args[0]), dense(g))
        if not isinstance(g, MaskedCotangent):
            return [-product(by_b, adjoint(x)), by_b]
        used = restricted(by_b, selected(g, -2))  # each column is a system of its own
        return [MaskedCotangent(-product(used.value, adjoint(where(used.mask, x, 0))), selected(g, -2, -1)), used]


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
        return [product(lower, where(above < 0, inner, where(above == 0, 0.5 * inner, 0)))]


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
        inner = product(adjoint(v), product(only(given), v))
        if not self.vectors:
            return [real(diagonal(inner))]
        dv = product(v, cast(inverse_gaps(w), v.dtype) * inner)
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
        if not v.shape[-1]:
            return [None] * len(results)
        inner = product(_left_eigenvectors(cast(args[0], v.dtype), w, v), product(cast(only(given), v.dtype), v))
        if not self.vectors:
            return [diagonal(inner)]
        free, down = product(v, inverse_gaps(w) * inner), Sum((v.ndim - 2,), keepdims=True)
        # Each vector keeps its length of 1, and its largest entry stays real.
        is_largest = ew.equal(ArgMax(down.axes, keepdims=True)(magnitude(v)), np.arange(v.shape[-1])[:, None])
        turn = imag(down(where(is_largest, free, 0)) / down(where(is_largest, v, 0)))
        return [diagonal(inner), free - v * join(real(down(conj(v) * free)), turn)]


def _left_eigenvectors(a: Value, w: Value, v: Value) -> Value:
    """As rows, NaN for a defective eigenvalue. That makes the inverse unreliable, so the other rows are checked."""
    left, across = inverse(v), Max((v.ndim - 1,), keepdims=True)
    sizes, limit = across(magnitude(left)), epsilon(v) ** -0.75
    errors = across(magnitude(product(left, a) - as_column(w) * left))
    is_checked = (sizes < limit) & (errors <= epsilon(v) ** 0.75 * sizes * largest(a))
    return nan_unless((largest(left) < limit) | is_checked, left)


def _completed(basis: Value, change: Value) -> Value:
    """The tangent of an orthonormal `basis`, from that of its first columns. The others turn as little as they can."""
    known = change.shape[-1]
    if known == basis.shape[-1]:
        return change
    rest = -product(columns(basis, 0, known), product(adjoint(change), columns(basis, known)))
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
        inner = product(adjoint(u), product(da, v))
        sums = safe_reciprocal(as_row(s) + as_column(s), scale)
        sums = sums if u.dtype.kind == "c" else where(offsets(sums) == 0, 0, sums)
        shared = 0.5 * (inner + adjoint(inner)) * cast(inverse_gaps(s), u.dtype)
        opposed = 0.5 * (inner - adjoint(inner)) * cast(sums, u.dtype)
        du, dv = product(u, shared + opposed), product(v, shared - opposed)
        by_size = cast(safe_reciprocal(as_row(s), scale), u.dtype)
        if m > k:
            du = du + (product(da, v) - product(u, inner)) * by_size
        if n > k:
            dv = dv + (product(adjoint(da), u) - product(v, adjoint(inner))) * by_size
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
        return [real(Sum((u.ndim - 2,))(conj(u) * product(only(given), adjoint(vh))))]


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
        above = offsets(r)
        # A column that depends on earlier ones has no derivative, nor has any after it. Those before it keep theirs.
        is_lost = as_row(magnitude(diagonal(r))) <= noise(r) * Sum((r.ndim - 2,), keepdims=True)(magnitude(r))
        is_kept = ~cumsum(is_lost)
        regular = where(is_kept, r, np.eye(k, dtype=r.dtype))
        scaled = adjoint(Solve("lower")(adjoint(regular), adjoint(columns(da, 0, k)))[0])
        inner = product(adjoint(q), scaled)
        lower = where(above < 0, inner, where(above == 0, 0.5 * inner, 0))
        dq = nan_unless(is_kept, scaled + product(q, lower - adjoint(lower) - inner))
        dr = product(adjoint(dq), a) + product(adjoint(q), da)
        dr = where(offsets(dr) >= 0, dr, 0)
        if results[1].shape[-2] > k:
            dr = concat([dr, zeros_like(rows(results[1], k))], a.ndim - 2)
        return [_completed(results[0], dq), dr]
