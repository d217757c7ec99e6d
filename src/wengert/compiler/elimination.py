"""Gaussian elimination and Cholesky factorization of one small matrix, unrolled into scalar expressions.

A matrix is a list of rows of float64 expressions. Pivoting uses selects instead of branches, so that each SIMD lane
can work on a matrix of its own. The pivots and the conditions for failure are those of LAPACK, as NumPy calls it.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add, and_, mul, or_, xor
from typing import NamedTuple

from wengert.core.dtypes import float64, int64
from wengert.core.ir.scalar import Expr, call, equal, literal, select

Matrix = Sequence[Sequence[Expr]]

_ZERO, _ONE = literal(0, float64), literal(1, float64)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_MAX_EXPONENT = 1022  # Up to here, a power of two and its reciprocal are both normal numbers.


class LU(NamedTuple):
    """An LU factorization with partial pivoting.

    Attributes:
        factors: U on and above the diagonal, and below it the multipliers of each step. As in LINPACK, a row exchange
            leaves the multipliers of earlier steps where they are.
        pivot_rows: For each step except the last, the number of the row that was exchanged with the step's own row.
        is_finite: 1 if the matrix has no NaN or inf, and otherwise 0.
    """

    factors: Matrix
    pivot_rows: Sequence[Expr]
    is_finite: Expr

    @property
    def pivots(self) -> list[Expr]:
        return _diagonal(self.factors)


def transposed(a: Matrix) -> Matrix:
    return list(zip(*a, strict=True))


def _diagonal(a: Matrix) -> list[Expr]:
    return [row[k] for k, row in enumerate(a)]


def _all_finite(rows: Iterable[Iterable[Expr]]) -> Expr:
    # Zero times a number is zero, but zero times NaN or inf is NaN. That test takes one instruction for each element.
    return equal(reduce(add, [reduce(mul, row, _ZERO) for row in rows]), 0)


def _any_zero(values: Iterable[Expr]) -> Expr:
    return reduce(or_, [equal(x, 0) for x in values])


def _nan_unless(is_valid: Expr, values: Iterable[Expr]) -> list[Expr]:
    return [select(is_valid, x, math.nan) for x in values]


def _minus_products(total: Expr, left: Iterable[Expr], right: Iterable[Expr]) -> Expr:
    for x, y in zip(left, right, strict=False):
        total -= x * y
    return total


def _exchange(column: list[Expr], k: int, is_pivot_row: Sequence[Expr]) -> None:
    """Exchange element `k` with the later element whose flag is set, if there is one."""
    old = column[k]
    for i, is_pivot in enumerate(is_pivot_row, k + 1):
        column[k], column[i] = select(is_pivot, column[i], column[k]), select(is_pivot, old, column[i])


def _pivot_flags(pivot_row: Expr, k: int, n: int) -> list[Expr]:
    """Return, for each of the rows after row `k`, whether it is `pivot_row`."""
    return [equal(pivot_row, i) for i in range(k + 1, n)]


def factorize(a: Matrix) -> LU:
    n = len(a)
    columns = [list(column) for column in transposed(a)]
    pivot_rows = []
    for k, column in enumerate(columns[:-1]):
        pivot_row, largest = literal(k, float64), abs(column[k])
        for i in range(k + 1, n):
            size = abs(column[i])
            is_larger = size > largest
            pivot_row, largest = select(is_larger, i, pivot_row), select(is_larger, size, largest)
        pivot_rows.append(pivot_row)
        flags = _pivot_flags(pivot_row, k, n)
        _exchange(column, k, flags)
        divisor = select(equal(largest, 0), 1, column[k])  # A column of zeros needs no elimination.
        column[k + 1 :] = [x / divisor for x in column[k + 1 :]]
        for other in columns[k + 1 :]:
            _exchange(other, k, flags)
            other[k + 1 :] = [other[i] - column[i] * other[k] for i in range(k + 1, n)]
    return LU(transposed(columns), pivot_rows, _all_finite(a).cast(float64))


# Linear systems


def _back_substitute(upper: Matrix, b: Sequence[Expr]) -> list[Expr]:
    x: list[Expr] = []  # The last unknown comes first.
    for k in reversed(range(len(b))):
        x.append(_minus_products(b[k], reversed(upper[k]), x) / upper[k][k])
    return x[::-1]


def solve(lu: LU, b: Sequence[Expr]) -> list[Expr]:
    """Return the solution for the column `b`, or NaN if the matrix is singular or not finite."""
    y, n = list(b), len(b)
    for k, pivot_row in enumerate(lu.pivot_rows):
        _exchange(y, k, _pivot_flags(pivot_row, k, n))
        y[k + 1 :] = [y[i] - lu.factors[i][k] * y[k] for i in range(k + 1, n)]
    return _nan_unless(~_any_zero([*lu.pivots, lu.is_finite]), _back_substitute(lu.factors, y))


def solve_upper(a: Matrix, b: Sequence[Expr]) -> list[Expr]:
    is_valid = _all_finite(row[k:] for k, row in enumerate(a)) & ~_any_zero(_diagonal(a))
    return _nan_unless(is_valid, _back_substitute(a, b))


def solve_lower(a: Matrix, b: Sequence[Expr]) -> list[Expr]:
    return solve_upper([row[::-1] for row in reversed(a)], b[::-1])[::-1]


def cholesky(a: Matrix) -> Matrix:
    """Return the lower triangular factor, or NaN everywhere unless `a` is finite and positive definite."""
    lower: list[list[Expr]] = [[] for _ in a]
    for k, pivot_row in enumerate(lower):
        root = call("sqrt", _minus_products(a[k][k], pivot_row, pivot_row))
        for i in range(k + 1, len(a)):
            lower[i].append(_minus_products(a[i][k], lower[i], pivot_row) / root)
        pivot_row.append(root)
    is_valid = reduce(and_, [root > 0 for root in _diagonal(lower)], _all_finite(a))
    (zero,) = _nan_unless(is_valid, [_ZERO])
    return [_nan_unless(is_valid, row) + [zero] * (len(a) - len(row)) for row in lower]


# Determinants. A partial product of pivots may overflow or underflow although the whole product does not, so the
# powers of two are split off and added as integers.


def _clamp(x: Expr, limit: int) -> Expr:
    return call("minimum", call("maximum", x, -limit), limit)


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast(float64)


def _split_exponent(values: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """Divide `values` by the power of two that brings the largest near 1. Return the quotients and the exponent."""
    largest = reduce(lambda x, y: select(x > y, x, y), map(abs, values))
    exponent = _clamp((largest.bitcast(int64) >> _MANTISSA_BITS) - _EXPONENT_BIAS, _MAX_EXPONENT)
    scale = _power_of_two(-exponent)
    return [x * scale for x in values], exponent


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """Return `x * 2**exponent`. Two factors are needed to reach the subnormal numbers and inf."""
    exponent = _clamp(exponent, 2 * _MAX_EXPONENT)
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _pivot_product(lu: LU) -> tuple[Expr, Expr]:
    """Return the product of the pivots as a mantissa and an exponent."""
    parts = [_split_exponent([pivot]) for pivot in lu.pivots]
    return reduce(mul, [mantissa for (mantissa,), _ in parts]), reduce(add, [exponent for _, exponent in parts])


def _sign(lu: LU, negations: Iterable[Expr] = ()) -> Expr:
    """Return the sign of the row permutation, negated once for each of the `negations` that is true."""
    flips = [*negations, *[pivot_row > k for k, pivot_row in enumerate(lu.pivot_rows)]]
    return select(reduce(xor, flips), -1, _ONE) if flips else _ONE


def determinant(lu: LU, needs_scaling: bool) -> Expr:
    """Return the determinant. Without `needs_scaling`, every product of pivots must fit in a float64."""
    product = _ldexp(*_pivot_product(lu)) if needs_scaling else reduce(mul, lu.pivots)
    return select(_any_zero(lu.pivots), 0, _sign(lu) * product)


def sign_and_log_determinant(lu: LU) -> list[Expr]:
    mantissa, exponent = _pivot_product(lu)
    logarithm = call("log", abs(mantissa)) + exponent.cast(float64) * math.log(2)
    is_singular = _any_zero(lu.pivots)
    sign = _sign(lu, [pivot < 0 for pivot in lu.pivots])
    return [select(is_singular, 0, sign), select(is_singular, -math.inf, logarithm)]


def _triangular_adjugate(upper: Matrix) -> Matrix:
    """Return the adjugate of a triangular matrix. Row `k` of both matrices starts at the diagonal, in column `k`.

    This is back substitution with all denominators multiplied out, so a zero on the diagonal does no harm.
    """
    pivots = [row[0] for row in upper]
    adjugate = []
    for i in range(len(upper)):
        row = [reduce(mul, pivots[:i]) if i else _ONE]
        for j in range(i + 1, len(upper)):
            new = -reduce(add, [x * upper[k][j - k] for k, x in enumerate(row, i)])
            row = [*[x * pivots[j] for x in row], new]
        adjugate.append(row)
    return adjugate


def _scaled_triangular_adjugate(upper: Matrix) -> Matrix:
    """Like `_triangular_adjugate`, but scale the columns and then the rows first, and undo that in the result."""
    n = len(upper)
    columns = [_split_exponent([upper[i][j - i] for i in range(j + 1)]) for j in range(n)]
    rows = [_split_exponent([column[i] for column, _ in columns[i:]]) for i in range(n)]
    total = reduce(add, [exponent for _, exponent in columns + rows])
    adjugate = _triangular_adjugate([row for row, _ in rows])
    remaining = [total - exponent for _, exponent in columns]
    return [[_ldexp(x, remaining[i] - rows[j][1]) for j, x in enumerate(row, i)] for i, row in enumerate(adjugate)]


def cofactors(lu: LU, needs_scaling: bool) -> Matrix:
    """Return the matrix of cofactors, which is also right for a singular matrix, or NaN unless the matrix is finite.

    The adjugate is that of U, times the row operations of the elimination. G. W. Stewart shows that this product is
    accurate even if U is ill-conditioned ("On the adjugate matrix", 1998).
    """
    n = len(lu.factors)
    upper = [row[k:] for k, row in enumerate(lu.factors)]
    multipliers = transposed(lu.factors)
    sign = select(equal(lu.is_finite, 0), math.nan, _sign(lu))
    adjugate = []
    for i, part in enumerate((_scaled_triangular_adjugate if needs_scaling else _triangular_adjugate)(upper)):
        row = [*[_ZERO] * i, *part]
        for k in reversed(range(n - 1)):
            row[k] = _minus_products(row[k], multipliers[k][k + 1 :], row[k + 1 :])
            _exchange(row, k, _pivot_flags(lu.pivot_rows[k], k, n))
        adjugate.append([sign * x for x in row])
    return transposed(adjugate)
