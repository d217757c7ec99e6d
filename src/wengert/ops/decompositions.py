"""Linear solves and matrix factorizations, with their jvp rules. Every op works on a stack of matrices.

In the rules, `da` is the tangent of `a`, `w` and `v` are eigenvalues and eigenvectors, and `projected` is `da`
expressed in the basis of the factors. A tangent that does not exist, such as that of an eigenvector with a repeated
eigenvalue, is NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import complex_of, real_of
from wengert.core.values import ArrayType, Value, type_of
from wengert.ops import elementwise as ew, lapack
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.contraction import adjoint
from wengert.ops.cotangents import resolve, to_dense
from wengert.ops.cumulative import cumsum
from wengert.ops.extrema import ArgMax, Max
from wengert.ops.linear import zeros_like
from wengert.ops.matrices import (
    any_selected,
    as_column,
    as_row,
    diagonal,
    diagonal_mask,
    diagonal_offsets,
    epsilon,
    factorization_error,
    identity_like,
    inverse_gaps,
    magnitude,
    matmul_chain,
    max_magnitude,
    nan_unless,
    safe_reciprocal,
    slice_columns,
    slice_rows,
)
from wengert.ops.ordering import iota
from wengert.ops.pointwise import cast, conj, imag, make_complex, mask_cotangent, real, where
from wengert.ops.routine import Routine
from wengert.ops.slicing import concat

Tangents = Sequence[Value | None]


def only_tangent(tangents: Tangents) -> Value:
    """Return the tangent of an op's only operand, which is never None when the jvp rule is called."""
    assert tangents[0] is not None
    return tangents[0]


class Factorization(Routine):
    """A LAPACK routine that can fail. A failure gives NaN results for that matrix of the stack alone."""

    __slots__ = ()

    def compute(self, *args: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        """Compute the results in NumPy, for a stack or a single matrix. This may raise `LinAlgError`."""
        raise NotImplementedError

    def evaluate(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return lapack.map_matrices(self.compute, args, self.infer([type_of(x) for x in args]))


@dataclass(slots=True, unsafe_hash=True)
class Solve(Factorization):
    """Solves `a @ x = b`, for `a` of shape `(..., n, n)` and `b` and `x` of shape `(..., n, k)`.

    Attributes:
        form: "full" for a general `a`, or "lower" or "upper" for a triangular `a` whose other triangle holds zeros.
    """

    form: str = "full"

    def describe(self) -> str:
        return f"solve[{self.form}]"

    def compute(self, *args: np.ndarray) -> np.ndarray:
        return {"lower": lapack.solve_lower, "upper": lapack.solve_upper, "full": np.linalg.solve}[self.form](*args)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [args[1]]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        da, db = tangents
        terms = [] if db is None else [db]
        if da is not None:
            terms.append(-matmul_chain(da, results[0]))
        return list(self(args[0], sum(terms[1:], terms[0])))

    def cotangents(self, args: Sequence[Value], results: Sequence[Value], g: Cotangent) -> Sequence[Cotangent]:
        (x,) = results
        g = resolve(g, with_mask=True)
        adjoint_form = {"lower": "upper", "upper": "lower"}.get(self.form, "full")
        (b_cotangent,) = Solve(adjoint_form)(adjoint(args[0]), to_dense(g))
        if not isinstance(g, MaskedCotangent):
            return [-matmul_chain(b_cotangent, adjoint(x)), b_cotangent]
        # The mask marks the elements of `x` that `where` or an index has selected. Each column of `b` is a separate
        # system, so a column with no selected element contributes nothing.
        masked_b = mask_cotangent(b_cotangent, any_selected(g, -2))
        a_cotangent = -matmul_chain(masked_b.value, adjoint(where(masked_b.mask, x, 0)))
        return [MaskedCotangent(a_cotangent, any_selected(g, -2, -1)), masked_b]


def inverse(a: Value) -> Value:
    return Solve()(a, broadcast(identity_like(a), a.shape))[0]


@dataclass(slots=True, unsafe_hash=True)
class Cholesky(Factorization):
    """The lower triangular `l` with `l @ adjoint(l) = a`, for a positive definite `a` of shape `(..., n, n)`."""

    def compute(self, *args: np.ndarray) -> np.ndarray:
        return np.linalg.cholesky(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        (lower,) = results
        solve = Solve("lower")
        (projected,) = solve(lower, adjoint(solve(lower, only_tangent(tangents))[0]))
        return [matmul_chain(lower, _lower_half(projected))]


def _lower_half(a: Value) -> Value:
    """Return the lower triangle of each matrix, with its diagonal halved."""
    return where(diagonal_offsets(a) < 0, a, where(diagonal_mask(a), 0.5 * a, 0))


def _fix_phase_tangents(bases: list[Value], tangents: list[Value]) -> list[Value]:
    """Correct the `tangents` of complex `bases` so that the first row of `bases[0]` stays real.

    A complex eigenvector, or a pair of singular vectors, is defined only up to a phase. The primal results choose the
    phase that makes the first entry real, and the tangents must follow the same choice.
    """
    if bases[0].dtype.kind != "c" or not bases[0].size:
        return tangents
    first = real(slice_rows(bases[0], 0, 1))
    has_phase = abs(first) > epsilon(first) ** 0.5
    phase_rate = where(has_phase, imag(slice_rows(tangents[0], 0, 1)) / first, 0)
    return [
        tangent - basis * make_complex(zeros_like(phase_rate), phase_rate)
        for basis, tangent in zip(bases, tangents, strict=True)
    ]


@dataclass(slots=True, unsafe_hash=True)
class EigH(Factorization):
    """The eigendecomposition of a Hermitian matrix `(..., n, n)`.

    The results are the ascending eigenvalues `(..., n)` and, if `vectors` is set, the eigenvectors as the columns of
    `(..., n, n)`.
    """

    vectors: bool = True

    def compute(self, *args: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        return np.linalg.eigh(args[0]) if self.vectors else np.linalg.eigvalsh(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        (a,) = args
        eigenvalues = ArrayType(a.shape[:-1], real_of(a.dtype))
        return [eigenvalues, a] if self.vectors else [eigenvalues]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        w, v = results if self.vectors else EigH()(*args)
        projected = matmul_chain(adjoint(v), matmul_chain(only_tangent(tangents), v))
        if not self.vectors:
            return [real(diagonal(projected))]
        dv = matmul_chain(v, cast(inverse_gaps(w), v.dtype) * projected)
        return [real(diagonal(projected)), *_fix_phase_tangents([v], [dv])]


@dataclass(slots=True, unsafe_hash=True)
class Eig(Factorization):
    """The eigendecomposition of a general matrix `(..., n, n)`.

    The results, which are always complex, are the eigenvalues `(..., n)` and, if `vectors` is set, the right
    eigenvectors as the columns of `(..., n, n)`.
    """

    vectors: bool = True

    def compute(self, *args: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        return np.linalg.eig(args[0]) if self.vectors else np.linalg.eigvals(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        shape, dtype = args[0].shape, complex_of(args[0].dtype)
        eigenvalues = ArrayType(shape[:-1], dtype)
        return [eigenvalues, ArrayType(shape, dtype)] if self.vectors else [eigenvalues]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        w, v = results if self.vectors else Eig()(*args)
        if not v.shape[-1]:
            return [None] * len(results)
        left = _left_eigenvectors(cast(args[0], v.dtype), w, v)
        projected = matmul_chain(left, matmul_chain(cast(only_tangent(tangents), v.dtype), v))
        if not self.vectors:
            return [diagonal(projected)]
        dv = matmul_chain(v, inverse_gaps(w) * projected)
        column_sum = Sum((v.ndim - 2,), keepdims=True)
        # LAPACK gives each vector a length of 1 and a real largest entry. Correct `dv` so that both stay true.
        is_largest = ew.equal(ArgMax(column_sum.axes, keepdims=True)(magnitude(v)), iota((v.shape[-1], 1)))
        phase_rate = imag(column_sum(where(is_largest, dv, 0)) / column_sum(where(is_largest, v, 0)))
        return [diagonal(projected), dv - v * make_complex(real(column_sum(conj(v) * dv)), phase_rate)]


def _left_eigenvectors(a: Value, w: Value, v: Value) -> Value:
    """Return the left eigenvectors of `a` as rows, given its eigenvalues `w` and right eigenvectors `v`.

    They are the rows of the inverse of `v`. A defective eigenvalue makes `v` nearly singular and the inverse
    unreliable. In that case a row is kept only if it satisfies the eigenvector equation, and is otherwise NaN.
    """
    left = inverse(v)
    row_max = Max((v.ndim - 1,), keepdims=True)
    sizes = row_max(magnitude(left))
    size_limit = epsilon(v) ** -0.75
    errors = row_max(magnitude(matmul_chain(left, a) - as_column(w) * left))
    is_accurate = (sizes < size_limit) & (errors <= epsilon(v) ** 0.75 * sizes * max_magnitude(a))
    return nan_unless((max_magnitude(left) < size_limit) | is_accurate, left)


def _complete_basis_tangent(basis: Value, tangent: Value) -> Value:
    """Return the tangent of the orthonormal `basis`, given the `tangent` of its first columns.

    The other columns are not unique. They get the smallest tangent that keeps the basis orthonormal.
    """
    count = tangent.shape[-1]
    if count == basis.shape[-1]:
        return tangent
    other_columns = -matmul_chain(
        slice_columns(basis, 0, count), matmul_chain(adjoint(tangent), slice_columns(basis, count))
    )
    return concat([tangent, other_columns], basis.ndim - 1)


@dataclass(slots=True, unsafe_hash=True)
class SVD(Factorization):
    """The singular value decomposition `u, s, vh` of a matrix `(..., m, n)`.

    `s` is `(..., k)`. If `full` is set, `u` and `vh` are square; otherwise they are `(..., m, k)` and `(..., k, n)`.

    Attributes:
        k: `min(m, n)`. It is a field because the compiler cannot tell which of two symbolic sizes is smaller.
    """

    full: bool
    k: int

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        return lapack.svd(args[0], self.full)

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        (*stack, m, n), dtype = args[0]
        k = self.k
        u, vh = ((m, m), (n, n)) if self.full else ((m, k), (k, n))
        return [ArrayType((*stack, *u), dtype), ArrayType((*stack, k), real_of(dtype)), ArrayType((*stack, *vh), dtype)]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        da = only_tangent(tangents)
        s = results[1]
        m, n = args[0].shape[-2:]
        k = self.k
        scale = max_magnitude(as_row(s))
        u, v = slice_columns(results[0], 0, k), adjoint(slice_rows(results[2], 0, k))
        projected = matmul_chain(adjoint(u), matmul_chain(da, v))
        inverse_sums = safe_reciprocal(as_row(s) + as_column(s), scale)
        if u.dtype.kind != "c":  # a real skew-symmetric matrix has a zero diagonal, even where `s` is 0
            inverse_sums = where(diagonal_mask(inverse_sums), 0, inverse_sums)
        hermitian_part = 0.5 * (projected + adjoint(projected)) * cast(inverse_gaps(s), u.dtype)
        skew_part = 0.5 * (projected - adjoint(projected)) * cast(inverse_sums, u.dtype)
        du, dv = matmul_chain(u, hermitian_part + skew_part), matmul_chain(v, hermitian_part - skew_part)
        inverse_s = cast(safe_reciprocal(as_row(s), scale), u.dtype)
        if m > k:
            du = du + (matmul_chain(da, v) - matmul_chain(u, projected)) * inverse_s
        if n > k:
            dv = dv + (matmul_chain(adjoint(da), u) - matmul_chain(v, adjoint(projected))) * inverse_s
        dv, du = _fix_phase_tangents([v, u], [dv, du])
        return [
            _complete_basis_tangent(results[0], du),
            real(diagonal(projected)),
            adjoint(_complete_basis_tangent(adjoint(results[2]), dv)),
        ]


@dataclass(slots=True, unsafe_hash=True)
class SingularValues(Factorization):
    """The singular values `(..., k)` of a matrix `(..., m, n)`, in descending order. `k` is as in `SVD`."""

    k: int

    def compute(self, *args: np.ndarray) -> np.ndarray:
        return np.linalg.svdvals(args[0])

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return SVD(full=False, k=self.k).infer(args)[1:2]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        u, _, vh = SVD(full=False, k=self.k)(*args)
        return [real(Sum((u.ndim - 2,))(conj(u) * matmul_chain(only_tangent(tangents), adjoint(vh))))]


@dataclass(slots=True, unsafe_hash=True)
class QR(Factorization):
    """The QR decomposition of a matrix `(..., m, n)` into `q` of shape `(..., m, k)` and `r` of shape `(..., k, n)`.

    Attributes:
        k: `m` for the complete decomposition, and `min(m, n)` for the reduced one.
    """

    k: int

    def compute(self, *args: np.ndarray) -> Sequence[np.ndarray]:
        return np.linalg.qr(args[0], "complete" if self.k == args[0].shape[-2] else "reduced")

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        (*stack, m, n), dtype = args[0]
        return [ArrayType((*stack, m, self.k), dtype), ArrayType((*stack, self.k, n), dtype)]

    def tangents(self, args: Sequence[Value], results: Sequence[Value], tangents: Tangents) -> list[Value | None]:
        (a,) = args
        da = only_tangent(tangents)
        k = min(a.shape[-2:])
        q, r = slice_columns(results[0], 0, k), slice_columns(slice_rows(results[1], 0, k), 0, k)
        # A column that is linearly dependent on earlier columns has no derivative, and neither has any later column.
        # The earlier columns keep their derivatives.
        column_sizes = Sum((r.ndim - 2,), keepdims=True)(magnitude(r))
        is_dependent = as_row(magnitude(diagonal(r))) <= factorization_error(r) * column_sizes
        has_derivative = ~cumsum(is_dependent)
        invertible_r = where(has_derivative, r, identity_like(r))
        da_over_r = adjoint(Solve("lower")(adjoint(invertible_r), adjoint(slice_columns(da, 0, k)))[0])
        projected = matmul_chain(adjoint(q), da_over_r)
        lower = _lower_half(projected)
        dq = nan_unless(has_derivative, da_over_r + matmul_chain(q, lower - adjoint(lower) - projected))
        dr = matmul_chain(adjoint(dq), a) + matmul_chain(adjoint(q), da)
        dr = where(diagonal_offsets(dr) >= 0, dr, 0)
        if results[1].shape[-2] > k:
            dr = concat([dr, zeros_like(slice_rows(results[1], k))], a.ndim - 2)
        return [_complete_basis_tangent(results[0], dq), dr]
