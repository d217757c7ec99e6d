"""Helpers on stacks of matrices, for writing the derivative rules of the linear algebra ops."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import DType, bool_, float_info
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import is_symbolic
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import Matmul
from wengert.ops.cotangents import to_dense
from wengert.ops.extrema import Max
from wengert.ops.linear import full_mask
from wengert.ops.ordering import iota
from wengert.ops.pointwise import cast, imag, mask_cotangent, real, where
from wengert.ops.shaping import reshape
from wengert.ops.slicing import slice_axis


class MaskedMatmul(Matmul):
    """A matrix product whose vjp ignores the rows and columns of the result that `where` or an index left out.

    The jvp rules use this op, and reverse mode transposes those rules. So an eigenvector or a matrix whose derivative
    is NaN affects a gradient only if the user's code uses that vector or matrix.
    """

    __slots__ = ()
    uses_mask = True

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        used = [any_selected(g, -1), any_selected(g, -2)]  # the rows of the first factor, and the columns of the second
        other = where(used[1 - index], saved[1 - index], 0)
        # The vjp reads only the other factor, so that factor can stand in both positions of `saved`.
        return mask_cotangent(to_dense(self.vjp(index, g.value, [other, other], shape)), used[index])


def matmul_chain(*factors: Value) -> Value:
    """Multiply stacks of matrices with equal leading axes, from left to right, using `MaskedMatmul`."""
    return reduce(MaskedMatmul(), factors)


def any_selected(g: MaskedCotangent, *axes: int) -> Value:
    """Return whether the mask of `g` is set anywhere along the negative `axes`, which are kept with size 1."""
    return Sum(tuple(g.value.ndim + axis for axis in axes), keepdims=True)(full_mask(g))


def diagonal_offsets(a: Value) -> Value:
    """Return, for each position in the last two axes of `a`, its column index minus its row index."""
    rows, columns = a.shape[-2:]
    return iota((columns,)) - iota((rows, 1))


def eye(rows: int, columns: int, dtype: DType, offset: int = 0) -> Value:
    """Return a matrix with ones on the diagonal `offset`. NumPy's `eye` is faster, but cannot take symbolic sizes."""
    if is_symbolic((rows, columns, offset)):
        return cast(ew.equal(ew.add(iota((rows, 1)), offset), iota((columns,))), dtype)
    return np.eye(rows, columns, min(max(offset, -rows), columns), dtype)  # NumPy overflows on a huge offset.


def identity_like(a: Value) -> Value:
    """Return one identity matrix with the dtype and the number of columns of `a`."""
    return eye(a.shape[-1], a.shape[-1], a.dtype)


def diagonal_mask(a: Value) -> Value:
    """Return, for each position in the last two axes of `a`, whether it lies on the diagonal."""
    rows, columns = a.shape[-2:]
    return eye(rows, columns, bool_)


def diagonal(a: Value) -> Value:
    """Return the diagonal of each square matrix: `(..., n, n)` gives `(..., n)`."""
    return Sum((a.ndim - 1,))(where(diagonal_mask(a), a, 0))


def as_row(x: Value) -> Value:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Value) -> Value:
    return reshape(x, (*x.shape, 1))


def slice_columns(a: Value, start: int, stop: int | None = None) -> Value:
    return slice_axis(a, a.ndim - 1, start, a.shape[-1] if stop is None else stop)


def slice_rows(a: Value, start: int, stop: int | None = None) -> Value:
    return slice_axis(a, a.ndim - 2, start, a.shape[-2] if stop is None else stop)


def matrix_sum(a: Value) -> Value:
    """Return the sum of the elements of each matrix."""
    return Sum((a.ndim - 2, a.ndim - 1))(a)


def magnitude(x: Value) -> Value:
    return ew.hypot(real(x), imag(x)) if x.dtype.kind == "c" else ew.abs_(x)


def max_magnitude(a: Value) -> Value:
    """Return the largest magnitude in each matrix, with shape `(..., 1, 1)` and no derivative. It is 0 if empty."""
    reduction = Max if a.shape[-1] * a.shape[-2] else Sum
    return reduction((a.ndim - 2, a.ndim - 1), keepdims=True)(magnitude(ew.stop_gradient(a)))


def epsilon(a: Value) -> float:
    return float(float_info(a.dtype).eps)


def factorization_error(a: Value) -> float:
    """Return the relative rounding error to expect in a factorization of `a`.

    It is fewer epsilons for float32, because NumPy factorizes float32 matrices in float64 and rounds only the result.
    """
    is_double_precision = epsilon(a) < 1e-10
    return epsilon(a) * (16 if is_double_precision else 2)


def nan_unless(condition: Value, x: Value) -> Value:
    """Return `x` where `condition` holds and NaN elsewhere, to mark tangents that do not exist.

    This multiplies by NaN, because selecting with `where` would silently give a gradient of 0 in reverse mode.
    """
    return x * where(condition, np.ones((), x.dtype), np.nan)


def safe_reciprocal(x: Value, scale: Value) -> Value:
    """Return `1 / x`, or NaN where `x` is within the rounding error of numbers of size `scale`."""
    return 1 / where(magnitude(x) > factorization_error(x) * scale, x, np.nan)


def inverse_gaps(values: Value) -> Value:
    """Return the matrix with `1 / (values[j] - values[i])` at `[i, j]`: 0 on the diagonal, NaN for repeated values."""
    gaps = as_row(values) - as_column(values)
    return where(diagonal_mask(gaps), 0, safe_reciprocal(gaps, max_magnitude(as_row(values))))
